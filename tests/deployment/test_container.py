"""The images' settings and health check, under the harshest conditions that a container is run in."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import soundfile

import voxpool
from tests.support.listening import SPEECH
from tests.support.sandbox import run_in_sandbox

DOCKER = Path(__file__).parents[2] / "docker"
VOLUME = "/mnt"  # stands for /data, which cannot be made in a read-only root
SESSION = """
set -e
! touch /tmp/probe /dev/shm/probe 2>/dev/null && ! whoami 2>/dev/null || exit 1
python "$HEALTHCHECK" && exit 1
voxpool serve &
until python "$HEALTHCHECK"; do kill -0 $!; sleep 0.5; done
curl -sS --fail-with-body 127.0.0.1:8000/v1/audio/voices -F name=narrator -F "audio_sample=@$CLIP"
curl -sS --fail 127.0.0.1:8000/v1/audio/speech -H 'Content-Type: application/json' -o speech.mp3 \
    -d '{"model": "any", "voice": "narrator", "input": "We sold 42 tickets."}'
kill $!
wait $!
"""


def image_variables():
    """What the stage that both images share sets, but for its PATH."""
    stage = (DOCKER / "Dockerfile").read_text().replace("\\\n", "").partition("AS service")[2]
    pairs = shlex.split(re.search(r"^ENV (.*)", stage, re.MULTILINE)[1].replace("/data", VOLUME))
    return dict(pair.split("=") for pair in pairs if not pair.startswith("PATH="))


@pytest.mark.thorough
def test_any_uid_serves_a_read_only_model_with_no_home_no_network_and_one_writable_folder(tmp_path):
    model = shutil.copytree(Path(voxpool.__file__).parent / "checkpoint" / "demo", tmp_path / "model")
    (volume := tmp_path / "volume").mkdir()
    environment = {
        **{name: os.environ[name] for name in ("PYTHONPATH", "OMP_WAIT_POLICY") if name in os.environ},
        **image_variables(),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "VOXPOOL_MODEL": str(model),
        "HEALTHCHECK": str(DOCKER / "healthcheck.py"),
        "CLIP": str(next(SPEECH.glob("*.wav"))),
    }
    options = ["--uid", 54321, "--gid", 54321, "--remount-ro", "/dev", "--bind", volume, VOLUME, "--chdir", VOLUME]
    log = run_in_sandbox(["sh", "-c", SESSION], *options, env=environment)
    assert "Traceback" not in log
    assert soundfile.info(volume / "speech.mp3").duration > 0.8
    assert {path.name for path in volume.iterdir()} - {"kernels"} == {"speech.mp3", "voices"}
