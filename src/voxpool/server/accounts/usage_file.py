"""The usage file: an SQLite database with a record for each request, and each key's totals for each day.

Every function here blocks. A path may name a folder, in which each replica of a service has a file of its own.
"""

import socket
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import msgspec

from voxpool.errors import ConfigError

_VERSION = 1
_BUSY_SECONDS = 5.0
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS requests (
    id TEXT PRIMARY KEY, request_id TEXT NOT NULL, started REAL NOT NULL, key TEXT NOT NULL, key_id TEXT NOT NULL,
    route TEXT NOT NULL, voice TEXT, characters INTEGER NOT NULL, audio_seconds REAL NOT NULL, outcome TEXT NOT NULL,
    writer TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS days (
    day TEXT, key TEXT, key_id TEXT, writer TEXT, first_started REAL NOT NULL,
    requests INTEGER NOT NULL, characters INTEGER NOT NULL, audio_seconds REAL NOT NULL,
    PRIMARY KEY (day, key, key_id, writer)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS add_request AFTER INSERT ON requests BEGIN
    INSERT INTO days VALUES (
        date(new.started, 'unixepoch'), new.key, new.key_id, new.writer, new.started,
        1, new.characters, new.audio_seconds
    ) ON CONFLICT (day, key, key_id, writer) DO UPDATE SET
        requests = requests + 1,
        characters = characters + new.characters,
        audio_seconds = audio_seconds + new.audio_seconds;
END;
CREATE TRIGGER IF NOT EXISTS update_request AFTER UPDATE ON requests BEGIN
    UPDATE days SET
        characters = characters + new.characters - old.characters,
        audio_seconds = audio_seconds + new.audio_seconds - old.audio_seconds
    WHERE (day, key, key_id, writer) = (date(new.started, 'unixepoch'), new.key, new.key_id, new.writer);
END;
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class UsageRecord(msgspec.Struct, array_like=True, gc=False):
    """A row of the table `requests`: what one request, or one utterance on a WebSocket, was sent. It has no text."""

    id: str  # The server's own id.
    request_id: str  # The client's X-Request-Id, or the server's id.
    started: float  # Unix time.
    key: str
    key_id: str
    route: str
    voice: str | None = None
    characters: int = 0
    audio_seconds: float = 0.0
    outcome: str = "open"  # It becomes ok, cancelled, refused or failed, unless the server is killed first.


class KeyUsage(msgspec.Struct):
    """One key's totals over some days."""

    key: str
    requests: int = 0
    characters: int = 0
    audio_seconds: float = 0.0


# The records come as one JSON array. Binding them row by row would take the GIL from the event loop for each row.
_COLUMNS = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(UsageRecord.__struct_fields__)))
_UPSERT = f"""
INSERT INTO requests SELECT {_COLUMNS}, :writer FROM json_each(:records) WHERE true
ON CONFLICT (id) DO UPDATE SET
    characters = excluded.characters, audio_seconds = excluded.audio_seconds, outcome = excluded.outcome
"""


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open this server's usage file, or make it. In a folder, that is the file named after this machine.

    A new path with no extension is taken for a folder. Any one thread at a time may use the connection.
    """
    with _explaining_errors(path):
        is_shared = path.is_dir() or not (path.suffix or path.exists())
    if is_shared:
        path = path / f"{socket.gethostname()}.db"
    with _explaining_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(path, _BUSY_SECONDS, check_same_thread=False)
        try:
            if not _has_tables(database):
                database.executescript(_SCHEMA)
            # With a write-ahead log no reader holds a writer up, but readers on other machines cannot follow one.
            database.execute(f"PRAGMA journal_mode = {'DELETE' if is_shared else 'WAL'}")
            database.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            database.close()
            raise
    return database


def write_records(database: sqlite3.Connection, writer: str, batches: Sequence[bytes]) -> None:
    """Add records, or bring them up to date, all or none. Each batch is a list of `UsageRecord` as JSON."""
    with database:
        for batch in batches:
            database.execute(_UPSERT, {"writer": writer, "records": batch.decode()})


def read_usage(
    path: Path, since: date | None = None, until: date | None = None, account: str | None = None
) -> list[KeyUsage]:
    """Return each key's totals from the day `since` to the day `until`, both included, in UTC. `account` picks one.

    Where several keys have had one name, the latest goes by the name, and each earlier one by its account.
    """
    query = """
        SELECT key, key || '+' || key_id, min(first_started), day BETWEEN ? AND ? AS is_wanted,
            sum(requests), sum(characters), sum(audio_seconds)
        FROM days GROUP BY key, key_id, is_wanted
    """
    rows = list(_query_all(path, query, [str(since or date.min), str(until or date.max)]))
    if account is not None:
        rows = [row for row in rows if row[1] == account]
    latest_accounts = {row[0]: row[1] for row in sorted(rows, key=lambda row: row[2])}
    totals: dict[str, KeyUsage] = {}
    for name, owner, _, is_wanted, requests, characters, audio_seconds in rows:
        if is_wanted:
            label = name if latest_accounts[name] == owner else owner
            total = totals.setdefault(label, KeyUsage(label))
            total.requests += requests
            total.characters += characters
            total.audio_seconds = round(total.audio_seconds + audio_seconds, 6)
    return [totals[label] for label in sorted(totals)]


def read_characters(path: Path, since: date) -> list[tuple[str, str, int]]:
    """Return the characters from the day `since` on, as rows of an account, a writer and a count."""
    query = "SELECT key || '+' || key_id, writer, sum(characters) FROM days WHERE day >= ? GROUP BY 1, 2"
    return list(_query_all(path, query, [str(since)]))


def _query_all(path: Path, query: str, parameters: list[str]) -> Iterator[Any]:
    """Give the rows that a query finds in the usage file, or in every file of a folder.

    A file that is missing or cannot be used raises a `ConfigError`.
    """
    with _explaining_errors(path):
        if not path.exists():
            raise ConfigError(f"There is no usage file {path}. A server with --keys-file or --usage-db writes one.")
        files = sorted(path.glob("*.db")) if path.is_dir() else [path]
    for file in files:
        with _explaining_errors(file), closing(sqlite3.connect(file, _BUSY_SECONDS)) as database:
            if _has_tables(database):
                yield from database.execute(query, parameters).fetchall()


def _has_tables(database: sqlite3.Connection) -> bool:
    """True for a usage file, and false for an empty database. Any other is refused."""
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    version, num_tables = database.execute(query).fetchone()
    if version == 0 and num_tables:
        raise sqlite3.DatabaseError("it is another program's database")
    if version not in (0, _VERSION):
        raise sqlite3.DatabaseError(f"it has format version {version}, and this voxpool reads {_VERSION}")
    return bool(version)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turn a failure of SQLite or of the disk into a `ConfigError` that names the file."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise ConfigError(f"The usage file {path} (--usage-db) cannot be used: {error}.") from error
