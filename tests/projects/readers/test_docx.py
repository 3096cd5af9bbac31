"""Reading Word documents."""

import io

import pytest

from tests.support.books import paragraph, write_docx
from voxpool.errors import InvalidRequestError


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


def test_the_words_of_fields_ruby_and_text_that_runs_from_the_right_are_read(read):
    ruby = f"<w:ruby><w:rubyPr/><w:rt>{run('とうきょう')}</w:rt><w:rubyBase>{run('東京')}</w:rubyBase></w:ruby>"
    paragraphs = [
        f'{run("See ")}<w:fldSimple w:instr="REF map">{run("Figure 3")}</w:fldSimple>{run(" now.")}',
        f"<w:r>{ruby}</w:r>{run('へ行く。')}",
        f'<w:dir w:val="rtl">{run("שלום")}</w:dir>',
    ]
    book = read(write_docx(io.BytesIO(), "".join(map(paragraph, paragraphs))).getvalue(), "a.docx")
    assert book.chapters[0].text == "See Figure 3 now.\n東京へ行く。\nשלום"


def test_a_table_of_contents_that_word_made_is_one_part_and_ends_with_its_entries(read):
    body = [("Contents", "Heading1"), ("Dawn 3", "TOC1"), ("For my mother", None), ("Dawn", "Heading1"), ("Go.", None)]
    data = write_docx(io.BytesIO(), "".join(paragraph(run(text), style) for text, style in body)).getvalue()
    book = read(data, "a.docx")
    assert [chapter.text for chapter in book.chapters] == ["For my mother", "Dawn\nGo."]
    assert book.omissions == ["the table of contents (chapter 1)"]


def style(key, name, based_on="", level=None):
    outline = "" if level is None else f'<w:pPr><w:outlineLvl w:val="{level}"/></w:pPr>'
    content = f'<w:name w:val="{name}"/><w:basedOn w:val="{based_on}"/>{outline}'
    return f'<w:style w:type="paragraph" w:styleId="{key}">{content}</w:style>'


def titles(read, paragraphs, styles):
    body = "".join(paragraph(text if "<" in text else run(text), key) for text, key in paragraphs)
    book = read(write_docx(io.BytesIO(), body, styles=styles).getvalue(), "a.docx")
    return [chapter.title for chapter in book.chapters]


@pytest.mark.parametrize(
    ("key", "styles"),
    [
        ("berschrift1", style("berschrift1", "heading 1")),
        ("1", style("1", "heading 1")),
        ("a", style("a", "Kapitel", level=0)),
        ("a", style("a", "Fancy", "b") + style("b", "Plain", "Heading1")),
    ],
    ids=["German", "Chinese", "outline level", "based on a heading"],
)
def test_any_style_of_heading_starts_chapters(read, key, styles):
    styles += style("s", "Scene", key, level=1) + style("t", "Text", key, level=9) + style("loop", "Loop", "loop")
    paragraphs = [("Dawn", key), ("Go.", "loop"), ("Noon", "s"), ("Eat.", None), ("Rest.", "t"), ("Wait.", None)]
    assert titles(read, [*paragraphs, ("Dusk", key), ("Stop.", None)], styles) == ["Dawn", "Dusk"]


def test_a_paragraphs_own_outline_level_starts_a_chapter_unless_it_is_prose(read):
    outline = '<w:pPr><w:outlineLvl w:val="0"/></w:pPr>'
    texts = [outline + run("Dawn"), "Go.", outline + run("It went on. " * 10), "Wait.", outline + run("Dusk"), "Stop."]
    assert titles(read, [(text, None) for text in texts], "") == ["Dawn", "Dusk"]


def test_a_title_page_with_outline_levels_does_not_hide_typed_chapters(read):
    styles = style("t", "Title", level=0) + style("s", "Subtitle", level=1)
    chapters = [(text, None) for text in ("Chapter 1", "Go.", "Chapter 2", "Stop.")]
    assert titles(read, [("The Ferry", "t"), ("A tale", "s"), *chapters], styles)[-2:] == ["Chapter 1", "Chapter 2"]
