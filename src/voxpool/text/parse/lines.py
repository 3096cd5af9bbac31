"""What line breaks mean: paragraphs, headings, lists, footnotes, and the wrapping that an editor put into prose."""

from collections.abc import Iterable
from typing import Literal

import regex

from voxpool.text.blocks import LINE, PARAGRAPH, Block, Language, Span, Speaker, Wrap
from voxpool.text.characters import UNSPACED, count_columns, is_speakable, may_end_here

_Kind = Literal["blank", "heading", "item", "prose", "footnote"]

_USUAL_WRAP_COLUMNS = 64
_WIDEST_WRAP_COLUMNS = 132
_HEAD_LENGTH = 80  # So much of a line may be looked at to tell its kind.

_NEWLINE = regex.compile(r"\r\n?|[\x0b\x0c\x85\u2028\u2029]")
_FENCE = r"(?:```+|~~~+)"
_CODE_LABELS = r"""[\w+#,{}-]*(?: +(?:[\w-]+=(?>"[^"]*"|\S+)|\{[^{}]*\}))* *"""  # As in: python title="a.py"
# A line's head reaches to the end of its first word. If it has none, or may be a fence, the head is the whole line.
_HEAD = regex.compile(
    rf"(?![^\p{{L}}\n]*{_FENCE})[^\p{{L}}\n]*?(?:{UNSPACED}|\p{{L}}(?:(?!{UNSPACED})\S)*(?=\s|{UNSPACED}))|.*(?=\n)"
)
_MARKER = regex.compile(
    r"(?P<indent>\s*)(?:>\s?)*\s*"
    rf"(?:(?P<fence>{_FENCE}{_CODE_LABELS}$)|(?P<heading>#{{1,6}}\s+)|(?P<bullet>[-*+•◦▪]\s+)"
    r"|(?=(?P<numbered>\d{1,3}(?:[.)]\s|、)))|(?=(?P<row>\|)))?"
)
_FOOTNOTE = regex.compile(r" {0,3}\[\^[^\s\[\]]{1,60}\]:")
_ENDS_SENTENCE = regex.compile(r"(?r)[\p{Sentence_Terminal}…:：][\p{Pe}\p{Pf}\"'*_]*$")
_JOINS_WITHOUT_SPACE = regex.compile(rf"(?:{UNSPACED}\n|\n{UNSPACED}|\p{{L}}(?:-|--|—)\n\p{{L}})")
_CASELESS = regex.compile(r"\p{Lo}")


class Lines:
    """Replaces each line break with a pause, or with a `Wrap` where an editor broke a paragraph to fit the page.

    It removes the marks that open a line of Markdown, and with `drop_footnotes` the bodies of its footnotes. It holds
    a line back only until its first word is complete, unless it may be a fence of code.
    """

    def __init__(self, *, drop_footnotes: bool = False) -> None:
        self.wrap_columns = 0  # The widest line that was clearly wrapped. It may be set in advance.
        self.dropped_footnotes = False
        self._drop_footnotes = drop_footnotes
        self._blocks: list[Block] = []
        self._unread = ""  # The start of a line whose kind is not yet known.
        self._after_return = False  # The last text ended in "\r", so a "\n" may complete that line break.
        self._at_line_start = True
        self._in_footnote = False  # The last line that was not blank belongs to a footnote.
        # These describe the line that is being read. At a line's start they still describe the line before.
        self._kind: _Kind = "blank"
        self._indent = 0
        self._columns = 0
        self._tail = ""  # Its last characters.
        self._spaces = ""  # White space that counts only if more of the line follows.

    def feed(self, blocks: Iterable[Block]) -> list[Block]:
        """Take blocks whose strings have line breaks, and return those that are now certain, which have none."""
        for block in blocks:
            if isinstance(block, str):
                self._take_text(block)
            elif isinstance(block, Span):
                self._take_span(block)
            else:
                # A change of language must not part a line's marker from the words that decide the line's kind.
                if not isinstance(block, Language) or is_speakable(self._unread):
                    self._read(final=True)
                if self._in_footnote and (block == PARAGRAPH or isinstance(block, Speaker)):  # A tag ends it.
                    self._in_footnote = False
                    self._kind = "blank"
                self._blocks.append(block)
        return self._drain()

    def rest(self) -> list[Block]:
        """Return a held line that looks complete, and a space if white space followed the last word.

        That white space stays held too, and is given again if the line goes on.
        """
        if may_end_here(self._unread):
            self._read(final=True)
        if self._at_line_start or self._spaces:
            self._blocks.append(" ")
        return self._drain()

    def flush(self) -> list[Block]:
        """Return all that was held back, except for the white space after the last word."""
        self._read(final=True)
        return self._drain()

    def _drain(self) -> list[Block]:
        """Return the blocks that have been made since the last call."""
        blocks = self._blocks
        self._blocks = []
        return blocks

    def _take_text(self, text: str) -> None:
        """Read more text, whatever characters it breaks its lines with."""
        if not text:
            return
        completes_break = self._after_return and text.startswith("\n")
        self._after_return = text.endswith("\r")
        self._unread += _NEWLINE.sub("\n", text[1:] if completes_break else text)
        self._read(final=False)

    def _take_span(self, span: Span) -> None:
        """Read a span as one word of its line."""
        if self._at_line_start:
            self._unread = self._unread[self._start_line(self._unread + span.text, len(self._unread)) :]
            self._read(final=True)
        self._add_words(span.text, span)

    def _read(self, final: bool) -> None:
        """Read the unread text up to a line whose kind cannot be told yet. With `final`, tell it from what there is."""
        text = self._unread
        position = 0
        while position < len(text):
            if self._at_line_start:
                start = text[position : position + _HEAD_LENGTH]
                head = _HEAD.match(start)
                if not head and not final and len(start) < _HEAD_LENGTH:
                    break
                if self._drop_footnotes and not final and _may_become_footnote(start):
                    break
                position += self._start_line(start, len(start), head[0] if head else start)
            position = self._continue_line(text, position)
        self._unread = text[position:]

    def _start_line(self, start: str, marker_limit: int, head: str | None = None) -> int:
        """Begin a line, give the pause or the wrap before it, and return the length of the marker that opens it.

        `start` is the line's start, and `head` is that up to its first word's end. At most `marker_limit` is returned.
        """
        head = start if head is None else head
        marker = _MARKER.match(head)
        word = head[marker.end() :]
        indent = count_columns(marker["indent"].expandtabs())
        kind = self._tell_kind(start, marker, word, indent)

        # Some books mark a paragraph only by indenting its first line.
        follows_sentence = self._kind == "prose" and _ENDS_SENTENCE.search(self._tail)
        opens_paragraph = kind == "prose" and indent > self._indent + 1 and follows_sentence
        if kind == "prose" and not opens_paragraph and self._was_wrapped(word, indented=indent > 0):
            kind = self._kind
            if self._continues_sentence(word) and self._columns <= _WIDEST_WRAP_COLUMNS:
                self.wrap_columns = max(self.wrap_columns, self._columns)
            is_joined = _JOINS_WITHOUT_SPACE.search(f"{self._tail[-3:]}\n{word[:1]}")
            self._blocks.append(Wrap("" if is_joined else " "))
        else:
            stands_apart = {kind, self._kind} & {"blank", "heading", "footnote"}
            is_paragraph = opens_paragraph or stands_apart or self._columns > _WIDEST_WRAP_COLUMNS
            self._blocks.append(PARAGRAPH if is_paragraph else LINE)

        if kind != "blank" or (marker["fence"] and indent < 4):
            self._in_footnote = kind == "footnote"
        self.dropped_footnotes |= self._in_footnote
        self._kind = kind
        self._indent = indent
        self._columns = marker.end()
        self._tail = ""
        self._spaces = ""
        self._at_line_start = False
        return min(int(marker.end()), marker_limit)

    def _tell_kind(self, start: str, marker: regex.Match, word: str, indent: int) -> _Kind:
        """Return the kind of a line, from its marker, its first word and the line before."""
        if not word.strip() and start[marker.end() :].startswith("\n"):
            return "blank"
        if (self._drop_footnotes and _FOOTNOTE.match(start)) or (self._in_footnote and indent >= 4):
            return "footnote"
        if marker["fence"]:
            return "blank"
        if marker["heading"]:
            return "heading"
        if marker["bullet"] or marker["row"] or (marker["numbered"] and not self._number_ends_sentence(word)):
            return "item"
        # Markdown lets a footnote's paragraph go on without an indent, up to a quotation or a rule such as "---".
        return "footnote" if self._kind == "footnote" and ">" not in marker[0] and is_speakable(word) else "prose"

    def _number_ends_sentence(self, word: str) -> bool:
        """Tell whether "12. Then" at a line's start ends a wrapped sentence, and is not a list's twelfth item."""
        is_unfinished = self._kind == "prose" and not _ENDS_SENTENCE.search(self._tail)
        return is_unfinished and not word.startswith("1.") and self._was_wrapped(word, indented=False)

    def _was_wrapped(self, word: str, indented: bool) -> bool:
        """Tell whether the line that starts with `word` continues the one before."""
        if self._kind not in ("item", "prose") or not self._tail:
            return False
        if self._continues_sentence(word):
            return True
        if self._kind == "item":
            return indented
        word_did_not_fit = self._columns + 1 + count_columns(word) > 0.9 * (self.wrap_columns or _USUAL_WRAP_COLUMNS)
        return word_did_not_fit and self._columns <= _WIDEST_WRAP_COLUMNS

    def _continues_sentence(self, word: str) -> bool:
        """Tell whether a word without a capital follows an unfinished line that is too long for a list's entry."""
        if _ENDS_SENTENCE.search(self._tail) or (self._kind == "item" and not word.islower()):
            return False
        columns = self._columns + count_columns(word)
        if word[:1].islower():
            return columns >= 24
        return bool(_CASELESS.match(word)) and columns >= 38

    def _continue_line(self, text: str, position: int) -> int:
        """Read `text` from `position` to the end of the line or of the text, and return where the rest starts."""
        line_break = text.find("\n", position)
        end = len(text) if line_break < 0 else line_break
        line = text[position:end]
        words = line.rstrip()
        if words:
            self._add_words(words, words if self._tail else words.lstrip())
        self._spaces = (self._spaces + line[len(words) :])[:_WIDEST_WRAP_COLUMNS]
        self._at_line_start = line_break >= 0
        return end + 1 if self._at_line_start else end

    def _add_words(self, words: str, block: Block) -> None:
        """Count words as part of the line. Give the held white space and their block, unless they are a footnote's."""
        if self._kind != "footnote":
            if self._spaces and self._tail:
                self._blocks.append(self._spaces)
            self._blocks.append(block)
        words = self._spaces + words
        self._spaces = ""
        self._columns += count_columns(words)
        self._tail = (self._tail + words)[-8:]


def _may_become_footnote(start: str) -> bool:
    """Tell whether a line's start is the unfinished label of a footnote."""
    found = _FOOTNOTE.match(start, partial=True)
    return bool(found and found.partial)
