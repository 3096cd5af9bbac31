"""Telling the user how a run's speech came out."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from voxpool.cli.options import note
from voxpool.projects.report import ReportedSegment, format_time
from voxpool.projects.work.segments import one_line
from voxpool.system.console import quote_command
from voxpool.text.book import Book
from voxpool.text.script import unused_labels

IN_DOUBT = 3  # The exit status of a run whose output was written, but may be wrong in places.
_FOR_ONE_RUN = ("--retake", "--take", "--match", "--forget")


def note_unused_labels(texts: Iterable[str | Book], labels: Collection[str]) -> None:
    """Warn of a label that no line has. If it is mistyped, its lines go to the speaker before."""
    if labels:
        for label in asyncio.run(unused_labels(texts, labels)):
            note(f"Warning: no line opens with the label {label}, which --speaker gives a voice.")


def note_doubt(segment: ReportedSegment) -> None:
    """Name a segment by its time and its words, if it is in doubt."""
    if segment.doubt:
        heard = "" if segment.heard is None else f" Heard: {segment.heard!r}."
        place = f"{format_time(segment.start)} in {segment.file}"
        note(f"In doubt at {place}: {segment.text!r}. {segment.doubt.explanation}{heard}")


def same_command(*extra: str) -> str:
    """Return the running command as a shell takes it, with `extra`, and without the flags that are for one run."""
    kept = []
    arguments = iter(sys.argv[1:])
    for argument in arguments:
        if argument in _FOR_ONE_RUN:
            next(arguments, None)
        elif argument.partition("=")[0] not in _FOR_ONE_RUN:
            kept.append(argument)
    at = kept.index("--") if "--" in kept else len(kept)
    return quote_command(["voxpool", *kept[:at], *extra, *kept[at:]])


def retake_commands(segments: list[ReportedSegment]) -> Callable[[int], str]:
    """Return a function that gives the command for another take of the segment with an index."""
    counts: Counter[str] = Counter()
    matches = []
    for segment in segments:
        counts[one_line(segment.text)] += 1
        matches.append(counts[one_line(segment.text)])

    def command(index: int) -> str:
        text = one_line(segments[index].text)
        match = ["--match", str(matches[index])] if counts[text] > 1 else []
        return same_command(f"--retake={text}", *match)

    return command
