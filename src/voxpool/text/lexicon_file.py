"""A lexicon from a table: the written word, then how it is said."""

import os
from pathlib import Path

import regex

from voxpool.errors import InvalidRequestError
from voxpool.text.characters import COLOUR_CODE
from voxpool.text.files import AS_A_TABLE, decode_text
from voxpool.text.lexicon import MAX_ENTRIES, checked_entry
from voxpool.text.tables import Row, find_formula_error, read_table

_MAX_BYTES = 1 << 24
# A header that was not recognised would become an entry, and change those words in the text.
_WRITTEN = regex.compile(
    r"(?i)(?:written|word|term|text|grapheme|phrase|name|original|from|spelling|find|source|input|key|abbreviation"
    r"|acronym|wort|begriff|mot|palabra|palavra|parola|woord|ord|słowo|слово|单词|词语?|詞語?|原文|単語|表記|단어"
    r"|slovo|kelime|sözcük|sana|kata|perkataan|salita|neno|từ|λέξη|(?:ال)?كلمة|מילה|शब्द|คำ)"
    r"s?(?:[ _]\w+)?(?: ?\(.*\))?:?"
)
_SPOKEN = regex.compile(
    r"(?i)(?:spoken|said|say|pronunciation|pronounced?|alias|phoneme|phonetic|reading|replace(?:ment)?|respelling|hint"
    r"|to|sounds|how to say|target|output|value|expansion|aussprache|prononciation|pronunciación|pron[uú]ncia|uitspraak"
    r"|ut+ale?|wymowa|произношение|发音|發音|读音|讀音|拼音|読み方?|発音|발음|udtale|výslovnost"
    r"|telaffuzu?|okunuşu?|ääntämys|pelafalan|pengucapan|sebutan|bigkas|matamshi|phát âm|cách đọc|προφορά|(?:ال)?نطق"
    r"|הגייה|उच्चारण|คำอ่าน)s?(?:[ _]\w+)?(?: ?\(.*\))?:?"
)
_PHONEMES = regex.compile(r"\{[A-Za-zü: ]+[0-5][\w: ]*\}")  # A pronunciation hint, with its stress or its tone.
# A spreadsheet saves "?" for each letter that its code page lacks. A web address may have one of its own.
_LOST_LETTER = regex.compile(r"^[^./]*\?\p{Ll}|^\?\?+$")
# A table that was copied from a page or from an LLM's answer may have its cells in bold.
_DECORATED = regex.compile(r"\*\*(.+)\*\*|`(.+)`|<(?:b|code|em|i|strong)>(.+)</\w+>(?:&nbsp;)?")


def read_lexicon(path: str | os.PathLike[str]) -> dict[str, str]:
    """Read a CSV or TSV file into the mapping that `lexicon` takes. A row that is unclear is refused with its line.

    A header, the columns beside the two that it names, and lines that open with "# " are skipped.
    """
    text = _read_text(Path(os.path.expanduser(path)))
    table = read_table(text, os.fspath(path), _is_header, prose_column=_is_spoken, comment="# ")
    if table.header:
        columns = _find_columns(table.header)
    else:  # A spreadsheet may have empty columns around the two.
        columns = sorted({column for row in table.rows for column, cell in enumerate(row.cells) if cell})

    entries: dict[str, str] = {}
    for row in table.rows:
        try:
            written, spoken = _read_entry(row, columns)
            if entries.setdefault(written, spoken) != spoken:
                raise InvalidRequestError(f"{written!r} is already said as {entries[written]!r}.")
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}, line {row.line}: {error}") from None
    if not entries:
        raise InvalidRequestError(f"The lexicon {path} has no entries.")
    if len(entries) > MAX_ENTRIES:
        raise InvalidRequestError(f"The lexicon {path} has {len(entries)} entries; the limit is {MAX_ENTRIES}.")
    return entries


def _read_text(path: Path) -> str:
    """Return a lexicon file's text without colour codes, or refuse a file that is too large, garbled or no table."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"Cannot read the lexicon {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise InvalidRequestError(f"The lexicon {path} is larger than the limit of {_MAX_BYTES >> 20} MiB.")
    text = decode_text(data, str(path), save_as=AS_A_TABLE)
    if regex.match(r'\s*(?:[{\[]\s*["{]|<\?xml|<lexicon)', text):
        raise InvalidRequestError(f"The lexicon {path} is JSON or XML. Save it as a CSV file of two columns.")
    return str(COLOUR_CODE.sub("", text))


def _is_spoken(name: str) -> bool:
    """Tell whether a column's name says that it holds pronunciations."""
    return _SPOKEN.fullmatch(_undecorated(name)) is not None


def _is_header(cells: list[str]) -> bool:
    """Tell whether a row names both the column of written words and that of spoken ones."""
    return len(_find_columns(cells)) == 2


def _find_columns(header: list[str]) -> list[int]:
    """Return the column that a header names for the written word and then that for the spoken one, if it has them."""
    written = [column for column, name in enumerate(header) if _WRITTEN.fullmatch(_undecorated(name))]
    spoken = [column for column, name in enumerate(header) if _is_spoken(name) and column not in written[:1]]
    return written[:1] + spoken[:1]


def _read_entry(row: Row, columns: list[int]) -> tuple[str, str]:
    """Return a row's written and spoken words without their Markdown, or refuse a row that seems mistyped."""
    if row.fault:
        raise InvalidRequestError(row.fault)
    cells = [row.cells[column] for column in columns if column < len(row.cells)]
    if len(cells) != 2:
        raise InvalidRequestError(
            f"it needs two columns, the word and how it is said, and has {len(cells)}. "
            "Put quotes around a cell that holds a comma."
        )
    # No entry has a line break, and none opens a quote that it does not close, so the file's quotes are astray.
    if any("\n" in cell or (cell.startswith('"') and cell.count('"') == 1) for cell in cells):
        raise InvalidRequestError('Its quotes do not pair up. Write a quote inside a cell as "".')
    formula_error = find_formula_error(cells)
    if formula_error:
        raise InvalidRequestError(formula_error)
    if any(map(_LOST_LETTER.search, cells)):
        raise InvalidRequestError('It has "?" in place of a letter. Type it again, and save the file as "CSV UTF-8".')
    written, spoken = map(_undecorated, cells)
    if _PHONEMES.search(written):
        raise InvalidRequestError("Its columns seem to be swapped. The word comes first, and then how it is said.")
    return checked_entry(written, spoken)


def _undecorated(cell: str) -> str:
    """Return a cell without the Markdown or the HTML around it."""
    found = _DECORATED.fullmatch(cell)
    return str(found[found.lastindex]) if found else cell
