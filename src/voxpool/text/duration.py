"""How long text takes to say. Tokens are no measure of that: one model's token is a word, and another's a letter.

`estimate_seconds` adds up characters, so it can cut a text at any place. `speaking_time` looks at syllables and
pauses, and is the closer of the two, so speech is judged by it.
"""

import unicodedata
from bisect import bisect_right
from collections import Counter
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import regex

_LETTER_SECONDS = 0.065
_CHARACTER_SECONDS = (
    (regex.compile(r"\p{N}"), 0.45),  # "7" in "700" is "seven hundred".
    # Accents, and the optional vowel points of Arabic and Hebrew, add nothing to a word.
    (regex.compile(r"(?=\p{Mn})[\p{Inherited}\p{Arabic}\p{Hebrew}]"), 0.0),
    (regex.compile(r"[\p{Han}\p{So}]"), 0.23),
    (regex.compile(r"[\p{Hangul}\p{Hiragana}\p{Katakana}\p{Ethiopic}]"), 0.16),
    (regex.compile(r"[\p{Arabic}\p{Hebrew}]"), 0.09),  # Most vowels are not written.
)

# The seconds of one letter, by its writing system. Combining marks are no letters, so where they write the vowels, a
# letter stands for most of a syllable. The figures are near espeak-ng's pace.
_LETTER_SECONDS_BY_SYSTEM = {
    "LATIN": 0.054,  # A consonant. Vowels are counted by their runs.
    "GREEK": 0.068,
    "CYRILLIC": 0.068,
    "ARMENIAN": 0.068,
    "GEORGIAN": 0.068,
    "ARABIC": 0.1,
    "HEBREW": 0.085,
    "THAI": 0.105,
    "LAO": 0.105,
    "MYANMAR": 0.19,
    "HIRAGANA": 0.13,
    "KATAKANA": 0.13,
    "HANGUL": 0.17,
    "CJK": 0.23,
}
_OTHER_LETTER_SECONDS = 0.13  # As in Devanagari and Khmer.
_VOWELS = "aeiouyàáâãäåæèéêëìíîïòóôõöøùúûüýăąęıœĩũơưạ-ỹ"
_VOWEL_RUN = regex.compile(rf"[{_VOWELS}]+")
_VOWEL_RUN_SECONDS = 0.105
_FINAL_E = regex.compile(r"(?<=[a-z]{2})e\b")  # It is silent in English and French, and short in most other languages.
_PAUSE = regex.compile(r"[\p{Terminal_Punctuation}…—–]+")
_PAUSE_SECONDS = 0.25

# What may be said slowly, quickly or not at all.
_BRACKETED = regex.compile(r"[(（\[{<][^()（）\[\]{}<>]*[)）\]}>]")
_UNSURE = regex.compile(r"[\p{N}\p{S}%&@#/]|\p{Lu}(?=\p{Lu})|(?i:(?<!['’])\b[b-df-hj-np-x]\b(?!['’]))|\.(?=\.)")
_UNSURE_SECONDS = 0.4  # For a digit, a sign, a letter that is spelled or a dot of an ellipsis.
_BRACKETED_SECONDS = 1.0  # For a sound such as [laughing], beyond its letters.


class SpeakingTime(NamedTuple):
    """The seconds that a text takes at a usual pace. The two differ where it is unclear how a part will be read."""

    least: float
    most: float


def estimate_seconds(text: str) -> float:
    """Return roughly how long `text` takes to say, as a sum over its characters."""
    return sum(map(_character_seconds, text))


def characters_within(text: str, seconds: float) -> int:
    """Return the length of the longest start of `text` that can be said in `seconds`."""
    return bisect_right(list(accumulate(map(_character_seconds, text))), seconds)


def speaking_time(text: str) -> SpeakingTime:
    """Return the least and the most time that `text` takes at a usual pace, in any writing system."""
    unbracketed, num_bracketed = _BRACKETED.subn(" ", text)
    least = _seconds_of_words(unbracketed)
    most = least
    if num_bracketed:
        most = _seconds_of_words(text) + num_bracketed * _BRACKETED_SECONDS
    return SpeakingTime(least, most + len(_UNSURE.findall(unbracketed)) * _UNSURE_SECONDS)


def writing_system(text: str) -> str:
    """Return the writing system that takes most of a text's time, as Unicode names it: "LATIN", "THAI" or "CJK"."""
    if text.isascii():
        return "LATIN"
    seconds: dict[str, float] = {}
    for system, count in Counter(map(_system_of, filter(str.isalpha, text))).items():
        seconds[system] = count * _LETTER_SECONDS_BY_SYSTEM.get(system, _OTHER_LETTER_SECONDS)
    return max(seconds, key=seconds.__getitem__, default="LATIN")


def _seconds_of_words(text: str) -> float:
    """Return the time of a text's letters and pauses."""
    text = _FINAL_E.sub("", unicodedata.normalize("NFC", text).lower())
    consonants, num_vowel_runs = _VOWEL_RUN.subn("", text)
    seconds: float = num_vowel_runs * _VOWEL_RUN_SECONDS + len(_PAUSE.findall(text)) * _PAUSE_SECONDS
    return seconds + sum(map(_letter_seconds, consonants))


@lru_cache(maxsize=8192)
def _character_seconds(character: str) -> float:
    """Return what any character adds to `estimate_seconds`."""
    for pattern, seconds in _CHARACTER_SECONDS:
        if pattern.match(character):
            return seconds
    return _LETTER_SECONDS


@lru_cache(maxsize=8192)
def _letter_seconds(character: str) -> float:
    """Return what a letter adds to `speaking_time`. Other characters add nothing."""
    if not character.isalpha():
        return 0.0
    return _LETTER_SECONDS_BY_SYSTEM.get(_system_of(character), _OTHER_LETTER_SECONDS)


@lru_cache(maxsize=8192)
def _system_of(letter: str) -> str:
    """Return the first word of a letter's name in Unicode. A wide or a bold letter counts as the plain one."""
    plain = unicodedata.normalize("NFKC", letter)[0]
    return unicodedata.name(plain, "").replace("-", " ").partition(" ")[0]
