"""voxpool's classes with the habits of nano-vllm-voxcpm: its argument order, and text that is spoken as written."""

import asyncio
import inspect
from typing import Any

import voxpool


def _settings_by_name(args: tuple[Any, ...]) -> dict[str, Any]:
    """Name the positional arguments that follow the model, which are in the order of `from_pretrained`."""
    names = list(inspect.signature(voxpool.VoxCPM.from_pretrained).parameters)[1:]
    return dict(zip(names, args, strict=False))


def _in_v2_order(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments of `generate` in VoxCPM2's order, if their types show that they are in the earlier one.

    The v1 classes lack `ref_audio_latents`, so their `lora_name` and `seed` come one earlier.
    """
    has_v1_lora_name = len(args) > 7 and isinstance(args[7], str)
    has_v1_seed = len(args) > 8 and isinstance(args[8], int)
    return (*args[:7], None, *args[7:]) if has_v1_lora_name or has_v1_seed else args


class AsyncServerPool(voxpool.AsyncVoxCPM):
    """The pool for programs that use asyncio."""

    def __init__(self, model_path: str, *args: Any, **settings: Any) -> None:
        super().__init__(model_path, **_settings_by_name(args), **settings)

    def generate(self, *args: Any, normalize: bool = False, **options: Any) -> voxpool.AsyncSpeech:
        """Speak as voxpool does, but without normalizing by default, and with either version's order of arguments."""
        return super().generate(*_in_v2_order(args), normalize=normalize, **options)


class SyncServerPool(voxpool.SyncVoxCPM):
    """The pool for programs that block."""

    def __init__(self, model_path: str, *args: Any, **settings: Any) -> None:
        super().__init__(model_path, **_settings_by_name(args), **settings)

    def generate(self, *args: Any, normalize: bool = False, **options: Any) -> voxpool.Speech:
        """Speak as voxpool does, but without normalizing by default, and with either version's order of arguments."""
        return super().generate(*_in_v2_order(args), normalize=normalize, **options)


class VoxCPM:
    """Where a program for nano-vllm-voxcpm starts."""

    @staticmethod
    def from_pretrained(model: str = "demo", *args: Any, **settings: Any) -> Any:
        """Return an `AsyncServerPool` inside a running event loop, and a `SyncServerPool` outside one."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pool: type[AsyncServerPool | SyncServerPool] = SyncServerPool
        else:
            pool = AsyncServerPool
        return pool(model, *args, **settings)
