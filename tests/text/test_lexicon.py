import pytest

from tests.support.reading import in_pieces
from voxpool.errors import InvalidRequestError
from voxpool.text.lexicon import Lexicon
from voxpool.text.lexicon_file import read_lexicon

LEXICON = {
    "SQL": "sequel",
    "SQL Server": "the server",
    "nginx": "engine x",
    "Yahoo! News": "the news",
    "C++": "see plus plus",
    "O’Neil": "{OW0 N IY1 L}",
    "1984": "the novel",
    "PIN": "pin",
    "Siobhan": "shiv awn",
    "Us": "oos",
    "重庆": "{chong2}庆",
    "user_id": "user eye dee",
    "M*A*S*H": "mash",
    "A*": "ay star",
}


@pytest.mark.parametrize("form", [str, in_pieces])
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("SQL Server and **SQL**'s MySQL or sql", "the server and sequel's MySQL or sql"),
        ("SIOBHAN'S US TRIP with Siobhan", "shiv awn'S US TRIP with shiv awn"),
        ("Nginx and NGINX but not nginxes", "engine x and engine x but not nginxes"),
        ("Read Yahoo! News in C++ with O'Neil.", "Read the news in see plus plus with {OW0 N IY1 L}."),
        ("1984 costs $1984.50", "the novel costs one thousand nine hundred and eighty four dollars and fifty cents"),
        ("Your PIN is 4821.", "Your pin is four eight two one."),
        ("A `user_id` for M*A*S*H", "A user eye dee for mash"),
        ("我在重庆用SQL。", "我在{chong2}庆用sequel。"),
        ('<sub alias="query">SQL</sub> {SQL}', "query {SQL}"),
    ],
)
def test_whole_words_are_replaced_longest_first_and_stay_written(read, written, spoken, form):
    [segment] = read(form(written), lexicon=LEXICON)
    assert segment.spoken == spoken
    assert segment.written == read(written)[0].written


@pytest.mark.parametrize("split", [True, False])
def test_a_lexicon_needs_no_normalisation(say, split):
    assert say("SQL 2", lexicon=LEXICON, normalize=False, split=split) == "sequel 2"


def test_a_request_s_lexicon_comes_before_the_server_s():
    both = Lexicon({"SQL": "squeal"}).over(Lexicon({"SQL": "sequel", "DB": "database"}))
    assert [edit.spoken for edit in both.find("SQL DB")] == ["squeal", "database"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lexicon": ["a", "b"]}, "must map"),
        ({"lexicon": {"a": 1}}, "strings"),
        ({"lexicon": {" ": "a"}}, "empty"),
        ({"lexicon": {"a": "b" * 201}}, "200 characters"),
        ({"lexicon": {"a": "\ud800"}}, "surrogate"),
        ({"language": "the usual"}, "such as 'de'"),
        ({"language": "cn"}, "use 'zh'"),
        ({"language": "JP"}, "use 'ja'"),
        ({"language": "xx-US"}, "such as 'de'"),
        ({"language": 7}, "such as 'de'"),
    ],
)
def test_bad_options_are_refused(say, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        say("Hello.", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "table",
    [
        'SQL,"ess, cue, el"\nZoë,zo ee\n',
        "SQL\tess, cue, el\r\n\r\n# a note\r\n Zoë \t zo ee\t\t\r\n",
        '```csv\n,SQL,"ess, cue, el"\n,Zoë,zo ee\n```\n',
        "Telaffuz;Kelime\ness, cue, el;SQL\nzo ee;Zoë",
        "Wort;Aussprache\nSQL;ess, cue, el\nZoë;zo ee",
        "| **Word** | **How to say it** |\n|---|---|\n| **SQL** | ess, cue, el |\n| `Zoë` | \x1b[32mzo ee\x1b[0m |",
        "sep=;\nSQL;ess, cue, el\n;\nZoë;zo ee",
        'My words\n\nNote,Pronunciation,Word\nold,"ess, cue, el",SQL\n,zo ee,Zoe\u0308\n',
    ],
)
def test_a_file_gives_the_same_lexicon_however_it_was_saved(tmp_path, table, encoding):
    (tmp_path / "words.csv").write_bytes(table.encode(encoding))
    assert read_lexicon(tmp_path / "words.csv") == {"SQL": "ess, cue, el", "Zoë": "zo ee"}


@pytest.mark.parametrize(
    ("word", "encoding", "is_read"),
    [
        *((word, "cp1252", True) for word in ("José", "McKay’s", "Müller–Lüdenscheidt")),
        *((word, "mac_roman", False) for word in ("Siobhán", "José", "Zoë")),
        *((word, "cp1250", False) for word in ("Wałęsa", "Dvořák", "Erdős")),
        *((word, "cp1254", False) for word in ("Erdoğan", "Işık")),
        ("Peña", "cp1252", False),
        ("Müller", "cp850", False),
    ],
)
def test_a_short_file_in_a_code_page_is_read_rightly_or_refused(tmp_path, word, encoding, is_read):
    (tmp_path / "words.csv").write_bytes(f"SQL,sequel\r\n{word},it\r\n".encode(encoding))
    if is_read:
        assert read_lexicon(tmp_path / "words.csv") == {"SQL": "sequel", word.replace("’", "'"): "it"}
    else:
        with pytest.raises(InvalidRequestError, match="line 2: its encoding is unclear"):
            read_lexicon(tmp_path / "words.csv")


def test_without_a_header_the_word_comes_first_whatever_the_text_holds(tmp_path, say):
    (tmp_path / "words.csv").write_text("SQL,sequel\n{name},Anna\n")
    assert say("The sequel is good.", lexicon=read_lexicon(tmp_path / "words.csv")) == "The sequel is good."


@pytest.mark.parametrize(
    ("row", "entry"), [("Lee, J|lee jay", {"Lee, J": "lee jay"}), ("SQL,ess; cue", {"SQL": "ess; cue"})]
)
def test_punctuation_in_a_single_entry_is_not_taken_for_the_delimiter(tmp_path, row, entry):
    (tmp_path / "words.csv").write_text(row)
    assert read_lexicon(tmp_path / "words.csv") == entry


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("a,b\nSQL,ess, cue", "line 2: it needs two columns"),
        ('a,b\nSQL,"sequel\nDB,database\n', "line 2: Its quotes do not pair"),
        ('a\tb\nSQL\t"sequel\nDB\tdatabase\n', "line 2: Its quotes do not pair"),
        ('a,b\nSQL,"sequel\nDB,database"\n', "line 2: a quote opens"),
        ("word,pronunciation,note\nSQL,ess, cue\n", "line 2: Its pronunciation seems to run on"),
        ("a,b\nSQL\n", "line 2: it needs two columns"),
        ("a,b\n\na,c\n", "line 3: 'a' is already said as 'b'"),
        ("a,b\n{HH ER0 M AY1 AH0 N IY0},Hermione\n", "line 2: Its columns seem to be swapped"),
        ("{chong2}庆,重庆\n", "line 1: Its columns seem to be swapped"),
        ("SQL,ess;cue\n", "line 1: either ';' or ',' may divide its columns"),
        ("GUI,gooey\nSQL,sequel\nword,pronunciation\nZoe,zo ee\n", "line 3: the header has rows above it"),
        pytest.param("a,b\n" * 30 + "word,pronunciation\n", "line 31: the header has rows above it", id="sorted"),
        ("a,b\n-ish,#NAME?\n", "line 2: It has the spreadsheet's error #NAME"),
        ("a,b\nErdo?an,air doh an\n", "line 2: It has .* in place of a letter"),
        ("??,chong ching\n", "line 1: It has .* in place of a letter"),
        ("word,pronunciation\n", "no entries"),
        ('{"SQL": "sequel", "DB": "database"}', "is JSON or XML"),
        (None, "Cannot read"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_its_line(tmp_path, table, cause):
    if table:
        (tmp_path / "words.csv").write_text(table)
    with pytest.raises(InvalidRequestError, match=cause):
        read_lexicon(tmp_path / "words.csv")
