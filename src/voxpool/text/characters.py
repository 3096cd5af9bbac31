"""What characters count for in any writing system: which can be spoken, which are invisible, and which end a text."""

import unicodedata

import regex

from voxpool.errors import InvalidRequestError

# These four are parts of patterns.
HINT = r"\{[A-Za-z][A-Za-z0-9ü: ]{0,80}\}"  # A pronunciation, such as {xin1} or {HH AH0 L OW1}.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\u30fc\uff01-\uff60]"  # Chinese and Japanese.
PHRASED = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # These put spaces between phrases, and not between words.
SOUND_TAG = r"\[(?i:laughing|sigh|uhm|shh|(?:question|surprise|dissatisfaction)-[a-z]{1,4})\](?!\()"  # VoxCPM2's.

COLOUR_CODE = regex.compile(r"\x1b\[[0-9;]{0,30}[mK]")  # A terminal's.
_SPEAKABLE = regex.compile(r"(?!\p{Extended_Pictographic})[\p{L}\p{N}]")
# The joiners U+200C and U+200D stay, because Persian and Indic spelling needs them.
_INVISIBLE = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\ufffc\ufffd]")
_TOO_MANY_MARKS = regex.compile(r"(?<!\p{M})(\p{M}{30})\p{M}+")
_FINISHED = regex.compile(
    r"(?r)(?:[\p{Sentence_Terminal}…]|\p{Greek}[;\u037e])[\p{Pe}\p{Pf}\p{Pi}\"'*_\s\p{So}\ufe0f]*$"
)
_MAY_END = regex.compile(rf"(?r)(?:[\p{{Sentence_Terminal}}…,;:，；：]|{PHRASED})[\p{{Pe}}\p{{Pf}}\"'*_]*\s*$")
_UNSPACED = regex.compile(UNSPACED)


def is_speakable(text: str) -> bool:
    """Tell whether a text has a letter or a digit."""
    return _SPEAKABLE.search(text) is not None


def is_finished(text: str) -> bool:
    """Tell whether a text ends with a mark that ends a sentence. Quotes, brackets and emoji may follow the mark."""
    return _FINISHED.search(text) is not None


def may_end_here(text: str) -> bool:
    """Tell whether a text ends as a sentence or a clause does, or in a writing system that needs no mark for that."""
    return _MAY_END.search(text) is not None


def require_unicode(text: str, what: str = "text") -> None:
    """Refuse a string that cannot be encoded, and call it `what` in the error."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The {what} is not valid Unicode: it has a lone surrogate at position {error.start}."
        ) from None


def drop_invisible(text: str) -> str:
    """Remove control characters, soft hyphens, byte order marks, U+FFFD and the like. White space and joiners stay."""
    return text if text.isprintable() and text.isascii() else str(_INVISIBLE.sub("", text))


def compose(text: str) -> str:
    """Bring a text into Unicode's composed form, NFC. Of a run of accents, only the first 30 are kept."""
    if text.isascii():
        return text
    # The time for that grows with the square of a run of accents, and Unicode allows a limit of 30.
    return unicodedata.normalize("NFC", _TOO_MANY_MARKS.sub(r"\1", text))


def count_columns(text: str) -> int:
    """Return the width of a text on a screen, where Chinese is twice as wide as Latin and an accent takes no room."""
    if text.isascii():
        return len(text)
    num_wide = sum(1 for character in text if unicodedata.east_asian_width(character) in ("W", "F"))
    num_combining = sum(1 for character in text if unicodedata.combining(character))
    return len(text) + num_wide - num_combining


def join_texts(first: str, second: str) -> str:
    """Join two texts with a space, so that two words are not read as one. Chinese and Japanese need none."""
    needs_space = first and not _UNSPACED.search(first[-1] + second[:1])
    return f"{first} {second}" if needs_space else first + second
