"""A worker's life: the pool starts this module with a `Launch` as JSON."""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import zmq

from voxpool import protocol
from voxpool.config import EngineConfig
from voxpool.errors import VoxpoolError

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """The parent holds our standard input open. On Linux the kernel also helps, in case we are frozen or stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _serve(launch: protocol.Launch, socket: "zmq.Socket[bytes]") -> None:
    def report(stage: str) -> None:
        socket.send(protocol.encode(protocol.Starting(stage)))

    report("Importing PyTorch")
    import torch

    from voxpool.hardware import choose_backend
    from voxpool.runtime.probe import probe
    from voxpool.runtime.startup import load
    from voxpool.worker.loop import Worker

    config = EngineConfig.model_validate_json(launch.config)
    backend = choose_backend(probe(), launch.device, config)
    torch.set_num_threads(max(1, torch.get_num_threads() // launch.workers_on_device))
    with torch.inference_mode():
        loaded = load(Path(launch.folder), config, backend, launch.workers_on_device, launch.is_restart, report)
        worker = Worker(socket, loaded, config)
        socket.send(protocol.encode(protocol.Ready(backend, loaded.max_positions)))
        worker.run()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with_parent()
    launch = protocol.Launch(**json.loads(sys.argv[1]))
    socket = zmq.Context().socket(zmq.PAIR)
    socket.hwm = 0  # credits bound what is in transit
    socket.connect(launch.address)
    try:
        _serve(launch, socket)
    except Exception as error:
        if not isinstance(error, VoxpoolError):
            logging.getLogger("voxpool").exception("The worker on %s failed.", launch.device)
        socket.send(protocol.encode(protocol.Crashed(protocol.ErrorReport.of(error))))
        threading.Event().wait(10)  # the pool ends us once it has read why
    os._exit(1)


main()
