"""Front and back matter: the parts of a book that are spoken only on request.

Markup that names such a part is trusted. A title alone is not enough, so the text under it must also look the part.
"""

from collections.abc import Mapping

import regex
from selectolax.lexbor import LexborNode

from voxpool.projects.readers import gutenberg
from voxpool.projects.readers.contents import (
    CONTENTS,
    CONTENTS_TITLE,
    LONGEST_ENTRY,
    find_linked_contents,
    is_linked_entry,
)
from voxpool.projects.readers.document import Paragraph

_COPYRIGHT = "the copyright page"
_ILLUSTRATIONS = "the list of illustrations"
_INDEX = "the index"
_BIBLIOGRAPHY = "the bibliography"
_NOTES = "the notes"
_TRANSCRIBER = "the transcriber's note"

# The keys are words of an element's `epub:type` or `role`.
_BY_TYPE = {
    **dict.fromkeys(("toc", "toc-brief", "landmarks", "page-list", "pagelist"), CONTENTS),
    **dict.fromkeys(("copyright-page", "imprint", "colophon"), _COPYRIGHT),
    **dict.fromkeys(("loi", "lot"), _ILLUSTRATIONS),
    **dict.fromkeys(("endnotes", "rearnotes"), _NOTES),
    "index": _INDEX,
    "bibliography": _BIBLIOGRAPHY,
}
_BY_CLASS = {
    **dict.fromkeys(("pg-boilerplate", "pgheader"), gutenberg.LICENCE),
    **dict.fromkeys(("transnote", "trans-note", "transcribers-note"), _TRANSCRIBER),
}
_TRANSCRIBER_S_NOTE = regex.compile(
    r"(?i)\W*(?:original )?transcriber(?:['’]?s|s['’])? (?:note|comment|change|correction)s?\b"
)
_TITLES = {
    CONTENTS: CONTENTS_TITLE,
    _ILLUSTRATIONS: regex.compile(r"(?i)(?:list of (?:illustrations|figures|tables|plates)|illustrations)[.:]?"),
    _INDEX: regex.compile(r"(?i)(?:(?:general|alphabetical) )?(?:index|register|索引)(?: of [\w ]{1,30})?[.:]?"),
    _BIBLIOGRAPHY: regex.compile(
        r"(?i)(?:(?:select(?:ed)? )?bibliograph(?:y|ie)|works cited|references|参考文献)[.:]?"
    ),
    _NOTES: regex.compile(r"(?i)(?:(?:end|foot) ?)?notes[.:]?|anmerkungen|注释"),
    _COPYRIGHT: regex.compile(
        r"(?i)(?:copyright(?: page| notice)?|imprint|impressum|colophon|版权(?:页|信息)|奥付)[.:]?"
    ),
}
_RIGHTS = regex.compile(r"(?i)all rights reserved|\bISBN\b[-:\s]*\d|alle rechte vorbehalten|tous droits réservés")
_LICENSING = regex.compile(r"(?i)©|public domain|creative commons")
_SURELY_NOTES = regex.compile(r"(?i)(?:end|foot) ?notes")
_NUMBERED_NOTE = regex.compile(r"\W{0,2}\d")
_PAGE_REFERENCE = regex.compile(r"\d\W{0,2}$|(?i:\bsee\b)")
_YEAR = regex.compile(r"\b(?:1[5-9]|20)\d\d\b")
_SPEECH_OR_SENTENCE = regex.compile(r"\p{Ll}{2} \p{Ll}+ .*\p{Ll}[.!?][\"”’']?$|。[”」』]?$")
_LONGEST_NOTICE = 3000  # The characters of a copyright page, or of a transcriber's note that has no heading.


def kind_of_section(node: LexborNode, tag: str, attributes: Mapping[str, str], kinds: list[str]) -> str:
    """Return what part of a book an element is, if that part is left out by default. Otherwise return ""."""
    types = f"{attributes.get('epub:type', '')} {attributes.get('role', '')}".lower().split()
    if tag not in ("a", "span"):
        for kind in types:
            if kind.removeprefix("doc-") in _BY_TYPE:
                return _BY_TYPE[kind.removeprefix("doc-")]
    for kind in kinds:
        if kind in _BY_CLASS:
            return _BY_CLASS[kind]
    if tag == "nav":
        return "navigation"
    if tag in ("div", "blockquote", "table") and _is_transcriber_s_box(node):
        return _TRANSCRIBER
    return ""


def mark_matter(paragraphs: list[Paragraph]) -> None:
    """Mark the paragraphs of the front and back matter that no markup has named."""
    for index, paragraph in enumerate(paragraphs):
        text = paragraph.text
        title = paragraph.chapter_title or text
        if is_linked_entry(paragraph) and not paragraph.starts_part:
            continue
        kind = _kind_by_title(text) or _kind_by_title(title)
        if kind and (paragraph.level or paragraph.chapter_title or kind == CONTENTS or text.isupper()):
            if kind in (CONTENTS, _ILLUSTRATIONS, _INDEX) or not _is_followed_by_subheading(paragraphs, index):
                _mark(_confirmed_part(kind, _section(paragraphs, index, kind)), kind)
        elif _TRANSCRIBER_S_NOTE.match(text):
            _mark(_transcriber_s_note(paragraphs, index), _TRANSCRIBER)
        elif paragraph.starts_file and _is_copyright_page(_file(paragraphs, index), paragraphs):
            _mark(_file(paragraphs, index), _COPYRIGHT)
    for entries in find_linked_contents(paragraphs):
        _mark(entries, CONTENTS)


def _is_followed_by_subheading(paragraphs: list[Paragraph], index: int) -> bool:
    """Tell whether the paragraph at an index is a heading with a lesser heading straight below it."""
    return index + 1 < len(paragraphs) and 0 < paragraphs[index].level < paragraphs[index + 1].level


def _mark(paragraphs: list[Paragraph], kind: str) -> None:
    """Leave paragraphs out, unless they are left out as something else already."""
    for paragraph in paragraphs:
        paragraph.left_out = paragraph.left_out or kind


def _kind_by_title(title: str) -> str:
    """Return the part of a book that has such a title, or ""."""
    if len(title) > 50:
        return ""
    return next((kind for kind, pattern in _TITLES.items() if pattern.fullmatch(title)), "")


def _section(paragraphs: list[Paragraph], start: int, kind: str) -> list[Paragraph]:
    """Return a title and the paragraphs under it. The letters that divide an index do not end it."""
    end = start + 1
    while end < len(paragraphs):
        paragraph = paragraphs[end]
        text = paragraph.text
        is_letter = kind == _INDEX and len(text.rstrip(".")) == 1
        is_title = not is_linked_entry(paragraph) and (_kind_by_title(text) or _TRANSCRIBER_S_NOTE.match(text))
        if (paragraph.starts_part and not is_letter) or is_title:
            break
        end += 1
    return paragraphs[start:end]


def _confirmed_part(kind: str, section: list[Paragraph]) -> list[Paragraph]:
    """Return as much of a section as looks like what its title says, which may be nothing."""
    if kind in (CONTENTS, _ILLUSTRATIONS):
        # The book itself may follow without a heading. So the list ends with the last entry that markup names, if there
        # is one, and at the first paragraph that is no entry.
        named = [index for index, paragraph in enumerate(section[1:], 1) if paragraph.left_out == kind]
        section = section[: named[-1] + 1] if named else section
        for index, paragraph in enumerate(section[1:], 1):
            if not _may_be_entry(paragraph, kind):
                return section[:index] if index > 1 else []
        return section
    if kind == _COPYRIGHT:
        text = " ".join(paragraph.text for paragraph in section[1:])
        states_rights = _YEAR.search(text) or _RIGHTS.search(text) or _LICENSING.search(text)
        return section if states_rights and len(text) <= _LONGEST_NOTICE else []
    if _SURELY_NOTES.match(section[0].text):
        # Project Gutenberg also puts "Footnotes" in the middle of a book, and the story may go on below them.
        numbered = [index for index, paragraph in enumerate(section) if _NUMBERED_NOTE.match(paragraph.text)]
        end = max(numbered, default=0) + 1
        while end < len(section) and section[end].follows_line_break:
            end += 1
        section = section[:end] if numbered else section
    entries = [paragraph.text for paragraph in section[1:] if kind != _NOTES or not paragraph.follows_line_break]
    looks_right = {_INDEX: _PAGE_REFERENCE.search, _BIBLIOGRAPHY: _YEAR.search, _NOTES: _NUMBERED_NOTE.match}[kind]
    return section if 2 * len(list(filter(looks_right, entries))) >= len(entries) else []


def _may_be_entry(paragraph: Paragraph, kind: str) -> bool:
    """Tell whether a paragraph may belong to a table of contents or to a list of illustrations."""
    if paragraph.left_out or is_linked_entry(paragraph):
        return True
    text = paragraph.text
    is_prose = len(text) > LONGEST_ENTRY or (kind == CONTENTS and _SPEECH_OR_SENTENCE.search(text))
    return not paragraph.is_verse and (not is_prose or bool(_PAGE_REFERENCE.search(text)))


def _transcriber_s_note(paragraphs: list[Paragraph], start: int) -> list[Paragraph]:
    """Return the note that opens at `start`: its section if under a heading or last, else a paragraph or two."""
    section = _section(paragraphs, start, _TRANSCRIBER)
    end = start + len(section)
    is_last = start > len(section) and all(paragraph.left_out for paragraph in paragraphs[end : end + 50])
    is_short = sum(len(paragraph.text) for paragraph in section) <= _LONGEST_NOTICE
    is_bare_title = len(paragraphs[start].text) < 40
    if is_bare_title and (is_last or (section[0].level and is_short)):
        return section
    if is_last and is_short:
        return section
    return section[:2] if is_bare_title else section[:1]


def _file(paragraphs: list[Paragraph], start: int) -> list[Paragraph]:
    """Return the paragraphs of the file that begins at an index."""
    end = next((at for at in range(start + 1, len(paragraphs)) if paragraphs[at].starts_file), len(paragraphs))
    return paragraphs[start:end]


def _is_copyright_page(page: list[Paragraph], book: list[Paragraph]) -> bool:
    """Tell whether a file of a book, other than its only one, is a short notice of its rights."""
    text = "\n".join(paragraph.text for paragraph in page)
    is_chapter = any(paragraph.level for paragraph in page) and any(len(paragraph.text) > 600 for paragraph in page)
    return len(page) < len(book) and len(text) <= _LONGEST_NOTICE and not is_chapter and bool(_RIGHTS.search(text))


def _is_transcriber_s_box(node: LexborNode) -> bool:
    """Tell whether an element holds a transcriber's note, and little else."""
    first = next((text for text in (inner.text_content for inner in node.traverse(True)) if text and text.strip()), "")
    if not _TRANSCRIBER_S_NOTE.match(first):
        return False
    return len(node.text()) <= _LONGEST_NOTICE and len(node.css("h1, h2, h3, h4")) <= 1
