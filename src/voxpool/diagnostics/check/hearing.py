"""Judging the built-in sentences by what Whisper hears in them. It needs the extra `voxpool[check]`."""

import asyncio

import regex

from voxpool.diagnostics.check.findings import Finding, judged
from voxpool.diagnostics.check.speaking import Spoken
from voxpool.speech.recognizer import Recognizer

DEFAULT_MODEL = "openai/whisper-base"  # It is enough for plain English, and the limits below were set with it.
_MOST_WORD_ERRORS = 0.15
_MOST_BEYOND_EXACT = 0.08
_WORD = regex.compile(r"[\p{L}\p{N}']+")


async def judge_words(recognizer: Recognizer, chosen: dict[str, list[Spoken]], exact: list[Spoken]) -> list[Finding]:
    """Judge the word errors of each way of speaking the sentences.

    `exact` has them without quantisation or a faster flow, or is empty. Its errors get a finding too, and can lower the
    limit.
    """
    findings = []
    limit = _MOST_WORD_ERRORS
    if exact:
        errors = await _word_error_rate(recognizer, exact)
        findings.append(Finding("word errors, exact", "info", f"{errors:.1%} without quantisation or a faster flow"))
        limit = min(limit, errors + _MOST_BEYOND_EXACT)
    for name, sentences in chosen.items():
        errors = await _word_error_rate(recognizer, sentences)
        findings.append(judged(f"word errors, {name}", errors <= limit, f"{errors:.1%}, of at most {limit:.1%}"))
    return findings


async def _word_error_rate(recognizer: Recognizer, sentences: list[Spoken]) -> float:
    """Return the mean word error rate without the worst sentence, since a sound model draws a bad take at times."""
    import jiwer  # It comes with the extra.

    hearings = await asyncio.gather(*(recognizer.hear(each.audio, each.rate, "en") for each in sentences))
    rates = []
    for sentence, hearing in zip(sentences, hearings, strict=True):
        rates.append(float(jiwer.wer(_plain_words(sentence.text), _plain_words(hearing.text))))
    return (sum(rates) - max(rates)) / (len(rates) - 1)


def _plain_words(text: str) -> str:
    """Return a text in small letters and without punctuation."""
    return " ".join(_WORD.findall(text.lower()))
