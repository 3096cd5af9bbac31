"""The takes of one segment: while none of it has been heard, a take that goes wrong is replaced by another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from voxpool.audio import Samples
from voxpool.errors import VoxpoolError
from voxpool.messages.sequence import Watch
from voxpool.pool.stream import PatchStream
from voxpool.speech.judging import Expectation, Verdict
from voxpool.speech.takes import StoredSegment, Take
from voxpool.text.duration import estimate_seconds
from voxpool.text.segment import TextSegment

Pace = asyncio.Future[float | None]
"""The pace of a segment's final take, once that is known. It is None if the take is in doubt."""

Listen = Callable[[TextSegment, Take], Awaitable[tuple[str, Verdict]]]
"""Listens to a take of a segment, and returns what was heard and whether that is right."""


@dataclass(frozen=True, kw_only=True)
class SegmentPlan:
    """How to make and judge the takes of one segment."""

    segment: TextSegment
    start_take: Callable[[int], list[PatchStream]]  # Takes its number. A segment that is cut in two has two streams.
    expectation: Expectation
    patch_seconds: float
    max_retries: int
    max_patches: int | None  # The caller's own limit. Reaching it is a normal end.
    watch: Watch | None
    earlier_paces: Sequence[Pace]
    own_pace: Pace | None  # To be set, if later segments are judged by this one.
    listen: Listen | None
    stored: StoredSegment | None
    keeping_threads: Executor  # These store the takes.
    restoring_threads: Executor  # These read them back.


class SegmentTakes:
    """One segment on its way through the model.

    It is read in one of two ways. If a listener needs it while a take is still being spoken, that take is streamed,
    and stands whatever becomes of it. Otherwise takes are judged unheard, and the best is given whole.
    """

    def __init__(self, plan: SegmentPlan, lead: Callable[[], float]) -> None:
        """Start the first take, unless one is stored. `lead` returns the seconds that the listener has yet to play."""
        self.segment = plan.segment
        self.expectation = plan.expectation
        self.seconds = estimate_seconds(plan.segment.spoken)
        self.verdict: Verdict | None = None  # On the take that stands, once all of it has come.
        self._plan = plan
        self._lead = lead
        self._streams: list[PatchStream] = []  # Those of the latest take.
        self._streamed: PatchStream | None = None  # The take that is being heard while it is spoken.
        self._chosen: Take | None = None  # The take that was chosen unheard. If it is stored, its audio is not here.
        self._num_chosen_patches = 0
        self._is_chosen_read = False
        self._is_wanted_whole = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._settling: asyncio.Task[None] | None = None
        if plan.stored is None:
            self._start_take(0)
        # A live request's first segment is usually streamed, and then needs no task.
        if plan.stored or self._streams[0].lookahead:
            self._start_settling()

    @property
    def stopped(self) -> bool | None:
        """Whether the take that stands stopped by itself. It is None until all of that take has come."""
        if self._chosen:
            return self._chosen.stopped
        reason = self._streamed.finish_reason if self._streamed else None
        return None if reason is None else reason == "stop"

    @property
    def latents(self) -> bytes:
        """The latents of the take that stands."""
        take = self._chosen or self._streamed
        return take.latents if take else b""

    @property
    def num_patches(self) -> int:
        """The length so far of the take that stands."""
        if self._chosen:
            return self._num_chosen_patches
        return self._streamed.num_patches if self._streamed else 0

    @property
    def watch(self) -> Watch | None:
        """The heads whose attention comes with the take that stands. Without any, its words' times are estimated."""
        if self._streamed:
            return self._streamed.request.watch
        return self._plan.watch if self._chosen and self._chosen.watch == self._plan.watch else None

    @property
    def attention(self) -> list[bytes]:
        """That attention, for each patch so far."""
        take = self._chosen or self._streamed
        return take.attention if take else []

    @property
    def heard(self) -> str | None:
        """What the speech recogniser heard in the take that stands, if the request asks to verify."""
        return self._chosen.heard if self._chosen and self._plan.listen else None

    async def read(self, gather_seconds: float = 0.0) -> list[Samples]:
        """Return the chunks that have come since the last read, once there is one, and none at the end.

        Once this has returned anything, the take can no longer be replaced. Any failure of the segment is raised here.
        """
        if self._streamed is None:
            await self._wait_for_audio()
        if self._streamed is not None:
            chunks = await self._streamed.read(gather_seconds)
            if not chunks:
                self._judge_streamed()
            return chunks
        if self._error:
            raise self._error
        assert self._chosen
        if self._is_chosen_read:
            return []
        take = await self._read_back(self._plan.stored) if self._plan.stored else self._chosen
        self._is_chosen_read = True
        return take.chunks

    async def wait_settled(self, timeout: float | None = None) -> None:
        """Have the takes judged, and wait without reading until one stands whole, or `timeout` has passed.

        It raises nothing: a failure shows when the segment is read.
        """
        await asyncio.wait([self._start_settling()], timeout=timeout)

    def demand_whole(self) -> None:
        """Tell the workers that the listener is waiting for the whole segment."""
        self._is_wanted_whole = True
        for stream in self._streams:
            stream.demand(self._lead(), whole=True)

    def cancel(self) -> None:
        """End whatever is still being spoken or judged."""
        if self._settling:
            self._settling.cancel()
        for stream in self._streams:
            stream.cancel()

    async def _restore(self, stored: StoredSegment) -> Take | None:
        """Return the take that is stored for this segment, if there is one."""
        return await asyncio.get_running_loop().run_in_executor(self._plan.restoring_threads, stored.restore)

    async def _read_back(self, stored: StoredSegment) -> Take:
        """Return the chosen take from its store, so that it sounds exactly as it will in any later run."""
        take = await self._restore(stored)
        if take is None:
            raise VoxpoolError("A take was removed from the work folder while it was in use. Run the same job again.")
        self._hold(take)
        return take

    def _hold(self, take: Take) -> None:
        """Remember the chosen take. A stored one waits for its turn without its audio, which may be a long wait."""
        self._num_chosen_patches = len(take.chunks)
        self._chosen = replace(take, chunks=[]) if self._plan.stored else take

    async def _wait_for_audio(self) -> None:
        """Wait until a take has been chosen, or until one that is still being spoken has audio to stream."""
        while self._chosen is None and self._error is None:
            streams = self._streams
            if len(streams) == 1 and streams[0].finish_reason is None:
                streams[0].demand(self._lead())
                await streams[0].wait_readable()
                if streams is self._streams and streams[0].finish_reason is None:
                    self._streamed = streams[0]
                    return
                continue
            # The take has ended unheard or is in two parts, so it is judged before it is delivered.
            for stream in streams:
                stream.demand(self._lead(), whole=True)
            self._start_settling()
            self._changed.clear()
            await self._changed.wait()

    def _start_take(self, number: int) -> None:
        """Submit the sequences of a take."""
        self._streams = self._plan.start_take(number)
        if self._is_wanted_whole:
            self.demand_whole()
        self._changed.set()

    def _start_settling(self) -> asyncio.Task[None]:
        """Return the task that chooses the take, which is started on the first call."""
        if self._settling is None:
            self._settling = asyncio.create_task(self._settle())
        return self._settling

    async def _settle(self) -> None:
        """Choose the take that stands. A failure is kept for the reader, so that it comes in its place in the text."""
        try:
            await self._choose()
        except Exception as error:
            self._error = error
            self._set_pace(None)
        self._changed.set()

    async def _choose(self) -> None:
        """Make takes until one is good, none is left to try, or one is being streamed. Keep the best.

        A stored take stands even if it is in doubt, unless it is now listened to for the first time.
        """
        plan = self._plan
        best: tuple[Take, Verdict] | None = None
        restored = await self._restore(plan.stored) if plan.stored else None
        if restored:
            best = await self._judge(restored)
            # Someone may have approved of a kept take by ear. Only the first listening to it can replace it.
            if plan.listen is None or restored.heard is not None:
                self._stand(*best)
                return

        for number in range(plan.max_retries + 1):
            if best and best[1].reason is None:
                break
            if number > 0 or not self._streams:
                self._start_take(number)
            for stream in self._streams:
                await stream.wait_finished()
            if self._streamed:
                self._judge_streamed()
                return
            take, verdict = await self._judge(_join(self._streams))
            if best is None or verdict.is_better_than(best[1]):
                best = take, verdict

        assert best
        take, verdict = best
        if plan.stored:
            take = await asyncio.get_running_loop().run_in_executor(plan.keeping_threads, plan.stored.keep, take)
        self._stand(take, verdict)

    async def _judge(self, take: Take) -> tuple[Take, Verdict]:
        """Judge a whole take by its length and, if asked, by listening. Return it with what was heard.

        It first waits for the paces of the earlier segments.
        """
        plan = self._plan
        # Waiting for these makes the verdict the same in every run, whichever segment happens to end first.
        unknown = [pace for pace in plan.earlier_paces if not pace.done()]
        if unknown:
            await asyncio.wait(unknown)
        verdict = self._judge_length(len(take.chunks), take.stopped)
        if plan.listen is None or self._is_at_callers_limit(len(take.chunks), take.stopped):
            return take, verdict
        heard, by_ear = await plan.listen(self.segment, take)
        return replace(take, heard=heard), Verdict(verdict.reason or by_ear.reason, verdict.distance + by_ear.distance)

    def _judge_length(self, num_patches: int, stopped: bool) -> Verdict:
        """Judge a take by its length alone, against the paces known so far. One at the caller's limit is good."""
        if self._is_at_callers_limit(num_patches, stopped):
            return Verdict(None)
        paces = [pace.result() for pace in self._plan.earlier_paces if pace.done()]
        seconds = num_patches * self._plan.patch_seconds
        return self.expectation.judge(seconds, stopped, [pace for pace in paces if pace is not None])

    def _is_at_callers_limit(self, num_patches: int, stopped: bool) -> bool:
        """True if a take was cut off by the caller's own `max_generate_length`."""
        limit = self._plan.max_patches
        return not stopped and limit is not None and num_patches >= limit

    def _judge_streamed(self) -> None:
        """Judge the take that was streamed, now that all of it has come."""
        if self.verdict is None:
            self._conclude(self._judge_length(self.num_patches, bool(self.stopped)))

    def _stand(self, take: Take, verdict: Verdict) -> None:
        """Make a whole take the one that is delivered."""
        self._hold(take)
        self._streams = []
        self._conclude(verdict)

    def _conclude(self, verdict: Verdict) -> None:
        """Record the verdict on the take that stands, and pass its pace on if it is good."""
        self.verdict = verdict
        is_good = verdict.reason is None and self.stopped
        self._set_pace(self.expectation.pace(self.num_patches * self._plan.patch_seconds) if is_good else None)

    def _set_pace(self, pace: float | None) -> None:
        """Tell the later segments that wait for this one's pace."""
        own_pace = self._plan.own_pace
        if own_pace and not own_pace.done():
            own_pace.set_result(pace)


def _join(streams: list[PatchStream]) -> Take:
    """Return the take that one or two finished, unread streams hold. Only a single stream has attention."""
    latents = b"".join(stream.latents for stream in streams)
    chunks = [chunk for stream in streams for chunk in stream.unread]
    stopped = all(stream.finish_reason == "stop" for stream in streams)
    return Take(latents, chunks, stopped, streams[0].request.watch, streams[0].attention)
