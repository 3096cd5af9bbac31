import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool.errors import InvalidRequestError
from voxpool.text.files import decode_text

ENGLISH = "“It’s a naïve café,” she said — and paid £5…\n"
FRENCH = "Où est l’été ? À côté de la fenêtre, le cœur déçu.\n"
GERMAN = "Größere Äpfel schmecken süß.\n"
CHINESE = "清晨的阳光照进了厨房，奶奶在煮粥。\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(ENGLISH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")],
        *[(CHINESE, name) for name in ("utf-8", "utf-16", "gb18030")],
        (FRENCH, "cp1252"),
        (GERMAN, "cp1252"),
        ("It’s fine.", "cp1252"),
        ("你好。", "gb18030"),
        ("", "utf-8"),
    ],
)
def test_common_encodings_give_the_same_text(text, encoding):
    assert decode_text(text.encode(encoding), "book.txt") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Утром солнце осветило маленькую кухню.", "cp1251"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy, řekl večer.", "cp1250"),
        ("Był piękny, słoneczny dzień.", "cp1250"),
        ("Bugün hava çok güzel, dışarı çıkalım mı?", "cp1254"),
        ("朝の光が小さな台所に差し込みました。", "shift_jis"),
        ("아침 햇살이 작은 부엌을 비추었습니다.", "euc_kr"),
        ("清晨的陽光照進了廚房，奶奶在煮粥。", "big5"),
        (FRENCH, "mac_roman"),
    ],
)
def test_other_encodings_are_refused_until_named(text, encoding):
    with pytest.raises(InvalidRequestError, match=r"book\.txt .*--encoding"):
        decode_text(text.encode(encoding), "book.txt")
    assert decode_text(text.encode(encoding), "book.txt", encoding) == text


@pytest.mark.parametrize(
    ("data", "encoding", "cause"),
    [
        (b"%PDF-1.7 and so on", None, "a PDF"),
        (b"PK\x03\x04", None, "EPUB"),
        (b"{\\rtf1\\ansi Hello}", None, "RTF"),
        (b"RIFF\x24\x01\0\0WAVEfmt \x10\0\0\0\x01\0", None, "binary"),
        (ENGLISH.encode("utf-16")[:-1], None, "not valid UTF-16"),
        ("Fine.\nIt’s bad.".encode().decode("cp1252").encode(), None, "garbled at line 2"),
        (FRENCH.encode() + FRENCH.encode("cp1252"), None, "--encoding"),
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
    st.text(st.characters(categories=["L", "N", "P", "Zs"])),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_text_survives_any_unicode_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "book.txt") == text
