import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool.text.language import detect_language
from voxpool.text.normalize import has_numbers, normalize
from voxpool.text.number_reader import NumberReader


@pytest.fixture(scope="module")
def reader():
    reader = NumberReader()
    yield reader
    reader.close()


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        (
            "Pay $1,204.50 by 9:05, Dr. Lee.",
            "Pay one thousand two hundred and four dollars and fifty cents by nine o five, Doctor Lee.",
        ),
        (
            "2031-04-07 退款 2468.05 元，费率 4.0%。",
            "二零三一年四月七日 退款 两千四百六十八点零五元，费率 百分之四点零。",
        ),
        ("42", "forty two"),
        ("№ 4 is 28 ㎡ at 14 ℃", "number four is twenty eight square meters at fourteen degrees Celsius"),
        ("2 × 3 = 6 and 10 - 3 = 7", "two times three equals six and ten minus three equals seven"),
        (
            "$1, $0.05, £2.5 or $1.5M",
            "one dollar, five cents, two pounds and fifty pence or one point five million dollars",
        ),
        ("It was $1984 in 1984.", "It was one thousand nine hundred and eighty four dollars in nineteen eighty four."),
        ('"Sun rose," he said. Sat 5 km away.', '"Sun rose," he said. Sat five kilometers away.'),
        (
            "In the 1990s, at 5 p.m. It was -5 °C.",
            "In the nineteen nineties, at five PM. It was negative five degrees Celsius.",
        ),
        ("Ask Dr. Lee at 12 Elm Dr. Today", "Ask Doctor Lee at twelve Elm Dr. Today"),
        ("共 ¥1,204.50，有1,204人，2×3=6", "共 一千二百零四点五零元，有一千二百零四人，二乘三等于六"),
        ("请重{xin1}登录3次。", "请重{xin1}登录三次。"),
        ("Say {HH AH0 L OW1} 2 times.", "Say {HH AH0 L OW1} two times."),
        ("The café in Los Angeles has 3 cats.", "The café in Los Angeles has three cats."),
    ],
)
def test_values_are_spelled_out(reader, written, spoken):
    assert normalize(written, detect_language(written), reader.read) == spoken


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("1 1/2, 2¼, 1-3/8 or ½ cup", "one and a half, two and a quarter, one and three eighths or one half cup"),
        ("1/2-1 cup at 12 1/2%", "one half to one cup at twelve and a half percent"),
        ("24/7, 9/11 and 120/80", "twenty four seven, nine eleven and one hundred and twenty over eighty"),
        ("867-5309", "eight six seven, five three zero nine"),
        ("(415) 555-1234", "four one five, five five five, one two three four"),
        ("+44 20 7946 0958", "plus four four, two zero, seven nine four six, zero nine five eight"),
        ("ZIP 02134", "ZIP zero two one three four"),
        ("5-10% in 1.5-2.5 hours", "five to ten percent in one point five to two point five hours"),
        ("$5-10 or $5–$10", "five to ten dollars or five dollars to ten dollars"),
        ("$0.50-1.00 or $1.5-2 million", "fifty cents to one dollar or one point five to two million dollars"),
        ("1914-18 and 9am-5pm", "nineteen fourteen to eighteen and nine AM to five PM"),
        ("750-1250", "seven hundred and fifty to one thousand two hundred and fifty"),
        ("1000 or 10 000, in room 5 100 people", "one thousand or ten thousand, in room five one hundred people"),
        ("4x4, 10x, 18+ and ~5±2", "four by four, ten times, eighteen plus and about five plus or minus two"),
        ("$5/month or 99¢", "five dollars per month or ninety nine cents"),
        ("2024-01-15, COVID-19", "the fifteenth of january twenty twenty four, COVID-nineteen"),
    ],
)
def test_codes_fractions_and_ranges_are_read_as_people_say_them(reader, written, spoken):
    assert normalize(written, "en", reader.read) == spoken


@pytest.mark.parametrize(
    "text",
    [
        "J'ai 3 chats.",
        "Il a 25 ans.",
        "Le train part à 9 h 05 et coûte 12,50 €.",
        "Tengo 3 gatos.",
        "Das kostet 12,50 €.",
        "Ho 3 gatti.",
        "Mam 25 lat.",
        "Tôi có 3 con mèo.",
        "Мне 25 лет.",
        "東京駅まで42分です。",
        "사과 3개 주세요.",
    ],
)
def test_other_languages_keep_their_digits(reader, text):
    assert normalize(text, detect_language(text), reader.read) == text


def test_text_that_shows_no_language_takes_that_of_its_surroundings(reader):
    assert [normalize("42", detect_language("42", around), reader.read) for around in ("zh", "other")] == [
        "四十二",
        "42",
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text('0123456789$€¥.,:/-%×½+x= "\\as元{}', max_size=20), st.sampled_from(["en", "zh"]))
def test_any_text_is_normalised_with_its_hints_intact(reader, text, language):
    def read(*question):
        assert has_numbers(text, language)
        return reader.read(*question)

    assert normalize(text + " {ni3} " + text, language, read).count("{ni3}") == 1


def test_the_reader_starts_when_needed_recovers_from_a_kill_and_ends_on_close():
    def started():
        return [child for child in set(psutil.Process().children()) - before if child.status() != "zombie"]

    before = set(psutil.Process().children())
    reader = NumberReader()
    assert normalize("Dr. Lee says {ni3}.", "en", reader.read) == "Doctor Lee says {ni3}."
    assert not started()
    assert reader.read("7", "en") == "seven"
    started()[0].kill()
    assert reader.read("8", "en") == "eight"
    reader.close()
    assert not started()
    assert "wetext" not in sys.modules


def test_the_reader_ends_when_its_parent_is_killed():
    program = (
        "from voxpool.text.number_reader import *; r = NumberReader(); print(r.read('7', 'en'), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"seven\n"
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 1
    assert all(child.status() == "zombie" for child in psutil.wait_procs(children, timeout=5)[1])
