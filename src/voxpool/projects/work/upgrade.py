"""Finding the takes in a work folder of version 1.

Their keys hash the voice's latents, which that version did not store, and its cuts depended on the voice's length. This
module works both out as version 1 did. Its numbers are that version's, and must not follow today's.
"""

import asyncio
import logging
from collections.abc import Mapping

import numpy as np
import regex

from voxpool.audio.decode import decode_audio
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.projects.work.folder import WorkFolder
from voxpool.projects.work.segments import read_lines
from voxpool.speech.engine import Engine
from voxpool.speech.voices import Role, Voice, VoiceStore
from voxpool.speech.voices.clips import end_in_silence
from voxpool.text.lexicon import Lexicon

logger = logging.getLogger("voxpool.projects")

_ROMAN_HEADING = regex.compile(r"(?:\p{L}+\.? )?[IVXLC]+(?:$|[.:])")  # That version said most of these as letters.

_LONGEST_CLIP_SECONDS = 3600.0
_LONGEST_REFERENCE_SECONDS = 30.0
_LONGEST_PROMPT_SECONDS = 24.0
_PROMPT_AND_SPEECH_SECONDS = 28.0
_SHORTEST_SEGMENT_SECONDS = 4.0
_LONGEST_SEGMENT_SECONDS = 16.0
_TOKENS_A_SECOND = 16


class Upgrade:
    """Stops a run that would speak the old book's segments again: it must lack a flag that they were made with."""

    def __init__(self, work: WorkFolder, lexicon: Mapping[str, str] | None) -> None:
        """`lexicon` is this run's. The user may have edited it in order to change some segments."""
        self._work = work
        self._lexicon = Lexicon(lexicon) if lexicon else None
        self._listed = set(read_lines(work.older_list))
        self._missing: set[str] = set()

    def check_kept(self, text: str, is_kept: bool) -> None:
        """Count an old segment that has no take, and raise once there are more than the old run left unfinished.

        One that a lexicon or a Roman numeral may have changed gets a warning, and is not counted.
        """
        if is_kept or text not in self._listed:
            return
        if _ROMAN_HEADING.match(text) or (self._lexicon and any(self._lexicon.find(text))):
            logger.warning("The work folder has no take of %r as it is now read, so it is spoken again.", text[:80])
            return
        self._missing.add(text)
        if len(self._missing) > self._work.state.num_unfinished:
            raise InvalidRequestError(
                f"An older voxpool made {self._work.path}, and with these settings it has no take of {text[:80]!r}, "
                "so the book would change. Give the flags that it was made with, such as --lexicon, --language, "
                "--instructions, --lora and --model: from now on they are remembered. "
                f"To speak such segments again instead, delete {self._work.older_list}."
            )


async def voice_of_version_1(engine: Engine, choice: str | Voice, instructions: str | None) -> Conditioning | None:
    """Return the latents that version 1 made of a voice, or None if it cannot have used this voice."""
    store = engine.voices.store
    if isinstance(choice, str) and not store.stamp(choice):
        store = VoiceStore(store.folder / ".builtin" / engine.fingerprint)
        if not store.stamp(choice):
            return None
    voice = await asyncio.to_thread(store.load, choice) if isinstance(choice, str) else choice

    async def latents(role: Role) -> bytes:
        cached = store.cached_latents(voice, f"{engine.fingerprint}-{role}") if isinstance(choice, str) else None
        return cached or await engine.backend.encode_audio(await asyncio.to_thread(_samples, engine, voice, role))

    model = engine.model
    transcript = " ".join((voice.transcript or "").split())
    if not model.is_v2:
        return Conditioning(prompt=await latents("prompt"), prompt_text=transcript)
    reference = await latents("reference")
    if not transcript or voice.description is not None:
        return Conditioning(reference=reference)
    prompt = await latents("prompt")
    if (len(reference) + len(prompt)) // model.patch_bytes > engine.backend.max_positions // 2:
        reference = b""
    if instructions or len(prompt) // model.patch_bytes * model.patch_seconds > _LONGEST_PROMPT_SECONDS:
        longest = round(_LONGEST_REFERENCE_SECONDS / model.patch_seconds) * model.patch_bytes
        return Conditioning(reference=reference or prompt[:longest])
    return Conditioning(reference, prompt, transcript)


def segment_seconds_of_version_1(engine: Engine, voice: Conditioning, instructions: str | None) -> float:
    """Return the longest segment that version 1 cut for this voice."""
    model = engine.model
    prompt_patches = len(voice.prompt) // model.patch_bytes
    reference_patches = len(voice.reference) // model.patch_bytes
    used = prompt_patches + reference_patches + len(voice.prompt_text) + len(instructions or "")
    room: float = engine.backend.max_positions - used
    seconds = _PROMPT_AND_SPEECH_SECONDS - prompt_patches * model.patch_seconds
    if not voice:
        room /= 2
        if not model.is_v2:
            seconds /= 2
    positions_a_second = _TOKENS_A_SECOND + 1.5 / model.patch_seconds
    return max(_SHORTEST_SEGMENT_SECONDS, min(_LONGEST_SEGMENT_SECONDS, seconds, room / positions_a_second))


def _samples(engine: Engine, voice: Voice, role: Role) -> bytes:
    """Return a clip's samples as version 1 gave them to the encoder."""
    rate = engine.model.encoder_sample_rate
    samples = decode_audio(voice.audio, rate, min_seconds=0, max_seconds=_LONGEST_CLIP_SECONDS)
    if role == "reference":
        samples = samples[: round(_LONGEST_REFERENCE_SECONDS * rate)]
    samples = end_in_silence(samples, rate)
    padding = -len(samples) % engine.model.encoder_patch_samples
    return np.pad(samples, (padding, 0) if role == "prompt" else (0, padding)).tobytes()
