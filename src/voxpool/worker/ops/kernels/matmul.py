"""Matrix products in 16 bits, int8 or fp8, split along their depth or with SwiGLU in the epilogue.

8-bit operands come with scales, as `Quantized` holds them. `GROUP` is the number of an input's columns that share a
scale, or 0 where a whole row does.
"""

import triton
import triton.language as tl

from voxpool.worker.ops.kernels.overlap import wait_for_inputs


@triton.jit
def prefetch(starts: tl.tensor, length: tl.tensor) -> None:
    """Ask the L2 cache for the first KiB of the `length` elements at each of `starts` `[n, 1]`. More was slower."""
    line: tl.constexpr = 128 * 8 // starts.dtype.element_ty.primitive_bitwidth
    lines = starts + tl.minimum(tl.arange(0, 8)[None, :] * line, length - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _group_scales(scales: tl.tensor, column: tl.tensor, num_rows: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Return a pointer to the rows' scales for this column of the input."""
    if GROUP:
        scales += column // GROUP * num_rows
    return scales


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Return the hardware's approximate tanh, which unlike the sigmoid is one instruction."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _swiglu(gate_half: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Return SiLU of twice `gate_half`, times `up`."""
    return (gate_half + gate_half * _tanh(gate_half)) * up


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    gated_bound: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    GATED: tl.constexpr,
    FAST: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_EVERY: tl.constexpr,
    EVEN: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write `x @ weight.T` to `out` `[splits, rows, columns]`, or with `GATED` its SwiGLU. It runs on every card.

    If a split lies in several of the input's groups, its integer sums are scaled after each `SCALE_EVERY` columns.
    With `gated_bound`, SwiGLU's result is written in fp8. Grid: row blocks, column blocks, splits.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tl.program_id(1) * BLOCK_N
    first = tl.program_id(2) * split_depth
    weight_rows = (first_column + tl.arange(0, BLOCK_N)) % num_columns
    if GATED:  # The gate's rows and the other half's come in turn, so that each pair lands side by side.
        weight_rows = weight_rows // 2 + weight_rows % 2 * (num_columns // 2)
    if OVERLAP and tl.program_id(0) == 0:
        prefetch(weight + weight_rows[:, None] * depth + first, split_depth)
    if x_scales is not None:
        column_scales = tl.load(weight_scales + weight_rows)
    if gated_bound is not None:
        bound = tl.load(gated_bound)
    wait_for_inputs(OVERLAP, LONG=True)

    live = rows[:, None] < num_rows
    if x_scales is not None and not SCALE_EVERY:
        row_scales = tl.load(_group_scales(x_scales, first, num_rows, GROUP) + rows[:, None], live, 1.0)
    sum_dtype: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHTS_LEFT else (BLOCK_M, BLOCK_N), sum_dtype)
    scaled_total = tl.zeros(total.shape, tl.float32)
    steps = first + tl.arange(0, BLOCK_K)[None, :]
    x_block = x + rows[:, None] * depth + steps
    weight_block = weight + weight_rows[:, None] * depth + steps
    for offset in tl.range(0, split_depth, BLOCK_K, num_stages=STAGES):
        if EVEN:
            inputs = tl.load(x_block, live, 0.0)
            weights = tl.load(weight_block)
        else:
            inside = steps + offset < depth
            inputs = tl.load(x_block, live & inside, 0.0)
            weights = tl.load(weight_block, inside, 0.0)
        if SCALE_EVERY:
            scales = tl.load(_group_scales(x_scales, first + offset, num_rows, GROUP) + rows, rows < num_rows, 1.0)
        if WEIGHTS_LEFT:
            total = tl.dot(weights, inputs.T, total, out_dtype=sum_dtype)
        else:
            total = tl.dot(inputs, weights.T, total, out_dtype=sum_dtype)
        if SCALE_EVERY and (offset + BLOCK_K) % SCALE_EVERY == 0:
            scaled_total += total * (scales[None, :] if WEIGHTS_LEFT else scales[:, None])
            total = tl.zeros_like(total)
        x_block += BLOCK_K
        weight_block += BLOCK_K
    if SCALE_EVERY:
        total = scaled_total
    if WEIGHTS_LEFT:
        total = total.T
    if SCALE_EVERY:
        total *= column_scales[None, :]
    elif x_scales is not None:
        total *= row_scales * column_scales[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = _swiglu(0.5 * gate, up) if FAST else gate * tl.sigmoid(gate) * up
        width = num_columns // 32 * 16  # This is the same as half, but the compiler knows that it is aligned.
        columns = first_column // 2 + tl.arange(0, BLOCK_N // 2)
    else:
        width = num_columns
        columns = first_column + tl.arange(0, BLOCK_N)
    if gated_bound is not None:
        scales = row_scales * row_scales * bound
        tl.store(out_scales + rows[:, None], scales, live & (first_column == 0))
        total *= 1 / scales
    at = (tl.program_id(2) * num_rows + rows[:, None]) * width + columns[None, :]
    tl.store(out + at, total, live & (columns[None, :] < width))


@triton.jit(do_not_specialize=["num_rows"])
def preloading(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_columns: tl.tensor,
    GROUP: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiply a few rows on Hopper. A block copies all its weights to shared memory while the kernel ahead runs.

    The depth comes in pieces, so that the inputs need room for only one. Grid: column blocks, splits.
    """
    column = tl.program_id(0) * BLOCK_N
    first = tl.program_id(1) * PIECES * BLOCK_K
    rows = tl.arange(0, BLOCK_M)[:, None]
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    pieces = ()
    for index in tl.static_range(PIECES):
        pieces += (weight.load([column, first + index * BLOCK_K]),)
    scales = 1.0 if weight_scales is None else tl.load(weight_scales + columns)
    wait_for_inputs(OVERLAP, LONG=True)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if weight.dtype == tl.int8:
        for index in tl.static_range(PIECES):
            start = first + index * BLOCK_K
            row_scales = tl.load(_group_scales(x_scales, start, num_rows, GROUP) + rows, rows < num_rows)
            total += tl.dot(pieces[index], x.load([0, start]).T) * row_scales.T
    else:
        if x_scales is not None:
            scales *= tl.load(x_scales + rows, rows < num_rows)
        for index in tl.static_range(PIECES):
            total = tl.dot(pieces[index], x.load([0, first + index * BLOCK_K]).T, total)
    tl.store(out + (tl.program_id(1) * num_rows + rows) * num_columns + columns, total.T * scales, rows < num_rows)


@triton.jit(do_not_specialize=["num_rows"])
def gated_persistent(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    gated_bound: tl.tensor,
    out: tl.tensor_descriptor,
    out_scales: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write SwiGLU of a product of many rows on Hopper. Only fp8 inputs can give a result in 8 bits.

    Each block takes tiles in turn, through the copy engine. `weight` is `[2, width, depth]`, and in fp8 each half has
    one scale. The tensor cores are idle during a tile's epilogue, so that is kept short.
    """
    if gated_bound is not None:
        gate_scale = tl.load(weight_scales)
        up_scale = tl.load(weight_scales + width)
        bound = tl.load(gated_bound)
        to_fp8 = 0.5 * gate_scale * up_scale / bound  # The rows' scales cancel.
    wait_for_inputs(OVERLAP, LONG=True)
    if out_scales is not None:
        for first in range(tl.program_id(0) * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M):
            scaled = first + tl.arange(0, BLOCK_M)
            scales = tl.load(x_scales + scaled, scaled < num_rows)
            tl.store(out_scales + scaled, scales * scales * bound, scaled < num_rows)

    sum_dtype: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    tiles_across = width // BLOCK_N
    for tile in tl.range(tl.program_id(0), tl.cdiv(num_rows, BLOCK_M) * tiles_across, tl.num_programs(0), flatten=True):
        row = tile // tiles_across * BLOCK_M
        column = tile % tiles_across * BLOCK_N
        if x_scales is not None:
            rows = row + tl.arange(0, BLOCK_M)
            row_scales = tl.load(x_scales + rows, rows < num_rows)
        total = tl.zeros((BLOCK_M, 2 * BLOCK_N), sum_dtype)
        for step in range(0, depth, BLOCK_K):
            inputs = x.load([row, step])
            weights = weight.load([0, column, step]).reshape(2 * BLOCK_N, BLOCK_K)
            total = tl.dot(inputs, weights.T, total, out_dtype=sum_dtype)
        gate, up = tl.split(total.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1))
        if x_scales is None:
            result = _swiglu(0.5 * gate, up)
        elif x.dtype == tl.int8:
            gate_scales = weight_scales + column + tl.arange(0, BLOCK_N)
            gate_half = gate * (0.5 * row_scales[:, None]) * tl.load(gate_scales)[None, :]
            result = _swiglu(gate_half, up * row_scales[:, None] * tl.load(gate_scales + width)[None, :])
        else:
            gate_half = (0.5 * gate_scale * row_scales)[:, None] * gate
            if out_scales is None:
                result = _swiglu(gate_half, up) * (up_scale * row_scales)[:, None]
            else:
                result = (to_fp8 + to_fp8 * _tanh(gate_half)) * gate * up
        out.store([row, column], result.to(out.dtype))
