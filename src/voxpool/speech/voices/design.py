"""Voices that the model makes up, from a description or for a built-in name. It speaks once, and that is the voice."""

from __future__ import annotations

import asyncio
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import soxr
from msgspec.structs import replace

from voxpool.audio import Samples
from voxpool.messages.sequence import Conditioning, Priority, SamplingParams, noise_key
from voxpool.speech.judging import Expectation
from voxpool.speech.languages import guess_language
from voxpool.speech.voices.clips import to_wav
from voxpool.speech.voices.store import Voice

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

# These are OpenAI's names. The description keeps each voice near what a client expects of its name.
_WOMAN = "a woman"
_MAN = "a man"
_BUILTIN = {
    **dict.fromkeys(("default", "alloy", "coral", "marin", "nova", "sage", "shimmer"), _WOMAN),
    **dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), _MAN),
}
BUILTIN_VOICES = tuple(sorted(_BUILTIN))

_SENTENCES = {
    "en": "The morning was bright and clear, so we took the long road down to the river.",
    "zh": "早晨的天气十分晴朗，我们沿着那条长长的小路，一直走到了河边。",
}
_MOST_POOR_TAKES = 3
_MOST_TAKES = 8  # Older models choose a woman or a man by chance, so 1 voice in 256 gets the wrong one every time.
_PITCH_RATE = 8000
_LOWEST_PITCH_HZ = 65
_HIGHEST_PITCH_HZ = 400
_LOWEST_WOMAN_HZ = 160


class Designed(NamedTuple):
    """A voice that the model made."""

    voice: Voice
    is_good: bool  # False if every take ran away, or was too short or too long for its sentence.


async def design_builtin(engine: Engine, name: str, language: str) -> Designed:
    """Make the voice of a built-in name. Older models follow no description, so they speak until the pitch is right."""
    seed = zlib.crc32(name.encode())
    sentence = _SENTENCES[language]
    if engine.model.is_v2:
        return await _design(engine, _BUILTIN[name], sentence, seed)
    return await _design(engine, "", sentence, seed, is_woman=_BUILTIN[name] == _WOMAN)


async def design_voice(engine: Engine, description: str, seed: int, caller: int, priority: Priority) -> Designed:
    """Make a voice from a description."""
    sentence = _SENTENCES["zh" if guess_language(description) == "zh" else "en"]
    return await _design(engine, description, sentence, seed, caller=caller, priority=priority)


async def _design(
    engine: Engine,
    description: str,
    sentence: str,
    seed: int,
    *,
    is_woman: bool | None = None,
    caller: int = 0,
    priority: Priority = "live",
) -> Designed:
    """Speak a sentence until a take is good, and has the pitch that `is_woman` asks for.

    It gives up after eight takes, or three poor ones. It then returns the last good take whatever its pitch, or else a
    poor one.
    """
    rate = engine.model.sample_rate
    text = f"({description}){sentence}" if description else sentence
    expectation = Expectation(sentence, is_instructed=bool(description))
    max_patches = int(expectation.runaway_seconds / engine.model.patch_seconds)
    good: Samples | None = None
    num_poor = 0
    for number in range(_MOST_TAKES):
        sequence = engine.sequence(text, Conditioning(), SamplingParams(), max_patches, noise_key(seed, take=number))
        stream = engine.backend.submit(replace(sequence, caller=caller, priority=priority))
        samples = np.concatenate(await stream.read_all())
        if expectation.judge(len(samples) / rate, stream.finish_reason == "stop").reason:
            num_poor += 1
            if num_poor == _MOST_POOR_TAKES:
                break
            continue
        good = samples
        if is_woman is None or (await asyncio.to_thread(median_pitch, samples, rate) > _LOWEST_WOMAN_HZ) == is_woman:
            break
    recording = np.pad(samples, (0, max(0, rate - len(samples)))) if good is None else good
    return Designed(Voice(to_wav(recording, rate), sentence, description, seed), good is not None)


def median_pitch(samples: Samples, rate: int) -> float:
    """Return the median pitch of a recording's louder half, in Hz, by autocorrelation."""
    size = _PITCH_RATE // 20
    resampled = soxr.resample(samples, rate, _PITCH_RATE)
    frames = np.pad(resampled, (0, -len(resampled) % size)).reshape(-1, size)
    frames = frames[frames.std(1) >= np.median(frames.std(1))]
    # Compressing the spectrum keeps a strong formant from passing for the pitch.
    spectra = np.abs(np.fft.rfft((frames - frames.mean(1, keepdims=True)) * np.hanning(size), 2 * size))
    correlations = np.fft.irfft(spectra ** (2 / 3))
    shortest = _PITCH_RATE // _HIGHEST_PITCH_HZ
    periods = shortest + correlations[:, shortest : _PITCH_RATE // _LOWEST_PITCH_HZ].argmax(1)
    return _PITCH_RATE / float(np.median(periods))
