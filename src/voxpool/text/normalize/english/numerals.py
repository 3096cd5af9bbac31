"""One number in English words: as a quantity, a year, an ordinal or a code."""

import regex

from voxpool.text.normalize.grammar import wetext_reads

# This matches 1,204.50, India's 1,45,000, and 10 000 where a group such as 000 could be no number of its own.
NUMBER = (
    r"(?:(?:(?:[0-9]{1,3}(?:,[0-9]{3}){1,7}|[0-9]{1,2}(?:,[0-9]{2}){1,3},[0-9]{3}"
    r"|(?<![0-9] )[1-9][0-9]{0,2}(?=(?: [0-9]{3}){0,3} 0)(?: [0-9]{3}){1,4})(?![0-9])|[0-9]++)(?:\.[0-9]++)?+"
    r"|(?<![\w.)!?\"'])\.[0-9]++)"
)
START = r"(?<![0-9])"  # A number starts here.
OPERAND = r"(?:[-−]?\p{Sc}?\.?[0-9(]|[a-z]\b)"  # It follows a sign of arithmetic.
_TERMS = r"(?:[\w()+*×÷/^ %\p{Sc}−-]|[.,](?=[0-9])){1,40}"
IN_EQUATION = rf"(?:(?={_TERMS}[=≈])|(?<=[=≈]{_TERMS}|\b(?i:what is|what's|calculate) \P{{L}}{{1,40}}))"
ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})"  # It reaches to 399.
_DIGITS = "zero one two three four five six seven eight nine".split()
_SCALES = ["", *"thousand million billion trillion quadrillion quintillion sextillion".split()]
_INDIAN = regex.compile(r"[0-9]{1,2}(?:,[0-9]{2})+,[0-9]{3}")
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_BARE_SCALE = regex.compile(r"^(?=hundred|thousand)")
_ZERO = regex.compile(
    r"\b(?:o|zero)\b(?= [a-z])(?!')(?<=(?:teen|ty|ten|eleven|twelve|one|two|three|four|five|six|seven|eight|nine) \w+)"
)


def read(text: str) -> str | None:
    """Say a text as wetext does, but with "oh" inside a year or a time. Return None if wetext cannot read it."""
    spoken = wetext_reads(text, "en")
    return spoken and str(_ZERO.sub("oh", _BARE_SCALE.sub("one ", spoken)))


def digits(text: str) -> str:
    """Say a text's digits one by one, with a comma between their groups. All else in it is dropped."""
    return ", ".join(" ".join(_DIGITS[int(digit)] for digit in group) for group in regex.findall("[0-9]+", text))


def quantity(text: str) -> str:
    """Say a `NUMBER` as an amount, or digit by digit if it has a leading zero or over 24 digits."""
    whole, _, fraction = text.partition(".")
    plain = whole.replace(",", "").replace(" ", "")
    if not plain or len(plain) > 3 * len(_SCALES) or plain.startswith("0"):
        words = digits(plain)
    elif _INDIAN.fullmatch(whole):
        value = int(plain)
        parts = ((value // 10**7, " crore"), (value // 10**5 % 100, " lakh"), (value % 10**5, ""))
        words = " ".join(quantity(str(count)) + scale for count, scale in parts if count)
    else:
        words = _in_thousands(int(plain))
    return f"{words} point {digits(fraction)}".strip() if fraction else words


def _in_thousands(value: int) -> str:
    """Say a whole number in groups of three digits. Given all of it, wetext takes 1009 for a year and garbles 10¹¹."""
    groups = [int(group) for group in reversed(f"{value:,}".split(","))]
    said = [f"{read(str(group))} {scale}".strip() for group, scale in zip(groups, _SCALES, strict=False) if group]
    if len(said) > 1 and 0 < groups[0] < 100:
        said[0] = f"and {said[0]}"
    return " ".join(reversed(said))


def in_pairs(text: str) -> str:
    """Say a number as a year or a house number is said: "eighteen oh five", "one twenty three"."""
    high, low = divmod(int(text), 100)
    if not 0 < high < 100 or (high % 10 == 0 and low < 10):
        return quantity(str(int(text))).replace(" and ", " ")
    return f"{quantity(str(high))} {two_digits(low) if low else 'hundred'}"


def two_digits(value: int) -> str:
    """Say the last two digits of a year or a time: "oh five", "twenty three"."""
    return f"oh {quantity(str(value))}" if value < 10 else quantity(str(value))


def ordinal(value: int) -> str | None:
    """Say a number as in "twenty first"."""
    suffix = "th" if 10 <= value % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(value % 10, "th")
    return read(f"{value:,}{suffix}")


def roman_value(numeral: str) -> int:
    """Return the value of a Roman numeral."""
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(
        -value if value < following else value for value, following in zip(values, [*values[1:], 0], strict=True)
    )
