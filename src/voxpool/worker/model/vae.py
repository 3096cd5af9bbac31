"""The audio VAE. Activations are `[rows, steps, channels]`, so that every dense convolution is a matrix product.

Both halves are causal, and stream: each convolution carries the tail of its input from one call to the next.
"""

import bisect
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.checkpoint.config import DILATIONS, TAPS, ModelConfig
from voxpool.worker.model.weights import Weights
from voxpool.worker.ops.decoder import PreparedUnit, snake
from voxpool.worker.ops.dense import dense_product, pack_weight
from voxpool.worker.ops.operands import ResidualUnit, Tails
from voxpool.worker.ops.reference import Ops

_ENCODER_WINDOW_SAMPLES = 32768  # A clip is encoded in windows, so that its length does not matter for memory.


def _convolution(weights: Weights, name: str, *shape: int, outputs: int | None = None) -> tuple[Tensor, Tensor]:
    """Take a convolution's kernel, with its weight norm applied, and its bias."""
    direction = weights.take(f"{name}.weight_v", *shape)
    length = weights.take(f"{name}.weight_g", shape[0], 1, 1)
    kernel = direction * (length / torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True))
    return kernel, weights.take(f"{name}.bias", outputs or shape[0])


def _alpha(weights: Weights, name: str, channels: int) -> Tensor:
    """Take a Snake activation's frequency for each channel."""
    return weights.take(f"{name}.alpha", 1, channels, 1).flatten()


def _taps(kernel: Tensor) -> Tensor:
    """Return a kernel with one input or one output channel as `[taps, channels]`."""
    return kernel.reshape(-1, TAPS).T.contiguous()


def _units(weights: Weights, block: str, first: int, channels: int, dtype: torch.dtype) -> list[ResidualUnit]:
    """Take a block's residual units, which the checkpoint numbers from `first`."""
    units = []
    for index, dilation in enumerate(DILATIONS, first):
        name = f"{block}.{index}.block"
        depthwise, taps_bias = _convolution(weights, f"{name}.1", channels, 1, TAPS)
        pointwise, bias = _convolution(weights, f"{name}.3", channels, channels, 1)
        unit = ResidualUnit(
            dilation=dilation,
            alpha_in=_alpha(weights, f"{name}.0", channels),
            taps=_taps(depthwise),
            taps_bias=taps_bias,
            alpha_out=_alpha(weights, f"{name}.2", channels),
            pointwise=pointwise[:, :, 0].to(dtype).contiguous(),
            bias=bias,
        )
        units.append(unit)
    return units


def _unit_tails(channels: int) -> list[tuple[int, int]]:
    """Return the steps and channels that each of a block's units must carry from one call to the next."""
    return [((TAPS - 1) * dilation, channels) for dilation in DILATIONS]


def _rate_condition(weights: Weights, config: ModelConfig, index: int, channels: int) -> tuple[Tensor, Tensor]:
    """Take the scale and the shift that tell a decoder block the output's rate. Before VoxCPM2, they are 1 and 0."""
    boundaries = config.audio_vae_config.sr_bin_boundaries
    if boundaries is None:
        return torch.ones(channels, device=weights.device), torch.zeros(channels, device=weights.device)
    scales = weights.take(f"decoder.sr_cond_model.{index}.scale_embed.weight", len(boundaries) + 1, channels)
    shifts = weights.take(f"decoder.sr_cond_model.{index}.bias_embed.weight", len(boundaries) + 1, channels)
    bucket = bisect.bisect_left(boundaries, config.sample_rate)
    return scales[bucket].clone(), shifts[bucket].clone()


@dataclass(frozen=True)
class _DecoderBlock:
    """Snake, a transposed convolution that makes several steps of each one, and residual units."""

    scale: Tensor
    shift: Tensor
    alpha: Tensor
    matrix: Tensor  # `[stride * out, 2 * in]` maps the previous step and this one to `stride` new steps.
    bias: Tensor
    units: list[PreparedUnit]

    @classmethod
    def take(
        cls, weights: Weights, config: ModelConfig, ops: Ops, index: int, channels: int, stride: int, dtype: torch.dtype
    ) -> "_DecoderBlock":
        """Take the block with this number in the checkpoint. It halves its input's `channels`."""
        name = f"decoder.model.{index}.block"
        narrower = channels // 2
        scale, shift = _rate_condition(weights, config, index, channels)
        kernel, bias = _convolution(weights, f"{name}.1", channels, narrower, 2 * stride, outputs=narrower)
        # A transposed kernel's second half is what a step adds to the next step's outputs.
        matrix = kernel.view(channels, narrower, 2, stride).flip(2).permute(3, 1, 2, 0).reshape(-1, 2 * channels)
        alpha = _alpha(weights, f"{name}.0", channels)
        units = [ops.prepare_unit(unit) for unit in _units(weights, name, 2, narrower, dtype)]
        packed = pack_weight(matrix.to(dtype), many_rows=True)
        return cls(scale, shift, alpha, packed, bias.repeat(stride).to(dtype), units)


class VAEDecoder:
    """Turns latents into audio, for many streams at once."""

    def __init__(self, weights: Weights, config: ModelConfig, ops: Ops, dtype: torch.dtype) -> None:
        self.ops = ops
        self.dtype = dtype
        self.device = weights.device
        vae = config.audio_vae_config
        kernel, self.first_bias = _convolution(weights, "decoder.model.0", vae.latent_dim, 1, TAPS)
        self.first_taps = _taps(kernel)
        kernel, bias = _convolution(weights, "decoder.model.1", vae.decoder_dim, vae.latent_dim, 1)
        self.widening_matrix = kernel[:, :, 0].to(dtype)
        self.widening_bias = bias.to(dtype)
        self._tail_shapes = [(TAPS - 1, vae.latent_dim)]
        if vae.sr_bin_boundaries is not None:
            weights.take("decoder.sr_bin_boundaries", len(vae.sr_bin_boundaries))  # The config has the same values.

        self.blocks: list[_DecoderBlock] = []
        channels = vae.decoder_dim
        for index, stride in enumerate(vae.decoder_rates, 2):
            block = _DecoderBlock.take(weights, config, ops, index, channels, stride, dtype)
            self.blocks.append(block)
            self._tail_shapes += [(1, channels), *_unit_tails(channels // 2)]
            channels //= 2

        last = len(vae.decoder_rates) + 2
        self.last_alpha = _alpha(weights, f"decoder.model.{last}", channels)
        kernel, self.last_bias = _convolution(weights, f"decoder.model.{last + 1}", 1, channels, TAPS)
        self.last_taps = _taps(kernel)
        self._tail_shapes.append((TAPS - 1, channels))

    def new_states(self, count: int) -> list[Tensor]:
        """Return room for the tails of `count` streams, each as at a stream's start."""
        return [torch.zeros(count, *shape, dtype=self.dtype, device=self.device) for shape in self._tail_shapes]

    def decode_whole(self, latents: Tensor) -> Tensor:
        """Decode one stream from its start, from `[frames, feat_dim]` to `[samples]`."""
        read = torch.tensor([0], device=self.device)
        write = torch.tensor([1], device=self.device)
        return self(latents[None].to(self.device), self.new_states(2), read, write)[0]

    def __call__(self, latents: Tensor, states: list[Tensor], read: Tensor, write: Tensor) -> Tensor:
        """Decode `[rows, frames, feat_dim]` to float32 `[rows, samples]`.

        Each row continues from the entry of `states` that `read` names, and overwrites the one that `write` names.
        """
        tails = (Tails(store, read, write) for store in states)
        x = self.ops.depthwise(latents.to(self.dtype), self.first_taps, self.first_bias, next(tails))
        x = F.linear(x, self.widening_matrix, self.widening_bias)
        for block in self.blocks:
            pairs = self.ops.snake_pairs(x, block.scale, block.shift, block.alpha, next(tails))
            x = dense_product(pairs, block.matrix, self.dtype, block.bias).view(len(x), -1, x.size(2) // 2)
            for unit in block.units:
                x = unit(x, next(tails))
        return self.ops.waveform(x, self.last_alpha, self.last_taps, self.last_bias, next(tails))


@dataclass(frozen=True)
class _Strided:
    """One of the encoder's dense convolutions."""

    kernel: Tensor  # [out, in, size]
    bias: Tensor
    stride: int

    def __call__(self, x: Tensor, tails: Tails) -> Tensor:
        """Convolve `x`, continuing from `tails` and leaving its own end there."""
        windows = tails.carry(x).unfold(1, self.kernel.size(2), self.stride)
        return F.linear(windows.flatten(2), self.kernel.flatten(1), self.bias)


class VAEEncoder:
    """Turns a clip into latents. It is always float32 and plain PyTorch, since it runs only once for each voice."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.device = weights.device
        self.window = config.encoder_patch_samples * max(1, _ENCODER_WINDOW_SAMPLES // config.encoder_patch_samples)
        vae = config.audio_vae_config
        channels = vae.encoder_dim
        self.first = _Strided(*_convolution(weights, "encoder.block.0", channels, 1, TAPS), stride=1)
        self._tail_shapes = [(TAPS - 1, 1)]
        self.blocks: list[tuple[list[ResidualUnit], Tensor, _Strided]] = []
        for index, stride in enumerate(vae.encoder_rates, 1):
            name = f"encoder.block.{index}.block"
            units = _units(weights, name, 0, channels, torch.float32)
            downsample = _Strided(*_convolution(weights, f"{name}.4", 2 * channels, channels, 2 * stride), stride)
            self.blocks.append((units, _alpha(weights, f"{name}.3", channels), downsample))
            history = stride if config.is_v2 else 2 * math.ceil(stride / 2)
            self._tail_shapes += [*_unit_tails(channels), (history, channels)]
            channels *= 2
        self.mean = _Strided(*_convolution(weights, "encoder.fc_mu", vae.latent_dim, channels, 3), stride=1)
        self._tail_shapes.append((2, channels))
        _convolution(weights, "encoder.fc_logvar", vae.latent_dim, channels, 3)  # Only training reads the variance.

    def __call__(self, samples: Tensor) -> Tensor:
        """Encode `[samples]`, which must be whole patches, to `[frames, feat_dim]`."""
        ops = Ops()
        states = [torch.zeros(2, *shape, device=self.device) for shape in self._tail_shapes]
        read, write = torch.arange(2, device=self.device).view(2, 1)
        latents = []
        for window in samples.to(self.device).view(1, -1, 1).split(self.window, 1):
            tails = (Tails(store, read, write) for store in states)
            x = self.first(window, next(tails))
            for units, alpha, downsample in self.blocks:
                for unit in units:
                    x = ops.residual_unit(x, unit, next(tails))
                x = downsample(snake(x, alpha), next(tails))
            latents.append(self.mean(x, next(tails))[0])
            read, write = write, read  # The next window reads the tails that this one wrote.
        return torch.cat(latents)
