"""Answering with speech over HTTP: as a stream of audio, as a stream of events, or as a whole file."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Iterator, Mapping
from typing import IO, Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from voxpool.audio.encode import FORMATS
from voxpool.server.client import Client
from voxpool.server.failures import Failure, ResponseAborted
from voxpool.server.speaking import Utterance
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.speech.events import Events, Finished, Sound, Words
from voxpool.speech.request import SpeechRequest

T = TypeVar("T")

AUDIO_CONTENT: dict[str, Any] = {
    spec.media_type.partition(";")[0]: {"schema": {"type": "string", "format": "binary"}} for spec in FORMATS.values()
}
"""The media types of audio, as OpenAPI describes a response."""

_IN_MEMORY_BYTES = 4 << 20  # A whole file beyond this waits in an unnamed temporary file.
_BLOCK_BYTES = 1 << 16
_MAX_DOUBTS_IN_HEADER = 50  # Proxies refuse headers of more than a few kilobytes.


class StreamResponse(Response):
    """Streams audio as it is made. The headers wait for the first of it, so until then a failure is a plain error.

    All the work happens while the response is being sent, so a client that leaves cancels it. A protocol that wraps
    audio in events overrides `frame`, `words`, `ending` and `error`, each of which returns the bytes to send.
    """

    def __init__(
        self, client: Client, request: SpeechRequest, encoder: ResponseEncoder, media_type: str | None = None
    ) -> None:
        """Without a `media_type`, it is that of the encoder's format."""
        super().__init__()
        self.client = client
        self.utterance = client.utterance = Utterance(client)
        self._request = request
        self._encoder = encoder
        self._has_started = False
        headers = {
            "content-type": media_type or FORMATS[encoder.format].media_type.format(rate=encoder.sample_rate),
            "x-audio-sample-rate": str(encoder.sample_rate),
            "x-audio-channels": "1",
            "x-audio-encoding": "s16le" if encoder.format == "pcm" else encoder.format,
            "x-seed": str(request.seed),
            "x-synthetic-speech": client.service.synthetic_label,
            "x-accel-buffering": "no",  # nginx would hold the audio back.
        }
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    def frame(self, audio: bytes) -> bytes:
        """Return what to send for a piece of encoded audio."""
        return audio

    def words(self, event: Words) -> bytes:
        """Return what to send for words with their times."""
        return b""

    def ending(self) -> bytes:
        """Return what to send after the last audio."""
        return b""

    def error(self, failure: Failure) -> bytes:
        """Return what to send if the speech fails after it has begun. The connection is then aborted."""
        return b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Speak and send, until the speech ends or the client leaves.

        An error before the first audio is raised as it is, and a later one as `ResponseAborted`.
        """
        try:
            await unless_left(until_disconnect(receive), self._speak(send))
        except ClientDisconnect:
            pass
        except Exception as error:
            if not self._has_started:
                raise
            await self._send_piece(send, self.error(Failure.of(error)))
            raise ResponseAborted from error

    async def _speak(self, send: Send) -> None:
        """Have the request spoken under its key's limits, and deliver it."""
        async with self.utterance.speak(self._request) as events:
            await self._deliver(events, send)

    async def _deliver(self, events: Events, send: Send) -> None:
        """Encode and send the events as they come."""
        encoder = self._encoder
        encoder.start_stream()
        async for event in events:
            if isinstance(event, Sound):
                audio = await encoder.encode(event.chunks)
                if audio:
                    await self._send_piece(send, self.frame(audio))
            elif isinstance(event, Words):
                await self._send_piece(send, self.words(event))
            elif isinstance(event, Finished):
                audio = await encoder.finish()
                if audio:
                    await self._send_piece(send, self.frame(audio))
                await self._send_piece(send, self.ending(), is_last=True)

    async def _send_piece(self, send: Send, body: bytes, *, is_last: bool = False) -> None:
        """Send a piece of the body, after the headers if it is the first. Skip an empty one, unless it is the last."""
        if not body and not is_last:
            return
        if not self._has_started:
            self._has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})


class FileResponse(StreamResponse):
    """Sends a whole file, with true lengths in its own header and in `Content-Length`.

    Its request should be `buffered`. A protocol that wraps the file overrides `blocks`, and may gather `words` for it.
    """

    def blocks(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        """Set `Content-Length`, and give the body in pieces. Headers may be set until the first is given."""
        self.headers["Content-Length"] = str(size)
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")

    async def _deliver(self, events: Events, send: Send) -> None:
        """Encode all the events into a file, and then send that."""
        self.utterance.hold_back()
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            self._encoder.start_file(file)
            async for event in events:
                if isinstance(event, Sound):
                    await self._encoder.encode(event.chunks)
                elif isinstance(event, Words):
                    self.words(event)
            await self._encoder.finish()
            size = file.tell()
            self.client.service.metrics.stream_bytes.value += size
            self._describe_ending()
            file.seek(0)
            for block in self.blocks(file, size):
                await self._send_piece(send, block)
                self.utterance.mark_sent(file.tell() / size)
                await asyncio.sleep(0)  # Sending to a fast reader never lets another task run.
            await self._send_piece(send, b"", is_last=True)

    def _describe_ending(self) -> None:
        """Put the finish reason, the number of doubts and the times of the first 50 in the headers.

        Their words are left out, as proxies log headers.
        """
        doubts = self.utterance.doubts
        self.headers["X-Finish-Reason"] = str(self.utterance.finish_reason)
        self.headers["X-Doubt-Count"] = str(len(doubts))
        if doubts:
            spans = [f"{doubt.start:.2f}-{doubt.end:.2f} {doubt.reason}" for doubt in doubts[:_MAX_DOUBTS_IN_HEADER]]
            self.headers["X-Doubts"] = ", ".join(spans)


def server_sent_event(fields: Mapping[str, object]) -> bytes:
    """Return an event whose data is these fields as JSON."""
    return f"data: {json.dumps(fields)}\n\n".encode()


async def unless_left(leaving: Awaitable[object], work: Awaitable[T]) -> T:
    """Return the result of `work`. If `leaving` ends first, cancel the work and raise `ClientDisconnect`."""
    working = asyncio.ensure_future(work)
    left = asyncio.ensure_future(leaving)
    try:
        await asyncio.wait([working, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def until_disconnect(receive: Receive) -> None:
    """Wait until the client of an HTTP request has gone. Its body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
