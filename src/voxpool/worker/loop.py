"""The worker's main loop: take commands, plan a step, launch it, and send the step before it."""

import gc
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import zmq

from voxpool.config import EngineConfig
from voxpool.errors import CheckpointError, VoxpoolError
from voxpool.messages import protocol
from voxpool.system.children import HEARTBEAT
from voxpool.worker.model.lora import Adapter
from voxpool.worker.model.weights import read_tensors
from voxpool.worker.routers import Routers
from voxpool.worker.runtime.runner import STEPS_IN_FLIGHT, LaunchedStep
from voxpool.worker.runtime.startup import Loaded
from voxpool.worker.scheduler.scheduler import Scheduler

_HEARTBEAT_SECONDS = 0.5
_LAUNCH_MARGIN_SECONDS = 0.004  # The time that it takes to plan and launch the largest step.
_SIDE_JOB_POLL_MS = 2


class Worker:
    """Runs the model for all the routers, with the next step launched while the last one is still on the device."""

    def __init__(
        self,
        supervisor: "zmq.Socket[bytes]",
        routers: Routers,
        publish: Callable[[protocol.Load], None],
        loaded: Loaded,
        config: EngineConfig,
    ) -> None:
        self._supervisor = supervisor
        self._routers = routers
        self._publish = publish
        self._config = config
        self._runner = loaded.runner
        self._encoder = loaded.encoder
        model = loaded.runner.model.config
        self._scheduler = Scheduler(model, loaded.capacity, config.enable_prefix_caching, config.max_wait or 0.0)
        self._poller = zmq.Poller()
        for socket in (supervisor, routers.socket):
            self._poller.register(socket, zmq.POLLIN)
        self._in_flight: deque[LaunchedStep] = deque()
        self._adapters: dict[int, Adapter] = {}
        self._adapter_errors: dict[int, str] = {}  # Why each adapter that could not be loaded was refused.
        self._dropped_adapters: set[int] = set()  # These are freed once no sequence uses them.
        # Clips and adapters are prepared on another thread, with its own queue on the device, so that no stream waits.
        self._side_thread = ThreadPoolExecutor(1, initializer=loaded.device.activate)
        self._side_jobs: deque[tuple[protocol.EncodeAudio | protocol.LoadAdapter, Future[bytes]]] = deque()
        self._step_began = 0.0
        self._step_seconds = 0.0
        self._last_heartbeat = 0.0
        self._publish_load()
        gc.freeze()  # A full collection over torch's modules would stall every stream.

    def run(self) -> None:
        """Serve until the process is killed."""
        while True:
            self._take_messages(0)
            self._answer_side_jobs()
            if time.monotonic() - self._last_heartbeat >= _HEARTBEAT_SECONDS:
                self._heartbeat()
            launched = self._launch_step()
            if not self._in_flight:
                self._publish_load()
                self._poller.poll(_SIDE_JOB_POLL_MS if self._side_jobs else math.ceil(1000 * _HEARTBEAT_SECONDS))
            elif len(self._in_flight) == STEPS_IN_FLIGHT or self._in_flight[0].is_done():
                self._deliver_step()
                self._wait_for_late_arrivals()
            elif not launched:
                self._deliver_step()

    def _take_messages(self, wait_ms: int) -> None:
        """Handle the messages that have come or come within `wait_ms`, and free the adapters that nothing uses."""
        for socket, _ in self._poller.poll(wait_ms):
            if socket is self._supervisor:
                self._on_supervisor_message(protocol.decode_from_parent(socket.recv()))
            else:
                for command in self._routers.commands():
                    self._on_command(command)
        if self._dropped_adapters and not self._side_jobs:
            for adapter in self._dropped_adapters - self._scheduler.adapters_in_use():
                self._adapters.pop(adapter, None)
                self._adapter_errors.pop(adapter, None)
                self._dropped_adapters.remove(adapter)

    def _on_command(self, command: protocol.Command) -> None:
        """Carry out one command of a router."""
        match command:
            case protocol.Submit() if command.adapter is None or command.adapter in self._adapters:
                self._scheduler.add(command, time.monotonic())
            case protocol.Submit(adapter=int(adapter)):
                cause = self._adapter_errors.get(adapter, "it has been removed.")
                self._routers.reject(command.id, f"A restarted worker could not load this request's adapter: {cause}")
            case protocol.Credit():
                self._scheduler.grant(command.id, command.credit, time.monotonic(), command.lead_seconds)
            case protocol.Cancel():
                self._scheduler.cancel(command.id)
                for asked, job in self._side_jobs:
                    if asked.call == command.id:
                        job.cancel()
            case protocol.EncodeAudio():
                self._start_side_job(self._encode_audio, command)

    def _on_supervisor_message(self, message: protocol.Message) -> None:
        """Begin to load an adapter, or mark one to be freed once no sequence uses it."""
        if isinstance(message, protocol.LoadAdapter):
            self._start_side_job(self._load_adapter, message)
        elif isinstance(message, protocol.DropAdapter):
            self._dropped_adapters.add(message.adapter)

    def _heartbeat(self) -> None:
        """Send the supervisor a sign of life, and cancel the sequences of routers that have gone."""
        self._last_heartbeat = time.monotonic()
        self._supervisor.send(HEARTBEAT)
        for sequence_id in self._routers.abandoned(self._scheduler.sequence_ids()):
            self._scheduler.cancel(sequence_id)

    def _launch_step(self) -> bool:
        """Plan a step and start it on the device. Return False if there is nothing to run."""
        plan = self._scheduler.plan()
        if plan is None:
            return False
        admitted = [chunk.sequence_id for chunk in plan.chunks if chunk.pages]
        if admitted:
            self._routers.send_admitted(admitted)
        for adapter, slot in plan.adapter_loads:
            self._adapters[adapter].copy_to(slot)
        if not self._in_flight:
            self._step_began = time.monotonic()
        self._in_flight.append(self._runner.launch(plan))
        return True

    def _deliver_step(self) -> None:
        """Wait for the oldest step that is in flight, tell the scheduler, and send its patches to the routers."""
        step = self._in_flight.popleft()
        result, audio = step.wait()
        now = time.monotonic()
        self._step_seconds = now - self._step_began
        self._step_began = now
        outcomes = self._scheduler.finish(step.plan, result, now)
        self._publish_load()
        self._routers.send_step([chunk.sequence_id for chunk in step.plan.rows], outcomes, result, audio)

    def _wait_for_late_arrivals(self) -> None:
        """Take commands for as long as the device stays busy, since a request that misses a step waits a whole one."""
        until = self._step_began + 0.75 * self._step_seconds - _LAUNCH_MARGIN_SECONDS
        while self._in_flight and time.monotonic() < until and not self._in_flight[0].is_done():
            self._take_messages(1)

    def _publish_load(self) -> None:
        """Write this worker's load into the shared counters."""
        load = self._scheduler.load()
        load.prompt_cache_hits = self._runner.stager.cache_hits
        self._publish(load)

    def _start_side_job(self, job: Callable[..., bytes], asked: protocol.EncodeAudio | protocol.LoadAdapter) -> None:
        """Queue `job(asked)` for the side thread."""

        def run() -> bytes:
            with torch.inference_mode():
                return job(asked)

        self._side_jobs.append((asked, self._side_thread.submit(run)))

    def _answer_side_jobs(self) -> None:
        """Reply for the side jobs that have finished, in the order in which they came.

        An error that is not a `VoxpoolError` is raised, and ends the worker.
        """
        while self._side_jobs and self._side_jobs[0][1].done():
            asked, job = self._side_jobs.popleft()
            try:
                reply = protocol.Reply(asked.call, b"" if job.cancelled() else job.result())
            except VoxpoolError as error:  # Any other error may have broken the device's state, and ends this worker.
                if isinstance(asked, protocol.LoadAdapter):
                    self._adapter_errors[asked.adapter] = str(error)
                reply = protocol.Reply(asked.call, protocol.ErrorReport.of(error))
            if isinstance(asked, protocol.LoadAdapter):
                self._supervisor.send(protocol.encode(reply))
            else:
                self._routers.reply(reply)

    def _encode_audio(self, command: protocol.EncodeAudio) -> bytes:
        """Return a clip's latents."""
        samples = torch.from_numpy(np.frombuffer(command.samples, np.float32).copy())
        return self._encoder(samples).cpu().numpy().tobytes()

    def _load_adapter(self, command: protocol.LoadAdapter) -> bytes:
        """Check an adapter against the model, and keep it in host memory until a step needs it."""
        assert self._config.lora_config is not None
        tensors = read_tensors(Path(command.files.file_name), command.files.weights)
        sites = self._runner.model.adapter_sites
        max_rank = self._config.lora_config.max_lora_rank
        try:
            self._adapters[command.adapter] = Adapter(tensors, command.files.alpha, sites, max_rank)
        except RuntimeError as error:  # Only host memory was touched, so the file is at fault and the worker is sound.
            raise CheckpointError(f"its tensors cannot be read: {error}") from None
        return b""
