"""Cartesia's WebSocket. A context is a text that arrives in pieces, and many are spoken at once."""

import asyncio
from dataclasses import dataclass

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from voxpool.errors import InvalidRequestError, OverloadedError
from voxpool.server.failures import Failure
from voxpool.server.protocols.cartesia.messages import chunk_messages, error_message, message, words_message
from voxpool.server.protocols.cartesia.schemas import CartesiaRequest, RawFormat
from voxpool.server.protocols.schemas import build_request
from voxpool.server.speaking import Utterance
from voxpool.server.transport.conversation import MAX_WAITING_UTTERANCES, Conversation
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.sockets import SocketSession
from voxpool.server.transport.text_timers import DEFAULT_DELAY_SECONDS, TextTimers
from voxpool.speech.events import Events, Finished, SegmentEnded, Sound, Words
from voxpool.speech.options import Name, SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.text.streaming import Text

routes = APIRouter()

_MAX_CONTEXTS = 256


class _Address(BaseModel):
    """The part of a message that says which context it is for, and whether it cancels that."""

    context_id: Name | None = None
    cancel: bool | None = None


class _Input(CartesiaRequest):
    """A message with text for a context."""

    transcript: str = ""
    continues: bool = Field(default=False, alias="continue")
    flush: bool = False
    cancel: bool = False
    max_buffer_delay_ms: float = Field(default=1000 * DEFAULT_DELAY_SECONDS, ge=0, le=60_000)


@dataclass(frozen=True)
class _Config:
    """What a context keeps of its first message. The text is not part of it, since that may be huge and refused."""

    options: SpeechOptions
    voice: str
    output: RawFormat

    @classmethod
    def of(cls, first: _Input) -> "_Config":
        """Return the config that a context's first message gives."""
        return cls(first.chosen_options(), first.voice_name, first.output_format)


class _Session(SocketSession):
    """One socket and its open contexts."""

    prepares_word_times = True

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket)
        self.contexts: dict[str | None, _Context] = {}

    async def on_message(self, data: bytes) -> None:
        """Add to a context, which is opened if it is new, or cancel it.

        A message that is refused cancels its context, for which the client gets `error` and `done`.
        """
        try:
            fields = from_json(data)
            address = _Address.model_validate(fields)
        except ValueError:
            rule = "a JSON object of valid Unicode, with a context_id of up to 256 characters"
            raise InvalidRequestError(f"A message must be {rule}.") from None
        if address.cancel:
            await self._cancel(address.context_id)
            return
        try:
            self._add(address.context_id, _Input.model_validate(fields))
        except (ValidationError, OverloadedError) as error:
            await self._cancel(address.context_id)
            await self.send_error(Failure.of(error), address.context_id)
            await self.send(message("done", address.context_id, finish_reason="error"))

    async def on_failure(self, failure: Failure) -> None:
        """Send an error that belongs to no context."""
        await self.send(error_message(failure, self.client, None, done=True))

    async def cancel_all(self) -> None:
        """Drop every context."""
        await asyncio.gather(*map(self._cancel, list(self.contexts)))

    async def send_error(self, failure: Failure, context_id: str | None) -> None:
        """Send a context's error. Its `done` follows apart, as LiveKit takes an error that says `done` for success."""
        await self.send(error_message(failure, self.client, context_id, done=False))

    def _add(self, context_id: str | None, given: _Input) -> None:
        """Pass a message to its context, and open that if it is new. Too many contexts raise an `OverloadedError`."""
        if context_id not in self.contexts:
            if len(self.contexts) >= _MAX_CONTEXTS:
                raise OverloadedError(f"{_MAX_CONTEXTS} contexts are open on this connection, which is the limit.")
            self.contexts[context_id] = _Context(self, context_id, _Config.of(given))
        self.contexts[context_id].add(given)

    async def _cancel(self, context_id: str | None) -> None:
        """Drop a context, if it is open."""
        context = self.contexts.pop(context_id, None)
        if context:
            await context.cancel()


class _Context:
    """One text. Each `flush` ends an utterance, which is how `flush_done` finds its place among the audio."""

    def __init__(self, session: _Session, context_id: str | None, config: _Config) -> None:
        self.session = session
        self.id = context_id
        self.seconds = 0.0  # Of the utterances that are done. Word times count from the context's start.
        self.doubts: list[object] = []  # Of those utterances.
        self.finish_reason: object = "stop"  # An error in any of them, or else the first reason other than "stop".
        self._config = config
        self._conversation = Conversation(session, self._new_listener)
        self._latest: _Listener
        self._num_flushes = 0
        self._has_ended = False
        # LiveKit neither ends nor cancels a context that was interrupted, so a silent one is ended for it.
        self._timers = TextTimers(self._conversation, session.client.service.settings.client_timeout, self._end)

    def add(self, given: _Input) -> None:
        """Take a message's text, and flush or end the context as the message says.

        After the end, a message begins a new text with its own options. Too many waiting flushes raise an
        `OverloadedError`.
        """
        if len(self._conversation) > MAX_WAITING_UTTERANCES:
            raise OverloadedError(f"Over {MAX_WAITING_UTTERANCES} flushes are waiting.")
        if self._has_ended:  # Its id is used again while it is still being spoken.
            self._config = _Config.of(given)
            self._num_flushes = 0
            self._has_ended = False
        if given.continues or given.transcript.strip():
            self._conversation.add_text(given.transcript)
        if given.flush:
            self._conversation.end_utterance()
            self._num_flushes += 1
        if given.continues:
            self._timers.restart(given.transcript, given.max_buffer_delay_ms / 1000)
        else:
            self._end()

    async def cancel(self) -> None:
        """Stop speaking at once, and send nothing more."""
        self._timers.stop()
        await self._conversation.cancel()

    def count_utterance(self, utterance: Utterance) -> None:
        """Add an utterance that is done to the context's seconds, doubts and finish reason."""
        self.doubts += utterance.doubt_fields(shift=self.seconds)
        self.seconds += utterance.seconds
        reason = utterance.ending_fields()["finish_reason"]
        if self.finish_reason == "stop" or reason == "error":
            self.finish_reason = reason

    def forget(self) -> None:
        """Close the context once its last utterance is done, or start afresh if its id has been used again."""
        self.seconds = 0.0
        self.doubts = []
        self.finish_reason = "stop"
        if self._has_ended and not self._conversation:
            self.session.contexts.pop(self.id, None)

    def _end(self) -> None:
        """End the text. What is left of it is still spoken."""
        self._timers.stop()
        self._conversation.end_utterance()
        self._latest.ends_context = True
        self._has_ended = True

    def _new_listener(self) -> "_Listener":
        """Begin the utterance that the next flush, or the end, will close."""
        self._latest = _Listener(self, self._config, self._num_flushes + 1)
        return self._latest


class _Listener:
    """Sends one utterance of a context: the text up to a flush, or up to the end."""

    def __init__(self, context: _Context, config: _Config, flush_id: int) -> None:
        self.ends_context = False
        self._context = context
        self._session = context.session
        self._config = config
        self._flush_id = flush_id

    def request(self, text: Text) -> SpeechRequest:
        """Build the request for this utterance's text."""
        return build_request(self._session.client, text, self._config.voice, self._config.options)

    async def hear(self, request: SpeechRequest, events: Events) -> None:
        """Send the utterance's audio and word times."""
        context = self._context
        output = self._config.output
        encoder = ResponseEncoder(self._session.client.service, output.format, output.sample_rate)
        encoder.start_stream()
        async for event in events:
            if isinstance(event, Words):
                await self._session.send(words_message(event, context.id, context.seconds, flush_id=self._flush_id))
            elif isinstance(event, Sound):
                await self._send_audio(await encoder.encode(event.chunks))
            elif isinstance(event, SegmentEnded):  # The resampler would keep a sentence's end until more text came.
                await self._send_audio(await encoder.finish())
                encoder.start_stream()
            elif isinstance(event, Finished):
                await self._send_audio(await encoder.finish())

    async def fail(self, failure: Failure) -> None:
        """Send the context's error."""
        await self._session.send_error(failure, self._context.id)

    async def done(self, utterance: Utterance) -> None:
        """Send `flush_done`. If this utterance ends its context, send `done` instead, and close the context."""
        context = self._context
        context.count_utterance(utterance)
        if self.ends_context:
            ending = {"finish_reason": context.finish_reason, "doubts": context.doubts}
            await self._session.send(message("done", context.id, **ending))
            context.forget()
        else:
            await self._session.send(message("flush_done", context.id, flush_done=True, flush_id=self._flush_id))

    async def _send_audio(self, audio: bytes) -> None:
        """Send audio in as many `chunk` messages as it needs."""
        for chunk in chunk_messages(self._config.output.convert(audio), self._context.id, flush_id=self._flush_id):
            await self._session.send(chunk)


@routes.websocket("/tts/websocket")
async def speak_contexts(socket: WebSocket) -> None:
    """Speak many contexts at once, each a text that arrives in pieces."""
    await _Session(socket).serve()
