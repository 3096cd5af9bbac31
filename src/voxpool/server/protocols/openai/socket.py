"""Our WebSocket for voice agents: text comes in pieces, and speech goes out from the first clause on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, WebSocket, status
from pydantic import Field, TypeAdapter, ValidationError

from voxpool.errors import InvalidRequestError, OverloadedError
from voxpool.server.failures import Failure
from voxpool.server.protocols.openai.schemas import OpenAIOptions, word_fields
from voxpool.server.protocols.schemas import Body, FormatName, build_request
from voxpool.server.speaking import Utterance
from voxpool.server.transport.conversation import MAX_WAITING_UTTERANCES, Conversation
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.sockets import CloseSocket, SocketSession
from voxpool.server.voices import check_voices
from voxpool.speech.events import Events, Finished, SegmentEnded, SegmentStarted, Sound, Words
from voxpool.speech.options import SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices.library import VoiceChoice
from voxpool.text.streaming import Text

routes = APIRouter()


class SessionConfig(OpenAIOptions):
    """A message that sets how the next utterances are spoken."""

    type: Literal["session.config"] = "session.config"
    response_format: FormatName = "pcm"


class InputText(Body):
    """A message with a piece of text."""

    type: Literal["input.text"]
    text: str


class Command(Body):
    """A message that has nothing but its type."""

    type: Literal["input.flush", "input.done", "input.cancel", "session.close"]


ClientMessage = SessionConfig | InputText | Command
_MESSAGES: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])


def parse_message(data: str | bytes) -> ClientMessage:
    """Read one message from a client. The error says what is wrong without quoting it."""
    try:
        return _MESSAGES.validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
    if not problem["loc"]:
        raise InvalidRequestError(
            "A message must be a JSON object of valid Unicode whose type is "
            "session.config, input.text, input.flush, input.done, input.cancel or session.close."
        )
    field = [str(name) for name in problem["loc"][1:2]]  # The first part of the place is the message's type.
    raise InvalidRequestError(": ".join([*field, problem["msg"].removeprefix("Value error, ")]))


@dataclass(frozen=True)
class _Config:
    """What utterances keep of a `SessionConfig`. It has no clip, only a clip's latents."""

    options: SpeechOptions
    voice: VoiceChoice
    format: str
    sample_rate: int | None


_DEFAULT_CONFIG = _Config(SpeechOptions(), "default", "pcm", SessionConfig().requested_rate)


class _Session(SocketSession):
    """One socket, on which utterances are spoken one after another."""

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket)
        self._config = _DEFAULT_CONFIG
        self._conversation = Conversation(self, self._new_listener)
        self._num_utterances = 0

    async def on_message(self, data: bytes) -> None:
        """Apply a config, add to, flush, end or cancel an utterance, or close the socket.

        It is also closed when too many utterances are waiting.
        """
        message = parse_message(data)
        if isinstance(message, SessionConfig):
            await self._configure(message)
        elif isinstance(message, InputText):
            self._conversation.add_text(message.text)
        elif message.type == "input.flush":
            self._conversation.flush()
        elif message.type == "input.done":
            self._conversation.end_utterance()
        elif message.type == "input.cancel":
            await self._cancel()
        else:
            raise CloseSocket
        if len(self._conversation) > MAX_WAITING_UTTERANCES:
            await self.on_failure(Failure.of(OverloadedError(f"Over {MAX_WAITING_UTTERANCES} utterances are waiting.")))
            raise CloseSocket(status.WS_1008_POLICY_VIOLATION)

    async def on_failure(self, failure: Failure, **fields: object) -> None:
        """Send an `error` message, with these further fields."""
        if failure.retry_after:
            fields["retry_after"] = failure.retry_after
        await self.send({"type": "error", "message": failure.message, "code": failure.code, **fields})

    async def cancel_all(self) -> None:
        """Drop every utterance, without a word to the client."""
        await self._conversation.cancel()

    async def _configure(self, message: SessionConfig) -> None:
        """Check a config, and put it in force for utterances that begin later. A refused one changes nothing."""
        client = self.client
        encoder = ResponseEncoder(client.service, message.response_format, message.requested_rate)
        options = await message.chosen_options(client)
        checking = check_voices(client, await message.chosen_voice(client), options)
        voice = await self.unless_client_left(checking)
        self._config = _Config(options, voice, encoder.format, encoder.sample_rate)

    async def _cancel(self) -> None:
        """Drop every utterance, and tell the client that no more of their audio will come."""
        interrupted = await self._conversation.cancel()
        spoken = interrupted.num_sentences if isinstance(interrupted, _Listener) else 0
        last = self._num_utterances - 1 if self._num_utterances else None
        await self.send({"type": "session.done", "utterance_index": last, "total_sentences": spoken, "cancelled": True})

    def _new_listener(self) -> "_Listener":
        """Begin the next utterance, under the config that is now in force."""
        self._num_utterances += 1
        return _Listener(self, self._num_utterances - 1, self._config)


class _Listener:
    """Sends one utterance, under the config that it began with. Each sentence has its own encoder, and plays alone."""

    def __init__(self, session: _Session, index: int, config: _Config) -> None:
        self.num_sentences = 0
        self._session = session
        self._index = index
        self._config = config
        self._encoder: ResponseEncoder | None = None  # Of the sentence that is being sent.
        self._num_bytes = 0  # Of that sentence.

    def request(self, text: Text) -> SpeechRequest:
        """Build the request for this utterance's text."""
        return build_request(self._session.client, text, self._config.voice, self._config.options)

    async def hear(self, request: SpeechRequest, events: Events) -> None:
        """Send each sentence as `audio.start`, its audio and words, and `audio.done`."""
        text = ""  # A pause that closes the utterance is a sentence without any.
        async for event in events:
            if isinstance(event, SegmentStarted):
                text = event.text
            elif isinstance(event, Sound):
                encoder = self._encoder or await self._start_sentence(text, request.seed)
                await self._send_audio(await encoder.encode(event.chunks))
            elif isinstance(event, Words):
                if not self._encoder:
                    await self._start_sentence(text, request.seed)
                await self._send("audio.words", sentence_index=self.num_sentences - 1, **word_fields(event))
            elif isinstance(event, SegmentEnded | Finished):
                text = ""
                await self._end_sentence()

    async def fail(self, failure: Failure) -> None:
        """Send an `error` message that names this utterance."""
        await self._session.on_failure(failure, utterance_index=self._index)

    async def done(self, utterance: Utterance) -> None:
        """Send `session.done`."""
        await self._send("session.done", total_sentences=self.num_sentences, **utterance.ending_fields())

    async def _start_sentence(self, text: str, seed: int) -> ResponseEncoder:
        """Announce a sentence, and return its encoder."""
        encoder = ResponseEncoder(self._session.client.service, self._config.format, self._config.sample_rate)
        encoder.start_stream()
        encoding = {"format": encoder.format, "sample_rate": encoder.sample_rate}
        await self._send("audio.start", sentence_index=self.num_sentences, sentence_text=text, seed=seed, **encoding)
        self.num_sentences += 1
        self._encoder = encoder
        self._num_bytes = 0
        return encoder

    async def _end_sentence(self) -> None:
        """Send the rest of the sentence's audio and then `audio.done`, if a sentence is open."""
        if self._encoder:
            await self._send_audio(await self._encoder.finish())
            await self._send("audio.done", sentence_index=self.num_sentences - 1, total_bytes=self._num_bytes)
            self._encoder = None

    async def _send_audio(self, audio: bytes) -> None:
        """Send audio as a binary message, unless there is none."""
        if audio:
            self._num_bytes += len(audio)
            await self._session.socket.send_bytes(audio)

    async def _send(self, kind: str, **fields: object) -> None:
        """Send a message of this type that names this utterance."""
        await self._session.send({"type": kind, "utterance_index": self._index, **fields})


@routes.websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket) -> None:
    """Speak text that arrives in pieces, one utterance after another."""
    await _Session(socket).serve()
