"""Programs for the official package, after changing one import."""

from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import official
from tests.support.checkpoints import MLP, write_adapter
from tests.support.commands import fake  # noqa: F401
from tests.support.engine import relative_error
from tests.support.speaking import clip
from voxpool import CheckpointError, LoRAConfig
from voxpool.checkpoint.files import DEMO
from voxpool.official import VoxCPM

pytestmark = pytest.mark.model

CLIP, TRANSCRIPT = str(clip("woman")[0]), clip("woman")[1]
CALLS = {
    "plain": {"text": "Good\nday.", "cfg_value": 2.0, "inference_timesteps": 10},
    "described": {"text": "(a man)Hello."},
    "styled clone": {"text": "(calm)Hello.", "reference_wav_path": CLIP},
    "closest clone": {"text": "Hello.", "prompt_wav_path": CLIP, "prompt_text": TRANSCRIPT, "reference_wav_path": CLIP},
}


@pytest.fixture(scope="module")
def ours():
    model = VoxCPM.from_pretrained("demo", load_denoiser=False, device="cpu", lora_config=LoRAConfig())
    yield model
    model.engine.stop()


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    import voxcpm

    model = voxcpm.VoxCPM.__new__(voxcpm.VoxCPM)  # its constructor would load the weights as bfloat16
    model.tts_model, model.denoiser = official.load_official(DEMO, tmp_path_factory.mktemp("official")), None
    return model


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_with_no_noise_the_audio_is_the_official_packages(ours, theirs, call):
    with mock.patch("torch.randn", torch.zeros), official.reading_clips_plainly():
        expected = theirs.generate(**call, max_len=6, retry_badcase=False)
    assert relative_error(ours.generate(**call, max_len=6, temperature=0), expected) < 1e-3
    assert ours.tts_model.sample_rate == theirs.tts_model.sample_rate


def test_the_stream_is_the_whole_waveform_in_pieces(ours):
    chunks = list(ours.generate_streaming("Hello.", seed=1))
    assert len(chunks) > 3
    np.testing.assert_array_equal(np.concatenate(chunks), ours.generate("Hello.", seed=1))


def test_a_text_that_is_split_is_not_cut_at_the_official_limit_of_one_sequence(ours):
    text = 'Hi. <break time="60s"/> ' * 6 + "Bye."  # The limit is 328 s in this model.
    assert len(ours.generate(text, split=True, seed=1)) > 360 * ours.tts_model.sample_rate


def test_an_adapter_is_loaded_switched_and_unloaded(ours, tmp_path):
    def speak():
        return ours.generate("Hello.", seed=1, max_len=2).tobytes()

    base = speak()
    assert ours.lora_enabled
    loaded, skipped = ours.load_lora(adapter := write_adapter(tmp_path / "adapter"))
    assert (loaded, skipped) == (sorted(load_file(adapter / "lora_weights.safetensors")), [])
    assert speak() != base
    ours.set_lora_enabled(False)
    assert speak() == base
    ours.set_lora_enabled(True)
    ours.unload_lora()
    assert speak() == base
    (adapter / "lora_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"lora_config\.json"):
        ours.load_lora(adapter)


@pytest.mark.parametrize("rank", [8, 64])
def test_an_adapter_that_is_given_alone_gets_room_and_so_does_a_usual_one(request, tmp_path, rank):
    backend = request.getfixturevalue("fake")
    VoxCPM.from_pretrained(
        "demo", lora_weights_path=write_adapter(tmp_path / "a", rank=rank, modules=MLP)
    ).engine.stop()
    room = backend.configs[0].lora_config
    assert room.max_lora_rank == max(rank, 32)
    assert room.targets("base_lm.layers.0.mlp.up_proj") and room.targets("base_lm.layers.0.self_attn.q_proj")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"inference_timesteps": 4}, "inference_timesteps=4 to from_pretrained"),
        ({"min_len": 9}, "Leave them out"),
        ({"prompt_text": "Hi."}, "both or neither"),
        ({"voice": "nova", "reference_wav_path": CLIP}, "not both"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_do(ours, options, advice):
    with pytest.raises(ValueError, match=advice):
        ours.generate("Hello.", **options)
