"""Routing sequences to workers, and keeping both alive when a worker dies."""

import asyncio
import itertools
import logging
import math
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from voxpool import protocol
from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.checkpoint.config import ModelConfig
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError, OverloadedError, WorkerDiedError
from voxpool.pool.process import WorkerProcess
from voxpool.pool.seat import Seat
from voxpool.pool.stream import AdapterHandle, PatchStream
from voxpool.request import SequenceRequest

logger = logging.getLogger("voxpool")

_UNREAD_SECONDS = 10.0
_MAX_DEATHS = 2  # a request that has seen this many may be their cause
_MAX_FAILURES = 5  # in a row, before a device is given up
_HEALTHY_SECONDS = 60.0
_FIRST_BACKOFF_SECONDS = 0.25
_GPU_TIMEOUT_SECONDS, _CPU_TIMEOUT_SECONDS = 30.0, 120.0
_VOICE_AFFINITY = 1.25  # how much busier a worker may be, and still be chosen for holding the voice


class Pool:
    """Made and used inside one running loop. The workers start at once."""

    def __init__(
        self, folder: Path, model: ModelConfig, config: EngineConfig, devices: list[str], report: Callable[[str], None]
    ) -> None:
        self.max_positions = 0  # of one sequence; known when ready
        self._model, self._config, self._report = model, config, report
        settings = config.model_dump_json()
        self._seats = [Seat(protocol.Launch("", str(folder), d, devices.count(d), settings)) for d in devices]
        self._homeless: dict[int, PatchStream] = {}  # while no worker is ready
        self._adapters: weakref.WeakValueDictionary[int, AdapterHandle] = weakref.WeakValueDictionary()
        self._ids = itertools.count()
        self._failure: Exception | None = None
        self._state_changed = asyncio.Event()
        self._supervisors = [asyncio.ensure_future(self._supervise(seat)) for seat in self._seats]

    async def wait_for_ready(self) -> None:
        await self._wait_until(lambda: all(seat.state != "starting" for seat in self._seats))

    async def stop(self) -> None:
        self._fail(WorkerDiedError("The engine was stopped."))
        await asyncio.wait(self._supervisors)

    def stats(self) -> list[dict[str, Any]]:
        return [seat.stats() for seat in self._seats]

    def check_capacity(self) -> None:
        """Refuse a new request if the queue is full. `submit` does not, so that an accepted text gets to its end."""
        if (limit := self._config.max_queued_requests) is None:
            return
        groups = (self._homeless, *(seat.streams for seat in self._seats))
        slots = self._config.max_num_seqs * len(self._ready())
        if sum(map(len, groups)) < slots + limit:  # the usual case, without looking at each stream
            return
        if sum(not stream.lookahead for streams in groups for stream in streams.values()) >= slots + limit:
            raise OverloadedError(f"The queue is full: max_queued_requests is {limit}. Try again shortly.")

    def submit(self, request: SequenceRequest, adapter: AdapterHandle | None = None) -> PatchStream:
        """The caller must read the stream to its end, or cancel it."""
        if self._failure:
            raise WorkerDiedError(str(self._failure))
        needed = request.num_positions(self._model.patch_bytes) + request.max_patches
        if request.max_patches < 1 or needed > self.max_positions:
            raise InvalidRequestError(f"The request needs more than max_model_len, {self.max_positions} positions.")
        window = max(2, math.ceil(_UNREAD_SECONDS / self._model.patch_seconds))
        stream = PatchStream(next(self._ids), request, adapter, window, self._forget)
        self._route(stream)
        return stream

    async def encode_audio(self, samples: bytes) -> bytes:
        """Latents from float32 samples at the encoder's rate, in whole patches."""
        for deaths in itertools.count(1):
            await self._wait_until(lambda: bool(self._ready()))
            seat = min(self._ready(), key=lambda seat: seat.busyness)
            try:
                return await seat.call(lambda call_id: protocol.EncodeAudio(call_id, samples))
            except WorkerDiedError:
                if deaths == _MAX_DEATHS:
                    break
        raise WorkerDiedError(f"{_MAX_DEATHS} workers died while they encoded this audio.")

    async def load_adapter(self, files: AdapterFiles) -> AdapterHandle:
        """On every worker or on none: if this fails, nothing refers to the adapter, and so all workers drop it."""
        await self._wait_until(lambda: bool(self._ready()))
        adapter = AdapterHandle(next(self._ids), files)
        self._adapters[adapter.id] = adapter
        drop = weakref.finalize(adapter, self._drop_adapter_soon, asyncio.get_running_loop(), adapter.id)
        drop.atexit = False
        try:
            await asyncio.gather(*(self._send_adapter(seat, adapter) for seat in self._ready()))
        except BaseException:
            del self._adapters[adapter.id]
            drop()
            raise
        return adapter

    async def _send_adapter(self, seat: Seat, adapter: AdapterHandle) -> None:
        file = adapter.files
        await seat.call(lambda call: protocol.LoadAdapter(call, adapter.id, file.file_name, file.weights, file.alpha))

    def _drop_adapter_soon(self, loop: asyncio.AbstractEventLoop, adapter_id: int) -> None:
        def drop() -> None:
            for seat in self._ready():
                seat.process.send(protocol.DropAdapter(adapter_id))

        if not loop.is_closed():
            loop.call_soon_threadsafe(drop)

    def _ready(self) -> list[Seat]:
        return [seat for seat in self._seats if seat.state == "ready"]

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self._failure and not condition():
            self._state_changed.clear()
            await self._state_changed.wait()
        if self._failure:
            raise type(self._failure)(str(self._failure))

    def _route(self, stream: PatchStream) -> None:
        if not (ready := self._ready()):
            self._homeless[stream.id] = stream
            return
        request = stream.request
        voice = hash((request.reference, request.prompt)) if request.reference or request.prompt else None
        least = min(seat.busyness for seat in ready)
        holders = [seat for seat in ready if seat.holds(voice) and seat.busyness <= least * _VOICE_AFFINITY]
        min(holders or ready, key=lambda seat: seat.busyness).take(stream, voice)

    def _forget(self, stream: PatchStream) -> None:
        for streams in (self._homeless, *(seat.streams for seat in self._seats)):
            streams.pop(stream.id, None)

    async def _supervise(self, seat: Seat) -> None:
        failures = 0
        try:
            while True:
                began, seat.has_served = time.monotonic(), False
                try:
                    error = await seat.process.run(partial(self._on_event, seat))
                except OSError as cause:
                    error = WorkerDiedError(f"it could not be started ({cause})")
                if seat.state == "starting":
                    plain = isinstance(error, WorkerDiedError)
                    return self._fail(
                        WorkerDiedError(f"The worker on {seat.device} did not start: {error}.") if plain else error
                    )
                healthy = seat.has_served or (seat.state == "ready" and time.monotonic() - began > _HEALTHY_SECONDS)
                failures = 1 if healthy else failures + 1
                self._on_death(seat, error, give_up=failures >= _MAX_FAILURES)
                if seat.state == "failed":
                    return
                await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** (failures - 1))
                seat.launch.is_restart = True
                seat.process = WorkerProcess(seat.launch)
                seat.restarts += 1
        except asyncio.CancelledError:  # also when the loop closes without `stop`
            self._fail(WorkerDiedError("The engine was stopped."))
        except Exception as error:
            logger.exception("The pool failed.")
            self._fail(WorkerDiedError(f"The pool failed: {error!r}"))

    def _on_event(self, seat: Seat, event: protocol.Event, audio: memoryview) -> None:
        match event:
            case protocol.Step():
                seat.on_step(event, audio)
            case protocol.Reply():
                seat.on_reply(event)
            case protocol.Starting() if seat.state == "starting":
                self._report(event.stage)
            case protocol.Ready():
                logger.info("Worker %s is ready on %s", seat.process.pid, event.backend)
                if event.backend.reasons and seat.state == "starting":
                    logger.warning("Running on %s", event.backend)
                seat.device = event.backend.device
                seat.launch.device = event.backend.device  # a GPU that has failed must not become the CPU
                default = _CPU_TIMEOUT_SECONDS if seat.device == "cpu" else _GPU_TIMEOUT_SECONDS
                seat.process.timeout = self._config.worker_timeout or default
                self.max_positions = event.max_positions
                seat.opening = asyncio.ensure_future(self._open(seat))

    async def _open(self, seat: Seat) -> None:
        """Give a new process every adapter, also those that are registered meanwhile, and then its streams."""
        sent: set[int] = set()
        while missing := set(self._adapters) - sent:
            sent.add(adapter_id := min(missing))
            try:
                await self._send_adapter(seat, self._adapters[adapter_id])
            except ValueError:
                continue  # its registration is failing on the other workers too
        seat.state = "ready"
        self._state_changed.set()
        while self._homeless:
            self._route(self._homeless.pop(next(iter(self._homeless))))

    def _on_death(self, seat: Seat, error: Exception, give_up: bool) -> None:
        cause = f"The worker on {seat.device} (pid {seat.process.pid}) died: {str(error).rstrip('.')}."
        sequel = f"That is {_MAX_FAILURES} failures in a row, so it stays down." if give_up else "Restarting it."
        logger.error("%s %s", cause, sequel)
        for stream in seat.vacate("failed" if give_up else "restarting", cause):
            stream.deaths += 1
            if stream.deaths >= _MAX_DEATHS:
                stream.end(WorkerDiedError(f"This request was on {_MAX_DEATHS} workers that died. {cause}"))
            else:
                self._route(stream)
        if all(seat.state == "failed" for seat in self._seats):
            self._fail(WorkerDiedError(f"No worker is left. {cause} {sequel}"))

    def _fail(self, error: Exception) -> None:
        """End the whole pool, for good."""
        if self._failure:
            return
        self._failure = error
        orphans = list(self._homeless.values())
        for seat, supervisor in zip(self._seats, self._supervisors, strict=True):
            orphans += seat.vacate("failed" if seat.state == "failed" else "stopped", str(error))
            if supervisor is not asyncio.current_task():
                supervisor.cancel()
        for stream in orphans:
            stream.end(WorkerDiedError(str(error)))
        self._state_changed.set()
