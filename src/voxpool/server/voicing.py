"""From the options of OpenAI's speech route, which a WebSocket session shares, to the engine's arguments."""

from typing import Any

from voxpool.errors import InvalidRequestError
from voxpool.server.payloads import decode_base64
from voxpool.server.schemas import SpeechOptions, VoiceId
from voxpool.server.service import Service

_OPENAI_PCM_RATE = 24_000


def requested_rate(options: SpeechOptions) -> int | None:
    """OpenAI's `pcm` has no header, and its clients assume 24 kHz."""
    return options.sample_rate or (_OPENAI_PCM_RATE if options.response_format == "pcm" else None)


async def engine_arguments(service: Service, options: SpeechOptions) -> dict[str, Any]:
    arguments = options.model_dump(include={"speed", "seed", "normalize", "lora_name"})
    arguments["instructions"] = options.instructions or None
    if not options.ref_audio:
        if options.ref_text:
            raise InvalidRequestError("ref_text needs ref_audio.")
        voice = options.voice.id if isinstance(options.voice, VoiceId) else options.voice
        return arguments | {"voice": voice or "default"}
    # OpenAI's clients cannot leave `voice` out, so a clip takes its place.
    clip = decode_base64(options.ref_audio, "ref_audio")
    if options.ref_text and not options.instructions:  # a continued prompt would speak the instructions aloud
        return arguments | {
            "prompt_latents": await service.encode_clip(clip, "prompt"),
            "prompt_text": options.ref_text,
        }
    return arguments | {"ref_audio_latents": await service.encode_clip(clip, "reference")}
