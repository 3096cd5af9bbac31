"""A router's connection to one worker, and the streams that it has there."""

from collections import OrderedDict

import numpy as np
import zmq

from voxpool.errors import WorkerDiedError
from voxpool.messages import protocol
from voxpool.messages.counters import SharedCounters
from voxpool.pool.calls import Calls
from voxpool.pool.stream import PatchStream
from voxpool.system import sockets

_REMEMBERED_VOICES = 64


class Link:
    """Sends one worker its commands, hands its results to the streams, and counts those in the shared counters.

    Each router also has a link that is never opened. That one holds the streams that wait for a worker.
    """

    def __init__(self, counters: SharedCounters, index: int, router: int) -> None:
        self.index = index
        self.address = ""  # The worker's, while the link is open.
        self._router = router
        self._busy = counters.busy[index]
        self._live = counters.live[index]
        self._batch = counters.batch[index]
        self._streams: dict[int, PatchStream] = {}
        self._awaited: dict[str, set[int]] = {"live": set(), "batch": set()}  # Streams that are not look-ahead.
        self._admitted: set[int] = set()  # Streams that the worker has begun to run.
        self._voices: OrderedDict[int, None] = OrderedDict()  # Voices that the worker's caches probably hold.
        self._calls = Calls(self.send)
        self._num_clips = 0  # Those that wait for the worker's audio encoder.
        self._channel: sockets.Channel | None = None

    def busyness(self) -> int:
        """Return how many streams and clips the worker has from all routers."""
        return sum(self._busy)

    def holds(self, voice: int | None) -> bool:
        """True if the worker has lately spoken in the voice with this hash."""
        return voice in self._voices

    def open(self, address: str, identity: bytes) -> None:
        """Connect to a worker's process."""
        self._channel = sockets.Channel(sockets.connect(zmq.DEALER, address, identity), self._on_result)
        self.address = address

    def close(self, cause: str) -> list[PatchStream]:
        """Disconnect from a worker that has died of `cause`, and return the streams that it left unfinished.

        The death is noted on each stream that the worker had begun to run. Clips that were being encoded fail.
        """
        if self._channel:
            self._channel.read()
            self._channel.close()
        self._calls.fail(WorkerDiedError(cause))
        orphans = list(self._streams.values())
        for stream in orphans:
            if stream.id in self._admitted:
                stream.deaths.append(cause)
            stream.link = None
            self.remove(stream)
        self._voices.clear()
        self._channel = None
        self.address = ""
        return orphans

    def send(self, command: protocol.Message) -> None:
        """Send a command to the worker, if the link is open."""
        if self._channel:
            self._channel.send(protocol.encode(command))

    def add(self, stream: PatchStream, voice: int | None) -> None:
        """Hold a stream, submit it if the link is open, and remember that the worker has the voice with this hash."""
        self._streams[stream.id] = stream
        stream.link = self
        self.count(stream)
        self.send(stream.submission())
        if voice is not None:
            self._voices[voice] = None
            self._voices.move_to_end(voice)
            if len(self._voices) > _REMEMBERED_VOICES:
                self._voices.popitem(last=False)

    def count(self, stream: PatchStream) -> None:
        """Update the shared counters. Call it when a stream is added, and when it stops being look-ahead."""
        if not stream.lookahead:
            self._awaited[stream.request.priority].add(stream.id)
        self._update_counters()

    def remove(self, stream: PatchStream) -> None:
        """Forget a stream that has ended or must move."""
        del self._streams[stream.id]
        self._awaited[stream.request.priority].discard(stream.id)
        self._admitted.discard(stream.id)
        self._update_counters()

    async def encode_audio(self, command: protocol.EncodeAudio) -> bytes:
        """Have the worker encode a clip, and return its latents."""
        reply = self._calls.start(command.call, command)
        self._num_clips += 1
        self._update_counters()
        try:
            return await reply
        finally:
            self._num_clips -= 1
            self._update_counters()
            if reply.cancelled():
                self.send(protocol.Cancel(command.call))

    def _update_counters(self) -> None:
        """Write this router's numbers for this worker into the shared counters."""
        self._busy[self._router] = len(self._streams) + self._num_clips
        self._live[self._router] = len(self._awaited["live"])
        self._batch[self._router] = len(self._awaited["batch"])

    def _on_result(self, frames: list[zmq.Frame]) -> None:
        """Handle one message from the worker."""
        result = protocol.decode_result(frames[0].buffer)
        match result:
            case protocol.Patches() if result.ids:
                self._deliver(result, frames[1].buffer)
            case protocol.Admitted():
                self._admitted.update(stream_id for stream_id in result.ids if stream_id in self._streams)
            case protocol.Rejected() if result.id in self._streams:
                self._streams[result.id].end(WorkerDiedError(result.reason))
            case protocol.Reply():
                self._calls.on_reply(result)

    def _deliver(self, patches: protocol.Patches, audio: memoryview) -> None:
        """Give each stream its patch and its audio from one step."""
        rows = np.frombuffer(audio, np.float32).reshape(len(patches.ids), -1)
        for stream_id, patch, samples, outcome in zip(
            patches.ids, patches.latents, rows, patches.outcomes, strict=True
        ):
            stream = self._streams.get(stream_id)
            if stream is None:
                continue
            if stream.request.watch:
                stream.attention.append(patches.attention[stream_id])
            stream.deliver(patch, samples.copy(), outcome)  # A view would keep the whole step's audio in memory.
