"""Whether text is English, Chinese or neither: all that normalisation needs to know."""

from typing import Literal

import regex

from voxpool.text.cleanup import HINT

Language = Literal["en", "zh", "other"]

# Common words of each side that are not also common on the other. Statistical detectors need longer text than this.
_ENGLISH = frozenset(
    """the and of to that it its is was for with by at this these those from you your he she his her they their them we
    our are were be been have has had will would can could should not but or if then than there what when where which
    who how my i about after before into out up over only just some all more please each per pay buy call costs page
    chapter years days hours""".split()
)
_OTHER = frozenset(
    """le la les un une des du de et est sont il ils elle nous vous je tu ce cette dans pour avec sur pas que qui au aux
    mon ma mes ai ans avons avez ont mois jours heures fois chapitre rendez merci bonjour prix voici
    el los las una unos del y es en por para con su sus se lo al muy tengo tiene cuesta hola gracias somos dias
    der das den dem ein eine einen und ist sind ich wir sie nicht mit von zu auf im um habe haben kostet uhr jahre
    gli di che sono ho ha della nel alle anni ore costa ciao uma os da dos em eu tem tenho custa anos
    het een ik niet zijn voor heb heeft jaar och att det jag har som og jeg ikke er av til
    nie jest mam lat na z w jsem ve bir bu yang dan ini itu saya ada untuk dengan tahun ja ei oli olen ang ng mga
    ya wa kwa ni""".split()
)
_HINT = regex.compile(HINT)
_WORD = regex.compile(r"(?<![\w'’])\p{Latin}+")
_ELISION = regex.compile(r"(?i)\b(?:[cdjlmns]|qu)['’]\p{L}|[¿¡]")
_HAN = regex.compile(r"\p{Han}")
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Han}\p{Common}])\p{L}")


def detect_language(text: str, default: Language = "en") -> Language:
    """`default`, the language of the text around this, decides where the text itself shows nothing."""
    text = _HINT.sub("", text)
    words = _WORD.findall(text)
    han, other_script = len(_HAN.findall(text)), len(_OTHER_SCRIPT.findall(text))
    if other_script > max(len(words), han // 8):  # Japanese is kana among Han
        return "other"
    english = sum(word.lower() in _ENGLISH for word in words)
    if han > 2 * english:
        return "zh"
    # A capital inside a sentence marks a name, such as Los Angeles or José, which says nothing about the language.
    plain = [word.lower() for index, word in enumerate(words) if index == 0 or word.islower()]
    other = sum(word in _OTHER for word in plain) + len(_ELISION.findall(text))
    other_letters = sum(not word.isascii() for word in plain)
    if english == other and not other_letters:
        return default
    return "en" if english > other + other_letters / 2 or english == other + other_letters else "other"
