"""Where a segment's audio has sound, and where it pauses."""

import numpy as np

from voxpool.audio import Samples

SHORTEST_PAUSE_SECONDS = 0.12  # A shorter gap is part of a word, such as the one before a "t".
_FRAMES_A_PATCH = 8
_QUIET_SHARE = 0.03  # Of the loudest sample so far.
# Before any speech there is nothing loud to compare with, so at first a fixed level counts as quiet too.
_OPENING_QUIET = 0.005
_OPENING_SECONDS = 1.0


class Sounds:
    """The stretches of sound in the audio so far. Times are in seconds of the model's audio."""

    def __init__(self, patch_samples: int, patch_seconds: float) -> None:
        self.stretches: list[list[float]] = []  # The start and the end of each. A pause lies between any two.
        self.now = 0.0  # The end of the audio so far.
        self._frame_starts = np.arange(_FRAMES_A_PATCH) * patch_samples // _FRAMES_A_PATCH
        self._frame_seconds = patch_seconds / _FRAMES_A_PATCH
        self._peak = 0.0

    @property
    def end(self) -> float:
        """The end of the last sound, or of the audio if it has none."""
        return self.stretches[-1][1] if self.stretches else self.now

    def add(self, patch: Samples) -> None:
        """Take in the next patch of audio."""
        levels: list[float] = np.maximum.reduceat(np.abs(patch), self._frame_starts).tolist()
        self._peak = max(self._peak, *levels)
        quiet = max(_QUIET_SHARE * self._peak, _OPENING_QUIET if self.now < _OPENING_SECONDS else 0.0)
        for level in levels:
            start = self.now
            self.now += self._frame_seconds
            if level <= quiet:
                continue
            if self.stretches and start - self.stretches[-1][1] < SHORTEST_PAUSE_SECONDS:
                self.stretches[-1][1] = self.now
            else:
                self.stretches.append([start, self.now])

    def first_from(self, time: float) -> float | None:
        """Return the first moment of sound at or after `time`, if that has come."""
        return next((max(start, time) for start, end in self.stretches if end > time), None)

    def last_until(self, time: float) -> float:
        """Return the last moment of sound at or before `time`, or `time` itself if there is none."""
        return next((min(end, time) for start, end in reversed(self.stretches) if start < time), time)

    def pause_near(self, time: float, reach: float, earliest: float) -> float | None:
        """Return the start of the first pause after `earliest` that comes within `reach` of `time`."""
        pause_starts = [end for _, end in self.stretches]
        pause_ends = [*(start for start, _ in self.stretches[1:]), self.now]
        for start, end in zip(pause_starts, pause_ends, strict=False):
            if start > earliest and end - start >= SHORTEST_PAUSE_SECONDS and start - reach < time < end + reach:
                return start
        return None

    def after(self, seconds: float) -> float | None:
        """Return the moment when this much sound has passed, if that has come."""
        for start, end in self.stretches:
            if seconds < end - start - 1e-6:
                return start + max(0.0, seconds)
            seconds -= end - start
        return None
