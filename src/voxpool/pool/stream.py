"""The pool's side of one sequence."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from voxpool import protocol
from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.errors import NumericalError
from voxpool.request import FinishReason, SequenceRequest

_FAULTS = {"not finite": "values that are not finite", "silent": "nothing but digital silence"}


@dataclass(frozen=True, eq=False)
class AdapterHandle:
    """Workers keep an adapter for as long as anything refers to this."""

    id: int
    files: AdapterFiles


class PatchStream:
    """An async iterator of each patch's audio. It keeps the patches, so that another worker can go on from them."""

    def __init__(
        self,
        stream_id: int,
        request: SequenceRequest,
        adapter: AdapterHandle | None,
        window: int,
        on_end: Callable[["PatchStream"], None],
    ) -> None:
        self.id, self.request, self.adapter = stream_id, request, adapter
        self.finish_reason: FinishReason | None = None  # set when the last patch has arrived, read or not
        self.deaths = 0  # of workers that it was on
        self.send: Callable[[protocol.Command], None] | None = None  # to its worker
        self._window, self._on_end = window, on_end
        self._credit, self.lookahead = window, request.lead_seconds > 0
        self._patches: list[bytes] = []
        self._unread: deque[NDArray[np.float32]] = deque()
        self._ended = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def latents(self) -> bytes:
        return b"".join(self._patches)

    def __aiter__(self) -> "PatchStream":
        return self

    async def __anext__(self) -> NDArray[np.float32]:
        self._extend_credit()
        while not self._unread:
            if self._error:
                raise self._error
            if self._ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._unread.popleft()

    def take_ready(self) -> list[NDArray[np.float32]]:
        """The audio that can be read without waiting."""
        ready = list(self._unread)
        self._unread.clear()
        return ready

    async def wait_finished(self) -> None:
        """Wait for the last patch without reading. Only a look-ahead or hurried sequence gets there unread."""
        while not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    def hurry(self) -> None:
        """Someone is waiting for all of it: it becomes an ordinary sequence, but one that never pauses."""
        self._grant(self.request.max_patches)

    def cancel(self) -> None:
        if not self._ended and self.send:
            self.send(protocol.Cancel(self.id))
        self._unread.clear()
        self.end()

    def submit_to(self, send: Callable[[protocol.Command], None]) -> None:
        self.send = send
        request = self.request if self.lookahead else replace(self.request, lead_seconds=0.0)
        send(protocol.Submit(self.id, request, self._credit, self.adapter.id if self.adapter else None, self.latents))

    def deliver(self, patch: bytes, audio: NDArray[np.float32], outcome: protocol.Outcome) -> None:
        if outcome in _FAULTS:
            return self.end(
                NumericalError(
                    f"The model produced {_FAULTS[outcome]} at patch {len(self._patches)}. Likely causes: an extreme "
                    "temperature or cfg_value, latents from another model, damaged weights, or a 16-bit overflow, "
                    'which dtype="float32" avoids.'
                )
            )
        self._patches.append(patch)
        self._unread.append(audio)
        self._changed.set()
        if outcome == "stop" or outcome == "length":
            self.finish_reason = outcome
            self.end()

    def end(self, error: Exception | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._on_end(self)
            self.send = self.adapter = None
            self._changed.set()

    def _extend_credit(self) -> None:
        credit = len(self._patches) - len(self._unread) + self._window
        if self.lookahead or credit - self._credit >= self._window // 2:
            self._grant(credit)

    def _grant(self, credit: int) -> None:
        self._credit, self.lookahead = credit, False
        if self.send:
            self.send(protocol.Credit(self.id, credit))
