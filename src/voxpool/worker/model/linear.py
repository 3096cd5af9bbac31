"""Linear layers: reading, joining and quantising their weights, and applying adapters."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.config import LoRAConfig, Quantization
from voxpool.errors import CheckpointError
from voxpool.worker.model.weights import Weights
from voxpool.worker.ops.dense import pack_weight
from voxpool.worker.ops.products import LowRank, residual_dtype
from voxpool.worker.ops.quantized import Matrix, Quantized, format_of, quantize_weight
from voxpool.worker.ops.reference import Ops

Gain = Tensor | float  # A tensor broadcasts against a weight matrix.


def _on_host(gain: Gain) -> Gain:
    """Return a gain in host memory, where adapters are prepared."""
    return gain.cpu() if isinstance(gain, Tensor) else gain


@dataclass(frozen=True)
class AdapterSite:
    """Where an adapter's matrices for one of the checkpoint's layers go."""

    down: Tensor  # [adapters, rank, in]
    up: Tensor  # [adapters, out, rank]
    gain: Gain  # What each output's row of the layer's own weights was multiplied by.
    column_gains: Gain  # The same for each input's column.


@dataclass(frozen=True)
class Projection:
    """A small layer with a bias, outside the transformers. These are sensitive, and are never quantised."""

    ops: Ops
    weight: Tensor
    bias: Tensor
    low_rank: LowRank | None

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        """Return the layer's output. `adapters` names each row group's adapter, and None runs the base model alone."""
        out = F.linear(x, self.weight, self.bias)
        if self.low_rank is not None and adapters is not None:
            self.ops.add_low_rank(out, x, self.low_rank, adapters)
        return out


@dataclass(frozen=True)
class Linear:
    """A transformer's layer. `adapters` names each row group's adapter, and None runs the base model alone."""

    ops: Ops
    weight: Matrix
    low_rank: LowRank | None

    def input_format(self, adapters: Tensor | None) -> Quantization | None:
        """Return the 8-bit format that the input may be written in, or None for plain weights or with an adapter."""
        if self.low_rank is not None and adapters is not None:
            return None
        return format_of(self.weight)

    def __call__(self, x: Matrix, adapters: Tensor | None = None) -> Tensor:
        """Return the layer's output."""
        if self.low_rank is None or adapters is None:
            return self.ops.linear(x, self.weight)
        assert isinstance(x, Tensor)
        return self.ops.adapted(x, self.weight, self.low_rank, adapters)

    def branch(self, x: Matrix, adapters: Tensor | None) -> Tensor:
        """Return the output for the residual stream, as parts `[parts, rows, out]` that `add_norm` sums."""
        if self.low_rank is None or adapters is None:
            return self.ops.branch(x, self.weight)
        assert isinstance(x, Tensor)
        return self.ops.adapted_branch(x, self.weight, self.low_rank, adapters)

    def gated(self, x: Matrix, adapters: Tensor | None, quantize: Quantization | None) -> Matrix:
        """Return SwiGLU of the output. `quantize` is the `input_format` of the layer that reads it."""
        if self.low_rank is None or adapters is None:
            return self.ops.gated(x, self.weight, quantize)
        return self.ops.swiglu(self(x, adapters), quantize)


class CpuInt8Linear:
    """A `Linear` with int8 weights on a CPU, where ONNX Runtime holds and multiplies them."""

    def __init__(self, ops: Ops, weight: Quantized, low_rank: LowRank | None, gated: bool) -> None:
        from voxpool.worker.ops import cpu_int8  # No other setting should wait for this import.

        self._ops = ops
        self._dtype = weight.dtype
        self._low_rank = low_rank
        self._includes_swiglu = gated and low_rank is None  # An adapter must be added before SwiGLU.
        self._product = cpu_int8.CpuInt8Product(weight, self._includes_swiglu, cpu_int8.signed_weights_are_exact())

    def input_format(self, adapters: Tensor | None) -> None:
        """Return None, which asks for a plain input. The product rounds that itself."""

    def __call__(self, x: Matrix, adapters: Tensor | None = None) -> Tensor:
        """Return the layer's output. For a gated layer without adapter slots, that is already its SwiGLU."""
        return self._multiply(x, adapters).to(self._dtype)

    def branch(self, x: Matrix, adapters: Tensor | None) -> Tensor:
        """Return the output for the residual stream, as a single part."""
        return self._multiply(x, adapters).to(residual_dtype(self._dtype))[None]

    def gated(self, x: Matrix, adapters: Tensor | None, quantize: Quantization | None) -> Matrix:
        """Return SwiGLU of the output as a plain tensor, whatever `quantize` is."""
        out = self(x, adapters)
        return out if self._includes_swiglu else self._ops.swiglu(out)

    def _multiply(self, x: Matrix, adapters: Tensor | None) -> Tensor:
        """Return the product in float32 with each row's adapter added, or its SwiGLU if the product includes that."""
        assert isinstance(x, Tensor)
        out = self._product(x)
        if self._low_rank is not None and adapters is not None:
            self._ops.add_low_rank(out, x, self._low_rank, adapters)
        return out


@dataclass
class Builder:
    """Turns a checkpoint's tensors into layers for one device.

    A layer that `lora` targets also gets empty adapter slots, which are listed in `adapter_sites`.
    """

    weights: Weights
    ops: Ops
    dtype: torch.dtype
    quantization: Quantization | None = None
    lora: LoRAConfig | None = None
    adapter_sites: dict[str, AdapterSite] = field(default_factory=dict)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Take a tensor from the checkpoint, in the model's dtype. It is refused if it overflows float16."""
        return self._cast(name, self.weights.take(name, *shape))

    def projection(self, name: str, outputs: int, inputs: int) -> Projection:
        """Take a layer with a bias from the checkpoint."""
        low_rank = self._low_rank({name: outputs}, inputs, {}, 1.0)
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        bias = self.tensor(f"{name}.bias", outputs)
        return Projection(self.ops, weight, bias, low_rank)

    def joined(
        self, parts: dict[str, Tensor], gains: dict[str, Gain], column_gains: Gain = 1.0, gated: bool = False
    ) -> Linear | CpuInt8Linear:
        """Build one layer whose output is that of all `parts` side by side, quantised if the builder says so.

        Each part is multiplied in place by its entry in `gains`, and the joined matrix by `column_gains`. With `gated`,
        the parts are SwiGLU's two matrices, and the layer is used through its `gated`.
        """
        matrix = torch.cat([part.mul_(gains.get(name, 1.0)) for name, part in parts.items()]).mul_(column_gains)
        cast = self._cast(next(iter(parts)), matrix)
        sizes = {name: len(part) for name, part in parts.items()}
        low_rank = self._low_rank(sizes, matrix.size(1), gains, column_gains)
        if self.quantization is None:
            return Linear(self.ops, pack_weight(cast), low_rank)
        weight = quantize_weight(matrix, self.quantization, self.dtype, gated)
        if self.quantization == "int8" and matrix.is_cpu and not self.ops.has_kernels:
            return CpuInt8Linear(self.ops, weight, low_rank, gated)
        return Linear(self.ops, weight, low_rank)

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        """Convert a tensor to the model's dtype, and refuse one that overflows it."""
        tensor = tensor.to(self.dtype)
        if self.dtype == torch.float16 and tensor.isinf().any():
            raise CheckpointError(f'{name} has values too large for float16. Use dtype="bfloat16" or "float32".')
        return tensor

    def _low_rank(
        self, sizes: dict[str, int], inputs: int, gains: dict[str, Gain], column_gains: Gain
    ) -> LowRank | None:
        """Allocate the adapter slots of a layer that joins parts of these sizes, and add them to `adapter_sites`.

        It returns None if no part can take an adapter.
        """
        if self.lora is None or not any(self.lora.targets(name) for name in sizes):
            return None
        slots = self.lora.max_loras
        rank = self.lora.padded_rank
        down = torch.zeros(slots, len(sizes) * rank, inputs, dtype=self.dtype, device=self.weights.device)
        up = down.new_zeros(slots, sum(sizes.values()), rank)
        for name, part_down, part_up in zip(sizes, down.split(rank, 1), up.split([*sizes.values()], 1), strict=True):
            if self.lora.targets(name):
                gain = _on_host(gains.get(name, 1.0))
                self.adapter_sites[name] = AdapterSite(part_down, part_up, gain, _on_host(column_gains))
        return LowRank(down, up, tuple(sizes.values()))
