"""Text that is still being written: its pieces, and cutting it into segments as it arrives."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future

from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import Block, Pause
from voxpool.text.characters import require_unicode
from voxpool.text.options import TextOptions
from voxpool.text.parse.labels import Labels
from voxpool.text.parse.parser import TextParser
from voxpool.text.split.splitter import SLICE_LENGTH, Splitter, WrittenSegment

Text = str | Iterable[str] | AsyncIterable[str]


class _Flush(str):
    """An empty piece, so that whatever carries or joins pieces needs to know nothing of it."""


FLUSH: str = _Flush()  # Among the pieces, this asks to speak everything so far, without ending the text.

_WRITER_PAUSE_SECONDS = 0.25  # After such a pause, a sentence that looks complete is taken to be complete.
_LONG_PAUSE_SECONDS = 2.0  # After such a pause, any stop is taken for a sentence's end.
_CLOSING_SECONDS = 2.0  # A source that takes longer to heed a cancellation is left to itself.
_MAX_WAITING_SEGMENTS = 256
_END = object()


async def checked_pieces(text: Iterable[str] | AsyncIterable[str]) -> AsyncIterator[str]:
    """Give a text's pieces without blocking the event loop. Skip None, and refuse any other but a valid string."""
    pieces = text if isinstance(text, AsyncIterable) else _iterate_in_thread(iter(text))
    async for piece in pieces:
        if piece is None:  # OpenAI's client gives this for a chunk without text.
            continue
        if not isinstance(piece, str):
            raise InvalidRequestError(f"Pieces of text must be strings, not {type(piece).__name__}.")
        require_unicode(piece)
        yield piece


async def _iterate_in_thread(pieces: Iterator[object]) -> AsyncIterator[object]:
    """Fetch each piece, when it is asked for, in one thread that serves the whole text."""
    requests: queue.SimpleQueue[Future[object] | None] = queue.SimpleQueue()

    def serve() -> None:
        """Put the next piece into each future that is asked for, until None comes."""
        for result in iter(requests.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(next(pieces, _END))
                except Exception as error:
                    result.set_exception(error)
                except BaseException as error:  # A `SystemExit` would end the event loop, and every other stream.
                    result.set_exception(RuntimeError(f"The text's iterator raised {error!r}."))

    # An iterator may wait for ever on its source. An executor's thread would then keep the program from ending.
    threading.Thread(target=serve, name="voxpool-text", daemon=True).start()
    try:
        while True:
            result: Future[object] = Future()
            requests.put(result)
            piece = await asyncio.wrap_future(result)
            if piece is _END:
                return
            yield piece
    finally:
        requests.put(None)


class LiveText:
    """Cuts a text into segments while its pieces arrive, and also when its writer pauses.

    One task reads the pieces, so that their source is neither kept waiting by the speech nor moved between tasks.
    """

    def __init__(self, pieces: AsyncIterator[str], options: TextOptions, max_seconds: float) -> None:
        self._pieces = pieces
        self._parser = TextParser(clean=options.normalize)
        self._labels = Labels(options.labels) if options.labels else None
        self._splitter = Splitter(max_seconds, options, live=True)
        self._waiting: asyncio.Queue[WrittenSegment | None] = asyncio.Queue()
        self._segment_taken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def segments(self) -> AsyncGenerator[WrittenSegment | Pause, None]:
        """Give each segment once it is complete, and last the pause of a closing <break>.

        An error of the pieces' source is raised after the segments before it. An unfinished sentence is then dropped.
        """
        reader = asyncio.create_task(self._read())
        try:
            while True:
                segment = await self._waiting.get()
                if segment is None:
                    break
                self._segment_taken.set()
                yield segment
            await reader
        finally:
            if reader.cancel():  # Its owner cannot close the source while that is still running.
                await asyncio.wait([reader], timeout=_CLOSING_SECONDS)
            if reader.done() and not reader.cancelled():
                reader.exception()  # Nobody is left to tell, and this keeps asyncio from logging it.
        if self._splitter.closing_pause:
            yield self._splitter.closing_pause

    async def _read(self) -> None:
        """Read the text to its end, and queue its segments. Queue None last, even after an error."""
        try:
            async for piece in self._pieces:
                if piece is FLUSH:
                    self._offer(self._split(self._parser.flush(), final=True) + self._splitter.flush())
                elif piece:
                    await self._read_piece(piece)
            self._cancel_timer()
            self._offer(await asyncio.to_thread(self._close) if self._parser.holds_much else self._close())
        finally:
            self._cancel_timer()
            self._waiting.put_nowait(None)

    async def _read_piece(self, piece: str) -> None:
        """Read a piece in slices, no further ahead of the speech than the limit, and then watch for a pause."""
        self._cancel_timer()
        for start in range(0, len(piece), SLICE_LENGTH):
            self._offer(self._split(self._parser.feed(piece[start : start + SLICE_LENGTH])))
            await asyncio.sleep(0)
            while self._waiting.qsize() > _MAX_WAITING_SEGMENTS:
                self._segment_taken.clear()
                await self._segment_taken.wait()
        self._timer = asyncio.get_running_loop().call_later(_WRITER_PAUSE_SECONDS, self._on_pause)

    def _on_pause(self) -> None:
        """Offer what looks complete, now that the writer has paused, and watch for a long pause."""
        self._offer(self._split(self._parser.rest()) + self._splitter.rest())
        delay = _LONG_PAUSE_SECONDS - _WRITER_PAUSE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay, self._on_long_pause)

    def _on_long_pause(self) -> None:
        """Offer the unfinished sentence too, if it ends as a sentence or a clause does."""
        self._offer(self._splitter.rest(long=True))

    def _cancel_timer(self) -> None:
        """Stop watching for a pause."""
        if self._timer:
            self._timer.cancel()

    def _close(self) -> list[WrittenSegment]:
        """Return the segments that the end of the text completes."""
        return self._split(self._parser.close(), final=True) + self._splitter.close()

    def _split(self, blocks: list[Block], *, final: bool = False) -> list[WrittenSegment]:
        """Find the speakers' labels among blocks, and return the segments that the blocks complete."""
        if self._labels:
            blocks = self._labels.feed(blocks)
            if final:
                blocks += self._labels.flush()
        return self._splitter.feed(blocks)

    def _offer(self, segments: list[WrittenSegment]) -> None:
        """Put segments where the speech takes them from."""
        for segment in segments:
            self._waiting.put_nowait(segment)
