"""How fast books and batches are made, and in how much memory, without the model's start-up.

    python -m benchmarks.books speak --model FOLDER --devices 0
    python -m benchmarks.books encode --minutes 30 --formats m4b mp3

`speak` measures these works, of which each but the first states its rate as a share of the first's:

    batch      the sentences that `benchmarks.load` sends, as WAV files
    wav        a book with chapters of ten minutes, as one WAV
    m4b        such a book as an M4B, with a loudness and a work folder
    m4b-long   the same with ten times the text
    m4b-plain  the shorter M4B, with no loudness and no work folder

A model with random weights will do. It never stops by itself, so retries are off, and each segment is cut off where
speech of its words would end. With --run-on it goes on to the engine's own limit, which is twice as far.

`encode` needs no model: it writes a recorded clip, repeated, at 48 kHz, as fast as a track takes it.

`peak_mib` is the memory of this process and of its helpers together, without the model's workers. It counts what a
helper shares with this process once. `own_peak_mib` and `audio_s_per_own_cpu_s` are for this process alone. To compare
the peaks of two works, give each a run of its own, since a process keeps some of the memory that it has freed.
"""

import argparse
import asyncio
import contextlib
import logging
import math
import random
import re
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import soundfile
import soxr

from benchmarks.load import WORDS, report
from benchmarks.long_text import story
from voxpool import VoxCPM
from voxpool.audio.track import Track, TrackOptions
from voxpool.speech import judging
from voxpool.text.book import Book, Chapter

WORKS = ["batch", "wav", "m4b", "m4b-long", "m4b-plain"]
CHAPTER_SECONDS = 600
TRIAL_PARAGRAPHS = 9
SENTENCE_SECONDS = 8
RATE = 48_000
SMALL_WORD = re.compile(r"(?<= )[a-z]+")


class Meter:
    """Measures the time and the peak memory of a `with` block."""

    def __enter__(self):
        self.peak_mib = 0
        self.own_peak_mib = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._began = time.perf_counter()
        self._cpu_began = time.process_time()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._began
        self._done.set()
        self._thread.join()
        self.cpu_seconds = time.process_time() - self._cpu_began - self._watch_seconds

    def _watch(self):
        own = psutil.Process()
        while True:
            own_bytes = own.memory_info().rss
            helper_bytes = 0
            for child in own.children():
                with contextlib.suppress(psutil.Error):
                    if "voxpool.worker" not in child.cmdline():
                        memory = child.memory_info()
                        helper_bytes += memory.rss - memory.shared
            self.own_peak_mib = max(self.own_peak_mib, own_bytes >> 20)
            self.peak_mib = max(self.peak_mib, (own_bytes + helper_bytes) >> 20)
            if self._done.wait(0.25):
                self._watch_seconds = time.thread_time()
                return

    def row(self, work, audio_seconds):
        return {
            "work": work,
            "audio_min": round(audio_seconds / 60, 1),
            "seconds": round(self.seconds, 1),
            "audio_s_per_s": round(audio_seconds / self.seconds, 1),
            "audio_s_per_own_cpu_s": round(audio_seconds / self.cpu_seconds),
            "peak_mib": self.peak_mib,
            "own_peak_mib": self.own_peak_mib,
        }


def make_book(num_paragraphs, paragraphs_a_chapter):
    """Return a book that repeats a story with other words, since a work folder speaks equal segments only once."""
    rng = random.Random(0)
    words = SMALL_WORD.findall(story(10))
    chapters = []
    for first in range(0, num_paragraphs, paragraphs_a_chapter):
        text = story(min(paragraphs_a_chapter, num_paragraphs - first))
        text = SMALL_WORD.sub(lambda _: rng.choice(words), text)
        chapters.append(Chapter.from_text(f"Chapter {len(chapters) + 1}", text))
    return Book(tuple(chapters))


async def speak_book(engine, run_on, book, path, work_dir=None, loudness=None):
    """Save a book, and return its length in seconds."""
    stream = engine.generate(book, voice="default", seed=1, max_retries=0, work_dir=work_dir)
    with contextlib.nullcontext() if run_on else mock.patch.object(judging, "_RUNAWAY_TIMES", 1.0):
        await stream.save(path, loudness=loudness)
    return stream.segments[-1].end


async def speak_batch(engine, folder, seconds):
    """Save about so many seconds of sentences, and return how many they were."""
    rng = random.Random(0)
    info = await engine.get_model_info()
    patches = SENTENCE_SECONDS * info["sample_rate"] / engine._engine.model.patch_samples
    rows = [
        {
            "text": " ".join(rng.choices(WORDS, k=20)) + ".",
            "max_generate_length": round(rng.uniform(0.8, 1.2) * patches),
        }
        for _ in range(math.ceil(seconds / SENTENCE_SECONDS))
    ]
    entries = await engine.batch(rows, folder, max_retries=0)
    failures = [entry.error for entry in entries if entry.error]
    assert not failures, failures[0]
    return sum(entry.seconds for entry in entries)


async def speak(arguments, folder):
    seconds = 3600 * arguments.hours
    logging.getLogger("voxpool").setLevel(logging.ERROR)  # Every segment is in doubt, since none stops by itself.
    options = {"devices": arguments.devices} if arguments.devices else {}
    async with VoxCPM.from_pretrained(arguments.model, voices_dir=folder / "voices", **options) as engine:
        save = partial(speak_book, engine, arguments.run_on)
        # This makes the voice, and shows how long a paragraph is.
        trial = make_book(TRIAL_PARAGRAPHS, TRIAL_PARAGRAPHS)
        paragraph_seconds = await save(trial, folder / "trial.wav") / TRIAL_PARAGRAPHS
        paragraphs = math.ceil(1.1 * seconds / paragraph_seconds)
        a_chapter = max(1, min(round(CHAPTER_SECONDS / paragraph_seconds), paragraphs // 2))

        out = folder / "out"
        levelled = {"work_dir": out / "work", "loudness": -19}
        works = {
            "batch": lambda: speak_batch(engine, out, 1.05 * seconds),
            "wav": lambda: save(make_book(paragraphs, a_chapter), out / "book.wav"),
            "m4b": lambda: save(make_book(paragraphs, a_chapter), out / "book.m4b", **levelled),
            "m4b-long": lambda: save(make_book(10 * paragraphs, a_chapter), out / "book.m4b", **levelled),
            "m4b-plain": lambda: save(make_book(paragraphs, a_chapter), out / "book.m4b"),
        }
        batch_rate = None
        for work in arguments.works:
            out.mkdir()
            with Meter() as meter:
                audio_seconds = await works[work]()
            row = meter.row(work, audio_seconds)
            if work == "batch":
                batch_rate = row["audio_s_per_s"]
            elif batch_rate:
                row["share_of_batch"] = round(row["audio_s_per_s"] / batch_rate, 2)
            report(**row)
            shutil.rmtree(out)


async def encode(arguments, folder):
    clip, rate = soundfile.read(Path(__file__).parents[1] / "tests/data/speech/man.wav", dtype="float32")
    sentence = np.pad(soxr.resample(clip, rate, RATE), (0, round(0.3 * RATE)))
    for format in arguments.formats:
        options = TrackOptions(format, loudness=arguments.loudness)
        with Meter() as meter, Track(folder / "book", options, RATE) as track:
            for count in range(math.ceil(60 * arguments.minutes * RATE / len(sentence))):
                if count % (CHAPTER_SECONDS * RATE // len(sentence)) == 0:
                    track.start_chapter("A chapter")
                await track.write([sentence])
            await track.finish()
        report(**meter.row(format, track.num_samples / RATE), file_mb=round((folder / "book").stat().st_size / 1e6, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["speak", "encode"])
    parser.add_argument("--model", default="demo")
    parser.add_argument("--devices")
    parser.add_argument("--hours", type=float, default=2, help="of each work; m4b-long has ten times as many")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--run-on", action="store_true", help="let segments run to the engine's own limit")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--formats", nargs="+", default=["m4b"])
    parser.add_argument("--loudness", type=float)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run({"speak": speak, "encode": encode}[arguments.measure](arguments, Path(scratch)))


if __name__ == "__main__":
    main()
