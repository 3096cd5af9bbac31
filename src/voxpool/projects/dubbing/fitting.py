"""Placing spoken sentences on one track, so that each starts at its time and no word is cut."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

import numpy as np

from voxpool.audio import Samples
from voxpool.audio.tempo import Tempo
from voxpool.messages.sequence import FinishReason
from voxpool.projects.timeline import Timeline
from voxpool.speech.events import (
    Audio,
    Doubt,
    Event,
    Finished,
    SegmentEnded,
    SegmentStarted,
    Silence,
    Words,
    WordTiming,
)
from voxpool.text.subtitles import Word

BREATH_SECONDS = 0.05  # The least silence before the next sentence.
_BETWEEN_TURNS_SECONDS = 0.15
_LATE_SECONDS = 0.03  # With the margin before its first sound, a sentence that is no later starts within 50 ms.
_FRAME_SECONDS = 0.01
_ONSET_LEVEL = 10 ** (-35 / 20)  # Of the loudest frame. Speech starts at the first frame above it.
_TAIL_LEVEL = 10 ** (-45 / 20)  # A last consonant can be fainter.
_MARGIN_FRAMES = 2
_FADE_SECONDS = 0.005
# Speech that opens softly, as with an "h", starts a little early, so that it is clearly heard when its cue appears.
_CLEAR_LEVEL = 0.05  # Of the highest sample.
_MOST_EARLY_SECONDS = 0.04


@dataclass(frozen=True)
class SpokenTurn:
    """A turn's speech without the silence around it. The times of its words count from its start."""

    text: str
    samples: Samples
    words: list[Word]
    word_timing: WordTiming | None
    doubt: Doubt | None
    heard: str | None
    finish_reason: FinishReason

    @classmethod
    def trimmed(cls, text: str, chunks: list[Samples], timeline: Timeline, rate: int) -> "SpokenTurn":
        """Make it from all of a request's audio and that request's timeline, of whose doubts it keeps the first."""
        samples = np.concatenate(chunks)
        start, end = _find_speech(samples, round(_FRAME_SECONDS * rate))

        def shifted(seconds: float) -> float:
            return min(max(0.0, seconds - start / rate), (end - start) / rate)

        heard = [ending.heard for ending in timeline.endings if ending.heard is not None]
        return cls(
            text,
            _fade_edges(samples[start:end], round(_FADE_SECONDS * rate)),
            [Word(word.text, shifted(word.start), shifted(word.end)) for word in timeline.words],
            timeline.word_timing,
            timeline.doubts[0] if timeline.doubts else None,
            " ".join(heard) if heard else None,
            timeline.finish_reason or "stop",
        )


def spoken_seconds(turns: list[SpokenTurn], rate: int) -> float:
    """Return how long these turns last, one after another."""
    return sum(len(turn.samples) for turn in turns) / rate + _BETWEEN_TURNS_SECONDS * (len(turns) - 1)


class Fitter:
    """Gives the events of the whole track, as a request would, one sentence at a time."""

    def __init__(self, rate: int, max_factor: float) -> None:
        """`max_factor` is the most by which speech may be sped up."""
        self._rate = rate
        self._max_factor = max_factor
        self._num_samples = 0
        self._free_from = 0.0  # When the next sentence can start.
        self._doubts: list[Doubt] = []
        self._finish_reason: FinishReason = "stop"

    async def place(self, turns: list[SpokenTurn], due: float, next_due: float) -> AsyncIterator[Event]:
        """Give a sentence's events, at the slowest pace at which it ends before the next sentence is due.

        If even the fastest pace is too slow, it is in doubt, and the following sentences start late until they have
        caught up.
        """
        start = max(0.0, max(due, self._free_from) - _seconds_early(turns[0].samples, self._rate))
        room = next_due - BREATH_SECONDS - start
        needed = spoken_seconds(turns, self._rate)
        factor = self._max_factor if room <= 0 else min(max(1.0, needed / room), self._max_factor)
        is_late = needed / factor > room + _LATE_SECONDS
        for turn in turns:
            samples = turn.samples if factor == 1 else await asyncio.to_thread(self._speed_up, turn.samples, factor)
            for event in self._turn_events(turn, samples, start, factor, is_late):
                yield event
            start = self._seconds + _BETWEEN_TURNS_SECONDS / factor
        self._free_from = self._seconds + BREATH_SECONDS

    def finish(self, end: float) -> Iterator[Event]:
        """Give the silence up to the end of the last cue, and the closing event."""
        yield from self._silence_until(end)
        yield Finished(self._finish_reason, tuple(self._doubts))

    @property
    def _seconds(self) -> float:
        """The length of the track so far."""
        return self._num_samples / self._rate

    def _turn_events(
        self, turn: SpokenTurn, samples: Samples, start: float, factor: float, is_late: bool
    ) -> Iterator[Event]:
        """Add one turn to the track, and give its events. Its `samples` are already at their pace.

        If it is late, that is its doubt, unless it has one of its own.
        """
        start = max(self._seconds, round(start * self._rate) / self._rate)
        yield SegmentStarted(turn.text, start)
        yield from self._silence_until(start)
        if turn.words and turn.word_timing:
            words = [Word(word.text, start + word.start / factor, start + word.end / factor) for word in turn.words]
            yield Words(words, turn.word_timing)
        self._num_samples += len(samples)
        yield Audio([samples])

        doubt = None
        if turn.doubt:
            doubt = replace(turn.doubt, text=turn.text, start=start, end=self._seconds, heard=turn.heard)
        elif is_late:
            doubt = Doubt(turn.text, start, self._seconds, "late", turn.heard)
        if doubt:
            self._doubts.append(doubt)
        if self._finish_reason == "stop":
            self._finish_reason = turn.finish_reason
        yield SegmentEnded(self._seconds, doubt, turn.heard)

    def _silence_until(self, seconds: float) -> Iterator[Silence]:
        """Give silence a second at a time, so that a long gap takes no memory."""
        end = round(seconds * self._rate)
        while self._num_samples < end:
            count = min(self._rate, end - self._num_samples)
            self._num_samples += count
            yield Silence([np.zeros(count, np.float32)])

    def _speed_up(self, samples: Samples, factor: float) -> Samples:
        """Return speech at a faster pace and the same pitch. This blocks."""
        tempo = Tempo(factor, self._rate)
        return np.concatenate([tempo.process(samples), tempo.finish()])


def _find_speech(samples: Samples, frame: int) -> tuple[int, int]:
    """Return where the speech starts and ends among the samples, with a small margin. `frame` is in samples."""
    levels = np.sqrt(np.square(np.pad(samples, (0, -len(samples) % frame))).reshape(-1, frame).mean(axis=1))
    first = int(np.flatnonzero(levels >= _ONSET_LEVEL * levels.max())[0])
    last = int(np.flatnonzero(levels >= _TAIL_LEVEL * levels.max())[-1])
    return max(0, first - _MARGIN_FRAMES) * frame, min(len(samples), (last + 1 + _MARGIN_FRAMES) * frame)


def _fade_edges(samples: Samples, length: int) -> Samples:
    """Return a copy that fades in and out over `length` samples, so that its cuts do not click."""
    faded = samples.copy()
    ramp = np.linspace(0, 1, min(length, len(faded) // 2), endpoint=False, dtype=np.float32)
    faded[: len(ramp)] *= ramp
    faded[len(faded) - len(ramp) :] *= ramp[::-1]
    return faded


def _seconds_early(samples: Samples, rate: int) -> float:
    """Return how long before its time some trimmed speech should start. That is 0 unless it opens softly."""
    opening = np.abs(samples[:rate])
    clear_from = int(np.argmax(opening >= _CLEAR_LEVEL * opening.max())) / rate
    return min(max(0.0, clear_from - _MARGIN_FRAMES * _FRAME_SECONDS), _MOST_EARLY_SECONDS)
