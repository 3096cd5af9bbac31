"""Plain text and Markdown, cut into chapters at their headings."""

from itertools import pairwise
from typing import NamedTuple

import regex
from markdown_it import MarkdownIt

from voxpool.projects.readers import gutenberg
from voxpool.projects.readers.contents import CONTENTS, CONTENTS_TITLE
from voxpool.projects.readers.document import Document, Paragraph
from voxpool.projects.readers.headings import BARE_NUMBER, LONGEST_HEADING, NUMBERED, UNNUMBERED, chapter_level
from voxpool.text.blocks import LINE, PARAGRAPH, Language, Pause, plain_text
from voxpool.text.characters import compose, is_finished, is_speakable
from voxpool.text.parse.parser import FRONT_MATTER, SAMPLE_LENGTH, TextParser, parse_text

_LONGEST_ENTRY = 300  # The characters from one line of a table of contents to the next.
_FRONT_FIELD = r"""(?m)^{} ?[:=] *["']?(.+?)["']? *$"""
_SSML = regex.compile(r"\s*(?:<\?xml[^<>]*>\s*)?<speak\b")
_MAY_HAVE_HEADINGS = regex.compile(r"(?m)^ {0,3}(?:#|==|--)")
_LIST_ITEM = regex.compile(r"(?m)^[ \t]*+(?:[-*+•]|\d{1,3}[.)]|\|) ")


class _Heading(NamedTuple):
    """A heading, and the index of its line."""

    line: int
    title: str
    level: int = 1


def read_plain(text: str) -> Document:
    """Read plain text, Markdown or SSML. Its words go through the parser that reads the text of a request."""
    text = compose(regex.sub(r"\r\n?", "\n", text))
    document = Document()
    if _SSML.match(text):  # It stays one chapter, since an element could span a heading.
        document.add(parse_text(text))
        return document
    lines = _drop_surroundings(text, document).split("\n")

    markdown = _markdown_headings(lines)
    level = chapter_level([heading.level for heading in markdown])
    headings = [heading for heading in markdown if heading.level <= level or NUMBERED.match(heading.title)]
    contents = range(0)
    if len(headings) < 2:
        plain, contents = _plain_headings(lines)
        headings = max(headings, plain, key=len)
    if markdown and all(heading.level > markdown[0].level for heading in markdown[1:]):
        document.title = document.title or ("" if NUMBERED.match(markdown[0].title) else markdown[0].title)

    titles = {heading.line: heading.title for heading in headings}
    # A table of contents ends at the next heading, even at one that is too small to start a chapter.
    after_contents = {later.line for heading, later in pairwise(markdown) if CONTENTS_TITLE.fullmatch(heading.title)}
    cuts = sorted({0, contents.start, contents.stop, *titles, *after_contents})
    for start, end in zip(cuts, [*cuts[1:], len(lines)], strict=True):
        if start in titles and is_speakable(_line(lines, start + 1)):
            lines[start] += "\n"  # Or else a long heading could pass for a wrapped line.
        paragraphs = _read_part("\n".join(lines[start:end]), document)
        if start in contents:
            for paragraph in paragraphs:
                paragraph.left_out = CONTENTS
        elif start in titles and paragraphs:
            paragraphs[0].chapter_title = titles[start]
            paragraphs[0].level = 1
        elif start in after_contents and paragraphs:
            paragraphs[0].level = 2
    return document


def _drop_surroundings(text: str, document: Document) -> str:
    """Return a text without its front matter and Project Gutenberg's additions.

    The document gets the title and the author that those name, and a note of what was dropped.
    """
    found = FRONT_MATTER.match(text)
    front_matter = found[0] if found else ""
    document.title = _field(text, front_matter, "title")
    document.author = _field(text, front_matter, "author")
    text = text[len(front_matter) :]
    body = "".join(gutenberg.drop_licence(regex.split(r"(?<=\n\n)(?!\n)", text)))
    if body != text:
        document.dropped.append(gutenberg.LICENCE)
    return gutenberg.drop_inserts(body, document.dropped)


def _field(text: str, front_matter: str, name: str) -> str:
    """Return a field of the front matter, or else of Project Gutenberg's header."""
    found = regex.search(_FRONT_FIELD.format(name), front_matter)
    return str(found[1]) if found else gutenberg.header_field(text, name.title())


def _read_part(text: str, document: Document) -> list[Paragraph]:
    """Append a chapter's text to the document, note any footnotes as dropped, and return its paragraphs."""
    parser = TextParser(sample=text[:SAMPLE_LENGTH])
    blocks = parser.feed(text) + parser.close()
    if any(isinstance(block, Language) for block in blocks):
        blocks.append(Language(None))  # Or else a tag that closes in a later chapter would hold to the book's end.
    if parser.dropped_footnotes:
        document.dropped.append("footnotes")
    paragraphs = document.add([PARAGRAPH, *blocks])
    if not _LIST_ITEM.search(text):  # Otherwise its short lines are more likely a list than a poem.
        for paragraph in paragraphs:
            pauses = [block for block in paragraph.opening if isinstance(block, Pause)]
            paragraph.follows_line_break = pauses == [LINE]
    return paragraphs


def _markdown_headings(lines: list[str]) -> list[_Heading]:
    """Return the Markdown headings that have one line of words, and are outside code, lists and quotations."""
    text = "\n".join(lines)
    if not _MAY_HAVE_HEADINGS.search(text):
        return []
    tokens = MarkdownIt("commonmark").disable("inline").parse(text)
    headings = []
    for token, content in pairwise(tokens):
        is_one_line = "\n" not in content.content and len(content.content) <= 4 * LONGEST_HEADING
        if token.type == "heading_open" and token.level == 0 and token.map and is_one_line:
            title = " ".join(plain_text(parse_text(content.content)).split())
            if is_speakable(title):
                headings.append(_Heading(token.map[0], title, int(token.tag[1])))
    return headings


def _plain_headings(lines: list[str]) -> tuple[list[_Heading], range]:
    """Return the headings of a text without markup, by the surest sign that it shows, and its contents' lines."""
    short = {
        index: line.strip().strip("*_") for index, line in enumerate(lines) if 0 < len(line.strip()) <= LONGEST_HEADING
    }
    alone = {
        index: line for index, line in short.items() if not _line(lines, index - 1) and not _line(lines, index + 1)
    }
    labels = _labels(short, NUMBERED)
    if len(labels) < 2:
        labels = _labels(alone, BARE_NUMBER) or labels
        # A page's number may stand in the middle of a sentence.
        labels = {index: label for index, label in labels.items() if not _line(lines, index + 2)[:1].islower()}
    if len(labels) < 2:  # Project Gutenberg puts four blank lines before a chapter.
        set_apart = {
            index: line for index, line in alone.items() if index > 3 and not "".join(lines[index - 3 : index]).strip()
        }
        titles = {index: line.casefold() for index, line in set_apart.items() if _is_title(line)}
        labels = titles if len(titles) > 1 else labels
    if labels:
        labels = dict(sorted((labels | _labels(short, UNNUMBERED)).items()))

    listed = _listed(lines, labels)
    starts = [
        index
        for index in labels
        if index not in listed and _may_start_chapter(lines, index) and not CONTENTS_TITLE.fullmatch(short[index])
    ]
    headings = [_Heading(index, _title(lines, index, short[index], labels)) for index in starts]
    opening = next((index for index, line in short.items() if CONTENTS_TITLE.fullmatch(line)), None)
    if opening is None or not listed or not 0 < min(listed) - opening < 12:
        return headings, range(0)
    end = next(index for index in range(max(listed) + 1, len(lines)) if index in labels or not lines[index].strip())
    return headings, range(opening, end)


def _labels(lines: dict[int, str], pattern: regex.Pattern) -> dict[int, str]:
    """Return, for each line that matches, what tells its chapter from the others, such as "chapter2"."""
    labels = {}
    for index, line in lines.items():
        found = pattern.match(line)
        if found:
            labels[index] = "".join(found[0].casefold().split())
    return labels


def _listed(lines: list[str], labels: dict[int, str]) -> set[int]:
    """Return the lines of a table of contents: the first run of three or more headings that all come again."""
    last = {label: index for index, label in labels.items()}
    run: list[int] = []
    for index, label in labels.items():
        is_close = run and sum(len(line.strip()) for line in lines[run[-1] + 1 : index]) < _LONGEST_ENTRY
        if last[label] > index and is_close:
            run.append(index)
        elif len(run) > 2:
            break
        else:
            run = [index] if last[label] > index else []
    return set(run) if len(run) > 2 else set()


def _may_start_chapter(lines: list[str], index: int) -> bool:
    """Tell whether a line stands by itself, and is no wrapped line that happens to begin with "Chapter 3."."""
    before = _line(lines, index - 1)
    return not is_speakable(before) or is_finished(before) or not before[-1].isascii() or before.istitle()


def _title(lines: list[str], index: int, heading: str, labels: dict[int, str]) -> str:
    """Return a chapter's title. A heading that is only a number takes the title below it too."""
    below = next((later for later in range(index + 1, index + 4) if _line(lines, later)), index + 1)
    is_bare = len("".join(heading.split())) <= len(labels[index]) + 1
    if is_bare and below not in labels and not _line(lines, below + 1) and _is_title(_line(lines, below)):
        heading += " " + _line(lines, below)
    return " ".join(heading.replace("_", "").split())


def _is_title(line: str) -> bool:
    """Tell whether a line looks like a title, and not like prose."""
    is_prose = is_finished(line) or line.endswith((",", ":", "，", "："))
    return is_speakable(line) and len(line) <= 70 and (not is_prose or (line.isupper() and line[0].isalpha()))


def _line(lines: list[str], index: int) -> str:
    """Return a line without the white space around it, or "" if there is no such line."""
    return lines[index].strip() if 0 <= index < len(lines) else ""
