"""The supervisor's record of the adapters: their names, their files, and which routers still use them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.errors import CheckpointError, InvalidRequestError
from voxpool.messages import protocol
from voxpool.pool.worker_process import WorkerProcess

logger = logging.getLogger("voxpool")

_WHILE_LOADING = -1  # This holds an adapter, in place of a router, until it has a name.


@dataclass
class _Entry:
    """An adapter's files, kept for workers that restart, and the serial numbers of the routers that may use it."""

    files: AdapterFiles
    holders: set[int]


class AdapterRegistry:
    """Workers keep an adapter while it has a name, or while a router has a request that uses it."""

    def __init__(self, workers: list[WorkerProcess], publish: Callable[[], None]) -> None:
        """`publish` tells the routers that the names have changed."""
        self.names: dict[str, tuple[int, str]] = {}  # Each name's number and version.
        self._workers = workers
        self._publish = publish
        self._entries: dict[int, _Entry] = {}
        self._ids = itertools.count()

    async def add(self, name: str, files: AdapterFiles, version: str) -> None:
        """Load an adapter on every worker that is ready, or on none of them, and give it its name.

        A name that is taken is refused, unless there is a `version`. Then the same version is left alone, and any other
        is replaced.
        """
        if name in self.names:
            if not version:
                raise InvalidRequestError(f"LoRA {name!r} is already registered.")
            if self.names[name][1] == version:
                return
        adapter = next(self._ids)
        self._entries[adapter] = _Entry(files, {_WHILE_LOADING})
        try:
            await asyncio.gather(*(self._load(worker, adapter) for worker in self._workers if worker.state == "ready"))
            self.names[name] = (adapter, version)
            self._publish()
        finally:
            self.release(adapter, _WHILE_LOADING)

    def remove(self, name: str) -> None:
        """Take a name away, or refuse an unknown one. Its adapter stays until every router has released it."""
        if name not in self.names:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        del self.names[name]
        self._publish()

    async def load_all(self, worker: WorkerProcess) -> None:
        """Give a new process every adapter, also those that are added meanwhile. One that it refuses is only logged."""
        sent: set[int] = set()
        while not sent.issuperset(self._entries):
            adapter = min(self._entries.keys() - sent)
            sent.add(adapter)
            try:
                await self._load(worker, adapter)
            except CheckpointError as error:  # The worker serves other requests, and rejects those that need this.
                logger.error("%s could not load an adapter: %s", worker.name, error)

    def hold_named(self, routers: Iterable[int]) -> None:
        """Note that these routers are being told every name, and so may use its adapter."""
        for adapter, _ in self.names.values():
            self._entries[adapter].holders.update(routers)

    def release(self, adapter: int, holder: int) -> None:
        """Note that a router no longer uses an adapter. If it has no name and no other user, the workers drop it."""
        if adapter not in self._entries:
            return
        holders = self._entries[adapter].holders
        holders.discard(holder)
        if holders or any(named == adapter for named, _ in self.names.values()):
            return
        del self._entries[adapter]
        for worker in self._workers:
            worker.send(protocol.DropAdapter(adapter))

    def release_all(self, holder: int) -> None:
        """Release every adapter for a router that has gone."""
        for adapter in list(self._entries):
            self.release(adapter, holder)

    def _load(self, worker: WorkerProcess, adapter: int) -> "asyncio.Future[bytes]":
        """Send an adapter to one worker, and return its future reply."""
        call = next(self._ids)
        return worker.calls.start(call, protocol.LoadAdapter(call, adapter, self._entries[adapter].files))
