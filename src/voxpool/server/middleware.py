"""What surrounds every request. All of it is plain ASGI, because each chunk of audio passes through."""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Sequence

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from voxpool.server.failures import Failure, ResponseAborted, route_path
from voxpool.server.service import Service

logger = logging.getLogger("voxpool")

KEY_SUBPROTOCOL = "bearer"  # a browser cannot set a WebSocket's headers, so it offers ["bearer", key]
CLIENT_LEFT = 499
_POLLED_ROUTES = {"/health", "/ready", "/metrics"}
_OPEN_PATHS = re.compile(r"/|/health|/ready|/playground/[\w.]+")
_SAFE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


class Observer:
    """Gives each request an id, and counts and logs it."""

    def __init__(self, app: ASGIApp, service: Service, routes: Sequence[str]) -> None:
        self._app = app
        self._service = service
        self._metrics = service.metrics
        self._routes = [compile_path(route)[:2] for route in routes]  # each pattern, and its name without converters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        began = time.perf_counter()
        # Labels and log lines hold only values that we chose, so that no client can multiply or forge them.
        path = route_path(scope)
        route = next((name for pattern, name in self._routes if pattern.match(path)), "other")
        method = scope.get("method", "GET") if scope.get("method", "GET") in _METHODS else "other"
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _SAFE_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12)
        scope["voxpool.request"] = route, request_id
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message or message["type"] == "websocket.accept":
                status = message.get("status", 101)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        inflight = self._metrics.inflight.labels(route)
        inflight.inc()
        try:
            await self._app(scope, receive, send_with_id)
        except ResponseAborted as aborted:
            status = 500 if aborted.__cause__ else CLIENT_LEFT
            logger.warning("Aborted request %s: %s", request_id, aborted)
            if aborted.__cause__:
                self._service.report_failure(aborted.__cause__, scope)
            raise
        except asyncio.CancelledError:
            if not self._service.draining:
                raise
            status = 500
            logger.warning("Aborted request %s: the server is shutting down", request_id)
            raise ResponseAborted from None
        except Exception as error:
            self._service.report_failure(error, scope)
            if status is not None:
                raise
            await Failure.of(error).response(scope)(scope, receive, send_with_id)
        finally:
            inflight.dec()
            self._record(route, method, status or CLIENT_LEFT, time.perf_counter() - began, request_id)

    def _record(self, route: str, method: str, status: int, seconds: float, request_id: str) -> None:
        self._metrics.requests.labels(route, method, status).inc()
        self._metrics.request_seconds.labels(route, method).observe(seconds)
        if route == "/encode_latents":
            self._metrics.latents_requests.labels(status).inc()
            self._metrics.latents_seconds.observe(seconds)
        level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
        logger.log(level, "%s %s %d %.0f ms id=%s", method, route, status, 1000 * seconds, request_id)


class Gate:
    """Refuses a request without a key, from another site's page, too large, or arriving during shutdown."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in service.settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _OPEN_PATHS.fullmatch(route_path(scope)):
            return await self._app(scope, receive, send)
        if scope.get("server"):
            self._service.warn_if_exposed(scope["server"][0])
        headers = Headers(scope=scope)
        try:
            self._check_key(scope, headers)
            if scope.get("method") not in ("GET", "HEAD"):
                self._check_origin(headers)
                self._service.check_accepting()
            if (length := headers.get("content-length", "")).isdecimal():
                self._check_size(int(length))
        except HTTPException as refusal:
            return await Failure.of(refusal).response(scope)(scope, receive, send)
        if scope["type"] == "websocket":
            return await self._app(scope, receive, send)
        with self._service.live_request():
            await self._app(scope, self._bounded(receive), send)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        if not self._key_digests:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if len(offered := scope.get("subprotocols", ())) == 2 and offered[0] == KEY_SUBPROTOCOL:
            scheme, key = offered
        digest = hashlib.sha256(key.strip().encode("latin-1", "replace")).digest()  # hides the keys' lengths too
        matches = sum(hmac.compare_digest(digest, known) for known in self._key_digests)
        if not matches or scheme.lower() != "bearer":
            message = "Send a valid API key in the header `Authorization: Bearer <key>`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _check_origin(self, headers: Headers) -> None:
        """CORS does not stop a page from opening a WebSocket or posting a form, so these are checked here."""
        origin = headers.get("origin")
        if origin is None or {origin, "*"} & set(self._settings.allow_origins):
            return
        if origin.partition("://")[2] != headers.get("host") and headers.get("sec-fetch-site") != "same-origin":
            raise HTTPException(403, "Pages from this origin may not call the service (allow_origins).")

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_body_bytes):
            raise HTTPException(413, f"The body is larger than the limit of {limit} bytes (max_body_bytes).")

    def _bounded(self, receive: Receive) -> Receive:
        num_bytes, more_body = 0, True
        timeout = self._settings.client_timeout

        async def receive_within_limits() -> Message:
            nonlocal num_bytes, more_body
            if not more_body:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), timeout)
            except asyncio.TimeoutError:
                reason = f"The body stopped arriving for {timeout:g} s (client_timeout)."
                raise HTTPException(408, reason, {"Connection": "close"}) from None
            num_bytes += len(message.get("body", b""))
            more_body = message.get("more_body", False)
            self._check_size(num_bytes)
            return message

        return receive_within_limits


class StalledReaderGuard:
    """Ends a request whose client has stopped reading. It keeps one slow timer a request, not one a chunk."""

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self._app = app
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        if scope["type"] == "lifespan" or task is None:
            return await self._app(scope, receive, send)
        loop = asyncio.get_running_loop()
        blocked_since: float | None = None
        stalled = False
        timer: asyncio.TimerHandle

        async def timed_send(message: Message) -> None:
            nonlocal blocked_since
            blocked_since = blocked_since or time.monotonic()
            try:
                await send(message)
            finally:
                blocked_since = None

        def check() -> None:
            nonlocal timer, stalled
            remaining = self._timeout - (time.monotonic() - blocked_since if blocked_since else 0)
            if remaining > 0:
                timer = loop.call_later(remaining, check)
            else:
                stalled = True
                task.cancel()

        timer = loop.call_later(self._timeout, check)
        try:
            await self._app(scope, receive, timed_send)
        except asyncio.CancelledError:
            if not stalled:
                raise
            reason = f"the client read nothing for {self._timeout:g} s (client_timeout)"
            raise ResponseAborted(reason) from None
        finally:
            timer.cancel()
