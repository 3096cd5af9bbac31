"""Writing speech to its destination, with its chapters and its tags."""

import asyncio
import bisect
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

import msgspec
import regex

from voxpool.audio import Samples
from voxpool.audio.encode import extension_of
from voxpool.audio.tags import Tags
from voxpool.audio.track import Track
from voxpool.projects.destination import Destination
from voxpool.projects.stale import set_aside
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.events import Events, SegmentEnded, Sound
from voxpool.system.files import lock_folder, make_folder, remove_abandoned_drafts, write_file
from voxpool.system.machine import count_cores, release_freed_memory
from voxpool.system.names import fold_name, portable_name
from voxpool.text.book import Book

logger = logging.getLogger("voxpool.projects")

_NOT_FOR_A_NAME = regex.compile(r"""[^\p{L}\p{M}\p{N}.,'’!()&—-]+""")
_MAX_TITLE_LENGTH = 60
_CHAPTER_LIST = ".voxpool-chapters.json"
# Of audio. The allocator keeps the most that each thread has ever used, so a long book's memory would creep up.
_SECONDS_BETWEEN_RELEASES = 120.0


class _ChapterList(msgspec.Struct):
    """The files that runs have written into a folder of chapters."""

    version: int = 1
    files: list[str] = []


@dataclass(frozen=True)
class OutputFile:
    """One file of a run's output."""

    path: Path
    track: Track
    offset: float  # What to subtract from a time in the speech to get the time in this file.


def model_tags(engine: Engine) -> Tags:
    """Return the tags that every file gets. They say that the speech is synthetic, and name no folder of the user's."""
    return Tags(model=PurePath(engine.config.model).name)


class Recorder:
    """Writes chunks of speech to a destination, in an `async with` block. A file appears only when it is whole."""

    def __init__(self, engine: Engine, destination: Destination, book: Book | None = None) -> None:
        self.files: list[OutputFile] = []
        self.num_chapters = 0
        self.rate = engine.model.sample_rate
        self._destination = destination
        self._book = book if book and book.chapters else None
        self._tags = model_tags(engine)
        if book:
            self._tags = replace(self._tags, title=book.title, author=book.author, album=book.title, cover=book.cover)
        self._num_samples = 0
        self._next_release = _SECONDS_BETWEEN_RELEASES
        self._chapter: int | None = None
        self._earlier_names: list[str] = []
        self._finishing: deque[asyncio.Task[None]] = deque()  # Of chapters that are still being encoded.
        self._open = contextlib.ExitStack()

    @property
    def seconds(self) -> float:
        """The length of the speech so far."""
        return self._num_samples / self.rate

    async def __aenter__(self) -> "Recorder":
        path = self._destination.path
        if self._destination.is_folder:
            make_folder(path)
            with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
                self._earlier_names = msgspec.json.decode((path / _CHAPTER_LIST).read_bytes(), type=_ChapterList).files
            self._open.enter_context(lock_folder(path))
        elif not self._destination.is_live:
            remove_abandoned_drafts(path.parent)
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._open:
            for task in self._finishing:
                task.cancel()
            await asyncio.gather(*self._finishing, return_exceptions=True)

    async def write(self, chunks: list[Samples], chapter: int = 0) -> None:
        """Add chunks of the chapter with this index. A change of index starts a chapter's mark or its own file."""
        if chapter != self._chapter:
            self._chapter = chapter
            await self._begin_chapter(chapter)
        await self.files[-1].track.write(chunks)
        self._num_samples += sum(map(len, chunks))
        if self.seconds >= self._next_release:
            self._next_release = self.seconds + _SECONDS_BETWEEN_RELEASES
            await asyncio.to_thread(release_freed_memory)

    async def finish(self) -> None:
        """Complete the files. In a folder, those of the last run that this one did not write are set aside."""
        await self._finish_file(most_pending=0)
        if self._destination.is_folder:
            self._clear_folder()

    def locate(self, seconds: float) -> OutputFile:
        """Return the file in which this time of the speech is heard."""
        lead = self._destination.options.lead_seconds
        index = bisect.bisect_right(self.files, seconds + 1e-6, key=lambda file: file.offset + lead)
        return self.files[max(0, index - 1)]

    async def _begin_chapter(self, index: int) -> None:
        """Start the chapter's own file, or mark the chapter in the one file.

        A file that has the new one's name, and that no earlier run wrote, is set aside.
        """
        self.num_chapters += 1
        title = self._book.chapter_title(index) if self._book else ""
        if self._destination.is_folder:
            await self._finish_file(most_pending=count_cores())
            track, num_tracks = self._book.track_of(index) if self._book else (1, 1)
            name = _chapter_name(track, num_tracks, title) + extension_of(self._destination.options.format)
            if name not in self._earlier_names:  # A file of that name may be someone's own recording.
                set_aside(self._destination.path, [name])
            self._list_files([*self._earlier_names, *self._names(), name])
            tags = replace(self._tags, title=title, track=track, num_tracks=num_tracks)
            self._open_file(self._destination.path / name, tags)
            return
        if not self.files:
            self._open_file(self._destination.path, self._tags)
        if self._book and len(self._book.chapters) > 1:
            self.files[-1].track.start_chapter(title)

    def _open_file(self, path: Path, tags: Tags) -> None:
        """Start a file, which gets all the speech from now on."""
        options = self._destination.options
        track = self._open.enter_context(Track(path, options, self.rate, tags))
        self.files.append(OutputFile(path, track, self.seconds - options.lead_seconds))

    async def _finish_file(self, most_pending: int) -> None:
        """Let the current file be completed in the background, and wait until only so many are left unfinished."""
        if self.files:
            self._finishing.append(asyncio.create_task(self.files[-1].track.finish()))
        while len(self._finishing) > most_pending or (self._finishing and self._finishing[0].done()):
            await self._finishing[0]
            self._finishing.popleft()

    def _names(self) -> list[str]:
        """Return the names of the files that this run has started."""
        return [file.path.name for file in self.files]

    def _list_files(self, names: list[str]) -> None:
        """Record in the folder which files are ours, so that a later run touches no others."""
        content = msgspec.json.encode(_ChapterList(files=list(dict.fromkeys(names))))
        write_file(self._destination.path / _CHAPTER_LIST, content)

    def _clear_folder(self) -> None:
        """Set the last run's other files aside, and warn of numbered files that are not known to be ours."""
        folder = self._destination.path
        written = {fold_name(file.path.name): file.path for file in self.files}

        def is_left_over(path: Path) -> bool:
            namesake = written.get(fold_name(path.name))  # Where names ignore case, it is the same file.
            return path.is_file() and not (namesake and path.samefile(namesake))

        set_aside(folder, [name for name in self._earlier_names if is_left_over(folder / name)])
        self._list_files(self._names())
        numbered = folder.glob(f"[0-9][0-9]*{extension_of(self._destination.options.format)}")
        unknown = sorted(path.name for path in numbered if is_left_over(path))
        if unknown:
            logger.warning("%s also has files that this run did not write: %s.", folder, ", ".join(map(repr, unknown)))


async def record(
    events: Events, recorder: Recorder, timeline: Timeline, on_segment: Callable[[str], None] | None = None
) -> None:
    """Write all of a request's audio, fill in its timeline, and finish the recorder's files.

    `on_segment` gets each segment's text as it ends.
    """
    async for event in events:
        timeline.observe(event)
        if isinstance(event, Sound):
            await recorder.write(event.chunks, timeline.chapter)
        elif isinstance(event, SegmentEnded) and on_segment:
            on_segment(timeline.segments[-1].text)
    await recorder.finish()


def _chapter_name(track: int, num_tracks: int, title: str) -> str:
    """Return a chapter's file name without its extension, such as "01 The Ferry"."""
    digits = max(2, len(str(num_tracks)))
    words = _NOT_FOR_A_NAME.sub(" ", title).strip()[:_MAX_TITLE_LENGTH]
    return portable_name(f"{track:0{digits}} {words}", max_bytes=245)
