"""What a chapter's heading looks like, and which of a document's headings start chapters."""

from collections import Counter
from collections.abc import Iterator

import regex

from voxpool.projects.readers.document import Paragraph
from voxpool.text.blocks import Block, Span
from voxpool.text.normalize.english.numerals import ROMAN

_UNITS = (
    "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen(?:th)?"
    "|first|second|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|eleventh|twelfth|last|premier|primero|primo"
)
_RUSSIAN_ORDINAL = (
    "(?:(?:двадцать|тридцать|сорок|[а-я]{3,6}десят|девяносто) )?(?:третья|последняя"
    "|(?:перв|втор|четв[её]рт|пят|шест|седьм|восьм|девят|[а-я]{0,6}десят|[а-я]{2,10}дцат|сороков|девяност)ая)"
)
_TENS = "(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ieth)"
_NUMBER = rf"(?:\d{{1,4}}|{ROMAN}|(?i:(?:the )?(?:{_TENS}(?:[- ](?:{_UNITS}))?|{_UNITS})|{_RUSSIAN_ORDINAL}))\b"
_DIVISION = (
    "chapter|book|part|volume|act|canto|stave|letter|kapitel|teil|chapitre|livre|partie|cap[ií]tulo|capitolo|parte|libro"
    "|hoofdstuk|rozdział|kapitola|luku|bölüm|bab|chương|глава|часть|розділ|κεφάλαιο"
)
_HAN_NUMBER = r"[\d〇○零一二三四五六七八九十百千两兩廿卅]{1,8}"
# This is the part of a heading that numbers it. A title may follow, but not the rest of a sentence.
NUMBERED = regex.compile(
    rf"(?=\p{{Lu}})(?i:{_DIVISION}|chap\.)\s+{_NUMBER}(?=\s*$|\s*[.:—–-](?!\w*\d)|\s+[\p{{Lu}}\p{{Pi}}\"'])"
    rf"|\d{{1,3}}\. (?i:kapitel)\b|제\s*\d{{1,4}}\s*장(?!\S)"
    rf"|(?:第\s*{_HAN_NUMBER}\s*[章回卷部篇幕話话]|卷{_HAN_NUMBER})(?=$|[\s:：、.·][^。]*$|(?<=章)[^，。！？]{{1,20}}$)"
)
UNNUMBERED = regex.compile(
    r"(?i:prologue|epilogue|preface|foreword|introduction|afterword|conclusion|appendix)(?=\.?$|:| ?[—–-] ?\p{Lu})"
    r"|(?:[自原]?序[言章幕]?|楔\s*子|引子|前言|尾[声聲]|[后後][记記]|プロローグ|エピローグ)(?=$|\s[^。]*$)"
)
BARE_NUMBER = regex.compile(rf"(?:{ROMAN}|\d{{1,3}})(?=\.?$|\.\s+\p{{Lu}}\P{{Ll}}*$)")
LONGEST_HEADING = 100
_WITH_NUMERAL = regex.compile(
    rf"\s*(?:(?:(?P<abbreviation>(?i:chap\.))|(?i:{_DIVISION}|section|scene))\s+(?P<numeral>{ROMAN})\b"
    rf"|(?P<numeral>{ROMAN})(?=\.?\s*$|[.:] \p{{Lu}}(?!\.)| ?[—–]))(?<=[IVXLC])"
)
_OTHER_LETTER = regex.compile(r"[ABE-HJK]\.?")


def mark_chapters(paragraphs: list[Paragraph]) -> None:
    """Let the main and the numbered headings start chapters, each with its words as the title.

    If there are fewer than two headings, lines such as "Chapter 3" are first made into headings.
    """
    if sum(1 for paragraph in paragraphs if paragraph.level) < 2:
        _mark_typed_headings(paragraphs)
    headings = list(_headings(paragraphs))
    level = chapter_level([paragraph.level for paragraph, _ in headings])
    for paragraph, title in headings:
        if paragraph.level <= level or NUMBERED.match(title):  # In a book with parts, chapters are a level lower.
            paragraph.chapter_title = title


def _mark_typed_headings(paragraphs: list[Paragraph]) -> None:
    """Make headings of lines such as "Chapter 3", as a manuscript without styles has them. A list of them is none."""
    numbered = [NUMBERED.match(paragraph.text[:LONGEST_HEADING]) for paragraph in paragraphs]
    words = ["", *(found[0][:2].casefold() if found else "" for found in numbered), ""]
    for paragraph, before, word, after in zip(paragraphs, words, words[1:], words[2:], strict=False):
        is_listed = word in (before, after) or paragraph.target is not None
        if word and not is_listed and len(paragraph.text) <= LONGEST_HEADING:
            paragraph.level = paragraph.level or 2


def mark_unlisted_chapters(paragraphs: list[Paragraph]) -> None:
    """Let numbered headings start chapters, if there are more of them than the table of contents has started."""
    numbered = [
        paragraph
        for paragraph in paragraphs
        if (paragraph.level or paragraph.starts_file) and not paragraph.target and is_numbered_title(paragraph.text)
    ]
    num_listed = sum(1 for paragraph in paragraphs if paragraph.chapter_title is not None)
    if len(numbered) > num_listed:
        for paragraph in numbered:
            paragraph.chapter_title = paragraph.chapter_title or paragraph.text


def is_numbered_title(text: str) -> bool:
    """Tell whether a text is short, and numbers a chapter as "Chapter 3: Dusk" and "XIV" do."""
    return len(text) <= LONGEST_HEADING and bool(NUMBERED.match(text) or BARE_NUMBER.match(text))


def chapter_level(levels: list[int]) -> int:
    """Return the level down to which headings start chapters: the highest that occurs twice, or else the highest."""
    counts = Counter(levels)
    return min((level for level, count in counts.items() if count > 1), default=min(counts, default=0))


def document_title(paragraphs: list[Paragraph]) -> str:
    """Return the first heading if it stands above all the others, and is no numbered chapter's."""
    headings = list(_headings(paragraphs))
    if not headings:
        return ""
    first, title = headings[0]
    stands_above = all(paragraph.level > first.level for paragraph, _ in headings[1:])
    return title if stands_above and not NUMBERED.match(title) else ""


def mark_numerals(paragraphs: list[Paragraph]) -> None:
    """Have the Roman numeral that numbers a heading said as a number, and a "Chap." before it as "Chapter"."""
    headings = [paragraph for paragraph in paragraphs if paragraph.level and not paragraph.left_out]
    goes_by_letter = any(_OTHER_LETTER.fullmatch(paragraph.text) for paragraph in headings)  # As a dictionary does.
    for paragraph in headings:
        text = paragraph.blocks[0] if paragraph.blocks else None
        found = _WITH_NUMERAL.match(text) if isinstance(text, str) else None
        if not found:
            continue
        start, end = found.span("numeral")
        before = found.string[:start]
        # Such a letter is more often a part's name or someone's initial than a number.
        is_letter = found["numeral"] in ("C", "L") and len(headings) < 50
        if is_letter or (goes_by_letter and end - start == 1 and not before.strip()):
            continue
        words: list[Block] = [Span(found["abbreviation"], alias="Chapter"), " "] if found["abbreviation"] else [before]
        paragraph.blocks[:1] = [*words, Span(found["numeral"], say_as="cardinal"), found.string[end:]]


def _headings(paragraphs: list[Paragraph]) -> Iterator[tuple[Paragraph, str]]:
    """Give the first paragraph of each heading, and the words of all its lines."""
    lines: list[Paragraph] = []
    for paragraph in paragraphs:
        if lines and not (paragraph.level and paragraph.follows_line_break):
            yield lines[0], " ".join(line.text for line in lines)
            lines = []
        if paragraph.level:
            lines.append(paragraph)
    if lines:
        yield lines[0], " ".join(line.text for line in lines)
