"""Where prose may be cut, in any script."""

import regex

from voxpool.text.cleanup import HINT, UNSPACED, is_speakable

_CLOSERS = r"(?:[\p{Pe}\p{Pf}\"'*_]|(?<=[.!?])[“‘]| »)*+"
_SENTENCE_END = regex.compile(rf"(?P<stop>[\p{{Sentence_Terminal}}…]++)(?P<closers>{_CLOSERS})")
_CLAUSE_END = regex.compile(
    rf"(?:[,;:،؛]{_CLOSERS}(?= |{UNSPACED})|[，；、：](?!\d)|(?<!\d)[，；、：]|—+(?=[^—])| [-–](?= ))"
)
_OPEN_CLAUSE_END = regex.compile(r"(?r)(?<!\d)[,;:،؛，；、：]$")
_WORD_END = regex.compile(rf"(?= )|(?<={UNSPACED})(?=\p{{L}})")
_GRAPHEME_END = regex.compile(r"\X")
_UNSPACED = regex.compile(UNSPACED)
_LAST_WORD = regex.compile(r"(?r)[\p{Latin}\p{Cyrillic}\p{Greek}\p{M}.]*$")
_LIST_NUMBER = regex.compile(r"\W*\d{1,3}")

_TITLES = "Mr Mrs Ms Mx Dr Prof Sr Sra Jr St Mt Ft Rev Hon Gen Col Capt Lt Sgt Sen Rep Gov Pres Messrs Mme Mlle Hr Fr"
_NEVER_LAST = frozenset(f"{_TITLES} vs cf approx ca bzw ggf vgl".lower().split())
# These end a sentence unless a number or a small letter follows.
_SOMETIMES_LAST = frozenset(
    "no nos nr vol fig ch sec pp art etc inc ltd co corp dept ave rd blvd al ed est min max tel usw "
    "jan feb mar apr jun jul aug sep sept oct nov dec".split()
)
# What a cut for length must leave whole: hints, links, tags, titles with their names, numbers with their units.
_WHOLE = regex.compile(
    rf"{HINT}|\]\([^()]*\)|<[^<>]{{1,80}}>|\b(?:{'|'.join(_TITLES.split())})\. \S"
    r"|\p{Sc}? ?\d(?:[\d.,:/-]| \d{3}\b)*(?<=\d)(?: ?[^\s,.;:!?，。])?"
)
LOOK_AHEAD = 90  # characters past a cut that can bear on it


def sentence_end(text: str, limit: int, *, at_end: bool = False) -> int | None:
    """Where the first sentence ends, if by `limit`. Only what follows a stop shows that it is one, unless `at_end`."""
    for found in _SENTENCE_END.finditer(text, 0, limit + LOOK_AHEAD):
        end = found.end()
        if end > limit:
            break
        following = text[end : end + 2]
        if not following.strip() and not at_end:
            break
        if _ends_sentence(text[: found.start()], found["stop"], bool(found["closers"]), following):
            return int(end)
    return None


def _ends_sentence(before: str, stop: str, closed: bool, following: str) -> bool:
    upcoming = following.strip()[:1]
    if not is_speakable(before) or (upcoming and upcoming in ",.;:，"):
        return False
    if stop[-1] not in ".!?…":
        return not (stop == "．" and before[-1].isdigit() and upcoming.isdigit())
    if upcoming and following[0] != " ":
        return bool(_UNSPACED.match(upcoming)) and (stop != "." or not before[-1].isascii())
    if upcoming.islower() and (closed or stop != "."):  # "Why?" she asked
        return False
    if stop != "." or closed:
        return True
    if _LIST_NUMBER.fullmatch(before) or (before[-1].isdigit() and (not upcoming or upcoming.islower())):
        return False
    word = _LAST_WORD.search(before[-20:])[0]
    if len(word.rpartition(".")[2]) == 1 and not before[-2:-1].isdigit() and before[-2:-1] not in ("'", "’"):
        return False  # an initial, or the last letter of "e.g." or "U.S."
    if word.lower() in _SOMETIMES_LAST:
        return bool(upcoming) and not (upcoming.isdigit() or upcoming.islower())
    return word.lower() not in _NEVER_LAST


def clause_end(text: str, start: int, limit: int, *, at_end: bool = False) -> int | None:
    """Where the first clause ends that does so between `start` and `limit`."""
    for found in _CLAUSE_END.finditer(text, 0, limit + 2):
        if start <= found.end() <= limit and found.end() < len(text):
            return int(found.end())
    return len(text) if at_end and len(text) <= limit and _OPEN_CLAUSE_END.search(text) else None


def least_bad_cut(text: str, limit: int) -> int:
    """Where to cut a sentence that runs past `limit`: at a clause, else at a word, else anywhere."""
    text = text[: limit + LOOK_AHEAD]
    whole = [found.span() for found in _WHOLE.finditer(text)]
    # A cut between words comes early, so that what remains is more than a word or two.
    for places, last in ((_CLAUSE_END, limit), (_WORD_END, limit * 3 // 4), (_WORD_END, limit), (_GRAPHEME_END, limit)):
        ends = [found.end() for found in places.finditer(text) if max(1, limit // 4) <= found.end() <= last]
        for end in reversed(ends):
            if not any(start < end < stop for start, stop in whole):
                return int(end)
    return max(1, limit)
