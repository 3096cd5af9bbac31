"""Writing a whole file, which states its true length and carries tags."""

import hashlib
from collections.abc import Sequence
from typing import IO

from voxpool.audio import Pcm, Samples
from voxpool.audio.containers.base import Container, Summary
from voxpool.audio.containers.flac import Flac
from voxpool.audio.containers.mp4 import M4a, M4b
from voxpool.audio.containers.mpeg import Adts, Mp3
from voxpool.audio.containers.ogg import OggOpus
from voxpool.audio.containers.wav import Wav
from voxpool.audio.encode import FILE_FORMATS, FILE_MP3_QUALITY, PcmConverter, choose_bitrate, output_rate
from voxpool.audio.packets import CodecSettings, PieceEncoder
from voxpool.audio.tags import Chapter, Tags

_CONTAINERS = {"wav": Wav, "mp3": Mp3, "opus": OggOpus, "flac": Flac, "aac": Adts, "m4a": M4a, "m4b": M4b}


class AudioFileWriter:
    """Encodes a file on one core: call `write` with each chunk in order, then `finish` once, from one thread at a time.

    The caller opens and closes the file, which must be empty and seekable. To encode elsewhere, use `convert`,
    `convert_rest`, `add_packets` and `complete` in place of those two.
    """

    def __init__(
        self,
        file: IO[bytes],
        format: str,
        input_rate: int,
        sample_rate: int | None = None,
        *,
        bitrate_kbps: int | None = None,
        mp3_quality: int | None = None,
        tags: Tags | None = None,
    ) -> None:
        rate = output_rate(format, input_rate, sample_rate)
        spec = FILE_FORMATS[format]
        kbps = choose_bitrate(spec.codec, rate, bitrate_kbps, spec.file_kbps)
        self.sample_rate = rate
        self.settings = CodecSettings(spec.codec, rate, kbps, FILE_MP3_QUALITY if mp3_quality is None else mp3_quality)
        self._converter = PcmConverter(input_rate, rate)
        self._container = _CONTAINERS.get(format, Container)(file, self.settings, tags or Tags())
        self._encoder: PieceEncoder | None = None
        self._num_samples = 0
        # FLAC states an MD5. On today's CPUs, SHA-256 takes less than half the time.
        self._checksum = hashlib.new("md5" if format == "flac" else "sha256", usedforsecurity=False)
        self._container.begin()

    def write(self, samples: Samples) -> None:
        """Encode samples into the file."""
        self.encode(self.convert(samples))

    def finish(self) -> None:
        """Encode what is still held, and complete the file."""
        self.encode(self.convert_rest())
        self.end_piece(is_last=True)
        self.complete()

    def convert(self, samples: Samples) -> Pcm:
        """Return samples as the codec takes them, and count them into the file's length and checksum.

        So each must then reach the file, through `encode` or as packets.
        """
        return self._count(self._converter.convert(samples))

    def convert_rest(self) -> Pcm:
        """Return what the resampler still holds after the last samples, counted as by `convert`."""
        return self._count(self._converter.finish())

    def encode(self, pcm: Pcm) -> None:
        """Encode converted samples into the file. They begin a piece unless one is under way."""
        if self._encoder is None:
            self._encoder = PieceEncoder(self.settings)
        self.add_packets(self._encoder.encode(pcm))

    def end_piece(self, *, is_last: bool) -> None:
        """End the piece that `encode` began."""
        assert self._encoder
        self.add_packets(self._encoder.finish(is_last=is_last))
        self._encoder = None

    def add_packets(self, packets: list[bytes]) -> None:
        """Store the next packets."""
        self._container.add(packets)

    def complete(self, chapters: Sequence[Chapter] = ()) -> None:
        """Write the file's end and its true header after its last packet. Only MP4 keeps the chapters."""
        self._container.finish(Summary(self._num_samples, self._checksum.digest()[:16], chapters))

    def _count(self, pcm: Pcm) -> Pcm:
        """Add samples to the length and the checksum that the file will state, and return them."""
        self._num_samples += len(pcm)
        self._checksum.update(pcm.data)
        return pcm
