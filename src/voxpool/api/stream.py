"""What `generate` returns: a request's audio, and what its other events have said."""

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any, Literal

import numpy as np

from voxpool.audio import Samples
from voxpool.errors import InvalidRequestError, WorkerDiedError
from voxpool.messages.sequence import FinishReason
from voxpool.projects.destination import Destination
from voxpool.projects.project import Project
from voxpool.projects.recorder import Recorder
from voxpool.projects.settings import OutputSettings, checked
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.events import Audio, Doubt, Silence, WordTiming
from voxpool.speech.request import SpeechRequest
from voxpool.text.book import Book
from voxpool.text.captions import captions
from voxpool.text.subtitles import Segment, Word


class SpeechDetails:
    """What is known of some speech beside its audio. It grows as the speech is read."""

    def __init__(self, seed: int, timeline: Timeline) -> None:
        self.seed = seed
        self._timeline = timeline

    @property
    def finish_reason(self) -> FinishReason | None:
        """Once the speech has ended: "stop", "length" if a limit cut it off, or "short" if the model skipped text."""
        return self._timeline.finish_reason

    @property
    def segments(self) -> list[Segment]:
        """The segments, with their times. A segment is added before its first chunk, and no chunk spans two."""
        return self._timeline.segments

    @property
    def doubts(self) -> list[Doubt]:
        """The segments whose speech may be wrong, and that no further take could mend."""
        return self._timeline.doubts

    @property
    def words(self) -> list[Word]:
        """With `timestamps=True`, the words and their times. A word is added before the chunk that starts it."""
        return self._timeline.words

    @property
    def word_timing(self) -> WordTiming | None:
        """Once there are words: "aligned", or "estimated" if the model shows no usable attention."""
        return self._timeline.word_timing

    def captions(self) -> list[Segment]:
        """Return the speech so far in cues for `format_subtitles`. Without `timestamps=True`, their times are rough."""
        return captions(self.segments, self.words)


class AsyncSpeech(SpeechDetails, AsyncGenerator[Samples, None]):
    """Chunks of audio. Work starts with the first read, and closing or dropping the stream cancels it."""

    def __init__(
        self,
        engine: Engine,
        project: Project,
        seed: int,
        build_request: Callable[[], SpeechRequest],
        book: Book | None,
        started: "weakref.WeakSet[AsyncSpeech]",
    ) -> None:
        """`book` is the request's text, if that is one. Once it is read, the stream is among the engine's `started`."""
        super().__init__(seed, Timeline())
        self._engine = engine
        self._project = project
        self._book = book
        self._started = started
        # The generator must not refer to `self`. In a cycle, a dropped stream would go on until a garbage collection.
        self._chunks = _read_chunks(engine, project, build_request, self._timeline)
        self._in_use = asyncio.Lock()  # A generator can be neither read nor closed while it is running.
        self._reader: asyncio.Task[Any] | None = None  # The task that is waiting for a chunk.
        self._is_closed = False
        self._is_cut_off = False  # True if the engine's stop closed it before its end.

    async def __anext__(self) -> Samples:
        async with self._in_use:
            if self._is_closed:
                raise self._ending()
            self._started.add(self)
            reader = asyncio.current_task()
            assert reader
            self._reader = reader
            earlier_cancels = reader.cancelling() if sys.version_info >= (3, 11) else 0
            try:
                return await self._chunks.__anext__()
            except asyncio.CancelledError:
                # `aclose` cancels only this read. If anyone else has cancelled the task too, that stands.
                if not self._is_closed or (sys.version_info >= (3, 11) and reader.uncancel() > earlier_cancels):
                    raise
                raise self._ending() from None
            finally:
                self._reader = None

    def asend(self, value: None) -> Any:
        """Read the next chunk."""
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        """End the stream with an error."""
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        """Cancel what is left of the speech. For a task that is reading it, the stream ends there, with no error."""
        if self._reader and not self._is_closed:
            self._reader.cancel()
        self._is_closed = True
        async with self._in_use:
            await self._chunks.aclose()

    async def _cut_off(self) -> None:
        """Close the stream because its engine has stopped. Unless it had ended, its reader gets an error."""
        self._is_cut_off |= not self._is_closed and self.finish_reason is None
        await self.aclose()

    def _ending(self) -> Exception:
        """Return what a read of the closed stream raises."""
        return WorkerDiedError("The engine was stopped.") if self._is_cut_off else StopAsyncIteration()

    async def to_array(self) -> Samples:
        """Return all the audio that has not been read yet, up to the end or to a close."""
        chunks = [chunk async for chunk in self]
        return np.concatenate(chunks) if chunks else np.empty(0, np.float32)

    async def save(
        self,
        path: str | os.PathLike[str],
        *,
        sample_rate: int | None = None,
        loudness: float | None = None,
        preset: Literal["acx"] | None = None,
        bitrate: int | None = None,
        format: str | None = None,
    ) -> list[Path]:
        """Write the audio that has not been read yet, and return the files. Each appears only when it is whole.

        The format is by default the one that the extension names. A book's file gets its chapters and its tags, and a
        path that ends in a slash gets a file for each chapter. A stream that is closed before its end raises an error.
        """
        given = checked(
            OutputSettings, format=format, sample_rate=sample_rate, loudness=loudness, preset=preset, bitrate=bitrate
        )
        output = os.path.expanduser(path)
        self._project.use_output(output)
        settings = self._project.recall_audio(given)
        destination = Destination.choose(output, settings, has_chapters=self._book is not None)
        await self._engine.wait_for_ready()
        async with aclosing(self), Recorder(self._engine, destination, self._book) as recorder:
            async for chunk in self:
                await recorder.write([chunk], self._timeline.chapter)
            if not recorder.files:
                raise InvalidRequestError("The stream has already been read or closed, so there is nothing to save.")
            if self.finish_reason is None:
                raise InvalidRequestError(f"The stream was closed before its end, so {path} was not completed.")
            await recorder.finish()
        return [file.path for file in recorder.files]


async def _read_chunks(
    engine: Engine, project: Project, build_request: Callable[[], SpeechRequest], timeline: Timeline
) -> AsyncGenerator[Samples, None]:
    """Give a request's audio a chunk at a time, and keep its timeline as far as the chunks that have been given.

    It holds the project's work folder from the first read until it ends or is closed.
    """
    # Programs for nano-vllm-voxcpm guard only their reads, so the arguments are checked by the first one.
    request = build_request()
    num_samples = 0
    with project.running():
        request = await project.listing(engine, request)
        # As it ends, `asyncio.run` closes nested generators in any order, and one that is closed cannot be thrown an
        # error. A stack that is closed leaves its blocks without throwing any.
        async with aclosing(AsyncExitStack()) as stack:
            events = await stack.enter_async_context(engine.synthesize(request))
            async for event in events:
                timeline.observe(event)
                if not isinstance(event, Audio | Silence):
                    continue
                for chunk in event.chunks:
                    num_samples += len(chunk)
                    if isinstance(event, Audio):
                        timeline.segments[-1].end = num_samples / engine.model.sample_rate
                    yield chunk
