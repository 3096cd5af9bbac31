"""The sequences of a long text: which run when, and in whose voice."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from voxpool.api.sequences import Conditioning, sequence_request
from voxpool.api.session import Session
from voxpool.pool.stream import AdapterHandle, PatchStream
from voxpool.request import noise_key
from voxpool.text.duration import estimate_seconds
from voxpool.text.script import Line
from voxpool.text.splitter import MAX_SECONDS

_MOST_AHEAD = 24  # segments of one text
_MOST_AHEAD_IN_ALL = 256  # their audio waits in this process
_CPU_LEAD_SECONDS = 4.0  # that a listener must have in hand for each further one, on a CPU
_ANCHOR_SECONDS = 2.5  # enough of a voice for every later segment to follow
_PROMPT_AND_SPEECH_SECONDS = 28.0  # the models tend to stop near 30
_SHORTEST_SEGMENT_SECONDS = 4.0
_TOKENS_A_SECOND = 16  # where a token is a letter


@dataclass(frozen=True)
class Direction:
    """How a request is to be spoken: `generate`'s arguments, checked."""

    seed: int
    temperature: float = 1.0
    cfg_value: float = 2.0
    max_patches: int | None = None
    adapter: AdapterHandle | None = None
    style: str | None = None
    speed: float = 1.0
    split: bool = True
    max_retries: int = 2
    buffered: bool = False


def segment_seconds(session: Session, voice: Conditioning, style: str | None) -> float:
    """The longest segment that the model can be trusted with after this voice."""
    model = session.model
    prompt_patches = len(voice.prompt) // model.patch_bytes
    given = prompt_patches + len(voice.reference) // model.patch_bytes + len(voice.prompt_text) + len(style or "")
    room: float = session.pool.max_positions - given
    seconds = _PROMPT_AND_SPEECH_SECONDS - prompt_patches * model.patch_seconds
    if not voice:  # the first segment will be the voice
        room, seconds = room / 2, seconds if model.is_v2 else seconds / 2
    positions_a_second = _TOKENS_A_SECOND + 1.5 / model.patch_seconds
    return max(_SHORTEST_SEGMENT_SECONDS, min(MAX_SECONDS, seconds, room / positions_a_second))


class Take:
    """One line being spoken. If it runs away before any of it is heard, it is spoken again with other noise."""

    def __init__(
        self, session: Session, direction: Direction, voice: Conditioning, line: Line, index: int, lead_seconds: float
    ) -> None:
        self.line = line
        self.text = line.sentence if direction.split else line.spoken
        self.heard = self._hurried = False
        self._session, self._direction, self._voice = session, direction, voice
        self._index, self._lead_seconds = index, lead_seconds
        self.stream = self._submit(attempt=0)
        self._settling = asyncio.create_task(self._settle()) if lead_seconds else None

    async def wait_settled(self, timeout: float | None = None) -> None:
        """Wait, without reading, until `stream` is whole and will not be replaced. A failure shows when it is read."""
        self._settling = self._settling or asyncio.create_task(self._settle())
        await asyncio.wait([self._settling], timeout=timeout)

    def hurry(self) -> None:
        """The listener is waiting for the whole take."""
        self._hurried = True
        self.stream.hurry()

    def cancel(self) -> None:
        self.stream.cancel()

    def _submit(self, attempt: int) -> PatchStream:
        direction, text = self._direction, self.text
        if direction.style:
            text = f"({direction.style}){_without_opening_brackets(text)}"
        elif direction.split and self._session.model.is_v2:
            text = _without_opening_brackets(text)
        request = sequence_request(
            self._session,
            text,
            self._voice,
            noise_key=noise_key(direction.seed, self._index, attempt),
            temperature=direction.temperature,
            cfg_value=direction.cfg_value,
            max_patches=direction.max_patches,
            lead_seconds=self._lead_seconds,
        )
        return self._session.pool.submit(request, direction.adapter)

    async def _settle(self) -> None:
        with contextlib.suppress(ValueError, RuntimeError):
            for attempt in range(self._direction.max_retries + 1):
                if attempt:
                    self.stream = self._submit(attempt)
                    if self._hurried:
                        self.stream.hurry()
                await self.stream.wait_finished()
                capped = self.stream.request.max_patches == self._direction.max_patches
                if self.heard or capped or self.stream.finish_reason != "length":
                    return


def _without_opening_brackets(text: str) -> str:
    """VoxCPM2 would take a remark in brackets at the start for a style, and not speak it."""
    return text[1:].replace(")", "", 1) if text.startswith("(") else text


class LookAhead:
    """Shares an engine's look-ahead among the texts that want some."""

    def __init__(self) -> None:
        self.texts = 0

    def share(self) -> int:
        return max(1, min(_MOST_AHEAD, _MOST_AHEAD_IN_ALL // self.texts))


class Takes:
    """Starts a take for each line, in order, a bounded way ahead of the one being delivered."""

    def __init__(
        self,
        session: Session,
        direction: Direction,
        voice: Conditioning,
        lines: AsyncGenerator[Line, None],
        look_ahead: LookAhead,
    ) -> None:
        self._session, self._direction, self._lines, self._look_ahead = session, direction, lines, look_ahead
        self._voice, self._anchored = voice, bool(voice)
        self._open: deque[Take] = deque()  # the one being delivered, and those after it
        self._upcoming: asyncio.Queue[Take | None] = asyncio.Queue()
        self._advanced = asyncio.Event()
        self._listener_lead = 0.0
        self._planner: asyncio.Task[None] | None = None
        self._seconds_left = (direction.max_patches or float("inf")) * session.model.patch_seconds
        self.closing_line: Line | None = None  # a <break/> after the last words

    async def first(self) -> Take:
        line = await anext(self._lines)
        self._session.pool.check_capacity()
        return self._start(line, 0, 0.0)

    def run_ahead(self) -> None:
        """Called once the first audio is out, so that a book's comes as soon as a sentence's."""
        if self._planner is None and self._direction.split:
            self._planner = asyncio.create_task(self._plan(self._open[0]))

    async def following(self, listener_lead: float) -> Take | None:
        """The take after the one just delivered, to a listener who now has `listener_lead` seconds still to hear."""
        self._listener_lead = max(0.0, listener_lead)
        self.run_ahead()
        self._seconds_left -= estimate_seconds(self._open.popleft().text)
        self._advanced.set()
        if self._planner is None:
            return None
        if (take := await self._upcoming.get()) is None:
            await self._planner  # its failure, in its place in the text
        return take

    async def close(self) -> None:
        for take in self._open:
            take.heard = True
            take.cancel()
        if self._planner and self._planner.cancel():
            await asyncio.wait([self._planner])
        if self._planner and not self._planner.cancelled():
            self._planner.exception()  # nobody is left to tell
        await self._lines.aclose()

    def _start(self, line: Line, index: int, lead_seconds: float) -> Take:
        self._open.append(Take(self._session, self._direction, self._voice, line, index, lead_seconds))
        return self._open[-1]

    def _seconds_open(self) -> float:
        return sum(estimate_seconds(take.text) for take in self._open)

    def _window(self) -> int:
        """More rows cost a GPU almost nothing, but on a CPU they slow down the segment that is being heard."""
        share = self._look_ahead.share()
        if self._direction.buffered or any(worker["device"] != "cpu" for worker in self._session.pool.stats()):
            return share
        return min(share, 1 + int(self._listener_lead / _CPU_LEAD_SECONDS))

    async def _plan(self, latest: Take) -> None:
        index = 0
        self._look_ahead.texts += 1
        try:
            async for line in self._lines:
                if not line.spoken:
                    self.closing_line = line
                    continue
                if not self._anchored:
                    await latest.wait_settled()
                    self._add_to_anchor(latest)
                while self._open and (len(self._open) > self._window() or self._seconds_open() >= self._seconds_left):
                    self._advanced.clear()
                    await self._advanced.wait()
                index += 1
                latest = self._start(line, index, 0.01 + self._seconds_open() / self._direction.speed)
                self._upcoming.put_nowait(latest)
                await asyncio.sleep(0)  # audio goes out between one segment's preparation and the next
        finally:
            self._look_ahead.texts -= 1
            self._upcoming.put_nowait(None)

    def _add_to_anchor(self, take: Take) -> None:
        """With no voice given, the opening is the voice of the rest. A mere heading is too little, so more is added."""
        model, voice, latents = self._session.model, self._voice, take.stream.latents
        ran_away = take.stream.finish_reason != "stop"
        if model.is_v2:
            words = round(estimate_seconds(take.text) / model.patch_seconds) * model.patch_bytes
            self._voice = Conditioning(reference=voice.reference + (latents[:words] if ran_away else latents))
        elif not ran_away:  # a prompt must say its transcript and no more
            text = f"{voice.prompt_text} {take.text}".lstrip()
            self._voice = Conditioning(prompt=voice.prompt + latents, prompt_text=text)
        patches = len(self._voice.reference + self._voice.prompt) // model.patch_bytes
        self._anchored = patches * model.patch_seconds >= _ANCHOR_SECONDS
