"""One sequence's worth of work for the model, and the rules that shape it."""

import hashlib
import math
import numbers
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import force_setattr

from voxpool.errors import InvalidRequestError

FinishReason = Literal["stop", "length", "short"]
Priority = Literal["live", "batch"]  # Batch work runs only in the time that live speech leaves.

# The ids of the tokens that mark the parts of a sequence.
AUDIO_START = 101
REFERENCE_START = 103
REFERENCE_END = 104

MIN_PATCHES = 4  # The model cannot stop before it has drawn this many.
MAX_CALLERS = 4096
_FLOAT32_MAX = 3.4028234663852886e38

Position = int | bytes
"""What stands at one position of a sequence: a token's id, or a patch as float32 `[patch_size, feat_dim]`."""


def checked_number(name: str, value: object, least: float = -math.inf) -> float:
    """Return `value` as a float, or refuse it unless it is a number from `least` up that float32 can hold."""
    number: float = math.nan
    if isinstance(value, int):
        number = value  # It is compared as it is, since it may be too large to become a float.
    elif isinstance(value, numbers.Real):
        number = float(value)
    if not max(least, -_FLOAT32_MAX) <= number <= _FLOAT32_MAX:
        bound = f" of at least {least:g}" if least > -math.inf else ""
        raise InvalidRequestError(f"{name} must be a finite number{bound}, not {value!r:.60}.")
    return float(number)


@dataclass(frozen=True)
class Caller:
    """Who asks. Callers take turns when the workers are full. The default is the engine's owner."""

    number: int = 0  # It is below MAX_CALLERS.
    name: str | None = None  # With one, it has a folder of voices of its own, and can only read the shared ones.


OWNER = Caller()


class SamplingParams(msgspec.Struct, frozen=True, array_like=True):
    """How each patch is drawn. It travels whole from the caller to the worker's stager."""

    temperature: float = 1.0
    cfg_value: float = 2.0

    def __post_init__(self) -> None:
        force_setattr(self, "temperature", checked_number("temperature", self.temperature, least=0))
        force_setattr(self, "cfg_value", checked_number("cfg_value", self.cfg_value))


@dataclass(frozen=True)
class Conditioning:
    """A voice as the model takes it. Latents are float32 `[frames, feat_dim]`, in whole patches."""

    reference: bytes = b""  # A clip whose voice to imitate.
    prompt: bytes = b""  # A clip that the speech goes on from.
    prompt_text: str = ""
    # Follow the official code: any prompt stays one, no space follows its text, and tokens set the runaway limit.
    verbatim: bool = False

    def __bool__(self) -> bool:
        return bool(self.reference or self.prompt)


class Watch(msgspec.Struct, frozen=True, array_like=True):
    """Asks, with each patch, for some heads' attention to the end of the text: float16 logits `[heads, tokens]`."""

    heads: tuple[int, ...]  # They are numbered through the layers of the base LM, and then of the residual LM.
    num_tokens: int


class SequenceRequest(msgspec.Struct, frozen=True, array_like=True):
    """One take of one segment, as a worker is asked for it. Its latents are those of a `Conditioning`."""

    tokens: list[int]  # The prompt's text, and then the text to say.
    max_patches: int
    noise_key: int
    sampling: SamplingParams = SamplingParams()
    reference: bytes = b""
    prompt: bytes = b""
    # Nobody is waiting for it yet. Until it is first read, it runs without credits and gives way to the others.
    lookahead: bool = False
    lead_seconds: float = 0.0  # How much other audio its listener will hear first.
    speed: float = 1.0  # How fast that listener gets through its audio.
    priority: Priority = "live"
    watch: Watch | None = None
    caller: int = 0  # The caller's number.

    def positions(self, patch_bytes: int) -> list[Position]:
        """Return everything that comes before the first generated patch: the reference, the text and the prompt."""
        reference = split_patches(self.reference, patch_bytes)
        opening: list[Position] = [REFERENCE_START, *reference, REFERENCE_END] if reference else []
        return [*opening, *self.tokens, AUDIO_START, *split_patches(self.prompt, patch_bytes)]

    def num_positions(self, patch_bytes: int) -> int:
        """Return how many positions come before the first generated patch."""
        return self.text_end(patch_bytes) + 1 + len(self.prompt) // patch_bytes

    def text_end(self, patch_bytes: int) -> int:
        """Return the position after the last of `tokens`."""
        reference_positions = len(self.reference) // patch_bytes + 2 if self.reference else 0  # With its two markers.
        return reference_positions + len(self.tokens)


def split_patches(latents: bytes, patch_bytes: int) -> list[bytes]:
    """Cut latents into their patches."""
    return [latents[start : start + patch_bytes] for start in range(0, len(latents), patch_bytes)]


def official_runaway_limit(num_target_tokens: int) -> int:
    """Return the patches after which the official code cuts off a text's speech."""
    return 6 * num_target_tokens + 10


def noise_key(seed: int, segment: int = 0, take: int = 0) -> int:
    """Return a signed 64-bit key. With a patch's index it fixes that patch's noise, wherever that is drawn."""
    digest = hashlib.blake2b(f"{seed} {segment} {take}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
