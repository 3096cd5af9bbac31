"""What a streamed MP3's bit rate and effort cost, and what they do to the speech.

    python -m benchmarks.mp3 --settings 192/5 96/7 96/7/32000 [--whisper]

The model speaks the test sentences, which are resampled to 48 kHz and encoded in chunks of 160 ms, as a front end
does for VoxCPM2. The cost is the least CPU time of three runs, for that speech and for white noise, which random
weights resemble. The spectral distance is the mean difference between the speech's spectrum and the decoded one's, over
the bins within 60 dB of its loudest.
"""

import argparse
import json
import time

import numpy as np
import scipy.signal
import soxr

from tests.support.listening import SENTENCES, word_error_rate
from tests.support.playback import play
from voxpool import VoxCPM
from voxpool.audio.encode import AudioEncoder

RATE = 48_000
CHUNK = 7680
DELAY = 1105  # Of LAME and a decoder together, in samples.


def speak(model, count):
    """Return the first test sentences at 48 kHz, in a woman's voice and a man's by turns."""
    with VoxCPM.from_pretrained(model) as engine:
        rate = engine.get_model_info()["sample_rate"]
        voices = ["nova", "onyx"]
        clips = [
            engine.generate(text, voice=voices[at % 2], seed=at).to_array() for at, text in enumerate(SENTENCES[:count])
        ]
    return [soxr.resample(clip, rate, RATE) for clip in clips]


def encode(audio, kbps, quality, sample_rate=RATE):
    """Return audio as a streamed MP3."""
    encoder = AudioEncoder("mp3", RATE, sample_rate, bitrate_kbps=kbps, mp3_quality=quality)
    return b"".join(encoder.encode(audio[at : at + CHUNK]) for at in range(0, len(audio), CHUNK)) + encoder.finish()


def round_trip(audio, kbps, quality, sample_rate=RATE):
    """Return audio after it has been encoded and decoded, at its own rate and length."""
    decoded = play(encode(audio, kbps, quality, sample_rate), "mp3")[0][DELAY:]
    return soxr.resample(decoded, sample_rate, RATE)[: len(audio)]


def speed(clips, *setting):
    """Return the seconds of audio that are encoded in a second of CPU time."""
    times = []
    for _ in range(3):
        began = time.thread_time()
        for clip in clips:
            encode(clip, *setting)
        times.append(time.thread_time() - began)
    return round(sum(map(len, clips)) / RATE / min(times))


def spectral_distance(source, decoded):
    """Return the mean difference of two spectrograms in dB, once their levels match."""
    decoded = decoded * source.std() / decoded.std()
    ours, theirs = (
        20 * np.log10(np.abs(scipy.signal.stft(audio, nperseg=1024)[2]) + 1e-9) for audio in (source, decoded)
    )
    return round(float(np.abs(ours - theirs)[ours > ours.max() - 60].mean()), 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--sentences", type=int, default=16)
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["192/5", "96/7", "64/7", "96/7/32000", "64/7/24000"],
        help="kbps/quality[/sample rate]",
    )
    parser.add_argument("--whisper", action="store_true", help="count Whisper's word errors too")
    arguments = parser.parse_args()

    clips = speak(arguments.model, arguments.sentences)
    texts = SENTENCES[: len(clips)]
    noise = list(np.random.default_rng(0).normal(0, 0.1, (3, 8 * RATE)).astype(np.float32))
    if arguments.whisper:
        print(json.dumps({"setting": "pcm", "word_errors": round(word_error_rate(texts, clips, RATE), 4)}), flush=True)
    for setting in arguments.settings:
        numbers = list(map(int, setting.split("/")))
        decoded = [round_trip(clip, *numbers) for clip in clips]
        row = {
            "setting": setting,
            "speech_s_per_s": speed(clips, *numbers),
            "noise_s_per_s": speed(noise, *numbers),
            "spectral_distance_db": spectral_distance(np.concatenate(clips), np.concatenate(decoded)),
        }
        if arguments.whisper:
            row["word_errors"] = round(word_error_rate(texts, decoded, RATE), 4)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
