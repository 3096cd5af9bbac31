"""A backend that needs no model and no torch, and a live server on it, for tests of the protocols."""

import asyncio
import itertools
import json
import socket
import sys
import threading
import zlib
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import tokenizers
import uvicorn

from tests.support.live_server import ServerClient, wait_until
from tests.support.processes import PATIENCE
from voxpool.checkpoint.adapter import AdapterFiles, read_adapter
from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import DEMO
from voxpool.errors import InvalidRequestError, OverloadedError
from voxpool.messages.counters import Admission, SharedCounters
from voxpool.messages.protocol import Load
from voxpool.messages.sequence import MIN_PATCHES
from voxpool.pool.backend import Backend
from voxpool.pool.stream import AdapterHandle, PatchStream
from voxpool.server import Settings
from voxpool.server.service import Service
from voxpool.server.transport.draining import DrainingServer
from voxpool.text.duration import estimate_seconds

_TOKENS = tokenizers.Tokenizer.from_file(str(DEMO / "tokenizer.json"))
_START = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import {__name__} as fake; fake.main()"
# For `serving`, in tests of the process itself: its signals, its log and its memory.
SERVE_FAKE = [sys.executable, "-c", _START, "serve", "--port", "0", "--model", "demo", "--devices", "cpu"]


class FakeBackend(Backend):
    """Has the demo model's shapes, and hums each text at once, for as long as it would take to say.

    The pitch follows from the sequence and its adapter, so equal requests sound equal and others differ.
    """

    on_cpu = True
    has_started = True
    max_positions = 4096

    def __init__(self, counters=None, index=0, **model_changes):
        self.counters = counters or SharedCounters(1, 1)
        self.index = index
        self.model = ModelConfig.read(DEMO).model_copy(update=model_changes)
        self.requests = []  # Every sequence that was submitted.
        self.is_frozen = False  # While it is, no sequence gets any audio.
        self.is_full = False
        self.pace = 1.0  # At 0.1, speech stops after a tenth of its time.
        self._streams = []
        self._adapters = {}
        self._ids = itertools.count()

    def texts(self):
        """What the model was asked to say, in small letters, with any prompt's words before it."""
        return [_TOKENS.decode(request.tokens).lower() for request in self.requests]

    def submit(self, request, adapter=None):
        self.requests.append(request)
        stream = PatchStream(next(self._ids), request, adapter, window=request.max_patches)
        self._streams.append(stream)
        asyncio.get_running_loop().call_soon(self._hum, stream)
        return stream

    def _hum(self, stream):
        if self.is_frozen:
            asyncio.get_running_loop().call_later(0.01, self._hum, stream)
            return
        self._streams.remove(stream)
        request, model = stream.request, self.model
        text = _TOKENS.decode(request.tokens).rpartition(")")[2]
        if request.prompt:  # The text opens with the prompt's words, which are taken to be one sentence.
            text = text.partition(". ")[2] or text
        wanted = max(MIN_PATCHES, round(self.pace * estimate_seconds(text) / model.patch_seconds))
        count = min(wanted, request.max_patches)
        given = (request.tokens, request.noise_key, request.sampling, request.reference, request.prompt)
        pitch = 100 + zlib.crc32(msgspec.msgpack.encode([given, stream.adapter and stream.adapter.id])) % 2000 / 10
        times = np.arange(count * model.patch_samples) / model.sample_rate
        syllables = 0.03 + 0.3 * np.cos(4 * np.pi * times) ** 2
        audio = (syllables * np.sin(2 * np.pi * pitch * times)).astype(np.float32).reshape(count, -1)
        patch = np.full(model.patch_bytes // 4, pitch / 300, np.float32).tobytes()
        outcomes = ["more"] * (count - 1) + ["stop" if count == wanted else "length"]
        for samples, outcome in zip(audio, outcomes, strict=True):
            if request.watch:  # No head follows the text, so word times are estimated.
                stream.attention.append(bytes(2 * len(request.watch.heads) * request.watch.num_tokens))
            stream.deliver(patch, samples, outcome)

    async def encode_audio(self, samples):
        num_patches = len(samples) // 4 // self.model.encoder_patch_samples
        return np.full(num_patches * self.model.patch_bytes // 4, zlib.crc32(samples) / 2**32, np.float32).tobytes()

    async def wait_for_model(self):
        return DEMO, self.model

    async def wait_for_ready(self):
        pass

    async def catch_up(self):
        pass

    def stats(self):
        load = msgspec.structs.asdict(Load(running=len(self._streams)))
        return [{"pid": 0, "device": "cpu", "state": "ready", "restarts": 0, "saturation": 0.0, **load}]

    def admit(self, priority, caller):
        if self.is_full:
            raise OverloadedError("The queue is full.")
        return Admission(self.counters, self.index, priority, caller)

    def adapter_versions(self):
        return {name: version for name, (version, _) in self._adapters.items()}

    def adapter(self, name):
        if name not in self._adapters:
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        return self._adapters[name][1]

    async def add_adapter(self, name, source, version="", alpha=None):
        files = source if isinstance(source, AdapterFiles) else read_adapter(source, alpha)
        self._adapters[name] = (version, AdapterHandle(zlib.crc32(files.weights + str(files.alpha).encode())))

    async def remove_adapter(self, name):
        self.adapter(name)
        del self._adapters[name]


def write_fake_adapter(folder, with_config=True):
    """An adapter that only the fake backend can use. Its folder's name makes it differ from others."""
    from safetensors.numpy import save_file

    folder.mkdir(parents=True)
    layer, value = "base_lm.layers.0.self_attn.q_proj", zlib.crc32(folder.name.encode())
    tensors = {f"{layer}.lora_A": np.full((2, 4), value, "f4"), f"{layer}.lora_B": np.ones((4, 2), "f4")}
    save_file(tensors, folder / "lora_weights.safetensors")
    if with_config:
        (folder / "lora_config.json").write_text(json.dumps({"lora_config": {"r": 2, "alpha": 4}}), "utf-8")
    return folder


class FakeServer(ServerClient):
    """A server on a thread of this process. Its log goes to pytest's `caplog`."""

    def __init__(self, service, backend, folder, port, key):
        super().__init__(folder, port, key)
        self.service = service
        self.backend = backend

    @contextmanager
    def workers_frozen(self):
        self.backend.is_frozen = True
        try:
            yield
        finally:
            self.backend.is_frozen = False


@contextmanager
def serving_fake(folder, *, key=None, backend=None, run_id=None, **settings):
    """Serve on a loopback port as `voxpool serve` does, with these settings, and with voices and usage in `folder`."""
    defaults = {"model": "demo", "voices_dir": folder / "voices", "api_key": ["spare-key", key] if key else []}
    if "keys_file" in settings:
        defaults["usage_db"] = folder / "usage.db"
    backend = backend or FakeBackend()
    service = Service(Settings(**defaults | settings), backend, run_id=run_id)
    server = uvicorn.Server(DrainingServer(service).config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        fake = FakeServer(service, backend, folder, listener.getsockname()[1], key)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive(), interval=0.002)
            assert service.is_loaded, service.start_failure
            with fake.http:
                yield fake
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def main():
    """Run the command line, with the fake backend in place of a server's workers."""
    from voxpool import cli
    from voxpool.server.process import launch

    launch.Service = partial(Service, backend=FakeBackend())
    cli.main()
