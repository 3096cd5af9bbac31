"""The options, audio formats and errors that ElevenLabs' routes and WebSockets share."""

import re
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from voxpool.errors import InvalidRequestError
from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.schemas import Body, SpeechBody
from voxpool.server.transport.encoding import ResponseEncoder
from voxpool.speech.options import Name, SpeechOptions
from voxpool.text.language import checked_language

KEY_HEADER = "xi-api-key"
DEFAULT_FORMAT = "mp3_44100_128"

_OUTPUT_FORMAT = re.compile(r"(mp3|opus|pcm|wav|ulaw|alaw)_([1-9][0-9]{3,4})(?:_([1-9][0-9]{0,2}))?")


class OutputFormat(NamedTuple):
    """An audio format, which ElevenLabs writes as one word, such as `mp3_22050_32`."""

    format: str
    sample_rate: int
    bitrate_kbps: int | None

    @classmethod
    def parse(cls, name: str) -> "OutputFormat":
        """Split a format's name into its parts, or refuse it."""
        match = _OUTPUT_FORMAT.fullmatch(name)
        if match is None:
            examples = "mp3_44100_128, opus_48000_64, pcm_16000, wav_24000, ulaw_8000 or alaw_8000"
            raise InvalidRequestError(f"output_format must be a codec and a sample rate, as in {examples}.")
        format, sample_rate, bitrate = match.groups()
        return cls(format, int(sample_rate), int(bitrate) if bitrate else None)

    @property
    def is_bare_samples(self) -> bool:
        """True if the audio has no header and no frames, so that two streams of it can simply be joined."""
        return self.format in ("pcm", "ulaw", "alaw")

    def encoder(self, client: Client) -> ResponseEncoder:
        """Return an encoder for this format, or refuse a sample rate that the codec lacks."""
        return ResponseEncoder(client.service, self.format, self.sample_rate, self.bitrate_kbps)


class VoiceSettings(Body):
    """Of ElevenLabs' settings for a voice, only the speed has a meaning for VoxCPM."""

    speed: float | None = Field(default=None, ge=0.25, le=4, description="It takes the place of `speed`.")


class ElevenLabsOptions(SpeechBody):
    """How to speak. Our own options may be sent beside ElevenLabs', of which those not listed are ignored."""

    ignored_fields = ("apply_language_text_normalization",)

    voice_settings: VoiceSettings = VoiceSettings()
    language_code: Name | None = Field(default=None, description="It takes the place of `language`.")
    apply_text_normalization: Literal["auto", "on", "off"] = Field(default="auto", description="See `normalize`.")
    response_format: SkipJsonSchema[None] = None  # type: ignore[assignment]
    sample_rate: SkipJsonSchema[None] = None

    @field_validator("response_format", "sample_rate", mode="before")
    @classmethod
    def _refuse_format(cls, _: object) -> None:
        """Refuse the fields that set the format on our other routes, since here they would have no effect."""
        raise ValueError("On this route, the query's output_format sets the format and the sample rate")

    def chosen_options(self, *, timestamps: bool) -> SpeechOptions:
        """Return the options, with ElevenLabs' names for the speed, the language and normalizing applied.

        An unknown `language_code` is refused.
        """
        return self.options(
            speed=self.voice_settings.speed or self.speed,
            language=checked_language(self.language_code) or self.language,
            normalize=self.normalize and self.apply_text_normalization != "off",
            timestamps=timestamps,
        )


class ElevenLabsRequest(ElevenLabsOptions):
    """A text to speak."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "Hello from the speech server."}]})

    text: str = Field(description="The text to speak.")


class ErrorDetail(BaseModel):
    """An error's cause as a word that a program can test, and as a sentence."""

    status: str
    message: str
    request_id: str


class ElevenLabsError(BaseModel):
    """The body of an error. For a request that breaks its schema, `detail` lists each way in which it does."""

    detail: ErrorDetail | list[dict[str, object]]


def voice_id_of(name: str) -> str:
    """Return a voice's id: its name, with spaces escaped, since Pipecat puts an id into its address as it stands."""
    return name.replace(" ", "%20")


def voice_name_of(voice_id: str) -> str:
    """Return the name that an id stands for. A client that escapes the id again leaves `%20`, which no name holds."""
    return voice_id.replace("%20", " ")


def error_code(failure: Failure) -> str:
    """Return the word that ElevenLabs' clients test for a failure's cause."""
    return "voice_not_found" if failure.is_unknown_voice else failure.code


def error_answer(failure: Failure, client: Client) -> tuple[int, dict[str, object]]:
    """Return an error's status and body, in ElevenLabs' shape. An unknown voice is a 404."""
    if failure.problems:
        return failure.status, {"detail": failure.problems}
    code = error_code(failure)
    detail = ErrorDetail(status=code, message=failure.message, request_id=client.request_id)
    return 404 if code == "voice_not_found" else failure.status, {"detail": detail.model_dump()}
