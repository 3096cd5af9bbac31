import pytest
import torch

from tests.support.engine import relative_error
from voxpool.ops.reference import Ops


@pytest.mark.parametrize("rows", [1, 10])
@torch.inference_mode()
def test_the_cpus_product_for_full_size_weights(rows):
    x, weight = torch.randn(rows, 1024), torch.randn(2560, 1024)
    assert relative_error(Ops().linear(x, weight), x.double() @ weight.double().T) < 1e-5
