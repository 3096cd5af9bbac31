"""Dialogue: a line that opens with a speaker's label, as in "HOST: Welcome.", is that speaker's."""

import unicodedata
from collections.abc import Iterable, Sequence

import regex

from voxpool.text.blocks import Block, Language, Pause, Speaker, Wrap
from voxpool.text.characters import compose

_EMPHASIS = r"(?:\*\*?|__?)?"  # This is still around a label if the text is not cleaned.


def speaker_key(label: str) -> str:
    """Return the form in which labels are compared, so that they match in any case."""
    return compose(label).strip().casefold()


class Labels:
    """Replaces each label among blocks with a `Speaker`, which holds until the next label.

    The labels belong to a request, while a book is read before any request is made. So this works on blocks.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        names = "|".join(f"({_spellings(label)})" for label in labels)
        self._pattern = regex.compile(rf"(?if)\s{{0,16}}{_EMPHASIS}(?:{names}){_EMPHASIS} ?[:：]{_EMPHASIS}")
        self._line_start: str | None = ""  # The line so far, while that may be a label.
        self._speaker: str | None = None

    def feed(self, blocks: Iterable[Block]) -> list[Block]:
        """Take more blocks, and return them but for the start of a line that may yet become a label."""
        result: list[Block] = []
        for block in blocks:
            if isinstance(block, str) and self._line_start is not None:
                self._line_start += block
                result += self._read(final=False)
                continue
            result += self.flush()
            # Where a <voice> element ends, the last label holds again.
            result.append(Speaker(self._speaker) if block == Speaker(None) else block)
            if isinstance(block, Wrap) or (isinstance(block, Pause) and not block.exact):
                self._line_start = ""
            elif not isinstance(block, Pause | Language | Speaker):
                self._line_start = None
        return result

    def flush(self) -> list[Block]:
        """Return the held start of a line. The rest of that line can then complete no label."""
        return self._read(final=True)

    def _read(self, final: bool) -> list[Block]:
        """Release the line's start with a `Speaker` for its label. Unless `final`, hold it if it may yet be one."""
        text = self._line_start
        if not text:
            return []
        found = self._pattern.match(text, partial=not final)
        if found and not final and not text[found.end() :].strip("*_"):
            return []
        self._line_start = None
        if not found:
            return [text]
        self._speaker = self._labels[found.lastindex - 1]
        return [Speaker(self._speaker), text[found.end() :]]


def _spellings(label: str) -> str:
    """Return a pattern for a label, however its accents are encoded, and with or without the marks that are cleaned."""

    def pattern_of(character: str) -> str:
        """Return a pattern for one character. A mark of Markdown may have become a space, or nothing."""
        return f"[\\{character} ]?" if character in "_*`~[]<>" else str(regex.escape(character))

    forms = {unicodedata.normalize("NFC", label.strip()), unicodedata.normalize("NFD", label.strip())}
    return "|".join("".join(map(pattern_of, form)) for form in sorted(forms))
