"""Reading EPUBs: their order, their contents, their tags and their faults."""

import io
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.books import COVER, write_epub
from voxpool.errors import InvalidRequestError
from voxpool.projects import readers
from voxpool.projects.readers import read_book

BOOKS = Path(__file__).parents[2] / "data" / "books"


def epub(*arguments, **options):
    return write_epub(io.BytesIO(), *arguments, **options).getvalue()


DOCUMENTS = {
    "z one.xhtml": '<h1>One</h1><p>We left.</p><h2>Part <a id="b"/>Two</h2><p>We came</p>',
    "a.xhtml": '<p>back.</p><span epub:type="pagebreak"><a id="c"/>12</span><p>The end.</p>',
}


CONTENTS = {"z%20one.xhtml": "First", "z%20one.xhtml#b": "Second &amp; more", "A.xhtml#c": "Third", "no.xhtml": "Lost"}


@pytest.mark.parametrize("version", [2, 3])
def test_an_epub_is_read_in_spine_order_and_cut_where_its_contents_point(heard, monkeypatch, version):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(epub(DOCUMENTS, CONTENTS, version))))
    book = read_book("-")
    assert heard(book) == [
        ("First", "One|We left."),
        ("Second & more", "Part Two|We came|back."),
        ("Third", "The end."),
    ]
    assert (book.title, book.author, book.cover) == ("The Ferry", "Anonymous", COVER)


def test_an_epub_without_contents_is_cut_at_its_headings(read, heard):
    documents = {"a.xhtml": "<h2>Dawn</h2>We left.", "b.xhtml": "<h2>Dusk</h2>We came."}
    book = read(epub(documents, {}), "a.epub")
    assert heard(book) == [("Dawn", "Dawn|We left."), ("Dusk", "Dusk|We came.")]


def test_numbered_chapters_that_the_contents_leave_out_are_chapters_too(read):
    documents = {"a.xhtml": "Preface<p>Read on.", "b.xhtml": "Foreword<p>Do."}
    documents |= {f"{number}.xhtml": f"<p>Chapter {number}</p><p>We went on.</p>" for number in (1, 2, 3)}
    book = read(epub(documents, {"a.xhtml": "Preface", "b.xhtml": "Foreword"}), "a.epub")
    assert [chapter.title for chapter in book.chapters] == ["Preface", "Foreword", *(f"Chapter {n}" for n in (1, 2, 3))]


def encryption(algorithm):
    method = f'<EncryptionMethod xmlns="http://www.w3.org/2001/04/xmlenc#" Algorithm="{algorithm}"/>'
    return {"META-INF/encryption.xml": f"<encryption>{method}</encryption>"}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (encryption("http://www.w3.org/2001/04/xmlenc#aes128-cbc"), "a.epub is protected by DRM"),
        ({"OPS/text/a.xhtml": " " * (1 << 20)}, "a.epub unpacks to more than the limit of 1 MiB"),
        ({"OPS/book.opf": "<package"}, "a.epub is damaged"),
        ({"META-INF/container.xml": '<c><rootfile full-path="gone.opf"/></c>'}, "it lacks 'gone.opf'"),
    ],
)
def test_an_epub_that_cannot_be_read_is_refused_by_name(read, monkeypatch, extra, cause):
    monkeypatch.setattr(readers, "MAX_TEXT_BYTES", 1 << 20)
    data = epub(DOCUMENTS, CONTENTS, extra=extra)
    with pytest.raises(InvalidRequestError, match=cause):
        read(data, "a.epub")


def test_obfuscated_fonts_are_no_drm_and_half_a_download_is_damaged(read):
    data = epub(DOCUMENTS, CONTENTS, 3, encryption("http://www.idpf.org/2008/embedding"))
    assert len(read(data, "a.epub").chapters) == 3
    with pytest.raises(InvalidRequestError, match="damaged"):
        read(data[: len(data) // 2], "a.epub")


def test_an_epub_with_any_byte_changed_is_read_or_refused(read):
    whole, chance, refused = write_epub(io.BytesIO(), DOCUMENTS, CONTENTS).getvalue(), random.Random(1), 0
    for _ in range(200):
        (data := bytearray(whole))[chance.randrange(len(whole))] ^= chance.randrange(1, 256)
        try:
            assert read(bytes(data), "a.epub").chapters
        except InvalidRequestError:
            refused += 1
    assert 40 < refused < 200


DAWN_AND_DUSK = [("Dawn", "Dawn|The cart left early."), ("Dusk", "Dusk|It came home late.")]


@pytest.mark.parametrize(
    ("name", "chapters", "omissions"),
    [
        (
            "note-marks",
            [
                (
                    "Dawn",
                    "Dawn|The toll was doubled. Few paid it that year."
                    "|The bridge held. The ferry sank in eighteen twenty."
                    "|Salt was dear. Bread was not.",
                )
            ],
            ["footnotes", "the notes (chapter 2)"],
        ),
        (
            "drop-caps",
            [
                (
                    "One",
                    "Morning came slowly.|Rain fell all day.|Winter closed the pass.|Snow lay on the roof."
                    "|The mule would not move.|Nobody spoke.",
                )
            ],
            [],
        ),
        (
            "verse",
            [
                (
                    "Song",
                    "The carter rose before the sun and took The long white road that wanders to the sea, And sang.",
                )
            ],
            [],
        ),
        (
            "headings",
            [
                ("I: The Gate", "one|The Gate|It opened."),
                ("II", "two|It shut."),
                ("CHAP. IV.", "Chapter four.|It rusted."),
                ("X", "ten|It fell."),
            ],
            [],
        ),
        (
            "back-matter",
            DAWN_AND_DUSK[:1],
            ["the copyright page (chapter 1)", "the bibliography (chapter 3)", "the index (chapter 4)"],
        ),
        ("after-licence", DAWN_AND_DUSK, ["Project Gutenberg's header and licence"]),
        ("bare-ampersand", DAWN_AND_DUSK, []),
        ("missing-cover-page", DAWN_AND_DUSK, ["the page 'OPS/cover.xhtml', which is missing from the file"]),
        ("unflagged-names", [("", "你好。")], []),
    ],
)
def test_a_book_is_read_as_a_narrator_would_read_it(heard, name, chapters, omissions):
    book = read_book(BOOKS / f"{name}.epub")
    assert (heard(book, normalize=True), book.omissions) == (chapters, omissions)


def test_the_title_the_author_and_the_cover_are_found_however_a_book_names_them(read):
    assert read_book(BOOKS / "bare-ampersand.epub").title == "Salt & Rope"
    assert read_book(BOOKS / "translator.epub").author == "Ada Quill"
    assert read_book(BOOKS / "cover-by-name.epub").cover.startswith(b"\x89PNG")
    package = """<package><metadata><creator id="a">Ada</creator><creator id="b">Ben</creator>
    <meta refines="#b" property="role">trl</meta></metadata><manifest><item id="p" href="text/a.xhtml"/></manifest>
    <spine><itemref idref="p"/></spine><guide><reference type="cover" href="text/a.xhtml"/></guide></package>"""
    book = read(epub({"a.xhtml": '<img src="../c.png"/>Go.'}, {}, extra={"OPS/book.opf": package}), "a.epub")
    assert (book.author, book.cover) == ("Ada", COVER)
