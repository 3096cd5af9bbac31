"""Opus in Ogg, as RFC 7845 and RFC 3533 define it.

FFmpeg's muxer refuses a cover as a stream of its own. It also cannot go back to the header, where the label holds a
checksum of the audio.
"""

import base64
import struct
import zlib
from typing import IO

from voxpool.audio.containers.base import Container, Summary
from voxpool.audio.containers.vorbis_comments import comment_block, picture_block
from voxpool.audio.packets import OPUS_FRAMES_A_SECOND, CodecSettings
from voxpool.audio.tags import Tags, read_cover

_CLOCK_RATE = 48_000  # Opus counts samples at this rate, whatever the audio's.
_ENCODER_DELAY = 312
_PACKETS_A_PAGE = 32
_PACKETS_HELD = 8  # The last page must hold all the padding. Even so, the largest packets fit on it.
_MAX_SEGMENTS = 255  # On a page.
_SEGMENT_BYTES = 255
_CONTINUED = 1
_FIRST_PAGE = 2
_LAST_PAGE = 4
_NO_POSITION = -1
_SERIAL_NUMBER = 1
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class OggOpus(Container):
    """An Opus file, whose last page states its exact length."""

    def __init__(self, file: IO[bytes], settings: CodecSettings, tags: Tags) -> None:
        super().__init__(file, settings, tags)
        self._held: list[bytes] = []
        self._num_stored = 0
        self._page_number = len(self._header_pages(Summary()))

    def add(self, packets: list[bytes]) -> None:
        """Store the pages that these packets fill. The last few packets are held for the next call or the trailer."""
        self._held += packets
        pages = []
        while len(self._held) > _PACKETS_A_PAGE + _PACKETS_HELD:
            self._num_stored += _PACKETS_A_PAGE
            position = self._num_stored * _CLOCK_RATE // OPUS_FRAMES_A_SECOND
            pages.append(self._audio_page(self._held[:_PACKETS_A_PAGE], position, flags=0))
            del self._held[:_PACKETS_A_PAGE]
        super().add(pages)

    def _header(self, summary: Summary) -> bytes:
        """Return the pages that come before the audio."""
        return b"".join(self._header_pages(summary))

    def _trailer(self, summary: Summary) -> bytes:
        """Return the last page, with the packets that were held."""
        end = _ENCODER_DELAY + summary.num_samples * _CLOCK_RATE // self._settings.rate
        return self._audio_page(self._held, end, _LAST_PAGE)

    def _header_pages(self, summary: Summary) -> list[bytes]:
        """Return the page that describes the stream, and those of the tags, which a cover makes many."""
        head = b"OpusHead" + struct.pack("<BBHIhB", 1, 1, _ENCODER_DELAY, self._settings.rate, 0, 0)
        pages = [_page(0, _FIRST_PAGE, 0, _segment_sizes(head), head)]
        texts = self._tags.texts(summary.checksum.hex())
        cover = read_cover(self._tags.cover)
        if cover:
            texts["METADATA_BLOCK_PICTURE"] = base64.b64encode(picture_block(cover)).decode()
        comments = b"OpusTags" + comment_block(texts)
        sizes = _segment_sizes(comments)
        for first in range(0, len(sizes), _MAX_SEGMENTS):
            end = first + _MAX_SEGMENTS
            flags = _CONTINUED if first else 0
            position = 0 if end >= len(sizes) else _NO_POSITION
            body = comments[first * _SEGMENT_BYTES : end * _SEGMENT_BYTES]
            pages.append(_page(len(pages), flags, position, sizes[first:end], body))
        return pages

    def _audio_page(self, packets: list[bytes], position: int, flags: int) -> bytes:
        """Take the next page number, and return a page of these packets, whose audio ends at `position`."""
        page = _page(self._page_number, flags, position, b"".join(map(_segment_sizes, packets)), b"".join(packets))
        self._page_number += 1
        return page


def _segment_sizes(packet: bytes) -> bytes:
    """Return the sizes of a packet's segments, of which only the last is not full."""
    full, rest = divmod(len(packet), _SEGMENT_BYTES)
    return bytes([_SEGMENT_BYTES] * full + [rest])


def _page(number: int, flags: int, position: int, sizes: bytes, body: bytes) -> bytes:
    """Return a page of the file's only stream, with its checksum."""
    before = b"OggS" + struct.pack("<BBqII", 0, flags, position, _SERIAL_NUMBER, number)
    after = bytes([len(sizes)]) + sizes + body
    return before + _checksum(before + bytes(4) + after) + after


def _checksum(page: bytes) -> bytes:
    """Return Ogg's CRC-32 of a page. It is zlib's with the bits in the other order, and without its inversions."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_REVERSED_BITS)
