"""The faster flows, against a solve of many steps from the same history."""

import numpy as np
import pytest

from tests.support.checkpoints import write_adapter, write_merged
from tests.support.engine import SMALL, LocalEngine, relative_error
from voxpool import LoRAConfig
from voxpool.checkpoint.files import DEMO
from voxpool.worker.ops.reference import Ops

pytestmark = pytest.mark.model

TEXT = "We left early today, before the rain."


@pytest.mark.thorough
def test_the_faster_flows_stay_near_a_converged_solve():
    converged = LocalEngine(DEMO, inference_timesteps=48, flow="fast")
    request = converged.request(TEXT, 1, 12)
    patches = converged.run([request])[0].patches

    def decibels(**settings):
        return -20 * np.mean(np.log10(LocalEngine(DEMO, **settings).step_errors(request, patches)))

    exact, fast = decibels(), decibels(flow="fast")
    assert fast > exact - 1
    assert fast > decibels(inference_timesteps=8) + 1  # Euler on the same grid
    assert decibels(flow="fastest") > decibels(inference_timesteps=6) + 1  # Euler with as many whole evaluations


@pytest.mark.parametrize(("flow", "layers"), [("exact", 9 * 3), ("fast", 7 * 3), ("fastest", 5 * 3 + 4 * 2)])
def test_how_many_of_the_dits_layers_run(flow, layers, monkeypatch):
    engine, lengths, attend = LocalEngine(DEMO, flow=flow, **SMALL), [], Ops.local_attention

    def counted(ops, qkv, *args):
        lengths.append(qkv.size(1))
        return attend(ops, qkv, *args)

    monkeypatch.setattr(Ops, "local_attention", counted)
    engine.run([engine.request(TEXT, 1, 1)])
    assert lengths.count(engine.config.dit_tokens) == layers


@pytest.mark.parametrize("flow", ["fast", "fastest"])
def test_a_faster_flow_takes_adapters_and_resumes_from_its_patches(flow, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    merged = LocalEngine(write_merged(tmp_path / "merged", DEMO, adapter), flow=flow, **SMALL)
    engine = LocalEngine(DEMO, flow=flow, lora_config=LoRAConfig(), **SMALL)
    engine.load_adapter(1, adapter)
    request = engine.request(TEXT, 1, 3)
    (expected,) = merged.run([request])
    assert max(engine.step_errors(request, expected.patches, adapter=1)) < 1e-3
    assert relative_error(engine.run([request])[0].latents, expected.latents) > 1e-2


@pytest.mark.parametrize("flow", ["fast", "fastest"])
@pytest.mark.parametrize("steps", [2, 3, 200])
def test_any_number_of_steps_gives_finite_patches(flow, steps):
    engine = LocalEngine(DEMO, flow=flow, inference_timesteps=steps, dtype="bfloat16", **SMALL)
    latents = engine.run([engine.request("Hi.", 1, 1)])[0].latents
    assert latents.size and np.abs(latents).max() < 20
