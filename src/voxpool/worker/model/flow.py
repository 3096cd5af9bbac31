"""Flow matching, in which the DiT turns noise into the next patch."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.checkpoint.config import ModelConfig
from voxpool.config import FlowMode
from voxpool.worker.model.linear import Builder, Projection
from voxpool.worker.model.transformer import Middle, Transformer, table_dtype
from voxpool.worker.ops.products import residual_dtype

_NAME = "feat_decoder.estimator"


@dataclass(frozen=True)
class _Evaluation:
    """One pass of the DiT, after which `x -= weight * velocity + earlier_weight * the velocity before it`."""

    time: float
    weight: float
    earlier_weight: float = 0.0
    skips_middle: bool = False


def _schedule(steps: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the time and the step size of each evaluation. The first step, or 4% of many steps, gets none.

    The models are sensitive to how these round, so they are accumulated in `dtype`, as they were in training.
    """
    even = torch.linspace(1, 0, steps + 1, dtype=dtype, device=device)
    grid = even + (torch.cos(torch.pi / 2 * even) - 1 + even)
    times = [grid[0]]
    sizes = []
    for target in grid[1:]:
        sizes.append(times[-1] - target)
        times.append(times[-1] - sizes[-1])
    motionless = max(1, int(0.04 * (steps + 1)))  # The official solver takes the first velocities to be zero.
    return torch.stack(times[motionless:-1]), torch.stack(sizes[motionless:])


def _plan_evaluations(times: list[float], sizes: list[float], mode: FlowMode) -> list[_Evaluation]:
    """Return what the solver that `mode` names does at each of the times."""
    evaluations = []
    for index, (time, size) in enumerate(zip(times, sizes, strict=True)):
        # On a very fine grid, rounding leaves some steps with no size, and nothing can be extrapolated over those.
        if mode == "fast" and index >= 1 and sizes[index - 1]:
            correction = size * size / (2 * sizes[index - 1])  # This is the second-order Adams-Bashforth method.
            evaluations.append(_Evaluation(time, size + correction, -correction))
        elif mode == "fastest" and index >= 2 and index % 2 == 0 and sizes[index - 2]:
            evaluations.append(_Evaluation(time, size, skips_middle=True))
        else:
            evaluations.append(_Evaluation(time, size))
    return evaluations


def _extrapolate(known: list[tuple[float, Tensor]], time: float) -> Tensor:
    """Return the value at `time` on the line through two `known` pairs of a time and a value."""
    (first_time, first), (second_time, second) = known
    return torch.lerp(first, second, (time - first_time) / (second_time - first_time))


def _embed_times(builder: Builder, name: str, times: Tensor, width: int) -> Tensor:
    """Take the named MLP's weights from the checkpoint, and return its float32 output for each time's sinusoids."""

    def linear(layer: str, x: Tensor) -> Tensor:
        weight = builder.weights.take(f"{_NAME}.{name}.{layer}.weight", width, width)
        bias = builder.weights.take(f"{_NAME}.{name}.{layer}.bias", width)
        return F.linear(x, weight, bias)

    half = width // 2
    exponents = torch.arange(half, dtype=times.dtype, device=times.device) * -(math.log(10000) / (half - 1))
    angles = 1000 * times[:, None] * torch.exp(exponents)
    sinusoids = torch.cat([angles.sin(), angles.cos()], 1).float()
    return linear("linear_2", F.silu(linear("linear_1", sinusoids)))


class Flow:
    """Draws patches by integrating the DiT's velocity, with classifier-free guidance.

    The DiT's tokens are the LMs' outputs, the time, the previous patch and the noisy patch. Before VoxCPM2, the LMs'
    outputs and the time are added into one token. Each row runs as two sequences: with the LMs' outputs, and with
    zeros in their place.

    The mode "fast" takes a fifth fewer `steps`. "fastest" becomes "exact" for a DiT of fewer than three layers.
    """

    def __init__(self, builder: Builder, config: ModelConfig, rope: Tensor, steps: int, mode: FlowMode) -> None:
        self.config = config
        self.ops = builder.ops
        self.dtype = builder.dtype
        has_middle_layers = config.dit.layers >= 3
        self.mode: FlowMode = "exact" if mode == "fastest" and not has_middle_layers else mode

        width = config.dit.width
        self.from_base_lm = builder.projection("lm_to_dit_proj", width, config.base_lm.width)
        self.from_residual_lm = builder.projection("res_to_dit_proj", width, config.base_lm.width)
        self.from_previous = builder.projection(f"{_NAME}.cond_proj", width, config.feat_dim)
        self.from_noisy = builder.projection(f"{_NAME}.in_proj", width, config.feat_dim)
        self.to_velocity = builder.projection(f"{_NAME}.out_proj", config.feat_dim, width)
        self.dit = Transformer(builder, f"{_NAME}.decoder", config.dit, config.lm_config, rope)

        self._noisy_tokens = range(config.dit_tokens - config.patch_size, config.dit_tokens)
        self._previous_tokens = range(self._noisy_tokens.start - config.patch_size, self._noisy_tokens.start)
        self._time_token = self._previous_tokens.start - 1

        if self.mode == "fast":  # A second-order solver is as accurate with four steps as Euler's is with five.
            steps = round(0.8 * steps)
        times, sizes = _schedule(steps, table_dtype(self.dtype), builder.weights.device)
        mean_mode = config.dit_config.dit_mean_mode if config.is_v2 else config.dit_mean_mode
        deltas = sizes if mean_mode else torch.zeros_like(sizes)
        embedded = _embed_times(builder, "time_mlp", times, width)
        embedded += _embed_times(builder, "delta_time_mlp", deltas, width)
        self._time_embeddings = embedded.to(residual_dtype(self.dtype))
        self._evaluations = _plan_evaluations(times.tolist(), sizes.tolist(), self.mode)

    def __call__(
        self,
        base_output: Tensor,
        residual_output: Tensor,
        previous: Tensor,
        noise: Tensor,
        guidance: Tensor,
        adapters: Tensor | None,
    ) -> Tensor:
        """Return each row's next patch. It, `previous` and `noise` are float32 `[rows, patch_size, feat_dim]`."""
        tokens = self._conditions(base_output, residual_output, previous, adapters)
        time_token = tokens[:, :, self._time_token]
        without_time = time_token.clone()

        x = noise.flatten(1)
        rounded = x.to(self.dtype)
        earlier_velocity = torch.zeros_like(x) if self.mode == "fast" else None
        middles: list[tuple[float, Tensor]] = []  # What the middle layers added, the last two times that they ran.
        for time_embedding, evaluation in zip(self._time_embeddings, self._evaluations, strict=True):
            torch.add(without_time, time_embedding, out=time_token)
            self._write_patch(tokens, self._noisy_tokens, self.from_noisy, rounded)
            middle = None
            if self.mode == "fastest":
                middle = Middle(_extrapolate(middles, evaluation.time) if evaluation.skips_middle else None)
            hidden = self.dit.local(tokens.flatten(0, 1), self._noisy_tokens, adapters, middle)
            if middle is not None and middle.added is not None and not evaluation.skips_middle:
                middles = [*middles[-1:], (evaluation.time, middle.added)]
            velocities = self.to_velocity(hidden).view(len(x), 2, -1)
            x, rounded = self.ops.guided_step(
                x, velocities, guidance, evaluation.weight, earlier_velocity, evaluation.earlier_weight
            )
        return x.view(noise.shape)

    def _conditions(
        self, base_output: Tensor, residual_output: Tensor, previous: Tensor, adapters: Tensor | None
    ) -> Tensor:
        """Return the DiT's tokens `[rows, 2, tokens, width]`, still without the time and the noisy patch."""
        tokens = self._time_embeddings.new_zeros(len(previous), 2, self.config.dit_tokens, self.config.dit.width)
        from_base = self.from_base_lm(base_output, adapters)
        from_residual = self.from_residual_lm(residual_output, adapters)
        if self.config.is_v2:
            tokens[:, 0, 0] = from_base
            tokens[:, 0, 1] = from_residual
        else:
            tokens[:, 0, 0] = from_base + from_residual
        self._write_patch(tokens, self._previous_tokens, self.from_previous, previous.to(self.dtype))
        return tokens

    def _write_patch(self, tokens: Tensor, places: range, projection: Projection, patches: Tensor) -> None:
        """Project each row's patch, and write its frames into these places of both its sequences."""
        frames = projection(patches.view(-1, self.config.feat_dim))
        tokens[:, :, places.start : places.stop] = frames.view(len(tokens), 1, len(places), -1)
