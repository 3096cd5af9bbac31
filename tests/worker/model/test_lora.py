import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import official
from tests.support.checkpoints import (
    ATTENTION,
    MLP,
    PROJECTIONS,
    add_outlier_channels,
    rewrite_checkpoint,
    write_adapter,
    write_merged,
)
from tests.support.engine import SMALL, LocalEngine, relative_error
from tests.support.listening import SENTENCES
from voxpool import CheckpointError, LoRAConfig
from voxpool.checkpoint.adapter import read_adapter
from voxpool.checkpoint.files import DEMO
from voxpool.messages.hardware import DeviceChoice
from voxpool.messages.sequence import noise_key
from voxpool.worker.model import linear

EVERYWHERE = LoRAConfig(
    max_loras=2, enable_proj=True, target_modules_lm=ATTENTION + MLP, target_modules_dit=ATTENTION + MLP
)
TEXT = "Good morning to you."


@pytest.mark.parametrize(
    ("device", "settings", "tolerance"),
    [
        ("cpu", {}, 1e-4),
        pytest.param("cuda:0", {}, 3e-2, marks=pytest.mark.gpu),
        pytest.param("cuda:0", {"dtype": "float16", "kernels": "torch"}, 3e-2, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_adapters_and_the_base_model_share_a_batch_and_each_equals_its_merged_weights(
    tmp_path, device, settings, tolerance
):
    model = DEMO
    folders = {
        0: write_adapter(tmp_path / "lm", model, 8, dit=False, strength=0.1),
        1: write_adapter(tmp_path / "dit", model, 32, seed=1),
        2: write_adapter(tmp_path / "all", model, 16, seed=2, modules=ATTENTION + MLP + PROJECTIONS),
    }
    engine = LocalEngine(model, device, lora_config=EVERYWHERE, **SMALL, **settings)  # fewer slots than adapters
    for key, folder in folders.items():
        engine.load_adapter(key, folder)
    prompt = engine.run([engine.request(TEXT, 9, 4)])[0].latents.tobytes()
    # The requests are the same, so the caches must tell the adapters apart.
    requests = [engine.request(TEXT, seed, 1, prompt=prompt) for seed in range(3)]
    keys = [None, *folders]
    takes = engine.run([request for request in requests for _ in keys], adapters=keys * 3)
    actual = {
        key: np.concatenate([take.latents for take in takes[index :: len(keys)]]) for index, key in enumerate(keys)
    }
    for key in keys:
        merged = model if key is None else write_merged(tmp_path / f"merged {key}", model, folders[key])
        plain = LocalEngine(merged, device, **SMALL, **settings)
        expected = np.concatenate([take.latents for take in plain.run(requests)])
        assert relative_error(actual[key], expected) < tolerance
        assert key is None or relative_error(actual[None], expected) > 0.09


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.thorough
def test_an_adapter_adds_little_to_the_error_of_8_bits(tmp_path, device, quantization):
    adapter = write_adapter(tmp_path / "adapter", rank=16, modules=ATTENTION + MLP + PROJECTIONS, strength=0.03)
    backend = DeviceChoice("cpu", "CPU", "float32", "torch", []) if device == "cpu" else None

    def first_patches(quantization):
        engine = LocalEngine(DEMO, device, backend, quantization=quantization, lora_config=EVERYWHERE, **SMALL)
        engine.load_adapter(0, adapter)
        requests = [engine.request(text, seed, 1) for seed, text in enumerate(SENTENCES[:12])]
        takes = engine.run(requests * 2, adapters=[None] * 12 + [0] * 12)
        return np.stack([take.latents for take in takes]).reshape(2, 12, -1)

    def error(actual, expected):  # A median, because any rounding can send a first patch somewhere else entirely.
        return np.median(list(map(relative_error, actual, expected)))

    base_rounded, adapted_rounded = first_patches(quantization)
    base, adapted = first_patches(None)
    assert error(adapted_rounded, adapted) < 1.5 * error(base_rounded, base) < error(base, adapted) / 2


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_adapter_follows_the_factors_that_quantising_moves_between_weights(tmp_path, monkeypatch, quantization):
    """All of the preparation for 8 bits is done, but not the rounding."""
    monkeypatch.setattr(linear, "quantize_weight", lambda matrix, *_: matrix)
    monkeypatch.setattr(linear, "CpuInt8Linear", lambda ops, weight, low_rank, _: linear.Linear(ops, weight, low_rank))
    model = rewrite_checkpoint(tmp_path / "model", DEMO, add_outlier_channels)
    adapter = write_adapter(tmp_path / "adapter", modules=ATTENTION + MLP, strength=0.001)
    backend = DeviceChoice("cpu", "CPU", "float32", "torch", [])
    latents = {}
    for setting in (quantization, None):
        engine = LocalEngine(model, "cpu", backend, quantization=setting, lora_config=EVERYWHERE, **SMALL)
        engine.load_adapter(0, adapter)
        base, adapted = engine.run([engine.request(TEXT, 1, 1)] * 2, adapters=[None, 0])
        latents[setting] = adapted.latents
        assert relative_error(adapted.latents, base.latents) > 1e-2
    assert relative_error(latents[quantization], latents[None]) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in Triton's interpreter")
@pytest.mark.thorough
def test_a_whole_step_with_an_adapter_is_the_same_through_the_kernels(tiny, tmp_path):
    pytest.importorskip("triton")
    model, takes = tiny("2", stops=False), {}
    adapter = write_adapter(tmp_path / "adapter", model, modules=ATTENTION + MLP + PROJECTIONS)
    settings = {"lora_config": EVERYWHERE, "inference_timesteps": 2, "max_model_len": 64}
    for kernels in ("triton", "torch"):
        engine = LocalEngine(model, backend=DeviceChoice("cpu", "CPU", "float16", kernels, []), **settings, **SMALL)
        engine.load_adapter(0, adapter)
        takes[kernels] = engine.run([engine.request("Hi.", 0, 1)] * 2, adapters=[None, 0])
    for take, expected in zip(*takes.values(), strict=True):
        assert relative_error(take.latents, expected.latents) < 3e-3
        assert relative_error(take.audio, expected.audio) < 3e-3
    assert relative_error(*(take.latents for take in takes["triton"])) > 3e-2


@torch.inference_mode()
def test_an_adapter_follows_the_rescaling_of_float16(tmp_path):
    def change(weights):
        add_outlier_channels(weights)
        for name, weight in weights.items():
            if name.startswith("base_lm.") and name.endswith("v_proj.weight"):
                weight.zero_()[:, 0] = 2.0**12
            elif name.startswith("base_lm.") and name.endswith("o_proj.weight"):
                weight *= 2.0**-12

    model = rewrite_checkpoint(tmp_path / "model", DEMO, change)
    adapter = write_adapter(tmp_path / "adapter", model, 8, dit=False, modules=["v_proj"], strength=20)
    values = []
    for engine in (LocalEngine(model, lora_config=LoRAConfig(), **each) for each in ({"dtype": "float16"}, {})):
        engine.load_adapter(0, adapter)
        engine.adapters[0].copy_to(0)
        layer = engine.runner.model.base_lm.layers[0]
        x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).to(layer.attention_norm.dtype)
        x[:, 0] = 0
        values.append(layer.qkv(x * layer.attention_norm, torch.tensor([0]))[:, -128:].float() * layer.attention_scale)
    assert relative_error(*values) < 2e-3


def test_the_official_trainers_tensors_give_the_official_result(tiny, tmp_path):
    settings = official.voxcpm2.LoRAConfig(enable_lm=True, enable_dit=True, enable_proj=True, r=4, alpha=12)
    folder = tiny("2")
    torch.manual_seed(0)  # The official model draws its lora_A as it is built.
    model = official.load_official(folder, tmp_path / "model", lora_config=settings)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.data.normal_(0, 0.05)
    save_file(model.get_lora_state_dict(), tmp_path / "lora_weights.safetensors")
    (tmp_path / "lora_config.json").write_text(json.dumps({"lora_config": settings.model_dump()}))
    latents, audio = official.generate(model, TEXT, None, noise_key(0), 5)
    engine = LocalEngine(folder, lora_config=LoRAConfig(enable_proj=True))
    engine.load_adapter(0, tmp_path)
    (take,) = engine.run([engine.request(TEXT, 0, 5)], adapters=[0])
    assert relative_error(take.latents, latents.ravel()) < 1e-3 and relative_error(take.audio, audio) < 1e-3


@pytest.fixture(scope="module")
def lora_engine():
    return LocalEngine(DEMO, lora_config=LoRAConfig())


@pytest.mark.parametrize("prefix", ["base_model.model.", "model.", "module."])
def test_prefixed_and_compiled_keys_in_a_pickle(lora_engine, tmp_path, prefix):
    folder = write_adapter(tmp_path / "adapter")
    lora_engine.load_adapter("plain", folder)
    tensors = load_file(folder / "lora_weights.safetensors")
    (folder / "lora_weights.safetensors").unlink()
    renamed = {
        prefix + name.replace(".estimator.", ".estimator._orig_mod."): tensor for name, tensor in tensors.items()
    }
    torch.save({"state_dict": renamed}, folder / "lora_weights.ckpt")
    lora_engine.load_adapter(prefix, folder)
    plain, prefixed = (
        lora_engine.run([lora_engine.request(TEXT, 0, 1)], adapters=[key])[0] for key in ("plain", prefix)
    )
    assert relative_error(prefixed.latents, plain.latents) < 1e-5


def test_alpha_may_be_called_lora_alpha(tmp_path):
    folder = write_adapter(tmp_path / "adapter")
    (folder / "lora_config.json").write_text(json.dumps({"lora_config": {"r": 8, "lora_alpha": 24}}))
    assert read_adapter(folder).alpha == 24


def test_another_models_adapter_gets_the_same_error_in_any_order_of_its_tensors(tiny, tmp_path):
    engine = LocalEngine(tiny("2"), lora_config=LoRAConfig())
    folder = write_adapter(tmp_path / "adapter")  # It has more layers than this model, and wider ones.
    tensors = sorted(load_file(folder / "lora_weights.safetensors").items())
    for ordered in (tensors, tensors[::-1]):
        torch.save(dict(ordered), folder / "ordered.ckpt")
        with pytest.raises(CheckpointError, match=r"for another model: base_lm.layers.0.self_attn.k_proj has"):
            engine.load_adapter("bad", folder / "ordered.ckpt")


def test_unusable_adapters_say_why(lora_engine, tiny, tmp_path):
    def with_tensor(name):
        file = write_adapter(tmp_path / name) / "lora_weights.safetensors"
        save_file(load_file(file) | {name: torch.ones(256)}, tmp_path / name / "more.safetensors")
        return tmp_path / name / "more.safetensors"

    cases = {
        "stop_proj, which voxpool cannot adapt": with_tensor("stop_proj.lora_A"),
        "lora_magnitude_vector, but": with_tensor("base_lm.layers.0.self_attn.q_proj.lora_magnitude_vector"),
        "lora_embedding_A, but": with_tensor("base_lm.embed_tokens.lora_embedding_A"),
        "stop_head.weight, but": with_tensor("stop_head.weight"),
        "lora_B.bias, but": with_tensor("base_lm.layers.0.self_attn.q_proj.lora_B.bias"),
        "for another model": write_adapter(tmp_path / "other", tiny("2"), 8),
        "max_lora_rank is 32": write_adapter(tmp_path / "wide", DEMO, 64),
        "lora_config does not enable": write_adapter(tmp_path / "mlp", modules=MLP),
        "not finite": write_adapter(tmp_path / "nan", strength=float("nan")),
        "no lora_A and lora_B": DEMO / "model.safetensors",
        "is not an adapter": DEMO,
    }
    for message, folder in cases.items():
        with pytest.raises(CheckpointError, match=message):
            lora_engine.load_adapter("bad", folder, alpha=16)
