"""How long a conversation waits for more text, since some clients never say that none is coming."""

import asyncio
from collections.abc import Callable

import regex

from voxpool.server.transport.conversation import Conversation

DEFAULT_DELAY_SECONDS = 3.0

_ENDS_SENTENCE = regex.compile(r"(?r)[\p{STerm}…][^\p{L}\p{N}]{0,8}$")
_SHORTEST_DELAY_SECONDS = 0.25  # For text that ends inside a sentence, where each flush is heard as a break.


class TextTimers:
    """Has a conversation's text spoken if no more comes soon, and calls `on_timeout` if none comes for `timeout` s."""

    def __init__(self, conversation: Conversation, timeout: float, on_timeout: Callable[[], None]) -> None:
        self._conversation = conversation
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._timers: list[asyncio.TimerHandle] = []

    def restart(self, latest_text: str, delay: float) -> None:
        """Start both waits anew: `delay` seconds until the flush, but at least 0.25, and `timeout` until `on_timeout`.

        With no delay, a `latest_text` that ends a sentence is flushed at once.
        """
        self.stop()
        if not delay and _ENDS_SENTENCE.search(latest_text[-16:]):
            self._conversation.flush()
        loop = asyncio.get_running_loop()
        self._timers = [
            loop.call_later(max(delay, _SHORTEST_DELAY_SECONDS), self._conversation.flush),
            loop.call_later(self._timeout, self._on_timeout),
        ]

    def stop(self) -> None:
        """Stop waiting, since the text has ended or has been cancelled."""
        for timer in self._timers:
            timer.cancel()
