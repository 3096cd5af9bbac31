"""A batch's manifest.jsonl, which tells programs what was made, and tells the next run what is done."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from voxpool.errors import InvalidRequestError
from voxpool.speech.events import Doubt
from voxpool.system.files import write_error, write_file
from voxpool.text.subtitles import Word

VERSION = 2


class Entry(msgspec.Struct, kw_only=True):
    """A line of the manifest: what became of one row."""

    version: int = VERSION
    row: int  # The number of its line in the jobs file.
    id: str
    file: str | None = None
    text: str | None = None
    seconds: float | None = None
    seed: int | None = None
    finish_reason: str | None = None
    doubts: list[Doubt] = []
    words: list[Word] = []  # Only if the row asks for timestamps.
    error: str | None = None
    tries: int = 1  # How many runs have spoken it. Only a row in doubt is spoken again.
    source: str | None = None  # The name of its jobs file.
    hash: str | None = None  # Of all that the row asks for.
    weights: str | None = None  # A hash of the model's files, if they are in a folder.


class Manifest:
    """The manifest of one folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "manifest.jsonl"

    def read(self) -> dict[str, Entry]:
        """Return the newest entry of each file that earlier runs wrote, by its name, without failed or damaged lines.

        Another program's manifest is refused, and so is a newer version's.
        """
        lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        entries = []
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # A killed run may leave half a line.
                entries.append(msgspec.json.decode(line, type=Entry))
        is_cut_short = len(lines) == 1 and lines[0].startswith(b'{"version":')
        if any(lines) and not entries and not is_cut_short:
            raise InvalidRequestError(f"{self.path} is not voxpool's, and would be overwritten. Choose another folder.")
        newest = max((entry.version for entry in entries), default=VERSION)
        if newest > VERSION:
            raise InvalidRequestError(
                f"{self.path} has format version {newest}, and this voxpool reads up to {VERSION}."
            )
        return {entry.file: entry for entry in entries if entry.file and entry.seconds}

    def write(self, entries: Iterable[Entry]) -> None:
        """Replace the manifest."""
        write_file(self.path, msgspec.json.Encoder().encode_lines(entries))

    def append(self, entry: Entry) -> None:
        """Add a line at once, so that a run that is killed loses no finished row."""
        try:
            with self.path.open("ab") as file:
                file.write(msgspec.json.encode(entry) + b"\n")
        except OSError as error:
            raise write_error(self.path, error) from None
