"""The pool's side of one sequence."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import astuple, replace

from voxpool.audio import Samples
from voxpool.errors import ExtremeValueError, NumericalError
from voxpool.messages import protocol
from voxpool.messages.sequence import FinishReason, SequenceRequest

_FAULTS = {"not finite": "values that are not finite", "silent": "nothing but digital silence"}
_EXTREME = 100.0  # This is far beyond any useful sampling option, and any latent that an encoder gives.


@dataclass(frozen=True, eq=False)
class AdapterHandle:
    """Names an adapter. Workers keep the adapter for as long as anything refers to its handle."""

    id: int


class StreamLink(Protocol):
    """What a stream needs of the `Link` to its worker."""

    def send(self, command: protocol.Message) -> None:
        """Send a command to the worker."""

    def count(self, stream: "PatchStream") -> None:
        """Count a stream that has stopped being look-ahead."""

    def remove(self, stream: "PatchStream") -> None:
        """Forget a stream that has ended."""


class PatchStream:
    """One sequence's audio, with a chunk for each patch. It keeps the patches, so another worker can go on."""

    def __init__(self, stream_id: int, request: SequenceRequest, adapter: AdapterHandle | None, window: int) -> None:
        """The sequence pauses while `window` patches are unread."""
        self.id = stream_id
        self.request = request
        self.adapter = adapter
        self.lookahead = request.lookahead
        self.finish_reason: FinishReason | None = None  # It is set when the last patch has arrived, read or not.
        self.attention: list[bytes] = []  # One entry for each patch, if the request has a `Watch`.
        self.deaths: list[str] = []  # How each worker died that was running it.
        self.link: StreamLink | None = None
        self._window = window
        self._credit = window
        self._patches: list[bytes] = []
        self._unread: list[Samples] = []
        self._is_readable = False
        self._is_gathering = False
        self._has_ended = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def latents(self) -> bytes:
        """Every patch that has arrived."""
        return b"".join(self._patches)

    @property
    def unread(self) -> list[Samples]:
        """The chunks that have arrived since the last read."""
        return self._unread

    @property
    def num_patches(self) -> int:
        """How many patches have arrived."""
        return len(self._patches)

    async def read(self, gather_seconds: float = 0.0) -> list[Samples]:
        """Return the chunks that have arrived since the last read, once there is one. At the end there are none.

        If the stream failed, its error is raised in place of that end. It first lets chunks gather for
        `gather_seconds`, unless the sequence ends or would soon have to pause. Reading renews the credit.
        """
        if gather_seconds and not self._must_be_read():
            self._is_gathering = True
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(gather_seconds, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                self._is_gathering = False
                timer.cancel()
        await self.wait_readable()
        chunks = self._unread
        self._unread = []
        self._is_readable = False
        if not chunks and self._error:
            raise self._error
        # Credit is renewed half a window at a time, which saves a message for each patch.
        credit = len(self._patches) + self._window
        if self._credit < self.request.max_patches and credit - self._credit >= self._window // 2:
            self._grant(credit)
        return chunks

    async def read_all(self) -> list[Samples]:
        """Return every chunk up to the end. If the reader gives up, the sequence is cancelled."""
        chunks: list[Samples] = []
        try:
            while True:
                more = await self.read()
                if not more:
                    return chunks
                chunks += more
        finally:
            self.cancel()

    async def wait_readable(self) -> None:
        """Wait until `read` would return at once."""
        while not (self._is_readable or self._has_ended):
            self._changed.clear()
            await self._changed.wait()

    async def wait_finished(self) -> None:
        """Wait for the stream's end without reading, and raise its error if it failed.

        Only look-ahead, or a stream demanded whole, is sure to get there unread. Any other may pause for its reader.
        """
        while not self._has_ended:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    def demand(self, lead_seconds: float, *, whole: bool = False) -> None:
        """Tell the worker that a listener waits for this stream, and has `lead_seconds` of other audio to hear first.

        The stream stops being look-ahead. With `whole`, the sequence never pauses for its reader.
        """
        credit = self.request.max_patches if whole else len(self._patches) + self._window
        if self.lookahead or credit > self._credit:
            self.lookahead = False
            self._grant(credit, lead_seconds)
            if self.link:
                self.link.count(self)

    def cancel(self) -> None:
        """Stop the sequence, and drop what is unread."""
        if self.link:
            self.link.send(protocol.Cancel(self.id))
        self._unread.clear()
        self.end()

    def submission(self) -> protocol.Submit:
        """Return the command that makes a worker run this sequence from where it is now."""
        request = self.request
        if request.lookahead and not self.lookahead:
            request = replace(request, lookahead=False, lead_seconds=0.0)
        adapter = self.adapter.id if self.adapter else None
        return protocol.Submit(self.id, request, self._credit, adapter, self.latents)

    def deliver(self, patch: bytes, audio: Samples, outcome: protocol.Outcome) -> None:
        """Add a patch and its audio, and end the stream if it was the last. A faulty one fails the stream instead."""
        if outcome in _FAULTS:
            self.end(self._describe_fault(outcome))
            return
        # A model that wants to stop from the very start has probably gone wrong. Its audio is held back while it does,
        # since a take that nobody has heard can be spoken again.
        has_been_read = len(self._unread) < len(self._patches)
        if outcome != "early stop" or has_been_read:
            self._is_readable = True
        self._patches.append(patch)
        self._unread.append(audio)
        if not self._is_gathering or self._must_be_read():
            self._changed.set()
        if outcome == "stop" or outcome == "length":
            self.finish_reason = outcome
            self.end()

    def end(self, error: Exception | None = None) -> None:
        """End the stream, unless it has ended. Its reader gets what is unread, and then the error if there is one.

        The worker is not told, as it is by `cancel`.
        """
        if self._has_ended:
            return
        self._has_ended = True
        self._error = error
        if self.link:
            self.link.remove(self)
        self.link = None
        self.adapter = None
        self._changed.set()

    def _must_be_read(self) -> bool:
        """True if gathering must stop, because the sequence has ended or has used half of its window."""
        return self._has_ended or len(self._unread) >= self._window // 2

    def _describe_fault(self, outcome: protocol.Outcome) -> NumericalError:
        """Return the error for unusable output. It blames the request if that has an extreme number."""
        latents = np.frombuffer(self.request.reference + self.request.prompt, np.float32)
        is_extreme = np.abs([*astuple(self.request.sampling), *latents]).max() > _EXTREME
        kind = ExtremeValueError if is_extreme else NumericalError
        return kind(
            f"The model produced {_FAULTS[outcome]} at patch {len(self._patches)}. Likely causes: an extreme "
            "temperature or cfg_value, latents from another model, damaged weights, or a 16-bit overflow, "
            'which dtype="float32" avoids.'
        )

    def _grant(self, credit: int, lead_seconds: float = 0.0) -> None:
        """Let the sequence draw until it has `credit` patches."""
        self._credit = credit
        if self.link:
            self.link.send(protocol.Credit(self.id, credit, lead_seconds))
