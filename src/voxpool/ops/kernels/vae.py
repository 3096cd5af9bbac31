"""The decoder's streaming convolutions over `[rows, steps, channels]`. Grid: step blocks, channel blocks, rows."""

import triton
import triton.language as tl

from voxpool.ops.kernels.overlap import wait_for_inputs


@triton.jit
def _snake(x: tl.tensor, alpha: tl.tensor, inverse: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:  # the hardware's sine errs far less than float16 rounds
        sine = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=r,r", [alpha * x], tl.float32, True, 1)
    else:
        sine = tl.sin(alpha * x)
    return x + sine * sine * inverse


@triton.jit
def _load_alpha(alpha: tl.tensor, channels: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    values = tl.load(alpha + channels, inside, 1.0)
    return values, 1 / (values + 1e-9)


@triton.jit
def _load_steps(
    row: tl.tensor, tail_end: tl.tensor, steps: tl.tensor, channels: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Negative steps reach back into the tail."""
    return tl.load(tl.where(steps >= 0, row, tail_end) + steps * WIDTH + channels, live, 0.0)


@triton.jit(do_not_specialize=["length", "dilation"])
def convolve(
    x: tl.tensor,
    alpha_in: tl.tensor,
    taps: tl.tensor,
    taps_bias: tl.tensor,
    alpha_out: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    skip: tl.tensor,
    tails: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    length: tl.tensor,
    dilation: tl.tensor,
    WIDTH: tl.constexpr,
    TO_WAVEFORM: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A depthwise convolution of 7 taps, with whichever of the parts around it are not None.

    In a residual unit it leaves the input plus `bias` in `skip`, for the pointwise product to add to.
    """
    wait_for_inputs(OVERLAP, LONG=True)
    stream, history = tl.program_id(2), 6 * dilation
    row = x + stream * length * WIDTH
    tail_end = tails + (tl.load(read + stream) + 1) * history * WIDTH
    steps = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = channels < WIDTH
    live = (steps < length) & inside

    if alpha_in is not None:
        alpha, inverse = _load_alpha(alpha_in, channels, inside)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(7):
        current = _load_steps(row, tail_end, steps - (6 - tap) * dilation, channels, live, WIDTH).to(tl.float32)
        activated = current if alpha_in is None else _snake(current, alpha, inverse, FAST)
        total += activated * tl.load(taps + tap * WIDTH + channels, inside, 0.0)

    at = (stream * length + steps) * WIDTH + channels
    if TO_WAVEFORM:
        sample = 2 * tl.sigmoid(2 * (tl.sum(total, 1, keep_dims=True) + tl.load(taps_bias))) - 1
        tl.store(out + stream * length + steps, sample, steps < length)
    else:
        total += tl.load(taps_bias + channels, inside, 0.0)
        if alpha_out is not None:
            alpha, inverse = _load_alpha(alpha_out, channels, inside)
            total = _snake(total, alpha, inverse, FAST)
            tl.store(skip + at, current + tl.load(bias + channels, inside, 0.0), live)
        tl.store(out + at, total, live)

    new_tail = tails + tl.load(write + stream) * history * WIDTH
    for first in range(tl.program_id(0) * BLOCK_T, history, tl.num_programs(0) * BLOCK_T):
        kept = first + tl.arange(0, BLOCK_T)[:, None]
        keep = (kept < history) & inside
        values = _load_steps(row, tail_end, length - history + kept, channels, keep, WIDTH)
        tl.store(new_tail + kept * WIDTH + channels, values, keep)


@triton.jit(do_not_specialize=["length"])
def snake_pairs(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    alpha_in: tl.tensor,
    out: tl.tensor,
    tails: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    FAST: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP, LONG=True)
    stream = tl.program_id(2)
    steps = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = channels < width
    live = (steps < length) & inside
    alpha, inverse = _load_alpha(alpha_in, channels, inside)
    values = tl.load(x + (stream * length + steps) * width + channels, live).to(tl.float32)
    values = _snake(
        values * tl.load(scale + channels, inside) + tl.load(shift + channels, inside), alpha, inverse, FAST
    )

    # A step ends its own pair, and begins the next step's, which may belong to the next call.
    pair = out + (stream * length + steps) * 2 * width + channels
    tl.store(pair + width, values, live)
    tl.store(pair + 2 * width, values, (steps < length - 1) & inside)
    tl.store(tails + tl.load(write + stream) * width + 0 * steps + channels, values, (steps == length - 1) & inside)
    if tl.program_id(0) == 0:
        before = tl.load(tails + tl.load(read + stream) * width + channels, inside)
        tl.store(out + stream * length * 2 * width + channels, before, inside)
