"""The socket on which a server listens for its clients."""

import contextlib
import socket
import sys

_UNSENT_BYTES = 1 << 17
_MAX_OPTION_VALUE = 2**31 - 1
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Some builds of Python for Linux lack the name.


def listen(host: str, port: int, backlog: int, stall_seconds: float) -> socket.socket:
    """Return a listening TCP socket that is set up for streams of audio. Its connections inherit the options.

    On Linux, a connection whose client takes nothing for `stall_seconds` is reset, if the kernel has that option.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=backlog)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):  # Sandboxes such as gVisor lack these.
        if sys.platform != "win32":
            # Without this the kernel buffers minutes of speech, and a player that reads at its own pace looks stuck.
            listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        if sys.platform == "linux":
            # uvicorn closes a connection only when its buffer has drained, which a dropped reader's never does.
            milliseconds = round(min(1000 * stall_seconds, _MAX_OPTION_VALUE))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
