"""Reading plain text and Markdown."""

import pytest
import regex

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
        (
            "ГЛАВА ПЕРВАЯ\n\nИдём.\n\nЧасть вторая была длинной.\n\nГлава двадцать третья. Дом\n\nСтоп.",
            ["ГЛАВА ПЕРВАЯ", "Глава двадцать третья. Дом"],
        ),
        (
            "Глава пятидесятая\n\nИдём.\n\nГлава восемьдесят первая\n\nСтоп.\n\nГлава последняя\n\nДом.",
            ["Глава пятидесятая", "Глава восемьдесят первая", "Глава последняя"],
        ),
        ("Buy these:\n\n1. Milk\n\n2. Eggs\n\nIntroduction\n\nDone.", [""]),
    ],
)
def test_text_is_cut_at_its_headings_and_loses_no_word(read, text, expected):
    chapters = read(text).chapters
    assert [chapter.title for chapter in chapters] == expected
    assert regex.findall(r"\w+", " ".join(chapter.text for chapter in chapters)) == regex.findall(r"\w+", text)


def test_a_markdown_footnote_is_left_out_with_a_notice(read, heard):
    book = read("It was dear.[^1]\n\n[^1]: See the ledger.\n\n    Page 4.\n\nSo was salt.", "a.md")
    assert (heard(book), book.omissions) == ([("", "It was dear.|So was salt.")], ["footnotes"])


def test_page_numbers_in_brackets_are_left_out_without_a_notice(read, heard):
    book = read("Salt was[Pg 3] dear.")
    assert (heard(book), book.omissions) == ([("", "Salt was dear.")], [])


def test_a_language_that_spans_a_heading_does_not_reach_the_chapters_after_it(read, heard):
    book = read('# A\n\n<div lang="de">\n\nJa.\n\n# B\n\nNein.\n\n</div>\n\n# End\n\nI have 3 cats.', "a.md")
    assert heard(book, normalize=True)[-1] == ("End", "End|I have three cats.")


def test_in_plain_text_too_a_sentence_runs_across_lines_of_verse_and_raised_marks_are_silent(read, heard):
    book = read("The carter rose and took\nThe long white road,²\nAnd sang.\n\nMilk\nEggs")
    assert heard(book) == [("", "The carter rose and took The long white road, And sang.|Milk|Eggs")]
