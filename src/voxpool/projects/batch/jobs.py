"""A job: what one row of a batch may ask for, and the name of its file."""

import base64
import unicodedata

import regex
from pydantic import ConfigDict, Field, field_validator

from voxpool.audio.encode import extension_of
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Priority
from voxpool.projects.settings import OutputSettings
from voxpool.speech.options import Name, SpeechOptions
from voxpool.speech.voices import Voice
from voxpool.system.names import escape_device_name

DEFAULT_FORMAT = "wav"
_MAX_NAME_BYTES = 240
_NOT_FOR_A_NAME = regex.compile(r"^[.\- ]|[^\p{L}\p{M}\p{N} ._+,=@()-]")


class Job(SpeechOptions, OutputSettings):
    """The columns of a jobs file: every option of speech, the settings of its file, and these."""

    # A rule on length makes pydantic decode each string, which is what refuses a lone surrogate.
    model_config = ConfigDict(coerce_numbers_to_str=True, str_max_length=2**31)

    id: str = Field(max_length=_MAX_NAME_BYTES)
    text: str
    voice: Name | None = None
    ref_audio: str | None = None  # A clip in place of the voice, in base64 or as a data: URL.
    ref_text: str | None = None  # What that clip says.
    priority: Priority = "batch"

    @field_validator("voice", mode="before")
    @classmethod
    def _unwrap_voice(cls, voice: object) -> object:
        """Take the name out of OpenAI's form of a saved voice, `{"id": name}`."""
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    def chosen_voice(self) -> str | Voice:
        """Return the row's clip, or else the name of its voice, or else "default". A bad clip is refused."""
        if not self.ref_audio:
            if self.ref_text:
                raise InvalidRequestError("ref_text needs ref_audio.")
            return self.voice or "default"
        encoded = "".join(self.ref_audio.rpartition(",")[2].split())
        try:
            return Voice(base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True), self.ref_text)
        except ValueError:
            raise InvalidRequestError("ref_audio must be a clip in base64, or a data: URL.") from None

    def stem(self) -> str:
        """Return the id, with what could make it a path, a flag, a hidden file or a device escaped as in a URL."""
        name = _NOT_FOR_A_NAME.sub(_percent_encode, unicodedata.normalize("NFC", self.id))
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise InvalidRequestError("Its id is too long to name a file.")
        return escape_device_name(name)

    def file_name(self) -> str:
        """Return the name of the row's file."""
        return self.stem() + extension_of(self.track_options(DEFAULT_FORMAT).format)


def _percent_encode(found: "regex.Match[str]") -> str:
    """Return the matched character as a URL would escape it."""
    return "".join(f"%{byte:02X}" for byte in found[0].encode())
