"""Levelling a track chapter by chapter, so that one is encoded while the next is spoken."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from voxpool.audio import Samples
from voxpool.audio.acx import RoomTone
from voxpool.audio.encoder_pool import EncoderPool, abandon
from voxpool.audio.loudness import Leveller

_MAX_WAITING_CHAPTERS = 8  # Each has an open file.


class Writer(Protocol):
    """Takes a track's audio, one call at a time."""

    async def write(self, samples: Samples) -> None:
        """Take the next samples."""

    async def finish(self) -> None:
        """Complete the output after the last samples."""

    def close(self) -> None:
        """Stop all work and free what is held, whether or not the output was finished."""


class LevellingWriter:
    """Holds each chapter back until it is whole, then passes it on at its level."""

    def __init__(
        self, output: Writer, make_leveller: Callable[[], Leveller], room_tone: RoomTone | None, pool: EncoderPool
    ) -> None:
        self._output = output
        self._make_leveller = make_leveller
        self._room_tone = room_tone
        self._pool = pool
        self._position = 0
        self._chapter_ends: deque[int] = deque()
        self._current: Leveller | None = None
        self._waiting: deque[tuple[Leveller, asyncio.Task[None]]] = deque()

    def end_chapter_at(self, position: int) -> None:
        """Note that a chapter ends after so many samples of the track, before the later ones are written."""
        self._chapter_ends.append(position)

    async def write(self, samples: Samples) -> None:
        """Take the next samples, and start to pass on each chapter that they complete.

        This waits if too many chapters are queued, and raises the error of an earlier one that failed.
        """
        while self._chapter_ends and self._chapter_ends[0] <= self._position + len(samples):
            length = self._chapter_ends.popleft() - self._position
            await self._hold(samples[:length])
            samples = samples[length:]
            self._end_chapter()
            await self._wait_for_chapters(most_left=_MAX_WAITING_CHAPTERS)
        await self._hold(samples)
        await self._wait_for_chapters(most_left=_MAX_WAITING_CHAPTERS)

    async def finish(self) -> None:
        """Pass on the last chapter, and finish the output."""
        self._end_chapter()
        await self._wait_for_chapters(most_left=0)
        await self._output.finish()

    def close(self) -> None:
        """Delete the chapters that wait on disk, and close the output."""
        levellers = [self._current] if self._current else []
        for leveller, task in self._waiting:
            abandon(task)
            levellers.append(leveller)
        for leveller in levellers:
            with contextlib.suppress(OSError):  # On a full disk, its buffer cannot be flushed.
                leveller.close()
        self._output.close()

    async def _hold(self, samples: Samples) -> None:
        """Add samples to the current chapter."""
        if len(samples):
            if self._current is None:
                self._current = self._make_leveller()
            await self._pool.run(self._current.write, samples)
            self._position += len(samples)

    def _end_chapter(self) -> None:
        """Queue the current chapter for the output, if it has any audio."""
        if self._current is not None:
            previous = self._waiting[-1][1] if self._waiting else None
            self._waiting.append((self._current, asyncio.create_task(self._pass_on(self._current, previous))))
            self._current = None

    async def _wait_for_chapters(self, most_left: int) -> None:
        """Forget the chapters that were passed on, or raise their error, and wait until at most so many are left."""
        while self._waiting and (self._waiting[0][1].done() or len(self._waiting) > most_left):
            await self._waiting[0][1]
            self._waiting.popleft()

    async def _pass_on(self, chapter: Leveller, previous: "asyncio.Task[None] | None") -> None:
        """Measure a chapter at once, write it out at its level after the previous one, and delete it from the disk."""
        await self._pool.run(chapter.measure)
        if previous:
            await previous
        blocks = chapter.levelled()
        while True:
            samples = await self._pool.run(self._next_block, blocks)
            if samples is None:
                break
            await self._output.write(samples)
        await self._pool.run(chapter.close)

    def _next_block(self, blocks: Iterator[Samples]) -> Samples | None:
        """Return a chapter's next block, with room tone if that is wanted, or None after the last."""
        samples = next(blocks, None)
        if samples is not None and self._room_tone:
            return self._room_tone.add(samples)
        return samples
