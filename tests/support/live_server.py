"""A real `voxpool serve` process on a free loopback port."""

import base64
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil
import websockets
from prometheus_client.parser import text_string_to_metric_families

from tests.support.listening import SPEECH
from tests.support.processes import PATIENCE, children_running

SERVE = [sys.executable, "-m", "voxpool", "serve", "--port", "0"]
# For tests that compare two answers byte for byte. A cache hit changes a product's rows, and so how BLAS rounds it.
REPEATABLE = "--no-enable-prefix-caching"


def clip_base64(speaker):
    return base64.b64encode((SPEECH / f"{speaker}.wav").read_bytes()).decode()


def wait_until(condition, seconds=PATIENCE, interval=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(interval)
    return result


def isolated_environment(folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VOXPOOL_", "NANOVLLM_"))}
    return inherited | {"VOXPOOL_HOME": str(folder / "home"), **variables}


class ServerClient:
    """What tests do with a server on a loopback port, whichever backend it has."""

    def __init__(self, folder, port, key):
        self.folder = folder
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(**self._client_options())

    def _client_options(self):
        # There is no TLS here, and loading the certificates would take longer than most tests.
        return {"base_url": self.url, "headers": self.headers, "timeout": PATIENCE, "trust_env": False, "verify": False}

    def async_http(self):
        return httpx.AsyncClient(**self._client_options())

    def websocket(self, path="/v1/audio/speech/stream", **options):
        options = {"additional_headers": self.headers, "proxy": None, "max_size": None, **options}
        return websockets.connect(f"ws://127.0.0.1:{self.port}{path}", **options)

    def generate(self, text, **fields):
        return self.http.post("/generate", json={"target_text": text, **fields})

    def workers(self):
        return self.http.get("/info").json()["workers"]

    def is_idle(self):
        return not any(worker[key] for worker in self.workers() for key in ("running", "waiting", "pages_used"))

    def inflight(self, route):
        return self.metric("inflight_requests", route=route)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"nanovllm_{name}" and labels.items() <= s.labels.items())


class LiveServer(ServerClient):
    """A `voxpool serve` process, whose log is a file."""

    def __init__(self, process, folder, key):
        self.process = process
        self.folder = folder
        port = int(wait_until(lambda: re.search(r"(?:Listening|running) on http://\S+:([1-9]\d+)", self.log))[1])
        super().__init__(folder, port, key)

    @property
    def log(self):
        return (self.folder / "server.log").read_text("utf-8")

    def wait_until_ready(self):
        def all_ready():
            assert self.process.poll() is None, self.log
            return self.http.get("/ready").is_success and all(worker["state"] == "ready" for worker in self.workers())

        wait_until(all_ready, 180, interval=0.1)

    def front_ends(self):
        """The processes, where there are several."""
        found = children_running("voxpool.server.process.frontend", self.process.pid)
        return sorted(found, key=lambda child: child.pid)

    @contextmanager
    def workers_frozen(self):
        """No speech is made in here, so whatever happens in here happens before it ends, on any machine."""
        workers = [psutil.Process(worker["pid"]) for worker in self.workers()]
        try:
            for worker in workers:
                worker.suspend()
            yield
        finally:
            for worker in workers:
                worker.resume()


@contextmanager
def serving(folder, *flags, key=None, command=SERVE, ready=True, **variables):
    environment = isolated_environment(folder, **variables, **({"VOXPOOL_API_KEY": f"spare-key,{key}"} if key else {}))
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen([*command, *map(str, flags)], env=environment, stdout=log, stderr=log, cwd=folder)
    try:
        server = LiveServer(process, folder, key)
        with server.http:
            if ready:
                server.wait_until_ready()
            yield server
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
