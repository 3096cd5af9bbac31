"""Running the responses' audio encoders without holding up the event loop."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from voxpool.audio import Samples
from voxpool.audio.encode import FORMATS, AudioEncoder, output_rate
from voxpool.audio.files import AudioFileWriter
from voxpool.audio.tags import Tags
from voxpool.system.machine import lower_thread_priority

if TYPE_CHECKING:
    from voxpool.server.service import Service

T = TypeVar("T")

_Encoder = AudioEncoder | AudioFileWriter
_Job = tuple[Callable[[], Any], Future[Any]]

_SAFE_LEAD_SECONDS = 1.0  # A listener with less than this in hand goes before a new one.


class EncoderThreads:
    """One front end's threads for encoding, which serve the listener who will run out of audio first.

    Speech is made faster than it is heard, so most jobs can wait for seconds, and a new listener goes before them. If
    the threads fall behind, it is the new listeners who wait, since a late start is better than a gap.
    """

    def __init__(self, num_threads: int) -> None:
        # Encoding can fill every core, and must not delay the event loops and the workers.
        self._threads = ThreadPoolExecutor(num_threads, "voxpool-encoder", lower_thread_priority)
        self._lock = threading.Lock()
        self._starting: deque[_Job] = deque()
        self._playing: list[tuple[float, int, _Job]] = []  # This is a heap, by deadline and then by arrival.
        self._arrivals = itertools.count()

    def submit(self, work: Callable[[], T], deadline: float | None) -> Future[T]:
        """Queue work for a listener whose audio ends at `deadline`, or with None for one who has heard nothing yet."""
        result: Future[T] = Future()
        with self._lock:
            if deadline is None:
                self._starting.append((work, result))
            else:
                heapq.heappush(self._playing, (deadline, next(self._arrivals), (work, result)))
        self._threads.submit(self._run_next)
        return result

    def close(self) -> None:
        """Let the threads end, without running the jobs that wait."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run_next(self) -> None:
        """Run the most urgent job, unless it has been cancelled. This is called once for each job that is submitted."""
        work, result = self._take_most_urgent()
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    def _take_most_urgent(self) -> _Job:
        """Remove the job that should run next from its queue, and return it."""
        with self._lock:
            earliest_deadline = self._playing[0][0] if self._playing else math.inf
            if self._starting and earliest_deadline > time.monotonic() + _SAFE_LEAD_SECONDS:
                return self._starting.popleft()
            _, _, job = heapq.heappop(self._playing)
            return job


class ResponseEncoder:
    """Encodes a stream or a whole file. Call `start_stream` or `start_file`, then `encode` in order, then `finish`.

    Compression and files are left to the encoder threads, which also set a codec up while the model makes the first
    chunk. Plain samples are converted at once, since that is faster than waking a thread.
    """

    def __init__(self, service: Service, format: str, sample_rate: int | None, bitrate_kbps: int | None = None) -> None:
        """Check the format and the rate. Without a `sample_rate` it is the model's, if the format allows that."""
        service.check_loaded()
        self._service = service
        self._metrics = service.metrics
        self._input_rate = service.engine.model.sample_rate
        self._bitrate_kbps = bitrate_kbps or (service.settings.mp3_bitrate_kbps if format == "mp3" else None)
        self._plain: AudioEncoder | None = None  # It is set for a stream that is not compressed.
        self._on_thread: Future[_Encoder]
        self._heard_until: float | None = None  # When the listener will have played all that has been encoded.
        self.format = format
        self.sample_rate = output_rate(format, self._input_rate, sample_rate)

    def start_stream(self) -> None:
        """Begin a stream, or after `finish` another."""
        if FORMATS[self.format].compressed:
            self._on_thread = self._service.encoder_threads.submit(self._new_stream_encoder, self._heard_until)
        else:
            self._plain = self._new_stream_encoder()

    def start_file(self, file: IO[bytes]) -> None:
        """Begin a whole file, labelled as synthetic. The audio goes into `file`, so `encode` and `finish` give none."""
        self._on_thread = self._service.encoder_threads.submit(partial(self._new_file_writer, file), None)

    async def encode(self, chunks: Sequence[Samples]) -> bytes:
        """Encode the next chunks, and return the bytes that are ready, which may be none."""
        samples = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
        if self._plain:
            data = self._plain.encode(samples)
        else:
            data = await self._run_on_thread(lambda encoder: _feed(encoder, samples))
            self._heard_until = max(self._heard_until or 0.0, time.monotonic()) + len(samples) / self._input_rate
        self._metrics.stream_bytes.value += len(data)
        return data

    async def finish(self) -> bytes:
        """Return the bytes that the encoder still holds."""
        if self._plain:
            data = self._plain.finish()
        else:
            data = await self._run_on_thread(lambda encoder: encoder.finish())
        self._metrics.stream_bytes.value += len(data)
        return data

    def _new_stream_encoder(self) -> AudioEncoder:
        """Return an encoder for a stream."""
        return AudioEncoder(
            self.format,
            self._input_rate,
            self.sample_rate,
            bitrate_kbps=self._bitrate_kbps,
            mp3_quality=self._service.settings.mp3_quality,
        )

    def _new_file_writer(self, file: IO[bytes]) -> _Encoder:
        """Return a writer for a whole file."""
        return AudioFileWriter(
            file,
            self.format,
            self._input_rate,
            self.sample_rate,
            tags=Tags(model=self._service.model_name),
            bitrate_kbps=self._bitrate_kbps,
            mp3_quality=self._service.settings.mp3_quality,
        )

    async def _run_on_thread(self, step: Callable[[_Encoder], bytes | None]) -> bytes:
        """Apply `step` to the encoder on an encoder thread, and count its time or its failure in the metrics."""
        job = self._service.encoder_threads.submit(partial(self._run_timed, step), self._heard_until)
        try:
            data, seconds = await asyncio.wrap_future(job)
        except Exception:
            self._metrics.encode_failures.inc()
            raise
        self._metrics.encode_seconds.observe(seconds)
        return data or b""

    def _run_timed(self, step: Callable[[_Encoder], bytes | None]) -> tuple[bytes | None, float]:
        """Apply `step` to the encoder, and return its result and the seconds that it took."""
        encoder = self._on_thread.result()  # Its job came first, so it is made or being made.
        began = time.perf_counter()
        data = step(encoder)
        return data, time.perf_counter() - began


def _feed(encoder: _Encoder, samples: Samples) -> bytes | None:
    """Give samples to either kind of encoder, and return what a stream has ready."""
    if isinstance(encoder, AudioEncoder):
        return encoder.encode(samples)
    encoder.write(samples)
    return None
