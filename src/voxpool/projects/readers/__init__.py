"""From files to a `Book`: EPUB, DOCX, HTML, Markdown or plain text.

Each format's reader makes a `Document` of paragraphs. `chapters.py` does the rest, in the same way for all of them.
"""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import IO

import regex

from voxpool.errors import InvalidRequestError
from voxpool.projects.readers.archive import member_names
from voxpool.projects.readers.chapters import make_book
from voxpool.projects.readers.document import Document
from voxpool.projects.readers.docx import DOCX_BODY, read_docx
from voxpool.projects.readers.epub import EPUB_CONTAINER, read_epub
from voxpool.projects.readers.html import read_html
from voxpool.projects.readers.plain import read_plain
from voxpool.text.book import Book
from voxpool.text.files import decode_text

MAX_TEXT_BYTES = 1 << 27

_FORMATS = "EPUB, DOCX, HTML, Markdown or plain text"
_OTHER_SUFFIXES = ".azw .azw3 .fb2 .json .jsonl .kfx .mht .mhtml .mobi .tex".split()
_OTHER_MARKUP = regex.compile(
    r"""(?P<XML>\s*+<\?xml\b)|(?P<JSON>[\s\[]*+\{\s*+"[^"\n]*+"\s*:)|(?P<LaTeX>(?:\s|%.*+)*+\\documentclass\b)"""
)
_SSML = regex.compile(r"(?s)\s*+(?:<!--.{0,2000}?-->\s*+|<[?!][^<>]*+>\s*+){0,8}+<speak\b")
_HTML = regex.compile(r"(?is)\s*(?:<\?xml[^<>]*>\s*)?(?:<!--.{0,2000}?-->\s*){0,8}<(?:!doctype html|html\b)")
_SUBTITLES = regex.compile(r"\s*(?:WEBVTT\b|\[Script Info\]|\d+\s+\d+:\d\d:\d\d[,.]\d+ *-->)")
_CHAPTER_RANGE = regex.compile(r"\s*(?P<first>[0-9]{1,9})\s*(?:(?P<dash>[-–])\s*(?P<last>[0-9]{1,9})?\s*)?")


def read_book(
    *paths: str | os.PathLike[str], encoding: str | None = None, chapters: str | Iterable[int] | None = None
) -> Book:
    """Read one book from EPUB, DOCX, HTML, Markdown or text files. The path "-" is standard input.

    `encoding` is that of text files, and is detected if it is not given. `chapters` chooses what is spoken, by the
    numbers in `Book.contents`, as in `[3, 4, 9]` or "3-4,9". By default that is all but the front and back matter.
    """
    if not paths:
        raise InvalidRequestError("read_book needs the path of a file.")
    books = [(os.fspath(path), _read_path(Path(os.path.expanduser(path)), encoding)) for path in paths]
    book = books[0][1] if len(books) == 1 else _join_books(books)
    if chapters is None:
        return book
    book = book.select(_chapter_numbers(chapters, len(book.contents)) if isinstance(chapters, str) else chapters)
    if not book.chapters:
        raise InvalidRequestError("No chapter was chosen.")
    return book


def read_all(file: IO[bytes], name: str) -> bytes:
    """Return the rest of a file's bytes, or refuse it if it is larger than any text can be."""
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidRequestError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    return data


def _read_path(path: Path, encoding: str | None) -> Book:
    """Read one file, and refuse it if it has no words."""
    is_input = str(path) == "-"
    name = "Standard input" if is_input else str(path)
    try:
        if is_input:
            document = _read_file(sys.stdin.buffer, name, encoding)
        else:
            with path.open("rb") as file:
                document = _read_file(file, name, encoding)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {name}: {error.strerror or error}.") from None
    book = make_book(document)
    if not book.chapters:
        raise InvalidRequestError(f"{name} has nothing to speak: it needs a letter or a digit.")
    return book


def _read_file(file: IO[bytes], name: str, encoding: str | None) -> Document:
    """Read a file in the format that its content shows, or else the extension of `name`. Refuse other formats."""
    suffix = PurePath(name).suffix.lower()
    if not file.seekable():
        file = io.BytesIO(read_all(file, name))
    members = member_names(file)
    if DOCX_BODY in members or (suffix == ".docx" and EPUB_CONTAINER not in members):
        return read_docx(file, name, MAX_TEXT_BYTES)
    if EPUB_CONTAINER in members or suffix == ".epub":
        return read_epub(file, name, MAX_TEXT_BYTES, encoding)
    if suffix in _OTHER_SUFFIXES:
        raise _other_format(name, f"a {suffix} file")
    text = decode_text(read_all(file, name), name, encoding, save_as=_FORMATS)
    if suffix in (".srt", ".vtt", ".ass", ".ssa", ".sbv") or _SUBTITLES.match(text):
        raise InvalidRequestError(f"{name} is a subtitle file, whose time codes would be spoken. Use voxpool dub.")
    if suffix in (".html", ".htm", ".xhtml") or _HTML.match(text):
        return read_html(text)
    markup = _OTHER_MARKUP.match(text)
    if (markup or suffix == ".xml") and not _SSML.match(text):
        raise _other_format(name, markup.lastgroup if markup else "XML")
    return read_plain(text)


def _other_format(name: str, kind: str) -> InvalidRequestError:
    """Return the error for a file that has no reader here, and whose markup would be spoken."""
    return InvalidRequestError(f"{name} is {kind}, which cannot be read. Save it as {_FORMATS}.")


def _join_books(books: list[tuple[str, Book]]) -> Book:
    """Make one book of several, each given with its file's name. It has the first one's title, author and cover.

    A chapter without a title takes its own book's, or else the file's name.
    """
    contents = [
        replace(chapter, title=chapter.title or book.title or PurePath(name).stem)
        for name, book in books
        for chapter in book.contents
    ]
    left_out = [part for _, book in books for part in book.left_out]
    first = books[0][1]
    return Book.from_contents(contents, first.title, first.author, first.cover, left_out)


def _chapter_numbers(chapters: str, num_chapters: int) -> Iterator[int]:
    """Give the numbers in a list such as "3-7,9". "12-" reaches to the last chapter."""
    for part in chapters.split(","):
        found = _CHAPTER_RANGE.fullmatch(part)
        if not found or (found["last"] and int(found["last"]) < int(found["first"])):
            raise InvalidRequestError(f"Cannot read the chapters {chapters!r:.60}. Write them as in 3-7,9.")
        first = int(found["first"])
        last = int(found["last"] or max(first, num_chapters)) if found["dash"] else first
        yield from range(first, last + 1)
