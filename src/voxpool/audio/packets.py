"""Encoding a piece of a file into packets, which a container then stores.

A codec starts afresh for each piece. If pieces are whole frames long and meet in silence, their packets join into the
stream that one encoder would have made of them all, with the same length and the same delay.
"""

from fractions import Fraction
from typing import Any, Protocol

import msgspec
import numpy as np

from voxpool.audio import Pcm
from voxpool.audio.encode import AAC_OPTIONS, COMPRESSED_CODECS, Codec, Mp3Codec, RawCodec, ffmpeg_frame

FLAC_FRAME_SAMPLES = 4096
AAC_FRAME_SAMPLES = 1024
OPUS_FRAMES_A_SECOND = 50
# A codec copies all that it is given several times, and a process keeps the most memory that it has ever needed.
_SAMPLES_AT_ONCE = 1 << 16


class CodecSettings(msgspec.Struct, frozen=True):
    """All that an encoder needs to know, in this process or in another."""

    codec: Codec
    rate: int
    kbps: int
    mp3_quality: int

    @property
    def frame_samples(self) -> int:
        """How many samples one packet of a compressed codec holds."""
        if self.codec == "mp3":
            return 1152 if self.rate >= 32000 else 576
        if self.codec == "opus":
            return self.rate // OPUS_FRAMES_A_SECOND
        return AAC_FRAME_SAMPLES if self.codec == "aac" else FLAC_FRAME_SAMPLES

    @property
    def mp3_frame_bytes(self) -> int:
        """The size of an MP3 frame that has no padding byte."""
        return self.frame_samples * 125 * self.kbps // self.rate


class Piece(msgspec.Struct, frozen=True):
    """A stretch of a file's audio that is encoded by itself."""

    settings: CodecSettings
    pcm: memoryview
    is_last: bool


class _PacketCodec(Protocol):
    """Turns 16-bit samples into whole packets."""

    def encode(self, pcm: Pcm) -> list[bytes]:
        """Return the packets that are ready after these samples."""

    def finish(self) -> list[bytes]:
        """Return the remaining packets."""


class _RawPackets:
    """Gives uncompressed audio, in which any run of samples is a packet."""

    def __init__(self, settings: CodecSettings) -> None:
        self._codec = RawCodec(settings.codec)

    def encode(self, pcm: Pcm) -> list[bytes]:
        """Return these samples as one packet."""
        return [self._codec.encode(pcm)]

    def finish(self) -> list[bytes]:
        """Return nothing, since nothing is held back."""
        return []


class _Mp3Packets:
    """Splits what LAME gives into frames."""

    def __init__(self, settings: CodecSettings) -> None:
        self._codec = Mp3Codec(settings.rate, settings.kbps, settings.mp3_quality)
        self._frame_bytes = settings.mp3_frame_bytes
        self._partial_frame = b""

    def encode(self, pcm: Pcm) -> list[bytes]:
        """Return the frames that are whole after these samples."""
        return self._split(self._codec.encode(pcm))

    def finish(self) -> list[bytes]:
        """Return the remaining frames."""
        return self._split(self._codec.finish())

    def _split(self, data: bytes) -> list[bytes]:
        """Return the frames that these bytes complete, and keep the rest."""
        data = self._partial_frame + data
        frames = []
        start = 0
        while start + self._frame_bytes <= len(data):
            is_padded = data[start + 2] & 0b10
            end = start + self._frame_bytes + (1 if is_padded else 0)
            if end > len(data):
                break
            frames.append(data[start:end])
            start = end
        self._partial_frame = data[start:]
        return frames


class _FfmpegPackets:
    """Encodes AAC, Opus or FLAC with FFmpeg."""

    def __init__(self, settings: CodecSettings) -> None:
        import av

        encoder, sample_format, options = {
            "aac": ("aac", "fltp", AAC_OPTIONS),
            "opus": ("libopus", "s16", {}),
            "flac": ("flac", "s16", {"frame_size": str(FLAC_FRAME_SAMPLES)}),
        }[settings.codec]
        self._rate = settings.rate
        self._position = 0
        context: Any = av.CodecContext.create(encoder, "w")
        context.sample_rate = settings.rate
        context.time_base = Fraction(1, settings.rate)
        context.layout = "mono"
        context.format = sample_format
        context.bit_rate = 1000 * settings.kbps
        context.options = {**options, "flags": "+bitexact", "threads": "1"}
        self._context = context

    def encode(self, pcm: Pcm) -> list[bytes]:
        """Return the packets that are ready after these samples."""
        packets = self._context.encode(ffmpeg_frame(pcm, self._rate, self._position))
        self._position += len(pcm)
        return [bytes(packet) for packet in packets]

    def finish(self) -> list[bytes]:
        """Return the remaining packets, but not the empty one with which FLAC's encoder ends."""
        return [bytes(packet) for packet in self._context.encode(None) if packet.size]


class PieceEncoder:
    """Encodes one piece as its samples arrive. A file that is not cut is a single piece."""

    def __init__(self, settings: CodecSettings) -> None:
        self._settings = settings
        self._num_samples = 0
        self._num_packets = 0
        self._codec: _PacketCodec
        if settings.codec == "mp3":
            self._codec = _Mp3Packets(settings)
        elif settings.codec in COMPRESSED_CODECS:
            self._codec = _FfmpegPackets(settings)
        else:
            self._codec = _RawPackets(settings)

    def encode(self, pcm: Pcm) -> list[bytes]:
        """Return the packets that are ready after these samples."""
        packets = []
        for start in range(0, len(pcm), _SAMPLES_AT_ONCE):
            packets += self._codec.encode(pcm[start : start + _SAMPLES_AT_ONCE])
        self._num_samples += len(pcm)
        self._num_packets += len(packets)
        return packets

    def finish(self, *, is_last: bool) -> list[bytes]:
        """Return the piece's remaining packets.

        A codec ends with extra packets that make up for its delay. Only the file's last piece keeps those: elsewhere
        they hold silence, and the next piece's delay takes their place.
        """
        packets = self._codec.finish()
        if is_last:
            return packets
        return packets[: self._num_samples // self._settings.frame_samples - self._num_packets]


def encode_piece(piece: Piece) -> list[bytes]:
    """Return all the packets of a piece."""
    encoder = PieceEncoder(piece.settings)
    packets = encoder.encode(np.frombuffer(piece.pcm, np.int16))
    return packets + encoder.finish(is_last=piece.is_last)
