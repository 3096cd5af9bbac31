"""Joining separately spoken segments: no click at a seam, and pauses of a known length."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_FADE_SECONDS = 0.005
_QUIET = 10 ** (-40 / 20)  # of the loudest sample so far
_LEAD_IN_SECONDS = 0.03  # kept before a segment's first loud sample: soft consonants start below the threshold
_MAX_TRIM_SECONDS = 1.0
_SILENCE_CHUNK_SECONDS = 0.5


def fade_in(samples: NDArray[np.float32], sample_rate: int) -> NDArray[np.float32]:
    length = min(len(samples), round(_FADE_SECONDS * sample_rate))
    faded = samples.copy()
    faded[:length] *= np.linspace(0, 1, length, dtype=np.float32)
    return faded


class Joiner:
    """Follows one stream. The model puts silence of its own around each segment; a pause includes that silence.

    No speech is ever held back to see what follows it, so joining adds no delay.
    """

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate
        self._peak = 0.0
        self._last_sample = 0.0
        self._quiet_samples = 0  # at the end of what was delivered
        self._may_trim = 0  # samples of the new segment's opening silence
        self._opening: NDArray[np.float32] | None = None  # the end of that silence; None once the speech has begun

    def pause(self, seconds: float) -> Iterator[NDArray[np.float32]]:
        """End a segment with the silence that is still needed for `seconds` to pass between two sounds."""
        fade = round(_FADE_SECONDS * self._rate)
        remaining = max(fade, round((seconds - _LEAD_IN_SECONDS * bool(self._peak)) * self._rate) - self._quiet_samples)
        tail = np.linspace(self._last_sample, 0, fade, dtype=np.float32)
        self._last_sample, self._quiet_samples = 0.0, self._quiet_samples + remaining
        self._may_trim, self._opening = round(_MAX_TRIM_SECONDS * self._rate), np.zeros(0, np.float32)
        while remaining:
            silence = np.zeros(min(remaining, round(_SILENCE_CHUNK_SECONDS * self._rate)), np.float32)
            silence[: len(tail)], tail = tail, tail[:0]
            remaining -= len(silence)
            yield silence

    def speech(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """The samples to deliver: after a pause, without the silence that they open with. May return none."""
        if not len(samples):
            return samples
        level = np.abs(samples)
        self._peak = max(self._peak, float(level.max()))
        loud = np.flatnonzero(level > _QUIET * self._peak)
        self._quiet_samples = len(samples) - 1 - int(loud[-1]) if len(loud) else self._quiet_samples + len(samples)
        self._last_sample = float(samples[-1])
        if self._opening is None:
            return samples
        lead_in = round(_LEAD_IN_SECONDS * self._rate)
        joined = np.concatenate([self._opening, samples])
        if not len(loud) and len(samples) < self._may_trim:
            self._may_trim -= len(samples)
            self._opening = joined[-lead_in:]
            return samples[:0]
        start = len(self._opening) + (int(loud[0]) if len(loud) else 0) - lead_in
        self._opening = None
        return fade_in(joined[max(0, start) :], self._rate)
