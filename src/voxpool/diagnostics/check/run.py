"""All the checks, in turn. Each model has left the memory before the next one is loaded."""

import asyncio
import importlib.util
from collections.abc import Callable
from pathlib import Path

from voxpool.config import EngineConfig
from voxpool.diagnostics.check import hearing, speaking
from voxpool.diagnostics.check.findings import Finding, StepsJob
from voxpool.errors import ConfigError, NumericalError, WorkerDiedError
from voxpool.pool.worker_process import worker_environment
from voxpool.speech.engine import Engine
from voxpool.speech.recognizer import Recognizer
from voxpool.speech.timing.heads import find_alignment
from voxpool.system.helpers import Helper, HelperError

_SEQUENCES_ON_A_CPU = 8  # A full-size model takes minutes for more.
_ENGINE_FAULTS = (ConfigError, NumericalError, WorkerDiedError)


class Check:
    """One run of `voxpool check`."""

    def __init__(self, config: EngineConfig, device: str, folder: Path, report: Callable[[str], None]) -> None:
        """`device` is one such as "cpu" or "cuda:0". The WAVs go to `folder`, and `report` is told what begins."""
        self._config = config.model_copy(update={"devices": [device]})
        if device == "cpu":
            self._config = self._config.model_copy(update={"max_num_seqs": _SEQUENCES_ON_A_CPU})
        self._device = device
        self._folder = folder
        self._report = report
        self._findings: list[Finding] = []
        self._model_folder: Path | None = None  # It is known once the engine has started.
        self._spoken: dict[str, list[speaking.Spoken]] = {}  # The sentences, by the way in which they were spoken.

    def run(self) -> list[Finding]:
        """Make every check that can be made, and return what was found."""
        asyncio.run(self._run())
        return self._findings

    async def _run(self) -> None:
        """Speak, compare steps and listen. A part is left out if what it needs has failed."""
        self._report("Speaking.")
        try:
            await self._speak()
        except _ENGINE_FAULTS as error:
            self._findings.append(Finding("speech" if self._model_folder else "start", "FAIL", str(error)))
        if self._model_folder:
            await self._compare_steps(self._model_folder)
        if self._spoken:
            await self._listen()

    async def _speak(self) -> None:
        """Speak the sentences alone and in the largest batch, judge and save them, and find heads that time words."""
        async with Engine(self._config) as engine:
            self._model_folder = engine.folder
            for name, speak in (("alone", speaking.speak_alone), ("batch", speaking.speak_together)):
                takes = await speak(engine)
                self._findings += speaking.judge(name, takes)
                self._spoken[name] = speaking.last_takes(takes)
                speaking.save(self._folder, name, self._spoken[name])
            heads = (await find_alignment(engine)).heads
        timing = f"aligned, by {len(heads)} attention heads" if heads else "estimated: no head follows the text"
        self._findings.append(Finding("word times", "info", timing))

    async def _compare_steps(self, model_folder: Path) -> None:
        """Compare single steps with their references, in a process that may import torch."""
        self._report("Comparing steps, with the model on the CPU as well.")
        helper = Helper("voxpool.diagnostics.check.steps", list[Finding], environment=worker_environment())
        job = StepsJob(str(model_folder), self._config.model_dump_json(), self._device, speaking.SENTENCES[0])
        try:
            self._findings += await helper.ask(job)
        except HelperError as error:
            self._findings.append(Finding("steps", "FAIL", str(error)))
        finally:
            await helper.stop()

    async def _listen(self) -> None:
        """Have Whisper count the word errors, or note that it cannot be had.

        With quantisation or a faster flow, the sentences are first spoken without those, for comparison.
        """
        if not all(map(importlib.util.find_spec, ("transformers", "jiwer"))):
            self._findings.append(Finding("word errors", "skipped", "it needs the extra voxpool[check]"))
            return
        is_exact = self._config.quantization is None and self._config.flow == "exact"
        exact = [] if is_exact else await self._speak_exactly()
        self._report("Listening with Whisper.")
        # It listens on the CPU, because the card is what is being checked.
        recognizer = Recognizer(self._config.verify_model or hearing.DEFAULT_MODEL, "cpu")
        try:
            self._findings += await hearing.judge_words(recognizer, self._spoken, exact)
        except _ENGINE_FAULTS as error:
            self._findings.append(Finding("word errors", "skipped", str(error)))
        finally:
            await recognizer.stop()

    async def _speak_exactly(self) -> list[speaking.Spoken]:
        """Speak and save the sentences without quantisation or a faster flow, and return them.

        If the engine fails, as on a card that is too small, this notes a "skipped" finding and returns none.
        """
        self._report("Speaking without quantisation or a faster flow.")
        config = self._config.model_copy(update={"quantization": None, "flow": "exact", "max_num_seqs": 1})
        try:
            async with Engine(config) as engine:
                sentences = await speaking.speak_alone(engine)
        except _ENGINE_FAULTS as error:
            self._findings.append(Finding("word errors, exact", "skipped", str(error)))
            return []
        speaking.save(self._folder, "exact", sentences)
        return sentences
