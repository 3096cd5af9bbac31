"""The settings that a work folder carries from one run to the next."""

import logging
import os
from pathlib import Path, PurePath
from typing import Any

import msgspec

logger = logging.getLogger("voxpool.projects")

# Each output has its own values of these, so that a preview or a second format does not change the book.
_OF_AN_OUTPUT = "format bitrate preset video loudness sample_rate chapters subtitles subtitle_style".split()
_OF_A_FORMAT = ["format", "bitrate", "preset", "video"]
# Settings that go when the one that they belong to is forgotten.
_COMPANIONS = {"lexicon": "lexicon_file", "lora": "lora_alpha", "model": "revision", "subtitles": "subtitle_style"}


class Remembered(msgspec.Struct, forbid_unknown_fields=True):
    """Settings by the names of their options. A path is stored whole, since the next run may start elsewhere."""

    settings: dict[str, Any] = {}
    output: str | None = None  # The last run's.
    other_outputs: dict[str, dict[str, Any]] = {}  # The settings that belong to each earlier output.
    parent: str | None = None  # The folder that held the work folder.

    def set(self, name: str, value: object) -> None:
        """Store a setting."""
        self.settings[name] = os.path.abspath(value) if isinstance(value, Path) else value

    def forget(self, *names: str) -> None:
        """Drop some settings, each with its companion."""
        for name in names:
            self.settings.pop(name, None)
            self.settings.pop(_COMPANIONS.get(name, name), None)

    def forget_unless(self, name: str, value: object) -> None:
        """Drop a setting and its companion, unless the setting has this value."""
        if self.settings.get(name) != value:
            self.forget(name)

    def knows_output(self, output: str) -> bool:
        """True if an earlier run has written this output."""
        return os.path.abspath(output) in (self.output, *self.other_outputs)

    def switch_output(self, output: str, is_retake: bool) -> None:
        """Bring back the settings that this output had. A new output gets those of the last one that suit it.

        It never gets the subtitles, the chapters only for a retake, and the format's settings only with the same
        extension. A warning names what it lacks.
        """
        last = self.output
        self.output = os.path.abspath(output)
        if last is None or last == self.output:
            return
        of_last = {name: self.settings.pop(name) for name in _OF_AN_OUTPUT if name in self.settings}
        self.other_outputs[last] = of_last
        if self.output in self.other_outputs:
            self.settings.update(self.other_outputs.pop(self.output))
            return

        self.settings.update(of_last)
        self.forget("subtitles")
        if not is_retake:
            self.forget("chapters")
        if PurePath(last).suffix.lower() != PurePath(output).suffix.lower():
            self.forget(*_OF_A_FORMAT)
        dropped = [name for name in of_last if name not in self.settings and name != "subtitle_style"]
        if dropped:
            logger.warning("%s is a new output, and does not take these from %s: %s.", output, last, ", ".join(dropped))

    def follow_move(self, work_folder: Path) -> None:
        """If the work folder was moved or copied with the files beside it, point the paths at those files."""
        old_parent = self.parent
        new_parent = os.path.dirname(os.path.abspath(work_folder))
        self.parent = new_parent
        if old_parent is None or old_parent == new_parent:
            return
        was_moved_alone = os.path.isdir(old_parent) and not os.path.exists(os.path.join(old_parent, work_folder.name))

        def moved(value: Any) -> Any:
            if not isinstance(value, str) or not PurePath(value).is_relative_to(old_parent):
                return value
            path = os.path.join(new_parent, PurePath(value).relative_to(old_parent))
            is_unwritten = not os.path.exists(value)  # An interrupted run has left no output and no subtitles.
            return path if os.path.exists(path) or (is_unwritten and not was_moved_alone) else value

        self.output = moved(self.output)
        self.other_outputs = {moved(output): settings for output, settings in self.other_outputs.items()}
        for settings in (self.settings, *self.other_outputs.values()):
            settings.update({name: moved(value) for name, value in settings.items()})
