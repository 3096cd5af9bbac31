"""The text of a file, however it was saved."""

import codecs
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import regex

from voxpool.errors import InvalidRequestError

logger = logging.getLogger("voxpool")

AS_A_TABLE = 'CSV, which spreadsheets call "CSV UTF-8"'

_DOCUMENTS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a document, a spreadsheet or another ZIP file",
    b"{\\rtf": "an RTF document",
    b"\xd0\xcf\x11\xe0": "an old Word or Excel file",
    b"\x1f\x8b": "a gzip file",
}
_PADDING = "\0\x1a"  # Old programs end a file with these.
_BINARY = regex.compile(r"[\x00-\x06\x0e-\x19]")
# UTF-8 that was opened as Windows-1252, and saved again, has accented letters that are followed by these signs.
_SIGN = r"[€ƒ†‡ˆ‰˜™œŸ\x80-\x9f¡-ª¬¯-±¶-º¼-¿]"
_MOJIBAKE = regex.compile(rf"^ï»¿|â€|[ÂÃÄÅÎÐÑÙ]{_SIGN}|[à-í]{_SIGN}\P{{ASCII}}[à-í]|×{_SIGN}×|\p{{Ll}}[ÃÄÅ]\P{{ASCII}}")

# All of Windows' Latin code pages have these characters at the same bytes. The Mac's and DOS's have letters there.
_SAME_IN_WINDOWS = regex.compile(r"(?:[\x00-\x7fäöüéóßÄÖÜÉÓ‘’“”„«»–—…•€°§©®\xa0]++|£\d)*+")
_SIGN_OF_WINDOWS = regex.compile(r"[a-z][äöüéóß]|[äöüóÄÖÜ][a-z]|\w’(?:[stdm]|ll|re|ve)\b|\B“\w| – |[£€]\d|\d ?€")
_DECLARATION = regex.compile(rb"(?i)<(?:meta|\?xml)\b")
_CONTROL_CODE = regex.compile(r"[\x80-\x9f]")
# Below these, chardet is often wrong: about a line or two, and about a list of names of any length.
_MIN_CONFIDENCE = 0.25
_MIN_LEAD = 0.01


def decode_text(data: bytes, name: str, encoding: str | None = None, *, save_as: str = "plain text") -> str:
    """Decode a file in the encoding that is named, or else in the one that its bytes suggest.

    It drops a byte order mark, and logs a warning if it guessed a code page. A file that is not plain text, is garbled
    or leaves its encoding in doubt is refused, under its `name`. `save_as` is the format that is then advised.
    """
    for magic, kind in _DOCUMENTS.items():
        if data.removeprefix(codecs.BOM_UTF8).startswith(magic):
            raise InvalidRequestError(f"{name} is {kind}, which cannot be read. Save it as {save_as}.")
    if encoding is not None:
        # A work folder remembers the name, and an editor may have saved the file as UTF-8 since.
        if not data.isascii() and _count_stray_bytes(data) == 0 and not encoding.lower().startswith("utf"):
            raise InvalidRequestError(f"{name} is UTF-8, and {encoding} would garble it. Pass --encoding utf-8.")
        return _decode_as(data, name, encoding)
    encoding = _find_encoding(data, name)
    text = _decode_as(data, name, encoding)
    garbled = _MOJIBAKE.search(text)
    if garbled:
        line = text.count("\n", 0, garbled.start()) + 1
        raise InvalidRequestError(
            f"{name} is garbled at line {line} ({garbled[0]!r}): UTF-8 and "
            f"Windows-1252 got mixed up in it. Mend it, or pass --encoding {encoding} to read it as it is."
        )
    if not encoding.lower().startswith("utf"):
        logger.warning("Reading %s as %s.", name, encoding)
    return text


def _decode_as(data: bytes, name: str, encoding: str) -> str:
    """Decode a file in one encoding, less its byte order mark and end padding. Refuse what is invalid or binary."""
    try:
        text = data.decode(encoding).lstrip("\ufeff").rstrip(_PADDING)
    except LookupError:
        raise InvalidRequestError(f"There is no text encoding named {encoding!r}.") from None
    except UnicodeError as error:
        place = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise InvalidRequestError(f"{name} is not valid {encoding.upper()}{place}.") from None
    if _BINARY.search(text):
        raise InvalidRequestError(f"{name} is not plain text: it holds binary data.")
    return text


def _find_encoding(data: bytes, name: str) -> str:
    """Return the encoding that a file's bytes show, or refuse the file if they leave a doubt."""
    body = data.rstrip(_PADDING.encode())
    if b"\0" in body or body.startswith((codecs.BOM_LE, codecs.BOM_BE)):  # It is UTF-16, UTF-32 or binary data.
        import chardet

        return chardet.detect(data)["encoding"] or "latin-1"  # In Latin-1, binary data is refused as what it is.
    # chardet would take UTF-8 with one stray byte for a code page, and garble all of it.
    num_beyond_ascii = len(body) - len(body.decode("ascii", "ignore"))
    if 10 * _count_stray_bytes(body) <= num_beyond_ascii:
        return "utf-8"
    western = body.decode("cp1252", "replace")
    if _SAME_IN_WINDOWS.fullmatch(western) and _SIGN_OF_WINDOWS.search(western):
        return "Windows-1252"
    # Lines of ASCII tell nothing, unless they declare the encoding of HTML or XML.
    lines = body.splitlines()
    encoding = _guess_code_page(b"\n".join(line for line in lines if not line.isascii() or _DECLARATION.search(line)))
    if encoding is None:
        number = next(number for number, line in enumerate(lines, 1) if not line.isascii())
        raise InvalidRequestError(
            f'{name}, line {number}: its encoding is unclear. Save it as UTF-8, which spreadsheets call "CSV UTF-8". '
            "For any file but a lexicon, naming it will do too, as in --encoding windows-1252 for Western Windows."
        )
    return encoding


def _count_stray_bytes(data: bytes) -> int:
    """Count the bytes that are not valid UTF-8."""
    return len(data) - len(data.decode(errors="ignore").encode())


def _guess_code_page(data: bytes) -> str | None:
    """Return chardet's guess, if it is well ahead of every guess that would give another text."""
    import chardet

    readings = _distinct_readings(data, chardet.detect_all(data, ignore_threshold=True, max_bytes=len(data)))
    encoding, confidence = next(readings, (None, 0.0))
    _, rival_confidence = next(readings, (None, 0.0))
    return encoding if confidence >= max(_MIN_CONFIDENCE, rival_confidence + _MIN_LEAD) else None


def _distinct_readings(data: bytes, guesses: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, float]]:
    """Give the encoding and the confidence of each guess whose text is new, and could be a text at all."""
    texts = set()
    for guess in guesses:
        # A web page that declares Latin-1 is in Windows-1252, and browsers read it so.
        encoding = "Windows-1252" if guess["encoding"] == "ISO-8859-1" else guess["encoding"] or "latin-1"
        text = data.decode(encoding, "replace")
        if text not in texts and not _CONTROL_CODE.search(text):
            texts.add(text)
            yield encoding, guess["confidence"]
