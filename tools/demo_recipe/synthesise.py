"""Have the teacher voices speak the corpus, and store it as latents with frame phonemes.

Usage: python synthesise.py SECONDS_TO_FIT_LATENTS SECONDS_TO_SPEAK

Writes `audio` (the first clips, with waveforms) and then `speech` (all clips, latents only).
A clip is a row of (sentence, speaker, first frame, end frame).
"""

import lzma
import sys
import time
from collections.abc import Iterator
from itertools import islice, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import latents
from dsp import resample
from settings import INPUT_HOP, OUTPUT_HOP, SPEAKERS, WORK
from training import CUDA, DEVICE, path_of, save, wait_for
from voices import HOP, Voice

PIPER_HOP = 441  # samples at 22.05 kHz in one latent frame
STREAM = PIPER_HOP * (64 if CUDA else 8)  # Piper frames rendered at once
GAP = 28  # Piper frames of silence between clips
ROUND, PLAN = (2048, 256) if CUDA else (16, 8)  # sentences for one voice at a time, and in one batch
KEPT_STREAMS = 120 if CUDA else 6
GAINS = (1.3, 1.85)
NOISE, JITTER = 0.45, 0.3

Stream = dict[str, Tensor]


def read_corpus() -> list[list[bytes]]:
    """Pairs of text and phoneme ids."""
    return [line.split(b"\1") for line in lzma.decompress((WORK / "corpus.xz").read_bytes()).split(b"\0")]


def plan(voice: Voice, sentences: list[bytes]) -> tuple[Tensor, Tensor, np.ndarray]:
    """Prior samples and labels (this phoneme and the next two) for every frame, and frames per sentence."""
    symbols = np.zeros((len(sentences), max(map(len, sentences)) + 2), np.int64)
    for row, ids in zip(symbols, sentences, strict=False):
        row[: len(ids) + 2] = np.frombuffer(b"\1" + ids + b"\2", np.uint8)
    symbols = torch.from_numpy(symbols).to(DEVICE)
    ids = torch.stack([symbols, torch.zeros_like(symbols)], -1).flatten(1)
    mask = torch.arange(ids.shape[1], device=DEVICE) < 2 * (symbols > 0).sum(1, keepdim=True) - 1
    mean, spread, frames = voice.plan(ids, mask, NOISE, JITTER)
    source = torch.repeat_interleave(frames.flatten())
    mean, spread = mean.flatten(0, 1)[source], spread.flatten(0, 1)[source]
    labels = F.pad(symbols, (0, 2)).unfold(1, 3, 1).flatten(0, 1)[source // 2]
    return (mean + spread * torch.randn_like(mean)).half(), labels.byte(), frames.sum(1).cpu().numpy()


def speak(corpus: list[list[bytes]]) -> Iterator[Stream]:
    """Fixed-length streams of clips, the speakers taking turns."""
    voices = [Voice(name, DEVICE) for name in SPEAKERS]
    order = np.random.default_rng().permutation(len(corpus))
    centres = ((torch.arange(STREAM * HOP // PIPER_HOP, device=DEVICE) - 0.5) * PIPER_HOP / HOP).long().clamp(min=0)
    for sweep, offset in product((0, 1), range(0, len(order) - ROUND + 1, ROUND)):
        speaker = (sweep + offset // ROUND) % 2
        chosen = np.array(sorted(order[offset : offset + ROUND], key=lambda i: len(corpus[i][1])))
        parts = [plan(voices[speaker], [corpus[i][1] for i in part]) for part in chosen.reshape(-1, PLAN)]
        prior, labels = (F.pad(torch.cat([part[i] for part in parts]), (0, 0, 0, 1)) for i in (0, 1))
        lengths = np.concatenate([part[2] for part in parts])
        firsts, waiting = lengths.cumsum() - lengths, list(np.random.permutation(ROUND))
        while waiting:
            source, clips, at = np.full(STREAM, -1), [], GAP
            while waiting and at + lengths[waiting[-1]] + GAP <= STREAM:
                i = waiting.pop()
                source[at : at + lengths[i]] = firsts[i] + np.arange(lengths[i])
                clips.append((chosen[i], speaker, at * HOP // PIPER_HOP, (at + lengths[i]) * HOP // PIPER_HOP + 1))
                at += lengths[i] + GAP
            source = torch.from_numpy(source).to(DEVICE)
            audio = voices[speaker].render(prior[source], source >= 0) * GAINS[speaker]
            used = min(len(centres), (at * HOP) // PIPER_HOP)
            audio = audio[: used * PIPER_HOP].nan_to_num().clamp(-1, 1)
            yield {"audio": audio, "phonemes": labels[source[centres[:used]]], "clips": torch.tensor(clips)}


def join(streams: list[Stream]) -> Stream:
    offsets = np.cumsum([0] + [len(stream["phonemes"]) for stream in streams]).tolist()
    shifted = [
        s | {"clips": s["clips"] + torch.tensor([0, 0, at, at])} for s, at in zip(streams, offsets, strict=False)
    ]
    return {key: torch.cat([stream[key] for stream in shifted]) for key in streams[0]}


def main(fit_seconds: float, speak_seconds: float) -> None:
    started, streams = time.time(), speak(read_corpus())
    kept = list(islice(streams, KEPT_STREAMS))
    for stream in kept:
        audio = stream.pop("audio")
        stream["input"] = resample(audio, PIPER_HOP, INPUT_HOP).half()
        stream["output"] = resample(audio, PIPER_HOP, OUTPUT_HOP).half()
    whole = join(kept)
    print(f"{len(whole['phonemes']) / 180_000:.1f} h of audio in {time.time() - started:.0f} s", flush=True)
    if not path_of("latent_space").exists():
        latents.fit(whole["input"], whole["phonemes"][:, 0], fit_seconds)
    encoder = latents.MelEncoder().to(DEVICE).eval().requires_grad_(False)
    encoder.load_state_dict(wait_for("latent_space"))
    for stream in kept:
        stream["latents"] = encoder(stream.pop("input").float()[None])[0].half()
        del stream["output"]
    save(whole | join(kept), "audio")
    print(f"audio saved at {time.time() - started:.0f} s", flush=True)
    deadline = time.time() + speak_seconds
    for stream in streams:
        stream["latents"] = encoder(resample(stream.pop("audio"), PIPER_HOP, INPUT_HOP)[None])[0].half()
        kept.append(stream)
        if time.time() > deadline:
            break
    whole = join(kept)
    save(whole, "speech")
    print(f"{len(whole['clips'])} clips, {len(whole['latents']) / 180_000:.1f} h at {time.time() - started:.0f} s")


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]))
