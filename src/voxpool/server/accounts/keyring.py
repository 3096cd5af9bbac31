"""The keys that are in force in a running server."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec

from voxpool.errors import ConfigError
from voxpool.server.accounts.keys import API_KEY, NO_KEY, Key, digest, parse_keys, read_keys_file

logger = logging.getLogger("voxpool")

_POLL_SECONDS = 1.0
_LAST_GOOD_KEYS_STAY = "%s The last good keys stay in force."


class Keyring:
    """The API keys and the named keys. They are found by their hash, so the time that takes gives no secret away."""

    def __init__(self, api_keys: Sequence[str], path: Path | None, last_good: bytes | None = None) -> None:
        """Read the keys file. If it cannot be used, start from the bytes `last_good`, or else raise a `ConfigError`."""
        self.is_open = not api_keys and path is None
        self.last_good: bytes | None = None
        self.named: list[Key] = []
        self._path = path
        self._api_keys = [msgspec.structs.replace(API_KEY, sha256=digest(secret)) for secret in api_keys]
        self._by_hash = {key.sha256: key for key in self._api_keys}
        self._changed = asyncio.Event()
        if path is None:
            return
        try:
            self._load(read_keys_file(path), path)
        except ConfigError as error:
            if last_good is None:
                raise
            logger.error(_LAST_GOOD_KEYS_STAY, error)
            self._load(last_good, path)

    def find(self, sha256: str) -> Key | None:
        """Return the key whose secret has this hash, or None. On a server without keys, every client has `NO_KEY`."""
        return NO_KEY if self.is_open else self._by_hash.get(sha256)

    async def wait_until_revoked(self, key: Key) -> None:
        """Wait until the key has been removed, or has been given another secret."""
        while self.find(key.sha256):
            await self._changed.wait()

    async def follow_file(self) -> None:
        """Read the keys file every second and put its keys in force, for as long as the task runs.

        Damage is logged once, and changes nothing. With no file, this returns at once.
        """
        complaint = None
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                data = await asyncio.to_thread(read_keys_file, self._path)
                if data == self.last_good and complaint is None:
                    continue
                await asyncio.to_thread(self._load, data, self._path)
            except ConfigError as error:
                if str(error) != complaint:
                    logger.error(_LAST_GOOD_KEYS_STAY, error)
                complaint = str(error)
                continue
            complaint = None
            logger.info("Read %d keys from %s", len(self.named), self._path)
            self._changed.set()
            self._changed.clear()

    def _load(self, data: bytes, path: Path) -> None:
        """Put the keys in a file's bytes in force."""
        self.named = parse_keys(data, path)
        self._by_hash = {key.sha256: key for key in (*self.named, *self._api_keys)}
        self.last_good = data
