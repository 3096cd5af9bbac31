"""What the routes of one app share: the engine and its life, the encoder threads and the metrics."""

import asyncio
import ipaddress
import logging
import os
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Scope

from voxpool.api import BUILTIN_VOICES, AsyncSpeech, AsyncVoxCPM
from voxpool.api.clips import Role
from voxpool.audio.codecs import Mp3Options
from voxpool.errors import InvalidRequestError, OverloadedError, VoxpoolError
from voxpool.server.adapters import Adapters, SharedAdapters
from voxpool.server.metrics import Metrics
from voxpool.server.settings import Settings, unknown_variables
from voxpool.text.script import Text

logger = logging.getLogger("voxpool")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.mp3 = Mp3Options(settings.mp3_bitrate_kbps, settings.mp3_quality)
        self.metrics = Metrics()
        self.encoder_threads = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "voxpool-encoder")
        self.model_info: dict[str, Any] = {}  # empty until the model has loaded
        self.start_failure: Exception | None = None
        self.draining = False
        self.num_live_requests = 0  # HTTP requests and WebSocket utterances: what a shutdown waits for
        self._engine: AsyncVoxCPM | None = None
        self._num_clips_encoding = 0
        self._warned_of_exposure = False

    @staticmethod
    def of(connection: HTTPConnection) -> "Service":
        service: Service = connection.app.state.service
        return service

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load the model in the background, so that the probes answer meanwhile."""
        for warning in unknown_variables():
            logger.warning(warning)
        loading = asyncio.create_task(self._load())
        try:
            yield
        finally:
            loading.cancel()
            await asyncio.wait([loading])
            if self._engine is not None:
                await self._engine.stop()
            self.encoder_threads.shutdown(wait=False, cancel_futures=True)

    async def _load(self) -> None:
        try:
            if self.settings.chosen_model == "demo":
                logger.warning("Serving the tiny demo model. Choose a real one with --model or VOXPOOL_MODEL.")
            self._engine = AsyncVoxCPM(**self.settings.engine_arguments())
            kind = SharedAdapters if self.settings.lora_shared else Adapters
            self._adapters = kind(self._engine, self.settings.lora_dir or Path())
            await self._engine.wait_for_ready()
            self.model_info = dict(await self._engine.get_model_info())
            logger.info("Ready to speak")
        except Exception as error:
            self.start_failure = error
            logger.error("The model did not start: %s", error, exc_info=not isinstance(error, VoxpoolError))

    @property
    def engine(self) -> AsyncVoxCPM:
        """The engine, or a 503 until it has loaded."""
        self.check_loaded()
        assert self._engine is not None
        return self._engine

    @property
    def adapters(self) -> Adapters:
        self.check_loaded()
        return self._adapters

    async def generate(self, text: Text, **arguments: Any) -> AsyncSpeech:
        if (lora_name := arguments.get("lora_name")) is not None:
            await self.adapters.prepare(lora_name)
        return self.engine.generate(text, **arguments)

    def check_loaded(self) -> None:
        if not self.model_info:
            raise unavailable("The model failed to start." if self.start_failure else "The model is loading.")

    async def check_alive(self) -> None:
        """Fails only where waiting will not help."""
        if self.start_failure is not None:
            raise HTTPException(503, "The model failed to start. The server's log says why.")
        if {worker["state"] for worker in await self.workers()} == {"failed"}:
            raise HTTPException(503, "Every worker has failed for good. The server's log says why.")

    def check_accepting(self) -> None:
        if self.draining:
            raise unavailable("The server is shutting down.")

    async def workers(self) -> list[dict[str, Any]]:
        return [] if self._engine is None else list((await self._engine.stats())["workers"])

    @contextmanager
    def live_request(self) -> Iterator[None]:
        self.num_live_requests += 1
        try:
            yield
        finally:
            self.num_live_requests -= 1

    @contextmanager
    def encoding_clip(self) -> Iterator[None]:
        """Bound the requests that wait for a clip to be encoded, which the engine's queue has not seen yet."""
        if self._num_clips_encoding >= self.settings.max_num_seqs + self.settings.queue_limit:
            raise OverloadedError(f"Too many requests are waiting (max_queued_requests={self.settings.queue_limit}).")
        self._num_clips_encoding += 1
        try:
            yield
        finally:
            self._num_clips_encoding -= 1

    async def encode_clip(self, clip: bytes, role: Role) -> bytes:
        with self.encoding_clip():
            return await self.engine.encode_latents(clip, role=role)

    def check_text_length(self, *texts: str | None, held: int = 0) -> None:
        if held + max(len(text or "") for text in texts) > (limit := self.settings.max_text_chars):
            raise InvalidRequestError(f"The text is longer than the limit of {limit} characters (max_text_chars).")

    async def voice_names(self) -> list[str]:
        saved = [str(voice["name"]) for voice in await self.engine.list_voices()]
        return list(dict.fromkeys([*saved, *BUILTIN_VOICES]))

    def report_failure(self, error: BaseException, scope: Scope) -> None:
        """Count and log a failure on the server's side."""
        route, request_id = scope["voxpool.request"]
        self.metrics.exceptions.labels(route, type(error).__name__).inc()
        trace = None if isinstance(error, VoxpoolError) else error
        logger.error("Request %s failed with %s: %s", request_id, type(error).__name__, error, exc_info=trace)

    def warn_if_exposed(self, address: str) -> None:
        if self.settings.api_key or self._warned_of_exposure:
            return
        with suppress(ValueError):  # a Unix socket's path
            if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback:
                self._warned_of_exposure = True
                logger.warning("Serving on %s with no API key: anyone who can reach it can use it.", address)


def unavailable(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})
