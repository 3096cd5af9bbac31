"""Reading the files that the official trainer writes for a LoRA adapter."""

import numbers
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard, cast

import safetensors

from voxpool.checkpoint.files import check_not_pointer, read_json
from voxpool.config import LINEAR_MODULES, LoRAConfig
from voxpool.errors import CheckpointError

_WEIGHT_NAMES = ("lora_weights.safetensors", "lora_weights.ckpt")
_CONFIG_NAME = "lora_config.json"
_MOST_RANK = 512
_PICKLE_RANK = 128  # The rank that a .ckpt file gets room for, since only torch can look inside it.


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter as it was read from the disk, ready to be sent to the workers."""

    file_name: str
    weights: bytes
    alpha: float  # The adapter's strength is alpha divided by its rank.


def read_adapter(path: str | os.PathLike[str], alpha: float | None = None) -> AdapterFiles:
    """Read the adapter in the trainer's folder, or in the weights file that `path` names.

    A given `alpha` is used in place of the one in lora_config.json. An adapter that has neither is refused, because its
    weights do not say how strongly to apply them.
    """
    if alpha is not None and not _is_finite_number(alpha):
        raise CheckpointError(f"An adapter's alpha must be a finite number, not {alpha!r:.60}.")
    file = _find_weights(Path(os.path.expanduser(path)))
    try:
        check_not_pointer(file)
        if alpha is None:
            alpha = _read_alpha(file.with_name(_CONFIG_NAME))
        return AdapterFiles(file.name, file.read_bytes(), float(alpha))
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from None


def fitting_config(files: AdapterFiles) -> LoRAConfig:
    """Return the settings that give an engine just the room that this adapter needs, up to rank 512.

    Damaged weights raise a `CheckpointError`. A .ckpt file is not looked into, so it gets room for every layer at
    rank 128.
    """
    rank = _PICKLE_RANK
    modules = LINEAR_MODULES
    shapes = tensor_shapes(files)
    if shapes is not None:
        ranks = [min(shape, default=1) for shape in shapes.values()]
        rank = min(_MOST_RANK, max([1, *ranks]))
        named = {part for name in shapes for part in name.split(".")}
        modules = [module for module in LINEAR_MODULES if module in named]
    return LoRAConfig(enable_proj=True, max_lora_rank=rank, target_modules_lm=modules, target_modules_dit=modules)


def tensor_shapes(files: AdapterFiles) -> dict[str, list[int]] | None:
    """Return the shape of each of an adapter's tensors by its name, or None for a .ckpt file, which needs torch."""
    if not files.file_name.endswith(".safetensors"):
        return None
    try:
        return {name: tensor["shape"] for name, tensor in safetensors.deserialize(files.weights)}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"The adapter {files.file_name} cannot be read: {error}.") from None


def _find_weights(path: Path) -> Path:
    """Return the weights file in the folder `path`, or `path` itself if it is a file."""
    candidates = [path / name for name in _WEIGHT_NAMES]
    for file in (*candidates, path):
        if os.path.isfile(file):
            return file
    raise CheckpointError(f"{path} is not an adapter: expected a folder with {' or '.join(_WEIGHT_NAMES)}.")


def _read_alpha(path: Path) -> float:
    """Return the alpha that the trainer wrote into the lora_config.json at `path`."""
    if not path.exists():
        raise CheckpointError(
            f"{path.parent} has no {_CONFIG_NAME}, so the adapter's strength is unknown. Put the trainer's file beside "
            "the weights, or give the alpha that it was trained with (alpha, or --lora-alpha)."
        )
    content = read_json(path)
    settings = content.get("lora_config", content)
    if isinstance(settings, dict):
        alpha = settings.get("alpha", settings.get("lora_alpha"))
        if _is_finite_number(alpha):
            return float(alpha)
    raise CheckpointError(f"{path} must give lora_config.alpha as a number.")


def _is_finite_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a real number that a float can hold. A boolean is not one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    # An integer is compared as it is, since it may be too large to become a float.
    return bool(-sys.float_info.max <= cast(float, value) <= sys.float_info.max)
