"""One device's place in the pool, which outlives the processes that fill it."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np

from voxpool import protocol
from voxpool.errors import WorkerDiedError
from voxpool.pool.process import WorkerProcess
from voxpool.pool.stream import PatchStream

State = Literal["starting", "ready", "restarting", "failed", "stopped"]

_REMEMBERED_VOICES = 64


class Seat:
    def __init__(self, launch: protocol.Launch) -> None:
        self.launch, self.device = launch, launch.device
        self.state: State = "starting"
        self.process = WorkerProcess(launch)
        self.streams: dict[int, PatchStream] = {}
        self.load = protocol.Load()
        self.restarts = 0
        self.has_served = False  # since its process started
        self.opening: asyncio.Future[None] | None = None  # between its process being ready and taking streams
        self._voices: OrderedDict[int, None] = OrderedDict()  # that its caches probably hold
        self._calls: dict[int, asyncio.Future[bytes]] = {}
        self._call_ids = itertools.count()

    @property
    def busyness(self) -> int:
        return len(self.streams) + len(self._calls)

    def holds(self, voice: int | None) -> bool:
        return voice in self._voices

    def take(self, stream: PatchStream, voice: int | None) -> None:
        self.streams[stream.id] = stream
        stream.submit_to(self.process.send)
        if voice is not None:
            self._voices[voice] = None
            self._voices.move_to_end(voice)
            if len(self._voices) > _REMEMBERED_VOICES:
                self._voices.popitem(last=False)

    async def call(self, command: Callable[[int], protocol.Command]) -> bytes:
        """Send the command that is made from a fresh id, and wait for its reply."""
        if self.process.has_ended:
            raise WorkerDiedError(f"The worker on {self.device} died.")
        call_id = next(self._call_ids)
        reply = self._calls[call_id] = asyncio.Future[bytes]()
        try:
            self.process.send(command(call_id))
            return await reply
        finally:
            self._calls.pop(call_id, None)

    def on_reply(self, reply: protocol.Reply) -> None:
        if (call := self._calls.get(reply.id)) and not call.done():
            if isinstance(reply.result, bytes):
                call.set_result(reply.result)
            else:
                call.set_exception(reply.result.error())

    def on_step(self, step: protocol.Step, audio: memoryview) -> None:
        self.load = step.load
        if not step.ids:
            return
        rows = np.frombuffer(audio, np.float32).reshape(len(step.ids), -1)
        for stream_id, patch, samples, outcome in zip(step.ids, step.patches, rows, step.outcomes, strict=True):
            self.has_served |= outcome != "more"
            if stream := self.streams.get(stream_id):
                stream.deliver(patch, samples.copy(), outcome)  # a view would keep the whole step's audio alive

    def vacate(self, state: State, cause: str) -> list[PatchStream]:
        """Forget the process that ended. Returns the streams that were on it."""
        if self.opening:
            self.opening.cancel()
        for call in self._calls.values():
            if not call.done():
                call.set_exception(WorkerDiedError(cause))
        orphans = list(self.streams.values())
        for stream in orphans:
            stream.send = None
        self.streams.clear()
        self._voices.clear()
        self.state, self.load = state, protocol.Load()
        return orphans

    def stats(self) -> dict[str, Any]:
        identity = {"pid": self.process.pid, "device": self.device, "state": self.state, "restarts": self.restarts}
        return identity | msgspec.structs.asdict(self.load)
