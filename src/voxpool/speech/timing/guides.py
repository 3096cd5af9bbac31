"""Two ways to a rough start for each of a segment's words, in seconds of the model's audio."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import regex

from voxpool.speech.timing.path import ForwardPath
from voxpool.speech.timing.sounds import Sounds
from voxpool.text.duration import estimate_seconds
from voxpool.text.segment import TextSegment

_ENDS_CLAUSE = regex.compile(r"[\p{Term}…—–)][^\p{L}\p{N}]*$")
_PUNCTUATION = regex.compile(r"\p{P}")
_USUAL_PACE = 0.87  # The seconds of sound for each estimated second.
_USUAL_PACE_WEIGHT = 2.0  # That pace counts as if it had been measured over this many seconds.


class ExpectedWords:
    """What is known of a segment's words before they are said."""

    def __init__(self, segment: TextSegment) -> None:
        self.words = segment.words
        spoken = [segment.spoken[word.start : word.end] for word in self.words]
        self.seconds = [estimate_seconds(_PUNCTUATION.sub("", each)) for each in spoken]
        self.before = [0.0, *accumulate(self.seconds)]  # The estimated seconds before each word, and before the end.
        self.total_seconds = self.before[-1]
        self.opens_clause = [False, *(bool(_ENDS_CLAUSE.search(each)) for each in spoken[:-1])]

    def tokens_a_patch(self, num_tokens: int, patch_seconds: float) -> float:
        """Return how many of the text's tokens the model should get through in one patch."""
        return num_tokens * patch_seconds / max(self.total_seconds, patch_seconds)


class AttentionGuide:
    """Takes a word to start `offset` seconds after the model's attention reaches its first token."""

    def __init__(self, expected: ExpectedWords, token_ends: Sequence[int], patch_seconds: float, offset: float) -> None:
        """`token_ends` has, for each watched token, the offset in the spoken text at which it ends."""
        self._first_tokens = [bisect_right(token_ends, word.start) for word in expected.words]
        self._path = ForwardPath(1, len(token_ends), expected.tokens_a_patch(len(token_ends), patch_seconds))
        self._patch_seconds = patch_seconds
        self._offset = offset
        self._place = 0.0  # Where the attention is, in tokens.
        self._num_patches = 0
        self._starts: list[float] = []

    def add(self, logits: np.ndarray) -> None:
        """Follow the attention of one more patch, which is `[heads, tokens]`."""
        # The mean of the logits favours what all heads agree on.
        places, _ = self._path.step(logits.mean(0, np.float32, keepdims=True))
        before = self._place
        self._place = float(places[0])
        while len(self._starts) < len(self._first_tokens):
            edge = self._first_tokens[len(self._starts)] - 0.5
            if self._place <= edge:
                break
            share = (edge - before) / (self._place - before) if edge > before else 0.0
            self._starts.append((self._num_patches - 1 + share) * self._patch_seconds + self._offset)
        self._num_patches += 1

    def start(self, word: int, is_whole: bool) -> float | None:
        """Return when the word with this index starts, if the attention has reached it. `is_whole` is ignored."""
        return self._starts[word] if word < len(self._starts) else None


class LetterGuide:
    """Shares the sound among the words by their letters. A pause near where a clause should end is its end."""

    def __init__(self, expected: ExpectedWords, sounds: Sounds) -> None:
        self._expected = expected
        self._sounds = sounds
        self._clause_starts = [expected.before[index] for index, opens in enumerate(expected.opens_clause) if opens]

    def start(self, word: int, is_whole: bool) -> float | None:
        """Return when the word with this index starts, if that has come. `is_whole` says that all the audio has."""
        wanted = self._expected.before[word]
        sound_until = list(accumulate(end - start for start, end in self._sounds.stretches))
        all_sound = sum(sound_until[-1:]) if is_whole else None
        # These are the latest point at which the text's estimated seconds and the seconds of sound are known to meet.
        text = 0.0
        sound = 0.0
        for pause in sound_until[:-1]:
            clause = self._clause_at(pause, text, sound, self._pace(text, sound, all_sound))
            if clause is None:
                continue
            if clause >= wanted:
                return self._sounds.after(sound + (pause - sound) * (wanted - text) / (clause - text))
            text = clause
            sound = pause
        return self._sounds.after(sound + (wanted - text) * self._pace(text, sound, all_sound))

    def _pace(self, text: float, sound: float, all_sound: float | None) -> float:
        """Return the seconds of sound for each estimated second, after the point where `text` and `sound` meet."""
        text_left = self._expected.total_seconds - text
        if all_sound is not None and text_left > 0:
            return (all_sound - sound) / text_left
        return (sound + _USUAL_PACE * _USUAL_PACE_WEIGHT) / (text + _USUAL_PACE_WEIGHT)

    def _clause_at(self, pause: float, text: float, sound: float, pace: float) -> float | None:
        """Return the start of the later clause that is due at about this pause, if there is one."""
        misses = [(abs(sound + (start - text) * pace - pause), start) for start in self._clause_starts if start > text]
        if not misses:
            return None
        miss, start = min(misses)
        return start if miss < 0.3 + 0.15 * (pause - sound) else None
