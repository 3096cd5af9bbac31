"""Reading the rows of a jobs file: JSON Lines, or a table with a header. A bad row spoils no other."""

import difflib
import functools
import io
import json
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from voxpool.errors import InvalidRequestError
from voxpool.projects.batch.jobs import Job
from voxpool.projects.source import read_text
from voxpool.text import tables
from voxpool.text.files import AS_A_TABLE

logger = logging.getLogger("voxpool.projects")

_ALIASES = {"input": "text", "target_text": "text", "response_format": "format"}
# These look like no column of ours, but whoever writes one expects it to have an effect.
_MISNOMERS = {
    "lora": "lora_name",
    "adapter": "lora_name",
    "style": "instructions",
    "lang": "language",
    "speaker": "voice",
}
_LIKENESS = 0.8  # Of a misspelt column to the right one, from 0 to 1.
_PROSE = ("text", "instructions", "ref_text")
_DECIMALS = {name for name, field in Job.model_fields.items() if field.annotation in (float, float | None)}
_MAPPINGS = {"lexicon", "speakers"}
_COLUMNS_SHOWN = 20


@dataclass(frozen=True)
class Row:
    """What a row asks for, as it was written, or else why it cannot be read."""

    number: int  # Of its first line in the file.
    fields: dict[str, Any]
    fault: str | None = None


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """Read a jobs file, or standard input for "-".

    A bad row gets a `fault`, and a bad header or an empty file is refused. Columns that are not options are dropped,
    with a warning.
    """
    text, name = read_text(path, encoding, AS_A_TABLE)
    if name.lower().endswith((".jsonl", ".ndjson", ".json")) or text.lstrip().startswith("{"):
        rows = _read_json_lines(text, name)
    else:
        rows = _read_table(text, name)
    if not rows:
        raise InvalidRequestError(f"{name} has no jobs.")
    _drop_unknown_columns(rows)
    return rows


def make_rows(jobs: Iterable[Mapping[str, Any] | str]) -> list[Row]:
    """Make rows of a program's own jobs, as `read_rows` does of a file. A string is a row that has only a text."""
    if isinstance(jobs, Mapping):  # Its keys would be spoken.
        raise InvalidRequestError('jobs must be a list, as in [{"id": "hello", "text": "Hello."}], not one mapping.')
    rows = [_object_row(number, {"text": job} if isinstance(job, str) else job) for number, job in enumerate(jobs, 1)]
    if not rows:
        raise InvalidRequestError("There are no jobs.")
    _drop_unknown_columns(rows)
    return rows


def _read_json_lines(text: str, name: str) -> list[Row]:
    """Read one object from each line that is not blank."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        raise InvalidRequestError(f"{name} is one JSON list. Write one object a line, as `jq -c '.[]'` does.")
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            content = json.loads(line.strip().lstrip("\ufeff").removesuffix(","), strict=False)
        except (ValueError, RecursionError) as error:
            rows.append(Row(number, {}, f"It is not JSON: {getattr(error, 'msg', error)}."))
        else:
            rows.append(_object_row(number, content))
    return rows


def _object_row(number: int, content: object) -> Row:
    """Make a row of a mapping. An empty value counts as none, and so does NaN, which is pandas' empty cell."""
    if not isinstance(content, Mapping):
        return Row(number, {}, 'It must be an object, as in {"text": "Hello."}.')
    given = [(_column_name(str(key)), value) for key, value in content.items() if not _is_empty(value)]
    return Row(number, dict(given), _find_bad_column([column for column, _ in given]))


def _is_empty(value: object) -> bool:
    """True for None, for an empty string and for NaN."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _read_table(text: str, name: str) -> list[Row]:
    """Read the rows under the header that has a column named text."""
    table = tables.read_table(
        text,
        name,
        is_header=lambda cells: "text" in map(_column_name, cells),
        prose_column=lambda column: _column_name(column) in _PROSE,
    )
    if table.header is None:
        raise InvalidRequestError(f"{name} needs a header row with a column named text.")
    columns = [_column_name(cell) for cell in table.header]
    fault = _find_bad_column([column for column in columns if column])
    if fault:
        raise InvalidRequestError(f"{name}: {fault}")
    return [_table_row(row, columns) for row in table.rows]


def _table_row(row: tables.Row, columns: list[str]) -> Row:
    """Name a row's cells, and read the numbers and the mappings among them as spreadsheets write them."""
    fields: dict[str, Any] = {column: cell for column, cell in zip(columns, row.cells, strict=False) if column and cell}
    fault = row.fault or tables.find_formula_error(fields[column] for column in fields if column in Job.model_fields)
    if fault:
        return Row(row.line, fields, fault)
    for column in fields.keys() & _DECIMALS:
        fields[column] = regex.sub(r",(?=\d\d?$)", ".", fields[column]).replace("−", "-")
    for column in sorted(fields.keys() & _MAPPINGS):
        try:
            fields[column] = json.loads(fields[column])
        except (ValueError, RecursionError):
            return Row(row.line, fields, f"Its {column} must be a JSON object.")
    return Row(row.line, fields)


def _column_name(heading: str) -> str:
    """Return the field that a heading stands for, such as sample_rate for "Sample rate"."""
    name: str = regex.sub(r"[\s-]+", "_", heading.strip().lower())
    return _ALIASES.get(name, name)


def _find_bad_column(columns: list[str]) -> str | None:
    """Describe the first column that is there twice, or that was surely meant as one of ours."""
    seen = set()
    for column in columns:
        if column in seen:
            return f"It has two columns named {column}."
        seen.add(column)
        meant = _column_meant(column[:80])
        if meant:
            return f"There is no column {column!r}. Did you mean {meant!r}? If it is a column of your own, rename it."
    return None


@functools.lru_cache(1024)
def _column_meant(column: str) -> str | None:
    """Return the column of which this one is a misspelling, if it is one."""
    if column in Job.model_fields:
        return None
    close = difflib.get_close_matches(column, Job.model_fields, 1, _LIKENESS)
    return _MISNOMERS.get(column) or next(iter(close), None)


def _drop_unknown_columns(rows: list[Row]) -> None:
    """Drop the columns that are the user's own, such as notes, and name them once."""
    unknown = sorted({column for row in rows if not row.fault for column in row.fields} - Job.model_fields.keys())
    if unknown:
        shown = ", ".join(map(repr, unknown[:_COLUMNS_SHOWN]))
        logger.warning("These columns are not options, and are ignored: %s.", shown)
    for row in rows:
        for column in row.fields.keys() - Job.model_fields.keys():
            del row.fields[column]
