"""OpenAI's HTTP routes."""

import base64
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, File, Form, HTTPException, Request, Response, UploadFile

from voxpool.errors import InvalidRequestError, UnknownVoiceError
from voxpool.server import voices
from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.openai.schemas import (
    CreateSpeechRequest,
    DeletedVoice,
    ListedVoice,
    Model,
    ModelList,
    OpenAIErrorBody,
    SavedVoice,
    VoiceList,
    error_answer,
    word_fields,
)
from voxpool.server.protocols.schemas import build_request, refuse_slips
from voxpool.server.transport.bodies import JsonRoute
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.responses import (
    AUDIO_CONTENT,
    FileResponse,
    StreamResponse,
    server_sent_event,
    unless_left,
    until_disconnect,
)
from voxpool.speech.events import Words
from voxpool.speech.request import SpeechRequest

_TOKENS_PER_SECOND = 6.25  # Of audio, in the usage that OpenAI's clients expect. It is VoxCPM2's rate of patches.
_SPEECH_CONTENT = {**AUDIO_CONTENT, "audio/pcm": AUDIO_CONTENT["audio/L16"], "text/event-stream": {}}
_VOICE_FIELDS = frozenset(
    {"name", "audio_sample", "ref_text", "prompt", "lora_name", "replace", "transcribe", "denoise"}
)

routes = APIRouter(
    route_class=JsonRoute,
    tags=["OpenAI"],
    responses={"4XX": {"model": OpenAIErrorBody}, "5XX": {"model": OpenAIErrorBody}},
)


class _EventsResponse(StreamResponse):
    """Speech as OpenAI's server-sent events."""

    def __init__(self, client: Client, request: SpeechRequest, encoder: ResponseEncoder, num_characters: int) -> None:
        super().__init__(client, request, encoder, "text/event-stream")
        self._num_characters = num_characters

    def frame(self, audio: bytes) -> bytes:
        """Return a `speech.audio.delta` event."""
        return b'data: {"type": "speech.audio.delta", "audio": "%b"}\n\n' % base64.b64encode(audio)

    def words(self, event: Words) -> bytes:
        """Return a `speech.audio.words` event."""
        return server_sent_event({"type": "speech.audio.words", **word_fields(event)})

    def ending(self) -> bytes:
        """Return the `speech.audio.done` event, with the usage, the finish reason and the doubts."""
        read = self._num_characters
        spoken = round(self.utterance.seconds * _TOKENS_PER_SECOND)
        usage = {"input_tokens": read, "output_tokens": spoken, "total_tokens": read + spoken}
        return server_sent_event({"type": "speech.audio.done", "usage": usage, **self.utterance.ending_fields()})

    def error(self, failure: Failure) -> bytes:
        """Return an `error` event."""
        _, body = error_answer(failure, self.client)
        return server_sent_event({"type": "error", **body})


@routes.post("/v1/audio/speech", response_class=Response, responses={200: {"content": _SPEECH_CONTENT}})
async def create_speech(body: CreateSpeechRequest, request: Request) -> Response:
    """Speak a text, as streamed audio, as a whole file or as server-sent events."""
    client = Client.of(request)
    sends_events = body.stream_format == "sse"
    is_whole_file = not body.stream and not sends_events
    if body.timestamps and not sends_events:
        raise InvalidRequestError('Word times come as events: send "stream_format": "sse" with "timestamps".')
    encoder = ResponseEncoder(client.service, body.response_format, body.requested_rate)
    voice = await body.chosen_voice(client)
    speech = build_request(client, body.input, voice, await body.chosen_options(client), buffered=is_whole_file)
    if sends_events:
        return _EventsResponse(client, speech, encoder, len(body.input))
    response_class = FileResponse if is_whole_file else StreamResponse
    return response_class(client, speech, encoder, "audio/pcm" if body.response_format == "pcm" else None)


@routes.get("/v1/audio/voices")
async def list_voices(request: Request) -> VoiceList:
    """List the saved voices, and then the built-in ones."""
    names = await voices.list_voices(Client.of(request))
    return VoiceList(voices=[ListedVoice(id=name, name=name, builtin=builtin) for name, builtin in names.items()])


async def _check_voice_form(request: Request) -> None:
    """Refuse a voice's form that has one of the usual mistakes, or nothing to make a voice from.

    Other unknown fields pass, as clients of other servers send their own.
    """
    form = await request.form()
    for slip, field in (("transcript", "ref_text"), ("description", "prompt")):
        if slip in form and field not in form:
            raise InvalidRequestError(f"This route calls the {slip} `{field}`.")
    refuse_slips((name for name in form if name not in _VOICE_FIELDS), _VOICE_FIELDS)
    clip = form.get("audio_sample")
    if clip and isinstance(clip, str):
        raise InvalidRequestError("audio_sample must be a file. With curl, write -F audio_sample=@PATH.")
    if not (clip or form.get("prompt") or form.get("lora_name")):
        raise InvalidRequestError("Send a form with `name`, and a clip as `audio_sample` or a description as `prompt`.")


@routes.post("/v1/audio/voices", dependencies=[Depends(_check_voice_form)])
async def save_voice(
    request: Request,
    name: Annotated[str, Form(description="The voice's name.", examples=[""])],
    audio_sample: Annotated[UploadFile | None, File(description="A clip of the voice.")] = None,
    ref_text: Annotated[str | None, Form(description="The words spoken in the clip.", examples=[""])] = None,
    prompt: Annotated[str | None, Form(description="A description, in place of a clip.", examples=[""])] = None,
    lora_name: Annotated[str | None, Form(description="An adapter that the voice keeps.", examples=[""])] = None,
    replace: Annotated[bool, Form(description="Replace another voice that has this name.")] = False,
    transcribe: Annotated[bool, Form(description="Let Whisper write `ref_text`, if the server allows that.")] = False,
    denoise: Annotated[bool, Form(description="Lower a steady background in the clip.")] = False,
) -> SavedVoice:
    """Save a voice from a clip, from a description or from an adapter."""
    clip = None if audio_sample is None else await audio_sample.read()
    saving = voices.save_voice(
        Client.of(request),
        name,
        clip,
        transcript=ref_text or None,
        description=prompt or None,
        lora_name=lora_name or None,
        replace=replace,
        transcribe=transcribe,
        denoise=denoise,
    )
    saved = await unless_left(until_disconnect(request.receive), saving)
    return SavedVoice(
        id=saved.name,
        name=saved.name,
        created_at=int(time.time()),
        type="prompt" if prompt else "audio_sample",
        prompt=prompt or None,
        note=saved.note,
    )


@routes.delete("/v1/audio/voices/{voice_id}")
async def delete_voice(voice_id: str, request: Request) -> DeletedVoice:
    """Delete a saved voice."""
    try:
        await voices.remove_voice(Client.of(request), voice_id)
    except UnknownVoiceError as error:
        raise HTTPException(404, str(error)) from None
    return DeletedVoice(id=voice_id, name=voice_id)


@routes.get("/v1/models")
async def list_models(request: Request) -> ModelList:
    """List the one model. A request for speech may name any."""
    return ModelList(data=[Model(id=Client.of(request).service.model_name)])


@routes.get("/v1/models/{id:path}")
async def retrieve_model(id: str) -> Model:
    """Describe the model. Every name stands for it, as in a request for speech."""
    return Model(id=id)


@routes.get("/v1/audio/models")
async def list_audio_models(request: Request) -> dict[str, Any]:
    """List the one model, as Open WebUI reads it."""
    return {"models": [{"id": Client.of(request).service.model_name}]}
