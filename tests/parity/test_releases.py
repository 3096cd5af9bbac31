"""The real releases' configs, tensor lists and tokenizer."""

import json

import pytest
import torch

from voxpool.checkpoint.config import ModelConfig
from voxpool.model.linear import Builder
from voxpool.model.vae import VAEDecoder, VAEEncoder
from voxpool.model.voxcpm import SpeechModel
from voxpool.ops.reference import Ops
from voxpool.text.tokenizer import Tokenizer

NAMES = ["voxcpm-0.5b", "voxcpm1.5", "voxcpm2"]


class RecordedWeights:
    """Notes what the loader asks for. Only the time MLPs, which run while loading, get real memory."""

    device = torch.device("cpu")

    def __init__(self):
        self.shapes = {}

    def take(self, name, *shape, dtype=torch.float32):
        assert name not in self.shapes
        self.shapes[name] = list(shape)
        return torch.zeros(shape, dtype=dtype, device="cpu" if "time_mlp" in name else "meta")


def listed(path):
    return {name: json.loads(shape) for name, shape, _ in (line.split("\t") for line in path.read_text().splitlines())}


@pytest.mark.parametrize("name", NAMES)
def test_the_loader_expects_exactly_the_published_tensors(releases, name):
    config, weights, vae = ModelConfig.read(releases / name), RecordedWeights(), RecordedWeights()
    SpeechModel(Builder(weights, Ops(), torch.float32), config, 64, 10)
    VAEDecoder(vae, config, Ops(), torch.float32), VAEEncoder(vae, config)
    assert weights.shapes == listed(releases / name / "model_tensors.tsv")
    assert vae.shapes == listed(releases / name / "audiovae_tensors.tsv")


@pytest.mark.parametrize(
    ("name", "rates", "seconds", "receptive"),
    list(zip(NAMES, [(16000, 16000), (44100, 44100), (16000, 48000)], [0.08, 0.16, 0.16], [10, 6, 5], strict=True)),
)
def test_figures_derived_from_the_config(releases, name, rates, seconds, receptive):
    config = ModelConfig.read(releases / name)
    assert (config.encoder_sample_rate, config.sample_rate) == rates
    assert (config.patch_seconds, config.receptive_patches) == (seconds, receptive)


def test_the_tokenizer_gives_the_official_ids(releases):
    tokenizer = Tokenizer(releases / "voxcpm2", 73448)
    for vector in json.loads((releases / "voxcpm2" / "token_vectors.json").read_text()):
        assert tokenizer.encode(vector["text"]) == vector["ids"]
    assert tokenizer.encode(" Hello \r\n\t world. ") == tokenizer.encode("Hello world.")
    markers = tokenizer.encode("<|audio_start|> <s> </s> <|im_end|>")
    assert not {1, 2, 101, 73440} & set(markers)
