"""Giving a film a new sound track, without encoding its picture again."""

import contextlib
import hashlib
import heapq
import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from voxpool.audio.decode import open_media
from voxpool.audio.encode import AAC_OPTIONS, PcmConverter, ffmpeg_frame
from voxpool.audio.tags import Tags
from voxpool.errors import InvalidRequestError
from voxpool.system.files import check_writable, is_stream, open_atomic

# For each extension of the output: FFmpeg's muxer, and the encoder of the sound.
FILM_FORMATS = {
    ".mp4": ("mp4", "aac"),
    ".m4v": ("mp4", "aac"),
    ".mov": ("mov", "aac"),
    ".mkv": ("matroska", "aac"),
    ".webm": ("webm", "libopus"),
}
_INPUT_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"
_SAMPLE_RATE = 48_000
_BITRATE = 96_000
_MICROSECONDS = 1_000_000


def check_film(film: Path, path: Path) -> None:
    """Refuse now, before anything is spoken, a film that `write_film` could not write to `path`."""
    if path.suffix.lower() not in FILM_FORMATS or is_stream(path):
        raise InvalidRequestError(f"A film's name must end in one of {', '.join(FILM_FORMATS)}.")
    check_writable(path)
    with _open_film(film) as source:
        if path.exists() and path.samefile(film):
            raise InvalidRequestError(f"Writing over {film} would lose its own sound. Give the output another name.")
        with _new_film(source, io.BytesIO(), path, {}):
            pass


def write_film(
    film: Path, speech: Path, path: Path, tags: Tags | None = None, stop: threading.Event | None = None
) -> None:
    """Write `film` to `path` with the mono audio file `speech` in place of its sound. This blocks, so use a thread.

    The picture and the chapters are copied. So are the subtitles and their fonts, if the extension stays the same.
    Setting `stop` ends this with an `InterruptedError`, and leaves no file.
    """
    import av

    labels = (tags or Tags()).texts(_checksum(speech))
    with _open_film(film) as source, open_atomic(path) as file:
        try:
            with _new_film(source, file, path, labels) as (output, copies, sound):
                # A film's clock need not start at 0, and the speech's times count from its start.
                start = max(0, source.start_time or 0) * _SAMPLE_RATE // _MICROSECONDS
                packets = heapq.merge(_copied_packets(source, copies), _sound_packets(speech, sound, start), key=_time)
                for packet in packets:
                    if stop and stop.is_set():
                        raise InterruptedError(f"Writing {path} was stopped.")
                    output.mux(packet)
        except av.FFmpegError as error:
            raise InvalidRequestError(f"The picture of {film} cannot be copied: {error.strerror}.") from None


@contextlib.contextmanager
def _open_film(film: Path) -> Iterator[Any]:
    """Open a film for reading. Refuse one that cannot be read, or has no picture that could be copied."""
    import av

    with contextlib.ExitStack() as opened:
        try:
            source = opened.enter_context(open_media(opened.enter_context(film.open("rb")), _INPUT_FORMATS))
        except av.FFmpegError:
            raise InvalidRequestError(f"{film} is damaged, or no film. Use MP4, MOV, MKV, WebM, AVI or TS.") from None
        except OSError as error:
            raise InvalidRequestError(f"Cannot read {film}: {error.strerror}.") from None
        if not _pictures(source):
            raise InvalidRequestError(f"{film} has no picture.")
        picture = _pictures(source)[0].codec_context
        if source.format.name == "avi" and picture and picture.name in ("h264", "hevc") and picture.has_b_frames:
            raise InvalidRequestError(
                f"{film} is an AVI that does not say when to show its frames, so a copy of its picture would stutter. "
                "Convert it to MP4 or MKV first."
            )
        yield source


def _pictures(source: Any) -> list[Any]:
    """Return a film's video streams, without its cover."""
    import av

    return [stream for stream in source.streams.video if av.stream.Disposition.attached_pic not in stream.disposition]


@contextlib.contextmanager
def _new_film(
    source: Any, file: IO[bytes], path: Path, labels: dict[str, str]
) -> Iterator[tuple[Any, dict[int, Any], Any]]:
    """Begin the output. Give it, its copy of each source stream by that stream's index, and its stream of sound.

    The title and the chapters are copied now. A picture that the output's format cannot hold is refused.
    """
    import av

    muxer, encoder = FILM_FORMATS[path.suffix.lower()]
    options = {"movflags": "use_metadata_tags"} if muxer in ("mp4", "mov") else {}  # Or the AIGC label is dropped.
    kept = _pictures(source)
    if Path(source.name).suffix.lower() == path.suffix.lower():
        kept += [*source.streams.subtitles, *source.streams.attachments]
    with av.open(file, "w", format=muxer, container_options=options) as output:
        try:
            copies = {stream.index: _copy_stream(stream, output) for stream in kept}
            tuning = AAC_OPTIONS if encoder == "aac" else {}
            sound = output.add_stream(encoder, rate=_SAMPLE_RATE, options=tuning, layout="mono", bit_rate=_BITRATE)
            if "title" in source.metadata:
                output.metadata["title"] = source.metadata["title"]
            output.metadata.update(labels)
            output.set_chapters(source.chapters())
            output.start_encoding()
        except (av.FFmpegError, ValueError):
            raise InvalidRequestError(
                f"A {path.suffix} file cannot hold the picture of {source.name} as it is. Name an .mkv file."
            ) from None
        yield output, copies, sound


def _copy_stream(stream: Any, output: Any) -> Any:
    """Add a stream like this one to the output, with its language and its title, and return it."""
    copy = output.add_stream_from_template(stream, opaque=True)
    copy.metadata.update(stream.metadata)
    return copy


def _copied_packets(source: Any, copies: dict[int, Any]) -> Iterator[Any]:
    """Give the packets of the streams that are copied, each addressed to its copy."""
    for packet in source.demux():
        if packet.size and packet.stream.index in copies:
            packet.stream = copies[packet.stream.index]
            yield packet


def _sound_packets(speech: Path, sound: Any, position: int) -> Iterator[Any]:
    """Encode the speech for the stream `sound`, starting so many samples into the film's clock."""
    import soundfile

    with soundfile.SoundFile(speech) as file:
        converter = PcmConverter(file.samplerate, _SAMPLE_RATE)
        is_done = False
        while not is_done:
            samples = file.read(file.samplerate, dtype="float32")
            is_done = not len(samples)
            pcm = converter.finish() if is_done else converter.convert(samples)
            if len(pcm):
                yield from sound.encode(ffmpeg_frame(pcm, _SAMPLE_RATE, position))
                position += len(pcm)
    yield from sound.encode(None)


def _time(packet: Any) -> float:
    """Return when a packet is decoded, in seconds, so that picture and sound are written side by side."""
    return float((packet.dts or 0) * packet.time_base)


def _checksum(path: Path) -> str:
    """Return the MD5 of a file, which identifies the speech in the film's label."""
    md5 = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            md5.update(block)
    return md5.hexdigest()
