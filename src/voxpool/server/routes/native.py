"""The routes that nano-vllm-voxcpm's clients call: speech, latents and adapters."""

import base64
from typing import Any

from fastapi import APIRouter, Request, Response

from voxpool.api import AsyncSpeech
from voxpool.api.clips import Role
from voxpool.audio.encode import FORMATS
from voxpool.errors import InvalidRequestError
from voxpool.server.payloads import decode_base64
from voxpool.server.responses import SpeechFileResponse, SpeechResponse
from voxpool.server.schemas import EncodeLatentsRequest, ErrorBody, GenerateRequest, Latents, Lora, RegisterLoraRequest
from voxpool.server.service import Service

router = APIRouter(tags=["Native"], responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}})

AUDIO_CONTENT: dict[str, Any] = {
    spec.media_type.partition(";")[0]: {"schema": {"type": "string", "format": "binary"}} for spec in FORMATS.values()
}
_ENGINE_FIELDS = {
    *("lora_name", "max_generate_length", "temperature", "cfg_value", "seed"),
    *("voice", "speed", "normalize", "split"),
}


@router.post("/generate", response_class=Response, responses={200: {"content": AUDIO_CONTENT}})
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Speak a text. The audio streams as it is made; a failure after it has begun aborts the connection."""
    service = Service.of(request)
    service.check_loaded()
    service.check_text_length(body.target_text, body.prompt_text, body.instructions)
    _check_clip_fields(body)

    async def open_stream() -> AsyncSpeech:
        return await service.generate(
            body.target_text,
            prompt_latents=await _latents(service, body, "prompt", "prompt"),
            prompt_text=body.prompt_text or "",
            ref_audio_latents=await _latents(service, body, "ref_audio", "reference"),
            instructions=body.instructions or None,
            **body.model_dump(include=_ENGINE_FIELDS),
        )

    kind = SpeechResponse if body.stream else SpeechFileResponse
    return kind(service, open_stream, body.response_format, body.sample_rate)


def _check_clip_fields(body: GenerateRequest) -> None:
    for prefix in ("prompt", "ref_audio"):
        wav, wav_format, latents = (f"{prefix}_{suffix}" for suffix in ("wav_base64", "wav_format", "latents_base64"))
        if getattr(body, wav) is not None and getattr(body, latents) is not None:
            raise InvalidRequestError(f"Send {wav} or {latents}, not both.")
        if getattr(body, wav_format) is not None and getattr(body, wav) is None:
            raise InvalidRequestError(f"{wav_format} needs {wav}.")
    has_prompt = body.prompt_wav_base64 is not None or body.prompt_latents_base64 is not None
    if has_prompt and not body.prompt_text:
        raise InvalidRequestError("A prompt needs prompt_text, the words that are spoken in it.")
    if body.prompt_text and not has_prompt:
        raise InvalidRequestError("prompt_text needs prompt_wav_base64 or prompt_latents_base64.")


async def _latents(service: Service, body: GenerateRequest, prefix: str, role: Role) -> bytes | None:
    if (clip := getattr(body, field := f"{prefix}_wav_base64")) is not None:
        return await service.encode_clip(decode_base64(clip, field), role)
    if (latents := getattr(body, field := f"{prefix}_latents_base64")) is not None:
        return decode_base64(latents, field)
    return None


@router.post("/encode_latents")
async def encode_latents(body: EncodeLatentsRequest, request: Request) -> Latents:
    """Encode a clip once, to send as `prompt_latents_base64` or `ref_audio_latents_base64` many times."""
    service = Service.of(request)
    latents = await service.encode_clip(decode_base64(body.wav_base64, "wav_base64"), body.role)
    return Latents(
        prompt_latents_base64=base64.b64encode(latents).decode(),
        feat_dim=service.model_info["feat_dim"],
        sample_rate=service.model_info["encoder_sample_rate"],
        channels=service.model_info["channels"],
    )


@router.get("/loras")
async def list_loras(request: Request) -> list[Lora]:
    """List the registered adapters."""
    return [Lora(name=name) for name in await Service.of(request).adapters.names()]


@router.post("/loras")
async def register_lora(body: RegisterLoraRequest, request: Request) -> Lora:
    """Register an adapter that is on the server's disk, for use as `lora_name`."""
    service = Service.of(request)
    if service.settings.lora_config is None:
        raise InvalidRequestError("LoRA is off. Start the server with --lora-dir or NANOVLLM_LORA_ENABLED=true.")
    await service.adapters.register(body.name, body.path)
    return Lora(name=body.name)


@router.delete("/loras/{name:path}")
async def unregister_lora(name: str, request: Request) -> Lora:
    """Remove an adapter."""
    await Service.of(request).adapters.unregister(name)
    return Lora(name=name)
