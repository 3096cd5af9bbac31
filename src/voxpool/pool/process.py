"""One worker process, and the socket to it."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from voxpool import protocol
from voxpool.children import module_command
from voxpool.config import home
from voxpool.errors import WorkerDiedError

_TICK_SECONDS = 0.25
_STARTUP_TIMEOUT_SECONDS = 900.0  # for one stage, such as reading the weights from a slow disk
_LONGEST_SOCKET_FOLDER = 70  # a Unix socket's whole path has about 100 bytes


class WorkerProcess:
    """Lives as long as `run`."""

    def __init__(self, launch: protocol.Launch) -> None:
        self.pid: int | None = None
        self.timeout = _STARTUP_TIMEOUT_SECONDS
        self._launch = launch
        self._silent_seconds = 0.0

    @property
    def has_ended(self) -> bool:
        return self._socket.closed

    def send(self, command: protocol.Command) -> None:
        """Never waits. What a dying worker misses, the pool sends again to another."""
        if not self.has_ended:
            self._socket.send(protocol.encode(command), copy=False)

    async def run(self, on_event: Callable[[protocol.Event, memoryview], None]) -> Exception:
        """Start the process and pass on its events. Returns why it ended; however this ends, the process is gone."""
        async with contextlib.AsyncExitStack() as cleanup:
            fits = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER and tempfile.gettempdir().isascii()
            self._folder = tempfile.mkdtemp(prefix="voxpool-", dir=None if fits else "/tmp")
            cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            # The process's shared context is never terminated: that can block while a dead peer's pipe winds down.
            self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
            cleanup.callback(self._socket.close)
            self._socket.linger = 0
            self._socket.hwm = 0  # credits bound what is in transit
            self._socket.bind(address := f"ipc://{self._folder}/socket")

            process, exited = self._spawn(msgspec.structs.replace(self._launch, address=address))
            cleanup.push_async_callback(asyncio.wait, [exited], timeout=10)
            cleanup.callback(process.kill)  # a worker has nothing to save
            watches = [asyncio.ensure_future(watch) for watch in (self._receive(on_event), self._watch_progress())]
            for watch in watches:
                cleanup.callback(watch.cancel)
            await asyncio.wait([*watches, exited], return_when=asyncio.FIRST_COMPLETED)
            return next(end.result() for end in (*watches, exited) if end.done())

    def _spawn(self, launch: protocol.Launch) -> tuple["subprocess.Popen[bytes]", "asyncio.Future[Exception]"]:
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[Exception] = loop.create_future()
        started: list[subprocess.Popen[bytes] | OSError] = []
        has_started = threading.Event()
        command = module_command("voxpool.worker", json.dumps(msgspec.structs.asdict(launch)))  # paths may not be UTF-8
        environment = {
            **dict.fromkeys(("TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), str(home() / "kernels")),
            "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin make a CPU worker ten times slower beside other work
            **os.environ,
        }

        # Linux kills the worker when the thread that started it ends, so this thread waits for it.
        def parent() -> None:
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=2, env=environment, start_new_session=True
                )
                started.append(process)
            except OSError as error:
                started.append(error)
                return
            finally:
                has_started.set()
            with process:
                cause = WorkerDiedError(_describe_exit(process.wait()))
            with contextlib.suppress(RuntimeError):  # the loop may be closed
                loop.call_soon_threadsafe(exited.set_result, cause)

        threading.Thread(target=parent, name="voxpool-worker-parent", daemon=True).start()
        has_started.wait()
        if isinstance(started[0], OSError):
            raise started[0]
        self.pid = started[0].pid
        return started[0], exited

    async def _receive(self, on_event: Callable[[protocol.Event, memoryview], None]) -> Exception:
        frames = await self._socket.recv_multipart(copy=False)
        shutil.rmtree(self._folder, ignore_errors=True)  # the connection outlives its file, and SIGKILL leaves none
        while True:
            self._silent_seconds = 0.0
            event = protocol.decode_event(frames[0].buffer)
            if isinstance(event, protocol.Crashed):
                return event.report.error()
            on_event(event, frames[-1].buffer)
            await asyncio.sleep(0)  # a backlog must not keep the readers from running
            frames = await self._socket.recv_multipart(copy=False)

    async def _watch_progress(self) -> Exception:
        # Counting ticks, not the clock, blames no worker for a time when this loop was blocked or suspended.
        while self._silent_seconds < self.timeout:
            await asyncio.sleep(_TICK_SECONDS)
            self._silent_seconds += _TICK_SECONDS
        return WorkerDiedError(f"it made no progress for {self.timeout:g} s, and was killed")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"it was killed by {name}" + (", as when the machine runs out of memory" if name == "SIGKILL" else "")
