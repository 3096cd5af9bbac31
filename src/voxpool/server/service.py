"""What all the requests of one front end share: the engine, the keys, the encoder threads and the metrics."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from fastapi import HTTPException

from voxpool.errors import VoxpoolError
from voxpool.pool.backend import Backend
from voxpool.server.accounts.keyring import Keyring
from voxpool.server.accounts.limits import Limits
from voxpool.server.accounts.usage import UsageRecorder
from voxpool.server.accounts.usage_file import open_for_writing
from voxpool.server.adapters import AdapterRegistry
from voxpool.server.failures import UnavailableError
from voxpool.server.metrics import Metrics
from voxpool.server.origins import is_loopback
from voxpool.server.settings import Settings, unknown_variables
from voxpool.server.transport.encoding import EncoderThreads
from voxpool.speech.engine import Engine
from voxpool.speech.recognizer import Recognizer
from voxpool.system.machine import count_cores
from voxpool.text.lexicon import Lexicon
from voxpool.text.lexicon_file import read_lexicon

logger = logging.getLogger("voxpool")

_MAX_ENCODER_THREADS = 16
_LAG_SAMPLE_SECONDS = 0.05


class Service:
    """One front end's state, from the start of its app to the end. The model loads while `running` is entered."""

    # These are set once the model has loaded, which `check_loaded` tells.
    engine: Engine
    adapters: AdapterRegistry

    def __init__(
        self,
        settings: Settings,
        backend: Backend | None = None,
        *,
        metrics: Metrics | None = None,
        keys: Keyring | None = None,
        lexicon: Lexicon | None = None,
        run_id: str | None = None,
    ) -> None:
        """Without a `backend` the engine starts workers of its own. What else is left out is made from the settings.

        The front ends of one server are all given the same `run_id`, and a server that has only one is given none.
        """
        self.settings = settings
        self.metrics = metrics or Metrics()
        self.keys = keys or Keyring(settings.api_key, settings.keys_file)
        self.usage: UsageRecorder | None = None
        self.limits: Limits | None = None
        # A connection goes to whichever front end wakes first, so any of them may have most of the encoding to do.
        self.encoder_threads = EncoderThreads(min(_MAX_ENCODER_THREADS, count_cores()))
        self.model_name = PurePath(settings.model).name or "voxcpm"
        self.synthetic_label = f"true; model={quote(self.model_name)}"  # The header that marks all speech.
        self.is_loaded = False
        self.start_failure: Exception | None = None
        self.draining = False
        self.num_live_requests = 0  # HTTP requests and WebSocket utterances, which a shutdown waits for.
        self._backend = backend
        self._lexicon = read_default_lexicon(settings) if lexicon is None else lexicon
        self._is_only_front_end = run_id is None
        self._run_id = run_id or secrets.token_hex(8)
        self._loading: asyncio.Task[None] | None = None
        self._finding_heads: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._logged_once: set[str] = set()
        self._has_warned_of_exposure = not self._is_only_front_end

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the engine for the length of the block. The model loads in the background while probes are answered."""
        if self._is_only_front_end:
            warn_of_settings(self.settings)
        self._loading = self._start_task(self._load())
        self._start_task(self.keys.follow_file())
        self._start_task(self._measure_loop_lag())
        try:
            await self.catch_up()  # A front end that replaces another takes no connection until it can serve it.
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            if self.usage:
                await self.usage.close()
            if hasattr(self, "engine"):
                await self.engine.stop()
            self.encoder_threads.close()

    async def wait_until_loaded(self) -> None:
        """Wait, inside `running`, until the model has loaded, or raise the reason why it could not."""
        assert self._loading is not None
        await asyncio.wait([self._loading])
        if self.start_failure is not None:
            raise self.start_failure

    async def catch_up(self) -> None:
        """Wait until whatever a client has seen through another front end holds in this one too.

        If the workers have started, that includes waiting for this front end to load. A lone front end never waits.
        """
        if self._backend and self._loading:
            await self._backend.catch_up()
            if self._backend.has_started and not self._loading.done():
                await asyncio.wait([self._loading])

    def check_loaded(self) -> None:
        """Refuse a request until the model has loaded."""
        if not self.is_loaded:
            raise UnavailableError("The model failed to start." if self.start_failure else "The model is loading.")

    def check_accepting(self) -> None:
        """Refuse new work during a shutdown."""
        if self.draining:
            raise UnavailableError("The server is shutting down.")

    def check_alive(self) -> None:
        """Fail if the server cannot speak, and waiting will not help."""
        if self.start_failure is not None:
            raise HTTPException(503, "The model failed to start. The server's log says why.")
        states = {worker["state"] for worker in self.workers()}
        if states and states <= {"failed", "stopped"}:
            raise HTTPException(503, "Every worker has failed for good. The server's log says why.")

    def workers(self) -> list[dict[str, Any]]:
        """Return each worker's state and load, also while the model loads. Until the engine is made, there are none."""
        return self.engine.workers() if hasattr(self, "engine") else []

    def prepare_word_times(self) -> "asyncio.Task[None]":
        """Have the engine get ready to time words, and return the task that does so, which every caller shares.

        The task ends quietly if the engine cannot.
        """
        if self._finding_heads is None:
            self._finding_heads = self._start_task(self._find_heads())
        return self._finding_heads

    def warn_once(self, message: str) -> None:
        """Log a warning, unless this front end has logged it before."""
        if message not in self._logged_once:
            self._logged_once.add(message)
            logger.warning(message)

    def warn_if_exposed(self, address: str) -> None:
        """Warn, once, if a server without keys is reached at an address other than loopback.

        One of several front ends never warns, since its supervisor has.
        """
        if not self._has_warned_of_exposure:
            self._has_warned_of_exposure = warn_of_exposure(self.settings, address)

    def _start_task(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run something in the background until the service stops."""
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    async def _load(self) -> None:
        """Start the engine and all that needs it. A failure is logged, and kept in `start_failure`."""
        try:
            self.engine = Engine(self.settings.engine_config(), self._backend, self._lexicon)
            self.engine.normalizer.start()
            await self.engine.wait_for_ready()
            self.adapters = AdapterRegistry(self.engine.backend, self.settings, self._run_id)
            await self._start_accounting(self.engine.backend)
        except Exception as error:
            self.start_failure = error
            logger.error("The model did not start: %s", error, exc_info=not isinstance(error, VoxpoolError))
            return
        self.is_loaded = True
        if self._is_only_front_end:
            logger.info("Ready to speak")

    async def _start_accounting(self, backend: Backend) -> None:
        """Begin to record usage and to hold keys to their limits, if the settings ask for that."""
        path = self.settings.usage_path
        if path is None:
            return
        self.usage = await asyncio.to_thread(UsageRecorder, path, f"{self._run_id}-{backend.index}")
        self.limits = Limits(backend, self.keys, self.usage, self._run_id)
        await self.limits.load()
        self._start_task(self.usage.keep_writing())
        self._start_task(self.limits.keep_current())

    async def _find_heads(self) -> None:
        """Have the engine find the attention heads that time words, once the model has loaded."""
        with suppress(VoxpoolError):  # A request that needs word times will report it.
            await self.wait_until_loaded()
            await self.engine.alignment()

    async def _measure_loop_lag(self) -> None:
        """Record how late a timer runs, for as long as the task does. Every stream waits as long."""
        while True:
            due = time.perf_counter() + _LAG_SAMPLE_SECONDS
            await asyncio.sleep(_LAG_SAMPLE_SECONDS)
            self.metrics.loop_lag_seconds.observe(max(0.0, time.perf_counter() - due))


def read_default_lexicon(settings: Settings) -> Lexicon | None:
    """Read the lexicon that lies under every request's own, if the settings name one."""
    return Lexicon(read_lexicon(settings.lexicon)) if settings.lexicon else None


def check_needs(settings: Settings) -> None:
    """Raise an error for any file or package that the settings need and that cannot be used.

    The usage file is made if it is missing.
    """
    Keyring(settings.api_key, settings.keys_file)
    read_default_lexicon(settings)
    if settings.allow_whisper:
        Recognizer.check_installed()
    if settings.usage_path is not None:
        open_for_writing(settings.usage_path).close()


def warn_of_exposure(settings: Settings, address: str) -> bool:
    """Warn if a server without keys is at an address other than loopback. Return True if it warned."""
    if settings.needs_key or is_loopback(address):
        return False
    logger.warning("Serving on %s with no API key: anyone who can reach it can make it speak.", address)
    return True


def warn_of_settings(settings: Settings) -> None:
    """Warn of variables that nothing reads, and of the demo model."""
    for warning in unknown_variables():
        logger.warning(warning)
    if settings.model == "demo":
        logger.warning("Serving the tiny demo model. Choose a real one with --model or VOXPOOL_MODEL.")
