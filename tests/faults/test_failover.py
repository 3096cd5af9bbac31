"""Workers that die or freeze."""

import asyncio
import os
import shutil
import signal

import numpy as np
import pytest
import pytest_asyncio

from tests.support.checkpoints import write_adapter
from tests.support.engine import relative_error
from tests.support.listening import SENTENCES, SPEECH
from tests.support.processes import all_idle, all_ready, collect, is_running, workers_when
from tests.support.speaking import router_of
from voxpool import AsyncVoxCPM, LoRAConfig, WorkerDiedError
from voxpool.checkpoint.files import DEMO

pytestmark = pytest.mark.model
on_the_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair():
    async with AsyncVoxCPM(devices=["cpu", "cpu"]) as server:
        yield server


@pytest.fixture(autouse=True)
def short_window(monkeypatch):
    """A stream pauses when half a second of it is unread, so it is still on its worker when a test strikes."""
    monkeypatch.setattr("voxpool.pool.router._UNREAD_SECONDS", 0.5)


async def signal_busy_worker(server, number):
    workers = await workers_when(server, lambda workers: any(worker["running"] for worker in workers))
    victim = next(worker for worker in workers if worker["running"])
    os.kill(victim["pid"], number)
    if number == signal.SIGSTOP:  # Only now is the watchdog made impatient, so a slow machine cannot set it off.
        router_of(server)._supervisor._workers[workers.index(victim)]._set_timeout(1)
    return victim["pid"]


async def disturbed(server, stream, chunks_before, number):
    before = [await anext(stream) for _ in range(chunks_before)]
    pid = await signal_busy_worker(server, number)
    return pid, np.concatenate([*before, await collect(stream)])


@on_the_module_loop
@pytest.mark.parametrize(
    ("number", "chunks_before", "logged"), [(signal.SIGKILL, 10, "SIGKILL"), (signal.SIGSTOP, 1, "no progress for 1 s")]
)
async def test_a_stream_goes_on_elsewhere_with_no_sample_lost_or_repeated(pair, caplog, number, chunks_before, logged):
    prompt = await pair.encode_latents((SPEECH / "man.wav").read_bytes()), (SPEECH / "man.txt").read_text()
    undisturbed = await collect(pair.generate(SENTENCES[0], *prompt, seed=1, split=False))
    await workers_when(pair, all_idle)
    pid, audio = await disturbed(pair, pair.generate(SENTENCES[0], *prompt, seed=1, split=False), chunks_before, number)
    assert relative_error(audio, undisturbed) < 1e-3
    assert logged in caplog.text and not is_running(pid)
    assert pid not in [worker["pid"] for worker in await workers_when(pair, all_idle)]


@pytest.mark.thorough
@on_the_module_loop
async def test_a_request_that_was_on_two_dying_workers_fails_alone(pair):
    suspect = pair.generate(SENTENCES[0], seed=0, split=False)
    await anext(suspect)
    first = await signal_busy_worker(pair, signal.SIGKILL)
    workers = await workers_when(pair, lambda workers: any(w["running"] and w["pid"] != first for w in workers))
    bystander = pair.generate(SENTENCES[1], seed=0, split=False)
    await anext(bystander)
    os.kill(next(w["pid"] for w in workers if w["running"] and w["pid"] != first), signal.SIGTERM)
    with pytest.raises(WorkerDiedError, match=r"2 workers that died.*SIGTERM"):
        await collect(suspect)
    await collect(bystander)
    assert bystander.finish_reason == "stop"


@pytest.mark.thorough
async def test_the_only_worker_comes_back_with_its_adapters_or_says_why_not_until_a_crash_loop_ends(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("voxpool.pool.restarts._MAX_FAILURES", 3)
    model = shutil.copytree(DEMO, tmp_path / "model")
    async with AsyncVoxCPM(model, devices=["cpu"], lora_config=LoRAConfig()) as server:
        await server.register_lora("tuned", adapter := write_adapter(tmp_path / "adapter"))
        shutil.rmtree(adapter)

        def request():
            return server.generate(SENTENCES[0], lora_name="tuned", seed=0, max_generate_length=16, split=False)

        undisturbed = await collect(request())
        await workers_when(server, all_idle)
        assert relative_error((await disturbed(server, request(), 2, signal.SIGKILL))[1], undisturbed) < 1e-3
        assert (await workers_when(server, all_ready))[0]["restarts"] == 1

        # The model's folder now holds another model, which the adapter does not fit.
        shutil.copytree(tiny("2"), model, dirs_exist_ok=True)
        (worker,) = await workers_when(server, all_idle)
        os.kill(worker["pid"], signal.SIGKILL)
        (worker,) = await workers_when(server, lambda workers: workers[0]["restarts"] == 2 and all_ready(workers))
        with pytest.raises(WorkerDiedError, match=r"could not load this request's adapter: it is for another model"):
            await collect(request())

        os.kill(worker["pid"], signal.SIGKILL)
        (model / "model.safetensors").write_bytes(b"damaged")
        await workers_when(server, lambda workers: workers[0]["state"] != "ready")
        for doomed in (collect(request()), collect(request()), server.wait_for_ready()):
            with pytest.raises(WorkerDiedError, match=r"No worker is left.*model.safetensors is truncated"):
                await doomed
        assert (await server.stats())["workers"][0]["state"] == "failed"


async def test_stopping_ends_live_streams_and_can_be_repeated():
    server = AsyncVoxCPM(devices=["cpu"])
    stream = server.generate(" ".join(SENTENCES[:3]), split=False)
    await anext(stream)
    (worker,) = (await server.stats())["workers"]
    await asyncio.gather(server.stop(), server.stop())
    assert not is_running(worker["pid"])
    for stopped in (stream, server.generate("Hello.")):
        with pytest.raises(WorkerDiedError, match="stopped"):
            await collect(stopped)


@pytest.mark.thorough
@on_the_module_loop
async def test_when_every_worker_dies_at_once_all_streams_wait_for_the_restart(pair):
    await workers_when(pair, all_idle)
    streams = [pair.generate(SENTENCES[0], seed=0, split=False, max_generate_length=20) for _ in range(2)]
    firsts = [await anext(stream) for stream in streams]
    workers = await workers_when(pair, lambda workers: all(worker["running"] for worker in workers))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for worker in workers:
            os.kill(worker["pid"], number)
    for first, stream in zip(firsts, streams, strict=True):
        assert len(first) + len(await collect(stream)) == 20 * 1920
