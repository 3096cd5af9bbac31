"""The files that the official trainer writes for a LoRA adapter."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from voxpool.checkpoint.files import check_not_pointer, read_json
from voxpool.errors import CheckpointError

_NAMES = ("lora_weights.safetensors", "lora_weights.ckpt")


@dataclass(frozen=True)
class AdapterFiles:
    file_name: str
    weights: bytes
    alpha: float | None  # None: the same as the rank


def read_adapter(path: str | os.PathLike[str]) -> AdapterFiles:
    """`path` is the trainer's folder, or the weights file in it."""
    given = Path(os.path.expanduser(path))
    file = next((file for file in (*(given / name for name in _NAMES), given) if os.path.isfile(file)), None)
    if file is None:
        raise CheckpointError(f"{given} is not an adapter: expected a folder with {' or '.join(_NAMES)}.")
    try:
        check_not_pointer(file)
        return AdapterFiles(file.name, file.read_bytes(), _read_alpha(file.with_name("lora_config.json")))
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from None


def _read_alpha(path: Path) -> float | None:
    if not path.exists():
        return None
    content = read_json(path)
    settings = content.get("lora_config", content)
    alpha = settings.get("alpha", settings.get("lora_alpha")) if isinstance(settings, dict) else None
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise CheckpointError(f"{path} must give lora_config.alpha as a number.")
    return float(alpha)
