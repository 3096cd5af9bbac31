"""One sequence's worth of work for the model, and the rules that shape it."""

import hashlib
from typing import Literal

import msgspec

FinishReason = Literal["stop", "length"]

AUDIO_START, REFERENCE_START, REFERENCE_END = 101, 103, 104
MIN_PATCHES = 4  # the stop head is ignored before this many

Position = int | bytes
"""What stands at one position of a sequence: a token's id, or a patch as float32 `[patch_size, feat_dim]`."""


class SequenceRequest(msgspec.Struct, frozen=True, array_like=True):
    """Latents are float32 `[frames, feat_dim]`, in whole patches."""

    tokens: list[int]  # of the prompt's text and the target text
    max_patches: int
    noise_key: int
    temperature: float = 1.0
    cfg_value: float = 2.0
    reference: bytes = b""
    prompt: bytes = b""
    # Above 0, this is a look-ahead sequence, not needed for so many seconds. Until it is first read, it runs
    # without credits and gives way to every sequence that someone is listening to.
    lead_seconds: float = 0.0

    def positions(self, patch_bytes: int) -> list[Position]:
        """Everything that comes before the first generated patch."""
        reference = split_patches(self.reference, patch_bytes)
        opening: list[Position] = [REFERENCE_START, *reference, REFERENCE_END] if reference else []
        return [*opening, *self.tokens, AUDIO_START, *split_patches(self.prompt, patch_bytes)]

    def num_positions(self, patch_bytes: int) -> int:
        markers = 3 if self.reference else 1
        return markers + len(self.tokens) + (len(self.reference) + len(self.prompt)) // patch_bytes


def split_patches(latents: bytes, patch_bytes: int) -> list[bytes]:
    return [latents[start : start + patch_bytes] for start in range(0, len(latents), patch_bytes)]


def runaway_limit(num_target_tokens: int) -> int:
    """The patches after which a text's speech is cut off, as in the official code."""
    return 6 * num_target_tokens + 10


def noise_key(seed: int, segment: int = 0, attempt: int = 0) -> int:
    """A signed 64-bit key. With a patch's index it fixes that patch's noise, wherever and whenever it is drawn."""
    digest = hashlib.blake2b(f"{seed} {segment} {attempt}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
