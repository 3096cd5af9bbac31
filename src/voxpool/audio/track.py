"""One recording on its way to a path. It is encoded while it is spoken.

Track -> LevellingWriter, if it has a level -> ParallelWriter for a file, or PipeWriter
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from voxpool.audio import Samples, acx
from voxpool.audio.encode import (
    FILE_FORMATS,
    FILE_MP3_QUALITY,
    FORMATS,
    AudioEncoder,
    choose_bitrate,
    legal_bitrates,
    output_rate,
)
from voxpool.audio.encoder_pool import abandon, shared_pool
from voxpool.audio.files import AudioFileWriter
from voxpool.audio.levelling import LevellingWriter, Writer
from voxpool.audio.loudness import Level, Leveller, check_loudness
from voxpool.audio.parallel import ParallelWriter
from voxpool.audio.pipe import PipeWriter
from voxpool.audio.tags import Chapter, Tags
from voxpool.errors import InvalidRequestError
from voxpool.system.files import WriteError, check_writable, is_stream, write_error
from voxpool.system.helpers import HelperError

logger = logging.getLogger("voxpool.projects")  # The commands print this log's warnings.

_MIN_BLOCK_SECONDS = 10  # So that a sentence takes one trip to a thread.
_MAX_BLOCK_SECONDS = 15  # While the previous block is being written, the next one grows to this.
_LAME_LOSS_DB = 0.4  # LAME turns its input down by 3 to 5%.
_ANY_RATE = 48_000  # Options are checked before the model's rate is known.


@dataclass(frozen=True)
class TrackOptions:
    """How a track is encoded. Options that cannot be met together raise an `InvalidRequestError`."""

    format: str
    sample_rate: int | None = None
    loudness: float | None = None  # In LUFS.
    bitrate_kbps: int | None = None
    preset: Literal["acx"] | None = None

    def __post_init__(self) -> None:
        if self.preset is not None:
            self._check_preset()
        if self.loudness is not None:
            check_loudness(self.loudness)
        self.output_rate(_ANY_RATE)

    @property
    def lead_seconds(self) -> float:
        """How much room tone comes before the audio that is written."""
        return acx.LEAD_SECONDS if self.preset else 0.0

    @property
    def level(self) -> Level | None:
        """The level that each chapter is brought to, if any. For MP3 it is a little higher, as LAME lowers it."""
        if self.preset:
            return acx.LEVEL
        if self.loudness is None:
            return None
        return Level(self.loudness + _LAME_LOSS_DB if self.format == "mp3" else self.loudness)

    def output_rate(self, input_rate: int) -> int:
        """Return the track's sample rate. Unless one was asked for, it is the nearest that has the bit rate.

        A sample rate or a bit rate that the format lacks is refused.
        """
        if self.preset:
            return acx.SAMPLE_RATE
        rate = output_rate(self.format, input_rate, self.sample_rate)
        if self.bitrate_kbps is None:
            return rate
        spec = FILE_FORMATS[self.format]
        choices = [rate] if self.sample_rate else spec.rates
        fitting = [choice for choice in choices if self.bitrate_kbps in legal_bitrates(spec.codec, choice)]
        if fitting:
            return min(fitting, key=lambda choice: abs(choice - rate))
        legal = legal_bitrates(spec.codec, rate)
        if not legal:
            raise InvalidRequestError(f"{self.format} has no bit rate to choose. Use mp3, m4b, m4a, aac or opus.")
        allowed = f"from {legal[0]} to {legal[-1]}" if isinstance(legal, range) else f"one of {str(legal)[1:-1]}"
        raise InvalidRequestError(f"The bit rate of {self.format} at {rate} Hz must be {allowed} kbps.")

    def check_path(self, path: Path) -> None:
        """Refuse a path now that the track could not be written to later."""
        check_writable(path)
        if is_stream(path) and self.format not in FORMATS:
            raise InvalidRequestError(f"{self.format} cannot be streamed. Name a file, or choose aac.")
        if is_stream(path) and self.preset:
            raise InvalidRequestError("The preset acx measures its output, so it needs a file and not a pipe.")

    def _check_preset(self) -> None:
        """Refuse an unknown preset, and options that contradict the preset."""
        if self.preset != "acx":
            raise InvalidRequestError(f"There is no preset {self.preset!r}. The only one is acx.")
        if self.format != acx.FORMAT:
            raise InvalidRequestError(f"The preset acx writes MP3, not {self.format}. Name a folder or an .mp3 file.")
        if self.loudness is not None:
            raise InvalidRequestError("The preset acx sets the loudness itself. Leave loudness out.")
        if self.sample_rate not in (None, acx.SAMPLE_RATE):
            raise InvalidRequestError(f"The preset acx needs a sample rate of {acx.SAMPLE_RATE}.")
        if self.bitrate_kbps not in (None, acx.BITRATE_KBPS, 224, 256, 320):
            raise InvalidRequestError("The preset acx needs a bit rate of 192, 224, 256 or 320 kbps.")


class Track:
    """Writes audio to a path. Use it in a `with`, on an event loop: `write` the audio in order, then `finish`.

    A file appears on `finish`, and leaving the `with` before that leaves nothing. A pipe gets each sample at once,
    unless its loudness has to be measured first. A failure to write or to encode is a `WriteError`.
    """

    def __init__(self, path: Path, options: TrackOptions, input_rate: int, tags: Tags | None = None) -> None:
        self.num_samples = 0  # How many were given to `write`.
        self.acx: acx.AcxFigures | None = None  # With that preset, what the finished file measures.
        self._path = path
        self._options = options
        self._rate = input_rate
        self._tags = tags
        self._is_stream = is_stream(path)
        self._chapters: list[Chapter] = []
        self._lead = round(options.lead_seconds * input_rate)
        self._held: list[Samples] = [np.zeros(self._lead, np.float32)]
        self._num_held = 0
        self._trailing_zeros = 0
        self._writing: asyncio.Task[None] | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Track":
        self._pool = self._cleanup.enter_context(shared_pool())
        self._writer = self._make_writer()
        self._cleanup.callback(self._writer.close)
        return self

    def __exit__(self, *_: object) -> None:
        if self._writing:
            abandon(self._writing)
        self._cleanup.close()

    def start_chapter(self, title: str) -> None:
        """Begin a chapter with the next sample. It gets a mark in an MP4 file, and is levelled by itself."""
        position = self._lead + self.num_samples if self.num_samples else 0
        self._chapters.append(Chapter(position / self._rate, title))
        if isinstance(self._writer, LevellingWriter):
            self._writer.end_chapter_at(position)

    async def write(self, chunks: list[Samples]) -> None:
        """Take the next audio, which the caller must not change afterwards. This waits only if the output is behind.

        A file's audio is written in the background, so its failure may be raised by a later call or by `finish`.
        """
        length = sum(map(len, chunks))
        self._held += chunks
        self._num_held += length
        self.num_samples += length
        if self._options.preset:
            is_silent = not any(chunk.any() for chunk in chunks)
            self._trailing_zeros = self._trailing_zeros + length if is_silent else 0
        if self._is_stream:
            await self._write_block(self._take_held())
            return
        is_busy = self._writing is not None and not self._writing.done()
        if self._num_held >= (_MAX_BLOCK_SECONDS if is_busy else _MIN_BLOCK_SECONDS) * self._rate:
            if self._writing:
                await self._writing
            self._writing = asyncio.create_task(self._write_block(self._take_held()))

    async def finish(self) -> None:
        """Write the rest, and put the file in its place. With the preset acx, measure it and warn of what it misses."""
        if self._writing:
            await self._writing
        if self._options.preset:
            missing = round(acx.TAIL_SECONDS * self._rate) - self._trailing_zeros
            self._held.append(np.zeros(max(0, missing), np.float32))
        await self._write_block(self._take_held())
        with self._naming_the_path():
            await self._writer.finish()
        if self._options.preset:
            self.acx = await self._pool.run(acx.measure, self._path)
            logger.info("%s: %s", self._path, self.acx)
            for problem in self.acx.problems:
                logger.warning("%s misses one of ACX's figures. %s", self._path, problem)

    def _make_writer(self) -> Writer:
        """Put together the writers that the audio passes through."""
        options = self._options
        spec = FILE_FORMATS[options.format]
        rate = options.output_rate(self._rate)
        kbps = choose_bitrate(spec.codec, rate, options.bitrate_kbps, spec.file_kbps)
        encoding: dict[str, Any] = {
            "format": options.format,
            "input_rate": self._rate,
            "sample_rate": rate,
            "bitrate_kbps": kbps,
        }
        output: Writer
        if self._is_stream:
            output = PipeWriter(self._path, partial(AudioEncoder, **encoding, mp3_quality=FILE_MP3_QUALITY))
        else:
            make_writer = partial(AudioFileWriter, **encoding, tags=self._tags)
            output = ParallelWriter(self._path, make_writer, self._chapters, self._pool)
        if options.level is None:
            return output
        folder = None if self._is_stream else self._path.parent  # The temporary folder may be in memory.
        make_leveller = partial(Leveller, options.level, self._rate, folder)
        return LevellingWriter(output, make_leveller, acx.RoomTone() if options.preset else None, self._pool)

    def _take_held(self) -> list[Samples]:
        """Return the chunks that have gathered, and hold them no longer."""
        chunks = self._held
        self._held = []
        self._num_held = 0
        return chunks

    async def _write_block(self, chunks: list[Samples]) -> None:
        """Pass chunks to the writer as one block."""
        if chunks:
            with self._naming_the_path():
                await self._writer.write(np.concatenate(chunks))

    @contextlib.contextmanager
    def _naming_the_path(self) -> Iterator[None]:
        """Raise a failure of the disk or of an encoder as a `WriteError`. A reader that has left is no such failure."""
        try:
            yield
        except (WriteError, BrokenPipeError):
            raise
        except OSError as error:
            raise write_error(self._path, error) from None
        except HelperError as error:
            raise WriteError(None, f"An encoder failed, because {error}", str(self._path)) from None
