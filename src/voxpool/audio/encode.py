"""The audio formats, and encoding a stream in one of them. Whole files are written by `files.py`."""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import PurePath
from typing import Any, Literal, Protocol

import lameenc
import numpy as np
import soxr
from numpy.typing import NDArray

from voxpool.audio import Pcm, Samples
from voxpool.errors import InvalidRequestError

MIN_SAMPLE_RATE = 8000
MAX_SAMPLE_RATE = 96000
FULL_SCALE = np.float32(32767)  # The 16-bit sample that stands for 1.
UNKNOWN_WAV_SIZE = 0xFFFFFFFF  # Readers take it to mean "up to the end".

# LAME's effort runs from 0 (most) to 9. docs/audio.md has the measurements behind these two.
STREAM_MP3_QUALITY = 7
FILE_MP3_QUALITY = 5
AAC_OPTIONS = {"aac_coder": "fast"}  # FFmpeg's default coder takes four times as long, and strays further from speech.

_MPEG_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_MPEG1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)

Codec = Literal["pcm", "mulaw", "alaw", "mp3", "opus", "aac", "flac"]
COMPRESSED_CODECS = ("mp3", "opus", "aac", "flac")


@dataclass(frozen=True)
class AudioFormat:
    """A format that can be asked for by name."""

    codec: Codec
    media_type: str  # `{rate}` stands for the sample rate.
    extensions: tuple[str, ...]
    rates: tuple[int, ...] = ()  # If it is empty, any rate will do.
    stream_kbps: int = 0  # The default bit rates, where the codec has one.
    file_kbps: int = 0

    @property
    def compressed(self) -> bool:
        """True if encoding takes long enough to be worth a thread."""
        return self.codec in COMPRESSED_CODECS


FORMATS = {
    "mp3": AudioFormat("mp3", "audio/mpeg", (".mp3",), _MPEG_RATES, stream_kbps=96, file_kbps=192),
    "opus": AudioFormat("opus", "audio/ogg", (".opus", ".ogg"), _OPUS_RATES, stream_kbps=64, file_kbps=64),
    "aac": AudioFormat("aac", "audio/aac", (".aac",), _MPEG_RATES, stream_kbps=96, file_kbps=96),
    "flac": AudioFormat("flac", "audio/flac", (".flac",)),
    "wav": AudioFormat("pcm", "audio/wav", (".wav",)),
    "pcm": AudioFormat("pcm", "audio/L16;rate={rate};channels=1", (".pcm", ".raw")),
    "mulaw": AudioFormat("mulaw", "audio/basic", (".mulaw", ".ulaw"), (8000,)),
    "ulaw": AudioFormat("mulaw", "audio/basic", (), (8000,)),
    "alaw": AudioFormat("alaw", "audio/PCMA", (".alaw",), (8000,)),
}
# MP4 ends with an index that its start points to, so it cannot be streamed.
FILE_FORMATS = FORMATS | {
    "m4a": AudioFormat("aac", "audio/mp4", (".m4a",), _MPEG_RATES, file_kbps=80),
    "m4b": AudioFormat("aac", "audio/mp4", (".m4b",), _MPEG_RATES, file_kbps=80),
}


def format_of_path(path: str | PurePath) -> str:
    """Return the format that a file name's extension asks for, or refuse an unknown extension."""
    by_extension = {extension: name for name, spec in FILE_FORMATS.items() for extension in spec.extensions}
    try:
        return by_extension[PurePath(path).suffix.lower()]
    except KeyError:
        raise InvalidRequestError(f"The output's name must end in one of {', '.join(by_extension)}.") from None


def extension_of(format: str) -> str:
    """Return the usual extension of a format's files, with its dot."""
    return next(iter(FILE_FORMATS[format].extensions), f".{format}")


def output_rate(format: str, input_rate: int, sample_rate: int | None = None) -> int:
    """Return the rate to encode at: the one asked for, else the input's if the format allows it, else its highest.

    An unknown format is refused, and so is a `sample_rate` that the format lacks.
    """
    if format not in FILE_FORMATS:
        raise InvalidRequestError(f"The audio format must be one of {', '.join(FILE_FORMATS)}.")
    rates = FILE_FORMATS[format].rates
    if sample_rate is None:
        return input_rate if not rates or input_rate in rates else rates[-1]
    if rates and sample_rate not in rates:
        raise InvalidRequestError(f"sample_rate for {format} must be one of {', '.join(map(str, rates))}.")
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise InvalidRequestError(f"sample_rate must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}.")
    return sample_rate


def legal_bitrates(codec: Codec, rate: int) -> Sequence[int]:
    """Return the bit rates, in kbps and ascending, that a codec has at a sample rate. Only lossy ones have any."""
    if codec == "mp3":
        if rate >= 32000:
            return _MPEG1_KBPS
        return _MPEG2_KBPS if rate >= 16000 else _MPEG2_KBPS[:8]
    if codec == "aac":
        return range(8, 6 * rate // 1000 + 1)
    if codec == "opus":
        return range(6, 257)
    return ()


def choose_bitrate(codec: Codec, rate: int, asked_kbps: int | None, default_kbps: int) -> int:
    """Return the highest legal bit rate up to the one asked for, or up to the default, in kbps.

    If all are higher it is the lowest, and for a codec that has none it is 0. AAC's default falls at low sample rates.
    """
    legal = legal_bitrates(codec, rate)
    if codec == "aac":
        default_kbps = min(default_kbps, 3 * rate // 1000)  # More than three bits a sample is not heard.
    wanted = asked_kbps or default_kbps
    return max((kbps for kbps in legal if kbps <= wanted), default=min(legal, default=0))


def wav_header(rate: int, tag: int = 1, sample_bytes: int = 2, data_size: int = UNKNOWN_WAV_SIZE) -> bytes:
    """Return the plain 44-byte header of a WAV, by default for 16-bit integers of unknown number."""
    riff = struct.pack("<4sI4s", b"RIFF", min(data_size + 36, UNKNOWN_WAV_SIZE), b"WAVE")
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, tag, 1, rate, sample_bytes * rate, sample_bytes, 8 * sample_bytes)
    return riff + layout + struct.pack("<4sI", b"data", min(data_size, UNKNOWN_WAV_SIZE))


def to_pcm(samples: Samples) -> Pcm:
    """Round samples to 16 bits. Those beyond ±1 are clipped."""
    scaled = samples * FULL_SCALE
    scaled.clip(-FULL_SCALE, FULL_SCALE, out=scaled)
    pcm: Pcm = np.rint(scaled, out=scaled).astype("<i2")
    return pcm


class PcmConverter:
    """Turns a stream of samples into 16-bit ones at another rate."""

    def __init__(self, input_rate: int, rate: int) -> None:
        self._resampler = None if rate == input_rate else soxr.ResampleStream(input_rate, rate, 1)

    def convert(self, samples: Samples) -> Pcm:
        """Return what is ready after these samples, which may be nothing."""
        if self._resampler is not None:
            samples = self._resampler.resample_chunk(np.asarray(samples, np.float32))
        return to_pcm(samples)

    def finish(self) -> Pcm:
        """Return what the resampler still holds."""
        rest = np.empty(0, np.float32)
        if self._resampler is not None:
            rest = self._resampler.resample_chunk(rest, last=True)
        return to_pcm(rest)


class StreamCodec(Protocol):
    """Turns 16-bit samples into bytes that can be sent at once."""

    def encode(self, pcm: Pcm) -> bytes:
        """Return the bytes that are ready after these samples."""

    def finish(self) -> bytes:
        """Return the bytes that end the stream."""


class RawCodec:
    """Gives samples as they are, or as G.711's codes, after a header if there is one."""

    def __init__(self, codec: Codec, header: bytes = b"") -> None:
        self._codes = None if codec == "pcm" else _g711_codes(codec)
        self._header = header

    def encode(self, pcm: Pcm) -> bytes:
        """Return the bytes of these samples. The first ones bring the header."""
        data = pcm.tobytes() if self._codes is None else self._codes[pcm.view(np.uint16)].tobytes()
        if self._header:
            data = self._header + data
            self._header = b""
        return data

    def finish(self) -> bytes:
        """Return the header if no sample has brought it."""
        return self._header


@cache
def _g711_codes(codec: Codec) -> NDArray[np.uint8]:
    """Return the G.711 code of every 16-bit sample, indexed by the sample's bits."""
    import soundfile

    file = io.BytesIO()
    every_sample = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    soundfile.write(file, every_sample, 8000, format="RAW", subtype="ULAW" if codec == "mulaw" else "ALAW")
    return np.frombuffer(file.getvalue(), np.uint8)


class Mp3Codec:
    """Encodes MP3 at a constant bit rate, with LAME, which lets other threads run meanwhile."""

    def __init__(self, rate: int, kbps: int, quality: int) -> None:
        self._lame = lameenc.Encoder()
        self._lame.set_channels(1)
        self._lame.set_in_sample_rate(rate)
        self._lame.set_out_sample_rate(rate)  # At low bit rates LAME would otherwise resample.
        self._lame.set_bit_rate(kbps)
        self._lame.set_quality(quality)
        self._lame.encode(b"")  # This sets LAME up, without which `flush` raises.

    def encode(self, pcm: Pcm) -> bytes:
        """Return the bytes that are ready after these samples. They may end inside a frame."""
        return bytes(self._lame.encode(pcm.tobytes()))

    def finish(self) -> bytes:
        """Return the last frames."""
        return bytes(self._lame.flush())


class _Outbox:
    """Collects what FFmpeg writes. It cannot seek, so FFmpeg never goes back to a header."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        """Keep these bytes until `take`."""
        self._parts.append(data)

    def take(self) -> bytes:
        """Return all that was written since the last call."""
        data = b"".join(self._parts)
        self._parts.clear()
        return data


class _FfmpegStream:
    """Encodes Opus in Ogg, AAC in ADTS, or FLAC, with FFmpeg."""

    def __init__(self, codec: Codec, rate: int, kbps: int) -> None:
        import av

        container, encoder, muxer_options = {
            "opus": ("ogg", "libopus", {"page_duration": "20000"}),  # By default a page waits for a second of audio.
            "aac": ("adts", "aac", {}),
            "flac": ("flac", "flac", {"metadata_header_padding": "0"}),
        }[codec]
        options = {"flush_packets": "1", "fflags": "+bitexact", **muxer_options}
        self._rate = rate
        self._position = 0
        self._outbox: Any = _Outbox()
        self._container = av.open(self._outbox, "w", format=container, container_options=options)
        self._stream: Any = self._container.add_stream(
            encoder, rate=rate, options=AAC_OPTIONS if codec == "aac" else {}, layout="mono", bit_rate=1000 * kbps
        )

    def encode(self, pcm: Pcm) -> bytes:
        """Return the bytes that are ready after these samples."""
        self._container.mux(self._stream.encode(ffmpeg_frame(pcm, self._rate, self._position)))
        self._position += len(pcm)
        return bytes(self._outbox.take())

    def finish(self) -> bytes:
        """Return the last packets, and the container's end."""
        self._container.start_encoding()
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return bytes(self._outbox.take())


def ffmpeg_frame(pcm: Pcm, rate: int, position: int) -> Any:
    """Wrap samples that start `position` samples into their stream as an `av.AudioFrame`."""
    import av

    frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = position
    return frame


class AudioEncoder:
    """Encodes a stream: call `encode` with each chunk in order, then `finish` once, from one thread at a time.

    The results, joined, are one playable stream. Any of them may be empty.
    """

    def __init__(
        self,
        format: str,
        input_rate: int,
        sample_rate: int | None = None,
        *,
        bitrate_kbps: int | None = None,
        mp3_quality: int | None = None,
    ) -> None:
        rate = output_rate(format, input_rate, sample_rate)
        if format not in FORMATS:
            raise InvalidRequestError(f"{format} cannot be streamed. Name a file, or choose aac.")
        codec = FORMATS[format].codec
        kbps = choose_bitrate(codec, rate, bitrate_kbps, FORMATS[format].stream_kbps)
        self.sample_rate = rate
        self._converter = PcmConverter(input_rate, rate)
        self._codec: StreamCodec
        if codec == "mp3":
            self._codec = Mp3Codec(rate, kbps, STREAM_MP3_QUALITY if mp3_quality is None else mp3_quality)
        elif FORMATS[format].compressed:
            self._codec = _FfmpegStream(codec, rate, kbps)
        else:
            self._codec = RawCodec(codec, wav_header(rate) if format == "wav" else b"")

    def encode(self, samples: Samples) -> bytes:
        """Return the bytes that are ready after these samples."""
        pcm = self._converter.convert(samples)
        return self._codec.encode(pcm) if len(pcm) else b""

    def finish(self) -> bytes:
        """Return the audio that the resampler and the codec still hold."""
        pcm = self._converter.finish()
        rest = self._codec.encode(pcm) if len(pcm) else b""
        return rest + self._codec.finish()
