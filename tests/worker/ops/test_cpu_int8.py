"""int8 products on a CPU, and the small operations between them, against the same in PyTorch."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.engine import relative_error
from voxpool.worker.ops.cpu_int8 import CpuInt8Product, signed_weights_are_exact
from voxpool.worker.ops.onnx_ops import OnnxOps
from voxpool.worker.ops.quantized import quantize_weight, rotate_blocks
from voxpool.worker.ops.reference import Ops

pytestmark = pytest.mark.model

# It stops at the import, so that nothing could be sent even if the variable were missing.
PRINT_SETTING_AT_IMPORT = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
import voxpool.worker.ops.cpu_int8
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["unsigned", "this CPU's choice"])
def signed(request):
    return request.param != "unsigned" and signed_weights_are_exact()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "depth"), [(1, 1024), (22, 576), (5, 96)])
def test_the_product_equals_the_reference(signed, gated, rows, depth):
    x = torch.randn(rows, depth) * torch.randn(rows, 1).exp()
    weight = quantize_weight(torch.randn(96, depth) * torch.rand(96, 1) * depth**-0.5, "int8", torch.float32, gated)
    expected = Ops().gated(x, weight) if gated else Ops().linear(x, weight)
    assert relative_error(CpuInt8Product(weight, gated, signed)(x), expected) < 1e-3  # A tie may round either way.


def test_the_largest_integers_do_not_overflow(signed):
    signs = rotate_blocks(torch.randn(16, 4096).sign())  # Each of these rounds to 127 or to -127.
    product = CpuInt8Product(quantize_weight(signs, "int8", torch.float32), False, signed)
    assert relative_error(product(signs), signs @ signs.T) < 1e-5


def test_a_row_does_not_depend_on_the_others(signed):
    x = torch.randn(3, 128) * torch.tensor([[1.0], [1e6], [0.0]])
    product = CpuInt8Product(quantize_weight(torch.randn(32, 128), "int8", torch.float32), False, signed)
    together = product(x)
    assert relative_error(together[:1], product(x[:1])) < 1e-6
    assert not together[2].any()


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_add_norm_equals_the_reference(size):
    arguments = (size * torch.randn(5, 192), size * torch.randn(1, 5, 192), 0.3, torch.randn(192), 1e-5)
    for actual, expected in zip(OnnxOps().add_norm(*arguments), Ops().add_norm(*arguments), strict=True):
        assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(
    ("length", "heads", "dim", "queries"), [(11, 16, 128, range(11)), (9, 16, 64, range(5, 9)), (5, 2, 64, range(1))]
)
def test_local_attention_equals_the_reference(length, heads, dim, queries):
    ops = OnnxOps()
    for sequences in (3, 1):
        rope = ops.prepare_rope(torch.randn(32, dim), torch.float32)
        arguments = (torch.randn(sequences, length, heads + 4, dim), rope, heads, queries)
        assert relative_error(ops.local_attention(*arguments), Ops().local_attention(*arguments)) < 1e-5


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output([sys.executable, "-c", PRINT_SETTING_AT_IMPORT], env=environment, text=True)
    assert printed.strip() == "1"
