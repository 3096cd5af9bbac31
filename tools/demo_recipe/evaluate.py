"""Measure a checkpoint with the official package on the CPU and Whisper-base.

Usage: python evaluate.py MODEL_FOLDER SPEECH_FOLDER [plain] [bfloat16] [guidance] [voices] [length]
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jiwer
import librosa
import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from voxcpm.model.voxcpm2 import VoxCPM2Model

from settings import INPUT_RATE, OUTPUT_HOP, OUTPUT_RATE, PATCH, SPEAKERS

PITCH_SPLIT = 160.0  # Hz, between the two teachers


@dataclass
class Take:
    text: str
    audio: np.ndarray  # 16 kHz
    stopped: bool


def load(folder: Path, dtype: str) -> VoxCPM2Model:
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.iterdir():
            if file.name != "config.json":
                (Path(copy) / file.name).symlink_to(file.resolve())
        config = json.loads((folder / "config.json").read_text()) | {"dtype": dtype}
        (Path(copy) / "config.json").write_text(json.dumps(config))
        return VoxCPM2Model.from_local(copy, optimize=False, device="cpu")


def say(model: VoxCPM2Model, texts: list[str], prefix: str = "", **options: Any) -> list[Take]:
    """One seeded take of each text, never retried."""
    takes = []
    for seed, text in enumerate(texts):
        torch.manual_seed(seed)
        limit = 2 * len(text) + 20
        audio = model.generate(target_text=prefix + text, max_len=limit, **options)[0].numpy()
        stopped = len(audio) < limit * PATCH * OUTPUT_HOP
        takes.append(Take(text, librosa.resample(audio, orig_sr=OUTPUT_RATE, target_sr=INPUT_RATE), stopped))
    return takes


@cache
def whisper() -> tuple[WhisperProcessor, WhisperForConditionalGeneration]:
    name = "openai/whisper-base"
    return WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)


def transcribe(audio: np.ndarray) -> str:
    """Greedy English transcript. Audio too long for Whisper is cut at a pause."""
    if len(audio) > 29 * INPUT_RATE:
        loudness = audio[16 * INPUT_RATE : 26 * INPUT_RATE].reshape(100, -1).std(1)
        cut = int((16.05 + loudness.argmin() / 10) * INPUT_RATE)
        return f"{transcribe(audio[:cut])} {transcribe(audio[cut:])}"
    processor, listener = whisper()
    features = processor(audio, sampling_rate=INPUT_RATE, return_tensors="pt").input_features
    ids = listener.generate(features, language="en", num_beams=1, max_new_tokens=160)
    return processor.decode(ids[0], skip_special_tokens=True)


def report(title: str, takes: list[Take], speaker: str | None = None) -> None:
    normalise = whisper()[0].tokenizer.normalize
    wanted, heard = [normalise(t.text) for t in takes], [normalise(transcribe(t.audio)) for t in takes]
    pitches = np.array([median_pitch(take.audio) for take in takes])
    women = int((pitches > PITCH_SPLIT).sum())
    matches = {"woman": women, "man": int((pitches <= PITCH_SPLIT).sum())}
    voice = f"{speaker} {matches[speaker]} ({np.median(pitches):.0f} Hz)" if speaker else f"woman {women}"
    print(
        f"{title}: {len(takes)} takes, WER {jiwer.wer(wanted, heard):.1%} of {len(' '.join(wanted).split())} words, "
        f"exact {sum(a == b for a, b in zip(wanted, heard, strict=False))}, "
        f"stopped {sum(t.stopped for t in takes)}, {voice}, "
        f"{np.mean([len(t.text) for t in takes]):.0f} characters, "
        f"{np.mean([len(t.audio) for t in takes]) / INPUT_RATE:.1f} s",
        flush=True,
    )
    for a, b in zip(wanted, heard, strict=False):
        if a != b:
            print(f"    {a}\n -> {b}", file=sys.stderr)


def median_pitch(audio: np.ndarray) -> float:
    """Median YIN pitch of the louder half of the frames. (pYIN often finds no voicing in the male teacher.)"""
    pitch = librosa.yin(audio, fmin=65, fmax=400, sr=INPUT_RATE, frame_length=1024, trough_threshold=0.25)
    loudness = librosa.feature.rms(y=audio, frame_length=1024, hop_length=256)[0]
    return float(np.median(pitch[loudness > np.median(loudness)]))


def main(folder: Path, speech: Path, parts: list[str]) -> None:
    texts, model = (speech / "sentences.txt").read_text().splitlines(), load(folder, "float32")
    if "plain" in parts:
        report("float32", say(model, texts))
    if "bfloat16" in parts:
        report("bfloat16", say(load(folder, "bfloat16"), texts[:30]))
    if "guidance" in parts:
        report("cfg 1.5", say(model, texts[:30], cfg_value=1.5))
    if "voices" in parts:
        for name, own in zip(SPEAKERS, (texts[::2], texts[1::2]), strict=False):
            wav, words = str(speech / f"{name}.wav"), (speech / f"{name}.txt").read_text().strip()
            report("reference", say(model, own, reference_wav_path=wav), name)
            report("continuation", say(model, own, prompt_wav_path=wav, prompt_text=words), name)
            report("design", say(model, own, prefix=f"(a {name})"), name)
    if "length" in parts:
        for count in (4, 6, 8, 10, 12):
            joined = [" ".join((texts * 2)[at : at + count]) for at in range(0, len(texts), 10)]
            report(f"{count} sentences", say(model, joined))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
