"""Matrix products with 16-bit, int8 or fp8 weights, split along their depth or with SwiGLU in the epilogue."""

import triton
import triton.language as tl

from voxpool.ops.kernels.overlap import prefetch, wait_for_inputs


@triton.jit
def _weight_rows(columns: tl.tensor, num_columns: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """A gated product takes the gate's and the other half's rows in turn, so that each pair lands in one thread."""
    columns = columns % num_columns
    return columns // 2 + columns % 2 * (num_columns // 2) if GATED else columns


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    prefetch_depth: tl.tensor,
    GATED: tl.constexpr,
    EVEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: row blocks, column blocks, splits. `out` is `[splits, rows, columns]`."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column, first = tl.program_id(1) * BLOCK_N, tl.program_id(2) * split_depth
    weight_rows = _weight_rows(first_column + tl.arange(0, BLOCK_N), num_columns, GATED)
    if OVERLAP:  # noqa: SIM102 (one condition is decided when compiling, the other when running)
        # The weights depend on no earlier kernel. With few rows, fetching them is the whole cost.
        if (prefetch_depth > 0) & (tl.program_id(0) == 0):
            threads: tl.constexpr = tl.extra.cuda.num_threads()
            lanes = tl.arange(0, max(threads, BLOCK_N))
            piece = prefetch_depth // max(1, threads // BLOCK_N)
            starts = _weight_rows(first_column + lanes % BLOCK_N, num_columns, GATED) * depth + lanes // BLOCK_N * piece
            prefetch(weight + first + starts, piece * (weight.dtype.element_ty.primitive_bitwidth // 8))
    wait_for_inputs(OVERLAP, LONG=True)

    steps = first + tl.arange(0, BLOCK_K)
    x_block = x + rows[:, None] * depth + steps[None, :]
    weight_block = weight + weight_rows[None, :] * depth + steps[:, None]
    live = rows[:, None] < num_rows
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for offset in range(0, split_depth, BLOCK_K):
        if EVEN:
            a, b = tl.load(x_block, live, 0.0), tl.load(weight_block)
        else:
            inside = steps + offset < depth
            a, b = tl.load(x_block, live & inside[None, :], 0.0), tl.load(weight_block, inside[:, None], 0.0)
        if weight.dtype.element_ty == tl.int8:
            scales = tl.load(weight_scales + (first + offset) // 128 * num_columns + weight_rows)
            total += tl.dot(a, b.to(a.dtype)) * scales[None, :]
        else:
            total = tl.dot(a, b, total)
        x_block += BLOCK_K
        weight_block += BLOCK_K
    if x_scales is not None:
        total *= tl.load(x_scales + rows[:, None], live) * tl.load(weight_scales + weight_rows)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = gate * tl.sigmoid(gate) * up
        width = num_columns // 32 * 16  # the same as half, but known to be aligned
        columns = first_column // 2 + tl.arange(0, BLOCK_N // 2)
    else:
        width = num_columns
        columns = first_column + tl.arange(0, BLOCK_N)
    at = (tl.program_id(2) * num_rows + rows[:, None]) * width + columns[None, :]
    tl.store(out + at, total, live & (columns[None, :] < width))
