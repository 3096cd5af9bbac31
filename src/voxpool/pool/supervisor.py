"""Keeping the workers alive, and telling every router what they must agree on: the workers and the adapters."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path

from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import vae_file, weight_files
from voxpool.config import EngineConfig
from voxpool.errors import ConfigError, InvalidRequestError, VoxpoolError, WorkerDiedError
from voxpool.messages import protocol
from voxpool.messages.counters import SharedCounters
from voxpool.pool.adapters import AdapterRegistry
from voxpool.pool.download import download_model
from voxpool.pool.worker_process import WorkerProcess

logger = logging.getLogger("voxpool")

_STOPPED = "The engine was stopped."


class Supervisor:
    """Owns the worker processes. It is made and used inside one running event loop, and starts them at once."""

    def __init__(self, source: Path | str, config: EngineConfig, devices: list[str], num_routers: int = 1) -> None:
        """`source` is the model's folder, or its id on the hub."""
        self.config = config
        self.counters = SharedCounters(len(devices), num_routers)
        self.folder: Path | None = None
        self._failure: Exception | None = None
        self._max_positions = 0
        self._workers = [
            WorkerProcess(self, index, device, devices.count(device)) for index, device in enumerate(devices)
        ]
        self._routers: dict[int, Callable[[protocol.Roster | protocol.Reply], None]] = {}  # By serial number.
        self._adapters = AdapterRegistry(self._workers, self.publish)
        self._adding_adapter = asyncio.Lock()
        self._changed = asyncio.Event()
        self._show_stage: Callable[[str], None] = _log_stage
        self._tasks: set[asyncio.Future[None]] = set()
        self._spawn(self._start(source))

    def attach(self, serial: int, send: Callable[[protocol.Roster | protocol.Reply], None]) -> None:
        """Begin to send the roster to a router, through `send`."""
        self._routers[serial] = send
        self.publish()

    def detach(self, serial: int) -> None:
        """Forget a router that has gone."""
        self._routers.pop(serial, None)
        self._adapters.release_all(serial)

    def on_router_message(self, serial: int, message: protocol.Message) -> None:
        """Handle what a router asks about adapters."""
        if isinstance(message, protocol.DropAdapter):
            self._adapters.release(message.adapter, serial)
        elif isinstance(message, protocol.AddAdapter | protocol.RemoveAdapter):
            self._spawn(self._change_adapters(serial, message))

    async def wait_for_ready(self) -> None:
        """Wait until every worker has started once, or raise the reason why the pool has ended."""
        await self._wait_until(lambda: all(worker.state != "starting" for worker in self._workers))

    def cancel(self) -> None:
        """End the pool, without waiting for its processes to go."""
        self._fail(WorkerDiedError(_STOPPED))

    async def stop(self) -> None:
        """End the pool, and wait until its processes have gone."""
        self.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def publish(self) -> None:
        """Send every router the roster as it is now. Each then holds every named adapter until it releases that."""
        self.counters.roster_version[0] += 1
        roster = protocol.Roster(
            version=self.counters.roster_version[0],
            folder=os.fsencode(self.folder or ""),
            workers=[worker.info() for worker in self._workers],
            max_positions=self._max_positions,
            adapters=dict(self._adapters.names),
            failure=protocol.ErrorReport.of(self._failure) if self._failure else None,
        )
        self._adapters.hold_named(self._routers)
        for send in self._routers.values():
            send(roster)
        self._changed.set()

    def on_stage(self, stage: str) -> None:
        """Show how far a worker's first start has come."""
        self._show_stage(stage)

    def on_loaded(self, worker: WorkerProcess, max_positions: int) -> None:
        """Begin to give a worker that has loaded the model its adapters. It is marked as ready afterwards."""
        self._max_positions = max_positions
        worker.preparing = self._spawn(self._prepare(worker))

    def on_death(self, cause: str, verdict: str | None) -> None:
        """Tell the routers that a worker has died, or end the pool if it was the last."""
        if all(worker.state == "failed" for worker in self._workers):
            self._fail(WorkerDiedError(f"No worker is left. {cause} {verdict}"))
        else:
            self.publish()

    async def _start(self, source: Path | str) -> None:
        """Get the model's files, check them, start every worker, and wait until they are ready."""
        if isinstance(source, str):
            folder = await download_model(source, self.config.revision)
        elif self.config.revision:
            raise ConfigError(f"revision is for a model on the hub, but {source} is a folder.")
        else:
            folder = source
        # Each of these raises for a missing or bad file, which is then reported before any process starts.
        ModelConfig.read(folder)
        weight_files(folder)
        vae_file(folder)
        self.folder = folder
        with _progress() as self._show_stage:
            for worker in self._workers:
                self._spawn(self._keep_running(worker))
            await self.wait_for_ready()

    async def _keep_running(self, worker: WorkerProcess) -> None:
        """Keep one worker running until it has failed too often. Cancelling this ends the whole pool."""
        try:
            await worker.keep_running()
        except asyncio.CancelledError:  # This also happens when the loop closes without `stop`.
            self._fail(WorkerDiedError(_STOPPED))
        finally:
            self.counters.publish(worker.index, protocol.Load())

    async def _prepare(self, worker: WorkerProcess) -> None:
        """Give a new process its adapters, and only then let the routers send it sequences."""
        await self._adapters.load_all(worker)
        worker.state = "ready"
        self.publish()

    async def _change_adapters(self, serial: int, request: protocol.AddAdapter | protocol.RemoveAdapter) -> None:
        """Add or remove an adapter, and send the router that asked the result or the error."""
        result: bytes | protocol.ErrorReport = b""
        try:
            if isinstance(request, protocol.RemoveAdapter):
                self._adapters.remove(request.name)
            elif self.config.lora_config is None:
                raise InvalidRequestError("LoRA is not enabled: start the engine with a lora_config.")
            else:
                async with self._adding_adapter:
                    await self._wait_until(lambda: any(worker.state == "ready" for worker in self._workers))
                    await self._adapters.add(request.name, request.files, request.version)
        except VoxpoolError as error:
            result = protocol.ErrorReport.of(error)
        if serial in self._routers:
            self._routers[serial](protocol.Reply(request.call, result))

    def _spawn(self, work: Coroutine[None, None, None]) -> "asyncio.Future[None]":
        """Start a task that ends with the pool, and that ends the pool if it fails."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Future[None]") -> None:
        """Forget a task, and end the pool if it failed."""
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, VoxpoolError):
            self._fail(error)
        elif error:
            logger.error("The pool failed.", exc_info=error)
            self._fail(WorkerDiedError(f"The pool failed: {error!r}"))

    def _fail(self, error: Exception) -> None:
        """End the whole pool for good. Only the first error counts."""
        if self._failure:
            return
        self._failure = error
        for worker in self._workers:
            worker.mark_down("failed" if worker.state == "failed" else "stopped", str(error))
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        self.publish()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the roster, or raise the pool's failure."""
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise type(self._failure)(str(self._failure))


def _log_stage(stage: str) -> None:
    """Write a stage of the start to the log."""
    logger.info("%s", stage)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows the stages of a start: on a terminal in a line that disappears, or else in the log."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield _log_stage
        return
    from rich.console import Console

    with Console(stderr=True).status("Starting") as status:
        yield status.update
