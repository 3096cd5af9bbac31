"""Opening a work folder, and the state that it keeps between runs."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from voxpool.errors import InvalidRequestError
from voxpool.projects.work.remembered import Remembered
from voxpool.projects.work.segments import ChosenTake, SegmentList
from voxpool.system.files import lock_folder, make_folder, remove_file, write_file

logger = logging.getLogger("voxpool.projects")

T = TypeVar("T")

_VERSION = 2
_OWN_FILES = ["takes", "voices", "segments.txt", "segments.jsonl"]
_FILE_MANAGERS_FILES = [".DS_Store", "Thumbs.db", "desktop.ini"]


class State(msgspec.Struct, forbid_unknown_fields=True):
    """The content of work.json."""

    version: int
    remembered: Remembered  # What a later run uses unless it is told otherwise.
    retakes: list[ChosenTake] = []
    segment_seconds: dict[str, float] = {}  # The longest segment for each set of voices, so that cuts never move.
    num_unfinished: int = 0  # The segments that a run of version 1 had listed and not yet kept.
    was_version_1: bool = False  # If so, any output that is not remembered may have had settings that are not either.


class _StateOfVersion1(msgspec.Struct, forbid_unknown_fields=True):
    """The content of a work.json of version 1."""

    version: int
    seed: int | None
    voice: str | None
    has_clip: bool
    speakers: dict[str, str]
    retakes: dict[str, int]  # By the segment's text.


class _Versioned(msgspec.Struct):
    """The one field that work.json has in every version."""

    version: int


class WorkFolder:
    """One work folder. Opening it only reads, and `running` takes it for a run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.older_list = path / "segments.version-1.txt"  # It exists until a folder of version 1 has had a whole run.
        self._takes = path / "takes"
        self._is_version_1 = False
        self._content_at_opening = self._read_content()
        self.state = self._parse_state(self._content_at_opening)
        self.state.remembered.follow_move(path)
        self.segments = SegmentList(path, self.state.retakes)
        self.spoken: set[str] = set()  # The keys of the takes that this run has kept.
        self.restored: set[str] = set()  # The keys of those that it found.

    @property
    def is_upgrading(self) -> bool:
        """True if version 1 made the folder, and no run since has got to its end."""
        return self._is_version_1 or self.older_list.exists()

    def check_free(self) -> None:
        """Refuse the folder now if another run is using it, before a model is loaded for nothing."""
        if self.path.is_dir():
            with lock_folder(self.path):
                pass

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Make the folder, lock it and save its state. A block that ends without an error counts as a whole run.

        It is refused if another run holds it, or has changed its state since it was opened.
        """
        make_folder(self.path)
        with lock_folder(self.path), contextlib.closing(self.segments):
            if self._read_content() != self._content_at_opening:
                raise InvalidRequestError(f"Another run changed {self.path} while this one was starting. Try again.")
            if self._is_version_1 and self.segments.text_file.exists():
                write_file(self.older_list, self.segments.text_file.read_bytes())
            self.save()
            self._is_version_1 = False
            make_folder(self._takes)
            yield
            remove_file(self.older_list)

    def save(self) -> None:
        """Write work.json. A path may not be UTF-8, and only Python's own `json` can keep such a string."""
        text = json.dumps(msgspec.to_builtins(self.state), ensure_ascii=False, indent=2)
        write_file(self.path / "work.json", text.encode(errors="backslashreplace"), sync=True)

    def has(self, key: str) -> bool:
        """True if something is stored under this key."""
        return (self._takes / key).exists()

    def read(self, key: str, kind: type[T]) -> T | None:
        """Return what is stored under this key, or None if it is missing or damaged."""
        try:
            return msgspec.msgpack.decode((self._takes / key).read_bytes(), type=kind)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
            return None

    def write(self, key: str, content: object) -> None:
        """Store a take or a voice under this key."""
        write_file(self._takes / key, msgspec.msgpack.encode(content))

    def keep_older_output(self, output: Path) -> None:
        """Copy what version 1 wrote into the folder, since it did not record the speed, loudness or rate of that.

        This does nothing if there is a copy already, or no such output.
        """
        copy = self.path / "output of version 1" / output.name
        files = sorted(output.glob("[0-9][0-9]*.*")) if output.is_dir() else [output]
        if copy.exists() or not any(file.is_file() for file in files):
            return
        folder = copy if output.is_dir() else copy.parent
        folder.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, files):
            shutil.copyfile(file, folder / file.name)
        logger.warning("The earlier %s is kept as %s.", output, copy)

    def _read_content(self) -> bytes | None:
        """Return the bytes of work.json, or None if there is none."""
        try:
            return (self.path / "work.json").read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _parse_state(self, content: bytes | None) -> State:
        """Parse a work.json of either version, and note if it is of version 1. Refuse a damaged or a newer one.

        Without one the state is new, and the folder must hold nothing of anyone else's.
        """
        file = self.path / "work.json"
        if content is None:
            self._refuse_foreign_files()
            return State(_VERSION, Remembered())
        try:
            fields = json.loads(content)
            version = msgspec.convert(fields, _Versioned).version
            if version == 1:
                self._is_version_1 = True
                return self._upgrade(msgspec.convert(fields, _StateOfVersion1))
            if version == _VERSION:
                return msgspec.convert(fields, State)
        except (msgspec.ValidationError, ValueError) as error:
            raise InvalidRequestError(
                f"{file} is damaged, or is not voxpool's: {error}. Mend it, or choose another work folder."
            ) from None
        raise InvalidRequestError(f"{self.path} has format version {version}, and this voxpool reads up to {_VERSION}.")

    def _refuse_foreign_files(self) -> None:
        """Refuse a folder that is in use for something else, since a run would replace files in it."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        allowed = _FILE_MANAGERS_FILES
        if "takes" in names and "segments.txt" in names:  # Someone deleted its work.json.
            allowed = allowed + _OWN_FILES
        foreign = sorted(name for name in names if not name.startswith(".voxpool") and name not in allowed)
        if foreign:
            raise InvalidRequestError(
                f"{self.path} cannot be a work folder: it has no work.json, and it holds other files, such as "
                f"{foreign[0]!r}. Name a new or an empty folder."
            )

    def _upgrade(self, old: _StateOfVersion1) -> State:
        """Turn the state of version 1 into today's."""
        settings = {
            "seed": old.seed,
            "voice": old.voice,
            "reference": "voices/clip.voice" if old.has_clip else None,
            "speakers": old.speakers or None,
        }
        retakes = [ChosenTake(text, take, newest=take) for text, take in old.retakes.items()]
        num_listed = len(set(SegmentList(self.path, []).texts())) + sum(old.retakes.values())
        return State(
            _VERSION,
            Remembered({name: value for name, value in settings.items() if value is not None}),
            retakes,
            num_unfinished=max(0, num_listed - self._count_takes()),
            was_version_1=True,
        )

    def _count_takes(self) -> int:
        """Count the segments' files in takes/. They begin with the field "latents", which a voice's file lacks."""
        count = 0
        for path in self._takes.glob("[!.]*"):
            with path.open("rb") as file:
                if b"latents" in file.read(16):
                    count += 1
        return count
