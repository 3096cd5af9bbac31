"""Matrix products with weights that are not quantised, through the fastest library that PyTorch has for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_PACKED_SIZE = 1 << 20  # For a few rows of a smaller weight, calling oneDNN costs more than it saves.


def cpu_has_bfloat16() -> bool:
    """Return whether this is an x86 CPU with instructions that multiply in bfloat16. AMX implies these."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16"))


def pack_weight(weight: Tensor, many_rows: bool = False) -> Tensor:
    """Put a weight on an x86 CPU into oneDNN's layout if that is faster, and return any other as it is.

    That product is up to several times faster than BLAS's. Given a plain weight, oneDNN may lay it out anew for every
    product. Only `dense_product` can read the result. With `many_rows`, even a small weight is worth packing.
    """
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    has_instructions = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    is_worthwhile = many_rows or weight.numel() >= _LEAST_PACKED_SIZE
    if weight.is_cpu and is_x86 and has_instructions and is_worthwhile:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return weight


def dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in `dtype`.

    That may be wider than the operands' dtype only without a bias, and for a weight that `pack_weight` left as it was.
    """
    if weight.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return product
    if dtype == x.dtype:
        return F.linear(x, weight, bias)
    assert bias is None
    if x.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return F.linear(x.to(dtype), weight.to(dtype))
