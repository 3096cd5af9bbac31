"""What the bodies of all protocols share: how JSON is read, and how `SpeechOptions` becomes a request."""

import difflib
import itertools
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from voxpool.audio.encode import FORMATS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from voxpool.errors import InvalidRequestError
from voxpool.server.client import Client
from voxpool.speech.options import Name, SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices.library import VoiceChoice
from voxpool.text.streaming import Text

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]

SampleRate = Annotated[int, Field(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)]
Stream = Annotated[bool, Field(description="False sends a whole file that states its length.")]

_MAX_LEXICON_ENTRIES = 1000
_MAX_RETRIES = 10  # A take that is thrown away is not in anyone's usage.
_MAX_UNKNOWN_FIELDS_CHECKED = 64
_LONGEST_FIELD_NAME = 40
_OPTION_NAMES = tuple(SpeechOptions.model_fields)


class Body(BaseModel):
    """A JSON object from a client. Null means the default.

    Unknown fields are ignored, since the clients of other servers send their own, but a misspelling of ours is refused.
    """

    # A rule on length makes pydantic decode each string, and that is what refuses a lone surrogate.
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False, str_max_length=2**31)

    ignored_fields: ClassVar[Collection[str]] = ()  # What real clients send, though it looks like a misspelling.

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, fields: object) -> object:
        """Drop the fields that are null or unknown, after refusing any that is a misspelling of a known one."""
        if not isinstance(fields, dict):
            return fields
        known = _wire_names(cls)
        given = [name for name, value in fields.items() if value is not None]
        refuse_slips((name for name in given if name not in known and name not in cls.ignored_fields), known)
        return {name: fields[name] for name in given if name in known}


class SpeechBody(Body, SpeechOptions):
    """`SpeechOptions` as HTTP has them. A protocol adds the fields for its text, its voice and its format."""

    model_config = ConfigDict(extra="ignore")

    lexicon: dict[Name, Name] | None = Field(
        default=None, max_length=_MAX_LEXICON_ENTRIES, description=SpeechOptions.model_fields["lexicon"].description
    )
    max_retries: int = Field(
        default=SpeechOptions().max_retries,
        ge=0,
        le=_MAX_RETRIES,
        description=SpeechOptions.model_fields["max_retries"].description,
    )
    response_format: FormatName = Field(default="mp3", description="The audio's format.")
    sample_rate: SampleRate | None = Field(default=None, description="Default: the model's, if the format allows it.")

    def options(self, **changes: Any) -> SpeechOptions:
        """Return the options alone, which unlike the body are small enough to keep. `changes` must be valid."""
        fields = {name: getattr(self, name) for name in _OPTION_NAMES}
        return SpeechOptions.model_construct(**fields | changes)


def build_request(
    client: Client, text: Text, voice: VoiceChoice, options: SpeechOptions, *, buffered: bool = False, **rules: bool
) -> SpeechRequest:
    """Build a client's request, within the server's limits and at no higher a priority than its key allows.

    `rules` are switches of `SpeechRequest` that the protocol decides. By default a text with nothing to speak gives
    silence, since agents' frameworks send a reply's last emoji by itself, and words in brackets are spoken.
    """
    settings = client.service.settings
    if isinstance(text, str):
        client.check_text_length(text)
    if options.verify:
        client.require_whisper("verify")
    if client.key.priority == "batch":
        options = options.model_copy(update={"priority": "batch"})
    switches: dict[str, Any] = {"allow_silence": True, "bracket_style": settings.bracket_styles, **rules}
    return SpeechRequest(
        text=text,
        options=options,
        voice=voice,
        buffered=buffered,
        gathered=True,
        max_pause_seconds=settings.max_pause_seconds,
        max_speech_seconds=settings.max_speech_seconds,
        **switches,
    )


def refuse_slips(unknown: Iterable[str], known: frozenset[str]) -> None:
    """Refuse the first unknown field that is meant as one of the known ones, and name the right spelling.

    Only the first 64 are looked at.
    """
    for name in itertools.islice(unknown, _MAX_UNKNOWN_FIELDS_CHECKED):
        meant = _field_meant_by(name, known) if len(name) <= _LONGEST_FIELD_NAME else None
        if meant:
            raise InvalidRequestError(f"There is no field {name!a}. Did you mean {meant!r}?")


@cache
def _wire_names(model: type[BaseModel]) -> frozenset[str]:
    """Return the names that a model's fields have in JSON."""
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@lru_cache(maxsize=1024)
def _field_meant_by(name: str, known: frozenset[str]) -> str | None:
    """Return the known field that an unknown name is a misspelling of, if there is one.

    Any name that starts with `lora` or `adapter` means `lora_name`.
    """
    name = name.lower()
    if "lora_name" in known and name.startswith(("lora", "adapter")):
        return "lora_name"
    for field in sorted(known):
        if len(field) == len(name) > 3 and sum(ours != theirs for ours, theirs in zip(field, name, strict=True)) == 1:
            return field
    return next(iter(difflib.get_close_matches(name, known, 1, cutoff=0.8)), None)
