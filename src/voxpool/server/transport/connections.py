"""What one TCP connection may cost.

uvicorn has no setting for any of these, so a `Connection` stands between each socket and uvicorn's protocol:

- With its fast parser, a request's head and the number of pipelined requests have no bound, in size or in time.
- One read can hold 40,000 tiny chunks or frames, which it parses in one go while every stream waits.
- Its `limit_concurrency` counts idle connections, so that they would shut every new client out.
- An unfinished WebSocket message is in no limit but its own, and ASGI cannot send a ping.

This uses asyncio's interfaces for a protocol and a transport, and none of uvicorn's own methods.
"""

import asyncio
import json
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from starlette.status import WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from voxpool.errors import OverloadedError
from voxpool.system.machine import file_limit

MAX_HEAD_BYTES = 1 << 16

_MAX_BYTES_AHEAD_OF_APP = 1 << 20  # uvicorn reads 64 KiB of a body ahead, which in tiny chunks takes six times that.
_MAX_PIPELINED_REQUESTS = 256
_MAX_UNSENT_BYTES = 8 << 20  # Audio waits for its reader, so only pongs that nobody reads can pile up this far.
_SLICE_BYTES = 2048
_TURN_SECONDS = 0.001
_END_OF_HEAD = b"\r\n\r\n"
_ASKS_FOR_HTTP2 = re.compile(rb"\nupgrade:[ \t]*h2c", re.IGNORECASE)
_PING = b"\x89\x00"  # A WebSocket frame with no payload.
_PONG = b"\x8a\x80"  # The start of its answer, which a client masks.


class ConnectionTable:
    """One server's open connections, and the rules that they share."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.num_open = 0
        self.idle: dict[Connection, None] = {}  # Those with no request or no key yet, the oldest first.

    def make_room(self) -> None:
        """Drop the connection that has been idle longest, if too few files are left for workers and voices.

        That may be the one which has just opened.
        """
        files = file_limit()
        if files and self.num_open > files - max(min(128, files // 2), files // 4):
            next(iter(self.idle)).refuse(503, "The server has too many connections for its limit on open files.")


class Connection(asyncio.Protocol):
    """A client's socket. It is the socket's protocol, and the transport of uvicorn's protocol.

    It hands what it reads on in slices, a millisecond's worth in each turn of the event loop. Writes go straight to the
    socket. The app tells it when a request begins and ends.
    """

    def __init__(self, table: ConnectionTable, *, app_state: dict[str, Any], **arguments: Any) -> None:
        """uvicorn passes the keyword arguments, which are those of its own protocols."""
        self._table = table
        self._arguments: dict[str, Any] | None = {"app_state": {**app_state, "connection": self}, **arguments}
        self._protocol: asyncio.Protocol = HttpToolsProtocol(**self._arguments)
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")
        self._last_bytes = b""  # Of what was handed on, since a mark may be cut in two.
        self._bytes_ahead = 0  # That were handed on since the app last got a request or a piece of a body.
        self._num_requests = 0
        self._num_pipelined = 0
        self._is_paused = False
        self._is_turn_due = False
        self._is_websocket = False
        self._expects_key = False
        self._is_discarding = False
        self._head_timer: asyncio.TimerHandle | None = None
        self._pong: asyncio.Future[None] | None = None
        self.lost = asyncio.Event()
        self.on_bytes: Callable[[int], None] | None = None  # Told of a WebSocket's bytes. It may refuse them.

    # For the app, which finds the connection in its scope's state:

    def begin_request(self) -> None:
        """Note that a request's head has arrived whole."""
        self._num_requests += 1
        self._num_pipelined = max(0, self._num_pipelined - 1)
        self.note_progress()
        self._stop_being_idle()

    def note_progress(self) -> None:
        """Note that the app has taken a head, or a piece of a body."""
        self._bytes_ahead = 0

    def expect_key(self) -> None:
        """Treat an accepted WebSocket as an unfinished head, in size, time and room, until `note_key` is called."""
        self._expects_key = True
        self._table.idle[self] = None
        self._start_head_timer()

    def note_key(self) -> None:
        """Note that a WebSocket's first message had a valid key."""
        self._expects_key = False
        self._stop_being_idle()

    def discard_rest(self) -> None:
        """Throw away all that the client still sends. Call it when an answer will close the connection mid-body."""
        self._is_discarding = True
        self._unread = memoryview(b"")
        if not self.is_closing():
            self._socket.resume_reading()

    def end_request(self) -> None:
        """Note that the app has finished with a request. With none left, the connection is idle and may be dropped."""
        self._num_requests -= 1
        if not self._num_requests and not self.is_closing():
            self._table.idle[self] = None
            if self._is_discarding:
                self._start_head_timer()

    def ping(self) -> "asyncio.Future[None]":
        """Ping a WebSocket's client, and return a future that is done when it has answered or has gone.

        By then it has read all that was sent before the ping. While one ping is unanswered, this returns its future and
        sends no other.
        """
        if self._pong is None:
            self._pong = self._loop.create_future()
            if self.is_closing():
                self._pong.set_result(None)
            else:
                self.write(_PING)
        return self._pong

    def refuse(self, status: int, reason: str) -> None:
        """Close the connection, with an error first unless that would land in or after another answer."""
        if self._expects_key:
            limits = f"of up to {MAX_HEAD_BYTES} bytes, within {self._table.timeout:g} s (client_timeout)"
            self._close_websocket(WS_1008_POLICY_VIOLATION, f"Send the key in a first message {limits}.")
        elif self in self._table.idle and not (self.is_closing() or self._is_discarding):
            body = json.dumps({"detail": reason})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode())
        self._stop_being_idle()
        self._socket.close()

    # As the socket's protocol:

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Start uvicorn's protocol, and count the connection as idle until its first request.

        If too many are open, the oldest idle one is dropped.
        """
        self._socket = cast(asyncio.Transport, transport)
        self.write = self._socket.write
        self.is_closing = self._socket.is_closing
        self._protocol.connection_made(cast(asyncio.Transport, self))
        self._table.num_open += 1
        self._table.idle[self] = None
        self._start_head_timer()
        self._table.make_room()

    def connection_lost(self, error: Exception | None) -> None:
        """Tell uvicorn's protocol and whoever waits that the client has gone."""
        self._is_discarding = False
        self._protocol.connection_lost(error)
        self._table.num_open -= 1
        self._stop_being_idle()
        self.lost.set()
        self._on_pong()
        # These refer back to the connection, and a cycle would keep its buffers until the next collection.
        self._protocol = asyncio.Protocol()
        self._arguments = None
        self.on_bytes = None

    def data_received(self, data: bytes) -> None:
        """Take bytes from the socket, and hand on as many as one turn allows.

        They are dropped after `discard_rest`. If `on_bytes` refuses them, the WebSocket is closed.
        """
        if self._is_discarding:
            return
        if not self._num_requests:
            self._start_head_timer()
        self._unread = memoryview(bytes(self._unread) + data)
        try:
            if self.on_bytes:
                self.on_bytes(len(data))
        except OverloadedError as error:
            self._close_websocket(WS_1013_TRY_AGAIN_LATER, str(error))
        if self._arguments is None or self._choose_parser(self._arguments):
            self._hand_on()

    def pause_writing(self) -> None:
        """Tell uvicorn's protocol that the socket's buffer is full."""
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        """Tell uvicorn's protocol that the socket's buffer has room again."""
        self._protocol.resume_writing()

    # As the transport of uvicorn's protocol:

    def __getattr__(self, name: str) -> Any:
        """Leave whatever this class does not change to the socket's own transport."""
        return getattr(vars(self).get("_socket"), name)  # uvloop asks for some names before there is a socket.

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        """Hand all further bytes to the protocol of a WebSocket."""
        self._protocol = protocol
        self._is_websocket = True

    def pause_reading(self) -> None:
        """Hand nothing on until `resume_reading` is called."""
        self._is_paused = True

    def resume_reading(self) -> None:
        """Begin to hand bytes on again."""
        if self._is_paused:
            self._is_paused = False
            self._hand_on_soon()

    def close(self) -> None:
        """Close the socket, or after `discard_rest` only its sending side, as a reset would wipe the answer."""
        if self._is_discarding and not self.is_closing():
            self._socket.write_eof()
        else:
            self._socket.close()

    def _close_websocket(self, code: int, reason: str) -> None:
        """Send a WebSocket's closing frame, and close the socket without waiting for the client's."""
        if not self.is_closing():
            payload = code.to_bytes(2, "big") + reason.encode()[:123]
            self.write(bytes([0x88, len(payload)]) + payload)
            self._socket.close()

    def _choose_parser(self, arguments: dict[str, Any]) -> bool:
        """Pick the parser by the first request's head, and return False while that is incomplete.

        `curl --http2` and Java ask to upgrade each request, whose body the fast parser then skips.
        """
        head, end, _ = bytes(self._unread[: MAX_HEAD_BYTES + 1]).partition(_END_OF_HEAD)
        if not end and len(head) <= MAX_HEAD_BYTES and head[:3].isalpha():
            return False
        if _ASKS_FOR_HTTP2.search(head):
            self._protocol.connection_lost(ConnectionAbortedError())  # With an error, it leaves the socket open.
            self._protocol = H11Protocol(**arguments)
            self._protocol.connection_made(cast(asyncio.Transport, self))
        self._arguments = None
        return True

    def _hand_on(self) -> None:
        """Give the parser one turn's worth of what has been read, and pause the socket until the rest has had its turn.

        A client that is past a limit on its head, its pipelined requests or its unread bytes is disconnected.
        """
        self._is_turn_due = False
        if self._is_too_far_ahead():
            self.refuse(431, f"The request's address and headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        end_of_turn = time.perf_counter() + _TURN_SECONDS
        while self._unread and not (self._is_paused or self.is_closing() or self._is_too_far_ahead()):
            self._hand_on_slice()
            if time.perf_counter() > end_of_turn:
                break
        if self.is_closing():
            return
        if self._num_pipelined > _MAX_PIPELINED_REQUESTS or self._socket.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._socket.abort()
        elif self._unread or self._is_too_far_ahead():
            # If a head was complete, its request will have begun by the next turn, and the limit will not apply.
            self._socket.pause_reading()
            self._hand_on_soon()
        else:
            self._socket.resume_reading()

    def _hand_on_slice(self) -> None:
        """Give the parser one slice, and note a pong or a pipelined request in it."""
        piece = bytes(self._unread[:_SLICE_BYTES])
        self._unread = self._unread[_SLICE_BYTES:]
        self._bytes_ahead += len(piece)
        joined = self._last_bytes + piece
        self._last_bytes = joined[-3:]
        self._protocol.data_received(piece)
        if self._is_websocket:
            if self._pong and _PONG in joined:  # A chance match only lets some audio out early.
                self._on_pong()
        elif self._is_paused:  # The parser pauses when it has queued a request behind another.
            self._num_pipelined += joined.count(_END_OF_HEAD)

    def _hand_on_soon(self) -> None:
        """Have `_hand_on` run once in the next turn of the event loop, unless reading is paused."""
        if not (self._is_paused or self._is_turn_due):
            self._is_turn_due = True
            self._loop.call_soon(self._hand_on)

    def _is_too_far_ahead(self) -> bool:
        """True if the parser may be holding more of a head, or of a body's trailers, than is allowed."""
        if self._is_websocket:
            return self._expects_key and self._bytes_ahead > MAX_HEAD_BYTES
        limit = _MAX_BYTES_AHEAD_OF_APP if self._num_requests else MAX_HEAD_BYTES
        return self._bytes_ahead > limit

    def _start_head_timer(self) -> None:
        """Give the client until the timeout to finish a request's head, unless that time is running already."""
        if self._head_timer is None:
            reason = f"The request's headers did not arrive within {self._table.timeout:g} s (client_timeout)."
            self._head_timer = self._loop.call_later(self._table.timeout, self.refuse, 408, reason)

    def _stop_being_idle(self) -> None:
        """Take the connection off the list of idle ones, and stop waiting for a head."""
        self._table.idle.pop(self, None)
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _on_pong(self) -> None:
        """Wake whoever waits for the answer to a ping."""
        if self._pong and not self._pong.done():
            self._pong.set_result(None)
        self._pong = None
