"""Several front ends act as one server."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from tests.support.listening import SENTENCES, SPEECH
from tests.support.live_server import REPEATABLE, serving, wait_until
from tests.support.processes import PATIENCE, is_running
from voxpool.cli import app
from voxpool.server.accounts.keys import add_key

pytestmark = [pytest.mark.model, pytest.mark.thorough]

SHORT = {"target_text": "Good morning.", "seed": 1, "max_generate_length": 3, "response_format": "pcm"}
# More than the buffers hold, so that it stays on its worker while nobody reads.
LONG = {"target_text": " ".join(SENTENCES[:8]), "seed": 0, "split": False, "response_format": "pcm"}
QUICK = ["--model", "demo", "--inference-timesteps", 2, "--frontends", 2, "--drain-timeout", 4 * PATIENCE]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    from tests.support.checkpoints import write_adapter  # It imports torch.

    folder = tmp_path_factory.mktemp("node")
    write_adapter(folder / "tuned")
    flags = ["--devices", "cpu,cpu", "--max-num-seqs", 1, "--max-queued-requests", 0, "--lora-dir", folder]
    with serving(folder, *QUICK, *flags, REPEATABLE) as server:
        yield server


@contextmanager
def through_each(server):
    """A client for each front end, with its connection open. The others are held still while one accepts."""
    wait_until(lambda: len(server.front_ends()) == 2)
    with ExitStack() as stack:
        clients = []
        for other in reversed(server.front_ends()):
            limits = httpx.Limits(keepalive_expiry=None)  # A new connection could go to the other front end.
            clients.append(stack.enter_context(httpx.Client(**server._client_options(), limits=limits)))
            other.suspend()
            try:
                wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
                clients[-1].get("/health")
            finally:
                other.resume()
        yield clients
    wait_until(server.is_idle)


def unread(client, **fields):
    return client.stream("POST", "/generate", json=LONG | {"sample_rate": 96000} | fields)


def test_routing_and_the_queue_limit_count_every_front_ends_streams(node):
    with through_each(node) as (first, second), unread(first), unread(second):
        wait_until(lambda: [worker["running"] for worker in node.workers()] == [1, 1])
        refusal = node.generate("Hello.")
        assert refusal.status_code == 429 and "max_queued_requests" in refusal.text


def test_batch_work_does_not_count_against_live_speech(node):
    with through_each(node) as (first, second), unread(first, priority="batch"), unread(second, priority="batch"):
        assert node.generate("Hello.", priority="batch").status_code == 429
        assert node.http.post("/generate", json=SHORT).is_success


def test_voices_and_adapters_added_through_one_are_known_to_the_other_at_once(node):
    with through_each(node) as (first, second):
        clip = {"audio_sample": (SPEECH / "man.wav").read_bytes()}
        first.post("/v1/audio/voices", data={"name": "narrator"}, files=clip).raise_for_status()
        first.post("/loras", json={"name": "tuned", "path": "tuned"}).raise_for_status()
        request = SHORT | {"voice": "narrator", "lora_name": "tuned"}
        heard = second.post("/generate", json=request).raise_for_status().content
        assert heard == first.post("/generate", json=request).content
        assert heard != first.post("/generate", json=request | {"lora_name": None}).content
        assert "already registered" in second.post("/loras", json={"name": "tuned", "path": "tuned"}).text
        second.delete("/loras/tuned").raise_for_status()
        assert first.get("/loras").json() == []
        assert "not registered" in first.post("/generate", json=request).text


def test_metrics_and_info_are_the_whole_servers(node):
    def served():
        return node.metric("http_requests_total", route="/generate", status="200")

    before, bytes_before = served(), node.metric("generate_stream_bytes_total")
    with through_each(node) as clients:
        sizes = [len(client.post("/generate", json=SHORT).content) for client in clients]
        wait_until(lambda: served() == before + 2 and node.is_idle())
        assert node.metric("generate_stream_bytes_total") == bytes_before + sum(sizes)
        assert clients[0].get("/info").json() == clients[1].get("/info").json()
    assert node.metric("worker_ready") == 2


@pytest.mark.thorough
def test_a_stream_moves_when_its_worker_dies(node):
    # At a tie in the scalar quantiser, float32's last bit picks the trajectory. This seed stays 3e-5 clear of one.
    request = LONG | {"max_generate_length": 320, "sample_rate": 96000, "seed": 4}
    undisturbed = node.http.post("/generate", json=request).content
    wait_until(node.is_idle)
    with node.http.stream("POST", "/generate", json=request) as response:
        [busy] = wait_until(lambda: [worker for worker in node.workers() if worker["running"]])
        os.kill(busy["pid"], signal.SIGKILL)
        moved = response.read()
    heard, expected = (np.frombuffer(audio, "<i2") / 1.0 for audio in (moved, undisturbed))
    assert np.linalg.norm(heard - expected) < 1e-3 * np.linalg.norm(expected)
    node.wait_until_ready()


def test_a_killed_front_end_costs_only_its_own_streams_frees_their_slots_and_is_replaced(node):
    served = node.metric("http_requests_total", route="/generate")
    with through_each(node) as (first, second), unread(first) as lost, unread(second, max_generate_length=200) as kept:
        victim, survivor = node.front_ends()
        victim.kill()
        wait_until(lambda: not victim.is_running())  # or the next request could go to a connection that is dying
        with pytest.raises(httpx.TransportError):
            lost.read()
        wait_until(lambda: sum(worker["running"] for worker in node.workers()) <= 1)
        assert node.http.post("/generate", json=SHORT).is_success, "the queue limit no longer counts its stream"
        assert len(kept.read()) == 200 * 0.08 * 96000 * 2
    with through_each(node) as clients:
        assert all(client.post("/generate", json=SHORT).is_success for client in clients)
    assert survivor in node.front_ends() and "died: it was killed by SIGKILL" in node.log
    wait_until(lambda: node.metric("http_requests_total", route="/generate") == served + 4)
    assert node.metric("inflight_requests", route="/generate") == 0


def test_a_signal_drains_every_front_end(node):
    children = psutil.Process(node.process.pid).children(recursive=True)
    with node.http.stream("POST", "/generate", json=LONG | {"max_generate_length": 200, "sample_rate": 96000}) as live:
        node.process.terminate()
        wait_until(lambda: len(node.front_ends()) == 1)  # the idle one leaves
        assert httpx.get(f"{node.url}/ready", trust_env=False).status_code == 503
        assert len(live.read()) == 200 * 0.08 * 96000 * 2
    assert node.process.wait(PATIENCE) == 0
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    assert "Traceback" not in node.log and node.log.count("demo model") == 1


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One worker with one slot, a keys file, a lexicon, a voice that is an adapter, and its own temporary folder."""
    from tests.support.checkpoints import write_adapter  # It imports torch.

    folder = tmp_path_factory.mktemp("small")
    write_adapter(folder / "tuned")
    saving = ["voices", "add", "anna", "--lora", folder / "tuned", "--voices-dir", folder / "home" / "voices"]
    assert CliRunner().invoke(app, list(map(str, saving)), catch_exceptions=False).exit_code == 0
    shutil.rmtree(folder / "tuned")
    (folder / "tmp").mkdir()
    (folder / "lexicon.csv").write_text("Zq,good morning\n", encoding="utf-8")
    add_key(folder / "keys.json", "early")
    flags = ["--devices", "cpu", "--max-num-seqs", 1, "--max-wait", 0.001]
    flags += ["--keys-file", folder / "keys.json", "--lexicon", folder / "lexicon.csv"]
    with serving(folder, *QUICK, *flags, REPEATABLE, key="owner-key", TMPDIR=str(folder / "tmp")) as server:
        yield server


def replace_front_ends(server):
    killed = server.front_ends()
    for front_end in killed:
        front_end.kill()
    wait_until(lambda: not any(front_end.is_running() for front_end in killed))


def test_new_front_ends_start_with_the_last_good_keys_and_lexicon_and_need_no_temporary_folder(small):
    request = SHORT | {"target_text": "Zq."}
    before = small.http.post("/generate", json=request).raise_for_status().content
    wait_until(lambda: small.metric("http_requests_total", route="/generate") == 1)
    late_key = {"Authorization": f"Bearer {add_key(small.folder / 'keys.json', 'late')}"}
    wait_until(lambda: small.log.count("Read 2 keys") == 3)  # The supervisor has it too.

    for process in (psutil.Process(small.process.pid), *small.front_ends()):
        assert not [mapped for mapped in process.memory_maps() if str(small.folder / "tmp") in mapped.path]
    shutil.rmtree(small.folder / "tmp")
    (small.folder / "keys.json").write_text('{"version": 1,, "keys": []}', encoding="utf-8")
    (small.folder / "lexicon.csv").write_text('Zq,"never closed\nand,so,on', encoding="utf-8")
    replace_front_ends(small)

    with through_each(small) as clients:
        for client in clients:
            assert client.post("/generate", json=request, headers=late_key).content == before
            wait_until(small.is_idle)
    wait_until(lambda: small.metric("http_requests_total", route="/generate") == 3)


def test_a_voice_that_is_an_adapter_speaks_through_every_front_end_and_opens_no_route_for_adapters(small):
    plain = small.http.post("/generate", json=SHORT).raise_for_status().content
    with through_each(small) as clients:
        for client in clients:
            wait_until(small.is_idle)
            assert client.post("/generate", json=SHORT | {"voice": "anna"}).raise_for_status().content != plain
    assert "LoRA is off" in small.http.post("/loras", json={"name": "a", "path": "."}).text


def test_max_wait_refuses_at_once_and_no_process_outlives_a_killed_supervisor(small):
    [worker] = [psutil.Process(worker["pid"]) for worker in small.workers()]
    with through_each(small) as (first, second), ThreadPoolExecutor() as threads:
        worker.suspend()  # so that the one slot is promised, and will not come free
        answers = [threads.submit(client.post, "/generate", json=SHORT) for client in (first, second, first)]
        refusal = next(as_completed(answers)).result()
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1") and "max_wait" in refusal.text
        answers.append(threads.submit(second.post, "/generate", json=SHORT | {"priority": "batch"}))
        worker.resume()
        assert 200 in [answer.result().status_code for answer in answers[:3]] and answers[3].result().is_success
    children = psutil.Process(small.process.pid).children(recursive=True)
    assert {worker, *small.front_ends()} <= set(children)
    small.front_ends()[0].suspend()
    small.process.kill()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
