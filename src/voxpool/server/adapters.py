"""The adapters that clients register: with this server alone, or through a folder with every server that shares it."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from voxpool.api import AsyncVoxCPM
from voxpool.errors import ConfigError, InvalidRequestError

_SUFFIX = ".lora"
_LONGEST_FILE_NAME = 255

Stamp = tuple[str, int, int]


class Adapters:
    def __init__(self, engine: AsyncVoxCPM, folder: Path) -> None:
        self._engine = engine
        self._folder = folder

    async def names(self) -> list[str]:
        return [lora["name"] for lora in await self._engine.list_loras()]

    async def register(self, name: str, path: str) -> None:
        await self._engine.register_lora(name, self._inside(path))

    async def unregister(self, name: str) -> None:
        await self._engine.unregister_lora(name)

    async def prepare(self, name: str) -> None:
        """Called before each request that names an adapter."""

    def _inside(self, path: str) -> Path:
        """Resolve a client's path. The refusal is the same whether or not a file outside the folder exists."""
        with suppress(OSError, RuntimeError, ValueError):  # too long, a loop of links, or a NUL
            resolved = (self._folder / path).resolve()
            if resolved.is_relative_to(self._folder.resolve()) and resolved.exists():
                return resolved
        raise InvalidRequestError("path must name an adapter inside the server's --lora-dir.")


class SharedAdapters(Adapters):
    """A registration is a relative link, `.registered/<name>.lora`: made in one step, and by only one of two rivals.

    The links are the truth. The engine holds the adapters that this server has been asked for so far.
    """

    def __init__(self, engine: AsyncVoxCPM, folder: Path) -> None:
        super().__init__(engine, folder)
        self._links = folder / ".registered"
        self._loaded: dict[str, Stamp | None] = {}
        self._changing = asyncio.Lock()

    async def names(self) -> list[str]:
        links = await asyncio.to_thread(list, self._links.glob(f"*{_SUFFIX}"))
        return sorted(unquote(link.name.removesuffix(_SUFFIX)) for link in links)

    async def register(self, name: str, path: str) -> None:
        target = os.path.join(os.pardir, self._inside(path).relative_to(self._folder.resolve()))
        if len(self._link(name).name) > _LONGEST_FILE_NAME:
            raise InvalidRequestError("The LoRA's name is too long for a shared folder.")
        async with self._changing:
            await self._unload_stale()
            await super().register(name, path)  # first, so that only an adapter that works is published
            self._loaded[name] = None
            self._loaded[name] = await asyncio.to_thread(self._publish, name, target)

    async def unregister(self, name: str) -> None:
        await self._registered_stamp(name)
        try:
            await asyncio.to_thread(self._link(name).unlink, missing_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot remove the LoRA from {self._links}: {error.strerror}.") from None
        async with self._changing:
            await self._unload_stale()

    async def prepare(self, name: str) -> None:
        if await self._registered_stamp(name) == self._loaded.get(name):
            return
        async with self._changing:
            await self._unload_stale()
            if name not in self._loaded:
                stamp = await self._registered_stamp(name)
                await super().register(name, os.path.join(self._links.name, stamp[0]))
                self._loaded[name] = stamp

    async def _unload_stale(self) -> None:
        for name, stamp in list(self._loaded.items()):
            if stamp is None or stamp != await asyncio.to_thread(self._stamp, name):
                del self._loaded[name]
                await super().unregister(name)

    async def _registered_stamp(self, name: str) -> Stamp:
        if (stamp := await asyncio.to_thread(self._stamp, name)) is None:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        return stamp

    def _publish(self, name: str, target: str) -> Stamp | None:
        try:
            self._links.mkdir(exist_ok=True)
            self._link(name).symlink_to(target)
        except FileExistsError:
            raise InvalidRequestError(f"LoRA {name!r} is already registered.") from None
        except OSError as error:
            raise ConfigError(f"Cannot register the LoRA in {self._links}: {error.strerror}.") from None
        return self._stamp(name)

    def _stamp(self, name: str) -> Stamp | None:
        """Changes when the name is registered anew, even for the same path. None: it is not registered."""
        try:
            status = self._link(name).lstat()
            return os.readlink(self._link(name)), status.st_ino, status.st_mtime_ns
        except OSError:
            return None

    def _link(self, name: str) -> Path:
        return self._links / (quote(name, safe="") + _SUFFIX)
