"""Reading HTML, and cutting it into chapters."""

import pytest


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


def test_html_is_known_by_its_content_and_cut_at_its_headings(read, heard):
    page = "<h1>Days</h1><h2>Contents</h2>Dawn<h2>Dawn</h2>Go.<h3>Later</h3>Stop.<h2>Dusk<br>falls</h2>Go."
    book = read(f"<!DOCTYPE html>{page}")
    assert heard(book) == [("Dawn", "Days|Dawn|Go.|Later|Stop."), ("Dusk falls", "Dusk|falls|Go.")]
    assert (book.title, book.omissions) == ("Days", ["the table of contents (chapter 1)"])


STORY = "<h2>Dawn</h2><p>The cart left early.</p>"


def test_the_title_page_and_the_closing_words_are_no_chapters(read):
    book = read(f"<h2>Ada Quill</h2><h2>London</h2>{STORY}<h2>Book II</h2>{STORY}<h2>The End</h2>", "a.html")
    assert [(chapter.title, chapter.text) for chapter in book.chapters] == [
        ("Dawn", "Ada Quill\nLondon\nDawn\nThe cart left early."),
        ("Book II: Dawn", "Book II\nDawn\nThe cart left early.\nThe End"),
    ]
