"""The bodies of requests and answers, and the messages that a WebSocket client sends."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from voxpool.audio.encode import FORMATS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]

Name = Annotated[str, Field(max_length=256)]
Speed = Annotated[float, Field(ge=0.25, le=4, description="The pace, with the pitch kept.")]
SampleRate = Annotated[int, Field(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Body(BaseModel):
    # A length rule makes pydantic decode each string, which is what refuses a lone surrogate.
    model_config = ConfigDict(allow_inf_nan=False, str_max_length=2**31)


class GenerateRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"target_text": "Hello from the speech server.", "response_format": "mp3"}]}
    )

    target_text: str = Field(description="The text to speak.")
    prompt_wav_base64: str | None = Field(default=None, description="A clip to continue. It needs `prompt_text`.")
    prompt_wav_format: Name | None = Field(default=None, description="Optional: the format is recognised by content.")
    prompt_latents_base64: str | None = Field(default=None, description="The same, as `/encode_latents` returned it.")
    prompt_text: str | None = Field(default=None, description="The words spoken in the prompt.")
    ref_audio_wav_base64: str | None = Field(
        default=None, description="A clip whose voice to use. It needs no transcript."
    )
    ref_audio_wav_format: Name | None = Field(
        default=None, description="Optional: the format is recognised by content."
    )
    ref_audio_latents_base64: str | None = Field(
        default=None, description="The same, as `/encode_latents` returned it."
    )
    voice: Name | None = Field(default=None, description="A saved or built-in voice.")
    instructions: str | None = Field(default=None, description="How to speak, in words.")
    lora_name: Name | None = None
    max_generate_length: int | None = Field(
        default=None, ge=1, lt=2**31, description="A cap on the length, in patches."
    )
    temperature: float = 1.0
    cfg_value: float = Field(default=1.5, description="The strength of guidance.")
    seed: Seed | None = Field(default=None, description="Unset or negative: a random one, returned as `X-Seed`.")
    speed: Speed = 1.0
    normalize: bool = Field(default=False, description="Spell out numbers and drop markup first.")
    split: bool = Field(default=True, description="Speak long text in segments.")
    response_format: FormatName = "mp3"
    sample_rate: SampleRate | None = Field(default=None, description="Default: the model's, if the format allows it.")
    stream: bool = Field(default=True, description="False sends a whole file that states its length.")


class VoiceId(Body):
    id: Name


class SpeechOptions(Body):
    """What OpenAI's speech route and a WebSocket session have in common."""

    voice: Name | VoiceId | None = Field(
        default=None, description="A saved voice, one of OpenAI's names, or `default`."
    )
    instructions: str | None = Field(default=None, description="How to speak, in words.")
    speed: Speed = 1.0
    seed: Seed | None = None
    sample_rate: SampleRate | None = Field(default=None, description="Default: 24000 for `pcm`, else the model's.")
    ref_audio: str | None = Field(
        default=None, description="A clip to use in place of `voice`: base64 or a `data:` URL."
    )
    ref_text: str | None = Field(default=None, description="The words spoken in `ref_audio`.")
    normalize: bool = Field(default=True, description="Spell out numbers and drop markup first.")
    lora_name: Name | None = None
    response_format: FormatName = "mp3"


class SpeechRequest(SpeechOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": "tts-1", "input": "Hello from the speech server.", "voice": "nova"}]}
    )

    model: Name | None = Field(default=None, description="Any name: the server has one model.")
    input: str = Field(description="The text to speak.")
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = Field(default=True, description="False sends a whole file that states its length.")


class SessionConfig(SpeechOptions):
    type: Literal["session.config"] = "session.config"
    response_format: FormatName = "pcm"


class InputText(Body):
    type: Literal["input.text"]
    text: str


class Command(Body):
    type: Literal["input.done", "input.cancel", "session.close"]


ClientMessage = SessionConfig | InputText | Command
CLIENT_MESSAGES: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])


class EncodeLatentsRequest(Body):
    wav_base64: str = Field(description="An audio file in any common format.")
    wav_format: Name | None = Field(default=None, description="Optional: the format is recognised by content.")
    role: Literal["prompt", "reference"] = Field("prompt", description="What the latents will be used as.")


class Latents(BaseModel):
    prompt_latents_base64: str
    feat_dim: int
    latents_dtype: Literal["float32"] = "float32"
    sample_rate: int
    channels: int


class RegisterLoraRequest(Body):
    name: Name
    path: str = Field(max_length=4096, description="The adapter's folder, inside the server's `--lora-dir`.")


class Lora(BaseModel):
    name: str


class ListedVoice(BaseModel):
    id: str
    name: str


class VoiceList(BaseModel):
    voices: list[ListedVoice]


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class Info(BaseModel):
    model: dict[str, Any]
    mp3: dict[str, int]
    lora: dict[str, Any]
    workers: list[dict[str, Any]]


class ErrorBody(BaseModel):
    detail: str | list[dict[str, Any]]


class OpenAIError(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIErrorBody(BaseModel):
    error: OpenAIError
