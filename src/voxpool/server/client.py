"""The client of one request: who it is, what it may do, and how it is named in the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Scope as ASGIScope

from voxpool.errors import ForbiddenError, InvalidRequestError, OverloadedError, VoxpoolError
from voxpool.server.accounts.keys import Key, Scope
from voxpool.server.failures import Failure
from voxpool.server.origins import is_local
from voxpool.server.service import Service

if TYPE_CHECKING:
    from voxpool.server.speaking import Utterance
    from voxpool.server.transport.connections import Connection

logger = logging.getLogger("voxpool")

T = TypeVar("T")

UNIDENTIFIED = Key("", 0, "", ())  # The key of a client that has not shown a valid one. It has no scope.

_SAFE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Client:
    """One HTTP request, or one WebSocket from its opening to its close. Routes pass it to whatever works for it."""

    def __init__(self, service: Service, scope: ASGIScope, path: str, route: str) -> None:
        self.service = service
        self.path = path  # Without the root path.
        self.route = route  # The pattern that the path matches, which is safe to log.
        self.headers = Headers(scope=scope)
        # There is none under a launcher other than `voxpool serve`.
        self.connection: Connection | None = scope.get("state", {}).get("connection")
        self.key = UNIDENTIFIED
        # A client can repeat its own id, so the server always makes one too. It sorts by time.
        self.server_id = f"{int(time.time()):08x}{secrets.token_hex(8)}"
        given_id = self.headers.get("x-request-id", "")
        self.request_id = given_id if _SAFE_REQUEST_ID.fullmatch(given_id) else self.server_id
        self.has_sent_much = False  # Its body, or one of its messages, is large enough to be worked on in a thread.
        self.utterance: Utterance | None = None  # The speech that an HTTP request asked for.
        self.num_utterances = 0
        self._server_address = scope.get("server")
        self._http_version = scope.get("http_version", "1.1")

    @staticmethod
    def of(connection: HTTPConnection) -> "Client":
        """Return the client of a request or a WebSocket."""
        client: Client = connection.scope["voxpool.client"]
        return client

    def require(self, *any_of: Scope) -> None:
        """Refuse the request unless its key has one of these scopes."""
        if not any(scope in self.key.scopes for scope in any_of):
            raise ForbiddenError(f"This needs a key with the scope {' or '.join(any_of)}.")

    def require_right_to_change(self, *any_of: Scope) -> None:
        """Refuse to change voices or adapters without one of these scopes or, with no keys, from another machine."""
        self.require(*any_of)
        if not self.service.keys.is_open or self.service.settings.allow_anonymous_changes:
            return
        if not is_local(self._server_address, self.headers, self._http_version):
            raise ForbiddenError(
                "This server has no key, so it takes changes only from its own machine, and not through a proxy. "
                "Give it a key (VOXPOOL_API_KEY or --keys-file), or start it with --allow-anonymous-changes."
            )

    def require_whisper(self, field: str) -> None:
        """Refuse a field that would start the speech recogniser, unless the server allows that."""
        if not self.service.settings.allow_whisper:
            raise InvalidRequestError(f"{field} runs Whisper, which needs a server that has --allow-whisper.")

    def check_text_length(self, *texts: str | None) -> None:
        """Refuse the request if any of these texts is too long."""
        if any(len(text or "") > self.service.settings.max_text_chars for text in texts):
            raise self.text_too_long()

    def text_too_long(self) -> InvalidRequestError:
        """Return the refusal of a text that is over `max_text_chars`."""
        limit = self.service.settings.max_text_chars
        return InvalidRequestError(f"The text is longer than the limit of {limit} characters (max_text_chars).")

    def count_request(self) -> None:
        """Count work against the key's requests a minute. Refuse it past those, or while the model loads."""
        self.service.check_loaded()
        if self.service.limits:
            self.service.limits.count_request(self.key)

    @contextmanager
    def open_stream(self) -> Iterator[None]:
        """Count a stream of speech as the key's for the length of the block, or refuse it past `max_streams`."""
        key = self.key
        backend = self.service.engine.backend
        streams = backend.counters.streams
        streams.add(key.number, backend.index, 1)  # Adding before looking keeps two front ends from taking the last.
        try:
            if key.max_streams and streams.held(key.number) > key.max_streams:
                raise OverloadedError(f"This key is at its limit of {key.max_streams} open streams (max_streams).")
            yield
        finally:
            streams.add(key.number, backend.index, -1)

    def open_socket(self) -> AbstractContextManager[None]:
        """Count a WebSocket as a named key's for the length of the block, or refuse it past `max_idle_sockets`.

        For a named key it is refused while the model loads, too. Other clients' sockets are not counted.
        """
        if not self.key.number:
            return nullcontext()
        self.service.check_loaded()
        assert self.service.limits is not None
        return self.service.limits.open_socket(self.key, self.service.settings.max_idle_sockets)

    async def run_by_size(self, work: Callable[[], T]) -> T:
        """Do work whose cost grows with what the client sent: on a thread if that was much, and otherwise at once."""
        return await asyncio.to_thread(work) if self.has_sent_much else work()

    def log(self, level: int, summary: str, began: float, fields: dict[str, object]) -> None:
        """Write one line about the request or an utterance, with the time since `began`, a value of `perf_counter`.

        Only the JSON log shows `fields`.
        """
        if not logger.isEnabledFor(level):
            return
        milliseconds = 1000 * (time.perf_counter() - began)
        line = f"{summary} {milliseconds:.0f} ms id={self.request_id}"
        if self.server_id != self.request_id:
            line += f" server_id={self.server_id}"
        if self.key.number:
            line += f" key={self.key.name}"
        common = {
            "id": self.request_id,
            "server_id": self.server_id,
            "route": self.route,
            "key": self.key.name or None,
            "duration_ms": round(milliseconds, 1),
        }
        logger.log(level, "%s", line, extra={"fields": common | fields})

    def failure_of(self, error: BaseException) -> Failure:
        """Return what to tell the client of an error. If it is the server's fault, also count and log it."""
        failure = Failure.of(error)
        if failure.is_servers_fault:
            self.report_failure(error.__cause__ or error if isinstance(error, HTTPException) else error)
        return failure

    def report_failure(self, error: BaseException) -> None:
        """Count and log a failure on the server's side."""
        name = type(error).__name__
        self.service.metrics.exceptions.labels(self.route, name).inc()
        trace = None if isinstance(error, VoxpoolError) else error
        logger.error("Request %s failed with %s: %s", self.server_id, name, error, exc_info=trace)
