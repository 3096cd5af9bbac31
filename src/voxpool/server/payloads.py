"""Binary data inside JSON."""

import base64
import binascii

from voxpool.errors import InvalidRequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_base64(text: str, field: str) -> bytes:
    """Decode base64 as clients write it: bare or as a `data:` URL, wrapped, unpadded or URL-safe."""
    text = text.lstrip()
    if text[:5].lower() == "data:":
        header, _, text = text.rpartition(",")  # the media type may hold commas too: `codecs=vp8,opus`
        if not header.lower().endswith(";base64"):
            raise InvalidRequestError(f"{field} is a data: URL that is not base64.")
    elif "://" in text[:16]:
        raise InvalidRequestError(f"{field} must hold the data itself, as base64. The server fetches no URL.")
    try:
        digits = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        if b"=" in digits:
            raise binascii.Error
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (UnicodeEncodeError, binascii.Error):
        raise InvalidRequestError(f"{field} is not valid base64.") from None
