"""What Project Gutenberg puts around a book, and into it."""

import regex

from voxpool.projects.readers.document import Document

LICENCE = "Project Gutenberg's header and licence"

_START = regex.compile(
    r"(?i)\*\*\* ?START OF (?:THE|THIS) (?:COPYRIGHTED )?PROJECT GUTENBERG[^*]{0,400}\*\*\*"
    r"|\*END\*? ?THE SMALL PRINT![^\n]{0,100}\*END\*"
)
_END = regex.compile(
    r"(?im)\*\*\* ?END OF (?:THE|THIS) (?:COPYRIGHTED )?PROJECT GUTENBERG|^ ?End of (?:the |this )?Project Gutenberg"
)
_CREDIT = regex.compile(r"(?i)\s*(?:Produced|E-?text prepared|This e-?(?:text|book) was \w+) by (?:.+\n){0,6}.*")
_FIELD = r"(?m)^{}: (.{{1,300}}(?:\n +\S.{{0,300}})?)"
_ILLUSTRATION = regex.compile(r"\[Illustration(?:[:.](?:[^\[\]]{1,2000}+|\[[^\[\]]{0,200}\]){0,9}+)?\]")
_NOTE = regex.compile(r"\[(?:Footnote|Sidenote)\b(?:[^\[\]]{1,8000}+|\[[^\[\]]{0,200}\]){0,19}+\]")
_PAGE = regex.compile(r"\[Pg\.? ?\w{1,6}\]")
_NOTE_MARK = regex.compile(r"(?<=\S ?)〔\s?\d{1,3}\s?〕")
_INSERTS = {
    _ILLUSTRATION: "illustrations",
    _NOTE: "footnotes",
    _NOTE_MARK: "",
    _PAGE: "",
}  # The values are for a notice.
_HEADER_LENGTH = 20_000
_HEADER_PARAGRAPHS = 100


def header_field(text: str, name: str) -> str:
    """Return a field of the header, such as "Title", or "" if the text has none."""
    start = _START.search(text, endpos=_HEADER_LENGTH)
    found = start and regex.search(_FIELD.format(name), text[: start.start()])
    return " ".join(found[1].split()) if found else ""


def drop_licence(pieces: list[str]) -> list[str]:
    """Return a text's pieces, with all blanked that is outside its book or books, and the producers' credit too."""
    has_start = any(map(_START.search, pieces))
    is_inside = not has_start
    awaits_credit = False
    result = []
    for piece in pieces:
        start = None if is_inside else _START.search(piece)
        if start:
            piece = piece[start.end() :]
            is_inside = True
            awaits_credit = True
        if not is_inside:
            piece = ""
        if awaits_credit and piece.strip():
            credit = _CREDIT.match(piece)
            piece = piece[credit.end() :] if credit else piece
            awaits_credit = False
        end = _END.search(piece)
        if end and (has_start or end[0].startswith("*")):
            piece = piece[: end.start()]
            is_inside = False
        result.append(piece)
    return result


def drop_licence_paragraphs(document: Document) -> None:
    """Remove the header and the licence, and note that in `dropped`. Set `title` and `author` from the header."""
    texts = [paragraph.text for paragraph in document.paragraphs]
    header = "\n".join(texts[:_HEADER_PARAGRAPHS])
    document.title = header_field(header, "Title")
    document.author = header_field(header, "Author")
    kept = []
    for paragraph, text, trimmed in zip(document.paragraphs, texts, drop_licence(texts), strict=True):
        if trimmed != text:
            paragraph.blocks = [trimmed]
        if trimmed.strip() and paragraph.left_out != LICENCE:
            kept.append(paragraph)
        elif text:
            document.dropped.append(LICENCE)
    document.paragraphs = kept


def drop_inserts(text: str, dropped: list[str]) -> str:
    """Return a text without illustrations, notes, their marks and page numbers. Name the first two in `dropped`."""
    if "[" in text or "〔" in text:
        for pattern, name in _INSERTS.items():
            text, count = pattern.subn("", text)
            if count and name:
                dropped.append(name)
    return text
