"""The one parser for a request's text, whether it is whole or arrives in pieces.

A text may mix prose, Markdown, HTML and SSML. It passes three stages: its tags are found here, its lines are laid out
in `lines.py`, and its inline Markdown is removed in `inline.py`. Each stage holds back only what more text could still
change, so the blocks are the same wherever the pieces were cut.

No HTML or Markdown library can do this. They need a paragraph's end before they give its first words, and an HTML
parser takes the "<Enter>" of "Press <Enter>" for a tag. Files are read with libraries, in `projects/readers`.
"""

import html

import regex

from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import MAX_BREAK_SECONDS, Block, Pause
from voxpool.text.characters import COLOUR_CODE, drop_invisible
from voxpool.text.parse import vocabulary
from voxpool.text.parse.elements import Elements
from voxpool.text.parse.inline import InlineMarkup
from voxpool.text.parse.lines import Lines

SAMPLE_LENGTH = 2048  # So much of a text's start is enough to tell its wrapping and its language.
FRONT_MATTER = regex.compile(
    r"(?s)(?:---[ \t]*\R[a-z][\w-]*:.{0,8000}?\R(?:---|\.\.\.)|\+\+\+\R.{0,8000}?\R\+\+\+)[ \t]*[\r\n]"
)
_SHORT = 1024  # Text that is held back is cheap to search again up to this length.

_BREAK = r"<break(?![\w:-])(?P<pause>[^<>]{0,80})>"
_BREAK_STRENGTH = regex.compile(r"""(?i)\s+strength\s*=\s*["'“”]?([a-z-]+)["'“”]?""")
_BREAK_TIME = regex.compile(r"""(?i)\s+time\s*=\s*["'“”]?\s*(\d+\.?\d*|\.\d+)\s*(ms|s)\s*["'“”]?""")
_STRENGTHS = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.8, "x-strong": 1.2}

# No value holds a "<", so no text is searched twice. Only a value without spaces, an embedded image, has no limit.
_VALUE = r"""(?:"[^"<\s]*+"|"[^"<]{0,20000}+"|'[^'<]{0,20000}+'|[“”][^“”<]{0,400}+[“”]|[^\s"'“”<>]{1,400}?(?=/?>|\s))"""
# Only these attributes may lack a value, or else "a<b and c>d" would be a tag.
_FLAGS = (
    "allowfullscreen|async|autofocus|autoplay|checked|controls|crossorigin|defer|disabled|download|hidden|itemscope|loop"
    "|multiple|muted|noshade|nowrap|open|readonly|required|reversed|selected"
)
_ATTRIBUTE = rf"\s{{1,200}}+(?:(?P<key>[\w:.-]{{1,60}}+) ?= ?(?P<value>{_VALUE})|(?P<flag>{_FLAGS}))"
_TAG = (
    rf"<(?P<closing>/)?(?P<name>[a-z][a-z0-9_:-]{{0,40}}+)(?:={_VALUE})?"
    rf"(?:{_ATTRIBUTE}){{0,64}}\s{{0,200}}+(?P<empty>/)?>"
)
_CARTESIA_PHONEMES = r"<<(?P<phonemes>[^<>|\s]{1,8}(?:\|[^<>|\s]{1,8}){1,80})>>"
_TOKEN = regex.compile(
    rf"(?i){_BREAK}|{_TAG}|{_CARTESIA_PHONEMES}"
    r"|(?P<comment><!--)|(?P<entity>&#?\w{2,8};)"
    r"|<(?:!doctype|\?xml)[^<>]{0,400}>|<\|\w{1,30}\|>"  # The last is a marker of an LLM's, such as <|im_end|>.
)
_PLAIN_LINE = regex.compile(r"\p{L}[^\p{C}\p{Zl}\p{Zp}\ufffc\ufffd<&\[\]【\\#*`~_|]*+")
_TOKEN_START = regex.compile("[<&]")
_ONE_WORD = regex.compile(r"</?([\w-]+)>")
_INSIDE_SENTENCE = regex.compile(r"[\p{L},] |.\+")
# These are HTML's tags, but also keys and placeholders. As tags, their content follows them without a space.
_MAY_BE_WORD = regex.compile(r"<(?:[ABIQSU]|(?i:address|del|input|label|link|menu|option|output|select|source|title))>")
_AFTER_WORD = regex.compile(r"[ ,.;:!?+)\n]|\Z")
_CAPITALIZED = regex.compile(r"<(?!Speak>|Think)[A-Z][a-z]{2,}>")  # <Del> and <Select> are keys, and not HTML.
_LONGEST_CLOSING = 24  # No pattern that ends a hidden element is longer.


class TextParser:
    """Turns text into blocks. Give it the pieces with `feed`, and then call `close`.

    With `clean`, HTML and Markdown are markup. Without it, only SSML, the protocols' tags and an LLM's thoughts are.
    `sample` is the start of the text if that is known in advance, and shows at which width its lines were wrapped.
    A <break> that cannot be read, or is too long, raises `InvalidRequestError`.
    """

    def __init__(self, *, clean: bool = True, sample: str = "") -> None:
        self._tags = _Tags(clean)
        self._lines = Lines(drop_footnotes=clean)
        self._inline = InlineMarkup(markdown=True) if clean else None
        if "\n" in sample or "\r" in sample:
            trial = Lines(drop_footnotes=clean)
            trial.feed(_Tags(clean).feed(sample))
            self._lines.wrap_columns = trial.wrap_columns

    @property
    def holds_much(self) -> bool:
        """Whether `close` may have much to do, since an element that is never closed gives back all that it hid."""
        return self._tags.num_held > _SHORT

    @property
    def dropped_footnotes(self) -> bool:
        """Whether the text so far had the body of a Markdown footnote."""
        return self._lines.dropped_footnotes

    def feed(self, piece: str) -> list[Block]:
        """Take more text, and return the blocks that are now certain."""
        blocks = self._lines.feed(self._tags.feed(piece))
        return self._inline.feed(blocks) if self._inline else blocks

    def rest(self) -> list[Block]:
        """Return what was held back but looks complete. Call it when the writer has paused."""
        blocks = self._lines.rest()
        return self._inline.feed(blocks) + self._inline.rest() if self._inline else blocks

    def flush(self) -> list[Block]:
        """Return all that was held back, except for an unfinished tag, link or hidden element. More may follow."""
        blocks = self._lines.feed(self._tags.flush()) + self._lines.flush()
        return self._inline.feed(blocks) + self._inline.flush() if self._inline else blocks

    def close(self) -> list[Block]:
        """Return the last blocks."""
        blocks = self._lines.feed(self._tags.close()) + self._lines.flush()
        return self._inline.feed(blocks) + self._inline.close() if self._inline else blocks


def is_plain_line(text: str) -> bool:
    """Tell whether a whole text is one short line without any markup, as most requests are. It needs no parsing."""
    if len(text) > SAMPLE_LENGTH or not _PLAIN_LINE.fullmatch(text):
        return False
    return "://" not in text and text.count("$") < 2  # A formula stands between two dollar signs.


def parse_text(text: str) -> list[Block]:
    """Parse a whole text in one go, with HTML and Markdown as markup."""
    parser = TextParser(sample=text[:SAMPLE_LENGTH])
    return parser.feed(text) + parser.close()


class _Tags:
    """Finds tags, entities and front matter. The strings that it gives still have their line breaks and Markdown."""

    def __init__(self, clean: bool) -> None:
        self._clean = clean
        self._elements = Elements()
        self._unfinished_colour = ""  # The start of a terminal's colour code, at the end of the last piece.
        self._unread = ""  # Text that may be the start of a tag.
        self._searched_length = 0  # How long that text was when it was last searched.
        self._may_have_front_matter = clean
        self._previous = ""  # The two characters before the unread text.
        self._in_code = False  # The line so far has an odd number of backticks.
        self._hidden_by = ""  # The element whose content is being skipped.
        self._hidden: list[str] = []
        self._num_inner = 0  # So many elements of the same name are open inside the hidden one.
        self._if_never_closed: str | None = None  # What then stands for the tag. With None, the rest stays hidden.
        self._never_closed: set[str] = set()

    @property
    def num_held(self) -> int:
        """How many characters have been neither given nor dropped for good."""
        return len(self._unread) + sum(map(len, self._hidden))

    def feed(self, piece: str) -> list[Block]:
        """Take more text, drop its invisible characters, and return the blocks up to the first unfinished tag."""
        self._unread += drop_invisible(self._drop_colours(piece))
        # To search a long tag again for each piece would cost the square of its length.
        is_cheap = self._searched_length < _SHORT or len(self._unread) > 1.25 * self._searched_length
        if is_cheap or (">" in piece and self._unread.count(">") < 8):
            self._read(final=False)
        return self._elements.drain()

    def flush(self) -> list[Block]:
        """Return all but an unfinished tag and the content of a hidden element that is still open."""
        self._read(final=False)
        if not self._hidden_by and not self._unread.startswith("<"):
            self._read(final=True)
        return self._elements.drain()

    def close(self) -> list[Block]:
        """Return the last blocks, with the content of a hidden element that was never closed. See `_hide`."""
        self._read(final=True)
        while self._hidden_by and self._if_never_closed is not None:
            self._never_closed.add(self._hidden_by)
            self._elements.text(self._if_never_closed)
            self._unread = "".join([*self._hidden, self._unread])
            self._stop_hiding()
            self._read(final=True)
        self._elements.finish()
        return self._elements.drain()

    def _drop_colours(self, piece: str) -> str:
        """Remove a terminal's colour codes, and keep back one that the piece ends inside."""
        piece = self._unfinished_colour + piece
        self._unfinished_colour = ""
        if "\x1b" in piece:
            piece = COLOUR_CODE.sub("", piece)
            unfinished = COLOUR_CODE.search(piece, partial=True)
            if unfinished:
                self._unfinished_colour = unfinished[0]
                piece = piece[: unfinished.start()]
        return piece

    def _read(self, final: bool) -> None:
        """Read as much of the unread text as can be told apart. With `final`, that is all that is not hidden."""
        text = self._unread
        position = 0
        while position < len(text):
            if self._may_have_front_matter:
                end = self._skip_front_matter(text, final)
            elif self._hidden_by:
                end = self._skip_hidden(text, position)
            else:
                end = self._read_next(text, position, final)
            if end is None:
                break
            self._previous = (self._previous + text[max(position, end - 2) : end])[-2:]
            position = end
        self._unread = text[position:]
        self._searched_length = len(self._unread)

    def _skip_front_matter(self, text: str, final: bool) -> int | None:
        """Settle whether YAML or TOML opens the text. Return where it ends, 0 if there is none, or None to wait."""
        found = FRONT_MATTER.match(text, partial=not final)
        if found and found.partial:
            return None
        self._may_have_front_matter = False
        return int(found.end()) if found else 0

    def _skip_hidden(self, text: str, position: int) -> int | None:
        """Set a hidden element's content aside, and stop hiding at its end. Return the position, or None to wait."""
        found = vocabulary.end_of_hidden(self._hidden_by).search(text, position)
        if found and found.lastgroup == "inner":
            self._num_inner += 1
        elif found and found[0] and self._num_inner:
            self._num_inner -= 1
        elif found:
            self._stop_hiding()
            return int(found.end())
        end = int(found.end()) if found else len(text) - _LONGEST_CLOSING
        if end <= position:
            return None
        self._hidden.append(text[position:end])
        return end

    def _stop_hiding(self) -> None:
        """Go back to reading text, and forget what was skipped."""
        self._hidden_by = ""
        self._hidden = []
        self._num_inner = 0

    def _read_next(self, text: str, position: int, final: bool) -> int | None:
        """Read one token or some text. Return where it ends, or None if more is needed to tell which it is."""
        token = _TOKEN.match(text, position, partial=not final) if text[position] in "<&" else None
        if token and token.partial:
            return None
        if token:
            may_be_word = _MAY_BE_WORD.fullmatch(token[0]) and _INSIDE_SENTENCE.fullmatch(self._previous)
            if may_be_word and token.end() == len(text) and not final:
                return None
            if may_be_word and _AFTER_WORD.match(text, token.end()):
                self._give_as_text(token[0])
            else:
                self._obey(token)
            return int(token.end())
        next_token = _TOKEN_START.search(text, position + 1)
        end = next_token.start() if next_token else len(text)
        self._elements.text(text[position:end])
        _, line_break, line = text[position:end].rpartition("\n")
        if line_break:
            self._in_code = False
        if line.count("`") % 2:
            self._in_code = not self._in_code
        return end

    def _obey(self, token: regex.Match) -> None:
        """Obey a token that is markup, drop an unknown one that is surely a tag, and give any other as text."""
        name = (token["name"] or "").lower()
        reads_html = self._clean or self._elements.in_ssml
        is_mentioned = self._previous.endswith("\\") or (self._previous.endswith("`") and self._in_code)
        if is_mentioned or _CAPITALIZED.fullmatch(token[0]):
            self._give_as_text(token[0])
        elif token["pause"] is not None:
            self._elements.add(_read_break(token["pause"]))
        elif token["phonemes"]:
            self._elements.phonemes(token["phonemes"])
        elif vocabulary.is_speech_tag(name) or (reads_html and name in vocabulary.DOCUMENT_TAGS):
            self._obey_tag(name, token)
        elif not reads_html or (name and not _is_surely_tag(token)):
            self._give_as_text(token[0])
        elif token["entity"]:
            self._elements.text(drop_invisible(html.unescape(token[0])))
        elif token["comment"]:
            self._hide(vocabulary.COMMENT, token[0])
        else:
            self._elements.text(" ")

    def _obey_tag(self, name: str, token: regex.Match) -> None:
        """Open or close an element, or begin to skip one that is hidden."""
        if token["closing"]:
            self._elements.end(name)
            return
        attributes = dict.fromkeys(map(str.lower, token.captures("flag")), "")
        for key, value in zip(token.captures("key"), token.captures("value"), strict=True):
            attributes[key.lower()] = _unquote(value)
        has_content = not token["empty"] and name not in vocabulary.VOID
        if has_content and vocabulary.is_hidden(name, attributes):
            self._hide(name, token[0])
            return
        self._elements.start(name, attributes)
        if not has_content:
            self._elements.end(name)

    def _hide(self, name: str, tag: str) -> None:
        """Skip text until the element ends, unless it is known that none of its kind ever does.

        An element that is never closed hides nothing. Inside a sentence it was only mentioned, and its name is spoken,
        as in "the <script> tag". The exception is a thought outside a sentence, which is taken to have been cut short.
        """
        is_thought = name in vocabulary.THOUGHTS
        if _INSIDE_SENTENCE.fullmatch(self._previous) and _ONE_WORD.fullmatch(tag):
            self._if_never_closed = f" {tag[1:-1]} "
        else:
            self._if_never_closed = None if is_thought else " "
        if is_thought:
            self._elements.text(" ")
        if name in self._never_closed and self._if_never_closed is not None:
            self._elements.text(self._if_never_closed)
        else:
            self._hidden_by = name

    def _give_as_text(self, tag: str) -> None:
        """Give something that only looks like a tag. When the text is cleaned, a single word loses its brackets."""
        word = _ONE_WORD.fullmatch(tag) if self._clean else None
        self._elements.text(f" {word[1]} " if word else tag)


def _is_surely_tag(token: regex.Match) -> bool:
    """Tell whether a tag of an unknown name can be no word in brackets, as </step>, <step/> and <step n="1"> cannot."""
    return bool(token["closing"] or token["empty"] or token["key"])


def _read_break(attributes: str) -> Pause:
    """Return the pause that a <break> with these attributes asks for. Refuse unknown ones, and too long a pause."""
    time = _BREAK_TIME.search(attributes)
    strength = _BREAK_STRENGTH.search(attributes)
    strength_name = strength[1].lower() if strength else "medium"
    unknown = _BREAK_TIME.sub("", _BREAK_STRENGTH.sub("", attributes)).strip()
    if strength_name not in _STRENGTHS or unknown not in ("", "/"):
        raise InvalidRequestError(f'Cannot read <break{attributes}>. Write it as <break time="500ms"/>.')
    if not time:
        return Pause(_STRENGTHS[strength_name], exact=True)
    seconds = float(time[1]) / 1000 if time[2].lower() == "ms" else float(time[1])
    if seconds > MAX_BREAK_SECONDS:
        raise InvalidRequestError(f"A <break> lasts {seconds:g} s; the limit is {MAX_BREAK_SECONDS:g} s.")
    return Pause(seconds, exact=True)


def _unquote(value: str) -> str:
    """Return an attribute's value without its quotes and entities."""
    return drop_invisible(html.unescape(value[1:-1] if value[0] in "\"'“”" else value))
