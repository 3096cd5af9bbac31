"""How a matrix product is cut into blocks. `benchmarks/tune_matmul.py` measures the choices."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


def choose_tile(rows: int, columns: int, depth: int, kind: str, weight_bytes: int, processors: int) -> Tile | None:
    """None leaves the product to cuBLAS."""
    if rows > 64:
        return Tile(64, 64, 128, 4, 3) if weight_bytes == 1 else None
    splits = 4 if kind == "branch" and depth % 512 == 0 else 1
    return Tile(32 if rows <= 32 else 64, 32, 128, 4, 4, splits)
