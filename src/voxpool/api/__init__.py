"""The Python interface."""

from voxpool.api.engine import AsyncVoxCPM
from voxpool.api.factory import VoxCPM
from voxpool.api.stream import AsyncSpeech
from voxpool.api.sync import Speech, SyncVoxCPM
from voxpool.api.voices import BUILTIN_VOICES
from voxpool.text.subtitles import Segment, format_subtitles

__all__ = [
    "BUILTIN_VOICES",
    "AsyncSpeech",
    "AsyncVoxCPM",
    "Segment",
    "Speech",
    "SyncVoxCPM",
    "VoxCPM",
    "format_subtitles",
]
