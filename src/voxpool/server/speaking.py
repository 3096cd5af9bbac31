"""Speaking for a client. Every protocol's speech passes through here, so none can miss a limit or the usage file."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from starlette.websockets import WebSocketDisconnect

from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import FinishReason
from voxpool.server.accounts.usage_file import UsageRecord
from voxpool.server.client import Client
from voxpool.server.failures import Failure, outcome_of
from voxpool.speech.events import Doubt, Events, Finished, SegmentEnded, SegmentStarted, Sound
from voxpool.speech.request import SpeechRequest

_SHORTEST_SEGMENT_SECONDS = 0.1


class _TextProgress:
    """How far speech has come in its text. Within a segment, that is estimated from the time."""

    def __init__(self) -> None:
        self.has_segment_ended = False
        self._earlier_characters = 0
        self._segment_length = 0
        self._segment_start = 0.0
        self._characters_a_second = 0.0

    def start_segment(self, event: SegmentStarted, speed: float) -> None:
        """Move on to the next segment."""
        self.has_segment_ended = False
        self._earlier_characters += self._segment_length
        self._segment_length = len(event.text)
        self._segment_start = event.start
        self._characters_a_second = speed * len(event.text) / max(event.expected_seconds, _SHORTEST_SEGMENT_SECONDS)

    def characters_at(self, seconds: float, was_cut: bool) -> int:
        """Return the characters that have been said by this time. `was_cut` says that the segment ended too early."""
        if self.has_segment_ended and not was_cut:
            return self._earlier_characters + self._segment_length
        said = int(self._characters_a_second * max(0.0, seconds - self._segment_start))
        return self._earlier_characters + min(said, self._segment_length)


class Utterance:
    """One text that is spoken for a client: that of an HTTP request, or one of a WebSocket's.

    It counts what the client was sent. An event is taken to have been sent when the protocol asks for the next one,
    unless `hold_back` says otherwise.
    """

    def __init__(self, client: Client) -> None:
        self.began = time.perf_counter()
        self.finish_reason: FinishReason | None = None  # It is set before the event `Finished` is given.
        self.doubts: Sequence[Doubt] = ()  # The segments so far whose speech may be wrong.
        self.seconds = 0.0  # Of audio that has been made.
        self._client = client
        self._key = client.key
        self._priority: str | None = None  # It is set once the engine has accepted the request.
        self._first_audio: float | None = None
        self._text_length = 0  # Of the text so far, all of which is reserved from the key's month.
        self._progress = _TextProgress()
        self._was_capped = False  # By the request's own max_generate_length.
        self._seconds_when_sent = 0.0  # That had been made when something was last sent.
        self._sent_share = 0.0  # Of those seconds.
        self._is_held_back = False
        self._is_complete = False
        client.num_utterances += 1
        self.record = UsageRecord(
            id=f"{client.server_id}-{client.num_utterances}",
            request_id=client.request_id,
            started=time.time(),
            key=self._key.name,
            key_id=self._key.id,
            route=client.route,
        )

    @asynccontextmanager
    async def speak(self, request: SpeechRequest) -> AsyncIterator[Events]:
        """Admit the request under its key's limits, load its adapter, and give its events.

        Leaving the block cancels what is left, and records the usage. Reading the events raises an
        `InvalidRequestError` once the audio passes `max_speech_seconds`.
        """
        client = self._client
        service = client.service
        try:
            client.require("speak")
            client.count_request()
            with client.open_stream():
                request = self._reserving_text(request)
                await prepare_adapter(client, request.options.lora_name)
                async with service.engine.synthesize(request, self._key.caller) as events:
                    self._note_accepted(request)
                    async with aclosing(self._counted(events, request)) as counted:
                        yield counted
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def hold_back(self) -> None:
        """Count nothing as sent until `mark_sent` is called. This is for audio that is gathered into a whole file."""
        self._is_held_back = True

    def mark_sent(self, share: float = 1.0) -> None:
        """Count this share of what has been made so far as sent.

        The first call also records the time to the first audio, and opens the usage record.
        """
        if self._first_audio is None:
            self._first_audio = time.perf_counter()
            self._client.service.metrics.first_audio_seconds.observe(self._first_audio - self.began)
            if self._client.service.usage:
                self._client.service.usage.begin(self.record.id, self._updated_record)
        self._sent_share = share
        self._seconds_when_sent = self.seconds
        self._is_complete = share == 1 and self.finish_reason is not None

    def log_fields(self) -> dict[str, object]:
        """Return what the log says of this speech, which is never any of its text."""
        first_audio_ms = self._first_audio and round(1000 * (self._first_audio - self.began), 1)
        return {
            "voice": self.record.voice,
            "priority": self._priority,
            "characters": self.record.characters,
            "audio_seconds": round(self.record.audio_seconds, 3),
            "first_audio_ms": first_audio_ms,
            "doubts": len(self.doubts),
        }

    def ending_fields(self) -> dict[str, object]:
        """Return `finish_reason` and `doubts`, as every protocol's closing message has them."""
        has_failed = self.record.outcome in ("refused", "failed")
        return {"finish_reason": "error" if has_failed else self.finish_reason or "stop", "doubts": self.doubt_fields()}

    def doubt_fields(self, shift: float = 0.0) -> list[dict[str, object]]:
        """Return each doubt as JSON has it, with its times `shift` seconds later."""
        return [
            {
                "text": doubt.text,
                "start": round(shift + doubt.start, 3),
                "end": round(shift + doubt.end, 3),
                "reason": doubt.reason,
                "heard": doubt.heard,
            }
            for doubt in self.doubts
        ]

    def _reserving_text(self, request: SpeechRequest) -> SpeechRequest:
        """Reserve a whole text's characters now. For a text in pieces, return a request that reserves each in turn."""
        if isinstance(request.text, str):
            self._reserve(request.text)
            return request
        assert isinstance(request.text, AsyncIterable)
        return replace(request, text=self._reserving_pieces(request.text))

    async def _reserving_pieces(self, pieces: AsyncIterable[str]) -> AsyncIterator[str]:
        """Pass the pieces on, and reserve each one's characters first."""
        async for piece in pieces:
            self._reserve(piece)
            yield piece

    def _reserve(self, text: str) -> None:
        """Take a text's characters from a named key's month, or raise a `QuotaError`."""
        limits = self._client.service.limits
        if limits and self._key.number:
            limits.reserve_characters(self._key, self.record.id, len(text))
        self._text_length += len(text)

    def _note_accepted(self, request: SpeechRequest) -> None:
        """Note an accepted request's priority and voice. Until then the voice is a client's text, and is not logged."""
        self._priority = request.options.priority
        if isinstance(request.voice, str):
            self.record.voice = request.voice
        elif request.voice:
            self.record.voice = "(clip)"

    async def _counted(self, events: Events, request: SpeechRequest) -> Events:
        """Pass the events on, and note their audio, characters, doubts and finish reason. Fail past the time limit."""
        service = self._client.service
        sample_rate = service.engine.model.sample_rate
        async for event in events:
            if isinstance(event, Sound):
                seconds = sum(map(len, event.chunks)) / sample_rate
                self.seconds += seconds
                service.metrics.audio_seconds.value += seconds
                if self.seconds > request.max_speech_seconds:  # The estimate from the text did not foresee this.
                    limit = f"{request.max_speech_seconds:g} s (max_speech_seconds)"
                    raise InvalidRequestError(f"The speech would last over the limit of {limit}.")
            elif isinstance(event, SegmentStarted):
                self._progress.start_segment(event, request.options.speed)
            elif isinstance(event, SegmentEnded):
                self._progress.has_segment_ended = True
                if event.doubt:
                    self._note_doubt(event.doubt)
            elif isinstance(event, Finished):
                self.finish_reason = event.reason
                self._was_capped = event.reason == "length" and request.options.max_generate_length is not None
            yield event
            if self.seconds and not self._is_held_back:
                self.mark_sent()

    def _updated_record(self) -> UsageRecord:
        """Put what has been sent into the record, and return it. Finished speech has said all of its text."""
        characters = self._text_length
        if self._was_capped or not self.finish_reason:
            characters = min(characters, self._progress.characters_at(self._seconds_when_sent, self._was_capped))
        self.record.characters = round(self._sent_share * characters)
        self.record.audio_seconds = self._sent_share * self._seconds_when_sent
        return self.record

    def _note_doubt(self, doubt: Doubt) -> None:
        """Keep a doubt for the client, count it, and log its time and reason, but not its words."""
        self.doubts = [*self.doubts, doubt]
        self._client.service.metrics.doubts.labels(doubt.reason).inc()
        summary = f"Speech in doubt from {doubt.start:.1f} s to {doubt.end:.1f} s ({doubt.reason}), after"
        fields = {"event": "doubt", "start": round(doubt.start, 3), "end": round(doubt.end, 3), "reason": doubt.reason}
        self._client.log(logging.WARNING, summary, self.began, fields)

    def _end(self, error: BaseException | None) -> None:
        """Settle the outcome, give back the characters that were not sent, and add the rest to the key's metrics.

        The usage file gets the record only if audio was sent, or if the client cancelled a request that had been
        accepted.
        """
        service = self._client.service
        record = self._updated_record()
        if self._is_complete:
            record.outcome = "ok"
        elif error is None or isinstance(error, asyncio.CancelledError | WebSocketDisconnect):
            record.outcome = "cancelled"
        else:
            record.outcome = outcome_of(Failure.of(error).status)
        if service.limits and self._key.number:
            service.limits.release_characters(self._key, record.id, self._text_length - record.characters)
        if record.audio_seconds:
            service.metrics.key_characters.labels(record.key).inc(record.characters)
            service.metrics.key_audio_seconds.labels(record.key).inc(record.audio_seconds)
        was_accepted = self._priority is not None
        has_begun = self._first_audio is not None
        if service.usage and (has_begun or (was_accepted and record.outcome == "cancelled")):
            service.usage.end(record)


async def prepare_adapter(client: Client, name: str | None) -> None:
    """Load the adapter that a request names, if it names one. Refuse it if its key has no adapter of that name."""
    if name is not None:
        await client.service.catch_up()  # A WebSocket may have been open for long.
        await client.service.adapters.prepare(name, client.key)
