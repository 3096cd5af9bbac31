"""The one loop that starts a child process again whenever it dies. Workers and front ends both use it."""

import asyncio
import errno
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from voxpool.errors import WorkerDiedError
from voxpool.messages import protocol
from voxpool.pool.calls import Calls
from voxpool.system.children import ChildProcess

logger = logging.getLogger("voxpool")

_MAX_FAILURES = 5  # After this many in a row, the process stays down.
_FIRST_BACKOFF_SECONDS = 0.25
_START_STAGE_SECONDS = 900.0  # For one stage of a start, such as reading the weights from a slow disk.
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}
_SHORTAGE_SECONDS = 1.0


class RestartedProcess(ABC):
    """A child process that is replaced when it dies. A subclass says how to start it and what a death means."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.restarts = 0
        self.calls = Calls(self.send)
        self._child: ChildProcess | None = None
        self._crash: Exception | None = None

    @property
    @abstractmethod
    def name(self) -> str:
        """How the log begins a sentence about it, such as "The worker on cuda:0"."""

    @abstractmethod
    async def run_once(self) -> Exception:
        """Run one process through `_run_module`, and return why it ended."""

    @abstractmethod
    def on_message(self, message: protocol.Message) -> None:
        """Handle a message from the running process."""

    @abstractmethod
    def wants_restart(self, error: Exception) -> bool:
        """True if a process that ended in this way should be replaced. This raises if the whole pool must end."""

    @abstractmethod
    def was_healthy(self) -> bool:
        """True if the process that just ended had worked, so that earlier failures no longer count."""

    @abstractmethod
    def on_death(self, cause: str, verdict: str | None) -> None:
        """Note that the process has died. `verdict` is None if it will be restarted, and otherwise says why not."""

    def send(self, message: protocol.Message) -> None:
        """Send a message to the running process, if there is one."""
        if self._child:
            self._child.send(protocol.encode(message))

    async def keep_running(self) -> None:
        """Run one process after another, with a wait that doubles after each failure in a row.

        It returns after five such failures, or when no restart is wanted.
        """
        failures = 0
        while True:
            is_shortage = False
            try:
                error = await self.run_once()
            except OSError as cause:
                error = WorkerDiedError(f"it could not be started ({cause})")
                is_shortage = cause.errno in _SHORTAGES
            if not self.wants_restart(error):
                return
            if is_shortage:  # The machine lacks files, memory or processes. That may pass, and is no failure of ours.
                logger.error("%s is down: %s. Trying again.", self.name, error)
                await asyncio.sleep(_SHORTAGE_SECONDS)
                continue
            failures = 1 if self.was_healthy() else failures + 1
            death = f"{self.name} (pid {self.pid}) died: {str(error).rstrip('.')}."
            verdict = f"That is {failures} failures in a row, so it stays down." if failures >= _MAX_FAILURES else None
            logger.error("%s %s", death, verdict or "Restarting it.")
            self.on_death(death, verdict)
            if verdict:
                return
            await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** (failures - 1))
            self.restarts += 1

    async def _run_module(
        self, module: str, launch: object, descriptors: Sequence[int], environment: Mapping[str, str] | None = None
    ) -> Exception:
        """Run a module as the child until it ends, and return why it did. However this ends, the process is gone."""
        self._crash = None
        self.pid = None
        child = ChildProcess(module, launch, self._receive, _START_STAGE_SECONDS, descriptors, environment)
        self._child = child
        self.pid = child.pid
        try:
            reason = await child.ended
        finally:
            self._child = None
            await child.stop()
        return self._crash or WorkerDiedError(reason)

    def _set_timeout(self, seconds: float) -> None:
        """Have the running process killed if it is ever silent for this long."""
        if self._child:
            self._child.set_timeout(seconds)

    def _receive(self, data: memoryview) -> None:
        """Handle replies and crashes, and leave other messages to the subclass."""
        if self._child is None:
            return
        message = protocol.decode_from_child(data)
        if isinstance(message, protocol.Crashed):
            self._crash = message.report.error()
            self._child.kill()
        elif isinstance(message, protocol.Reply):
            self.calls.on_reply(message)
        else:
            self.on_message(message)
