"""Reading tensors from safetensors files and PyTorch pickles."""

import copy
import io
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from voxpool.checkpoint.files import check_not_pointer
from voxpool.errors import CheckpointError


def read_tensors(file: Path, content: bytes | None = None) -> dict[str, Tensor]:
    """Return the tensors in `file`, mapped where its format allows, or in `content` if it has been read already.

    Any suffix but .safetensors means a pickle. Every failure is raised as a `CheckpointError`.
    """
    try:
        if content is None:
            check_not_pointer(file)
        if file.suffix != ".safetensors":
            return _read_pickle(file, content)
        return safetensors.torch.load_file(file) if content is None else safetensors.torch.load(content)
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        cause = first_sentence or type(error).__name__
        raise CheckpointError(f"{file} is truncated, damaged or not a weights file: {cause}.") from None


def _read_pickle(file: Path, content: bytes | None) -> dict[str, Tensor]:
    """Return the tensors of a PyTorch pickle, which are under "state_dict" or at its top. It runs no code."""
    if content is None:
        loaded = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    else:
        loaded = torch.load(io.BytesIO(content), "cpu", weights_only=True)
    entries = loaded.get("state_dict", loaded)
    tensors = {str(name): value for name, value in entries.items() if isinstance(value, Tensor)}
    for tensor in tensors.values():
        if tensor.is_meta or tensor.is_quantized or tensor.is_complex() or tensor.layout != torch.strided:
            raise ValueError("its tensors are not plain dense ones")
    return tensors


class Weights:
    """Hands out each tensor of a checkpoint once, checked against the shape that the config implies."""

    def __init__(self, files: list[Path], device: torch.device) -> None:
        self.device = device
        self._source = f"{files[0]} and its other shards" if len(files) > 1 else str(files[0])
        self._tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def for_device(self, device: torch.device) -> "Weights":
        """Return a view that hands out the same tensors on another device. What one takes is gone from both."""
        view = copy.copy(self)
        view.device = device
        return view

    def take(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Remove the named tensor, and return a copy on the device.

        It raises a `CheckpointError` if the tensor is missing, has been taken already, or has another shape.
        """
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"The tensor {name} is missing from {self._source}.")
        if tensor.shape != shape:
            raise CheckpointError(
                f"The tensor {name} in {self._source} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        # A tensor that is still mapped would change, or crash the worker, if its file were overwritten.
        moved = tensor.to(self.device)
        return moved.to(dtype, copy=moved is tensor)

    def unused(self) -> list[str]:
        """Return the names of the tensors that nobody has taken."""
        return sorted(self._tensors)
