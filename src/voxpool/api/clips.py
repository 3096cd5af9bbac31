"""From an audio file's bytes to latents."""

import asyncio
import hashlib
from collections import OrderedDict
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from voxpool.api.session import Session
from voxpool.audio.decode import decode_audio
from voxpool.errors import InvalidRequestError

Role = Literal["prompt", "reference"]

_CACHED_CLIPS = 256


class ClipEncoder:
    """Remembers recent clips by their content, since HTTP clients send the same one with every request."""

    def __init__(self) -> None:
        self._latents: OrderedDict[tuple[bytes, Role], bytes] = OrderedDict()
        self._turns: WeakValueDictionary[tuple[bytes, Role], asyncio.Lock] = WeakValueDictionary()

    async def encode(self, session: Session, audio: bytes, role: Role) -> bytes:
        if not isinstance(audio, bytes | bytearray | memoryview):
            raise InvalidRequestError(f"The audio must be a file's bytes, not {type(audio).__name__}.")
        if role not in ("prompt", "reference"):
            raise InvalidRequestError(f'role must be "prompt" or "reference", not {role!r}.')
        key = await asyncio.to_thread(lambda: (hashlib.sha256(audio).digest(), role))
        # Of callers who bring one clip together, the first encodes it. If that one leaves, the next takes over.
        async with self._turns.setdefault(key, asyncio.Lock()):
            latents = self._latents.pop(key, None)
            if latents is None:
                samples = await asyncio.to_thread(_encoder_input, session, audio, role)
                latents = await session.pool.encode_audio(samples)
            self._latents[key] = latents
        if len(self._latents) > _CACHED_CLIPS:
            self._latents.popitem(last=False)
        return latents


def _encoder_input(session: Session, audio: bytes, role: Role) -> bytes:
    return whole_patches(session, clip_samples(session, bytes(audio)), role)


def clip_samples(session: Session, audio: bytes) -> NDArray[np.float32]:
    config, rate = session.config, session.model.encoder_sample_rate
    return decode_audio(audio, rate, min_seconds=config.min_audio_seconds, max_seconds=config.max_audio_seconds)


def whole_patches(session: Session, samples: NDArray[np.float32], role: Role) -> bytes:
    """A prompt is padded at its start, so that speech goes on from its true end."""
    padding = -len(samples) % session.model.encoder_patch_samples
    return np.pad(samples, (padding, 0) if role == "prompt" else (0, padding)).tobytes()
