"""Running a command apart from the machine: with loopback as its only network, and no process outliving it."""

import shutil
import subprocess

import pytest

_BUBBLEWRAP = ["bwrap", "--unshare-all", "--die-with-parent"]
_SYSTEM_FOLDERS = ["--dev", "/dev", "--proc", "/proc"]


def run_in_sandbox(command, *options, writable=False, **arguments):
    """`options` are bubblewrap's. Returns the command's output, or fails with it."""
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    sandbox = [*_BUBBLEWRAP, "--bind" if writable else "--ro-bind", "/", "/", *_SYSTEM_FOLDERS]
    if (trial := subprocess.run([*sandbox, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"needs namespaces: {trial.stderr.strip()}")
    line = [*sandbox, *map(str, options), *map(str, command)]
    result = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **arguments)
    assert result.returncode == 0, result.stdout
    return result.stdout
