"""A `voxpool serve` of the benchmark's own, on loopback, with voices that are gone afterwards."""

import io
import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import soundfile

from voxpool.checkpoint.config import ModelConfig
from voxpool.diagnostics.bench.clients import HOST, Target
from voxpool.errors import ConfigError
from voxpool.speech.voices.store import Voice, VoiceStore
from voxpool.system.processes import module_command

_VOICES = 50
_VOICES_ON_A_CPU = 4
_CLIP_SECONDS = 10
_CLIP_TEXT = (
    "When the last boat had left the harbour, we walked slowly up the hill, opened the windows of the old house, "
    "and listened to the sea."
)
_STOP_SECONDS = 10


class Totals(NamedTuple):
    """What a server has done up to a moment."""

    time: float
    cpu_seconds: float  # Of all its processes.
    audio_seconds: float  # That its workers have made.


class Server:
    """A running server. Making one waits until all its workers are ready."""

    def __init__(self, process: "subprocess.Popen[bytes]", port: int, key: str, voices: Path) -> None:
        self._process = process
        self._port = port
        self._key = key
        self._store = VoiceStore(voices)
        while not self._is_ready():
            if process.poll() is not None:
                raise ConfigError("The server did not start. Its reason is above.")
            time.sleep(0.2)
        self.model = ModelConfig.read(Path(json.loads(self._ask("/info"))["model"]["model_path"]))

    def workers(self) -> list[dict[str, Any]]:
        """Return each worker's state, as `/info` gives it."""
        return list(json.loads(self._ask("/info"))["workers"])

    def totals(self) -> Totals:
        """Return what the server has done so far."""
        top = psutil.Process(self._process.pid)
        cpu_seconds = 0.0
        for process in (top, *top.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                cpu_seconds += times.user + times.system
        now = time.monotonic()
        patches = sum(worker["patches"] for worker in self.workers())
        return Totals(now, cpu_seconds, patches * self.model.patch_seconds)

    def wait_until_idle(self) -> None:
        """Wait until no worker has anything left to speak."""
        while any(worker["running"] or worker["waiting"] for worker in self.workers()):
            time.sleep(0.1)

    def prepare(self, format: str) -> Target:
        """Save voices and use each once, so that no trial pays for that. Return what the clients need to know."""
        max_patches = round(_CLIP_SECONDS / self.model.patch_seconds)
        clip = {"target_text": _CLIP_TEXT, "seed": 0, "split": False, "max_generate_length": max_patches}
        audio = {name: self._ask("/generate", clip | {"response_format": name}) for name in {"pcm", format}}
        samples = np.frombuffer(audio["pcm"], "<i2") / 2**15
        names = self._save_voices(samples)
        for name in names:
            fields = {"target_text": "Gate 12.", "voice": name, "normalize": True, "max_generate_length": 2}
            self._ask("/generate", fields)
        bytes_a_second = len(audio[format]) / (len(samples) / self.model.sample_rate)
        return Target(self._port, self._key, names, format, bytes_a_second, self.model.patch_seconds)

    def _save_voices(self, samples: "np.ndarray[Any, Any]") -> list[str]:
        """Save the model's own speech as many voices, and return their names.

        Trained weights would not go on from noise. Each has its own level, so that no cache serves another's. Where the
        model has references, half are those. The others have a transcript, and are continued.
        """
        is_on_cpu = all(worker["device"] == "cpu" for worker in self.workers())
        names = [f"voice-{index}" for index in range(_VOICES_ON_A_CPU if is_on_cpu else _VOICES)]
        for index, name in enumerate(names):
            file = io.BytesIO()
            soundfile.write(file, samples * (1 - index / 100), self.model.sample_rate, "FLOAT", format="WAV")
            is_reference = self.model.is_v2 and index % 2 == 1
            self._store.save(name, Voice(file.getvalue(), None if is_reference else _CLIP_TEXT))
        return names

    def _is_ready(self) -> bool:
        """True if the server answers, and all its workers are ready."""
        try:
            self._ask("/ready")
            states = {worker["state"] for worker in self.workers()}
        except (OSError, ConfigError):
            return False
        return states == {"ready"}

    def _ask(self, path: str, fields: dict[str, object] | None = None) -> bytes:
        """Return the body of the answer to a GET, or to a POST if there are fields.

        Any status but 200 raises a `ConfigError`.
        """
        headers = {"X-API-Key": self._key, "Content-Type": "application/json"}
        with closing(HTTPConnection(HOST, self._port)) as connection:
            if fields:
                connection.request("POST", path, json.dumps(fields), headers)
            else:
                connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status != 200:
            raise ConfigError(f"The server answered {path} with {response.status}: {answer.decode()}")
        return answer


@contextmanager
def own_server(flags: list[str]) -> Iterator[Server]:
    """Run a server with any flags of `voxpool serve`. Those for its address, its key and its voices are overridden."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as voices:
        ours = ["--host", HOST, "--port", str(port), "--api-key", key, "--voices-dir", voices]
        process = subprocess.Popen(module_command("voxpool", "serve", "--log-level", "warning", *flags, *ours))
        try:
            yield Server(process, port, key, Path(voices))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
