"""The load. Requests arrive at random, each on a new connection, whether or not earlier ones were answered.

These clients share the machine with the server, so they speak bare HTTP, which costs them far less than a library.
"""

import asyncio
import json
import random
import time
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

HOST = "127.0.0.1"
MEAN_SECONDS = 8.0  # Of a request's speech.

_PLAYER_BUFFER_SECONDS = 0.1
_SHARE_WITH_NUMBERS = 1 / 3
_SENTENCES_A_BOOK = 800
_WORDS = "the a morning river train people music quiet window open slowly under bright city we you said today".split()


@dataclass(frozen=True)
class Target:
    """What a client needs to know about the server."""

    port: int
    key: str
    voices: list[str]
    format: str
    bytes_a_second: float  # Of audio in that format.
    patch_seconds: float


class Heard(NamedTuple):
    """How a request that succeeded sounded to its listener."""

    first_audio: float  # In seconds from when the request was due.
    stalled: bool
    seconds: float


Outcome = Heard | str
"""A failure is its status, "aborted" or "unfinished"."""


def send_requests(target: Target, seed: int, times: list[float], deadline: float) -> list[Outcome]:
    """Send a request at each of `times`, and return their outcomes in that order.

    The times and the deadline are on the monotonic clock, which processes share.
    """

    async def send() -> list[Outcome]:
        rng = random.Random(seed)
        tasks = []
        for due in times:
            await asyncio.sleep(due - time.monotonic())
            tasks.append(asyncio.create_task(_listen(target, _random_request(target, rng), due)))
        await asyncio.wait(tasks, timeout=deadline - time.monotonic())
        return [task.result() if task.done() else "unfinished" for task in tasks]

    return asyncio.run(send()) if times else []


def read_books(target: Target, count: int, deadline: float) -> None:
    """Start this many long texts at batch priority, and read them until they end or the deadline comes."""

    async def read() -> None:
        rng = random.Random(0)
        tasks = []
        for _ in range(count):
            text = "\n".join(_random_sentence(rng) for _ in range(_SENTENCES_A_BOOK))
            fields: dict[str, object] = {"target_text": text, "voice": target.voices[0], "priority": "batch"}
            tasks.append(asyncio.create_task(_listen(target, fields, time.monotonic())))
        await asyncio.wait(tasks, timeout=deadline - time.monotonic())

    if count:
        asyncio.run(read())


def _random_sentence(rng: random.Random) -> str:
    """Return a sentence, which may have numbers for the normalizer."""
    if rng.random() >= _SHARE_WITH_NUMBERS:
        return " ".join(rng.choices(_WORDS, k=20)) + "."
    order = rng.randint(100, 999)
    price = rng.randint(200, 9999) / 100
    day = rng.randint(1, 28)
    return f"Your order {order} costs ${price:.2f} and the {rng.choice(_WORDS)} arrives on March {day}."


def _random_request(target: Target, rng: random.Random) -> dict[str, object]:
    """Return the fields of a request. It has a limit on its length, since random weights never stop by themselves."""
    max_patches = round(rng.uniform(0.8, 1.2) * MEAN_SECONDS / target.patch_seconds)
    return {
        "target_text": _random_sentence(rng),
        "voice": rng.choice(target.voices),
        "max_generate_length": max_patches,
    }


async def _listen(target: Target, fields: dict[str, object], due: float) -> Outcome:
    """Send one request, and return how its answer sounded, or else its status or "aborted"."""
    body = json.dumps(fields | {"normalize": True, "cfg_value": 2.0, "response_format": target.format})
    headers = f"Host: {HOST}\r\nX-API-Key: {target.key}\r\nContent-Type: application/json\r\n"
    try:
        reader, writer = await asyncio.open_connection(HOST, target.port, limit=1 << 22)
        with closing(writer):
            writer.write(f"POST /generate HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            status = head.split()[1].decode()
            if status != "200":
                return status
            return await _play(reader, target.bytes_a_second, due)
    except (OSError, ValueError, asyncio.IncompleteReadError):
        return "aborted"


async def _play(reader: asyncio.StreamReader, bytes_a_second: float, due: float) -> Heard:
    """Read a chunked body as a player would, which stalls if a chunk comes after all before it have been played."""
    first_arrival = 0.0
    seconds = 0.0
    stalled = False
    while True:
        size = int(await reader.readline(), 16)
        if not size:
            return Heard(first_arrival - due, stalled, seconds)
        await reader.readexactly(size + len(b"\r\n"))
        now = time.monotonic()
        if not first_arrival:
            first_arrival = now
        if now > first_arrival + _PLAYER_BUFFER_SECONDS + seconds:
            stalled = True
        seconds += size / bytes_a_second
