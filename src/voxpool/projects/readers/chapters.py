"""From a document's paragraphs to a book's chapters."""

from dataclasses import dataclass, field

from voxpool.projects.readers.document import Document, Paragraph, join_strings
from voxpool.projects.readers.headings import is_numbered_title, mark_numerals
from voxpool.projects.readers.matter import mark_matter
from voxpool.projects.readers.notes import drop_raised_marks
from voxpool.projects.readers.verse import join_verse_lines
from voxpool.text.blocks import Block, Language
from voxpool.text.book import Book, Chapter
from voxpool.text.characters import is_speakable

_MAX_BARE_HEADINGS = 8  # More headings in a row are a list, and no run of a part, a chapter and their subtitles.


@dataclass(eq=False)
class _Draft:
    """A chapter whose paragraphs are being gathered."""

    title: str
    left_out: str = ""
    paragraphs: list[Paragraph] = field(default_factory=list)

    @property
    def has_words(self) -> bool:
        """Whether it has anything to speak, which a chapter of one picture has not."""
        return any(is_speakable(paragraph.text) for paragraph in self.paragraphs)

    @property
    def is_only_heading(self) -> bool:
        """Whether all its words are headings."""
        return all(paragraph.level or not is_speakable(paragraph.text) for paragraph in self.paragraphs)


def make_book(document: Document) -> Book:
    """Prepare a document's paragraphs for reading aloud, in place, and cut them into chapters that have words."""
    paragraphs = document.paragraphs
    for paragraph in paragraphs:
        paragraph.blocks = join_strings(paragraph.blocks)
        paragraph.rewrite(drop_raised_marks)
    mark_matter(paragraphs)
    if all(paragraph.left_out or not is_speakable(paragraph.text) for paragraph in paragraphs):
        for paragraph in paragraphs:  # Whoever gives an index alone wants to hear it.
            paragraph.left_out = ""
    mark_numerals(paragraphs)
    join_verse_lines(paragraphs)
    _repeat_languages(paragraphs)
    if paragraphs:
        paragraphs[-1].blocks += document.ending

    drafts = _join_bare_headings([draft for draft in _cut(paragraphs) if draft.has_words], document.title)
    chapters = [Chapter(draft.title, _blocks(draft), draft.left_out) for draft in drafts]
    return Book.from_contents(chapters, document.title, document.author, document.cover, document.dropped)


def _repeat_languages(paragraphs: list[Paragraph]) -> None:
    """Let each paragraph name its language wherever one is in use, so that any paragraph can open a chapter."""
    language = None
    for paragraph in paragraphs:
        if language:
            paragraph.opening.insert(0, language)
        for block in (*paragraph.opening, *paragraph.blocks):
            if isinstance(block, Language):
                language = block


def _cut(paragraphs: list[Paragraph]) -> list[_Draft]:
    """Cut at each chapter's start. A part that is left out is a chapter too, and follows the one that it interrupts."""
    drafts: list[_Draft] = []
    spoken = None  # The chapter that takes the paragraphs that are not left out.
    previous_left_out = ""
    for paragraph in paragraphs:
        if paragraph.left_out:
            if paragraph.left_out != previous_left_out:
                own_title = paragraph.text if paragraph.level else paragraph.left_out.removeprefix("the ").capitalize()
                drafts.append(_Draft(paragraph.chapter_title or own_title, paragraph.left_out))
            drafts[-1].paragraphs.append(paragraph)
        else:
            if spoken is None or paragraph.chapter_title is not None:
                spoken = _Draft(paragraph.chapter_title or "")
                drafts.append(spoken)
            spoken.paragraphs.append(paragraph)
        previous_left_out = paragraph.left_out
    return drafts


def _join_bare_headings(drafts: list[_Draft], book_title: str) -> list[_Draft]:
    """Join each chapter that is only a heading to the next one that is spoken, or else to the one before.

    The drafts that take them are changed in place, titles too. Return the drafts that remain.
    """
    joined = set()
    headings: list[_Draft] = []
    previous = None
    for draft in drafts:
        if draft.left_out:
            continue
        if draft.is_only_heading and len(headings) < _MAX_BARE_HEADINGS:
            headings.append(draft)
            continue
        # The headings of the title page are no part of the first chapter's title.
        titles = [heading.title for heading in headings if heading.title.casefold() != book_title.casefold()]
        titles = [title for title in titles if previous or is_numbered_title(title)]
        draft.title = _join_titles([*titles, draft.title])
        draft.paragraphs[:0] = [paragraph for heading in headings for paragraph in heading.paragraphs]
        joined.update(headings)
        headings = []
        previous = draft
    if previous:  # These are closing words, such as "The End".
        previous.paragraphs += [paragraph for heading in headings for paragraph in heading.paragraphs]
        joined.update(headings)
    return [draft for draft in drafts if draft not in joined]


def _join_titles(titles: list[str]) -> str:
    """Join titles with colons, and give each only once."""
    distinct = list({title.casefold(): title for title in titles if title}.values())
    return ": ".join([*(title.rstrip(".:;") for title in distinct[:-1]), *distinct[-1:]])


def _blocks(draft: _Draft) -> tuple[Block, ...]:
    """Return the blocks of all of a chapter's paragraphs."""
    return tuple(block for paragraph in draft.paragraphs for block in (*paragraph.opening, *paragraph.blocks))
