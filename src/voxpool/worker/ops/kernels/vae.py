"""The decoder's streaming convolutions over `[rows, steps, channels]`."""

import triton
import triton.language as tl

from voxpool.worker.ops.kernels.overlap import wait_for_inputs


@triton.jit
def _snake(x: tl.tensor, alpha: tl.tensor, inverse: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Return `x + sin²(alpha * x) * inverse`."""
    if FAST:  # The hardware's sine errs far less than float16 rounds.
        sine = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=r,r", [alpha * x], tl.float32, True, 1)
    else:
        sine = tl.sin(alpha * x)
    return x + sine * sine * inverse


@triton.jit
def _load_alpha(alpha: tl.tensor, channels: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load Snake's frequencies, and return them with their inverses."""
    values = tl.load(alpha + channels, inside, 1.0)
    return values, 1 / (values + 1e-9)


@triton.jit
def _load_steps(
    row: tl.tensor, tail_end: tl.tensor, steps: tl.tensor, channels: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load these steps of a stream. Negative ones reach back into its tail."""
    return tl.load(tl.where(steps >= 0, row, tail_end) + steps * WIDTH + channels, live, 0.0)


@triton.jit
def _filter(window: tl.tuple, weights: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Add to `total` the seven activations in `window`, each times its tap."""
    for tap in tl.static_range(7):
        total += window[tap] * weights[tap]
    return total


@triton.jit
def _stack(parts: tl.tuple) -> tl.tensor:
    """Join 2**n tensors into one, with n further axes of size 2. Each value stays in the thread that holds it."""
    if len(parts) == 1:
        return parts[0]
    else:
        even = ()
        odd = ()
        for index in tl.static_range(0, len(parts), 2):
            even += (parts[index],)
            odd += (parts[index + 1],)
        return tl.join(_stack(even), _stack(odd))


@triton.jit(do_not_specialize=["rows", "length", "dilation", "segments", "run"])
def convolve(
    x: tl.tensor,
    alpha_in: tl.tensor,
    taps: tl.tensor,
    taps_bias: tl.tensor,
    alpha_out: tl.tensor,
    pointwise: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    skip: tl.tensor,
    tails: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    dilation: tl.tensor,
    segments: tl.tensor,
    run: tl.tensor,
    WIDTH: tl.constexpr,
    TO_WAVEFORM: tl.constexpr,
    FAST: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Run a depthwise convolution of 7 taps, with whichever of the parts around it are not None.

    A lane walks `run` steps of one stream, a dilation apart, and keeps its last six activations in registers, so that
    it computes each Snake once. A stream takes `segments * dilation` lanes. Grid: blocks of lanes, channel blocks.

    With `pointwise`, this is a whole residual unit. With `skip`, it leaves the input plus `bias` there instead, for a
    separate pointwise product to add to. With `TO_WAVEFORM`, it sums the channels and writes their tanh. It continues
    from the tails that `read` names, and leaves new ones where `write` says.
    """
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    streams = lanes // (segments * dilation)
    first = tl.where(streams < rows, lanes // dilation % segments * run * dilation + lanes % dilation, length)
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = channels < WIDTH if WIDTH % BLOCK_C else True
    # Each lane loads its own copy of the parameters, which puts them in the same threads as its activations.
    own = channels + 0 * lanes
    weights = ()
    for tap in tl.static_range(7):
        weights += (tl.load(taps + tap * WIDTH + own, inside, 0.0),)
    offset = 0.0 if TO_WAVEFORM else tl.load(taps_bias + own, inside, 0.0)
    if alpha_in is not None:
        first_alpha, first_inverse = _load_alpha(alpha_in, own, inside)
    if alpha_out is not None:
        second_alpha, second_inverse = _load_alpha(alpha_out, own, inside)
    if pointwise is not None:
        matrix = tl.load(pointwise + channels * WIDTH + channels.T, (channels < WIDTH) & (channels.T < WIDTH), 0.0)
    wait_for_inputs(OVERLAP, LONG=True)

    history = 6 * dilation
    row = x + streams * length * WIDTH
    tail_end = tails + (tl.load(read + streams, streams < rows, 0).to(tl.int32) + 1) * history * WIDTH
    window = ()
    for back in tl.static_range(6, 0, -1):
        value = _load_steps(row, tail_end, first - back * dilation, channels, (first < length) & inside, WIDTH)
        value = value.to(tl.float32)
        window += (value if alpha_in is None else _snake(value, first_alpha, first_inverse, FAST),)

    for done in tl.range(0, run, BLOCK_T, num_stages=STAGES):
        start = first + done * dilation
        at = (streams * length + start) * WIDTH + channels
        stride = dilation * WIDTH
        inputs = ()
        results = ()
        for index in tl.static_range(BLOCK_T):
            inputs += (tl.load(x + at + index * stride, (start < length - index * dilation) & inside, 0.0),)
        for index in tl.static_range(BLOCK_T):
            value = inputs[index].to(tl.float32)
            window += (value if alpha_in is None else _snake(value, first_alpha, first_inverse, FAST),)
            total = _filter(window, weights, offset)
            window = window[1:]
            if alpha_out is not None:
                total = _snake(total, second_alpha, second_inverse, FAST)
            if TO_WAVEFORM:
                results += (tl.sum(total, 1, keep_dims=True),)
            elif pointwise is not None:
                results += (total.to(matrix.dtype),)
            else:
                live = (start < length - index * dilation) & inside
                tl.store(out + at + index * stride, total, live)
                if skip is not None:
                    tl.store(skip + at + index * stride, value + tl.load(bias + own, inside), live)

        steps = start + tl.arange(0, BLOCK_T)[None, :] * dilation
        places = (streams * length + steps).reshape(LANES * BLOCK_T, 1)
        exists = (steps < length).reshape(LANES * BLOCK_T, 1)
        if TO_WAVEFORM:
            summed = _stack(results).reshape(LANES * BLOCK_T, 1) + tl.load(taps_bias)
            tl.store(out + places, 2 * tl.sigmoid(2 * summed) - 1, exists)
        elif pointwise is not None:
            mixed = _stack(results).reshape(LANES, BLOCK_C, BLOCK_T).permute(0, 2, 1).reshape(LANES * BLOCK_T, BLOCK_C)
            before = tl.load(x + places * WIDTH + channels, exists & inside)
            added = (tl.dot(mixed, matrix) + tl.load(bias + channels, inside)).to(before.dtype)
            tl.store(out + places * WIDTH + channels, before + added, exists & inside)

    # Leave each stream's last steps as the tail that its next call continues from.
    for stream in range(tl.program_id(0), rows, tl.num_programs(0)):
        kept = tl.arange(0, 64)[:, None]  # The longest tail has 54 steps.
        keep = (kept < history) & inside
        old_end = tails + (tl.load(read + stream) + 1) * history * WIDTH
        values = _load_steps(x + stream * length * WIDTH, old_end, length - history + kept, channels, keep, WIDTH)
        tl.store(tails + (tl.load(write + stream) * history + kept) * WIDTH + channels, values, keep)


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
    """Write Snake of `x * scale + shift`, each step joined to the one before. Grid: step blocks, channel blocks, rows.

    The step before the first is read from `tails`, and the last one is left there.
    """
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
