"""Clients that crowd in, read slowly, stop reading or leave."""

import asyncio
import base64
import json
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.server.test_websocket import say
from tests.support.listening import SENTENCES, SPEECH
from tests.support.live_server import wait_until
from tests.support.playback import play

LONG_TEXT = " ".join(SENTENCES[:30])
SPOKEN = "generate_audio_seconds_total"


def post_raw(server, fields, *, hold_back=0):
    """Send a request to /generate on a socket with a small receive buffer, and read nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    body = json.dumps(fields).encode()
    headers = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(body), **server.headers}
    head = "POST /generate HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"{head}\r\n".encode() + body[: len(body) - hold_back])
    return connection


def assert_work_ends(server, spoken_before):
    wait_until(server.is_idle, 5)
    spoken = server.metric(SPOKEN)
    for _ in range(10):  # later sentences never start
        time.sleep(0.05)
        assert server.is_idle()
    assert server.metric(SPOKEN) == spoken < spoken_before + 15  # of about 100 s


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_work_ends_when_the_client_leaves(server, stream):
    spoken = server.metric(SPOKEN)
    with post_raw(server, {"target_text": LONG_TEXT, "stream": stream}):
        wait_until(lambda: not server.is_idle())
        time.sleep(0.2)
    assert_work_ends(server, spoken)


async def test_work_ends_when_a_websocket_client_vanishes(server):
    server.generate("Hello.", voice="default")  # so that the voice exists
    spoken = server.metric(SPOKEN)
    async with server.websocket() as connection:
        await say(connection, LONG_TEXT)
        await connection.recv()
        await asyncio.sleep(0.2)
        connection.transport.abort()
    assert_work_ends(server, spoken)


async def test_a_crowd_of_cloning_requests_is_served_or_told_to_retry(small_server):
    clip = (SPEECH / "woman.wav").read_bytes()

    async def clone(http, index):
        fresh = base64.b64encode(clip[:-2] + bytes([index, 0])).decode()
        return await http.post("/generate", json={"target_text": "Good morning.", "ref_audio_wav_base64": fresh})

    async with small_server.async_http() as http:
        responses = await asyncio.gather(*(clone(http, index) for index in range(40)))
    served = [response for response in responses if response.status_code == 200]
    refused = [response for response in responses if response.status_code == 429]
    assert len(served) >= 8 and len(refused) >= 10 and len(served) + len(refused) == 40
    assert all(len(play(response.content, "mp3")[0]) > 12000 for response in served)
    assert all(int(r.headers["Retry-After"]) > 0 and "max_queued_requests" in r.text for r in refused)
    wait_until(small_server.is_idle)


def test_a_client_that_reads_nothing_is_dropped_with_its_socket(small_server):
    process = psutil.Process(small_server.process.pid)
    spoken = small_server.metric(SPOKEN)
    with post_raw(small_server, {"target_text": LONG_TEXT, "response_format": "pcm", "sample_rate": 96000}) as reader:
        wait_until(lambda: not small_server.is_idle())
        wait_until(lambda: reader.getsockname() not in [connection.raddr for connection in process.net_connections()])
        assert_work_ends(small_server, spoken)
        with pytest.raises(ConnectionResetError):
            while reader.recv(1 << 16):
                pass


def test_a_client_that_never_finishes_its_body_is_dropped(small_server):
    with post_raw(small_server, {"target_text": "Hello."}, hold_back=1) as connection:
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408") and b"client_timeout" in answer


def test_a_reader_that_stops_pauses_its_own_speech(server):
    workers = [psutil.Process(worker["pid"]) for worker in server.workers()]

    def workers_rest():
        before = sum(worker.cpu_times().user for worker in workers)
        time.sleep(0.5)
        return sum(worker.cpu_times().user for worker in workers) - before < 0.03

    spoken = server.metric(SPOKEN)
    half_a_minute = {"target_text": " ".join(SENTENCES[:8]), "split": False, "seed": 0}
    with post_raw(server, {**half_a_minute, "response_format": "pcm", "sample_rate": 96000}) as reader:
        reader.recv(1)
        wait_until(workers_rest)
        assert not server.is_idle()
        assert server.metric(SPOKEN) - spoken < 5  # what the server's and the kernel's buffers hold
    wait_until(server.is_idle, 5)


async def test_slow_readers_hold_up_neither_fast_ones_nor_the_health_check(server):
    process = psutil.Process(server.process.pid)
    memory = process.memory_info().rss
    health_seconds = []

    async def trickle(http, readers):
        while True:
            for reader in readers:
                reader.recv(250)
            began = time.monotonic()
            (await http.get("/health")).raise_for_status()
            health_seconds.append(time.monotonic() - began)
            await asyncio.sleep(0.25)

    with ExitStack() as stack:
        slow = [stack.enter_context(post_raw(server, {"target_text": LONG_TEXT * 5})) for _ in range(32)]
        for reader in slow:
            reader.recv(1)
        async with server.async_http() as http:
            trickling = asyncio.create_task(trickle(http, slow))
            fast = await asyncio.gather(*(http.post("/generate", json={"target_text": "Good day."}) for _ in range(32)))
            assert not trickling.done()
            trickling.cancel()
        growth = process.memory_info().rss - memory
    print(f"slowest health check {max(health_seconds):.3f} s, memory growth {growth >> 20} MiB")
    assert all(len(play(response.content, "mp3")[0]) > 6000 for response in fast)
    assert max(health_seconds) < 1
    assert growth < 200 << 20
    wait_until(server.is_idle)
