import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reading import in_pieces

MISREAD = [json.loads(line) for line in (Path(__file__).parents[1] / "data/misread.jsonl").read_text().splitlines()]


def pairs(table):
    return [tuple(line.strip().replace("\\n", "\n").split(" → ")) for line in table.strip().splitlines()]


@pytest.mark.parametrize("case", MISREAD, ids=[case["kind"] for case in MISREAD])
def test_texts_that_users_reported_are_read_rightly(read, case):
    if isinstance(case["right"], list):  # after an opening, which would be cut at its first clause
        assert [segment.sentence for segment in read(in_pieces("Go. " + case["written"]))][1:] == case["right"]
    else:
        spoken = " ".join(segment.sentence for segment in read(case["written"]))
        assert spoken.lower().replace("。", ".") == case["right"].lower().replace("。", ".")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        (
            "Pay $1,204.50 by 9:05, Dr. Lee.",
            "Pay one thousand two hundred and four dollars and fifty cents by nine oh five, Doctor Lee.",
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
            "In the nineteen nineties, at five PM. It was minus five degrees Celsius.",
        ),
        ("Ask Dr. Lee at 12 Elm Dr. Today", "Ask Doctor Lee at twelve Elm Drive. Today"),
        ("共 ¥1,204.50，有1,204人，2×3=6", "共 一千二百零四点五零元，有一千二百零四人，二乘三等于六"),
        ("请重{xin1}登录3次。", "请重{xin1}登录三次。"),
        ("Say {HH AH0 L OW1} 2 times.", "Say {HH AH0 L OW1} two times."),
        ("The café in Los Angeles has 3 cats.", "The café in Los Angeles has three cats."),
    ],
)
def test_values_are_spelled_out(say, written, spoken):
    assert say(written) == spoken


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
        ("2024-01-15, COVID-19", "the fifteenth of January twenty twenty four, COVID-nineteen"),
    ],
)
def test_codes_fractions_and_ranges_are_read_as_people_say_them(say, written, spoken):
    assert say(written, language="en") == spoken


@pytest.mark.parametrize(
    ("written", "spoken"),
    pairs("""
        739104 is your verification code. → seven three nine one zero four is your verification code.
        The OTP for your login is 5521. → The OTP for your login is five five two one.
        The login code we sent is 4829. → The login code we sent is four eight two nine.
        You have 1999 unread messages. → You have one thousand nine hundred and ninety nine unread messages.
        Your PIN:\\n4821 → Your PIN: four eight two one
        Your confirmation code is X7K29B. → Your confirmation code is X seven K two nine B.
        The code has 1200 lines. → The code has one thousand two hundred lines.
        Your account balance is 5000. → Your account balance is five thousand.
        Dial 999 or 112. → Dial nine nine nine or one one two.
        We called 500 people. → We called five hundred people.
        Springfield, IL 62704 → Springfield, Illinois six two seven zero four
        In 1984 people left. → In nineteen eighty four people left.
        We sold 1500 units in 2023. → We sold one thousand five hundred units in twenty twenty three.
        The 2024 elections → The twenty twenty four elections
        The total is 1204. → The total is one thousand two hundred and four.
        100000000000 → one hundred billion
        It is -5 to -2 °C. → It is minus five to minus two degrees Celsius.
        Balance: -$45.50 → Balance: minus forty five dollars and fifty cents
        Chapter 1 - 5 ways → Chapter one - five ways
        2x + 3 = 7, x<=5, 10² → two x plus three equals seven, x less than or equal to five, ten squared
        Rated 4.5/5 → Rated four point five out of five
        The ticket is 5€50 at the door. → The ticket is five euros and fifty cents at the door.
        It starts at 17.30 GMT. → It starts at seventeen thirty GMT.
        The cost is 2*x now. → The cost is two times x now.
        due on 3/4, at €5,50 → due on 3/4, at €5,50
        5m people ran 100m in 2h 30m → five m people ran one hundred meters in two hours thirty minutes
        It took 30s, in his 30s → It took thirty seconds, in his thirties
        5 in a row, 5 in. wide → five in a row, five inches wide
        A 60W bulb in seat 12L → A sixty watt bulb in seat twelve L
        9.8 m/s² and 90 mg/dL → nine point eight meters per second squared and ninety milligrams per deciliter
        HK$80, 20 USD or £2bn → eighty Hong Kong dollars, twenty US dollars or two billion pounds
        from $5 to 10 people → from five dollars to ten people
        March 10-12, 2020 → March tenth to twelfth, twenty twenty
        These 5 may fail → These five may fail
        Mon-Fri 10:30-11:45 → Monday to Friday ten thirty to eleven forty five
        v1.2.3 → v one point two point three
        john_99@mail.example.co.uk → john underscore ninety nine at mail dot example dot co dot uk
        Queen Elizabeth I and Louis XIV → Queen Elizabeth the first and Louis the fourteenth
        World War II, Act III, Part I → World War two, Act three, Part one
        I met King Arthur. I was glad. → I met King Arthur. I was glad.
        To King Arthur I gave my sword. → To King Arthur I gave my sword.
        To King Henry I gave my sword. → To King Henry I gave my sword.
        I told Henry I, too, was late. → I told Henry I, too, was late.
        King Charles I fled when Queen Mary I died. → King Charles the first fled when Queen Mary the first died.
        After the War I went home. In this Chapter I say why. → After the War I went home. In this Chapter I say why.
        The Book I Never Wrote → The Book I Never Wrote
        Chapter I ends as World War I began in Vol. II. → Chapter one ends as World War one began in Vol. two.
        I work on Elm Dr. The house is red. → I work on Elm Dr. The house is red.
        Gradually add 1/2 cup, and get 1/3 off. → Gradually add one half cup, and get one third off.
        I got ¾ at the market for 1/2. → I got three quarters at the market for one half.
        I rated it 4/5. → I rated it four out of five.
        It has 100s of uses and 1,000s of fans. → It has hundreds of uses and thousands of fans.
        $5 euros, $20 CAD, AUD$30 → five euros, twenty Canadian dollars, thirty Australian dollars
        $100 Mexican pesos or $5 million dollars → one hundred Mexican pesos or five million dollars
        US$5 dollars for the $5 pound cake → five US dollars for the five dollars pound cake
        a $20 bill and a $2 billion-dollar plan → a twenty dollar bill and a two billion dollar plan
        £11million, $1.2MM, ₹5 cr → eleven million pounds, one point two million dollars, five crore rupees
        $50k-70k → fifty thousand to seventy thousand dollars
        between $3 and $4 billion → between three and four billion dollars
        $500 to $1 million → five hundred dollars to one million dollars
        It is Rp 50.000. → It is Rp 50.000.
        $50 - $20 = $30 → fifty dollars minus twenty dollars equals thirty dollars
        What is 10 - 3? → What is ten minus three?
        12 / 4 = 3, 12/4 = 3 → twelve divided by four equals three, twelve divided by four equals three
        5 copies * $20 = $100 → five copies times twenty dollars equals one hundred dollars
        Press * or dial *67, and press *1* now. → Press star or dial star sixty seven, and press one now.
        It is 12/25 or 25/12, so pay by 1/3. → It is 12/25 or 25/12, so pay by 1/3.
        It rose to 3m and is 2m high. → It rose to three m and is two meters high.
        10^-3 → ten to the power of minus three
        Rest 60s. → Rest sixty seconds.
        a 1:10 ratio in Genesis 1:1 → a one to ten ratio in Genesis one: one
        It starts at 14:30:00 or 3:45:10 PM. → It starts at fourteen thirty or three forty five and ten seconds PM.
        The last four digits are 1234. → The last four digits are one two three four.
        Your order 48213 left. → Your order four eight two one three left.
        4/14/00 → the fourteenth of April two thousand
        I said no. 5 people chose No. 2. → I said no. five people chose number two.
        I told Henry I was late for Part C, so give IV fluids. → I told Henry I was late for Part C, so give IV fluids.
    """),
)
def test_english_numbers_are_read_by_what_they_are(say, written, spoken):
    assert say(written, language="en") == spoken


@pytest.mark.parametrize(
    ("written", "spoken"),
    pairs("""
        GPT-4和歼-20 → GPT四和歼二十
        温度在-5℃~10℃之间 → 温度在负五摄氏度到十摄氏度之间
        增长10-20%，下降-2.5% → 增长百分之十到百分之二十，下降负百分之二点五
        9:00-18:00营业 → 九点到十八点营业
        比分是3-1，10-3=7 → 比分是三比一，十减三等于七
        第2次去了2次 → 第二次去了两次
        2024 年 2 月 2 日 → 二零二四年二月二日
        总分119，快打110 → 总分一百一十九，快打幺幺零
        血压120/80mmHg → 血压一百二十比八十毫米汞柱
        取件码是8842 → 取件码是八八四二
        手机138 0013 8000 → 手机幺三八零零幺三八零零零
        A>B且3<5 → A大于B且三小于五
        涨了12.25 → 涨了十二点二五
        容量500mL，5mg/kg → 容量五百毫升，五毫克每千克
        NT$300或€20万 → 三百新台币或二十万欧元
        气温-3~5℃，第1-3章，月薪15k-20k → 气温负三到五摄氏度，第一到三章，月薪十五k到二十k
        距今2000年，5000年文明，生于2000年 → 距今两千年，五千年文明，生于二零零零年
        鲁迅（1881—1936），2023/24赛季，2024届 → 鲁迅（一八八一到一九三六），二零二三到二四赛季，二零二四届
        约9:30到，0:00截止，7:55分走，比例为1:10 → 约九点三十分到，零点截止，七点五十五分走，比例为一比十
        截止3/15，占1/3，100/4=25 → 截止3/15，占三分之一，一百除以四等于二十五
        所以45% - 22% = 23% → 所以百分之四十五减百分之二十二等于百分之二十三
        座机(021)62345678，网址www.163.com → 座机零二幺六二三四五六七八，网址www.163.com
        请发到ann42@163.com或登录126.com查看 → 请发到ann42@163.com或登录126.com查看
        墨西哥$100比索，¥99/月 → 墨西哥一百比索，九十九元每月
        取件码为3-2-1024，￥100-￥200 → 取件码为三杠二杠幺零二四，一百元到两百元
        保修2年，第2年读2年级 → 保修两年，第二年读二年级
        共2個人住2单元 → 共两個人住二单元
        iPhone 15 Pro售价9999元 → iPhone 十五 Pro售价九千九百九十九元
        ２０：１５开始 → 二十点十五分开始
    """),
)
def test_chinese_numbers_are_read_by_what_they_are(say, written, spoken):
    assert say(written) == spoken


@pytest.mark.parametrize(
    "text",
    [
        "J'ai 3 chats.",
        "Il a 25 ans.",
        "Le train part à 9 h 05 et coûte 12,50 €.",
        "Tengo 3 gatos.",
        "Das kostet 12,50 €.",
        "Ho 3 gatti.",
        "Nel 1994 ha fondato con altri il World Wide Web Consortium al Massachusetts Institute of Technology.",
        "Mam 25 lat.",
        "Tôi có 3 con mèo.",
        "Мне 25 лет.",
        "東京駅まで42分です。",
        "사과 3개 주세요.",
    ],
)
def test_other_languages_keep_their_digits(say, text):
    assert say(text) == text


@pytest.mark.parametrize(
    "text",
    ["Sure, 42.", "It's $5.", "Question 4", "Open 9:00 AM – 5:00 PM.", "I ran 1500 m.", "May 5, 2021", "10 mins"],
)
def test_a_few_english_words_alone_are_english(say, text):
    assert say(text) == say(text, language="en") != text


@pytest.mark.parametrize(
    ("before", "fragment", "spoken"),
    [
        ("这是一个很长的中文句子。", "iPhone 15", "iPhone 十五"),
        ("以下是推荐：", "Samsung Galaxy Book Ultra - ¥9000", "Samsung Galaxy Book Ultra - 九千元"),
        ("추천 목록입니다:", "Apple MacBook Air 13", "Apple MacBook Air 13"),
        ("Voici les films que je préfère.", "Back to the Future (1985)", "Back to the Future (1985)"),
        ("Here is what I found for you.", "Lesson 5: Ordering Food 点菜", "Lesson five: Ordering Food 点菜"),
        ("これは日本語です。", "第3章", "第3章"),
        ("Das ist ein langer deutscher Satz.", "Total: 45", "Total: 45"),
        ("Here is what I found for you.", "Buenos Aires, 3 nights", "Buenos Aires, three nights"),
        ("Here is what I found for you.", "Beijing (北京) 8", "Beijing (北京) eight"),
        ("Here is what I found for you.", "Il a 25 ans.", "Il a 25 ans."),
        ("Here is what I found for you.", "Die Lieferung kommt in 3 Tagen.", "Die Lieferung kommt in 3 Tagen."),
    ],
)
@pytest.mark.parametrize("form", [str, in_pieces])
def test_a_fragment_takes_the_language_around_it_and_a_sentence_keeps_its_own(say, before, fragment, spoken, form):
    assert say(form(f"{before}\n\n{fragment}")) == f"{before} {spoken}"


@pytest.mark.parametrize(
    ("language", "spoken"),
    [
        (None, "the fourth of March twenty twenty one"),
        ("en_GB", "the third of April twenty twenty one"),
        ("zh-CN", "二零二一年四月三日"),
        ("German", "03/04/2021"),
    ],
)
def test_a_language_that_is_given_decides(say, language, spoken):
    assert say("03/04/2021", language=language) == spoken


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text('0123456789$€¥.,:/-%×½²+x= "\\asm元第{}', max_size=20), st.sampled_from(["en", "zh"]))
def test_any_text_is_spelled_out_with_its_hints_intact(say, text, language):
    assert say(text + " {ni3} " + text, language=language).count("{ni3}") == 1


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 10**15))
def test_a_quantity_keeps_its_value(say, value):
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()
    small += "sixteen seventeen eighteen nineteen".split()
    tens = "twenty thirty forty fifty sixty seventy eighty ninety".split()
    values = dict(zip(small + tens, [*range(20), *range(20, 100, 10)], strict=True)) | {"and": 0}
    scales = "thousand million billion trillion quadrillion".split()
    total = group = 0
    for word in say(f"{value} apples", language="en").split()[:-1]:
        if word in scales:
            total, group = total + group * 1000 ** (1 + scales.index(word)), 0
        else:
            group = group * 100 if word == "hundred" else group + values[word]
    assert total + group == value


@pytest.mark.parametrize(
    "text", ["Ihr Code: 4821", "Preis: 5 €", "Kapitel 3", "Tag 2", "Prix : 12 €", "Kode Anda 4821", "Das Ticket: 7"]
)
def test_a_few_words_that_may_be_another_language_s_keep_their_digits(say, text):
    assert say(text) == text


@pytest.mark.parametrize(
    ("text", "language", "spoken"),
    [
        ("下午3点", "en", "下午三点"),
        ("我们下午3点见。", "de", "我们下午三点见。"),
        ("午後3時に会いましょう。", "en", "午後3時に会いましょう。"),
        ("午後3時に会いましょう。", "zh", "午後3時に会いましょう。"),
        ("第3章", "ja", "第3章"),
        ("Цена: 5", "en", "Цена: 5"),
        ("We will meet you at gate 3.", "zh", "We will meet you at gate three."),
        ("Apple iPhone 15 Pro", "zh", "Apple iPhone 十五 Pro"),
        ("iPhone 15", "zh", "iPhone 十五"),
        ("The word 北京 has 2 characters.", "en", "The word 北京 has two characters."),
        ("价格：￥100", None, "价格：一百元"),
        ("好的 ¥100", None, "好的 一百元"),
        ("￥100", None, "one hundred yuan"),
    ],
)
def test_the_writing_system_wins_over_a_language_that_cannot_be_right(say, text, language, spoken):
    assert say(text, language=language) == spoken
