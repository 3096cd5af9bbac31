"""ZMQ sockets between this package's own processes, which no stranger can use.

On Linux they are Unix sockets that have no file, so a kill leaves nothing behind, and that admit only this user.
Elsewhere they are TCP on loopback, encrypted with CURVE. A peer can only begin the handshake if it has the socket's
key, which is made for that one socket and is part of its address. Addresses are therefore never logged.
"""

import asyncio
import contextlib
import os
import secrets
import select
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import msgspec
import zmq

_MAX_MESSAGES_PER_TURN = 64  # After these the event loop runs other work, so that a backlog lets its readers run.
_CLOSE_CHECK_SECONDS = 0.5


class Reservation(msgspec.Struct, frozen=True):
    """A place to listen, which can be handed to a child process together with its `descriptors`."""

    address: str
    descriptors: tuple[int, ...] = ()


LOOPBACK = Reservation("tcp://127.0.0.1:*")  # Any free port. Its key, and not its number, makes it ours.


@contextlib.contextmanager
def reserve() -> Iterator[Reservation]:
    """Reserve a new address. No other program can answer there during the block, even after its listener has died."""
    if sys.platform == "linux":
        name = f"voxpool-{secrets.token_hex(12)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}")
            listener.listen(128)
            listener.setblocking(False)
            yield Reservation(f"ipc://@{name}", (listener.fileno(),))
    else:
        yield LOOPBACK


def bind(kind: int, reservation: Reservation) -> tuple["zmq.Socket[bytes]", str]:
    """Listen at a reserved place. Return the socket, and the address that `connect` takes."""
    bound = _new_socket(kind)
    if sys.platform == "linux" and reservation.descriptors:
        bound.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        bound.setsockopt(zmq.USE_FD, os.dup(reservation.descriptors[0]))
        bound.bind(reservation.address)
        return bound, reservation.address
    public_key, secret_key = zmq.curve_keypair()
    bound.curve_server = True
    bound.curve_secretkey = secret_key
    bound.bind(reservation.address)
    return bound, f"{bound.getsockopt_string(zmq.LAST_ENDPOINT)} {public_key.decode()}"


def connect(kind: int, address: str, identity: bytes | None = None) -> "zmq.Socket[bytes]":
    """Connect to an address that `bind` gave. A ROUTER socket will know this one by `identity`."""
    connected = _new_socket(kind)
    endpoint, _, key = address.partition(" ")
    if key:
        connected.curve_serverkey = key.encode()
        connected.curve_publickey, connected.curve_secretkey = zmq.curve_keypair()
    if identity:
        connected.routing_id = identity
    connected.connect(endpoint)
    return connected


def _new_socket(kind: int) -> "zmq.Socket[bytes]":
    """Make a socket whose sends never block and whose closing never waits."""
    # The process's shared context is never terminated, since that can block while a dead peer's pipe winds down.
    new: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    new.linger = 0
    new.hwm = 0  # Its queue has no limit, because credits bound what is in transit.
    return new


class Channel:
    """A ZMQ socket on the running event loop. It calls back for each message, with no task or future between."""

    def __init__(self, socket: "zmq.Socket[bytes]", on_message: Callable[[list[zmq.Frame]], None]) -> None:
        self._socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._is_read_scheduled = False
        self._stop_watching = _watch_descriptor(self._loop, socket.fileno(), self.read)
        self._schedule_read()

    def send(self, message: bytes) -> None:
        """Send a message without waiting. If the peer has died, the message is dropped."""
        if not self._socket.closed:
            with contextlib.suppress(zmq.Again):
                self._socket.send(message, zmq.NOBLOCK)
            self._schedule_read()  # Sending can swallow the one signal that a message has come.

    def read(self) -> None:
        """Pass on the messages that have arrived. After 64 of them, the rest wait for the loop's next turn."""
        self._is_read_scheduled = False
        for _ in range(_MAX_MESSAGES_PER_TURN):
            if self._socket.closed or not has_message(self._socket):
                return
            frames = [self._socket.recv(copy=False)]
            while frames[-1].more:
                frames.append(self._socket.recv(copy=False))
            try:
                self._on_message(frames)
            except Exception:
                self._schedule_read()  # The socket does not signal again for messages that have already come.
                raise
        self._schedule_read()

    def close(self) -> None:
        """Close the socket. Calling this again does nothing."""
        if not self._socket.closed:
            self._stop_watching()
            self._socket.close()

    def _schedule_read(self) -> None:
        """Have `read` called once in the loop's next turn."""
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            self._loop.call_soon(self.read)


def has_message(socket: "zmq.Socket[bytes]") -> bool:
    """True if a message can be received from the socket now."""
    return bool(int(socket.get(zmq.EVENTS)) & int(zmq.POLLIN))


def _watch_descriptor(
    loop: asyncio.AbstractEventLoop, descriptor: int, on_readable: Callable[[], None]
) -> Callable[[], object]:
    """Call back in the loop whenever a descriptor is readable. Return a function that ends this."""
    try:
        loop.add_reader(descriptor, on_readable)
    except NotImplementedError:  # Windows' default loop cannot do it.
        return _ReaderThread(loop, descriptor, on_readable).stop
    return lambda: loop.remove_reader(descriptor)


class _ReaderThread:
    """Does the work of `loop.add_reader` for a loop that lacks it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int, on_readable: Callable[[], None]) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._on_readable = on_readable
        self._has_read = threading.Semaphore(0)
        self._is_stopped = False
        threading.Thread(target=self._watch, name="voxpool-reader", daemon=True).start()

    def stop(self) -> None:
        """Let the thread end."""
        self._is_stopped = True
        self._has_read.release()

    def _watch(self) -> None:
        """Wait for the descriptor, and then for the loop to have read from it, until it or the loop is closed."""
        with contextlib.suppress(OSError, RuntimeError):
            while not self._is_stopped:
                readable, _, _ = select.select([self._descriptor], [], [], _CLOSE_CHECK_SECONDS)
                if readable:
                    self._loop.call_soon_threadsafe(self._read)
                    self._has_read.acquire()

    def _read(self) -> None:
        """Call back in the loop, and let the thread go on."""
        try:
            self._on_readable()
        finally:
            self._has_read.release()
