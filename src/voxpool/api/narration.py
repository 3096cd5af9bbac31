"""Delivering a request's takes in order, as one stream: joined, at their speed, and timed."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from functools import partial

from voxpool.api.stream import Progress, Waveform
from voxpool.api.takes import Direction, Take, Takes
from voxpool.audio.joins import Joiner
from voxpool.audio.tempo import Tempo
from voxpool.checkpoint.config import ModelConfig
from voxpool.text.layout import Pause
from voxpool.text.subtitles import Segment

_SAFE_LEAD_SECONDS = 2.0  # the audio that a listener must have in hand for a segment to be held back


class Narration:
    def __init__(
        self, model: ModelConfig, direction: Direction, takes: Takes, progress: Progress, continues: bool
    ) -> None:
        """`continues`: the speech goes on from a prompt, which may have been cut in the middle of a sound."""
        self._direction, self._takes, self._progress = direction, takes, progress
        self._rate = model.sample_rate
        self._joiner = Joiner(self._rate, soft_start=continues) if direction.split else None
        self._tempo: Tempo | None = None
        self._segment = Segment("", 0.0, 0.0)
        self._samples = 0  # delivered
        self._max_samples = sys.maxsize
        if direction.max_patches:
            self._max_samples = round(direction.max_patches * model.patch_samples / direction.speed)
        self._cut_short = False
        self._heard_until = 0.0  # when a listener who plays everything on arrival will run out

    async def chunks(self) -> AsyncGenerator[Waveform, None]:
        takes, progress, ran_away = self._takes, self._progress, False
        try:
            take: Take | None = await takes.first()
            while take:
                silence = self._silence(take.line.pause)
                if not self._begin_segment(take.line.written, sum(map(len, silence))):
                    break
                for chunk in silence:
                    yield chunk
                await self._prepare(take)
                progress.take_ready = partial(self._take_ready, take)
                async for patch in take.stream:
                    if len(chunk := self._shape(patch)):
                        yield chunk
                        takes.run_ahead()
                    if self._cut_short:
                        break
                progress.take_ready = list
                if self._tempo and len(chunk := self._count(self._tempo.finish())):
                    yield chunk
                if progress.after_segment:
                    await progress.after_segment()
                self._heard_until += self._segment.end - self._segment.start
                ran_away |= take.stream.finish_reason == "length"
                if self._cut_short or (ran_away and self._samples == self._max_samples):
                    break
                take = await takes.following(self._heard_until - time.monotonic())

            for chunk in self._silence(takes.closing_line.pause) if takes.closing_line and not take else ():
                if len(chunk := chunk[: self._max_samples - self._samples]):
                    self._samples += len(chunk)
                    yield chunk
            progress.finish_reason = "length" if ran_away or self._cut_short else "stop"
        finally:
            progress.take_ready = list
            await takes.close()

    def _begin_segment(self, text: str, pause_samples: int) -> bool:
        """False if the request's length limit falls in the pause before it."""
        self._samples += pause_samples
        self._cut_short = self._samples >= self._max_samples
        if not self._cut_short:
            self._segment = Segment(text, self._samples / self._rate, self._samples / self._rate)
            self._progress.segments.append(self._segment)
            self._heard_until = max(self._heard_until, time.monotonic()) + pause_samples / self._rate
        return not self._cut_short

    def _silence(self, pause: Pause) -> list[Waveform]:
        if self._joiner is None or not (self._samples or pause.seconds):
            return []
        return self._joiner.pause(pause.seconds if pause.exact else pause.seconds / self._direction.speed)

    async def _prepare(self, take: Take) -> None:
        """While the listener can spare the time, let a take finish unheard, so that it can still be retried."""
        direction = self._direction
        if direction.buffered:
            take.hurry()
            self._takes.run_ahead()
            await take.wait_settled()
        elif direction.max_retries and (spare := self._heard_until - time.monotonic() - _SAFE_LEAD_SECONDS) > 0:
            await take.wait_settled(spare)
        take.heard = True
        if direction.speed != 1:
            self._tempo = await asyncio.to_thread(Tempo, direction.speed, self._rate)  # it may have to import FFmpeg

    def _take_ready(self, take: Take) -> list[Waveform]:
        return [chunk for chunk in map(self._shape, take.stream.take_ready()) if len(chunk)]

    def _shape(self, samples: Waveform) -> Waveform:
        if self._tempo:
            samples = self._tempo.process(samples)
        return self._count(samples)

    def _count(self, samples: Waveform) -> Waveform:
        if self._joiner:
            samples = self._joiner.speech(samples)
        if len(samples) > self._max_samples - self._samples:
            samples, self._cut_short = samples[: self._max_samples - self._samples], True
        self._samples += len(samples)
        self._segment.end = self._samples / self._rate
        return samples
