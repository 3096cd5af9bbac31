"""Finding the front and back matter that no markup names."""

import pytest

STORY = "<h2>Dawn</h2><p>The cart left early.</p>"


@pytest.mark.parametrize(
    ("markup", "left_out"),
    [
        ("<h2>Index</h2><p>carts, 12</p><h3>B</h3><p>bridges, 4, 9</p>", "the index"),
        ("<h2>Notes</h2><p>1. See the ledger.</p>", "the notes"),
        ("<div><p>Transcriber's note:</p><p>Spelling was kept.</p></div>", "the transcriber's note"),
        ("<h3>Original Transcriber’s Notes:</h3><p>Spelling was kept.<p>So were commas.", "the transcriber's note"),
        ('<h2>Footnotes:</h2><p>1 (<a href="#a">return</a>)<br>A cart.<p>2<br>A mule.<br>Or an ass.', "the notes"),
        ("<h2>Copyright</h2><p>This book is in the public domain.</p>", "the copyright page"),
        ("<h2>Index</h2><p>She raised her index finger.</p>", None),
        ("<h2>Notes</h2><p>He played them one by one.</p>", None),
        ("<h2>Contents</h2><p>The box held a ring and nothing else.</p>", None),
        ("<p>目录</p><p>他看了很久。</p><p>天黑了。</p>", None),
    ],
)
def test_a_part_that_no_markup_names_is_left_out_only_if_it_looks_the_part(read, markup, left_out):
    book = read(STORY + markup + STORY, "a.html")
    assert [chapter.left_out for chapter in book.contents if chapter.left_out] == ([left_out] if left_out else [])
    if left_out:
        assert [chapter.text for chapter in book.chapters] == ["Dawn\nThe cart left early."] * 2


def test_markdowns_table_of_contents_ends_at_a_lesser_heading(read):
    book = read("## Contents\n- Dawn\n- Dusk\n### Dedication\nFor Ada\n## Dawn\nGo.\n## Dusk\nStop.")
    assert [chapter.text for chapter in book.chapters] == ["Dedication\nFor Ada", "Dawn\nGo.", "Dusk\nStop."]
    assert book.omissions == ["the table of contents (chapter 1)"]


def test_a_chapter_called_notes_that_opens_with_a_subheading_keeps_its_title(read, heard):
    book = read("<h1>Dawn</h1><p>We left.</p><h1>Notes</h1><h2>Monday</h2><p>We came.</p>", "a.html")
    assert (heard(book), book.omissions) == ([("Dawn", "Dawn|We left."), ("Notes", "Notes|Monday|We came.")], [])


LINKS = ['<a href="#1">Dawn</a>', '<a href="#2">He came to see the place.</a>', '<a href="#3">Dusk</a>']


CHAPTERS = "".join(f'<h2 id="{number}">Part {number}</h2><p>We went on.</p>' for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("markup", "is_left_out"),
    [
        ("<ul><li>{}<li>{}<li>{}</ul>".format(*LINKS), True),
        ("<p>CONTENTS<p>{}<p>{}<p>The Second Day<p>{}".format(*LINKS), True),
        ("<table>" + "".join(f'<tr><td>Dawn and dusk<td><a href="#{n}">{n}</a>' for n in (1, 2, 3)) + "</table>", True),
        ("<p>See also:<ul><li>{2}<li>{0}<li>{1}</ul>".format(*LINKS), False),
        (
            "".join(
                f"<p>The road is told of in {link}, and once more, at greater length, in a book." for link in LINKS
            ),
            False,
        ),
    ],
)
def test_links_to_the_chapters_are_contents_unless_they_are_cross_references(read, markup, is_left_out):
    book = read(markup + CHAPTERS, "a.html")
    assert book.omissions == (["the table of contents (chapter 1)"] if is_left_out else [])
    assert ("Dawn" in "".join(chapter.text for chapter in book.chapters)) != is_left_out
    assert [chapter.text for chapter in book.chapters[-3:]] == [f"Part {n}\nWe went on." for n in (1, 2, 3)]
