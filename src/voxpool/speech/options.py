"""The options of a request for speech, declared once for every door."""

import numbers
import secrets
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from voxpool.config import describe_problems
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Priority, SamplingParams
from voxpool.text.characters import require_unicode
from voxpool.text.language import checked_language
from voxpool.text.parse.labels import speaker_key
from voxpool.text.script import MAX_INSTRUCTIONS_LENGTH

MAX_SPEAKERS = 64
_MAX_LABEL_LENGTH = 60
_MAX_SAMPLING_VALUE = 10_000  # Larger values overflow in the model, perhaps only after a response has begun.
_BRACKETS_TO_SPACES = str.maketrans("()（）", "    ")

Name = Annotated[str, Field(max_length=256)]
Options = TypeVar("Options", bound="SpeechOptions")


class SpeechOptions(BaseModel):
    """How to speak a text: each option with its default, its limits and its help.

    The command line's flags, a batch's columns and the HTTP fields are all made from these fields. To add an option,
    declare it here, add it to the signature of `AsyncVoxCPM.generate`, and read it from `request.options`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    instructions: str | None = Field(default=None, description="How to speak, such as 'calm and slow' (VoxCPM2).")
    speakers: dict[Name, Name] = Field(
        default={}, max_length=MAX_SPEAKERS, description="The voice of the lines that open with each `LABEL:`."
    )
    lora_name: Name | None = Field(default=None, description="A registered LoRA adapter.")
    speed: float = Field(default=1.0, ge=0.25, le=4, description="The pace, from 0.25 to 4. The pitch stays.")
    seed: int | None = Field(default=None, description="Makes the speech repeatable. Default: a random one.")
    temperature: float = Field(default=1.0, ge=0, le=_MAX_SAMPLING_VALUE, description="The scale of the noise.")
    cfg_value: float = Field(
        default=2.0, ge=-_MAX_SAMPLING_VALUE, le=_MAX_SAMPLING_VALUE, description="The strength of guidance."
    )
    max_generate_length: int | None = Field(
        default=None, ge=1, lt=2**31, description="A limit on the speech, in patches."
    )
    max_retries: int = Field(default=2, ge=0, le=100, description="Further takes of a segment that goes wrong.")
    priority: Priority = Field(default="live", description="'batch' runs only in the time that live speech leaves.")
    normalize: bool = Field(default=True, description="Spell out numbers, and drop Markdown and emoji.")
    split: bool = Field(default=True, description="Speak a long text in segments.")
    language: Name | None = Field(default=None, description="A code such as de or zh-CN. Default: detected.")
    lexicon: dict[str, str] | None = Field(default=None, description="Words, and how each is said.")
    timestamps: bool = Field(default=False, description="Also give the time of each word.")
    verify: bool = Field(default=False, description="Listen to each segment with Whisper, and retake a wrong one.")

    @classmethod
    def checked(cls: type[Options], **options: Any) -> Options:
        """Build the options, or raise an `InvalidRequestError` that names the one at fault."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise InvalidRequestError(describe_problems(error)) from None

    @property
    def sampling(self) -> SamplingParams:
        """The options that the worker needs to draw each patch."""
        return SamplingParams(self.temperature, self.cfg_value)

    @model_validator(mode="before")
    @classmethod
    def _treat_none_as_unset(cls, options: object) -> object:
        """Drop the options that are None. Many clients send null for whatever they leave out."""
        if not isinstance(options, dict):
            return options
        return {name: value for name, value in options.items() if value is not None}

    @field_validator("instructions")
    @classmethod
    def _clean_instructions(cls, instructions: str) -> str | None:
        """Put the instructions into the form that the model is given."""
        return clean_instructions(instructions, "instructions")

    @field_validator("language")
    @classmethod
    def _check_language(cls, language: str) -> str | None:
        """Turn a language's name or code into its code, or refuse an unknown one."""
        return checked_language(language)

    @field_validator("speakers")
    @classmethod
    def _check_labels(cls, speakers: dict[str, str]) -> dict[str, str]:
        """Refuse labels that no line could open with, and two that are the same."""
        for label in speakers:
            is_one_short_line = label.strip() and label.isprintable() and len(label) <= _MAX_LABEL_LENGTH
            if not is_one_short_line or ":" in label or "：" in label:
                rule = f"one line of up to {_MAX_LABEL_LENGTH} characters, without its colon"
                raise InvalidRequestError(f"{label!r:.80} cannot be a speaker's label, which is {rule}.")
        if len(set(map(speaker_key, speakers))) < len(speakers):
            raise InvalidRequestError("Two speakers have the same label. Labels match in any case.")
        return speakers


def choose_seed(seed: object = None) -> int:
    """Return the seed to use, which is a fresh one for None or a negative number."""
    if not isinstance(seed, numbers.Integral | None):
        raise InvalidRequestError(f"seed must be a whole number, not {seed!r}.")
    return secrets.randbits(31) if seed is None or seed < 0 else int(seed)


def clean_instructions(words: object, name: str) -> str | None:
    """Return instructions on one line and without brackets, or None if that leaves nothing.

    They will stand in brackets before the text, which brackets of their own would end early. An error calls them
    `name`.
    """
    if not isinstance(words, str) or len(words) > MAX_INSTRUCTIONS_LENGTH:
        raise InvalidRequestError(f"{name} must be a string of at most {MAX_INSTRUCTIONS_LENGTH} characters.")
    require_unicode(words, name)
    return " ".join(words.translate(_BRACKETS_TO_SPACES).split()) or None
