"""Sharing a full device among callers. With one caller, or room for all, none of this changes a plan."""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from voxpool.worker.scheduler.sequence import Sequence

_SHARED_SECONDS = 10.0


class Turns:
    """Counts each caller's slots, and says whose turn it is."""

    def __init__(self) -> None:
        self._slots: Counter[int] = Counter()  # It lists only the callers that hold any.
        self._last_turn: dict[int, int] = {}
        self._num_turns = 0
        self._shared_until = 0.0
        self._gave_head_start = False  # Whether the last call of `head_start` named anyone.

    def is_shared(self, now: float) -> bool:
        """Return whether two callers held slots in the last 10 s.

        So a caller that is between two sentences does not come back to another's long steps.
        """
        return len(self._slots) > 1 or now < self._shared_until

    def admitted(self, caller: int) -> None:
        """Note that the caller was given a slot."""
        self._slots[caller] += 1
        self._num_turns += 1
        self._last_turn[caller] = self._num_turns

    def released(self, caller: int, now: float) -> None:
        """Note that the caller gave up a slot."""
        if len(self._slots) > 1:
            self._shared_until = now + _SHARED_SECONDS
        self._slots[caller] -= 1
        if not self._slots[caller]:
            del self._slots[caller]

    def order(self, waiting: Iterable[Sequence], now: float) -> list[Sequence]:
        """Sort waiting sequences by rank, and then by when they need a slot.

        Among those that need one already, the caller with the fewest slots goes first.
        """
        ordered = sorted(waiting, key=attrgetter("is_batch", "lookahead", "needed_at"))
        if len({sequence.caller for sequence in ordered}) <= 1:
            return ordered
        slots = self._slots.copy()

        def turn(sequence: Sequence) -> tuple[bool, bool, bool, int, int]:
            """Return the sort key, which counts the caller's earlier waiting sequences as if they had slots."""
            if sequence.needed_at > now or sequence.paused:
                return sequence.is_batch, sequence.lookahead, True, 0, 0
            caller = sequence.caller
            slots[caller] += 1
            return sequence.is_batch, sequence.lookahead, False, slots[caller], self._last_turn.get(caller, 0)

        return sorted(ordered, key=turn)  # The sort is stable, and calls `turn` in the order of need.

    def head_start(self, runnable: list[Sequence]) -> list[Sequence]:
        """Return the other callers' new sequences, if one caller holds over two thirds of the slots.

        They get a short step of their own. The next call then returns none, so that newcomers starve nobody.
        """
        newcomers = []
        [(heaviest, its_slots)] = self._slots.most_common(1)
        if not self._gave_head_start and 3 * its_slots > 2 * self._slots.total():
            newcomers = [
                sequence
                for sequence in runnable
                if sequence.caller != heaviest and sequence.num_planned == 0 and sequence.has_listener
            ]
        self._gave_head_start = bool(newcomers)
        return newcomers

    def caller_with_more_than(self, caller: int) -> int | None:
        """Return the caller with the most slots, if it has at least two more than `caller`."""
        heaviest = max(self._slots, key=self._slots.__getitem__, default=None)
        if heaviest is not None and self._slots[heaviest] > self._slots[caller] + 1:
            return heaviest
        return None


def share_step(runnable: list[Sequence], rows: int) -> list[Sequence]:
    """Leave out live sequences of the caller with the most, until a step has `rows` or it has as many as the next.

    `runnable` is in order of urgency, and so is the result.
    """
    live = Counter(sequence.caller for sequence in runnable if not sequence.is_batch)
    if not live:
        return runnable
    (heaviest, its_rows), *runner_up = live.most_common(2)
    next_most = runner_up[0][1] if runner_up else 1
    others_rows = live.total() - its_rows
    allowed = max(next_most, rows - others_rows)
    kept = []
    for sequence in runnable:
        if sequence.caller == heaviest and not sequence.is_batch:
            if allowed == 0:
                continue
            allowed -= 1
        kept.append(sequence)
    return kept
