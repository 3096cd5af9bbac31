"""Speaking the built-in sentences on a real engine, and judging what needs no listener."""

import asyncio
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import soundfile

from voxpool.audio import Samples
from voxpool.diagnostics.check.findings import Finding, judged
from voxpool.messages.sequence import Conditioning, SamplingParams, noise_key
from voxpool.speech.engine import Engine
from voxpool.system.files import open_output
from voxpool.text.duration import estimate_seconds

SENTENCES = (
    "The bus was almost empty, so we sat by the window and watched the hills go by.",
    "Could you bring the blue chair in from the garden before it rains?",
    "My brother makes fresh bread every morning, and sells it at the market.",
    "Turn left at the old church, and follow the river until you reach the bridge.",
    "She found a small key under the carpet, but it did not open any door.",
    "Thank you for waiting. The doctor will see you in a moment.",
)
_LENGTHS = (0.5, 2.0)  # As multiples of the text's usual length.
_LEVELS_DB = (-45.0, -8.0)  # The root mean square, against full scale.
# A sound model draws a bad take now and then. So one may be bad, and one more in every so many. A model that draws
# one in 200 then fails about once in 2,000 runs, and one that draws one in ten nearly always fails in a GPU's batch.
_TAKES_FOR_A_BAD_ONE = 25


@dataclass(frozen=True)
class Spoken:
    """One take of a sentence."""

    text: str
    audio: Samples
    rate: int
    stopped: bool  # True if the model stopped by itself.

    @property
    def length(self) -> float:
        """Its duration, as a multiple of the text's usual one."""
        return len(self.audio) / self.rate / estimate_seconds(self.text)

    @property
    def level(self) -> float:
        """Its level in dBFS."""
        return 20 * math.log10(max(1e-9, float(self.audio.std())))


async def speak_alone(engine: Engine) -> list[Spoken]:
    """Speak the sentences one after another."""
    return [await _speak(engine, index) for index in range(len(SENTENCES))]


async def speak_together(engine: Engine) -> list[Spoken]:
    """Speak the sentences at once, as many times over as fills the largest step of every worker."""
    count = sum(worker["step_rows"] for worker in engine.workers())
    return await asyncio.gather(*(_speak(engine, index) for index in range(max(count, len(SENTENCES)))))


def judge(name: str, takes: list[Spoken]) -> list[Finding]:
    """Judge how many takes stopped by themselves, and how many had a usual length and level."""
    needed = len(takes) - 1 - len(takes) // _TAKES_FOR_A_BAD_ONE

    def count(what: str, num_good: int, detail: str) -> Finding:
        return judged(f"{what}, {name}", num_good >= needed, f"{num_good} of {len(takes)} {detail}; {needed} must")

    shortest, longest = _LENGTHS
    quietest, loudest = _LEVELS_DB
    return [
        count("stops", sum(take.stopped for take in takes), "stop by themselves"),
        count(
            "length",
            sum(shortest <= take.length <= longest for take in takes),
            f"last {shortest:g} to {longest:g} times the usual (median {median(take.length for take in takes):.2f})",
        ),
        count(
            "level",
            sum(quietest <= take.level <= loudest for take in takes),
            f"lie within {quietest:g} to {loudest:g} dBFS (median {median(take.level for take in takes):.0f})",
        ),
    ]


def last_takes(takes: list[Spoken]) -> list[Spoken]:
    """Return the last take of each sentence, which in a batch had the highest row."""
    return list({take.text: take for take in takes}.values())


def save(folder: Path, name: str, sentences: list[Spoken]) -> None:
    """Write a numbered WAV file of each sentence."""
    for number, sentence in enumerate(sentences, 1):
        with open_output(folder / f"{name}-{number}.wav") as file:
            soundfile.write(file, sentence.audio.clip(-1, 1), sentence.rate, format="WAV")


async def _speak(engine: Engine, index: int) -> Spoken:
    """Speak a sentence as the model draws it, with no retake or trimming that could hide a fault.

    `index` picks the sentence, going round, and the noise.
    """
    text = SENTENCES[index % len(SENTENCES)]
    max_patches = math.ceil(1.25 * max(_LENGTHS) * estimate_seconds(text) / engine.model.patch_seconds)
    sequence = engine.sequence(text, Conditioning(), SamplingParams(), max_patches, noise_key(index))
    stream = engine.backend.submit(sequence)
    audio = np.concatenate(await stream.read_all())
    return Spoken(text, audio, engine.model.sample_rate, stream.finish_reason == "stop")
