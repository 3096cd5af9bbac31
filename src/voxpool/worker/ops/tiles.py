"""How work is cut into blocks. The choices are an H100's; `benchmarks/tune_tiles.py` measures them."""

import math
from functools import cache
from typing import Literal, NamedTuple

from voxpool.config import Quantization

ProductKind = Literal["linear", "branch", "gated"]


class CardLimits(NamedTuple):
    """What the choice of kernels needs to know of a card."""

    processors: int
    shared_bytes: int  # The shared memory that one block may ask for.
    generation: int  # The major number of its compute capability.

    @property
    def is_hopper(self) -> bool:
        """Whether the kernels that were written for the H100's copy engine can be used."""
        return self.generation == 9

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start while the one before it still runs."""
        return self.generation >= 9

    @property
    def has_vector_atomics(self) -> bool:
        """Whether one instruction can add 16 bytes of numbers to memory."""
        return self.generation >= 9


class Tile(NamedTuple):
    """The kernel that runs a product, and the share of the product that one of its blocks takes at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int  # The steps that are loaded ahead. For the preloading kernel, the pieces that the depth comes in.
    weights_left: bool = False  # The tensor cores want 64 rows on the left, which a few tokens cannot fill.
    splits: int = 1
    kernel: Literal["matmul", "preloading", "persistent"] = "matmul"
    residents: int = 1  # How many blocks of the persistent kernel share a multiprocessor.


class RowBlock(NamedTuple):
    """The share of a matrix that one block takes, in a kernel that holds whole rows."""

    rows: int
    columns: int
    warps: int


class Product(NamedTuple):
    """The sizes of a product, and what else decides its tile."""

    rows: int
    columns: int
    depth: int
    kind: ProductKind
    quantization: Quantization | None = None
    group: int = 0  # How many of the input's columns share a scale, or 0 where a whole row does.
    is_adapted: bool = False  # Whether an adapter's kernel is to run beside it.

    @property
    def value_bytes(self) -> int:
        """The size of one of its operands' values."""
        return 1 if self.quantization else 2

    def blocks(self, tile: Tile) -> int:
        """Return how many of these tiles cover the product."""
        return count_blocks(self.rows, tile.rows) * count_blocks(self.columns, tile.columns) * tile.splits

    def splits(self, least_depth: int) -> list[int]:
        """List which of 4 and 2 parts, each at least this deep, the depth can be cut into, or else return `[1]`.

        Only a branch is ever cut, since the next norm sums its parts.
        """
        counts = (4, 2) if self.kind == "branch" else ()
        possible = [count for count in counts if self.depth >= count * least_depth and self.depth % (128 * count) == 0]
        return possible or [1]


_TILES = (
    Tile(16, 64, 128, 4, 6, weights_left=True),
    Tile(32, 64, 128, 4, 6, weights_left=True),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 4, 5),
)
_UNSPLIT_TILE = Tile(64, 128, 64, 4, 5)


def count_blocks(size: int, block: int) -> int:
    """Return how many blocks it takes to cover `size`."""
    return -(-size // block)


def block_size(size: int, least: int = 1) -> int:
    """Return the smallest power of two that holds `size`, and is at least `least`."""
    return max(least, 1 << (size - 1).bit_length())


@cache
def choose_row_block(
    rows: int, width: int, card: CardLimits, kernel: Literal["add_norm", "activate"], writes_int8: bool
) -> RowBlock:
    """Choose the block of a kernel that holds whole rows.

    While few rows leave the card idle, more threads for each row put more of its loads in flight at once.
    """
    is_idle = rows <= 3 * card.processors
    if writes_int8:
        columns = block_size(width, 1024)  # The tensor cores rotate 16 blocks of 64 at least.
        return RowBlock(1, columns, 8) if is_idle else RowBlock(max(1, 4096 // columns), columns, 4)
    columns = block_size(width)
    if kernel == "activate":
        return RowBlock(1, columns, 8 if columns > 2048 else 4)
    return RowBlock(1, columns, min(16, max(4, columns // 64)) if is_idle else 4)


@cache
def choose_tile(product: Product, card: CardLimits) -> Tile | None:
    """Choose the kernel and the tile for a product. None leaves it to PyTorch, where cuBLAS wins for large ones."""
    is_int8 = product.quantization == "int8"
    if product.columns % 32 or (is_int8 and product.depth % 64):
        return None
    tile = _preloading_tile(product, card) or _one_wave_tile(product, card)
    if tile and tile.rows >= 64 and not card.is_hopper:  # Operands pass through registers there, and four warps spill.
        tile = tile._replace(warps=8)
    if tile and tile.rows == 128 and product.is_adapted:  # This leaves shared memory for the adapter's kernel.
        tile = tile._replace(stages=min(tile.stages, 4))
    tile = tile or _persistent_gated_tile(product, card)
    if tile is None and is_int8:
        return _large_int8_tile(product, card)
    return tile


def choose_shrink_tile(group_size: int, rank: int, parts: int) -> Tile:
    """Choose the tile for the adapters' first matrices, in a layer that joins this many parts.

    Where each row has its own adapter, the layer's product is over soon, so the depth is split to keep up with it.
    """
    columns = min(rank, 32)
    if group_size > 1:
        return Tile(block_size(group_size, 16), columns, 256, 4, 3)
    if rank > 128:  # Summing the splits would spill registers.
        return Tile(64, columns, 128, 4, 4)
    if parts * rank > columns:  # More blocks would slow the product.
        return Tile(64, columns, 128, 4, 4, splits=2)
    return Tile(32, columns, 128, 4, 4, splits=4)


def has_room_for_adapters(product: Product, tile: Tile, groups: int, rank: int, card: CardLimits) -> bool:
    """Whether a product leaves a multiprocessor idle for each group of rows, and lasts as long as their adapter."""
    lasts_long = tile.columns == 128 and tile.splits == 1 and rank <= 32
    return lasts_long and product.blocks(tile) + groups <= card.processors


def _preloading_tile(product: Product, card: CardLimits) -> Tile | None:
    """For a few rows on Hopper, find a tile whose weights all fit in shared memory."""
    if not card.is_hopper or product.kind == "gated" or product.rows > 32 or product.columns % 64:
        return None
    rows = 16 if product.rows <= 16 else 32
    for splits in product.splits(512):
        split_depth = product.depth // splits
        for depth in (1024, 512):
            if split_depth % depth or product.group % depth:
                continue
            tile = Tile(rows, 64, depth, 4, split_depth // depth, weights_left=True, splits=splits, kernel="preloading")
            needed_bytes = (tile.columns * split_depth + rows * depth) * product.value_bytes
            if needed_bytes < card.shared_bytes and product.blocks(tile) <= card.processors:
                return tile
    return None


def _one_wave_tile(product: Product, card: CardLimits) -> Tile | None:
    """Find the smallest tile that holds all of a few rows, or that covers the product in one wave of blocks.

    A wave is one block for each multiprocessor. The tile's stages are cut to what fits in shared memory.
    """
    # Summing parts costs as much in 8 bits as in 16, so with many rows it pays only at twice the depth.
    least_depth = 2048 // product.value_bytes if product.rows > 64 else 1024
    for splits in product.splits(least_depth):
        for shape in _TILES:
            tile = _for_format(shape._replace(splits=splits), product, card)
            is_one_wave = product.blocks(tile) <= card.processors
            if not is_one_wave and not (tile.weights_left and product.rows <= tile.rows):
                continue
            if product.group and tile.rows == 128:  # The groups' sums need more registers than this tile leaves.
                continue
            if _is_better_unsplit(tile, product, card):
                tile = _for_format(_UNSPLIT_TILE, product, card)
            fitting = card.shared_bytes // ((tile.rows + tile.columns) * tile.depth * product.value_bytes)
            stages = tile.stages if is_one_wave else max(3, fitting // 2)  # Two blocks then share a multiprocessor.
            return tile._replace(stages=max(1, min(stages, fitting)))
    return None


def _for_format(tile: Tile, product: Product, card: CardLimits) -> Tile:
    """Adapt a 16-bit tile to the product's format. In 8 bits, deeper or more steps keep as many bytes in flight."""
    if product.quantization is None:
        return tile
    can_deepen = product.depth % (256 * tile.splits) == 0
    if product.quantization == "fp8":
        return tile._replace(depth=256 if can_deepen and tile.weights_left else 128, stages=6)
    # On Hopper, Triton waits for the tensor cores after each int8 step, so fewer steps are faster.
    if can_deepen and (tile.weights_left or (tile.rows == 64 and card.is_hopper)):
        return tile._replace(depth=_within_group(256, product), stages=5 if tile.weights_left else 4)
    return tile._replace(depth=_within_group(128, product), stages=6, warps=8 if tile.rows == 128 else 4)


def _is_better_unsplit(tile: Tile, product: Product, card: CardLimits) -> bool:
    """Whether half as large a tile, over the whole depth, is faster than summing this one's two shallow parts."""
    is_shallow = product.depth * product.value_bytes <= 4096
    return card.is_hopper and tile.rows == 128 and tile.splits == 2 and is_shallow and product.quantization != "fp8"


def _persistent_gated_tile(product: Product, card: CardLimits) -> Tile | None:
    """Choose Hopper's kernel for SwiGLU of many rows, if the product keeps the card busy enough for it."""
    if product.kind != "gated" or not card.is_hopper or product.columns % 256 or product.depth % 128 or product.group:
        return None
    if product.quantization == "int8":  # One block's step runs while the other block waits.
        tile = Tile(128, 128, 128, 4, 3, kernel="persistent", residents=2)
        return tile if product.blocks(tile) > 3 * card.processors else None
    tile = Tile(128, 256, 128 // product.value_bytes, 8, 4, kernel="persistent")
    waves = count_blocks(product.blocks(tile), card.processors)
    busy_share = product.rows * product.columns / (waves * card.processors * tile.rows * tile.columns)
    least_share = 0.5 if product.quantization else 0.72
    return tile if busy_share > least_share else None


def _large_int8_tile(product: Product, card: CardLimits) -> Tile:
    """Choose the tile for an int8 product of many rows, for which PyTorch has nothing fast."""
    rows = 64 if product.group else 128
    if card.is_hopper:
        return Tile(rows, 128, _within_group(128, product), 4, 3)
    return Tile(rows, 128, 64, 4, 4)  # Operands pass through registers there, and deeper steps spill.


def _within_group(depth: int, product: Product) -> int:
    """Shorten a step's depth until no step crosses from one group of the input's columns into the next."""
    return math.gcd(depth, product.group)
