"""Loading a model's folder into a runner that will compile, capture and allocate nothing more."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import vae_file, weight_files
from voxpool.config import EngineConfig
from voxpool.errors import CheckpointError
from voxpool.messages.hardware import DeviceChoice
from voxpool.system.machine import release_freed_memory
from voxpool.worker.devices import open_device
from voxpool.worker.devices.base import Device
from voxpool.worker.model.linear import Builder
from voxpool.worker.model.vae import VAEDecoder, VAEEncoder
from voxpool.worker.model.voxcpm import SpeechModel
from voxpool.worker.model.weights import Weights
from voxpool.worker.runtime import trial
from voxpool.worker.runtime.agreement import KernelCheck
from voxpool.worker.runtime.memory import (
    DRIVER_BYTES,
    GIB,
    Budget,
    largest_that_fits,
    measure_working_memory,
    step_capacity,
)
from voxpool.worker.runtime.runner import Runner
from voxpool.worker.runtime.staging import BufferLayout
from voxpool.worker.scheduler.plan import PAGE_SIZE, Capacity

logger = logging.getLogger("voxpool")

_BLOCK_PAGES = 256 // PAGE_SIZE  # The unit of `num_kvcache_blocks`. A sentence in a voice takes about one.
_HOST_CACHE_BYTES = GIB  # The KV cache of a device that shares the host's memory.


@dataclass(frozen=True)
class Loaded:
    """A model that is ready to run steps on its device."""

    device: Device
    runner: Runner
    encoder: VAEEncoder
    capacity: Capacity
    max_positions: int


def load(
    folder: Path,
    config: EngineConfig,
    choice: DeviceChoice,
    workers_on_device: int = 1,
    is_restart: bool = False,
    report: Callable[[str], None] = logger.debug,
) -> Loaded:
    """Load the model in `folder` onto the chosen device. `report` is told each stage as it begins.

    It raises a `ConfigError` if the model does not fit, or the device computes wrongly.
    """
    device = open_device(choice.device)
    device.activate()
    model_config = ModelConfig.read(folder)
    budget = None
    if device.memory is not None:
        budget = Budget.measure(device.memory, config, workers_on_device, is_restart)
    try:
        if not device.was_tested:
            report("Comparing a step with the CPU's")
            _compare_with_cpu(folder, model_config, config, choice, device, budget)
        report("Loading the weights")
        loader = _Loader(folder, model_config, config, choice, device)
        _check_unused(folder, loader.unused)
        return loader.start(budget, report)
    except torch.OutOfMemoryError:
        if budget is None:
            raise
        needed = max(budget.memory.reserved(), sum(file.stat().st_size for file in weight_files(folder)))
        raise budget.refusal(f"more than {needed / GIB:.1f}", config) from None


def _check_unused(folder: Path, names: list[str]) -> None:
    """Raise a `CheckpointError` if the model would speak otherwise with these tensors, which it did not load."""
    for name in names:
        if ".lora_" in name:
            raise CheckpointError(
                f"The weights in {folder} hold an adapter that was not merged into them, such as {name}. "
                "Merge it, or load the base model and register the adapter."
            )
        if ".layers." in name and name.endswith((".weight", ".bias")):
            raise CheckpointError(
                f"The weights in {folder} have {name}, which its config.json does not call for. "
                "Use the config.json that they were trained with."
            )
    if names:
        logger.debug(f"{folder} has {len(names)} tensors that speech does not need, such as {names[0]}.")


def _compare_with_cpu(
    folder: Path,
    model_config: ModelConfig,
    config: EngineConfig,
    choice: DeviceChoice,
    device: Device,
    budget: Budget | None,
) -> None:
    """Raise a `ConfigError` unless a shortened copy of the model takes the same step on the device and on the CPU."""
    shortened = trial.shorten(model_config)
    settings = trial.settings(config)
    unquantized = settings.model_copy(update={"quantization": None})

    def start_on_device() -> Runner:
        return _Loader(folder, shortened, settings, choice, device).start(budget, logger.debug).runner

    on_cpu = _Loader(folder, shortened, unquantized, choice, open_device("cpu")).start(None, logger.debug)
    trial.compare(start_on_device, on_cpu.runner, choice, config)
    del on_cpu
    gc.collect()  # A runner and its stages refer to each other.


class _Loader:
    """Puts a model's weights on a device, and then builds the largest runner that fits beside them."""

    def __init__(
        self, folder: Path, model_config: ModelConfig, config: EngineConfig, choice: DeviceChoice, device: Device
    ) -> None:
        self._config = config
        self._device = device
        self._max_positions = min(config.max_model_len, model_config.lm_config.max_position_embeddings)
        dtype = getattr(torch, choice.dtype)
        ops = device.make_ops(choice.kernels, model_config, config.quantization)
        self._check = KernelCheck(ops, config, dtype, device.torch_device)
        if config.quantization == "fp8" or (config.quantization == "int8" and not ops.has_kernels):
            self._check.check_library()

        vae_weights = Weights([vae_file(folder)], device.torch_device)
        weights = Weights(weight_files(folder), device.torch_device)
        self._decoder = VAEDecoder(vae_weights, model_config, ops, device.decoder_dtype(dtype))
        self._encoder = VAEEncoder(vae_weights.for_device(device.clip_device), model_config)
        builder = Builder(weights, ops, dtype, config.quantization, config.lora_config)
        self._model = SpeechModel(builder, model_config, self._max_positions, config.inference_timesteps, config.flow)
        self.unused = [*weights.unused(), *vae_weights.unused()]

        self._page_bytes = math.prod(self._model.cache_shape(1, PAGE_SIZE)) * dtype.itemsize
        self._longest_pages = math.ceil(self._max_positions / PAGE_SIZE)
        self._asked_pages = (config.num_kvcache_blocks or 0) * _BLOCK_PAGES

    def start(self, budget: Budget | None, report: Callable[[str], None]) -> Loaded:
        """Build the runner, give it its KV cache and capture its graphs."""
        capacity = step_capacity(self._config, self._model.config, self._device)
        if budget is None:
            runner = self._new_runner(capacity)
            pages = max(_HOST_CACHE_BYTES // self._page_bytes, self._longest_pages)
        else:
            report("Compiling kernels" if self._decoder.ops.has_kernels else "Measuring a step's memory")
            runner, pages = self._fit(capacity, budget)
        # Room for every slot at its longest, and as much again for prefixes, is all that can be of use.
        pages = self._asked_pages or min(pages, 2 * runner.capacity.slots * self._longest_pages)
        runner.allocate_cache(pages)

        graphs = self._device.graphs
        if graphs is not None and not self._config.enforce_eager:
            pool = graphs.new_pool()
            for name, stage in runner.stages.items():
                report(f"Capturing {len(stage.variants)} CUDA graphs of the {name}")
                stage.capture(graphs, pool)
        self._device.synchronize()
        release_freed_memory()
        max_positions = min(self._max_positions, pages * PAGE_SIZE)
        return Loaded(self._device, runner, self._encoder, runner.capacity, max_positions)

    def _fit(self, wanted: Capacity, budget: Budget) -> tuple[Runner, int]:
        """Return the largest runner that fits in the budget, and the pages that there is room for.

        It also compiles and checks the kernels. If even the smallest runner is too large, it raises a `ConfigError`.
        """

        def build(capacity: Capacity) -> tuple[Runner, int]:
            # Otherwise its buffers would pin the blocks that loading, or a larger runner, has freed.
            budget.memory.release_unused()
            runner = self._new_runner(capacity)
            self._decoder.ops.compile(lambda: run_all_variants(runner))
            working_bytes = measure_working_memory(runner, self._encoder, budget.memory)
            return runner, working_bytes + self._least_pages(capacity) * self._page_bytes

        runner, capacity, needed = largest_that_fits(wanted, budget.tensor_bytes, build)
        if needed > budget.tensor_bytes:
            raise budget.refusal(f"{(needed + DRIVER_BYTES) / GIB:.1f}", self._config)
        if self._decoder.ops.has_kernels:
            self._check.check_kernels(self._model.config, capacity.step_rows)
            budget.memory.release_unused()
        spare_pages = (budget.tensor_bytes - needed) // self._page_bytes
        return runner, self._least_pages(capacity) + spare_pages

    def _least_pages(self, capacity: Capacity) -> int:
        """Return the pages that the settings ask for, or else enough for the longest sequence and for a usual step."""
        usual_pages = min(self._longest_pages, _BLOCK_PAGES)
        return self._asked_pages or max(self._longest_pages, capacity.step_rows * usual_pages)

    def _new_runner(self, capacity: Capacity) -> Runner:
        """Return a runner of this capacity, which has no KV cache and no graphs yet."""
        # Triton's kernels are compiled for each bucket's shapes, so they keep the buckets even without graphs.
        needs_buckets = not self._config.enforce_eager or self._decoder.ops.has_kernels
        return Runner(
            self._model,
            self._decoder,
            BufferLayout(self._model.config, capacity, self._max_positions),
            self._device,
            bucketed=self._device.graphs is not None and needs_buckets,
            caching=self._config.enable_prefix_caching,
        )


def run_all_variants(runner: Runner) -> None:
    """Run each stage at each of its padded sizes, without graphs."""
    for stage in reversed(runner.stages.values()):  # The decoder's kernels take the longest to compile.
        for arguments in stage.variants:
            stage.function(*arguments)
