"""The linear layers' operations in plain PyTorch: matrix products, SwiGLU and adapters."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.config import Quantization
from voxpool.worker.ops.dense import dense_product
from voxpool.worker.ops.quantized import Matrix, Quantized, quantize_rows

_LEAST_INTEGER_ROWS = 32  # cuBLAS's integer product refuses 16 rows or fewer.


@dataclass(frozen=True)
class LowRank:
    """The adapters on the device for one layer, whose output joins up to three of the checkpoint's layers."""

    down: Tensor  # [adapters, parts * rank, in]
    up: Tensor  # [adapters, out, rank]
    part_sizes: tuple[int, ...]


def residual_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the residual stream and its branches: the model's, or float32 in place of float16."""
    return torch.float32 if dtype == torch.float16 else dtype  # Their values would overflow float16.


def _int8_product(x: Quantized, weight: Quantized, dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T` in `dtype`. The values are multiplied as integers where cuBLAS can, and else in float32."""
    values = x.values
    rows = len(values)
    if values.is_cuda and all(size % 8 == 0 for size in weight.shape):
        if rows < _LEAST_INTEGER_ROWS:
            values = F.pad(values, (0, 0, 0, _LEAST_INTEGER_ROWS - rows))
        unscaled = torch._int_mm(values, weight.values.T)[:rows]
    else:
        unscaled = F.linear(values.float(), weight.values.float())
    out = values.new_empty(unscaled.shape, dtype=dtype)
    return torch.mul(unscaled * weight.scales, x.scales[:, None], out=out)


class Products:
    """The operations of linear layers.

    An operation's `quantize` says that its result goes to a product with weights of that format. A kernel then rounds
    the result as it writes it. The PyTorch operations ignore the hint, since a product also rounds a plain input.
    """

    def linear(self, x: Matrix, weight: Matrix) -> Tensor:
        """Return `x @ weight.T`."""
        return self._product(x, weight, weight.dtype)

    def branch(self, x: Matrix, weight: Matrix) -> Tensor:
        """Return a product for the residual stream, as parts `[parts, rows, out]` that `add_norm` sums."""
        return self._product(x, weight, residual_dtype(weight.dtype))[None]

    def gated(self, x: Matrix, weight: Matrix, quantize: Quantization | None = None) -> Matrix:
        """Return SwiGLU of the product with `weight`, which holds the gate's rows and then the others."""
        if not isinstance(x, Tensor) or not isinstance(weight, Tensor) or weight.is_mkldnn:
            return self.swiglu(self.linear(x, weight), quantize)
        # As a batch of two, the halves come out contiguous, and a GPU's element-wise kernels are twice as fast on them.
        gate, up = torch.bmm(x.expand(2, -1, -1), weight.view(2, -1, weight.size(1)).mT)
        return F.silu(gate, inplace=True).mul_(up)

    def swiglu(self, x: Tensor, quantize: Quantization | None = None) -> Matrix:
        """Return SiLU of the first half of each row, times its second half."""
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def adapted(self, x: Tensor, weight: Matrix, low_rank: LowRank, adapters: Tensor) -> Tensor:
        """Return `x @ weight.T` with each row's adapter added."""
        out = self.linear(x, weight)
        self.add_low_rank(out, x, low_rank, adapters)
        return out

    def adapted_branch(self, x: Tensor, weight: Matrix, low_rank: LowRank, adapters: Tensor) -> Tensor:
        """Return the result of `branch` with each row's adapter added. The layer must not be a joined one."""
        parts = self.branch(x, weight)
        self.add_low_rank(parts[0], x, low_rank, adapters)
        return parts

    def add_low_rank(self, out: Tensor, x: Tensor, low_rank: LowRank, adapters: Tensor) -> None:
        """Add to `out` what each row's adapter makes of `x`.

        Each entry of `adapters` names the adapter of equally many consecutive rows, and -1 names none.
        """
        slots, _, rank = low_rank.up.shape
        row_adapters = adapters.repeat_interleave(len(x) // len(adapters))
        is_chosen = row_adapters[:, None] == torch.arange(slots, device=x.device)
        low = F.linear(x, low_rank.down.flatten(0, 1)).view(len(x), slots, -1, rank)
        low = torch.where(is_chosen[:, :, None, None], low, 0).to(out.dtype)
        parts = zip(out.split(low_rank.part_sizes, 1), low_rank.up.split(low_rank.part_sizes, 1), strict=True)
        for index, (columns, up) in enumerate(parts):
            columns += torch.einsum("mar,anr->mn", low[:, :, index], up.to(out.dtype))

    def _product(self, x: Matrix, weight: Matrix, dtype: torch.dtype) -> Tensor:
        """Return `x @ weight.T` in `dtype`. With 8-bit weights, a plain `x` is first rounded to their format."""
        if isinstance(weight, Tensor):
            assert isinstance(x, Tensor)
            return dense_product(x, weight, dtype)
        if isinstance(x, Tensor):
            x = quantize_rows(x, weight.format)
        if weight.format == "int8" and x.groups == 1:
            return _int8_product(x, weight, dtype)
        if weight.format == "fp8" and x.values.is_cuda and dtype == torch.bfloat16:
            scales = (x.scales[:, None], weight.scales[None])
            return torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=dtype, use_fast_accum=True)
        return dense_product(x.dense(), weight.dense(), dtype)
