"""The output codecs. Each turns one stream of 16-bit mono samples into bytes, as the samples arrive."""

import struct
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import lameenc
import numpy as np
from numpy.typing import NDArray

from voxpool.errors import ConfigError

Pcm = NDArray[np.int16]

_MPEG1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


@dataclass(frozen=True)
class Mp3Options:
    bitrate_kbps: int = 192
    quality: int = 5  # LAME's effort, from 0 (most) to 9. At 5 it takes half the time that it does at 2.

    def kbps_at(self, rate: int) -> int:
        """The legal bitrate nearest below the one asked for. LAME would otherwise choose one silently."""
        legal = _MPEG1_KBPS if rate >= 32000 else _MPEG2_KBPS if rate >= 16000 else _MPEG2_KBPS[:8]
        return max((kbps for kbps in legal if kbps <= self.bitrate_kbps), default=legal[0])


@dataclass(frozen=True)
class CodecOptions:
    rate: int
    mp3: Mp3Options
    whole: bool  # keep room for `true_header`


class Codec:
    """Raw little-endian samples, and the base of the other codecs."""

    def __init__(self, options: CodecOptions) -> None:
        self._rate = options.rate

    def encode(self, pcm: Pcm) -> bytes:
        return pcm.tobytes()

    def finish(self) -> bytes:
        return b""

    def true_header(self, num_samples: int, num_bytes: int) -> bytes:
        """What to write over the start of the finished stream so that it states its length."""
        return b""


class MuLaw(Codec):
    def encode(self, pcm: Pcm) -> bytes:
        return _mulaw_table()[pcm.view(np.uint16)].tobytes()


@cache
def _mulaw_table() -> NDArray[np.uint8]:
    """The G.711 code of every 16-bit sample, indexed by its bits."""
    samples = np.arange(1 << 16, dtype=np.uint16).view(np.int16).astype(np.int32)
    biased = np.minimum(np.abs(samples), 32635) + 132
    exponent = np.frexp(biased)[1] - 8
    codes = (samples < 0) << 7 | exponent << 4 | (biased >> (exponent + 3)) & 15
    return np.asarray(~codes, dtype=np.uint8)


class Wav(Codec):
    _UNKNOWN_SIZE = 0xFFFFFFFF  # readers take it as "to the end", which also serves files over 4 GiB

    def __init__(self, options: CodecOptions) -> None:
        super().__init__(options)
        self._unsent = self._header(self._UNKNOWN_SIZE)

    def encode(self, pcm: Pcm) -> bytes:
        return self.finish() + pcm.tobytes()

    def finish(self) -> bytes:
        header, self._unsent = self._unsent, b""
        return header

    def true_header(self, num_samples: int, num_bytes: int) -> bytes:
        return self._header(2 * num_samples)

    def _header(self, data_size: int) -> bytes:
        riff = struct.pack("<4sI4s", b"RIFF", min(data_size + 36, self._UNKNOWN_SIZE), b"WAVE")
        layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self._rate, 2 * self._rate, 2, 16)
        return riff + layout + struct.pack("<4sI", b"data", min(data_size, self._UNKNOWN_SIZE))


class Mp3(Codec):
    """Constant-bitrate MP3. A whole file starts with an Info frame, from which players get its exact length."""

    _ENCODER_DELAY = 576  # decoders add their own 529 samples to this

    def __init__(self, options: CodecOptions) -> None:
        rate, kbps = options.rate, options.mp3.kbps_at(options.rate)
        self._lame = lameenc.Encoder()
        self._lame.set_channels(1)
        self._lame.set_in_sample_rate(rate)
        self._lame.set_out_sample_rate(rate)  # or LAME resamples at low bitrates
        self._lame.set_bit_rate(kbps)
        self._lame.set_quality(options.mp3.quality)
        self._lame.encode(b"")  # sets LAME up, without which `flush` raises
        self._frame_samples, self._side_info_bytes = (1152, 17) if rate >= 32000 else (576, 9)
        self._frame_bytes = Fraction(self._frame_samples * 125 * kbps, rate)  # on average
        has_room = self._frame_bytes >= 4 + self._side_info_bytes + 52
        self._info_bytes = int(self._frame_bytes) if options.whole and has_room else 0
        self._unsent = bytes(self._info_bytes)
        self._frame_header = b""

    def encode(self, pcm: Pcm) -> bytes:
        return self._emit(self._lame.encode(pcm.tobytes()))

    def finish(self) -> bytes:
        return self._emit(self._lame.flush())

    def _emit(self, data: bytearray) -> bytes:
        self._frame_header += data[: 4 - len(self._frame_header)]
        room, self._unsent = self._unsent, b""
        return room + data

    def true_header(self, num_samples: int, num_bytes: int) -> bytes:
        if not self._info_bytes:
            return b""
        frames = round((num_bytes - self._info_bytes) / self._frame_bytes)
        padding = frames * self._frame_samples - self._ENCODER_DELAY - num_samples
        header = bytearray(self._frame_header)
        header[2] &= ~2  # this frame has no padding byte
        counts = struct.pack(">4sIII", b"Info", 3, frames, min(num_bytes, 0xFFFFFFFF))
        gaps = b"LAME3.100".ljust(21, b"\0") + (self._ENCODER_DELAY << 12 | padding).to_bytes(3, "big")
        return bytes(header) + bytes(self._side_info_bytes) + counts + gaps


class _Outbox:
    """A file that FFmpeg can write to but not seek in."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._parts.append(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class FfmpegCodec(Codec):
    def __init__(self, rate: int, container: str, codec: str, bit_rate: int = 0, **muxer_options: str) -> None:
        try:
            import av
        except ImportError as error:
            raise ConfigError("Opus, AAC and FLAC output need the `av` package: pip install av") from error
        self._frame_from = av.AudioFrame.from_ndarray
        self._rate = rate
        self._position = 0
        self._outbox: Any = _Outbox()
        options = {"flush_packets": "1", "fflags": "+bitexact", **muxer_options}
        self._container = av.open(self._outbox, "w", format=container, container_options=options)
        self._stream: Any = self._container.add_stream(codec, rate=rate, layout="mono", bit_rate=bit_rate)

    def encode(self, pcm: Pcm) -> bytes:
        frame = self._frame_from(pcm[None], format="s16", layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._position
        self._position += len(pcm)
        self._container.mux(self._stream.encode(frame))
        return bytes(self._outbox.take())

    def finish(self) -> bytes:
        self._container.start_encoding()
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return bytes(self._outbox.take())


class Opus(FfmpegCodec):
    def __init__(self, options: CodecOptions) -> None:
        # By default Ogg fills each page with a second of audio before it lets go of it.
        super().__init__(options.rate, "ogg", "libopus", 64_000, page_duration="20000")


class Aac(FfmpegCodec):
    def __init__(self, options: CodecOptions) -> None:
        super().__init__(options.rate, "adts", "aac", min(96_000, 3 * options.rate))


class Flac(FfmpegCodec):
    _COUNT_END = 26  # the sample count is the last 36 bits of this many bytes

    def __init__(self, options: CodecOptions) -> None:
        super().__init__(options.rate, "flac", "flac", metadata_header_padding="0")
        self._start = b""

    def encode(self, pcm: Pcm) -> bytes:
        return self._remember_start(super().encode(pcm))

    def finish(self) -> bytes:
        return self._remember_start(super().finish())

    def _remember_start(self, data: bytes) -> bytes:
        self._start += data[: self._COUNT_END - len(self._start)]
        return data

    def true_header(self, num_samples: int, num_bytes: int) -> bytes:
        return (int.from_bytes(self._start, "big") >> 36 << 36 | num_samples).to_bytes(self._COUNT_END, "big")
