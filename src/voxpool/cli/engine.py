"""The flags that say which model to run and how, and the engine that a command starts with them."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from voxpool.checkpoint.adapter import fitting_config
from voxpool.cli.flags import Flags
from voxpool.cli.options import mention_demo
from voxpool.config import EngineConfig
from voxpool.projects.adapter import AdapterSource
from voxpool.projects.concurrency import SEQUENCES_ON_A_GPU
from voxpool.speech.engine import Engine
from voxpool.speech.recognizer import Recognizer

_FEWEST_SEQUENCES = 32

# The variables of nano-vllm-voxcpm's server, which hold where the `VOXPOOL_` one is not set.
_POOL_FIELDS = (
    "devices",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_model_len",
    "gpu_memory_utilization",
    "enforce_eager",
    "inference_timesteps",
    "num_kvcache_blocks",
)
_PEER_VARIABLES = {name: f"NANOVLLM_SERVERPOOL_{name.upper()}" for name in _POOL_FIELDS}
_PEER_VARIABLES["model"] = "NANOVLLM_MODEL_PATH"

# A command is its engine's only caller, so it has no queue to limit.
ConfigFlags = Annotated[EngineConfig, Flags(skip=("max_queued_requests", "max_wait"), other_variables=_PEER_VARIABLES)]


def sized_for(config: EngineConfig, num_segments: int, adapter: AdapterSource | None = None) -> EngineConfig:
    """Return the configuration with room for the adapter, and a sequence for each segment, within bounds.

    A server's number of sequences would only make a small job slower to start. A number that the user gave stands.
    """
    changes: dict[str, object] = {}
    if "max_num_seqs" not in config.model_fields_set:
        changes["max_num_seqs"] = min(max(_FEWEST_SEQUENCES, num_segments), SEQUENCES_ON_A_GPU)
    if adapter:
        changes["lora_config"] = fitting_config(adapter.files)
    return config.model_copy(update=changes)


@contextlib.asynccontextmanager
async def running_engine(
    config: EngineConfig, adapter: AdapterSource | None = None, *, verify: bool = False, normalizes: bool = False
) -> AsyncIterator[Engine]:
    """Run a ready engine during the block, with the adapter registered under its digest.

    With `verify`, a missing recogniser is reported before the model loads. With `normalizes`, the normaliser starts
    beside the model; for a text that does not need it, that would only take a core from the model.
    """
    mention_demo(config.model)
    engine = Engine(config)
    try:
        if verify:
            Recognizer.check_installed()
        if normalizes:
            engine.normalizer.start()
        await engine.wait_for_ready()
        if adapter:
            await engine.backend.add_adapter(adapter.digest, adapter.files)
        yield engine
    finally:
        await engine.stop()
