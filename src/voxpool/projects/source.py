"""Reading a jobs file or a subtitle file as text."""

import sys
from pathlib import Path

from voxpool.errors import InvalidRequestError
from voxpool.projects.readers import read_all
from voxpool.text.files import decode_text


def read_text(path: Path, encoding: str | None, save_as: str) -> tuple[str, str]:
    """Return the text of a file, or of standard input for "-", which this closes, and its name for messages.

    `save_as` is the format that is advised for a file that is no text.
    """
    name = "Standard input" if str(path) == "-" else str(path)
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = read_all(file, name)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {name}: {error.strerror}.") from None
    return decode_text(data, name, encoding, save_as=save_as), name
