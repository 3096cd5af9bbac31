"""What the operations take, besides plain tensors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

INT8_GROUP = 128
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class Quantized:
    """A matrix `[rows, depth]` that stands for one in `dtype`, with float32 scales.

    fp8 has a scale for each row. int8 has `[groups, rows]`, one for each 128 of a row's depth, and its values come in
    pairs as int16: a group's first 64 in the low bytes and the others in the high. Tensor cores load 16-bit elements
    far faster than bytes.
    """

    values: Tensor
    scales: Tensor
    dtype: torch.dtype
    shape: torch.Size

    @classmethod
    def int8(cls, matrix: Tensor, dtype: torch.dtype) -> "Quantized":
        rows, depth = matrix.shape
        groups = F.pad(matrix.float(), (0, -depth % INT8_GROUP)).view(rows, -1, INT8_GROUP)
        scales = groups.abs().amax(2, keepdim=True).clamp_min(1e-30) / 127
        halves = (groups / scales).round().to(torch.int8).view(rows, -1, 2, INT8_GROUP // 2)
        pairs = halves.transpose(2, 3).reshape(rows, -1).view(torch.int16)
        return cls(pairs, scales[:, :, 0].T.contiguous(), dtype, matrix.shape)

    @classmethod
    def fp8(cls, matrix: Tensor, dtype: torch.dtype) -> "Quantized":
        scales = matrix.float().abs().amax(1).clamp_min(1e-30) / FP8_MAX
        return cls((matrix / scales[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales, dtype, matrix.shape)

    def dense(self) -> Tensor:
        if self.values.dtype == FP8:
            return (self.values.float() * self.scales[:, None]).to(self.dtype)
        rows, depth = self.shape
        halves = self.values.view(torch.int8).view(rows, -1, INT8_GROUP // 2, 2).transpose(2, 3)
        return (halves * self.scales.T[:, :, None, None]).to(self.dtype).reshape(rows, -1)[:, :depth]


Matrix = Tensor | Quantized


def is_fp8(matrix: Matrix) -> bool:
    return isinstance(matrix, Quantized) and matrix.values.dtype == FP8


@dataclass(frozen=True)
class LowRank:
    """The adapters on the device for one layer, whose output joins up to three of the checkpoint's layers."""

    down: Tensor  # [adapters, parts * rank, in]
    up: Tensor  # [adapters, out, rank]
    part_sizes: tuple[int, ...]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence in a batch."""

    first: int
    count: int
    slot: int
    context: int  # the sequence's length at the span's end


@dataclass(frozen=True)
class TokenBatch:
    """Where each of a step's packed tokens stands. The loose tokens come first, then the spans."""

    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    page_table: Tensor  # [slots, pages of the longest sequence]
    context: int  # no loose token attends to more positions than this
    spans: tuple[Span, ...] = ()

    @property
    def num_loose(self) -> int:
        return self.spans[0].first if self.spans else len(self.slots)


@dataclass(frozen=True)
class Tails:
    """The end of a causal convolution's input so far, for each stream.

    Row i of a batch continues from `store[read[i]]` and leaves its own end in `store[write[i]]`. The two must differ,
    so that a kernel's blocks need no order.
    """

    store: Tensor  # [states, steps, channels]
    read: Tensor
    write: Tensor

    def carry(self, x: Tensor) -> Tensor:
        """`x` `[rows, steps, channels]` with its history in front."""
        joined = torch.cat([self.store[self.read], x], 1)
        self.store[self.write] = joined[:, -self.store.size(1) :]
        return joined


@dataclass(frozen=True)
class ResidualUnit:
    """Snake, a depthwise convolution, Snake and a pointwise one. All but `pointwise` are float32."""

    dilation: int
    alpha_in: Tensor
    taps: Tensor  # [7, channels]
    taps_bias: Tensor
    alpha_out: Tensor
    pointwise: Tensor  # [channels, channels]
    bias: Tensor
