"""Deciding which of a text's segments run when, and building their sequences."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from voxpool.messages.counters import Admission
from voxpool.messages.sequence import Conditioning, SequenceRequest, Watch, noise_key, official_runaway_limit
from voxpool.pool.stream import AdapterHandle, PatchStream
from voxpool.speech.cast import Cast
from voxpool.speech.judging import Expectation, pace_of_clip
from voxpool.speech.languages import differ_in_language
from voxpool.speech.remedies import plan_retake
from voxpool.speech.request import SpeechRequest
from voxpool.speech.segment_takes import Pace, SegmentPlan, SegmentTakes
from voxpool.speech.timing.heads import Alignment
from voxpool.speech.voices import LoadedVoice
from voxpool.text.blocks import Pause
from voxpool.text.duration import writing_system
from voxpool.text.segment import TextSegment

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

_MOST_AHEAD = 24  # The segments that one text may run ahead for a listener, or on each CPU worker.
_MOST_AHEAD_IN_ALL = 256  # The same for all texts together, since their audio waits in this process.
# A GPU is full with about 200 sequences. Those that end early wait for the ones before them, so more must be open.
_MOST_AHEAD_A_GPU = 512
_MOST_SECONDS_AHEAD_A_GPU = 3600.0  # At 48 kHz, that is 660 MiB if all of it is waiting.
_SLOWEST_VOICE = 2.0  # Until a text shows otherwise, its speech is taken to last this many times its estimate.
_FIRST_GUESS_SECONDS = 20.0  # That guess weighs as much as this much speech.
_CPU_LEAD_SECONDS = 4.0  # On a CPU, a listener must have this much in hand for each segment that runs ahead.
_SAFE_LEAD_SECONDS = 2.0  # A segment is held back for judging only while its listener has more than this in hand.
_PACE_SEGMENTS = 5  # A voice's pace is learned from its first segments.
_CLOSING_BRACKET = re.compile("[)）]")


class LookAhead:
    """Shares an engine's look-ahead among the texts that want some."""

    def __init__(self) -> None:
        self.num_texts = 0

    def share(self, total: float) -> int:
        """Return one text's part of `total`, which is at least 1."""
        return max(1, int(total / self.num_texts))


class Planner:
    """Starts a request's segments in order, a bounded way ahead of the one that is being delivered.

    It supposes a listener who plays everything on arrival, and follows how much audio that listener has in hand.
    """

    def __init__(
        self,
        engine: Engine,
        request: SpeechRequest,
        segments: AsyncGenerator[TextSegment | Pause, None],
        cast: Cast,
        admission: Admission,
        adapter: AdapterHandle | None,
        alignment: Alignment | None,
    ) -> None:
        """`adapter` is the one that the request names. `alignment` is given if the request asks for timestamps."""
        self._engine = engine
        self._request = request
        self._segments = segments
        self._cast = cast
        self._admission = admission
        self._adapter = adapter
        self._alignment = alignment
        self._open: deque[SegmentTakes] = deque()  # The segment that is being delivered, and those after it.
        self._open_seconds = 0.0  # Their estimated length.
        # The real and the estimated length of the segments that have been delivered.
        self._spoken_seconds = _SLOWEST_VOICE * _FIRST_GUESS_SECONDS
        self._estimated_seconds = _FIRST_GUESS_SECONDS
        self._upcoming: asyncio.Queue[SegmentTakes | Pause | None] = asyncio.Queue()
        self._advanced = asyncio.Event()
        self._planning: asyncio.Task[None] | None = None
        self._opening: SegmentTakes | None = None  # A segment that the request's own voice is yet to be taken from.
        self._paces: dict[tuple[str | None, str], list[Pace]] = defaultdict(list)  # By speaker and writing system.
        self._num_started = 0
        self._heard_until = 0.0  # The time at which the listener will run out of audio.
        self._lead_at_advance = 0.0
        self._seconds_left = (request.options.max_generate_length or math.inf) * engine.model.patch_seconds

    def lead(self) -> float:
        """Return the seconds of audio that the listener has yet to play."""
        return max(0.0, self._heard_until - time.monotonic())

    def note_delivered(self, seconds: float) -> None:
        """Record that the listener has been given this much more audio."""
        self._heard_until = max(self._heard_until, time.monotonic()) + seconds

    async def advance(self) -> SegmentTakes | Pause | None:
        """Leave the segment that was delivered, and return the next, which has been started.

        After the last comes the pause that closes the text, if it has one, and then None. An error in reading the text
        or loading a voice is raised when its place is reached.
        """
        if not self._num_started:
            segment = await anext(self._segments)
            assert isinstance(segment, TextSegment)
            voice = await self._cast.voice_for(segment)
            self._admission.start()
            return self._start(segment, voice)
        if not self._request.options.split:
            return None
        self.run_ahead()
        self._lead_at_advance = self.lead()
        delivered = self._open.popleft()
        self._open_seconds = self._open_seconds - delivered.seconds if self._open else 0.0
        self._seconds_left -= delivered.seconds
        self._spoken_seconds += delivered.num_patches * self._engine.model.patch_seconds
        self._estimated_seconds += delivered.seconds
        self._advanced.set()
        following = await self._upcoming.get()
        if following is None and self._planning:
            await self._planning  # If planning failed, this raises its error at the right place in the text.
        return following

    async def hold_back(self, current: SegmentTakes) -> None:
        """Let a segment finish unheard for as long as the listener can spare, so that it can still be retaken.

        A request that takes only whole segments waits until it has been judged, however long that takes.
        """
        if self._request.waits_for_whole_segments:
            current.demand_whole()
            self.run_ahead()
            await current.wait_settled()
        elif self._request.options.max_retries and self.lead() > _SAFE_LEAD_SECONDS:
            await current.wait_settled(self.lead() - _SAFE_LEAD_SECONDS)

    def run_ahead(self) -> None:
        """Begin to start later segments, if that has not begun.

        Call it once the first audio is out, so that a long text does not delay it.
        """
        if self._planning is None and self._request.options.split:
            self._planning = asyncio.create_task(self._plan())

    def token_ends(self, segment: TextSegment, watch: Watch) -> list[int]:
        """Return the offset in the segment's spoken text at which each watched token ends."""
        return self._engine.tokenizer.ends(self._own_text(segment))[-watch.num_tokens :]

    async def close(self) -> None:
        """Cancel all that has been started, and stop reading the text.

        Segments and the planning task refer back to this planner, so it lets go of them. In a cycle, each request would
        wait for a full garbage collection, which holds every stream up.
        """
        for takes in self._open:
            takes.cancel()
        planning = self._planning
        self._planning = None
        if planning and planning.cancel():
            await asyncio.wait([planning])
        if planning and not planning.cancelled():
            planning.exception()  # Nobody is left to tell, and asyncio would log it as unseen.
        self._open.clear()
        self._opening = None
        while not self._upcoming.empty():
            self._upcoming.get_nowait()
        await self._segments.aclose()

    async def _plan(self) -> None:
        """Start every segment after the first, each as soon as the look-ahead has room for it.

        A segment in a voice that the model chose first waits for the opening, which that voice is taken from.
        """
        self._engine.look_ahead.num_texts += 1
        try:
            async for segment in self._segments:
                if isinstance(segment, Pause):
                    self._upcoming.put_nowait(segment)
                    continue
                if self._opening and not segment.speaker:
                    await self._opening.wait_settled()
                    self._cast.add_opening(self._opening)
                voice = await self._cast.voice_for(segment)
                while self._open and not self._has_room():
                    self._advanced.clear()
                    await self._advanced.wait()
                self._upcoming.put_nowait(self._start(segment, voice))
                await asyncio.sleep(0)  # Audio goes out between one segment's preparation and the next.
        finally:
            self._engine.look_ahead.num_texts -= 1
            self._upcoming.put_nowait(None)

    def _has_room(self) -> bool:
        """True if another segment may start now."""
        if self._open_seconds >= self._seconds_left:
            return False
        if self._request.priority == "batch":
            return self._has_room_for_batch_work()
        most = min(_MOST_AHEAD, self._engine.look_ahead.share(_MOST_AHEAD_IN_ALL))
        # More rows cost a GPU almost nothing, but on a CPU they slow down the segment that is being heard.
        if not self._request.waits_for_whole_segments and self._engine.backend.on_cpu:
            most = min(most, 1 + int(self._lead_at_advance / _CPU_LEAD_SECONDS))
        return len(self._open) <= most

    def _has_room_for_batch_work(self) -> bool:
        """True until every worker is kept full. Such work takes only the rows of a step that live speech leaves."""
        engine = self._engine
        share = engine.look_ahead.share
        if engine.backend.on_cpu:
            return len(self._open) <= min(_MOST_AHEAD * engine.num_workers, share(_MOST_AHEAD_IN_ALL))
        if len(self._open) == 1:
            return True
        if len(self._open) > share(_MOST_AHEAD_A_GPU * engine.num_workers):
            return False
        # All of it piles up if the reader is slower than the model, and a slow voice makes more than was estimated.
        audio_seconds = self._open_seconds * self._spoken_seconds / self._estimated_seconds
        return audio_seconds < share(_MOST_SECONDS_AHEAD_A_GPU * engine.num_workers)

    def _start(self, segment: TextSegment, voice: LoadedVoice) -> SegmentTakes:
        """Plan a segment's takes, start the first unless one is stored, and count the segment as open."""
        request = self._request
        options = request.options
        is_clips_language = voice.pace and not differ_in_language(voice.transcript, segment.spoken)
        expectation = self._expect(segment, voice.conditioning, voice.pace if is_clips_language else None)
        first = self._sequence(segment, voice.conditioning, expectation)
        first = replace(
            first,
            lookahead=self._num_started > 0,
            lead_seconds=self.lead() + self._open_seconds / options.speed,
            watch=self._watch(segment, first),
        )
        stored = None
        if request.takes:
            # The opening is spoken before the voice that it makes exists, so all go under the voice that was asked for.
            asked = voice if segment.speaker or self._cast.given.conditioning else self._cast.given
            text = self._model_text(segment)
            stored = request.takes.open_segment(
                self._cast.instructions, segment, text, asked.conditioning, voice.adapter_hash
            )
        noise_index = stored.noise_index if stored else self._num_started
        earlier_paces, own_pace = self._share_pace(segment, expectation)
        plan = SegmentPlan(
            segment=segment,
            start_take=partial(self._start_take, segment, voice, first, noise_index),
            expectation=expectation,
            patch_seconds=self._engine.model.patch_seconds,
            max_retries=options.max_retries if options.split else 0,
            max_patches=options.max_generate_length,
            watch=first.watch,
            earlier_paces=earlier_paces,
            own_pace=own_pace,
            listen=partial(self._engine.recognizer.verify, self._engine.model.sample_rate) if options.verify else None,
            stored=stored,
            keeping_threads=self._engine.keeping_threads,
            restoring_threads=self._engine.restoring_threads,
        )
        takes = SegmentTakes(plan, self.lead)
        if not segment.speaker:
            self._opening = takes if self._cast.follows_opening else None
        self._open.append(takes)
        self._open_seconds += takes.seconds
        self._num_started += 1
        return takes

    def _start_take(
        self, segment: TextSegment, voice: LoadedVoice, first: SequenceRequest, noise_index: int, number: int
    ) -> list[PatchStream]:
        """Submit the take with this number, as `plan_retake` changes it. `first` is the first take's sequence."""
        sequences = [first]
        if number > 0:
            is_last = number == self._request.options.max_retries
            parts, conditioning = plan_retake(number, is_last, segment, voice.conditioning, voice.shorter)
            sequences = []
            for part in parts:
                sequence = self._sequence(part, conditioning, self._expect(part, conditioning))
                watch = self._watch(part, sequence) if len(parts) == 1 else None
                sequences.append(
                    replace(sequence, lookahead=first.lookahead, lead_seconds=first.lead_seconds, watch=watch)
                )
        noise = noise_key(self._request.seed, noise_index, number)
        adapter = voice.adapter or self._adapter
        return [self._engine.backend.submit(replace(sequence, noise_key=noise), adapter) for sequence in sequences]

    def _expect(self, segment: TextSegment, voice: Conditioning, clip_pace: float | None = None) -> Expectation:
        """Return how long a segment should take in a voice. The pace of its clip counts if it has no prompt."""
        model = self._engine.model
        prompt_pace = None
        if voice.prompt and writing_system(voice.prompt_text) == writing_system(segment.spoken):
            prompt_pace = pace_of_clip(voice.prompt_text, len(voice.prompt) // model.patch_bytes * model.patch_seconds)
        return Expectation(self._own_text(segment), prompt_pace, bool(self._cast.instructions), clip_pace)

    def _sequence(self, segment: TextSegment, voice: Conditioning, expectation: Expectation) -> SequenceRequest:
        """Build the sequence that says a segment in a voice. Its noise and its place in the queue are set later."""
        engine = self._engine
        options = self._request.options
        text = self._model_text(segment)
        if voice.verbatim:
            runaway = official_runaway_limit(len(engine.tokenizer.encode(text)))
        else:
            runaway = int(expectation.runaway_seconds / engine.model.patch_seconds)
        max_patches = min(runaway, options.max_generate_length or runaway)
        sequence = engine.sequence(text, voice, options.sampling, max_patches, 0)
        return replace(sequence, speed=options.speed, priority=self._request.priority, caller=self._admission.caller)

    def _watch(self, segment: TextSegment, sequence: SequenceRequest) -> Watch | None:
        """Return the attention to ask for with a sequence, if words are to be timed by it."""
        if not (self._alignment and self._alignment.heads):
            return None
        own_tokens = self._engine.tokenizer.encode(self._own_text(segment))
        return Watch(self._alignment.heads, min(len(own_tokens), len(sequence.tokens)))

    def _share_pace(self, segment: TextSegment, expectation: Expectation) -> tuple[list[Pace], Pace | None]:
        """Return the earlier paces that a segment is judged by, and its own if later ones will be judged by that.

        Its own is then added to the voice's, and must be set, since those segments wait for it.
        """
        paces = self._paces[segment.speaker, writing_system(segment.spoken)]
        earlier = list(paces)
        if len(paces) == _PACE_SEGMENTS or not expectation.shows_pace:
            return earlier, None
        paces.append(asyncio.get_running_loop().create_future())
        return earlier, paces[-1]

    def _own_text(self, segment: TextSegment) -> str:
        """Return what the model is to say, without the instructions and the prompt's transcript that come before it."""
        return segment.sentence if self._request.options.split else segment.spoken

    def _model_text(self, segment: TextSegment) -> str:
        """Return a segment's text as the model is given it, after any instructions.

        On VoxCPM2, a remark that opens the text loses its brackets, unless the text is verbatim.
        """
        text = self._own_text(segment)
        instructions = self._cast.instructions
        # VoxCPM2 would take a remark in brackets at the start for instructions, and not speak it.
        if self._engine.model.is_v2 and (instructions or not self._request.is_verbatim):
            while text.lstrip().startswith(("(", "（")):
                text = _CLOSING_BRACKET.sub("", text.lstrip()[1:], count=1)
        return f"({instructions}){text}" if instructions else text
