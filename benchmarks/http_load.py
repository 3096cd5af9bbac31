"""Closed-loop load on POST /generate: one user's time to first audio, then many users as PCM and as MP3.

    python -m benchmarks.http_load MODEL_DIR [--users 256] [any flag of `voxpool serve`]

Each user sends one request after another: 20 words, 40 to 60 patches, guidance 2, one sequence. The users live in
processes of their own, and only audio that reaches them inside the window counts. One JSON line is printed a run.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.pool import Pool

import psutil

from benchmarks.load import WORDS
from voxpool.audio.codecs import Mp3Options

HOST = "127.0.0.1"
MP3_PADDING_SAMPLES = 1536  # the encoder's delay and closing silence in a stream, on average: not counted as audio


@dataclass(frozen=True)
class Run:
    port: int
    format: str
    sample_rate: int
    bytes_per_second: float
    start: float  # of the window, on the monotonic clock that all processes share
    end: float


@dataclass
class Tally:
    audio_seconds: float = 0.0
    first_audio_ms: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


async def user(run: Run, rng: random.Random, tally: Tally) -> None:
    """A minimal keep-alive HTTP client, so that the load generator's own cost stays out of the figures."""
    reader, writer = await asyncio.open_connection(HOST, run.port, limit=1 << 22)
    patches = rng.randint(2, 20)  # a short first request spreads the users out
    with closing(writer):
        while True:
            text = " ".join(rng.choices(WORDS, k=20)) + "."
            work = {"target_text": text, "max_generate_length": patches, "cfg_value": 2.0, "split": False}
            body = json.dumps({**work, "response_format": run.format})
            head = f"POST /generate HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
            sent, heard = time.monotonic(), False
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            if not (answer := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                raise RuntimeError(answer[:20] + await reader.read(300))
            while size := int(await reader.readline(), 16):
                await reader.readexactly(size + 2)
                now = time.monotonic()
                if not heard and sent >= run.start:
                    tally.first_audio_ms.append(1000 * (now - sent))
                heard = True
                if run.start <= now < run.end:
                    tally.audio_seconds += size / run.bytes_per_second
            await reader.readline()
            if run.format == "mp3" and run.start <= time.monotonic() < run.end:
                tally.audio_seconds -= MP3_PADDING_SAMPLES / run.sample_rate
            patches = rng.randint(40, 60)


def client_process(run: Run, user_ids: range) -> Tally:
    async def crowd() -> Tally:
        tally = Tally()
        users = [asyncio.create_task(user(run, random.Random(f"{run.format} {i}"), tally)) for i in user_ids]
        failed, _ = await asyncio.wait(users, timeout=run.end - time.monotonic())
        tally.errors = [repr(task.exception()) for task in failed]
        return tally

    return asyncio.run(crowd())


def cpu_seconds(server: psutil.Process) -> tuple[float, float]:
    """Of the serving process, without the workers: all of its threads, and its event loop's alone."""
    loop = min(server.threads(), key=lambda thread: thread.id != server.pid)
    return sum(server.cpu_times()[:2]), loop.user_time + loop.system_time


def measure(run: Run, users: int, clients: Pool, num_clients: int, server: psutil.Process) -> dict[str, object]:
    shares = [(run, range(first, users, num_clients)) for first in range(min(users, num_clients))]
    pending = clients.starmap_async(client_process, shares, chunksize=1)
    time.sleep(max(0, run.start - time.monotonic()))
    before = cpu_seconds(server)
    time.sleep(max(0, run.end - time.monotonic()))
    cpu, loop_cpu = (late - early for early, late in zip(before, cpu_seconds(server), strict=True))
    tallies = pending.get(30)
    window = run.end - run.start
    audio = sum(tally.audio_seconds for tally in tallies)
    first_audio = sorted(ms for tally in tallies for ms in tally.first_audio_ms)
    errors = [error for tally in tallies for error in tally.errors]
    return {
        "format": run.format,
        "users": users,
        "audio_s_per_s": round(audio / window, 1),
        "first_audio_ms_p50": round(statistics.median(first_audio), 1) if first_audio else None,
        "first_audio_ms_p95": round(first_audio[int(0.95 * len(first_audio))], 1) if first_audio else None,
        "requests": len(first_audio),
        "server_cores": round(cpu / window, 3),
        "event_loop_busy": round(loop_cpu / window, 3),
        "server_cpu_ms_per_audio_s": round(1000 * cpu / audio, 2) if audio else None,
        "failed_users": len(errors),
        **({"first_error": errors[0]} if errors else {}),
    }


@contextmanager
def running_server(flags: list[str]) -> Iterator[tuple[psutil.Process, int, dict]]:
    """Yields the process, its port and its /info. What it logged, but for the requests, is printed at the end."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as output:
        command = [sys.executable, "-m", "voxpool", "serve", "--host", HOST, "--port", str(port), *flags]
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            info = None
            while info is None:
                if server.poll() is not None:
                    raise SystemExit("The server did not start.")
                time.sleep(0.2)
                with suppress(OSError), get(f"http://{HOST}:{port}/info") as response:
                    info = json.load(response)
            yield psutil.Process(server.pid), port, info
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
            sys.stderr.writelines([line for line in log if " id=" not in line][-30:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--clients", type=int, default=4, help="processes that the users are spread over")
    parser.add_argument("--warm", type=float, default=4.0, help="seconds before the window; one user gets a quarter")
    parser.add_argument("--window", type=float, default=12.0, help="seconds measured; one user gets a third")
    args, serve_flags = parser.parse_known_args()
    flags = ["--model", args.model, "--max-num-seqs", str(args.users), *serve_flags]
    with multiprocessing.get_context("spawn").Pool(args.clients) as clients, running_server(flags) as running:
        server, port, info = running
        rate = info["model"]["sample_rate"]
        mp3_kbps = Mp3Options(**info["mp3"]).kbps_at(rate)
        for users, warm, window in ((1, args.warm / 4, args.window / 3), (args.users, args.warm, args.window)):
            for format, bytes_per_second in (("pcm", 2 * rate), ("mp3", 125 * mp3_kbps)):
                start = time.monotonic() + warm
                run = Run(port, format, rate, bytes_per_second, start, start + window)
                print(json.dumps(measure(run, users, clients, args.clients, server)), flush=True)


if __name__ == "__main__":
    main()
