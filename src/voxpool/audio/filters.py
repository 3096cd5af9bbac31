"""A chain of FFmpeg's audio filters."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from voxpool.audio import Samples


class FilterChain:
    """Passes audio through filters, each given as its name and its options."""

    def __init__(
        self, filters: Sequence[tuple[str, Mapping[str, Any]]], rate: int, format: str = "flt", layout: str = "mono"
    ) -> None:
        import av.filter

        graph = av.filter.Graph()
        graph.threads = 1  # Otherwise it starts a thread for every core, which only the garbage collector ends.
        source = graph.add_abuffer(sample_rate=rate, format=format, layout=layout, time_base=Fraction(1, rate))
        nodes = [graph.add(name, None, **options) for name, options in filters]
        graph.link_nodes(source, *nodes, graph.add("abuffersink")).configure()
        self._graph = graph
        self._rate = rate
        self._position = 0

    def process(self, samples: Samples) -> list[Samples]:
        """Return the mono samples that are ready after these."""
        import av

        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
        frame.sample_rate = self._rate
        frame.pts = self._position
        self._position += len(samples)
        return [out.to_ndarray()[0].astype(np.float32) for out in self.process_frame(frame)]

    def process_frame(self, frame: Any) -> Iterator[Any]:
        """Push an `av.AudioFrame`, or None to end the input, and give the frames that are ready. Read it to its end."""
        self._graph.push(frame)
        while True:
            try:
                yield self._graph.pull()
            except (BlockingIOError, EOFError):
                return
