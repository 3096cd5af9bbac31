"""Reading the cues of a subtitle file: SRT, WebVTT, or SubStation (ASS and SSA).

pysubs2 reads SubStation files whole. In SRT and WebVTT it takes any line that it does not understand for more text of
the cue before, be that a broken time, a comment or the next cue's name. So this module finds the cues of those itself,
and leaves only their times to pysubs2.
"""

import html
import io
import itertools
from dataclasses import dataclass
from pathlib import Path

import pysubs2
import regex

from voxpool.errors import InvalidRequestError
from voxpool.projects.source import read_text

_MAX_HOURS = 24  # A later time is a typing mistake, and would be hours of silence.
_MAX_NUMBER_STEP = 20  # Between the numbers of two cues that follow each other, where some were deleted.
_NUMBER = regex.compile(r"#?([0-9]{1,9})\.?")
_ARROW = r"\s*(?:[-–—]+\s*>|→)\s*"
_TIME = r"(?:(\d{1,3}):)?([0-5]?\d):([0-5]?\d)(?:[.,](\d{1,3})\d*|:(\d{3}))?"
_TIMES = regex.compile(rf"(?:\d+\s+)?{_TIME}{_ARROW}{_TIME}(?:\s+\w+:\S+)*", regex.ASCII)
# A line that was meant as a cue's times: an arrow beside a time, or a time with a fraction and then another.
_MEANT_AS_TIMES = regex.compile(
    rf"^[^\p{{L}}]*\d:\S*{_ARROW}|^\S*{_ARROW}\S*\d:\d|^[\d\s-]*:\S*[.,]\d+[^\p{{L}}]*(?:to\s*)?(?:$|\d+:\d\d:)"
)
_NOT_A_CUE = regex.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
_OTHER_FORMAT = regex.compile(r"\s*(?:<\?xml|<tt\b|<SAMI>|\{\d+\}\{\d+\})", regex.IGNORECASE)


@dataclass(frozen=True)
class Cue:
    """A subtitle, with its times in seconds and its text as the file has it, tags and all."""

    start: float
    end: float
    text: str


def read_cues(path: Path, encoding: str | None = None) -> list[Cue]:
    """Return the cues of a file in the order of their times. A broken time is an error that names its line."""
    text, name = read_text(path, encoding, "SRT, WebVTT or ASS")
    if _OTHER_FORMAT.match(text):
        raise InvalidRequestError(f"{name} is not SRT, WebVTT or ASS. Save it as one of those.")
    lines = [line.replace("\ufeff", "").strip() for line in io.StringIO(text, newline=None)]
    opening = next(filter(None, lines), "")
    if opening.lower() == "[script info]":
        cues = _read_substation(lines, name)
    else:
        cues = _read_blocks(lines, name, is_webvtt=opening.startswith("WEBVTT") or path.suffix.lower() == ".vtt")
    return sorted(cues, key=lambda cue: cue.start)


def _read_substation(lines: list[str], name: str) -> list[Cue]:
    """Return the dialogue of a SubStation file. An event's name becomes a <v> tag."""
    try:
        events = pysubs2.SSAFile.from_string("\n".join(lines), "ass").get_text_events()
    except (pysubs2.Pysubs2Error, ValueError, LookupError) as error:
        raise InvalidRequestError(f"{name} is a damaged SubStation file: {error}.") from None
    cues = []
    for event in events:
        if not event.start <= event.end < _MAX_HOURS * 3_600_000:
            raise InvalidRequestError(
                f"{name}: the cue {event.plaintext[:80]!r} ends before it starts, or past {_MAX_HOURS} hours."
            )
        text = html.escape(event.plaintext)
        if event.name:
            text = f"<v {html.escape(event.name)}>{text}"
        cues.append(Cue(event.start / 1000, event.end / 1000, text))
    return cues


def _read_blocks(lines: list[str], name: str, is_webvtt: bool) -> list[Cue]:
    """Return the cues of an SRT or WebVTT file, in its order. It blanks WebVTT's other blocks in `lines`."""
    if is_webvtt:
        _blank_other_blocks(lines)
    starts = [index for index, line in enumerate(lines) if _TIMES.fullmatch(line) or _MEANT_AS_TIMES.search(line)]
    if not starts:
        raise InvalidRequestError(f"{name} has no cues. Each needs a line such as 00:00:01,000 --> 00:00:03,500.")

    cues = []
    try:
        _check_first_cue(lines[: starts[0]])
        for start, following in zip(starts, [*starts[1:], len(lines)], strict=True):
            above = lines[max(0, start - 2) : start]
            body = lines[start + 1 : following]
            if following < len(lines):
                body = _without_next_name(body, above, is_webvtt)
            else:
                body = _without_orphan_number(body, above)
            _check_no_lost_cue(body, start + 2)
            cues.append(_read_cue(lines[start], body, start + 1))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{name}, {error}") from None
    return cues


def _blank_other_blocks(lines: list[str]) -> None:
    """Empty the lines of WebVTT's header, comments, styles and regions, so that the others keep their numbers."""
    is_skipping = False
    opens_block = True
    for index, line in enumerate(lines):
        if not line or _TIMES.fullmatch(line):
            is_skipping = False
        elif opens_block and _NOT_A_CUE.match(line):
            is_skipping = True
        opens_block = not line
        if is_skipping:
            lines[index] = ""


def _without_next_name(body: list[str], above: list[str], is_webvtt: bool) -> list[str]:
    """Return the lines between two cues' times, without the second cue's number or name.

    `above` has the two lines above the first cue's times, which show how the file numbers its cues.
    """
    is_double_spaced = len(above) == 2 and _cue_number(above[0]) is not None and not above[1]
    if is_double_spaced and body and not body[-1]:
        return _without_next_name(body[:-1], above[:-1], is_webvtt)
    if not body or not body[-1]:
        return body
    stands_apart = len(body) > 1 and not body[-2]
    number = _cue_number(body[-1])
    if number is None:
        is_name = is_webvtt and stands_apart
    else:
        own_number = _cue_number(above[-1]) if above else None
        is_name = stands_apart or (own_number is not None and abs(number - own_number) <= _MAX_NUMBER_STEP)
    return body[:-1] if is_name else body


def _without_orphan_number(body: list[str], above: list[str]) -> list[str]:
    """Return the last cue's lines without the number of a further cue that was begun, and has no times or text."""
    own_number = _cue_number(above[-1]) if above else None
    text = "\n".join(body).rstrip()
    if own_number is None:
        return body
    return text.removesuffix(f"\n\n{own_number + 1}").split("\n")


def _cue_number(line: str) -> int | None:
    """Return the number that is all of a line, if it could be a cue's."""
    found = _NUMBER.fullmatch(line)
    return int(found[1]) if found else None


def _check_first_cue(preamble: list[str]) -> None:
    """Refuse a cue's number with text after it above the first times, since that text would be taken for a title."""
    for index, (line, following) in enumerate(itertools.pairwise(preamble)):
        if _cue_number(line) is not None and following:
            raise InvalidRequestError(_describe_broken_times(following, index + 2))


def _check_no_lost_cue(body: list[str], first_line: int) -> None:
    """Refuse a cue's number that has text after it and no times, since that text would be spoken at the wrong time."""
    for index in range(1, len(body) - 1):
        if not body[index - 1] and body[index].isdecimal() and body[index + 1] and any(body[:index]):
            raise InvalidRequestError(_describe_broken_times(body[index + 1], first_line + index + 1))


def _read_cue(times_line: str, body: list[str], line: int) -> Cue:
    """Read one cue, or refuse times that are broken, reversed or past the limit."""
    times = _TIMES.fullmatch(times_line)
    if not times:
        raise InvalidRequestError(_describe_broken_times(times_line, line))
    stamps = []  # In the one form that pysubs2 reads without loss.
    for hours, minutes, seconds, fraction, after_colon in (times.groups()[:5], times.groups()[5:]):
        if int(hours or 0) >= _MAX_HOURS:
            raise InvalidRequestError(f"line {line}: the cue is past the limit of {_MAX_HOURS} hours.")
        stamps.append(f"{int(hours or 0)}:{minutes}:{seconds},{fraction or after_colon or 0}")
    (event,) = pysubs2.SSAFile.from_string(" --> ".join(stamps), "srt")
    if event.end < event.start:
        raise InvalidRequestError(f"line {line}: the cue ends before it starts: {times_line[:80]!r}.")
    return Cue(event.start / 1000, event.end / 1000, "\n".join(filter(None, body)))


def _describe_broken_times(text: str, line: int) -> str:
    """Return the message for a line that should have been a cue's times."""
    return f"line {line}: {text[:80]!r} is not a cue's times. Write them as 00:00:01,000 --> 00:00:03,500."
