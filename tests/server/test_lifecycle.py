import asyncio
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
import uvicorn
import websockets

from tests.server.test_websocket import receive_until, say, send
from tests.support.fake import SERVE_FAKE, serving_fake
from tests.support.listening import SENTENCES
from tests.support.live_server import SERVE, clip_base64, isolated_environment, serving, wait_until
from tests.support.playback import play
from tests.support.processes import PATIENCE
from voxpool.server import Settings, create_app
from voxpool.server.service import Service
from voxpool.server.transport.connections import Connection, ConnectionTable

DEMO = ["--model", "demo", "--devices", "cpu", "--inference-timesteps", 2]


@pytest.mark.model
@pytest.mark.thorough
async def test_a_server_loads_behind_its_probes_and_drains_on_sigterm(tmp_path):
    with serving(tmp_path, *DEMO, "--drain-timeout", 4 * PATIENCE, ready=False) as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        early = server.generate("Hello.")
        assert (early.status_code, early.headers["Retry-After"]) == (503, "1")
        assert server.http.get("/ready").status_code == 503
        server.wait_until_ready()
        children = psutil.Process(server.process.pid).children(recursive=True)

        request = {"target_text": " ".join(SENTENCES[:2]), "response_format": "pcm", "seed": 1}
        async with server.websocket() as connection:
            await send(connection, "session.config", ref_audio=clip_base64("man"), seed=1)
            await send(connection, "input.text", text=f"{SENTENCES[0]} Good")
            await receive_until(connection, "audio.start")
            with server.http.stream("POST", "/generate", json=request) as response:
                server.process.terminate()
                wait_until(lambda: server.http.get("/ready").status_code == 503)
                assert server.http.get("/health").is_success
                assert server.generate("Too late.").status_code == 503
                assert len(response.read()) > 4 * 48000
            await say(connection, " night.")
            assert (await receive_until(connection, "session.done"))[-1]["finish_reason"] == "stop"
            await connection.wait_closed()
        assert server.process.wait(PATIENCE) == 0
        assert psutil.wait_procs(children, PATIENCE)[1] == []
        assert "Traceback" not in server.log and "no API key" not in server.log


@pytest.mark.parametrize(
    "http", [partial(Connection, ConnectionTable(PATIENCE)), "httptools"], ids=["serve", "another launcher"]
)
async def test_a_large_message_is_told_to_try_again_while_the_model_loads(http, caplog):
    config = uvicorn.Config(create_app(Settings()), http=http, lifespan="off", log_config=None)  # so it never loads
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, server = f"127.0.0.1:{listener.getsockname()[1]}", uvicorn.Server(config)
        running = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(trust_env=False, timeout=PATIENCE) as client:
                answer = await client.post(f"http://{address}/generate", json={"target_text": "a" * (1 << 16)})
            async with websockets.connect(f"ws://{address}/v1/audio/speech/stream", proxy=None, compression=None) as ws:
                with pytest.raises(websockets.ConnectionClosed) as closed:
                    await send(ws, "session.config", ref_audio="A" * (1 << 16))
                    await receive_until(ws, "error")
        finally:
            server.should_exit = True
            await running
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
    assert not [record for record in caplog.records if record.exc_info]
    frame = closed.value.rcvd  # a reset may overtake it
    assert frame is None or (frame.code, frame.reason) == (1013, "The model is loading.")


def test_a_stream_that_outlasts_the_drain_is_aborted_in_one_line_of_the_log(tmp_path):
    request = {"target_text": " ".join(SENTENCES), "response_format": "pcm", "sample_rate": 96000}
    with serving(tmp_path, "--drain-timeout", 0, command=SERVE_FAKE) as server:
        with server.http.stream("POST", "/generate", json=request) as response:
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(PATIENCE) == 0
            with pytest.raises(httpx.TransportError):
                response.read()
        assert "the server is shutting down" in server.log and "POST /generate 500" in server.log
        assert "Traceback" not in server.log


@pytest.mark.model
@pytest.mark.thorough
async def test_a_failure_after_audio_has_begun_aborts_the_connection(tmp_path):
    text = " ".join(SENTENCES[:30])
    begun = asyncio.Semaphore(0)

    async def listen(http, path, body):
        received = b""
        with pytest.raises(httpx.RemoteProtocolError):
            async with http.stream("POST", path, json=body) as response:
                assert response.status_code == 200
                begun.release()
                async for piece in response.aiter_bytes():
                    received += piece
        return received

    with serving(tmp_path, *DEMO) as server:
        async with server.async_http() as http, server.websocket() as connection:
            await say(connection, text)
            await receive_until(connection, "audio.start")
            listeners = asyncio.gather(
                listen(http, "/generate", {"target_text": text}),
                listen(http, "/v1/audio/speech", {"input": text, "stream_format": "sse"}),
                receive_until(connection, "session.done"),
            )
            await begun.acquire()
            await begun.acquire()
            readiness = set()
            while not listeners.done():  # the pool moves a stream once; each worker that takes it up is killed
                [worker] = server.workers()
                if worker["state"] == "ready" and worker["running"]:
                    os.kill(worker["pid"], signal.SIGKILL)
                await asyncio.wait([listeners], timeout=0.3)
                readiness.add(server.http.get("/ready").status_code)
            _, events, messages = listeners.result()
        assert b'"type": "error"' in events and b"speech.audio.done" not in events
        assert (messages[-2]["code"], messages[-1]["finish_reason"]) == ("unavailable", "error")
        assert 503 in readiness
        assert server.metric("exceptions_total", exception_type="WorkerDiedError") == 3


@pytest.mark.model
@pytest.mark.thorough
def test_fastapi_run_serves_the_same_app_from_the_peers_variables(tmp_path):
    entry = Path(__file__).parents[2] / "deployment" / "app" / "main.py"
    command = [sys.executable, "-m", "fastapi", "run", entry, "--host", "127.0.0.1", "--port", "0"]
    variables = {"NANOVLLM_SERVERPOOL_DEVICES": "cpu", "NANOVLLM_MP3_BITRATE_KBPS": "64", "HOME": str(tmp_path)}
    with serving(tmp_path, command=command, **variables) as server:
        mp3 = server.generate("Good morning to you.", seed=1).content
        heard, rate = play(mp3, "mp3")
        assert 8 * len(mp3) / (len(heard) / rate) == pytest.approx(64_000, rel=0.02)
        assert "demo model" in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "./missing"], "missing"),
        (["--dtype", "fp16"], "--dtype (VOXPOOL_DTYPE): Input should be"),
        (["--port", "{}"], "in use"),
        (["--lexicon", "missing.csv"], "missing.csv"),
        (["--usage-db", "/dev/null/usage.db"], "--usage-db"),
    ],
)
def test_a_server_that_cannot_start_says_why_and_exits(tmp_path, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*SERVE, *(flag.format(taken.getsockname()[1]) for flag in flags)]
        result = subprocess.run(
            command, env=isolated_environment(tmp_path), capture_output=True, text=True, timeout=PATIENCE
        )
    assert result.returncode == 1
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_misspelt_key_variable_is_named_in_the_log_without_its_value(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VOXPOOL_APIKEY", "hidden-value")
    with serving_fake(tmp_path):
        assert "VOXPOOL_APIKEY is not a setting, and has no effect. Did you mean VOXPOOL_API_KEY?" in caplog.text
    assert "hidden-value" not in caplog.text


@pytest.mark.parametrize(
    ("address", "key", "warnings"), [("0.0.0.0", [], 1), ("::", [], 1), ("0.0.0.0", ["k"], 0), ("::1", [], 0)]
)
def test_an_open_address_without_a_key_is_warned_of_once(caplog, address, key, warnings):
    service = Service(Settings(api_key=key))
    service.warn_if_exposed(address)
    service.warn_if_exposed(address)
    assert caplog.text.count("no API key") == warnings
