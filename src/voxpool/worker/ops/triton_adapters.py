"""The adapters' operations as Triton kernels."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from voxpool.worker.ops.kernels import lora
from voxpool.worker.ops.products import LowRank, residual_dtype
from voxpool.worker.ops.quantized import Matrix
from voxpool.worker.ops.tiles import Product, Tile, block_size, choose_shrink_tile, count_blocks, has_room_for_adapters
from voxpool.worker.ops.triton_products import TritonProducts

_LEAST_BLOCK = 16  # The tensor cores take no fewer rows or columns.


def _shrink_tile(x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tile:
    """Choose the tile for the product with the adapters' first matrices."""
    return choose_shrink_tile(len(x) // len(adapters), low_rank.up.size(2), len(low_rank.part_sizes))


def _new_low(x: Tensor, low_rank: LowRank, adapters: Tensor) -> Tensor:
    """Allocate the result of `shrink`, with one part for each split of its depth.

    Do so before launching a product that it runs beside. Later, it could get memory that the product still reads.
    """
    splits = _shrink_tile(x, low_rank, adapters).splits
    return x.new_empty(splits, len(x), low_rank.down.size(1), dtype=x.dtype if splits == 1 else torch.float32)


class TritonAdapters(TritonProducts):
    """Adds adapters through one kernel for each of their two matrices, or within a branch's product that has room.

    Where a card can overlap kernels, the first of the two runs beside the layer's own product. It cannot beside
    cuBLAS's, which may let it start before `x` is ready.
    """

    def adapted(self, x: Tensor, weight: Matrix, low_rank: LowRank, adapters: Tensor) -> Tensor:
        """Return `x @ weight.T` with each row's adapter added."""
        tile = self._tile(x, weight, "linear", is_adapted=True)
        if tile is None:
            return super().adapted(x, weight, low_rank, adapters)
        low = _new_low(x, low_rank, adapters)
        out = x.new_empty(len(x), weight.shape[0])
        self._multiply(self._rounded_for(x, weight), weight, out, tile)
        self._shrink_and_expand(out, x, low, low_rank, adapters, is_beside=self.card.overlaps_kernels)
        return out

    def adapted_branch(self, x: Tensor, weight: Matrix, low_rank: LowRank, adapters: Tensor) -> Tensor:
        """Return the result of `branch` with each row's adapter added, which may be a part of its own."""
        tile = self._tile(x, weight, "branch", is_adapted=True)
        if tile is None:
            return super().adapted_branch(x, weight, low_rank, adapters)
        if isinstance(weight, Tensor):
            product = Product(len(x), len(weight), x.size(1), "branch")
            if has_room_for_adapters(product, tile, len(adapters), low_rank.up.size(2), self.card):
                return self._launch_adapted_matmul(x, weight, low_rank, adapters, tile)
        low = _new_low(x, low_rank, adapters)
        parts = self._new_parts(x, weight, tile)
        self._multiply(self._rounded_for(x, weight), weight, parts, tile)
        self._shrink_and_expand(parts[0], x, low, low_rank, adapters, is_beside=self.card.overlaps_kernels)
        return parts

    def add_low_rank(self, out: Tensor, x: Tensor, low_rank: LowRank, adapters: Tensor) -> None:
        """Add to `out` what each row's adapter makes of `x`."""
        self._shrink_and_expand(out, x, _new_low(x, low_rank, adapters), low_rank, adapters, is_beside=False)

    def _shrink_and_expand(
        self, out: Tensor, x: Tensor, low: Tensor, low_rank: LowRank, adapters: Tensor, is_beside: bool
    ) -> None:
        """Add each row's adapter to `out` by two kernels, or through PyTorch if the layer's sizes do not suit them.

        `low` takes the first kernel's result. With `is_beside`, that kernel runs beside the product just launched.
        """
        rows = len(x)
        _, ranks, depth = low_rank.down.shape
        slots, width, rank = low_rank.up.shape
        group_size = rows // len(adapters)
        is_mixed = group_size == 1
        expand_rows = block_size(group_size, _LEAST_BLOCK)
        expand_columns = math.gcd(4096 // expand_rows, 16384 // rank, *low_rank.part_sizes)
        if expand_columns < _LEAST_BLOCK:
            super().add_low_rank(out, x, low_rank, adapters)
            return

        def rows_and_slots(block_rows: int) -> tuple[int, int]:
            """Return a grid's last two sizes: its blocks of rows, and the slots that each is visited for."""
            return (count_blocks(rows, block_rows), slots) if is_mixed else (len(adapters), 1)

        tile = _shrink_tile(x, low_rank, adapters)
        self._launch(
            lora.shrink,
            (ranks // tile.columns * tile.splits, *rows_and_slots(tile.rows)),
            *(x, low_rank.down, adapters, low, rows, group_size, depth, ranks),
            BESIDE=is_beside,
            MIXED=is_mixed,
            SPLITS=tile.splits,
            STAGES=tile.stages,
            BLOCK_M=tile.rows,
            BLOCK_R=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
        )
        second_part, third_part = [*accumulate(low_rank.part_sizes), width][:2]
        self._launch(
            lora.expand,
            (width // expand_columns, *rows_and_slots(expand_rows)),
            *(low, low_rank.up, adapters, out, rows, group_size, width, ranks, second_part, third_part),
            RANK=rank,
            MIXED=is_mixed,
            SPLITS=tile.splits,
            ATOMIC=self.card.has_vector_atomics,
            BLOCK_M=expand_rows,
            BLOCK_N=expand_columns,
        )

    def _launch_adapted_matmul(
        self, x: Tensor, weight: Tensor, low_rank: LowRank, adapters: Tensor, tile: Tile
    ) -> Tensor:
        """Launch the one kernel for a product and its adapters, and return their results as a branch's two parts."""
        rows, depth = x.shape
        _, width, rank = low_rank.up.shape
        group_size = rows // len(adapters)
        row_blocks = count_blocks(rows, tile.rows)
        parts = x.new_empty(2, rows, width, dtype=residual_dtype(x.dtype))
        self._launch(
            lora.adapted_matmul,
            (row_blocks, count_blocks(width, tile.columns) + count_blocks(len(adapters), row_blocks)),
            *(x, weight, low_rank.down, low_rank.up, adapters, parts, rows, group_size, width, depth),
            RANK=rank,
            BLOCK_GROUP=block_size(group_size, _LEAST_BLOCK),
            EVEN=depth % tile.depth == 0,
            STAGES=tile.stages,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return parts
