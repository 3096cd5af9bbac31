"""What `generate` returns."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxpool.request import FinishReason
from voxpool.text.subtitles import Segment

Waveform = NDArray[np.float32]


class AsyncSpeech(AsyncGenerator[Waveform, None]):
    """Chunks of audio. Work starts with the first read, and closing or dropping the stream cancels it."""

    def __init__(self, seed: int, produce: Callable[["Progress"], AsyncGenerator[Waveform, None]]) -> None:
        self.seed = seed
        self._progress = Progress()  # apart from `self`, so that the generator forms no cycle and is dropped at once
        self._chunks = produce(self._progress)

    @property
    def finish_reason(self) -> FinishReason | None:
        """Once the stream has ended: "stop", or "length" if a limit cut it short."""
        return self._progress.finish_reason

    @property
    def segments(self) -> list[Segment]:
        """Grows as the text is spoken: a segment is added before its first chunk, and no chunk spans two."""
        return self._progress.segments

    def __anext__(self) -> Any:
        return self._chunks.__anext__()

    def asend(self, value: None) -> Any:
        return self._chunks.asend(value)

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    def aclose(self) -> Any:
        return self._chunks.aclose()

    def take_ready(self) -> list[Waveform]:
        """The current segment's further chunks that can be read without waiting."""
        return self._progress.take_ready()

    def after_each_segment(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Have the read after a segment's last chunk await `callback`, before it waits for further text."""
        self._progress.after_segment = callback


class Progress:
    def __init__(self) -> None:
        self.finish_reason: FinishReason | None = None
        self.segments: list[Segment] = []
        self.take_ready: Callable[[], list[Waveform]] = list
        self.after_segment: Callable[[], Awaitable[None]] | None = None
