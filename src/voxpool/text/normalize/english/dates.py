"""Dates, times of day and decades in English."""

import regex

from voxpool.text.normalize.english.codes import ALONE_AFTER, ALONE_BEFORE, counts_something
from voxpool.text.normalize.english.numerals import in_pairs, ordinal, quantity, read, two_digits
from voxpool.text.normalize.rules import Cue, Match, Reading, Rules

DATE_RULES = _rules = Rules()
DAY_FIRST_RULES = Rules()  # These are for the countries where 3/4/2021 is in April.

_MONTHS = "January February March April May June July August September October November December".split()
MONTH = (
    rf"(?i:{'|'.join(_MONTHS)}|(?:Sept|{'|'.join(month[:3] for month in _MONTHS if month != 'May')})\b"
    rf"(?:\.(?= [0-9]))?)(?!\p{{L}})"
)
_DAY = r"(?:3[01]|[12][0-9]|0?[1-9])(?:st|nd|rd|th)?(?![\w%]|[.,:/][0-9])"
_YEAR = r"[12][0-9]{3}(?!\w|[.,:][0-9])"
_NUMERIC = (
    r"(?P<first>[0-9]{1,2})(?P<gap>[./-])(?P<second>[0-9]{1,2})(?P=gap)(?P<year>[12][0-9]{3}|"
    r"(?<=/)[0-9]{2}|(?<=[0-9]{2}.[0-9]{2}[.-])[0-9]{2})"
)
_is_version = Cue(before=r"\b(?:version|release|build|v|ubuntu) ?")
_follows_the = Cue(before=r"\bthe ")


def date(day: str, month: str, year: str) -> str | None:
    """Say a date, or a year alone. Return None if there is no such date."""
    if not day or not month:
        return in_pairs(year) if year and not day and not month else None
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return None
    spoken_year = in_pairs(year) if len(year) == 4 else _two_digit_year(year)
    return f"the {ordinal(int(day))} of {_MONTHS[int(month) - 1]} {spoken_year}".strip()


def _two_digit_year(year: str) -> str:
    """Say a year without its century."""
    return "two thousand" if year == "00" else quantity(year).replace("zero ", "oh ", 1)


@DAY_FIRST_RULES.rule(ALONE_BEFORE + _NUMERIC + ALONE_AFTER)
def _day_first(found: Match) -> Reading:
    """Say a date of numbers whose first is the day."""
    return None if _is_version(found) else date(found["first"], found["second"], found["year"])


@_rules.rule(f"(?=[0-9]){ALONE_BEFORE}{_NUMERIC}{ALONE_AFTER}")
def _month_first(found: Match) -> Reading:
    """Say a date of numbers with the month first, unless only the day can be. "10.12.14" is unclear, and stays."""
    first, second, year = found.group("first", "second", "year")
    spoken = None if _is_version(found) else date(second, first, year) or date(first, second, year)
    unclear = len(year) == 2 and found["gap"] != "/" and not regex.search(r"\b0", found[0])  # As in 10.12.14.
    return found[0] if spoken and unclear else spoken


@_rules.rule(
    rf"(?=[12]){ALONE_BEFORE}(?P<year>[12][0-9]{{3}})([./-])(?P<month>[0-9]{{1,2}})\2(?P<day>[0-9]{{1,2}})"
    rf"(?:(?P<time>T)(?=[0-9])|{ALONE_AFTER})"
)
def _year_first(found: Match) -> Reading:
    """Say a date such as "2021-03-04"."""
    spoken = None if _is_version(found) else date(found["day"], found["month"], found["year"])
    return f"{spoken} at" if spoken and found["time"] else spoken


@_rules.rule(
    rf"\b(?P<month>{MONTH})(?P<gap>[ -])(?P<day>{_DAY}|[0-9]{{1,2}}(?=[-–]))(?:(?P<dash> ?[-–] ?)(?P<last>{_DAY})"
    r"(?! ?[ap]\.?m))?"
    rf"(?:(?:,? |(?P<dash2>-))(?P<year>{_YEAR}))?"
)
@_rules.rule(
    rf"(?=[0-9]){ALONE_BEFORE}(?:(?P<last>[0-9]{{1,2}})(?P<dash>[-–]))?(?P<day>{_DAY})(?P<gap>[ -])(?P<month>{MONTH})"
    rf"(?! {_DAY})(?:(?:,? |(?P<dash2>-))(?P<year>{_YEAR}))?"
)
def _named_month(found: Match) -> Reading:
    """Say a date that names its month, in the written order. Pass on "5 may fail" and "In March 5 people left"."""
    written = found["month"]
    day_first = found.start("day") < found.start("month")
    if (written in ("may", "march", "mar") and not found["year"]) or (not day_first and _counts_time(found)):
        return None  # As in "these 5 may fail".
    days = {name: ordinal(int(found[name].rstrip("stndrh"))) for name in ("day", "last") if found[name]}
    month = next(month for month in _MONTHS if month.startswith(written[:3].capitalize()))
    if day_first:
        days["day"] = f"{days['day']} of"
        leading = "last" if found["last"] else "day"
        if not _follows_the(found):
            days[leading] = f"the {days[leading]}"
    year = found["year"] and in_pairs(found["year"])
    return {**days, "month": month, "gap": " ", "dash": " to ", "dash2": " ", "year": year}


_counts_time = Cue(after=r" (?:years|months|weeks|days|people|times|percent)\b")
# The last dot of "p.m." stays where it also ends a sentence.
MERIDIEM = r"(?:[apAP]\.[mM]\b(?:\.(?! \p{Lu}(?:\p{Ll}|\b)|\s*$|[a-z]))?|[apAP][mM]\b)"
_ZONE = r"(?i:[ecmp]\.?[sd]\.?t|gmt|utc|cet|bst)\b"
_is_ratio = Cue(
    before=r"\b(?:ratio|scale|odds|dilution)(?: (?:is|was|are|were|of))?:? ",
    after=r" (?:ratio|scale|odds|dilution)\b",
)


@_rules.rule(r"(?<![0-9:.,])[0-9]++(?P<colon>:)[1-9][0-9]*+(?!:)")
def _ratio(found: Match) -> Reading:
    """Say the colon of a ratio such as "1:10", which is no time of day."""
    return {"colon": "to"} if _is_ratio(found) else None


@_rules.rule(
    rf"(?=[0-9])(?<![0-9\p{{Sc}}]|[0-9][.:])(?P<clock>(?:2[0-4]|[01]?[0-9])(?::[0-5][0-9]){{1,2}}(?![0-9]|[.:][0-9])"
    rf"|(?:2[0-4]|[01]?[0-9])\.[0-5][0-9](?= ?{_ZONE})"
    rf"|(?:1[0-2]|0?[1-9])(?:\.[0-5][0-9])?(?= ?{MERIDIEM}))(?: ?(?P<half>{MERIDIEM}))?(?:(?:(?P<dot>\.)| ?)"
    rf"(?P<zone>{_ZONE}))?"
)
def _time(found: Match) -> Reading:
    """Say a time of day, or a duration in hours, minutes and seconds."""
    hour, minute, second = [*map(int, regex.split("[:.]", found["clock"])), 0, 0][:3]
    is_duration = found["clock"].count(":") == 2 and not (found["half"] or found["zone"] or _follows_at(found))
    if is_duration:
        clock = f"{_count(hour, 'hour')} {_count(minute, 'minute')} and {_count(second, 'second')}"
    elif minute:
        clock = f"{quantity(str(hour))} {two_digits(minute)}"
    elif (found["half"] and not second) or _has_oclock(found):
        clock = quantity(str(hour))
    else:
        clock = f"{quantity(str(hour))} o'clock"
    if second and not is_duration:
        clock += f" and {_count(second, 'second')}"
    letters = {name: (found[name] or "").replace(".", "").upper() for name in ("half", "zone")}
    return {"clock": clock, "dot": " ", **letters}


def _count(value: int, unit: str) -> str:
    """Say a number with its unit, in the plural if need be."""
    return f"one {unit}" if value == 1 else f"{quantity(str(value))} {unit}s"


_follows_at = Cue(before=r"\bat ")
_has_oclock = Cue(after=" o'clock")
_is_duration = Cue(
    before=r"\b(?:in|took|takes?|after|every|for|wait|rest|within|about|timeout(?: of| is|:)?|lasts?|lasted) "
    r"|[0-9]m ?",
    after=r" (?:long|ago|left|timeout|delay)\b",
)


@_rules.rule(r"1(?<![\w.,]1)(?P<zeros>00|,?000)'?s(?= of\b)")
def _rough_count(found: Match) -> Reading:
    """Say "100s of" as "hundreds of", and "1000s of" as "thousands of"."""
    return "hundreds" if found["zeros"] == "00" else "thousands"


@_rules.rule(r"(?:'(?<!\w'))?(?<![0-9.,])(?P<years>(?:[12][0-9])?[0-9]0)'?s\b")
def _decade(found: Match) -> Reading:
    """Say a decade such as "1990s", unless it is a number of seconds."""
    if len(found["years"]) == 2 and "'" not in found[0] and (_is_duration(found) or found["years"] == "10"):
        return None
    words = "two thousand" if found["years"] == "00" else in_pairs(found["years"])
    return f"{words[:-1]}ies" if words.endswith("y") else f"{words}s"


@_rules.rule(r"\b(?:[1-4]Q|[12]H)[0-9]{2}\b")
def _part_of_year(found: Match) -> Reading:
    """Say a quarter or a half of a year, such as "3Q21"."""
    return read(found[0])


@_rules.rule(r"(?<![0-9.,])[1-9][0-9]{2}(?= ?(?:(?:AD|BCE?|CE)\b|[AB]\.[DC]))")
def _early_year(found: Match) -> Reading:
    """Say a year of three digits before "AD" or "BC"."""
    return in_pairs(found[0])


_marks_year = Cue(
    before=rf"\b(?:in|since|during|until|till|year|circa|c\.|AD|FY|Q[1-4]|early|late|mid|copyright|{MONTH}"
    r"|(?:class|spring|summer|autumn|fall|winter|as) of|room|flight|suite),?[ -]?|\b(?:1[0-9]|20)[0-9]{2}"
    r"(?:[-–/]|,? (?:and|or|to) )(?<=\b(?:in|from|between) .{5,10})",
    after=r" ?(?-i:(?:AD|BCE?|CE)\b|[AB]\.[DC])",
)
_marks_amount = Cue(
    before=r"\b(?:total|sum|score[ds]?|balance|count|amount|number|population|altitude|elevation|price|costs?"
    r"|worth|pa(?:y|id)"
    r"|owes?|limit|size|result|answer|value|rating|pressure|approximately|nearly|almost|exactly|than|least|most"
    r"|up to|times|plus"
    r"|minus|divided by|equals)(?: (?:is|was|of|are|were))?:? |(?:[=+×*÷<>≤≥~−]|[0-9] ?x) ?|(?<![0-9])-",
    after=r" ?(?:[=+×*÷]|x ?[0-9])|(?: ?[-–] ?| to | and )[0-9]++(?<!\b(?:1[0-9]|20)[0-9]{2}|\b[0-9]{2})",
)
_may_mark_amount = Cue(before=r"\b(?:is|are|has|have|had|got|about|only|over|just|another) |: ")
_is_measure = Cue(
    after=r" (?:(?:milli)?seconds|minutes|hours|days|weeks|months|years|steps|miles|(?:kilo)?met(?:er|re)s|words"
    r"|pages)\b"
)
_leads_to_plural = Cue(after=r" (?-i:(?!(?:and|or|but|when|the|his|it|he|she|was|is)\b)[a-z-]+ [a-z]{2,}[^\Wsu]s)\b")
_is_attribute = Cue(before=r"\b(?:the|his|her|its|their|our|your|my|\w+'s) ")  # As in "the 2024 elections".


def is_year(found: Match, opens_counted_range: bool) -> bool:
    """Tell whether four digits are a year. In doubt they are an amount, which is at worst a stiff way to say one.

    `opens_counted_range` says that they open a range of things, as in "1500 to 2000 people".
    """
    value = int(found[0])
    if _is_measure(found) or (opens_counted_range and not _marks_year(found)):
        return False
    if _marks_year(found):
        return 1000 < value < 3000
    if counts_something(found):
        return 1900 < value < 2100 and _is_attribute(found)
    if _leads_to_plural(found) and (value < 1900 or _may_mark_amount(found)):
        return False
    return 1100 <= value < 2100 and not _marks_amount(found) and (value >= 1900 or not _may_mark_amount(found))
