"""The WebSocket for voice agents: text comes in pieces, and speech goes out from the first clause on."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from voxpool.api.stream import Waveform
from voxpool.audio.encode import output_rate
from voxpool.errors import InvalidRequestError, OverloadedError, UnknownVoiceError
from voxpool.server.encoding import ResponseEncoder
from voxpool.server.failures import Failure
from voxpool.server.middleware import KEY_SUBPROTOCOL
from voxpool.server.schemas import CLIENT_MESSAGES, ClientMessage, InputText, SessionConfig
from voxpool.server.service import Service
from voxpool.server.voicing import engine_arguments, requested_rate

router = APIRouter()

_MAX_WAITING_UTTERANCES = 64
_POLICY_VIOLATION, _MESSAGE_TOO_BIG = 1008, 1009


def parse_message(data: str | bytes) -> ClientMessage:
    """Read one message from a client. The error says what is wrong without quoting it."""
    try:
        return CLIENT_MESSAGES.validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        if len(problem["loc"]) > 1:
            raise InvalidRequestError(f"{problem['loc'][1]}: {problem['msg']}") from None
        raise InvalidRequestError(
            "A message must be a JSON object of valid Unicode whose type is "
            "session.config, input.text, input.done, input.cancel or session.close."
        ) from None


@dataclass
class _Utterance:
    """The text from one `input.done` to the next, and the options in force when it began."""

    index: int
    config: SessionConfig
    arguments: dict[str, Any]
    began: float = field(default_factory=time.perf_counter)
    num_chars: int = 0
    num_sentences: int = 0
    refusal: Exception | None = None
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    _unread: list[str] = field(default_factory=list)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, text: str) -> None:
        if text and self.refusal is None:
            self._unread.append(text)
            self.num_chars += len(text)
            self._changed.set()

    def end(self) -> None:
        self.complete.set()
        self._changed.set()

    def refuse(self, error: Exception) -> None:
        self.refusal = self.refusal or error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[str]:
        while self.refusal is None:
            if self._unread:
                unread, self._unread = self._unread, []
                yield "".join(unread)
            elif self.complete.is_set():
                return
            else:
                self._changed.clear()
                await self._changed.wait()
        raise self.refusal


class _Session:
    """One task reads messages, so that a cancel is seen at once, while another speaks the utterances in order."""

    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket = socket
        self._service = service
        self._config = SessionConfig()
        self._arguments: dict[str, Any] | None = None
        self._utterances: deque[_Utterance] = deque()  # the first is being spoken
        self._num_utterances = 0
        self._speaker: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            code = await self._read_messages()
        finally:
            await self._stop_speaking()
        if code is not None:
            await self._socket.close(code)

    async def _read_messages(self) -> int | None:
        """Returns the code to close with, unless the client has gone."""
        while (frame := await self._socket.receive())["type"] == "websocket.receive":
            data = (frame.get("text") or "").encode() or frame.get("bytes") or b""
            if len(data) > (limit := self._service.settings.max_body_bytes):
                await self._send_error(InvalidRequestError(f"The message is over {limit} bytes (max_body_bytes)."))
                return _MESSAGE_TOO_BIG
            try:
                message = parse_message(data)
                if message.type == "session.close":
                    return 1000
                await self._handle(message)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await self._send_error(error)
            if len(self._utterances) > _MAX_WAITING_UTTERANCES:
                await self._send_error(OverloadedError(f"Over {_MAX_WAITING_UTTERANCES} utterances are waiting."))
                return _POLICY_VIOLATION
        return None

    async def _handle(self, message: ClientMessage) -> None:
        if isinstance(message, SessionConfig):
            await self._configure(message)
        elif isinstance(message, InputText):
            utterance = await self._open_utterance()
            try:
                self._service.check_text_length(message.text, held=sum(u.num_chars for u in self._utterances))
            except InvalidRequestError as error:
                utterance.refuse(error)
            utterance.add(message.text)
        elif message.type == "input.done":
            (await self._open_utterance()).end()
        else:
            spoken = self._utterances[0].num_sentences if self._utterances else 0
            await self._stop_speaking()
            last = self._num_utterances - 1 if self._num_utterances else None
            await self._send(type="session.done", utterance_index=last, total_sentences=spoken, cancelled=True)

    async def _configure(self, config: SessionConfig) -> None:
        """Check all that can be checked before any text. A refused config leaves the last one in force."""
        self._service.check_text_length(config.ref_text, config.instructions)
        arguments = await engine_arguments(self._service, config)
        if "voice" in arguments and normalize("NFC", arguments["voice"]) not in await self._service.voice_names():
            raise UnknownVoiceError("There is no such voice. GET /v1/audio/voices lists them.")
        output_rate(config.response_format, self._service.model_info["sample_rate"], requested_rate(config))
        self._config, self._arguments = config, arguments

    async def _open_utterance(self) -> _Utterance:
        if not self._utterances or self._utterances[-1].complete.is_set():
            arguments = self._arguments or await engine_arguments(self._service, self._config)
            self._utterances.append(_Utterance(self._num_utterances, self._config, arguments))
            self._num_utterances += 1
            if self._speaker is None or self._speaker.done():
                self._speaker = asyncio.create_task(self._speak_all())
        return self._utterances[-1]

    async def _stop_speaking(self) -> None:
        if self._speaker is not None and self._speaker.cancel():
            await asyncio.wait([self._speaker])
        self._utterances.clear()

    async def _speak_all(self) -> None:
        with suppress(WebSocketDisconnect):  # the reader hears of it too
            while self._utterances:
                utterance = self._utterances[0]
                finish_reason: str | None = "error"
                try:
                    self._service.check_accepting()
                    with self._service.live_request():
                        finish_reason = await self._speak(utterance)
                except WebSocketDisconnect:
                    raise
                except Exception as error:
                    utterance.refuse(error)  # the rest of its text is dropped
                    await self._send_error(error, utterance_index=utterance.index)
                await utterance.complete.wait()
                self._utterances.popleft()
                await self._send(
                    type="session.done",
                    utterance_index=utterance.index,
                    total_sentences=utterance.num_sentences,
                    finish_reason=finish_reason,
                )

    async def _speak(self, utterance: _Utterance) -> str | None:
        if utterance.complete.is_set() and not utterance.num_chars and utterance.refusal is None:
            return "stop"
        sentence: _Sentence | None = None

        async def end_sentence() -> None:
            nonlocal sentence
            if sentence is not None:
                await sentence.end()
            sentence = None

        async with aclosing(await self._service.generate(utterance.pieces(), **utterance.arguments)) as stream:
            stream.after_each_segment(end_sentence)
            async for chunk in stream:
                if sentence is None:
                    if not utterance.num_sentences:
                        self._service.metrics.first_audio_seconds.observe(time.perf_counter() - utterance.began)
                    sentence = _Sentence(self._socket, self._service, utterance)
                    is_closing_pause = len(stream.segments) == utterance.num_sentences
                    await sentence.start("" if is_closing_pause else stream.segments[-1].text, stream.seed)
                    utterance.num_sentences += 1
                await sentence.add([chunk, *stream.take_ready()])
        await end_sentence()
        return stream.finish_reason

    async def _send_error(self, error: Exception, **fields: object) -> None:
        failure = Failure.of(error)
        if failure.is_servers_fault:
            self._service.report_failure(error, self._socket.scope)
        await self._send(type="error", message=failure.message, code=failure.code, **fields)

    async def _send(self, **event: object) -> None:
        await self._socket.send_text(json.dumps(event))


class _Sentence:
    """One sentence's events and audio. Each has its own encoder, so that its bytes play by themselves."""

    def __init__(self, socket: WebSocket, service: Service, utterance: _Utterance) -> None:
        self._socket = socket
        self._encoder = ResponseEncoder(service, utterance.config.response_format, requested_rate(utterance.config))
        self._position = {"utterance_index": utterance.index, "sentence_index": utterance.num_sentences}
        self._num_bytes = 0

    async def start(self, text: str, seed: int) -> None:
        encoding = {"format": self._encoder.format, "sample_rate": self._encoder.sample_rate}
        await self._send_event("audio.start", sentence_text=text, seed=seed, **encoding)

    async def add(self, chunks: list[Waveform]) -> None:
        await self._send_audio(await self._encoder.encode(chunks))

    async def end(self) -> None:
        await self._send_audio(await self._encoder.finish())
        await self._send_event("audio.done", total_bytes=self._num_bytes)

    async def _send_audio(self, audio: bytes) -> None:
        if audio:
            self._num_bytes += len(audio)
            await self._socket.send_bytes(audio)

    async def _send_event(self, kind: str, **fields: object) -> None:
        await self._socket.send_text(json.dumps({"type": kind, **self._position, **fields}))


@router.websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket) -> None:
    await socket.accept(KEY_SUBPROTOCOL if KEY_SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
    with suppress(WebSocketDisconnect):
        await _Session(socket, Service.of(socket)).run()
