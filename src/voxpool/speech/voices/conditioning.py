"""The rules for what the model is given of a voice: a prompt, a reference, or both."""

from typing import Literal

import numpy as np

from voxpool.audio import Samples
from voxpool.checkpoint.config import ModelConfig
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.speech.voices.store import Voice

Role = Literal["prompt", "reference"]
"""A prompt is a clip that the speech goes on from. A reference is a clip whose voice is imitated."""

_LONGEST_PROMPT_SECONDS = 16.0  # A longer one leaves the model too little time for a segment.
_LONGEST_UNSPLIT_PROMPT_SECONDS = 24.0
_LONGEST_REFERENCE_SECONDS = 30.0


def pad_to_patches(model: ModelConfig, samples: Samples, role: Role) -> bytes:
    """Return samples as the encoder takes them. A prompt is padded at its start, so that its end stays true."""
    padding = -len(samples) % model.encoder_patch_samples
    return np.pad(samples, (padding, 0) if role == "prompt" else (0, padding)).tobytes()


def keeps_prompt(model: ModelConfig, voice: Conditioning, instructions: str | None, split: bool) -> bool:
    """False if VoxCPM2 should get a voice as a reference alone.

    After a prompt the model would read instructions aloud, and after a long one it would drop words.
    """
    if not (model.is_v2 and voice.prompt):
        return True
    if instructions:
        return False
    seconds = len(voice.prompt) // model.patch_bytes * model.patch_seconds
    return voice.verbatim or seconds <= (_LONGEST_PROMPT_SECONDS if split else _LONGEST_UNSPLIT_PROMPT_SECONDS)


def as_reference(model: ModelConfig, voice: Conditioning) -> Conditioning:
    """Return a voice as a reference alone. If it has none, the first 30 s of its prompt become that."""
    longest = round(_LONGEST_REFERENCE_SECONDS / model.patch_seconds) * model.patch_bytes
    return Conditioning(reference=voice.reference or voice.prompt[:longest])


def check_follows_instructions(model: ModelConfig, name: str) -> None:
    """Refuse instructions or a description, which the caller knows as `name`, on a model that would read them aloud."""
    if not model.is_v2:
        raise InvalidRequestError(f"Only VoxCPM2 follows instructions or a description. Leave {name} out.")


def check_has_transcript(model: ModelConfig, voice: Voice) -> None:
    """Refuse a clip without a transcript on a model that can only continue a prompt."""
    if voice.audio and not model.is_v2 and not (voice.transcript or "").strip():
        raise InvalidRequestError(
            "This model needs a voice's transcript: only VoxCPM2 can use a clip without one. "
            "Write it down, or save the voice with transcribe."
        )


def conditioning_from_latents(prompt: object, prompt_text: object, reference: object) -> Conditioning:
    """Build a voice from latents that a caller encoded itself. They keep the roles that the caller chose."""
    if not isinstance(prompt_text, str | None):
        raise InvalidRequestError(f"prompt_text must be a string, not {type(prompt_text).__name__}.")
    voice = Conditioning(
        reference=_as_bytes("ref_audio_latents", reference),
        prompt=_as_bytes("prompt_latents", prompt),
        prompt_text=prompt_text or "",
    )
    if bool(voice.prompt) != bool(voice.prompt_text.strip()):
        raise InvalidRequestError("prompt_latents and prompt_text go together: give both or neither.")
    return voice


def check_latents(model: ModelConfig, voice: Conditioning) -> None:
    """Refuse a caller's latents unless this model can take them."""
    for name, latents in (("ref_audio_latents", voice.reference), ("prompt_latents", voice.prompt)):
        if len(latents) % model.patch_bytes:
            raise InvalidRequestError(
                f"{name} has {len(latents)} bytes, but this model takes whole patches of {model.patch_bytes}: "
                f"float32 [{model.patch_size}, {model.feat_dim}]. Encode the audio with this model."
            )
        if latents and not np.isfinite(np.frombuffer(latents, np.float32)).all():
            raise InvalidRequestError(f"{name} holds NaN or infinity.")
    if voice.reference and not model.is_v2:
        raise InvalidRequestError("Only VoxCPM2 takes reference audio. Give this model a prompt with its transcript.")


def _as_bytes(name: str, latents: object) -> bytes:
    """Return the latents that a caller gave as `name`, or nothing if it gave none."""
    if latents is None:
        return b""
    if not isinstance(latents, bytes | bytearray | memoryview):
        kind = type(latents).__name__
        raise InvalidRequestError(f"{name} must be the bytes that encode_latents returns, not {kind}.")
    if not len(latents):
        raise InvalidRequestError(f"{name} has 0 bytes. Give what encode_latents returns, or leave it out.")
    return bytes(latents)
