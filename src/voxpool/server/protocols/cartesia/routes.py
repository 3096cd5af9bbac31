"""Cartesia's HTTP routes."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from voxpool.audio.encode import wav_header
from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.cartesia.messages import Message, chunk_messages, error_message, message, words_message
from voxpool.server.protocols.cartesia.schemas import (
    ENCODINGS,
    CartesiaBytesRequest,
    CartesiaError,
    CartesiaRequest,
    CartesiaVoice,
    VoicePage,
)
from voxpool.server.protocols.schemas import build_request
from voxpool.server.transport.bodies import JsonRoute
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.responses import AUDIO_CONTENT, StreamResponse, server_sent_event
from voxpool.server.voices import list_voices
from voxpool.speech.events import Words
from voxpool.speech.options import Name
from voxpool.speech.request import SpeechRequest

routes = APIRouter(
    route_class=JsonRoute,
    tags=["Cartesia"],
    responses={"4XX": {"model": CartesiaError}, "5XX": {"model": CartesiaError}},
)


class _SamplesResponse(StreamResponse):
    """Speech as samples in one of Cartesia's encodings, raw or behind a WAV header."""

    def __init__(self, client: Client, request: SpeechRequest, body: CartesiaBytesRequest) -> None:
        output = body.output_format
        encoding = ENCODINGS[output.encoding]
        self._output = output
        self._unsent_header = b""
        media_type = "audio/pcm" if output.format == "pcm" else None
        if output.container == "wav":
            self._unsent_header = wav_header(output.sample_rate, encoding.wav_tag, encoding.sample_bytes)
            media_type = "audio/wav"
        encoder = ResponseEncoder(client.service, output.format, output.sample_rate)
        super().__init__(client, request, encoder, media_type)
        if output.encoding == "pcm_f32le":
            self.headers["X-Audio-Encoding"] = "f32le"

    def frame(self, audio: bytes) -> bytes:
        """Return the samples in the chosen encoding, after the WAV header if that is still to be sent."""
        framed = self._unsent_header + self._output.convert(audio)
        self._unsent_header = b""
        return framed


class _EventsResponse(StreamResponse):
    """Speech as the WebSocket's messages, in server-sent events."""

    def __init__(self, client: Client, request: SpeechRequest, body: CartesiaRequest) -> None:
        self._output = body.output_format
        self._context_id = body.context_id
        encoder = ResponseEncoder(client.service, self._output.format, self._output.sample_rate)
        super().__init__(client, request, encoder, "text/event-stream")

    def frame(self, audio: bytes) -> bytes:
        """Return the `chunk` events that carry this audio."""
        return b"".join(map(_named_event, chunk_messages(self._output.convert(audio), self._context_id)))

    def words(self, event: Words) -> bytes:
        """Return a `timestamps` event."""
        return _named_event(words_message(event, self._context_id))

    def ending(self) -> bytes:
        """Return the `done` event, with the finish reason and the doubts."""
        return _named_event(message("done", self._context_id, **self.utterance.ending_fields()))

    def error(self, failure: Failure) -> bytes:
        """Return an `error` event."""
        return _named_event(error_message(failure, self.client, self._context_id, done=True))


def _named_event(fields: Message) -> bytes:
    """Return a message as a server-sent event that is named after its type."""
    return f"event: {fields['type']}\n".encode() + server_sent_event(fields)


@routes.post("/tts/bytes", response_class=Response, responses={200: {"content": {**AUDIO_CONTENT, "audio/pcm": {}}}})
async def speak_bytes(body: CartesiaBytesRequest, request: Request) -> Response:
    """Speak a text, as streamed audio."""
    client = Client.of(request)
    speech = build_request(client, body.transcript, body.voice_name, body.chosen_options(can_time_words=False))
    output = body.output_format
    if output.container != "mp3":
        return _SamplesResponse(client, speech, body)
    kbps = output.bit_rate // 1000 if output.bit_rate else None
    return StreamResponse(client, speech, ResponseEncoder(client.service, "mp3", output.sample_rate, kbps))


@routes.post("/tts/sse", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def speak_events(body: CartesiaRequest, request: Request) -> Response:
    """Speak a text, as server-sent events that can time its words."""
    client = Client.of(request)
    return _EventsResponse(client, build_request(client, body.transcript, body.voice_name, body.chosen_options()), body)


@routes.get("/voices")
async def page_of_voices(
    request: Request,
    limit: Annotated[int, Query(ge=1)] = 100,
    starting_after: Name | None = None,
    ending_before: Name | None = None,
    q: Name = "",
    is_owner: bool | None = None,
) -> VoicePage:
    """List a page of the saved and built-in voices whose names hold `q`, by name."""
    voices = [
        voice
        for _, voice in sorted((await _voices_by_name(request)).items())
        if q.casefold() in voice.name.casefold()
        and is_owner in (None, voice.is_owner)
        and (not starting_after or voice.id > starting_after)
        and (not ending_before or voice.id < ending_before)
    ]
    page = voices[-limit:] if ending_before else voices[:limit]
    has_more = len(voices) > limit
    return VoicePage(data=page, has_more=has_more, next_page=page[-1].id if has_more else None)


@routes.get("/voices/{voice_id}")
async def get_voice(voice_id: Name, request: Request) -> CartesiaVoice:
    """Look a voice up by its name."""
    voices = await _voices_by_name(request)
    if voice_id not in voices:
        raise HTTPException(404, f"No voice is named {voice_id!r}.")
    return voices[voice_id]


async def _voices_by_name(request: Request) -> dict[str, CartesiaVoice]:
    """Return every voice that the request's key can use, as Cartesia describes one."""
    names = await list_voices(Client.of(request))
    return {name: CartesiaVoice(id=name, name=name, is_owner=not builtin) for name, builtin in names.items()}
