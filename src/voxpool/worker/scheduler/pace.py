"""What the last steps say about a device's speed, and so about how much more it can take."""

import math
from collections.abc import Sequence

# The weight of the newest value in a running mean.
_STEP_WEIGHT = 1 / 16
_SEQUENCE_WEIGHT = 1 / 32

_USUAL_SEQUENCE_SECONDS = 8.0  # It is assumed until sequences have finished.
_HEADROOM = 0.9  # Listeners may use this share of the full rate. The rest lets a late stream catch up.


class Pace:
    """Running means of the steps' sizes and times. A rate is in seconds of audio a second."""

    def __init__(self, patch_seconds: float, step_rows: int) -> None:
        self._patch_seconds = patch_seconds
        self._step_rows = step_rows
        self._mean_rows = 0.0
        self._mean_step_seconds = 0.0
        self._mean_sequence_seconds = _USUAL_SEQUENCE_SECONDS
        self._full_rate = 0.0  # The rate when the device was last full, or 0 if it never was.
        # On a GPU a full step is quick, and these two limits stay at their largest.
        self.batch_rows = step_rows  # The batch rows that a step may hold beside live rows.
        self.real_time_rows = step_rows  # The rows that a step may hold in all, and keep its listeners ahead.

    @property
    def max_listeners(self) -> int:
        """How many listeners the device can keep up with, or 0 if that is not known yet."""
        return max(1, int(_HEADROOM * self._full_rate)) if self._full_rate else 0

    def record_step(self, live_rows: int, batch_rows: int, seconds: float) -> None:
        """Take a finished step into the means, and adjust the limits on rows."""
        rows = live_rows + batch_rows
        self._mean_rows += _STEP_WEIGHT * (rows - self._mean_rows)
        self._mean_step_seconds += _STEP_WEIGHT * (seconds - self._mean_step_seconds)
        if rows == self._step_rows or seconds > self._patch_seconds:
            self._full_rate = self._rate()
        elif self._full_rate:
            self._full_rate = max(self._full_rate, self._rate())

        # A step should take at most half the time of the patch that it makes.
        allowed_seconds = self._patch_seconds / 2
        if seconds <= allowed_seconds:
            self.batch_rows = self._raised(self.batch_rows)
            self.real_time_rows = self._raised(self.real_time_rows)
            return
        self.real_time_rows = int(min(self.real_time_rows, rows) * allowed_seconds / seconds)
        if live_rows:
            self.batch_rows = int(min(self.batch_rows, batch_rows) * allowed_seconds / seconds)

    def record_sequence(self, patches: int) -> None:
        """Take a finished sequence's length into the mean."""
        seconds = patches * self._patch_seconds
        self._mean_sequence_seconds += _SEQUENCE_WEIGHT * (seconds - self._mean_sequence_seconds)

    def steady_endings(self, seconds: float) -> int:
        """Return how many sequences will almost surely end within `seconds`, if they began at random times."""
        expected = self._audio_made_within(seconds) / self._mean_sequence_seconds
        return max(0, int(expected - 2 * math.sqrt(expected)))

    def slots_freed_within(self, seconds: float, patches_drawn: Sequence[int]) -> int:
        """Return how many slots will almost surely come free within `seconds`.

        `patches_drawn` says how far each running sequence has come. After a burst they are all young, and none ends
        for a while, however many end in the long run.
        """
        if not patches_drawn:
            return 0
        patches_to_come = self._audio_made_within(seconds) / self._patch_seconds / len(patches_drawn)
        usual_patches = self._mean_sequence_seconds / self._patch_seconds
        old_enough = sum((drawn + patches_to_come) // usual_patches for drawn in patches_drawn)
        return min(int(old_enough), self.steady_endings(seconds))

    def _audio_made_within(self, seconds: float) -> float:
        """Return the seconds of audio that the device makes in that time, less two steps for a newcomer's start."""
        return max(0.0, seconds - 2 * self._mean_step_seconds) * self._rate()

    def _raised(self, rows: int) -> int:
        """Return a limit on rows that is about an eighth higher, up to the most that a step holds."""
        return min(self._step_rows, rows + 1 + rows // 8)

    def _rate(self) -> float:
        """Return the rate of the last steps, or 0 before the first."""
        if not self._mean_step_seconds:
            return 0.0
        return self._mean_rows * self._patch_seconds / self._mean_step_seconds
