"""Numbers that name rather than count: telephones, codes, hosts, versions and street addresses."""

import regex

from voxpool.text.normalize.english.numerals import digits, in_pairs, quantity, read
from voxpool.text.normalize.rules import Cue, Match, Reading, Rules, any_of
from voxpool.text.normalize.units import UNITS

CODE_RULES = _rules = Rules()

# These two keep a pattern from matching a part of a longer number.
ALONE_BEFORE = r"(?<![\w\p{Sc}]|[0-9][.,:/-]|(?<!\p{L})\.)"
ALONE_AFTER = r"(?!\w|[.,:/-][0-9])"
_NO_PLURALS = "was|has|is|as|his|its|this|thus|plus|does|yes|us|perhaps|always|across|towards|unless|expires|works|ends"
# A unit, or what looks like a plural noun, follows.
counts_something = Cue(
    after=rf" ?(?-i:(?!in\b){any_of(UNITS)})(?!\w)|\+? (?:(?:more|other|new|extra|square) )?"
    rf"(?-i:(?!(?:{_NO_PLURALS})\b)[a-z]+[^\Wsu]s|people|men|women|children|feet|staff|percent|yen|yuan|[mb]illion)\b"
)
_CODE_WORDS = (
    r"(?:pass|post|zip|bar)?code|pin|otp|password|zip|ssn|cvv|cvc|id|isbn|ext\.?|extension|tel\.?|fax|(?:tele)?phone"
)
_NUMBERED = (
    "account|booking|card|case|cell|claim|code|confirmation|contact|customer|emergency|invoice|licen[cs]e|member(?:ship)?"
    "|mobile|order|passport|(?:tele)?phone|pin|policy|reference|reservation|routing|security|serial|ticket|tracking|id"
)
_is_code = Cue(
    before=rf"\b(?:(?:{_CODE_WORDS}|(?:{_NUMBERED}) (?:number|no\.)|reference)(?: (?:for|from|on|of)"
    rf"(?: [\w']+){{1,4}})?"
    rf"(?:,[^,.]{{1,30}},)?(?:\s(?:is|was|will be|to)(?: now| still)?)?|(?:{_NUMBERED}) ?#|end(?:ing|s) "
    rf"(?:in|with)(?<=(?:card|account|number)\b.{{1,30}})"
    r"|(?:call|dial+|ring|phon|text)(?:e?d|ing|e)?(?: (?:us|me|them|him|her))?(?: (?:at|on))?|text \w+ to)"
    r"(?: [0-9]{3,} or)?[:=,]?\s*[#\"(]?"
    r"|\blast (?:four|4) digits(?: of(?: \w+){1,3})?(?: are)?:? |\b(?:your|my) (?:order|ticket|invoice|case|claim) "
    r"|\b(?:(?:verification|security|confirmation|access|login|one-time) code|passcode|pin|otp)(?: [\w']+){1,6} is:?\s",
    after=r" is (?:your|the) (?:[\w-]+ ){0,3}(?:(?:pass)?code|pin|otp|password)\b",
)
_TELEPHONES = (
    r"(?:\+?[0-9]{1,3}[ -]?)?\([0-9]{2,4}\)[ -]?[0-9]{3,4}[ .-][0-9]{4}",  # (415) 555-1234
    r"\+[0-9]{1,3}(?:[ .-][0-9]{1,5}){1,4}[ .-][0-9]{2,8}(?:-[0-9]{1,4})?",  # +44 20 7946 0958
    r"[0-9]{3}(?P<gap>[ .-])[0-9]{2,3}(?P=gap)[0-9]{4}(?:-[0-9]{1,4})?",
    r"[0-9]{3}/[0-9]{3}-[0-9]{4}",
    r"0[0-9]{1,4}(?: [0-9]{3,6}){1,2}(?<=[0-9 ]{10})",  # 020 7946 0958
    r"(?!19|20)[0-9]{4}(?:[ -][0-9]{4}){3}",  # This is a card's number, but no list of years.
    r"(?![0-9]+0-[0-9]{3}0|9[0-9]{2}-10)(?:[0-9]{3}|[0-9]{5})-[0-9]{4}",  # 867-5309, but not 750-1250 or 998-1004
    r"97[89](?:-[0-9]{1,7}){4}",  # This is an ISBN.
    r"\+?[0-9]{10,}+(?<!000)",
)


@_rules.rule(rf"(?=[0-9(+]){ALONE_BEFORE}(?:{'|'.join(_TELEPHONES)}){ALONE_AFTER}")
def _telephone(found: Match) -> Reading:
    """Say a telephone's, a card's or a book's number digit by digit, unless a unit or a plural follows it."""
    if regex.fullmatch(r"[0-9]+(?:-[0-9]+)?", found[0]) and counts_something(found):
        return None
    return f"plus {digits(found[0])}" if found[0].startswith("+") else digits(found[0])


@_rules.rule(r"1(?<![\w+-]1)[-. ](?P<area>[0-9]{3})[-. ](?P<rest>[0-9]{3}[-. ][0-9]{4}|(?<=-)[A-Z0-9-]{6,14}+)\b")
def _telephone_with_prefix(found: Match) -> Reading:
    """Say an American number such as "1-800-FLOWERS"."""
    area = quantity(found["area"]) if found["area"].endswith("00") else digits(found["area"])
    parts = regex.findall(r"[A-Z]+|[0-9]+", found["rest"])
    rest = " ".join(f"{digits(part)}," if part.isdigit() else part for part in parts)
    return f"one, {area}, {rest}".rstrip(",")


@_rules.rule(
    rf"(?=[0-9]){ALONE_BEFORE}(?P<host>[0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}})(?::(?P<port>[0-9]{{2,5}}))?(?!\w|\.[0-9])"
)
def _host(found: Match) -> Reading:
    """Say an IP address, with its port."""
    if found["host"].endswith(".000"):  # It is an amount, such as 1.000.000.000.
        return None
    parts = found["host"].split(".")
    host = " dot ".join(map(digits if max(map(len, parts)) > 2 else quantity, parts))
    return f"{host}, port {quantity(found['port'])}" if found["port"] else host


@_rules.rule(
    r"(?<![\w\p{Sc}.,-])(?=[A-Za-z-]{0,8}[0-9])(?:[0-9]{3,4}(?: [0-9]{3,4}){1,3}|[0-9](?: [0-9])+|[A-Za-z0-9]++"
    r"(?:-[A-Za-z0-9]++)*)(?!\w|[.,:/][0-9])"
)
def _code(found: Match) -> Reading:
    """Say a code's digits one by one and keep its letters, where the words around it show that it is one."""
    if len(found[0]) < 3 or regex.fullmatch(r"[0-9]+(?:st|nd|rd|th|[ap]m|-[a-z]+)", found[0]):
        return None
    if not _is_code(found) or counts_something(found):
        return None
    if _is_year_of_call(found) and regex.fullmatch(r"(?:19|20)\d\d", found[0]):
        return None
    groups = (regex.findall(r"[A-Za-z]+|[0-9]+", group) for group in regex.split("[ -]", found[0]))
    gap = " " if " " in found[0][:2] else ", "
    return gap.join(" ".join(digits(part) or part for part in group) for group in groups)


_is_year_of_call = Cue(before=r"\bcalled ")  # As in "a novel called 1984".
_rules.constant(r"911(?<![\w,.$]911)(?= (?:calls?|callers?|operators?|dispatch\w*|emergency)\b)", "nine one one")
_rules.constant(r"401\(?[kK]\b\)?", "four oh one k")

_STREETS = dict(
    pair.split(":")
    for pair in """St:Street Ave:Avenue Rd:Road Blvd:Boulevard Dr:Drive Ln:Lane Ct:Court Hwy:Highway Expy:Expressway
    Pkwy:Parkway Pl:Place Sq:Square Way:Way""".split()
)
_COMPASS = {"N": "North", "S": "South", "E": "East", "W": "West"}


@_rules.rule(
    rf"(?=[1-9]){ALONE_BEFORE}(?P<house>[0-9]{{1,4}}) (?:(?P<side>[NSEW]\.?) )?"
    rf"(?:(?:\p{{Lu}}\p{{Ll}}++|[0-9]+(?:st|nd|rd|th)) ){{1,3}}"
    rf"(?P<street>(?i:{any_of([*_STREETS, *_STREETS.values()])})\b(?:\.(?=,| [\p{{Ll}}0-9]))?)"
)
def _street_address(found: Match) -> Reading:
    """Say a house number in pairs, and the abbreviations of its street in full."""
    street = found["street"].rstrip(".")
    if street.islower() and (street.capitalize() in _STREETS.values() or street == "sq"):
        return None
    side = _COMPASS.get((found["side"] or "")[:1])
    return {
        "house": in_pairs(found["house"]),
        "side": side,
        "street": _STREETS.get(street.capitalize(), found["street"]),
    }


@_rules.rule(r"(?<=\p{Ll},? )(?P<state>[A-Z]{2}),? (?P<zip>[0-9]{5}(?:-[0-9]{4})?)\b")
def _postal_code(found: Match) -> Reading:
    """Say an American state's name, and its ZIP code digit by digit."""
    state = (read(f"Town, {found['state']}") or "").removeprefix("Town, ")
    return {"state": state, "zip": digits(found["zip"])} if len(state) > 2 and not counts_something(found) else None
