"""Gathering sentences into the segments that the model speaks one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import regex

from voxpool.text.blocks import (
    CLAUSE,
    MAX_BREAK_SECONDS,
    NO_PAUSE,
    SENTENCE,
    Block,
    Language,
    Pause,
    Span,
    Speaker,
    Wrap,
    plain_text,
)
from voxpool.text.characters import is_finished, is_speakable, may_end_here
from voxpool.text.duration import characters_within, estimate_seconds
from voxpool.text.options import TextOptions
from voxpool.text.split.sentences import LOOK_AHEAD, Sentences

MAX_SECONDS = 16.0  # The voice drifts after about 20 s, and an estimate can be a quarter short.
SLICE_LENGTH = 512  # A long text is worked on in slices of this many characters.
_MAX_SENTENCE_LENGTH = 600  # In characters. Only a text that is mostly accents, which take no time, gets so far.
_USUAL_SECONDS = 10.0  # Sentences are gathered up to this length.
_SHORTEST_SECONDS = 1.5  # Less than this is no segment of its own if the next sentence fits beside it.
_OPENING_SECONDS = 3.0  # A short first segment starts soonest, and this is enough of a voice for the rest to follow.
_FIRST_CLAUSE_SECONDS = 0.6
_SPACES = regex.compile(r"\s+")


@dataclass(frozen=True)
class WrittenSegment:
    """A segment that has been cut, but not yet put into spoken words."""

    blocks: tuple[str | Span | Language, ...]  # The first is the language with which it starts.
    pause: Pause  # The pause before it.
    speaker: str | None = None
    continued: bool = False  # Its sentence goes on in the next segment.

    @property
    def text(self) -> str:
        """Its words as they are written."""
        return plain_text(self.blocks).strip()


def merge_pauses(first: Pause, second: Pause) -> Pause:
    """Return the pause where two meet. Exact ones add up to at most 60 s and replace others. Else the longer holds."""
    if first.exact and second.exact:
        return Pause(min(first.seconds + second.seconds, MAX_BREAK_SECONDS), exact=True)
    return max(first, second, key=lambda pause: (pause.exact, pause.seconds))


class Splitter:
    """Cuts blocks at sentence ends into segments of at most `max_seconds`.

    `live` is for text that is still being written: it gives the first clause, and then each sentence, once complete.
    `sample` is the start of the text, if that is known in advance.
    """

    def __init__(self, max_seconds: float, options: TextOptions, *, live: bool, sample: str = "") -> None:
        self._max_seconds = max_seconds
        self._live = live
        self._sentences = Sentences(options.language, options.lexicon)
        is_short = 0 < len(sample) < SLICE_LENGTH and estimate_seconds(sample) <= max_seconds
        self._gathers_all = is_short and not options.steady  # A text that fits in one segment stays in one.
        self._opens_short = not is_short and not options.steady
        self._gathered = ""  # Complete sentences, which wait for more.
        self._sentence = ""  # The sentence that is being written.
        self._marks: list[tuple[int, Span | Language]] = []  # Each has its offset in those two texts together.
        self._language = Language(None)  # The language at the start of the gathered text.
        self._speaker: str | None = None
        self._pause = NO_PAUSE  # The pause before the next segment.
        self._has_started = False
        self._ready: list[WrittenSegment] = []

    @property
    def closing_pause(self) -> Pause | None:
        """The pause that a <break> after the last segment asks for."""
        return self._pause if self._pause.exact and self._has_started else None

    def feed(self, blocks: Iterable[Block]) -> list[WrittenSegment]:
        """Take more blocks, and return the segments that they complete."""
        for block in blocks:
            if isinstance(block, str):
                for start in range(0, len(block), SLICE_LENGTH):
                    self._add_text(block[start : start + SLICE_LENGTH])
            elif isinstance(block, Wrap):
                self._add_text(block.text)
            elif isinstance(block, Span | Language):
                self._add_mark(block)
            elif isinstance(block, Speaker):
                self._add_pause(SENTENCE)
                self._speaker = block.name
            else:
                self._add_pause(block)
        return self._drain()

    def rest(self, *, long: bool = False) -> list[WrittenSegment]:
        """Return what looks complete, now that the writer has paused. After a `long` pause, "It is 3." does too."""
        self._cut_sentences(at_end=True)
        return self.flush() if long and may_end_here(self._sentence) else self._drain()

    def flush(self) -> list[WrittenSegment]:
        """Return everything so far. More may follow."""
        self._end_passage(SENTENCE if is_finished(self._sentence) else CLAUSE)
        return self._drain()

    def close(self) -> list[WrittenSegment]:
        """Return the last segments."""
        self._end_passage(NO_PAUSE)
        return self._drain()

    def _drain(self) -> list[WrittenSegment]:
        """Return the segments that have been made since the last call."""
        ready = self._ready
        self._ready = []
        return ready

    def _add_text(self, text: str) -> None:
        """Append text, with one space for each run of white space, and cut off the sentences that it completes."""
        text = _SPACES.sub(" ", text)
        self._sentence += text.lstrip(" ") if self._sentence.endswith(" ") else text
        if not self._gathers_all:  # A short text is looked through only once, at its end.
            self._cut_sentences()

    def _add_mark(self, mark: Span | Language) -> None:
        """Append a span or a change of language, and remember its place. A span without text is dropped."""
        offset = len(self._gathered) + len(self._sentence)
        if isinstance(mark, Language):
            if self._marks and self._marks[-1][0] == offset:  # The change before it covered no text.
                self._marks.pop()
            self._marks.append((offset, mark))
        elif mark.text:
            self._marks.append((offset, mark))
            self._sentence += mark.text
            self._cut_sentences()

    def _add_pause(self, pause: Pause) -> None:
        """End the segment, and lengthen the pause before the next. Only an exact pause can open a text."""
        self._end_passage(NO_PAUSE)
        if self._has_started or pause.exact:
            self._pause = merge_pauses(self._pause, pause)

    def _end_passage(self, pause_after: Pause) -> None:
        """Make segments of all the text that there is, and have `pause_after` follow the last."""
        self._cut_sentences(at_end=True, complete=True)
        self._gather(len(self._sentence))
        self._emit(pause_after)

    def _cut_sentences(self, *, at_end: bool = False, complete: bool = False) -> None:
        """Gather each sentence that is complete, and each part of one that is too long.

        It makes a segment at once in a live text, after a cut inside a sentence, and when the opening is long enough.
        With `at_end`, no more text is awaited to tell whether a stop ends a sentence. With `complete`, none will come.
        """
        while self._sentence:
            cut = self._find_cut(at_end, complete)
            if cut is None:
                return
            end, pause = cut
            if pause is SENTENCE and self._sentence[end - 1].isascii() and self._sentence[end : end + 1].isupper():
                self._restore_space(end)
            self._gather(end)
            is_opening = not self._has_started and self._opens_short
            if self._live or pause is CLAUSE or (is_opening and estimate_seconds(self._gathered) >= _OPENING_SECONDS):
                self._emit(pause)

    def _find_cut(self, at_end: bool, complete: bool) -> tuple[int, Pause] | None:
        """Return where to cut the sentence that is being written and the pause there, or None to wait for more."""
        text = self._sentence
        spans = [
            range(offset - len(self._gathered), offset - len(self._gathered) + len(mark.text))
            for offset, mark in self._marks
            if isinstance(mark, Span)
        ]
        limit = characters_within(text[:_MAX_SENTENCE_LENGTH], self._max_seconds)
        end, is_found = self._sentences.sentence_end(text, limit, spans, at_end=at_end)
        if self._live and not self._has_started:
            earliest = characters_within(text[:limit], _FIRST_CLAUSE_SECONDS)
            clause = self._sentences.clause_end(text, earliest, end, spans, at_end=at_end and not complete)
            if clause and (not is_found or clause < end):
                return clause, CLAUSE
        if is_found:
            return end, SENTENCE
        if len(text) <= (limit if complete else limit + LOOK_AHEAD):
            return None
        return self._sentences.least_bad_cut(text, limit, spans), CLAUSE

    def _restore_space(self, index: int) -> None:
        """Put back the space that a writer left out between two sentences."""
        self._sentence = f"{self._sentence[:index]} {self._sentence[index:]}"
        place = len(self._gathered) + index
        self._marks = [(offset + 1 if offset >= place else offset, mark) for offset, mark in self._marks]

    def _gather(self, length: int) -> None:
        """Gather the sentence's first `length` characters. If they do not fit, first make a segment of what waits."""
        sentence = self._sentence[:length]
        self._sentence = self._sentence[length:]
        if self._gathered:
            seconds = estimate_seconds(self._gathered + sentence)
            is_enough = seconds > _USUAL_SECONDS and estimate_seconds(self._gathered) > _SHORTEST_SECONDS
            if seconds > self._max_seconds or (is_enough and not self._gathers_all):
                self._emit(SENTENCE)
        self._gathered += sentence

    def _emit(self, pause_after: Pause) -> None:
        """Make a segment of the gathered text, to be followed by `pause_after`. Drop text with nothing to speak."""
        if not self._gathered:
            return
        text = self._gathered
        blocks = self._take_gathered()
        has_alias = any(isinstance(block, Span) and is_speakable(block.alias or "") for block in blocks)
        if has_alias or is_speakable(text):
            self._ready.append(WrittenSegment(blocks, self._pause, self._speaker, continued=pause_after is CLAUSE))
            self._pause = pause_after
            self._has_started = True

    def _take_gathered(self) -> tuple[str | Span | Language, ...]:
        """Remove the gathered text and its marks, and return them as blocks."""
        text = self._gathered
        blocks: list[str | Span | Language] = [self._language]
        position = 0
        for offset, mark in self._marks:
            if offset >= len(text):
                break
            blocks += [text[position:offset], mark]
            if isinstance(mark, Language):
                self._language = mark
                position = offset
            else:
                position = offset + len(mark.text)
        self._marks = [(offset - len(text), mark) for offset, mark in self._marks if offset >= len(text)]
        self._gathered = ""
        return (*blocks, text[position:])
