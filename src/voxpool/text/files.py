"""The text of a file, however it was saved."""

import codecs

import regex

from voxpool.errors import InvalidRequestError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DOCUMENTS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word, EPUB or other ZIP file",
    b"{\\rtf": "an RTF document",
    b"\xd0\xcf\x11\xe0": "a Word document",
    b"\x1f\x8b": "a gzip file",
}
_SAMPLE = 1 << 16
_BINARY = regex.compile(r"[\x00-\x06\x0e-\x19]")
_MOJIBAKE = regex.compile(r"â€[™œ\x9d˜“”¦]|(?<=\p{Ll})Ã[©¨¡³±¼¶¤§ª]|^ï»¿")
# The accented letters of French, Spanish, Portuguese, Italian, German with Dutch, the Nordic languages and Icelandic.
_WESTERN_ALPHABETS = (
    "àâæçéèêëîïôœùûüÿ",
    "áéíóúñüïçàèò",
    "áâãàçéêíóôõúü",
    "àèéìòóù",
    "äöüßéëïè",
    "åäöæøé",
    "áðéíóúýþæö",
)
_NOT_WESTERN = regex.compile(r"(?:(?![\x00-\x7f])\p{L}){4}|\p{L}[¡-¬¯-³µ¶¸-¿×÷ƒˆ˜†‡‰]\p{L}|[ÂÃ][^\x00-\x7f\p{L}]|â€")
_COMMON_CHINESE = frozenset("，。！？、：的一是了不在有人我他你这中大来上个国到说们为子和地出道也时年好请元天要就会")


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """Recognise Unicode, Windows-1252 and GB18030. Any other encoding must be named: a wrong guess would be spoken."""
    if encoding is None:
        for magic, kind in _DOCUMENTS.items():
            if data.startswith(magic):
                raise InvalidRequestError(f"{name} is {kind}, not plain text. Save it as a .txt or .md file.")
    text = _decode_as(data, name, encoding) if encoding else _decode_by_content(data, name)
    text = text.lstrip("\ufeff").rstrip("\0\x1a")
    if _BINARY.search(text):
        raise InvalidRequestError(f"{name} is not plain text: it holds binary data.")
    if encoding is None and (garbled := _MOJIBAKE.search(text)):
        raise InvalidRequestError(
            f"{name} is garbled at line {text.count(chr(10), 0, garbled.start()) + 1} ({garbled[0]!r}): it is UTF-8 "
            "that was opened as Windows-1252 and saved again. Mend it, or pass --encoding utf-8 to read it as it is."
        )
    return text


def _decode_as(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InvalidRequestError(f"There is no text encoding named {encoding!r}.") from None
    except UnicodeError as error:
        place = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise InvalidRequestError(f"{name} is not valid {encoding.upper()}{place}.") from None


def _try(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return ""


def _decode_by_content(data: bytes, name: str) -> str:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return _decode_as(data, name, encoding)
    sample = data[:_SAMPLE]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) / 5:  # in UTF-16, every other byte of Latin text is zero
        return _decode_as(data, name, "utf-16-be" if even > odd else "utf-16-le")
    if (text := _try(data, "utf-8")) or not data:
        return text
    if _looks_chinese(text := _try(data, "gb18030")):
        return text
    if _looks_western(text := _try(data, "cp1252")):
        return text

    from charset_normalizer import from_bytes

    guess = from_bytes(sample).best()
    if guess is None and b"\0" in sample:
        raise InvalidRequestError(f"{name} is not plain text: it holds binary data.")
    raise InvalidRequestError(
        f"{name} is not in UTF-8, UTF-16, Windows-1252 or GB18030"
        + (f"; its encoding may be {guess.encoding}" if guess else "")
        + ". Save it as UTF-8, or name its encoding with --encoding."
    )


def _looks_chinese(text: str) -> bool:
    """Other encodings often decode as GB18030 too, but into rare characters."""
    wide = [character for character in text[:_SAMPLE] if not character.isascii()]
    everyday = len("".join(wide).encode("gb2312", "ignore")) / 2
    common = sum(character in _COMMON_CHINESE for character in wide)
    return bool(wide) and common >= 0.1 * len(wide) and everyday >= 0.6 * len(wide)


def _looks_western(text: str) -> bool:
    """Nearly any bytes decode as Windows-1252, but other encodings give letters that no one language has together."""
    if not text or _NOT_WESTERN.search(text):
        return False
    accented = [letter for letter in text[:_SAMPLE].lower() if letter.isalpha() and not letter.isascii()]
    foreign = min(sum(letter not in alphabet + "ºª" for letter in accented) for alphabet in _WESTERN_ALPHABETS)
    return foreign <= 1 + min(len(text), _SAMPLE) // 200  # borrowed words and names
