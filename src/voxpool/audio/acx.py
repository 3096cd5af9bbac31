"""ACX's figures for an audiobook's files: what meets them, and measuring whether a file does."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxpool.audio import Samples
from voxpool.audio.loudness import Level, decibels

NOTICE = "Meeting ACX's figures is not its acceptance of a book: it has its own rules on synthetic narration."

FORMAT = "mp3"
SAMPLE_RATE = 44100
BITRATE_KBPS = 192
LEVEL = Level(-20.0, is_rms=True, ceiling_db=-4.0)
LEAD_SECONDS = 1.0
TAIL_SECONDS = 2.0

_ROOM_TONE_DB = -72.0
_SOUND_DB = -50.0  # A frame that is louder than this is no room tone.
_FRAMES_A_SECOND = 100
_FRAMES_A_PAUSE = 10
_SECONDS_A_STRETCH = 30  # Narration has a pause in any stretch of this length.


class RoomTone:
    """Adds faint noise to a stream, since ACX takes digital silence for a fault. It is the same on every run."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def add(self, samples: Samples) -> Samples:
        """Return the samples with the noise."""
        return samples + self._random.standard_normal(len(samples), np.float32) * np.float32(10 ** (_ROOM_TONE_DB / 20))


@dataclass(frozen=True)
class AcxFigures:
    """What ACX measures in a file. As a string, it is one line for the user."""

    rms_db: float
    peak_db: float
    noise_floor_db: float
    lead_seconds: float
    tail_seconds: float
    minutes: float

    @property
    def problems(self) -> list[str]:
        """A sentence for each of ACX's limits that the file misses."""
        limits = {
            "The RMS must be from -23 to -18 dB.": -23 <= self.rms_db <= -18,
            "Peaks must be under -3 dB.": self.peak_db < -3,
            "The noise floor must be under -60 dB: use a voice from a quieter recording.": self.noise_floor_db < -60,
            "The room tone at the start must last 0.5 to 5 s.": 0.5 <= self.lead_seconds <= 5,
            "The room tone at the end must last 1 to 5 s.": 1 <= self.tail_seconds <= 5,
            "A file may last 120 minutes at most: split the chapter.": self.minutes <= 120,
        }
        return [sentence for sentence, is_met in limits.items() if not is_met]

    def __str__(self) -> str:
        return (
            f"RMS {self.rms_db:.1f} dB, peak {self.peak_db:.1f} dB, noise floor {self.noise_floor_db:.1f} dB, "
            f"room tone {self.lead_seconds:.1f} s and {self.tail_seconds:.1f} s"
        )


def measure(path: Path) -> AcxFigures:
    """Decode a file and measure it. The noise floor is that of the noisiest stretch, at its quietest moment."""
    import soundfile

    peak = 0.0
    frame_powers = []
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:  # soundfile refuses a name that is not UTF-8.
        frame = file.samplerate // _FRAMES_A_SECOND
        for block in file.blocks(_SECONDS_A_STRETCH * file.samplerate, dtype="float32"):
            peak = max(peak, float(np.abs(block).max()))
            frame_powers.append(np.square(block[: len(block) // frame * frame]).reshape(-1, frame).mean(axis=1))
    powers = np.concatenate(frame_powers)
    moments = np.convolve(powers, np.full(_FRAMES_A_PAUSE, 1 / _FRAMES_A_PAUSE), "valid")
    stretches = np.array_split(moments, math.ceil(len(moments) / (_SECONDS_A_STRETCH * _FRAMES_A_SECOND)))
    is_sound = powers > 10 ** (_SOUND_DB / 10)
    return AcxFigures(
        rms_db=decibels(float(powers.mean())),
        peak_db=decibels(peak**2),
        noise_floor_db=decibels(max(float(stretch.min()) for stretch in stretches)),
        lead_seconds=int(is_sound.argmax()) / _FRAMES_A_SECOND,
        tail_seconds=int(is_sound[::-1].argmax()) / _FRAMES_A_SECOND,
        minutes=len(powers) / _FRAMES_A_SECOND / 60,
    )
