"""Delivering a request's segments in order, as one stream of events."""

import asyncio

import numpy as np

from voxpool.audio import Samples
from voxpool.checkpoint.config import ModelConfig
from voxpool.errors import InvalidRequestError, NothingToSpeakError
from voxpool.messages.sequence import Conditioning, FinishReason
from voxpool.speech.events import Audio, Doubt, Event, Events, Finished, SegmentEnded, SegmentStarted, Silence
from voxpool.speech.planner import Planner
from voxpool.speech.request import SpeechRequest
from voxpool.speech.segment_takes import SegmentTakes
from voxpool.speech.stages import Piece, Stage
from voxpool.speech.stages.join import JoinStage
from voxpool.speech.stages.limit import LimitStage
from voxpool.speech.stages.tempo import TempoStage
from voxpool.speech.stages.timing import TimingStage
from voxpool.speech.timing.heads import Alignment
from voxpool.text.blocks import Pause

_LONGEST_GATHERING_SECONDS = 1.0
# The most chunks in one gathered event. Large events are cheaper to encode, but a listener who is short of audio must
# not wait for a whole backlog to be encoded.
_MOST_CHUNKS_WHEN_SHORT = 12
_MOST_CHUNKS_WHEN_AHEAD = 32
_AHEAD_SECONDS = 1.0
_EMPTY_SPEECH_SECONDS = 0.1


async def deliver_silence(sample_rate: int) -> Events:
    """Give the events of a text that has nothing to speak: a moment of silence."""
    yield Silence([np.zeros(round(_EMPTY_SPEECH_SECONDS * sample_rate), np.float32)])
    yield Finished("stop")


class Delivery:
    """Reads each segment that the planner gives, passes its audio through the stages, and makes the events."""

    def __init__(
        self,
        model: ModelConfig,
        request: SpeechRequest,
        planner: Planner,
        voice: Conditioning,
        alignment: Alignment | None,
    ) -> None:
        """`voice` is the request's own. `alignment` is given if the request asks for timestamps."""
        self._model = model
        self._rate = model.sample_rate
        self._request = request
        self._planner = planner
        self._checks_prompt = bool(voice.prompt) and not voice.verbatim
        self._samples = 0  # How many have been delivered.
        self._doubts: list[Doubt] = []
        self._reason: FinishReason = "stop"

        options = request.options
        self._limit: LimitStage | None = None
        self._stages: list[Stage] = []
        if options.speed != 1:
            self._stages.append(TempoStage(options.speed, model.sample_rate))
        if options.split:
            self._stages.append(JoinStage(model.sample_rate, continues_prompt=bool(voice.prompt)))
        if options.max_generate_length:
            self._limit = LimitStage(round(options.max_generate_length * model.patch_samples / options.speed))
            self._stages.append(self._limit)
        if alignment:
            max_samples = self._limit.max_samples if self._limit else None
            self._stages.append(TimingStage(model, options.speed, max_samples, alignment.offset, planner.token_ends))

    async def events(self) -> Events:
        """Give the request's events. Closing them cancels all that is left."""
        planner = self._planner
        try:
            while True:
                current = await planner.advance()
                if current is None:
                    break
                is_closing_pause = isinstance(current, Pause)
                silence = self._make_silence(current if isinstance(current, Pause) else current.segment.pause)
                if self._limit and not self._limit.room and not is_closing_pause:
                    self._reason = "length"
                    break
                if isinstance(current, SegmentTakes):
                    start = (self._samples + sum(map(len, silence))) / self._rate
                    yield SegmentStarted(current.segment.written, start, current.segment.chapter, current.seconds)
                for chunk in silence:
                    yield Silence(self._count([chunk]))
                    await asyncio.sleep(0)  # Nothing else in a long pause would let other streams run.
                if isinstance(current, Pause):
                    break

                await planner.hold_back(current)
                for stage in self._stages:
                    await stage.open_segment(current, self._samples)
                async for event in self._speak(current):
                    yield event
                    planner.run_ahead()
                yield self._end_segment(current, start)
                if self._limit and not self._limit.room and (self._limit.has_cut or not current.stopped):
                    self._reason = "length"
                    break
        except NothingToSpeakError:
            # Of a text that arrives in pieces, this is known only at its end.
            if not self._request.allow_silence:
                raise
            yield Silence([np.zeros(round(_EMPTY_SPEECH_SECONDS * self._rate), np.float32)])
        finally:
            await planner.close()
        yield Finished(self._reason, tuple(self._doubts))

    async def _speak(self, current: SegmentTakes) -> Events:
        """Give the words and the audio of one segment, as far as the request's limit."""
        while not (self._limit and self._limit.has_cut):
            patches = await current.read(self._gather_seconds())
            if self._checks_prompt and current.verdict:
                self._check_prompt(current)
            if not patches:
                break
            first = 0
            while first < len(patches):
                chunks = patches[first : first + self._most_chunks(len(patches))]
                piece = Piece(chunks, patches if first == 0 else [])
                first += len(chunks)
                for event in self._process_speech(piece):
                    yield event
        for event in self._process_speech(Piece([], [], is_last=True)):
            yield event

    def _most_chunks(self, num_read: int) -> int:
        """Return how many of the chunks that were read may go into the next event."""
        if not self._request.gathered:
            return num_read
        return _MOST_CHUNKS_WHEN_AHEAD if self._planner.lead() > _AHEAD_SECONDS else _MOST_CHUNKS_WHEN_SHORT

    def _gather_seconds(self) -> float:
        """Return how long audio may gather before it is read, without leaving the listener short."""
        return min(self._planner.lead() / 4, _LONGEST_GATHERING_SECONDS) if self._request.gathered else 0.0

    def _check_prompt(self, first: SegmentTakes) -> None:
        """Refuse a request whose first segment ends at once after a prompt, since every later one would too."""
        self._checks_prompt = False
        seconds = first.num_patches * self._model.patch_seconds
        if first.stopped and first.expectation.is_impossible(seconds):
            raise InvalidRequestError(
                f"The model stopped after {seconds:.2f} s, far too early for a text of about {first.seconds:.0f} s. "
                "The likely cause is a transcript that does not match the voice's clip, word for word."
            )

    def _end_segment(self, current: SegmentTakes, start: float) -> SegmentEnded:
        """Return the event that ends a segment, and note what it means for the whole request."""
        end = self._samples / self._rate
        reason = current.verdict.reason if current.verdict else None
        doubt = Doubt(current.segment.written, start, end, reason, current.heard) if reason else None
        if doubt:
            self._doubts.append(doubt)
        if self._reason == "stop" and reason == "short":
            self._reason = "short"
        elif self._reason == "stop" and not current.stopped:
            self._reason = "length"
        return SegmentEnded(end, doubt, current.heard)

    def _make_silence(self, pause: Pause) -> list[Samples]:
        """Pass a pause through every stage, and return its silence. Without `split` there is none."""
        piece = Piece([], [], pause)
        for stage in self._stages:
            stage.process(piece)
        return piece.chunks

    def _process_speech(self, piece: Piece) -> list[Event]:
        """Pass a piece of speech through every stage, count its audio as delivered, and return its events."""
        for stage in self._stages:
            stage.process(piece)
        events: list[Event] = [piece.words] if piece.words else []
        if piece.chunks:
            events.append(Audio(self._count(piece.chunks)))
        return events

    def _count(self, chunks: list[Samples]) -> list[Samples]:
        """Record that these chunks are delivered now, and return them."""
        samples = sum(map(len, chunks))
        self._samples += samples
        self._planner.note_delivered(samples / self._rate)
        return chunks
