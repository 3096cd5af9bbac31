"""Real workers over real sockets."""

import asyncio
import gc
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pytest_asyncio
import torch

from tests.support.checkpoints import write_adapter
from tests.support.engine import relative_error
from tests.support.listening import SENTENCES, SPEECH, speaker, word_error_rate
from tests.support.processes import (
    PATIENCE,
    all_idle,
    collect,
    is_running,
    wait_until,
    workers_of_this_process,
    workers_when,
)
from tests.support.speaking import core_of, router_of
from voxpool import AsyncVoxCPM, ConfigError, LoRAConfig, NumericalError, OverloadedError, VoxCPM
from voxpool.errors import WorkerDiedError
from voxpool.speech.judging import Expectation

pytestmark = pytest.mark.model
on_the_module_loop = pytest.mark.asyncio(loop_scope="module")
TEXT = "A few words."


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair():
    async with AsyncVoxCPM(devices=["cpu", "cpu"], lora_config=LoRAConfig()) as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def endless(tiny):
    """A quick model that never stops, with two slots and short steps."""
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "inference_timesteps": 2, "max_queued_requests": 3}
    async with AsyncVoxCPM(tiny("2", stops=False), devices=["cpu"], **settings) as server:
        yield server


@on_the_module_loop
async def test_cancelling_at_any_moment_frees_everything_and_changes_nothing(endless):
    def request():
        return endless.generate("Some words that take steps to prefill.", max_generate_length=4, seed=5, split=False)

    async def once_submitted(stream, delay):
        read = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(delay)
        read.cancel()
        await asyncio.gather(read, return_exceptions=True)

    async def after_chunks(stream, count):
        for _ in range(count):
            await anext(stream)

    baseline = await collect(request())
    moments = [(once_submitted, 0), (once_submitted, 0.004), (after_chunks, 1), (after_chunks, 3)]
    for wait, argument in moments:  # while queued, in prefill, after one chunk, and on the last
        for _ in range(15):
            await wait(stream := request(), argument)
            await stream.aclose()
        (worker,) = await workers_when(endless, all_idle)
        assert worker["restarts"] == 0
        assert relative_error(await collect(request()), baseline) < 1e-4


@on_the_module_loop
async def test_dropping_a_stream_cancels_it(endless):
    stream = endless.generate("x" * 200, split=False)  # It is so long that it pauses for its reader, and cannot end.
    await anext(stream)
    await workers_when(endless, lambda workers: workers[0]["running"])
    del stream
    await workers_when(endless, all_idle)


@on_the_module_loop
async def test_a_model_that_never_stops_ends_at_the_texts_limit(endless):
    stream = endless.generate("Hi.", split=False)
    num_patches = len([chunk async for chunk in stream])
    assert num_patches == int(Expectation("Hi.").runaway_seconds / core_of(endless).model.patch_seconds)
    assert stream.finish_reason == "length"


@on_the_module_loop
@pytest.mark.parametrize("buffered", [False, True])
async def test_a_full_queue_refuses_and_the_accepted_finish(endless, buffered):
    streams = [endless.generate(TEXT, max_generate_length=5, split=False, buffered=buffered) for _ in range(8)]
    results = await asyncio.gather(*map(collect, streams), return_exceptions=True)
    assert [isinstance(result, OverloadedError) for result in results] == [False] * 5 + [True] * 3
    assert len({len(result) for result in results[:5]}) == 1


async def test_idle_readers_are_paused_and_preempted_and_lose_nothing(tiny, monkeypatch):
    monkeypatch.setattr("voxpool.pool.router._UNREAD_SECONDS", 0.1)
    # There are pages for one of these requests at a time.
    settings = {"inference_timesteps": 2, "num_kvcache_blocks": 1, "enable_prefix_caching": False}
    async with AsyncVoxCPM(tiny("2", stops=False), devices=["cpu"], **settings) as server:

        def request():
            return server.generate("x" * 130, max_generate_length=20, seed=1, split=False)

        baseline, idle = await collect(request()), [request(), request()]
        firsts = [await anext(stream) for stream in idle]
        assert relative_error(await collect(request()), baseline) < 1e-3
        for first, stream in zip(firsts, idle, strict=True):
            assert relative_error(np.concatenate([first, await collect(stream)]), baseline) < 1e-3
        assert (await workers_when(server, all_idle))[0]["preemptions"] >= 2


@on_the_module_loop
async def test_a_crowd_with_one_new_clip_shares_the_work_even_if_the_first_caller_leaves(pair, monkeypatch):
    clip, encode, calls = (SPEECH / "man.wav").read_bytes()[:-2] + b"\1\2", router_of(pair).encode_audio, []

    async def watched(samples):
        calls.append(samples)
        callers[0].cancel()
        return await encode(samples)

    monkeypatch.setattr(router_of(pair), "encode_audio", watched)
    monkeypatch.setattr("asyncio.to_thread", lambda call, *args: asyncio.sleep(0, call(*args)))  # all arrive together
    callers = [asyncio.ensure_future(pair.encode_latents(clip)) for _ in range(12)]
    results = await asyncio.gather(*callers, return_exceptions=True)
    assert len(calls) == 1
    assert [result for result in results if isinstance(result, bytes)] == [await pair.encode_latents(clip)] * 11


@pytest.mark.thorough
@on_the_module_loop
async def test_staggered_short_and_long_requests_keep_their_own_words_and_voices(pair):
    long = [" ".join(SENTENCES[first : first + 2]) for first in (0, 4)]
    texts = ["Hello.", long[0], "Morning.", long[1], "Hello.", long[0]]
    voices = ["woman", "man", "man", "woman", "woman", "man"]
    clips = {
        name: await pair.encode_latents((SPEECH / f"{name}.wav").read_bytes(), role="reference") for name in voices
    }

    async def speak(index):
        await asyncio.sleep(0.07 * index)
        return await collect(pair.generate(texts[index], ref_audio_latents=clips[voices[index]], seed=3, split=False))

    takes = await asyncio.gather(*map(speak, range(len(texts))))
    assert [speaker(take, 24000) for take in takes] == voices
    assert all(
        (len(take) > 4 * 24000) if text in long else (len(take) < 2 * 24000)
        for text, take in zip(texts, takes, strict=True)
    )
    assert await asyncio.to_thread(word_error_rate, texts, takes, 24000) < 0.05


@on_the_module_loop
async def test_a_seed_gives_the_same_audio_on_any_worker_and_is_reported(pair):
    def request(seed):
        return pair.generate(TEXT, seed=seed, split=False, max_generate_length=4)

    zero, seven = await collect(request(0)), await collect(request(7))
    assert not np.array_equal(zero[:4000], seven[:4000])
    for seed, expected in ((0, zero), (7, seven)):
        for take in await asyncio.gather(collect(request(seed)), collect(request(seed))):  # one on each worker
            assert np.array_equal(take, expected)
    unseeded, negative = request(None), request(-1)
    assert np.array_equal(await collect(unseeded), await collect(request(unseeded.seed)))
    assert negative.seed >= 0 and negative.seed != unseeded.seed


@on_the_module_loop
async def test_requests_go_to_the_least_loaded_worker_or_the_one_that_holds_their_voice(pair):
    reference = np.random.default_rng(0).normal(size=(20 * 4, 16)).astype("f4").tobytes()
    blocker = pair.generate(SENTENCES[0] * 4, seed=0, split=False)
    await anext(blocker)
    await collect(pair.generate(TEXT, ref_audio_latents=reference, max_generate_length=1, split=False))
    await blocker.aclose()
    before = await workers_when(pair, all_idle)
    await collect(pair.generate("Other words.", ref_audio_latents=reference, max_generate_length=1, split=False))
    after = await workers_when(pair, all_idle)
    assert [new["prefix_cache_hits"] - old["prefix_cache_hits"] for old, new in zip(before, after, strict=True)] == [
        0,
        16,
    ]


def test_values_that_are_not_finite_fail_one_request_and_poison_nothing(engine):
    def speak(**options):
        return np.concatenate(list(engine.generate(SENTENCES[1], max_generate_length=6, split=False, **options)))

    baselines = [speak(seed=seed) for seed in range(3)]
    huge = np.full((8, 16), 3e38, "f4").tobytes()
    for poison in ({"prompt_latents": huge, "prompt_text": "Hi."}, {"ref_audio_latents": huge}):
        with ThreadPoolExecutor(4) as threads:
            takes = [threads.submit(speak, **options) for options in ({"seed": 0}, poison, {"seed": 1}, {"seed": 2})]
        with pytest.raises(NumericalError, match=r"not finite.*float32"):
            takes.pop(1).result()
        assert all(relative_error(t.result(), b) < 1e-3 for t, b in zip(takes, baselines, strict=True))
        assert relative_error(speak(seed=0), baselines[0]) < 1e-3
    assert engine.stats()["workers"][0]["restarts"] == 0


def test_digital_silence_is_an_error_and_not_a_success(tiny, tmp_path):
    folder = shutil.copytree(tiny("2"), tmp_path / "mute")
    vae = torch.load(folder / "audiovae.pth")["state_dict"]
    vae["decoder.model.6.weight_g"].zero_(), vae["decoder.model.6.bias"].zero_()
    torch.save(vae, folder / "audiovae.pth")
    with VoxCPM.from_pretrained(folder, devices=["cpu"]) as server, pytest.raises(NumericalError, match="silence"):
        list(server.generate(TEXT, max_generate_length=3))


@on_the_module_loop
async def test_adapters_come_and_go_on_every_worker_while_requests_run(pair, tiny, tmp_path):
    def request(name):
        return pair.generate(TEXT, lora_name=name, seed=0, max_generate_length=5, split=False)

    names = ["a", "b", "c"]  # more than the one slot
    for seed, name in enumerate(names):
        assert await pair.register_lora(name, write_adapter(tmp_path / name, seed=seed)) == {"name": name}
    alone = [await collect(request(name)) for name in (*names, None)]
    assert all(relative_error(take[:3840], alone[-1][:3840]) > 0.05 for take in alone[:-1])
    together = await asyncio.gather(*(collect(request(name)) for name in (*names, None, None, *names)))
    assert all(relative_error(t, e) < 1e-3 for t, e in zip(together, alone + alone[-1:] + alone[:-1], strict=True))

    live = request("a")
    first = await anext(live)
    await pair.unregister_lora("a")
    gc.collect()
    assert relative_error(np.concatenate([first, await collect(live)]), alone[0]) < 1e-3
    with pytest.raises(ValueError, match="'a' is not registered"):
        await collect(request("a"))
    with pytest.raises(ValueError, match=r"'wrong' cannot be used.*another model"):
        await pair.register_lora("wrong", write_adapter(tmp_path / "wrong", tiny("2"), 8))
    for tensors in ({1: torch.ones(1)}, {"base_lm.layers.0.self_attn.q_proj.lora_A": torch.ones(8, 256).to_sparse()}):
        torch.save(tensors, tmp_path / "lora_weights.ckpt")
        with pytest.raises(ValueError, match="'odd' cannot be used"):
            await pair.register_lora("odd", tmp_path, alpha=8)
    with pytest.raises(ValueError, match="already registered"):
        await pair.register_lora("b", tmp_path / "c")
    assert await pair.list_loras() == [{"name": "b"}, {"name": "c"}]


@on_the_module_loop
async def test_of_two_registrations_of_one_name_at_once_only_one_succeeds(pair, tmp_path):
    rivals = (pair.register_lora("rival", write_adapter(tmp_path / str(seed), seed=seed)) for seed in range(2))
    results = await asyncio.gather(*rivals, return_exceptions=True)
    won, lost = sorted(results, key=lambda result: isinstance(result, Exception))  # Either file may be read first.
    assert won == await pair.unregister_lora("rival") and "already registered" in str(lost)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("devices", [[0], pytest.param("all", marks=pytest.mark.thorough)])
def test_a_gpu_that_is_not_there_is_an_error_with_its_cause_and_fix(devices):
    before = workers_of_this_process()
    with pytest.raises(ConfigError, match=r'GPU 0 was asked for, but .*CUDA.*devices=\["cpu"\]'):
        VoxCPM.from_pretrained(devices=devices)
    assert workers_of_this_process() <= before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cpu"}, "no setting 'device'. Did you mean 'devices'"),
        ({"max_num_seqs": 0}, "max_num_seqs: .* 1"),
        ({"dtype": "half"}, r"^Invalid setting. dtype: Input should be 'auto', 'bfloat16', 'float16' or 'float32'.$"),
        ({"worker_timeout": 1}, "worker_timeout: .* 2"),
    ],
)
def test_unknown_and_invalid_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        VoxCPM.from_pretrained(**settings)


async def test_a_plain_with_in_an_event_loop_says_what_to_write_and_starts_nothing():
    before = workers_of_this_process()
    with pytest.raises(TypeError, match=r"async with.*SyncVoxCPM"), (engine := VoxCPM.from_pretrained()):
        pass
    with pytest.raises(RuntimeError, match="stopped"):
        await engine.wait_for_ready()
    assert workers_of_this_process() <= before


@pytest.mark.thorough
async def test_an_engine_that_is_dropped_finishes_its_stream_and_then_ends_its_workers():
    engine = AsyncVoxCPM(devices=["cpu"])
    await engine.wait_for_ready()
    (worker,) = (await engine.stats())["workers"]
    stream = engine.generate("One.\nTwo.", seed=0)
    del engine
    assert len(await collect(stream)) and stream.finish_reason == "stop"
    await asyncio.to_thread(wait_until, lambda: not is_running(worker["pid"]))


def test_a_plain_script_clones_with_no_programs_on_the_path_and_never_imports_torch(tmp_path):
    script = f"""
import io, logging, sys, soundfile
from voxpool import VoxCPM
logging.basicConfig(level={logging.INFO})
wav = open({str(SPEECH / "woman.wav")!r}, "rb").read()
soundfile.write(mp3 := io.BytesIO(), *soundfile.read(io.BytesIO(wav)), format="MP3")
with VoxCPM.from_pretrained(devices=["cpu"]) as server:
    for clip in (wav, mp3.getvalue()):
        reference = server.encode_latents(clip, "wav", role="reference")
        assert list(server.generate("Hi.", ref_audio_latents=reference, seed=0))
assert "torch" not in sys.modules
"""
    (tmp_path / "script.py").write_text(script)
    (working_folder := tmp_path / "work").mkdir()
    (working_folder / "torch.py").write_text("raise SystemExit('a worker imported from the working folder')")
    environment = {"PATH": "", "VOXPOOL_HOME": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    run = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, cwd=working_folder, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "cpu (CPU), float32, torch kernels" in run.stderr


def test_a_revision_chooses_among_a_hub_models_snapshots(tmp_path):
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (repository / "refs" / name).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
    program = "import voxpool; voxpool.VoxCPM.from_pretrained('someone/model', revision='old')"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert f"{'b' * 40}/config.json" in run.stderr.splitlines()[-1]
    with pytest.raises(ConfigError, match="is a folder"):
        VoxCPM.from_pretrained("demo", revision="old")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_engine_used_after_a_fork_or_from_another_loop_says_so(engine):
    def try_in_child(results):
        with pytest.raises(WorkerDiedError) as refusal:
            next(engine.generate("Hello."))
        results.put(str(refusal.value))

    forking = multiprocessing.get_context("fork")
    (child := forking.Process(target=try_in_child, args=[results := forking.Queue()], daemon=True)).start()
    assert "before a fork" in results.get(timeout=PATIENCE)
    child.join()
    with pytest.raises(WorkerDiedError, match="belongs to the event loop that made it"):
        asyncio.run(collect(engine._engine.generate("Hello.")))
    assert len(next(engine.generate("Hello.", max_generate_length=2)))
