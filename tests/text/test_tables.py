import csv
import io

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool import read_lexicon
from voxpool.errors import InvalidRequestError
from voxpool.text.tables import read_table


def read(text):
    return read_table(text, "jobs.csv", lambda cells: "text" in map(str.lower, cells), lambda column: column == "text")


@pytest.mark.parametrize(
    "text",
    [
        'id,text\na,"Hello, you"\nb,Bye\n',
        'My jobs,,\r\n,,\r\nid,text,\r\na,"Hello, you",\r\n\r\nid,text,\r\nb,Bye,\r\n',
        "sep=;\nid;text\na;Hello, you\nb;Bye",
        "id\ttext\ra\tHello, you\rb\t Bye \r",
        'id, text\na, "Hello, you"\nb, Bye\n',
        "```csv\nid|text\n---|---\na|Hello, you\nb|Bye\n```",
    ],
)
def test_a_table_gives_the_same_rows_however_it_was_saved(text):
    table = read(text)
    assert table.header == ["id", "text"]
    assert [(row.cells, row.fault) for row in table.rows] == [(["a", "Hello, you"], None), (["b", "Bye"], None)]


@pytest.mark.parametrize("delimiter", ",\t;|")
def test_a_quote_that_joins_rows_is_refused_with_its_line(delimiter):
    with pytest.raises(InvalidRequestError, match=r"jobs\.csv, line 2: a quote"):
        read('id,text\na,"Hello\nb,Middle\nc,Bye"\n'.replace(",", delimiter))


def test_a_tsv_file_of_one_column_is_not_cut_at_its_commas():
    [row] = read_table("text\nHello, you\n", "jobs.tsv", lambda cells: "text" in cells).rows
    assert (row.cells, row.fault) == (["Hello, you"], None)


def test_a_cell_may_have_several_lines():
    [row] = read('id,text\na,"Hello, you.\n\nIt costs 1,000, or more."\n').rows
    assert (row.cells, row.fault) == (["a", "Hello, you.\n\nIt costs 1,000, or more."], None)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("id,text,instructions\na,Hello, and welcome.", "run on"),
        ("id,text,instructions\na,At 5 p.m., we left.", "run on"),
        ("id,text,instructions\na,It costs 1,000 dollars.", "run on"),
        ("id, text, instructions\na, Hello, and welcome.", "run on"),
        ("text,voice\nHello, world", "run on"),
        ("text\nHello, world", "more cells"),
        ('id,text\na,"Hello', "quotes do not pair"),
    ],
)
def test_a_row_that_does_not_fit_has_a_fault_and_spoils_no_other(text, fault):
    bad, good = read(text + "\nText").rows
    assert bad.line == 2 and fault in bad.fault
    assert (good.line, good.cells, good.fault) == (3, ["Text"], None)


WORDS = ["Hello", "you", '"', ",", ", ", ";", " ", ".", "1,000", "|"]
cells = st.lists(st.sampled_from([*WORDS, "\t", "\n"]), max_size=6).map(lambda parts: f"w{''.join(parts)}".strip())
checks = settings(max_examples=300, derandomize=True, deadline=None)


def refusal_or_rows(text):
    try:
        return read(text).rows
    except InvalidRequestError as error:
        assert regex.match(r"jobs\.csv, line \d+:", str(error))
        return None


@checks
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",\t;|"))
def test_a_spreadsheet_s_rows_come_out_as_written_or_the_file_is_refused_with_its_line(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *rows])
    found = refusal_or_rows(file.getvalue())
    if found is None:
        assert any("\n" in cell and delimiter in cell for row in rows for cell in row)
    else:
        assert [(tuple(row.cells), row.fault) for row in found] == [(row, None) for row in rows]


@checks
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=6).map("".join), max_size=5), st.sampled_from(",\t;"))
def test_rows_typed_without_care_for_quotes_come_out_as_written_or_are_refused_with_their_line(texts, delimiter):
    def words(text):
        return regex.findall(r"\w+", text)

    found = refusal_or_rows(
        f"id{delimiter}text\n" + "".join(f"r{at}{delimiter}{text}\n" for at, text in enumerate(texts))
    )
    if found is not None:
        assert [row.line for row in found] == list(range(2, len(texts) + 2))
        for at, (row, text) in enumerate(zip(found, texts, strict=True)):
            assert row.fault or (row.cells[0], words("".join(row.cells[1:2]))) == (f"r{at}", words(text))


@checks
@given(
    st.lists(
        st.lists(st.sampled_from([*WORDS, "é", "ř", "ğ", "ñ", "ж"]), max_size=5).map("".join), min_size=1, max_size=4
    ),
    st.sampled_from(",\t;|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp1254", "mac_roman"]),
    st.sampled_from([[], [("word", "pronunciation")]]),
)
def test_a_saved_lexicon_comes_out_as_written_or_is_refused_with_its_line(
    tmp_path_factory, texts, delimiter, encoding, header
):
    texts = [text.encode(encoding, "ignore").decode(encoding) for text in texts]
    entries = {f"word{at}": " ".join(f"say{text}".split()) for at, text in enumerate(texts)}
    path = tmp_path_factory.getbasetemp() / "words.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([*header, *entries.items()])
    try:
        assert read_lexicon(path) == entries
    except InvalidRequestError as error:
        assert regex.search(r"words\.csv, line \d+: ", str(error))
        assert not header or not encoding.startswith("utf")
