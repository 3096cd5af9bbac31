"""Output that appears whole or not at all."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from voxpool.errors import InvalidRequestError


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[tuple[IO[bytes], bool]]:
    """A file to write, and whether it is a pipe or a device, which cannot be rewound or taken back."""
    if str(path) == "-":
        if sys.stdout.isatty():
            raise InvalidRequestError("Standard output is a terminal. Pipe it to a player, or name a file.")
        yield sys.stdout.buffer, True
        return
    is_stream = path.exists() and not path.is_file()
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".voxpool-{uuid.uuid4().hex}.draft")
    try:
        try:
            file = path.open("wb") if is_stream else draft.open("xb")
        except OSError as error:
            raise InvalidRequestError(f"Cannot write {path}: {error.strerror}.") from None
        with file:
            yield file, is_stream
        if not is_stream:
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
