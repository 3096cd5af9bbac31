"""Utterances whose text arrives in pieces on a WebSocket, spoken one after another. It knows no wire format."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Protocol

from starlette.websockets import WebSocketDisconnect

from voxpool.server.failures import Failure, outcome_of
from voxpool.server.speaking import Utterance
from voxpool.server.transport.sockets import SocketSession
from voxpool.speech.events import Events
from voxpool.speech.request import SpeechRequest
from voxpool.text.streaming import FLUSH, Text

MAX_WAITING_UTTERANCES = 64


class Listener(Protocol):
    """A protocol's side of one utterance. It gets `hear` unless the text is empty, perhaps `fail`, and then `done`."""

    def request(self, text: Text) -> SpeechRequest:
        """Build the request that speaks this text."""

    async def hear(self, request: SpeechRequest, events: Events) -> None:
        """Send each of the events to the client before reading the next."""

    async def fail(self, failure: Failure) -> None:
        """Tell the client that the utterance has failed. The rest of its text is dropped."""

    async def done(self, utterance: Utterance) -> None:
        """Tell the client that the utterance is over. Its `ending_fields` say how it ended."""


class _IncomingText:
    """One utterance's text, between the socket that delivers it and the engine that reads it."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.length = 0
        self.is_refused = False
        self.is_complete = asyncio.Event()
        self._flushed_length = 0
        self._refusal: Callable[[], Exception] | None = None
        self._unread: list[str] = []
        self._changed = asyncio.Event()

    def add(self, text: str) -> None:
        """Take the next piece, unless the text has been refused."""
        if text and not self.is_refused:
            self._unread.append(text)
            self.length += len(text)
            self._changed.set()

    def flush(self) -> None:
        """Have the text so far spoken now, if any has come since the last flush."""
        if self.length > self._flushed_length and not self.is_refused:
            self._unread.append(FLUSH)
            self._flushed_length = self.length
            self._changed.set()

    def end(self) -> None:
        """Note that no more text will come."""
        self.is_complete.set()
        self._changed.set()

    def refuse(self, make_error: Callable[[], Exception] | None = None) -> None:
        """Drop the unread text and all that follows. With `make_error`, whoever reads `pieces` gets its error."""
        self.is_refused = True
        self._refusal = self._refusal or make_error
        self._unread = []
        self._changed.set()

    async def pieces(self) -> AsyncIterator[str]:
        """Give the text and each `FLUSH` as they arrive, joining pieces that have piled up. A refusal is raised."""
        while self._refusal is None:
            if self._unread:
                unread = self._unread
                self._unread = []
                for is_flush, run in itertools.groupby(unread, lambda piece: piece is FLUSH):
                    yield FLUSH if is_flush else "".join(run)
            elif self.is_complete.is_set():
                return
            else:
                self._changed.clear()
                await self._changed.wait()
        raise self._refusal()


class Conversation:
    """A queue of utterances. Its methods return at once, so a cancel is seen in time, while its own task speaks."""

    def __init__(self, session: SocketSession, new_listener: Callable[[], Listener]) -> None:
        """`new_listener` is called when an utterance begins: with its first text, or with its end."""
        self._client = session.client
        self._pacer = session.pacer
        self._new_listener = new_listener
        self._texts: deque[_IncomingText] = deque()  # The first is being spoken.
        self._speaking: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        """The utterances that are not done yet."""
        return len(self._texts)

    def add_text(self, text: str) -> None:
        """Add to the open utterance, or begin one. Past `max_text_chars` in all the utterances, the open one fails."""
        incoming = self._open_text()
        if len(text) + sum(each.length for each in self._texts) > self._client.service.settings.max_text_chars:
            incoming.refuse(self._client.text_too_long)
        incoming.add(text)

    def flush(self) -> None:
        """Have the open utterance's text so far spoken now, without ending it. With none open, this does nothing."""
        if self._texts and not self._texts[-1].is_complete.is_set():
            self._texts[-1].flush()

    def end_utterance(self) -> None:
        """End the open utterance. With none open, this makes an empty one, whose listener only gets `done`."""
        self._open_text().end()

    async def cancel(self) -> Listener | None:
        """Drop every utterance. Return the listener of the one that was being spoken, which gets nothing more."""
        if self._speaking is not None and self._speaking.cancel():
            await asyncio.wait([self._speaking])
        interrupted = self._texts[0].listener if self._texts else None
        self._texts.clear()
        return interrupted

    def _open_text(self) -> _IncomingText:
        """Return the text that is still arriving, and begin one if there is none."""
        if not self._texts or self._texts[-1].is_complete.is_set():
            self._texts.append(_IncomingText(self._new_listener()))
            if self._speaking is None or self._speaking.done():
                self._speaking = asyncio.create_task(self._speak_all())
        return self._texts[-1]

    async def _speak_all(self) -> None:
        """Speak the utterances in turn, until none is left. One that fails is done only once its text has ended."""
        with suppress(WebSocketDisconnect):  # The loop that reads the socket hears of that too.
            while self._texts:
                incoming = self._texts[0]
                utterance = Utterance(self._client)
                failure = await self._speak_and_log(incoming, utterance)
                if failure:
                    incoming.refuse()
                    await incoming.listener.fail(failure)
                await incoming.is_complete.wait()
                self._texts.popleft()
                await incoming.listener.done(utterance)

    async def _speak_and_log(self, incoming: _IncomingText, utterance: Utterance) -> Failure | None:
        """Speak one utterance, and give it a line in the log as a request gets. Return its failure, if it has one.

        An empty one succeeds without the engine. During a shutdown, every one is refused.
        """
        client = self._client
        record = utterance.record
        client.service.num_live_requests += 1
        try:
            client.service.check_accepting()
            if incoming.is_complete.is_set() and not incoming.length and not incoming.is_refused:
                record.outcome = "ok"
            else:
                await self._speak(incoming, utterance)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            failure = client.failure_of(error)
            record.outcome = outcome_of(failure.status)
            return failure
        finally:
            client.service.num_live_requests -= 1
            fields = {"event": "utterance", "outcome": record.outcome, **utterance.log_fields()}
            client.log(logging.INFO, f"Utterance {record.outcome}", utterance.began, fields)
        return None

    async def _speak(self, incoming: _IncomingText, utterance: Utterance) -> None:
        """Have one utterance's text spoken, and give its events to its listener at the client's pace."""
        request = incoming.listener.request(incoming.pieces())
        async with utterance.speak(request) as events:
            if self._pacer:
                events = self._pacer.paced(events, self._client.service.engine.model.sample_rate)
            async with aclosing(events):
                await incoming.listener.hear(request, events)
