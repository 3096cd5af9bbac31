"""HTML and XHTML as a browser shows them, without their page numbers and the marks and bodies of their notes."""

import html
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

import regex
from selectolax.lexbor import LexborHTMLParser, LexborNode

from voxpool.projects.readers import gutenberg, notes
from voxpool.projects.readers.archive import loose_name
from voxpool.projects.readers.document import Document, Paragraph, join_strings
from voxpool.projects.readers.headings import document_title, mark_chapters
from voxpool.projects.readers.matter import kind_of_section
from voxpool.text.blocks import LINE, PARAGRAPH
from voxpool.text.characters import UNSPACED, drop_invisible
from voxpool.text.parse.elements import Elements
from voxpool.text.parse.inline import InlineMarkup
from voxpool.text.parse.lines import Lines
from voxpool.text.parse.vocabulary import DOCUMENT_TAGS, VOID, is_hidden

_UNSHOWN = frozenset("annotation annotation-xml audio iframe noscript select title video".split())
# Deeper elements are not searched for marks and notes, which would cost the square of the depth.
_MAX_SEARCH_DEPTH = 40
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_VERSE = regex.compile(r"(?:z3998:)?(?:poem|poetry|verse|song|hymn|stanza|lg|linegroup|lg-container)(?:[-_]?[a-z]|\d)?")
_INITIAL_CLASS = regex.compile(r"drop-?cap|initial|lettrine")
_INITIAL = regex.compile(r"\p{P}?\p{Lu}")
_REST_OF_WORD = regex.compile(r"\p{Ll}|\p{Lu}(?!\p{Ll})|['’]")
_WRAP_IN_UNSPACED = regex.compile(rf"(?<={UNSPACED})[ \t]*+[\r\n]\s*+(?={UNSPACED})")
_SPACES = regex.compile(r"\s+")
_SPACES_BEFORE_COMMA = regex.compile(r" ++,(?= |$)")  # The comma between two cells follows the first one's white space.
# XHTML has these two, and an HTML parser would take an empty <title/> or <script/> to hold the rest of the page.
_EMPTY_ELEMENT = regex.compile(r"""<([A-Za-z][\w:-]*+)((?:[^<>"'/]++|"[^"<]*+"|'[^'<]*+'|/(?!>))*+)/>""")
_CDATA = regex.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA\[|\]\]>)[\s\S])*+)\]\]>")


def parse_html(text: str) -> LexborHTMLParser:
    """Parse a page of HTML or XHTML as a browser does, whatever is wrong with it."""

    def write_out(tag: regex.Match) -> str:
        """Give an empty element its closing tag."""
        return str(tag[0]) if tag[1].lower() in VOID else f"<{tag[1]}{tag[2]}></{tag[1]}>"

    text = _CDATA.sub(lambda section: html.escape(section[1], quote=False), text)
    return LexborHTMLParser(_EMPTY_ELEMENT.sub(write_out, text))


def resolve_link(base: str, link: str) -> tuple[str, str]:
    """Return the path and the id that a link on the page with the path `base` points to."""
    path, _, anchor = link.partition("#")
    path = posixpath.normpath(posixpath.join(posixpath.dirname(base), unquote(path))) if path else base
    return path.lstrip("/"), unquote(anchor)


def read_html(text: str) -> Document:
    """Read a page, with its title and author. Its headings start its chapters."""
    pages = Pages()
    page = parse_html(text)
    pages.add(page)
    document = pages.finish()
    mark_chapters(document.paragraphs)
    title = page.css_first("head title")
    author = page.css_first("meta[name='author' i], meta[name='dc.creator' i]")
    document.title = document.title or document_title(document.paragraphs)
    if title and not document.title:
        document.title = " ".join(title.text().split())
    if author and not document.author:
        document.author = author.attributes.get("content") or ""
    return document


@dataclass(frozen=True)
class _Context:
    """What the open elements say about the text inside them."""

    name: str = ""  # The innermost element, as `Elements` knows it.
    level: int = 0
    left_out: str = ""
    is_verse: bool = False
    is_preformatted: bool = False
    link: str = ""  # The address of a link into the book.


@dataclass
class _Link:
    """A paragraph's first link into the book, and how much of the paragraph is inside such links."""

    page: str
    anchor: str
    num_characters: int = 0
    is_in_cell: bool = False


class Pages:
    """Reads one or more pages into one document."""

    def __init__(self) -> None:
        self.document = Document()
        self._anchors: dict[tuple[str, str], Paragraph] = {}  # By a page's name and an id. The empty id is its start.
        self._links: dict[Paragraph, _Link] = {}
        self._elements = Elements()
        self._lines = Lines()  # This lays out the text of a <pre>.
        self._contexts = [_Context()]
        self._page_name = ""
        self._page_language = ""
        self._waiting_anchors: list[tuple[str, str]] = []  # They point to the next words.
        self._initial = ""  # A drop capital that waits for the rest of its word.
        self._last_text = ""  # The last text of the paragraph.
        self._separators: list[str] = []  # The elements that made a pause since the last words.

    def add(self, page: LexborHTMLParser, name: str = "", left_out: str = "") -> None:
        """Read a page. With `left_out`, all of it is spoken only on request."""
        first = len(self.document.paragraphs)
        self._page_name = loose_name(name)
        self._waiting_anchors.append((self._page_name, ""))
        self._contexts = [_Context(left_out=left_out)]
        # Many books state a language that their editor's template gave them, so only a change of language counts.
        for root in (page.root, page.body):
            self._page_language = (_language(_attributes(root)) if root else "") or self._page_language

        # The walk keeps its own stack, since a page may nest deeper than Python can recurse.
        stack: list[Iterator[LexborNode]] = [iter([page.body] if page.body else [])]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
                if stack:
                    self._leave()
            elif node.is_text_node:
                self._take_text(node.text_content or "")
            elif node.is_element_node and self._enter(node):
                stack.append(node.iter(include_text=True))
        self._give_text(self._initial)
        self._initial = ""
        self.document.add([PARAGRAPH])
        for paragraph in self.document.paragraphs[first : first + 1]:
            paragraph.starts_file = True

    def find(self, page: str, anchor: str) -> Paragraph | None:
        """Return the paragraph that an id points to, or else the first from the page's start on, if there is one."""
        page = loose_name(page)
        return self._anchors.get((page, anchor)) or self._anchors.get((page, ""))

    def finish(self) -> Document:
        """Resolve the links, drop Project Gutenberg's additions and marks such as "[1]", and return the document."""
        document = self.document
        for paragraph in document.paragraphs:
            paragraph.blocks = join_strings(paragraph.blocks)
            paragraph.rewrite(lambda text: _SPACES_BEFORE_COMMA.sub(",", text))
        for paragraph, link in self._links.items():
            # In a table of contents, the link may be only the number of the chapter or of the page.
            if link.is_in_cell or 3 * link.num_characters > len(paragraph.text):
                paragraph.target = self.find(link.page, link.anchor)
        gutenberg.drop_licence_paragraphs(document)
        for paragraph in document.paragraphs:
            paragraph.rewrite(lambda text: gutenberg.drop_inserts(text, document.dropped))
            inline = InlineMarkup(markdown=False)
            paragraph.blocks = inline.feed(paragraph.blocks) + inline.close()
        return document

    def _enter(self, node: LexborNode) -> bool:
        """Open an element, or skip it with all its content but its ids. Return whether it was opened."""
        tag = (node.tag or "").rpartition(":")[2]
        attributes = _attributes(node)
        kinds = " ".join(attributes.get(name, "") for name in ("epub:type", "role", "class")).lower().split()
        outer = self._contexts[-1]
        if self._try_to_skip(node, tag, attributes, kinds):
            for inner in node.traverse():
                self._note_anchor(_attributes(inner))
            return False
        self._note_anchor(attributes)

        # A tag that is not HTML's is inline, as in a browser, and does not mean what it would in SSML.
        name = tag if tag in DOCUMENT_TAGS and tag not in ("img", "sub") else "span"
        if notes.is_raised(tag, attributes, kinds):
            name = "sup"
        elif tag == "td" and "z3998:persona" in kinds:  # Before a comma, a speaker would seem to be the one spoken to.
            name = "div"
        left_out = outer.left_out
        if not left_out and len(self._contexts) < _MAX_SEARCH_DEPTH:
            left_out = kind_of_section(node, tag, attributes, kinds)
        is_verse = outer.is_verse or any(map(_VERSE.fullmatch, kinds))
        level = _HEADING_LEVELS.get(tag, outer.level)
        is_preformatted = outer.is_preformatted or tag == "pre"
        address = attributes.get("href", "") if tag == "a" else outer.link
        link = "" if ":" in address else address
        self._contexts.append(_Context(name, level, left_out, is_verse, is_preformatted, link))
        if tag in ("td", "th"):
            self._last_text = ""  # A number in a cell of its own is no mark on the word before it.
        language = _language(attributes)
        is_foreign = language and (language != self._page_language or self._elements.language)
        self._elements.start(name, {"lang": language} if is_foreign else {})
        self._collect(tag)
        return True

    def _leave(self) -> None:
        """Close the innermost element."""
        name = self._contexts[-1].name
        self._elements.end(name)
        self._collect("" if name == "br" else name)
        self._contexts.pop()

    def _try_to_skip(self, node: LexborNode, tag: str, attributes: Mapping[str, str], kinds: list[str]) -> bool:
        """Skip an element that is hidden, a mark, a note or a drop capital, and return whether it was one.

        A note is named in the document's `dropped`, and a drop capital's letter is kept for the next text.
        """
        if tag in _UNSHOWN or is_hidden(tag, attributes):
            return True
        if len(self._contexts) >= _MAX_SEARCH_DEPTH:
            return False
        if notes.is_mark(node, tag, attributes, kinds, self._last_text):
            return True
        if notes.is_note(attributes, kinds) and not self._contexts[-1].left_out:
            self.document.dropped.append("footnotes")
            return True
        letter = attributes.get("alt", "") if tag == "img" else ""
        if tag == "div" and any(map(_INITIAL_CLASS.search, kinds)):
            letter = node.text().strip()
        if not _INITIAL.fullmatch(letter):
            return False
        self._initial = f"{self._initial} {letter}".lstrip()
        return True

    def _note_anchor(self, attributes: Mapping[str, str]) -> None:
        """Let an element's id point to the next words."""
        anchor = attributes.get("id") or attributes.get("name")
        if anchor:
            self._waiting_anchors.append((self._page_name, anchor))

    def _take_text(self, text: str) -> None:
        """Read a text node, after the drop capital that begins its word."""
        text = drop_invisible(text)
        if not self._contexts[-1].is_preformatted:
            text = _SPACES.sub(" ", _WRAP_IN_UNSPACED.sub("", text) if "\n" in text else text)
        if self._initial and text.strip():
            text = _with_initial(self._initial, text if self._last_text else text.lstrip())
            self._initial = ""
        elif self._initial and not self._separators:
            self._last_text = " "
        self._give_text(text)

    def _give_text(self, text: str) -> None:
        """Append text to the document, and note the ids and the link that belong to it."""
        self._elements.text(text)
        self._collect("")
        if text.strip() or self._last_text:
            self._last_text = text or self._last_text
        if text.strip() and self.document.is_open:
            self._place_anchors(self.document.paragraphs[-1])
            self._count_link(self.document.paragraphs[-1], text)

    def _count_link(self, paragraph: Paragraph, text: str) -> None:
        """Note it if a paragraph's latest text is inside a link into the book."""
        address = self._contexts[-1].link
        if not address:
            return
        link = self._links.setdefault(paragraph, _Link(*resolve_link(self._page_name, address)))
        link.num_characters += len(text.strip())
        link.is_in_cell = any(context.name == "td" for context in self._contexts[-3:])

    def _collect(self, tag: str) -> None:
        """Move the blocks that are ready into the document, and describe the paragraphs that they begin.

        `tag` is the element whose start or end made the blocks, or "" if text did.
        """
        blocks = self._elements.drain()
        if not blocks:
            return
        context = self._contexts[-1]
        if context.is_preformatted and not tag:
            blocks = self._lines.feed(blocks) + self._lines.flush()
        elif tag == "pre":
            self._lines = Lines()
        for paragraph in self.document.add(blocks):
            paragraph.level = context.level
            paragraph.left_out = context.left_out
            paragraph.is_verse = context.is_verse
            paragraph.follows_line_break = self._separators == ["br"]
            self._separators = []
            self._place_anchors(paragraph)
        if tag and (LINE in blocks or PARAGRAPH in blocks):
            self._separators.append(tag)
            self._last_text = ""

    def _place_anchors(self, paragraph: Paragraph) -> None:
        """Let the ids that wait point to a paragraph."""
        for anchor in self._waiting_anchors:
            self._anchors.setdefault(anchor, paragraph)
        self._waiting_anchors = []


def _with_initial(initial: str, text: str) -> str:
    """Put a drop capital before its text, unless the text has that letter too."""
    if text.startswith(initial) or text.lstrip("\"'“‘").startswith(initial[-1]):
        return text
    return initial + text if _REST_OF_WORD.match(text) else f"{initial} {text}"


def _attributes(node: LexborNode) -> dict[str, str]:
    """Return an element's attributes. One that has no value gets an empty string."""
    return {name: value or "" for name, value in node.attributes.items()}


def _language(attributes: Mapping[str, str]) -> str:
    """Return the language that an element names, or ""."""
    return attributes.get("xml:lang") or attributes.get("lang") or ""
