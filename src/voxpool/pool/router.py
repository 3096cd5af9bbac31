"""Routing one process's sequences to the workers, and moving them when a worker dies."""

import asyncio
import contextlib
import itertools
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import zmq

from voxpool.checkpoint.adapter import AdapterFiles, read_adapter
from voxpool.checkpoint.config import ModelConfig
from voxpool.config import EngineConfig
from voxpool.errors import CheckpointError, InvalidRequestError, OverloadedError, WorkerDiedError
from voxpool.messages import protocol
from voxpool.messages.counters import Admission, SharedCounters
from voxpool.messages.sequence import MIN_PATCHES, Priority, SequenceRequest
from voxpool.pool.backend import Backend
from voxpool.pool.calls import Calls
from voxpool.pool.link import Link
from voxpool.pool.stream import AdapterHandle, PatchStream

_UNREAD_SECONDS = 10.0
_REOPEN_SECONDS = 0.5
_MAX_DEATHS = 2  # A request that was on this many dying workers may be what kills them.
_VOICE_AFFINITY = 1.25  # A worker that has the voice in its caches is chosen while it is at most this much busier.


class Router(Backend):
    """The real backend. It chooses a worker for each sequence, and learns of workers and adapters from the roster.

    It is made and used inside one running event loop.
    """

    def __init__(
        self,
        config: EngineConfig,
        counters: SharedCounters,
        index: int,
        serial: int,
        send_to_supervisor: Callable[[protocol.Message], None],
    ) -> None:
        """`index` is its column in the shared counters, which a replacement inherits. `serial` is never used again."""
        self.counters = counters
        self.index = index
        self.max_positions = 0
        self._config = config
        self._send_to_supervisor = send_to_supervisor
        self._supervisor_calls = Calls(send_to_supervisor)
        self._roster = protocol.Roster()
        self._model: ModelConfig  # `wait_for_model` sets it.
        num_workers = counters.handle.num_workers
        self._links = [Link(counters, worker, index) for worker in range(num_workers)]
        self._ready: list[Link] = []  # The links that are open.
        self._waiting = Link(counters, num_workers, index)  # It holds the streams while no worker is ready.
        self._adapters: dict[int, AdapterHandle] = {}  # The adapters that have a name.
        self._ids = itertools.count(serial << protocol.ROUTER_SHIFT)
        self._changed = asyncio.Event()
        self._adding_adapter = asyncio.Lock()

    @property
    def has_started(self) -> bool:
        """True once the roster has workers, and none is still starting for the first time."""
        return bool(self._roster.workers) and all(worker.state != "starting" for worker in self._roster.workers)

    @property
    def on_cpu(self) -> bool:
        """True if every worker runs on the CPU."""
        return all(worker.device == "cpu" for worker in self._roster.workers)

    async def wait_for_model(self) -> tuple[Path, ModelConfig]:
        """Wait until the roster names the model's folder. Read and keep its configuration, and return both."""
        await self._wait_until(lambda: bool(self._roster.folder))
        folder = Path(os.fsdecode(self._roster.folder))
        self._model = ModelConfig.read(folder)
        return folder, self._model

    async def wait_for_ready(self) -> None:
        """Wait until the workers have started, or raise the pool's failure."""
        await self._wait_until(lambda: self.has_started)

    async def catch_up(self) -> None:
        """Wait until this router has the latest roster that the supervisor has sent."""
        version = self.counters.roster_version[0]
        while self._roster.version < version:
            self._changed.clear()
            await self._changed.wait()

    def stats(self) -> list[dict[str, Any]]:
        """Return each worker's state from the roster, with its load from the shared counters."""
        return [
            {"pid": worker.pid, "device": worker.device, "state": worker.state, "restarts": worker.restarts}
            | msgspec.structs.asdict(self.counters.load(index))
            | {"saturation": self._saturation(index)}
            for index, worker in enumerate(self._roster.workers)
        ]

    def _saturation(self, worker: int) -> float:
        """Return a worker's live streams, without look-ahead, as a share of those it has the slots and speed for."""
        load = self.counters.load(worker)
        capacity = min(load.slots, load.max_listeners or load.slots)
        return sum(self.counters.live[worker]) / capacity if capacity else 0.0

    def admit(self, priority: Priority, caller: int) -> Admission:
        """Accept a request, or refuse it past `max_queued_requests` or `max_wait`, or if the pool has ended."""
        if self._roster.failure:
            raise WorkerDiedError(self._roster.failure.message)
        self._check_queue(priority, caller)
        if priority == "live":
            self._check_wait(caller)
        return Admission(self.counters, self.index, priority, caller)

    def _check_queue(self, priority: Priority, caller: int) -> None:
        """Refuse a request past `max_queued_requests`. Batch work does not count against live speech.

        A caller that others crowd out is admitted until the slots and the queue are taken twice over.
        """
        counters = self.counters
        limit = self._config.max_queued_requests
        if limit is None:
            return
        tallies = [*counters.live, counters.preparing["live"]]
        if priority == "batch":
            tallies += [*counters.batch, counters.preparing["batch"]]
        waiting = sum(map(sum, tallies))
        most = sum(counters.load(link.index).slots for link in self._ready) + limit
        if waiting >= most and (waiting >= 2 * most or not counters.streams.is_crowded_out(caller)):
            raise OverloadedError(f"The queue is full: max_queued_requests is {limit}. Try again shortly.")

    def _check_wait(self, caller: int) -> None:
        """Refuse live speech that would not start within `max_wait`, or would not keep up afterwards."""
        counters = self.counters
        max_wait = self._config.max_wait
        if max_wait is None:
            return
        max_listeners = sum(counters.load(link.index).max_listeners or math.inf for link in self._ready)
        room = sum(map(self._free_places, self._ready)) - sum(counters.preparing["live"])
        is_full = room <= 0 or sum(counters.listeners) >= max_listeners
        # A caller that others crowd out is admitted anyway: the scheduler gives it one of their slots.
        if is_full and not counters.streams.is_crowded_out(caller):
            raise OverloadedError(
                f"The speech would not start within max_wait, {max_wait:g} s, and keep up. Try again shortly."
            )

    def submit(self, request: SequenceRequest, adapter: AdapterHandle | None = None) -> PatchStream:
        """Send a sequence to a worker, or hold it until one is ready. It must fit, and the pool must not have ended."""
        if self._roster.failure:
            raise WorkerDiedError(self._roster.failure.message)
        needed = request.num_positions(self._model.patch_bytes) + request.max_patches
        if request.max_patches < 1 or needed > self.max_positions:
            raise InvalidRequestError(f"The request needs more than max_model_len, {self.max_positions} positions.")
        window = max(MIN_PATCHES, math.ceil(_UNREAD_SECONDS / self._model.patch_seconds))
        stream = PatchStream(next(self._ids), request, adapter, window)
        self._route(stream)
        return stream

    async def encode_audio(self, samples: bytes) -> bytes:
        """Have the least busy worker encode a clip, and return its latents. If that worker dies, try once more."""
        for _ in range(_MAX_DEATHS):
            await self._wait_until(lambda: bool(self._ready))
            with contextlib.suppress(WorkerDiedError):
                link = min(self._ready, key=Link.busyness)
                return await link.encode_audio(protocol.EncodeAudio(next(self._ids), samples))
        raise WorkerDiedError(f"{_MAX_DEATHS} workers died while they encoded this audio.")

    def adapter_versions(self) -> dict[str, str]:
        """Return the version of every adapter in the roster, by its name."""
        return {name: version for name, (_, version) in sorted(self._roster.adapters.items())}

    def adapter(self, name: str) -> AdapterHandle:
        """Return the handle of the adapter with this name, or refuse an unknown name."""
        if not isinstance(name, str) or name not in self._roster.adapters:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        number, _ = self._roster.adapters[name]
        return self._adapters[number]

    async def add_adapter(
        self, name: str, source: AdapterFiles | str | os.PathLike[str], version: str = "", alpha: float | None = None
    ) -> None:
        """Read an adapter if it is given by its path, and wait until the supervisor has it on every worker."""
        if not isinstance(name, str) or not name.strip() or name != name.encode(errors="replace").decode():
            raise InvalidRequestError("A LoRA's name must be a string of valid Unicode that is not empty.")
        try:
            async with self._adding_adapter:  # This keeps the order, and one file in memory at a time.
                if not isinstance(source, AdapterFiles):
                    source = await asyncio.to_thread(read_adapter, source, alpha)
                await self._ask_supervisor(protocol.AddAdapter(next(self._ids), name, source, version))
        except CheckpointError as error:
            raise CheckpointError(f"LoRA {name!r} cannot be used: {str(error).rstrip('.')}.") from None

    async def remove_adapter(self, name: str) -> None:
        """Have the supervisor take an adapter's name away, or refuse an unknown name."""
        self.adapter(name)
        await self._ask_supervisor(protocol.RemoveAdapter(next(self._ids), name))

    def on_supervisor_message(self, message: protocol.Roster | protocol.Reply) -> None:
        """Handle a new roster, or the reply to a call."""
        if isinstance(message, protocol.Reply):
            self._supervisor_calls.on_reply(message)
        else:
            self._follow_roster(message)

    def _follow_roster(self, roster: protocol.Roster) -> None:
        """Take over a roster's workers and adapters, and move the streams of workers that have died.

        If the pool has ended, every stream and call fails.
        """
        self._roster = roster
        self.max_positions = roster.max_positions
        self._adapters = {
            number: self._adapters.get(number) or self._new_adapter_handle(number)
            for number, _ in roster.adapters.values()
        }
        orphans = self._waiting.close("")
        for link, worker in zip(self._links, roster.workers, strict=True):
            if link.address != worker.address:
                orphans += link.close(worker.last_death)
                if worker.address:
                    self._open(link, worker.address)
        self._ready = [link for link in self._links if link.address]
        for stream in orphans:
            self._reroute(stream)
        if roster.failure:
            self._supervisor_calls.fail(roster.failure.error())
        self._changed.set()

    def _reroute(self, stream: PatchStream) -> None:
        """Give a stream that has no worker to another, or fail it if the pool has ended or two workers died with it."""
        if self._roster.failure:
            stream.end(WorkerDiedError(self._roster.failure.message))
        elif len(stream.deaths) >= _MAX_DEATHS:
            stream.end(WorkerDiedError(f"This request was on {_MAX_DEATHS} workers that died. {stream.deaths[-1]}"))
        else:
            self._route(stream)

    def _open(self, link: Link, address: str) -> None:
        """Connect to a worker, or try again soon if this process has no descriptor free."""
        try:
            link.open(address, protocol.router_identity(next(self._ids)))
        except zmq.ZMQError:
            asyncio.get_running_loop().call_later(_REOPEN_SECONDS, lambda: self._follow_roster(self._roster))

    async def _ask_supervisor(self, request: protocol.AddAdapter | protocol.RemoveAdapter) -> None:
        """Ask the supervisor for a change, and wait until it has been made."""
        if self._roster.failure:
            raise self._roster.failure.error()
        await self._supervisor_calls.start(request.call, request)

    def _new_adapter_handle(self, number: int) -> AdapterHandle:
        """Return a handle that tells the supervisor when nothing in this process refers to it any more."""
        loop = asyncio.get_running_loop()
        send = self._send_to_supervisor

        def release() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(send, protocol.DropAdapter(number))

        handle = AdapterHandle(number)
        weakref.finalize(handle, release).atexit = False
        return handle

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the roster, or raise the pool's failure."""
        while not self._roster.failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._roster.failure:
            raise self._roster.failure.error()

    def _free_places(self, link: Link) -> int:
        """Return how many more live streams the worker can start within `max_wait`."""
        return max(0, self.counters.load(link.index).max_live - sum(self.counters.live[link.index]))

    def _route(self, stream: PatchStream) -> None:
        """Give a stream to the least busy worker, or to one that is nearly as free and has its voice in its caches.

        While no worker is ready, the stream waits for one.
        """
        if not self._ready:
            self._waiting.add(stream, None)
            return
        request = stream.request
        voice = hash((request.reference, request.prompt)) if request.reference or request.prompt else None
        candidates = [link for link in self._ready if self._free_places(link)] or self._ready
        busyness = {link: link.busyness() for link in candidates}
        tolerable = min(busyness.values()) * _VOICE_AFFINITY
        holders = [link for link in candidates if busyness[link] <= tolerable and link.holds(voice)]
        chosen = min(holders or candidates, key=busyness.__getitem__)
        chosen.add(stream, voice)
