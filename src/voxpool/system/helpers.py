"""A child process that answers requests, for work that would hold the GIL or must import torch.

The parent makes a `Helper` and awaits `ask`. The helper's module ends with a call of `answer_requests`.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

from voxpool.errors import VoxpoolError
from voxpool.system.children import ChildProcess, join_parent

Request = TypeVar("Request")
Answer = TypeVar("Answer")

_MAX_DEATHS = 2  # A request that this many processes have died over may be what kills them.
_NO_ANSWER = msgspec.Raw(msgspec.msgpack.encode(None))


class HelperError(VoxpoolError, RuntimeError):
    """A helper could not answer. The message is the cause alone, for the caller to put into a sentence."""


class HelperDiedError(HelperError):
    """A helper's process died or froze over a request, and so did the process that replaced it."""


class _Reply(msgspec.Struct, array_like=True):
    """An answer, or why there is none. A helper's first reply has no answer, and says whether it has started."""

    answer: msgspec.Raw
    error: str | None = None


@dataclass
class _Pending(Generic[Answer]):
    """A request that has not been answered yet."""

    message: bytes
    answer: "asyncio.Future[Answer]"
    num_deaths: int = 0


class Helper(Generic[Answer]):
    """A module that answers requests in order, in a process of its own. It is used from one event loop.

    The process starts when it is first needed. If it dies or freezes, a new one gets the requests that are unanswered.
    Requests and answers are anything that msgspec can encode.
    """

    def __init__(
        self,
        module: str,
        answer_type: type[Answer],
        *,
        start_seconds: float | None = None,
        answer_seconds: float | None = None,
        launch: object = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """A process that takes longer than these times is killed. `environment` is added to this process's own."""
        self.is_ready = False  # True while its process has started and is alive.
        self._module = module
        self._decode_answer = msgspec.msgpack.Decoder(answer_type).decode
        self._start_seconds = start_seconds
        self._answer_seconds = answer_seconds
        self._launch = launch
        self._environment = environment or {}
        self._child: ChildProcess | None = None
        self._start_error: str | None = None
        self._waiting: deque[_Pending[Answer]] = deque()
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        """The id of its process, while it has one."""
        return self._child.pid if self._child else None

    @property
    def backlog(self) -> int:
        """How many requests the process has yet to answer, even those that were cancelled."""
        return len(self._waiting)

    def start(self) -> None:
        """Start the process unless it runs, so that no request need wait for that. If it cannot, this raises."""
        if self._is_closed:
            raise HelperError("it was stopped")
        if self._child is None:
            environment = {**os.environ, **self._environment}
            try:
                self._child = ChildProcess(
                    self._module, self._launch, self._receive, self._start_seconds, environment=environment
                )
            except OSError as error:
                raise HelperDiedError(f"its process could not be started ({error})") from None
            self._child.ended.add_done_callback(self._on_end)

    def ask(self, request: object) -> "asyncio.Future[Answer]":
        """Return the future answer to a request, of which this keeps its own copy. A failure is a `HelperError`."""
        message = msgspec.msgpack.encode(request)
        self.start()
        assert self._child
        if self.is_ready:
            self._child.send(message)
            if not self._waiting:
                self._child.set_timeout(self._answer_seconds)
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Pending(message, answer))
        return answer

    def close(self) -> None:
        """Kill the process for good, from any thread. Requests that wait for an answer fail."""
        self._is_closed = True
        child = self._child
        if child:
            child.kill()

    async def stop(self) -> None:
        """Close it, and wait until its process has gone."""
        self.close()
        if self._child:
            await self._child.stop()

    def _receive(self, message: memoryview) -> None:
        """Take the report that the process has started, or else the answer to the oldest request."""
        assert self._child
        reply = msgspec.msgpack.decode(message, type=_Reply)
        if self.is_ready:
            self._deliver(reply)
        elif reply.error is None:
            self.is_ready = True
            for request in self._waiting:
                self._child.send(request.message)
        else:
            self._start_error = reply.error
            self._child.kill()
        self._child.set_timeout(self._answer_seconds if self._waiting else None)

    def _deliver(self, reply: _Reply) -> None:
        """Give a reply to the oldest request, unless that was cancelled."""
        answer = self._waiting.popleft().answer
        if answer.done():
            return
        if reply.error is None:
            answer.set_result(self._decode_answer(reply.answer))
        else:
            answer.set_exception(HelperError(reply.error))

    def _on_end(self, ended: "asyncio.Future[str]") -> None:
        """Forget a process that has ended. Its unanswered requests go to a new one, unless they must fail."""
        # A process works on its oldest request. One that had not started may never start, for any of them.
        suspects = list(self._waiting)[:1] if self.is_ready else list(self._waiting)
        start_error = self._start_error
        self._child = None
        self._start_error = None
        self.is_ready = False
        if self._is_closed or ended.cancelled():
            self._fail(self._waiting, HelperError("it was stopped"))
        elif start_error:
            self._fail(self._waiting, HelperError(start_error))
        else:
            for request in suspects:
                request.num_deaths += 1
            culprits = [request for request in suspects if request.num_deaths >= _MAX_DEATHS]
            self._fail(culprits, HelperDiedError(f"its process ended: {ended.result()}"))
        if self._waiting:
            try:
                self.start()
            except HelperError as error:
                self._fail(self._waiting, error)

    def _fail(self, requests: Iterable[_Pending[Answer]], error: HelperError) -> None:
        """End some requests with an error, and forget all that have ended. Call it only while there is no process."""
        for request in requests:
            if not request.answer.done():
                request.answer.set_exception(error)
        self._waiting = deque(request for request in self._waiting if not request.answer.done())


def answer_requests(request_type: type[Request], prepare: Callable[[Any], Callable[[Request], object]]) -> NoReturn:
    """In a helper's process: answer requests until the parent ends it.

    `prepare` takes the `launch` that the parent gave, loads what is needed, and returns the function that answers one
    request. An exception in that function fails only its own request.
    """
    parent, launch = join_parent(object)
    try:
        answer = prepare(launch)
        reply = _Reply(_NO_ANSWER)
    except Exception as error:
        reply = _Reply(_NO_ANSWER, _describe(error))  # The parent then ends this process, and sends no request.
    while True:
        parent.send(msgspec.msgpack.encode(reply))
        reply = _reply_to(parent.recv(copy=False).buffer, request_type, answer)


def _reply_to(message: memoryview, request_type: type[Request], answer: Callable[[Request], object]) -> _Reply:
    """Return the answer to a request, or why there is none."""
    try:
        result = answer(msgspec.msgpack.decode(message, type=request_type))
        return _Reply(msgspec.Raw(msgspec.msgpack.encode(result)))
    except Exception as error:
        return _Reply(_NO_ANSWER, _describe(error))


def _describe(error: Exception) -> str:
    """Return an exception as a short text that can be sent."""
    text = str(error) if isinstance(error, VoxpoolError) else f"{type(error).__name__}: {error}"
    return text[:1000].encode(errors="backslashreplace").decode()
