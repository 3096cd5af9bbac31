"""The log of a serving process. A thread writes it, so a reader that is slow or stuck costs lines and never speech."""

import contextlib
import json
import logging
import queue
import select
import threading
import time
from datetime import datetime, timezone
from logging.handlers import QueueHandler, QueueListener
from typing import Any, Literal

LogFormat = Literal["text", "json"]

_MAX_WAITING_LINES = 10_000
_GATHER_SECONDS = 0.05
_FLUSH_SECONDS = 2.0
_STANDARD_ERROR = 2
_ATOMIC_WRITE_BYTES = getattr(select, "PIPE_BUF", 512)  # A longer write could be mixed with another process's.


def log_to_stderr(format: LogFormat = "text") -> None:
    """Send the log to standard error, unless the program has set up a log of its own."""
    if logging.root.handlers:
        return
    records: queue.Queue[Any] = queue.Queue(_MAX_WAITING_LINES)
    handler = _DroppingHandler(records)
    if format == "json":
        handler.setFormatter(_JsonFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.root.addHandler(handler)
    _Writer(records).start()


class _JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object. A record adds to it with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        """Return a record as one line of JSON, with its traceback and its `fields`."""
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _DroppingHandler(QueueHandler):
    """Queues formatted lines. While the queue is full it drops them, and afterwards says how many."""

    def __init__(self, lines: "queue.Queue[Any]") -> None:
        super().__init__(lines)
        self._num_dropped = 0

    def prepare(self, record: logging.LogRecord) -> str:
        """Return the record's line, which is all that the writer needs."""
        return self.format(record)

    def enqueue(self, line: Any) -> None:
        """Queue a line, or count it as dropped."""
        try:
            if self._num_dropped:
                text = f"{self._num_dropped} lines of the log were dropped, since nothing read them."
                warning = logging.LogRecord("voxpool", logging.WARNING, "", 0, text, None, None)
                self.queue.put_nowait(self.format(warning))
                self._num_dropped = 0
            self.queue.put_nowait(line)
        except queue.Full:
            self._num_dropped += 1

    def flush(self) -> None:
        """Wait for the queued lines to be written, but not for long, so that a stuck reader cannot prevent an exit."""
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self.queue.put_nowait(written)
            written.wait(_FLUSH_SECONDS)


class _Writer(QueueListener):
    """The thread that writes the queued lines, several at once, since waking for each costs more than writing it."""

    queue: "queue.Queue[Any]"
    _gathered = b""

    def dequeue(self, block: bool) -> Any:
        """Return the next line. If there is none yet, first write those that have gathered."""
        if self.queue.empty():
            self._write()
            time.sleep(_GATHER_SECONDS)
        return self.queue.get(block)

    def handle(self, line: Any) -> None:
        """Add a line to the next write. An event in its place asks for that write now."""
        if isinstance(line, threading.Event):
            self._write()
            line.set()
            return
        data = f"{line}\n".encode(errors="backslashreplace")
        if len(self._gathered) + len(data) > _ATOMIC_WRITE_BYTES:
            self._write()
        self._gathered += data

    def _write(self) -> None:
        """Write the gathered lines. This avoids `sys.stderr`, whose lock a blocked write would hold at exit."""
        data = self._gathered
        self._gathered = b""
        # Unlike `os.write`, a file object shows UTF-8 rightly on a Windows console.
        with contextlib.suppress(OSError), open(_STANDARD_ERROR, "wb", buffering=0, closefd=False) as stream:
            while data:
                num_written = stream.write(data) or len(data)  # A full pipe that does not block takes nothing.
                data = data[num_written:]
