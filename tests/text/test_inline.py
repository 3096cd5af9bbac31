from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reading import in_pieces
from voxpool.text.characters import is_speakable, join_texts
from voxpool.text.segment import end_sentence


@pytest.fixture(scope="module")
def written(read):
    """The text as subtitles show it. German has no rules for numbers, so no process is needed."""
    return lambda text: reduce(join_texts, (segment.written for segment in read(text, language="de")))


@pytest.mark.parametrize("form", [str, in_pieces])
@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("**Buy** _oat_ ~~cow~~ `milk` 🥛!", "Buy oat cow milk!"),
        ("2*x, n*3 and x*y = 4", "2×x, n×3 and x×y = 4"),
        ("the *n*th, f*k and *5*a", "the nth, fk and 5a"),
        ("```Hello there``` she wrote.", "Hello there she wrote."),
        ("~~~Chapter one~~~", "Chapter one"),
        ('````python title="a b.py" {1,3}\nGo.\n```` \n', "Go."),
        ("2 * 3, 2*3, (1+2)*4, x * y and *5* or **10** *6*", "2 × 3, 2×3, (1+2)×4, x × y and 5 or 10 6"),
        ("See [the docs](https://a.org/b_(c)) or ![a cat](cat.png)[^1].", "See the docs or a cat."),
        ("See [more][docs], [this][1] or [that][].[2][3]", "See more, this or that."),
        ('[docs]: https://a.org/b "Title" [2]: ./b.md [Anna]: Hello.', "Anna: Hello."),
        ("Go to https://www.example.com/a/b?c=1, then <https://x.org>.", "Go to example.com, then x.org."),
        ("[Question-ah] [Uhm] [sigh][laughing] [sigh](a.md) [note]", "[Question-ah] [Uhm] [sigh][laughing] sigh note"),
        ("Pity,[B] in Paris[12] and `items[1]`", "Pity, in Paris and items 1"),
        (r"$\frac{1}{2} \times x$ costs $5 and $6, or $5-$6", "1/2 × x costs $5 and $6, or $5-$6"),
        ("Mail ann_lee@example.com", "Mail ann_lee@example.com"),
        ("snake_case and C# cost \\$5", "snake case and C# cost $5"),
        ("Hi 👩🏽‍🚀 ❤️ 🇫🇷 1️⃣", "Hi 1"),
        ("# One {#one .plain}\n\n[next]: two.html#top\n\n```rust,ignore\ngo\n```\n# Two {-}", "One go Two"),
        ("| tea | 3 |", "tea, 3"),
        ("[a](<my file.md> 'Title') [https://a.org/b](https://a.org/b) ## Plan ##", "a a.org ## Plan"),
        ("Ha [laughter] ha [Sighs]", "Ha [laughing] ha [sigh]"),
        ("Text.[^a]\n\n[^a]: A note,\nwrapped.\n\n    More of it.\n[^2]: Next.\n\nThe end.", "Text. The end."),
        ("Text.\n\n[^a]: A note.\n\n```\n    go on\n```\n\nThe end.", "Text. go on The end."),
        ("Text.\n\n[^a]: A note.\n\n    ```\n    in it\n    ```\n\nThe end.", "Text. The end."),
        ("Text.\n\n[^a]: A note.\n---\nThe end.", "Text. The end."),
        ("Text.\n\n[^a]: A note.\n<p>The end.</p>", "Text. The end."),
        ('Text.\n\n[^a]: A note.\n<voice name="B">The end.</voice>', "Text. The end."),
        ("---\ntitle: Days\n---\nGo.", "Go."),
        ("cafe\u0301\u00a0it’s", "café it's"),
        ("请重{xin1}登录，“好”。{HH AH0 L OW1}", "请重{xin1}登录，“好”。{HH AH0 L OW1}"),
        ("می\u200cروم", "می\u200cروم"),
    ],
)
def test_words_stay_and_decoration_goes(written, text, plain, form):
    assert written(form(text)) == plain


@pytest.mark.parametrize(
    ("text", "ended"),
    [
        ("Leave it on the top shelf", "Leave it on the top shelf."),
        ("Leave it on the top shelf,", "Leave it on the top shelf."),
        ('He said "go,"', 'He said "go".'),
        ('He said "go!"', 'He said "go!"'),
        ("Really?,", "Really?"),
        ("Say {HH AH0 L OW1}", "Say {HH AH0 L OW1}."),
        ("放在架子上，", "放在架子上。"),
        ("यह किताब है", "यह किताब है।"),
    ],
)
def test_a_sentence_end_is_added_where_there_is_none(text, ended):
    assert end_sentence(text) == ended


@pytest.mark.parametrize("text", ["", " \n ", "?!", "🙂", "***", "ℹ️"])
def test_text_without_a_letter_or_digit_is_not_speakable(text):
    assert not is_speakable(text)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("ab1 *_`[]()<>|#&;\\!.,\n🙂好") | st.characters(codec="utf-8")))
def test_any_text_comes_out_as_one_trimmed_line_that_can_be_ended(written, text):
    plain = written(f"A {text}")
    assert plain == " ".join(plain.split())
    assert "🙂" not in plain
    assert end_sentence(end_sentence(plain)) == end_sentence(plain)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.text("abcé好", min_size=2),
            st.sampled_from(["{}", "**{}**", "_{}_", "`{}`", "[{}](u)", "{}🎉"]),
        )
    )
)
def test_decorated_words_come_out_as_the_words(written, words):
    text = " ".join(["Go", *(form.format(word) for word, form in words)])
    assert written(text).replace(" ", "") == "".join(["Go", *(word for word, _ in words)])
