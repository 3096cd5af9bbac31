"""What is to be said, line by line: from a whole text, or from pieces that are still arriving."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import regex

from voxpool.errors import InvalidRequestError
from voxpool.text.cleanup import drop_front_matter, end_sentence, is_speakable, require_unicode
from voxpool.text.language import Language, detect_language
from voxpool.text.layout import NO_PAUSE, Pause, find_breaks
from voxpool.text.normalize import has_numbers, normalize
from voxpool.text.number_reader import NumberReader
from voxpool.text.splitter import MAX_SECONDS, SAMPLE_LENGTH, Part, Splitter, slices

Text = str | Iterable[str] | AsyncIterable[str]

_WRITER_PAUSE_SECONDS = 0.25  # after which a sentence that looks complete is taken to be
_MAX_WAITING_PARTS = 256
MAX_STYLE_LENGTH = 2000
_STYLE = regex.compile(rf"\s*\(([^()]{{0,{MAX_STYLE_LENGTH}}})\)\s*(?=\S)")
_NOTHING_TO_SPEAK = "The text has nothing to speak: it needs a letter or a digit."


@dataclass(frozen=True)
class Line:
    written: str  # for subtitles. Empty only in a last line that holds a closing <break/>
    spoken: str  # for the model
    pause: Pause  # before it

    @property
    def sentence(self) -> str:
        return end_sentence(self.spoken)


def check_text(text: object, split: bool = True) -> None:
    """Refuse now what can be known now, rather than when the speech gets there."""
    if not isinstance(text, str):
        if isinstance(text, bytes | bytearray) or not isinstance(text, Iterable | AsyncIterable):
            raise InvalidRequestError(
                f"The text must be a string or an iterable of strings, not {type(text).__name__}."
            )
        return
    require_unicode(text)
    if not is_speakable(text):
        raise InvalidRequestError(_NOTHING_TO_SPEAK)
    if "<" in text and find_breaks(text) and not split:
        raise InvalidRequestError("A <break/> tag needs split to be on.")


async def take_style(text: str | AsyncIterator[str]) -> tuple[str | None, str | AsyncIterator[str]]:
    """Separate the `(description)` that may open a text for VoxCPM2, so that it can be given to every segment."""
    if isinstance(text, str):
        opening = text
    else:
        opening = ""
        async for piece in text:
            opening += piece
            if not (found := _STYLE.match(opening, partial=True)) or not found.partial or len(opening) > SAMPLE_LENGTH:
                break
    style = None
    found = _STYLE.match(opening)
    if found and any(map(str.isalpha, found[1])) and (not isinstance(text, str) or is_speakable(text[found.end() :])):
        style, opening = found[1], opening[found.end() :]
    return style, opening if isinstance(text, str) else _chain(opening, text)


async def _chain(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for piece in rest:
        yield piece


async def pieces_of(text: Iterable[str] | AsyncIterable[str]) -> AsyncIterator[str]:
    async for piece in text if isinstance(text, AsyncIterable) else _without_blocking(text):
        if piece is None:  # as OpenAI's client gives for a chunk without text
            continue
        if not isinstance(piece, str):
            raise InvalidRequestError(f"Pieces of text must be strings, not {type(piece).__name__}.")
        require_unicode(piece)
        yield piece


async def _without_blocking(text: Iterable[str]) -> AsyncIterator[str]:
    """A plain iterator may wait for ever on its source. An executor's thread would then keep the program alive."""

    def fetch(pieces: Iterator[str], result: Future[list[str]]) -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(list(itertools.islice(pieces, 1)))
            except Exception as error:
                result.set_exception(error)

    pieces = iter(text)
    while True:
        result: Future[list[str]] = Future()
        threading.Thread(target=fetch, args=(pieces, result), name="voxpool-text", daemon=True).start()
        if not (fetched := await asyncio.wrap_future(result)):
            return
        yield fetched[0]


async def read_lines(
    text: str | AsyncIterator[str], max_seconds: float, numbers: NumberReader | None
) -> AsyncGenerator[Line, None]:
    """Lines of at most `max_seconds`, made as they are asked for. With `numbers`, they are cleaned and normalised."""
    if numbers and isinstance(text, str):
        text = drop_front_matter(text)
    sample = text[:SAMPLE_LENGTH] if isinstance(text, str) else ""
    splitter = Splitter(max_seconds, clean=numbers is not None, live=not isinstance(text, str), sample=sample)
    parts = _whole_parts(text, splitter) if isinstance(text, str) else _live_parts(text, splitter)
    language: Language = detect_language(sample) if numbers else "other"
    said_something = False
    async with contextlib.aclosing(parts):
        async for part in parts:
            spoken = part.text
            if numbers:
                language = detect_language(spoken, language)
                if has_numbers(spoken, language):
                    spoken = await asyncio.wrap_future(
                        numbers.executor.submit(normalize, spoken, language, numbers.read)
                    )
                else:
                    spoken = normalize(spoken, language, numbers.read)
            said_something = True
            yield Line(part.text, spoken, part.pause)
    if not said_something:
        raise InvalidRequestError(_NOTHING_TO_SPEAK)


async def read_as_one_line(text: str | AsyncIterator[str], numbers: NumberReader | None) -> AsyncGenerator[Line, None]:
    if not isinstance(text, str):
        check_text(text := "".join([piece async for piece in text]), split=False)
    spoken = " ".join([line.spoken async for line in read_lines(text, MAX_SECONDS, numbers)]) if numbers else text
    yield Line(text, spoken, NO_PAUSE)


async def _whole_parts(text: str, splitter: Splitter) -> AsyncGenerator[Part, None]:
    for index, piece in enumerate(slices(text)):
        if index:
            await asyncio.sleep(0)  # pages of nothing but decoration must not hold the event loop
        for part in splitter.feed(piece):
            yield part
    for part in splitter.close():
        yield part


async def _live_parts(pieces: AsyncIterator[str], splitter: Splitter) -> AsyncGenerator[Part, None]:
    """One task reads the pieces, so that their source is neither kept waiting by the speech nor moved between tasks."""
    waiting: asyncio.Queue[Part | None] = asyncio.Queue()
    taken = asyncio.Event()

    def offer(parts: list[Part]) -> None:
        for part in parts:
            waiting.put_nowait(part)

    async def read() -> None:
        rest: asyncio.TimerHandle | None = None
        try:
            async for piece in pieces:
                if rest:
                    rest.cancel()
                for short_piece in slices(piece):
                    offer(splitter.feed(short_piece))
                    await asyncio.sleep(0)
                    while waiting.qsize() > _MAX_WAITING_PARTS:
                        taken.clear()
                        await taken.wait()
                rest = asyncio.get_running_loop().call_later(_WRITER_PAUSE_SECONDS, lambda: offer(splitter.rest()))
            offer(splitter.close())
        finally:
            if rest:
                rest.cancel()
            waiting.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while part := await waiting.get():
            taken.set()
            yield part
        await reader
    finally:
        if not reader.cancel() and not reader.cancelled():
            reader.exception()  # nobody is left to tell
