"""Judging speech: what Whisper hears in it, and whose pitch it has."""

from functools import cache
from pathlib import Path

import numpy as np
import soxr

SPEECH = Path(__file__).parents[1] / "data" / "speech"
SENTENCES = (SPEECH / "sentences.txt").read_text().splitlines()
RATE = 16000
PITCH_SPLIT_HZ = 160.0  # between the demo model's two voices


@cache
def _whisper():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

    logging.set_verbosity_error()  # or each call warns, which buries the figures that tests print
    name = "openai/whisper-base"
    return WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)


def _windows(audio):
    """Cut audio at pauses into pieces that fit Whisper's 30 seconds."""
    while len(audio) > 29 * RATE:
        loudness = audio[16 * RATE : 26 * RATE].reshape(100, -1).std(1)
        cut = int((16.05 + loudness.argmin() / 10) * RATE)
        yield audio[:cut]
        audio = audio[cut:]
    yield audio


def transcribe(audio, rate):
    processor, model = _whisper()
    heard = []
    for window in _windows(soxr.resample(audio, rate, RATE)):
        features = processor(window, sampling_rate=RATE, return_tensors="pt").input_features
        ids = model.generate(features, language="en", num_beams=1, max_new_tokens=200)
        heard.append(processor.decode(ids[0], skip_special_tokens=True))
    return " ".join(heard)


def word_error_rate(texts, clips, rate):
    import jiwer

    normalize = _whisper()[0].tokenizer.normalize
    return jiwer.wer([normalize(text) for text in texts], [normalize(transcribe(clip, rate)) for clip in clips])


def median_pitch(audio, rate):
    """The median YIN pitch, in Hz, of the louder half of the frames."""
    import librosa

    audio = soxr.resample(audio, rate, RATE)
    pitch = librosa.yin(audio, fmin=65, fmax=400, sr=RATE, frame_length=1024, trough_threshold=0.25)
    loudness = librosa.feature.rms(y=audio, frame_length=1024, hop_length=256)[0]
    return float(np.median(pitch[loudness > np.median(loudness)]))


def speaker(audio, rate):
    return "woman" if median_pitch(audio, rate) > PITCH_SPLIT_HZ else "man"
