"""Listening to speech with Whisper, which runs in a process of its own and hears in batches."""

import asyncio
import importlib.util
from collections import deque

import msgspec
import numpy as np
import soxr

from voxpool.audio import Samples
from voxpool.errors import ConfigError, WorkerDiedError
from voxpool.messages.hearing import HEARING_RATE, LONGEST_HEARD_SECONDS, Hearing, RecognizerLaunch, Utterance
from voxpool.speech.comparing import compare, describe_hearing
from voxpool.speech.judging import Verdict
from voxpool.speech.languages import guess_language
from voxpool.speech.takes import Take
from voxpool.system.helpers import Helper, HelperDiedError, HelperError
from voxpool.text.segment import TextSegment

_PACKAGES = ("transformers", "anyascii")
_CPU_BATCH = 8
_GPU_BATCH = 48
_ANSWER_SECONDS = 600.0  # For one batch, which a large model on a busy CPU may need minutes for.
# Whisper gets most words of these languages wrong, so their takes are judged by their length alone.
_UNHEARD_LANGUAGES = ("km", "lo", "my")
# Whisper is told the language where our own guess is surer than its own. Among the others it decides for itself.
_SURE_LANGUAGES = ("en", "zh", "ja", "ko", "th", "el", "he")


class Recognizer:
    """Hears takes and clips. The process starts when it is first needed, and whatever waits meanwhile is one batch."""

    def __init__(self, model: str | None, device: str | None = None) -> None:
        """`model` is a Whisper's folder or hub id, and by default suits the device. The device is by default a GPU."""
        self._batch_size = _CPU_BATCH if device in ("cpu", None) else _GPU_BATCH
        launch = msgspec.to_builtins(RecognizerLaunch(model, device))
        self._helper = Helper(
            "voxpool.worker.recognizer",
            list[Hearing],
            answer_seconds=_ANSWER_SECONDS,
            launch=launch,
            environment={"OMP_WAIT_POLICY": "PASSIVE"},  # Threads that spin would slow a CPU worker down.
        )
        self._waiting: deque[tuple[Utterance, asyncio.Future[Hearing]]] = deque()
        self._sending: asyncio.Task[None] | None = None

    @staticmethod
    def check_installed() -> None:
        """Refuse to go on unless the packages that listening needs are there."""
        if not all(map(importlib.util.find_spec, _PACKAGES)):
            raise ConfigError("Listening to speech needs Whisper. Install it with: pip install 'voxpool[check]'")

    def start(self) -> None:
        """Start the process unless it runs, so that Whisper loads meanwhile. Without its packages, this raises."""
        if self._helper.pid is None:
            self.check_installed()
            self._helper.start()

    def close(self) -> None:
        """Kill the process for good, from any thread."""
        self._helper.close()

    async def stop(self) -> None:
        """End the process for good, and wait until it has gone."""
        await self._helper.stop()

    async def verify(self, rate: int, segment: TextSegment, take: Take) -> tuple[str, Verdict]:
        """Return what is heard in a take, and whether that is its text. A take that has `heard` is not heard again.

        Khmer, Lao and Burmese are not listened to, and always pass.
        """
        language = guess_language(segment.spoken)
        if language in _UNHEARD_LANGUAGES:
            return "", Verdict(None)
        heard = take.heard
        if heard is None:
            hint = language if language in _SURE_LANGUAGES else None
            heard = describe_hearing(await self.hear(np.concatenate(take.chunks), rate, hint))
        return heard, await asyncio.to_thread(compare, segment, heard)

    async def hear(self, samples: Samples, rate: int, language: str | None) -> Hearing:
        """Transcribe audio of any length, and start the process if need be. With no language, Whisper detects it."""
        self.start()
        windows = await asyncio.to_thread(_cut_into_windows, samples, rate)
        loop = asyncio.get_running_loop()
        answers: list[asyncio.Future[Hearing]] = [loop.create_future() for _ in windows]
        for window, answer in zip(windows, answers, strict=True):
            self._waiting.append((Utterance(window, language), answer))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_batches())
        hearings = await asyncio.gather(*answers)
        pieces = [piece for hearing in hearings for piece in hearing.pieces]
        return Hearing(" ".join(hearing.text for hearing in hearings), pieces)

    async def _send_batches(self) -> None:
        """Send what waits, a batch at a time, until nothing does. What was cancelled meanwhile is not heard."""
        while self._waiting:
            size = min(self._batch_size, len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(size)]
            batch = [(utterance, answer) for utterance, answer in batch if not answer.done()]
            if not batch:
                continue
            try:
                hearings = await self._helper.ask([utterance for utterance, _ in batch])
            except HelperError as error:
                kind = WorkerDiedError if isinstance(error, HelperDiedError) else ConfigError
                for _, answer in batch:
                    if not answer.done():
                        answer.set_exception(kind(f"Whisper could not listen: {error}."))
                continue
            for (_, answer), hearing in zip(batch, hearings, strict=True):
                if not answer.done():
                    answer.set_result(hearing)


def _cut_into_windows(samples: Samples, rate: int) -> list[bytes]:
    """Resample audio for Whisper, and cut it where it is quietest into pieces that fit Whisper's window."""
    samples = soxr.resample(samples, rate, HEARING_RATE)
    longest = round(LONGEST_HEARD_SECONDS * HEARING_RATE)
    frame = HEARING_RATE // 10
    windows = []
    while len(samples) > longest:
        levels = samples[longest // 2 : longest].reshape(-1, frame).std(1)
        cut = longest // 2 + int(levels.argmin()) * frame + frame // 2
        windows.append(samples[:cut].tobytes())
        samples = samples[cut:]
    return [*windows, samples.tobytes()]
