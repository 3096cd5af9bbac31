"""Telling which language's rules to apply to a text. When that is in doubt, none are, and the digits stay."""

import io
import lzma
from array import array
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import regex

from voxpool.text.characters import HINT, SOUND_TAG
from voxpool.text.language import LATIN_CODES
from voxpool.text.normalize.english.labels import is_english_label
from voxpool.text.normalize.registry import find_language
from voxpool.text.normalize.units import UNITS

WritingSystem = Literal["latin", "han", "other"]

# Hints, addresses, numerals, a number's unit and a time's zone are in no language.
_NEUTRAL = regex.compile(
    rf"{HINT}|{SOUND_TAG}|(?i:\b[ap]\.?m\b\.?(?: ?[a-z]{{1,2}}[sd]t\b)?)(?<=\d ?.{{2,9}})"
    rf"|\b[IVXL]{{2,}}\b|(?<=\d )(?:{'|'.join(map(regex.escape, UNITS))})(?![\p{{L}}'])|\bMay(?= \d\d?,|(?<=\d May))"
    r"|(?<![!-~])(?=[!-~]*?(?:[0-9@]|[a-z][./][a-z]))[!-~]+"
    r"|(?<=\p{Latin} )\([^\p{Latin}\d()]{1,30}\)"  # This glosses a name, as in "Beijing (北京)".
)
_LATIN_WORD = regex.compile(r"\p{Latin}+(?:['’]\p{Latin}+)?")
_NAME = regex.compile(r"(?<=[\p{L}\p{N},]\.? +|\p{L}-)(?<![\p{Ll}]{3}\. +)\p{Lu}\p{Latin}*")  # It is inside a sentence.
_HAN = regex.compile(r"\p{Han}")
_COUNTED_IN_HAN = regex.compile(r"\d\p{Han}|\p{Han}\d")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_OTHER_WORD = regex.compile(r"[\p{Hiragana}\p{Katakana}]|(?:(?![\p{Latin}\p{Han}\p{Common}])[\p{L}\p{M}]){2,6}")
_WRITTEN_IN_HAN = ("ja", "ko", "yue", "zh")
_IN_TITLES = ("and", "for", "in", "of", "the", "to")  # As in "The Lord of the Rings".
_SENTENCE_WORDS = 3  # Fewer words say little about their language.
# These are leads in log-likelihood of the likeliest other language over English. Between them the detector is unsure.
_SURELY_OTHER = 5.0
_SURELY_ENGLISH = -12.0


def may_have_rules(text: str, named: str | None) -> bool:
    """Tell, without the detector, whether `choose_language` could find a language with rules for a text."""
    if text.isascii():
        return named is None or find_language(named) is not None
    writing_system = _writing_system(text, _SENTENCE_WORDS)
    if writing_system == "other":
        return False
    return named is None or find_language(named) is not None or _HAN.search(text) is not None


def choose_language(text: str, named: str | None, around: str = "") -> str | None:
    """Return the `named` language, unless there is none or the text's writing system rules it out.

    Then it is detected, with the help of the text `around`, as "en", "zh", or None for any other and in doubt.
    """
    text = _without_neutral(text)
    everything = f"{_without_neutral(around)}\n{text}"
    if named is None or _contradicts(text if regex.search(r"\p{L}", text) else everything, named.partition("-")[0]):
        return _detect_language(text, everything if around else text)
    return named


def _without_neutral(text: str) -> str:
    """Remove what is in no language. A number leaves one digit, which shows that a character after it counts."""
    return str(_NEUTRAL.sub(lambda found: " 0" if found[0][-1].isdigit() else " ", text))


def _contradicts(text: str, code: str) -> bool:
    """Tell whether a text's writing system rules out a language. Many clients send "en" whatever the text is."""
    writing_system = _clear_writing_system(text)
    if writing_system == "han":
        return code not in _WRITTEN_IN_HAN
    if writing_system == "latin":  # Chinese has Latin words in it, but not whole sentences without a character.
        return code == "zh" and not _HAN.search(text)
    return writing_system == "other" and find_language(code) is not None


def _detect_language(text: str, everything: str) -> str | None:
    """Return "en", "zh" or None. A sentence goes by itself, and a fragment by `everything`, the text around it."""
    writing_system = _writing_system(text, _SENTENCE_WORDS) or _writing_system_around(everything)
    if writing_system == "han":
        return None if _is_japanese(text) or _is_japanese(everything) else "zh"
    if writing_system == "other":
        return None
    num_words, lead = _lead_over_english(text)
    is_fragment = num_words < _SENTENCE_WORDS or not _count_plain_words(text)
    if everything != text and (is_fragment or _SURELY_ENGLISH < lead < _SURELY_OTHER):
        text = everything
        num_words, lead = _lead_over_english(text)
    words = _LATIN_WORD.findall(text)
    if len(set(words)) < _SENTENCE_WORDS and lead > _SURELY_ENGLISH:  # The detector is often wrong about so few.
        return "en" if is_english_label(words, lead) else None
    return "en" if lead < _SURELY_OTHER else None


def _writing_system_around(text: str) -> WritingSystem | None:
    """Return the writing system of most lines that show one, which a list of names does not, or else of the text."""
    shown: Counter[WritingSystem] = Counter(filter(None, map(_clear_writing_system, text.split("\n"))))
    return shown.most_common(1)[0][0] if shown else _writing_system(text)


def _clear_writing_system(text: str) -> WritingSystem | None:
    """Return the writing system of a sentence, or of any words that have no Latin ones among them."""
    return _writing_system(text, _SENTENCE_WORDS if _LATIN_WORD.search(text) else 1)


def _writing_system(text: str, min_words: int = 1) -> WritingSystem | None:
    """Return the writing system of most of a text, or None if it has fewer than `min_words` words in any.

    Names such as "Apple iPhone Pro" stay in Latin letters in every language, so they alone make no sentence.
    """
    num_latin = len([word for word in _LATIN_WORD.findall(text) if len(word) > 1])  # Any language writes x and A.
    num_plain = _count_plain_words(text)
    num_han = len(_HAN.findall(text))
    num_other = len(_OTHER_WORD.findall(text))
    if num_other >= max(min_words, num_plain, num_han / 8):  # Japanese is kana among Han characters.
        return "other"
    if num_han > 1.5 * num_latin and num_han >= min_words:
        return "han"
    if 2 * num_han >= num_plain and _COUNTED_IN_HAN.search(text):
        return "han"
    return "latin" if num_latin >= min_words and (num_plain or min_words == 1) else None


def _count_plain_words(text: str) -> int:
    """Count the Latin words that are no part of a name or a title."""
    return sum(len(word) > 1 and word.islower() and word not in _IN_TITLES for word in _LATIN_WORD.findall(text))


def _is_japanese(text: str) -> bool:
    """Tell Japanese by its kana, or by characters that neither simplified nor traditional Chinese uses together."""
    han = "".join(_HAN.findall(text))

    def fits(encoding: str) -> bool:
        """Tell whether an encoding has all the text's Han characters."""
        return b"?" not in han.encode(encoding, "replace")

    return 8 * len(_KANA.findall(text)) > len(han) or (fits("shift_jis") and not fits("gb2312") and not fits("big5"))


def _lead_over_english(text: str) -> tuple[int, float]:
    """Return how many distinct words were judged, and the likeliest other language's lead, or 0 under four letters."""
    without_names = _NAME.sub("", text)
    has_enough = len(set(_LATIN_WORD.findall(without_names))) >= 2 * _SENTENCE_WORDS
    for sample in (without_names,) if has_enough else (text, without_names):
        words = list(dict.fromkeys(_LATIN_WORD.findall(sample.lower())))  # The text around may hold the text itself.
        if len("".join(words)) < 4:
            return len(words), 0.0
        scores = dict(_detector().rank(f" {' '.join(words)} "))
        english = scores.pop("en")
        best = max(scores, key=scores.__getitem__)
        # Los Angeles makes no text Spanish, so the second try is without names. In German they look like any noun.
        if best == "de" or english > scores[best]:
            break
    return len(words), scores[best] - english


@cache
def _detector() -> Any:
    """Load py3langid, which takes most of a second and 100 MB. Only the normaliser's processes do so."""
    import numpy as np
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    # Its own loader unpacks the model into the temporary folder, and so fails where that has under 64 MB.
    model = np.load(io.BytesIO(lzma.decompress(files("py3langid").joinpath(MODEL_FILE).read_bytes())))
    moves, rows = (array(table.dtype.char, table.tobytes()) for table in (model["nextmove"], model["nextmove_row"]))
    identifier = LanguageIdentifier(
        model["ptc"], model["pc"], model["classes"].tolist(), moves, model["out_feat"].tolist(), tk_row=rows
    )
    identifier.set_languages(LATIN_CODES)  # A language that is missing here still looks unlike English.
    return identifier
