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


class EncoderPool:
    """Encodes pieces on all the cores. It belongs to one event loop.

    FFmpeg takes the GIL several times for each packet, so its codecs need processes. One starts whenever all the
    others are busy.
    """

    def __init__(self) -> None:
        self.size = min(count_cores(), _MAX_PROCESSES)
        self.num_users = 0
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "voxpool-track")
        self._helpers: list[Helper[list[bytes]]] = []
        self._seconds_given = 0.0

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in one of the pool's threads, which leaves the loop's own threads to live speech."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def encode(self, piece: Piece) -> list[bytes]:
        """Return a piece's packets, or raise a `HelperError`.

        The pool's first minute of audio is encoded in its threads, and the rest in processes that this starts.
        """
        self._seconds_given += piece.pcm.nbytes / 2 / piece.settings.rate
        if self._seconds_given <= _SECONDS_IN_THREADS:
            return await self.run(encode_piece, piece)
        if len(self._helpers) < self.size and all(helper.backlog for helper in self._helpers):
            helper = Helper(
                "voxpool.audio.encoder_process",
                list[bytes],
                start_seconds=_FROZEN_SECONDS,
                answer_seconds=_FROZEN_SECONDS,
                environment={"OPENBLAS_NUM_THREADS": "1"},  # NumPy would start a thread for every core.
            )
            self._helpers.append(helper)
        return await min(self._helpers, key=lambda helper: helper.backlog).ask(piece)

    def close(self) -> None:
        """End the processes and the threads, without waiting for them."""
        self._threads.shutdown(wait=False)
        for helper in self._helpers:
            helper.close()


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
