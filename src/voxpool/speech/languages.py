"""Telling a sentence's language at once, with no model to load. It knows only VoxCPM2's languages."""

from functools import lru_cache

import regex

from voxpool.text.duration import writing_system

_BY_WRITING_SYSTEM = {
    "ARABIC": "ar",
    "CJK": "zh",
    "CYRILLIC": "ru",
    "DEVANAGARI": "hi",
    "GREEK": "el",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "KHMER": "km",
    "LAO": "lo",
    "MYANMAR": "my",
    "THAI": "th",
}
# The commonest words of the languages that are written in Latin letters. Danish and Norwegian count as one here, and
# so do Indonesian and Malay. A word stands under every language that has it, or it would count for the wrong one.
_COMMON_WORDS = {
    "da": "og det er en til på som med av af ikke har jeg den vi var så for min hver i at de du to have",
    "de": "der die das und ist nicht ein eine ich zu den dem mit sie es auf war wir für mein ihr in was des du",
    "en": "the and of to is that it you for with was we this are have not my your be at on in a i no as do",
    "es": "el la los las de que y en un una es por con para se del mi lo no era a o al le",
    "fi": "ja on ei että se oli hän mutta kun niin minä joka sen tämä ovat joten",
    "fr": "le la les des de et est un une que je vous nous pas pour dans du au il mon était a on en se ne par",
    "id": "yang dan di ini itu dengan untuk tidak saya dari ke kami anda akan setiap",
    "it": "il la di che e è un una per non con sono del della lo mio al era ogni a i in o le se mi da",
    "nl": "de het een en van is dat niet ik op te zijn we met voor naar mijn was in of die je",
    "pl": "i w nie na się z że to jest do jak ale był mój więc go a o on my",
    "pt": "o os de que e não um uma do da em para com é no meu as por a se era na",
    "sv": "och att det är en på som för inte med jag till av var vi så min den i de du har be",
    "sw": "na ya wa kwa ni za katika kila hiyo yangu sana hadi",
    "tl": "ang ng sa na mga ay at ko ito hindi ako namin kaya",
    "tr": "ve bir bu için ile çok da ne ben her değil ama onu de o en",
    "vi": "và là của không có tôi một được những này cho chúng mỗi",
}
_LANGUAGES_OF_WORD = {
    word: [language for language, others in _COMMON_WORDS.items() if word in others.split()]
    for words in _COMMON_WORDS.values()
    for word in words.split()
}
_WORD = regex.compile(r"\p{L}+")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_FEWEST_WORDS = 2


def guess_language(text: str) -> str | None:
    """Return the code of a text's language, or None if the text does not show it clearly."""
    system = writing_system(text)
    if system == "CJK" and _KANA.search(text):
        return "ja"
    if system != "LATIN":
        return _BY_WRITING_SYSTEM.get(system)
    counts = dict.fromkeys(_COMMON_WORDS, 0)
    for word in _LANGUAGES_OF_WORD.keys() & _WORD.findall(text.lower()):
        for language in _LANGUAGES_OF_WORD[word]:
            counts[language] += 1
    best, second = sorted(counts, key=counts.__getitem__, reverse=True)[:2]
    return best if counts[best] >= _FEWEST_WORDS and counts[best] > counts[second] else None


def differ_in_language(transcript: str, text: str) -> bool:
    """True if a voice's transcript and a text are in different languages. If unsure, it compares their scripts."""
    voice_language = _language_of_voice(transcript)
    text_language = guess_language(text)
    if voice_language is None or text_language is None:
        return writing_system(transcript) != writing_system(text)
    return voice_language != text_language


@lru_cache(maxsize=256)
def _language_of_voice(transcript: str) -> str | None:
    """Return a transcript's language, which every request in that voice asks for."""
    return guess_language(transcript)
