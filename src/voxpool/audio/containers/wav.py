"""WAV, with its tags after the samples, so that its header is the 44 bytes that simple readers expect.

FFmpeg's muxer drops the AIGC label. Above 48 kHz it also writes a header that Python's `wave` reads only from 3.12 on.
"""

import io
import struct

from voxpool.audio.containers.base import Container, Summary
from voxpool.audio.encode import UNKNOWN_WAV_SIZE, wav_header

_MAX_STATED_BYTES = UNKNOWN_WAV_SIZE - (1 << 16)  # Of samples. The rest is room for the tags.
_DATA_CHUNK_START = 36
_MOVED_AT_ONCE = 1 << 23
_INFO_NAMES = {
    "title": b"INAM",
    "artist": b"IART",
    "album": b"IPRD",
    "track": b"ITRK",
    "comment": b"ICMT",
    "AIGC": b"AIGC",
}


class Wav(Container):
    """A WAV file of 16-bit samples."""

    def finish(self, summary: Summary) -> None:
        """Complete the file. One that is too long to state its size is read to its end, so its tags must come first."""
        if 2 * summary.num_samples <= _MAX_STATED_BYTES:
            super().finish(summary)
        else:
            self._insert(_DATA_CHUNK_START, self._trailer(summary))

    def _header(self, summary: Summary) -> bytes:
        """Return the plain header, whose total size counts the tags too. For an empty summary the sizes are unknown."""
        if summary == Summary():
            return wav_header(self._settings.rate)
        data_size = 2 * summary.num_samples
        header = bytearray(wav_header(self._settings.rate, data_size=data_size))
        struct.pack_into("<I", header, 4, _DATA_CHUNK_START + data_size + len(self._trailer(summary)))
        return bytes(header)

    def _trailer(self, summary: Summary) -> bytes:
        """Return the tags. The label is both in the list that players read and in the chunk that its standard names."""
        texts = self._tags.texts(summary.checksum.hex())
        info = b"".join(_chunk(_INFO_NAMES[name], text.encode() + b"\0") for name, text in texts.items())
        return _chunk(b"LIST", b"INFO" + info) + _chunk(b"AIGC", texts["AIGC"].encode())

    def _insert(self, position: int, data: bytes) -> None:
        """Insert bytes into the file, by moving all that follows them."""
        end = self._file.tell()
        while end > position:
            start = max(position, end - _MOVED_AT_ONCE)
            self._file.seek(start)
            block = self._file.read(end - start)
            self._file.seek(start + len(data))
            self._file.write(block)
            end = start
        self._file.seek(position)
        self._file.write(data)
        self._file.seek(0, io.SEEK_END)


def _chunk(name: bytes, data: bytes) -> bytes:
    """Return a RIFF chunk, padded to an even length."""
    return name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
