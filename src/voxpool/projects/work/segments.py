"""The list of a run's segments, and which take of each is wanted."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from voxpool.errors import InvalidRequestError
from voxpool.system.files import write_error

_MATCHES_SHOWN = 10


@dataclass(frozen=True)
class Retake:
    """Asks for another take of the segment that has these words. Both numbers count from 1."""

    words: str
    take: int | None = None  # Go back to this kept take, in place of speaking a new one. The first take is 1.
    match: int | None = None  # Which segment is meant, if several have the words.


class ChosenTake(msgspec.Struct, omit_defaults=True):
    """The take that is wanted of a segment that has had more than one. Its numbers count from 0."""

    text: str
    take: int
    newest: int
    # If the text is in the book more than once: how many times it comes before this one, and in which chapter.
    occurrence: int | None = None
    chapter: str | None = None  # None counts through the whole book.


class SegmentList:
    """Lists the segments of this run as they come, and finds a retake's segment among those of the last run."""

    def __init__(self, folder: Path, retakes: list[ChosenTake]) -> None:
        """`retakes` is changed in place."""
        self.text_file = folder / "segments.txt"
        self._chapters_file = folder / "segments.jsonl"
        self._retakes = retakes
        self._chosen = {(each.text, each.chapter, each.occurrence): each for each in retakes}
        self._retaken_texts = {each.text for each in retakes}
        self._seen: Counter[tuple[str, str | None]] = Counter()  # How often each of those texts has come in this run.
        self._files: list[IO[bytes]] = []

    def add(self, text: str, chapter: str) -> int:
        """List the run's next segment, and return the number of the take that is wanted of it.

        The first call empties the last run's list.
        """
        text = one_line(text)
        try:
            if not self._files:
                self._files = [path.open("wb", buffering=0) for path in (self.text_file, self._chapters_file)]
            self._files[0].write(f"{text}\n".encode())
            self._files[1].write(msgspec.json.encode([chapter, text]) + b"\n")
        except OSError as error:
            raise write_error(self.text_file, error) from None
        chosen = self._find_chosen(text, chapter, self._seen)
        if text in self._retaken_texts:
            self._seen.update([(text, chapter), (text, None)])
        return chosen.take if chosen else 0

    def close(self) -> None:
        """Close the list's files."""
        for file in self._files:
            file.close()

    def texts(self) -> list[str]:
        """Return the segments of the last run, from the list that people read."""
        return read_lines(self.text_file)

    def newest_take(self, text: str) -> int:
        """Return the highest number that any take of this text has had."""
        return max((each.newest for each in self._retakes if each.text == text), default=0)

    def retake(self, retake: Retake) -> ChosenTake:
        """Choose a new take, or a kept one, of the last run's segment that has the retake's words.

        The choice goes into `retakes`. Words that match no one segment are refused, and so is an unknown take.
        """
        listed = self._read()
        index = self._find(retake, listed)
        chapter, text = listed[index]
        before: Counter[tuple[str, str | None]] = Counter()
        for earlier_chapter, earlier_text in listed[:index]:
            before.update({(earlier_text, earlier_chapter), (earlier_text, None)})
        current = self._find_chosen(text, chapter, before) or ChosenTake(text, 0, 0)

        take = current.newest + 1 if retake.take is None else retake.take - 1
        if retake.take is not None and not 0 <= take <= current.newest:
            kept = f"takes 1 to {current.newest + 1}" if current.newest else "only take 1"
            raise InvalidRequestError(f"There is no take {retake.take} of {text!r}: it has {kept}.")
        chosen = ChosenTake(text, take, max(take, current.newest))
        is_repeated = sum(other == text for _, other in listed) > 1
        if is_repeated or current.occurrence is not None:
            chosen.chapter = chapter
            chosen.occurrence = before[text, chapter]
        self._chosen[text, chosen.chapter, chosen.occurrence] = chosen
        self._retaken_texts.add(text)
        self._retakes[:] = self._chosen.values()
        return chosen

    def _find_chosen(
        self, text: str, chapter: str | None, before: Counter[tuple[str, str | None]]
    ) -> ChosenTake | None:
        """Return the choice that holds for a segment, given how often each text has come `before` it."""
        for key in ((text, chapter, before[text, chapter]), (text, None, before[text, None]), (text, None, None)):
            if key in self._chosen:
                return self._chosen[key]
        return None

    def _read(self) -> list[tuple[str | None, str]]:
        """Return the chapter and the text of each segment of the last run. Version 1 did not list the chapters."""
        if not self._chapters_file.exists():
            return [(None, text) for text in self.texts()]
        listed = []
        for line in self._chapters_file.read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # A killed run may leave half a line.
                listed.append(msgspec.json.decode(line, type=tuple[str | None, str]))
        return listed

    def _find(self, retake: Retake, listed: list[tuple[str | None, str]]) -> int:
        """Return the index of the one segment that the retake means, or raise an error that lists the matches."""
        matches = _find_matches(retake.words, [text for _, text in listed])
        if not matches:
            raise InvalidRequestError(
                f"No segment has the words {retake.words!r}. Copy a line from {self.text_file}. That lists only what "
                "the last run got to, so after a preview or an interruption, first run the command without a retake."
            )
        if retake.match is None and len(matches) == 1:
            return matches[0]
        if retake.match is not None and 1 <= retake.match <= len(matches):
            return matches[retake.match - 1]
        lines = [f"The words {retake.words!r} have {len(matches)} matches. Give more words, or choose with --match N:"]
        for number, index in enumerate(matches[:_MATCHES_SHOWN], 1):
            chapter, text = listed[index]
            lines.append(f"  {number}. {text[:80]} ({f'{chapter}, ' if chapter else ''}line {index + 1})")
        raise InvalidRequestError("\n".join(lines))


def one_line(text: str) -> str:
    """Return a segment's text as it is listed."""
    return " ".join(text.split())


def read_lines(path: Path) -> list[str]:
    """Return the lines of a list of segments that are not empty, or none if there is no such file."""
    if not path.exists():
        return []
    return [line for line in path.read_text(encoding="utf-8", errors="replace").split("\n") if line]


def _find_matches(words: str, texts: list[str]) -> list[int]:
    """Return the indices of the texts that are these words exactly, or else but for punctuation, or else hold them."""
    exact = [index for index, text in enumerate(texts) if text == one_line(words)]
    wanted = _letters(words)
    if exact or not wanted:
        return exact
    holding = [index for index, text in enumerate(texts) if wanted in _letters(text)]
    return [index for index in holding if _letters(texts[index]) == wanted] or holding


def _letters(text: str) -> str:
    """Return a text's letters and digits, in one case."""
    return "".join(filter(str.isalnum, text.casefold()))
