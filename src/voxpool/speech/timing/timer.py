"""Settling the start and end of each of a segment's words while its audio arrives."""

from collections.abc import Sequence

import numpy as np

from voxpool.audio import Samples
from voxpool.checkpoint.config import ModelConfig
from voxpool.messages.sequence import FinishReason
from voxpool.speech.events import WordTiming
from voxpool.speech.timing.guides import AttentionGuide, ExpectedWords, LetterGuide
from voxpool.speech.timing.sounds import SHORTEST_PAUSE_SECONDS, Sounds
from voxpool.text.segment import TextSegment
from voxpool.text.subtitles import Word

_NEAR_SECONDS = 0.2  # A clause's first word starts at the end of a pause that is this near.
_SHORTEST_SHARE = 0.3  # A word lasts at least this share of its estimate.
_PATIENCE_SECONDS = 1.0  # This long after twice its estimate, a word is over whatever its guide says.


class WordTimer:
    """Times a segment's words, in seconds of the model's audio. They are in order, apart, and leave out the pauses."""

    def __init__(
        self, segment: TextSegment, model: ModelConfig, token_ends: Sequence[int] = (), offset: float = 0.0
    ) -> None:
        """With `token_ends` and `offset`, as `AttentionGuide` takes them, it must be given each patch's attention."""
        self.timing: WordTiming = "aligned" if token_ends else "estimated"
        self.num_patches = 0  # How many it has been given.
        self.horizon = 0.0  # No word that is still to come starts before this.
        self._expected = ExpectedWords(segment)
        self._sounds = Sounds(model.patch_samples, model.patch_seconds)
        self._guide: AttentionGuide | LetterGuide = LetterGuide(self._expected, self._sounds)
        if token_ends:
            self._guide = AttentionGuide(self._expected, token_ends, model.patch_seconds, offset)
        self._num_tokens = len(token_ends)
        self._next = 0  # The index of the first word that has not been given out.
        self._next_start: float | None = None  # That word's start, once it is settled.

    def add(self, patches: Sequence[Samples], attention: Sequence[bytes], ending: FinishReason | None) -> list[Word]:
        """Return the words that more audio settles. `attention` is of all patches so far. `ending` says if they end.

        After "stop" every word has been given. Speech that was cut off leaves out those that it never reached.
        """
        words = []
        for patch in patches:
            self._sounds.add(patch)
            if isinstance(self._guide, AttentionGuide):
                self._guide.add(np.frombuffer(attention[self.num_patches], np.float16).reshape(-1, self._num_tokens))
                words += self._settle(None)  # Patch by patch, so that times do not depend on how patches were grouped.
            self.num_patches += 1
        if ending or isinstance(self._guide, LetterGuide):
            words += self._settle(ending)
        return words

    def _settle(self, ending: FinishReason | None) -> list[Word]:
        """Return each further word whose start and end are now known, and move the horizon."""
        expected = self._expected
        sounds = self._sounds
        words: list[Word] = []
        while self._next < len(expected.words):
            index = self._next
            if self._next_start is None:
                self._next_start = self._find_start(index, self.horizon, ending)
            start = self._next_start
            if start is None:
                break
            self.horizon = start
            following = self._find_start(index + 1, start, ending) if index + 1 < len(expected.words) else None
            may_go_on = not ending and sounds.now < start + 2 * expected.seconds[index] + _PATIENCE_SECONDS
            if following is None and may_go_on:
                return words
            self.horizon = sounds.now if following is None else following
            end = sounds.last_until(self.horizon)
            words.append(Word(expected.words[index].text, start, end if end > start else self.horizon))
            self._next += 1
            self._next_start = following
        self.horizon = sounds.now
        return words

    def _find_start(self, index: int, earliest: float, ending: FinishReason | None) -> float | None:
        """Return a word's start, once that is settled. Speech that was cut off never reaches its last words."""
        expected = self._expected
        sounds = self._sounds
        follows_word = self._next_start is not None
        guess = self._guide.start(index, ending == "stop") if index else 0.0
        start = None
        if guess is not None:
            if expected.opens_clause[index]:
                if not ending and sounds.now < guess + _NEAR_SECONDS + SHORTEST_PAUSE_SECONDS:
                    return None
                guess = sounds.pause_near(guess, _NEAR_SECONDS, earliest) or guess
            shortest = _SHORTEST_SHARE * expected.seconds[index - 1] if follows_word else 0.0
            start = sounds.first_from(max(guess, earliest + shortest))
        if start is not None or ending != "stop":
            return start
        # The speech is over, so the words that are left share what is left of it.
        text_left = expected.total_seconds - expected.before[index - 1]
        if not (follows_word and text_left):
            return earliest
        return earliest + max(0.0, sounds.end - earliest) * expected.seconds[index - 1] / text_left
