"""Finding the attention heads that follow the text as a model speaks it, with no other model to say what is right."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from voxpool.audio import Samples
from voxpool.checkpoint.config import ModelConfig
from voxpool.config import home
from voxpool.errors import InvalidRequestError, NumericalError
from voxpool.messages.sequence import Conditioning, SamplingParams, Watch, noise_key
from voxpool.speech.timing.guides import AttentionGuide, ExpectedWords, LetterGuide
from voxpool.speech.timing.path import ForwardPath
from voxpool.speech.timing.sounds import Sounds
from voxpool.system.files import write_file
from voxpool.text.blocks import NO_PAUSE
from voxpool.text.segment import TextSegment

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

logger = logging.getLogger("voxpool")

_VERSION = 1
_SENTENCES = (
    "The morning was bright and clear, so we took the long road down to the river.",
    "Please bring two cups of tea, a spoon, and some bread.",
    "Nobody knew the answer. Then a little girl put up her hand.",
    "Good evening, doctor. Did you park behind the garden?",
)
_LONGEST_SECONDS = 9.0
_FEWEST_RECORDINGS = 2
_MOST_HEADS = 3
_LEAST_GAIN = 0.5  # In nats a patch, over even attention. The demo's best heads gain 2.5, and random weights under 0.
_LEAST_SHARE_OF_BEST = 0.7
_MOST_DRIFT = 0.12  # The path's mean distance from even progress, as a share of the text.


class Alignment(msgspec.Struct, frozen=True):
    """How a model shows where it is in the text. This is also the stored file, as JSON."""

    heads: tuple[int, ...]  # They are numbered as in `Watch`. There are none if no head follows the text.
    offset: float  # The seconds from the attention's reaching a word to the word's sound.
    version: int


@dataclass(frozen=True)
class _Recording:
    """A sentence as the model spoke it, with the attention of all its heads."""

    expected: ExpectedWords
    token_ends: list[int]
    logits: NDArray[np.float16]  # [patches, heads, tokens]
    patches: list[Samples]


def alignment_path(fingerprint: str) -> Path:
    """Return the file that keeps the alignment of the model with this fingerprint."""
    return home() / "alignment" / f"{fingerprint}.json"


async def find_alignment(engine: Engine) -> Alignment:
    """Return a model's alignment, from its file or else by having it speak.

    It is stored only if heads were found in sentences that all went well, since it is then used for good.
    """
    model = engine.model
    path = alignment_path(await asyncio.to_thread(lambda: engine.fingerprint))
    num_heads = model.base_lm.heads * (model.base_lm.layers + model.residual_lm_num_layers)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(await asyncio.to_thread(path.read_bytes), type=Alignment)
        if stored.version == _VERSION and stored.heads and all(0 <= head < num_heads for head in stored.heads):
            return stored

    results = await asyncio.gather(*(_record(engine, text, num_heads) for text in _SENTENCES))
    recordings = [recording for recording in results if recording]
    alignment = await asyncio.to_thread(_choose, model, recordings)
    if not alignment.heads:
        logger.warning("No attention head of this model follows the text, so word times are estimated.")
        return alignment
    logger.info("Words are timed by attention heads %s, %.2f s later.", alignment.heads, alignment.offset)
    if len(recordings) == len(_SENTENCES):
        await asyncio.to_thread(store_alignment, path, alignment.heads, alignment.offset)
    return alignment


def store_alignment(path: Path, heads: tuple[int, ...], offset: float) -> None:
    """Write a model's alignment, or warn that it cannot be kept."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, msgspec.json.encode(Alignment(heads, offset, _VERSION)))
    except OSError as error:
        logger.warning("Cannot keep %s, so each start will look for the heads again. %s", path, error)


def best_heads(recordings: list[NDArray[np.float16]], paces: list[float]) -> tuple[int, ...]:
    """Return up to three heads whose attention is best explained by a path from a text's start to its end.

    There are none if no head does that well. Each recording is `[patches, heads, tokens]`, and has a pace in tokens a
    patch.
    """
    gains = []
    drifts = []
    for logits, pace in zip(recordings, paces, strict=True):
        num_patches, num_heads, num_tokens = logits.shape
        path = ForwardPath(num_heads, num_tokens, pace)
        steps = [path.step(patch) for patch in logits]
        places = np.array([place for place, _ in steps])
        gains.append(np.log([likelihood for _, likelihood in steps]).mean(0))
        drifts.append(np.abs(places / num_tokens - np.linspace(0, 1, num_patches)[:, None]).mean(0))
    # A head that stares at one token is easy to explain too, but its path does not keep up with the speech.
    gain = np.where(np.mean(drifts, 0) <= _MOST_DRIFT, np.mean(gains, 0), -np.inf)
    least = max(_LEAST_GAIN, _LEAST_SHARE_OF_BEST * gain.max())
    return tuple(int(head) for head in np.argsort(-gain)[:_MOST_HEADS] if gain[head] >= least)


async def _record(engine: Engine, text: str, num_heads: int) -> _Recording | None:
    """Have the model say a text with all heads watched. Return None if it takes an unlikely time, or fails twice."""
    model = engine.model
    expected = ExpectedWords(TextSegment(text, text, NO_PAUSE))
    token_ends = engine.tokenizer.ends(text)
    watch = Watch(tuple(range(num_heads)), len(token_ends))
    max_patches = round(_LONGEST_SECONDS / model.patch_seconds)
    for take in range(2):
        try:
            sequence = engine.sequence(text, Conditioning(), SamplingParams(), max_patches, noise_key(0, take=take))
            stream = engine.backend.submit(replace(sequence, watch=watch))
            patches = await stream.read_all()
        except (InvalidRequestError, NumericalError):
            continue
        if stream.finish_reason != "stop" or len(patches) * model.patch_seconds < expected.total_seconds / 2:
            return None
        logits = np.frombuffer(b"".join(stream.attention), np.float16).reshape(len(patches), num_heads, -1)
        return _Recording(expected, token_ends, logits, patches)
    return None


def _choose(model: ModelConfig, recordings: list[_Recording]) -> Alignment:
    """Choose the heads, and measure how long after them the sound comes. Too few recordings give no heads."""
    if len(recordings) < _FEWEST_RECORDINGS:
        return Alignment((), 0.0, _VERSION)
    paces = [each.expected.tokens_a_patch(len(each.token_ends), model.patch_seconds) for each in recordings]
    heads = best_heads([each.logits for each in recordings], paces)
    delays = [delay for each in recordings for delay in _delays(model, each, heads)] if heads else []
    return Alignment(heads, round(float(np.median(delays)), 3) if delays else 0.0, _VERSION)


def _delays(model: ModelConfig, recording: _Recording, heads: tuple[int, ...]) -> list[float]:
    """Return how much later each word starts by its letters than by the attention of these heads.

    The letters misplace any one word, but they are neither early nor late on the whole.
    """
    sounds = Sounds(model.patch_samples, model.patch_seconds)
    letters = LetterGuide(recording.expected, sounds)
    attention = AttentionGuide(recording.expected, recording.token_ends, model.patch_seconds, 0.0)
    for patch, logits in zip(recording.patches, recording.logits, strict=True):
        sounds.add(patch)
        attention.add(logits[list(heads)])
    delays = []
    for index in range(1, len(recording.expected.words)):
        heard = letters.start(index, is_whole=True)
        seen = attention.start(index, is_whole=True)
        if heard is not None and seen is not None:
            delays.append(heard - seen)
    return delays
