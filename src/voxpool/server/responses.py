"""The three ways to answer with speech over HTTP: streamed bytes, server-sent events and a whole file."""

import asyncio
import base64
import json
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from voxpool.api import AsyncSpeech
from voxpool.audio.encode import FORMATS
from voxpool.server.encoding import ResponseEncoder
from voxpool.server.failures import Failure, ResponseAborted
from voxpool.server.service import Service

_IN_MEMORY_BYTES = 4 << 20  # a whole file beyond this waits in an unnamed temporary file
_BLOCK_BYTES = 1 << 16
_WRITES_PER_SECOND = 2000  # over all streams: a write costs the event loop about the same whatever its size
_SHORTEST_PAUSE = 0.02  # a shorter one would gather nothing
_TOKENS_PER_SECOND = 6.25  # of audio, in the usage that OpenAI's clients expect: VoxCPM2's patch rate

OpenStream = Callable[[], Awaitable[AsyncSpeech]]


class SpeechResponse(Response):
    """Streams audio. The headers wait for the first of it, so that until then a failure is an ordinary error.

    All the work, from encoding a reference clip on, happens in here, where a disconnect cancels it.
    """

    _whole = False

    def __init__(
        self,
        service: Service,
        open_stream: OpenStream,
        format: str,
        sample_rate: int | None,
        media_type: str | None = None,
    ) -> None:
        super().__init__()
        self._service = service
        self._open_stream = open_stream
        self._encoder = ResponseEncoder(service, format, sample_rate, whole=self._whole)
        self._began = time.perf_counter()
        self._first_sent: float | None = None
        self.raw_headers = []
        self.headers.update(
            {
                "Content-Type": media_type or FORMATS[format].media_type.format(rate=self._encoder.sample_rate),
                "X-Audio-Sample-Rate": str(self._encoder.sample_rate),
                "X-Audio-Channels": "1",
                "X-Audio-Encoding": "s16le" if format == "pcm" else format,
                "Cache-Control": "no-store",
                "X-Accel-Buffering": "no",  # nginx would hold the audio back
            }
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        speaking = asyncio.create_task(self._speak(send))
        client_leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([speaking, client_leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            client_leaving.cancel()
            if speaking.cancel():
                await asyncio.wait([speaking])
        if not speaking.cancelled() and (error := speaking.exception()):
            if self._first_sent is not None:
                raise ResponseAborted("it failed after audio had started") from error
            raise error

    async def _speak(self, send: Send) -> None:
        async with aclosing(await self._open_stream()) as stream:
            self.headers["X-Seed"] = str(stream.seed)
            await self._deliver(stream, send)

    async def _deliver(self, stream: AsyncSpeech, send: Send) -> None:
        async for chunk in stream:
            await self._send_audio(send, await self._encoder.encode([chunk, *stream.take_ready()]))
            if (pause := self._pause()) >= _SHORTEST_PAUSE:
                await asyncio.sleep(pause)
        await self._send_audio(send, await self._encoder.finish())
        await self._send_body(send, self._trailer(stream), more=False)

    def _pause(self) -> float:
        """How long to let chunks gather. A busy server makes fewer, larger writes to listeners who are well ahead."""
        if self._first_sent is None:
            return 0
        unplayed = self._encoder.seconds - (time.perf_counter() - self._first_sent)
        return min(self._service.num_live_requests / _WRITES_PER_SECOND, unplayed / 4)

    async def _send_audio(self, send: Send, audio: bytes) -> None:
        if audio:
            await self._send_body(send, self._frame(audio))

    async def _send_body(self, send: Send, body: bytes, *, more: bool = True) -> None:
        if self._first_sent is None:
            self._first_sent = time.perf_counter()
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            self._service.metrics.first_audio_seconds.observe(self._first_sent - self._began)
        await send({"type": "http.response.body", "body": body, "more_body": more})

    def _frame(self, audio: bytes) -> bytes:
        return audio

    def _trailer(self, stream: AsyncSpeech) -> bytes:
        return b""


class SpeechEventsResponse(SpeechResponse):
    """Streams audio as OpenAI's server-sent events."""

    def __init__(
        self, service: Service, open_stream: OpenStream, format: str, sample_rate: int | None, num_chars: int
    ) -> None:
        super().__init__(service, open_stream, format, sample_rate, "text/event-stream")
        self._num_chars = num_chars

    async def _deliver(self, stream: AsyncSpeech, send: Send) -> None:
        try:
            await super()._deliver(stream, send)
        except Exception as error:
            if self._first_sent is not None:
                await self._send_body(send, _event(type="error", error=Failure.of(error).openai_error()))
            raise  # some clients ignore error events, so the connection is aborted as well

    def _frame(self, audio: bytes) -> bytes:
        return b'data: {"type": "speech.audio.delta", "audio": "%b"}\n\n' % base64.b64encode(audio)

    def _trailer(self, stream: AsyncSpeech) -> bytes:
        spoken = round(self._encoder.seconds * _TOKENS_PER_SECOND)
        usage = {"input_tokens": self._num_chars, "output_tokens": spoken, "total_tokens": self._num_chars + spoken}
        return _event(type="speech.audio.done", usage=usage, finish_reason=stream.finish_reason)


class SpeechFileResponse(SpeechResponse):
    """Sends a whole file, with true lengths in its own header and in `Content-Length`."""

    _whole = True

    async def _deliver(self, stream: AsyncSpeech, send: Send) -> None:
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            async for chunk in stream:
                file.write(await self._encoder.encode([chunk, *stream.take_ready()]))
            file.write(await self._encoder.finish())
            self.headers.update({"Content-Length": str(file.tell()), "X-Finish-Reason": str(stream.finish_reason)})
            file.seek(0)
            file.write(self._encoder.true_header())
            file.seek(0)
            while block := file.read(_BLOCK_BYTES):
                await self._send_body(send, block)
                await asyncio.sleep(0)  # sending to a fast reader never yields
            await self._send_body(send, b"", more=False)


def _event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
