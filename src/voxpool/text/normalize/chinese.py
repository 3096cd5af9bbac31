"""Numbers and signs in Chinese. wetext reads each with the characters around it, but for the forms it misreads."""

import regex

from voxpool.text.normalize.english.words import EMAIL, SITE
from voxpool.text.normalize.grammar import wetext_reads
from voxpool.text.normalize.rules import Cue, LanguageRules, Match, Reading, Rules, any_of, looks_like_fraction
from voxpool.text.normalize.units import CURRENCIES, OPERATORS, UNITS

_rules = Rules()

_NUMBER = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,4}(?![0-9])|[0-9]++)(?:\.[0-9]++)?+"
_START = r"(?<![0-9]|[0-9][.:/])"
_COUNTERS = (
    "个位名人次件条张本只台辆份家种项页篇元块角分秒天周岁米克斤吨升度倍万亿千百多余票步字例户套间座场笔公小美港欧英日"
)
_counts_something = Cue(after=f" ?(?!次列车)[{_COUNTERS}%]")


def digits(text: str, one: str = "幺") -> str:
    """Say a text's digits one by one, and nothing else of it. In codes, 1 is said as 幺."""
    return "".join(f"零{one}二三四五六七八九"[int(digit)] for digit in text if digit.isdigit())


def quantity(text: str) -> str:
    """Say a number as an amount, or digit by digit if it has a leading zero or over 12 digits."""
    whole, _, fraction = text.replace(",", "").partition(".")
    goes_by_digit = len(whole) == 1 or len(whole) > 12 or whole.startswith("0")
    # Without a unit, wetext would take 111 for a telephone number and 12.25 for a date.
    words = None if goes_by_digit else wetext_reads(f"{whole}元", "zh")
    words = words.removesuffix("元") if words else digits(whole, "一")
    return f"{words}点{digits(fraction, '一')}" if fraction else words


def _count(text: str) -> str:
    """Say a number of things, for which 2 is 两."""
    return "两" if text == "2" else quantity(text)


_rules.keep(f"{EMAIL}|{SITE}")
_follows_letters = Cue(before=r"(?-i:(?<![A-Za-z])[A-Z]{1,2})")
_is_code = Cue(
    before=r"(?:[证认密件货编号代验]码|邮编|[编单账帐卡工学尾证房]号|电话|手机|热线|传真|分机|QQ|PIN|ID|房间|航班|[拨请]打|拨|致电)"
    r"(?:号码?)?(?:是|为|就是|改为)?[:：]?\s*[“「【(（]?",
    after=r" ?(?:房间|室|次列车|航班|热线)|[,，]?是[您你]的.{0,6}码",
)


@_rules.rule(r"[(（]0[0-9]{2,3}[)）] ?[0-9]{3,4}[ -]?[0-9]{4}(?![0-9])")
def _landline(found: Match) -> Reading:
    """Say a telephone number that has its area's code in brackets."""
    return digits(found[0])


@_rules.rule(rf"{_START}(?:\+?[0-9]{{2,}}+(?:[ -][0-9]{{3,}}+){{0,4}})(?![.:/%][0-9]|%)")
def _code(found: Match) -> Reading:
    """Say a code or a telephone number digit by digit, and pass on a number that nothing shows to be one."""
    text = found[0]
    is_mobile = regex.fullmatch(r"(?:\+86[ -]?)?1[3-9][0-9][ -]?[0-9]{4}[ -]?[0-9]{4}", text)
    is_service = text.isdigit() and len(text) > 3 and _follows_letters(found)  # It is a train or a flight: G1234.
    is_code = is_mobile or (len(text) > 2 and _is_code(found))
    if is_service or (is_code and not _counts_something(found)):
        return f"加{digits(text)}" if text.startswith("+") else digits(text)
    return None


@_rules.rule(r"(?<![0-9.-])[0-9]++(?:-[0-9]++){2,3}")
def _code_with_dashes(found: Match) -> Reading:
    """Say a code such as a parcel's 3-2-1024, which is no date."""
    return "杠".join(map(digits, found[0].split("-"))) if _is_code(found) else None


@_rules.rule(
    rf"(?<![A-Za-z])(?P<sign>{any_of(CURRENCIES)}) ?(?:(?P<low>{_NUMBER})[-~])?(?P<amount>{_NUMBER}) ?"
    r"(?P<scale>[万亿]*)(?P<said>[美港欧歐日韩韓澳加]?元|英[镑鎊]|美金|比索|(?:人民|新?台|港)[币幣])?(?<! )"
)
def _money(found: Match) -> Reading:
    """Say an amount of money, with its currency after it."""
    low = f"{quantity(found['low'])}到" if found["low"] else ""
    unit = found["said"] if found["said"] not in (None, "元") else CURRENCIES[found["sign"]].chinese
    return f"{low}{_count(found['amount'])}{found['scale']}{unit}"


_YEAR = r"(?:1[0-9]|20)[0-9]{2}"


@_rules.rule(
    r"(?<![0-9.,])(?:[3-9][0-9]00|2[2-9]00|1000|(?<=(?:距今|已有|[长長][达達])[约約]? ?)[12][0-9]00"
    r"|2000(?= ?年前)|[12][0-9]00(?= ?年(?:的?(?:[历歷]史|文明)|之久)))(?= ?年)"
)
def _many_years(found: Match) -> Reading:
    """Say a round number of years, which is no date, as in 距今2000年."""
    return quantity(found[0])


@_rules.rule(rf"(?<=[(（])(?P<first>{_YEAR})(?P<dash> ?[-–—~] ?)(?P<last>{_YEAR})(?=[)）])")
@_rules.rule(
    rf"{_START}(?P<first>{_YEAR})(?:(?P<dash>[-–—~/])(?P<last>{_YEAR}|[1-9][0-9]))?(?= ?(?:年|[赛賽]季|[学學财財]年))"
)
@_rules.rule(rf"{_START}(?P<first>{_YEAR})(?=(?:[、至到和]{_YEAR})++ ?年|(?<=20[12].)[届屆级級款版春])")
def _years(found: Match) -> Reading:
    """Say years that 年 does not follow directly, as in 2023/24赛季, （1881-1936） and 2024届."""
    groups = found.groupdict()
    if not groups.get("last"):
        return None if found.string[found.end() :].lstrip().startswith("年") else digits(found[0], "一")
    return f"{digits(found['first'], '一')}到{digits(found['last'], '一')}"


@_rules.rule(r"(?<=第 ?)[0-9]++(?![.,][0-9])")
def _ordinal(found: Match) -> Reading:
    """Say the number after 第."""
    return str(regex.sub("^两(?=百)", "二", quantity(found[0])))


@_rules.rule(r"(?<![0-9.:])0(?P<value>[1-9])(?= ?[月日号点时])")
def _padded(found: Match) -> Reading:
    """Say a month, a day or an hour without its leading zero."""
    is_hour = found.string[found.end() :].lstrip().startswith("点")
    return _count(found["value"]) if is_hour else quantity(found["value"])


_rules.constant(r"2(?<![0-9.:第期周]2|[-~至到]2(?=次))(?= ?(?:点(?![0-9]++(?![分刻]))|次(?![方元])))", "两")
# wetext says 二 before these, and before any counter in traditional characters.
_rules.constant(
    r"2(?<![0-9./]2|[0-9][-~]2|(?:公元前?|民[国國])2)(?= ?[年倍個張點隻條輛種塊歲萬億間週](?![级級]))", "两"
)
_rules.constant(r"2(?<![0-9.]2)(?:(?=分之|单元|线城|手[车房]|时[0-9])|(?<=月 ?2)(?= ?日)|(?<=[A-Z]2)(?=层))", "二")
_rules.constant(r"/(?<=血压\D{0,4}[0-9]{2,3}/)(?=[0-9])|/(?<=[0-9]/)(?=[0-9]{2,3} ?mmHg)", "比")

_UNIT = any_of(unit for unit in UNITS if unit not in ("%", "‰", "in"))
_POWERS = {"²": "平方", "2": "平方", "³": "立方", "3": "立方"}
_MEASURE = rf"(?P<unit>{_UNIT})(?P<power>[²³]|(?<=m)[23])?"


@_rules.rule(
    rf"(?<![A-Za-z0-9]|[0-9][.:])(?P<amount>{_NUMBER}) ?{_MEASURE}(?:/(?P<per>{_UNIT})(?P<per_power>[²³])?)?"
    r"(?![A-Za-z0-9])"
)
def _measure(found: Match) -> Reading:
    """Say a number with its unit."""
    if found["per"] in ("h", "s") and found["unit"] in ("km", "m") and not _ends_range(found):
        return wetext_reads(found[0].replace(",", ""), "zh")  # It says 每小时十公里.
    unit = _POWERS.get(found["power"], "") + UNITS[found["unit"]].chinese
    per = f"每{_POWERS.get(found['per_power'], '')}{UNITS[found['per']].chinese}" if found["per"] else ""
    amount = quantity(found["amount"]) if "度" in unit else _count(found["amount"])
    return amount + unit + per


_ends_range = Cue(before="[-~至到]")
_rules.constant(r"/(?<=(?:[0-9] ?\p{Han}{1,3}|\p{Sc}[0-9.,]+)/)(?=\p{Han})", "每")


@_rules.rule(rf"{_START}(?:(?P<low>{_NUMBER})[-~](?=[0-9]))?(?P<amount>{_NUMBER}) ?(?P<sign>[%‰])")
def _percentage(found: Match) -> Reading:
    """Say a percentage, or a range of them."""
    prefix = "百分之" if found["sign"] == "%" else "千分之"
    return "到".join(prefix + quantity(amount) for amount in found.group("low", "amount") if amount)


_OPERAND = r"(?:-?\p{Sc}?[0-9(]|[A-Za-z](?![A-Za-z]))"
_EQUATION = r"[A-Za-z0-9.()+*×÷/ %\p{Sc}-]{1,40}"


@_rules.rule(rf" ?(?P<sign>{any_of(OPERATORS)})(?<![-=<>+]{{2}}(?<![<>=]=)) ?(?={_OPERAND})")
def _operator(found: Match) -> Reading:
    """Say a sign of arithmetic, or the sign of a number."""
    signed = {"+": "正", "−": "负"}.get(found["sign"])
    return signed if signed and not _follows_operand(found) else OPERATORS[found["sign"]][1]


_follows_operand = Cue(before=r"[A-Za-z0-9)%]|[0-9]\p{Han}")
_IN_EQUATION = rf"(?={_OPERAND})(?:(?={_EQUATION}(?:=|等[于於]))|(?<=={_EQUATION}))"
_rules.constant(rf" ?-(?<=[A-Za-z0-9)] ?-|% -) ?{_IN_EQUATION}", "减")
_rules.constant(rf" /(?<=[A-Za-z0-9)%] /) {_IN_EQUATION}", "除以")
# After a number with its unit, a dash is a range. After a name it is silent.
_rules.constant(
    rf" ?[-–—~](?<=(?:[0-9] ?(?:{_UNIT}|[%‰kKw]|[{_COUNTERS}年月号点时楼层级]{{1,2}})|[:：][0-9]{{2}}) ?.)"
    rf"(?<![A-Za-z][0-9]+[A-Za-z]+.) ?(?=-?\p{{Sc}}?[0-9])",
    "到",
)
_rules.constant(
    r"-(?<=[A-Za-z]-|[A-Za-z][0-9]+-|(?:歼|轰|运|直|苏|米格|图|伊尔|东风|红旗|碳|铀|钴|碘|铯)-)(?=[0-9])", ""
)
_rules.constant(r"-(?<![0-9¼-¾] ?-|--)(?=\p{Sc}?[0-9]|百分之)", "负")
_rules.constant(r"~(?<=[0-9] ?~)(?= ?-[0-9])", "到")
_rules.constant(r"\+(?<=[0-9万]\+)", "多")


@_rules.rule(r"(?<![0-9.])(?![0-9]{4}\.[01]?[0-9]\.)[0-9]++(?:\.[0-9]++){2}(?!\.?[0-9])")
def _version(found: Match) -> Reading:
    """Say a version such as "1.2.3"."""
    return "点".join(map(quantity, found[0].split(".")))


_HOTLINES = regex.compile(r"11[0249]|12[02]|12[0-9]{3}|100[018][06]|95[0-9]{3}")
_is_amount = Cue(before=r"(?:[是为共达有约分数于到了值量计价]|超过|[:：=+×*÷<>≤≥-])\s*", after=r" ?[=+×*÷]")
_may_be_called = Cue(before=r"[打叫报\n]", after=r"报警|急救|救护|火警|电话|接警|指挥")
_is_score = Cue(
    before=r"(?:比分|战成|战平|[以])\p{Han}{0,4} ?",
    after=r" ?(?:战胜|击败|获胜|不敌|负于|领先|落后|[大小险完]胜|战平|取胜)",
)
_is_ratio = Cue(before=r"(?:比[例率值数數]|配比)\p{Han}{0,3}[:：]? ?", after=r" ?的?比[例率分]")
_leads_to_minutes = Cue(after=" ?分")
_is_in_equation = Cue(before=r"[=+×÷] ?", after=r" ?(?:[=+×÷]|等[于於])")
_CONTEXT = regex.compile(r"\p{Han}{0,4}")


# The lowest pattern is tried first, and takes a number with the dashes inside it. The others take what that leaves.
@_rules.rule(r"[0-9]++(?:\.[0-9]++)?")
@_rules.rule(r"[0-9](?:[0-9]|[.:：/](?=[0-9])){0,60}+")
@_rules.rule(
    r"[BO]2[BO]|(?<![0-9])[0-9](?:[0-9]|(?:[.:/]|：(?=[0-5][0-9](?![0-9]))| ?[-–—~] ?| / |,(?=[0-9]{3}(?![0-9])))"
    r"(?=[0-9])|(?<=[-–—~/] )[0-9]){0,60}+"
    r"(?: ?(?:[ap]\.m\.|[ap]m|w)(?![A-Za-z]))?"
)
def _number(found: Match) -> Reading:
    """Say any other number: an amount, a score, a time, a date or a hotline."""
    text = regex.sub(r" ?[–—-] ?", "-", found[0].replace("：", ":"))
    may_be_date = regex.fullmatch(r"0[1-9]\..*|(?:19|20)[0-9]{2}\.0[1-9]", text)
    if regex.fullmatch(_NUMBER, text) and ("," in text or ("." in text and not may_be_date)):
        return quantity(text)
    text = text.replace(",", "")
    if (_is_score(found) or (":" in text and _is_ratio(found))) and regex.fullmatch(r"[0-9]{1,3}[-:][0-9]{1,3}", text):
        return "比".join(map(quantity, regex.split("[-:]", text)))
    if regex.fullmatch(r"(?:[01]?[0-9]|2[0-3]):[0-5][0-9]", text):
        time = wetext_reads(regex.sub("^0:", "00:", text), "zh")  # In its context, 约9:30 would be a ratio.
        return time and (time.removesuffix("分") if _leads_to_minutes(found) else time)
    spoken = _read_in_context(text, found)
    if "/" in text and "分之" in spoken:
        return _checked_fraction(text, found) or spoken
    if text.isdigit() and "幺" in spoken and text[0] != "0":
        hotline = _HOTLINES.fullmatch(text) and not _is_amount(found) and (len(text) > 3 or _may_be_called(found))
        return spoken if hotline else quantity(text)
    return spoken.replace("减", "到" if text.count("-") == 1 else "杠")  # A sum's dashes are claimed already.


def _checked_fraction(text: str, found: Match) -> str | None:
    """Return what to say in place of wetext's fraction: a division, or a possible date as it is. None accepts it."""
    parts = regex.fullmatch(r"([0-9]+) ?/ ?([0-9]+)", text)
    if parts and _is_in_equation(found):
        return f"{quantity(parts[1])}除以{quantity(parts[2])}" if int(parts[1]) >= int(parts[2]) else None
    return None if parts and looks_like_fraction(int(parts[1]), int(parts[2])) else str(found[0])


def _read_in_context(text: str, found: Match) -> str:
    """Let wetext read a number between the characters around it, or alone if it would change those."""
    before = _CONTEXT.match(found.string[: found.start()].rstrip(" ")[::-1])[0][::-1]
    after = _CONTEXT.match(found.string[found.end() :].lstrip(" "))[0]
    spoken = wetext_reads(before + text + after, "zh") or ""
    if spoken.startswith(before) and spoken.endswith(after) and len(spoken) > len(before + after):
        return spoken[len(before) : len(spoken) - len(after)]
    return wetext_reads(text, "zh") or str(found[0])


# The dash of a range is still there if another rule has taken one of its numbers, as in 3-5℃ and 第1-3章.
_rules.constant(r"[-–—~](?<=(?<![A-Za-z0-9.-])[0-9.]+.|-[0-9.]+~)(?=\p{Sc}?[0-9.]++(?!-))", "到")
_rules.constant(f" (?<=[0-9] )(?=[{_COUNTERS}年月号])|(?<=[第年月]) (?=[0-9])", "")


def _date(day: str, month: str, year: str) -> str:
    """Say the parts of a date that are given."""
    words = f"{digits(year, '一')}年" if year else ""
    for number, unit in ((month, "月"), (day, "日")):
        if number:
            words += quantity(str(int(number))) + unit
    return words


CHINESE = LanguageRules(
    code="zh",
    number_rules=[_rules],
    say_digit=digits,
    say_cardinal=quantity,
    say_ordinal=lambda text: f"第{quantity(text)}",
    say_date=_date,
    address_signs={"@": "艾特", ".": "点", "-": "杠", "_": "下划线", "+": "加", "/": "斜杠"},
)
