"""The commands of the server's walkthroughs, run in one shell as a reader would run them."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from tests.support.live_server import isolated_environment, wait_until
from tests.support.processes import PATIENCE
from voxpool.server.accounts.limits import _seconds_to_next_month

pytestmark = [pytest.mark.model, pytest.mark.thorough]

WALKTHROUGHS = Path(__file__).parents[2] / "docs" / "walkthroughs"
PROLOGUE = "set -e\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"


@pytest.fixture
def port():
    """A port that stays bound, so that the system gives it to nobody else. A server may still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        number = holder.getsockname()[1]
        if sys.platform != "linux":  # Only Linux lets two sockets have it.
            holder.close()
        yield number


def follow(name, folder, port):
    """Run a page's shell blocks on this port, with its Python block saved as agent.py. Return what they print."""
    page = (WALKTHROUGHS / name).read_text("utf-8").replace("8000", str(port))
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (folder / "agent.py").write_text("".join(code for language, code in blocks if language == "python"), "utf-8")
    script = PROLOGUE + "".join(code for language, code in blocks if language == "bash")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = isolated_environment(folder, PATH=path, no_proxy="127.0.0.1", VOXPOOL_INFERENCE_TIMESTEPS="4")
    result = subprocess.run(["bash", "-c", script], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_voice_agent_is_interrupted_and_knows_what_was_heard(tmp_path, port):
    cut, whole = re.findall(r"Heard: (.*)", follow("voice-agent.md", tmp_path, port))
    assert cut.startswith("We have") and whole == "Of course. It is booked."
    assert soundfile.info(tmp_path / "call.wav").duration > 2


def test_the_service_keeps_its_customers_apart_limits_them_and_bills_them(tmp_path, port):
    wait_until(lambda: _seconds_to_next_month() > 2 * PATIENCE, 3 * PATIENCE, interval=1)  # Bob's limit is a month's.
    printed = follow("service.md", tmp_path, port)
    assert "There is no saved voice named 'host'" in printed and "quota_exceeded" in printed
    assert all(soundfile.info(tmp_path / name).duration > 0.8 for name in ("alice.mp3", "bob.mp3"))
    bills = [line.split(",")[:3] for line in (tmp_path / "bills.csv").read_text("utf-8").splitlines()]
    assert bills == [["key", "requests", "characters"], ["alice", "1", "25"], ["bob", "1", "25"]]
    assert not list((tmp_path / "voices").rglob("host.voice"))
