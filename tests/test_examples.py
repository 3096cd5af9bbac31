"""The README's code and examples/, run as a reader would run them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.live_server import isolated_environment, serving
from tests.support.playback import play

pytestmark = pytest.mark.model

ROOT = Path(__file__).parents[1]
WITH_ENGINE = {"audiobook.py": ["book.m4b"], "batch.py": ["doors.wav", "end.wav", "step.wav"]}
WITH_SERVER = {"openai_client.py": ["order.mp3"], "voice_agent.py": ["reply.wav"]}
WITH_FRAMEWORK = {"pipecat_agent.py": "pipecat", "livekit_agent.py": "livekit.plugins.cartesia"}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "--model", "demo") as server:
        yield f"127.0.0.1:{server.port}"


def speech_from(command, folder):
    """Run the command in an empty folder, and name the audio files that it wrote, none of which may be silent."""
    subprocess.run(command, cwd=folder, env=isolated_environment(folder, no_proxy="127.0.0.1"), check=True)
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".wav", ".mp3", ".m4b"))
    for file in files:
        samples, rate = play(file.read_bytes(), file.suffix[1:])
        assert len(samples) > 0.4 * rate
        assert np.std(samples) > 0.005
    return [file.name for file in files]


def readme_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_every_example_is_run_here():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*WITH_ENGINE, *WITH_SERVER, *WITH_FRAMEWORK}


@pytest.mark.parametrize("name", WITH_ENGINE)
@pytest.mark.thorough
def test_an_example_with_its_own_engine_speaks(name, tmp_path):
    assert speech_from([sys.executable, ROOT / "examples" / name], tmp_path) == WITH_ENGINE[name]


@pytest.mark.thorough
@pytest.mark.parametrize("name", WITH_SERVER)
def test_an_example_that_calls_a_server_speaks(name, address, tmp_path):
    assert speech_from([sys.executable, ROOT / "examples" / name, address], tmp_path) == WITH_SERVER[name]


@pytest.mark.clients
@pytest.mark.parametrize("name", WITH_FRAMEWORK)
def test_an_example_for_a_framework_speaks(name, address, tmp_path):
    pytest.importorskip(WITH_FRAMEWORK[name])
    assert speech_from([sys.executable, ROOT / "examples" / name, address], tmp_path) == ["reply.wav"]


def test_the_readmes_python_speaks(tmp_path):
    (code,) = readme_blocks("python")
    assert speech_from([sys.executable, "-c", code], tmp_path)


def test_the_readmes_curl_call_speaks(address, tmp_path):
    (call,) = re.findall(r"^curl .*", "".join(readme_blocks("bash")).replace("\\\n", ""), re.MULTILINE)
    call, replaced = re.subn(r"(127\.0\.0\.1|localhost):8000", address, call)
    assert replaced == 1
    assert speech_from(["sh", "-c", call], tmp_path)


def test_the_readmes_first_command_speaks(tmp_path):
    arguments = re.search(r"uv run voxpool (say .*)", "".join(readme_blocks("bash")))[1]
    assert speech_from(["sh", "-c", f'"$0" -m voxpool {arguments}', sys.executable], tmp_path) == ["hello.mp3"]
