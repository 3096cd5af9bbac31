"""M4A and M4B: AAC with tags, a cover and chapter marks, as ISO/IEC 14496-12 and QuickTime define them.

The packets come first, in the box `mdat`, and their index follows in `moov`. Chapters are a track of text, which most
players read, and also Nero's list, which some read in its place.

FFmpeg's muxer cuts Nero's list short after 255 chapters. It also writes the AIGC label only in a scheme of tags that
readers such as TinyTag do not know, and then writes the title and the author in that scheme too.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import IO

import numpy as np

from voxpool.audio.containers.base import Container, Summary
from voxpool.audio.containers.mpeg import AAC_RATE_CODES
from voxpool.audio.packets import AAC_FRAME_SAMPLES, CodecSettings
from voxpool.audio.tags import Chapter, Tags, one_line, read_cover

_ENCODER_DELAY = 1024
_PACKETS_A_CHUNK = 256
_MAX_32_BITS = 0x7FFFFFFF  # Some readers take a sign.
_MAX_NERO_CHAPTERS = 255
_MAX_TITLE_BYTES = 255
_AUDIO_TRACK = 1
_CHAPTER_TRACK = 2
_UNKNOWN_LANGUAGE = 0x55C4
_IDENTITY_MATRIX = struct.pack(">9I", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
_ITEM_NAMES = {"title": b"\xa9nam", "artist": b"\xa9ART", "album": b"\xa9alb", "comment": b"\xa9cmt"}
# The types of a tag's value.
_BINARY = 0
_TEXT = 1
_INTEGER = 21
_IMAGES = {"image/jpeg": 13, "image/png": 14}

_Parts = list[bytes | memoryview]


class M4a(Container):
    """An MP4 file of audio. Only the packets' sizes are kept in memory: 340 kB for an hour at 48 kHz."""

    _BRAND = b"M4A "

    def __init__(self, file: IO[bytes], settings: CodecSettings, tags: Tags) -> None:
        super().__init__(file, settings, tags)
        self._sizes = array("H")
        self._data_bytes = 0

    def add(self, packets: list[bytes]) -> None:
        """Store the next packets, and note their sizes for the index."""
        self._sizes.extend(map(len, packets))
        self._data_bytes += sum(map(len, packets))
        super().add(packets)

    def finish(self, summary: Summary) -> None:
        """Write the chapters' titles, which end `mdat`, then the index and the tags, and then the true header."""
        audio_start = len(self._header(summary))
        titles_start = audio_start + self._data_bytes
        titles = [_title_sample(chapter.title) for chapter in summary.chapters]
        self._data_bytes += sum(map(len, titles))
        self._file.writelines(titles)
        self._file.writelines(self._movie(summary, audio_start, titles, titles_start))
        super().finish(summary)

    def _header(self, summary: Summary) -> bytes:
        """Return the file's type and the start of `mdat`, with room for a size of 64 bits."""
        file_type = _box(b"ftyp", self._BRAND, bytes(4), self._BRAND, b"mp42isom")
        if self._data_bytes < _MAX_32_BITS:
            return file_type + _box(b"free") + struct.pack(">I4s", 8 + self._data_bytes, b"mdat")
        return file_type + struct.pack(">I4sQ", 1, b"mdat", 16 + self._data_bytes)

    def _movie(self, summary: Summary, audio_start: int, titles: list[bytes], titles_start: int) -> _Parts:
        """Return the box `moov`, with the index and the tags."""
        rate = self._settings.rate
        rate_and_volume = struct.pack(">IH10x", 1 << 16, 1 << 8)
        next_track = struct.pack(">24xI", _CHAPTER_TRACK + 1)
        boxes: _Parts = [
            _timed_box(
                b"mvhd", struct.pack(">I", rate), summary.num_samples, rate_and_volume + _IDENTITY_MATRIX + next_track
            ),
            *self._audio_track(summary, audio_start),
        ]
        if titles:
            boxes += self._chapter_track(summary, titles, titles_start)
        handler = _handler(b"mdir", b"appl")
        metadata = _full_box(b"meta", handler, _box(b"ilst", *self._items(summary)))
        boxes.append(_box(b"udta", metadata, _nero_chapters(summary.chapters)))
        return _large_box(b"moov", *boxes)

    def _audio_track(self, summary: Summary, start: int) -> _Parts:
        """Return the audio's index. Its edit list skips the encoder's delay, and its last packet is cut to the end."""
        num_packets = len(self._sizes)
        duration = _ENCODER_DELAY + summary.num_samples
        last_duration = duration - (num_packets - 1) * AAC_FRAME_SAMPLES
        durations = [(num_packets - 1, AAC_FRAME_SAMPLES), (1, last_duration)] if num_packets else []
        # Each packet needs the one before it to be decoded.
        pre_roll = _full_box(b"sgpd", b"roll", struct.pack(">IIh", 2, 1, -1), version=1)
        pre_roll += _full_box(b"sbgp", b"roll", struct.pack(">III", 1, num_packets, 1))
        table = _sample_table(self._audio_description(), durations, self._sizes, start, pre_roll)
        media = _media(b"soun", self._settings.rate, duration, _full_box(b"smhd", bytes(4)), table)
        chapters = _box(b"tref", _box(b"chap", struct.pack(">I", _CHAPTER_TRACK))) if summary.chapters else b""
        header = _track_header(_AUDIO_TRACK, summary.num_samples)
        return _large_box(b"trak", header, _edit_list(summary.num_samples, _ENCODER_DELAY), chapters, *media)

    def _audio_description(self) -> bytes:
        """Return the box that tells a decoder that this is low-complexity AAC in mono."""
        rate = self._settings.rate
        bitrate = 1000 * self._settings.kbps
        decoder_setup = _descriptor(5, struct.pack(">H", 2 << 11 | AAC_RATE_CODES[rate] << 7 | 1 << 3))
        decoder = _descriptor(4, struct.pack(">BB3xII", 0x40, 0x15, bitrate, bitrate) + decoder_setup)
        stream = _descriptor(3, struct.pack(">HB", _AUDIO_TRACK, 0) + decoder + _descriptor(6, b"\2"))
        return _box(b"mp4a", struct.pack(">6xH8xHH4xI", 1, 1, 16, rate << 16), _full_box(b"esds", stream))

    def _chapter_track(self, summary: Summary, titles: list[bytes], start: int) -> _Parts:
        """Return the index of the titles, each of which lasts until the next. Its times are in milliseconds."""
        end = 1000 * summary.num_samples // self._settings.rate
        times = [0, *(min(end, round(1000 * chapter.start)) for chapter in summary.chapters[1:]), end]
        durations = [(1, later - earlier) for earlier, later in pairwise(times)]
        description = _box(b"text", struct.pack(">6xHII", 1, 1, 1), bytes(36))
        table = _sample_table(description, durations, [len(title) for title in titles], start)
        drawing = _full_box(b"gmin", struct.pack(">4H4x", 0x40, 0x8000, 0x8000, 0x8000))
        media = _media(b"text", 1000, end, _box(b"gmhd", drawing, _box(b"text", _IDENTITY_MATRIX)), table)
        return _large_box(b"trak", _track_header(_CHAPTER_TRACK, summary.num_samples), *media)

    def _items(self, summary: Summary) -> list[bytes]:
        """Return the tags, as iTunes writes them."""
        texts = self._tags.texts(summary.checksum.hex())
        items = [_box(_ITEM_NAMES[name], _value(_TEXT, texts[name].encode())) for name in _ITEM_NAMES if name in texts]
        if self._tags.track:
            numbers = struct.pack(">2xHH2x", min(self._tags.track, 0xFFFF), min(self._tags.num_tracks, 0xFFFF))
            items.append(_box(b"trkn", _value(_BINARY, numbers)))
        name = _full_box(b"mean", b"com.apple.iTunes") + _full_box(b"name", b"AIGC")
        items.append(_box(b"----", name, _value(_TEXT, texts["AIGC"].encode())))
        cover = read_cover(self._tags.cover)
        if cover:
            items.append(_box(b"covr", _value(_IMAGES[cover.media_type], cover.data)))
        return items


class M4b(M4a):
    """The same, marked as an audiobook."""

    _BRAND = b"M4B "

    def _items(self, summary: Summary) -> list[bytes]:
        """Return the tags, with the kind of media by which Apple's players resume where they stopped."""
        genre = _box(b"\xa9gen", _value(_TEXT, b"Audiobook"))
        return [*super()._items(summary), genre, _box(b"stik", _value(_INTEGER, b"\2"))]


def _large_box(name: bytes, *parts: bytes | memoryview) -> _Parts:
    """Return a box without joining its parts, so that a long book's index is not copied into each box around it."""
    return [struct.pack(">I4s", 8 + sum(map(len, parts)), name), *parts]


def _box(name: bytes, *parts: bytes) -> bytes:
    """Return a box with this content."""
    return b"".join(_large_box(name, *parts))


def _full_box(name: bytes, *parts: bytes, version: int = 0, flags: int = 0) -> bytes:
    """Return a box whose content starts with a version and flags."""
    return _box(name, struct.pack(">I", version << 24 | flags), *parts)


def _timed_box(name: bytes, before: bytes, duration: int, after: bytes, flags: int = 0) -> bytes:
    """Return a header box with no dates, and a duration between two fields. It has 64 bits only if it needs them."""
    if duration <= _MAX_32_BITS:
        return _full_box(name, bytes(8), before, struct.pack(">I", duration), after, flags=flags)
    return _full_box(name, bytes(16), before, struct.pack(">Q", duration), after, version=1, flags=flags)


def _table(name: bytes, row_format: str, rows: Sequence[tuple[int, ...]], version: int = 0) -> bytes:
    """Return a box that holds a count and so many rows."""
    packed = b"".join(struct.pack(row_format, *row) for row in rows)
    return _full_box(name, struct.pack(">I", len(rows)), packed, version=version)


def _track_header(track: int, duration: int) -> bytes:
    """Return a track's header. Only the audio is played, so that no player shows the chapters as subtitles."""
    is_audio = track == _AUDIO_TRACK
    volume = struct.pack(">12xH2x", 1 << 8 if is_audio else 0)
    after = volume + _IDENTITY_MATRIX + bytes(8)
    return _timed_box(b"tkhd", struct.pack(">I4x", track), duration, after, flags=0b11 if is_audio else 0b10)


def _edit_list(duration: int, skipped: int) -> bytes:
    """Return the box that plays `duration` samples, after skipping some."""
    edits = [(duration, skipped, 1 << 16)]
    if duration <= _MAX_32_BITS:
        return _box(b"edts", _table(b"elst", ">III", edits))
    return _box(b"edts", _table(b"elst", ">QQI", edits, version=1))


def _handler(kind: bytes, maker: bytes = bytes(4)) -> bytes:
    """Return the box that says what kind of data its parent holds."""
    return _full_box(b"hdlr", bytes(4), kind, maker, bytes(9))


def _media(kind: bytes, ticks_a_second: int, duration: int, kind_header: bytes, sample_table: _Parts) -> _Parts:
    """Return the description of a track whose samples are in this very file."""
    header = _timed_box(b"mdhd", struct.pack(">I", ticks_a_second), duration, struct.pack(">H2x", _UNKNOWN_LANGUAGE))
    location = _box(b"dinf", _full_box(b"dref", struct.pack(">I", 1), _full_box(b"url ", flags=1)))
    return _large_box(b"mdia", header, _handler(kind), *_large_box(b"minf", kind_header, location, *sample_table))


def _sample_table(
    description: bytes, durations: list[tuple[int, int]], sizes: Sequence[int], start: int, more: bytes = b""
) -> _Parts:
    """Return the index of packets that lie side by side from `start`. Each of `durations` is a count and a length."""
    offsets = []
    for first in range(0, len(sizes), _PACKETS_A_CHUNK):
        offsets.append((start,))
        start += sum(sizes[first : first + _PACKETS_A_CHUNK])
    full_chunks, rest = divmod(len(sizes), _PACKETS_A_CHUNK)
    runs = [(1, _PACKETS_A_CHUNK, 1)] if full_chunks else []
    if rest:
        runs.append((full_chunks + 1, rest, 1))
    return _large_box(
        b"stbl",
        _full_box(b"stsd", struct.pack(">I", 1), description),
        _table(b"stts", ">II", durations),
        _table(b"stsc", ">III", runs),
        *_large_box(b"stsz", struct.pack(">8xI", len(sizes)), np.array(sizes, ">u4").view(np.uint8).data),
        _table(b"stco", ">I", offsets) if start <= _MAX_32_BITS else _table(b"co64", ">Q", offsets),
        more,
    )


def _descriptor(kind: int, data: bytes) -> bytes:
    """Return one of MPEG-4's descriptors of a stream."""
    return bytes([kind, 0x80, 0x80, 0x80, len(data)]) + data


def _value(kind: int, data: bytes) -> bytes:
    """Return the value of a tag."""
    return _box(b"data", struct.pack(">I4x", kind), data)


def _title_sample(title: str) -> bytes:
    """Return a chapter's title as a sample of a text track, marked as UTF-8."""
    text = one_line(title, _MAX_TITLE_BYTES).encode()
    return struct.pack(">H", len(text)) + text + _box(b"encd", struct.pack(">I", 0x100))


def _nero_chapters(chapters: Sequence[Chapter]) -> bytes:
    """Return Nero's list of chapters, or nothing if it cannot hold them all: a player would trust half a list."""
    if not 0 < len(chapters) <= _MAX_NERO_CHAPTERS:
        return b""
    entries = []
    for chapter in chapters:
        title = one_line(chapter.title, _MAX_TITLE_BYTES).encode()
        entries.append(struct.pack(">QB", round(1000 * chapter.start) * 10_000, len(title)) + title)
    return _full_box(b"chpl", struct.pack(">4xB", len(entries)), *entries, version=1)
