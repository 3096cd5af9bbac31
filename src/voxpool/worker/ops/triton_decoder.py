"""The audio decoder's operations as Triton kernels. `Ops` says what each computes."""

from typing import Any

import torch
from torch import Tensor

from voxpool.worker.ops.decoder import PreparedUnit
from voxpool.worker.ops.kernels import vae
from voxpool.worker.ops.launcher import Launcher
from voxpool.worker.ops.operands import ResidualUnit, Tails
from voxpool.worker.ops.tiles import block_size, count_blocks

_OPTIONAL_PARTS = ("alpha_in", "alpha_out", "pointwise", "bias", "skip")


class TritonDecoder(Launcher):
    """Launches a kernel for each of the decoder's streaming layers, over `[rows, steps, channels]`."""

    def depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        """Return a causal convolution of each channel."""
        out = torch.empty_like(x)
        self._convolve(x, tails, 1, 64, taps=taps, taps_bias=bias, out=out)
        return out

    def residual_unit(self, x: Tensor, unit: ResidualUnit, tails: Tails) -> Tensor:
        """Return `x` plus what the unit makes of it. For a wide unit, cuBLAS runs the pointwise convolution."""
        width = x.size(2)
        out = torch.empty_like(x)
        parts = {name: getattr(unit, name) for name in ("alpha_in", "taps", "taps_bias", "alpha_out", "bias")}
        if width <= 128:  # A wider matrix leaves room in shared memory for too few blocks.
            self._convolve(x, tails, unit.dilation, block_size(width, 32), out=out, pointwise=unit.pointwise, **parts)
            return out
        skip = torch.empty_like(x)
        self._convolve(x, tails, unit.dilation, 128, out=out, skip=skip, **parts)
        skip.view(-1, width).addmm_(out.view(-1, width), unit.pointwise.T)
        return skip

    def prepare_unit(self, unit: ResidualUnit) -> PreparedUnit:
        """Return `residual_unit` for these weights, which the kernel reads as they are."""
        return lambda x, tails: self.residual_unit(x, unit, tails)

    def snake_pairs(self, x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor, tails: Tails) -> Tensor:
        """Return Snake of `x * scale + shift`, each step after the one before it: `[rows, steps, 2 * channels]`."""
        rows, length, width = x.shape
        out = x.new_empty(rows, length, 2 * width)
        self._launch(
            vae.snake_pairs,
            (count_blocks(length, 32), count_blocks(width, 64), rows),
            *(x, scale, shift, alpha, out, tails.store, tails.read, tails.write, length, width),
            FAST=self._on_gpu,
            BLOCK_T=32,
            BLOCK_C=64,
        )
        return out

    def waveform(self, x: Tensor, alpha: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        """Apply Snake, a causal convolution down to one channel, and tanh, and return float32 `[rows, steps]`."""
        out = x.new_empty(x.shape[:2], dtype=torch.float32)
        self._convolve(x, tails, 1, block_size(x.size(2)), alpha_in=alpha, taps=taps, taps_bias=bias, out=out)
        return out

    def _convolve(self, x: Tensor, tails: Tails, dilation: int, block_channels: int, **parts: Any) -> None:
        """Launch `vae.convolve`, which writes `parts["out"]` and the new tails. `parts` are its tensors, by name."""
        rows, length, width = x.shape
        lanes = max(1, 256 // block_channels)  # Each thread then has two channels.
        # A block's steps are unrolled, which is slow to compile. Only the pointwise product needs many at once.
        has_pointwise = "pointwise" in parts
        block_steps = 16 if has_pointwise else 8
        # Each run starts by activating six earlier steps again, so runs are as long as still fills the card.
        filling_run = x.numel() // (lanes * block_channels * 8 * self.card.processors)
        longest_run = min(256, max(block_steps, filling_run))
        steps = count_blocks(length, dilation)
        run = count_blocks(steps, count_blocks(steps, longest_run) * block_steps) * block_steps
        segments = count_blocks(steps, run)
        self._launch(
            vae.convolve,
            (count_blocks(rows * segments * dilation, lanes), count_blocks(width, block_channels)),
            x,
            **(dict.fromkeys(_OPTIONAL_PARTS) | parts),
            tails=tails.store,
            read=tails.read,
            write=tails.write,
            rows=rows,
            length=length,
            dilation=dilation,
            segments=segments,
            run=run,
            WIDTH=width,
            TO_WAVEFORM=parts["out"].ndim == 2,
            FAST=self._on_gpu,
            LANES=lanes,
            BLOCK_T=block_steps,
            BLOCK_C=block_channels,
            STAGES=3 if has_pointwise else 1,
        )
