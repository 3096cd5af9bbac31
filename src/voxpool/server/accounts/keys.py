"""Named API keys and their file, which holds only hashes."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from filelock import FileLock

from voxpool.errors import ConfigError
from voxpool.messages.sequence import MAX_CALLERS, Caller, Priority
from voxpool.system.files import write_file

Scope = Literal["speak", "voices", "admin"]
Limit = Annotated[int, msgspec.Meta(ge=1, lt=2**62)] | None

_VERSION = 2
_VERSION_1_ID = "v1"  # Keys in a file of version 1 have no id, and get this one.
_NAME = r"^[A-Za-z0-9][A-Za-z0-9@._-]{0,63}\Z"  # A name is part of a folder's name, and a label of metrics.
_RULES = {
    "name": "has up to 64 ASCII letters, digits and '@._-', and starts with a letter or a digit",
    "scopes": "are one or more of speak, voices and admin",
    "priority": "is live or batch",
    **dict.fromkeys(["max_streams", "requests_per_minute", "characters_per_month"], "is 1 or more, or none"),
}


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """One entry of the keys file. Unknown fields are refused, so that a misspelt limit does not mean no limit."""

    name: Annotated[str, msgspec.Meta(pattern=_NAME)]
    number: Annotated[int, msgspec.Meta(ge=1, lt=MAX_CALLERS)]  # Its row in the counters that processes share.
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]  # A secret is random, so a fast hash is enough.
    scopes: Annotated[tuple[Scope, ...], msgspec.Meta(min_length=1)]
    max_streams: Limit = None
    priority: Priority = "live"  # The highest priority that its speech gets.
    requests_per_minute: Limit = None
    characters_per_month: Limit = None
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-z]{1,32}\Z")] = _VERSION_1_ID

    @cached_property
    def account(self) -> str:
        """The name and the id, which tell this key from every other that has had or will have its name."""
        return f"{self.name}+{self.id}"

    @cached_property
    def caller(self) -> Caller:
        """The key's number, with the name of its folder of voices: its account, or from version 1 its bare name.

        An admin's voices are the shared ones, so it has no folder of its own.
        """
        if "admin" in self.scopes:
            return Caller(self.number)
        return Caller(self.number, self.name if self.id == _VERSION_1_ID else self.account)


# No named key can have one of these names, or the number 0.
API_KEY = Key("(api-key)", 0, "", ("speak", "voices", "admin"))
NO_KEY = msgspec.structs.replace(API_KEY, name="(none)")


class _Versioned(msgspec.Struct):
    """The part of the file that every version has."""

    version: int


class _KeysFile(_Versioned):
    """The whole file, as JSON."""

    keys: list[Key]
    last_number: int = 0  # The number that was given out last.


def digest(secret: str | bytes) -> str:
    """Return the hash under which a secret is stored and looked up."""
    return hashlib.sha256(os.fsencode(secret)).hexdigest()


def read_keys_file(path: Path) -> bytes:
    """Return the bytes of a keys file, or raise a `ConfigError` that says why they cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        advice = " `voxpool keys add` makes it." if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"Cannot read the keys file {path}: {error.strerror}.{advice}") from None


def parse_keys(data: bytes, path: Path) -> list[Key]:
    """Return the keys in a file's bytes. `path` is only for the error's message."""
    return _parse(data, path).keys


def read_keys(path: Path) -> list[Key]:
    """Return the keys in a file."""
    return parse_keys(read_keys_file(path), path)


def find_key(keys: Sequence[Key], name: str) -> Key:
    """Return the key with this name, or raise a `ConfigError`."""
    for key in keys:
        if key.name == name:
            return key
    raise ConfigError(f"There is no key named {name!r:.80}.")


def add_key(path: Path, name: str, scopes: Sequence[str] = ("speak", "voices"), **limits: Any) -> str:
    """Add a key to the file, which is made if it is missing, and return its secret, which is stored nowhere.

    `limits` are other fields of `Key`. A name that is taken, in any case of letters, is refused.
    """
    secret = _new_secret()
    with _editing(path) as file:
        if any(key.name.lower() == name.lower() for key in file.keys):
            raise ConfigError(f"A key is already named {name}. `voxpool keys rotate` gives it a new secret.")
        file.last_number = _next_number(file)
        identity = {"number": file.last_number, "sha256": digest(secret), "id": secrets.token_hex(4)}
        file.keys.append(_checked_key({"name": name, "scopes": scopes, **limits, **identity}))
    return secret


def change_key(path: Path, name: str, **changes: Any) -> None:
    """Change a key's scopes, limits or hash. Its usage and its voices stay, but an admin sees only shared voices."""
    read_keys_file(path)  # Editing would start a new file at a mistyped path.
    with _editing(path) as file:
        key = find_key(file.keys, name)
        file.keys[file.keys.index(key)] = _checked_key(msgspec.structs.asdict(key) | changes)


def rotate_key(path: Path, name: str) -> str:
    """Give a key a new secret in place of its old one, and return it."""
    secret = _new_secret()
    change_key(path, name, sha256=digest(secret))
    return secret


def remove_key(path: Path, name: str) -> Key:
    """Remove a key from the file, and return it. Its voices stay on disk, where no later key can reach them."""
    read_keys_file(path)  # Editing would start a new file at a mistyped path.
    with _editing(path) as file:
        key = find_key(file.keys, name)
        file.keys.remove(key)
    return key


def voice_owners(voices_dir: Path, key: str) -> dict[str, Path]:
    """Return the folder of voices of each key that has had the name `key`, by its account, or raise a `ConfigError`.

    `key` may also be an account, such as `alice+1f2e3d4c`, which finds only its own.
    """
    owners = {}
    for folder in sorted((voices_dir / "keys").glob("*")):
        name, _, key_id = folder.name.partition("+")
        account = f"{name}+{key_id or _VERSION_1_ID}"
        if key in (name, account):
            owners[account] = folder
    if not owners:
        raise ConfigError(f"No key named {key!r:.80} has saved a voice in {voices_dir}.")
    return owners


def _new_secret() -> str:
    """Return a random secret for a key."""
    return f"vp_{secrets.token_urlsafe(32)}"


def _parse(data: bytes, path: Path) -> _KeysFile:
    """Decode and check a file of any version that is known."""
    try:
        data = data.decode("utf-8-sig").encode()
        version = msgspec.json.decode(data, type=_Versioned).version
        if not 1 <= version <= _VERSION:
            raise ValueError(f"it has format version {version}, and this voxpool reads up to {_VERSION}")
        file = msgspec.json.decode(data, type=_KeysFile)
        for field in ("name", "number", "sha256"):
            if len({str(getattr(key, field)).lower() for key in file.keys}) < len(file.keys):
                raise ValueError(f"two keys have the same {field}")
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"The keys file {path} cannot be used: {error}.") from None
    file.last_number = file.last_number or max((key.number for key in file.keys), default=0)
    return file


def _checked_key(fields: dict[str, Any]) -> Key:
    """Build a key, or raise a `ConfigError` that states the rule which a field breaks."""
    try:
        return msgspec.convert(fields, Key)
    except (msgspec.ValidationError, UnicodeError) as error:
        field = next((field for field in _RULES if f"`$.{field}" in str(error)), "name")
        raise ConfigError(f"{fields[field]!r} will not do. A key's {field} {_RULES[field]}.") from None


def _next_number(file: _KeysFile) -> int:
    """Return the first free number after the last that was given out, or else the lowest that is free.

    A running server may still count a removed key's streams under its number, so numbers are reused as late as can be.
    """
    free = sorted(set(range(1, MAX_CALLERS)) - {key.number for key in file.keys})
    if not free:
        raise ConfigError(f"The file has {len(file.keys)} keys, which is the limit.")
    return next((number for number in free if number > file.last_number), free[0])


@contextmanager
def _editing(path: Path) -> Iterator[_KeysFile]:
    """Give the file's contents to one editor at a time, and write them back if the block ends well.

    A file that is missing or empty starts with no keys, and one of an older version is written in the present one.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists() and path.stat().st_size:
            file = _parse(read_keys_file(path), path)
        else:
            # The new file may take the place of one that a server is using, so its numbers start somewhere else.
            file = _KeysFile(_VERSION, [], last_number=secrets.randbelow(MAX_CALLERS))
        yield file
        file.version = _VERSION
        write_file(path, msgspec.json.format(msgspec.json.encode(file)) + b"\n", sync=True, mode=0o600)
