"""The transformer that all four stacks are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxpool.checkpoint.config import LMConfig, StackShape
from voxpool.config import Quantization
from voxpool.worker.model.layer import Layer
from voxpool.worker.model.linear import Builder, CpuInt8Linear, Linear
from voxpool.worker.ops.operands import TokenBatch
from voxpool.worker.ops.products import residual_dtype
from voxpool.worker.ops.quantized import Matrix
from voxpool.worker.ops.reference import Ops

# Given a layer's index, its `qkv` and the residual stream, it returns attention's output and the residual stream of
# the same tokens.
Attend = Callable[[int, Tensor, Tensor], tuple[Matrix, Tensor]]


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that the RoPE and time tables are rounded to.

    The official code rounds them to the model's dtype, and the models have learnt bfloat16's rounding.
    """
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


def rope_table(config: LMConfig, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return each position's cosines and then its sines, `[length, head size]`, in `table_dtype(dtype)`."""
    factors = torch.tensor(config.rope_factors)
    frequencies = 1 / config.rope_theta ** (torch.arange(len(factors)) / len(factors))
    angles = torch.outer(torch.arange(length).float(), 1 / factors) * frequencies
    original = config.rope_scaling.original_max_position_embeddings
    magnitude = math.sqrt(1 + math.log(config.max_position_embeddings / original) / math.log(original))
    return (torch.cat([angles.cos(), angles.sin()], 1) * magnitude).to(device, table_dtype(dtype))


@dataclass
class Middle:
    """What all layers but the first and the last add to the residual stream.

    A pass that is given `added` uses it in place of those layers. A pass that is not runs them, and fills it in.
    The stack must have at least three layers.
    """

    added: Tensor | None = None


class _ResidualStream:
    """The sum of a stack's input and its branches' outputs.

    Adding a branch never takes a kernel of its own. Either the branch's last product adds to `total` in place, or its
    output waits for the next norm, whose kernel adds it.
    """

    def __init__(self, ops: Ops, x: Tensor, dtype: torch.dtype, eps: float) -> None:
        self._ops = ops
        self._eps = eps
        self._changes_in_place = not ops.has_kernels
        self.total = x.to(dtype, copy=self._changes_in_place)
        self._waiting: Tensor | None = None
        self._waiting_scale = 1.0

    def add(self, linear: Linear | CpuInt8Linear, x: Matrix, scale: float, adapters: Tensor | None) -> None:
        """Add `scale` times the layer's output for `x`. It is sure to be in `total` only after the next `norm`.

        Call `norm` between any two calls, or the first output may be lost.
        """
        self._waiting_scale = scale
        if isinstance(linear, Linear) and (linear.low_rank is None or adapters is None):
            was_added = self._ops.add_product(self.total, x, linear.weight, scale)
            if was_added:
                return
        self._waiting = linear.branch(x, adapters)

    def norm(self, weight: Tensor, quantize: Quantization | None) -> Matrix:
        """Bring `total` up to date, and return its RMS norm."""
        self.total, normed = self._ops.add_norm(
            self.total, self._waiting, self._waiting_scale, weight, self._eps, quantize
        )
        self._waiting = None
        return normed

    def snapshot(self) -> Tensor:
        """Return `total` as a tensor that later branches leave as it is. It is complete only just after `norm`."""
        return self.total.clone() if self._changes_in_place else self.total


class Transformer:
    """A stack of pre-norm layers with a final norm. `rope` is None for a stack without positions."""

    def __init__(self, builder: Builder, name: str, shape: StackShape, config: LMConfig, rope: Tensor | None) -> None:
        self.ops = builder.ops
        self.shape = shape
        self.rope = rope
        self.eps = config.rms_norm_eps
        scale = config.scale_depth / math.sqrt(shape.layers) if config.use_mup else 1.0
        self.layers = [Layer(builder, f"{name}.layers.{index}", shape, scale) for index in range(shape.layers)]
        self.norm = builder.tensor(f"{name}.norm.weight", shape.width)

    def causal(self, x: Tensor, caches: Tensor, batch: TokenBatch, adapters: Tensor | None) -> Tensor:
        """Run packed tokens `[tokens, width]`. Each joins its sequence's pages in `caches`, and attends to them."""

        def attend(index: int, qkv: Tensor, residual: Tensor) -> tuple[Matrix, Tensor]:
            if batch.on_qkv:
                batch.on_qkv(qkv)
            quantize = self.layers[index].out.input_format(adapters)
            return self.ops.paged_attention(qkv, self.rope, caches[index], batch, quantize), residual

        return self._run(x, attend, adapters)

    def local(self, x: Tensor, wanted: range, adapters: Tensor | None, middle: Middle | None = None) -> Tensor:
        """Run short sequences `[sequences, tokens, width]` that each see all of themselves.

        It returns only the `wanted` tokens of each, as `[sequences * wanted tokens, width]`. A `middle` is filled in,
        or else used in place of the middle layers.
        """
        sequences, tokens, width = x.shape

        def attend(index: int, qkv: Tensor, residual: Tensor) -> tuple[Matrix, Tensor]:
            assert self.rope is not None
            queries = range(tokens)
            if index == len(self.layers) - 1:  # After the last attention, nothing reads the other tokens.
                queries = wanted
                residual = residual.view(x.shape)[:, wanted.start : wanted.stop].contiguous().view(-1, width)
            qkv = qkv.view(sequences, tokens, *qkv.shape[1:])
            quantize = self.layers[index].out.input_format(adapters)
            return self.ops.local_attention(qkv, self.rope, self.shape.heads, queries, quantize), residual

        return self._run(x.flatten(0, 1), attend, adapters, middle)

    def _run(self, x: Tensor, attend: Attend, adapters: Tensor | None, middle: Middle | None = None) -> Tensor:
        """Run the layers and the final norm over `x` `[tokens, width]`. `Middle` says what `middle` changes."""
        stream = _ResidualStream(self.ops, x, residual_dtype(self.norm.dtype), self.eps)
        last = len(self.layers) - 1
        estimated_middle = middle.added if middle else None
        for index in self._layers_to_run(skips_middle=estimated_middle is not None):
            layer = self.layers[index]
            if estimated_middle is not None and index == last:
                stream.total = stream.total + estimated_middle
            normed = stream.norm(layer.attention_norm, layer.qkv.input_format(adapters))
            if middle is not None and estimated_middle is None:
                if index == 1:
                    before_middle = stream.snapshot()
                if index == last:
                    middle.added = stream.total - before_middle
            qkv = layer.qkv(normed, adapters).view(len(stream.total), -1, self.shape.head_dim)
            attended, stream.total = attend(index, qkv, stream.total)
            stream.add(layer.out, attended, layer.attention_scale, adapters)

            normed = stream.norm(layer.mlp_norm, layer.gate_up.input_format(adapters))
            hidden = layer.gate_up.gated(normed, adapters, layer.down.input_format(adapters))
            stream.add(layer.down, hidden, layer.mlp_scale, adapters)
        out = stream.norm(self.norm, None)
        assert isinstance(out, Tensor)
        return out

    def _layers_to_run(self, skips_middle: bool) -> Sequence[int]:
        """Return the indices of the layers that a pass runs, in order. A dry run needs at most three."""
        last = len(self.layers) - 1
        if skips_middle:
            return [0, last]
        if self.ops.is_dry_run and last > 1:  # The other layers launch the same kernels as the second.
            return [0, 1, last]
        return range(last + 1)
