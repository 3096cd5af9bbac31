"""From a folder to a runner that will compile, capture and allocate nothing more."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import vae_file, weight_files
from voxpool.checkpoint.weights import Weights
from voxpool.config import EngineConfig
from voxpool.errors import ConfigError
from voxpool.hardware import Backend
from voxpool.model.linear import Builder
from voxpool.model.vae import VAEDecoder, VAEEncoder
from voxpool.model.voxcpm import SpeechModel
from voxpool.ops.reference import Ops
from voxpool.runtime.runner import Runner
from voxpool.runtime.staging import BufferLayout
from voxpool.scheduler.plan import PAGE_SIZE, Capacity

logger = logging.getLogger("voxpool")

_GIB = 1 << 30
_BLOCK_POSITIONS = 256  # what `num_kvcache_blocks` counts in
_CPU_CACHE_BYTES = _GIB
_GPU_STEP_TOKENS, _CPU_STEP_TOKENS, _CPU_STEP_ROWS = 2048, 256, 32
_DRIVER_BYTES = _GIB  # the CUDA context, cuBLAS and the graphs themselves, which PyTorch does not count


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    encoder: VAEEncoder
    capacity: Capacity
    max_positions: int


def load(
    folder: Path,
    config: EngineConfig,
    backend: Backend,
    workers_on_device: int = 1,
    is_restart: bool = False,
    report: Callable[[str], None] = logger.debug,
) -> Loaded:
    device = torch.device(backend.device)
    if device.type == "cpu":
        return _load(folder, config, backend, 0, report)
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    free, total = torch.cuda.mem_get_info()
    budget = memory_share(free, total, config.gpu_memory_utilization, workers_on_device, is_restart) - _DRIVER_BYTES
    try:
        return _load(folder, config, backend, budget, report)
    except torch.OutOfMemoryError:
        needed = max(torch.cuda.memory_reserved(), sum(file.stat().st_size for file in weight_files(folder)))
        raise _too_little_memory(f"more than {needed / _GIB:.1f}", config, budget, free) from None


def memory_share(free: int, total: int, utilization: float, workers_on_device: int, is_restart: bool) -> int:
    """Others may hold part of the card. The context is already missing from `free`, so that estimate errs safe."""
    free_share = free if is_restart else free / workers_on_device  # after a restart, its siblings have theirs
    return int(min(utilization * total / workers_on_device, free_share))


def _load(folder: Path, config: EngineConfig, backend: Backend, budget: int, report: Callable[[str], None]) -> Loaded:
    device, dtype = torch.device(backend.device), getattr(torch, backend.dtype)
    on_gpu, model_config = device.type == "cuda", ModelConfig.read(folder)
    max_positions = min(config.max_model_len, model_config.lm_config.max_position_embeddings)
    ops = _choose_ops(backend, model_config)

    report("Loading the weights")
    vae_weights, weights = Weights([vae_file(folder)], device), Weights(weight_files(folder), device)
    decoder = VAEDecoder(
        vae_weights, model_config, ops, torch.float16 if on_gpu and dtype.itemsize == 2 else torch.float32
    )
    encoder = VAEEncoder(vae_weights, model_config)
    builder = Builder(weights, ops, dtype, config.quantization, config.lora_config)
    model = SpeechModel(builder, model_config, max_positions, config.inference_timesteps)
    if unused := [*weights.unused(), *vae_weights.unused()]:
        logger.warning(
            "%s has %d tensors that its config.json does not call for, such as %s.", folder, len(unused), unused[0]
        )
    del builder, weights, vae_weights

    capacity = _step_capacity(config, model_config, device)
    # Triton's kernels are compiled for each bucket's shapes, so they keep the buckets even without graphs.
    bucketed = on_gpu and not (config.enforce_eager and backend.kernels == "torch")
    runner = Runner(
        model, decoder, BufferLayout(model_config, capacity, max_positions), bucketed, config.enable_prefix_caching
    )
    page_bytes = runner.cache.nbytes
    if on_gpu:
        report("Compiling kernels")
        ops.compile(lambda: _run_all_variants(runner))
        cache_bytes = budget - _measure_working_memory(runner, encoder)
    else:
        cache_bytes = max(_CPU_CACHE_BYTES, page_bytes * math.ceil(max_positions / PAGE_SIZE))

    # Room for every slot at its longest, and as much again for prefixes, is all that can be of use.
    longest = math.ceil(max_positions / PAGE_SIZE)
    pages, needed = min(cache_bytes // page_bytes, 2 * capacity.slots * longest), longest
    if config.num_kvcache_blocks:
        pages = needed = config.num_kvcache_blocks * _BLOCK_POSITIONS // PAGE_SIZE
    if on_gpu and needed * page_bytes > cache_bytes:
        total = budget - cache_bytes + needed * page_bytes + _DRIVER_BYTES
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        raise _too_little_memory(f"{total / _GIB:.1f}", config, budget, free)
    runner.allocate_cache(pages)

    if on_gpu and not config.enforce_eager:
        pool = torch.cuda.graph_pool_handle()
        for name, stage in runner.stages.items():
            report(f"Capturing {len(stage.variants)} CUDA graphs of the {name}")
            stage.capture(pool)
    if on_gpu:
        torch.cuda.current_stream().synchronize()
    return Loaded(runner, encoder, replace(capacity, pages=pages), min(max_positions, pages * PAGE_SIZE))


def _choose_ops(backend: Backend, model: ModelConfig) -> Ops:
    if backend.kernels == "torch":
        return Ops()
    if model.base_lm.head_dim not in (32, 64, 128):
        raise ConfigError(f'The Triton kernels have no head size {model.base_lm.head_dim}. Use kernels="torch".')
    from voxpool.ops.fused import FlashOps, TritonOps

    return (FlashOps if backend.kernels == "flash-attn" else TritonOps)(torch.device(backend.device))


def _step_capacity(config: EngineConfig, model: ModelConfig, device: torch.device) -> Capacity:
    """Beyond these sizes, a step takes longer without the device doing more in a second."""
    rows, tokens = _CPU_STEP_ROWS, _CPU_STEP_TOKENS
    if device.type == "cuda":
        # The DiT's narrowest products then give each multiprocessor exactly one tile of 128 by 256.
        rows = torch.cuda.get_device_properties(device).multi_processor_count * 32 // (2 * model.dit_tokens)
        tokens = min(_GPU_STEP_TOKENS, max(tokens, 64 * config.max_num_seqs))  # few streams should need little memory
    tokens = min(tokens, config.max_num_batched_tokens)
    adapter_slots = config.lora_config.max_loras if config.lora_config else 0
    return Capacity(config.max_num_seqs, 0, min(rows, tokens, config.max_num_seqs), tokens, adapter_slots)


def _run_all_variants(runner: Runner) -> None:
    for stage in runner.stages.values():
        for arguments in stage.variants:
            stage.function(*arguments)


def _measure_working_memory(runner: Runner, encoder: VAEEncoder) -> int:
    """All that this worker will hold besides the KV cache."""
    torch.cuda.empty_cache()
    resident = torch.cuda.memory_reserved()
    for stage, arguments in runner.rehearsals():
        stage.function(*arguments)
    step = torch.cuda.memory_reserved() - resident
    torch.cuda.empty_cache()
    encoder(torch.zeros(encoder.window))
    clip = torch.cuda.memory_reserved() - resident
    torch.cuda.empty_cache()
    # The graphs' pool and eager steps do not share memory.
    return resident + 2 * step + clip


def _too_little_memory(needed_gib: str, config: EngineConfig, budget: int, free: int) -> ConfigError:
    return ConfigError(
        f"This worker needs {needed_gib} GiB of GPU memory. {free / _GIB:.1f} GiB are free, of which "
        f"gpu_memory_utilization={config.gpu_memory_utilization} allows it {(budget + _DRIVER_BYTES) / _GIB:.1f}. "
        'Raise that, lower max_num_seqs or max_model_len, or use quantization="int8".'
    )
