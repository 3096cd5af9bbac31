"""The unit of speech: a stretch of text that the model says in one go."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import regex

from voxpool.text.blocks import NO_PAUSE, Pause
from voxpool.text.characters import HINT, UNSPACED, is_finished
from voxpool.text.duration import estimate_seconds

_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"
_OPENING = r"[\p{Ps}\p{Pi}\p{Sc}]"
_LETTER = rf"(?:{HINT}|(?!{_CHARACTER})[\p{{L}}\p{{N}}])"
# A word starts with the punctuation that leads it. All up to the next word's start belongs to it, a lone dash too.
_WORD = regex.compile(
    rf"(?:(?<!\S)[^\s\p{{L}}\p{{N}}{{]{{0,8}}|{_OPENING}{{0,8}}?)"
    rf"(?:{_CHARACTER}(?:{HINT})?|{_LETTER}(?:{HINT}|(?!{_CHARACTER}|{_OPENING}{_CHARACTER})[^\s，。、；！？])*)"
)
_ENDING = regex.compile(r"(?r)[\s,;:，；：、،—–-]*(?P<closers>[\p{Pe}\p{Pf}\p{Pi}\"']*)$")
_ENDS_CLAUSE = regex.compile(r"(?r)[\p{Terminal_Punctuation}…—–-][\p{Pe}\p{Pf}\"'*_]*$")
_ENDS_UNSPACED = regex.compile(rf"(?r){UNSPACED}\P{{L}}*$")
_ENDS_IN_DEVANAGARI = regex.compile(r"(?r)\p{Devanagari}\P{L}*$")


class Edit(NamedTuple):
    """A change from the written text to the spoken one: `written[start:end]` is said as `spoken`."""

    start: int
    end: int
    spoken: str


class WrittenWord(NamedTuple):
    """A word as written, with its punctuation, and the range of the spoken text that says it, which may be empty."""

    text: str
    start: int
    end: int


@dataclass(frozen=True)
class TextSegment:
    """A segment in two forms: as written, for subtitles, and as spoken, for the model."""

    written: str
    spoken: str
    pause: Pause  # The pause before it.
    speaker: str | None = None  # A label, or the name in a <voice> tag.
    edits: tuple[Edit, ...] = ()  # What turns `written` into `spoken`, in order.
    continued: bool = False  # Its sentence goes on in the next segment.
    chapter: int = 0  # The index of its chapter in `Book.chapters`.

    @property
    def sentence(self) -> str:
        """`spoken` with a closing mark, as the model is given it. Without one it often drops the last syllable."""
        return _end_clause(self.spoken) if self.continued else end_sentence(self.spoken)

    @cached_property
    def words(self) -> tuple[WrittenWord, ...]:
        """The written words, whose ranges cover `spoken` in order. Chinese and Japanese go by character."""
        written = [0, *_word_starts(self.written)[1:]]
        spoken = [0, *self._spoken_offsets(written[1:]), len(self.spoken)]
        texts = [self.written[start:end].strip() for start, end in zip(written, [*written[1:], None], strict=True)]
        return tuple(map(WrittenWord, texts, spoken, spoken[1:]))

    def _spoken_offsets(self, offsets: list[int]) -> list[int]:
        """Return the offset in `spoken` for each of these rising offsets in `written`."""
        result = []
        shift = 0  # How much longer than `written` the edits so far have made `spoken`.
        index = 0
        for edit in self.edits:
            inside = []
            while index < len(offsets) and offsets[index] < edit.end:
                if offsets[index] <= edit.start:
                    result.append(offsets[index] + shift)
                else:
                    inside.append(offsets[index] - edit.start)
                index += 1
            cuts = _matching_cuts(self.written[edit.start : edit.end], inside, edit.spoken)
            result += [edit.start + shift + cut for cut in cuts]
            shift += len(edit.spoken) - (edit.end - edit.start)
        return result + [offset + shift for offset in offsets[index:]]


def apply_edits(written: str, edits: Iterable[Edit]) -> str:
    """Return the text that edits, which are in order, make of a written one."""
    parts = []
    position = 0
    for start, end, spoken in edits:
        parts += [written[position:start], spoken]
        position = end
    return "".join(parts) + written[position:]


def join_segments(segments: Sequence[TextSegment]) -> TextSegment:
    """Make one segment of several, with spaces between them. Their pauses, speakers and chapters are dropped."""
    edits = []
    offset = 0
    for segment in segments:
        edits += [Edit(offset + start, offset + end, spoken) for start, end, spoken in segment.edits]
        offset += len(segment.written) + 1
    written = " ".join(segment.written for segment in segments)
    return TextSegment(written, apply_edits(written, edits), NO_PAUSE, edits=tuple(edits))


def end_sentence(text: str) -> str:
    """Give a text the full stop of its writing system, in place of a comma if need be, unless it has one."""
    if is_finished(text):
        return text
    ending = _ENDING.search(text)
    body = text[: ending.start()]
    closers = str(ending["closers"])
    if is_finished(body):
        return body + closers
    if _ENDS_UNSPACED.search(body):
        return f"{body}{closers}。"
    if _ENDS_IN_DEVANAGARI.search(body):
        return f"{body}{closers}।"
    return f"{body}{closers}."


def _end_clause(text: str) -> str:
    """Give the first part of a sentence a comma, unless it has a mark of its own."""
    if _ENDS_CLAUSE.search(text):
        return text
    return f"{text}，" if _ENDS_UNSPACED.search(text) else f"{text},"


def _word_starts(text: str) -> list[int]:
    """Return the offset of each word, counting the punctuation that leads it."""
    return [word.start() for word in _WORD.finditer(text)]


def _matching_cuts(written: str, cuts: list[int], spoken: str) -> list[int]:
    """Return where to cut `spoken` between its words as `written` is cut: word for word, or else by length."""
    if not cuts:
        return []
    starts = _word_starts(spoken)[1:] or [len(spoken)]
    if len(starts) == len(cuts):
        return starts
    scale = len(spoken) / estimate_seconds(written)
    targets = (scale * estimate_seconds(written[:cut]) for cut in cuts)
    return [min((abs(start - target), start) for start in starts)[1] for target in targets]
