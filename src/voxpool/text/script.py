"""A request's text, from what the caller gave to the segments that the model speaks.

1. `read_script` parses the text into blocks (`parse/`). A book's reader has done so already.
2. `Script.segments` cuts the blocks into segments (`split/`), and puts each into spoken words (`normalize/`).
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import regex

from voxpool.errors import InvalidRequestError, NothingToSpeakError
from voxpool.text.blocks import CHAPTER, NO_PAUSE, Block, Pause, Span, Speaker
from voxpool.text.book import Book
from voxpool.text.characters import compose, is_speakable, require_unicode
from voxpool.text.normalize.normalizer import Normalizer
from voxpool.text.normalize.segments import SegmentNormalizer
from voxpool.text.options import TextOptions
from voxpool.text.parse.labels import Labels, speaker_key
from voxpool.text.parse.parser import SAMPLE_LENGTH, TextParser, is_plain_line
from voxpool.text.segment import TextSegment, join_segments
from voxpool.text.split.splitter import MAX_SECONDS, SLICE_LENGTH, Splitter, WrittenSegment, merge_pauses
from voxpool.text.streaming import FLUSH, LiveText, Text, checked_pieces

Segments = AsyncGenerator[TextSegment | Pause, None]

MAX_INSTRUCTIONS_LENGTH = 2000
_BRACKET_STYLE = regex.compile(rf"\s*[(（]([^()（）]{{0,{MAX_INSTRUCTIONS_LENGTH}}})[)）]\s*(?=\S)")
_NOTHING_TO_SPEAK = "The text has nothing to speak: it needs a letter or a digit."
_BLOCKS_AT_ONCE = 2000  # So many blocks are surveyed before other tasks get their turn.


class Script:
    """A request's parsed text. Of a text that is still arriving, only the instructions are known in advance."""

    def __init__(
        self, options: TextOptions, instructions: str | None = None, pieces: AsyncIterator[str] | None = None
    ) -> None:
        """Give it the `pieces` of a text that is still arriving, or else call `read_whole`."""
        self.instructions = instructions  # The words of a bracket style.
        self.speakers: list[str] = []  # The names that its <voice> tags give.
        self.pause_seconds = 0.0  # The sum of its <break> tags.
        self.num_characters = 0  # The length of its words, without markup.
        self._options = options
        self._chapters: list[Sequence[Block]] = []
        self._pieces = pieces

    def segments(self, max_seconds: float, normalizer: Normalizer) -> Segments:
        """Give segments of at most `max_seconds`, made as they are asked for. A bare `Pause` comes only last.

        Without `split`, all is one segment of any length. If no words come, it raises `NothingToSpeakError`.
        """
        if not self._options.split:
            return self._one_segment(normalizer)
        if self._pieces:
            return self._live_segments(self._pieces, max_seconds, normalizer)
        return self._whole_segments(max_seconds, normalizer)

    async def read_whole(self, text: str | Book) -> None:
        """Parse a whole text, and fill in `speakers`, `pause_seconds` and `num_characters`.

        It refuses a text with nothing to speak, a bad <break>, and any <break> if `split` is off.
        """
        if isinstance(text, Book):
            self._chapters = [chapter.blocks for chapter in text.chapters]
        elif self._options.split or self._options.normalize:
            self._chapters = [await _parse(text, self._options.normalize)]
        else:
            # The text reaches the model as it stands. It is parsed only to refuse a <break>, which would be spoken.
            self._chapters = [[text, *filter(_is_break, await _parse(text, clean=False))]]

        speakers: dict[str, None] = {}
        has_words = False
        for index, block in enumerate(block for blocks in self._chapters for block in blocks):
            if index % _BLOCKS_AT_ONCE == _BLOCKS_AT_ONCE - 1:
                await asyncio.sleep(0)
            if isinstance(block, str | Span):
                words = block if isinstance(block, str) else block.alias or block.text
                self.num_characters += len(words)
                has_words = has_words or is_speakable(words)
            elif isinstance(block, Speaker) and block.name and self._options.split:
                speakers[block.name] = None
            elif isinstance(block, Pause) and block.exact:
                if not self._options.split:
                    raise InvalidRequestError("A <break/> tag needs split to be on.")
                self.pause_seconds += block.seconds
        self.speakers = list(speakers)
        if not has_words:
            raise NothingToSpeakError(_NOTHING_TO_SPEAK)

    async def _whole_segments(self, max_seconds: float, normalizer: Normalizer) -> Segments:
        """Give each chapter's segments, and last a closing <break>. No chapter's cuts or words depend on another."""
        pause = NO_PAUSE  # What is left over from the chapter before.
        closing_pause = None
        has_spoken = False
        for index, blocks in enumerate(self._chapters):
            if self._options.labels:
                blocks = await _find_labels(blocks, self._options.labels)
            sample = _sample(blocks)
            splitter = Splitter(max_seconds, self._options, live=False, sample=sample)
            segment_normalizer = SegmentNormalizer(self._options, normalizer, self._options.context or sample)
            async with contextlib.aclosing(_split(blocks, splitter)) as written_segments:
                async for written in written_segments:
                    segment = await segment_normalizer.normalize(written)
                    if index:
                        segment = replace(segment, chapter=index, pause=merge_pauses(pause, segment.pause))
                    yield segment
                    pause = NO_PAUSE
                    closing_pause = None
                    has_spoken = True
            closing_pause = splitter.closing_pause or closing_pause
            if has_spoken:
                pause = closing_pause or CHAPTER
        if not has_spoken:
            raise NothingToSpeakError(_NOTHING_TO_SPEAK)
        if closing_pause:
            yield closing_pause

    async def _live_segments(self, pieces: AsyncIterator[str], max_seconds: float, normalizer: Normalizer) -> Segments:
        """Give the segments of a text that is still arriving, and last the pause of a closing <break>."""
        segment_normalizer = SegmentNormalizer(self._options, normalizer)
        has_spoken = False
        async with contextlib.aclosing(LiveText(pieces, self._options, max_seconds).segments()) as items:
            async for item in items:
                has_spoken = True
                yield item if isinstance(item, Pause) else await segment_normalizer.normalize(item)
        if not has_spoken:
            raise NothingToSpeakError(_NOTHING_TO_SPEAK)

    async def _one_segment(self, normalizer: Normalizer) -> Segments:
        """Give the whole text as one segment, after waiting for all its pieces. A book needs `split`."""
        if self._pieces:
            await self.read_whole("".join([piece async for piece in self._pieces]))
        if self._options.normalize:
            parts = [part async for part in self._whole_segments(MAX_SECONDS, normalizer)]
            yield join_segments([part for part in parts if isinstance(part, TextSegment)])
        else:
            written = WrittenSegment(tuple(block for block in self._chapters[0] if isinstance(block, str)), NO_PAUSE)
            yield await SegmentNormalizer(self._options, normalizer).normalize(written)


async def read_script(text: Text | Book, options: TextOptions) -> Script:
    """Parse and check a whole text. Of one in pieces, wait only for as many as `bracket_style` needs."""
    instructions = None
    if isinstance(text, str):
        require_unicode(text)
        if options.bracket_style:
            instructions, text = _take_bracket_style(text, is_whole=True)
    if isinstance(text, str | Book):
        script = Script(options, instructions)
        await script.read_whole(text)
        return script

    if isinstance(text, bytes | bytearray) or not isinstance(text, Iterable | AsyncIterable):
        raise InvalidRequestError(f"The text must be a string or an iterable of strings, not {type(text).__name__}.")
    pieces = checked_pieces(text)
    if options.bracket_style:
        instructions, pieces = await _await_bracket_style(pieces)
    return Script(options, instructions, pieces)


async def unused_labels(texts: Iterable[str | Book], labels: Collection[str]) -> list[str]:
    """Return the labels that open no line of the texts, and that no <voice> tag names. A bad text uses none."""
    unused = {speaker_key(label): label for label in labels}
    for text in texts:
        if not unused:
            break
        chapters: list[Sequence[Block]] = []
        if isinstance(text, Book):
            chapters = [chapter.blocks for chapter in text.chapters]
        else:
            with contextlib.suppress(InvalidRequestError):  # A bad text is refused when it is spoken.
                chapters = [await _parse(text, clean=True)]
        for blocks in chapters:
            for block in await _find_labels(blocks, list(labels)):
                if isinstance(block, Speaker) and block.name:
                    unused.pop(speaker_key(block.name), None)
    return list(unused.values())


async def _parse(text: str, clean: bool) -> list[Block]:
    """Parse a whole text in slices, between which other tasks get their turn."""
    if is_plain_line(text):
        return [compose(text) if clean else text]
    parser = TextParser(clean=clean, sample=text[:SAMPLE_LENGTH])
    blocks = []
    for start in range(0, len(text), SAMPLE_LENGTH):
        if start:
            await asyncio.sleep(0)
        piece = text[start : start + SAMPLE_LENGTH]
        blocks += parser.feed(compose(piece) if clean else piece)
    blocks += await asyncio.to_thread(parser.close) if parser.holds_much else parser.close()
    return blocks


async def _find_labels(blocks: Sequence[Block], names: Sequence[str]) -> list[Block]:
    """Return the blocks with a `Speaker` in place of each label."""
    labels = Labels(names)
    result = []
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        if start:
            await asyncio.sleep(0)
        result += labels.feed(blocks[start : start + _BLOCKS_AT_ONCE])
    return result + labels.flush()


async def _split(blocks: Iterable[Block], splitter: Splitter) -> AsyncGenerator[WrittenSegment, None]:
    """Give a chapter's segments. Other tasks get their turn even during pages that have nothing to speak."""
    work = 0
    for block in _sliced(blocks):
        for segment in splitter.feed([block]):
            yield segment
        work += len(block) if isinstance(block, str) else 1
        if work >= SLICE_LENGTH:
            work = 0
            await asyncio.sleep(0)
    for segment in splitter.close():
        yield segment


def _sliced(blocks: Iterable[Block]) -> Iterator[Block]:
    """Give the blocks, with each long string in slices."""
    for block in blocks:
        if isinstance(block, str):
            yield from (block[start : start + SLICE_LENGTH] for start in range(0, len(block), SLICE_LENGTH))
        else:
            yield block


def _sample(blocks: Sequence[Block]) -> str:
    """Return the start of the written text, with a line break for each block that is no string or span."""
    sample = ""
    for block in blocks[:SAMPLE_LENGTH]:
        if isinstance(block, str):
            sample += block[:SAMPLE_LENGTH]
        elif sample:
            sample += block.text if isinstance(block, Span) else "\n"
        if len(sample) >= SAMPLE_LENGTH:
            break
    return sample[:SAMPLE_LENGTH]


def _is_break(block: Block) -> bool:
    """Tell whether a block is the pause of a <break> tag."""
    return isinstance(block, Pause) and block.exact


def _take_bracket_style(text: str, *, is_whole: bool) -> tuple[str | None, str]:
    """Return the instructions in the brackets that open a text, if there are any, and the text without them.

    Brackets without a letter hold no instructions. Nor do those of a whole text that has no other words.
    """
    found = _BRACKET_STYLE.match(text)
    if not found or not any(character.isalpha() for character in found[1]):
        return None, text
    rest = text[found.end() :]
    if is_whole and not is_speakable(rest):
        return None, text
    return found[1], rest


async def _await_bracket_style(pieces: AsyncIterator[str]) -> tuple[str | None, AsyncIterator[str]]:
    """Read pieces until it is clear whether brackets open the text. Return the instructions, and the other pieces."""
    opening = ""
    flushes = []
    async for piece in pieces:
        opening += piece
        # A flush straight after the brackets has nothing to speak yet.
        if piece is FLUSH and opening.strip()[-1:] not in ("", ")", "）"):
            flushes.append(piece)
            break
        found = _BRACKET_STYLE.match(opening, partial=True)
        if not found or not found.partial or len(opening) > SAMPLE_LENGTH:
            break
    instructions, opening = _take_bracket_style(opening, is_whole=False)

    async def all_pieces() -> AsyncIterator[str]:
        """Give what has been read, and then the rest."""
        for piece in (opening, *flushes):
            yield piece
        async for piece in pieces:
            yield piece

    return instructions, all_pieces()
