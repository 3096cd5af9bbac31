"""Money, fractions and measures in English."""

import unicodedata

import regex

from voxpool.text.normalize.english.codes import counts_something
from voxpool.text.normalize.english.numerals import IN_EQUATION, NUMBER, OPERAND, START, in_pairs, quantity, read
from voxpool.text.normalize.rules import Cue, Match, Reading, Rules, any_of, looks_like_fraction
from voxpool.text.normalize.units import CURRENCIES, UNITS, Name

AMOUNT_RULES = _rules = Rules()

# A decimal comma, as in 19,5, shows that the text, or this number, is not English.
_rules.keep(
    r"(?=[0-9])(?<![0-9.,])(?:[0-9]{1,3}(?:\.[0-9]{3}){2,}(?:,[0-9]++)?|[0-9.]++,[0-9]{1,2})(?![0-9]|[.,][0-9])"
)

# In these currencies a point may divide thousands, as in "Rp 50.000".
_rules.keep(r"(?:\bRp\.?|\bIDR|R\$|[€₫₺]) ?[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9]|[.,][0-9]| ?[a-z]*illion| ?[mb]n?\b)")


@_rules.rule(r"(?=[0-9])(?<![0-9.])[0-9]++(?:\.[0-9]++){2,}")
def _version(found: Match) -> Reading:
    """Say a version such as "1.2.3"."""
    return " point ".join(map(quantity, found[0].split(".")))


_CURRENCY = any_of(CURRENCIES)
_CODE = any_of(code for code in CURRENCIES if code.isalpha() and code.isupper())
_SCALES = {
    "k": "thousand",
    **dict.fromkeys(["m", "mm", "mn", "mil", "mln"], "million"),
    **dict.fromkeys(["b", "bn", "bln"], "billion"),
    **dict.fromkeys(["t", "tn", "trn"], "trillion"),
    "l": "lakh",
    "cr": "crore",
}
_SCALE = (
    r"(?: ?(?i:thousand|[mb]illion|trillion|lakhs?|crores?|[mbt]n|[mb]ln|trn|mil|cr)| ?MM|[kKmMbBTL]"
    r"| [kKmMbB](?![-&]\w|/c\b))\b"
)
_SIGN = rf"(?<![A-Za-z])(?:(?P<code>{_CODE}) ?(?=\p{{Sc}}))?(?P<sign>{_CURRENCY}) ?"
# A currency that is named after an amount, as in "$20 CAD" or "$100 Mexican pesos".
_NAMED = (
    rf"{_CODE}|(?:U\.S\. |(?:\p{{Lu}}\p{{L}}+ ){{1,2}})?(?:dollar|peso)s?|[Ee]uros?|pounds|(?<=£\S+ )pound"
    r"|Dollars|yen|yuan|rupees|bucks"
)
_HUNDREDTHS = {
    "dollar": ("cent", "cents"),
    "euro": ("cent", "cents"),
    "pound": ("penny", "pence"),
    "rupee": ("paisa", "paise"),
}


@_rules.rule(rf"{START}(?P<euros>[0-9]{{1,3}})€(?P<cents>[0-9]{{2}})(?!\w|[.,][0-9])")
def _euros_and_cents(found: Match) -> Reading:
    """Say a price such as "5€50", whose sign stands for the decimal point."""
    return _say_money(f"{found['euros']}.{found['cents']}", None, CURRENCIES["€"], with_unit=True)


@_rules.rule(
    rf"{_SIGN}(?P<low>[0-9]{{1,3}}(?:\.[0-9]+)?)(?=(?:[-–]| to | and (?<=[Bb]etween \S+ and ))(?P=sign)"
    rf"(?P<high>[0-9]+(?:\.[0-9]+)?){_SCALE})"
)
def _start_of_range(found: Match) -> Reading:
    """Say the "$3" of "$3 to $4 billion" without its currency, since it is not three dollars."""
    return quantity(found["low"]) if float(found["low"]) < float(found["high"]) else None


@_rules.rule(rf"{_SIGN}(?P<amount>{NUMBER})(?P<scale>{_SCALE})?")
@_rules.rule(
    rf"{START}(?<!\p{{Sc}} ?)(?P<amount>{NUMBER})(?P<scale>{_SCALE})? ?(?P<sign>{_CURRENCY})(?!\w|\.?[0-9]| [0-9]"
    rf"(?<=\p{{Sc}} .))"
)
@_rules.rule(
    rf"{_SIGN}(?P<minus>[-−])?(?:(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?(?:[-–]| to )(?={NUMBER}(?!%)))?"
    rf"(?P<amount>{NUMBER})(?P<scale>{_SCALE})?(?:[ -](?P<named>{_NAMED})\b)?"
)
def _money(found: Match) -> Reading:
    """Say an amount of money, or a range such as "$5-10", in which the currency is said once."""
    groups = found.groupdict()
    if groups.get("low") and counts_something(found):  # As in "from $5 to 10 people".
        return None
    currency = _find_currency(groups.get("code") or found["sign"], groups.get("named") or "")
    if _follows_article(found):  # As in "a twenty dollar bill".
        currency = currency._replace(many=currency.one)
    words = _say_money(found["amount"], found["scale"], currency, with_unit=True)
    if groups.get("low"):
        shares_scale = found["scale"] and not found["low_scale"]  # As in "$1.5-2 million".
        low = _say_money(found["low"], found["low_scale"], currency, with_unit=False)
        words = f"{quantity(found['low']) if shares_scale else low} to {words}"
    return f"minus {words}" if groups.get("minus") else words


_follows_article = Cue(before=r"(?-i:\ban?|(?<!\w ?)An?) ")


def _find_currency(sign: str, named: str) -> Name:
    """Return the currency that is named after an amount, or else that of its sign, which many currencies share."""
    if CURRENCIES[sign].many.endswith(named):
        return CURRENCIES[sign]
    return CURRENCIES.get(named) or Name(named.removesuffix("s"), named, "")


def _say_money(amount: str, scale: str | None, currency: Name, *, with_unit: bool) -> str:
    """Say one amount. One that has cents gets its units even without `with_unit`."""
    scale = (scale or "").strip().lower()
    whole, _, fraction = amount.partition(".")
    fraction = fraction.rstrip("0")
    hundredths = _HUNDREDTHS.get(currency.one.split()[-1])
    if scale or len(fraction) > 2 or (fraction and not hundredths):
        number = quantity(f"{whole}.{fraction}" if fraction else whole or "0")
        return " ".join(filter(None, (number, _SCALES.get(scale, scale), currency.many if with_unit else "")))
    number = quantity(whole or "0")
    units = f"{number} {currency.one if whole == '1' else currency.many}"
    if not fraction or not hundredths:
        return units if with_unit else number
    num_cents = int(fraction.ljust(2, "0"))
    one, many = hundredths
    cents = f"{quantity(str(num_cents))} {one if num_cents == 1 or currency.many == currency.one else many}"
    return f"{units} and {cents}" if whole.strip("0") else cents


_is_score = Cue(
    before=r"\b(?:(?:scor|rat|grad)(?:e[ds]?|ings?)|mark(?:s|ed)?)(?: \w+){0,3}:? "
    r"|\b(?:got|gets?|gave it|give it) (?:an? )?",
    after=r" (?:stars|points|marks|correct|on the (?:test|exam|quiz))\b",
)
_is_place = Cue(before=r"\b(?:page|step|part|slide|question|round|lap|episode|day|attempt|epoch|item) ")
_is_day = Cue(
    before=r"\b(?:on|by|from|before|due|until|since|dated?|expires|exp\.?|(?:mon|tues|wednes|thurs|fri|satur|sun)day)"
    r"[:,]? "
)
_is_in_equation = Cue(before=r"[=≈+×÷] ?", after=r" ?[=≈+×÷]")
_leads_to_whole = Cue(
    after=r"[ -](?:off?|price|full|inch(?:es)?|(?:cup|(?:tea|table)spoon|pound|ounce|mile|hour)s?|tb?sp|lbs?|oz)\b"
)
_rules.constant(r"/(?<=(?<![0-9./])[0-9]\.[0-9]/)(?=(?:5|10)(?![0-9]|[./][0-9]))", "out of")
_rules.constant(rf"/(?<=[\w)%] /)(?= {OPERAND}){IN_EQUATION}", "divided by")
_VULGAR = r"[¼-¾⅐-⅞]"


@_rules.rule(
    rf"(?=[0-9¼-¾⅐-⅞])(?<![\w\p{{Sc}}]|[0-9][.,:/]|\p{{L}}-)(?:(?P<whole>[0-9]{{1,3}})(?:[ -]|(?={_VULGAR})))?"
    rf"(?P<part>[0-9]{{1,6}}(?:/| / |⁄)[0-9]{{1,6}}+(?i:th|rd)?|{_VULGAR})(?![0-9]|[.,:/][0-9])"
)
def _fraction(found: Match) -> Reading:
    """Say two numbers with a slash as a fraction, a score, a page, a season or a blood pressure. A date stays."""
    above, below = regex.findall("[0-9]+", unicodedata.normalize("NFKC", found["part"]))
    top = int(above)
    bottom = int(below)
    pair = f"{quantity(above)} {{}} {quantity(below)}"
    if found["whole"] and bottom <= 100 and top < 10 + bottom:
        mixed = read(f"{found['whole']} {top}/{bottom}")
        if bottom < 10 or (top < bottom and bottom in (10, 16, 32, 64, 100)):
            return mixed and mixed.replace("and one quarter", "and a quarter")
    # "½" and "1/12th" can be nothing else.
    is_surely_fraction = "/" not in found["part"] or found["part"][-1].isalpha() or _leads_to_whole(found)
    if _is_score(found) and top <= bottom and not is_surely_fraction:
        return {"part": pair.format("out of")}
    if _is_place(found):
        return {"part": pair.format("of")}
    if 1900 < top < 2100 and bottom in (top + 1, (top + 1) % 100):  # It is a season.
        return {"part": f"{in_pairs(above)} to {in_pairs(below)}"}
    if (top, bottom) in ((24, 7), (9, 11), (20, 20)) or (top + bottom == 100 and top % 5 == 0 and bottom <= 50):
        return {"part": f"{quantity(above)} {quantity(below)}"}
    if 80 <= top < 300 and 40 <= bottom < top:  # It is a blood pressure.
        return {"part": pair.format("over")}
    if top >= bottom and found["part"][-1].isdigit():
        return {"part": pair.format("divided by") if _is_in_equation(found) else found["part"]}
    is_unclear = _is_day(found) or not (looks_like_fraction(top, bottom) or _is_in_equation(found))
    if above.startswith("0") or below.startswith("0") or (is_unclear and not is_surely_fraction):
        return {"part": found["part"]}  # It may be a date, and nothing says which number is the month.
    return {"part": read(f"{top}/{bottom}") or found["part"]}


@_rules.rule(r"\b(?P<feet>[1-9])['′] ?(?P<inches>1[01]|[0-9])(?:\"|″|''|(?![\w']))")
def _height(found: Match) -> Reading:
    """Say a height in feet and inches."""
    return f"{quantity(found['feet'])} foot {quantity(found['inches'])}"


UNIT = any_of(UNITS)
_POWERS = {
    "²": "square ",
    "2": "square ",
    "sq": "square ",
    "³": "cubic ",
    "3": "cubic ",
    "cu": "cubic ",
    "fl": "fluid ",
}
_POWER = r"(?P<power>(?<=m|ft|in|mi|yd)(?:[²³]|(?<=m|ft)[23]))?"
# These cues tell whether a letter is a unit. It is none in "12 in a box", "5m people", "iPhone 5s", "2 W 34th".
_is_inches = Cue(
    before=r"[0-9]|(?:ft|feet|foot)\.? [0-9.]+ |[0-9] ?[x×] ?[0-9.]+ ",
    after=r"\.?,? (?:long|wide|tall|high|deep|thick)\b|\. (?-i:[a-z])|[²³)]",
)
_is_minutes = Cue(before=r"[0-9] ?h ?[0-9]+ ?", after=r" (?:ago|later|[0-9]+ ?s)\b")
_is_no_length = Cue(before=r"\b(?:in|for|every|wait|after|took|takes|worth) [0-9]+", after=r" (?:left|remaining)\b")
_is_length = Cue(
    before=r"(?:[0-9]{3}|[0-9] |\b(?:length|height|width|depth|distance|radius|diameter|r[au]n|walk|sw[ai]m|jump)"
    r"(?:s|ed)?\b.{1,30}|[0-9]m? ?[x×] ?[0-9.]+)",
    after=r"/| ?[x×] ?[0-9]| (?:long|tall|high|wide|deep|thick|away|apart|above|below|ahead|behind|in \w+(?:th|ght))\b",
)
_is_seconds = Cue(
    before=r"(?:\b(?:in|took|takes?|after|every|for|wait|rest|timeout|within|about|of|is|was|lasts?|lasted) |[0-9]m ?"
    r"|[:.(])[0-9]+|[0-9] ",
    after=r" (?:long|ago|left|later|timeout|delay)\b|/",
)
_is_label = Cue(
    before=r"(?:\b(?:seat|room|row|gate|flat|apt\.?|apartment|unit|size|model|route|figure|fig\.) |"
    r"(?-i:[A-Za-z]))[0-9]+ ?"
)
_is_one = Cue(
    before=r"(?<![0-9.,/]|[0-9] ?[-–x×] ?|to )1 ?|[0-9]-|\ban? [0-9.,]+ ?|(?<![0-9] ?)(?:\b[0-9]/[0-9]|[¼-¾⅐-⅞]) ?"
)


@_rules.rule(
    rf"(?<=[0-9¼-¾⅐-⅞][ -]?|illion )(?![ -])(?:(?P<kind>sq|cu|fl)\.? )?(?P<unit>{UNIT}){_POWER}"
    r"(?:(?<=[%°º‰¢℃℉])|(?![\w'&]|-[0-9\p{Lu}](?<=\p{Lu}-.)))(?P<dot>(?<=ft|in|lbs?|oz|mi|min|sec|hrs?|yd|sp)\."
    r"(?= [a-z0-9]))?"
)
def _unit(found: Match) -> Reading:
    """Say the unit after a number, in the singular or the plural. Pass on what may be a word or a label there."""
    unit = "min" if found["unit"] == "m" and _is_minutes(found) else found["unit"]
    power = _POWERS.get(found["kind"] or found["power"], "")
    if not power and _may_be_no_unit(unit, found):
        return None
    return power + (UNITS[unit].one if _is_one(found) else UNITS[unit].many)


def _may_be_no_unit(unit: str, found: Match) -> bool:
    """Tell whether "in", or a single letter, may be something other than a unit where it stands."""
    if unit == "in":
        return not (_is_inches(found) or found["dot"])
    if len(unit) > 1 or not unit.isalpha():
        return False
    # In the news, "2.5m" is more often millions than meters.
    if unit == "m" and (_is_no_length(found) or counts_something(found) or not _is_length(found)):
        return True
    if unit == "s" and not _is_seconds(found):
        return True
    if unit.isupper() and regex.match(r"\.? [\p{Lu}0-9]|[0-9]", found.string[found.end() :]):
        return True
    return _is_label(found) or found.string[found.start() - 1] == "-"


_PERIODS = "second|minute|hour|day|night|week|month|year|person|user|seat|share|unit|item|mile|gallon|pound"


@_rules.rule(
    rf"/(?:(?<=(?:[0-9] ?(?:{UNIT}|[kKM€]|cc)?[²³]?(?:/\w+)?)/)(?P<unit>{UNIT}|d){_POWER}"
    rf"|(?<=[0-9](?: ?\p{{L}}++|€)?(?:/\w+)?/)(?P<period>{_PERIODS}))(?P<squared>²)?(?!\w)"
)
def _per(found: Match) -> Reading:
    """Say the slash before a unit as "per"."""
    unit = found["period"] or ("day" if found["unit"] == "d" else UNITS[found["unit"]].one)
    words = f"per {_POWERS.get(found['power'], '')}{unit}"
    return f"{words} squared" if found["squared"] else words
