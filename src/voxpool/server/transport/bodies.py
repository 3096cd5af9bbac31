"""What request bodies and WebSocket messages may cost: in memory together, and each in the time to parse it."""

import asyncio
import codecs
import json
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.types import Message, Receive

from voxpool.errors import InvalidRequestError, OverloadedError
from voxpool.server.client import Client

MAX_JSON_STRUCTURE = 100_000

_QUICK_BYTES = 1 << 12  # No text or lexicon of this size takes long to check.
_SMALL_BYTES = 1 << 16  # A body of this size is not counted, so that plain speech passes when uploads fill the limit.
_USUAL_CLIP_BYTES = 2 << 20  # A request may keep this much uncounted while its answer streams.
_LARGE_BYTES = 1 << 20  # A body of this size is mostly a clip.
_FORM_SLICE_BYTES = 1 << 14  # Forms are parsed in Python, so they are given to the parser this much at a time.


class HeldBytes:
    """The bytes of one client's body or messages that are in memory, as a part of `max_total_body_bytes`."""

    def __init__(self, client: Client) -> None:
        self.size = 0
        self._client = client
        self._counted = 0

    def grow(self, size: int) -> None:
        """Hold this many bytes more, or raise an `OverloadedError`."""
        self.resize(self.size + size)

    def resize(self, size: int) -> None:
        """Hold this many bytes from now on, or raise an `OverloadedError` if there is no room for them.

        Only what is over 64 KiB counts, and that is refused while the model loads. Past 4 KiB, it also sets the
        client's `has_sent_much`.
        """
        client = self._client
        more = max(0, size - _SMALL_BYTES) - self._counted
        if more:
            client.service.check_loaded()
            backend = client.service.engine.backend
            limit = client.service.settings.total_body_limit
            if more > 0 and not backend.counters.body_bytes.has_room(client.key.number, limit, more):
                raise OverloadedError(f"Uploads fill the limit of {limit} bytes (max_total_body_bytes). Try again.")
            backend.counters.body_bytes.add(client.key.number, backend.index, more)
            self._counted += more
        self.size = max(0, size)
        if size > _QUICK_BYTES:
            client.has_sent_much = True


class JsonScale:
    """Weighs JSON as it arrives. A long string is cheap to parse, but a megabyte of `[],` takes 30 MB and 30 ms."""

    def __init__(self) -> None:
        self.weight = 0
        self._is_in_string = False
        self._ends_in_backslash = False

    def add(self, data: bytes) -> None:
        """Count the next bytes that are outside strings, and refuse the JSON if there are too many."""
        if self._ends_in_backslash:
            data = b"\\" + data
        if b"\\" in data:
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._ends_in_backslash = data.endswith(b"\\")
        parts = data.split(b'"') if b'"' in data else [data]
        num_quotes = len(parts) - 1
        outside_strings = parts[1::2] if self._is_in_string else parts[::2]
        self.weight += num_quotes + len(b"".join(outside_strings).translate(None, b" \t\r\n"))
        if num_quotes % 2:
            self._is_in_string = not self._is_in_string
        if b"\0" in data:  # It is UTF-16, whose quotes this cannot follow.
            self.weight += len(data)
        if self.weight > MAX_JSON_STRUCTURE:
            limit = f"{MAX_JSON_STRUCTURE} bytes outside strings"
            raise InvalidRequestError(f"The JSON has more than the limit of {limit}.")


async def weigh_message(data: bytes) -> None:
    """Refuse a WebSocket's message that would be too dear to parse. Other streams run meanwhile."""
    if len(data) > _SMALL_BYTES:
        scale = JsonScale()
        for start in range(0, len(data), _SMALL_BYTES):
            scale.add(data[start : start + _SMALL_BYTES])
            await asyncio.sleep(0)


class BodyReader:
    """An HTTP request's `receive`, within the limits on size, memory and structure."""

    def __init__(self, client: Client, receive: Receive) -> None:
        is_form = client.headers.get("content-type", "").lower().startswith("multipart/")
        self.held = HeldBytes(client)
        self._max_bytes = client.service.settings.max_body_bytes
        self._receive = receive
        self._scale = None if is_form else JsonScale()
        self._unread_form = b""
        self._has_more_body = True

    async def __call__(self) -> Message:
        """Return the client's next message, once its bytes have been held against the limits.

        A form comes in small slices. A call after the end of the body releases up to 2 MiB of what is held.
        """
        if self._unread_form:
            await asyncio.sleep(0)
            return self._next_slice_of_form()
        if not self._has_more_body:  # The answer is under way, and the app only listens for a disconnect.
            self.held.resize(self.held.size - _USUAL_CLIP_BYTES)
            return await self._receive()
        message = await self._receive()
        self._has_more_body = message.get("more_body", False)
        body = message.get("body", b"")
        self._count(body)
        if self._scale or not body:
            return message
        self._unread_form = body
        return self._next_slice_of_form()

    def _next_slice_of_form(self) -> Message:
        """Return the next slice of a form that has arrived, as a message of its own."""
        piece = self._unread_form[:_FORM_SLICE_BYTES]
        self._unread_form = self._unread_form[_FORM_SLICE_BYTES:]
        return {"type": "http.request", "body": piece, "more_body": self._has_more_body or bool(self._unread_form)}

    def _count(self, body: bytes) -> None:
        """Hold a piece of the body against the limits, or refuse it with the only error that FastAPI lets through."""
        if self.held.size + len(body) > self._max_bytes:
            raise body_too_large(self._max_bytes)
        try:
            self.held.grow(len(body))
            if self._scale and (self._has_more_body or self.held.size > _SMALL_BYTES):
                self._scale.add(body)
        except (InvalidRequestError, OverloadedError) as error:
            raise HTTPException(400, str(error)) from error


def body_too_large(limit: int) -> HTTPException:
    """Return the refusal of a body that is over `max_body_bytes`."""
    return HTTPException(413, f"The body is larger than the limit of {limit} bytes (max_body_bytes).")


class _QuickJsonRequest(Request):
    """A request whose large JSON body is read by pydantic's parser, which passes over base64 ten times as fast."""

    async def json(self) -> Any:
        """Return the body, parsed."""
        body = await self.body()
        if len(body) < _LARGE_BYTES:
            return await super().json()  # Clients know the messages of Python's parser.
        await asyncio.sleep(0)  # Joining the body was one long call already.
        try:
            return pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise json.JSONDecodeError(str(error), "", 0) from None


class JsonRoute(APIRoute):
    """The class of every route that takes JSON, which may have a clip inside.

    FastAPI's general way from a request to its arguments is a tenth of what a request for speech costs. So a route that
    takes only `body` and `request`, and makes its own response, is called directly if its body is small and valid.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Return the function that answers this route's requests."""
        handle_in_general = super().get_route_handler()
        hints = get_type_hints(self.endpoint)
        is_simple = list(hints) == ["body", "request", "return"] and hints["return"] is Response

        async def handle(request: Request) -> Response:
            request = _QuickJsonRequest(request.scope, request.receive)
            body = await _read_if_plain(request, hints["body"]) if is_simple else None
            if body is None:
                return await handle_in_general(request)
            response: Response = await self.endpoint(body, request)
            return response

        return handle


async def _read_if_plain(request: Request, model: type[BaseModel]) -> BaseModel | None:
    """Return a body that is small and valid JSON. For any other, return None and let FastAPI read it or refuse it."""
    if request.headers.get("content-type") != "application/json":
        return None
    data = await request.body()
    if len(data) > _SMALL_BYTES:
        return None
    try:
        return model.model_validate_json(data)
    except ValidationError:
        return None
