import asyncio
import io
import random
import sys
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
import regex

from tests.support.books import COVER, paragraph, write_docx, write_epub
from tests.support.reading import read_all
from voxpool.errors import InvalidRequestError
from voxpool.projects import readers
from voxpool.projects.readers import read_book
from voxpool.text.normalize.normalizer import Normalizer

BOOKS = Path(__file__).parents[1] / "data" / "books"


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_book(tmp_path / name)

    return read


@pytest.fixture(scope="module")
def heard():
    """`heard(book)` is each chapter's title, and its spoken segments with a bar between them."""
    loop, normalizer = asyncio.new_event_loop(), Normalizer()

    def heard(book, **options):
        segments = loop.run_until_complete(read_all(book, normalizer, **{"normalize": False, **options}))
        chapters = groupby(segments, lambda segment: segment.chapter)
        return [(book.chapters[index].title, "|".join(one.spoken for one in own)) for index, own in chapters]

    yield heard
    loop.run_until_complete(normalizer.stop())
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()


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


@pytest.mark.parametrize(
    ("markup", "spoken"),
    [
        ('<p>A wo<span class="pagenum">[Pg 3]</span>rd\nwraps.<p hidden>No.<p>Yes.', "A word wraps.|Yes."),
        (
            '<div epub:type="pagebreak">All of this page is inside its break.</div>',
            "All of this page is inside its break.",
        ),
        ('It is so<a role="doc-noteref">1</a>.<aside epub:type="footnote"><p>A note.</aside>', "It is so."),
        ('So<sup><a href="#n">2</a></sup> and<a href="n.html#n">[3]</a> see <a href="#c">two</a>.', "So and see two."),
        ("<ruby>汉<rp>(<rt>hàn<rp>)</ruby>字\n很好。<ruby>東京<rt>とうきょう</rt></ruby>", "汉字很好。とうきょう"),
        ('<img alt="O"/>nce <img alt="A cat"> &lt;b&gt; is&nbsp;<s>b</s>old &amp;amp;.', "Once <b> is bold &amp;."),
        ('<![x]><script>a<b</script><svg><title>No</title></svg><i style="display: none">No</i>Yes.', "Yes."),
        ("<p hidden>Secret<main><p>The book.</main>", "The book."),
        ('<table><tr><td style="display:none">Secret<td>Cell two.', "Cell two."),
        (
            "<p>5 m<sup>2</sup> on the 4<sup>th</sup>, 10<sup>3</sup> in 1820<sup>7</sup>",
            "5 m² on the 4th, 10³ in 1820",
        ),
        ('<table><tr><td>Mr. Lee </td>\n<td><a href="#a">5</a></td><td><button>Go</button>', "Mr. Lee, 5, Go"),
        ('<table><tr><td epub:type="z3998:persona">Ada</td><td>Who is there?', "Ada|Who is there?"),
        ("<p>Milk<br>Eggs<br>Brown bread</p>", "Milk|Eggs|Brown bread"),
        ('<div class="poem"><div>Who rose and took</div><div>The road.</div></div>', "Who rose and took The road."),
        ("<pre>One\n\nTwo</pre>", "One|Two"),
        ("<div>" * 3000 + "Deep." + "</b>" * 3000, "Deep."),
    ],
    ids=lambda value: value[:30],
)
def test_html_is_read_as_it_would_be_read_aloud(read, heard, markup, spoken):
    assert heard(read(markup, "a.xhtml")) == [("", spoken)]


def test_an_epub_with_any_byte_changed_is_read_or_refused(read):
    whole, chance, refused = write_epub(io.BytesIO(), DOCUMENTS, CONTENTS).getvalue(), random.Random(1), 0
    for _ in range(200):
        (data := bytearray(whole))[chance.randrange(len(whole))] ^= chance.randrange(1, 256)
        try:
            assert read(bytes(data), "a.epub").chapters
        except InvalidRequestError:
            refused += 1
    assert 40 < refused < 200


def test_html_is_known_by_its_content_and_cut_at_its_headings(read, heard):
    page = "<h1>Days</h1><h2>Contents</h2>Dawn<h2>Dawn</h2>Go.<h3>Later</h3>Stop.<h2>Dusk<br>falls</h2>Go."
    book = read(f"<!DOCTYPE html>{page}")
    assert heard(book) == [("Dawn", "Days|Dawn|Go.|Later|Stop."), ("Dusk falls", "Dusk|falls|Go.")]
    assert (book.title, book.omissions) == ("Days", ["the table of contents (chapter 1)"])


GUTENBERG = """The Project Gutenberg eBook of The Ferry

Title: The Ferry

Author: Anonymous

*** START OF THE PROJECT GUTENBERG EBOOK THE
FERRY ***

Produced by volunteers

[Illustration]

Contents

 CHAPTER I.    Dawn
 CHAPTER II.   Noon
 CHAPTER III.  Dusk


CHAPTER I.
Dawn

We left, as it is told in
Chapter II. Nobody waved.

[Illustration: The boat,
seen [1] from above.]

CHAPTER II.

NOON

Part one of the day was over.

CHAPTER III.

"Home!"

End of the Project Gutenberg EBook of The Ferry

*** END OF THE PROJECT GUTENBERG EBOOK THE FERRY ***

Section 1. General Terms of Use
"""


def test_of_a_gutenberg_text_only_the_book_is_read(read, heard):
    book = read(GUTENBERG.replace("\n", "\r\n"))
    assert [(title, text.replace("|", " ")) for title, text in heard(book, language="en")] == [
        ("CHAPTER I. Dawn", "CHAPTER one. Dawn We left, as it is told in Chapter II. Nobody waved."),
        ("CHAPTER II. NOON", "CHAPTER two. NOON Part one of the day was over."),
        ("CHAPTER III.", 'CHAPTER three. "Home!"'),
    ]
    page = read(f"<pre>{GUTENBERG}</pre>", "a.html")
    assert (book.title, book.author) == (page.title, page.author) == ("The Ferry", "Anonymous")
    assert book.omissions == [
        "Project Gutenberg's header and licence",
        "illustrations",
        "the table of contents (chapter 1)",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Days\n## *Dawn*\nGo.\n```\n## no\n```\n### Later\nDusk\n\nDusk\n----\nStop.", ["Dawn", "Dusk"]),
        ("# Part One\n## Chapter 1\nGo.\n## Aside\n# Part Two\nStop.", ["Part One: Chapter 1", "Part Two"]),
        (
            "楔子\n话说。\n　　第七章　革　　命\n第三回合他赢了。\n第一百零八回：归来\n完。",
            ["楔子", "第七章 革 命", "第一百零八回：归来"],
        ),
        ("I.\n\nGo.\n\nI said so.\n\nII. THE END\n\nStop.", ["I.", "II. THE END"]),
        ("A book.\n\n\n\n\nTHE FOX\n\nGo.\n\nNOT THIS\n\n\n\n\nThe Crow\n\nStop.", ["", "THE FOX", "The Crow"]),
        ("Kapitel 1\n\nLos.\n\nГлава 2\n\nСтоп.\n\nEpilogue\n\nEnd.", ["Kapitel 1", "Глава 2", "Epilogue"]),
        ("Buy these:\n\n1. Milk\n\n2. Eggs\n\nIntroduction\n\nDone.", [""]),
    ],
)
def test_text_is_cut_at_its_headings_and_loses_no_word(read, text, expected):
    chapters = read(text).chapters
    assert [chapter.title for chapter in chapters] == expected
    assert regex.findall(r"\w+", " ".join(chapter.text for chapter in chapters)) == regex.findall(r"\w+", text)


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


def test_a_markdown_footnote_is_left_out_with_a_notice(read, heard):
    book = read("It was dear.[^1]\n\n[^1]: See the ledger.\n\n    Page 4.\n\nSo was salt.", "a.md")
    assert (heard(book), book.omissions) == ([("", "It was dear.|So was salt.")], ["footnotes"])


def test_page_numbers_in_brackets_are_left_out_without_a_notice(read, heard):
    book = read("Salt was[Pg 3] dear.")
    assert (heard(book), book.omissions) == ([("", "Salt was dear.")], [])


def test_a_language_that_spans_a_heading_does_not_reach_the_chapters_after_it(read, heard):
    book = read('# A\n\n<div lang="de">\n\nJa.\n\n# B\n\nNein.\n\n</div>\n\n# End\n\nI have 3 cats.', "a.md")
    assert heard(book, normalize=True)[-1] == ("End", "End|I have three cats.")


def test_a_chapter_called_notes_that_opens_with_a_subheading_keeps_its_title(read, heard):
    book = read("<h1>Dawn</h1><p>We left.</p><h1>Notes</h1><h2>Monday</h2><p>We came.</p>", "a.html")
    assert (heard(book), book.omissions) == ([("Dawn", "Dawn|We left."), ("Notes", "Notes|Monday|We came.")], [])


def test_in_plain_text_too_a_sentence_runs_across_lines_of_verse_and_raised_marks_are_silent(read, heard):
    book = read("The carter rose and took\nThe long white road,²\nAnd sang.\n\nMilk\nEggs")
    assert heard(book) == [("", "The carter rose and took The long white road, And sang.|Milk|Eggs")]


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
    ],
)
def test_a_part_that_no_markup_names_is_left_out_only_if_it_looks_the_part(read, markup, left_out):
    book = read(STORY + markup + STORY, "a.html")
    assert [chapter.left_out for chapter in book.contents if chapter.left_out] == ([left_out] if left_out else [])
    if left_out:
        assert [chapter.text for chapter in book.chapters] == ["Dawn\nThe cart left early."] * 2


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


def test_numbered_chapters_that_the_contents_leave_out_are_chapters_too(read):
    documents = {"a.xhtml": "Preface<p>Read on.", "b.xhtml": "Foreword<p>Do."}
    documents |= {f"{number}.xhtml": f"<p>Chapter {number}</p><p>We went on.</p>" for number in (1, 2, 3)}
    book = read(epub(documents, {"a.xhtml": "Preface", "b.xhtml": "Foreword"}), "a.epub")
    assert [chapter.title for chapter in book.chapters] == ["Preface", "Foreword", *(f"Chapter {n}" for n in (1, 2, 3))]


def test_the_title_page_and_the_closing_words_are_no_chapters(read):
    book = read(f"<h2>Ada Quill</h2><h2>London</h2>{STORY}<h2>Book II</h2>{STORY}<h2>The End</h2>", "a.html")
    assert [(chapter.title, chapter.text) for chapter in book.chapters] == [
        ("Dawn", "Ada Quill\nLondon\nDawn\nThe cart left early."),
        ("Book II: Dawn", "Book II\nDawn\nThe cart left early.\nThe End"),
    ]


def run(text, tag="t"):
    return f'<w:r><w:{tag} xml:space="preserve">{text}</w:{tag}></w:r>'


def test_a_manuscript_without_styles_is_read_as_word_shows_it(read, heard):
    formula = '<m:oMath xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"/>'
    paragraphs = [
        *map(run, ["Contents", "Chapter 1", "Chapter 2", "For Ada, who stayed at home.", "Chapter 1"]),
        f'<w:pPr><w:framePr w:dropCap="drop"/></w:pPr>{run("W")}',
        f"{run('inter came.')}<w:r><w:rPr><w:vanish/></w:rPr><w:t>Check this.</w:t></w:r>{formula}",
        *map(run, ["Chapter 2", "It went."]),
    ]
    book = read(write_docx(io.BytesIO(), "".join(map(paragraph, paragraphs))).getvalue(), "a.docx")
    assert heard(book)[1:] == [("Chapter 1", "Chapter 1|Winter came."), ("Chapter 2", "Chapter 2|It went.")]
    assert book.omissions == ["equations", "the table of contents (chapter 1)"]


def test_a_word_document_is_cut_at_its_headings_with_its_changes_accepted(read, heard):
    changed = (
        f"{run('The ')}<w:del>{run('old ', 'delText')}</w:del><w:ins>{run('new ')}</w:ins>"
        f"<w:moveFrom>{run('left ')}</w:moveFrom>{run('cart ')}<w:moveTo>{run('left.')}</w:moveTo>"
        '<w:r><w:footnoteReference w:id="1"/></w:r>'
    )
    body = [(run("Dawn 3"), "TOC1"), (run("Dawn"), "Heading1"), (changed, None), (run("Dusk"), "Heading1")]
    body.append((run("Press &lt;b&gt;."), None))
    data = write_docx(io.BytesIO(), "".join(paragraph(*each) for each in body), paragraph(run("A note."))).getvalue()
    book = read(data, "a.docx")
    assert heard(book) == [("Dawn", "Dawn|The new cart left."), ("Dusk", "Dusk|Press <b>.")]
    assert (book.title, book.author, book.left_out) == ("The Ferry", "Anonymous", ("footnotes",))
    with pytest.raises(InvalidRequestError, match=r"a\.docx is damaged, or is not a Word document"):
        read(data[: len(data) // 2], "a.docx")
    with pytest.raises(InvalidRequestError, match=r"a\.docx is damaged"):
        read(write_docx(io.BytesIO(), "<w:p>").getvalue(), "a.docx")
