"""SSML's <say-as>."""

import regex

from voxpool.text.normalize.english.numerals import ROMAN, roman_value
from voxpool.text.normalize.rules import LanguageRules

_ONE_BY_ONE = frozenset("characters digits letters number_digit spell-out telephone verbatim".split())
_ADDRESS = regex.compile(r"@|\w\.\p{L}{2}")  # Initials, such as "U.S.", are none.
_WHOLE_NUMBER = regex.compile(r"[0-9]{1,3}(?:,[0-9]{3}){1,3}|[0-9]{1,12}")


def read_say_as(text: str, kind: str, format: str, language: LanguageRules | None) -> str | None:
    """Return the words for a text of the `kind` that `interpret-as` names, or None to leave it to the usual rules."""
    if kind in _ONE_BY_ONE or format == "digits":
        return _read_one_by_one(text, language)
    is_number = kind in ("cardinal", "number", "ordinal")
    if is_number and regex.fullmatch(ROMAN, text):
        text = str(roman_value(text))
        if language is None:
            return text
    if language is None:
        return None
    if is_number and _WHOLE_NUMBER.fullmatch(text):
        return language.say_ordinal(text) if "ordinal" in (kind, format) else language.say_cardinal(text)
    return _read_date(text, format, language) if kind == "date" else None


def _read_one_by_one(text: str, language: LanguageRules | None) -> str:
    """Say each character alone, with a comma between groups. Except in an address, the signs ().,/- only part those."""

    def say(character: str) -> str:
        """Say a digit or an address's sign as a word if the language has rules, and a letter as a capital."""
        if language is None:
            return character.upper()
        if character in "0123456789":
            return language.say_digit(character)
        return language.address_signs.get(character, character.upper())

    sign = r"[^\s(),]" if _ADDRESS.search(text) else r"[^\s().,/-]"
    groups = regex.findall(rf"[\p{{L}}\p{{M}}\p{{N}}]+|{sign}", text)
    return ", ".join(" ".join(map(say, regex.findall(r"\X", group))) for group in groups)


def _read_date(text: str, format: str, language: LanguageRules) -> str | None:
    """Say a date of numbers alone, whose order `format` gives. Return None if the text does not fit that."""
    order = list(dict.fromkeys(regex.findall("[dmy]", format.lower())))
    numbers = regex.findall("[0-9]{1,4}", text)
    if len(order) != len(numbers) or regex.search(r"\p{L}", text):
        return None
    parts = dict(zip(order, numbers, strict=True))
    return language.say_date(parts.get("d", ""), parts.get("m", ""), parts.get("y", ""))
