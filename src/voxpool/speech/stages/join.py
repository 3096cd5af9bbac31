"""The stage that joins separately spoken segments, with no click at a seam and with pauses of a known length."""

import numpy as np
from numpy.typing import NDArray

from voxpool.audio import Samples
from voxpool.speech.segment_takes import SegmentTakes
from voxpool.speech.stages import Piece, Stage

_FADE_SECONDS = 0.005
_QUIET = 10 ** (-40 / 20)  # Relative to the loudest sample so far.
_LEAD_IN_SECONDS = 0.03  # This is kept before a segment's first loud sample, since soft consonants start quietly.
_MAX_TRIM_SECONDS = 1.0
_SILENCE_CHUNK_SECONDS = 0.5
_NO_SAMPLES: Samples = np.zeros(0, np.float32)


class JoinStage(Stage):
    """Makes each pause's silence, and trims the silence that the next segment opens with.

    The silence that the model puts around a segment counts towards a pause. No speech is ever held back to see what
    follows it, so joining adds no delay.
    """

    def __init__(self, sample_rate: int, continues_prompt: bool) -> None:
        """Speech that continues a prompt is faded in, since the prompt may have been cut in the middle of a sound."""
        self._rate = sample_rate
        self._fade = round(_FADE_SECONDS * sample_rate)
        self._lead_in = round(_LEAD_IN_SECONDS * sample_rate)
        self._peak = 0.0
        self._last_chunk: Samples = np.zeros(1, np.float32)
        self._last_loud_chunk = _NO_SAMPLES
        self._samples_since_loud_chunk = 0
        # Until a segment's speech begins, this is the end of its opening silence. Afterwards it is None.
        self._opening = _NO_SAMPLES if continues_prompt else None
        self._trimmable_samples = 0
        self._trimmed_samples = 0
        self._has_begun = False

    async def open_segment(self, takes: SegmentTakes, start: int) -> None:
        """Begin to count the segment's trimmed samples."""
        self._has_begun = True
        self._trimmed_samples = 0

    def process(self, piece: Piece) -> None:
        """Fill a pause with silence, or trim speech. A pause of no length before the first segment stays empty."""
        if piece.pause is not None:
            if self._has_begun or piece.pause.seconds:
                piece.chunks = self._make_silence(piece.pause.seconds)
            return
        kept = [self._pass_speech(chunk) for chunk in piece.chunks]
        self._trimmed_samples += sum(map(len, piece.chunks)) - sum(map(len, kept))
        piece.chunks = [chunk for chunk in kept if len(chunk)]
        piece.trimmed = self._trimmed_samples

    def _make_silence(self, seconds: float) -> list[Samples]:
        """End a segment, and return the silence that is still needed for `seconds` to pass between two sounds."""
        length = max(self._fade, round(seconds * self._rate) - self._samples_since_sound() - self._lead_in)
        step = round(_SILENCE_CHUNK_SECONDS * self._rate)
        silence = [np.zeros(min(step, length - start), np.float32) for start in range(0, length, step)]
        silence[0][: self._fade] = np.linspace(self._last_chunk[-1], 0, self._fade)
        self._last_chunk = silence[-1]
        self._samples_since_loud_chunk += length
        self._opening = _NO_SAMPLES
        self._trimmable_samples = round(_MAX_TRIM_SECONDS * self._rate)
        return silence

    def _pass_speech(self, samples: Samples) -> Samples:
        """Return the samples to deliver, which may be none. After a pause, their opening silence is left out."""
        level = float(samples.max())
        self._peak = max(self._peak, level)
        if self._opening is not None:
            samples = self._trim_opening(self._opening, samples)
            if not len(samples):
                return samples
        if level > _QUIET * self._peak:
            self._last_loud_chunk = samples
            self._samples_since_loud_chunk = 0
        else:
            self._samples_since_loud_chunk += len(samples)
        self._last_chunk = samples
        return samples

    def _samples_since_sound(self) -> int:
        """Return how many samples were delivered after the last loud one."""
        loud = self._loud_indices(self._last_loud_chunk)
        quiet_end = len(self._last_loud_chunk) - 1 - int(loud[-1]) if len(loud) else 0
        return quiet_end + self._samples_since_loud_chunk

    def _loud_indices(self, samples: Samples) -> NDArray[np.intp]:
        """Return the indices of the samples that count as sound."""
        return np.flatnonzero(np.abs(samples) > _QUIET * self._peak)

    def _trim_opening(self, opening: Samples, samples: Samples) -> Samples:
        """Return a segment's start from just before its first sound, faded in, or nothing if that is still to come.

        `opening` is the silence that came before `samples`. Silence is trimmed only after a pause, for up to 1 s.
        """
        loud = self._loud_indices(samples)
        joined = np.concatenate([opening, samples])
        if not len(loud) and len(samples) < self._trimmable_samples:
            self._opening = joined[-self._lead_in :]
            self._trimmable_samples -= len(samples)
            return _NO_SAMPLES
        silent_samples = int(loud[0]) if len(loud) else 0
        first_sound = len(opening) + min(silent_samples, self._trimmable_samples)
        start = joined[max(0, first_sound - self._lead_in) :]
        start[: self._fade] *= np.linspace(0, 1, self._fade)[: len(start)]
        self._opening = None
        return start
