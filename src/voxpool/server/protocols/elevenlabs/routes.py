"""ElevenLabs' HTTP routes for speech, and its list of models."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import IO, Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.elevenlabs.alignment import Character, CharacterTimer, http_alignment
from voxpool.server.protocols.elevenlabs.schemas import (
    DEFAULT_FORMAT,
    KEY_HEADER,
    ElevenLabsError,
    ElevenLabsRequest,
    OutputFormat,
    error_answer,
    voice_name_of,
)
from voxpool.server.protocols.schemas import build_request
from voxpool.server.transport.bodies import JsonRoute
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.responses import AUDIO_CONTENT, FileResponse, StreamResponse
from voxpool.speech.events import Words
from voxpool.speech.request import SpeechRequest

VoiceId = Annotated[str, Path(max_length=256, description="A saved or built-in voice.", examples=["default"])]
FormatName = Annotated[str, Query(description="A codec, a sample rate and perhaps a bit rate, as in `pcm_16000`.")]

_BLOCK_BYTES = 3 << 14  # A multiple of three, so that blocks in base64 can be joined.
_AUDIO: dict[int | str, dict[str, Any]] = {200: {"content": AUDIO_CONTENT}}
_JSON: dict[int | str, dict[str, Any]] = {200: {"content": {"application/json": {}}}}
_JSON_LINES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/x-ndjson": {}}}}


class _KeyHeaderRoute(APIRoute):
    """A route that takes only the requests with ElevenLabs' key header. The rest go to OpenAI's of that path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Match as any route does, but only if the request has ElevenLabs' key header."""
        if KEY_HEADER not in Headers(scope=scope):
            return Match.NONE, {}
        return super().matches(scope)


routes = APIRouter(
    route_class=JsonRoute,
    tags=["ElevenLabs"],
    responses={"4XX": {"model": ElevenLabsError}, "5XX": {"model": ElevenLabsError}},
)
model_routes = APIRouter(route_class=_KeyHeaderRoute, include_in_schema=False)


class _TimedStreamResponse(StreamResponse):
    """Speech as lines of JSON, each with some audio and the times of the characters that are next."""

    def __init__(self, client: Client, request: SpeechRequest, encoder: ResponseEncoder) -> None:
        super().__init__(client, request, encoder, "application/x-ndjson")
        self._timer = CharacterTimer()

    def words(self, event: Words) -> bytes:
        """Keep the characters' times for the next line with audio."""
        self._timer.add(event.words)
        return b""

    def frame(self, audio: bytes) -> bytes:
        """Return the lines that carry this audio."""
        return b"".join(_json_line(_timed_audio(*piece)) for piece in self._timer.pair_with(audio))

    def ending(self) -> bytes:
        """Return the last line, with any times that are left, the finish reason and the doubts."""
        return _json_line(_timed_audio("", self._timer.take()) | self.utterance.ending_fields())

    def error(self, failure: Failure) -> bytes:
        """Return a line that holds the error."""
        _, body = error_answer(failure, self.client)
        return _json_line(body)


class _TimedFileResponse(FileResponse):
    """Speech as one JSON object, with a whole file in base64 and the times of all its characters."""

    def __init__(self, client: Client, request: SpeechRequest, encoder: ResponseEncoder) -> None:
        super().__init__(client, request, encoder, "application/json")
        self._timer = CharacterTimer()

    def words(self, event: Words) -> bytes:
        """Keep the characters' times until the file is whole."""
        self._timer.add(event.words)
        return b""

    def blocks(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        """Give the JSON object in pieces: the times, the ending, and then the audio, which is never in memory whole."""
        characters = self._timer.take()
        if characters and characters[-1].text == " ":
            characters.pop()
        other_fields = json.dumps(http_alignment(characters) | self.utterance.ending_fields())
        yield other_fields.removesuffix("}").encode() + b', "audio_base64": "'
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            yield base64.b64encode(block)
        yield b'"}'


def _timed_audio(audio_base64: str, characters: list[Character]) -> dict[str, object]:
    """Return the fields of one line of a stream."""
    return {"audio_base64": audio_base64, **http_alignment(characters)}


def _json_line(fields: Mapping[str, object]) -> bytes:
    """Return an object as one line of JSON."""
    return json.dumps(fields).encode() + b"\n"


def _answer(
    response_class: type[StreamResponse], request: Request, voice_id: str, body: ElevenLabsRequest, output_format: str
) -> Response:
    """Return the response of this class that speaks the body's text."""
    client = Client.of(request)
    encoder = OutputFormat.parse(output_format).encoder(client)
    options = body.chosen_options(timestamps=response_class in (_TimedStreamResponse, _TimedFileResponse))
    is_whole_file = issubclass(response_class, FileResponse)
    speech = build_request(client, body.text, voice_name_of(voice_id), options, buffered=is_whole_file)
    response = response_class(client, speech, encoder)
    response.headers["Request-Id"] = client.request_id
    return response


@routes.post("/v1/text-to-speech/{voice_id}", response_class=Response, responses=_AUDIO)
async def speak_file(
    request: Request, voice_id: VoiceId, body: ElevenLabsRequest, output_format: FormatName = DEFAULT_FORMAT
) -> Response:
    """Speak a text, as a whole file."""
    return _answer(FileResponse, request, voice_id, body, output_format)


@routes.post("/v1/text-to-speech/{voice_id}/stream", response_class=Response, responses=_AUDIO)
async def speak_stream(
    request: Request, voice_id: VoiceId, body: ElevenLabsRequest, output_format: FormatName = DEFAULT_FORMAT
) -> Response:
    """Speak a text, as streamed audio."""
    return _answer(StreamResponse, request, voice_id, body, output_format)


@routes.post("/v1/text-to-speech/{voice_id}/with-timestamps", response_class=Response, responses=_JSON)
async def speak_timed_file(
    request: Request, voice_id: VoiceId, body: ElevenLabsRequest, output_format: FormatName = DEFAULT_FORMAT
) -> Response:
    """Speak a text, as a whole file in JSON, with the time of each character."""
    return _answer(_TimedFileResponse, request, voice_id, body, output_format)


@routes.post("/v1/text-to-speech/{voice_id}/stream/with-timestamps", response_class=Response, responses=_JSON_LINES)
async def speak_timed_stream(
    request: Request, voice_id: VoiceId, body: ElevenLabsRequest, output_format: FormatName = DEFAULT_FORMAT
) -> Response:
    """Speak a text, as streamed lines of JSON, with the time of each character."""
    return _answer(_TimedStreamResponse, request, voice_id, body, output_format)


@model_routes.get("/v1/models")
async def list_models(request: Request) -> list[dict[str, object]]:
    """List the one model. A request for speech may name any."""
    service = Client.of(request).service
    model: dict[str, object] = {
        "model_id": service.model_name,
        "name": service.model_name,
        "can_do_text_to_speech": True,
        "maximum_text_length_per_request": service.settings.max_text_chars,
        "languages": [],
    }
    return [model]
