"""The adapters that admins register by name. Each registration is a small file, so that it outlasts a restart.

The files are the truth. The backend holds the adapters that have been asked for, each under its registration's version.
"""

import asyncio
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from voxpool.checkpoint.adapter import AdapterFiles, read_adapter
from voxpool.config import home
from voxpool.errors import CheckpointError, ConfigError, InvalidRequestError
from voxpool.pool.backend import Backend
from voxpool.server.accounts.keys import Key
from voxpool.server.settings import Settings
from voxpool.system.files import lock_folder, write_file

_VERSION = 1
_SUFFIX = ".lora"
_LONGEST_FILE_NAME = 255
_REGISTERED = "registered:"  # It starts the version of every adapter that is loaded from here.


class Registration(msgspec.Struct, frozen=True):
    """The contents of a registration's file, as JSON."""

    version: int
    path: str  # Relative to the folder of adapters.
    stamp: str  # It changes when the name is registered anew, even for the same path.
    alpha: float | None = None
    account: str | None = None  # Of the only key that may use it. With none, every key may.
    run_id: str = ""  # Of the server that registered it.

    def is_open_to(self, key: Key) -> bool:
        """True if the key may use this adapter."""
        return self.account in (None, key.account) or "admin" in key.scopes


class AdapterRegistry:
    """The registrations of one server, or with `lora_shared` those of every server that uses its folder of adapters."""

    def __init__(self, backend: Backend, settings: Settings, run_id: str) -> None:
        self._backend = backend
        self._run_id = run_id
        self._is_enabled = settings.accepts_adapters
        self._is_shared = settings.lora_shared
        self._adapters_folder = (settings.lora_dir or Path()).resolve()
        if self._is_shared:
            self._folder = self._adapters_folder / ".registered"
        else:
            # The folder of adapters may be read-only, and another model cannot use them.
            setup = hashlib.sha256(os.fsencode(f"{self._adapters_folder}\n{settings.model}")).hexdigest()
            self._folder = home() / "adapters" / setup[:16]
        self._loading = asyncio.Lock()

    async def names(self) -> list[str]:
        """Return every registered name, whichever key it belongs to. While adapters are off there are none."""
        if not self._is_enabled:
            return []
        files = await asyncio.to_thread(list, self._folder.glob(f"*{_SUFFIX}"))
        return sorted(unquote(file.name.removesuffix(_SUFFIX)) for file in files)

    async def find(self, name: str, key: Key) -> Registration | None:
        """Return the registration with this name, unless there is none, it is another key's, or adapters are off."""
        if not self._is_enabled:
            return None
        registration = await asyncio.to_thread(self._read, name)
        return registration if registration and registration.is_open_to(key) else None

    async def require(self, name: str, key: Key) -> Registration:
        """Return a registration, or refuse the request. Another key's adapter is refused as an unknown one is."""
        registration = await self.find(name, key)
        if registration is None:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        return registration

    async def register(self, name: str, path: str, alpha: float | None = None, owner: Key | None = None) -> None:
        """Load an adapter on the workers, and record it if that works. With an `owner`, only it and admins can use it.

        A name that is taken is refused, but one from before a restart is replaced unless registrations are shared.
        """
        if not self._is_enabled:
            raise InvalidRequestError("LoRA is off. Start the server with --lora-dir or NANOVLLM_LORA_ENABLED=true.")
        if len(self._file(name).name) > _LONGEST_FILE_NAME:
            raise InvalidRequestError("The LoRA's name is too long.")
        relative = self.locate(path).relative_to(self._adapters_folder).as_posix()
        account = owner.account if owner else None
        registration = Registration(_VERSION, relative, secrets.token_hex(8), alpha, account, self._run_id)
        await asyncio.to_thread(self._check_is_free, name)
        async with self._loading:
            try:
                await self._load(name, registration)
                await asyncio.to_thread(self._publish, name, registration)
            except CheckpointError as error:  # Here the client chose the files.
                raise InvalidRequestError(str(error)) from None
            finally:
                await self._unload_unregistered()

    async def unregister(self, name: str, key: Key) -> None:
        """Remove a registration and unload its adapter, or refuse an unknown name.

        Requests that are using the adapter finish with it.
        """
        await self.require(name, key)
        await asyncio.to_thread(self._file(name).unlink, missing_ok=True)
        async with self._loading:
            await self._unload_unregistered()

    async def prepare(self, name: str, key: Key) -> None:
        """Make sure that the backend holds the adapter now registered under this name, or refuse as `require` does.

        Before it loads one, it unloads those whose registration is gone.
        """
        registration = await self.require(name, key)
        if self._is_loaded(name, registration):
            return
        async with self._loading:  # Of a crowd that names one new adapter, only the first reads it.
            await self._unload_unregistered()
            if not self._is_loaded(name, registration):
                await self._load(name, registration)

    async def read_files(self, name: str, key: Key) -> AdapterFiles:
        """Read the adapter that is registered under this name, for a voice that keeps its own copy."""
        registration = await self.require(name, key)
        return await asyncio.to_thread(read_adapter, self.locate(registration.path), registration.alpha)

    def locate(self, path: str) -> Path:
        """Resolve a client's path, or refuse it unless it exists inside the folder of adapters.

        The refusal is the same whether or not a file outside the folder exists.
        """
        with suppress(OSError, RuntimeError, ValueError):  # The path is too long, has a loop of links, or has a NUL.
            resolved = (self._adapters_folder / path).resolve()
            if resolved.is_relative_to(self._adapters_folder) and resolved.exists():
                return resolved
        raise InvalidRequestError("path must name an adapter inside the server's --lora-dir.")

    def _is_loaded(self, name: str, registration: Registration) -> bool:
        """True if the backend holds this very registration's adapter under the name."""
        return self._backend.adapter_versions().get(name) == _REGISTERED + registration.stamp

    async def _load(self, name: str, registration: Registration) -> None:
        """Load a registration's adapter on the workers, in place of any other of that name."""
        path = self.locate(registration.path)
        await self._backend.add_adapter(name, path, _REGISTERED + registration.stamp, alpha=registration.alpha)

    async def _unload_unregistered(self) -> None:
        """Free the backend of adapters whose registration is gone."""
        for name, version in self._backend.adapter_versions().items():
            if version.startswith(_REGISTERED) and await asyncio.to_thread(self._read, name) is None:
                with suppress(InvalidRequestError):  # Another front end was first.
                    await self._backend.remove_adapter(name)

    def _check_is_free(self, name: str) -> None:
        """Refuse a name that is taken. One from before a restart is not, so a script may register at every start."""
        existing = self._read(name)
        if existing and (self._is_shared or existing.run_id == self._run_id):
            raise InvalidRequestError(f"LoRA {name!r} is already registered.")

    def _publish(self, name: str, registration: Registration) -> None:
        """Write a registration's file, or refuse a name that is taken. Of two servers at once, only one succeeds."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with lock_folder(self._folder, wait=True):
            self._check_is_free(name)
            write_file(self._file(name), msgspec.json.encode(registration), sync=True)

    def _read(self, name: str) -> Registration | None:
        """Return the registration with this name, whoever it belongs to, or None if there is none.

        A file that is damaged or cannot be read raises a `ConfigError`, or the base model might speak in its place.
        """
        file = self._file(name)
        if len(file.name) > _LONGEST_FILE_NAME:
            return None
        try:
            if file.is_symlink():  # Earlier releases recorded a shared adapter as a link to it.
                status = file.lstat()
                path = os.path.relpath(self._folder / os.readlink(file), self._adapters_folder)
                return Registration(_VERSION, path, f"{status.st_ino}-{status.st_mtime_ns}")
            data = file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ConfigError(f"The registration {file} cannot be read: {error.strerror}.") from None
        with suppress(msgspec.DecodeError):
            registration = msgspec.json.decode(data, type=Registration)
            if registration.version == _VERSION:
                return registration
        raise ConfigError(f"The registration {file} is damaged, or is from a later voxpool. Delete it, or upgrade.")

    def _file(self, name: str) -> Path:
        """Return the file in which a name's registration is kept."""
        return self._folder / (quote(name, safe="") + _SUFFIX)
