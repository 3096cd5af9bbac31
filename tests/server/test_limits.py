"""What one client can cost the others: each input is past a limit, or was once far too dear."""

import base64
import functools
import json
import os
import re
import resource
import select
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import httpx
import psutil
import pytest
import websockets

from tests.server.test_websocket import receive_until, say, send
from tests.support.fake import SERVE_FAKE, serving_fake
from tests.support.listening import SENTENCES, SPEECH
from tests.support.live_server import isolated_environment, serving, wait_until
from tests.support.processes import PATIENCE
from voxpool.checkpoint.files import DEMO

MIB = 1 << 20
SHORT = {"target_text": "Hello.", "max_generate_length": 3}
JSON = {"Content-Type": "application/json"}
ACCENTS = "a" + "\u0301\u0316" * 15_000
UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + "A" * 22 + "=="
)


@contextmanager
def limited(server, kind, value):
    before = resource.prlimit(server.process.pid, kind)
    resource.prlimit(server.process.pid, kind, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, kind, before)


@functools.cache
def unit_of_work():
    """The CPU time of a fixed sum here, so that bounds on CPU time follow the machine's speed."""
    began = time.thread_time()
    sum(number * number for number in range(2_000_000))
    return time.thread_time() - began


@contextmanager
def cheap(server, mib=30, work=20):
    """Bounds on the front end's peak memory, and on its CPU time in units of work, several times what is needed."""
    process = psutil.Process(server.process.pid)

    def memory(field):
        with open(f"/proc/{process.pid}/status") as status:
            return int(re.search(rf"{field}:\s+(\d+)", status.read())[1]) << 10

    with open(f"/proc/{process.pid}/clear_refs", "w") as file:
        file.write("5")  # starts the peak afresh
    resident, seconds = memory("VmHWM"), process.cpu_times().user
    # The kernel's cap also counts what is reserved and never touched, such as new threads' stacks.
    with limited(server, resource.RLIMIT_DATA, memory("VmData") + (mib + 100) * MIB):
        yield
    assert memory("VmHWM") - resident < mib * MIB
    assert process.cpu_times().user - seconds < work * unit_of_work()
    assert server.http.get("/health").is_success


def connect(server, head=""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(head.encode())
    return connection


def begin_post(server, length, route="/generate"):
    headers = "".join(f"{name}: {value}\r\n" for name, value in (server.headers | JSON).items())
    return connect(server, f"POST {route} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {length}\r\n\r\n")


def open_socket(server):
    """A WebSocket that answers nothing."""
    connection = connect(server, f"GET /v1/audio/speech/stream HTTP/1.1\r\nHost: a\r\n{UPGRADE}\r\n\r\n")
    assert connection.recv(1000).startswith(b"HTTP/1.1 101")
    return connection


def frame_head(length, is_last=True):
    """Of a WebSocket's text message, or of its first part, with a mask of zeros."""
    return (b"\x81" if is_last else b"\x01") + b"\xff" + length.to_bytes(8, "big") + bytes(4)


def holds_unfinished_message(connection, length):
    """Send the start of a message and a ping. The pong says that the server has read it all, and kept it."""
    with suppress(ConnectionError):
        connection.sendall(frame_head(length, is_last=False) + b" " * length + b"\x89\x80" + bytes(4))
        return connection.recv(1) == b"\x8a"
    return False


def answer_of(connection):
    (response := HTTPResponse(connection)).begin()
    return response.status, response.read().decode(errors="replace")


async def test_a_websockets_audio_stays_seconds_ahead_of_its_reader_who_hears_all_of_it(small_fake):
    def sent():
        return small_fake.metric("generate_audio_seconds_total") - before

    before = small_fake.metric("generate_audio_seconds_total")
    async with small_fake.websocket() as connection:
        await send(connection, "session.config", response_format="mulaw")  # of which the buffers hold many minutes
        await say(connection, '<break time="60s"/>Hello.<break time="60s"/>')
        heard = 0
        while isinstance(message := await connection.recv(), bytes) or "session.done" not in message:
            heard += len(message) / 8000 * isinstance(message, bytes)
            if 30 < heard < 32:
                assert sent() < heard + 25, "a ping or its pong would wait behind all of that"
    assert heard > 120


@pytest.mark.thorough
def test_a_websocket_client_that_answers_nothing_is_dropped(impatient_fake):
    with open_socket(impatient_fake) as connection, suppress(ConnectionResetError):
        while connection.recv(1000):
            pass
    wait_until(lambda: not impatient_fake.inflight("/v1/audio/speech/stream"))


@pytest.mark.parametrize(
    "fields",
    [
        *({name: ACCENTS} for name in ("voice", "lora_name", "language", "instructions", "response_format")),
        {"lexicon": {ACCENTS: "a"}},
        {"speakers": {ACCENTS: "nova"}},
        {"speakers": {"HOST": ACCENTS}},
        {"target_text": f'<voice name="{ACCENTS[:19_000]}">Hello.</voice>'},
    ],
    ids=lambda fields: str(fields)[2:22].encode("ascii", "ignore").decode(),
)
def test_a_long_string_is_refused_before_any_work_on_it(fake_process, fields):
    with cheap(fake_process, work=3):
        assert fake_process.http.post("/generate", json=SHORT | fields).status_code in (400, 422)


def test_a_text_of_nothing_but_accents_is_cheap_to_read(fake_process):
    fake_process.http.post("/generate", json=SHORT | {"normalize": True}).raise_for_status()
    with cheap(fake_process):  # it would take 9 s
        assert fake_process.http.post(
            "/generate", json=SHORT | {"target_text": ACCENTS + ACCENTS[1:] * 2, "normalize": True}
        ).is_success


def test_a_long_name_in_a_form_or_an_address_is_refused_before_any_work_on_it(fake_process):
    with cheap(fake_process):
        assert fake_process.http.post("/v1/audio/voices", data={"name": ACCENTS, "prompt": "a man"}).status_code == 400
        assert fake_process.http.delete(f"/v1/audio/voices/{ACCENTS[:9000]}").status_code == 404


@pytest.mark.parametrize("route", ["/generate", "/encode_latents", "/v1/audio/speech/stream"])
def test_clips_wait_in_a_bounded_queue_and_leave_it_with_their_clients(small_server, route):
    clip, sent = (SPEECH / "woman.wav").read_bytes(), []
    with small_server.workers_frozen():
        with ExitStack() as clients:
            for index in range(13):  # 12 may wait
                fresh = base64.b64encode(clip[:-2] + bytes([index, 7])).decode()
                if route.endswith("stream"):
                    message = json.dumps({"type": "session.config", "ref_audio": fresh}).encode()
                    sent.append(clients.enter_context(open_socket(small_server)))
                    sent[-1].sendall(frame_head(len(message)) + message)
                else:
                    field = "ref_audio_wav_base64" if route == "/generate" else "wav_base64"
                    body = json.dumps(SHORT | {field: fresh}).encode()
                    sent.append(clients.enter_context(begin_post(small_server, len(body), route)))
                    sent[-1].sendall(body)
            wait_until(lambda: any(b"max_queued" in each.recv(1000) for each in select.select(sent, [], [], 0)[0]))
        wait_until(lambda: not small_server.inflight(route))
        assert small_server.http.post("/encode_latents", json={"wav_base64": ""}).status_code == 400
    assert small_server.metric("exceptions_total") == 0


@pytest.mark.parametrize("opening", ["GET /", "GET / HTTP/1.1\r\nX: "], ids=["address", "header"])
def test_a_huge_head_is_refused_without_a_key(fake_process, opening):
    with cheap(fake_process), connect(fake_process, opening + "a" * 70_000) as connection:
        status, text = answer_of(connection)
        assert status == 431 and "65536 bytes" in text
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 64 * MIB)


def test_a_head_that_never_ends_is_dropped_also_after_another_request(impatient_fake):
    with connect(impatient_fake) as silent, connect(impatient_fake, "GET /health HTTP/1.1\r\n\r\n") as stalled:
        assert answer_of(stalled)[0] == 200
        stalled.sendall(b"GET /health HTTP/1.1\r\nHost")
        for status, text in map(answer_of, (silent, stalled)):
            assert status == 408 and "client_timeout" in text


def test_pipelined_requests_are_answered_but_a_flood_of_them_is_dropped(fake_process):
    request = "GET /health HTTP/1.1\r\n\r\n"
    with connect(fake_process, request * 19 + request.replace("\n\r", "\nConnection: close\r\n\r")) as connection:
        assert connection.makefile("rb").read().count(b"200 OK") == 20
    with cheap(fake_process), connect(fake_process) as connection, pytest.raises(ConnectionError):
        connection.sendall(request.encode() * 2_000_000)


@pytest.mark.parametrize("cut", [0, 10, -9], ids=["whole", "in the head", "in the body"])
def test_a_request_that_asks_for_http2_keeps_its_body(small_fake, cut):
    body = json.dumps(SHORT | {"response_format": "pcm"})
    head = "POST /generate HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    request = (
        f"{head}HTTP2-Settings: AAMA\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with connect(small_fake) as connection:
        for _ in range(2):
            connection.sendall(request[:cut].encode())
            small_fake.http.get("/health")  # by when that has been read
            connection.sendall(request[cut:].encode())
            assert answer_of(connection)[0] == 200


@pytest.mark.parametrize(
    ("filling", "encoding"),
    [("[],", "utf-8"), ('"\\\\",', "utf-8"), ("9" * 4000 + ",", "utf-8"), ("[],", "utf-16")],
    ids=["lists", "strings", "numbers", "utf-16"],
)
def test_megabytes_of_structure_in_an_ignored_field_are_refused_cheaply(fake_process, filling, encoding):
    body = f'{{"target_text": "∢", "ignored": [{filling * (15 * MIB // len(filling))}0]}}'.encode(encoding)
    with cheap(fake_process):
        answer = fake_process.http.post("/generate", content=body, headers=JSON)
    assert answer.status_code == 400 and "100000 bytes outside strings" in answer.text


async def test_the_same_in_a_websocket_message_closes_it(fake_process):
    with cheap(fake_process, mib=200):
        async with fake_process.websocket() as connection:
            await connection.send(f'{{"type": "input.done", "ignored": [{"[]," * 10 * MIB}0]}}')
            with pytest.raises(websockets.ConnectionClosedError, match=r"1008.*outside strings"):
                await connection.recv()


def test_punctuation_inside_strings_is_not_structure(fake):
    assert fake.http.post("/generate", json=SHORT | {"ignored": '[],"\\' * 100_000}).is_success


def test_a_large_body_is_read_as_a_small_one_is(fake):
    def answers(filling):
        body = json.dumps(SHORT | {"target_text": "Grüß dich.", "seed": 1, "ignored": [float("nan"), filling]}).encode()
        bodies = body, b"\xef\xbb\xbf" + body, body[:-1], body.replace(b"dich", rb"\ud800")
        return [fake.http.post("/generate", content=each, headers=JSON) for each in bodies]

    small, large = answers(""), answers("a" * MIB)
    assert [each.status_code for each in small] == [each.status_code for each in large] == [200, 200, 422, 422]
    assert len(small[0].content) == len(large[0].content)
    assert "Expecting ',' delimiter" in small[2].text and "EOF while parsing an object" in large[2].text


def test_unfinished_bodies_and_messages_share_one_bound_which_plain_speech_passes(small_server):
    def upload():
        return small_server.http.post("/generate", json=SHORT | {"ignored": "a" * 1_000_000})

    with cheap(small_server), ExitStack() as clients:
        held = [holds_unfinished_message(clients.enter_context(open_socket(small_server)), MIB - 1) for _ in range(20)]
        assert held == [True] * 8 + [False] * 12
        assert "8388608 bytes (max_total_body_bytes)" in upload().text
        with begin_post(small_server, MIB) as refused:
            refused.sendall(b" " * (MIB - 1))
            assert answer_of(refused)[0] == 429
        assert small_server.http.post("/generate", json=SHORT).is_success
    wait_until(lambda: upload().is_success)


async def test_a_websocket_does_not_keep_the_clips_of_its_configs(server):
    clip = base64.b64encode((SPEECH / "woman.wav").read_bytes() + bytes(6 * MIB)).decode()
    async with server.websocket() as connection:
        await send(connection, "session.config", ref_audio=clip, max_generate_length=2)
        await say(connection, "Hello.")
        await receive_until(connection, "session.done")
        with cheap(server, mib=100, work=100), server.workers_frozen():  # keeping them takes 280 MiB
            for _ in range(20):
                await send(connection, "session.config", ref_audio=clip, max_generate_length=2)
                await say(connection, "Hello.")
            await send(connection, "input.cancel")
            assert (await receive_until(connection, "session.done"))[-1]["cancelled"]


@pytest.mark.parametrize("minutes", [31, 5000])
def test_hours_of_pauses_are_refused_at_once(fake_process, minutes):
    fields = {"target_text": 'a<break time="60s"/>' * minutes}
    with cheap(fake_process):
        answer = fake_process.http.post("/generate", json=fields | {"stream": False, "response_format": "wav"})
    assert answer.status_code == 400 and "1800 s (max_pause_seconds)" in answer.text


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A server that these tests may starve, with a copy of the model."""
    folder = tmp_path_factory.mktemp("fragile")
    model = shutil.copytree(DEMO, folder / "model")
    with serving(folder, "--model", model, "--devices", "cpu", "--inference-timesteps", 2) as server:
        yield server


def kill_worker(server):
    [worker] = server.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: server.workers()[0]["pid"] != worker["pid"])


async def test_speech_past_the_limit_is_refused_at_once_or_else_when_it_gets_there(tmp_path):
    with serving_fake(tmp_path, max_speech_seconds=20) as server:
        assert "20 s (max_speech_seconds)" in server.generate(" ".join(SENTENCES[:3]), speed=0.25).text
        assert server.backend.requests == []
        async with server.websocket() as connection:
            await say(connection, '<break time="60s"/>Hello.')
            *received, error = await receive_until(connection, "error")
    assert "max_speech_seconds" in error["message"]
    assert sum(len(message) for message in received if isinstance(message, bytes)) <= 20 * 48000


@pytest.mark.parametrize("padding", [0, 3 * MIB], ids=["under the voices", "under the temporary files"])
def test_a_full_disk_is_the_servers_fault_names_no_path_and_loses_no_voice(fake_process, padding):
    def upload(speaker, padding=0):
        clip = {"audio_sample": (SPEECH / f"{speaker}.wav").read_bytes() + bytes(padding)}
        return fake_process.http.post("/v1/audio/voices", data={"name": "a", "replace": "true"}, files=clip)

    upload("woman").raise_for_status()
    before = fake_process.generate("Hello.", voice="a", seed=1).content
    with limited(fake_process, resource.RLIMIT_FSIZE, 1 << 15):
        answer = upload("man", padding)
    assert answer.status_code == 507 and "no room" in answer.text and "/" not in answer.text
    assert fake_process.generate("Hello.", voice="a", seed=1).content == before


@pytest.mark.model
@pytest.mark.thorough
def test_a_model_folder_that_is_gone_is_the_servers_fault(fragile):
    gone = (fragile.folder / "model").rename(fragile.folder / "gone")
    for name in ("model", ""):  # with nothing at its place, and then with a folder that has lost its weights
        answer = fragile.generate("Hello.", voice="nova")
        assert answer.status_code == 500 and str(fragile.folder) not in answer.text
        if name:
            (fragile.folder / name).mkdir()
    (fragile.folder / "model").rmdir()
    gone.rename(fragile.folder / "model")


@pytest.mark.model
@pytest.mark.thorough
def test_idle_connections_leave_room_for_a_new_worker_and_new_clients(fragile):
    with limited(fragile, resource.RLIMIT_NOFILE, 200), ExitStack() as clients:
        idle = [clients.enter_context(connect(fragile)) for _ in range(300)]
        assert "too many connections" in answer_of(idle[0])[1]
        kill_worker(fragile)
        assert fragile.http.post("/generate", json=SHORT).is_success


@pytest.mark.model
@pytest.mark.thorough
def test_a_worker_that_cannot_start_for_lack_of_files_comes_back_once_there_are_some(fragile):
    [worker] = fragile.workers()
    with limited(fragile, resource.RLIMIT_NOFILE, 3):
        os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: fragile.log.count("Trying again") > 5)  # more than it takes to give a device up
    assert fragile.http.post("/generate", json=SHORT).is_success


@pytest.mark.thorough
def test_a_log_that_nobody_reads_stops_neither_speech_nor_a_shutdown(tmp_path):
    with subprocess.Popen(SERVE_FAKE, env=isolated_environment(tmp_path), stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                for _ in range(700):  # lines of 180 bytes, into a pipe of 65,536
                    http.get("/v1/models", headers={"X-Request-Id": "a" * 128}).raise_for_status()
                wait_until(lambda: http.post("/generate", json=SHORT).is_success, interval=0.2)
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_endless_trailers_are_dropped(fake_process):
    headers = "".join(f"{name}: {value}\r\n" for name, value in (fake_process.headers | JSON).items())
    head = f"POST /generate HTTP/1.1\r\nHost: a\r\n{headers}Transfer-Encoding: chunked\r\n\r\n1\r\n{{\r\n0\r\nX: "
    with cheap(fake_process), connect(fake_process, head) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"a" * 64 * MIB)


def test_a_client_that_is_refused_in_mid_upload_can_finish_it_and_read_why(fake):
    with connect(fake, f"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: {20 * MIB}\r\n\r\n") as connection:
        connection.sendall(bytes(20 * MIB))
        assert answer_of(connection)[0] == 401
        assert connection.recv(1) == b""
