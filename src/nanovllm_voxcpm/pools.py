"""The pool classes, whose constructors take `from_pretrained`'s arguments but call the first `model_path`."""

import inspect
from typing import Any

from voxpool import AsyncVoxCPM, SyncVoxCPM, VoxCPM


class _Alias(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """What `from_pretrained` returns counts as one of these."""
        return isinstance(instance, cls.__bases__)


def _by_name(args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(list(inspect.signature(VoxCPM.from_pretrained).parameters)[1:], args, strict=False))


class AsyncServerPool(AsyncVoxCPM, metaclass=_Alias):
    def __init__(self, model_path: str, *args: Any, **settings: Any) -> None:
        super().__init__(model_path, **_by_name(args), **settings)


class SyncServerPool(SyncVoxCPM, metaclass=_Alias):
    def __init__(self, model_path: str, *args: Any, **settings: Any) -> None:
        super().__init__(model_path, **_by_name(args), **settings)
