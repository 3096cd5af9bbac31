"""What a whole file says about itself: its title and cover, and that it is synthetic speech."""

import functools
import io
import json
import logging
from dataclasses import dataclass
from typing import NamedTuple

logger = logging.getLogger("voxpool.projects")  # The commands print this log's warnings.

MAX_COVER_BYTES = 16_000_000  # FLAC's limit is the lowest.
_MAX_TEXT_BYTES = 1000
_IMAGE_TYPES = {b"\xff\xd8": ("jpeg_pipe", "image/jpeg"), b"\x89P": ("png_pipe", "image/png")}


class Chapter(NamedTuple):
    """A chapter's mark in a file."""

    start: float  # In seconds.
    title: str


class Cover(NamedTuple):
    """A picture that every format with covers can hold."""

    data: bytes
    media_type: str
    width: int
    height: int


@dataclass(frozen=True)
class Tags:
    """A file's metadata. What is empty is left out, but the label of synthetic speech is always written."""

    title: str = ""
    author: str = ""
    album: str = ""
    track: int = 0
    num_tracks: int = 0
    cover: bytes = b""  # A JPEG or PNG file.
    model: str = ""  # The name of the model that spoke.

    def texts(self, content_id: str) -> dict[str, str]:
        """Return the tags that are text, under FFmpeg's names for them. `content_id` identifies the audio.

        Each is cut to one line of 1,000 bytes. "comment" and "AIGC", which say that the speech is synthetic, are always
        there.
        """
        spoken_by = f" with the model {self.model}" if self.model else ""
        track = f"{self.track}/{self.num_tracks}" if self.num_tracks else str(self.track)
        texts = {
            "title": self.title,
            "artist": self.author,
            "album": self.album,
            "track": track if self.track else "",
            "comment": f"AI-generated synthetic speech, made by voxpool{spoken_by}.",
        }
        cleaned = {name: one_line(text) for name, text in texts.items()}
        return {name: text for name, text in cleaned.items() if text} | {"AIGC": _aigc_label(content_id)}


def _aigc_label(content_id: str) -> str:
    """Return the label of GB 45438-2025. In a new file, the producer counts as the first to pass it on."""
    label = {
        "Label": "1",  # It is certainly generated.
        "ContentProducer": "voxpool",
        "ProduceID": content_id,
        "ReservedCode1": "",
        "ContentPropagator": "voxpool",
        "PropagateID": content_id,
        "ReservedCode2": "",
    }
    return json.dumps(label, separators=(",", ":"))


def one_line(text: str, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Return text as one line of valid Unicode, cut to a length in UTF-8."""
    line = " ".join(text.replace("\0", "").split())
    return line.encode(errors="replace")[:max_bytes].decode(errors="ignore")


@functools.lru_cache(maxsize=1)  # A book's chapters share one cover, and one warning is enough.
def read_cover(image: bytes) -> Cover | None:
    """Return an image file as a cover, or None if it is empty. If files cannot hold it, warn and return None."""
    if not image:
        return None
    import av

    if image[:2] in _IMAGE_TYPES and len(image) <= MAX_COVER_BYTES:
        demuxer, media_type = _IMAGE_TYPES[image[:2]]
        try:
            with av.open(io.BytesIO(image), "r", format=demuxer) as source:
                picture = source.streams.video[0].codec_context
                if picture.width and picture.height:
                    return Cover(image, media_type, picture.width, picture.height)
        except av.FFmpegError:
            pass
    logger.warning("The cover is left out: it must be a JPEG or a PNG of at most 16 MB.")
    return None
