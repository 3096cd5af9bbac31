"""What `read_book` does with any format: it joins files, chooses chapters and refuses other formats."""

from pathlib import Path

import pytest

from voxpool.errors import InvalidRequestError
from voxpool.projects.readers import read_book

BOOKS = Path(__file__).parents[2] / "data" / "books"


@pytest.mark.parametrize(
    ("text", "name"),
    [("1\r\n00:00:01,000 --> 00:00:02,000\r\nHi.", "a.txt"), ("WEBVTT\n\n", "a"), ("Hi.", "a.SRT")],
)
def test_subtitles_are_refused(read, text, name):
    with pytest.raises(InvalidRequestError, match=f"{name} is a subtitle file"):
        read(text, name)


@pytest.mark.parametrize(
    ("content", "name", "kind"),
    [
        ("<FictionBook><genre>sf</genre></FictionBook>", "a.FB2", "a .fb2 file"),
        (b"Ferry\0\0BOOKMOBI", "a.mobi", "a .mobi file"),
        ("\\chapter{Dawn} Go.", "a.tex", "a .tex file"),
        ("% Draft\r\n\\documentclass{book}", "a", "LaTeX"),
        ('[\n  {"text": "Go."}\n]', "a.txt", "JSON"),
        ('<?xml version="1.0"?><TEI><speaker>Ann</speaker></TEI>', "a", "XML"),
        ("<book><para>Go.</para></book>", "a.xml", "XML"),
        ("\ufeff{\\rtf1 Go.}", "a.rtf", "an RTF document"),
        (b"PK\x03\x04", "a.odt", "a document, .*"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_format_that_has_no_reader_is_refused(tmp_path, content, name, kind, encoding):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InvalidRequestError, match=f"{name} is {kind}, which cannot be read. Save it as EPUB"):
        read_book(tmp_path / name, encoding=encoding)


@pytest.mark.parametrize("root", ["speak", "html"])
def test_ssml_and_xhtml_are_read_from_an_xml_file(read, root):
    assert read(f'<?xml version="1.0"?>\n<!-- Draft -->\n<{root}>Go.</{root}>', "a.xml").chapters[0].text == "Go."


def test_several_files_are_one_book(tmp_path, heard):
    (tmp_path / "dawn.txt").write_text("---\ntitle: Days\n---\nGo.", encoding="utf-8")
    (tmp_path / "dusk.html").write_text("Stop.", encoding="utf-8")
    assert heard(read_book(tmp_path / "dawn.txt", tmp_path / "dusk.html")) == [("Days", "Go."), ("dusk", "Stop.")]


@pytest.mark.parametrize(
    ("chapters", "titles"), [("2-3", ["Dawn", "Bibliography"]), ("4, 1", ["Copyright", "Index"]), ([4], ["Index"])]
)
def test_chapters_can_be_chosen_by_number_even_if_they_are_left_out_by_default(chapters, titles):
    book = read_book(BOOKS / "back-matter.epub", chapters=chapters)
    assert [chapter.title for chapter in book.chapters] == titles
    assert [chapter.number for chapter in book.contents] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("chapters", "cause"), [("3-999999999", "no chapter 5"), ("0", "1 to 4"), ("3-1", "3-7,9"), ([], "No chapter")]
)
def test_a_bad_choice_of_chapters_is_refused(chapters, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read_book(BOOKS / "back-matter.epub", chapters=chapters)
