import textwrap
from itertools import pairwise
from typing import NamedTuple

import pytest
import regex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.listening import SENTENCES
from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import LINE, NO_PAUSE, PARAGRAPH, Pause, plain_text
from voxpool.text.duration import estimate_seconds
from voxpool.text.options import TextOptions
from voxpool.text.parse.parser import SAMPLE_LENGTH, TextParser
from voxpool.text.split.splitter import MAX_SECONDS, Splitter

STORY = "\n\n".join(" ".join(SENTENCES[at : at + 6]) for at in range(0, 60, 6))
CHINESE = "\n\n".join(
    ["清晨的阳光照进了小小的厨房，奶奶正在慢慢地煮一锅香甜的粥。孩子们还没有起床，院子里很安静。" * 4] * 3
)


class Part(NamedTuple):
    written: str
    pause: Pause


def cut(parser, splitter, pieces):
    segments = [segment for piece in pieces for segment in splitter.feed(parser.feed(piece))]
    segments += splitter.feed(parser.close()) + splitter.close()
    closing = [splitter.closing_pause] if splitter.closing_pause else []
    return [Part(segment.text, segment.pause) for segment in segments] + closing


def parts(text, max_seconds=MAX_SECONDS, clean=True):
    sample = text[:SAMPLE_LENGTH]
    words = plain_text(TextParser(clean=clean).feed(sample))
    splitter = Splitter(max_seconds, TextOptions(clean), live=False, sample=words)
    return cut(TextParser(clean=clean, sample=sample), splitter, [text])


def from_pieces(pieces, max_seconds=MAX_SECONDS, clean=True, live=True, language=None):
    splitter = Splitter(max_seconds, TextOptions(clean, language=language), live=live)
    return cut(TextParser(clean=clean), splitter, pieces)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Ask Dr. Lee about it.", "She knows."],
        ["It costs 1,204.50 or 3.5 more.", "Mr. J. R. Smith paid in the U.S. Army store."],
        ['"Why?" she asked.', '"Because."', "He left... and came back."],
        ["See example.com or fig. 3 for more!", "Is it there?", "**Yes.**", "Good."],
        ["He said no.", "Then he left.", "and so did we."],
        ["退款 2468.05 元。", "他说：“好！”", "真的吗?", "是的。"],
        ["これは本です。", "そうですか？"],
        ["यह एक किताब है।", "वह घर है।"],
        ["هل أنت هنا؟", "نعم."],
        ["Это книга.", "Да!"],
        ["« Bonjour ! »", "Il est parti."],
        ["Am 3. Oktober ist z. B. frei.", "Im 19. Jahrhundert war das anders.", "Er ist 42.", "Sie auch."],
        ["»Komm her!«", "Er kam.", "„Ja.“", "Es kostet ca. 5 Euro inkl. Versand."],
        ["— Привет! — сказал он.", "В 1990 г. он уехал.", "Проф. Иванов живёт на ул. Мира."],
        ["「はい。」と言った。", "次です。"],
        ["La Sra. García vive en la Av. Juárez.", "Ver pág. 5 y núm. 3.", "Bien."],
        ["Han kom 17. mai.", "Mieszka przy ul. Długiej.", "Dat is bijv. Jan."],
        ["Es sind 3 Mio. Euro.", "Vi ses t.ex. den 3 april.", "วันที่ 5 ม.ค. 2567"],
        ["Τι κάνεις;", "Καλά."],
        ["डॉ. शर्मा आए।", "ठीक है।"],
        ["It is 20 °C.", "So did I.", "It fell.[1]", "Use ASP.NET, Node.js or Console.WriteLine now."],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    text = "Start. " + ("" if "。" in sentences[0] else " ").join(sentences)
    assert [part.written for part in from_pieces(text, clean=False)] == ["Start.", *sentences]


def test_a_language_with_dotted_ordinals_ends_no_sentence_at_one():
    text = "Bitti. O 2. Kat. Evet."
    assert [part.written for part in from_pieces(text, language="tr")] == ["Bitti.", "O 2. Kat.", "Evet."]
    assert [part.written for part in from_pieces(text, language="en")] == ["Bitti.", "O 2.", "Kat.", "Evet."]


def test_a_space_that_was_lost_between_sentences_is_put_back():
    sentences = ["I will look.", "It works!", "The total is 42.", "I ran.", "Done."]
    assert [part.written for part in from_pieces("".join(sentences))] == sentences
    assert parts("".join(sentences)) == [Part(" ".join(sentences), NO_PAUSE)]


def test_a_long_sentence_is_cut_at_its_strongest_clause():
    first = "When the rain had stopped at last, and the road was dry enough to walk on again;"
    rest = "we took the dog, the map and the basket, " * 4 + "and left."
    assert parts(f"{first} {rest}")[0].written == first


@pytest.mark.parametrize("text", ["鲁迅先生（1881—1936）是作家。", "The share is 45% - 22% = 23%."])
def test_a_dash_between_numbers_ends_no_clause(text):
    assert [part.written for part in from_pieces(text)] == [text]


def test_a_short_text_stays_whole_and_a_long_one_opens_with_a_short_part():
    short = " ".join(SENTENCES[:4])
    assert parts(short) == [Part(short, NO_PAUSE)]
    story = parts(STORY)
    assert story[0].written == SENTENCES[0]
    assert " ".join(part.written for part in story) == " ".join(SENTENCES)
    assert all(part.written[-1] in ".?!" for part in story)
    assert sum(part.pause == PARAGRAPH for part in story) == 9


@pytest.mark.parametrize("max_seconds", [4, MAX_SECONDS])
@pytest.mark.parametrize(
    "unit", ["pay Dr. Lee 1,204.50 now {HH AH0 L OW1} and ", "请重{xin1}登录退款2468.05元", "a", "ที่นี่"]
)
def test_8000_characters_without_a_sentence_end_are_cut_between_whole_things(unit, max_seconds):
    text = unit * (8000 // len(unit))
    texts = [part.written for part in parts(text, max_seconds)]
    assert "".join(texts).replace(" ", "") == text.replace(" ", "")
    assert max(map(estimate_seconds, texts)) <= max_seconds
    for whole in ("Dr. Lee", "1,204.50", "{HH AH0 L OW1}", "{xin1}", "2468.05元", "ที่"):
        assert sum(part.count(whole) for part in texts) == text.count(whole)


@pytest.mark.parametrize("line", ["Item {}", "- item {}", "{}. Buy some more of the red apples", "apples {}"])
def test_each_of_500_list_lines_is_followed_by_a_pause(line):
    lines = [line.format(number) for number in range(1, 501)]
    listed = parts("\n".join(lines))
    assert [part.written for part in listed] == [line.removeprefix("- ") for line in lines]
    assert {part.pause for part in listed[1:]} == {LINE}


def test_markdown_with_crlf_keeps_words_and_arithmetic():
    text = "## Plan\r\n- **Buy** _oat_ milk\r\n2 * 3 = 6\r\n\r\n---\r\n```python\r\nprint it\r\n```\r\n> Done\r\n"
    assert parts(text) == [
        Part("Plan", NO_PAUSE),
        Part("Buy oat milk", PARAGRAPH),
        Part("2 × 3 = 6", LINE),
        Part("print it", PARAGRAPH),
        Part("Done", PARAGRAPH),
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n"])
@pytest.mark.parametrize("width", [30, 40, 60, 72, 80, 100, 120])
@pytest.mark.parametrize("text", [STORY, CHINESE], ids=["english", "chinese"])
def test_hard_wrapped_text_is_split_as_the_unwrapped_is(text, width, newline):
    characters = max(20, width // 2) if text is CHINESE else width
    wrapped = "\n\n".join(textwrap.fill(paragraph, characters) for paragraph in text.split("\n\n"))
    assert parts(wrapped.replace("\n", newline)) == parts(text)


def test_a_terminal_s_colour_codes_are_not_spoken_even_if_they_arrive_in_pieces():
    assert from_pieces("\x1b[1;32mAll\x1b[0m passed.") == [Part("All passed.", NO_PAUSE)]


@pytest.mark.parametrize(
    ("text", "indent", "width"), [(STORY, "    ", 70), (CHINESE, "\u3000\u3000", 31)], ids=["en", "zh"]
)
def test_paragraphs_marked_only_by_an_indent_are_paragraphs(text, indent, width):
    book = "\n".join(textwrap.fill(paragraph, width, initial_indent=indent) for paragraph in text.split("\n\n"))
    assert parts(book) == parts(text)


def test_paragraphs_written_one_a_line_are_paragraphs():
    assert parts(STORY.replace("\n\n", "\n")) == parts(STORY)


def test_break_tags_replace_the_usual_pause_and_add_up():
    text = "<break time='1s'/>One.\n\n<break time=\"500ms\" />Two <break time='1.5s'/><BREAK/> three.<break time='2s'>"
    spoken = [Part(words, Pause(seconds, True)) for words, seconds in [("One.", 1), ("Two", 0.5), ("three.", 2)]]
    assert parts(text) == [*spoken, Pause(2, exact=True)]


@pytest.mark.parametrize(("tag", "cause"), [('<break time="soon"/>', "500ms"), ('<break time="61s"/>', "limit is 60")])
def test_a_bad_break_tag_is_refused(tag, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        parts(f"One {tag} two.")


def test_live_text_gives_its_first_clause_and_then_each_sentence_as_soon_as_it_is_complete():
    splitter = Splitter(MAX_SECONDS, TextOptions(normalize=True), live=True)
    pieces = ["When we", " came back,", " the kettle", " was warm, and", " loud.", " It cost 1.", "5 pounds."]
    given_after = [[part.text for part in splitter.feed([piece])] for piece in pieces]
    assert given_after == [[], [], ["When we came back,"], [], [], ["the kettle was warm, and loud."], []]
    assert [part.text for part in splitter.rest()] == ["It cost 1.5 pounds."]


@pytest.mark.parametrize(
    ("text", "complete"),
    [
        ("Hello.", True),
        ("**Hello!**", True),
        ("It costs $5! ", True),
        ("See https://example.com/a.", True),
        ("See [this.](https://example.com/a.", True),
        ("สวัสดีครับ ", True),
        ("สวัสดีค", False),
        ("Well then, ", True),
        ("你好。", True),
        ("It is 3.", False),
        ("The total is 42. ", True),
        ("The answer is no. ", True),
        ("The answer is no.", True),
        ("Das ist der 2. ", False),
        ("It is 3.\n", True),
        ("Ask Dr.", False),
        ("Hel", False),
        ('Go <break time="1.', False),
        ("<think>Hello.", False),
    ],
)
def test_when_the_writer_pauses_only_what_looks_complete_is_given(text, complete):
    parser, splitter = TextParser(), Splitter(MAX_SECONDS, TextOptions(normalize=True), live=True)
    assert bool(splitter.feed(parser.feed(text) + parser.rest()) + splitter.rest()) == complete


@pytest.mark.parametrize(
    ("text", "given"), [("It is 3.", True), ("Take plan B. ", True), ("It is", False), ("สวัสดีครับ", True)]
)
def test_after_a_long_pause_any_stop_ends_a_sentence(text, given):
    splitter = Splitter(MAX_SECONDS, TextOptions(), live=True)
    assert not splitter.feed([text]) + splitter.rest()
    assert [part.text for part in splitter.rest(long=True)] == [text.strip()] * given


FRAGMENTS = [
    *'\n\n\n\r     .,!?:。，”"*#-|<>{}(…好a1\u3000',
    *["Dr. ", "word ", "The ", "3.5", "- ", "1. ", "## ", "```", "🙂", "\u00ad", "{xin1}", SENTENCES[0]],
    *['<break time="1s"/>', "<bre", "some words that run on and on "],
    *["up.", "am 12. ", "April", " — ", "»", "«", "[1]", "March 12,", "I", "と", "&amp;"],
    *[
        "[",
        "]",
        "](a_b)",
        "[^1]",
        "[^1]: ",
        "    ",
        "$x",
        "$",
        "_",
        "a@b.c",
        "https://a.b/c",
        "h",
        "\\",
        "`",
        "~",
        "---\n",
    ],
    *["[sigh]", "2 * 3", "<sub alias='x'>", "</sub>", "<p hidden>", "<p>", "<i lang=de>", "สวัสดีครับทุกคนวันนี้อากาศดีมาก "],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=60).map("".join)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(texts, st.lists(st.integers(0, 400), max_size=30), st.sampled_from([2, 16]), st.booleans())
@example("A line of twenty letters\n#🙂。3.5， - , 12. .。12. \u3000，\u3000" + "，" * 9, [], 16, False)
def test_where_pieces_are_cut_makes_no_difference(text, cuts, max_seconds, live):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    whole = from_pieces([text], max_seconds, live=live)
    assert from_pieces(pieces, max_seconds, live=live) == whole
    assert from_pieces(text, max_seconds, live=live) == whole


@settings(max_examples=400, derandomize=True, deadline=None)
@given(texts.filter(lambda text: not regex.search("<[/a-zA-Z]|```", text)), st.sampled_from([2, 16]))
def test_no_letter_or_digit_is_lost_or_repeated_and_no_part_is_too_long(text, max_seconds):
    def content(text):
        return [character for character in text if character.isalpha() or character.isdigit()]

    split = [part.written for part in parts(text, max_seconds, clean=False)]
    assert content("".join(split)) == content(text)
    assert all(0 < estimate_seconds(part) <= max_seconds + 1e-6 for part in split)


@pytest.mark.parametrize(
    "phrases",
    [
        ["สวัสดีครับทุกคน", "วันนี้อากาศดีมากและเราจะไปเดินเล่นที่สวนสาธารณะด้วยกัน", "แล้วค่อยกลับบ้าน"],
        ["ສະບາຍດີທຸກຄົນ", "ມື້ນີ້ອາກາດດີຫຼາຍແລະພວກເຮົາຈະໄປຍ່າງຫຼິ້ນຢູ່ສວນສາທາລະນະນຳກັນ", "ແລ້ວກັບບ້ານ"],
        ["សួស្តីអ្នកទាំងអស់គ្នា", "ថ្ងៃនេះអាកាសធាតុល្អណាស់។", "យើងទៅផ្ទះ"],
        ["မင်္ဂလာပါခင်ဗျာ", "ဒီနေ့ ရာသီဥတု ကောင်းတယ်။", "အိမ်ပြန်မယ်"],
    ],
    ids=["th", "lo", "km", "my"],
)
def test_live_text_with_no_spaces_between_its_words_is_given_from_its_first_phrase_on(phrases):
    parser, splitter = TextParser(), Splitter(MAX_SECONDS, TextOptions(normalize=True), live=True)
    given = [segment.text for character in " ".join(phrases) for segment in splitter.feed(parser.feed(character))]
    assert given == phrases[:2]
