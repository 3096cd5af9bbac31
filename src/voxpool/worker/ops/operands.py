"""What attention and the audio decoder's operations take, besides plain tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class TokenRun:
    """Consecutive tokens of one sequence in a batch, which attend together."""

    first: int  # The index of its first token in the batch.
    count: int
    slot: int
    context: int  # The sequence's length at the run's end.


@dataclass(frozen=True)
class TokenBatch:
    """Where each of a step's packed tokens stands. The loose tokens, which attend one by one, come before the runs."""

    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    page_table: Tensor  # [slots, pages of the longest sequence]
    context: int  # No loose token attends to more positions than this.
    runs: tuple[TokenRun, ...] = ()
    on_qkv: Callable[[Tensor], object] | None = None  # It sees each layer's `qkv`, before RoPE may change it.
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def num_loose(self) -> int:
        """The number of tokens that are in no run."""
        return self.runs[0].first if self.runs else len(self.slots)

    def once(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(self, *arguments)`, which only the first layer to ask for it computes."""
        key = (function, *arguments)
        if key not in self._shared:
            self._shared[key] = function(self, *arguments)
        result: T = self._shared[key]
        return result


@dataclass(frozen=True)
class Tails:
    """The end of a causal convolution's input so far, for each stream.

    Row i of a batch continues from `store[read[i]]` and leaves its own end in `store[write[i]]`. The two must differ,
    so that a kernel's blocks can run in any order.
    """

    store: Tensor  # [states, steps, channels]
    read: Tensor
    write: Tensor

    def carry(self, x: Tensor) -> Tensor:
        """Return `x` `[rows, steps, channels]` with its history in front, and store its end for the next call."""
        joined = torch.cat([self.store[self.read], x], 1)
        self.store[self.write] = joined[:, -self.store.size(1) :]
        return joined


@dataclass(frozen=True)
class ResidualUnit:
    """The weights of Snake, a depthwise convolution, Snake and a pointwise one. All but `pointwise` are float32."""

    dilation: int
    alpha_in: Tensor
    taps: Tensor  # [7, channels]
    taps_bias: Tensor
    alpha_out: Tensor
    pointwise: Tensor  # [channels, channels]
    bias: Tensor
