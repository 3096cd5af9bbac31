"""What the kernels assume of a tile, for cards and sizes that no test can launch."""

import itertools

import pytest

from voxpool.worker.ops.tiles import CardLimits, Product, choose_tile, has_room_for_adapters

CARDS = {
    "rtx3060": CardLimits(28, 99 << 10, 8),
    "a100": CardLimits(108, 163 << 10, 8),
    "h100": CardLimits(132, 227 << 10, 9),
    "rtx5090": CardLimits(170, 99 << 10, 12),
}
ROWS = (1, 16, 22, 33, 64, 176, 352, 704, 1100, 1408, 2048, 4224)
SIZES = ((1280, 1024), (2560, 2048), (1024, 4096), (2048, 6144), (12288, 2048), (576, 1536), (96, 576))


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_int8_product_has_a_tile_whose_steps_stay_within_its_splits_and_groups(card):
    for rows, (columns, depth), kind in itertools.product(ROWS, SIZES, ("linear", "branch", "gated")):
        for group in (0, *(size for size in (64, 192, 512, 1024) if depth % size == 0 and size < depth)):
            tile = choose_tile(Product(rows, columns, depth, kind, "int8", group), card)
            assert group % tile.depth == 0
            assert tile.splits == 1 or (kind == "branch" and depth % (tile.splits * tile.depth) == 0)
            assert tile.kernel == "matmul" or card.is_hopper
            assert tile.kernel != "persistent" or (kind == "gated" and not group)
            assert tile.kernel != "preloading" or (kind != "gated" and rows <= tile.rows)


@pytest.mark.parametrize(
    ("sequences", "rank", "has_room"),
    [(8, 32, False), (24, 32, True), (32, 32, True), (32, 64, False), (40, 32, False)],
)
def test_adapters_join_a_product_only_where_they_delay_nothing(sequences, rank, has_room):
    card = CARDS["h100"]
    product = Product(22 * sequences, 1024, 2048, "branch", is_adapted=True)
    assert has_room_for_adapters(product, choose_tile(product, card), sequences, rank, card) == has_room
