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

from voxpool import protocol
from voxpool.checkpoint.weights import read_tensors
from voxpool.config import EngineConfig
from voxpool.errors import CheckpointError, VoxpoolError
from voxpool.model.lora import Adapter
from voxpool.runtime.runner import STEPS_IN_FLIGHT, LaunchedStep
from voxpool.runtime.startup import Loaded
from voxpool.scheduler.scheduler import Scheduler

_HEARTBEAT_SECONDS = 0.5
_LAUNCH_MARGIN_SECONDS = 0.004  # to plan and launch the largest step


def _use_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())


class Worker:
    def __init__(self, socket: "zmq.Socket[bytes]", loaded: Loaded, config: EngineConfig) -> None:
        self._socket, self._config, self._runner, self._encoder = socket, config, loaded.runner, loaded.encoder
        self._scheduler = Scheduler(loaded.runner.model.config, loaded.capacity, config.enable_prefix_caching)
        self._in_flight: deque[LaunchedStep] = deque()
        self._adapters: dict[int, Adapter] = {}
        self._dropped_adapters: set[int] = set()
        # Clips and adapters are prepared on another thread and CUDA stream, so that running streams don't wait.
        self._side_thread = ThreadPoolExecutor(1, initializer=_use_own_stream, initargs=(loaded.encoder.device,))
        self._side_jobs: deque[tuple[int, Future[bytes]]] = deque()
        self._step_began = self._step_seconds = self._last_sent = 0.0
        self._sent_load = protocol.Load()
        gc.freeze()  # a full collection over torch's modules would stall every stream

    def run(self) -> None:
        while True:
            self._take_commands()
            self._answer_side_jobs()
            launched = self._launch_step()
            if not self._in_flight:
                self._idle()
            elif len(self._in_flight) == STEPS_IN_FLIGHT or self._in_flight[0].is_done():
                self._deliver_step()
                self._wait_for_late_arrivals()
            elif not launched:
                self._deliver_step()

    def _take_commands(self) -> None:
        while self._socket.poll(0):
            match command := protocol.decode_command(self._socket.recv()):
                case protocol.Submit():
                    self._scheduler.add(command, time.monotonic())
                case protocol.Credit():
                    self._scheduler.grant(command.id, command.credit, time.monotonic())
                case protocol.Cancel():
                    self._scheduler.cancel(command.id)
                case protocol.EncodeAudio():
                    self._start_side_job(command.id, self._encode_audio, command)
                case protocol.LoadAdapter():
                    self._start_side_job(command.id, self._load_adapter, command)
                case protocol.DropAdapter():
                    self._dropped_adapters.add(command.adapter)
        if self._dropped_adapters and not self._side_jobs:
            for adapter in self._dropped_adapters - self._scheduler.adapters_in_use():
                self._adapters.pop(adapter, None)
                self._dropped_adapters.remove(adapter)

    def _launch_step(self) -> bool:
        if (plan := self._scheduler.plan()) is None:
            return False
        for adapter, slot in plan.adapter_loads:
            self._adapters[adapter].copy_to(slot)
        if not self._in_flight:
            self._step_began = time.monotonic()
        self._in_flight.append(self._runner.launch(plan))
        return True

    def _deliver_step(self) -> None:
        step = self._in_flight.popleft()
        result, audio = step.wait()
        now = time.monotonic()
        self._step_began, self._step_seconds = now, now - self._step_began
        outcomes = self._scheduler.finish(step.plan, result, now)
        message, kept = protocol.Step(self._load()), []
        for row, (chunk, outcome) in enumerate(zip(step.plan.rows, outcomes, strict=True)):
            if outcome is not None:
                kept.append(row)
                message.ids.append(chunk.sequence_id)
                message.outcomes.append(outcome)
                message.patches.append(result.patches[row])
        self._send_step(message, audio[kept].data)

    def _wait_for_late_arrivals(self) -> None:
        """Plan the next step as late as keeps the device busy: whoever misses it waits a whole step longer."""
        until = self._step_began + 0.75 * self._step_seconds - _LAUNCH_MARGIN_SECONDS
        while self._in_flight and time.monotonic() < until and not self._in_flight[0].is_done():
            self._socket.poll(1)
            self._take_commands()

    def _idle(self) -> None:
        load = self._load()
        if load != self._sent_load or time.monotonic() - self._last_sent >= _HEARTBEAT_SECONDS:
            self._send_step(protocol.Step(load), b"")
        self._socket.poll(2 if self._side_jobs else math.ceil(1000 * _HEARTBEAT_SECONDS))

    def _load(self) -> protocol.Load:
        load = self._scheduler.load()
        load.prompt_cache_hits = self._runner.stager.cache_hits
        return load

    def _send_step(self, step: protocol.Step, audio: bytes | memoryview) -> None:
        self._socket.send_multipart([protocol.encode(step), audio], copy=False)
        self._sent_load, self._last_sent = step.load, time.monotonic()

    def _start_side_job(self, call_id: int, job: Callable[..., bytes], command: protocol.Command) -> None:
        def run() -> bytes:
            with torch.inference_mode():
                return job(command)

        self._side_jobs.append((call_id, self._side_thread.submit(run)))

    def _answer_side_jobs(self) -> None:
        while self._side_jobs and self._side_jobs[0][1].done():
            call_id, job = self._side_jobs.popleft()
            result: bytes | protocol.ErrorReport
            try:
                result = job.result()
            except VoxpoolError as error:  # any other may have broken the CUDA context, and ends this worker
                result = protocol.ErrorReport.of(error)
            self._socket.send(protocol.encode(protocol.Reply(call_id, result)))

    def _encode_audio(self, command: protocol.EncodeAudio) -> bytes:
        samples = torch.from_numpy(np.frombuffer(command.samples, np.float32).copy())
        return self._encoder(samples).cpu().numpy().tobytes()

    def _load_adapter(self, command: protocol.LoadAdapter) -> bytes:
        assert self._config.lora_config is not None
        tensors = read_tensors(Path(command.file_name), command.weights)
        sites, max_rank = self._runner.model.adapter_sites, self._config.lora_config.max_lora_rank
        try:
            self._adapters[command.adapter] = Adapter(tensors, command.alpha, sites, max_rank)
        except RuntimeError as error:  # this touches only host memory, and every worker has the same file
            raise CheckpointError(f"its tensors cannot be read: {error}") from None
        return b""
