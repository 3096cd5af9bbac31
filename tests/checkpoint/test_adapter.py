import json

import pytest

from voxpool.checkpoint.adapter import read_adapter
from voxpool.config import LoRAConfig
from voxpool.errors import CheckpointError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lora_weights.safetensors").write_bytes(b"weights")
    return tmp_path


def write_config(folder, **settings):
    (folder / "lora_config.json").write_text(json.dumps({"lora_config": settings}), encoding="utf-8")


def test_a_layer_that_the_model_would_leave_unadapted_takes_no_adapter():
    config = LoRAConfig(enable_proj=True, target_proj_modules=["stop_proj", "lm_to_dit_proj"])
    assert config.targets("lm_to_dit_proj")
    assert not config.targets("stop_proj")


def test_an_adapter_of_unknown_strength_is_refused_until_alpha_is_given(folder):
    for path in (folder, folder / "lora_weights.safetensors"):
        with pytest.raises(CheckpointError, match=r"no lora_config\.json.*--lora-alpha"):
            read_adapter(path)
        assert read_adapter(path, alpha=16).alpha == 16


@pytest.mark.parametrize("key", ["alpha", "lora_alpha"])
def test_alpha_comes_from_the_trainers_file_unless_it_is_given(folder, key):
    write_config(folder, r=8, **{key: 24})
    assert read_adapter(folder).alpha == 24
    assert read_adapter(folder, alpha=4.5).alpha == 4.5


@pytest.mark.parametrize("alpha", [float("nan"), float("inf"), 10**400, "16", True])
def test_an_alpha_that_is_no_finite_number_is_refused(folder, alpha):
    with pytest.raises(CheckpointError, match="finite number"):
        read_adapter(folder, alpha)
    write_config(folder, alpha=alpha)
    with pytest.raises(CheckpointError, match="alpha as a number"):
        read_adapter(folder)
