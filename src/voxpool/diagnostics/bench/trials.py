"""Trying a number of listeners, and finding the largest number that is carried.

The listeners are the seconds of audio that are asked for each second, which is how many people hear speech at once.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import Pool
from typing import NamedTuple

import numpy as np

from voxpool.diagnostics.bench.clients import MEAN_SECONDS, Heard, Outcome, Target, read_books, send_requests
from voxpool.diagnostics.bench.server import Server

FIRST_AUDIO_MS = 250  # For 99% of the requests.

_MIN_REQUESTS = 4  # A trial with few listeners takes longer, in order to see this many.
_CLOSE_ENOUGH = 0.93
_FIRST_SEARCH_FACTOR = 1.15


@dataclass(frozen=True)
class Trial:
    """What happened under one load."""

    listeners: int
    requests: int
    failures: dict[str, int]  # Counted by their status, or as "aborted" or "unfinished".
    stalled: int
    first_audio_ms_p50: float | None
    first_audio_ms_p99: float | None
    heard: float  # The seconds of audio a second that the listeners got. A model that speaks briefly gives fewer.
    drawn: float  # The same for all that the workers made.
    cores: float

    @property
    def carried(self) -> bool:
        """True if no request failed or stalled, and nearly all started in time."""
        if self.failures or self.stalled:
            return False
        return (self.first_audio_ms_p99 or 0) < FIRST_AUDIO_MS


class _Effort(NamedTuple):
    """How hard the server worked over a time."""

    audio_rate: float  # In seconds of audio a second.
    cores: float


@dataclass(frozen=True)
class Trials:
    """Puts one server under one load after another."""

    server: Server
    target: Target
    clients: Pool  # It has a process to spare for the books.
    num_clients: int
    seconds: float  # So long is measured, after half as long to settle.
    books: int

    def full_rate(self) -> float:
        """Flood the server for half a trial's time, and return the seconds of audio a second that it then makes."""
        began = time.monotonic()
        end = began + self.seconds / 2
        count = 4 * sum(worker["step_rows"] for worker in self.server.workers())
        times = [began + (end - began) * index / count for index in range(count)]
        sending = self.clients.apply_async(send_requests, (self.target, 0, times, end))
        effort = self._watch((began + end) / 2, end)
        sending.get()
        self.server.wait_until_idle()
        return effort.audio_rate

    def run(self, listeners: int) -> Trial:
        """Put the server under this many listeners and the books, wait until it is idle, and return the result."""
        rng = random.Random(listeners)
        requests_a_second = listeners / MEAN_SECONDS
        count = max(_MIN_REQUESTS, round(requests_a_second * self.seconds))
        settling_seconds = self.seconds / 2
        start = time.monotonic() + settling_seconds
        end = start + count / requests_a_second
        # Given their number, the times of a Poisson process are uniform.
        times = [
            rng.uniform(start - settling_seconds, start) for _ in range(round(requests_a_second * settling_seconds))
        ]
        times += [rng.uniform(start, end) for _ in range(count)]
        times.sort()

        shares = [times[index :: self.num_clients] for index in range(self.num_clients)]
        arguments = [(self.target, rng.getrandbits(32), share, end + 1.5 * MEAN_SECONDS) for share in shares]
        reading = self.clients.apply_async(read_books, (self.target, self.books, end))
        sending = self.clients.starmap_async(send_requests, arguments, chunksize=1)
        effort = self._watch(start, end)
        measured: list[Outcome] = []
        for share, outcomes in zip(shares, sending.get(), strict=True):
            measured += [outcome for due, outcome in zip(share, outcomes, strict=True) if due >= start]
        reading.get()
        self.server.wait_until_idle()
        return _summarize(listeners, measured, end - start, effort)

    def _watch(self, start: float, end: float) -> _Effort:
        """Wait until `end`, and return how hard the server worked from `start` on."""
        time.sleep(max(0, start - time.monotonic()))
        before = self.server.totals()
        time.sleep(max(0, end - time.monotonic()))
        after = self.server.totals()
        elapsed = after.time - before.time
        audio_rate = (after.audio_seconds - before.audio_seconds) / elapsed
        return _Effort(audio_rate, cores=(after.cpu_seconds - before.cpu_seconds) / elapsed)


def _summarize(listeners: int, outcomes: list[Outcome], seconds: float, effort: _Effort) -> Trial:
    """Sum up the requests that were due within the `seconds` that were measured."""
    heard = [outcome for outcome in outcomes if isinstance(outcome, Heard)]
    waits = [1000 * each.first_audio for each in heard]
    return Trial(
        listeners=listeners,
        requests=len(outcomes),
        failures=dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
        stalled=len([each for each in heard if each.stalled]),
        first_audio_ms_p50=round(float(np.percentile(waits, 50)), 1) if waits else None,
        first_audio_ms_p99=round(float(np.percentile(waits, 99)), 1) if waits else None,
        heard=round(sum(each.seconds for each in heard) / seconds, 1),
        drawn=round(effort.audio_rate, 1),
        cores=round(effort.cores, 1),
    )


def find_most(guess: int, is_carried: Callable[[int], bool]) -> int:
    """Return the most listeners that are carried, to within 7%.

    The search moves from `guess` by growing factors until it has tried both too many and few enough, and then bisects.
    """
    carried = 0
    too_many = math.inf
    factor = _FIRST_SEARCH_FACTOR
    while too_many - carried > 1 and carried < _CLOSE_ENOUGH * too_many:
        if is_carried(guess):
            carried = guess
        else:
            too_many = guess
        if too_many == math.inf:
            guess = math.ceil(carried * factor)
        elif carried == 0:
            guess = max(1, int(too_many / factor))
        else:
            guess = (carried + int(too_many)) // 2
        factor = min(2, factor * factor)
    return carried
