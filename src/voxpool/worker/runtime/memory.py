"""How large a step can be, and how much of a GPU's memory it leaves for the KV cache."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from voxpool.checkpoint.config import ModelConfig
from voxpool.config import EngineConfig
from voxpool.errors import ConfigError
from voxpool.worker.devices.base import Device, Memory
from voxpool.worker.model.vae import VAEEncoder
from voxpool.worker.runtime.runner import Runner
from voxpool.worker.scheduler.plan import Capacity

logger = logging.getLogger("voxpool")

GIB = 1 << 30
DRIVER_BYTES = GIB  # PyTorch does not count the driver's context, cuBLAS and the graphs themselves.

_LEAST_STEP_TOKENS = 256

T = TypeVar("T")


@dataclass(frozen=True)
class Budget:
    """What one worker may take of a GPU's memory."""

    memory: Memory
    tensor_bytes: int  # The worker's share, less what the driver takes.
    free_bytes: int  # Of the whole card, before the worker loaded anything.

    @classmethod
    def measure(cls, memory: Memory, config: EngineConfig, workers_on_device: int, is_restart: bool) -> "Budget":
        """Look at the card, and return this worker's share of it."""
        free, total = memory.free_and_total()
        share = memory_share(free, total, config.gpu_memory_utilization, workers_on_device, is_restart)
        return cls(memory, share - DRIVER_BYTES, free)

    def refusal(self, needed_gib: str, config: EngineConfig) -> ConfigError:
        """Return the error for a worker that needs more than this, with the settings that would help."""
        remedies = ["lower num_kvcache_blocks" if config.num_kvcache_blocks else "lower max_model_len"]
        if config.quantization is None:
            remedies.append('use quantization="int8"')
        allowed_gib = (self.tensor_bytes + DRIVER_BYTES) / GIB
        return ConfigError(
            f"This worker needs {needed_gib} GiB of GPU memory. {self.free_bytes / GIB:.1f} GiB are free, of which "
            f"gpu_memory_utilization={config.gpu_memory_utilization} allows it {allowed_gib:.1f}. "
            f"Raise that, or {', or '.join(remedies)}."
        )


def memory_share(free: int, total: int, utilization: float, workers_on_device: int, is_restart: bool) -> int:
    """Return the bytes that one worker may take of a card that other programs may hold a part of."""
    # A worker that is restarted finds the other workers' shares already taken out of what is free.
    free_share = free if is_restart else free / workers_on_device
    return int(min(utilization * total / workers_on_device, free_share))


def step_capacity(config: EngineConfig, model: ModelConfig, device: Device) -> Capacity:
    """Return the largest step that is worth running on the device, within the settings. It has no pages yet."""
    tokens = min(device.step_tokens(config.max_num_seqs), config.max_num_batched_tokens)
    return Capacity(
        slots=config.max_num_seqs,
        pages=0,
        step_rows=min(device.step_rows(model), tokens, config.max_num_seqs),
        step_tokens=tokens,
        adapter_slots=config.lora_config.max_loras if config.lora_config else 0,
    )


def shrinking(capacity: Capacity) -> Iterator[Capacity]:
    """Yield `capacity`, and then ever smaller ones down to a single row.

    Positions are given up first, since having fewer of them only spreads a prefill over more steps.
    """
    while True:
        yield capacity
        tokens = min(capacity.step_tokens, max(_LEAST_STEP_TOKENS, capacity.step_tokens // 2))
        if tokens == capacity.step_tokens or capacity.step_rows > tokens // 8:
            if capacity.step_rows == 1:
                return
            capacity = replace(capacity, slots=capacity.slots // 2, step_rows=capacity.step_rows // 2)
        capacity = replace(capacity, step_tokens=tokens)


def largest_that_fits(
    wanted: Capacity, budget: int, build: Callable[[Capacity], tuple[T, int]]
) -> tuple[T, Capacity, int]:
    """Build at ever smaller capacities until the result fits in `budget` bytes, or the smallest is reached.

    `build` returns what it built and the bytes that it needs. This returns what was built, its capacity and those
    bytes, which for the smallest may be over the budget.
    """
    *larger, smallest = shrinking(wanted)
    for capacity in larger:
        try:
            built, needed = build(capacity)
            if needed <= budget:
                break
            del built
        except torch.OutOfMemoryError:
            pass
        gc.collect()  # A runner and its stages refer to each other.
    else:
        capacity = smallest
        built, needed = build(capacity)
    if capacity != wanted and needed <= budget:
        logger.warning(
            f"To fit in {(budget + DRIVER_BYTES) / GIB:.1f} GiB, this worker has {capacity.slots} slots in place of "
            f"{wanted.slots}, and its steps hold {capacity.step_rows} sequences and {capacity.step_tokens} positions "
            f"in place of {wanted.step_rows} and {wanted.step_tokens}."
        )
    return built, capacity, needed


def measure_working_memory(runner: Runner, encoder: VAEEncoder, memory: Memory) -> int:
    """Run the largest step and encode a clip, and return the bytes that the worker needs besides the KV cache."""
    memory.release_unused()
    resident = memory.reserved()
    for stage, arguments in runner.rehearsals():
        with stage.fork():  # PyTorch keeps each stream's memory apart, as the graphs' pools do.
            stage.function(*arguments)
        stage.join()
    step = memory.reserved() - resident
    memory.release_unused()
    encoder(torch.zeros(encoder.window))
    clip = memory.reserved() - resident
    memory.release_unused()
    # A step counts twice, because the graphs' pools and the steps that run without a graph share no memory.
    return resident + 2 * step + clip
