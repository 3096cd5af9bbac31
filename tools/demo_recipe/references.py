"""Make one reference recording for each teacher voice.

Usage: python references.py VOICE.onnx.json FOLDER
"""

import json
import sys
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from piper.phonemize_espeak import EspeakPhonemizer

from dsp import resample
from settings import INPUT_HOP, INPUT_RATE, SPEAKERS
from synthesise import GAINS, PIPER_HOP, plan
from training import DEVICE
from voices import Voice

TEXTS = (
    "This is the sound of my voice, reading a short line for you.",
    "Here is a short recording, so that you can hear the way I speak.",
)


def main(voice_config: Path, folder: Path) -> None:
    torch.manual_seed(0)
    config = json.loads(voice_config.read_text())
    for name, gain, text in zip(SPEAKERS, GAINS, TEXTS, strict=False):
        symbols = EspeakPhonemizer().phonemize(config["espeak"]["voice"], text.lower())[0]
        voice = Voice(name, DEVICE)
        prior = plan(voice, [bytes(config["phoneme_id_map"][symbol][0] for symbol in symbols)])[0]
        audio = F.pad(voice.render(prior, torch.ones(len(prior), device=DEVICE)) * gain, (PIPER_HOP, 8 * PIPER_HOP))
        soundfile.write(folder / f"{name}.wav", resample(audio, PIPER_HOP, INPUT_HOP).cpu().numpy(), INPUT_RATE)
        (folder / f"{name}.txt").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
