"""Reading tensors from safetensors files and PyTorch pickles."""

import io
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from voxpool.checkpoint.files import check_not_pointer
from voxpool.errors import CheckpointError


def read_tensors(file: Path, content: bytes | None = None) -> dict[str, Tensor]:
    """The tensors in `file`, mapped where its format allows, or in `content` if it has been read already."""
    try:
        if content is None:
            check_not_pointer(file)
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file) if content is None else safetensors.torch.load(content)
        mapped = content is None and zipfile.is_zipfile(file)
        loaded = torch.load(file if content is None else io.BytesIO(content), "cpu", weights_only=True, mmap=mapped)
        tensors = {str(name): t for name, t in loaded.get("state_dict", loaded).items() if isinstance(t, Tensor)}
        if any(t.is_meta or t.is_quantized or t.is_complex() or t.layout != torch.strided for t in tensors.values()):
            raise ValueError("its tensors are not plain dense ones")
        return tensors
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise CheckpointError(f"{file} is truncated, damaged or not a weights file: {cause}.") from None


class Weights:
    """Hands out each tensor of a checkpoint once, checked against the shape that the config implies."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self.device = device
        self._source = f"{files[0]}" + (" and its other shards" if len(files) > 1 else "")
        self._tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"The tensor {name} is missing from {self._source}.")
        if tensor.shape != shape:
            raise CheckpointError(
                f"The tensor {name} in {self._source} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        # Always a copy: a mapped tensor would change, or crash the worker, if its file were overwritten.
        return tensor.to(self.device).to(dtype, copy=self.device.type == "cpu")

    def unused(self) -> list[str]:
        return sorted(self._tensors)
