"""The counts that a pool's processes must agree on. They are in shared memory, so reading one costs no message.

Every cell has one writer, so there are no locks, and a process that is killed cannot leave one held. A tally is a row
with one cell for each router, which only that router writes. The sum of the row holds for the whole pool.
"""

import array

import numpy as np
from msgspec.structs import astuple

from voxpool.messages.protocol import CountersHandle, Load
from voxpool.messages.sequence import MAX_CALLERS, Priority
from voxpool.system.shared_memory import MemoryHandle, share_memory

_CELL_BYTES = 8
_LOAD_CELLS = len(Load.__struct_fields__)
_TALLIES_PER_WORKER = 3
_TALLIES_PER_POOL = 3
_NUM_CALLER_COUNTS = 6


class CallerCounts:
    """How much of something each caller holds. Its first tally is the total, and then each caller has one."""

    def __init__(self, cells: memoryview, num_routers: int) -> None:
        self._cells = cells
        self._width = num_routers
        self._table = np.frombuffer(cells, np.int64).reshape(-1, num_routers)

    def add(self, caller: int, router: int, amount: int) -> None:
        """Add to what a caller holds through one router. A negative amount gives it back."""
        self._cells[router] += amount
        self._cells[(1 + caller) * self._width + router] += amount

    def total(self) -> int:
        """Return what all callers hold together."""
        return sum(self._cells[: self._width])

    def held(self, caller: int) -> int:
        """Return what one caller holds through all routers."""
        start = (1 + caller) * self._width
        return sum(self._cells[start : start + self._width])

    def is_crowded_out(self, caller: int, amount: int = 0) -> bool:
        """True if some other caller holds at least twice what this one would, with `amount` more."""
        own = self.held(caller)
        double = max(1, 2 * (own + amount))
        if self.total() - own < double:  # This spares the search below, as always when there is only one caller.
            return False
        return bool(self._table[1:].sum(axis=1).max() >= double)

    def has_room(self, caller: int, limit: int, amount: int = 1) -> bool:
        """True if a caller may take `amount` more under a limit that all callers share.

        A caller that holds little may go up to twice the limit, so that one caller cannot block the rest.
        """
        total = self.total() + amount
        return total <= limit or (total <= 2 * limit and self.is_crowded_out(caller, amount))

    def clear_router(self, router: int) -> None:
        """Forget all that was held through one router."""
        self._table[:, router] = 0


class SharedCounters:
    """The load of each worker, and what each router has sent to the workers or holds for callers."""

    def __init__(self, num_workers: int, num_routers: int, memory: MemoryHandle | None = None) -> None:
        """Make new counters, all at zero. A child process uses `open` instead."""
        num_places = num_workers + 1  # The last place is for streams that wait for any worker to be ready.
        num_tallies = _TALLIES_PER_WORKER * num_places + _TALLIES_PER_POOL + _NUM_CALLER_COUNTS * (1 + MAX_CALLERS)
        num_cells = 1 + _LOAD_CELLS * num_workers + num_tallies * num_routers
        mapped, memory = share_memory(_CELL_BYTES * num_cells, memory)
        self.handle = CountersHandle(num_workers, num_routers, memory)
        self._unused_cells = memoryview(mapped).cast("q")
        self._tallies: list[memoryview] = []
        self._caller_counts: list[CallerCounts] = []

        self.roster_version = self._take_cells(1)  # The supervisor writes this.
        self._loads = [self._take_cells(_LOAD_CELLS) for _ in range(num_workers)]  # Each worker writes its own.

        # For each place: its streams and clips, and of those, the live and the batch streams that someone waits for.
        self.busy = [self._new_tally() for _ in range(num_places)]
        self.live = [self._new_tally() for _ in range(num_places)]
        self.batch = [self._new_tally() for _ in range(num_places)]
        # Requests that were admitted, and whose clip or text is being prepared for their first sequence.
        self.preparing = {"live": self._new_tally(), "batch": self._new_tally()}
        self.listeners = self._new_tally()  # Live requests that are open.

        # The server keeps these.
        self.streams = self._new_caller_counts()  # Open requests for speech.
        self.clips = self._new_caller_counts()  # Requests that wait for a clip to be encoded.
        self.body_bytes = self._new_caller_counts()  # Bytes of uploads in memory.
        self.sockets = self._new_caller_counts()  # Open WebSockets.
        self.requests = self._new_caller_counts()  # Requests in the last minute.
        # Characters that count against a quota. They outlast their front end, so `clear_router` leaves them.
        self.characters = CallerCounts(self._take_cells((1 + MAX_CALLERS) * num_routers), num_routers)

    @classmethod
    def open(cls, handle: CountersHandle) -> "SharedCounters":
        """Open the counters that the parent process made."""
        return cls(handle.num_workers, handle.num_routers, handle.memory)

    def load(self, worker: int) -> Load:
        """Return the load that a worker last published."""
        return Load(*self._loads[worker])

    def publish(self, worker: int, load: Load) -> None:
        """Set a worker's load."""
        self._loads[worker][:] = array.array("q", astuple(load))

    def clear_router(self, router: int) -> None:
        """Give back all that one router held, but for its characters. Call it once its process has ended."""
        for tally in self._tallies:
            tally[router] = 0
        for counts in self._caller_counts:
            counts.clear_router(router)

    def _take_cells(self, count: int) -> memoryview:
        """Return the next cells of the shared memory."""
        cells = self._unused_cells[:count]
        self._unused_cells = self._unused_cells[count:]
        return cells

    def _new_tally(self) -> memoryview:
        """Return a new row, with one cell for each router."""
        tally = self._take_cells(self.handle.num_routers)
        self._tallies.append(tally)
        return tally

    def _new_caller_counts(self) -> CallerCounts:
        """Return a new table, with one tally for each caller."""
        num_routers = self.handle.num_routers
        counts = CallerCounts(self._take_cells((1 + MAX_CALLERS) * num_routers), num_routers)
        self._caller_counts.append(counts)
        return counts


class Admission:
    """An accepted request's place in the queue.

    Until its first sequence is submitted, no worker counts the request. It is counted here meanwhile, so that a flood
    of requests whose clips or numbers take time to prepare cannot all slip past the limits.
    """

    def __init__(self, counters: SharedCounters, router: int, priority: Priority, caller: int) -> None:
        self.caller = caller
        self._router = router
        self._preparing = counters.preparing[priority]
        self._listeners = counters.listeners if priority == "live" else None
        self._is_preparing = False

    def __enter__(self) -> "Admission":
        self._is_preparing = True
        self._preparing[self._router] += 1
        if self._listeners is not None:
            self._listeners[self._router] += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.start()
        if self._listeners is not None:
            self._listeners[self._router] -= 1

    def start(self) -> None:
        """Stop counting the request as being prepared. Call it when its first sequence is submitted."""
        if self._is_preparing:
            self._is_preparing = False
            self._preparing[self._router] -= 1
