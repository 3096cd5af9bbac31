"""A report of a run's segments: JSON for programs, or one page on which a person listens to the doubtful ones first."""

import base64
import html
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import numpy as np

from voxpool.audio import Samples
from voxpool.audio.encode import AudioEncoder
from voxpool.errors import InvalidRequestError
from voxpool.projects.recorder import Recorder
from voxpool.projects.timeline import Timeline
from voxpool.speech.events import Doubt
from voxpool.system.files import check_writable, write_file

MAX_EXCERPTS = 50  # The page holds the audio of so many doubtful segments, and plays the others from the output.
_VERSION = 1


@dataclass(frozen=True)
class ReportedSegment:
    """A segment, with its times in the file that holds it."""

    text: str
    file: Path
    start: float
    end: float
    doubt: Doubt | None = None
    heard: str | None = None
    excerpt: bytes = b""  # Its audio as MP3.


def check_report(path: Path) -> None:
    """Refuse a report now if it could not be written once the speech is done."""
    if not (is_page(path) or path.suffix.lower() == ".json"):
        raise InvalidRequestError("The name given to --report must end in .html or .json.")
    check_writable(path)


def is_page(path: Path | None) -> bool:
    """True if the report at this path is for a browser."""
    return path is not None and path.suffix.lower() in (".html", ".htm")


def locate_segments(timeline: Timeline, recorder: Recorder) -> list[ReportedSegment]:
    """Return a recording's segments, each with its file and its times there. Any excerpts are encoded as MP3."""
    segments = []
    for index, (segment, ending) in enumerate(zip(timeline.segments, timeline.endings, strict=True)):
        file = recorder.locate(segment.start)
        excerpt = _encode(timeline.excerpts[index], recorder.rate) if index in timeline.excerpts else b""
        start = max(0.0, segment.start - file.offset)
        end = segment.end - file.offset
        segments.append(ReportedSegment(segment.text, file.path, start, end, ending.doubt, ending.heard, excerpt))
    return segments


def write_report(path: Path, segments: list[ReportedSegment], command: Callable[[int], str | None] | None) -> None:
    """Write the report. `command` gives the command for another take of the segment with an index, if there is one."""
    if is_page(path):
        content = _page(path.parent, segments, command).encode(errors="replace")
    else:
        described = [_describe(path.parent, segment) for segment in segments]
        text = json.dumps({"version": _VERSION, "segments": described}, ensure_ascii=False, indent=2) + "\n"
        content = text.encode(errors="backslashreplace")  # A path may not be UTF-8.
    write_file(path, content)


def format_time(seconds: float) -> str:
    """Return a time as a player shows it, such as 1:02:03.4."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{tenths / 10:04.1f}"


def _encode(chunks: list[Samples], rate: int) -> bytes:
    """Return a segment's audio as an MP3 file."""
    encoder = AudioEncoder("mp3", rate)
    return encoder.encode(np.concatenate(chunks)) + encoder.finish()


def _relative(file: Path, folder: Path) -> str:
    """Return the path from the report's folder to a file. Across Windows' drives there is only the whole path."""
    try:
        return Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:
        return "/" + file.absolute().as_posix()


def _describe(folder: Path, segment: ReportedSegment) -> dict[str, object]:
    """Return a segment as the JSON report has it."""
    return {
        "text": segment.text,
        "file": _relative(segment.file, folder),
        "start": round(segment.start, 3),
        "end": round(segment.end, 3),
        "doubt": segment.doubt.reason if segment.doubt else None,
        "heard": segment.heard,
    }


def _page(folder: Path, segments: list[ReportedSegment], command: Callable[[int], str | None] | None) -> str:
    """Return the HTML report."""
    doubtful: list[str] = []
    others: list[str] = []
    for index, segment in enumerate(segments):
        (doubtful if segment.doubt else others).append(_item(folder, segment, command(index) if command else None))
    summary = f"{len(doubtful)} of {len(segments)} segments in doubt"
    sections = [f"<h1>{summary}</h1>"]
    if command is None:
        sections.append("<p>To retake single segments, make the speech with --work-dir.</p>")
    if doubtful:
        sections.append(f'<h2>Listen to these first</h2>\n<ol id="doubts">\n{"".join(doubtful)}</ol>')
    if others:
        sections.append(f'<h2>Not in doubt</h2>\n<ol id="others">\n{"".join(others)}</ol>')
    before, after = files(__name__).joinpath("page.html").read_text(encoding="utf-8").split("<!-- segments -->")
    return before + "\n".join(sections) + after


def _item(folder: Path, segment: ReportedSegment, command: str | None) -> str:
    """Return one segment's part of the page. Every text in it is escaped."""
    if segment.excerpt:
        source = f'data-source="data:audio/mpeg;base64,{base64.b64encode(segment.excerpt).decode()}"'
    else:
        address = quote(os.fsencode(_relative(segment.file, folder)))
        source = f'data-source="{address}" data-start="{segment.start:.3f}" data-end="{segment.end:.3f}"'
    place = html.escape(f"{format_time(segment.start)} in {segment.file.name}")
    parts = [f'<button class="play" {source}>Play</button> <span class="place">{place}</span>']
    if segment.doubt:
        parts.append(f'<p class="reason">{html.escape(segment.doubt.explanation)}</p>')
    texts = f'<div><dt>Text</dt><dd class="text" dir="auto">{html.escape(segment.text)}</dd></div>'
    if segment.heard is not None:
        texts += f'<div><dt>Heard</dt><dd class="heard" dir="auto">{html.escape(segment.heard)}</dd></div>'
    parts.append(f"<dl>{texts}</dl>")
    if command:
        parts.append(f'<button class="copy">Copy the command for a retake</button><code>{html.escape(command)}</code>')
    return f"<li>{''.join(parts)}</li>\n"
