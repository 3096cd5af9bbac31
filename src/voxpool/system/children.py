"""A child process with a socket to it and a watchdog on it. Workers, front ends and helpers all run as one."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import msgspec
import zmq

from voxpool.system import sockets
from voxpool.system.processes import describe_exit, end_with_parent, start_process
from voxpool.system.signals import ignore_keyboard

T = TypeVar("T")

HEARTBEAT = b""  # A child that has nothing to say sends this as its sign of life.
_TICK_SECONDS = 0.25
_EXIT_SECONDS = 10.0


class ChildProcess:
    """A module that runs in a process of its own, and calls `join_parent`. It belongs to the running event loop.

    The child must speak first: what is sent to it before then is lost. It is killed when it has been silent for
    `timeout` seconds, when `asyncio.run` ends, and when this process ends.
    """

    def __init__(
        self,
        module: str,
        launch: object,
        on_message: Callable[[memoryview], None],
        timeout: float | None,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start the process, or raise `OSError`. `launch` goes to its standard input, where no other user sees it."""
        self._parent_pid = os.getpid()
        self._on_message = on_message
        self._timeout = timeout
        self._silent_seconds = 0.0
        with contextlib.ExitStack() as cleanup:
            try:
                socket, address = sockets.bind(zmq.PAIR, cleanup.enter_context(sockets.reserve()))
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from None
            self._channel = sockets.Channel(socket, self._receive)
            cleanup.callback(self._channel.close)
            # Unlike msgspec, `json` can carry a path that is not valid UTF-8.
            line = json.dumps([address, msgspec.to_builtins(launch)]).encode() + b"\n"
            self._process, self._exit_code = _start_in_thread(module, line, descriptors, environment or os.environ)
            self._cleanup = cleanup.pop_all()
        self.pid = self._process.pid
        self.ended = asyncio.ensure_future(self._watch())  # It gives the reason, such as "it exited with code 1".
        self.ended.add_done_callback(self._clean_up)

    def send(self, message: bytes) -> None:
        """Send a message without waiting. It is dropped if the process has ended."""
        self._channel.send(message)

    def set_timeout(self, seconds: float | None) -> None:
        """Allow the child this much silence from now on. None allows any."""
        self._timeout = seconds
        self._silent_seconds = 0.0

    def kill(self) -> None:
        """Kill the process, from any thread. In a fork of the parent, this does nothing."""
        if os.getpid() == self._parent_pid:  # The exit of a fork of the parent must not end the parent's children.
            self._process.kill()

    async def stop(self) -> None:
        """Kill the process, and wait up to 10 s until it has gone."""
        self.kill()
        await asyncio.wait([self._exit_code], timeout=_EXIT_SECONDS)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        """Count a message as a sign of life, and pass it on unless it is only that."""
        self._silent_seconds = 0.0
        if len(frames[0]):
            self._on_message(frames[0].buffer)

    async def _watch(self) -> str:
        """Wait until the process ends, or kill it for its silence. Return the reason."""
        # Counting ticks, and not reading the clock, blames no child for a time when this loop was blocked.
        while self._timeout is None or self._silent_seconds < self._timeout:
            await asyncio.wait([self._exit_code], timeout=_TICK_SECONDS)
            if self._exit_code.done():
                self._channel.read()
                return describe_exit(self._exit_code.result())
            self._silent_seconds += _TICK_SECONDS
        reason = f"it made no progress for {self._timeout:g} s, and was killed"
        await self.stop()
        return reason

    def _clean_up(self, _: object) -> None:
        """Leave no process and no socket, however the watch ended."""
        self.kill()
        self._cleanup.close()


def join_parent(launch_type: type[T]) -> tuple["zmq.Socket[bytes]", T]:
    """In a child: arrange to end with the parent. Return the socket to the parent, and the `launch` that it gave."""
    ignore_keyboard()
    address, launch = json.loads(end_with_parent())
    return sockets.connect(zmq.PAIR, address), msgspec.convert(launch, launch_type)


def _start_in_thread(
    module: str, line: bytes, descriptors: Sequence[int], environment: Mapping[str, str]
) -> tuple["subprocess.Popen[bytes]", "asyncio.Future[int]"]:
    """Start a process from a thread that lives as long as it does, and write `line` to its standard input.

    Return the process and its future exit code.
    """
    loop = asyncio.get_running_loop()
    exit_code: asyncio.Future[int] = loop.create_future()
    started: concurrent.futures.Future[subprocess.Popen[bytes]] = concurrent.futures.Future()

    def start_and_wait() -> None:
        try:
            process = start_process(module, descriptors, environment)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with process:
            assert process.stdin
            with contextlib.suppress(OSError):  # It may have died already.
                process.stdin.write(line)
            code = process.wait()
        with contextlib.suppress(RuntimeError):  # The loop may be closed.
            loop.call_soon_threadsafe(exit_code.set_result, code)

    threading.Thread(target=start_and_wait, name="voxpool-parent", daemon=True).start()
    return started.result(), exit_code
