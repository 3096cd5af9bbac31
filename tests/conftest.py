import os
import tempfile

import pytest


def pytest_configure(config):
    # Tests must neither see nor change the voices of whoever runs them.
    home = tempfile.TemporaryDirectory(prefix="voxpool-tests-")
    config.add_cleanup(home.cleanup)
    os.environ["VOXPOOL_HOME"] = home.name
    # With few cores, threads that spin while another process works only slow both down.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def engine():
    """The demo model on one CPU worker, for tests that leave it as they found it."""
    from voxpool import VoxCPM

    with VoxCPM.from_pretrained(devices=["cpu"]) as started:
        yield started
