"""The process that `EncoderPool` starts to encode pieces."""

import gc
from collections.abc import Callable

from voxpool.audio.packets import Piece, encode_piece
from voxpool.system.helpers import answer_requests
from voxpool.system.machine import lower_thread_priority, release_freed_memory


def _prepare(_: object) -> Callable[[Piece], list[bytes]]:
    """Give way to the processes that speak, and return the function that answers a request."""
    lower_thread_priority()
    gc.freeze()
    return _encode


def _encode(piece: Piece) -> list[bytes]:
    """Return a piece's packets, and keep none of the memory that they took."""
    packets = encode_piece(piece)
    gc.collect()  # PyAV's filters refer to each other, and would pile up until a rare collection.
    release_freed_memory()
    return packets


if __name__ == "__main__":
    answer_requests(Piece, _prepare)
