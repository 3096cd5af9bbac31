"""Writing files so that they appear whole or not at all, and locking a folder.

A file is written as a hidden draft beside its place, and then renamed. Each draft has a lock file, which tells a
draft that is still being written from one that a killed process left behind.
"""

import contextlib
import errno
import io
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from voxpool.errors import InvalidRequestError, VoxpoolError

FOLDER_LOCK = ".voxpool.lock"
_ABANDONED_LOCK_SECONDS = 60
_IN_USE_SECONDS = 2.0  # On Windows, readers and virus scanners keep a file from being replaced for a moment.
_IN_USE = "Another program has it open, or it is read-only"


class WriteError(VoxpoolError, OSError):
    """A file could not be written. Its message names the path, and `strerror` is the reason alone."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}."


class DiskFullError(WriteError):
    """The disk, or the user's share of it, has no room for a file."""


class FolderBusyError(InvalidRequestError):
    """Another run holds the lock on a folder."""


def write_error(path: Path, cause: OSError) -> WriteError:
    """Turn the system's error into one that names the path that was being written."""
    kind = DiskFullError if cause.errno in (errno.ENOSPC, errno.EDQUOT) else WriteError
    return kind(cause.errno, cause.strerror, str(path))


def write_file(path: Path, data: bytes, *, replace: bool = True, sync: bool = False, mode: int = 0o666) -> None:
    """Write a whole file in one step. The options are those of `open_atomic`."""
    with open_atomic(path, replace=replace, sync=sync, mode=mode) as file:
        file.write(data)


@contextlib.contextmanager
def open_atomic(
    path: Path, *, replace: bool = True, sync: bool = False, mode: int = 0o666, rescue: bool = False
) -> Iterator[IO[bytes]]:
    """Open a draft that takes the place of `path` if the block ends without an error.

    With `replace=False`, a file that is already there stays, and `FileExistsError` is raised. With `sync`, the file
    outlasts a power cut. `mode` is for a new file: one that is replaced keeps its mode and, if we may, its owner.
    Any other failure to write is a `WriteError`. With `rescue`, a finished file that Windows will not let replace an
    open one is kept beside it, and the error gives its name.
    """
    target = Path(os.path.realpath(path))  # A link stays a link.
    with _open_draft(path, target.parent, mode) as (draft, file):
        yield file
        with _naming(path):
            file.flush()
            if sync:
                os.fsync(file.fileno())
            file.close()
            if replace:
                _copy_permissions(target, draft)
                _replace(draft, target, rescue)
            else:
                _create(draft, target)
            if sync:
                _sync_folder(target.parent)


def is_stream(path: Path) -> bool:
    """True if the path is "-", or exists and is no regular file. A pipe or a device cannot be taken back."""
    return str(path) == "-" or (path.exists() and not path.is_file())


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open what a user named as the output: standard output for "-", a pipe or a device as it is, or else a draft."""
    if str(path) == "-":
        yield _standard_output()
    elif is_stream(path):
        with _naming(path):
            stream = path.open("wb")
        with stream:
            yield stream
    else:
        with open_atomic(path, rescue=True) as file:
            yield file


def check_writable(path: Path) -> None:
    """Raise an `InvalidRequestError` now if `open_output` would fail later, when the work has been done.

    A pipe or a device is not tried.
    """
    if str(path) == "-":
        _standard_output()
    elif path.is_dir():
        raise InvalidRequestError(f"Cannot write {path}: Is a directory.")
    elif not is_stream(path):
        target = Path(os.path.realpath(path))
        try:
            with _open_draft(path, target.parent, 0o666), _naming(path):
                _check_replaceable(path, target)
        except WriteError as error:
            raise InvalidRequestError(str(error)) from None


def make_folder(path: Path) -> None:
    """Make a folder for output, check that it can be written to, and clear it of abandoned drafts."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequestError(f"Cannot make the folder {path}: {error.strerror}.") from None
    try:
        with _open_draft(path, path, 0o666):
            pass
    except WriteError as error:
        raise InvalidRequestError(str(error)) from None
    remove_abandoned_drafts(path)


def remove_abandoned_drafts(folder: Path) -> None:
    """Delete the drafts and the locks that killed processes left in a folder."""
    for draft in folder.glob(".voxpool-*.draft"):
        with contextlib.suppress(OSError), _locked(draft.with_suffix(".lock"), wait=False):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()
    # A process can also be killed when it has a lock and no draft. A new lock may be one that is just being taken.
    for lock in folder.glob(".voxpool-*.lock"):
        with contextlib.suppress(OSError):
            if time.time() - lock.stat().st_mtime > _ABANDONED_LOCK_SECONDS:
                with _locked(lock, wait=False):
                    pass


@contextlib.contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """Give a hidden folder on the disk of an output. It goes after the block, or after a kill with the next run."""
    remove_abandoned_drafts(beside.parent)
    with contextlib.ExitStack() as cleanup:
        with _naming(beside):
            folder = cleanup.enter_context(_draft_name(beside.parent))
            folder.mkdir()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_file(path: Path) -> None:
    """Delete a file if it is there. On Windows, this waits a moment for its readers to close it."""
    with _naming(path):
        _retry_while_in_use(lambda: path.unlink(missing_ok=True))


def link_file(existing: Path, new: Path) -> None:
    """Make a file or a folder readable under a second name. `existing` must be an absolute path.

    On Windows, where links need a privilege, this may copy it.
    """
    if sys.platform != "win32":
        new.symlink_to(existing)
    elif existing.is_dir():
        shutil.copytree(existing, new)
    else:
        try:
            os.link(existing.resolve(), new)
        except OSError:  # A hard link cannot cross drives.
            shutil.copyfile(existing, new)


@contextlib.contextmanager
def lock_folder(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other processes and threads that lock this folder out of it. The lock ends with its process.

    If it is taken, this raises `FolderBusyError`, or with `wait` blocks until it is free.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(_locked(folder / FOLDER_LOCK, wait))
        except Timeout:
            raise FolderBusyError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise write_error(folder, error) from None
        yield


@contextlib.contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock file, and delete it afterwards."""
    with FileLock(path, blocking=wait, thread_local=False):
        try:
            yield
        finally:
            # Deleting it while it is held is safe, since filelock never takes a file that has lost its name.
            # Windows refuses this, and there filelock deletes the file when it lets go.
            with contextlib.suppress(OSError):
                path.unlink()


class _DraftFile(io.FileIO):
    """An open draft, whose errors name the path that it is meant for."""

    def __init__(self, draft: Path, mode: int, meant_for: Path) -> None:
        super().__init__(draft, "x+", opener=lambda name, flags: os.open(name, flags, mode))
        self._meant_for = meant_for

    def write(self, data: Any) -> int:
        with _naming(self._meant_for):
            return super().write(data)


@contextlib.contextmanager
def _draft_name(folder: Path) -> Iterator[Path]:
    """Give a new name for a draft in a folder, and hold the lock that shows that it is in use, if there are locks."""
    folder.stat()  # The lock would otherwise make a folder that is missing.
    draft = folder / f".voxpool-{secrets.token_hex(8)}.draft"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            held.enter_context(_locked(draft.with_suffix(".lock"), wait=False))
        yield draft


@contextlib.contextmanager
def _open_draft(meant_for: Path, folder: Path, mode: int) -> Iterator[tuple[Path, IO[bytes]]]:
    """Open a new draft in a folder. It is deleted at the end of the block, unless it has been renamed."""
    with contextlib.ExitStack() as cleanup:
        with _naming(meant_for):
            draft = cleanup.enter_context(_draft_name(folder))
            file = io.BufferedRandom(_DraftFile(draft, mode, meant_for))
        try:
            yield draft, file
        finally:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Raise the system's errors in this block, but for `FileExistsError`, as a `WriteError` that names `path`."""
    try:
        yield
    except (WriteError, FileExistsError):
        raise
    except OSError as error:
        raise write_error(path, error) from None


def _copy_permissions(old: Path, new: Path) -> None:
    """Give a draft the mode and the owner of the file that it replaces, as far as we may. Windows is left out."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            shutil.copymode(old, new)
            status = old.stat()
            os.chown(new, status.st_uid, status.st_gid)


def _replace(draft: Path, target: Path, rescue: bool) -> None:
    """Rename a draft over the target. See `open_atomic` for `rescue`."""
    try:
        _retry_while_in_use(lambda: draft.replace(target))
    except OSError as error:
        if not rescue or error.strerror != _IN_USE:
            raise
        kept = target.with_stem(f"{target.stem}-{secrets.token_hex(3)}")
        draft.rename(kept)
        raise OSError(error.errno, f"{_IN_USE}. The new file is {kept.name}") from None


def _create(draft: Path, target: Path) -> None:
    """Give a draft the target's name, or raise `FileExistsError`. Of two writers at once, only one succeeds."""
    try:
        os.link(draft, target)
    except OSError:
        # Either the name is taken, or this file system has no hard links, as FAT and many cloud volumes.
        with _locked(target.with_name(".voxpool-naming.lock"), wait=True):
            if target.exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
            draft.rename(target)


def _check_replaceable(path: Path, target: Path) -> None:
    """Raise if Windows would refuse the name, or the replacement of a file that another program has open."""
    if sys.platform == "win32":
        if set(path.name) & set('<>:"|?*'):
            raise OSError(errno.EINVAL, 'Windows allows none of <>:"|?* in a name')
        if target.exists():
            _retry_while_in_use(lambda: target.rename(target))


def _retry_while_in_use(change: Callable[[], object]) -> None:
    """Rename or delete a file. Windows refuses that while the file is open, so there it is tried for a while."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                raise OSError(errno.EACCES, _IN_USE) from None
        time.sleep(0.02)


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut. Windows, and some network file systems, have no way to ask for that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _standard_output() -> IO[bytes]:
    """Return standard output for audio, or refuse it if it is a terminal."""
    if sys.stdout.isatty():
        raise InvalidRequestError("Standard output is a terminal. Pipe it to a player, or name a file.")
    return sys.stdout.buffer
