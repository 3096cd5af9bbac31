"""Where speech is written: a file, a pipe, or a folder that gets a file for each chapter."""

import os
from dataclasses import dataclass
from pathlib import Path

from voxpool.audio.encode import format_of_path
from voxpool.audio.track import TrackOptions
from voxpool.errors import InvalidRequestError
from voxpool.projects.settings import OutputSettings
from voxpool.system.files import is_stream


@dataclass(frozen=True)
class Destination:
    """A path for speech, and how the speech is encoded there."""

    path: Path
    options: TrackOptions
    is_folder: bool = False

    @classmethod
    def choose(cls, output: str, settings: OutputSettings, *, has_chapters: bool) -> "Destination":
        """Decide what `output` names, and refuse bad settings, or a file that could not be written later.

        A name that ends in a slash is a folder. For a book, so is an existing folder, or a new name with no extension.
        """
        path = Path(output)
        is_bare = output != "-" and not (settings.format or path.suffix or path.exists())
        if output.endswith(("/", os.sep)) or (has_chapters and (is_bare or path.is_dir())):
            return cls(path, settings.track_options("mp3"), is_folder=True)
        format = settings.format or ("wav" if output == "-" else format_of_path(path))
        options = settings.model_copy(update={"format": format}).track_options(format)
        options.check_path(path)
        return cls(path, options)

    @property
    def is_live(self) -> bool:
        """True for a pipe or a device, whose reader may be playing the speech as it comes."""
        return not self.is_folder and is_stream(self.path)


def check_distinct(outputs: dict[str, Path | None], inputs: list[tuple[str, Path | None]]) -> None:
    """Refuse to write two outputs to one file, or an output over an input. Each path comes with its option's name."""
    written: dict[str, str] = {}
    for name, path in [*outputs.items(), *inputs]:
        if path is None or str(path) == "-":
            continue
        real_path = os.path.realpath(path)
        if real_path in written:
            raise InvalidRequestError(
                f"{written[real_path]} and {name} are the same file, {path}, which would be overwritten."
            )
        if name in outputs:
            written[real_path] = name
