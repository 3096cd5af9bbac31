"""The ways in which a process is asked to stop: Ctrl-C, `kill`, a closed terminal, and Ctrl-Break on Windows."""

import asyncio
import concurrent.futures
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    _FROM_KEYBOARD = (signal.SIGINT, signal.SIGBREAK)
    _TERMINATING = (signal.SIGTERM, signal.SIGBREAK)
    _WAKE_SECONDS: float | None = 0.1
else:
    _FROM_KEYBOARD = (signal.SIGINT,)
    _TERMINATING = (signal.SIGTERM, signal.SIGHUP)
    _WAKE_SECONDS: float | None = None


def exit_on_termination() -> None:
    """Make `kill` and a closed terminal unwind the stack as Ctrl-C does, so that no draft is left.

    A signal that is ignored, or has a handler already, is left alone.
    """
    has_been_asked = False

    def exit(received: int, _: object) -> None:
        nonlocal has_been_asked
        loop = _running_loop()
        if loop is None or has_been_asked:  # A loop that is blocked yields only to a second signal.
            sys.exit(128 + received)
        has_been_asked = True
        loop.call_soon_threadsafe(sys.exit, 128 + received)  # Exiting here could stop a task in the middle of a line.

    for number in _TERMINATING:
        if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, exit)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that runs in this thread, if one does."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def call_on_stop_signal(callback: Callable[[], None]) -> None:
    """Call back in the running event loop each time that Ctrl-C is pressed or `kill` is run."""
    loop = asyncio.get_running_loop()
    for number in (*_FROM_KEYBOARD, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
        else:
            loop.add_signal_handler(number, callback)


def ignore_keyboard() -> None:
    """Ignore Ctrl-C in a child process, whose parent decides when it ends."""
    for number in _FROM_KEYBOARD:
        signal.signal(number, signal.SIG_IGN)


def wait_for_result(future: "concurrent.futures.Future[T]") -> T:
    """Return `future.result()`, in a way that Ctrl-C can interrupt. On Windows, an endless wait is deaf to it."""
    while not future.done():
        try:
            future.exception(_WAKE_SECONDS)
        except concurrent.futures.TimeoutError:
            continue
    return future.result()
