"""Text, whole or in pieces, into the parts that the model speaks one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import regex

from voxpool.text import sentences
from voxpool.text.cleanup import is_speakable, strip_decoration
from voxpool.text.duration import characters_within, estimate_seconds
from voxpool.text.layout import CLAUSE, NO_PAUSE, SENTENCE, Layout, Pause

MAX_SECONDS = 16.0  # the voice drifts after about 20 s, and an estimate can be a quarter short
_USUAL_SECONDS = 10.0  # sentences are gathered up to this
_OPENING_SECONDS = 3.0  # a short first part starts soonest, and this is enough of a voice for the rest to follow
_FIRST_CLAUSE_SECONDS = 0.6
SAMPLE_LENGTH = 2048  # how much of a whole text's start is enough to tell its wrapping and its language
_SLICE = 512
_SPACES = regex.compile(r"\s+")
_FULL_STOP = regex.compile(r"(?r)\.$")
_AT_REST = regex.compile(r"(?r)[\p{Sentence_Terminal}…,;:，；：][\p{Pe}\p{Pf}\"'*_]*\s*$")


@dataclass(frozen=True)
class Part:
    text: str  # empty only in a last part that holds a closing <break/>
    pause: Pause  # before it


class Splitter:
    """Cuts at sentence ends into parts of at most `max_seconds`. Where the pieces were cut makes no difference.

    `live` is for text that is still being written: it gives the first clause, and then each sentence, once complete.
    """

    def __init__(self, max_seconds: float, *, clean: bool, live: bool, sample: str = "") -> None:
        self._max_seconds = max_seconds
        self._clean = clean
        self._live = live
        self._layout = Layout(sample)
        # A text that fits in one part stays in one.
        self._gather_all = bool(sample) and len(sample) < _SLICE and estimate_seconds(sample) <= max_seconds
        self._prose = ""  # the sentence being written
        self._gathered = ""  # complete sentences, waiting for more
        self._pause = NO_PAUSE
        self._started = False
        self._ready: list[Part] = []

    def feed(self, piece: str) -> list[Part]:
        self._take(self._layout.feed(piece))
        return self._drain()

    def rest(self) -> list[Part]:
        """The writer has paused: give what looks complete, without waiting to see what follows it."""
        if _AT_REST.search(self._layout.held_back) and "<" not in self._layout.held_back:
            self._take(self._layout.feed("", final=True))
        if not self._layout.held_back:
            self._cut(at_end=True)
            if self._layout.at_line_start and _FULL_STOP.search(self._prose):  # "It is 3." and then a new line
                self._end_passage(SENTENCE)
        return self._drain()

    def close(self) -> list[Part]:
        self._take(self._layout.feed("", final=True))
        self._end_passage()
        if self._pause.exact and self._started:
            self._ready.append(Part("", self._pause))
        return self._drain()

    def _drain(self) -> list[Part]:
        ready, self._ready = self._ready, []
        return ready

    def _take(self, items: list[str | Pause]) -> None:
        for item in items:
            if isinstance(item, str):
                self._prose = _SPACES.sub(" ", self._prose + item)
                self._cut()
            else:
                self._end_passage()
                if self._started or item.exact:
                    self._pause = self._pause.merge(item)

    def _end_passage(self, pause_after: Pause = NO_PAUSE) -> None:
        self._cut(complete=True)
        self._gather(self._prose)
        self._prose = ""
        self._emit(pause_after)

    def _cut(self, *, at_end: bool = False, complete: bool = False) -> None:
        while text := self._prose:
            limit = characters_within(text, self._max_seconds)
            end, pause = sentences.sentence_end(text, limit, at_end=at_end), SENTENCE
            if self._live and not self._started:
                earliest = characters_within(text, _FIRST_CLAUSE_SECONDS)
                clause = sentences.clause_end(text, earliest, limit, at_end=at_end)
                if clause and (end is None or clause < end):
                    end, pause = clause, CLAUSE
            if end is None:
                if len(text) <= limit + (0 if complete else sentences.LOOK_AHEAD):
                    return
                end, pause = sentences.least_bad_cut(text, limit), CLAUSE
            self._prose = text[end:]
            self._gather(text[:end])
            opened = not self._started and not self._gather_all and estimate_seconds(self._gathered) >= _OPENING_SECONDS
            if self._live or opened or pause is CLAUSE:
                self._emit(pause)

    def _gather(self, sentence: str) -> None:
        seconds = estimate_seconds(self._gathered + sentence)
        enough = not self._gather_all and seconds > _USUAL_SECONDS and estimate_seconds(self._gathered) > 1.5
        if enough or seconds > self._max_seconds:
            self._emit(SENTENCE)
        self._gathered += sentence

    def _emit(self, pause_after: Pause) -> None:
        text, self._gathered = self._gathered.strip(), ""
        if self._clean and text:
            text = strip_decoration(text)
        if is_speakable(text):
            self._ready.append(Part(text, self._pause))
            self._pause = pause_after
            self._started = True


def slices(text: str) -> Iterator[str]:
    """A long text as pieces to feed, so that a book's first part is ready as soon as a line's would be."""
    return (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
