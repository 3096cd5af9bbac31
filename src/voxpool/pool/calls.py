"""Messages that wait for a reply."""

import asyncio
from collections.abc import Callable

from voxpool.messages import protocol


class Calls:
    """The calls that were sent to one other process, and have not been answered yet."""

    def __init__(self, send: Callable[[protocol.Message], None]) -> None:
        self._send = send
        self._replies: dict[int, asyncio.Future[bytes]] = {}

    def start(self, call: int, message: protocol.Message) -> "asyncio.Future[bytes]":
        """Send a message whose id is `call`, and return its future result."""
        reply: asyncio.Future[bytes] = asyncio.Future()
        reply.add_done_callback(lambda _: self._replies.pop(call))
        self._replies[call] = reply
        self._send(message)
        return reply

    def on_reply(self, reply: protocol.Reply) -> None:
        """Give a reply to the call that waits for it, if one still does."""
        waiting = self._replies.get(reply.call)
        if waiting is None or waiting.done():
            return
        if isinstance(reply.result, bytes):
            waiting.set_result(reply.result)
        else:
            waiting.set_exception(reply.result.error())

    def fail(self, error: Exception) -> None:
        """End every call that waits with this error, as `ErrorReport.error` rebuilds it."""
        for call in self._replies:
            self.on_reply(protocol.Reply(call, protocol.ErrorReport.of(error)))
