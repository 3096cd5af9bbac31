import pytest
import torch

from tests.support.engine import LocalEngine, relative_error
from voxpool.worker.ops import dense

pytestmark = pytest.mark.model


@pytest.mark.parametrize("rows", [1, 10, 256])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-3)])
@torch.inference_mode()
def test_the_cpus_product_for_full_size_weights(rows, dtype, tolerance):
    torch.manual_seed(0)
    x = torch.randn(rows, 2048, dtype=dtype)[:, ::2]
    weight = torch.randn(2560, 1024, dtype=dtype)
    bias = torch.randn(2560, dtype=dtype)
    product = dense.dense_product(x, dense.pack_weight(weight), dtype, bias)
    assert relative_error(product, x.double() @ weight.double().T + bias) < tolerance


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_a_model_speaks_the_same_with_packed_weights(tiny, monkeypatch, dtype, tolerance):
    plain = LocalEngine(tiny("2", stops=False), dtype=dtype)
    monkeypatch.setattr(dense, "_LEAST_PACKED_SIZE", 0)
    packed = LocalEngine(tiny("2", stops=False), dtype=dtype)
    is_packed = [each.runner.model.base_lm.layers[0].qkv.weight.is_mkldnn for each in (plain, packed)]
    assert is_packed == [False, dtype == "float32" or dense.cpu_has_bfloat16()]
    # In 16 bits, only a first patch can be compared, since rounding sends the later ones elsewhere.
    requests = [plain.request("Good morning.", seed, 4 if dtype == "float32" else 1) for seed in range(2)]
    for take, expected in zip(packed.run(requests, every=1), plain.run(requests), strict=True):
        assert relative_error(take.audio, expected.audio) < tolerance
