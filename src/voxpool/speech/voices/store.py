"""Saved voices on disk.

A voice is one ZIP file, `<name>.voice`, that holds `voice.json`, the original `audio` and any `adapter`. As one file,
it is replaced in one step: a crash, or another server that uses the folder, meets the old voice or the new. What a
model computes from the audio is cached beside it, and may be deleted at any time.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import regex

from voxpool.config import home
from voxpool.errors import InvalidRequestError, UnknownVoiceError
from voxpool.system.files import open_atomic, remove_abandoned_drafts, remove_file, write_error, write_file
from voxpool.system.names import escape_device_name

KEYS_FOLDER = "keys"  # It holds a folder for each caller that has voices of its own.
MAX_AUDIO_BYTES = 1 << 28
_MAX_ADAPTER_BYTES = 1 << 31
_MAX_HEADER_BYTES = 1 << 20
_VERSION = 2
_SUFFIX = ".voice"
_NAME = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N} ._-]{0,58}[\p{L}\p{M}\p{N}_-])?")
_MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
_NAMES_IN_AN_ERROR = 10
_CHECKSUM_BYTES = 32

Stamp = tuple[int, int, int]


class StoredAdapter(msgspec.Struct, frozen=True):
    """What is known of a voice's adapter without reading its weights."""

    hash: str  # Of its weights and its alpha.
    file_name: str
    alpha: float
    rank: int
    modules: tuple[str, ...]  # The kinds of layer that it changes.


@dataclass(frozen=True)
class Voice:
    """A recording and what is known of it. The recording is always kept as it was given."""

    audio: bytes  # A file in any format that `decode_audio` reads. It is empty if the voice is only an adapter.
    transcript: str | None = None
    description: str | None = None  # Set if the model made the recording from this description.
    seed: int | None = None  # That it was made with.
    stretch: tuple[float, float] | None = None  # The seconds that the transcript covers, if not the whole recording.
    denoise: bool = False
    adapter: StoredAdapter | None = None


class _Version(msgspec.Struct):
    """The part of voice.json that every version has."""

    version: int


class _Header(_Version):
    """The content of voice.json."""

    transcript: str | None = None
    description: str | None = None
    seed: int | None = None
    # These came with version 2.
    stretch: tuple[float, float] | None = None
    denoise: bool = False
    adapter: StoredAdapter | None = None


def check_name(name: str) -> str:
    """Return a voice's name in its one spelling, or refuse it. What passes is never a path."""
    # The length comes first, because normalising a long run of accents takes seconds.
    if isinstance(name, str) and len(name) <= 256:
        composed = unicodedata.normalize("NFC", name)
        if _NAME.fullmatch(composed):
            return composed
    raise InvalidRequestError(
        f"{name!r:.80} cannot name a voice. Use up to 60 letters, digits, spaces, '.', '_' and '-'. "
        "Start with a letter or a digit, and do not end with a dot or a space."
    )


def voices_folder(chosen: str | os.PathLike[str] | None) -> Path:
    """Return the folder of saved voices: the one that was chosen, or else the one in voxpool's home."""
    return Path(os.path.expanduser(chosen)).absolute() if chosen else home() / "voices"


class VoiceStore:
    """One folder of voices. Every method blocks. The folder is made when it is first written to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cache = folder / ".latents"

    def names(self) -> list[str]:
        """Return the name of every voice, in order. A folder that is missing or may not be read has none."""
        return sorted(set(self._each_name()))

    def describe(self) -> list[dict[str, Any]]:
        """Describe every voice without reading its audio. One that cannot be read is listed with an `error`."""
        voices = []
        for name in self.names():
            entry: dict[str, Any] = {"name": name, "transcript": None, "description": None}
            try:
                voice = self.load(name, with_audio=False)
            except UnknownVoiceError:
                continue  # It was removed meanwhile.
            except InvalidRequestError as error:
                entry["error"] = str(error)
            else:
                entry.update(transcript=voice.transcript, description=voice.description)
                if voice.adapter:
                    entry["adapter"] = True
            voices.append(entry)
        return voices

    def stamp(self, name: str) -> Stamp | None:
        """Return a value that changes whenever the voice does, or None if it is missing or the name is not valid."""
        try:
            status = self._path(name).stat()
        except (OSError, InvalidRequestError):
            return None
        return status.st_ino, status.st_mtime_ns + status.st_ctime_ns, status.st_size

    def load(self, name: str, *, with_audio: bool = True) -> Voice:
        """Read a voice, but for its adapter's weights. Without `with_audio`, its audio is empty.

        A missing voice is an `UnknownVoiceError`, and a damaged or newer one an `InvalidRequestError`.
        """
        with self._open(name) as archive:
            text = _read_member(archive, "voice.json", _MAX_HEADER_BYTES)
            version = msgspec.json.decode(text, type=_Version).version
            if 1 <= version <= _VERSION:
                fields = msgspec.structs.asdict(msgspec.json.decode(text, type=_Header))
                del fields["version"]
                return Voice(_read_member(archive, "audio", MAX_AUDIO_BYTES) if with_audio else b"", **fields)
        raise InvalidRequestError(
            f"The voice file {self._path(name).name} has format version {version}, and this voxpool reads up to "
            f"{_VERSION}. Upgrade voxpool."
        )

    def load_adapter_weights(self, name: str) -> bytes:
        """Read the weights of a voice's adapter."""
        with self._open(name) as archive:
            return _read_member(archive, "adapter", _MAX_ADAPTER_BYTES)

    def save(self, name: str, voice: Voice, *, replace: bool = True, adapter_weights: bytes = b"") -> None:
        """Write a voice, and delete what was cached of the one that it replaces.

        With `replace=False`, one that is already there stays and no error is raised, so that racing servers agree.
        """
        path = self._path(name)
        # An older voxpool that shares the folder can still use a voice that needs nothing new.
        version = _VERSION if voice.stretch or voice.denoise or voice.adapter else 1
        header = _Header(version, **{field: value for field, value in vars(voice).items() if field != "audio"})
        stale = self._cached_files(name) if replace else []
        self.make_folder()
        with (
            contextlib.suppress(FileExistsError),
            open_atomic(path, replace=replace, sync=True) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            archive.writestr("voice.json", msgspec.json.encode(header))
            archive.writestr("audio", voice.audio)
            if voice.adapter:
                archive.writestr("adapter", adapter_weights)
        _delete_quietly(stale)

    def make_folder(self) -> None:
        """Make the folder if it is missing, and clear it of what killed writers left."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(self.folder, error) from error
        remove_abandoned_drafts(self.folder)

    def remove(self, name: str) -> None:
        """Delete a voice, with what was cached of it, or raise an `UnknownVoiceError`."""
        # Windows and macOS would also find the file of "Anna" under "anna".
        if self.stamp(name) is None or check_name(name) not in self.names():
            raise self.unknown(name)
        stale = self._cached_files(name)
        remove_file(self._path(name))
        _delete_quietly(stale)

    def unknown(self, name: str, *others: "VoiceStore") -> UnknownVoiceError:
        """Return the error for a missing voice. It names only a few others, so it is cheap in any folder."""
        found: set[str] = set()
        for store in (self, *others):
            found.update(itertools.islice(store._each_name(), _NAMES_IN_AN_ERROR + 1))
        names = sorted(found)
        if len(names) > _NAMES_IN_AN_ERROR:
            names[_NAMES_IN_AN_ERROR:] = ["..."]
        saved = ", ".join(names) or "none"
        return UnknownVoiceError(f"There is no saved voice named {name!r:.80}. Saved voices: {saved}.")

    def cached_latents(self, voice: Voice, key: str) -> bytes | None:
        """Return the latents that were cached for a voice's recording under `key`, unless they are lost or damaged."""
        try:
            data = self._cache_path(voice, key).read_bytes()
        except OSError:
            return None
        latents = data[_CHECKSUM_BYTES:]
        return latents if hashlib.sha256(latents).digest() == data[:_CHECKSUM_BYTES] else None

    def cache_latents(self, voice: Voice, key: str, latents: bytes) -> None:
        """Cache latents if that is possible. A folder that is read-only or full still serves its voices."""
        with contextlib.suppress(OSError):
            self._cache.mkdir(parents=True, exist_ok=True)
            write_file(self._cache_path(voice, key), hashlib.sha256(latents).digest() + latents)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[zipfile.ZipFile]:
        """Open a voice's file. Any damage that the block meets becomes an error that names the file."""
        path = self._path(name)
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except FileNotFoundError:
            raise self.unknown(name) from None
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            if getattr(error, "errno", None) in _MACHINE_FAULTS:
                raise
            cause = getattr(error, "strerror", None) or error
            raise InvalidRequestError(f"The voice file {path.name} cannot be read ({cause}). Replace it.") from None

    def _each_name(self) -> Iterator[str]:
        """Give the voices' names in the folder's own order."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError),
            os.scandir(self.folder) as files,
        ):
            for file in files:
                if file.name.endswith(_SUFFIX):
                    name = unquote(file.name.removesuffix(_SUFFIX))
                    if _NAME.fullmatch(name):
                        yield name

    def _path(self, name: str) -> Path:
        """Return a voice's file. A name that Windows takes for a device is escaped, unless an old file is not."""
        plain, escaped = _voice_paths(self.folder, check_name(name))
        return plain if escaped is plain or os.path.isfile(plain) else escaped

    def _cache_path(self, voice: Voice, key: str) -> Path:
        """Return the file that holds a recording's latents under `key`."""
        return self._cache / f"{hashlib.sha256(voice.audio).hexdigest()[:32]}-{key}"

    def _cached_files(self, name: str) -> list[Path]:
        """Return every file that is cached for a voice's recording, or none if the voice cannot be read."""
        try:
            return list(self._cache.glob(self._cache_path(self.load(name), "*").name))
        except InvalidRequestError:
            return []


@lru_cache(maxsize=1024)  # Every request looks at its voice's file, and building a path costs more than looking.
def _voice_paths(folder: Path, name: str) -> tuple[Path, Path]:
    """Return the path that has a voice's name as it is, and the one that is safe on Windows. Mostly they are one."""
    plain = folder / (name + _SUFFIX)
    escaped = escape_device_name(name)
    return plain, plain if escaped == name else folder / (escaped + _SUFFIX)


def _read_member(archive: zipfile.ZipFile, member: str, limit: int) -> bytes:
    """Read one file of an archive, which must not be larger than `limit`."""
    info = archive.getinfo(member)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member} has an unknown compression")
    if info.file_size > limit:
        raise ValueError(f"{member} is over {limit >> 20} MiB")
    with archive.open(member) as file:
        return file.read(info.file_size + 1)


def _delete_quietly(paths: list[Path]) -> None:
    """Delete the files that can be deleted."""
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
