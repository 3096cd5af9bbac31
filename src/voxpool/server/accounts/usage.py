"""Recording one front end's usage in the usage file, without ever making speech wait for the disk."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from voxpool.server.accounts.usage_file import UsageRecord, open_for_writing, write_records

logger = logging.getLogger("voxpool")

_WRITE_SECONDS = 0.2
_WRITES_BETWEEN_OPEN_RECORDS = 3  # Open requests are many, so they are written less often, but well within a second.
_MAX_UNWRITTEN_BYTES = 256 << 20  # About two million records.


class UsageRecorder:
    """Collects records on the event loop, and writes them in batches on a thread.

    Records of requests that are under way are written too, so that a front end that is killed loses only the last
    moments of a long stream.
    """

    def __init__(self, path: Path, writer: str) -> None:
        """Open the file, which blocks. `writer` names this front end, and the front ends that will replace it."""
        self.path = path
        self.writer = writer
        self._database = open_for_writing(path)
        self._open: dict[str, Callable[[], UsageRecord]] = {}
        self._ended: list[UsageRecord] = []
        self._unwritten: list[bytes] = []  # Batches of ended records, which stay here while the file fails.
        self._writing = asyncio.Lock()
        self._is_failing = False

    def begin(self, record_id: str, read_record: Callable[[], UsageRecord]) -> None:
        """Start to follow a request that is under way. `read_record` returns its record as it then is."""
        self._open[record_id] = read_record

    def end(self, record: UsageRecord) -> None:
        """Have a record written a last time."""
        self._open.pop(record.id, None)
        self._ended.append(record)

    async def keep_writing(self) -> None:
        """Write several times a second, for as long as the task runs."""
        for turn in itertools.cycle(range(_WRITES_BETWEEN_OPEN_RECORDS)):
            await asyncio.sleep(_WRITE_SECONDS)
            await self.write(with_open=turn == 0)

    async def close(self) -> None:
        """Write what is left, and close the file."""
        await self.write()
        await asyncio.to_thread(self._database.close)

    async def write(self, with_open: bool = True) -> None:
        """Write the records that have ended, and with `with_open` the open ones too.

        A failure is logged and not raised, and the next call tries again.
        """
        # A thread cannot be stopped, so a caller that is cancelled must leave the lock held until the write is over.
        await asyncio.shield(self._write(with_open))

    async def _write(self, with_open: bool) -> None:
        """Write one batch on a thread, once any earlier write is over."""
        async with self._writing:
            try:
                batches = self._encode_batches(with_open)
                if not batches:
                    return
                await asyncio.to_thread(write_records, self._database, self.writer, batches)
            except Exception as error:  # Nobody awaits `keep_writing`, so an error would end it unseen.
                self._note_failure(error)
                return
            self._unwritten.clear()
            if self._is_failing:
                self._is_failing = False
                logger.info("Usage is being written to %s again", self.path)

    def _encode_batches(self, with_open: bool) -> list[bytes]:
        """Move the ended records into a batch that is kept until it is written, and return every batch to write."""
        if self._ended:
            self._unwritten.append(msgspec.json.encode(self._ended))
            self._ended = []
        batches = list(self._unwritten)
        if with_open and self._open:
            batches.append(msgspec.json.encode([read_record() for read_record in self._open.values()]))
        return batches

    def _note_failure(self, error: Exception) -> None:
        """Log the first of a run of failures, and drop the oldest records once they take too much memory."""
        if not self._is_failing:
            self._is_failing = True
            logger.error("Cannot write usage to %s: %s. The records wait in memory.", self.path, error)
        while sum(map(len, self._unwritten)) > _MAX_UNWRITTEN_BYTES:
            self._unwritten.pop(0)
            logger.error("The oldest usage records were dropped, since %s still cannot be written.", self.path)
