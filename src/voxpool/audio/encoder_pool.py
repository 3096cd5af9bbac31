"""The threads and processes that all the open tracks share."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from voxpool.audio.packets import Piece, encode_piece
from voxpool.system.helpers import Helper
from voxpool.system.machine import count_cores

T = TypeVar("T")

_MAX_PROCESSES = 16  # A book from an H100 keeps them all busy, and each one takes about 30 MiB.
_NUM_THREADS = 4  # A levelled track keeps four busy. The allocator holds on to tens of MiB for each thread.
_SECONDS_IN_THREADS = 60  # This much audio is encoded sooner than a process starts.
_FROZEN_SECONDS = 120.0  # A piece takes a second or two, so a process that is silent for this long is replaced.
_SPARE_PIECES = 4  # These wait for an encoder, so that none is idle while the next piece is being cut.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread for every core.
    "MALLOC_MMAP_THRESHOLD_": str(512 * 1024),  # Otherwise glibc keeps room for the longest piece that it has seen.
}


class EncoderPool:
    """Encodes pieces on all the cores. It belongs to one event loop.

    FFmpeg takes the GIL several times for each packet, so its codecs need processes. They start as they are needed.
    """

    def __init__(self) -> None:
        self.size = min(count_cores(), _MAX_PROCESSES)
        self.most_pieces = self.size + _SPARE_PIECES  # Of all tracks together.
        self.num_users = 0
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "voxpool-track")
        self._helpers: list[Helper[list[bytes]]] = []
        self._room = asyncio.Semaphore(self.most_pieces)
        self._seconds_given = 0.0

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in one of the pool's threads, which leaves the loop's own threads to live speech."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def submit(self, piece: Piece) -> "asyncio.Future[list[bytes]]":
        """Wait until the encoders have room for a piece, hand it over, and return its future packets.

        A process that fails gives a `HelperError`, here or in the future.
        """
        await self._room.acquire()
        try:
            packets = self._start_encoding(piece)
        except Exception:
            self._room.release()
            raise
        packets.add_done_callback(lambda _: self._room.release())
        return packets

    def close(self) -> None:
        """End the processes and the threads, without waiting for them."""
        self._threads.shutdown(wait=False)
        for helper in self._helpers:
            helper.close()

    def _start_encoding(self, piece: Piece) -> "asyncio.Future[list[bytes]]":
        """Give a piece to a thread during the pool's first minute of audio, and to a process afterwards."""
        self._seconds_given += piece.pcm.nbytes / 2 / piece.settings.rate
        if self._seconds_given <= _SECONDS_IN_THREADS:
            return asyncio.get_running_loop().run_in_executor(self._threads, encode_piece, piece)
        if self._needs_a_process():
            helper = Helper(
                "voxpool.audio.encoder_process",
                list[bytes],
                start_seconds=_FROZEN_SECONDS,
                answer_seconds=_FROZEN_SECONDS,
                environment=_ENVIRONMENT,
            )
            self._helpers.append(helper)
        return min(self._helpers, key=lambda helper: helper.backlog).ask(piece)

    def _needs_a_process(self) -> bool:
        """True if there is none yet, or if the spare pieces are all waiting and a core is free.

        If a moment in which all are busy were enough, a long book would gather processes that it does not need.
        """
        if not self._helpers:
            return True
        num_waiting = sum(helper.backlog - 1 for helper in self._helpers)
        return num_waiting >= _SPARE_PIECES and len(self._helpers) < self.size


_pools: dict[asyncio.AbstractEventLoop, EncoderPool] = {}


@contextlib.contextmanager
def shared_pool() -> Iterator[EncoderPool]:
    """Use the running loop's pool, which lasts until its last user leaves."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        _pools[loop] = EncoderPool()
    pool = _pools[loop]
    pool.num_users += 1
    try:
        yield pool
    finally:
        pool.num_users -= 1
        if not pool.num_users:
            _pools.pop(loop).close()


def abandon(task: "asyncio.Future[T]") -> None:
    """Cancel a task whose result nobody wants. If it has failed already, that goes unreported."""
    if not task.cancel() and not task.cancelled():
        task.exception()
