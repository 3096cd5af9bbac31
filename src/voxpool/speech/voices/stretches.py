"""Finding the speech in a recording, and the stretch of it that makes the best voice. All times are in seconds."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from voxpool.audio import Samples
from voxpool.text.duration import speaking_time

_FRAME_SECONDS = 0.04
_BAND_EDGES_HZ = (80, 350, 700, 1200, 2000, 3200, 5000, 8000)
_QUIET_BELOW_PEAK_DB = 35.0
_SHORTEST_PAUSE_SECONDS = 0.15  # A shorter gap is part of a word, such as the one before a "t".
_LONGEST_PHRASE_SECONDS = 6.0  # Sound that goes on for longer is cut where it is quietest.
_LONG_PAUSE_SECONDS = 0.8  # The model would imitate pauses that are longer than this.
_MARGIN_BEFORE = 0.15  # Soft consonants start and end below the level of sound.
_MARGIN_AFTER = 0.25
# The shape of the spectrum changes from one speech sound to the next. In noise and in a hum it changes by under 1.5 dB.
_LEAST_SPEECH_CHANGE_DB = 2.0
_SHAPE_FLOOR_DB = 30.0
_CLIPPED_LEVEL = 0.99

_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}+[\p{Pe}\p{Pf}\"']*(?=\s|\p{Lo})")
_SHORTEST_OPENING_SECONDS = 3.0
_MOST_MISMATCH_SECONDS = 1.0


class Stretch(NamedTuple):
    """A part of a recording."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        """Its length."""
        return self.end - self.start


class _Phrase(NamedTuple):
    """Sound between two pauses."""

    start: float
    end: float
    is_speech: bool
    clipped_share: float  # Of its frames.


class Recording:
    """A recording, cut at its pauses into phrases."""

    def __init__(self, samples: Samples, rate: int) -> None:
        self.seconds = len(samples) / rate
        size = round(_FRAME_SECONDS * rate)
        frames = np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)
        self._frame_seconds = size / rate
        self._is_clipped = np.abs(frames).max(1) >= _CLIPPED_LEVEL
        frames = frames - frames.mean(1, keepdims=True)
        power = np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32))) ** 2
        edges = [round(hertz * self._frame_seconds) for hertz in _BAND_EDGES_HZ]
        bands = np.stack([power[:, low:high].sum(1) for low, high in pairwise(edges)], 1)
        self._levels = 10 * np.log10(bands.sum(1) + 1e-10)
        self._shapes = np.maximum(10 * np.log10(bands + 1e-10) - self._levels[:, None], -_SHAPE_FLOOR_DB)

        # Sound is what stands above the background. In a recording with no pause, the quietest frames are sound too.
        background = float(np.percentile(self._levels, 5))
        peak = float(np.sort(self._levels)[-min(5, len(frames))])
        quiet = max(peak - _QUIET_BELOW_PEAK_DB, min(background + 6, peak - 10))
        self._is_sound = self._levels > quiet
        self._phrases = [self._phrase(first, last) for run in self._runs() for first, last in self._divide(*run)]

    @property
    def has_speech(self) -> bool:
        """True if any of it sounds like speech."""
        return any(phrase.is_speech for phrase in self._phrases)

    def trimmed(self) -> Stretch:
        """Return all of it but the silence at its ends."""
        return self._stretch(0, len(self._phrases) - 1)

    def best_stretch(self, max_seconds: float) -> Stretch:
        """Return the run of phrases with the most clean speech that fits in `max_seconds`, between good pauses."""
        best_score = -np.inf
        best = (0, 0)
        for first in range(len(self._phrases)):
            score = min(self._pause_before(first), _LONG_PAUSE_SECONDS)
            for last in range(first, len(self._phrases)):
                if last > first and self._stretch(first, last).seconds > max_seconds:
                    break
                score += self._worth(self._phrases[last])
                if last > first:
                    score -= 2 * max(0.0, self._pause_before(last) - _LONG_PAUSE_SECONDS)
                # The end matters most, since the model goes on from it. A long pause usually ends a sentence.
                total = score + 4 * min(self._pause_before(last + 1), _LONG_PAUSE_SECONDS)
                if total > best_score:
                    best_score = total
                    best = (first, last)
        return self._stretch(*best)

    def last_pause(self, earliest: float, latest: float) -> float | None:
        """Return the end of the last phrase that ends between two times, with its margin, or None if none does."""
        ends = [self._stretch(index, index).end for index in range(len(self._phrases))]
        return max((end for end in ends if earliest <= end <= latest), default=None)

    def opening(self, transcript: str, max_seconds: float) -> tuple[Stretch, str] | None:
        """Return an opening of at most `max_seconds` with its words, if a clause's end and a pause clearly meet."""
        sound_until = list(accumulate(phrase.end - phrase.start for phrase in self._phrases))
        sound_a_second = sound_until[-1] / max(speaking_time(transcript).most, 0.1)
        best_score = -np.inf
        best = None
        for clause in _CLAUSE_END.finditer(transcript):
            words = transcript[: clause.end()]
            expected = speaking_time(words).most * sound_a_second
            if expected > max_seconds:
                break
            for last, sound in enumerate(sound_until[:-1]):
                stretch = self._stretch(0, last)
                mismatch = abs(sound - expected)
                if mismatch > _MOST_MISMATCH_SECONDS or not _SHORTEST_OPENING_SECONDS <= stretch.seconds <= max_seconds:
                    continue
                score = 3 * min(self._pause_before(last + 1), _LONG_PAUSE_SECONDS) - mismatch + 0.03 * stretch.seconds
                if score > best_score:
                    best_score = score
                    best = (stretch, words)
        return best

    def _runs(self) -> list[tuple[int, int]]:
        """Return the first and the last frame of each run of sound that has no pause in it."""
        sounds = np.flatnonzero(self._is_sound)
        breaks = np.flatnonzero((np.diff(sounds) - 1) * self._frame_seconds >= _SHORTEST_PAUSE_SECONDS)
        return [(int(run[0]), int(run[-1])) for run in np.split(sounds, breaks + 1)]

    def _divide(self, first: int, last: int) -> list[tuple[int, int]]:
        """Cut a run that is too long for a phrase, each time at the quietest frame of its middle half."""
        if (last - first) * self._frame_seconds <= _LONGEST_PHRASE_SECONDS:
            return [(first, last)]
        quarter = (last - first) // 4
        cut = first + quarter + int(self._levels[first + quarter : last - quarter].argmin())
        return [*self._divide(first, cut), *self._divide(cut + 1, last)]

    def _phrase(self, first: int, last: int) -> _Phrase:
        """Describe the phrase that these frames make."""
        frames = slice(first, last + 1)
        shapes: NDArray[np.floating] = self._shapes[frames][self._is_sound[frames]]
        is_speech = False
        if len(shapes) >= 3:
            change = np.abs(shapes - np.median(shapes, 0)).mean()
            is_speech = bool(change >= _LEAST_SPEECH_CHANGE_DB)
        start = first * self._frame_seconds
        end = (last + 1) * self._frame_seconds
        return _Phrase(start, end, is_speech, float(self._is_clipped[frames].mean()))

    def _worth(self, phrase: _Phrase) -> float:
        """Return what a phrase adds to a voice: its seconds if it is clean speech, and less than nothing if not."""
        seconds = phrase.end - phrase.start
        return seconds * max(0.1, 1 - 3 * phrase.clipped_share) if phrase.is_speech else -seconds

    def _pause_before(self, index: int) -> float:
        """Return the length of the pause before a phrase. The recording's ends count as ordinary pauses."""
        if index in (0, len(self._phrases)):
            return _LONG_PAUSE_SECONDS / 2
        return self._phrases[index].start - self._phrases[index - 1].end

    def _stretch(self, first: int, last: int) -> Stretch:
        """Return these phrases with a margin of silence, which never reaches into another phrase."""
        before = _MARGIN_BEFORE if first == 0 else min(_MARGIN_BEFORE, self._pause_before(first) / 2)
        is_final = last == len(self._phrases) - 1
        after = _MARGIN_AFTER if is_final else min(_MARGIN_AFTER, self._pause_before(last + 1) * 0.75)
        return Stretch(
            max(0.0, self._phrases[first].start - before), min(self.seconds, self._phrases[last].end + after)
        )
