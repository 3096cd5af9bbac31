"""However a program ends, its workers and their files go with it."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import PATIENCE, is_running, wait_until

SYNC = """
from voxpool import VoxCPM
server = VoxCPM.from_pretrained(devices=["cpu"])
stream = server.generate("These words keep the worker busy for a while. " * 6, split=False)
next(stream)
print(server.stats()["workers"][0]["pid"], flush=True)
"""
ASYNC_WHILE_STARTING = """
import asyncio
from voxpool import VoxCPM
async def main():
    server = VoxCPM.from_pretrained(devices=["cpu"])
    while not (workers := (await server.stats())["workers"]) or not workers[0]["pid"]:
        await asyncio.sleep(0.01)
    print(workers[0]["pid"], flush=True)
asyncio.run(main())
"""
ENDLESS_DOWNLOAD = """
import os, time
def snapshot_download(hub_id, **options):
    with open("weights.0123abcd.incomplete", "wb"):
        print(os.getpid(), flush=True)
        time.sleep(600)
"""
MANY_OPEN_STREAMS = """
others = [server.generate("These words are never read to their end.") for _ in range(8)]
for other in others:
    next(other)
"""
READ_ON = "for chunk in stream: pass\ninput()"
ENDINGS = {  # the program, and what it and its worker are sent
    "an exception without stop": (SYNC + MANY_OPEN_STREAMS + "1 / 0", None, None),
    "a loop that closes without stop": (ASYNC_WHILE_STARTING, None, None),
    "Ctrl-C": (SYNC + READ_ON, signal.SIGINT, None),
    "SIGKILL while the worker is frozen": (SYNC + READ_ON, signal.SIGKILL, signal.SIGSTOP),
}


@pytest.mark.thorough
@pytest.mark.model
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_worker_and_no_file_is_left(ending, tmp_path_factory):
    program, to_parent, to_worker = ENDINGS[ending]
    if to_worker and sys.platform != "linux":
        pytest.skip("only Linux can end a frozen child with its parent")
    scratch = tmp_path_factory.mktemp("t")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(scratch)}, **pipes
    ) as parent:
        worker = int(parent.stdout.readline())
        for pid, number in ((worker, to_worker), (parent.pid, to_parent)):
            if number:
                os.kill(pid, number)
        wait_until(lambda: not is_running(worker))
        errors = parent.communicate(timeout=PATIENCE)[1].decode()
    assert errors.count("Traceback") <= 1 and "died" not in errors, errors
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("command", "status"), [(["say", "Hello.", "-o", "a.wav"], 130), (["serve", "--port", "0"], 0)]
)
def test_ctrl_c_ends_a_download_and_deletes_its_partial_file(tmp_path, monkeypatch, command, status):
    (tmp_path / "huggingface_hub.py").write_text(ENDLESS_DOWNLOAD, "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    command = [sys.executable, "-m", "voxpool", *command, "--model", "someone/model", "--devices", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as parent:
        try:
            downloader = next(int(line) for line in parent.stderr if line.strip().isdigit())
            assert list(tmp_path.glob("*.incomplete"))
            parent.send_signal(signal.SIGINT)
            assert parent.wait(PATIENCE) == status
        finally:
            parent.kill()
        assert "Traceback" not in parent.stderr.read()
    assert not is_running(downloader) and not list(tmp_path.glob("*.incomplete"))
