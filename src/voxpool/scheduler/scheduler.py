"""Continuous batching by least slack.

A sequence is admitted with all the pages that its length limit could need. The models' caches are small enough for
that, and so a running sequence never waits for memory. Steps run in the order that they are planned, so a slot or a
page can be handed on at once, even while an earlier step that names it is in flight.
"""

from collections import Counter
from operator import attrgetter

from voxpool.checkpoint.config import ModelConfig
from voxpool.protocol import Load, Outcome, Submit
from voxpool.request import MIN_PATCHES, split_patches
from voxpool.scheduler.pages import PagePool, prefix_keys
from voxpool.scheduler.plan import NO_ADAPTER, PAGE_SIZE, Capacity, Chunk, StepPlan, StepResult
from voxpool.scheduler.sequence import Sequence

_PLAYER_BUFFER_SECONDS = 0.1  # a patch later than this counts as a stall


class Scheduler:
    def __init__(self, model: ModelConfig, capacity: Capacity, prefix_caching: bool = True) -> None:
        self._capacity, self._prefix_caching = capacity, prefix_caching
        self._patch_bytes, self._patch_seconds = model.patch_bytes, model.patch_seconds
        self._prompt_context, self._receptive_patches = model.prompt_context_patches, model.receptive_patches
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        self._pages = PagePool(capacity.pages)
        self._free_slots = list(range(capacity.slots, 0, -1))
        self._adapter_slots: dict[int, int] = {}  # of the adapters on the device, least recently used first
        self._adapter_users: Counter[int | None] = Counter()
        self._counts: Counter[str] = Counter()

    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._pages.used, self._capacity.pages, **self._counts)

    def adapters_in_use(self) -> set[int | None]:
        return {sequence.adapter for group in (self._waiting, self._running) for sequence in group.values()}

    def add(self, submit: Submit, now: float) -> None:
        request = submit.request
        given, generated = request.positions(self._patch_bytes), split_patches(submit.generated, self._patch_bytes)
        self._waiting[submit.id] = Sequence(
            id=submit.id,
            request=request,
            adapter=submit.adapter,
            positions=[*given, *generated],
            num_given=len(given),
            credit=submit.credit,
            lookahead=request.lead_seconds > 0,
            deadline=now + request.lead_seconds,
            num_planned=len(generated),
            audible=bool(generated),
        )

    def grant(self, sequence_id: int, credit: int, now: float) -> None:
        if sequence := self._find(sequence_id):
            if sequence.lookahead:  # its lead was a guess, and it is needed now
                sequence.deadline = now + sequence.num_planned * self._patch_seconds
            elif sequence.paused:  # the time that its reader took is not owed to it
                sequence.deadline = max(sequence.deadline, now)
            sequence.credit, sequence.lookahead = credit, False

    def cancel(self, sequence_id: int) -> None:
        if sequence := self._running.get(sequence_id):
            self._release(sequence)
        self._waiting.pop(sequence_id, None)

    def plan(self) -> StepPlan | None:
        """The next step, which must then be launched. It does not wait for the results of earlier ones."""
        plan = StepPlan([])
        if self._waiting:
            self._admit_waiting(plan)
        runnable = sorted((s for s in self._running.values() if s.runnable), key=attrgetter("deadline"))
        chosen = runnable[: min(self._capacity.step_rows, self._capacity.step_tokens)]
        # Each has one position for sure, and prefills share the rest.
        spare = self._capacity.step_tokens - len(chosen)
        for sequence in chosen:
            count = min(len(sequence.positions) - sequence.num_computed, spare + 1) if sequence.prefilling else 1
            plan.chunks.append(self._chunk(sequence, count))
            spare -= count - 1
        return plan if plan.chunks or plan.adapter_loads else None

    def finish(self, plan: StepPlan, result: StepResult, now: float) -> list[Outcome | None]:
        """What became of each row. None: its sequence had ended before this step's result came back."""
        outcomes: list[Outcome | None] = []
        for chunk, patch, stop, peak in zip(plan.rows, result.patches, result.stops, result.peaks, strict=True):
            sequence = self._find(chunk.sequence_id)
            outcomes.append(None if sequence is None else self._record(sequence, patch, stop, peak, now))
        return outcomes

    def _find(self, sequence_id: int) -> Sequence | None:
        return self._running.get(sequence_id) or self._waiting.get(sequence_id)

    def _admit_waiting(self, plan: StepPlan) -> None:
        adapters_full = False
        for sequence in sorted(self._waiting.values(), key=attrgetter("lookahead", "deadline")):
            # One that was preempted resumes from its patches, so all of them must be back.
            if not sequence.runnable or sequence.num_drawn < sequence.num_planned:
                continue
            # Behind one that waits for an adapter slot, only the base model may pass, so that a slot drains.
            if sequence.adapter is not None and (adapters_full or not self._place_adapter(sequence, plan)):
                adapters_full = True
                continue
            while not self._admit(sequence):
                if not (victims := self._dispensable(sequence)):
                    return
                self._preempt(max(victims, key=attrgetter("paused", "deadline")))

    def _dispensable(self, newcomer: Sequence) -> list[Sequence]:
        return [s for s in self._running.values() if s.paused or (s.lookahead and not newcomer.lookahead)]

    def _place_adapter(self, sequence: Sequence, plan: StepPlan) -> bool:
        adapter, slots = sequence.adapter, self._adapter_slots
        assert adapter is not None
        if adapter in slots:
            slots[adapter] = slots.pop(adapter)
            return True
        slot = len(slots)
        if slot == self._capacity.adapter_slots:
            victims = self._dispensable(sequence)
            needed = self._adapter_users - Counter(victim.adapter for victim in victims)
            if not (spare := [other for other in slots if not needed[other]]):
                return False
            evicted = min(spare, key=self._adapter_users.__getitem__)
            for victim in victims:
                if victim.adapter == evicted:
                    self._preempt(victim)
            slot = slots.pop(evicted)
        slots[adapter] = slot
        plan.adapter_loads.append((adapter, slot))
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if not self._free_slots:
            return False
        # The last given position is always computed: the first patch is drawn from its output.
        shareable = sequence.positions[: sequence.num_given - 1] if self._prefix_caching else []
        keys = sequence.page_keys = sequence.page_keys or prefix_keys(shareable, sequence.adapter)
        acquired = self._pages.acquire(-(-(sequence.num_given + sequence.request.max_patches) // PAGE_SIZE), keys)
        if acquired is None:
            return False
        sequence.pages, hits = acquired
        sequence.slot, sequence.num_computed = self._free_slots.pop(), hits * PAGE_SIZE
        sequence.adapter_slot = NO_ADAPTER if sequence.adapter is None else self._adapter_slots[sequence.adapter]
        sequence.prefilling, sequence.pages_sent = True, False
        self._adapter_users[sequence.adapter] += 1
        self._counts["prefix_cache_hits"] += sequence.num_computed
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return True

    def _release(self, sequence: Sequence, *, forget: bool = False) -> None:
        assert sequence.slot is not None
        del self._running[sequence.id]
        self._pages.release(sequence.pages, forget=forget)
        self._free_slots.append(sequence.slot)
        self._adapter_users[sequence.adapter] -= 1
        sequence.slot, sequence.pages = None, []

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting[sequence.id] = sequence
        self._counts["preemptions"] += 1

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        assert sequence.slot is not None
        start, end = sequence.num_computed, sequence.num_computed + count
        chunk = Chunk(
            sequence.id, sequence.request, sequence.slot, sequence.adapter, sequence.adapter_slot, start, None, None
        )
        sequence.num_computed = end
        if sequence.prefilling:
            chunk.inputs = sequence.positions[start:end]
            if not sequence.pages_sent:
                chunk.pages, sequence.pages_sent = sequence.pages, True
            for index in range(start // PAGE_SIZE, min(end // PAGE_SIZE, len(sequence.page_keys))):
                self._pages.publish(sequence.pages[index], sequence.page_keys[index])
            if end < len(sequence.positions):
                return chunk
            chunk.primer, sequence.prefilling = self._primer(sequence), False
        chunk.patch_index = sequence.num_planned
        sequence.num_planned += 1
        sequence.deadline += self._patch_seconds
        return chunk

    def _primer(self, sequence: Sequence) -> list[bytes]:
        """What an undisturbed decoder would have heard by now, as far back as it remembers."""
        context = min(self._prompt_context, len(sequence.request.prompt) // self._patch_bytes)
        heard = sequence.positions[sequence.num_given - context :][-self._receptive_patches :]
        return [patch for patch in heard if isinstance(patch, bytes)]

    def _record(self, sequence: Sequence, patch: bytes, stop: bool, peak: float, now: float) -> Outcome:
        due = sequence.deadline - (sequence.num_planned - sequence.num_drawn) * self._patch_seconds
        if sequence.num_drawn == 0:  # playback starts only now
            sequence.deadline += max(0, now - due)
        elif now > due + _PLAYER_BUFFER_SECONDS and not (sequence.stalled or sequence.lookahead):
            sequence.stalled = True
            self._counts["stalls"] += 1
        sequence.positions.append(patch)
        sequence.audible |= peak > 0

        outcome: Outcome
        if peak != peak:
            outcome = "not finite"
        elif stop and sequence.num_drawn >= MIN_PATCHES:
            outcome = "stop" if sequence.audible else "silent"
        elif sequence.num_drawn >= sequence.request.max_patches:
            outcome = "length" if sequence.audible else "silent"
        else:
            return "more"
        if sequence.slot is not None:
            self._release(sequence, forget=outcome == "not finite")
        self._waiting.pop(sequence.id, None)
        return outcome
