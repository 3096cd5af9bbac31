"""The server's settings. Each field is a flag of `voxpool serve` and a `VOXPOOL_<NAME>` variable."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from voxpool.config import LINEAR_MODULES, EngineConfig, LoRAConfig, home
from voxpool.errors import ConfigError
from voxpool.server.nanovllm_variables import NANOVLLM_VARIABLES, nanovllm_settings
from voxpool.system.logs import LogFormat
from voxpool.text.language import checked_language

_LORA = LoRAConfig()
_SERVICE_LINK = re.compile(r"(^|_)(SERVICE_(HOST|PORT)|PORT$|PORT_\d)")  # Kubernetes sets these for each Service.
_ROOT_PATH = re.compile(r"(/[\w.~-]+)*", re.ASCII)


def _split_commas(value: object) -> object:
    """Turn the text of a flag or a variable into a list."""
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


CommaList = Annotated[list[str], BeforeValidator(_split_commas)]


class Settings(EngineConfig, BaseSettings):
    """The engine's settings, and those of HTTP.

    An argument wins over its `VOXPOOL_` variable, and that wins over nano-vllm-voxcpm's `NANOVLLM_` variable.
    """

    model_config = SettingsConfigDict(env_prefix="VOXPOOL_", env_ignore_empty=True, enable_decoding=False)

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on. 0 picks a free one.")
    root_path: str = Field(default="", description="The path under which a proxy offers the server, such as /speech.")
    frontends: int | None = Field(
        default=None, ge=1, le=256, description="Processes that serve HTTP. Default: by the GPUs and cores."
    )
    lexicon: Path | None = Field(default=None, description="A CSV or TSV file of words, and how each is said.")
    bracket_styles: bool = Field(
        default=False, description="On every route, take a (...) that opens a text for instructions, as /generate does."
    )
    allow_whisper: bool = Field(
        default=False, description="Let requests ask for verify, and uploads for transcribe, which both run Whisper."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="At 'info', each request is logged."
    )
    log_format: LogFormat = Field(default="text", description="'json' writes one object a line.")

    api_key: CommaList = Field(default=[], repr=False, description="Keys that clients must send, with commas.")
    keys_file: Path | None = Field(default=None, description="Named keys, as `voxpool keys` writes them.")
    usage_db: Path | None = Field(
        default=None, description="The usage file, or a folder for it. Default: $VOXPOOL_HOME/usage.db with named keys."
    )
    allow_origins: CommaList = Field(default=[], description="Other sites whose pages may call the server, or '*'.")
    allow_hosts: CommaList = Field(default=[], description="Domain names at which pages may call a server with no key.")
    allow_anonymous_changes: bool = Field(
        default=False, description="With no key, let other machines save and delete voices and adapters."
    )

    max_text_chars: int = Field(default=100_000, ge=1, description="Characters of text in one request.")
    max_body_bytes: int = Field(default=32 << 20, ge=1, description="Bytes in one request body or WebSocket message.")
    max_total_body_bytes: int | None = Field(
        default=None, ge=1, description="Bytes in all bodies and messages at once. Default: 8 times --max-body-bytes."
    )
    max_speech_seconds: float = Field(default=8 * 3600, gt=0, description="Seconds of audio for one request.")
    max_pause_seconds: float = Field(default=1800, ge=0, description="Seconds of <break/> tags in one request.")
    max_voices: int = Field(default=1000, ge=0, description="Voices of its own that a named key may save.")
    max_idle_sockets: int = Field(default=512, ge=1, description="Silent WebSockets that a named key may keep open.")
    client_timeout: float = Field(default=60, gt=0, description="Seconds until a client that is stuck is dropped.")
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that streams get to finish after SIGTERM.")

    mp3_bitrate_kbps: int | None = Field(
        default=None, ge=1, description="The MP3 bitrate. Default: lower for a stream than for a whole file."
    )
    mp3_quality: int | None = Field(
        default=None,
        ge=0,
        le=9,
        description="The MP3 encoder's effort, from 0 (most) to 9. Default: less for a stream.",
    )

    lora_dir: Path | None = Field(default=None, description="Where adapters must be. Default: the working folder.")
    lora_enabled: bool | None = Field(default=None, description="Accept adapters. Default: if --lora-dir is given.")
    lora_shared: bool = Field(default=False, description="Record adapters in --lora-dir, for all servers that use it.")
    lora_enable_lm: bool = Field(default=True, description="Adapt the language models.")
    lora_enable_dit: bool = Field(default=True, description="Adapt the diffusion transformer.")
    lora_enable_proj: bool = Field(default=True, description="Adapt the projections between them.")
    lora_max_loras: int = Field(default=_LORA.max_loras, ge=1, description="Adapters on the device at once.")
    lora_max_lora_rank: int = Field(default=_LORA.max_lora_rank, ge=1, le=512, description="The largest rank.")
    lora_target_modules_lm: CommaList = Field(default=LINEAR_MODULES, description="The language models' layers.")
    lora_target_modules_dit: CommaList = Field(default=LINEAR_MODULES, description="The transformer's layers.")
    lora_target_proj_modules: CommaList = Field(default=_LORA.target_proj_modules, description="The projections.")

    @classmethod
    def load(cls, **arguments: Any) -> "Settings":
        """Build the settings, or raise a `ConfigError` that names each flag and variable that a bad value may be in."""
        try:
            return cls(**arguments)
        except ValidationError as error:
            problems = [
                f"{_spellings(str(problem['loc'][0]))}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            ]
            raise ConfigError("; ".join(problems)) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Tell pydantic where values come from, with the source that wins first."""
        last_resort = nanovllm_settings()
        # Other empty variables count as unset. These two are passed on to be refused: unset, they open the server.
        for name in ("api_key", "keys_file"):
            if os.environ.get(f"VOXPOOL_{name.upper()}") == "":
                last_resort[name] = ""
        return init_settings, env_settings, InitSettingsSource(settings_cls, last_resort)

    @field_validator("api_key", "keys_file", mode="before")
    @classmethod
    def _refuse_empty_secret(cls, value: object) -> object:
        """Refuse an empty key, as a secret that failed to load leaves it, and do not start an open server."""
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and not _split_commas(text):
                raise ValueError("it is empty. To serve without keys, leave it unset")
        return value

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        """Ignore VOXPOOL_PORT=tcp://..., which Kubernetes sets in every pod once a Service is named voxpool."""
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        """Refuse anything but a plain path, and drop its last slash."""
        if not _ROOT_PATH.fullmatch(path.rstrip("/")):
            raise ValueError("it must be a path that starts with a slash, such as /speech")
        return path.rstrip("/")

    @field_validator("language")
    @classmethod
    def _check_language(cls, language: str | None) -> str | None:
        """Turn a language's name or code into its code."""
        return checked_language(language)

    @field_validator("voices_dir", "lora_dir", "keys_file", "usage_db", "lexicon")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        """Replace a leading `~`, which no shell has done for a variable."""
        try:
            return path and path.expanduser()
        except RuntimeError:
            raise ValueError("the home folder that its `~` stands for cannot be found") from None

    @property
    def queue_limit(self) -> int:
        """The requests that may wait for a slot. Unlike an engine in Python, a server always has a limit."""
        return 2 * self.max_num_seqs if self.max_queued_requests is None else self.max_queued_requests

    @property
    def total_body_limit(self) -> int:
        """The bytes that all bodies and messages may take at once."""
        return max(self.max_total_body_bytes or 8 * self.max_body_bytes, self.max_body_bytes)

    @property
    def needs_key(self) -> bool:
        """True if every client must show a key."""
        return bool(self.api_key or self.keys_file)

    @property
    def usage_path(self) -> Path | None:
        """Where usage is recorded, or None if it is not."""
        if self.usage_db is None and self.keys_file is not None:
            return default_usage_path()
        return self.usage_db

    @property
    def accepts_adapters(self) -> bool:
        """True if clients may register adapters."""
        if self.lora_enabled is not None:
            return self.lora_enabled
        return self.lora_dir is not None or self.lora_config is not None

    def adapter_config(self) -> LoRAConfig:
        """Return the room for adapters that the `lora_` settings describe, unless a whole `lora_config` was given."""
        return self.lora_config or LoRAConfig(
            **{name: getattr(self, f"lora_{name}") for name in LoRAConfig.model_fields}
        )

    def engine_config(self) -> EngineConfig:
        """Return the settings for the engine and its workers, with the server's queue limit and room for adapters."""
        fields = {name: getattr(self, name) for name in EngineConfig.model_fields}
        fields["max_queued_requests"] = self.queue_limit
        fields["lora_config"] = self.adapter_config() if self.accepts_adapters else None
        return EngineConfig.checked(**fields)


def default_usage_path() -> Path:
    """Return where the usage file is unless `--usage-db` names another."""
    return home() / "usage.db"


def unknown_variables() -> list[str]:
    """Return a warning for each `VOXPOOL_` variable that no setting reads: a misspelt key leaves the server open."""
    known = ["HOME", *map(str.upper, Settings.model_fields)]
    warnings = []
    for variable in sorted(os.environ):
        prefix, _, name = variable.upper().partition("_")
        if prefix == "VOXPOOL" and name not in known and not _SERVICE_LINK.search(name):
            advice = "".join(f" Did you mean VOXPOOL_{near}?" for near in difflib.get_close_matches(name, known, 1))
            warnings.append(f"{variable} is not a setting, and has no effect.{advice}")
    return warnings


def _spellings(setting: str) -> str:
    """Return a setting's flag, followed by its variables."""
    variables = filter(None, [f"VOXPOOL_{setting.upper()}", NANOVLLM_VARIABLES.get(setting)])
    return f"--{setting.replace('_', '-')} ({' or '.join(variables)})"
