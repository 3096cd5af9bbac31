"""A transformer layer's weights, rescaled at load so that float16 and quantisation lose little.

Each rescaling moves a factor between neighbouring weights, and so leaves the layer's function as it is.
"""

import math

import torch
from torch import Tensor

from voxpool.checkpoint.config import StackShape
from voxpool.worker.model.linear import Builder, Gain

_FLOAT16_CEILING = 2.0**15  # This is half of its largest number, which leaves room for rounding and adapters.


def _output_bounds(matrix: Tensor, norm: Tensor) -> Tensor:
    """Return the largest value that each output can take after an RMS norm, by the Cauchy-Schwarz inequality."""
    bounds: Tensor = torch.linalg.vector_norm(matrix * norm, dim=1) * math.sqrt(len(norm))
    return bounds


def _float16_gain(bounds: Tensor) -> float:
    """Return the power of two, at most 1, that brings all `bounds` within float16."""
    _, exponent = math.frexp(float(bounds.max()) / _FLOAT16_CEILING)
    return 2.0 ** -max(0, exponent)


def _balance(norm: Tensor) -> Tensor:
    """Return a power of two for each channel, to divide the norm's gain by and to multiply the next weights by.

    Where a gain is far above the median, the weights that follow it are tiny, and quantising would round them to zero.
    The factor is about the square root of that ratio, so that gain and weights each keep a part of it.
    """
    ratios = norm.float().abs() / norm.float().abs().median().clamp_min(1e-6)
    return torch.exp2(torch.round(torch.log2(ratios.clamp(1, 4096)) / 2))


def _even_columns(*matrices: Tensor) -> Tensor:
    """Return a power of two for each column, which brings its length near that of the median column.

    With the norm's gains divided by these, an input is large only if it moves the outputs a lot. So the input's length
    says how large the outputs will be, also where a model has huge channels that its weights ignore.
    """
    squares = torch.stack([matrix.square().mean(0) / matrix.square().mean().clamp_min(1e-30) for matrix in matrices])
    lengths = squares.sum(0).sqrt().clamp_min(1e-30)
    return torch.exp2(torch.log2(lengths.median() / lengths).round().clamp(-6, 12))


def _even_neurons(gate: Tensor, up: Tensor) -> Tensor:
    """Return a factor of at most 1 for each neuron, which keeps its largest possible output within the median's."""
    largest = (torch.linalg.vector_norm(gate, dim=1) * torch.linalg.vector_norm(up, dim=1)).clamp_min(1e-30)
    factors: Tensor = (largest.median() / largest).clamp(2.0**-8, 1)
    return factors


class Layer:
    """The norms and linear layers of one attention branch and one MLP branch.

    `attention_scale` and `mlp_scale` are what each branch's output is multiplied by as it joins the residual stream.
    In float16, the weights of `v_proj` and `up_proj` are scaled down until no input can overflow what they feed. The
    branch's output shrinks by the same factor, which these scales undo.
    """

    def __init__(self, builder: Builder, name: str, shape: StackShape, branch_scale: float) -> None:
        self.attention_norm = builder.tensor(f"{name}.input_layernorm.weight", shape.width)
        self.mlp_norm = builder.tensor(f"{name}.post_attention_layernorm.weight", shape.width)
        self._load_attention(builder, f"{name}.self_attn", shape, branch_scale)
        self._load_mlp(builder, f"{name}.mlp", shape, branch_scale)

    def _load_attention(self, builder: Builder, name: str, shape: StackShape, branch_scale: float) -> None:
        """Build `qkv` and `out`, set `attention_scale`, and rescale `attention_norm` to match."""
        q_size = shape.heads * shape.head_dim
        kv_size = shape.kv_heads * shape.head_dim
        qkv = _take(builder, name, shape.width, q_proj=q_size, k_proj=kv_size, v_proj=kv_size)
        v_name = f"{name}.v_proj"
        v_gain = 1.0
        if builder.dtype == torch.float16:
            v_gain = _float16_gain(_output_bounds(qkv[v_name], self.attention_norm))
        balance: Gain = _balance(self.attention_norm) if builder.quantization else 1.0
        self.attention_norm /= balance
        self.attention_scale = branch_scale / v_gain
        self.qkv = builder.joined(qkv, {v_name: v_gain}, balance)
        self.out = builder.joined(_take(builder, name, q_size, o_proj=shape.width), {})

    def _load_mlp(self, builder: Builder, name: str, shape: StackShape, branch_scale: float) -> None:
        """Build `gate_up` and `down`, set `mlp_scale`, and rescale `mlp_norm` to match."""
        gate_up = _take(builder, name, shape.width, gate_proj=shape.ffn, up_proj=shape.ffn)
        gate, up = gate_up.values()
        up_gain = 1.0
        if builder.dtype == torch.float16:
            gate_bounds = _output_bounds(gate, self.mlp_norm).clamp_min(1)
            up_gain = _float16_gain(gate_bounds * _output_bounds(up, self.mlp_norm))
        balance: Gain = 1.0
        up_gains: Gain = up_gain
        down_gains: Gain = 1.0
        if builder.quantization == "fp8":  # SwiGLU's outputs are scaled by a bound, which these factors keep tight.
            balance = _even_columns(gate, up)
            neurons = _even_neurons(gate * balance, up * balance)
            up_gains = up_gain * neurons[:, None]
            down_gains = 1 / neurons
        elif builder.quantization:
            balance = _balance(self.mlp_norm)
        self.mlp_norm /= balance
        self.mlp_scale = branch_scale / up_gain
        self.gate_up = builder.joined(gate_up, {f"{name}.up_proj": up_gains}, balance, gated=True)
        self.down = builder.joined(_take(builder, name, shape.ffn, down_proj=shape.width), {}, down_gains)


def _take(builder: Builder, name: str, inputs: int, **outputs: int) -> dict[str, Tensor]:
    """Take the float32 weights of these linear layers under `name`, each with its number of outputs."""
    return {
        f"{name}.{module}": builder.weights.take(f"{name}.{module}.weight", size, inputs)
        for module, size in outputs.items()
    }
