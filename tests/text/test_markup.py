import pytest

from tests.support.reading import in_pieces
from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import LINE, NO_PAUSE, PARAGRAPH, Pause, plain_text
from voxpool.text.parse.parser import is_plain_line, parse_text

IMAGE = "data:image/png;base64," + "QUJD" * 2000


@pytest.mark.parametrize("form", [str, in_pieces])
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("<think>Be brief.\n\n<b>1 < 2</b></think>\nHello.", "Hello."),
        ("Hello.<THINK>And then, cut short", "Hello."),
        ("<style>p { a: 1 }</style><script>if (a<b) go()</script><!-- note -->Hello.", "Hello."),
        ("Use the <script> tag. It runs code.", "Use the script tag. It runs code."),
        ("It writes <think> first, and <think> again.", "It writes think first, and think again."),
        ("<div hidden><div>Secret</div>Secret</div>One <b hidden><b>x</b>y</b>two", "One two"),
        ("<ul><li hidden><p>Secret</p><li>Shown</ul><p style='mso-display:none'>too", "Shown too"),
        ('<cite-as id="1"/>It is <step n="2">so</step>.【4:0†source】<|im_end|>', "It is so."),
        ("The `<style>` tag ends at `</style>` and no sooner.", "The style tag ends at style and no sooner."),
        (f"""Look <img alt='a > b. Yes!' src="{IMAGE}"\n hidden> here.""", "Look here."),
        ("请到https://example.com/a/b查看。", "请到example.com查看。"),
        ("|https://example.com/München|Our shop is here|\n", "example dot com, Our shop is here"),
        ("Press <A>, <B> or <ctrl>+<del>, and type <title>", "Press A, B or ctrl + del, and type title"),
        ("It is <B>bold</B> and <del>gone</del>.", "It is bold and gone."),
        ("见第[3]项[4]。", "见第三项。"),
        ("<b>H</b>ello<cough/>there, Tom &amp; Jerry of AT&T", "Hello there, Tom and Jerry of AT&T"),
        ("if a<b and c>d or &lt;b&gt;", "if a<b and c>d or <b>"),
        ("Press <Enter>, <Del> or <Break> in a List<String>.", "Press Enter, Del or Break in a List String."),
        ("Dear <your name>, mail <ann@example.com>", "Dear <your name>, mail <ann at example dot com>"),
        ('<emotion value="sad"/>No <amazon:effect name="x">more</amazon:effect><laugh>', "No more"),
        ("<think>use <break long> here</think>Hello.", "Hello."),
        ('<!-- <voice name="old"> -->Hello.', "Hello."),
        ("<p hidden>Secret<main><p>The book.</main>", "The book."),
        ('<table><td style="display:none">Secret<td>Cell two.<td>Three', "Cell two. Three"),
        ("<spell>4821</spell> or <expr type='spell'>a7</expr>", "four eight two one or A seven"),
        ("Write to <spell>a.b-2@c.io</spell>", "Write to A, dot, B, dash, two, at, C, dot, I O"),
        ("It is <spell>U.S. 5-12</spell>", "It is U, S, five, one two"),
        ("Say <<t|ə|ˈ|m|ɑ|t|oʊ>> now", "Say {T AH0 M AA1 T OW0} now"),
        ('<phoneme alphabet="cmu-arpabet" ph="M AE1 D">Mad</phoneme> man', "{M AE1 D} man"),
        ('<phoneme alphabet="ipa" ph="ˈtʃiːz">x</phoneme> <phoneme ph="ʁy">rue</phoneme>', "{CH IY1 Z} rue"),
        ('去<phoneme alphabet="x-amazon-pinyin" ph="chong2qing4">重庆</phoneme>', "去{chong2}{qing4}"),
        ('<speak><metadata>By me</metadata><audio src="a"><desc>A bell</desc>Ding</audio></speak>', "Ding"),
        ("10<sup>2</sup> of H<sub>2</sub>O", "ten squared of H two O"),
        ("<table><tr><th>tea</th><td>3</td></tr></table>", "tea, three"),
        ("<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp>字<rt>じ</rt></ruby>と<ruby>中<rt>zhōng</rt></ruby>", "かんじと中"),
        ("<ruby><rb>東<rb>京<rt>とう<rt>きょう</ruby>と<ruby>京<rt>きょう<rb>都<rt>と</ruby>", "とうきょうときょうと"),
        ("<sub alias='World Health Organization'>W. H. O!</sub> says so", "World Health Organization says so"),
        ('<say-as interpret-as="characters">ab1</say-as>', "A B one"),
        ('<say-as interpret-as="telephone">555-12</say-as>', "five five five, one two"),
        ('<say-as interpret-as="ordinal">3</say-as> time', "third time"),
        ('In <say-as interpret-as="cardinal">1984</say-as>', "In one thousand nine hundred and eighty four"),
        ('<say-as interpret-as="date" format="dmy">3/4/2021</say-as>', "the third of April twenty twenty one"),
        ('<say-as interpret-as="currency">$5</say-as>', "five dollars"),
        ('<speak xml:lang="de"><say-as interpret-as="digits">42</say-as> und 42</speak>', "4 2 und 42"),
        ('I have 3 and <lang xml:lang="de-DE">ich habe 4</lang> and 5.', "I have three and ich habe 4 and five."),
        ('<span lang="zh"><span>3</span> 4</span> and then 5', "三 四 and then five"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_markup_is_obeyed_or_dropped(say, written, spoken, form):
    assert say(form(written)) == spoken


def test_without_normalisation_only_ssml_and_thoughts_are_markup(say):
    text = '<think>Hm.</think>Press <Enter> &amp; <sub alias="two">II</sub> 3 <say-as interpret-as="digits">45</say-as>'
    assert say(text, normalize=False) == "Press <Enter> &amp; two 3 four five"
    assert say(text, normalize=False, split=False) == text


def test_the_parser_would_change_nothing_in_a_line_that_is_spared_it():
    characters = [*map(chr, range(0x100)), *"\u2028\u200b\ufffd•【】“汉。"]
    pairs = [f"{first}{second}" for first in characters for second in (first, "1", " ")]
    lines = [line for pair in pairs for line in (f"{pair} go", f"Go{pair}{pair[0]} on{pair}")]
    plain = list(filter(is_plain_line, [*lines, "At http://a.io/b", "At $x$", "Go 【1†a】"]))
    assert len(plain) > len(lines) / 3
    assert [plain_text(parse_text(line)).strip() for line in plain] == [line.strip() for line in plain]


def test_block_tags_are_pauses(read):
    segments = read('<h1>Plan</h1><ul><li>One<li>Two</ul>End<break strength="weak" time="1s"/>now')
    assert [(segment.written, segment.pause) for segment in segments] == [
        ("Plan", NO_PAUSE),
        ("One", PARAGRAPH),
        ("Two", LINE),
        ("End", PARAGRAPH),
        ("now", Pause(1, exact=True)),
    ]


def test_a_voice_tag_names_the_speaker_of_its_segments(read):
    segments = read('Hello. <voice name="ann">Hi. <voice name="bob">Yes.</voice> Good.</voice> Bye.')
    assert [(segment.speaker, segment.written) for segment in segments] == [
        (None, "Hello."),
        ("ann", "Hi."),
        ("bob", "Yes."),
        ("ann", "Good."),
        (None, "Bye."),
    ]


def test_a_thought_alone_is_nothing_to_speak(read):
    with pytest.raises(InvalidRequestError, match="nothing to speak"):
        read("<think>Only this.</think>")
