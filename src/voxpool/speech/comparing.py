"""Comparing what was heard with what was to be said, by meaning and not by spelling.

Both texts are turned into plain Latin letters. That drops case, punctuation and accents, and makes Chinese characters
that sound alike equal, traditional and simplified ones too. What counts is mostly how many letters are missing or
extra in one place, since a recogniser often writes a name or a rare word as another of about the same length.
"""

import difflib
from collections.abc import Iterator

import regex

from voxpool.messages.hearing import Hearing
from voxpool.speech.judging import Verdict
from voxpool.text.duration import speaking_time
from voxpool.text.segment import TextSegment

_MOST_LETTERS_OFF = 6  # In one place: less than two short words.
_MOST_LETTERS_OFF_AT_END = 3  # A take that is cut off may lose only one word.
_MOST_CHANGED_SHARE = 0.45  # Of all the letters. Beyond it, other words were said.
_FEWEST_CHANGED_LETTERS = 12  # A recogniser can get all of a single word wrong.
_SHORTEST_MATCH = 3  # Fewer letters in a row match by chance.
_UNEXPLAINED_SECONDS = 0.45  # Of sound that one piece of the transcript has, beyond the time that it usually takes.

# A digit or a sign may stand for no letters, as in "3:00", or for many.
_WILDCARD = "#"
_LETTERS_A_WILDCARD = 14
_NUMERAL = regex.compile(r"[\p{Nd}\p{No}\p{Sc}\p{Sm}%&@°]")
_NUMBER = regex.compile(r"[0-9]+(?:[.,:][0-9]+)*")
_HINT = regex.compile(r"\{[^{}]*\}")  # A pronunciation, which may be written down in any way.
_SOUND_TAG = regex.compile(r"\[[^\[\]]*\]")
_OTHER_SOUND = regex.compile(r" \[and ([0-9.]+) s of other sound\]$")
_NOT_COMPARED = regex.compile(r"[^a-z#]")


def describe_hearing(hearing: Hearing) -> str:
    """Return what was heard, with a note at its end if there was sound that no word accounts for.

    Last words that have no sound are left out, since Whisper only guessed them.
    """
    text = hearing.text
    num_guessed = _count_guessed_words(hearing)
    if num_guessed:
        text = " ".join(text.split()[:-num_guessed])
    seconds = _unexplained_seconds(hearing)
    return f"{text} [and {seconds:.1f} s of other sound]" if seconds > _UNEXPLAINED_SECONDS else text


def compare(segment: TextSegment, heard: str) -> Verdict:
    """Judge a take of a segment by what was heard in it, as `describe_hearing` gives that."""
    letters = _letters(heard)
    # A recogniser may write a word as it was spoken or as it was written: "Doctor" or "Dr.", "sequel" or "SQL".
    distance = min(_distance(_letters(text), letters) for text in {segment.spoken, segment.written})
    other_sound = _OTHER_SOUND.search(heard)
    if other_sound and not _SOUND_TAG.search(segment.spoken):
        distance += 1 + float(other_sound[1])
    if _numbers_differ(segment.written, _OTHER_SOUND.sub("", heard)):
        distance += 1.5
    return Verdict("misheard" if distance > 1 else None, distance)


def _letters(text: str) -> str:
    """Return a text in small Latin letters, without spaces or [tags]. Digits, signs and {hints} become wildcards."""
    from anyascii import anyascii  # It comes with the extra that the recogniser needs.

    text = _SOUND_TAG.sub("", text)
    text = _NUMERAL.sub(_WILDCARD, _HINT.sub(_WILDCARD, text))
    return str(_NOT_COMPARED.sub("", anyascii(text).lower()))


def _distance(expected: str, heard: str) -> float:
    """Return how far apart two texts are, as a multiple of what is allowed."""
    worst = 0.0
    changed = 0
    for was, became, is_at_end in _differences(expected, heard):
        was_least, was_most = _length_range(was)
        became_least, became_most = _length_range(became)
        missing = was_least - became_most
        extra = became_least - was_most
        allowed_missing = _MOST_LETTERS_OFF_AT_END if is_at_end else _MOST_LETTERS_OFF
        worst = max(worst, missing / allowed_missing, extra / _MOST_LETTERS_OFF)
        if _WILDCARD not in was + became:
            changed += max(len(was), len(became))
    return max(worst, changed / max(_FEWEST_CHANGED_LETTERS, _MOST_CHANGED_SHARE * len(expected)))


def _differences(expected: str, heard: str) -> Iterator[tuple[str, str, bool]]:
    """Give each place where two texts differ: what each has there, and whether it is their end."""
    expected_at = 0
    heard_at = 0
    for match in difflib.SequenceMatcher(None, expected, heard, autojunk=False).get_matching_blocks():
        is_end = match.size == 0
        if match.size >= _SHORTEST_MATCH or is_end:
            yield expected[expected_at : match.a], heard[heard_at : match.b], is_end
            expected_at = match.a + match.size
            heard_at = match.b + match.size


def _length_range(letters: str) -> tuple[int, int]:
    """Return the fewest and the most letters that some text with wildcards may stand for."""
    wildcards = letters.count(_WILDCARD)
    return len(letters) - wildcards, len(letters) - wildcards + wildcards * _LETTERS_A_WILDCARD


def _numbers_differ(written: str, heard: str) -> bool:
    """True if both texts have as many numbers in digits, and those differ in more than their order and their zeros.

    A written time of day makes it False.
    """
    written_numbers = _NUMBER.findall(written)
    heard_numbers = _NUMBER.findall(heard)
    if len(written_numbers) != len(heard_numbers) or any(":" in number for number in written_numbers):
        return False  # 15:30 may be said as half past three.
    written_digits = sorted(digit for digit in "".join(written_numbers) if digit in "123456789")
    heard_digits = sorted(digit for digit in "".join(heard_numbers) if digit in "123456789")
    return written_digits != heard_digits


def _count_guessed_words(hearing: Hearing) -> int:
    """Return how many of the last words have no sound at all. Whisper finishes a sentence that was cut off."""
    count = 0
    for piece, seconds in reversed(hearing.pieces):
        if seconds:
            break
        if piece.startswith(" "):
            count += 1
    return count


def _unexplained_seconds(hearing: Hearing) -> float:
    """Return the most sound in one place that the transcript does not account for, such as babble or a repeat."""
    usual = [speaking_time(piece).most for piece, _ in hearing.pieces]
    actual = [seconds for _, seconds in hearing.pieces]
    if not usual:
        return 0.0
    paces = sorted(seconds / max(expected, 0.1) for seconds, expected in zip(actual, usual, strict=True))
    slowness = max(1.0, paces[len(paces) // 2])
    return max(seconds / slowness - expected for seconds, expected in zip(actual, usual, strict=True))
