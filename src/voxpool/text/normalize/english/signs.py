"""The last of the English rules: signs, ranges and plain numbers."""

import unicodedata

import regex

from voxpool.text.normalize.english.amounts import UNIT
from voxpool.text.normalize.english.dates import MERIDIEM, is_year
from voxpool.text.normalize.english.numerals import (
    IN_EQUATION,
    NUMBER,
    OPERAND,
    START,
    digits,
    in_pairs,
    quantity,
    read,
)
from voxpool.text.normalize.rules import Cue, Match, Reading, Rules, any_of
from voxpool.text.normalize.units import OPERATORS

SIGN_RULES = _rules = Rules()

_EQUATION = r"[\w.()+*×÷/^ −-]{1,40}="


@_rules.rule(rf"(?:{any_of(OPERATORS)})(?<![-=<>+]{{2}}(?<![<>=]=)|[A-Za-z]{{2}}\+)(?= ?{OPERAND})")
def _operator(found: Match) -> Reading:
    """Say a sign of arithmetic."""
    return OPERATORS[found[0]][0]


_rules.constant(
    rf"-(?<=(?:[0-9)]|(?<![A-Za-z])[a-z]) ?-)(?= ?{OPERAND})(?:(?={_EQUATION})|(?<==[\w.()+*×÷/^ -]{{1,40}}))", "minus"
)
_rules.constant(rf"[-–](?<=(?:[0-9)%]|\b[a-z]) .)(?= {OPERAND}){IN_EQUATION}", "minus")
_rules.constant(r"[-−–](?<=(?:^|[\s(\[=:,;~/<>≤≥×*^\"“?]).)(?<![0-9%][ :]?.)(?=\p{Sc}?\.?[0-9])", "minus")
_rules.constant(r"\+(?<=[0-9%]\+)", "plus")
_rules.constant(r"\^(?<=[\w)]\^)(?=-?[0-9])", "to the power of")
_rules.keep(r"no\.(?<=\b(?:sa(?:ys?|id|ying)|answer(?:ed| is| was)|voted?|[Yy]es or) no\.)")  # "I said no. 5 did too."
_rules.constant(r"(?:\b[Nn]o\.|№)(?= ?[0-9])|#(?<!\w#)(?=[0-9]+\b)", "number")
_rules.constant(r"§(?= ?[0-9])", "section")
_rules.constant(r"x(?<=\b(?!0x)[0-9.]{1,12} ?x)(?= ?[0-9](?![^=.,]{0,20}=))", "by")
_rules.constant(
    r"x(?<=\b(?!0x)[0-9.]{1,12} ?x)(?:(?= ?[0-9])|(?<! x)(?<![=+−-] ?[0-9]+x)(?=[.,]? [a-z]{2}|[.,]?$|,))", "times"
)


@_rules.rule(r"(?<=[0-9]|\b[a-z])⁻?[⁰¹²³⁴-⁹]+")
def _exponent(found: Match) -> Reading:
    """Say a raised number as a power."""
    power = unicodedata.normalize("NFKC", found[0])
    if power.startswith("−"):
        return f"to the power of minus {quantity(power[1:])}"
    return {"2": "squared", "3": "cubed"}.get(power) or f"to the power of {quantity(power)}"


_RANGE_START = (
    rf"(?<![\w.,:/]|\w-)\p{{Sc}}?[0-9][0-9.,:/]*(?<=[0-9])(?:st|nd|rd|th|[kKMB]|bn|'?s| ?{MERIDIEM}| ?{UNIT})?"
)
_is_heading = Cue(before=r"(?-i:\p{Lu})\w+\.? [0-9]+ ")  # As in "Chapter 1 - 5 ways".


@_rules.rule(
    rf"(?P<dash>[-–~])(?:(?<={_RANGE_START}.)|(?<={_RANGE_START} .) )"
    rf"(?=[-−]?\p{{Sc}}?(?!0[0-9]+(?![0-9:./]))[0-9][0-9.,:/]*+(?!-\w))"
)
def _range(found: Match) -> Reading:
    """Say the dash between two numbers as "to", unless it follows the number of a heading."""
    if _is_heading(found) and not regex.match(r"[0-9]+(?::| ?[ap]m|$|\.)", found.string[found.end() :]):
        return None
    return {"dash": "to"}


_rules.constant(r"~(?<!\w~)(?= ?\p{Sc}?[0-9])", "about")
# As in "16:9", but not in "Genesis 1:1".
_rules.constant(r":(?<=(?<![0-9:]|\p{Lu}\p{Ll}{2,}\.? )[0-9]+:)(?=[0-9](?![0-9:]))", "to")


@_rules.rule(rf"{START}(?:[0-9]{{1,3}}(?:,[0-9]{{3}}){{1,3}}|[0-9]{{1,12}})(?i:st|nd|rd|th)\b")
def _ordinal(found: Match) -> Reading:
    """Say a number such as "21st"."""
    return read(found[0].lower())


_opens_counted_range = Cue(
    after=rf"(?: ?[-–] ?| to | and | or )[0-9,.]+(?: ?(?-i:(?!in\b){UNIT})(?!\w)| (?!was|has|is|as)[a-z]+s\b| people)"
)
_closes_range = Cue(before=r"(?<![0-9])(?:[0-9]{1,3}|[0-9]{5,}) ?[-–] ?")
_is_in_word = Cue(before=r"(?<![0-9])[A-Z]|[0-9]/|#")


@_rules.rule(START + NUMBER)
def _number(found: Match) -> Reading:
    """Say a plain number as a code, a year or an amount, by the words around it."""
    text = found[0]
    if text.isdigit() and len(text) > 3 and text[0] != "0" and _is_in_word(found):
        return in_pairs(text) if len(text) == 4 else digits(text)
    may_be_year = text.isdigit() and len(text) == 4 and text[0] != "0" and not _closes_range(found)
    if may_be_year and is_year(found, _opens_counted_range(found)):
        return in_pairs(text)
    return quantity(text)


@_rules.rule(r"[0-9]+")
def _remaining(found: Match) -> Reading:
    """Say what is left of a number that another rule or the lexicon took a part of."""
    return quantity(found[0])
