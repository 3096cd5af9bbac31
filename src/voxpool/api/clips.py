"""From an audio file's bytes to latents."""

import asyncio
import hashlib
from collections import OrderedDict
from typing import Literal

import numpy as np

from voxpool.api.session import Session
from voxpool.audio.decode import decode_audio
from voxpool.errors import InvalidRequestError

Role = Literal["prompt", "reference"]

_CACHED_CLIPS = 256


class ClipEncoder:
    """Remembers recent clips by their content, since HTTP clients send the same one with every request."""

    def __init__(self) -> None:
        self._latents: OrderedDict[tuple[bytes, Role], bytes] = OrderedDict()

    async def encode(self, session: Session, audio: bytes, role: Role) -> bytes:
        if not isinstance(audio, bytes | bytearray | memoryview):
            raise InvalidRequestError(f"The audio must be a file's bytes, not {type(audio).__name__}.")
        if role not in ("prompt", "reference"):
            raise InvalidRequestError(f'role must be "prompt" or "reference", not {role!r}.')
        key = await asyncio.to_thread(lambda: (hashlib.sha256(audio).digest(), role))
        latents = self._latents.pop(key, None)
        if latents is None:
            latents = await session.pool.encode_audio(await asyncio.to_thread(_samples, session, bytes(audio), role))
        self._latents[key] = latents
        if len(self._latents) > _CACHED_CLIPS:
            self._latents.popitem(last=False)
        return latents


def _samples(session: Session, audio: bytes, role: Role) -> bytes:
    """Whole patches. A prompt is padded at its start, so that speech goes on from its true end."""
    config, model = session.config, session.model
    samples = decode_audio(
        audio, model.encoder_sample_rate, min_seconds=config.min_audio_seconds, max_seconds=config.max_audio_seconds
    )
    padding = -len(samples) % model.encoder_patch_samples
    return np.pad(samples, (padding, 0) if role == "prompt" else (0, padding)).tobytes()
