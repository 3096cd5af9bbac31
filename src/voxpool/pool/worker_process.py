"""The supervisor's side of one worker: its process, its state and its restarts."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import Protocol

from voxpool.config import EngineConfig, home
from voxpool.errors import WorkerDiedError
from voxpool.messages import protocol
from voxpool.messages.counters import SharedCounters
from voxpool.pool.restarts import RestartedProcess
from voxpool.system import sockets

logger = logging.getLogger("voxpool")

_HEALTHY_SECONDS = 60.0
_GPU_TIMEOUT_SECONDS = 30.0
_CPU_TIMEOUT_SECONDS = 120.0


def worker_environment() -> dict[str, str]:
    """Return the environment of a process that runs the model. What the user has set wins."""
    kernels = str(home() / "kernels")
    return {
        "TRITON_CACHE_DIR": kernels,
        "CUDA_CACHE_PATH": kernels,
        "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin make a CPU worker ten times slower beside other work.
        **os.environ,
    }


class Pool(Protocol):
    """What a `WorkerProcess` needs of its supervisor."""

    config: EngineConfig
    counters: SharedCounters
    folder: Path | None

    def publish(self) -> None:
        """Tell the routers that something has changed."""

    def on_stage(self, stage: str) -> None:
        """Show how far a worker's first start has come."""

    def on_loaded(self, worker: "WorkerProcess", max_positions: int) -> None:
        """Begin to give a worker that has loaded the model its adapters. It is marked as ready afterwards."""

    def on_death(self, cause: str, verdict: str | None) -> None:
        """Tell the routers that a worker has died, or end the pool if it was the last."""


class WorkerProcess(RestartedProcess):
    """One of the pool's workers, through all the processes that it has in turn."""

    def __init__(self, pool: Pool, index: int, device: str, workers_on_device: int) -> None:
        super().__init__()
        self.index = index
        self.device = device
        self.state: protocol.WorkerState = "starting"
        self.preparing: asyncio.Future[None] | None = None  # The task that gives a new process its adapters.
        self._pool = pool
        self._workers_on_device = workers_on_device
        self._address = ""
        self._last_death = ""
        self._started_at = 0.0

    @property
    def name(self) -> str:
        """What messages call this worker."""
        return f"The worker on {self.device}"

    def info(self) -> protocol.WorkerInfo:
        """Return its entry in the roster."""
        address = self._address if self.state == "ready" else ""
        return protocol.WorkerInfo(self.pid, self.device, self.state, self.restarts, address, self._last_death)

    async def run_once(self) -> Exception:
        """Start a process, wait until it has ended, and return the reason."""
        self._started_at = time.monotonic()
        counters = self._pool.counters.handle
        with sockets.reserve() as reservation:
            launch = protocol.WorkerLaunch(
                index=self.index,
                folder=str(self._pool.folder),
                device=self.device,
                workers_on_device=self._workers_on_device,
                config=self._pool.config.model_dump_json(exclude={"model", "voices_dir"}),
                counters=counters,
                reservation=reservation,
                is_restart=self.restarts > 0,
            )
            descriptors = (*reservation.descriptors, *counters.memory.descriptors)
            asyncio.get_running_loop().call_soon(self._pool.publish)  # By then the process has its id.
            return await self._run_module("voxpool.worker", launch, descriptors, worker_environment())

    def on_message(self, message: protocol.Message) -> None:
        """Pass on a stage of the first start, or take note that the model has loaded."""
        if isinstance(message, protocol.Starting) and self.state == "starting":
            self._pool.on_stage(message.stage)
        elif isinstance(message, protocol.Ready) and self.state in ("starting", "restarting"):
            self._on_loaded(message)

    def wants_restart(self, error: Exception) -> bool:
        """True, unless the worker's first start failed. Then this raises the cause, which ends the pool."""
        if self.state != "starting":
            return True
        if isinstance(error, WorkerDiedError):
            raise WorkerDiedError(f"{self.name} did not start: {error}.")
        raise error

    def was_healthy(self) -> bool:
        """True if the process had finished a sequence, or was ready and had run for a minute."""
        has_lasted = self.state == "ready" and time.monotonic() - self._started_at > _HEALTHY_SECONDS
        return has_lasted or self._pool.counters.load(self.index).finished > 0

    def on_death(self, cause: str, verdict: str | None) -> None:
        """Mark the worker as restarting, or with a `verdict` as failed for good, and tell the pool."""
        self.mark_down("failed" if verdict else "restarting", cause)
        self._pool.on_death(cause, verdict)

    def mark_down(self, state: protocol.WorkerState, cause: str) -> None:
        """Set the worker's state, clear its load, and fail whatever waits for it. This does not end its process."""
        if self.preparing:
            self.preparing.cancel()
        self.calls.fail(WorkerDiedError(cause))
        self.state = state
        self._last_death = cause
        self._pool.counters.publish(self.index, protocol.Load())

    def _on_loaded(self, ready: protocol.Ready) -> None:
        """Note where the new process runs and listens, begin to expect signs of life, and have the pool prepare it."""
        logger.info("Worker %s is ready on %s", self.pid, ready.choice)
        if ready.choice.reasons and self.state == "starting":
            logger.warning("Running on %s", ready.choice)
        self.device = ready.choice.device  # From now on "auto" is settled: a GPU that fails must not become the CPU.
        self._address = ready.address
        default_timeout = _CPU_TIMEOUT_SECONDS if self.device == "cpu" else _GPU_TIMEOUT_SECONDS
        self._set_timeout(self._pool.config.worker_timeout or default_timeout)
        self._pool.on_loaded(self, ready.max_positions)
