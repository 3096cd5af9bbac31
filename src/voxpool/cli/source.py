"""What `say` is to speak, from its argument, files or standard input, and showing that without speaking it."""

import contextlib
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from voxpool.audio.tags import MAX_COVER_BYTES
from voxpool.cli.options import note, refuse_file_name
from voxpool.errors import InvalidRequestError
from voxpool.projects.readers import read_book
from voxpool.projects.settings import BookSettings
from voxpool.text.blocks import Pause
from voxpool.text.book import Book
from voxpool.text.characters import is_speakable
from voxpool.text.normalize.normalizer import Normalizer
from voxpool.text.options import TextOptions
from voxpool.text.script import read_script
from voxpool.text.split.splitter import MAX_SECONDS

_FILE_NAME = re.compile(r"\S+\.(?:txt|md|epub|docx|x?html?)", re.IGNORECASE)
_IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG")


def read_source(text: str | None, files: list[Path], settings: BookSettings) -> str | Book:
    """Return the text of the argument as it is, or the book in the files or on standard input.

    It notes what a book leaves out, and refuses a text that names a file or has nothing to speak.
    """
    refuse_file_name(text, "To speak what it holds, use --file.")
    if text is not None and files:
        raise InvalidRequestError("Give either the text or --file, not both.")
    if text is not None and text != "-":
        if settings.chapters:
            raise InvalidRequestError("--chapters chooses from a --file.")
        if not is_speakable(text):
            raise InvalidRequestError("The text has nothing to speak: it needs a letter or a digit.")
        if _FILE_NAME.fullmatch(text):
            note(f"Warning: there is no file {text}, so that name is spoken. To speak a file, use --file.")
        return text
    if text is None and not files and (sys.stdin is None or sys.stdin.isatty()):
        raise InvalidRequestError('Give the text, as in: voxpool say "Hello." -o hello.mp3')
    book = read_book(*files or [Path("-")], encoding=settings.encoding, chapters=settings.chapters)
    if book.omissions:
        note(f"Left out: {', '.join(book.omissions)}.")
    return book


def tagged_book(source: str | Book, settings: BookSettings) -> Book:
    """Return the book whose tags the output gets, with the title, the author and the cover that the flags give."""
    book = source if isinstance(source, Book) else Book(())
    return replace(
        book,
        title=book.title if settings.title is None else settings.title,
        author=book.author if settings.author is None else settings.author,
        cover=_read_cover(settings.cover) if settings.cover else book.cover,
    )


def list_chapters(source: str | Book) -> None:
    """Print each chapter's number, minutes and title, and whether it is left out."""
    if not isinstance(source, Book):
        raise InvalidRequestError("--list-chapters lists those of a --file.")
    spoken = {chapter.number for chapter in source.chapters}
    for chapter in source.contents:
        title = "".join(letter if letter.isprintable() else " " for letter in chapter.title or "(no title)")
        remark = "" if chapter.number in spoken else f"  [left out: {chapter.left_out or 'not chosen'}]"
        print(f"{chapter.number:>3}  {chapter.seconds / 60:5.1f} min  {title}{remark}")
    minutes = sum(chapter.seconds for chapter in source.chapters) / 60
    note(f"To be spoken: {len(spoken)} of {len(source.contents)} chapters, about {minutes:.0f} min.")


async def show_text(source: str | Book, options: TextOptions) -> None:
    """Print each segment as the model would get it, with the chapters' titles and the pauses that the text asks for."""
    script = await read_script(source, options)
    if script.instructions:
        opening = textwrap.shorten(script.instructions, 60)
        note(f"VoxCPM2 takes the opening ({opening}) as instructions, and does not speak it.")
    has_chapters = isinstance(source, Book) and len(source.chapters) > 1
    chapter = None
    with contextlib.closing(Normalizer()) as normalizer:
        async for item in script.segments(MAX_SECONDS, normalizer):
            if isinstance(item, Pause):
                _show_pause(item)
                continue
            if has_chapters and isinstance(source, Book) and item.chapter != chapter:
                chapter = item.chapter
                print(f"== {source.chapter_title(chapter)} ==")
            _show_pause(item.pause)
            print(f"{item.speaker}: {item.sentence}" if item.speaker else item.sentence)


def _show_pause(pause: Pause) -> None:
    """Print a pause as a <break> tag, if the text asked for it."""
    if pause.exact:
        print(f'<break time="{pause.seconds:g}s"/>')


def _read_cover(path: Path) -> bytes:
    """Read the image that --cover names, and refuse one that is too large, or no JPEG or PNG."""
    try:
        with path.open("rb") as file:
            image = file.read(MAX_COVER_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read the cover {path}: {error.strerror}.") from None
    if len(image) > MAX_COVER_BYTES or not image.startswith(_IMAGE_STARTS):
        raise InvalidRequestError(f"The cover {path} must be a JPEG or PNG file of at most 16 MB.")
    return image
