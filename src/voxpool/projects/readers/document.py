"""A file's content as a flat list of paragraphs, before it is cut into chapters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from voxpool.text.blocks import Block, Language, Pause, Speaker, plain_text


@dataclass(eq=False)
class Paragraph:
    """The text between two pauses: a paragraph, a heading, or a line of a list or a poem."""

    opening: list[Block]  # The pauses before it, and the changes of language and speaker among those.
    blocks: list[Block] = field(default_factory=list)
    level: int = 0  # If it is a heading, its level from 1.
    chapter_title: str | None = None  # It starts a chapter if it has one.
    left_out: str = ""  # If it is part of something that is not spoken by default, what that is.
    is_verse: bool = False  # Its markup says that it is a line of a poem.
    follows_line_break: bool = False  # Only a line break, and no new paragraph, comes before it.
    starts_file: bool = False
    target: "Paragraph | None" = field(default=None, repr=False)  # Where it leads, if it is mainly a link.

    @property
    def starts_part(self) -> bool:
        """Whether it is a heading, or the first paragraph of a chapter or of a file."""
        return bool(self.level) or self.chapter_title is not None or self.starts_file

    @property
    def text(self) -> str:
        """Its written words."""
        return " ".join(plain_text(self.blocks).split())

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Apply a change to each stretch of plain text."""
        self.blocks = [change(block) if isinstance(block, str) else block for block in self.blocks]


@dataclass
class Document:
    """Paragraphs in reading order, and what the file says about itself."""

    paragraphs: list[Paragraph] = field(default_factory=list)
    title: str = ""
    author: str = ""
    cover: bytes = b""
    dropped: list[str] = field(default_factory=list)  # What is missing for good, such as "footnotes".
    ending: list[Block] = field(default_factory=list)  # The blocks since the last paragraph ended.
    is_open: bool = False  # No pause has come since the last paragraph's words.

    def add(self, blocks: Iterable[Block]) -> list[Paragraph]:
        """Append blocks, and return the paragraphs that they begin. White space before a paragraph is dropped."""
        begun = []
        for block in blocks:
            if isinstance(block, Pause):
                self.is_open = False
            if self.is_open:
                self.paragraphs[-1].blocks.append(block)
            elif isinstance(block, Pause | Language | Speaker):
                self.ending.append(block)
            elif plain_text([block]).strip():
                begun.append(Paragraph(self.ending, [block]))
                self.paragraphs.append(begun[-1])
                self.ending = []
                self.is_open = True
        return begun


def join_strings(blocks: Iterable[Block]) -> list[Block]:
    """Return the blocks with each run of strings as one string."""
    result: list[Block] = []
    run: list[str] = []
    for block in blocks:
        if isinstance(block, str):
            run.append(block)
        else:
            result += ["".join(run), block] if run else [block]
            run = []
    return [*result, "".join(run)] if run else result
