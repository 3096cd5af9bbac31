"""The one loop that reads a WebSocket. A protocol says what its messages mean."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from starlette import status
from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect

from voxpool.errors import InvalidRequestError, OverloadedError
from voxpool.server.accounts.keys import Key
from voxpool.server.client import Client
from voxpool.server.failures import Failure
from voxpool.server.protocols.protocol import KEY_SUBPROTOCOL
from voxpool.server.transport.bodies import HeldBytes, weigh_message
from voxpool.server.transport.pacing import Pacer
from voxpool.server.transport.responses import unless_left

T = TypeVar("T")

_LONGEST_HANDSHAKE_SECONDS = 5.0


class CloseSocket(Exception):
    """Raise it while handling a message to end the session, and to close the socket with this code."""

    def __init__(self, code: int = status.WS_1000_NORMAL_CLOSURE, reason: str = "") -> None:
        self.code = code
        self.reason = reason


class SocketSession(ABC):
    """A WebSocket from its handshake to its close. A route makes one of its protocol's subclass, and calls `serve`.

    The session keeps the limits on sockets and on messages, and ends as soon as its key is revoked.
    """

    prepares_word_times = False  # Whether the handshake waits a while for the engine to be ready to time words.

    def __init__(self, socket: WebSocket) -> None:
        self.socket = socket
        self.client = Client.of(socket)
        self._connection = self.client.connection
        self._held = HeldBytes(self.client)
        self.pacer = Pacer(self._connection.ping) if self._connection else None

    @abstractmethod
    async def on_message(self, data: bytes) -> None:
        """Act on one message, without waiting for speech. An error goes to `on_failure`, and the session goes on."""

    @abstractmethod
    async def on_failure(self, failure: Failure) -> None:
        """Tell the client that a message was refused."""

    @abstractmethod
    async def cancel_all(self) -> None:
        """Stop all of the session's speech. It is called once, at the end."""

    async def send(self, message: Mapping[str, object]) -> None:
        """Send a message as JSON."""
        await self.socket.send_text(json.dumps(message))

    async def unless_client_left(self, work: Awaitable[T]) -> T:
        """Wait for slow work in `on_message`, or cancel it and raise `ClientDisconnect` if the client goes.

        No message is read meanwhile. Under a launcher other than `voxpool serve`, the work always runs to its end.
        """
        return await (unless_left(self._connection.lost.wait(), work) if self._connection else work)

    async def serve(self) -> None:
        """Accept the socket, or refuse it with an HTTP error, and read its messages until either side closes it."""
        with self.client.open_socket(), suppress(WebSocketDisconnect):
            if self.prepares_word_times:
                await self._prepare_word_times()
            await self._accept(self.client.service.synthetic_label)
            await self._converse()

    async def serve_with_late_key(self, identify: Callable[[bytes], Key]) -> None:
        """Serve a socket whose handshake had no key. `identify` returns the key in its first message, or refuses it.

        Until then the client is sent nothing, not even the model's name. A refusal is raised, with the socket accepted.
        """
        assert self._connection is not None
        await self._accept("true")
        self._connection.expect_key()
        first = await self._receive()
        self.client.key = identify(first)
        self.client.require("speak")
        with self.client.open_socket():
            self._connection.note_key()
            await self._converse(first)

    async def _converse(self, first: bytes | None = None) -> None:
        """Handle messages until either side closes the socket, or its key is revoked. Then cancel all its speech."""
        client = self.client
        try:
            if self._connection:
                self._connection.on_bytes = self._held.grow
            closing = await unless_left(client.service.keys.wait_until_revoked(client.key), self._read_messages(first))
        except ClientDisconnect:  # Here `unless_left` raises it for a key that was revoked.
            closing = CloseSocket(status.WS_1008_POLICY_VIOLATION, "The key has been removed.")
        finally:
            if self._connection:
                self._connection.on_bytes = None
            self._held.resize(0)
            await self.cancel_all()
        if closing:
            await self.socket.close(closing.code, closing.reason)

    async def _prepare_word_times(self) -> None:
        """Wait up to 5 s for the engine to be ready to time words.

        Pipecat connects before it has text and allows that 10 s, but allows a reply's first audio only 3 s.
        """
        await asyncio.wait([self.client.service.prepare_word_times()], timeout=_LONGEST_HANDSHAKE_SECONDS)

    async def _accept(self, label: str) -> None:
        """Finish the handshake, with this label for synthetic speech."""
        offers_key = KEY_SUBPROTOCOL in self.socket.scope.get("subprotocols", ())
        await self.socket.accept(KEY_SUBPROTOCOL if offers_key else None, [(b"x-synthetic-speech", label.encode())])

    async def _read_messages(self, first: bytes | None) -> CloseSocket | None:
        """Handle any `first` message and all that follow. Return how to close the socket, or None if it is gone."""
        try:
            if first is not None:
                await self._handle(first)
            while True:
                await self._handle(await self._receive())
                await asyncio.sleep(0)  # A backlog of messages would be read without a pause.
        except CloseSocket as closing:
            return closing.with_traceback(None)
        except (WebSocketDisconnect, ClientDisconnect):
            return None

    async def _receive(self) -> bytes:
        """Wait for one message, or raise `WebSocketDisconnect`."""
        frame = await self.socket.receive()
        if frame["type"] != "websocket.receive":
            raise WebSocketDisconnect
        return (frame.get("text") or "").encode(errors="surrogatepass") or frame.get("bytes") or b""

    async def _handle(self, data: bytes) -> None:
        """Bring the client's key up to date, and act on one message. An error goes to `on_failure`."""
        await self._check_limits(data)
        client = self.client
        client.key = client.service.keys.find(client.key.sha256) or client.key  # Its limits may have changed.
        try:
            await self.on_message(data)
        except (CloseSocket, WebSocketDisconnect, ClientDisconnect):
            raise
        except Exception as error:
            await self.on_failure(client.failure_of(error))
        self._held.resize(self._held.size - len(data))

    async def _check_limits(self, data: bytes) -> None:
        """Hold a message's bytes, or raise `CloseSocket` if it is too large, too dear to parse or has no room."""
        limit = self.client.service.settings.max_body_bytes
        if len(data) > limit:
            raise CloseSocket(status.WS_1009_MESSAGE_TOO_BIG, f"The message is over {limit} bytes (max_body_bytes).")
        try:
            self._held.resize(len(data))
            await weigh_message(data)
        except OverloadedError as error:
            raise CloseSocket(status.WS_1013_TRY_AGAIN_LATER, str(error)) from None
        except InvalidRequestError as error:
            raise CloseSocket(status.WS_1008_POLICY_VIOLATION, str(error)) from None
