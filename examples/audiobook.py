"""Read a chapter in one saved voice, with subtitles: python examples/audiobook.py [MODEL]"""

import sys
from pathlib import Path

import soundfile

from voxpool import VoxCPM, format_subtitles

CHAPTER = """# Chapter 1

The ferry left at 9:05. Nobody came to see it off.
"""

with VoxCPM.from_pretrained(*sys.argv[1:2], voices_dir="voices") as engine:
    # From a recording instead: add_voice("narrator", "clip.m4a", transcript="What the clip says.")
    engine.add_voice("narrator", description="a woman", seed=1)
    speech = engine.generate(CHAPTER, voice="narrator", normalize=True, buffered=True, seed=1)
    with soundfile.SoundFile("chapter.wav", "w", engine.get_model_info()["sample_rate"], channels=1) as file:
        for chunk in speech:
            file.write(chunk)

Path("chapter.srt").write_text(format_subtitles(speech.segments, "srt"), encoding="utf-8")
print("Wrote chapter.wav and chapter.srt")
