"""A finished take, and what the engine needs from a place that keeps takes, such as a book's work folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from voxpool.audio import Samples
from voxpool.messages.sequence import Conditioning, Watch
from voxpool.text.segment import TextSegment

if TYPE_CHECKING:
    from voxpool.speech.voices import VoiceChoice


@dataclass(frozen=True)
class Take:
    """One complete reading of a segment."""

    latents: bytes
    chunks: list[Samples]  # The audio of each patch.
    stopped: bool  # True if the model stopped by itself, and was not cut off.
    watch: Watch | None = None  # The heads whose attention was recorded, from which words are timed.
    attention: list[bytes] = field(default_factory=list)  # For each patch, if there is a `watch`.
    heard: str | None = None  # What the speech recogniser heard, if it has listened.


class StoredSegment(Protocol):
    """One segment's place in a `TakeStore`. Its methods may block: they are called in threads, several at once."""

    @property
    def noise_index(self) -> int:
        """A number that seeds the segment's noise in place of its position, so that moving it changes nothing."""

    def restore(self) -> Take | None:
        """Return the take that this run or an earlier one kept, or None if there is none."""

    def keep(self, take: Take) -> Take:
        """Store a take, and return the one that `restore` gives from now on."""


class TakeStore(Protocol):
    """Keeps the takes of one request.

    `instructions` are the request's, or those that its text opens with. `adapter` is a hash of the adapter that a saved
    voice carries, or None.
    """

    async def pin_voice(self, choice: VoiceChoice, instructions: str | None, voice: Conditioning) -> Conditioning:
        """Return the conditioning that `choice` had when it was first used here, so that its takes are still found.

        On that first use, `voice` is stored and returned. A name with a new recording counts as a new voice, and a
        caller's own latents are returned without being stored.
        """

    def pin_segment_seconds(self, seconds: float, voices: list[Conditioning], instructions: str | None) -> float:
        """Return the longest segment that these voices had when they were first used here, so that no cut moves.

        On that first use, `seconds` is stored and returned.
        """

    def open_segment(
        self, instructions: str | None, segment: TextSegment, model_text: str, voice: Conditioning, adapter: str | None
    ) -> StoredSegment:
        """Find the next segment's place, or refuse the segment. Call it once for each, in order.

        `model_text` is the text of its first take. `voice` is the one that was asked for, which may be empty.
        """

    def restore_voice(self, instructions: str | None, adapter: str | None) -> Conditioning | None:
        """Return the voice that the model chose in an earlier run that gave it no clip."""

    def keep_voice(self, instructions: str | None, adapter: str | None, voice: Conditioning) -> None:
        """Store the voice that the model chose."""
