"""The processes that normalise text. wetext holds the GIL while it works, which here would stall every stream."""

import asyncio

import msgspec

from voxpool.errors import VoxpoolError
from voxpool.system.helpers import Helper, HelperError
from voxpool.system.machine import count_cores
from voxpool.text.segment import Edit

_MAX_PROCESSES = 4
_BUSY_BACKLOG = 8  # When so many questions wait at every process, another is started.
_MAX_QUESTIONS = 64  # No more are handed to the processes at once. Further callers wait for their turn.
_ANSWER_SECONDS = 5.0  # An answer takes milliseconds, so a process that is silent for this long is replaced.
_START_SECONDS = 60.0


class Question(msgspec.Struct, array_like=True):
    """What a process is told about one segment. It answers with the edits that make the spoken text."""

    text: str
    normalize: bool  # If this is false, only the ranges of `say_as` are changed.
    languages: list[tuple[int, str | None]]  # From which offset on which language holds. None asks to detect it.
    fixed: list[tuple[int, int]]  # Ranges to leave alone: hints, sound tags, aliases and the lexicon's words.
    say_as: list[tuple[int, int, str, str]]  # Ranges, with SSML's `interpret-as` and `format`.
    before: str  # The end of the text before, which may say what a number is, as "Your PIN:" does.
    around: str  # More of the text, to tell its language.


class Normalizer:
    """A pool of processes that starts empty and grows with the load. It is used from one event loop."""

    def __init__(self) -> None:
        self._helpers = [
            Helper(
                "voxpool.text.normalize.process",
                list[Edit],
                start_seconds=_START_SECONDS,
                answer_seconds=_ANSWER_SECONDS,
                environment={"OPENBLAS_NUM_THREADS": "1"},
            )
            for _ in range(min(_MAX_PROCESSES, count_cores()))
        ]
        self._turns = asyncio.Semaphore(_MAX_QUESTIONS)

    def start(self) -> None:
        """Start the first process now, so that no text has to wait the second that this takes."""
        self._helpers[0].start()

    async def ask(self, question: Question) -> list[Edit]:
        """Return the edits for one segment, in no order. This starts a process if none runs, or all are busy."""
        try:
            async with self._turns:
                return await self._choose().ask(question)
        except HelperError as error:
            raise VoxpoolError(f"Text normalisation failed: {error}. Turn it off to speak the text as it is.") from None

    def close(self) -> None:
        """Kill the processes for good, from any thread."""
        for helper in self._helpers:
            helper.close()

    async def stop(self) -> None:
        """Close it, and wait until its processes have gone."""
        await asyncio.gather(*(helper.stop() for helper in self._helpers))

    def _choose(self) -> Helper[list[Edit]]:
        """Return the ready process with the least to do, and start another if even that one is busy."""
        chosen = min(self._helpers, key=lambda helper: (not helper.is_ready, helper.pid is None, helper.backlog))
        unready = [helper for helper in self._helpers if not helper.is_ready]
        if chosen.backlog >= _BUSY_BACKLOG and unready and all(helper.pid is None for helper in unready):
            unready[0].start()
        return chosen
