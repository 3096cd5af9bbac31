"""Checking a caller's arguments, and making the request for one sequence from them."""

import math
import numbers
import secrets
from dataclasses import dataclass

import numpy as np

from voxpool.api.session import Session
from voxpool.checkpoint.config import ModelConfig
from voxpool.errors import InvalidRequestError
from voxpool.request import MIN_PATCHES, SequenceRequest, runaway_limit
from voxpool.text.cleanup import require_unicode
from voxpool.text.script import MAX_STYLE_LENGTH

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_CHARACTERS_A_TOKEN = 32
_NO_BRACKETS = str.maketrans("()（）", "    ")


@dataclass(frozen=True)
class Conditioning:
    """The voice to speak in. Latents are float32 `[frames, feat_dim]`."""

    reference: bytes = b""
    prompt: bytes = b""
    prompt_text: str = ""

    def __bool__(self) -> bool:
        return bool(self.reference or self.prompt)


def checked_seed(seed: object) -> int:
    """The seed to use: a fresh one for None or a negative number."""
    if not isinstance(seed, numbers.Integral | None):
        raise InvalidRequestError(f"seed must be a whole number, not {seed!r}.")
    return secrets.randbits(31) if seed is None or seed < 0 else int(seed)


def checked_style(model: ModelConfig, style: object, name: str) -> str | None:
    """Words to put in brackets before the text. They lose any brackets of their own, which would end that early."""
    if style is None:
        return None
    if not isinstance(style, str) or len(style) > MAX_STYLE_LENGTH:
        raise InvalidRequestError(f"{name} must be a string of at most {MAX_STYLE_LENGTH} characters.")
    require_unicode(style, name)
    words = " ".join(style.translate(_NO_BRACKETS).split())
    if words and not model.is_v2:
        raise InvalidRequestError(f"Only VoxCPM2 follows a style or a description. Leave {name} out for this model.")
    return words or None


def checked_number(name: str, value: object, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) or not abs(float(value)) <= _FLOAT32_MAX:
        bound = f" of at least {least:g}" if least > -math.inf else ""
        raise InvalidRequestError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def checked_latents(name: str, latents: object, model: ModelConfig) -> bytes:
    if latents is None:
        return b""
    if not isinstance(latents, bytes | bytearray | memoryview):
        raise InvalidRequestError(
            f"{name} must be the bytes that encode_latents returns, not {type(latents).__name__}."
        )
    latents = bytes(latents)
    if not latents or len(latents) % model.patch_bytes:
        raise InvalidRequestError(
            f"{name} has {len(latents)} bytes, but this model takes whole patches of {model.patch_bytes}: "
            f"float32 [{model.patch_size}, {model.feat_dim}]. Encode the audio with this model."
        )
    if not np.isfinite(np.frombuffer(latents, np.float32)).all():
        raise InvalidRequestError(f"{name} holds NaN or infinity.")
    return latents


def checked_conditioning(model: ModelConfig, prompt: object, prompt_text: object, reference: object) -> Conditioning:
    if not isinstance(prompt_text, str | None):
        raise InvalidRequestError(f"prompt_text must be a string, not {type(prompt_text).__name__}.")
    voice = Conditioning(
        checked_latents("ref_audio_latents", reference, model),
        checked_latents("prompt_latents", prompt, model),
        prompt_text or "",
    )
    if bool(voice.prompt) != bool(voice.prompt_text.strip()):
        raise InvalidRequestError("prompt_latents and prompt_text go together: give both or neither.")
    if voice.reference and not model.is_v2:
        raise InvalidRequestError("Only VoxCPM2 takes reference audio. Give this model a prompt with its transcript.")
    return voice


def sequence_request(
    session: Session,
    text: str,
    voice: Conditioning,
    *,
    noise_key: int,
    temperature: float,
    cfg_value: float,
    max_patches: int | None,
    lead_seconds: float = 0.0,
) -> SequenceRequest:
    """Its length limit is the least of `max_patches`, the text's runaway limit and the positions that are left."""
    limit = session.pool.max_positions
    if len(voice.prompt_text) + len(text) > _MOST_CHARACTERS_A_TOKEN * limit:  # too long to be worth tokenising
        raise InvalidRequestError(f"The text is too long for one sequence: max_model_len is {limit} positions.")
    tokens = target_tokens = session.tokenizer.encode(text)
    if voice.prompt_text:
        # Without a space, the prompt's last word and the text's first would be read as one. Chinese needs none.
        joint = "" if max(voice.prompt_text[-1], text[:1]) >= "\u2e80" else " "
        tokens = session.tokenizer.encode(voice.prompt_text + joint + text)
    given = SequenceRequest(tokens, 0, 0, reference=voice.reference, prompt=voice.prompt)
    room = limit - given.num_positions(session.model.patch_bytes)
    wanted = min(runaway_limit(len(target_tokens)), max_patches or limit)
    if room < min(wanted, MIN_PATCHES):
        raise InvalidRequestError(
            f"The text and the voice take {limit - room} positions, which leaves no room for speech: "
            f"max_model_len is {limit}."
        )
    return SequenceRequest(
        tokens, min(wanted, room), noise_key, temperature, cfg_value, voice.reference, voice.prompt, lead_seconds
    )
