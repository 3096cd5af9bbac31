"""Where prose may be cut, in any writing system."""

from collections.abc import Sequence

import regex

from voxpool.text.characters import HINT, PHRASED, UNSPACED, is_speakable
from voxpool.text.lexicon import Lexicon

_CLOSERS = r"(?:[\p{Pe}\p{Pf}\"'*_]|(?<=[.!?…])[“‘«‹]| [»›](?![\p{L}\p{N}])|\[\^?\w{1,3}\])*+"
_PHRASE_END = rf"(?= )(?<={PHRASED})(?<![\d\p{{Sc}}])(?= (?![ๆໆៗฯ\d]){PHRASED})"
_SENTENCE_END = regex.compile(
    rf"(?P<stop>[\p{{Sentence_Terminal}}…។៕]++|;(?<=\p{{Greek}}{{2}};)|\u037e)(?P<closers>{_CLOSERS})"
)
_THAI_OR_LAO = regex.compile(r"[\p{Thai}\p{Lao}]")  # These have no mark for the end of a sentence.
_UNMARKED_SENTENCE_END = regex.compile(rf"(?<=[\p{{Thai}}\p{{Lao}}]){_PHRASE_END}")
_SHORTEST_UNMARKED_SENTENCE = 40  # In characters, which take about 3 s to say.
_DASH = r"(?<!\d\S?|[mM]\.?(?= ))(?:(?<!—)—+(?=[^—])| [-–](?= ))"  # After a number, it may be a range or a minus.
_STRONG_CLAUSE_END = regex.compile(rf"[;:؛]{_CLOSERS}(?= |{UNSPACED})|；|(?<!\d)：|{_DASH}")
_CLAUSE_END = regex.compile(
    rf"(?:[,;:،؛]{_CLOSERS}(?= |{UNSPACED})|[，；、：](?!\d)|(?<!\d)[，；、：]|{_DASH})"
    r"(?<!\b\p{Lu}\p{Ll}{2,8}\.? \d{1,2},)"  # The comma of "March 12, 2020" ends nothing.
    rf"|{_PHRASE_END}"
)
_OPEN_CLAUSE_END = regex.compile(rf"(?r)(?:(?<!\d)[,;:،؛，；、：]|[,;:] |{PHRASED} )$")
_WORD_END = regex.compile(rf"(?= )|(?<={UNSPACED})(?=\p{{L}})")
_GRAPHEME_END = regex.compile(r"\X")
_UNSPACED = regex.compile(UNSPACED)
_LAST_WORD = regex.compile(r"(?r)[\p{Latin}\p{Cyrillic}\p{Greek}\p{Arabic}\p{Devanagari}\p{Thai}\p{M}.]*$")
_LIST_NUMBER = regex.compile(r"\W*(?:\d{1,3}|[IVX]{1,5})")
_ORDINAL = regex.compile(r"(?r)(?:^|[\s(])(?:\d{1,3}|[IVX]{1,5}|\d\d?\.\d\d?)$")
_UNFINISHED_WORD = regex.compile(r" ?\p{L}{0,12}\.?")
_UNFINISHED_MARK = regex.compile(r" ?| [—–»›] ?|っ|\[\^?\w{0,3}")
_SPEECH_TAG = regex.compile(r" [—–] \p{Ll}")  # As in «Привет! — сказал он».
# LLMs lose the space where they resume after a tool call: "that up.The parcel". Names in code and addresses differ.
_BEFORE_LOST_SPACE = regex.compile(r"(?r)(?:^|[\s\"“(])(?:[\p{L}'’-]*\p{Ll}{2}|\p{Sc}?[\d,:]*\d%?)$")
_AFTER_LOST_SPACE = regex.compile(
    r"(?!(?:Com|Net|Org|Io|Js)\b)(?:\p{Lu}\p{Ll}{1,11}(?:[ ,!?:'’]|\.? *$|\. )|I[ '’]|A )"
)

_TITLES = """Mr Mrs Ms Mx Dr Dra Prof Sr Sra Srta Jr St Mt Ft Rev Hon Gen Col Capt Lt Maj Sgt Sen Rep Gov Pres Messrs
    Mme Mlle Hr Hrn Fr Dña Lic Ing Dott Avv Sig Dhr Mevr Ir Drs Bpk Sdr Sn Doç Gng Bb Bw Sta Sto TP TS"""
_NEVER_LAST = frozenset(
    f"""{_TITLES} vs cf approx ca bzw ggf vgl sog inkl zzgl evtl bspw geb mio mrd av avda ej pág ee ff jj rr bijv blz
    dvs eks jf kl esim np tzw tzn ul ks św inż mgr jl örn bkz ул пр просп пл пер им св проф акад ст тов гр см напр оз
    κα δρ αγ डॉ प्रो""".lower().split()
)
# These end a sentence unless a number or a small letter follows, like any word of up to three letters.
_SOMETIMES_LAST = frozenset("corp dept blvd sept chap para febr janv févr págs стр тыс млрд".split())
# In these languages a full stop makes a number an ordinal. Without a language, a German article or month shows it.
_ORDINAL_LANGUAGES = frozenset("cs da de fi hu nb nn no tr".split())
_BEFORE_ORDINAL = regex.compile(
    r"(?ir)\b(?:d(?:er|ie|as|e[mns])|[ai]m|vom|zu[mr]|beim|ins|bis|ab|(?:[msd]?ein|ihr|unser|jed)e[mnrs]?"
    r"|[msd]?ein) \S+$"
    r"|(?-i:[ığşİ])"
)
_MONTH = regex.compile(r" (?:Januar|Jänner|Februar|März|April|Mai|Ju[nl]i|August|(?:Septem|Okto|Novem|Dezem)ber)\b")
# A cut for length must leave these whole: hints, sound tags, titles with their names, and numbers with their units.
_WHOLE = regex.compile(
    rf"{HINT}|\[[\w-]{{1,24}}\]|\b(?:{'|'.join(_TITLES.split())})\. \S"
    r"|\p{Sc}? ?\d(?:[\d.,:/-]| \d{3}\b)*(?<=\d)(?: ?[^\s,.;:!?，。])?"
)
_LONGEST_SENTENCE = 500  # A whole text is searched in stretches of this many characters.
LOOK_AHEAD = 90  # So many characters past a cut can bear on it.


class Sentences:
    """Finds the ends of sentences and clauses. More text never changes an end that was found.

    Each method takes `spans`, the ranges of its text that must not be cut.
    """

    def __init__(self, language: str | None = None, lexicon: Lexicon | None = None) -> None:
        self._has_dotted_ordinals = (language or "").partition("-")[0] in _ORDINAL_LANGUAGES
        self._lexicon = lexicon

    def sentence_end(self, text: str, limit: int, spans: Sequence[range], *, at_end: bool) -> tuple[int, bool]:
        """Return where the first sentence ends and True, or else how far it is known not to end and False.

        It looks for an end up to `limit`. Only what follows a stop shows that it ends a sentence. With
        `at_end`, nothing more is waited for.
        """
        unmarked = self._unmarked_end(text, limit, spans)
        for found in _SENTENCE_END.finditer(text, 0, limit + LOOK_AHEAD):
            end = found.end()
            if end > (unmarked or limit):
                break
            if any(found.start() in span for span in spans):
                continue
            before = text[: found.start()]
            following = text[end : end + 16]
            if not at_end and _is_too_soon_to_tell(before, following):
                return found.start(), False
            is_end = self._ends_sentence(before, found["stop"], bool(found["closers"]), following)
            if is_end and self._may_cut(text, end, spans):
                return end, True
        return (unmarked, True) if unmarked else (limit, False)

    def clause_end(self, text: str, start: int, limit: int, spans: Sequence[range], *, at_end: bool) -> int | None:
        """Return the first end of a clause between `start` and `limit`. With `at_end`, the text's end may be one."""
        for found in _CLAUSE_END.finditer(text, 0, limit + 2):
            end = int(found.end())
            if start <= end <= limit and end < len(text) and self._may_cut(text, end, spans):
                return end
        if at_end and len(text) <= limit and _OPEN_CLAUSE_END.search(text):
            return len(text)
        return None

    def least_bad_cut(self, text: str, limit: int, spans: Sequence[range]) -> int:
        """Return where to cut a sentence that runs past `limit`: at its strongest clause, at a word, or anywhere.

        The cut lies past `limit` only if a span leaves no other place.
        """
        text = text[: limit + LOOK_AHEAD]
        whole = [*spans, *(range(*found.span()) for found in _WHOLE.finditer(text))]
        if self._lexicon:
            whole += [range(entry.start, entry.end) for entry in self._lexicon.find(text)]
        choices = (
            (_STRONG_CLAUSE_END, limit),
            (_CLAUSE_END, limit),
            (_WORD_END, limit * 3 // 4),  # This is early, so that more than a word or two remains.
            (_WORD_END, limit),
            (_GRAPHEME_END, limit),
        )
        for places, last in choices:
            ends = [int(found.end()) for found in places.finditer(text) if max(1, limit // 4) <= found.end() <= last]
            for end in reversed(ends):
                if not _is_inside(end, whole):
                    return end
        end = max(1, limit)
        return next((span.stop for span in spans if _is_inside(end, [span])), end)

    def _unmarked_end(self, text: str, limit: int, spans: Sequence[range]) -> int | None:
        """Return the first space in Thai or Lao that has a sentence's length of text before it."""
        if text.isascii() or not _THAI_OR_LAO.search(text):
            return None
        for found in _UNMARKED_SENTENCE_END.finditer(text, _SHORTEST_UNMARKED_SENTENCE, limit + 2):
            if self._may_cut(text, found.end(), spans):
                return int(found.end())
        return None

    def _may_cut(self, text: str, end: int, spans: Sequence[range]) -> bool:
        """Tell whether a place is outside every span, and outside every entry of the lexicon that may be there."""
        return not _is_inside(end, spans) and not (self._lexicon and self._lexicon.may_go_on(text[:end]))

    def _ends_sentence(self, before: str, stop: str, is_closed: bool, following: str) -> bool:
        """Tell whether a stop ends a sentence. `is_closed` says that quotes or brackets close right after it."""
        upcoming = following.strip()[:1]
        if not is_speakable(before) or (upcoming and upcoming in ",.;:，") or _SPEECH_TAG.match(following):
            return False
        if stop[-1] not in ".!?…;":
            is_quoted = is_closed and following.startswith(("と", "って"))  # As in 「はい。」と言った.
            is_decimal_point = stop == "．" and before[-1].isdigit() and upcoming.isdigit()
            return not is_quoted and not is_decimal_point
        if upcoming and following[0] != " ":
            if _UNSPACED.match(upcoming):
                return stop != "." or not before[-1].isascii()
            if not (_BEFORE_LOST_SPACE.search(before[-40:]) and _AFTER_LOST_SPACE.match(following)):
                return False
        if is_closed or stop != ".":
            return not upcoming.islower()  # As in: "Why?" she asked.
        return self._is_full_stop(before, following)

    def _is_full_stop(self, before: str, following: str) -> bool:
        """Tell whether a dot ends a sentence, and not an abbreviation, an initial or an ordinal."""
        upcoming = following.strip()[:1]
        if _LIST_NUMBER.fullmatch(before) or self._is_ordinal(before, following):
            return False
        if before[-1].isdigit():
            return bool(following) and not upcoming.islower()  # With nothing after it, "3." may become "3.5".
        if before.endswith(" I") and before[-3:-2].islower():
            return True
        word = _LAST_WORD.search(before[-20:])[0].lower()
        is_one_letter = len(word.rpartition(".")[2]) == 1
        if is_one_letter and not before[-2:-1].isdigit() and before[-2:-1] not in ("'", "’", "°"):
            return False  # It is an initial, or the last letter of "e.g." or "U.S.".
        may_be_abbreviation = 0 < len(word.rpartition(".")[2]) <= 3 or word in _SOMETIMES_LAST
        if may_be_abbreviation and (upcoming.isdigit() or upcoming.islower()):
            return False
        return word not in _NEVER_LAST

    def _is_ordinal(self, before: str, following: str) -> bool:
        """Tell whether a dot makes the number before it an ordinal, as in "am 3. Oktober"."""
        if not _ORDINAL.search(before[-8:]):
            return False
        if self._has_dotted_ordinals or following.lstrip()[:1].islower():
            return True
        return bool(_MONTH.match(following) or _BEFORE_ORDINAL.search(before))


def sentence_ends(text: str) -> set[int]:
    """Return the offsets at which the sentences of a whole text end. Its end is one only if a stop shows that."""
    sentences = Sentences()
    ends = set()
    start = 0
    while start < len(text):
        part = text[start : start + _LONGEST_SENTENCE + LOOK_AHEAD]
        length, is_found = sentences.sentence_end(part, _LONGEST_SENTENCE, (), at_end=True)
        start += length
        if is_found:
            ends.add(start)
    return ends


def _is_too_soon_to_tell(before: str, following: str) -> bool:
    """Tell whether more text after a stop could change whether it ends a sentence."""
    if _UNFINISHED_MARK.fullmatch(following):
        return True
    needs_word = following[0].isupper() or (following[0] == " " and _ORDINAL.search(before[-8:]))
    return bool(needs_word and _UNFINISHED_WORD.fullmatch(following))


def _is_inside(place: int, ranges: Sequence[range]) -> bool:
    """Tell whether a cut at `place` would part the characters of one of the ranges."""
    return any(each.start < place < each.stop for each in ranges)
