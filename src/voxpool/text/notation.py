"""English notations that wetext misreads, rewritten as words and plain numbers: codes, fractions, ranges and signs."""

import unicodedata
from typing import Any

import regex

_DIGIT_NAMES = "zero one two three four five six seven eight nine".split()
_ALONE_BEFORE, _ALONE_AFTER = r"(?<![\w\p{Sc}]|[0-9][.,:/-]|\.)", r"(?!\w|[.,:/-][0-9])"
_CODES = (
    r"(?:\+?[0-9]{1,3}[ -]?)?\([0-9]{2,4}\) ?[0-9]{3,4}[ .-][0-9]{4}",  # (415) 555-1234
    r"\+[0-9]{1,3}(?:[ .-][0-9]{1,5}){1,4}[ .-][0-9]{2,8}",  # +44 20 7946 0958
    r"[0-9]{3}(?P<gap>[ .])[0-9]{3}(?P=gap)[0-9]{4}",
    r"(?!19|20)[0-9]{4}(?:[ -][0-9]{4}){3}",  # a card's number, but no list of years
    r"(?!\d+0-\d{3}0|9\d\d-10)(?:[0-9]{3}|[0-9]{5})-[0-9]{4}",  # 867-5309, but not 750-1250 or 998-1004
    r"0[0-9]{2,40}",
    r"\+?[0-9]{10,40}(?<!000)",
)
_PARTS = {2: "half", 3: "third", 4: "quarter"}
_USUAL_DENOMINATORS = {*range(2, 11), 16, 32, 64, 100, 1000}
_NUMBER = r"[0-9](?:[0-9]|[.,:](?=[0-9])){0,24}+"
_FRACTION = r"(?:(?P<whole>[0-9]{1,3})[ -])?(?P<top>[0-9]{1,3})/(?P<bottom>[0-9]{1,4})%?"
# Only where a group such as 000 could be no number of its own.
_SPACED_THOUSANDS = r"(?<![\w.,+]|[0-9] )[1-9][0-9]{0,2}(?=(?: [0-9]{3}){0,3} 0)(?: [0-9]{3}){1,4}(?! ?[0-9])"
# 2024-01 and 2024-01-15 are dates.
_RANGE = (
    rf"(?<![\w.,:/\p{{Sc}}]|\w-)(?P<sign>[$€£₹]?)(?P<first>{_NUMBER})(?P<unit>%|st|nd|rd|th|[kKM]| ?(?i:[ap]m)|)"
    rf"[-–](?P<second_sign>[$€£₹]?)(?!0[0-9]+(?![0-9:]))(?P<second>{_NUMBER})(?![/-][0-9])"
)


def _digit_by_digit(found: Any) -> str:
    groups = [" ".join(_DIGIT_NAMES[int(digit)] for digit in group) for group in regex.findall("[0-9]+", found[0])]
    return ("plus " if found[0].startswith("+") else "") + ", ".join(groups)


def _fraction(found: Any) -> str:
    """24/7, 50/50 and 9/11 are two numbers. A date such as 3/4 cannot be told from a fraction."""
    whole, top, bottom = found["whole"], int(found["top"]), int(found["bottom"])
    words = str(found[0].removesuffix("%"))
    if whole and top < bottom and bottom in _USUAL_DENOMINATORS:
        words = f"{whole} and " + (f"a {_PARTS[bottom]}" if top == 1 and bottom in _PARTS else f"{top}/{bottom}")
    elif top != 1 and (top >= max(bottom, 10) or bottom not in _USUAL_DENOMINATORS):
        words = words.replace("/", " over " if top >= 100 else " ")
    return f"{words} percent" if found[0].endswith("%") else words


def _range(found: Any) -> str:
    sign, first, unit, second_sign, second = found.group("sign", "first", "unit", "second_sign", "second")
    if len(first) < 4 and second.isdecimal() and not second.startswith("0"):
        second = f"{int(second):,}"  # so it is no year
    if sign and not second_sign:  # in $5-10 the currency is said once, at the end
        second_sign, sign = sign, sign if unit or regex.search(r"\.[0-9]{2}$", first) else ""
    return f"{sign}{first}{unit} to {second_sign}{second}"


_RULES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (_SPACED_THOUSANDS, lambda found: found[0].replace(" ", ",")),
        (rf"{_ALONE_BEFORE}(?:{'|'.join(_CODES)}){_ALONE_AFTER}", _digit_by_digit),
        (r"(?<=[0-9])(?=[¼-¾⅐-⅞])", " "),
        (r"[¼-¾⅐-⅞]", lambda found: unicodedata.normalize("NFKC", found[0]).replace("⁄", "/")),
        (r"(?<=[0-9]/[0-9]{1,4})[-–](?=[0-9])", " to "),
        (_ALONE_BEFORE + _FRACTION + _ALONE_AFTER, _fraction),
        (_RANGE, _range),
        (rf"{_ALONE_BEFORE}1000{_ALONE_AFTER}", "1,000"),  # or it is "ten hundred"
        (r"(?<=\b[0-9.]{1,12})x(?=[0-9.]{1,12}\b)(?<!\b0x)", " by "),
        (r"(?<=\b[0-9.]{1,12})x\b", " times"),
        (r"(?<=[0-9])/(?=(?:second|minute|hour|day|night|week|month|year|person|user)\b)", " per "),
        (r"(?<=[0-9])\+(?!\S*[0-9])", " plus"),
        (r"(?<!\S)~ ?(?=\p{Sc}?[0-9])", "about "),
        (r" ?± ?(?=[0-9])", " plus or minus "),
        (r"(?<=[0-9])¢", " cents"),
    )
]


def expand_notation(text: str) -> str:
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text
