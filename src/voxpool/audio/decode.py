"""Decoding the bytes of an audio file, in any common format, to mono samples."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import numpy as np
import soxr

from voxpool.audio import Samples
from voxpool.audio.filters import FilterChain
from voxpool.errors import InvalidRequestError

_FORMATS = "WAV, MP3, FLAC, Ogg (Vorbis or Opus), M4A/MP4, AAC, WebM/MKV, AIFF, CAF, AU, AMR or WMA"
_FFMPEG_FORMATS = "wav,w64,mp3,flac,ogg,mov,aac,matroska,aiff,caf,au,amr,asf,nistsphere,ircam,voc"
_CODEC_PADDING_SECONDS = 0.3  # MP3 and AAC add up to two frames, and a clip of exactly the limit must still pass.
_MIN_RATE = 4_000
_MAX_RATE = 384_000
_MAX_JOINED = 256  # Recordings in one file. Each takes milliseconds to set up, however short it is.
_TO_FLOAT_BLOCKS = [("aformat", {"sample_fmts": "flt"}), ("asetnsamples", {"n": "16384", "p": "0"})]
_OGG_PAGE = b"OggS\0"
_OGG_FIRST_PAGE = b"OggS\0\2" + bytes(8)

_T = TypeVar("_T")
_Block = tuple[int, Samples]  # A sample rate, and samples: [frames, channels] as decoded, [frames] once mixed.


def decode_audio(data: bytes, sample_rate: int, *, min_seconds: float, max_seconds: float) -> Samples:
    """Decode a file, recognised by its content, to mono at `sample_rate`. This blocks, so use a thread.

    All that can be decoded is used: a file may be cut short, damaged in places, or several files joined.

    Audio that is outside the limits is refused, never cut. Channels are averaged, but if they cancel out the first is
    taken.
    """
    if not data:
        raise InvalidRequestError("The audio is empty (0 bytes).")
    mixer = _Mixer()
    with np.errstate(invalid="ignore", over="ignore"):  # What is not finite is refused below.
        samples = _resample(mixer.to_mono(_within_limits(_decode_blocks(data), max_seconds)), sample_rate)
        if mixer.cancels_out:
            del samples
            samples = _resample(((rate, block[:, 0]) for rate, block in _decode_blocks(data)), sample_rate)
    if not len(samples):
        raise InvalidRequestError(
            f"The audio holds no samples, is damaged, or is not in a supported format. Use {_FORMATS}."
        )
    seconds = len(samples) / sample_rate
    if seconds < min_seconds:
        raise InvalidRequestError(f"The audio lasts {seconds:.2f} s; the minimum is {min_seconds:g} s.")
    if not np.isfinite(samples).all():
        raise InvalidRequestError("The audio holds samples that are NaN or infinite.")
    return samples


def open_media(file: IO[bytes], formats: str) -> Any:
    """Open a user's file with FFmpeg, if it is in one of these formats, which are separated by commas.

    Name only self-contained ones. FFmpeg's others include playlists and scripts, which name more files and URLs.
    """
    import av

    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    # Before PyAV 19, a tag that is not UTF-8 raises unless this is set. From 19 on, such tags pass and it is gone.
    any_tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(file, "r", container_options=options, **any_tags)


class _Mixer:
    """Mixes channels into one, and notices if that loses the sound."""

    def __init__(self) -> None:
        self._energy = 0.0
        self._first_channel_energy = 0.0

    def to_mono(self, blocks: Iterator[_Block]) -> Iterator[_Block]:
        """Give each block as the mean of its channels."""
        for rate, block in blocks:
            mixed = block.mean(axis=1)
            self._energy += float(mixed.var()) * len(block)
            self._first_channel_energy += float(block[:, 0].var()) * len(block)
            yield rate, mixed

    @property
    def cancels_out(self) -> bool:
        """True if the channels cancelled each other, as those of a miswired microphone do."""
        return self._energy < 0.001 * self._first_channel_energy


def _within_limits(blocks: Iterator[_Block], max_seconds: float) -> Iterator[_Block]:
    """Pass blocks on, and raise as soon as their rate or their total length is out of bounds."""
    seconds = 0.0
    for rate, block in blocks:
        if not _MIN_RATE <= rate <= _MAX_RATE:
            raise InvalidRequestError(f"The audio's sample rate is {rate} Hz; use {_MIN_RATE} to {_MAX_RATE} Hz.")
        seconds += len(block) / rate
        if seconds > max_seconds + _CODEC_PADDING_SECONDS:
            raise InvalidRequestError(f"The audio is longer than the limit of {max_seconds:g} s.")
        yield rate, block


def _resample(blocks: Iterator[_Block], sample_rate: int) -> Samples:
    """Join mono blocks at one rate. They are resampled one by one, so that only the result is ever whole in memory."""
    result = bytearray()
    for rate, run in itertools.groupby(blocks, key=lambda block: block[0]):
        resampler = soxr.ResampleStream(rate, sample_rate, 1, quality="HQ")
        start = len(result)
        frames = 0
        for _, samples in run:
            frames += len(samples)
            result += (samples if rate == sample_rate else resampler.resample_chunk(samples)).tobytes()
        result += resampler.resample_chunk(np.empty(0, np.float32), last=True).tobytes()
        # The length is rounded up, as in the official code, which resamples with librosa.
        end = start + 4 * math.ceil(frames * (sample_rate / rate))
        result[end:] = bytes(max(0, end - len(result)))
    return np.frombuffer(result, np.float32)


def _decode_blocks(data: bytes) -> Iterator[_Block]:
    """Decode a file into blocks of floats, with all their channels. What cannot be decoded is skipped silently."""
    import av

    frames = (frame for file in _limit_count(_split_chained_ogg(data)) for frame in _decode_frames(file))
    runs = itertools.groupby(frames, key=lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name))
    for (rate, layout, format), run in _limit_count(runs):
        with contextlib.suppress(av.FFmpegError):  # A damaged header may claim hundreds of channels.
            to_float = FilterChain(_TO_FLOAT_BLOCKS, rate, format, layout)  # It takes frames of one kind only.
            for decoded in itertools.chain(run, [None]):
                for frame in to_float.process_frame(decoded):
                    samples = frame.to_ndarray().astype(np.float32, copy=False)
                    yield frame.sample_rate, samples.reshape(frame.samples, -1)


def _limit_count(recordings: Iterator[_T]) -> Iterator[_T]:
    """Pass on the recordings that one file joins, and raise if they are too many."""
    for count, recording in enumerate(recordings):
        if count == _MAX_JOINED:
            raise InvalidRequestError(f"The audio joins more than {_MAX_JOINED} recordings.")
        yield recording


def _split_chained_ogg(data: bytes) -> Iterator[bytes]:
    """Give the files that an Ogg was joined from. FFmpeg would stop at one with another codec, rate or layout."""
    first_pages = re.finditer(_OGG_FIRST_PAGE, data) if data.startswith(_OGG_PAGE) else ()
    start = 0
    for page in first_pages:
        previous = data.rfind(_OGG_PAGE, 0, page.start())
        # Two first pages in a row open two tracks of the same file.
        if previous >= 0 and not data.startswith(_OGG_FIRST_PAGE, previous):
            yield data[start : page.start()]
            start = page.start()
    yield data[start:]


def _decode_frames(data: bytes) -> Iterator[Any]:
    """Give every `av.AudioFrame` that can be decoded from a file's first audio track. A bad file gives none."""
    import av

    with (
        contextlib.suppress(av.FFmpegError, ValueError, OSError),  # The file ends where it cannot be followed.
        open_media(io.BytesIO(data), _FFMPEG_FORMATS) as container,
    ):
        if container.streams.audio and container.streams.audio[0].codec_context is not None:
            for packet in container.demux(audio=0):
                with contextlib.suppress(av.FFmpegError):  # It is damaged, or the tags between two joined files.
                    yield from packet.decode()
