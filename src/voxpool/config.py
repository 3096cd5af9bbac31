"""The engine's settings, checked once and then shared by the pool and its workers."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from voxpool.errors import ConfigError

Devices = Iterable[int | str] | int | str | None
DType = Literal["bfloat16", "float16", "float32"]
FlowMode = Literal["exact", "fast", "fastest"]
Kernels = Literal["triton", "flash-attn", "torch"]
Quantization = Literal["int8", "fp8"]

# The linear layers of a transformer layer.
LINEAR_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The other layers that the model applies an adapter to.
_PROJECTIONS = ["enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj", "fusion_concat_proj"]


def home() -> Path:
    """Return the folder that voxpool keeps its files in: saved voices, compiled kernels and alignment heads."""
    chosen = os.environ.get("VOXPOOL_HOME")
    return Path(chosen).expanduser() if chosen else user_data_path("voxpool", appauthor=False)


def describe_problems(error: ValidationError) -> str:
    """Turn a validation error into one sentence for each field at fault."""
    sentences = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))[:80]
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        sentences.append(f"{field}: {message}." if field else f"{message}.")
    return " ".join(sentences)


def suggest_spelling(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of the known names is close to `name`, and otherwise nothing."""
    close = difflib.get_close_matches(name, list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


class LoRAConfig(BaseModel):
    """Which layers can take adapters, and how many adapters of what rank fit on a device at once."""

    model_config = ConfigDict(extra="forbid", from_attributes=True)

    enable_lm: bool = True
    enable_dit: bool = True
    enable_proj: bool = False
    max_loras: int = Field(default=1, ge=1)
    max_lora_rank: int = Field(default=32, ge=1, le=512)
    target_modules_lm: list[str] = ["q_proj", "k_proj", "v_proj", "o_proj"]
    target_modules_dit: list[str] = ["q_proj", "k_proj", "v_proj", "o_proj"]
    target_proj_modules: list[str] = _PROJECTIONS

    @property
    def padded_rank(self) -> int:
        """The largest rank, rounded up to a size that tensor cores can multiply."""
        return max(16, 1 << (self.max_lora_rank - 1).bit_length())

    def targets(self, layer: str) -> bool:
        """Return whether the linear layer with this name in the checkpoint can take an adapter."""
        module = layer.rpartition(".")[2]
        if layer.startswith(("base_lm.", "residual_lm.")):
            return self.enable_lm and module in self.target_modules_lm
        if layer.startswith("feat_decoder.estimator.decoder."):
            return self.enable_dit and module in self.target_modules_dit
        return self.enable_proj and layer in self.target_proj_modules and layer in _PROJECTIONS


def parse_devices(devices: Devices) -> list[str]:
    """Return "cpu", "cuda:N", "xpu:N" or "mps" for each worker, or `["all"]`, or by default `["auto"]`."""
    if devices is None:
        devices = []
    elif isinstance(devices, str):
        devices = [name for name in devices.split(",") if name.strip()]
    elif not isinstance(devices, Iterable):
        devices = [devices]
    names = [str(device).strip().lower() for device in devices]
    if names in ([], ["auto"], ["all"]):
        return names or ["auto"]
    return [_device_name(name) for name in names]


def _device_name(name: str) -> str:
    """Return the one spelling of a device. A bare number is a CUDA card, and so is an AMD card under ROCm."""
    if name in ("cpu", "mps", "mps:0"):
        return name.removesuffix(":0")
    if name in ("cuda", "xpu"):
        return f"{name}:0"
    card = re.fullmatch(r"(?:(cuda|xpu):)?([0-9]{1,4})", name)
    if not card:
        raise ConfigError(
            f'Unknown device {name!r}. List one for each worker: a GPU\'s number, "cpu", "mps" or "xpu". Or say "all".'
        )
    return f"{card[1] or 'cuda'}:{int(card[2])}"


class EngineConfig(BaseModel):
    """Which model to run, and how.

    Each field is an argument of `from_pretrained`, a flag of every command that starts a model, and a `VOXPOOL_`
    variable that those commands read. Its description is the flag's help.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | Path = Field(default="demo", description="A folder, a hub id or 'demo'.")
    revision: str | None = Field(default=None, description="A branch, a tag or a commit of a model on the hub.")
    devices: Annotated[list[str], BeforeValidator(parse_devices)] = Field(
        default=["auto"],
        description="One worker runs on each: '0,1', 'cpu', 'mps', 'xpu' or 'all'. 'auto' is the first GPU or the CPU.",
    )
    voices_dir: Path | None = Field(default=None, description="Where voices are saved. Default: $VOXPOOL_HOME/voices.")
    language: str | None = Field(default=None, description="The language of texts that name none. Default: detected.")
    verify_model: str | None = Field(
        default=None,
        description="The Whisper model that verify listens with. "
        "Default: whisper-large-v3-turbo on a GPU, whisper-small on the CPU.",
    )

    dtype: Literal["auto", DType] = Field(default="auto", description="The type of the weights and activations.")
    quantization: Quantization | None = Field(default=None, description="Run the matrix products in 8 bits.")
    flow: FlowMode = Field(default="exact", description="'fast' and 'fastest' do less work for each patch of audio.")
    kernels: Literal["auto", Kernels] = Field(default="auto", description="Which implementation of the operations.")
    inference_timesteps: int = Field(default=10, ge=2, le=1000, description="Flow steps for each patch of audio.")
    lora_config: LoRAConfig | None = Field(default=None, description="Room for LoRA adapters. Default: none.")

    max_num_seqs: int = Field(default=512, ge=1, description="Sequences that one worker runs at once.")
    max_num_batched_tokens: int = Field(default=16384, ge=1, description="Positions that one step may process.")
    max_model_len: int = Field(default=4096, ge=16, description="Positions in one sequence.")
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1, description="The share of a GPU's memory to use.")
    num_kvcache_blocks: int | None = Field(
        default=None, ge=1, description="A fixed cache size, in blocks of 256 positions. Default: by the memory left."
    )
    enforce_eager: bool = Field(default=False, description="Run without CUDA graphs.")
    enable_prefix_caching: bool = Field(default=True, description="Reuse the cache of a prompt that requests share.")

    max_queued_requests: int | None = Field(default=None, ge=0, description="Requests that may wait for a slot.")
    max_wait: float | None = Field(
        default=None, gt=0, description="Refuse a live request that would not start within this many seconds."
    )
    min_audio_seconds: float = Field(default=0.3, gt=0, description="The shortest clip of a voice.")
    max_audio_seconds: float = Field(default=120, gt=0, description="The longest clip of a voice.")
    worker_timeout: float | None = Field(
        default=None, ge=2, description="Seconds without progress until a worker is replaced. Default: by its device."
    )

    @classmethod
    def checked(cls, **settings: Any) -> "EngineConfig":
        """Build the configuration, or raise a `ConfigError` that names the setting at fault."""
        for name in settings:
            if name not in cls.model_fields:
                raise ConfigError(f"There is no setting {name!r}.{suggest_spelling(name, cls.model_fields)}")
        try:
            return cls(**settings)
        except ValidationError as error:
            raise ConfigError(f"Invalid setting. {describe_problems(error)}") from None
