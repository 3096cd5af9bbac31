"""Turning a stream of float samples into an audio format, piece by piece or as a whole file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import IO

import numpy as np
import soxr
from numpy.typing import NDArray

from voxpool.audio import codecs
from voxpool.audio.codecs import Mp3Options
from voxpool.errors import InvalidRequestError

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8000, 96000
_MPEG_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass(frozen=True)
class AudioFormat:
    codec: Callable[[codecs.CodecOptions], codecs.Codec]
    media_type: str  # `{rate}` stands for the sample rate
    extensions: tuple[str, ...]
    compressed: bool = False
    rates: tuple[int, ...] = ()  # empty: any


FORMATS = {
    "mp3": AudioFormat(codecs.Mp3, "audio/mpeg", (".mp3",), True, _MPEG_RATES),
    "opus": AudioFormat(codecs.Opus, "audio/ogg", (".opus", ".ogg"), True, (8000, 12000, 16000, 24000, 48000)),
    "aac": AudioFormat(codecs.Aac, "audio/aac", (".aac",), True, _MPEG_RATES),
    "flac": AudioFormat(codecs.Flac, "audio/flac", (".flac",), True),
    "wav": AudioFormat(codecs.Wav, "audio/wav", (".wav",)),
    "pcm": AudioFormat(codecs.Codec, "audio/L16;rate={rate};channels=1", (".pcm", ".raw")),
    "mulaw": AudioFormat(codecs.MuLaw, "audio/basic", (".mulaw", ".ulaw"), rates=(8000,)),
}


def format_of_path(path: str | PurePath) -> str:
    """The format that a file name's extension asks for."""
    by_extension = {extension: name for name, spec in FORMATS.items() for extension in spec.extensions}
    try:
        return by_extension[PurePath(path).suffix.lower()]
    except KeyError:
        raise InvalidRequestError(f"The output's name must end in one of {', '.join(by_extension)}.") from None


def output_rate(format: str, input_rate: int, sample_rate: int | None = None) -> int:
    """The rate to encode at: the one asked for, else the input's if the format allows it, else the format's best."""
    if format not in FORMATS:
        raise InvalidRequestError(f"The audio format must be one of {', '.join(FORMATS)}.")
    rates = FORMATS[format].rates
    if sample_rate is None:
        return input_rate if not rates or input_rate in rates else rates[-1]
    if rates and sample_rate not in rates:
        raise InvalidRequestError(f"sample_rate for {format} must be one of {', '.join(map(str, rates))}.")
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise InvalidRequestError(f"sample_rate must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}.")
    return sample_rate


class AudioEncoder:
    """One stream's resampler and codec: `encode` each piece in order, then `finish` once. One thread at a time.

    The results, joined, are one playable stream; any of them may be empty. With `whole`, the stream also keeps
    room for `true_header`.
    """

    def __init__(
        self,
        format: str,
        input_rate: int,
        sample_rate: int | None = None,
        *,
        mp3: Mp3Options | None = None,
        whole: bool = False,
    ) -> None:
        self.format = format
        self.input_rate = input_rate
        self.sample_rate = rate = output_rate(format, input_rate, sample_rate)
        self.media_type = FORMATS[format].media_type.format(rate=rate)
        self._resampler = None if rate == input_rate else soxr.ResampleStream(input_rate, rate, 1)
        self._codec = FORMATS[format].codec(codecs.CodecOptions(rate, mp3 or Mp3Options(), whole))
        self._num_samples = self._num_bytes = 0

    def encode(self, samples: NDArray[np.float32]) -> bytes:
        """Encode mono samples. Those beyond ±1 are clipped."""
        if self._resampler is not None:
            samples = self._resampler.resample_chunk(np.asarray(samples, np.float32))
        return self._encode_resampled(samples)

    def finish(self) -> bytes:
        """The audio that the resampler and the codec still hold."""
        tail = b""
        if self._resampler is not None:
            tail = self._encode_resampled(self._resampler.resample_chunk(np.empty(0, np.float32), last=True))
        end = self._codec.finish()
        self._num_bytes += len(end)
        return tail + end

    def true_header(self) -> bytes:
        """After `finish`: what to write over the start of the stream so that it states its length."""
        return self._codec.true_header(self._num_samples, self._num_bytes)

    def _encode_resampled(self, samples: NDArray[np.float32]) -> bytes:
        if not len(samples):
            return b""
        scaled = samples * np.float32(32767)
        scaled.clip(-32767, 32767, out=scaled)
        data = self._codec.encode(np.rint(scaled, out=scaled).astype("<i2"))
        self._num_samples += len(samples)
        self._num_bytes += len(data)
        return data


class AudioFileWriter:
    """Writes a file that states its true length, in constant memory. The caller opens and closes the seekable file."""

    def __init__(
        self,
        file: IO[bytes],
        format: str,
        input_rate: int,
        sample_rate: int | None = None,
        *,
        mp3: Mp3Options | None = None,
    ) -> None:
        self._encoder = AudioEncoder(format, input_rate, sample_rate, mp3=mp3, whole=True)
        self._file = file
        self._start = file.tell()

    def write(self, samples: NDArray[np.float32]) -> None:
        self._file.write(self._encoder.encode(samples))

    def finish(self) -> None:
        self._file.write(self._encoder.finish())
        end = self._file.tell()
        self._file.seek(self._start)
        self._file.write(self._encoder.true_header())
        self._file.seek(end)
