"""Ray's defaults look for cloud metadata services and an outside address, so its checks run where none can be reached.

uv run --all-packages --extra ray pytest -m slow tests/deployment/test_ray_serve.py
"""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.support.sandbox import run_in_sandbox


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the deployment's `ray` extra")
def test_two_replicas_on_a_real_cluster():
    checks = Path(__file__).with_name("ray_cluster.py")
    print(run_in_sandbox([sys.executable, "-m", "pytest", "-xv", "--durations=0", checks], writable=True))
