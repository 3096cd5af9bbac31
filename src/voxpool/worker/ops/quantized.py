"""Matrices in 8 bits, and how they are rounded.

int8 has few levels, so one huge value would leave none for the rest of its row. Both operands of a product are
therefore rotated before they are rounded: a Hadamard matrix spreads each value over its block of 64. The rotation is
orthogonal, so it leaves the product as it was. fp8 has an exponent, and needs no rotation.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from voxpool.config import Quantization

ROTATION_BLOCK = 64
INT8_MAX = 127.0
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Quantized:
    """A matrix `[rows, depth]` in int8 or fp8 that stands for one in `dtype`.

    The float32 `scales` are `[rows]`. A kernel that sees only part of a row gives that part its own scale, and the
    scales are then `[groups, rows]`, for groups of equally many columns. int8 values are those of the rotated matrix.
    """

    values: Tensor
    scales: Tensor
    dtype: torch.dtype
    # For SwiGLU's weights in fp8: an input row of scale s gives outputs that fit in fp8 at a scale of s² times this.
    gated_bound: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """The matrix's rows and depth."""
        return self.values.shape

    @property
    def format(self) -> Quantization:
        """The name of the format that its values are in."""
        return "int8" if self.values.dtype == torch.int8 else "fp8"

    @property
    def groups(self) -> int:
        """The number of scales that each row has."""
        return self.scales.numel() // len(self.values)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the matrix that this one stands for, in `dtype` or else in its own."""
        grouped = self.values.float().view(len(self.values), self.groups, -1)
        matrix = (grouped * self.scales.view(self.groups, -1).T[:, :, None]).flatten(1)
        if self.format == "int8":
            matrix = rotate_blocks(matrix)
        return matrix.to(dtype or self.dtype)


Matrix = Tensor | Quantized


def format_of(matrix: Matrix) -> Quantization | None:
    """Return "int8" or "fp8", or None for a plain tensor."""
    return matrix.format if isinstance(matrix, Quantized) else None


def rotation_block(depth: int) -> int:
    """Return how many values are rotated together in rows of this depth. It is 64 in all released models."""
    return math.gcd(depth, ROTATION_BLOCK)


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the Hadamard matrix of this size, scaled so that it is its own inverse."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=dtype, device=device) / math.sqrt(size)


def rotate_blocks(matrix: Tensor) -> Tensor:
    """Rotate each block of each row, in float32. Doing so twice gives the matrix back."""
    block = rotation_block(matrix.size(1))
    rotated = matrix.float().reshape(-1, block) @ hadamard(block, torch.float32, matrix.device)
    return rotated.view(matrix.shape)


def to_int8(matrix: Tensor, dtype: torch.dtype) -> Quantized:
    """Rotate a matrix, and round each row so that its largest value becomes 127."""
    rotated = rotate_blocks(matrix)
    largest = torch.maximum(rotated.amax(1), -rotated.amin(1))  # On a CPU, this is far quicker than the maximum norm.
    scales = largest.clamp_min_(1e-30).div_(INT8_MAX)
    return Quantized(rotated.div_(scales[:, None]).round_().to(torch.int8), scales, dtype)


def to_fp8(matrix: Tensor, dtype: torch.dtype, limits: Tensor) -> Quantized:
    """Round a matrix to fp8, so that each row's entry in `limits` becomes fp8's largest number."""
    scales = limits.clamp_min(1e-30) / FP8_MAX
    return Quantized((matrix / scales[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales, dtype)


def _gated_to_fp8(matrix: Tensor, dtype: torch.dtype) -> Quantized:
    """Round SwiGLU's weights so that a kernel can write its outputs in fp8 without first seeing them all.

    No dot product exceeds the product of its vectors' lengths, and SiLU only shrinks, which bounds the outputs.
    The gate's rows share one scale and the other rows another, which spares that kernel two loads for each column.
    """
    halves = matrix.float().view(2, -1, matrix.size(1))
    limits = halves.abs().amax((1, 2)).repeat_interleave(halves.size(1))
    gate_lengths, up_lengths = torch.linalg.vector_norm(halves, dim=2)
    bound = FP8_MAX * (gate_lengths * up_lengths).max().clamp_min(1e-10)
    return replace(to_fp8(matrix, dtype, limits), gated_bound=bound)


def quantize_weight(matrix: Tensor, quantization: Quantization, dtype: torch.dtype, gated: bool = False) -> Quantized:
    """Round a layer's weights to 8 bits. With `gated`, they are SwiGLU's: the gate's rows and then the others."""
    if quantization == "int8":
        return to_int8(matrix, dtype)
    if gated:
        return _gated_to_fp8(matrix, dtype)
    return to_fp8(matrix, dtype, matrix.float().abs().amax(1))


def quantize_rows(x: Tensor, quantization: Quantization) -> Quantized:
    """Round activations to 8 bits, with a scale for each row. For int8, they are rotated first."""
    if quantization == "int8":
        return to_int8(x, x.dtype)
    # `Quantized.gated_bound` relies on a row being scaled by its length, and not by its largest value.
    lengths = torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)
    return to_fp8(x, x.dtype, lengths.clamp_min(1e-10))
