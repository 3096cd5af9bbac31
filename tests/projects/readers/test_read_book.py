"""What `read_book` does with any format: it joins files, chooses chapters and refuses subtitles."""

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
