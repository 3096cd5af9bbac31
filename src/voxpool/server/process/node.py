"""Several front ends on one port, as one server. This process supervises them and the workers, and serves nothing."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
from typing import Any

import msgspec

from voxpool.checkpoint.files import local_folder
from voxpool.errors import WorkerDiedError
from voxpool.messages import protocol
from voxpool.pool.restarts import RestartedProcess
from voxpool.pool.supervisor import Supervisor
from voxpool.server.accounts.keyring import Keyring
from voxpool.server.process.totals import Counts, add_counts, decode_counts, encode_counts, without_gauges
from voxpool.server.service import read_default_lexicon
from voxpool.server.settings import Settings
from voxpool.speech.voices import make_room_for_adapters
from voxpool.system.signals import call_on_stop_signal

logger = logging.getLogger("voxpool")

_FROZEN_SECONDS = 30.0
_METRICS_WAIT_SECONDS = 2.0  # After this, a scrape makes do with a front end's earlier counts.
_METRICS_SAVE_SECONDS = 5.0  # A front end that is killed loses what it has counted in at most this time.


class FrontEndLaunch(msgspec.Struct):
    """What a front end is told when it is started."""

    index: int
    serial: int
    run_id: str
    settings: dict[str, Any]
    counters: protocol.CountersHandle
    listener: int  # The descriptor of the HTTP socket.
    # With these, a front end can be replaced while a mistake in one of the two files is being mended.
    last_good_keys: bytes | None
    lexicon: dict[str, str] | None


class Node:
    """Runs the front ends and the workers.

    All front ends accept from one socket, so the least busy takes the most, and one that dies leaves no queue behind.
    """

    def __init__(self, settings: Settings, devices: list[str], num_front_ends: int, listener: socket.socket) -> None:
        config = make_room_for_adapters(settings.engine_config())
        source = local_folder(config.model) or str(config.model)
        self.settings = settings
        self._keys = Keyring(settings.api_key, settings.keys_file)
        self._lexicon = read_default_lexicon(settings)
        self.supervisor = Supervisor(source, config, devices, num_front_ends)
        self.num_stop_signals = 0
        self._listener = listener
        self._run_id = secrets.token_hex(8)
        self._serials = itertools.count(1)
        self._front_ends = [_FrontEnd(self, index) for index in range(num_front_ends)]

    async def run(self) -> None:
        """Serve until a signal has drained every front end. If the server cannot go on, raise the reason."""
        call_on_stop_signal(self._drain)
        serving = [asyncio.create_task(front_end.keep_running()) for front_end in self._front_ends]
        chores = [
            asyncio.create_task(self._announce_ready()),
            asyncio.create_task(self._save_metrics()),
            asyncio.create_task(self._keys.follow_file()),
        ]
        try:
            for task in asyncio.as_completed([*serving, *chores]):
                await task
                if all(front_end.done() for front_end in serving):
                    break
        finally:
            for task in (*serving, *chores):
                task.cancel()
            await asyncio.gather(*serving, *chores, self.supervisor.stop(), return_exceptions=True)

    def new_launch(self, index: int) -> FrontEndLaunch:
        """Return what the next process of one front end must be told."""
        return FrontEndLaunch(
            index=index,
            serial=next(self._serials),
            run_id=self._run_id,
            settings=self.settings.model_dump(mode="json"),
            counters=self.supervisor.counters.handle,
            listener=self._listener.fileno(),
            last_good_keys=self._keys.last_good,
            lexicon=None if self._lexicon is None else self._lexicon.entries,
        )

    async def total_metrics(self) -> Counts:
        """Return the sum of the metrics of all front ends, also of those that have died."""
        await self._fetch_metrics()
        return add_counts(front_end.metrics() for front_end in self._front_ends)

    async def _fetch_metrics(self) -> None:
        """Ask every front end for its metrics."""
        await asyncio.gather(*(front_end.fetch_metrics() for front_end in self._front_ends))

    async def _save_metrics(self) -> None:
        """Fetch the metrics now and then, so that a front end that dies between two scrapes loses little."""
        while True:
            await asyncio.sleep(_METRICS_SAVE_SECONDS)
            await self._fetch_metrics()

    async def _announce_ready(self) -> None:
        """Log that the workers have started, or raise the reason why they could not."""
        await self.supervisor.wait_for_ready()
        if not self.num_stop_signals:
            logger.info("Ready to speak, with %d front ends", len(self._front_ends))

    def _drain(self) -> None:
        """Pass a stop signal on to every front end."""
        self.num_stop_signals += 1
        for front_end in self._front_ends:
            if front_end.is_attached:
                front_end.send(protocol.Drain())


class _FrontEnd(RestartedProcess):
    """One of the server's front ends, through all the processes that it has in turn."""

    def __init__(self, node: Node, index: int) -> None:
        super().__init__()
        self.is_attached = False  # True while its process can be sent messages.
        self._node = node
        self._index = index
        self._serial = 0
        self._has_served = False
        self._call_ids = itertools.count()
        self._metrics: Counts = {}
        self._metrics_of_the_dead: Counts = {}
        self._scrapes: set[asyncio.Task[None]] = set()

    @property
    def name(self) -> str:
        """How the log begins a sentence about it."""
        return f"Front end {self._index}"

    def metrics(self) -> Counts:
        """Return what its processes had counted when they were last asked."""
        return add_counts([self._metrics_of_the_dead, self._metrics])

    async def fetch_metrics(self) -> None:
        """Ask the running process for its metrics. If it is frozen or dies, the last ones stand."""
        if self.is_attached:
            call = next(self._call_ids)
            with contextlib.suppress(asyncio.TimeoutError, WorkerDiedError):
                reply = await asyncio.wait_for(self.calls.start(call, protocol.GetMetrics(call)), _METRICS_WAIT_SECONDS)
                if self.is_attached:
                    self._metrics = decode_counts(reply)

    async def run_once(self) -> Exception:
        """Run one process, and return why it ended. While the server is stopping, none is started."""
        self._has_served = False
        if self._node.num_stop_signals:
            return WorkerDiedError("the server is stopping")
        launch = self._node.new_launch(self._index)
        self._serial = launch.serial
        descriptors = (launch.listener, *launch.counters.memory.descriptors)
        try:
            return await self._run_module("voxpool.server.process.frontend", launch, descriptors)
        finally:
            self._detach()

    def on_message(self, message: protocol.Message) -> None:
        """Attach a process that has joined, answer its scrape, or pass its message on to the workers' supervisor."""
        if isinstance(message, protocol.Joined):
            self._attach()
        elif isinstance(message, protocol.GetMetrics):
            scrape = asyncio.create_task(self._answer_scrape(message.call))
            self._scrapes.add(scrape)
            scrape.add_done_callback(self._scrapes.discard)
        else:
            self._node.supervisor.on_router_message(self._serial, message)

    def wants_restart(self, error: Exception) -> bool:
        """True unless the server is stopping. An error that is no death, as of the model's files, is raised."""
        if not isinstance(error, WorkerDiedError):
            raise error
        return not self._node.num_stop_signals

    def was_healthy(self) -> bool:
        """True if the process that just ended had joined."""
        return self._has_served

    def on_death(self, cause: str, verdict: str | None) -> None:
        """End the server, by raising, if this front end will not be restarted."""
        if verdict:
            raise WorkerDiedError(f"{cause} {verdict}")

    def _attach(self) -> None:
        """Connect a process that has just joined to the workers, watch its heartbeat, and pass on any stop signal."""
        self.is_attached = True
        self._has_served = True
        self._set_timeout(self._node.settings.worker_timeout or _FROZEN_SECONDS)
        self._node.supervisor.attach(self._serial, self.send)
        for _ in range(self._node.num_stop_signals):
            self.send(protocol.Drain())

    def _detach(self) -> None:
        """Free all that a process held, now that it has ended, and keep what it had counted."""
        self.is_attached = False
        self.calls.fail(WorkerDiedError("The front end has ended."))
        for scrape in self._scrapes:
            scrape.cancel()
        self._node.supervisor.detach(self._serial)
        self._node.supervisor.counters.clear_router(self._index)
        self._metrics_of_the_dead = without_gauges(self.metrics())
        self._metrics = {}

    async def _answer_scrape(self, call: int) -> None:
        """Send the process the whole server's metrics."""
        self.send(protocol.Reply(call, encode_counts(await self._node.total_metrics())))
