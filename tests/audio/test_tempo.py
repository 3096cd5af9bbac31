import numpy as np
import pytest

from voxpool.audio.tempo import Tempo

RATE = 24000


def tone(hertz, seconds):
    return np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE).astype(np.float32) / 2


def stretch(samples, speed, chunk):
    tempo = Tempo(speed, RATE)
    return [tempo.process(samples[at : at + chunk]) for at in range(0, len(samples), chunk)] + [tempo.finish()]


def strongest(samples):
    return np.abs(np.fft.rfft(samples, RATE)).argmax()


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.8, 1.5, 2.5, 4])
def test_length_scales_while_pitch_and_the_ending_stay(speed):
    samples = np.concatenate([tone(200, 2), tone(900, 0.2)])
    chunks = stretch(samples, speed, 1920)
    out = np.concatenate(chunks)
    assert len(out) == round(len(samples) / speed)
    assert strongest(out[: len(out) // 2]) == pytest.approx(200, abs=2)
    ending = out[-round(0.12 * RATE / speed) :]
    assert strongest(ending) == pytest.approx(900, abs=15)
    assert ending.std() > 0.2
    assert len(chunks[-1]) < 0.15 * len(out), "it must stream"


def test_the_size_of_the_chunks_makes_no_difference():
    samples = tone(200, 1) * np.linspace(0, 1, RATE, dtype=np.float32)
    np.testing.assert_array_equal(*(np.concatenate(stretch(samples, 1.3, chunk)) for chunk in (777, RATE)))
