"""Cutting speech into cues that fit a screen: at the ends of sentences, else at clauses, and never inside a word."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import regex

from voxpool.text.blocks import NO_PAUSE
from voxpool.text.characters import count_columns
from voxpool.text.duration import estimate_seconds
from voxpool.text.segment import TextSegment
from voxpool.text.split.sentences import sentence_ends
from voxpool.text.subtitles import Caption, Segment, Word

_LINE_COLUMNS = 42
_CUE_SECONDS = 7.0
_LINGER_SECONDS = 0.5  # A cue stays for this long into a pause.

# These are the costs of a cut at each kind of place.
_AT_SENTENCE = -4.0
_AT_CLAUSE = 0.0
_BEFORE_CONJUNCTION = 4.0
_AT_WORD = 8.0
_INSIDE_PHRASE = 12.0
_INSIDE_WORD = 40.0
_CUE_COST = 3.0  # So two short sentences are better apart, and two short clauses are better together.
_FLASH_COST = 6.0  # A cue pays a share of this for the time by which it falls short of a second.

_ENDS_CLAUSE = regex.compile(r"(?r)(?:(?!\.)[\p{Term}…—–)]|\.\.\.)[^\p{L}\p{N}]*$")
_CONJUNCTIONS = frozenset("and but or so because that which who when while where if until although".split())
_LEADING_WORDS = frozenset("a an the of to in on at for with my your his her its our their and".split())
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_THAI = regex.compile(r"\p{Thai}")


class _Piece(NamedTuple):
    """A word, or a part of one, that is never cut. If a space comes before it, its text opens with that space."""

    text: str
    start: float
    end: float
    offset: int  # Where its first letter is in the segment's text.


class _Layout(NamedTuple):
    """The last cue of the cheapest way to show the pieces up to some place."""

    cost: float  # The cost of that cue and of all before it.
    first: int  # The index of its first piece.
    second_line: int  # The index of the piece that opens its second line, or the index after its last piece.


def captions(segments: Sequence[Segment], words: Sequence[Word]) -> list[Segment]:
    """Return cues of at most two lines. Without `words`, a segment's time is shared among its letters.

    With `words`, the cues show those alone, so a segment that has none gets no cue.
    """
    cues: list[Segment] = []
    starts = [word.start for word in words]
    first_word = 0
    for index, segment in enumerate(segments):
        is_last = index == len(segments) - 1
        end_word = len(words) if is_last else bisect_left(starts, segments[index + 1].start)
        cues += _caption_segment(segment, words[first_word:end_word] if words else _estimate_words(segment))
        first_word = end_word
    return cues


def _caption_segment(segment: Segment, words: Iterable[Word]) -> list[Caption]:
    """Return the cues of one segment. Each lingers into the pause after it, but lasts under 7 s."""
    word_starts = _find_word_starts(segment.text)
    pieces = list(_find_pieces(segment.text, words, word_starts))
    ends = sentence_ends(segment.text)
    costs = [_cost_of_cut(before, after, ends, word_starts) for before, after in pairwise(pieces)]
    cues = _cheapest_cues(pieces, [0.0, *costs, 0.0])
    for index, cue in enumerate(cues):
        next_start = cues[index + 1].start if index + 1 < len(cues) else segment.end
        lingering = max(cue.end, min(cue.end + _LINGER_SECONDS, next_start))
        cue.end = min(lingering, cue.start + _CUE_SECONDS - 1e-3)
    return cues


def _estimate_words(segment: Segment) -> Iterator[Word]:
    """Give a segment's words, with times that follow from their lengths."""
    words = TextSegment(segment.text, segment.text, NO_PAUSE).words
    return _share_time([word.text for word in words], segment.start, segment.end)


def _share_time(texts: list[str], start: float, end: float) -> Iterator[Word]:
    """Give each text its share of the time from `start` to `end`."""
    sums = [0.0, *accumulate(estimate_seconds(f"{text} ") for text in texts)]
    times = [start + (end - start) * passed / sums[-1] for passed in sums]
    return map(Word, texts, times, times[1:])


def _find_word_starts(text: str) -> set[int]:
    """Return the offsets at which words start, if the text is Chinese, Japanese or Thai and so does not show them."""
    if _THAI.search(text):
        return _boundaries(_budoux("thai").parse(text))
    if _KANA.search(text):
        return _boundaries(_budoux("japanese").parse(text))
    han = "".join(_HAN.findall(text))
    if not han:
        return set()

    import rjieba  # BudouX has a model of simplified Chinese too, but it cuts inside common words.

    starts = _boundaries(rjieba.cut(text))
    is_simplified = b"?" not in han.encode("gb2312", "replace")
    # jieba's dictionary has few traditional words, so there a cut needs BudouX to agree.
    return starts if is_simplified else starts & _boundaries(_budoux("traditional_chinese").parse(text))


def _boundaries(words: list[str]) -> set[int]:
    """Return the offset after each of the words that make up a text."""
    return set(accumulate(map(len, words)))


@cache
def _budoux(language: str) -> Any:
    """Load BudouX's model of where a language's lines may break."""
    import budoux

    return getattr(budoux, f"load_default_{language}_parser")()


def _find_pieces(text: str, words: Iterable[Word], word_starts: set[int]) -> Iterator[_Piece]:
    """Give a piece for each word of a text, and several for a word that is wider than a line."""
    position = 0
    for word in words:
        offset = max(position, text.find(word.text, position))
        space = " " if offset > position else ""
        position = offset + len(word.text)
        parts = _cut_wide_word(" ".join(word.text.split()), offset, word_starts)
        for part in _share_time(parts, word.start, word.end):
            yield _Piece(space + part.text, part.start, part.end, offset)
            offset += len(part.text)
            space = ""


def _cut_wide_word(word: str, offset: int, word_starts: set[int]) -> list[str]:
    """Return a word in parts that fit a line. In Thai, where such a word is a whole clause, they are its words."""
    if count_columns(word) <= _LINE_COLUMNS:
        return [word]
    parts = [""]
    for letter in regex.finditer(r"\X", word):
        is_full = count_columns(parts[-1] + letter[0]) > _LINE_COLUMNS
        if parts[-1] and (is_full or offset + letter.start() in word_starts):
            parts.append("")
        parts[-1] += letter[0]
    return parts


def _cost_of_cut(before: _Piece, after: _Piece, ends: set[int], word_starts: set[int]) -> float:
    """Return how bad a cut between two pieces is. `ends` are the offsets at which sentences end."""
    word = before.text.strip()
    following = after.text.strip()
    if not ends.isdisjoint(range(before.offset + 1, after.offset + 1)):
        return _AT_SENTENCE
    if _ENDS_CLAUSE.search(word):
        return _AT_CLAUSE
    if not after.text.startswith(" "):
        return _AT_WORD if after.offset in word_starts else _INSIDE_WORD
    is_title = word.endswith(".") and not following[:1].islower()  # As in "Capt. Reed" and "No. 5".
    if is_title or word.lower() in _LEADING_WORDS:
        return _INSIDE_PHRASE
    return _BEFORE_CONJUNCTION if following in _CONJUNCTIONS else _AT_WORD


def _cheapest_cues(pieces: list[_Piece], cut_costs: list[float]) -> list[Caption]:
    """Return the cues that cost least, by dynamic programming. `cut_costs[i]` is the cost of a cut before piece i."""
    edges = [0, *accumulate(count_columns(piece.text) for piece in pieces)]

    def width(first: int, end: int) -> int:
        """Return the columns that these pieces take on one line."""
        columns = edges[end] - edges[first]
        return columns - 1 if pieces[first].text.startswith(" ") else columns

    def line_breaks(first: int, end: int) -> Iterator[tuple[float, int]]:
        """Give the cost and the place of each line break with which these pieces fit one cue."""
        if end - first == 1 or width(first, end) <= _LINE_COLUMNS:
            yield 0.0, end
            return
        for middle in range(first + 1, end):
            upper = width(first, middle)
            lower = width(middle, end)
            if max(upper, lower) <= _LINE_COLUMNS:
                yield max(0.0, cut_costs[middle]) / 4 + abs(upper - lower) / _LINE_COLUMNS, middle

    best = [_Layout(0.0, 0, 0)]
    for end in range(1, len(pieces) + 1):
        layouts = []
        for first in reversed(range(end)):
            seconds = pieces[end - 1].end - pieces[first].start
            if end - first > 1 and (seconds > _CUE_SECONDS or width(first, end) > 2 * _LINE_COLUMNS + 1):
                break
            cost = best[first].cost + _CUE_COST + cut_costs[end] + _FLASH_COST * max(0.0, 1 - seconds)
            layouts += [_Layout(cost + extra, first, middle) for extra, middle in line_breaks(first, end)]
        best.append(min(layouts))

    cues = []
    end = len(pieces)
    while end:
        _, first, middle = best[end]
        lines = ["".join(piece.text for piece in line).strip() for line in (pieces[first:middle], pieces[middle:end])]
        cues.append(Caption("\n".join(filter(None, lines)), pieces[first].start, pieces[end - 1].end))
        end = first
    return cues[::-1]
