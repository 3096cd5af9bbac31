"""Numbers, money and symbols into English or Chinese words.

wetext reads the numbers, but is shown nothing else: given whole sentences it turns "Sun rose" into "Sunday rose",
escapes quotes and rewrites pronunciation hints. The forms that it misreads are put into ones that it knows.
"""

import unicodedata
from collections.abc import Callable
from typing import Any

import regex

from voxpool.text.cleanup import HINT
from voxpool.text.language import Language
from voxpool.text.notation import expand_notation

Reader = Callable[[str, str], str]  # (text, language) to words: NumberReader.read

_HINT = regex.compile(f"({HINT})")
_DIGIT = regex.compile(r"[0-9０-９¼-¾⅐-⅞]")
_AMOUNT = r"(?P<whole>[0-9]{1,3}(?:,[0-9]{3}){1,5}(?![0-9])|[0-9]{1,18})(?:\.(?P<fraction>[0-9]+))?"
_OPERATORS = {
    "×": ("times", "乘"),
    "*": ("times", "乘"),
    "÷": ("divided by", "除以"),
    "+": ("plus", "加"),
    "−": ("minus", "减"),
    "=": ("equals", "等于"),
    "≈": ("is about", "约等于"),
    "≠": ("is not", "不等于"),
    "<": ("is less than", "小于"),
    ">": ("is greater than", "大于"),
    "≤": ("is at most", "小于等于"),
    "≥": ("is at least", "大于等于"),
}
_OPERATOR = regex.compile(rf"(?<=[0-9)%] ?|\b[a-z] ?) ?([{''.join(_OPERATORS)}]) ?(?=-?[0-9(\p{{Sc}}]|[a-z]\b)")
_MINUS = regex.compile(r"(?<=[0-9)]) - (?=[0-9(][^=,]{0,30}=)|(?<=[0-9])-(?=[0-9.]+ ?=)")  # otherwise a range

_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents", "美元"),
    "€": ("euro", "euros", "cent", "cents", "欧元"),
    "£": ("pound", "pounds", "penny", "pence", "英镑"),
    "₹": ("rupee", "rupees", "paisa", "paise", "卢比"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_ENGLISH_MONEY = regex.compile(
    rf"(?:US)?(?P<sign>[$€£₹]) ?{_AMOUNT}(?: (?P<scale>thousand|[mb]illion|trillion)\b|(?P<scale>[kKmMB]|bn)\b)?"
    rf"|(?<![\d.,]){_AMOUNT} ?(?P<sign>€)"
)
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_UNIT = r"(?:km/h|mph|[kcm]m|[km]g|m[lL]|lbs?|oz|ft|ms|[kKMGT]B|[kMG]?Hz|kWh?|°[CF]|[AP]M|[ap]m)\b|%"
_ENGLISH_NUMBER = regex.compile(
    rf"(?:\b{_MONTH}\.? (?:[0-9]{{1,2}}(?:st|nd|rd|th)?, (?=[0-9]{{4}}\b))?|(?<!\S)[-.]|¥)?"
    rf"[0-9](?:[0-9]|[.,:/-](?=[0-9])){{0,60}}"
    rf"(?:(?P<decade>(?<=0)'?s\b)|(?:st|nd|rd|th)\b| ?(?:{_UNIT})| {_MONTH}(?: [0-9]{{4}}\b)?)?"
)
_POWERS = str.maketrans("23", "²³")
_ENGLISH_RULES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<![0-9] (?:\p{Lu}\w+ ){1,2})\bDr\.(?= \p{Lu})", "Doctor"),  # but not in 12 Elm Dr.
        (r"\bMr\.?(?= \p{Lu})", "Mister"),
        (r"\bMrs\.?(?= \p{Lu})", "Missus"),
        (r"\bProf\.(?= \p{Lu})", "Professor"),
        (r"\be\.g\.", "for example"),
        (r"\bi\.e\.", "that is"),
        (r"\bvs\b\.?", "versus"),
        (r" & ", " and "),
        (r"\bNo\. (?=[0-9])|(?:#|№ ?)(?=[0-9])", "number "),
        (r"[℃℉\u3380-\u33df]", lambda found: unicodedata.normalize("NFKC", found[0]).translate(_POWERS)),
        (r"(?<=[0-9]) ?(k?)m²", lambda found: f" square {'kilo' * len(found[1])}meters"),
        (r"(?<=[0-9]) ?[µμ]m\b", " micrometers"),
        (r"(?<=[0-9]) ?([apAP])\.[mM](?:\.(?! \p{Lu}|$))?", lambda found: f" {found[1].upper()}M"),
        (r"(?<=[0-9])–(?=[0-9])", " to "),
        (r"(?<=[0-9])\^(?=[0-9])", " to the power of "),
        (r"(?<=[0-9])°(?![CF])", " degrees"),
        (r"(?<!\S)−(?=[0-9])", "-"),
        (r"\b([3-7])' ?([0-9]{1,2})\"", r"\1 foot \2"),
        (r"(?<![0-9.])[0-9]+(?:\.[0-9]+){2,}", lambda found: found[0].replace(".", " point ")),  # a version
    )
]
_BARE_SCALE = regex.compile(r"^(negative |minus )?(?=hundred|thousand)")

_CHINESE_MONEY = regex.compile(rf"(?P<sign>[$€£₹¥￥]) ?{_AMOUNT}(?P<scale> ?[万亿]+)?(?: ?美?元)?")
_CHINESE_GROUPED = regex.compile(r"(?<![0-9.,])[0-9]{1,3}(?:,[0-9]{3}){1,4}(?:\.[0-9]+)?(?![0-9%])")
_CHINESE_PHRASE = regex.compile(r"[\p{L}\p{N} .:/%°℃~+-]{1,120}(?![0-9])|[0-9]{1,120}")


def has_numbers(text: str, language: Language) -> bool:
    """Whether `normalize` may call its reader."""
    return language != "other" and _DIGIT.search(_HINT.sub("", text)) is not None


def normalize(text: str, language: Language, read: Reader) -> str:
    """Text in other languages is returned as it is: the model reads their digits better than English words."""
    if language == "other":
        return text
    spell = _english if language == "en" else _chinese
    pieces = _HINT.split(text)  # hints are at the odd places
    pieces[::2] = [spell(_MINUS.sub("−", piece), read) for piece in pieces[::2]]
    return "".join(pieces)


def _english(text: str, read: Reader) -> str:
    def in_words(found: Any) -> str:
        words = _BARE_SCALE.sub(r"\1one ", read(found[0].removesuffix(found["decade"] or ""), "en"))
        if found["decade"]:
            words = f"{words[:-1]}ies" if words.endswith("y") else f"{words}s"
        before, after = found.string[: found.start()][-1:], found.string[found.end() :][:1]
        return f"{' ' * before.isalpha()}{words}{' ' * after.isalpha()}"

    text = _OPERATOR.sub(lambda found: f" {_OPERATORS[found[1]][0]} ", text)
    text = expand_notation(text)
    for pattern, replacement in _ENGLISH_RULES:
        text = pattern.sub(replacement, text)
    return str(_ENGLISH_NUMBER.sub(in_words, _ENGLISH_MONEY.sub(_english_money, text)))


def _english_money(found: Any) -> str:
    unit, units, subunit, subunits, _ = _CURRENCIES[found["sign"]]
    whole, fraction, scale = int(found["whole"].replace(",", "")), found["fraction"] or "", found["scale"] or ""
    if scale or len(fraction) > 2:
        amount = f"{whole:,}.{fraction}".rstrip(".")
        return " ".join(filter(None, (amount, _SCALES.get(scale.lower(), scale), units)))
    cents = int(fraction.ljust(2, "0"))
    # Grouped by commas, or 1204 would be read as a year.
    amounts = [f"{whole:,} {unit if whole == 1 else units}"] if whole or not cents else []
    if cents:
        amounts.append(f"{cents} {subunit if cents == 1 else subunits}")
    return " and ".join(amounts)


def _chinese(text: str, read: Reader) -> str:
    def quantity(number: str) -> str:  # without a unit, 1204 would be read digit by digit
        return read(number.replace(",", "") + "元", "zh").removesuffix("元")

    def money(found: Any) -> str:
        amount = quantity(f"{found['whole']}.{found['fraction'] or ''}".rstrip("."))
        unit = _CURRENCIES[found["sign"]][-1] if found["sign"] in _CURRENCIES else "元"
        return amount + str(found["scale"] or "").strip() + unit

    def phrase(found: Any) -> str:
        words: str = found[0].strip()
        return str(found[0].replace(words, read(words, "zh")) if _DIGIT.search(words) else found[0])

    text = _OPERATOR.sub(lambda found: _OPERATORS[found[1]][1], text)
    text = _CHINESE_GROUPED.sub(lambda found: quantity(found[0]), _CHINESE_MONEY.sub(money, text))
    return str(_CHINESE_PHRASE.sub(phrase, text))
