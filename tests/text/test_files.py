from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool.errors import InvalidRequestError
from voxpool.text.files import decode_text

ENGLISH = "“It’s a naïve café,” she said — and paid £5…\n"
FRENCH = "Où est l’été ? À côté de la fenêtre, le cœur déçu.\n"
GERMAN = "Größere Äpfel schmecken süß.\n"
CHINESE = "清晨的阳光照进了厨房，奶奶在煮粥。\n"


def prose(language):
    rows = (Path(__file__).parents[1] / "data/speech/languages.tsv").read_text("utf-8").splitlines()
    return "\n".join(row.split("\t")[2] for row in rows if row.startswith(f"{language}\t"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(ENGLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
        *[(CHINESE, name) for name in ("utf-8", "utf-16", "gb18030")],
        (GERMAN, "cp1252"),
        *[(line, "cp1252") for line in ("It’s fine.", "“A café,” she said — and paid £5…", "Grüß Gott!")],
        *[(line, name) for line in (f"BMW: {GERMAN}", f"\x1b[1m{GERMAN}\x1b[0m\a") for name in ("utf-8", "cp1252")],
        ("你好。", "gb18030"),
        ("", "utf-8"),
        ('<meta charset="windows-1250">\n<p>Dvořák', "cp1250"),
        ('<meta charset="iso-8859-1">\n<p>Peña’s', "cp1252"),
        ("SÃO PAULO, «IRMÃ», HYVÄ… 2×½ Å²", "utf-8"),
    ],
)
def test_common_encodings_give_the_same_text(text, encoding):
    assert decode_text(text.encode(encoding), "book.txt") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (prose("fr"), "cp1252"),
        (prose("fr"), "mac_roman"),
        (prose("pl"), "cp1250"),
        (prose("pl"), "iso8859_2"),
        (prose("tr") + " Bugün hava çok güzel, dışarı çıkalım mı? Başka bir işimiz olmadığını düşünüyorum.", "cp1254"),
        (prose("ru") + " Моя семья живёт рядом. Приходите в пятницу!", "cp1251"),
        (prose("el"), "cp1253"),
        ("朝の光が小さな台所に差し込みました。", "shift_jis"),
        ("아침 햇살이 작은 부엌을 비추었습니다.", "euc_kr"),
        ("清晨的陽光照進了廚房，奶奶在煮粥。", "big5"),
    ],
)
def test_prose_shows_its_code_page_and_the_guess_is_told(text, encoding, caplog):
    assert decode_text(text.encode(encoding), "book.txt", encoding) == text
    assert decode_text(text.encode(), "book.txt") == text
    assert not caplog.text
    assert decode_text(text.encode(encoding), "book.txt") == text
    assert "Reading book.txt as" in caplog.text


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Dvořák", "cp1250"),
        ("Très bien.", "cp1252"),
        ("Ask Mr Peña what he thinks of the weather in the north of the country.", "cp1252"),
        ("Ask Mr Yıldız what he thinks of the weather in the north of the country.", "cp1254"),
        ("Jānis", "cp1257"),
        ("María y Ramón", "mac_roman"),
        ("Straße", "cp850"),
    ],
)
def test_a_code_page_that_is_in_doubt_is_refused_until_it_is_named(line, encoding):
    data = f"Hello.\r\n{line}".encode(encoding)
    with pytest.raises(InvalidRequestError, match=r"line 2: its encoding is unclear.*CSV UTF-8.*--encoding"):
        decode_text(data, "book.txt")
    assert decode_text(data, "book.txt", encoding) == f"Hello.\r\n{line}"


@pytest.mark.parametrize("line", ["It’s bad.", "Dvořák", "Michał", "María", "Çağla", "Привет", "Ελένη", "你好"])
def test_utf_8_that_a_spreadsheet_opened_as_western_and_saved_again_is_refused(line):
    with pytest.raises(InvalidRequestError, match="garbled at line 2"):
        decode_text(f"Fine.\n{line}".encode().decode("cp1252", "ignore").encode(), "jobs.csv")


@pytest.mark.parametrize(("end", "encoding"), [(GERMAN, "cp1252"), (CHINESE, "gb18030"), (ENGLISH, "utf-16-le")])
def test_a_long_book_is_recognised_by_its_last_line_and_loses_its_padding(end, encoding):
    book = "It was a plain day.\n" * 50_000 + end
    assert decode_text((book + "\x1a\0\0").encode(encoding), "book.txt") == book


@pytest.mark.parametrize(
    ("data", "encoding", "cause"),
    [
        (b"%PDF-1.7 and so on", None, "a PDF"),
        (b"PK\x03\x04", None, "ZIP"),
        (b"{\\rtf1\\ansi Hello}", None, "RTF"),
        (b"RIFF\x24\x01\0\0WAVEfmt \x10\0\0\0\x01\0", None, "binary"),
        (ENGLISH.encode("utf-16")[:-1], None, "not valid UTF-16"),
        (FRENCH.encode() + FRENCH.encode("cp1252"), None, "--encoding"),
        (CHINESE.encode() + b"\xe9 " + CHINESE.encode(), None, "not valid UTF-8 at byte 52"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\x81", None, "binary"),
        (b"Hello", "klingon", "no text encoding"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(data, encoding, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        decode_text(data, "book.txt", encoding)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"Some text "]), st.binary(max_size=60))
def test_any_bytes_give_valid_text_or_a_refusal(start, data):
    try:
        text = decode_text(start + data, "book.txt")
    except InvalidRequestError as error:
        assert "book.txt" in str(error)
    else:
        assert b"\0" not in text.encode()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    # Before a sign, these letters are UTF-8 that was garbled, which is refused.
    st.text(st.characters(categories=["L", "N", "P", "Zs"], exclude_characters="ÂÃÄÅÎÐÑÙ")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_text_survives_any_unicode_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "book.txt") == text
