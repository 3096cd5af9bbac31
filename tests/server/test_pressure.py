"""Clients that crowd in, read slowly, stop reading or leave."""

import asyncio
import base64
import json
import socket
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from tests.server.test_websocket import receive_until, say, send
from tests.support.fake import SERVE_FAKE
from tests.support.listening import SENTENCES, SPEECH
from tests.support.live_server import clip_base64, serving, wait_until
from tests.support.playback import play
from tests.support.processes import PATIENCE

LONG_TEXT = " ".join(SENTENCES[:30])
SPOKEN = "generate_audio_seconds_total"


def post_raw(server, fields, *, hold_back=0, headers=None):
    """Send a request to /generate on a socket with a small receive buffer, and read nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.port))
    body = json.dumps(fields).encode()
    headers = {"Host": "localhost", "Content-Length": len(body), **(headers or server.headers)}
    headers["Content-Type"] = "application/json"
    head = "POST /generate HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"{head}\r\n".encode() + body[: len(body) - hold_back])
    return connection


def leave_mid_speech(server, route, leave):
    """The server gives the request up while the workers stand still, so it did not just run to its end."""
    wait_until(lambda: not server.is_idle())
    with server.workers_frozen():
        leave()
        wait_until(lambda: not server.inflight(route))
        spoken = server.metric(SPOKEN)
    assert_work_ends(server, spoken)


def assert_work_ends(server, spoken):
    """Nothing more is spoken or started, by the time that another request has been through the same worker."""
    wait_until(server.is_idle)
    marker = server.generate("Hello.", max_generate_length=2, response_format="pcm").content
    assert server.metric(SPOKEN) == pytest.approx(spoken + len(marker) / 48000)
    wait_until(server.is_idle)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_work_ends_when_the_client_leaves(small_server, stream):
    spoken = small_server.metric(SPOKEN)
    with post_raw(small_server, {"target_text": LONG_TEXT, "stream": stream}) as connection:
        wait_until(lambda: small_server.metric(SPOKEN) > spoken)
        leave_mid_speech(small_server, "/generate", connection.close)


async def test_work_ends_when_a_websocket_client_vanishes(small_server):
    async with small_server.websocket() as connection:
        await send(connection, "session.config", ref_audio=clip_base64("man"))
        await say(connection, LONG_TEXT)
        await receive_until(connection, "audio.start")
        vanish = partial(asyncio.get_running_loop().call_soon_threadsafe, connection.transport.abort)
        await asyncio.to_thread(leave_mid_speech, small_server, "/v1/audio/speech/stream", vanish)


async def test_a_crowd_of_cloning_requests_is_served_or_told_to_retry(small_server):
    clip = (SPEECH / "woman.wav").read_bytes()

    async def clone(http, index):
        fresh = base64.b64encode(clip[:-2] + bytes([index, 0])).decode()
        body = {"target_text": "Good morning.", "ref_audio_wav_base64": fresh, "seed": 1}
        return await http.post("/generate", json=body)

    async with small_server.async_http() as http:
        with small_server.workers_frozen():  # nobody leaves the queue before it has overflowed
            crowd = [asyncio.create_task(clone(http, index)) for index in range(40)]
            await asyncio.to_thread(wait_until, lambda: sum(client.done() for client in crowd) >= 10)
        responses = await asyncio.gather(*crowd)
    served = [response for response in responses if response.status_code == 200]
    refused = [response for response in responses if response.status_code == 429]
    assert len(served) >= 8 and len(refused) >= 10 and len(served) + len(refused) == 40
    assert all(len(play(response.content, "mp3")[0]) > 12000 for response in served)
    assert all(int(r.headers["Retry-After"]) > 0 and "max_queued_requests" in r.text for r in refused)
    wait_until(small_server.is_idle)


def test_saturation_counts_each_live_text_once_and_no_batch_work(small_server):
    def saturation():
        return small_server.metric("worker_saturation")

    wait_until(small_server.is_idle)
    with small_server.workers_frozen(), ExitStack() as clients:
        for priority in ("batch", "live", "live"):
            clients.enter_context(post_raw(small_server, {"target_text": LONG_TEXT, "priority": priority}))
        wait_until(lambda: small_server.inflight("/generate") == 3)
        wait_until(lambda: saturation() == 2 / min(4, small_server.workers()[0]["max_listeners"] or 4))
    wait_until(lambda: saturation() == 0)


def test_a_client_that_reads_nothing_is_dropped_with_its_socket(tmp_path):
    body = {"target_text": LONG_TEXT, "response_format": "pcm", "sample_rate": 96000}
    with serving(tmp_path, "--client-timeout", 3, command=SERVE_FAKE) as server, post_raw(server, body) as reader:
        process = psutil.Process(server.process.pid)
        wait_until(lambda: server.metric(SPOKEN) > 0, interval=0.2)
        wait_until(lambda: reader.getsockname() not in [each.raddr for each in process.net_connections()], interval=0.2)
        wait_until(lambda: not server.inflight("/generate"))
        assert server.metric(SPOKEN) < 15  # of about 100 s
        with pytest.raises(ConnectionResetError):
            while reader.recv(1 << 16):
                pass


def test_a_client_that_never_finishes_its_body_is_dropped(impatient_fake):
    with post_raw(impatient_fake, {"target_text": "Hello."}, hold_back=1) as connection:
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408") and b"client_timeout" in answer


@pytest.mark.thorough
def test_a_reader_that_stops_pauses_its_own_speech(small_server):
    def patches_besides_a_marker():
        """The patches that the worker draws while it speaks a request of four."""
        before = small_server.metric("worker_patches_total")
        small_server.generate("Good morning to you.", max_generate_length=4).raise_for_status()
        return small_server.metric("worker_patches_total") - before - 4

    spoken = small_server.metric(SPOKEN)
    half_a_minute = {"target_text": " ".join(SENTENCES[:8]), "split": False, "seed": 0}
    with post_raw(small_server, {**half_a_minute, "response_format": "pcm", "sample_rate": 96000}) as reader:
        reader.recv(1)
        markers = []
        wait_until(lambda: markers.append(patches_besides_a_marker()) or markers[-2:] == [0, 0])
        assert not small_server.is_idle()
        assert small_server.metric(SPOKEN) - spoken - 0.32 * len(markers) < 5  # The buffers on the way hold this much.
    wait_until(small_server.is_idle)


async def test_slow_readers_hold_up_neither_fast_ones_nor_the_health_check(fake_process):
    process = psutil.Process(fake_process.process.pid)
    memory = process.memory_info().rss
    endless = {"target_text": '<break time="60s"/>' * 20 + LONG_TEXT, "max_generate_length": 15_010}
    with ExitStack() as stack:
        slow = [stack.enter_context(post_raw(fake_process, endless)) for _ in range(16)]
        for reader in slow:
            reader.recv(1)
        async with fake_process.async_http() as http:
            fast = await asyncio.gather(*(http.post("/generate", json={"target_text": "Good day."}) for _ in range(8)))
        assert fake_process.http.get("/health").is_success
        assert fake_process.inflight("/generate") >= len(slow), "all that was answered before any slow reader was done"
        growth = process.memory_info().rss - memory
    assert all(len(play(response.content, "mp3")[0]) > 6000 for response in fast)
    assert growth < 100 << 20
    wait_until(fake_process.is_idle)
