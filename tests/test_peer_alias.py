"""Programs in the style of nano-vllm-voxcpm's own."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nanovllm_voxcpm
import nanovllm_voxcpm.llm
import voxpool
from nanovllm_voxcpm.models.voxcpm.server import AsyncVoxCPMServerPool, SyncVoxCPMServerPool
from nanovllm_voxcpm.models.voxcpm2.server import AsyncVoxCPM2ServerPool, SyncVoxCPM2ServerPool
from tests.support.listening import SPEECH


@pytest.mark.parametrize(
    "name",
    [
        "__version__",
        "utils.worker_link.WorkerDiedError",
        "models.voxcpm.config.LoRAConfig",
        "models.voxcpm2.config.LoRAConfig",
    ],
)
def test_the_peers_imports(name):
    module, _, attribute = f"nanovllm_voxcpm.{name}".rpartition(".")
    assert getattr(importlib.import_module(module), attribute) is getattr(voxpool, attribute)


@pytest.fixture(scope="module")
def engine():
    with nanovllm_voxcpm.llm.VoxCPM.from_pretrained(
        model="demo", devices=["cpu"], enable_prefix_caching=False
    ) as started:
        yield started


def test_text_is_spoken_as_written_unless_normalize_is_asked_for(engine):
    def speak(text, **options):
        return engine.generate(text, seed=1, max_generate_length=6, **options).to_array()

    assert np.array_equal(speak("Room 12.", normalize=True), speak("Room twelve."))
    assert not np.array_equal(speak("Room 12."), speak("Room twelve."))


def test_a_blocking_program_with_a_stored_prompt_from_several_threads(engine):
    assert isinstance(engine, SyncVoxCPM2ServerPool) and isinstance(engine, SyncVoxCPMServerPool)
    assert not isinstance(engine, AsyncVoxCPM2ServerPool)
    info = engine.get_model_info()
    assert (info["sample_rate"], info["encoder_sample_rate"], info["channels"]) == (24000, 16000, 1)
    prompt_id = engine.add_prompt((SPEECH / "man.wav").read_bytes(), "wav", (SPEECH / "man.txt").read_text())
    with ThreadPoolExecutor(3) as threads:
        takes = list(
            threads.map(
                lambda seed: list(engine.generate(target_text="Yes.", prompt_id=prompt_id, seed=seed)), range(3)
            )
        )
    assert all(take and all(chunk.dtype == np.float32 and chunk.ndim == 1 for chunk in take) for take in takes)
    engine.remove_prompt(prompt_id)
    with pytest.raises(KeyError):
        engine.remove_prompt(prompt_id)
    with pytest.raises(ValueError, match="not found"):
        list(engine.generate("Yes.", prompt_id=prompt_id))


async def test_an_async_v1_program_with_every_argument_by_position(tiny):
    settings = (10, 8192, 16, 4096, 0.95, False, ["cpu"], None)
    server = nanovllm_voxcpm.VoxCPM.from_pretrained(str(tiny("1.5", stops=False)), *settings)
    assert isinstance(server, AsyncVoxCPMServerPool)
    try:
        await server.wait_for_ready()
        by_position = [chunk async for chunk in server.generate("Hello.", None, "", None, 3, 1.0, 2.0, None, 7)]
        by_name = [chunk async for chunk in server.generate("Hello.", max_generate_length=3, seed=7)]
        assert np.array_equal(np.concatenate(by_position), np.concatenate(by_name))
        with pytest.raises(ValueError, match="LoRA 'anna' is not registered"):
            await anext(server.generate("Hello.", None, "", None, 3, 1.0, 2.0, "anna"))
        with pytest.raises(ValueError, match="ref_audio_latents must be the bytes"):
            await anext(server.generate("Hello.", ref_audio_latents="clip.wav"))
        with pytest.raises(ValueError, match="Only VoxCPM2"):
            await anext(server.generate("Hello.", ref_audio_latents=bytes(256)))
    finally:
        await server.stop()


@pytest.mark.parametrize("fault", [{"target_text": ""}, {"max_generate_length": 0}, {"temperature": float("nan")}])
def test_a_bad_request_fails_where_it_is_read(engine, fault):
    stream = engine.generate(**{"target_text": "Yes."} | fault)
    with pytest.raises(ValueError):
        next(stream)
