"""English that is normalised although it may have no digit: addresses, abbreviations and Roman numerals."""

import regex

from voxpool.text.normalize.english.numerals import ROMAN, digits, ordinal, quantity, roman_value
from voxpool.text.normalize.rules import Cue, Match, Reading, Rules, any_of

WORD_RULES = _rules = Rules()

_IN_WORD = r"\p{Latin}\p{M}0-9_"  # Chinese puts no space around an address, so other writing systems may touch one.
EMAIL = (
    rf"(?<![{_IN_WORD}.+&-])"
    r"[A-Za-z0-9][A-Za-z0-9_.+&-]{0,63}+@[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}+(?<![.][A-Z][a-z]+))+"
)
SITE = (
    rf"(?<![{_IN_WORD}.@-])"
    r"(?:[A-Za-z0-9-]{1,63}+\.){1,5}(?:com|org|net|edu|gov|io|ai|dev|app|co|uk|de|fr|cn)(?:\.[a-z]{2})?"
    rf"(?![{_IN_WORD}])"
)
_PATH = r"(?:/[A-Za-z0-9_.-]*[A-Za-z0-9])*"
ADDRESS_SIGNS = {"@": "at", ".": "dot", "-": "dash", "_": "underscore", "+": "plus", "&": "ampersand", "/": "slash"}


@_rules.rule(rf"(?:{EMAIL}|{SITE}){_PATH}")
def _address(found: Match) -> Reading:
    """Say an e-mail address or a site, with the names of its symbols."""

    def say(part: str) -> str:
        """Say a run of letters, a number or a symbol."""
        if not part.isdigit():
            return ADDRESS_SIGNS.get(part, part)
        return quantity(part) if len(part) < 3 else digits(part)

    return " ".join(map(say, regex.findall(r"[A-Za-z]+|[0-9]+|.", found[0])))


_TITLES = dict(
    pair.split(":")
    for pair in """Dr:Doctor Mr:Mister Mrs:Missus Prof:Professor Hon:Honorable Rev:Reverend Mt:Mount Maj:Major
    Capt:Captain Lt:Lieutenant Sgt:Sergeant Col:Colonel Gen:General Gov:Governor Sen:Senator""".split()
)
_SENTENCE_OPENERS = "(?:The|This|That|There|Then|It|We|They|And|But)"  # These are no names, as in "on Elm Dr. The".
_in_street_address = Cue(before=r"[0-9] (?-i:(?:\p{Lu}\w+ ){1,2})")  # As in "12 Elm Dr. Today".


@_rules.rule(rf"\b(?P<title>{any_of(_TITLES)})(?:\.|(?<=Mrs?|Dr))(?= (?!{_SENTENCE_OPENERS}\b)\p{{Lu}})")
def _title(found: Match) -> Reading:
    """Say an abbreviated title before a name, unless "Dr." ends a street's address."""
    return None if found["title"] == "Dr" and _in_street_address(found) else _TITLES[found["title"]]


_DAYS = {day[:3]: day for day in "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()}


@_rules.rule(rf"\b({any_of(_DAYS)})\.? ?[-–] ?({any_of(_DAYS)})\b")
def _weekdays(found: Match) -> Reading:
    """Say a range of days such as "Mon-Fri"."""
    return f"{_DAYS[found[1]]} to {_DAYS[found[2]]}"


_rules.constant(r"@(?<![A-Za-z.]@)(?= ?[\w$])", "at")
_rules.constant(r"\be\.g\.", "for example")
_rules.constant(r"\bi\.e\.", "that is")
_rules.constant(r"\bvs\b\.?", "versus")
_rules.constant(r"&(?<= &)(?= )", "and")

_NUMERAL = rf"{ROMAN}(?<=[IVXLC])\b(?![&-]\w|\.\p{{Lu}})"
_DIVISIONS = "Act Article Book Canto Chapter Episode Part Phase Psalm Scene Section Stage Title Vol. Volume War".split()
_KINDS = "Appendix Bowl Class Division Figure Grade Level Mark Plate Round Schedule Table Tier Type".split()
_RULERS = """Albert Alexander Alfonso Amenhotep Benedict Boniface Carlos Catherine Charles Christian Clement
    Constantine Cleopatra Darius Edward Elizabeth Felipe Ferdinand Francis Frederick George Gregory Gustav Harald
    Henry Innocent Ivan James John Leo Leopold Louis Ludwig Mary Mehmed Napoleon Nicholas Otto Paul Peter
    Philip Pius Ptolemy Ramesses Ramses Richard Thutmose Urban Victor Wilhelm William""".split()
_RANK = "(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Kaiser|Sultan|Pharaoh|Prince|Duke)"
_is_ruler = Cue(before=rf"\b{_RANK} (?:\w+ )?")
_is_ruler_opening_clause = Cue(before=rf"(?:[\n.,;:!?\"(] ?|\b(?:when|while|but|because|although|if) ){_RANK} ")
_is_named_heir = Cue(before=rf"\b(?-i:{any_of(_RULERS)}) (?:\p{{Lu}}\. )?")
_leads_to_verb = Cue(after=r"(?:'[mdlv]| (?!(?:of|and|is|in|to|has|was the)\b)(?-i:\p{Ll}))")  # "The Part I like."
_ends_phrase = Cue(after=r"(?:[,;:)](?! (?:too|also|myself|for one),)|\.?$|'s\b| of\b)")
_follows_determiner = Cue(before=r"\b(?:the|this|that|each|every|first|next|last|previous|following|great) ")
_follows_world = Cue(before=r"\bWorld ")


@_rules.rule(rf"\b(?P<word>(?i:vol\.)|\p{{Lu}}\p{{L}}++|chapter|part|volume|phase|stage|type) (?P<numeral>{_NUMERAL})")
def _roman_after_word(found: Match) -> Reading:
    """Say a Roman numeral after a word such as "Chapter", or after a ruler's name. An "I" in doubt is the pronoun."""
    word = found["word"].capitalize()
    numeral = found["numeral"]
    value = roman_value(numeral)
    is_one_letter = len(numeral) == 1
    if is_one_letter and value > 10:  # "Part C" is not the hundredth.
        return None
    if word in _DIVISIONS or (word in _KINDS and (not is_one_letter or value == 1)):
        return None if numeral == "I" and not _is_first_division(found) else {"numeral": quantity(str(value))}
    if numeral == "I":
        return {"numeral": "the first"} if _is_first_ruler(found) else None
    if value < 24 and (word in _RULERS or _is_ruler(found) or (value in (2, 3, 4) and _is_named_heir(found))):
        return {"numeral": f"the {ordinal(value)}"}
    return None


def _is_first_division(found: Match) -> bool:
    """Tell whether "I" numbers the word before it, as in "Chapter I covers" and not in "In this Chapter I cover"."""
    if found["word"].islower() or (_follows_determiner(found) and not _ends_phrase(found)):
        return False
    return found["word"].capitalize() == "Chapter" or _follows_world(found) or not _leads_to_verb(found)


def _is_first_ruler(found: Match) -> bool:
    """Tell whether "I" numbers a ruler, as in "King Charles I died" and not in "To King Charles I gave it"."""
    if found["word"].capitalize() in _RULERS and (_ends_phrase(found) or _is_ruler_opening_clause(found)):
        return True
    return _is_ruler(found) and not _leads_to_verb(found)


@_rules.rule(rf"(?m)^(?=[IVX][IVXL]|[IVX]\.?$){_NUMERAL}(?=\.?$|[.:] \p{{Lu}})")
def _roman_heading(found: Match) -> Reading:
    """Say a Roman numeral that opens a line, unless it may be a word or a letter."""
    return None if found[0] in ("I", "X", "XXX") else quantity(str(roman_value(found[0])))
