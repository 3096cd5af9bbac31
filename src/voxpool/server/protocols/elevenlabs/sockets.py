"""ElevenLabs' two WebSockets. A context is a text that arrives in pieces. One socket has one, and the other many."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json
from starlette import status

from voxpool.errors import ForbiddenError, InvalidRequestError, OverloadedError
from voxpool.server.accounts.keys import Key, digest
from voxpool.server.client import UNIDENTIFIED
from voxpool.server.failures import Failure
from voxpool.server.protocols.elevenlabs.alignment import Character, CharacterTimer, socket_alignment
from voxpool.server.protocols.elevenlabs.schemas import (
    DEFAULT_FORMAT,
    ElevenLabsOptions,
    OutputFormat,
    error_code,
    voice_name_of,
)
from voxpool.server.protocols.schemas import build_request
from voxpool.server.speaking import Utterance
from voxpool.server.transport.conversation import Conversation
from voxpool.server.transport.sockets import CloseSocket, SocketSession
from voxpool.server.transport.text_timers import DEFAULT_DELAY_SECONDS, TextTimers
from voxpool.speech.events import Events, Finished, SegmentEnded, Sound, Words
from voxpool.speech.options import Name, SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.text.streaming import Text

routes = APIRouter()

SINGLE_ROUTE = "/v1/text-to-speech/{voice_id}/stream-input"
MULTI_ROUTE = "/v1/text-to-speech/{voice_id}/multi-stream-input"

_KEY_FIELDS = ("xi_api_key", "xi-api-key", "authorization")
_BEARER = re.compile(r"\Abearer ", re.IGNORECASE)
_MAX_CONTEXTS = 256
_MAX_REASON_BYTES = 123  # A WebSocket's closing frame holds no more.


class _Query(BaseModel):
    """The parameters of a socket's address. Those not listed are ignored."""

    output_format: str = DEFAULT_FORMAT
    auto_mode: bool = False  # Each message is a whole sentence or phrase, so speech need not wait for the next.
    sync_alignment: bool = False
    inactivity_timeout: int = Field(default=0, ge=0, le=180)
    # The rest are the defaults of each context's options.
    language_code: Name | None = None
    apply_text_normalization: Literal["auto", "on", "off"] | None = None
    seed: int | None = None


class _Input(ElevenLabsOptions):
    """A message from the client. The options count only in the first of a context."""

    text: str | None = None
    context_id: Name | None = None
    flush: bool = False
    close_context: bool = False
    close_socket: bool = False
    timestamps: bool = True


class _Session(SocketSession):
    """What both sockets share: the voice and format that the address gives, and the contexts that are not done."""

    prepares_word_times = True

    def __init__(self, socket: WebSocket, voice_id: str) -> None:
        """A fault in the address is raised here, so that the client gets it as an HTTP error."""
        super().__init__(socket)
        try:
            self.query = _Query.model_validate(dict(socket.query_params))
        except ValidationError as error:
            raise InvalidRequestError(Failure.of(error).message) from None
        self.voice = voice_name_of(voice_id)
        self.output = OutputFormat.parse(self.query.output_format)
        self.timeout = max(self.client.service.settings.client_timeout, self.query.inactivity_timeout)
        self.contexts: set[_Context] = set()
        self._defaults = self.query.model_dump(include={"language_code", "apply_text_normalization", "seed"})

    async def serve(self) -> None:
        """Serve the socket. If its handshake had no key, its first message must have one."""
        if self.client.key is not UNIDENTIFIED:
            return await super().serve()
        with suppress(WebSocketDisconnect):
            try:
                await self.serve_with_late_key(self._find_key)
            except (HTTPException, ForbiddenError, InvalidRequestError, OverloadedError) as refusal:
                failure = Failure.of(refusal)
                await self.send_error(failure, None)
                closing = _closing_for(failure)
                await self.socket.close(closing.code, closing.reason)

    async def on_failure(self, failure: Failure) -> None:
        """Send the error, and close the socket as ElevenLabs does: text that followed would have the wrong options."""
        await self.send_error(failure, None)
        raise _closing_for(failure)

    async def cancel_all(self) -> None:
        """Drop every context."""
        await asyncio.gather(*(context.cancel() for context in list(self.contexts)))

    async def send_error(self, failure: Failure, context_id: str | None) -> None:
        """Send a failure. LiveKit shows only `error`, and the SDK looks for `message`, so both hold the sentence."""
        fields: dict[str, object] = {
            "error": failure.message,
            "message": failure.message,
            "status": error_code(failure),
        }
        if failure.retry_after:
            fields["retry_after"] = failure.retry_after
        await self.send({**fields, "contextId": context_id})

    def _find_key(self, data: bytes) -> Key:
        """Return the key whose secret a message has, with or without `Bearer` before it, or refuse the message."""
        fields = _read_object(data)
        given = next((fields[name] for name in _KEY_FIELDS if fields.get(name)), "")
        key = self.client.service.keys.find(digest(_BEARER.sub("", str(given)).strip()))
        if key is None:
            raise HTTPException(401, "Send a valid key in the header xi-api-key, or the first message's xi_api_key.")
        return key

    def _parse(self, data: bytes) -> _Input:
        """Read a message, with the address's options as its defaults."""
        fields = _read_object(data)
        defaults = {name: value for name, value in self._defaults.items() if fields.get(name) is None}
        return _Input.model_validate(fields | defaults)

    def _open_context(self, first: _Input) -> "_Context":
        """Add a context with the options of its first message, and return it. Too many raise an `OverloadedError`."""
        if len(self.contexts) >= _MAX_CONTEXTS:
            raise OverloadedError(f"{_MAX_CONTEXTS} contexts are open on this connection, which is the limit.")
        context = _Context(self, first.context_id, first.chosen_options(timestamps=first.timestamps))
        self.contexts.add(context)
        return context

    async def _finish_speaking(self) -> None:
        """End every context's text, and wait until all of it has been spoken."""
        contexts = list(self.contexts)
        for context in contexts:
            context.end()
        for context in contexts:
            await self.unless_client_left(context.is_done.wait())


class _SingleSession(_Session):
    """The socket `stream-input`. It has one context, which an empty text ends, and then it closes."""

    _context: "_Context | None" = None

    async def on_message(self, data: bytes) -> None:
        """Add to the one context. After an empty text, wait for the speech and close the socket."""
        given = self._parse(data)
        if self._context is None:
            self._context = self._open_context(given)
        context = self._context
        if context.has_ended and given.text:
            raise InvalidRequestError(f"The text has ended, since no message came for {self.timeout:g} s.")
        context.add(given)
        if given.text == "" and not given.flush:
            await self._finish_speaking()
            raise _closing_for(context.failure) if context.failure else CloseSocket()


class _MultiSession(_Session):
    """The socket `multi-stream-input`. Its contexts are spoken at once, and an empty text only keeps one open."""

    async def on_message(self, data: bytes) -> None:
        """Open, add to or close the context that the message names, or close the socket.

        Only a message with text opens a context. Closing one lets its speech finish, and closing it again cancels that.
        """
        given = self._parse(data)
        named = [context for context in self.contexts if context.id == given.context_id]
        context = next((context for context in named if not context.has_ended), None)
        if context is None and given.text:
            context = self._open_new_turn(given)
            context.predecessors = named
        if context:
            context.add(given)
        if given.close_context and context:
            context.end()
        elif given.close_context and named:  # Pipecat closes a context when its text ends, and again to interrupt it.
            for closed in named:
                await closed.cancel()
            await self.send({"isFinal": True, "contextId": given.context_id})
        if given.close_socket:
            await self._finish_speaking()
            raise CloseSocket

    def _open_new_turn(self, first: _Input) -> "_Context":
        """Open a context, and stop timing those that were closed without a flush, which is how Pipecat interrupts.

        Pipecat has one clock for all contexts, and the times of an old one would put the new one's words out.
        """
        if not self.query.sync_alignment:
            for context in self.contexts:
                if context.has_ended and not context.is_flushed:
                    context.sends_times = False
        return self._open_context(first)


class _Context:
    """One text, which is spoken as one utterance. It is the `Listener` of its own conversation."""

    def __init__(self, session: _Session, context_id: str | None, options: SpeechOptions) -> None:
        self.id = context_id
        self.has_ended = False  # No more text will be taken.
        self.is_flushed = False  # No text has come since the last flush.
        self.is_done = asyncio.Event()  # Nothing more will be sent.
        self.sends_times = True
        self.failure: Failure | None = None
        self.predecessors: list[_Context] = []  # They have the same id, and were still being spoken when this opened.
        self._session = session
        self._options = options
        self._conversation = Conversation(session, lambda: self)
        self._timers = TextTimers(self._conversation, session.timeout, self.end)
        self._characters = CharacterTimer()
        self._origin = 0  # The millisecond that the next message's times count from.

    def add(self, given: _Input) -> None:
        """Take a message's text and its flush, and restart the timers. Once the text has ended, this does nothing.

        The space with which clients open a context begins no speech.
        """
        if self.has_ended:
            return
        text = given.text or ""
        if text.strip() or (text and self._conversation):
            self._conversation.add_text(text)
            self.is_flushed = False
        if given.flush:
            self._conversation.flush()
            self.is_flushed = True
        self._timers.restart(text, 0 if self._session.query.auto_mode else DEFAULT_DELAY_SECONDS)

    def end(self) -> None:
        """End the text. What is left of it is still spoken."""
        if not self.has_ended:
            self.has_ended = True
            self._timers.stop()
            self._conversation.end_utterance()

    async def cancel(self) -> None:
        """Stop speaking at once, and leave the session without a final message."""
        self.has_ended = True
        self._timers.stop()
        await self._conversation.cancel()
        self._forget()

    def request(self, text: Text) -> SpeechRequest:
        """Build the request for this context's text."""
        return build_request(self._session.client, text, self._session.voice, self._options)

    async def hear(self, request: SpeechRequest, events: Events) -> None:
        """Send the audio and the characters' times, once earlier contexts of this id are done."""
        while self.predecessors:
            await self.predecessors.pop().is_done.wait()
        output = self._session.output
        encoder = output.encoder(self._session.client)
        encoder.start_stream()
        async for event in events:
            if isinstance(event, Words):
                self._characters.add(event.words)
            elif isinstance(event, Sound):
                await self._send_audio(await encoder.encode(event.chunks))
            elif isinstance(event, SegmentEnded):
                if output.is_bare_samples:  # The resampler would keep a sentence's end until more text came.
                    await self._send_audio(await encoder.finish())
                    encoder.start_stream()
                self._characters.end_word()
                await self._send_piece(None, self._characters.take())
            elif isinstance(event, Finished):
                await self._send_audio(await encoder.finish())

    async def fail(self, failure: Failure) -> None:
        """Send the context's error, and keep it for the closing of the socket."""
        self.failure = failure
        await self._session.send_error(failure, self.id)

    async def done(self, utterance: Utterance) -> None:
        """Send the final message, with the finish reason and the doubts, and leave the session."""
        try:
            await self._send({"audio": None, "isFinal": True, **utterance.ending_fields()})
        finally:
            self._forget()

    async def _send_audio(self, audio: bytes) -> None:
        """Send audio in as many messages as it needs, with the times of the characters that are waiting."""
        for audio_base64, characters in self._characters.pair_with(audio):
            await self._send_piece(audio_base64, characters)

    async def _send_piece(self, audio_base64: str | None, characters: list[Character]) -> None:
        """Send one message with audio, characters or both, if there is any. Without `sends_times` it has no characters.

        With `sync_alignment`, times count from the context's start, as LiveKit reads them. Without it they count from
        the end of the last character that was sent, as Pipecat does.
        """
        if not self.sends_times:
            characters = []
        alignment = socket_alignment(characters, self._origin)
        if characters and not self._session.query.sync_alignment:
            self._origin = characters[-1].end
        if audio_base64 or characters:
            await self._send({"audio": audio_base64, "isFinal": None, **alignment})

    async def _send(self, fields: Mapping[str, object]) -> None:
        """Send a message that names this context."""
        await self._session.send({**fields, "contextId": self.id})

    def _forget(self) -> None:
        """Leave the session, and wake whoever waits for this context."""
        self._session.contexts.discard(self)
        self.predecessors = []
        self.is_done.set()


def _read_object(data: bytes) -> dict[str, Any]:
    """Return a message's fields, or refuse it if it is no JSON object."""
    try:
        fields = from_json(data)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise InvalidRequestError("A message must be a JSON object of valid Unicode.")
    return fields


def _closing_for(failure: Failure) -> CloseSocket:
    """Return how to close a socket after a failure. The SDK raises its error from the code and the reason."""
    code = status.WS_1011_INTERNAL_ERROR if failure.is_servers_fault else status.WS_1008_POLICY_VIOLATION
    return CloseSocket(code, failure.message.encode()[:_MAX_REASON_BYTES].decode(errors="ignore"))


@routes.websocket(SINGLE_ROUTE)
async def speak_one_context(socket: WebSocket, voice_id: str) -> None:
    """Speak one text that arrives in pieces."""
    await _SingleSession(socket, voice_id).serve()


@routes.websocket(MULTI_ROUTE)
async def speak_many_contexts(socket: WebSocket, voice_id: str) -> None:
    """Speak many texts at once, each of which arrives in pieces."""
    await _MultiSession(socket, voice_id).serve()
