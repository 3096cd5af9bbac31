"""What surrounds every request. All of it is plain ASGI, because each chunk of audio passes through."""

import asyncio
import logging
import re
import time
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from voxpool.errors import ForbiddenError
from voxpool.server.accounts.keys import NO_KEY, Key, digest
from voxpool.server.client import UNIDENTIFIED, Client
from voxpool.server.failures import CLIENT_LEFT, Failure, ResponseAborted, UnavailableError, outcome_of
from voxpool.server.origins import check_host, check_origin, is_loopback
from voxpool.server.protocols import failure_response, protocol_of
from voxpool.server.service import Service
from voxpool.server.transport.bodies import BodyReader, body_too_large

logger = logging.getLogger("voxpool")

_POLLED_ROUTES = {"/health", "/ready", "/metrics"}
_OPEN_PATHS = re.compile(r"/|/health|/ready|/playground/[\w.]+|/docs|/docs/[\w.-]+|/openapi\.json")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


class Observer:
    """Makes each request's `Client`, and counts and logs the request. It answers any error that nothing else has."""

    def __init__(self, app: ASGIApp, service: Service, routes: Sequence[str]) -> None:
        self._app = app
        self._service = service
        self._metrics = service.metrics
        self._plain_routes = {route for route in routes if "{" not in route}
        self._patterns = [compile_path(route)[:2] for route in routes]  # Each, with its name without converters.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run one request, and record it when it has ended."""
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        if self._service.settings.root_path:
            scope["root_path"] = self._service.settings.root_path
        path = _path_below_root(scope)
        route = self._route_of(path)
        client = scope["voxpool.client"] = Client(self._service, scope, path, route)
        inflight = self._metrics.inflight.labels(route)
        inflight.inc()
        exchange = _Exchange(client, receive, send)
        try:
            await self._run_app(client, scope, exchange)
        finally:
            exchange.close()
            inflight.dec()
            self._record(client, scope.get("method", "GET"), exchange.status or CLIENT_LEFT, began)
            client.utterance = None  # Each refers to the other, and the cycle would keep both in memory.

    def _route_of(self, path: str) -> str:
        """Return the name of a path's route. Metrics and the log have only that, so no client can forge a label."""
        if path in self._plain_routes:
            return path
        return next((name for pattern, name in self._patterns if pattern.match(path)), "other")

    async def _run_app(self, client: Client, scope: Scope, exchange: "_Exchange") -> None:
        """Run the request, and leave the status under which it counts in `exchange`.

        An error or a stalled body is answered if the answer has not begun. Otherwise it is raised, so that the
        connection is cut.
        """
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except ResponseAborted as aborted:
            exchange.note_aborted(500, "it failed after audio had started")
            client.report_failure(aborted.__cause__ or aborted)
            raise
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            timeout = self._service.settings.client_timeout
            if exchange.has_stalled and exchange.status is None:
                failure = Failure(408, f"The body stopped arriving for {timeout:g} s (client_timeout).")
                return await failure_response(failure, client)(scope, exchange.receive, exchange.send)
            if exchange.has_stalled:
                exchange.note_aborted(CLIENT_LEFT, f"the client read nothing for {timeout:g} s (client_timeout)")
            elif self._service.draining:
                exchange.note_aborted(500, "the server is shutting down")
            else:
                raise
            raise ResponseAborted from None
        except Exception as error:
            client.report_failure(error)
            if exchange.status is not None:
                raise
            await failure_response(Failure.of(error), client)(scope, exchange.receive, exchange.send)

    def _record(self, client: Client, method: str, status: int, began: float) -> None:
        """Count and log a request that has ended."""
        route = client.route
        seconds = time.perf_counter() - began
        if method not in _METHODS:
            method = "other"
        self._metrics.requests.labels(route, method, status).inc()
        self._metrics.request_seconds.labels(route, method).observe(seconds)
        if route == "/encode_latents":
            self._metrics.latents_requests.labels(status).inc()
            self._metrics.latents_seconds.observe(seconds)
        level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
        if logger.isEnabledFor(level):
            client.log(level, f"{method} {route} {status}", began, _log_fields(client, method, status))


def _log_fields(client: Client, method: str, status: int) -> dict[str, object]:
    """Return what the log says of a request that has ended, and of its speech."""
    fields: dict[str, object] = {"event": "request", "method": method, "status": status, "outcome": outcome_of(status)}
    if client.utterance:
        fields |= client.utterance.log_fields()
        if status == 200:
            fields["outcome"] = client.utterance.record.outcome
    return fields


class _Exchange:
    """One request's `receive` and `send`, from its start until `close`.

    It adds our headers, notes the status and keeps the connection informed. If the client stops sending its body
    or reading the answer, it cancels the request's task. For that it keeps one timer, and not one for each chunk.
    """

    def __init__(self, client: Client, receive: Receive, send: Send) -> None:
        self.status: int | None = None
        self.has_stalled = False
        self._client = client
        self._connection = client.connection
        self._receive = receive
        self._send = send
        headers = client.headers
        self._has_unread_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._task = asyncio.current_task()
        self._timeout = client.service.settings.client_timeout
        self._blocked_since: float | None = None
        self._timer = asyncio.get_running_loop().call_later(self._timeout, self._cancel_if_stalled)
        if self._connection:
            self._connection.begin_request()

    async def receive(self) -> Message:
        """Return the client's next message."""
        waits_for_body = self._has_unread_body  # Otherwise a client may be silent for as long as it likes.
        if waits_for_body:
            self._blocked_since = time.monotonic()
        message = await self._receive()
        if waits_for_body:
            self._blocked_since = None
        self._has_unread_body = message.get("more_body", False)
        if self._connection:
            self._connection.note_progress()
        return message

    async def send(self, message: Message) -> None:
        """Send a message to the client, and wait while its buffer is full."""
        if "status" in message or message["type"] == "websocket.accept":
            self._start_answer(message)
        self._blocked_since = self._blocked_since or time.monotonic()
        try:
            await self._send(message)
        finally:
            self._blocked_since = None

    def note_aborted(self, status: int, reason: str) -> None:
        """Log that the answer was cut off, and have the request count under this status."""
        self.status = status
        logger.warning("Aborted request %s: %s", self._client.server_id, reason)

    def close(self) -> None:
        """Note that the request has ended."""
        self._timer.cancel()
        if self._connection:
            self._connection.end_request()

    def _start_answer(self, message: Message) -> None:
        """Note an answer's status, and add our own headers to it.

        If the request's body has not all been read, the rest is thrown away and the connection closes after the answer.
        """
        client = self._client
        self.status = message.get("status", 101)
        headers = list(message.get("headers", ()))
        headers.append((b"x-request-id", client.request_id.encode()))
        headers.append((b"x-server-request-id", client.server_id.encode()))
        if client.key is not UNIDENTIFIED:  # The answer may be for this key alone.
            headers.append((b"cache-control", b"no-store"))
        if self._has_unread_body and self._connection:
            headers.append((b"connection", b"close"))
            self._connection.discard_rest()
        message["headers"] = headers

    def _cancel_if_stalled(self) -> None:
        """Cancel the request if it has waited for its client for the whole timeout. Otherwise look again later."""
        blocked_seconds = time.monotonic() - self._blocked_since if self._blocked_since else 0.0
        if blocked_seconds < self._timeout:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._timeout - blocked_seconds, self._cancel_if_stalled)
        elif self._task:
            self.has_stalled = True
            self._task.cancel()


class Gate:
    """Refuses a request without a key, from another site's page, too large, or arriving during a shutdown."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse one request, or pass it on with its key known and its body held to the limits.

        Probes and the pages' own files pass unchecked.
        """
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        service = self._service
        client: Client = scope["voxpool.client"]
        await service.catch_up()
        if _OPEN_PATHS.fullmatch(client.path):
            return await self._app(scope, receive, send)
        try:
            self._admit(client, scope)
        except (HTTPException, ForbiddenError, UnavailableError) as refusal:
            return await failure_response(Failure.of(refusal), client)(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._app(scope, receive, send)
        body = BodyReader(client, receive)
        service.num_live_requests += 1
        try:
            await self._app(scope, body, send)
        finally:
            service.num_live_requests -= 1
            body.held.resize(0)

    def _admit(self, client: Client, scope: Scope) -> None:
        """Give the client its key, or raise the reason why its request is refused."""
        is_open = self._service.keys.is_open
        is_from_page = "origin" in client.headers
        client.key = NO_KEY if is_open else self._find_key(client, scope)
        server = scope.get("server")
        if is_open and server and not is_loopback(server[0]):  # Another launcher may have chosen the address.
            self._service.warn_if_exposed(server[0])
        if is_open and is_from_page:
            check_host(client.headers, self._settings)
        if scope["type"] == "websocket" and client.key is not UNIDENTIFIED:
            client.require("speak")
        if scope.get("method") not in ("GET", "HEAD"):
            if is_from_page:
                check_origin(client.headers, self._settings)
            self._service.check_accepting()
        length = client.headers.get("content-length", "")
        if length.isdecimal() and int(length) > self._settings.max_body_bytes:
            raise body_too_large(self._settings.max_body_bytes)

    def _find_key(self, client: Client, scope: Scope) -> Key:
        """Return the key whose secret the request has, wherever its protocol puts that, or refuse it with 401.

        A WebSocket that may bring its key later stays `UNIDENTIFIED`, if it has a `Connection` to bound its wait.
        """
        protocol = protocol_of(client)
        secret = protocol.find_secret(HTTPConnection(scope))
        may_wait = scope["type"] == "websocket" and client.route in protocol.late_key_routes
        if not secret and may_wait and client.connection:
            return UNIDENTIFIED
        key = self._service.keys.find(digest(secret.strip().encode("latin-1", "replace")))
        if key is None:
            message = "Send a valid API key in the header `Authorization: Bearer <key>` or `X-API-Key: <key>`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return key


def _path_below_root(scope: Scope) -> str:
    """Return a request's path without the prefix of `--root-path`, which a proxy may or may not have taken off."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    if root and (path + "/").startswith(root + "/"):
        return path.removeprefix(root) or "/"
    return path
