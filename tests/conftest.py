import functools
import os
import tempfile
from pathlib import Path

import pytest


def pytest_configure(config):
    # Tests must neither see nor change the voices of whoever runs them.
    home = tempfile.TemporaryDirectory(prefix="voxpool-tests-")
    config.add_cleanup(home.cleanup)
    os.environ["VOXPOOL_HOME"] = home.name
    # librosa compiles through numba. Two processes that fill one numba cache at once can leave mismatched files in it,
    # which crash every later reader (numba/numba#10128), so each test process has its own.
    os.environ["NUMBA_CACHE_DIR"] = os.path.join(home.name, "numba")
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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(release)` is the folder of a small random checkpoint of that release's architecture."""
    from tests.support.official import write_tiny_checkpoint

    @functools.cache
    def checkpoint(release, stops=True):
        return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), release, stops)

    return checkpoint


@pytest.fixture(scope="session")
def releases():
    """A folder with OpenBMB's configs, tensor lists and tokenizer, which this repository does not hold."""
    folder = Path(os.environ.get("VOXPOOL_TEST_RELEASES", Path(__file__).parents[2] / "shared" / "models"))
    if not (folder / "voxcpm2" / "config.json").exists():
        pytest.skip("needs the releases' config.json and tokenizer files: set VOXPOOL_TEST_RELEASES")
    return folder
