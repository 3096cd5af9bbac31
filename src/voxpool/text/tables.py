"""Tables as people and spreadsheets save them: CSV, TSV and their relatives.

Python's `csv` reads the cells. This module finds the delimiter and the header, and notices the mistakes of typing that
`csv` would turn into wrong rows without a word.
"""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import regex

from voxpool.errors import InvalidRequestError
from voxpool.text.characters import is_finished

_DELIMITERS = "\t|;,"
_SELDOM_QUOTED = "\t|"  # In tables with these delimiters, a quote that pairs with no other is part of the text.
_MAX_TITLE_ROWS = 20  # So many rows may stand above a header.
_SAMPLE_ROWS = 200  # So many rows decide the delimiter of a table that has no header.
_NO_DATA = regex.compile(r"(?:sep=.?|```\w*|[|\s]*:?-{3,}[-:|\s]*)\s*")  # Excel's hint, and Markdown's fence and rule.
_FORMULA_ERROR = regex.compile(r"#N/A|#[¡¿]?[\p{Lu}/0]+[!?]")


@dataclass(frozen=True)
class Row:
    """A row of a table. If it has a `fault`, its cells are not what its writer meant."""

    line: int  # The number of its first line in the file.
    cells: list[str]
    fault: str | None = None  # A sentence for the user.


@dataclass(frozen=True)
class Table:
    """The cells of a table's header, if it has one, and the rows below that."""

    header: list[str] | None
    rows: list[Row]


def read_table(
    text: str,
    name: str,
    is_header: Callable[[list[str]], bool],
    prose_column: Callable[[str], bool] = lambda _: False,
    comment: str | None = None,
) -> Table:
    """Read a table, without its blank rows, its title, repeats of its header, and lines that open with `comment`.

    `is_header` is given the cells of each of the first rows. `prose_column` says, by a column's name, whether its cells
    may hold commas, which a person may have forgotten to quote. A row that seems mistyped is given with a `fault`.
    The whole table is refused, under its `name`, if a stray quote seems to join several rows, if the header is among
    the rows, or if the delimiter is unclear. This may raise `csv`'s limit on a field's size, for the whole process.
    """
    lines = io.StringIO(text, newline=None).readlines()
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    readers = [_Reader(lines, delimiter, comment) for delimiter in _DELIMITERS]

    headers = {reader: reader.find_header(is_header) for reader in readers}
    found = [(reader, header) for reader, header in headers.items() if header]
    if not found:
        rows = list(_choose_reader(readers, name).checked_rows(name, 0))
        for row in rows:
            if is_header(row.cells):
                raise _header_among_rows(name, row)
        return Table(None, rows)

    # A header of one column shows no delimiter, so the file's name decides.
    usual = "\t" if name.lower().endswith((".tsv", ".tab")) else ","
    reader, header = max(found, key=lambda pair: (len(pair[1].cells), pair[0].delimiter == usual))
    if reader.has_row_just_above(header):
        raise _header_among_rows(name, header)
    rows = []
    for row in reader.checked_rows(name, header.line):
        repeats_header = len(header.cells) > 1 and row.cells == header.cells
        if not repeats_header:
            rows.append(replace(row, fault=row.fault or reader.find_misfit(row, header, prose_column)))
    return Table(header.cells, rows)


def find_formula_error(cells: Iterable[str]) -> str | None:
    """Describe the first cell that holds a spreadsheet's error, such as #NAME?, in place of what was typed."""
    error = next(filter(_FORMULA_ERROR.fullmatch, cells), None)
    return error and f"It has the spreadsheet's error {error} in place of a value."


def _header_among_rows(name: str, header: Row) -> InvalidRequestError:
    """Return the error for a header that was sorted with its rows. Those above it must not pass for a title."""
    return InvalidRequestError(
        f"{name}, line {header.line}: the header has rows above it. "
        "Move it to the top, or leave an empty row between a title and the header."
    )


def _choose_reader(readers: list["_Reader"], name: str) -> "_Reader":
    """Return the reader whose delimiter divides the most rows, or refuse a table that two divide equally well."""
    counts = {reader: reader.count_divided_rows() for reader in readers}
    best, second, *_ = sorted(readers, key=counts.__getitem__, reverse=True)
    if best.delimiter != "\t" and any(counts[best]) and counts[best] == counts[second]:  # No cell holds a tab.
        raise InvalidRequestError(
            f"{name}, line 1: either {best.delimiter!r} or {second.delimiter!r} may divide its columns. Add a header."
        )
    return best


class _Reader:
    """Reads the lines of a file on the assumption that they use one particular delimiter."""

    def __init__(self, lines: list[str], delimiter: str, comment: str | None) -> None:
        self.delimiter = delimiter
        self._lines = lines
        self._comment = comment
        # In prose, a comma or a semicolon is followed by a space, or stands between the thousands of a number.
        # After an id such as "row7" at a line's start, it is a delimiter whatever follows.
        not_prose = "" if delimiter in _SELDOM_QUOTED else r"(?:(?<=\n[\w-]*\d.)|(?!\s|(?<=\d,)\d{3}\b))"
        self._between_cells = regex.compile(regex.escape(delimiter) + not_prose)

    def find_header(self, is_header: Callable[[list[str]], bool]) -> Row | None:
        """Return the first row that is a header, if there is one near the top."""
        first_rows = itertools.islice(self._rows(0), _MAX_TITLE_ROWS + 1)
        return next((row for row, _ in first_rows if is_header(row.cells)), None)

    def has_row_just_above(self, header: Row) -> bool:
        """Tell whether what stands directly above a header has cells enough to be one of its rows."""
        above = [row for row, _ in itertools.takewhile(lambda pair: pair[0].line < header.line, self._rows(0))]
        if not above or not self._lines[header.line - 2].strip(f"{self.delimiter} \n"):
            return False
        return sum(map(bool, above[-1].cells)) >= min(2, len(header.cells))

    def count_divided_rows(self) -> tuple[int, int]:
        """Count how many of the first rows this delimiter divides, and in how many it does not look like prose."""
        rows = [row for row, _ in itertools.islice(self._rows(0), _SAMPLE_ROWS) if len(row.cells) > 1]
        return len(rows), sum(1 for row in rows if self._between_cells.search(self._lines[row.line - 1]))

    def checked_rows(self, name: str, start: int) -> Iterator[Row]:
        """Give the rows after line `start`, and refuse the table at a cell that seems to have swallowed other rows."""
        is_spaced = start > 0 and f"{self.delimiter} " in self._lines[start - 1]
        for row, raw_cells in self._rows(start):
            if any("\n" in cell and self._holds_rows(cell, is_spaced) for cell in raw_cells):
                raise InvalidRequestError(
                    f"{name}, line {row.line}: a quote opens a cell that runs on over the following rows. "
                    'Close it, or put the whole cell in quotes and write each quote inside it as "".'
                )
            yield row

    def _holds_rows(self, cell: str, is_spaced: bool) -> bool:
        """Tell whether a cell of several lines has as many delimiters as its lines would have if they were rows."""
        num_breaks = len(regex.findall(r"\n\s*", cell))
        if is_spaced:
            return cell.count(self.delimiter) >= num_breaks
        return len(self._between_cells.findall(cell)) >= num_breaks

    def find_misfit(self, row: Row, header: Row, prose_column: Callable[[str], bool]) -> str | None:
        """Say how a row does not fit its header, if it does not."""
        advice = f"Put quotes around a text that holds {self.delimiter!r}."
        if len(row.cells) > len(header.cells):
            return f"It has more cells than the header. {advice}"
        neighbours = zip(itertools.pairwise(header.cells), itertools.pairwise(row.cells), strict=False)
        for (column, next_column), (cell, following) in neighbours:
            if not (cell and following and prose_column(column)):
                continue
            if not next_column or self._is_cut_prose(cell, following, row, header):
                return f"Its {column} seems to run on into the next column, at {following[:40]!r}. {advice}"
        return None

    def _is_cut_prose(self, cell: str, following: str, row: Row, header: Row) -> bool:
        """Tell whether two cells of a row are really one text, which holds the delimiter and lacks its quotes."""
        if self.delimiter in _SELDOM_QUOTED:
            return False
        line = self._lines[row.line - 1]
        if f"{cell}{self.delimiter}{following}" in line:
            in_number = regex.search(r"\d,\d{3}\b", f"{cell[-1]}{self.delimiter}{following}")
            return bool(in_number and in_number.start() == 0)
        if f"{cell}{self.delimiter} {following}" not in line:  # One of the two is quoted.
            return False
        if f"{self.delimiter} " in self._lines[header.line - 1]:
            return is_finished(following) and not is_finished(cell)
        # The header has no space after its delimiters, so a space is a sign of prose, unless the whole row is spaced.
        return bool(self._between_cells.search(line.rstrip())) or not is_finished(cell)

    def _rows(self, start: int) -> Iterator[tuple[Row, list[str]]]:
        """Give each row after line `start` that holds anything, and its cells as they were before they were trimmed.

        Empty cells at a row's end are dropped. Comments, Excel's `sep=` line and Markdown's rules and fences are
        skipped.
        """
        while start < len(self._lines):
            line = self._lines[start]
            if _NO_DATA.fullmatch(line) or (self._comment and line.lstrip(' "').startswith(self._comment)):
                start += 1
                continue
            raw_cells, num_lines = self._read_cells(start)
            if raw_cells is None:
                yield Row(start + 1, [], 'Its quotes do not pair up. Write a quote inside a cell as "".'), []
            else:
                cells = [cell.strip() for cell in raw_cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(start + 1, cells), raw_cells
            start += num_lines

    def _read_cells(self, start: int) -> tuple[list[str] | None, int]:
        """Return the cells after line `start`, or None if a quote spoils that line, and how many lines they take."""
        lines = map(self._lines.__getitem__, range(start, len(self._lines)))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            if self.delimiter in _SELDOM_QUOTED:
                return self._lines[start].rstrip().split(self.delimiter), 1
            return None, 1
