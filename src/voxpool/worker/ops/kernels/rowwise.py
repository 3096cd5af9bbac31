"""Kernels in which a block holds whole rows: norms, activations, rounding to 8 bits, and the flow's step."""

import triton
import triton.language as tl

from voxpool.worker.ops.kernels.overlap import wait_for_inputs
from voxpool.worker.ops.kernels.rounding import load_hadamard, rows_to_int8


@triton.jit
def _store_rows(
    out: tl.tensor,
    out_scales: tl.tensor,
    rotation: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    at: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
) -> None:
    """Store rows in the format of `out`, with their scales. In fp8, a row's length becomes fp8's largest number."""
    if rotation is not None:
        values, scales = rows_to_int8(values, rotation)
        tl.store(out_scales + rows, scales, live)
    elif out_scales is not None:
        scales = tl.maximum(tl.sqrt(tl.sum(values * values, 1, keep_dims=True)), 1e-10) / 448.0
        tl.store(out_scales + rows, scales, live)
        values *= 1 / scales
    tl.store(out + at, values, inside)


@triton.jit
def _block_rows(block: tl.tensor, num_rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the numbers `[ROWS, 1]` of this block's rows, and which of them exist."""
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    if ROWS == 1:
        return rows, tl.full((1, 1), True, tl.int1)
    else:
        return rows, rows < num_rows


@triton.jit
def _rsqrt(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Do what `tl.rsqrt` does, without reading CUDA's math library, which holds up the other compiling threads."""
    if FAST:
        return tl.inline_asm_elementwise("rsqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return tl.rsqrt(x)


@triton.jit(do_not_specialize=["num_rows"])
def add_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    hadamard: tl.tensor,
    new_residual: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    branch_scale: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    FAST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add a branch's parts to the residual stream, and write the sum and its RMS norm. Grid: blocks of rows."""
    rows, live = _block_rows(tl.program_id(0), num_rows, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    at = rows * width + columns
    inside = live & (columns < width)
    gains = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
    rotation = None if hadamard is None else load_hadamard(hadamard)
    wait_for_inputs(OVERLAP)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if PARTS > 0:
        for part in tl.static_range(PARTS):
            x += tl.load(branch + part * num_rows * width + at, inside, 0.0).to(tl.float32) * branch_scale
        tl.store(new_residual + at, x, inside)
    normed = x * _rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps, FAST) * gains
    _store_rows(out, out_scales, rotation, rows, live, at, normed, inside)


@triton.jit(do_not_specialize=["num_rows"])
def activate(
    x: tl.tensor,
    hadamard: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write SwiGLU of each row's two halves, or the row itself, in the format of `out`. Grid: blocks of rows."""
    rotation = None if hadamard is None else load_hadamard(hadamard)
    wait_for_inputs(OVERLAP)
    # The blocks run backwards, since the rows that were written last are still in the L2 cache.
    rows, live = _block_rows(tl.num_programs(0) - 1 - tl.program_id(0), num_rows, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = live & (columns < width)
    source = x + rows * width * (2 if GATED else 1) + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(source + width, inside, 0.0).to(tl.float32)
    _store_rows(out, out_scales, rotation, rows, live, rows * width + columns, values, inside)


@triton.jit
def guided_step(
    x: tl.tensor,
    velocities: tl.tensor,
    guidance: tl.tensor,
    earlier: tl.tensor,
    out: tl.tensor,
    rounded_out: tl.tensor,
    dt: tl.tensor,
    earlier_dt: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Move `x` one step along the guided velocity, as `Ops.guided_step` does. Grid: rows."""
    wait_for_inputs(OVERLAP)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    at = row * size + columns
    inside = columns < size
    conditional = tl.load(velocities + row * size + at, inside, 0.0).to(tl.float32)
    plain = tl.load(velocities + (row + 1) * size + at, inside, 0.0).to(tl.float32)
    plain *= tl.sum(conditional * plain) / (tl.sum(plain * plain) + 1e-8)
    velocity = plain + tl.load(guidance + row) * (conditional - plain)
    moved = tl.load(x + at, inside) - dt * velocity
    if earlier is not None:
        moved -= earlier_dt * tl.load(earlier + at, inside)
        tl.store(earlier + at, velocity, inside)
    tl.store(out + at, moved, inside)
    tl.store(rounded_out + at, moved, inside)
