"""CUDA graphs for a function of a padded size."""

import bisect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch


def bucket_sizes(largest: int, first_step: int, steps_per_doubling: int) -> list[int]:
    """Sizes up to `largest`, whose spacing grows with them, so that padding stays a fixed share."""
    sizes, size = [], first_step
    while size < largest:
        sizes.append(size)
        size += max(first_step, (1 << size.bit_length() - 1) // steps_per_doubling)
    return [*sizes, largest]


def round_up(size: int, buckets: list[int]) -> int:
    """The bucket for `size`, or `size` itself if none is large enough."""
    index = bisect.bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else size


class Stage:
    """A function that reads and writes only long-lived buffers. Captured arguments replay; others run eagerly.

    Since no stage keeps a tensor that it allocates, all their graphs can share one memory pool.
    """

    def __init__(self, function: Callable[..., None], variants: Iterable[tuple[Hashable, ...]]) -> None:
        self.function = function
        self.variants = sorted(variants, reverse=True)  # the smaller ones reuse the memory of the largest
        self._graphs: dict[tuple[Hashable, ...], torch.cuda.CUDAGraph] = {}

    def capture(self, pool: Any) -> None:
        """The current stream must not be the default one."""
        for arguments in self.variants:
            graph = self._graphs[arguments] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.function(*arguments)
            finally:
                graph.capture_end()
            graph.replay()  # the first replay uploads the graph, which no request should wait for

    def __call__(self, *arguments: Hashable) -> None:
        if graph := self._graphs.get(arguments):
            graph.replay()
        else:
            self.function(*arguments)
