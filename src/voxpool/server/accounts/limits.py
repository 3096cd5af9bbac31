"""The limits of named keys: requests a minute, characters a month and idle WebSockets.

Each front end counts in its own column of the shared counters, and a limit is held against the sum of the columns.
A front end always adds before it looks, so two of them can never both take the last of an allowance.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, timedelta, timezone

from voxpool.errors import ConfigError, OverloadedError
from voxpool.pool.backend import Backend
from voxpool.server.accounts.keyring import Keyring
from voxpool.server.accounts.keys import Key
from voxpool.server.accounts.usage import UsageRecorder
from voxpool.server.accounts.usage_file import read_characters
from voxpool.server.failures import QuotaError, RateLimitError

logger = logging.getLogger("voxpool")

_MINUTE = 60.0
_TICK_SECONDS = 1.0
_REREAD_SECONDS = 10.0


def utc_now() -> datetime:
    """Return the time by which months are counted."""
    return datetime.now(timezone.utc)


class Limits:
    """Holds named keys to their limits. Checking one takes a few additions, and never waits.

    A month's characters are what this run of the server has counted, plus what the usage file has from other runs:
    earlier ones, and those of other replicas.
    """

    def __init__(self, backend: Backend, keys: Keyring, usage: UsageRecorder, run_id: str) -> None:
        self._counters = backend.counters
        self._column = backend.index
        self._keys = keys
        self._usage = usage
        self._run_id = run_id
        self._request_expiries: defaultdict[int, deque[float]] = defaultdict(deque)  # By the key's number.
        self._month = _this_month()
        self._own_characters: Counter[tuple[int, str]] = Counter()  # This column's, by number and account.
        self._other_runs_characters: Counter[str] = Counter()  # By account.
        self._reserved: Counter[str] = Counter()  # What open requests have taken from this month, by their record's id.

    async def load(self) -> None:
        """Read this month's characters of other runs, and take over those of a front end that this one replaces."""
        rows = await self._read_other_runs()
        self._counters.characters.clear_router(self._column)
        keys = {key.account: key for key in self._keys.named}
        for account, writer, characters in rows:
            if writer == self._usage.writer and account in keys:
                self._add_characters(keys[account].number, account, characters)

    async def keep_current(self) -> None:
        """Follow the calendar, the keys file and other replicas' usage, for as long as the task runs."""
        last_read = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._forget_outdated_characters()
            if time.monotonic() - last_read > _REREAD_SECONDS:
                last_read = time.monotonic()
                try:
                    await self._read_other_runs()
                except ConfigError as error:
                    logger.warning("%s Monthly limits go by what was last read.", error)

    def count_request(self, key: Key) -> None:
        """Count a request for the next minute, if the key has such a limit, or raise a `RateLimitError`.

        One that is refused here does not count.
        """
        if key.requests_per_minute is None:
            return
        loop = asyncio.get_running_loop()
        requests = self._counters.requests
        expiries = self._request_expiries[key.number]
        requests.add(key.number, self._column, 1)
        if requests.held(key.number) > key.requests_per_minute:
            requests.add(key.number, self._column, -1)
            # Another front end may have an older request, so this can be later than needed, but it is never too soon.
            wait = expiries[0] - loop.time() if expiries else _MINUTE
            message = f"This key is at its limit of {key.requests_per_minute} requests a minute (requests_per_minute)."
            raise RateLimitError(message, max(1, math.ceil(wait)))
        expiries.append(loop.time() + _MINUTE)
        loop.call_later(_MINUTE, self._expire_request, key.number)

    def reserve_characters(self, key: Key, record_id: str, count: int) -> None:
        """Count text that is about to be spoken, or raise a `QuotaError` if the month has no room for all of it."""
        if self._month != _this_month():
            self._forget_outdated_characters()
        self._add_characters(key.number, key.account, count)
        self._reserved[record_id] += count
        limit = key.characters_per_month
        if limit is None:
            return
        used = self._other_runs_characters[key.account] + self._counters.characters.held(key.number)
        if used > limit:
            self._add_characters(key.number, key.account, -count)
            self._reserved[record_id] -= count
            left = max(0, limit - used + count)
            message = f"This key has {left} of its {limit} characters a month left (characters_per_month)."
            raise QuotaError(message, _seconds_to_next_month())

    def release_characters(self, key: Key, record_id: str, unspoken: int) -> None:
        """End a request's reservation. What it did not speak is given back, as far as it was taken from this month."""
        held = self._own_characters[key.number, key.account]  # It is 0 if the number has passed to another key.
        self._add_characters(key.number, key.account, -min(unspoken, self._reserved.pop(record_id, 0), held))

    @contextmanager
    def open_socket(self, key: Key, max_idle: int) -> Iterator[None]:
        """Count an open WebSocket, or refuse it if the key would have too many more of them than streams of speech."""
        sockets = self._counters.sockets
        sockets.add(key.number, self._column, 1)
        try:
            if sockets.held(key.number) - self._counters.streams.held(key.number) > max_idle:
                raise OverloadedError(f"This key is at its limit of {max_idle} idle WebSockets (max_idle_sockets).")
            yield
        finally:
            sockets.add(key.number, self._column, -1)

    def _expire_request(self, number: int) -> None:
        """Stop counting a key's oldest request."""
        self._request_expiries[number].popleft()
        self._counters.requests.add(number, self._column, -1)

    def _add_characters(self, number: int, account: str, count: int) -> None:
        """Add to a key's characters in this front end's column. A negative count gives them back."""
        self._own_characters[number, account] += count
        self._counters.characters.add(number, self._column, count)

    def _forget_outdated_characters(self) -> None:
        """Drop the counts of a month that is over, and those under a number that has passed to another key."""
        is_new_month = self._month != _this_month()
        if is_new_month:
            self._month = _this_month()
            self._other_runs_characters = Counter()
            self._reserved.clear()
        accounts = {key.number: key.account for key in self._keys.named}
        for (number, account), count in list(self._own_characters.items()):
            if is_new_month or accounts.get(number, account) != account:
                self._counters.characters.add(number, self._column, -count)
                del self._own_characters[number, account]

    async def _read_other_runs(self) -> list[tuple[str, str, int]]:
        """Take the other runs' characters from the usage file, and return all of this month's rows."""
        month = self._month
        rows = await asyncio.to_thread(read_characters, self._usage.path, month)
        if month != self._month:  # A request has begun the next one meanwhile.
            return []
        self._other_runs_characters = Counter()
        for account, writer, characters in rows:
            if not writer.startswith(self._run_id):
                self._other_runs_characters[account] += characters
        return rows


def _this_month() -> date:
    """Return the first day of the current month."""
    return utc_now().date().replace(day=1)


def _seconds_to_next_month() -> int:
    """Return how long it is until the counts of a new month are in force, which in other front ends takes a tick."""
    now = utc_now() - timedelta(seconds=_TICK_SECONDS)
    next_month = (now.replace(day=1) + timedelta(days=32)).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return math.ceil((next_month - now).total_seconds())
