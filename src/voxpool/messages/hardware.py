"""Choosing a device, a dtype and kernels for a machine, from plain facts about it."""

import re
from typing import Literal

import msgspec

from voxpool.config import DType, EngineConfig, Kernels
from voxpool.errors import ConfigError

Platform = Literal["cuda", "rocm", "xpu", "mps"]

INSTALL_GPU_BUILD = "`uv pip install --reinstall-package torch --torch-backend auto torch`"
OLD_GPU_BUILD = "torch 2.11 in its cu126 build"  # A version is named, since that build may end with torch 2.14.

# The compute capabilities at which NVIDIA's generations begin.
TURING = (7, 5)
AMPERE = (8, 0)
ADA = (8, 9)

_MPS_FLOAT32_BYTES = 12 << 30  # VoxCPM2 needs about this much in float32.
RELEASED_LM_WIDTH = 1024  # The narrowest of the released models. In a narrower one, the products take little time.


class Card(msgspec.Struct, frozen=True):
    """One GPU."""

    name: str
    capability: tuple[int, int]  # It has a meaning only on NVIDIA's cards.
    memory_bytes: int


class Machine(msgspec.Struct, frozen=True):
    """What PyTorch finds on a machine. One build of PyTorch drives the GPUs of one platform."""

    torch_version: str
    cards: list[Card]
    architectures: list[str] = []  # Those that this torch was built for, such as "sm_80".
    no_cards_because: str = ""
    no_triton_because: str = ""
    has_flash_attn: bool = False
    platform: Platform = "cuda"
    cpu_has_bfloat16: bool = False
    cpu_has_amx: bool = False

    def gpu_names(self) -> list[str]:
        """Return each card's name as a device, such as "cuda:0"."""
        if self.platform == "mps":
            return ["mps"]
        kind = "cuda" if self.platform == "rocm" else self.platform
        return [f"{kind}:{index}" for index in range(len(self.cards))]


class DeviceChoice(msgspec.Struct, frozen=True):
    """Where and how one worker runs the model, with the reasons for whatever is not the usual choice."""

    device: str  # "cpu", "cuda:N", "xpu:N" or "mps"
    name: str
    dtype: DType
    kernels: Kernels
    reasons: list[str]

    @property
    def is_cpu(self) -> bool:
        """Whether the worker runs on the host's own processor."""
        return self.device == "cpu"

    def __str__(self) -> str:
        return " ".join([f"{self.device} ({self.name}), {self.dtype}, {self.kernels} kernels.", *self.reasons])


def choose_device(machine: Machine, device: str, config: EngineConfig, lm_width: int = 0) -> DeviceChoice:
    """Decide how a worker runs on `device`, or raise a `ConfigError` that names the way round.

    `device` is one of the names that `parse_devices` gives, but not "all". `lm_width` is that of the model's base LM.
    """
    if device == "cpu":
        return _choose_for_cpu(machine, config, lm_width, [])
    if device == "auto":
        if not machine.cards:
            return _choose_for_cpu(machine, config, lm_width, [f"No GPU is used, because {machine.no_cards_because}."])
        device = machine.gpu_names()[0]
    card = _find_card(machine, device)
    if machine.platform == "cuda":
        return _choose_for_nvidia(machine, device, card, config)
    return _choose_for_other_gpu(machine, device, card, config)


def _find_card(machine: Machine, device: str) -> Card:
    """Return the card that `device` names, or raise a `ConfigError` that says which ones there are."""
    names = machine.gpu_names()
    if device in names:
        return machine.cards[names.index(device)]
    asked = device.replace("cuda:", "GPU ")
    if not names:
        raise ConfigError(
            f'{asked} was asked for, but {machine.no_cards_because}. To run without one, use devices=["cpu"] '
            "(--devices cpu)."
        )
    raise ConfigError(f"{asked} was asked for, but PyTorch sees only {', '.join(names)}.")


def _choose_for_cpu(machine: Machine, config: EngineConfig, lm_width: int, reasons: list[str]) -> DeviceChoice:
    """Choose for the host's processor. bfloat16 speeds up only large products, and slows the other operations down."""
    _refuse_nvidia_settings(config, "CPU")
    dtype: DType = "float32"
    if config.dtype != "auto":
        dtype = config.dtype
    elif machine.cpu_has_bfloat16 and lm_width >= RELEASED_LM_WIDTH and config.quantization is None:
        dtype = "bfloat16"
        reasons.append("This CPU has instructions for bfloat16, which is faster than float32.")
    return DeviceChoice("cpu", "CPU", dtype, "torch", reasons)


def _choose_for_other_gpu(machine: Machine, device: str, card: Card, config: EngineConfig) -> DeviceChoice:
    """Choose for a GPU of AMD, Intel or Apple, all of which run the PyTorch operations."""
    _refuse_nvidia_settings(config, card.name)
    reasons = ["voxpool was not tested on this kind of GPU, so each worker first compares a step with the CPU's."]
    if machine.platform == "mps":
        dtype = _mps_dtype(card, config, reasons)
    else:
        dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    return DeviceChoice(device, card.name, dtype, "torch", reasons)


def _refuse_nvidia_settings(config: EngineConfig, name: str) -> None:
    """Raise a `ConfigError` if the settings ask the device with this name for what only NVIDIA's cards have."""
    if config.quantization == "fp8":
        raise _no_fp8(name)
    if config.kernels not in ("auto", "torch"):
        raise ConfigError(f'kernels="{config.kernels}" needs a GPU of NVIDIA. On the {name} use "auto" or "torch".')


def _no_fp8(name: str) -> ConfigError:
    """Return the error for fp8 on the device with this name."""
    return ConfigError(f'quantization="fp8" needs an Ada or Hopper GPU, or newer, not the {name}. Use "int8".')


def _mps_dtype(card: Card, config: EngineConfig, reasons: list[str]) -> DType:
    """Return the dtype for Apple's GPU, or refuse bfloat16. If it chooses float16 itself, it adds why to `reasons`."""
    if config.dtype == "bfloat16":
        raise ConfigError('bfloat16 is reported to garble speech on MPS. Use dtype="auto", "float32" or "float16".')
    if config.dtype != "auto":
        return config.dtype
    if card.memory_bytes >= _MPS_FLOAT32_BYTES:
        return "float32"
    reasons.append("This Mac has little memory, so float16 is used, with norms and residuals in float32.")
    return "float16"


def _choose_for_nvidia(machine: Machine, device: str, card: Card, config: EngineConfig) -> DeviceChoice:
    """Choose for an NVIDIA card, by its generation and by what is installed."""
    _check_torch_build(machine, card)
    if config.quantization == "fp8" and card.capability < ADA:
        raise _no_fp8(card.name)
    reasons: list[str] = []
    dtype = _nvidia_dtype(card, config, reasons)
    kernels = _nvidia_kernels(machine, card, config, dtype, reasons)
    return DeviceChoice(device, card.name, dtype, kernels, reasons)


def _check_torch_build(machine: Machine, card: Card) -> None:
    """Raise a `ConfigError` that names the build to install, if this torch has no kernels for the card."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(machine.architectures)):
        # Machine code ("sm") runs on later cards of its own generation, and PTX ("compute") on all later cards.
        fits_generation = kind == "compute" or int(major) == card.capability[0]
        if fits_generation and (int(major), int(minor)) <= card.capability:
            return
    build = OLD_GPU_BUILD if card.capability < TURING else "PyTorch's cu130 build"
    raise ConfigError(
        f"torch {machine.torch_version} has no kernels for the {card.name} (compute capability "
        f"{card.capability[0]}.{card.capability[1]}). Install {build}."
    )


def _nvidia_dtype(card: Card, config: EngineConfig, reasons: list[str]) -> DType:
    """Return an NVIDIA card's dtype, or refuse one that it lacks. If it falls back, it adds why to `reasons`."""
    has_bfloat16 = card.capability >= AMPERE
    if config.dtype == "bfloat16" and not has_bfloat16:
        raise ConfigError(f'The {card.name} has no bfloat16. Use dtype="auto", "float16" or "float32".')
    if config.dtype != "auto":
        return config.dtype
    if has_bfloat16:
        return "bfloat16"
    reasons.append("This card has no bfloat16, so float16 is used, with norms and residuals in float32.")
    return "float16"


def _nvidia_kernels(machine: Machine, card: Card, config: EngineConfig, dtype: DType, reasons: list[str]) -> Kernels:
    """Return an NVIDIA card's kernels, or refuse any that cannot run. If it falls back, it adds why to `reasons`."""
    if config.kernels == "torch":
        return "torch"
    obstacle = machine.no_triton_because
    if card.capability < AMPERE:
        obstacle = "they need compute capability 8.0 (Ampere) or later"
    elif dtype == "float32":
        obstacle = "they are for 16-bit dtypes"
    if config.kernels == "auto":
        if not obstacle:
            return "triton"
        reasons.append(f"The faster Triton kernels are not used, because {obstacle}.")
        return "torch"
    if obstacle:
        raise ConfigError(f'kernels="{config.kernels}" runs Triton kernels, but {obstacle}. Use kernels="auto".')
    if config.kernels == "flash-attn" and not machine.has_flash_attn:
        raise ConfigError('kernels="flash-attn" needs the flash-attn package. Install it, or use kernels="auto".')
    return config.kernels
