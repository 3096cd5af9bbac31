"""A text in chapters."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import Block, plain_text
from voxpool.text.duration import estimate_seconds
from voxpool.text.parse.parser import parse_text


@dataclass(frozen=True)
class Chapter:
    """One chapter of a book, as a reader gave it."""

    title: str  # This names the chapter in a player. The heading that is spoken is among the blocks.
    blocks: tuple[Block, ...]
    left_out: str = ""  # If it is spoken only on request, what it is, such as "the index".
    number: int = 0  # Its place in `Book.contents`, from 1.

    @classmethod
    def from_text(cls, title: str, text: str) -> "Chapter":
        """Make a chapter of prose, Markdown or SSML, read as the text of a request is."""
        return cls(title, tuple(parse_text(text)))

    @property
    def text(self) -> str:
        """Its written words, with a line for each paragraph."""
        lines = (" ".join(line.split()) for line in plain_text(self.blocks).split("\n"))
        return "\n".join(filter(None, lines))

    @cached_property
    def seconds(self) -> float:
        """An estimate of how long it takes to say."""
        return estimate_seconds(self.text)


@dataclass(frozen=True)
class Book:
    """A book: the chapters to speak, and what an audio file's tags say about it."""

    chapters: tuple[Chapter, ...]
    title: str = ""
    author: str = ""
    cover: bytes = b""  # An image file.
    left_out: tuple[str, ...] = ()  # What is missing from inside the chapters, such as "footnotes".
    contents: tuple[Chapter, ...] = ()  # Every chapter of the file, also those that are not among `chapters`.

    @classmethod
    def from_contents(
        cls,
        contents: Iterable[Chapter],
        title: str = "",
        author: str = "",
        cover: bytes = b"",
        left_out: Iterable[str] = (),
    ) -> "Book":
        """Number the chapters, and make a book that speaks all those that are not marked as left out."""
        numbered = tuple(replace(chapter, number=number) for number, chapter in enumerate(contents, 1))
        spoken = tuple(chapter for chapter in numbered if not chapter.left_out)
        return cls(spoken, title, author, cover, tuple(dict.fromkeys(left_out)), numbered)

    @property
    def omissions(self) -> list[str]:
        """All that is not spoken unless the user asks, in words for a notice: parts of chapters, then whole ones."""
        chosen = {chapter.number for chapter in self.chapters}
        omitted = [chapter for chapter in self.contents if chapter.left_out and chapter.number not in chosen]
        return [*self.left_out, *(f"{chapter.left_out} (chapter {chapter.number})" for chapter in omitted)]

    def select(self, numbers: Iterable[int]) -> "Book":
        """Return the book that speaks the chapters with these numbers, in its own order, left out by default or not."""
        contents = self.contents or self.chapters
        chosen = set()
        for number in numbers:
            if not isinstance(number, int) or not 1 <= number <= len(contents):
                raise InvalidRequestError(f"There is no chapter {number!r}: the book has 1 to {len(contents)}.")
            chosen.add(number)
        return replace(self, chapters=tuple(contents[number - 1] for number in sorted(chosen)))

    def track_of(self, index: int) -> tuple[int, int]:
        """Return the track number of one of `chapters`, and the number of tracks.

        Chapters that were not chosen count too, unless they are left out by default. So a book can be made in parts.
        """
        chosen = {chapter.number for chapter in self.chapters}
        skipped = [chapter.number for chapter in self.contents if not chapter.left_out and chapter.number not in chosen]
        num_before = sum(number < self.chapters[index].number for number in skipped)
        return index + num_before + 1, len(self.chapters) + len(skipped)

    def chapter_title(self, index: int) -> str:
        """Return the title of one of `chapters`. One that has none takes the book's title, or else "Opening"."""
        return self.chapters[index].title or self.title or "Opening"
