"""Running a batch: from its rows, through the engine, to its files and its manifest."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from voxpool.audio.encoder_pool import shared_pool
from voxpool.audio.track import Track, TrackOptions
from voxpool.errors import VoxpoolError
from voxpool.projects.batch.jobs import DEFAULT_FORMAT, Job
from voxpool.projects.batch.manifest import Entry, Manifest
from voxpool.projects.batch.plan import BatchSettings, Plan
from voxpool.projects.batch.rows import Row
from voxpool.projects.concurrency import requests_at_once, synthesize_in_turn
from voxpool.projects.recorder import model_tags
from voxpool.projects.report import ReportedSegment
from voxpool.projects.settings import checked
from voxpool.projects.stale import set_aside
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.events import Sound
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import VoiceStore, check_exists, voices_folder
from voxpool.system.files import DiskFullError, lock_folder, make_folder
from voxpool.system.machine import raise_file_limit
from voxpool.text.lexicon import Lexicon
from voxpool.text.lexicon_file import read_lexicon
from voxpool.text.subtitles import Word


class Batch:
    """One run of some rows into a folder. Use it in a `with` block, which keeps other runs out of the folder.

    In the block, call `make_plan` and then `speak`. The manifest is whole when the block is left, for any reason.
    """

    def __init__(self, rows: list[Row], folder: Path, settings: BatchSettings) -> None:
        self.entries: list[Entry] = []  # One for each row.
        self.pending: list[tuple[Job, Entry]] = []  # The rows that this run is to speak.
        self._rows = rows
        self._folder = folder
        self._settings = settings
        _check_defaults(settings)
        self._lexicon = _load_lexicon(settings.lexicon)
        self._manifest = Manifest(folder)
        self._earlier: dict[str, Entry] = {}  # The entries of files that this run has not replaced.
        self._segments: dict[int, list[ReportedSegment]] = {}  # Of the rows that this run has spoken, by their numbers.
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Batch":
        make_folder(self._folder)
        self._held.enter_context(lock_folder(self._folder))
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            if self.entries:
                self._write_manifest()

    def make_plan(self) -> None:
        """Fill in `entries` and `pending`, and set aside the files of rows that are gone or bad. It needs no model."""
        self._earlier = self._manifest.read()
        plan = Plan(self._rows, self._settings, self._folder, self._earlier)
        self._retire(plan.stale_files())
        self.entries = plan.entries
        self.pending = plan.pending

    async def speak(self, engine: Engine, on_row: Callable[[Entry], None] | None = None) -> None:
        """Speak the pending rows, enough at once to keep the workers busy. `on_row` gets each finished entry.

        A row's failure goes into its entry, but a full disk is raised. Others' files that are in the way are set aside.
        """
        await engine.wait_for_ready()
        raise_file_limit()  # Each long job in progress holds a file open.
        self._make_room()
        self._write_manifest()
        pending = iter(self.pending)

        async def speak_rows() -> None:
            for job, entry in pending:
                await self._speak_row(engine, job, entry)
                self._manifest.append(entry)
                if on_row:
                    on_row(entry)

        tasks = [asyncio.create_task(speak_rows()) for _ in self.pending[: requests_at_once(engine)]]
        try:
            with shared_pool():  # The encoders outlast each row's track.
                await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def segments(self) -> Iterator[ReportedSegment]:
        """Give the segments of every row that has a file. A row that an earlier run spoke counts as one segment."""
        for entry in self.entries:
            if entry.row in self._segments:
                yield from self._segments[entry.row]
            elif entry.seconds:
                yield ReportedSegment(entry.text or "", self._folder / str(entry.file), 0.0, entry.seconds)

    async def _speak_row(self, engine: Engine, job: Job, entry: Entry) -> None:
        """Write a row's file and fill in its entry, or put the reason for its failure there.

        After a failure, an earlier run's file of that name is set aside. A full disk is raised.
        """
        path = self._folder / str(entry.file)
        options = job.track_options(DEFAULT_FORMAT)
        timeline = Timeline()
        earlier_stamp = _stamp(path)
        rate = engine.model.sample_rate
        try:
            request = SpeechRequest(
                text=job.text,
                options=job.model_copy(update={"seed": entry.seed}),
                voice=job.chosen_voice(),
                lexicon=self._lexicon,
                buffered=True,
            )
            with Track(path, options, rate, model_tags(engine)) as track:
                async with synthesize_in_turn(engine, request) as events:
                    async for event in events:
                        timeline.observe(event)
                        if isinstance(event, Sound):
                            await track.write(event.chunks)
                await track.finish()
        except asyncio.CancelledError:
            if _stamp(path) not in (None, earlier_stamp):  # A thread had just put the file in its place.
                self._fill_in(entry, timeline, options, track.num_samples / rate)
            raise
        except DiskFullError:
            raise  # Every later row would fail too.
        except VoxpoolError as error:
            self._retire([path.name])
            entry.file = None
            entry.error = str(error)
            return
        self._fill_in(entry, timeline, options, track.num_samples / rate)

    def _fill_in(self, entry: Entry, timeline: Timeline, options: TrackOptions, length: float) -> None:
        """Describe a row's finished speech, of `length` seconds, in its entry, and keep its segments for the report."""
        path = self._folder / str(entry.file)

        def in_file(seconds: float) -> float:
            return round(seconds + options.lead_seconds, 3)

        entry.seconds = round(length, 3)
        entry.finish_reason = timeline.finish_reason
        entry.words = [Word(text, in_file(start), in_file(end)) for text, start, end in timeline.words]
        entry.doubts = [replace(doubt, start=in_file(doubt.start), end=in_file(doubt.end)) for doubt in timeline.doubts]
        self._segments[entry.row] = [
            ReportedSegment(segment.text, path, in_file(segment.start), in_file(segment.end), end.doubt, end.heard)
            for segment, end in zip(timeline.segments, timeline.endings, strict=True)
        ]

    def _make_room(self) -> None:
        """Set aside the files that have a pending row's name, and are someone's own or those of another jobs file."""
        foreign = []
        for _, entry in self.pending:
            earlier = self._earlier.get(str(entry.file))
            if earlier is None or earlier.source not in (None, entry.source):
                foreign.append(str(entry.file))
        set_aside(self._folder, foreign)
        for name in foreign:
            self._earlier.pop(name, None)

    def _retire(self, names: list[str]) -> None:
        """Set aside those of these files that an earlier run wrote, since they say what no row says any more."""
        ours = [name for name in names if name in self._earlier]
        set_aside(self._folder, ours)
        for name in ours:
            del self._earlier[name]

    def _write_manifest(self) -> None:
        """List the rows that are done or have failed, in order, and then the folder's other files of ours."""
        settled = [entry for entry in self.entries if entry.seconds or entry.error]
        listed = {entry.file for entry in settled}
        self._manifest.write([*settled, *(entry for name, entry in self._earlier.items() if name not in listed)])


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return what changes when a file is replaced, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _check_defaults(settings: BatchSettings) -> None:
    """Refuse a bad default once, where it would otherwise fail every row."""
    job = checked(Job, **{**settings.defaults, "id": "", "text": ""})
    job.track_options(DEFAULT_FORMAT)
    check_exists(VoiceStore(voices_folder(settings.config.voices_dir)), job.voice or "default")


def _load_lexicon(source: Path | Mapping[str, str] | None) -> Lexicon | None:
    """Build the lexicon once for all the rows."""
    if source is None:
        return None
    return Lexicon(read_lexicon(source) if isinstance(source, Path) else source)
