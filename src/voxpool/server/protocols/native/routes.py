"""The native routes."""

import base64

from fastapi import APIRouter, Request, Response

from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.server.client import Client
from voxpool.server.protocols.native.schemas import (
    EncodeLatentsRequest,
    ErrorBody,
    GenerateRequest,
    Latents,
    Lora,
    RegisterLoraRequest,
)
from voxpool.server.protocols.schemas import build_request
from voxpool.server.transport.bodies import JsonRoute
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.server.transport.payloads import decode_base64
from voxpool.server.transport.responses import (
    AUDIO_CONTENT,
    FileResponse,
    StreamResponse,
    unless_left,
    until_disconnect,
)
from voxpool.server.voices import encode_clip
from voxpool.speech.voices.conditioning import conditioning_from_latents
from voxpool.speech.voices.library import ClipPair, VoiceChoice
from voxpool.speech.voices.store import Voice

routes = APIRouter(
    route_class=JsonRoute, tags=["Native"], responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}}
)


@routes.post("/generate", response_class=Response, responses={200: {"content": AUDIO_CONTENT}})
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Speak a text. The audio streams as it is made, and a failure after it has begun aborts the connection."""
    client = Client.of(request)
    if body.timestamps:
        raise InvalidRequestError("Plain audio has no place for timestamps. /v1/audio/speech sends them as events.")
    client.check_text_length(body.prompt_text)
    encoder = ResponseEncoder(client.service, body.response_format, body.sample_rate)
    voice = await client.run_by_size(lambda: _chosen_voice(body))
    speech = build_request(
        client,
        body.target_text,
        voice,
        body,
        buffered=not body.stream,
        bracket_style=True,
        allow_silence=False,
    )
    return StreamResponse(client, speech, encoder) if body.stream else FileResponse(client, speech, encoder)


def _chosen_voice(body: GenerateRequest) -> VoiceChoice:
    """Return the voice that a body names, the clips that it brings, or an empty `Conditioning` for neither.

    Fields that do not go together are refused.
    """
    prompt = _given_clip(body, "prompt")
    reference = _given_clip(body, "ref_audio")
    if prompt is not None and not (body.prompt_text or "").strip():
        raise InvalidRequestError("A prompt needs prompt_text, the words that are spoken in it.")
    if body.prompt_text and prompt is None:
        raise InvalidRequestError("prompt_text needs prompt_wav_base64 or prompt_latents_base64.")
    clips = [clip for clip in (prompt, reference) if clip is not None]
    if body.voice is not None:
        if clips:
            raise InvalidRequestError("Give either voice, or a prompt or reference, not both.")
        return body.voice
    if not clips:
        return Conditioning()
    if not any(isinstance(clip, Voice) for clip in clips):
        return conditioning_from_latents(prompt, body.prompt_text, reference)
    if len(clips) == 1 and isinstance(clips[0], Voice):  # One clip speaks as it would if it were saved.
        return Voice(clips[0].audio, body.prompt_text)
    return ClipPair(prompt, body.prompt_text, reference)


def _given_clip(body: GenerateRequest, prefix: str) -> Voice | bytes | None:
    """Return the audio file as a `Voice`, or the latents as bytes, from the fields with this prefix, or else None."""
    audio_field = f"{prefix}_wav_base64"
    latents_field = f"{prefix}_latents_base64"
    audio = getattr(body, audio_field)
    latents = getattr(body, latents_field)
    if audio is not None:
        if latents is not None:
            raise InvalidRequestError(f"Send {audio_field} or {latents_field}, not both.")
        return Voice(decode_base64(audio, audio_field))
    if getattr(body, f"{prefix}_wav_format") is not None:
        raise InvalidRequestError(f"{prefix}_wav_format needs {audio_field}.")
    return None if latents is None else decode_base64(latents, latents_field)


@routes.post("/encode_latents")
async def encode_latents(body: EncodeLatentsRequest, request: Request) -> Latents:
    """Encode a clip once, to send as `prompt_latents_base64` or `ref_audio_latents_base64` many times."""
    client = Client.of(request)
    clip = await client.run_by_size(lambda: decode_base64(body.wav_base64, "wav_base64"))
    latents = await unless_left(until_disconnect(request.receive), encode_clip(client, clip, body.role))
    model = client.service.engine.model
    encoded = base64.b64encode(latents).decode()
    return Latents(prompt_latents_base64=encoded, feat_dim=model.feat_dim, sample_rate=model.encoder_sample_rate)


@routes.get("/loras")
async def list_loras(request: Request) -> list[Lora]:
    """List the registered adapters."""
    client = Client.of(request)
    client.require("admin")
    client.service.check_loaded()
    return [Lora(name=name) for name in await client.service.adapters.names()]


@routes.post("/loras")
async def register_lora(body: RegisterLoraRequest, request: Request) -> Lora:
    """Register an adapter that is on the server's disk, for use as `lora_name`. It outlasts a restart."""
    client = Client.of(request)
    client.require_right_to_change("admin")
    service = client.service
    service.check_loaded()
    owner = next((key for key in service.keys.named if key.name == body.key), None)
    if body.key is not None and owner is None:
        raise InvalidRequestError(f"There is no key named {body.key!r}.")
    await service.adapters.register(body.name, body.path, body.alpha, owner)
    return Lora(name=body.name)


@routes.delete("/loras/{name:path}")
async def unregister_lora(name: str, request: Request) -> Lora:
    """Remove an adapter."""
    client = Client.of(request)
    client.require_right_to_change("admin")
    client.service.check_loaded()
    await client.service.adapters.unregister(name, client.key)
    return Lora(name=name)
