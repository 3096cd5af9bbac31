"""OpenAI's speech API, with the voice and model lists that its ecosystem expects beside it."""

from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, File, Form, HTTPException, Request, Response, UploadFile

from voxpool.api import AsyncSpeech
from voxpool.errors import InvalidRequestError, UnknownVoiceError
from voxpool.server.responses import SpeechEventsResponse, SpeechFileResponse, SpeechResponse
from voxpool.server.routes.native import AUDIO_CONTENT
from voxpool.server.schemas import ListedVoice, OpenAIErrorBody, SpeechRequest, VoiceList
from voxpool.server.service import Service
from voxpool.server.voicing import engine_arguments, requested_rate

router = APIRouter(tags=["OpenAI"], responses={"4XX": {"model": OpenAIErrorBody}, "5XX": {"model": OpenAIErrorBody}})

_SPEECH_CONTENT = {**AUDIO_CONTENT, "audio/pcm": AUDIO_CONTENT["audio/L16"], "text/event-stream": {}}


@router.post("/v1/audio/speech", response_class=Response, responses={200: {"content": _SPEECH_CONTENT}})
async def create_speech(body: SpeechRequest, request: Request) -> Response:
    """Speak a text, as streamed audio or as server-sent events."""
    service = Service.of(request)
    service.check_loaded()
    service.check_text_length(body.input, body.ref_text, body.instructions)

    async def open_stream() -> AsyncSpeech:
        return await service.generate(body.input, **await engine_arguments(service, body))

    format, rate = body.response_format, requested_rate(body)
    if body.stream_format == "sse":
        return SpeechEventsResponse(service, open_stream, format, rate, len(body.input))
    kind = SpeechResponse if body.stream else SpeechFileResponse
    return kind(service, open_stream, format, rate, "audio/pcm" if format == "pcm" else None)


@router.get("/v1/audio/voices")
async def list_voices(request: Request) -> VoiceList:
    """List the saved voices, then the built-in ones."""
    names = await Service.of(request).voice_names()
    return VoiceList(voices=[ListedVoice(id=name, name=name) for name in names])


async def _check_voice_form(request: Request) -> None:
    """Name the usual slips. Other unknown fields pass, since clients of other servers send their own."""
    form = await request.form()
    for slip, field in (("transcript", "ref_text"), ("description", "prompt")):
        if slip in form and field not in form:
            raise InvalidRequestError(f"This route calls the {slip} `{field}`.")
    if isinstance(clip := form.get("audio_sample"), str) and clip:
        raise InvalidRequestError("audio_sample must be a file. With curl, write -F audio_sample=@PATH.")
    if not (clip or form.get("prompt")):
        raise InvalidRequestError("Send a form with `name`, and a clip as `audio_sample` or a description as `prompt`.")


@router.post("/v1/audio/voices", dependencies=[Depends(_check_voice_form)])
async def save_voice(
    request: Request,
    name: Annotated[str, Form(examples=["narrator"])],
    audio_sample: Annotated[UploadFile | None, File(description="A clip of the voice.")] = None,
    ref_text: Annotated[str | None, Form(description="The words spoken in the clip.", examples=[""])] = None,
    prompt: Annotated[str | None, Form(description="A description, in place of a clip.", examples=["a man"])] = None,
) -> ListedVoice:
    """Save a voice from a clip or from a description."""
    service = Service.of(request)
    service.check_text_length(name, ref_text, prompt)
    with service.encoding_clip():
        clip = None if audio_sample is None else await audio_sample.read()
        saved = await service.engine.add_voice(name, clip, transcript=ref_text or None, description=prompt or None)
    return ListedVoice(id=saved["name"], name=saved["name"])


@router.delete("/v1/audio/voices/{voice_id}")
async def delete_voice(voice_id: str, request: Request) -> ListedVoice:
    """Delete a saved voice."""
    try:
        await Service.of(request).engine.remove_voice(voice_id)
    except UnknownVoiceError as error:
        raise HTTPException(404, str(error)) from None
    return ListedVoice(id=voice_id, name=voice_id)


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """List the one model. Speech requests may name any."""
    model = {"id": _model_id(request), "object": "model", "created": 0, "owned_by": "voxpool"}
    return {"object": "list", "data": [model]}


@router.get("/v1/audio/models")
async def list_audio_models(request: Request) -> dict[str, Any]:
    """The same, as Open WebUI reads it."""
    return {"models": [{"id": _model_id(request)}]}


def _model_id(request: Request) -> str:
    return PurePath(Service.of(request).settings.chosen_model).name or "voxcpm"
