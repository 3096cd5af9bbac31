"""Checking a caller's arguments."""

import math
import numbers
import secrets

import numpy as np

from voxpool.api.sequences import Conditioning
from voxpool.checkpoint.config import ModelConfig
from voxpool.errors import InvalidRequestError
from voxpool.text.cleanup import require_unicode
from voxpool.text.script import MAX_STYLE_LENGTH

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NO_BRACKETS = str.maketrans("()（）", "    ")


def checked_seed(seed: object) -> int:
    """The seed to use: a fresh one for None or a negative number."""
    if not isinstance(seed, numbers.Integral | None):
        raise InvalidRequestError(f"seed must be a whole number, not {seed!r}.")
    return secrets.randbits(31) if seed is None or seed < 0 else int(seed)


def checked_style(model: ModelConfig, style: object, name: str) -> str | None:
    """Words to put in brackets before the text. They lose any brackets of their own, which would end that early."""
    if style is None:
        return None
    if not isinstance(style, str) or len(style) > MAX_STYLE_LENGTH:
        raise InvalidRequestError(f"{name} must be a string of at most {MAX_STYLE_LENGTH} characters.")
    require_unicode(style, name)
    words = " ".join(style.translate(_NO_BRACKETS).split())
    if words and not model.is_v2:
        raise InvalidRequestError(f"Only VoxCPM2 follows a style or a description. Leave {name} out for this model.")
    return words or None


def checked_number(name: str, value: object, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) or not abs(float(value)) <= _FLOAT32_MAX:
        bound = f" of at least {least:g}" if least > -math.inf else ""
        raise InvalidRequestError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)


def checked_latents(name: str, latents: object, model: ModelConfig) -> bytes:
    if latents is None:
        return b""
    if not isinstance(latents, bytes | bytearray | memoryview):
        raise InvalidRequestError(
            f"{name} must be the bytes that encode_latents returns, not {type(latents).__name__}."
        )
    latents = bytes(latents)
    if not latents or len(latents) % model.patch_bytes:
        raise InvalidRequestError(
            f"{name} has {len(latents)} bytes, but this model takes whole patches of {model.patch_bytes}: "
            f"float32 [{model.patch_size}, {model.feat_dim}]. Encode the audio with this model."
        )
    if not np.isfinite(np.frombuffer(latents, np.float32)).all():
        raise InvalidRequestError(f"{name} holds NaN or infinity.")
    return latents


def checked_conditioning(model: ModelConfig, prompt: object, prompt_text: object, reference: object) -> Conditioning:
    if not isinstance(prompt_text, str | None):
        raise InvalidRequestError(f"prompt_text must be a string, not {type(prompt_text).__name__}.")
    voice = Conditioning(
        checked_latents("ref_audio_latents", reference, model),
        checked_latents("prompt_latents", prompt, model),
        prompt_text or "",
    )
    if bool(voice.prompt) != bool(voice.prompt_text.strip()):
        raise InvalidRequestError("prompt_latents and prompt_text go together: give both or neither.")
    if voice.reference and not model.is_v2:
        raise InvalidRequestError("Only VoxCPM2 takes reference audio. Give this model a prompt with its transcript.")
    return voice
