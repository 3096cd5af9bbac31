"""Bringing audio to a loudness, with one gain for all of it and a limiter on its peaks.

The audio is measured once, and the gain is found from those measurements alone. FFmpeg's `loudnorm`
rides the gain and misses the target on short speech, and its `ebur128` and `alimiter` are slower than a GPU speaks.
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from voxpool.audio import Pcm, Samples
from voxpool.audio.encode import FULL_SCALE, to_pcm
from voxpool.errors import InvalidRequestError

_HOP_SECONDS = 0.005  # The limiter knows one peak for each hop.
_HOPS_A_BLOCK = 20  # The meter knows one power for each block.
_BLOCKS_A_WINDOW = 4  # ITU-R BS.1770 judges windows of 400 ms.
# The allocator keeps the most that each thread has ever used, so a chapter is read in short parts of whole blocks.
_HOPS_MEASURED_AT_ONCE = 1000  # The meter makes several copies of a part.
_HOPS_LEVELLED_AT_ONCE = 3000  # Each part takes a trip to a thread.
_SILENCE_DB = -70.0
_MAX_MAKE_UP_DB = 12.0
_K_WEIGHTING_OFFSET_DB = -0.691
# The standard's shelf and high-pass filters at 48 kHz, each as its numerator and its denominator.
_K_WEIGHTING = (
    ((1.53512485958697, -2.69169618940638, 1.19839281085285), (1.0, -1.69065929318241, 0.73248077421585)),
    ((1.0, -2.0, 1.0), (1.0, -1.99004745483398, 0.99007225036621)),
)

_Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Level:
    """How loud audio should be."""

    decibels: float
    is_rms: bool = False  # If not, it is integrated loudness in LUFS.
    ceiling_db: float = -2.5  # It leaves room for peaks between samples, and for those that a lossy codec adds.


def check_loudness(lufs: float) -> None:
    """Refuse a loudness outside the range. Louder speech is limited so hard that lossy codecs clip it."""
    if not -40 <= lufs <= -14:
        raise InvalidRequestError(f"loudness must be from -40 to -14 LUFS, not {lufs:g}. Audiobooks use about -19.")


class Leveller:
    """Levels one stretch of audio: `write` all of it, `measure` it, then read it from `levelled`.

    Meanwhile it waits in a nameless file in `folder`, which `close` deletes.
    """

    def __init__(self, level: Level, rate: int, folder: Path | None) -> None:
        self._level = level
        self._rate = rate
        self._hop = round(_HOP_SECONDS * rate)
        self._block = _HOPS_A_BLOCK * self._hop
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._num_samples = 0
        self._gains: _Floats = np.empty(0, np.float32)  # At each edge of a hop, from 16 bits to the levelled sample.

    def write(self, samples: Samples) -> None:
        """Keep the next samples on disk, rounded and clipped to 16 bits. This does no more, as the speech waits."""
        self._spool.write(to_pcm(samples).data)
        self._num_samples += len(samples)

    def measure(self) -> None:
        """Find the gains for all the audio that was written, of which there must be some.

        Silence, and audio of under 400 ms, cannot be measured, and only have their peaks limited.
        """
        measured = [self._peaks_and_powers(pcm) for pcm in self._read(_HOPS_MEASURED_AT_ONCE)]
        peaks = np.concatenate([peaks for peaks, _ in measured])
        powers = np.concatenate([powers for _, powers in measured])
        self._gains = self._limited_gains(peaks, self._find_gain(peaks, powers)) / FULL_SCALE

    def levelled(self) -> Iterator[Samples]:
        """Give all the audio at its level, in order, with its length unchanged."""
        ramp = np.arange(self._hop, dtype=np.float32) / self._hop
        for index, pcm in enumerate(self._read(_HOPS_LEVELLED_AT_ONCE)):
            first = index * _HOPS_LEVELLED_AT_ONCE
            edges = self._gains[first : first + _HOPS_LEVELLED_AT_ONCE + 1, None]
            sample_gains = np.multiply(np.diff(edges, axis=0), ramp, dtype=np.float32)
            sample_gains += edges[:-1]
            samples = sample_gains.ravel()[: len(pcm)]
            samples *= pcm
            yield samples

    def close(self) -> None:
        """Delete the audio that waits on disk."""
        self._spool.close()

    def _read(self, num_hops: int) -> Iterator[Pcm]:
        """Give the audio from its start. Each part but the last has so many hops."""
        self._spool.seek(0)
        for data in iter(lambda: self._spool.read(2 * num_hops * self._hop), b""):
            yield np.frombuffer(data, np.int16)

    def _peaks_and_powers(self, pcm: Pcm) -> tuple[_Floats, _Floats]:
        """Return each hop's peak and each block's power. The last block is filled up with silence."""
        if len(pcm) % self._block:
            pcm = np.pad(pcm, (0, -len(pcm) % self._block))
        hop_starts = np.arange(0, len(pcm), self._hop)
        peaks = np.divide(np.maximum.reduceat(np.abs(pcm), hop_starts), FULL_SCALE, dtype=np.float32)
        blocks = pcm.reshape(-1, self._block) / FULL_SCALE
        if self._level.is_rms:
            return peaks, np.square(blocks).mean(axis=1)
        spectra = np.square(np.abs(np.fft.rfft(blocks, norm="forward")))  # Without a norm, NumPy takes 64 bits.
        return peaks, (spectra * _k_weights(self._block, self._rate)).sum(axis=1)

    def _find_gain(self, peaks: _Floats, powers: _Floats) -> float:
        """Return the gain in dB that reaches the level after the limiter. It is 0 for silence, and under 400 ms."""
        measured = self._integrate(powers)
        if measured <= _SILENCE_DB:
            return 0.0
        low = self._level.decibels - measured
        if decibels(float(peaks.max()) ** 2) + low <= self._level.ceiling_db:
            return low

        # A block's power is taken to be spread over its hops as the squares of their peaks are.
        shares = np.square(peaks).reshape(-1, _HOPS_A_BLOCK) + np.float32(1e-12)
        shares /= shares.sum(axis=1, keepdims=True)
        high = low + _MAX_MAKE_UP_DB
        while high - low > 0.02:
            middle = (low + high) / 2
            edges = self._limited_gains(peaks, middle)
            power_gains = (edges[:-1] * edges[1:]).reshape(-1, _HOPS_A_BLOCK)
            if self._integrate(powers * (shares * power_gains).sum(axis=1)) < self._level.decibels:
                low = middle
            else:
                high = middle
        return low

    def _limited_gains(self, peaks: _Floats, gain_db: float) -> _Floats:
        """Return the gain at each edge of a hop. It falls over 15 ms ahead of a peak that would pass the ceiling."""
        ceiling = 10 ** (self._level.ceiling_db / 20)
        allowed = np.minimum(np.float32(10 ** (gain_db / 20)), ceiling / np.maximum(peaks, np.float32(1e-9)))
        allowed = np.pad(allowed, 3, mode="edge")
        lowest = np.minimum(allowed[:-1], allowed[1:])
        lowest = np.minimum(lowest[:-2], lowest[2:])
        smoothed: _Floats = (lowest[:-2] + lowest[1:-1] + lowest[2:]) / np.float32(3)
        return smoothed

    def _integrate(self, powers: _Floats) -> float:
        """Return the level in dB of blocks with these powers. Audio shorter than a window counts as silence."""
        whole_blocks = self._num_samples // self._block
        if whole_blocks < _BLOCKS_A_WINDOW:
            return _SILENCE_DB
        if self._level.is_rms:
            return decibels(float(powers.sum()) * self._block / self._num_samples)
        windows = sliding_window_view(powers[:whole_blocks], _BLOCKS_A_WINDOW).mean(axis=1)
        windows = windows[windows > 10 ** ((_SILENCE_DB - _K_WEIGHTING_OFFSET_DB) / 10)]
        if not len(windows):
            return _SILENCE_DB
        return decibels(float(windows[windows > windows.mean() / 10].mean())) + _K_WEIGHTING_OFFSET_DB


def decibels(power: float) -> float:
    """Return a power in dB, with a floor for silence."""
    return 10 * math.log10(max(power, 1e-20))


@cache
def _k_weights(block: int, rate: int) -> _Floats:
    """Return the weights that turn the squares of a block's spectrum into its mean K-weighted power."""
    frequencies = np.minimum(np.fft.rfftfreq(block, 1 / rate), 24000)
    z = np.exp(2j * np.pi * frequencies / 48000)
    response = np.ones_like(z)
    for numerator, denominator in _K_WEIGHTING:
        response *= np.polyval(numerator, z) / np.polyval(denominator, z)
    weights: _Floats = (2 * np.abs(response) ** 2).astype(np.float32)
    return weights
