"""Adapters that saved voices carry. Each is loaded on its voice's first use, under a name that no request can give."""

import contextlib
import hashlib
from pathlib import Path

from voxpool.checkpoint.adapter import AdapterFiles, fitting_config
from voxpool.config import LINEAR_MODULES, EngineConfig, LoRAConfig
from voxpool.errors import InvalidRequestError
from voxpool.speech.voices.store import KEYS_FOLDER, StoredAdapter, VoiceStore, voices_folder

_PRIVATE_PREFIX = "\0voice "
_MOST_AT_ONCE = 4  # Each takes room on the device. Requests for further ones wait their turn.


def private_name(adapter: StoredAdapter) -> str:
    """Return the name under which a voice's adapter is known to the backend."""
    return _PRIVATE_PREFIX + adapter.hash


def is_private(name: str) -> bool:
    """True if an adapter's name belongs to a voice."""
    return name.startswith(_PRIVATE_PREFIX)


def describe_adapter(files: AdapterFiles) -> StoredAdapter:
    """Return what a voice's file says of its adapter. This reads all the weights, and so blocks."""
    config = fitting_config(files)
    digest = hashlib.sha256(files.weights)
    digest.update(repr(files.alpha).encode())
    modules = tuple(sorted({*config.target_modules_lm, *config.target_modules_dit}))
    return StoredAdapter(digest.hexdigest()[:32], files.file_name, files.alpha, config.max_lora_rank, modules)


def make_room_for_adapters(config: EngineConfig) -> EngineConfig:
    """Return settings under which every saved voice's adapter can be loaded, beside what `lora_config` asks for.

    This looks into every voice's file, and so blocks.
    """
    adapters = _saved_adapters(voices_folder(config.voices_dir))
    if not adapters:
        return config
    modules = [module for module in LINEAR_MODULES if any(module in adapter.modules for adapter in adapters)]
    given = config.lora_config or LoRAConfig(max_lora_rank=1, target_modules_lm=[], target_modules_dit=[])
    room = LoRAConfig(
        enable_proj=True,
        max_loras=max(given.max_loras, min(len(adapters), _MOST_AT_ONCE)),
        max_lora_rank=max(given.max_lora_rank, *(adapter.rank for adapter in adapters)),
        target_modules_lm=sorted({*given.target_modules_lm, *modules}),
        target_modules_dit=sorted({*given.target_modules_dit, *modules}),
    )
    return config.model_copy(update={"lora_config": room})


def _saved_adapters(folder: Path) -> set[StoredAdapter]:
    """Return the adapters of all the readable voices in a folder, whoever owns them."""
    adapters = set()
    for store in map(VoiceStore, [folder, *folder.glob(f"{KEYS_FOLDER}/*")]):
        for name in store.names():
            with contextlib.suppress(InvalidRequestError):  # A damaged voice is reported when it is used.
                adapters.add(store.load(name, with_audio=False).adapter)
    return {adapter for adapter in adapters if adapter}
