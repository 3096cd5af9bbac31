"""The audio decoder's operations in plain PyTorch, over activations `[rows, steps, channels]`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.worker.ops.dense import dense_product, pack_weight
from voxpool.worker.ops.operands import ResidualUnit, Tails

PreparedUnit = Callable[[Tensor, Tails], Tensor]

_LEAST_ALPHA = 1e-9  # The official Snake adds this to its frequency before it divides by it.


def snake(x: Tensor, alpha: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `x + sin²(alpha x) / alpha` in `dtype`. It is computed in float32, the dtype of `alpha`."""
    squares = torch.mul(alpha, x).sin_().square_()
    out = squares if dtype == squares.dtype else torch.empty_like(squares, dtype=dtype)
    return torch.addcmul(x, squares, (alpha + _LEAST_ALPHA).reciprocal_(), out=out)


def _convolve_channels(x: Tensor, taps: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """Convolve each channel of `x`. Its first steps are only history, so the result is that much shorter.

    The VAE's encoder relies on the order of this sum. Work folders find their takes by a hash of a clip's latents, so
    those must not change in any bit.
    """
    steps = x.size(1) - dilation * (len(taps) - 1)
    out = x[:, :steps] * taps[0]
    for tap in range(1, len(taps)):
        out.addcmul_(x[:, tap * dilation : tap * dilation + steps], taps[tap])
    return out.add_(bias)


class FoldedUnit:
    """A residual unit whose weights are rearranged, so that it passes over its activations half as often.

    Snake of `x` is `(y + sin² y) / alpha`, where `y` is `alpha x`. So the first Snake's division, and the second
    one's multiplication, move into the convolution between them.
    """

    def __init__(self, unit: ResidualUnit) -> None:
        alphas = torch.stack([unit.alpha_in, unit.alpha_out])
        alpha_in, alpha_out = torch.where(alphas.abs() < _LEAST_ALPHA, _LEAST_ALPHA, alphas)
        self._alpha_in = alpha_in
        self._inverse_alpha_out = alpha_out.reciprocal()
        self._dilation = unit.dilation
        taps = unit.taps * (alpha_out / alpha_in)
        self._kernel = taps.T.contiguous().view(-1, 1, 1, len(taps))
        self._kernel_bias = unit.taps_bias * alpha_out
        self._pointwise = pack_weight(unit.pointwise, many_rows=True)
        self._bias = unit.bias.to(unit.pointwise.dtype)
        # A CPU convolves fastest with channels last. On a GPU, that layout leads to a slow dilated kernel of cuDNN's.
        self._layout = torch.channels_last if taps.is_cpu else torch.contiguous_format

    def __call__(self, x: Tensor, tails: Tails) -> Tensor:
        """Return what `DecoderOps.residual_unit` does."""
        joined = tails.carry(x)
        rows, steps, channels = joined.shape
        # The convolution sees an image of one line. The multiplications before and after it change the layout.
        image = torch.empty(rows, channels, 1, steps, device=x.device, memory_format=self._layout)
        torch.mul(joined, self._alpha_in, out=image[:, :, 0].mT)
        self._add_squared_sine(image)
        image = F.conv2d(image, self._kernel, self._kernel_bias, dilation=(1, self._dilation), groups=channels)
        self._add_squared_sine(image)
        activated = torch.mul(image[:, :, 0].mT, self._inverse_alpha_out, out=x.new_empty(x.shape))
        return dense_product(activated, self._pointwise, x.dtype, self._bias).add_(x)

    @staticmethod
    def _add_squared_sine(y: Tensor) -> None:
        """Turn `y` into `y + sin² y`, in place."""
        sine = y.sin()
        y.addcmul_(sine, sine)


class DecoderOps:
    """The layers of the audio decoder. Each continues from its `tails`, and leaves its own end there."""

    def depthwise(self, x: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        """Return a causal convolution of each channel."""
        return _convolve_channels(tails.carry(x), taps, bias, 1).to(x.dtype)

    def residual_unit(self, x: Tensor, unit: ResidualUnit, tails: Tails) -> Tensor:
        """Return `x` plus its Snake, depthwise convolution, Snake and pointwise convolution."""
        inner = _convolve_channels(snake(tails.carry(x), unit.alpha_in), unit.taps, unit.taps_bias, unit.dilation)
        return F.linear(snake(inner, unit.alpha_out, x.dtype), unit.pointwise, unit.bias.to(x.dtype)).add_(x)

    def prepare_unit(self, unit: ResidualUnit) -> PreparedUnit:
        """Return the fastest function that computes `residual_unit` with these weights."""
        return FoldedUnit(unit)

    def snake_pairs(self, x: Tensor, scale: Tensor, shift: Tensor, alpha: Tensor, tails: Tails) -> Tensor:
        """Return Snake of `x * scale + shift`, each step joined to the one before: `[rows, steps, 2 * channels]`."""
        joined = tails.carry(snake(torch.addcmul(shift, x, scale), alpha, x.dtype))
        return torch.cat([joined[:, :-1], joined[:, 1:]], 2)

    def waveform(self, x: Tensor, alpha: Tensor, taps: Tensor, bias: Tensor, tails: Tails) -> Tensor:
        """Return float32 samples `[rows, steps]`: Snake, a causal convolution down to one channel, and tanh."""
        by_tap = F.linear(snake(tails.carry(x), alpha), taps)
        # A sample is the sum of each tap's value, from the step that lies under that tap.
        under_taps = by_tap.unfold(1, len(taps), 1).diagonal(dim1=2, dim2=3)
        return under_taps.sum(2).add_(bias).tanh_()
