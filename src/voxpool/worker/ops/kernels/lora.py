"""Adapters' low-rank products. Each group of rows picks its adapter, and -1 picks none.

A block serves one adapter. Without `MIXED`, its rows are one group. With it, each row is a group, and each block of
rows is visited once for each adapter slot, so that an adapter's matrices are read once for all rows that picked it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from voxpool.worker.ops.kernels.matmul import matmul, prefetch
from voxpool.worker.ops.kernels.overlap import wait_for_inputs


@triton.jit
def _pick_rows(
    adapters: tl.tensor, num_rows: tl.tensor, group_size: tl.tensor, MIXED: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this block's adapter or -1, the numbers `[BLOCK_M, 1]` of its rows, and which of them it serves."""
    members = tl.arange(0, BLOCK_M)[:, None]
    if MIXED:
        rows = tl.program_id(1) * BLOCK_M + members
        live = tl.load(adapters + rows, rows < num_rows, -1) == tl.program_id(2)
        adapter = tl.max(tl.where(live, tl.program_id(2), -1))
    else:
        rows = tl.program_id(1) * group_size + members
        live = members < group_size
        adapter = tl.load(adapters + tl.program_id(1)).to(tl.int32)
    return adapter, rows, live


@triton.jit
def _is_first_block() -> tl.tensor:
    """Return whether this is the grid's first block.

    That block always waits for the kernel before this one, so that this kernel cannot end before that one does.
    """
    return tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0


@triton.jit
def _times_down(
    x_rows: tl.tensor,
    live: tl.tensor,
    down_rows: tl.tensor,
    depth: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Multiply the rows that begin at `x_rows` `[m, 1]` and at `down_rows` `[1, n]`, over one split of their depth."""
    total = tl.zeros((x_rows.shape[0], down_rows.shape[1]), tl.float32)
    for first in tl.range(split * BLOCK_K, depth, SPLITS * BLOCK_K, num_stages=STAGES):
        steps = first + tl.arange(0, BLOCK_K)
        inside = steps < depth
        # The L1 cache is passed by, because a kernel that has not waited may find stale lines there.
        inputs = tl.load(x_rows + steps[None, :], live & inside[None, :], 0.0, cache_modifier=".cg")
        total = tl.dot(inputs, tl.load(down_rows + steps[:, None], inside[:, None], 0.0), total)
    return total


@triton.jit(do_not_specialize=["num_rows", "group_size"])
def shrink(
    x: tl.tensor,
    down: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    num_rows: tl.tensor,
    group_size: tl.tensor,
    depth: tl.tensor,
    ranks: tl.tensor,
    BESIDE: tl.constexpr,
    MIXED: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write each row's product with its adapter's first matrix to `low` `[splits of the depth, rows, ranks]`.

    With `BESIDE`, it directly follows the layer's own product, and runs beside it. That product lets it start only
    once `x` is ready. Grid: each split of each block of ranks, blocks of rows, slots.
    """
    if BESIDE:
        gdc_launch_dependents()
    adapter, rows, live = _pick_rows(adapters, num_rows, group_size, MIXED, BLOCK_M)
    if not BESIDE:
        wait_for_inputs(OVERLAP)
    if adapter >= 0:
        split = tl.program_id(0) % SPLITS
        columns = tl.program_id(0) // SPLITS * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
        down_rows = down + (adapter * ranks + columns) * depth
        total = _times_down(x + rows * depth, live, down_rows, depth, split, SPLITS, BLOCK_K, STAGES)
        tl.store(low + (split * num_rows + rows) * ranks + columns, total, live)
    if BESIDE and _is_first_block():
        gdc_wait()


@triton.jit(do_not_specialize=["num_rows", "group_size"])
def expand(
    low: tl.tensor,
    up: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    group_size: tl.tensor,
    width: tl.tensor,
    ranks: tl.tensor,
    second_part: tl.tensor,
    third_part: tl.tensor,
    RANK: tl.constexpr,
    MIXED: tl.constexpr,
    SPLITS: tl.constexpr,
    ATOMIC: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add the product of `low` with each row's second matrix to `out`. Grid: blocks of columns, blocks of rows, slots.

    A layer joins up to three parts, each with its own ranks. No block lies in two of them. `ATOMIC` leaves the sum to
    the L2 cache, which saves reading `out`. Only one block adds to each value, so the result never varies.
    """
    if OVERLAP:
        gdc_launch_dependents()
    adapter, rows, live = _pick_rows(adapters, num_rows, group_size, MIXED, BLOCK_M)
    if adapter >= 0:
        first = tl.program_id(0) * BLOCK_N
        columns = first + tl.arange(0, BLOCK_N)[None, :]
        steps = tl.arange(0, RANK)
        weights = tl.load(up + (adapter * width + columns) * RANK + steps[:, None])
        if OVERLAP:
            gdc_wait()
        part = (first >= second_part).to(tl.int32) + (first >= third_part).to(tl.int32)
        sources = low + rows * ranks + part * RANK + steps[None, :]
        inputs = tl.load(sources, live, 0.0)
        for split in tl.static_range(1, SPLITS):
            inputs += tl.load(sources + split * num_rows * ranks, live, 0.0)
        added = tl.dot(inputs.to(weights.dtype), weights).to(out.dtype.element_ty)
        at = out + rows * width + columns
        if ATOMIC:
            tl.atomic_add(at, added, live, sem="relaxed")
        else:
            tl.store(at, tl.load(at, live) + added, live)
    elif OVERLAP and _is_first_block():  # The other blocks that have no work make room at once.
        gdc_wait()


@triton.jit
def _prefetch_all(start: tl.tensor, size: tl.tensor) -> None:
    """Ask the L2 cache for `size` consecutive 16-bit values, in pieces of a KiB."""
    for first in range(0, size, 16 * 512):
        pieces = tl.minimum(first + 512 * tl.arange(0, 16)[:, None], size - 1)
        prefetch(start + pieces, size - pieces)


@triton.jit(do_not_specialize=["num_rows", "group_size"])
def adapted_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    group_size: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write `x @ weight.T` to the first part of `out` `[2, rows, width]`, and what the adapters add to the second.

    The grid is that of `matmul` with further blocks of columns, in which each group has a block for both its matrices.
    """
    group = (tl.program_id(1) - tl.cdiv(width, BLOCK_N)) * tl.num_programs(0) + tl.program_id(0)
    if group < 0:
        matmul(
            *(x, None, weight, None, None, out, None, num_rows, width, depth, depth),
            GATED=False,
            FAST=False,
            GROUP=0,
            SCALE_EVERY=0,
            EVEN=EVEN,
            WEIGHTS_LEFT=False,
            STAGES=STAGES,
            BLOCK_M=BLOCK_M,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            OVERLAP=OVERLAP,
        )
    elif group * group_size < num_rows:
        adapter = tl.load(adapters + group).to(tl.int32)
        slot = tl.maximum(adapter, 0)  # A group without an adapter writes zeros, since its inputs are masked.
        own_down = down + slot * RANK * depth
        own_up = up + slot * width * RANK
        if OVERLAP:
            _prefetch_all(own_down, RANK * depth)
            _prefetch_all(own_up, width * RANK)
        wait_for_inputs(OVERLAP, LONG=True)
        members = tl.arange(0, BLOCK_GROUP)[:, None]
        rows = group * group_size + members
        live = members < group_size
        ranks = tl.arange(0, RANK)
        down_rows = own_down + ranks[None, :] * depth
        low = _times_down(x + rows * depth, live & (adapter >= 0), down_rows, depth, 0, SPLITS=1, BLOCK_K=128, STAGES=6)
        for first in tl.range(0, width, 256, num_stages=3):
            columns = first + tl.arange(0, 256)[None, :]
            weights = tl.load(own_up + columns * RANK + ranks[:, None], columns < width, 0.0)
            added = tl.dot(low.to(weights.dtype), weights)
            tl.store(out + (num_rows + rows) * width + columns, added, live & (columns < width))
