"""The bodies, answers and errors of OpenAI's routes."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from voxpool.errors import InvalidRequestError
from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.schemas import Body, SampleRate, SpeechBody, Stream
from voxpool.server.transport.payloads import decode_base64
from voxpool.speech.events import Words
from voxpool.speech.options import Name, SpeechOptions
from voxpool.speech.voices.library import VoiceChoice
from voxpool.speech.voices.store import Voice

_PCM_RATE = 24_000
# openai-agents sends these words with every request. They are meant for a language model, and describe no way to speak.
_STOCK_INSTRUCTIONS = re.compile(
    r"You will receive partial sentences\W*(Do not complete the sentence\W*)?(just read out the text\W*)?", re.I
)


class VoiceId(Body):
    """A voice's name, as OpenAI's clients send that of a custom voice."""

    id: Name


class OpenAIOptions(SpeechBody):
    """What the speech route and a WebSocket's config have in common."""

    model: Name | None = Field(default=None, description="Any name. That of a registered adapter chooses it.")
    voice: Name | VoiceId | None = Field(default=None, description="A saved voice, one of OpenAI's, or `default`.")
    ref_audio: str | None = Field(default=None, description="A clip in place of `voice`: base64 or a `data:` URL.")
    ref_text: str | None = Field(default=None, description="The words spoken in `ref_audio`.")
    sample_rate: SampleRate | None = Field(default=None, description="Default: 24000 for `pcm`, else the model's.")

    @property
    def requested_rate(self) -> int | None:
        """The sample rate, or None for the model's. OpenAI's `pcm` has no header, and its clients assume 24 kHz."""
        return self.sample_rate or (_PCM_RATE if self.response_format == "pcm" else None)

    async def chosen_voice(self, client: Client) -> VoiceChoice:
        """Return the clip if there is one, and otherwise the voice's name or `default`.

        A name beside a clip is ignored, since OpenAI's clients cannot leave `voice` out.
        """
        client.check_text_length(self.ref_text)
        clip = self.ref_audio
        if clip:
            return Voice(await client.run_by_size(lambda: decode_base64(clip, "ref_audio")), self.ref_text)
        if self.ref_text:
            raise InvalidRequestError("ref_text needs ref_audio.")
        return (self.voice.id if isinstance(self.voice, VoiceId) else self.voice) or "default"

    async def chosen_options(self, client: Client) -> SpeechOptions:
        """Return the options. Without a `lora_name`, a `model` that names a registered adapter chooses that.

        The stock instructions of openai-agents are dropped. Before VoxCPM2 all instructions are, with one warning in
        the log.
        """
        service = client.service
        service.check_loaded()
        adapter = self.lora_name
        if adapter is None and self.model and await service.adapters.find(self.model, client.key):
            adapter = self.model
        instructions = _STOCK_INSTRUCTIONS.sub("", self.instructions or "").strip() or None
        if self.instructions and not service.engine.model.is_v2:
            service.warn_once("Only VoxCPM2 follows instructions. On OpenAI's routes they are ignored, as tts-1 does.")
            instructions = None
        return self.options(lora_name=adapter, instructions=instructions)


class CreateSpeechRequest(OpenAIOptions):
    """A text to speak."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": "tts-1", "input": "Hello from the speech server.", "voice": "nova"}]}
    )

    input: str = Field(description="The text to speak.")
    stream_format: Literal["audio", "sse"] = "audio"
    stream: Stream = True


class NamedVoice(BaseModel):
    """A voice, whose id is its name."""

    id: str
    name: str


class ListedVoice(NamedVoice):
    """A voice in the list."""

    builtin: bool


class VoiceList(BaseModel):
    """Every voice that a key can use."""

    voices: list[ListedVoice]


class SavedVoice(NamedVoice):
    """A voice that was saved."""

    object: Literal["audio.voice"] = "audio.voice"
    created_at: int
    type: Literal["audio_sample", "prompt"]
    prompt: str | None
    note: str | None = Field(default=None, description="Which stretch of a long clip is used.")


class DeletedVoice(NamedVoice):
    """A voice that was deleted."""

    object: Literal["audio.voice.deleted"] = "audio.voice.deleted"
    deleted: bool = True


class Model(BaseModel):
    """The server's model."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "voxpool"


class ModelList(BaseModel):
    """The list of the server's one model."""

    object: Literal["list"] = "list"
    data: list[Model]


class OpenAIError(BaseModel):
    """What went wrong."""

    message: str
    type: str
    param: str | None
    code: str


class OpenAIErrorBody(BaseModel):
    """The body of an error."""

    error: OpenAIError


def error_answer(failure: Failure, client: Client) -> tuple[int, dict[str, object]]:
    """Return an error's status and body, in OpenAI's shape. A 422 becomes a 400."""
    status = 400 if failure.status == 422 else failure.status
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return status, {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


def word_fields(event: Words) -> dict[str, object]:
    """Return the fields of an event or a message that times words."""
    words = [{"text": text, "start": round(start, 3), "end": round(end, 3)} for text, start, end in event.words]
    return {"words": words, "word_timing": event.timing}
