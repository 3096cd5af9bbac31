"""Continuous batching, in which the sequence whose listener will run out of audio first is served first.

A sequence is admitted with all the pages that its length limit could need. The models' caches are small enough for
that, and so a running sequence never waits for memory. Steps run in the order that they are planned, so a slot or a
page can be handed on at once, even while an earlier step that names it is in flight.
"""

import math
from collections import Counter
from operator import attrgetter

from voxpool.checkpoint.config import ModelConfig
from voxpool.messages.protocol import Load, Outcome, Submit
from voxpool.messages.sequence import MIN_PATCHES, split_patches
from voxpool.worker.scheduler.pace import Pace
from voxpool.worker.scheduler.pages import PagePool, prefix_keys
from voxpool.worker.scheduler.plan import NO_ADAPTER, PAGE_SIZE, Capacity, Chunk, StepPlan, StepResult
from voxpool.worker.scheduler.sequence import Sequence
from voxpool.worker.scheduler.turns import Turns, share_step

_PLAYER_BUFFER_SECONDS = 0.1  # A patch that is later than this counts as a stall.
_PATIENCE_SECONDS = 0.1  # A newcomer waits this long for a slot to come free, which is cheaper than taking one.

# A stream this far ahead of its listener can give up its slot, and come back unnoticed. Coming back costs a prefill,
# so more is asked where slots come free all the time.
_FAR_AHEAD_SECONDS = 2.0
_FAR_AHEAD_IN_A_CROWD_SECONDS = 4.0


class Scheduler:
    """Decides which sequences hold a worker's slots, and what each step computes. It is told the time by its caller."""

    def __init__(
        self, model: ModelConfig, capacity: Capacity, prefix_caching: bool = True, max_wait: float = 0.0
    ) -> None:
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._max_wait = max_wait
        self._patch_bytes = model.patch_bytes
        self._patch_seconds = model.patch_seconds
        self._prompt_context_patches = model.prompt_context_patches
        self._receptive_patches = model.receptive_patches

        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        self._free_slots = list(range(capacity.slots, 0, -1))
        self._pages = PagePool(capacity.pages)
        self._is_full = False  # In the last plan, a waiting sequence found no slot or too few pages.
        self._adapter_slots: dict[int, int] = {}  # By adapter. The least recently used comes first.
        self._adapter_users: Counter[int | None] = Counter()  # How many running sequences use each adapter.

        self._pace = Pace(model.patch_seconds, capacity.step_rows)
        self._turns = Turns()
        self._counts: Counter[str] = Counter()  # The running totals that `Load` reports.
        self._now = 0.0
        self._last_finish = 0.0

    def load(self) -> Load:
        """Return how busy the worker is, and how much more it can take."""
        load = Load(len(self._running), len(self._waiting), self._pages.used, self._capacity.pages, **self._counts)
        load.slots = self._capacity.slots
        load.step_rows = self._capacity.step_rows
        load.max_live = self._max_live()
        load.max_listeners = self._pace.max_listeners
        return load

    def sequence_ids(self) -> list[int]:
        """Return the ids of all sequences, waiting or running."""
        return [*self._waiting, *self._running]

    def adapters_in_use(self) -> set[int | None]:
        """Return the adapters that any sequence, waiting or running, still needs."""
        return {sequence.adapter for sequence in self._all_sequences()}

    def add(self, submit: Submit, now: float) -> None:
        """Queue a new sequence, or one that goes on from the patches that another worker drew."""
        self._now = now
        request = submit.request
        given = request.positions(self._patch_bytes)
        generated = split_patches(submit.generated, self._patch_bytes)
        self._waiting[submit.id] = Sequence(
            id=submit.id,
            request=request,
            adapter=submit.adapter,
            positions=[*given, *generated],
            num_given=len(given),
            credit=submit.credit,
            lookahead=request.lookahead,
            is_batch=request.priority == "batch",
            caller=request.caller,
            patch_seconds=self._patch_seconds / request.speed,
            deadline=now + request.lead_seconds,
            num_planned=len(generated),
            audible=bool(generated),
        )

    def grant(self, sequence_id: int, credit: int, now: float, lead_seconds: float = 0.0) -> None:
        """Let a sequence draw up to `credit` patches in all. From its first grant on, it is no longer look-ahead.

        An unknown id is ignored.
        """
        self._now = now
        sequence = self._find(sequence_id)
        if sequence is None:
            return
        if sequence.lookahead:  # Until now, its lead was only a guess.
            sequence.deadline = now + lead_seconds + sequence.num_planned * sequence.patch_seconds
        elif sequence.paused:  # The time that its reader took does not make it more urgent than the others.
            sequence.deadline = max(sequence.deadline, now)
        sequence.credit = credit
        sequence.lookahead = False

    def cancel(self, sequence_id: int) -> None:
        """Drop a sequence and free what it holds. An unknown id is ignored."""
        if sequence_id in self._running:
            self._release(self._running[sequence_id])
        self._waiting.pop(sequence_id, None)

    def plan(self) -> StepPlan | None:
        """Admit the waiting sequences that can be, and return the next step, or None if there is nothing to do.

        The step counts as done from now on, so it must be launched. Planning does not need the results of the steps
        before it.
        """
        plan = StepPlan([], planned_at=self._now)
        self._is_full = False
        if self._waiting:
            self._admit_waiting(plan)
        chosen = self._choose_sequences()
        # Each sequence has one position for sure, and the prefills share the rest.
        spare = self._capacity.step_tokens - len(chosen)
        for sequence in chosen:
            count = 1
            if sequence.prefilling:
                count = min(len(sequence.positions) - sequence.num_computed, spare + 1)
                spare -= count - 1
            plan.chunks.append(self._next_chunk(sequence, count))
        return plan if plan.chunks or plan.adapter_loads else None

    def finish(self, plan: StepPlan, result: StepResult, now: float) -> list[Outcome | None]:
        """Record a step's results, drop the sequences that they end, and return each row's outcome.

        That is None if the sequence had already ended.
        """
        rows = plan.rows
        began = max(plan.planned_at, self._last_finish)
        self._now = now
        self._last_finish = now
        batch_rows = len([chunk for chunk in rows if chunk.request.priority == "batch"])
        self._pace.record_step(len(rows) - batch_rows, batch_rows, now - began)
        self._counts["patches"] += len(rows)
        outcomes: list[Outcome | None] = []
        for chunk, patch, stop, peak in zip(rows, result.patches, result.stops, result.peaks, strict=True):
            sequence = self._find(chunk.sequence_id)
            outcomes.append(None if sequence is None else self._record_patch(sequence, patch, stop, peak))
        return outcomes

    def _find(self, sequence_id: int) -> Sequence | None:
        """Return the running or waiting sequence with this id, or None if it has ended."""
        return self._running.get(sequence_id) or self._waiting.get(sequence_id)

    def _all_sequences(self) -> list[Sequence]:
        """Return the running sequences, and then the waiting ones."""
        return [*self._running.values(), *self._waiting.values()]

    def _choose_sequences(self) -> list[Sequence]:
        """Return the running sequences that take part in the next step, the most urgent first."""
        runnable = [sequence for sequence in self._running.values() if sequence.runnable]
        if not runnable:
            return []
        runnable.sort(key=attrgetter("is_batch", "deadline"))
        real_time_rows = self._pace.real_time_rows
        is_crowded = self._is_full or len(runnable) > real_time_rows
        if is_crowded and self._turns.is_shared(self._now):
            runnable = self._turns.head_start(runnable) or share_step(runnable, real_time_rows)
        chosen = runnable[: min(self._capacity.step_rows, self._capacity.step_tokens)]
        if chosen[-1].is_batch and not chosen[0].is_batch:
            live_rows = len([sequence for sequence in chosen if not sequence.is_batch])
            del chosen[live_rows + self._pace.batch_rows :]
        return chosen

    def _admit_waiting(self, plan: StepPlan) -> None:
        """Give slots to waiting sequences in turn, and take them from running ones that can give way."""
        adapters_full = False
        for sequence in self._turns.order(self._waiting.values(), self._now):
            # One that was preempted resumes from its patches, so all of them must be back.
            if not sequence.runnable or sequence.num_drawn < sequence.num_planned:
                continue
            # Behind one that waits for an adapter slot, only the base model may pass, so that a slot drains.
            if sequence.adapter is not None and (adapters_full or not self._place_adapter(sequence, plan)):
                adapters_full = True
                continue
            while not self._admit(sequence):
                victims = self._would_give_way(sequence) or self._over_their_share(sequence)
                if not victims:
                    self._is_full = True
                    return
                self._preempt(max(victims, key=attrgetter("paused", "is_batch", "lookahead", "deadline")))

    def _would_give_way(self, newcomer: Sequence) -> list[Sequence]:
        """Return the running sequences that are paused, rank below `newcomer`, or are far ahead while it is late."""
        rank = newcomer.rank
        is_late = newcomer.has_listener and newcomer.needed_at < self._now - _PATIENCE_SECONDS
        far_ahead = self._far_ahead_deadline() if is_late else math.inf
        return [
            sequence
            for sequence in self._running.values()
            if sequence.paused or (sequence.is_batch, sequence.lookahead) > rank or sequence.deadline > far_ahead
        ]

    def _far_ahead_deadline(self) -> float:
        """Return the deadline beyond which a live sequence gives up its slot to a late one."""
        in_a_crowd = self._pace.steady_endings(1.0) > 0
        return self._now + (_FAR_AHEAD_IN_A_CROWD_SECONDS if in_a_crowd else _FAR_AHEAD_SECONDS)

    def _over_their_share(self, newcomer: Sequence) -> list[Sequence]:
        """Return the running sequences, of the newcomer's rank, of a caller that holds at least two slots more.

        There are none until the newcomer needs its slot.
        """
        caller = self._turns.caller_with_more_than(newcomer.caller)
        if caller is None or newcomer.needed_at > self._now:
            return []
        rank = newcomer.rank
        return [sequence for sequence in self._running.values() if sequence.caller == caller and sequence.rank == rank]

    def _max_live(self) -> int:
        """Return how many live sequences the worker can hold, if each must start within `max_wait`.

        That is one for each slot, each live sequence that would give way, and each slot that comes free in time.
        """
        if self._free_slots and not self._is_full:
            return self._capacity.slots + self._slots_freed_in_time(newcomers=len(self._free_slots))
        far_ahead = self._far_ahead_deadline()
        resting = [
            sequence
            for sequence in self._all_sequences()
            if (sequence.deadline > far_ahead or sequence.paused) and sequence.has_listener
        ]
        return len(self._running) + len(resting) + self._slots_freed_in_time(newcomers=0)

    def _slots_freed_in_time(self, newcomers: int) -> int:
        """Return how many slots will come free within `max_wait`, if so many new sequences join the running ones."""
        if not self._max_wait:
            return 0
        patches_drawn = [sequence.num_drawn for sequence in self._running.values()] + [0] * newcomers
        return self._pace.slots_freed_within(self._max_wait, patches_drawn)

    def _place_adapter(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Have the plan load the sequence's adapter unless it is on the device. Return False if no slot can be had.

        That may evict another adapter, and send its sequences back to wait.
        """
        adapter = sequence.adapter
        assert adapter is not None
        if adapter in self._adapter_slots:
            self._adapter_slots[adapter] = self._adapter_slots.pop(adapter)  # It is now the most recently used.
            return True
        slot: int | None = len(self._adapter_slots)
        if slot == self._capacity.adapter_slots:
            slot = self._evict_adapter(sequence)
        if slot is None:
            return False
        self._adapter_slots[adapter] = slot
        plan.adapter_loads.append((adapter, slot))
        return True

    def _evict_adapter(self, newcomer: Sequence) -> int | None:
        """Free and return the slot of an adapter whose sequences would all give way, or None if there is none.

        Those sequences are sent back to wait.
        """
        victims = self._would_give_way(newcomer)
        staying = self._adapter_users - Counter(victim.adapter for victim in victims)
        spare = [adapter for adapter in self._adapter_slots if not staying[adapter]]
        if not spare:
            return None
        evicted = min(spare, key=self._adapter_users.__getitem__)
        for victim in victims:
            if victim.adapter == evicted:
                self._preempt(victim)
        return self._adapter_slots.pop(evicted)

    def _admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence a slot and its pages, and return False if either is lacking."""
        if not self._free_slots:
            return False
        if self._prefix_caching and not sequence.page_keys:
            # The last given position is never shared, since the first patch is drawn from its output.
            sequence.page_keys = prefix_keys(sequence.positions[: sequence.num_given - 1], sequence.adapter)
        num_pages = math.ceil((sequence.num_given + sequence.request.max_patches) / PAGE_SIZE)
        acquired = self._pages.acquire(num_pages, sequence.page_keys)
        if acquired is None:
            return False
        sequence.pages, shared_pages = acquired
        sequence.slot = self._free_slots.pop()
        sequence.adapter_slot = NO_ADAPTER if sequence.adapter is None else self._adapter_slots[sequence.adapter]
        sequence.num_computed = shared_pages * PAGE_SIZE
        sequence.prefilling = True
        sequence.pages_sent = False
        self._adapter_users[sequence.adapter] += 1
        self._turns.admitted(sequence.caller)
        self._counts["prefix_cache_hits"] += sequence.num_computed
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return True

    def _release(self, sequence: Sequence, *, forget: bool = False) -> None:
        """Take back a running sequence's slot and pages. With `forget`, its pages leave the prefix cache."""
        assert sequence.slot is not None
        del self._running[sequence.id]
        self._pages.release(sequence.pages, forget=forget)
        self._free_slots.append(sequence.slot)
        self._adapter_users[sequence.adapter] -= 1
        self._turns.released(sequence.caller, self._now)
        sequence.slot = None
        sequence.pages = []

    def _preempt(self, sequence: Sequence) -> None:
        """Send a running sequence back to wait. It will resume from the patches that it has drawn."""
        self._release(sequence)
        self._waiting[sequence.id] = sequence
        self._counts["preemptions"] += 1

    def _next_chunk(self, sequence: Sequence, count: int) -> Chunk:
        """Return the chunk for a sequence's next `count` positions, and count them as computed.

        Pages that it fills enter the prefix cache. If it draws a patch, the sequence's deadline moves on by that.
        """
        assert sequence.slot is not None
        start = sequence.num_computed
        end = start + count
        sequence.num_computed = end
        chunk = Chunk(sequence.id, sequence.request, sequence.slot, sequence.adapter, sequence.adapter_slot, start)
        if sequence.prefilling:
            chunk.inputs = sequence.positions[start:end]
            if not sequence.pages_sent:
                chunk.pages = sequence.pages
                sequence.pages_sent = True
            for index in range(start // PAGE_SIZE, min(end // PAGE_SIZE, len(sequence.page_keys))):
                self._pages.publish(sequence.pages[index], sequence.page_keys[index])
            if end < len(sequence.positions):
                return chunk
            chunk.primer = self._primer(sequence)
            sequence.prefilling = False
        chunk.patch_index = sequence.num_planned
        sequence.num_planned += 1
        sequence.deadline += sequence.patch_seconds
        return chunk

    def _primer(self, sequence: Sequence) -> list[bytes]:
        """Return the patches that an undisturbed decoder would have heard by now, as far back as it remembers."""
        prompt_patches = len(sequence.request.prompt) // self._patch_bytes
        first_heard = sequence.num_given - min(self._prompt_context_patches, prompt_patches)
        remembered = sequence.positions[first_heard:][-self._receptive_patches :]
        return [patch for patch in remembered if isinstance(patch, bytes)]

    def _record_patch(self, sequence: Sequence, patch: bytes, stop: bool, peak: float) -> Outcome:
        """Add a drawn patch to its sequence, end the sequence if this was its last, and return the outcome."""
        due = sequence.deadline - (sequence.num_planned - sequence.num_drawn) * sequence.patch_seconds
        if sequence.num_drawn == 0:  # Playback starts only now.
            sequence.deadline += max(0, self._now - due)
        elif self._now > due + _PLAYER_BUFFER_SECONDS and sequence.has_listener and not sequence.stalled:
            sequence.stalled = True
            self._counts["stalls"] += 1
        sequence.positions.append(patch)
        if peak > 0:
            sequence.audible = True

        outcome: Outcome
        if math.isnan(peak):
            outcome = "not finite"
        elif stop and sequence.num_drawn >= MIN_PATCHES:
            outcome = "stop" if sequence.audible else "silent"
        elif sequence.num_drawn >= sequence.request.max_patches:
            outcome = "length" if sequence.audible else "silent"
        else:
            return "early stop" if stop else "more"
        self._counts["finished"] += 1
        self._pace.record_sequence(sequence.num_drawn)
        if sequence.slot is not None:
            self._release(sequence, forget=outcome == "not finite")
        self._waiting.pop(sequence.id, None)
        return outcome
