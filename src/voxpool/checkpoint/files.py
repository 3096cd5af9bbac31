"""Finding a model's folder, and the files in it."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from voxpool.errors import CheckpointError

DEMO = Path(__file__).parent / "demo"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_VAE_STEM = "audiovae"
# A trainer's folder holds other files with those suffixes, whose names begin like this.
_NOT_WEIGHTS = (_VAE_STEM, "lora_", "optimizer", "scheduler", "training_", "rng_state", ".")
_LFS_POINTER = b"version https://git-lfs"


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    """Return the folder that `model` names, or None if it is a hub id. Anything else is a `CheckpointError`."""
    if model == "demo":
        return DEMO
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        if re.search("[\ud800-\udfff]", str(path.absolute())):
            raise CheckpointError(f"The path {str(path)!r} is not valid UTF-8, so PyTorch cannot open it. Rename it.")
        return path.absolute()
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not os.path.exists(path):
        return None
    raise CheckpointError(
        f'The model {os.fspath(model)!r} is not a folder, a hub id such as openbmb/VoxCPM2, or "demo".'
    )


def download(
    hub_id: str, revision: str | None = None, cache: str | os.PathLike[str] | None = None, offline: bool = False
) -> Path:
    """Return the folder of a model of Hugging Face. Its JSON files and weights are fetched unless they are cached."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            hub_id,
            revision=revision,
            cache_dir=os.fspath(cache) if cache else None,
            local_files_only=offline,
            allow_patterns=[f"*{suffix}" for suffix in (".json", *_WEIGHT_SUFFIXES)],
        )
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id!r} is not a local folder, and could not be downloaded: {cause}") from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        check_not_pointer(path)
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content


def check_not_pointer(path: Path) -> None:
    """Raise a `CheckpointError` if the file is what a clone without Git LFS leaves in place of the real one."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def weight_files(folder: Path) -> list[Path]:
    """Return the main weights: one file, or all its shards."""
    for suffix in _WEIGHT_SUFFIXES:
        files = sorted(file for file in folder.glob(f"*{suffix}") if not file.name.startswith(_NOT_WEIGHTS))
        for file in files:
            if file.stem in ("model", "pytorch_model"):
                return [file]
        if files:
            return files
    raise CheckpointError(f"{folder} has no weights: expected model.safetensors, pytorch_model.bin or their shards.")


def vae_file(folder: Path) -> Path:
    """Return the file with the audio VAE's weights."""
    for suffix in _WEIGHT_SUFFIXES:
        file = folder / f"{_VAE_STEM}{suffix}"
        if file.exists():
            return file
    raise CheckpointError(f"{folder} has no audio VAE: expected audiovae.pth or audiovae.safetensors.")


def fingerprint(folder: Path) -> str:
    """Hash a model's config.json and weights, in a way that survives copying them.

    Of a large file it samples only 16 MiB, so a change to a few of its tensors can go unnoticed.
    """
    digest = hashlib.sha256()
    block_bytes = 1 << 16
    for path in (folder / "config.json", vae_file(folder), *weight_files(folder)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(block_bytes, size // 256)):
                file.seek(offset)
                digest.update(file.read(block_bytes))
    return digest.hexdigest()[:16]
