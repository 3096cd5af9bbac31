"""LoRA adapters by name."""

import asyncio
import os

from voxpool.api.session import Session
from voxpool.checkpoint.adapter import read_adapter
from voxpool.errors import CheckpointError, InvalidRequestError
from voxpool.pool.stream import AdapterHandle


class AdapterRegistry:
    """A live request holds on to its adapter, and so finishes with it even if the name is removed or reused."""

    def __init__(self) -> None:
        self._adapters: dict[str, AdapterHandle] = {}
        self._loading: set[str] = set()

    def names(self) -> list[str]:
        return sorted(self._adapters)

    def get(self, name: str) -> AdapterHandle:
        if not isinstance(name, str) or name not in self._adapters:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        return self._adapters[name]

    async def add(self, session: Session, name: str, path: str | os.PathLike[str]) -> None:
        if session.config.lora_config is None:
            raise InvalidRequestError("LoRA is not enabled: start the engine with a lora_config.")
        if not isinstance(name, str) or not name.strip():
            raise InvalidRequestError("A LoRA's name must be a string that is not empty.")
        if name in self._adapters or name in self._loading:
            raise InvalidRequestError(f"LoRA {name!r} is already registered.")
        self._loading.add(name)
        try:
            self._adapters[name] = await session.pool.load_adapter(await asyncio.to_thread(read_adapter, path))
        except CheckpointError as error:
            raise CheckpointError(f"LoRA {name!r} cannot be used: {str(error).rstrip('.')}.") from None
        finally:
            self._loading.remove(name)

    def remove(self, name: str) -> None:
        self.get(name)
        del self._adapters[name]
