"""Deciding, without the model, which of a batch's rows are bad, which are done and which are to be spoken."""

import functools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from voxpool.checkpoint.files import fingerprint, local_folder
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError
from voxpool.projects.batch.jobs import DEFAULT_FORMAT, Job
from voxpool.projects.batch.manifest import Entry
from voxpool.projects.batch.rows import Row
from voxpool.projects.digest import digest, voice_details
from voxpool.projects.settings import checked
from voxpool.speech.options import choose_seed
from voxpool.speech.voices import VoiceStore, check_exists, voices_folder
from voxpool.system.names import fold_name


@dataclass(frozen=True)
class BatchSettings:
    """What all the rows of a batch share."""

    config: EngineConfig
    defaults: Mapping[str, Any] = field(default_factory=dict)  # The columns of a row that lacks them.
    lexicon: Path | Mapping[str, str] | None = None  # It lies under each row's own.
    adapters: Mapping[str, str] = field(default_factory=dict)  # A digest of each registered adapter, by its name.
    source: str | None = None  # The name of the jobs file.


class Plan:
    """An entry for every row, and a job for each one that is still to be spoken."""

    def __init__(self, rows: list[Row], settings: BatchSettings, folder: Path, earlier: dict[str, Entry]) -> None:
        """`earlier` has the manifest's entry of each file in the folder."""
        self.entries: list[Entry] = []
        self.pending: list[tuple[Job, Entry]] = []
        self._settings = settings
        self._source = settings.source and _printable(settings.source)
        self._folder = folder
        self._earlier = earlier
        self._voices = VoiceStore(voices_folder(settings.config.voices_dir))
        self._hash_voice = functools.cache(self._hash_voice_once)
        self._shared_hash = _hash_shared(settings)
        model_folder = local_folder(settings.config.model)
        self._weights = fingerprint(model_folder) if model_folder else None
        self._first_rows: dict[str, int] = {}  # The first row with each id, as a file system that ignores case sees it.
        for position, row in enumerate(rows, 1):
            self.entries.append(self._plan_row(row, {"id": f"{position:04}", **settings.defaults, **row.fields}))

    def stale_files(self) -> list[str]:
        """Return the files that an earlier run of these jobs wrote, and that no row has now.

        Another jobs file may share the folder. If either has no name, it counts as the same if it shares a file.
        """
        source = self._source
        wanted = {entry.file for entry in self.entries}
        sharing = {entry.source for name, entry in self._earlier.items() if name in wanted}

        def is_of_these_jobs(entry: Entry) -> bool:
            return entry.source == source if entry.source and source else entry.source in sharing

        return [name for name, entry in self._earlier.items() if name not in wanted and is_of_these_jobs(entry)]

    def _plan_row(self, row: Row, fields: dict[str, Any]) -> Entry:
        """Return a row's entry: with an error, or as the last run left it, or with a seed and added to `pending`.

        A row that the last run left in doubt is pending again.
        """
        entry = Entry(row=row.number, id=_printable(fields["id"]), source=self._source)
        try:
            job = self._check(row, fields)
            entry = replace(entry, file=job.file_name(), text=job.text, hash=self._hash(job), weights=self._weights)
        except InvalidRequestError as error:
            return replace(entry, error=_printable(error))
        done = self._find_done(entry)
        if done and not _is_in_doubt(done, job):
            return replace(done, row=entry.row, source=entry.source)
        if done:
            entry.tries = done.tries + 1
        entry.seed = choose_seed(job.seed) + entry.tries - 1  # The same seed would go wrong in the same way.
        self.pending.append((job, entry))
        return entry

    def _check(self, row: Row, fields: dict[str, Any]) -> Job:
        """Return the row's job and reserve its id, or raise the reason why it has none."""
        if row.fault or "text" not in fields:
            raise InvalidRequestError(row.fault or "It has no text.")
        job = checked(Job, **fields)
        first = self._first_rows.setdefault(fold_name(job.stem()), row.number)
        if first != row.number:
            raise InvalidRequestError(f"Row {first} has the same id.")
        return job

    def _find_done(self, entry: Entry) -> Entry | None:
        """Return the earlier entry of this row's file, if that file is there and was made in the same way."""
        done = self._earlier.get(str(entry.file))
        if done and done.hash == entry.hash and done.weights in (None, entry.weights):
            return done if (self._folder / str(entry.file)).is_file() else None
        return None

    def _hash(self, job: Job) -> str:
        """Hash all that shapes a row's file. An option at its default is left out, so a new option changes no hash.

        A row with an unknown voice or a bad clip is refused.
        """
        asked = job.model_dump(exclude_defaults=True, exclude={"format"})
        if job.format not in (None, DEFAULT_FORMAT):
            asked["response_format"] = job.format
        if job.lora_name:
            asked["lora_name"] = self._settings.adapters.get(job.lora_name, job.lora_name)
        names = [voice for voice in (job.chosen_voice(), *job.speakers.values()) if isinstance(voice, str)]
        return digest(self._shared_hash, asked, [self._hash_voice(name) for name in names])

    def _hash_voice_once(self, name: str) -> object:
        """Return what changes when a saved voice is replaced. A name that no voice has is refused."""
        check_exists(self._voices, name)
        if not self._voices.stamp(name):
            return None
        voice = self._voices.load(name)
        return [zlib.crc32(voice.audio), *voice_details(voice)]


def _hash_shared(settings: BatchSettings) -> str:
    """Hash what shapes the speech of every row."""
    config = settings.config
    model = f"{config.model}@{config.revision}" if config.revision else str(config.model)
    lexicon = settings.lexicon.read_bytes() if isinstance(settings.lexicon, Path) else settings.lexicon
    parts: list[object] = [model, config.flow, config.quantization, lexicon]
    further = config.model_dump(include={"inference_timesteps", "language"}, exclude_defaults=True)
    if further.get("language") == settings.defaults.get("language"):
        further.pop("language", None)  # Every row has it already.
    return digest([*parts, further] if further else parts)


def _is_in_doubt(entry: Entry, job: Job) -> bool:
    """True if the row's speech may be wrong. A manifest of version 1 lists no doubts, so they are worked out."""
    if entry.version > 1:
        return bool(entry.doubts)
    was_cut_off = entry.finish_reason == "length" and not job.max_generate_length
    lost_its_bracket = job.text.lstrip().startswith("(") and not job.instructions  # That version did not speak it.
    return entry.finish_reason == "short" or was_cut_off or lost_its_bracket


def _printable(value: object) -> str:
    """Return a value as text that UTF-8 can hold."""
    return str(value).encode(errors="replace").decode()
