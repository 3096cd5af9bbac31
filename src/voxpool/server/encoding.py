"""Running one response's audio encoder without holding up the event loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from voxpool.api.stream import Waveform
from voxpool.audio.encode import FORMATS, AudioEncoder, output_rate
from voxpool.server.service import Service


class ResponseEncoder:
    """Compression runs on the encoder threads. Plain samples convert faster than a thread can be woken."""

    def __init__(self, service: Service, format: str, sample_rate: int | None, *, whole: bool = False) -> None:
        self._service = service
        self._metrics = service.metrics
        self._input_rate: int = service.model_info["sample_rate"]
        self.format = format
        self.sample_rate = output_rate(format, self._input_rate, sample_rate)
        self.seconds = 0.0  # of audio so far
        self._compressed = FORMATS[format].compressed
        make = partial(AudioEncoder, format, self._input_rate, self.sample_rate, mp3=service.mp3, whole=whole)
        # Setting up a codec takes a millisecond, or an import of FFmpeg: do it while the model makes the first chunk.
        self._encoder: Callable[[], AudioEncoder]
        self._encoder = service.encoder_threads.submit(make).result if self._compressed else cache(make)

    async def encode(self, chunks: Sequence[Waveform]) -> bytes:
        samples = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        seconds = len(samples) / self._input_rate
        self.seconds += seconds
        self._metrics.audio_seconds.inc(seconds)
        return await self._run(lambda encoder: encoder.encode(samples))

    async def finish(self) -> bytes:
        return await self._run(AudioEncoder.finish)

    def true_header(self) -> bytes:
        return self._encoder().true_header()

    async def _run(self, step: Callable[[AudioEncoder], bytes]) -> bytes:
        try:
            if self._compressed:
                loop = asyncio.get_running_loop()
                data, seconds = await loop.run_in_executor(self._service.encoder_threads, self._timed, step)
                self._metrics.encode_seconds.observe(seconds)
            else:
                data = step(self._encoder())
        except Exception:
            self._metrics.encode_failures.inc()
            raise
        self._metrics.stream_bytes.inc(len(data))
        return data

    def _timed(self, step: Callable[[AudioEncoder], bytes]) -> tuple[bytes, float]:
        encoder = self._encoder()  # submitted earlier, so it is made or being made
        began = time.perf_counter()
        return step(encoder), time.perf_counter() - began
