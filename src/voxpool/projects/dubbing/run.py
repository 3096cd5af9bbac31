"""Speaking a dub's sentences, many at once, and writing them as a track or into a film."""

import asyncio
import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from voxpool.audio import Samples
from voxpool.audio.film import check_film, write_film
from voxpool.audio.tags import Tags
from voxpool.errors import InvalidRequestError, NothingToSpeakError
from voxpool.projects.concurrency import requests_at_once, synthesize_in_turn
from voxpool.projects.destination import Destination
from voxpool.projects.digest import digest
from voxpool.projects.dubbing.fitting import BREATH_SECONDS, Fitter, SpokenTurn, spoken_seconds
from voxpool.projects.dubbing.sentences import Sentence, Turn
from voxpool.projects.project import Project
from voxpool.projects.recorder import Recorder, model_tags, record
from voxpool.projects.settings import DubSettings, OutputSettings
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.events import Events, Sound
from voxpool.speech.options import SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import VoiceChoice
from voxpool.system.files import scratch_folder
from voxpool.text.book import Book, Chapter
from voxpool.text.lexicon import Lexicon
from voxpool.text.parse.labels import speaker_key

_SHORTEST_TAKE = 0.75  # Of the first take's length. One that is shorter still has probably lost words.
_CONTEXT_SENTENCES = 30  # So many tell the language of the subtitles, since one short cue cannot.


def choose_destination(output: str, settings: OutputSettings, dub: DubSettings) -> Destination:
    """Decide where a dub goes, and refuse that now if it could not be written later."""
    if settings.preset:
        raise InvalidRequestError("A preset is for books: it adds room tone, which would make every cue late.")
    if dub.video is None:
        destination = Destination.choose(output, settings, has_chapters=False)
        if destination.is_folder:
            raise InvalidRequestError("A dub is one file, so the output cannot be a folder.")
        return destination
    if settings.format or settings.bitrate:
        raise InvalidRequestError("With --video, the output's extension decides the format and the bit rate.")
    check_film(dub.video, Path(output))
    return Destination(Path(output), settings.track_options("wav"))


@dataclass(frozen=True)
class Dub:
    """The sentences of one subtitle file, and how they are to be spoken."""

    sentences: list[Sentence]
    options: SpeechOptions  # With a seed.
    voice: VoiceChoice | None
    settings: DubSettings
    project: Project

    async def write(
        self,
        engine: Engine,
        destination: Destination,
        timeline: Timeline,
        on_segment: Callable[[str], None] | None = None,
    ) -> Recorder:
        """Speak the dub to its destination, and return the recorder that wrote its sound."""
        await engine.wait_for_ready()
        film = self.settings.video
        async with contextlib.AsyncExitStack() as stack:
            sound = destination
            if film:  # The sound waits beside the output, since the temporary folder may be in memory.
                folder = stack.enter_context(scratch_folder(destination.path))
                sound = replace(destination, path=folder / "sound.wav")
            events = await stack.enter_async_context(contextlib.aclosing(_Speaker(engine, self).events()))
            async with Recorder(engine, sound) as recorder:
                await record(events, recorder, timeline, on_segment)
            if film:
                await _write_film_in_thread(film, sound.path, destination.path, model_tags(engine))
                recorder.files[0] = replace(recorder.files[0], path=destination.path)
        return recorder


async def _write_film_in_thread(film: Path, speech: Path, path: Path, tags: Tags) -> None:
    """Run `write_film`. If this is cancelled, it stops the thread and waits until that has closed its files."""
    stop = threading.Event()
    writing = asyncio.get_running_loop().run_in_executor(None, write_film, film, speech, path, tags, stop)
    try:
        await asyncio.shield(writing)
    finally:
        stop.set()
        await asyncio.gather(writing, return_exceptions=True)


class _Speaker:
    """Speaks a dub's sentences on one engine, a bounded number ahead of the one that is being written."""

    def __init__(self, engine: Engine, dub: Dub) -> None:
        self._engine = engine
        self._dub = dub
        self._rate = engine.model.sample_rate
        self._voices = {speaker_key(label): voice for label, voice in dub.options.speakers.items()}
        self._lexicon = Lexicon(dub.options.lexicon) if dub.options.lexicon else None
        self._context = "\n".join(sentence.turns[0].text for sentence in dub.sentences[:_CONTEXT_SENTENCES])
        self._options = dub.options.model_copy(update={"speakers": {}, "lexicon": None, "priority": "batch"})

    async def events(self) -> Events:
        """Give the events of the whole track."""
        sentences = self._dub.sentences
        times = [*(sentence.start for sentence in sentences), math.inf]
        fitter = Fitter(self._rate, max(1.0, self._dub.settings.max_speed / self._options.speed))
        window = requests_at_once(self._engine)
        ahead: deque[asyncio.Task[list[SpokenTurn]]] = deque()
        try:
            for index, sentence in enumerate(sentences):
                for upcoming in range(index + len(ahead), min(index + window, len(sentences))):
                    ahead.append(self._start(sentences[upcoming], times[upcoming + 1]))
                turns = await ahead[0]
                ahead.popleft()
                if turns:
                    async for event in fitter.place(turns, sentence.start, times[index + 1]):
                        yield event
            for event in fitter.finish(max(sentence.end for sentence in sentences)):
                yield event
        finally:
            for task in ahead:
                task.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)

    def _start(self, sentence: Sentence, next_due: float) -> "asyncio.Task[list[SpokenTurn]]":
        """List a sentence's turns in the work folder, which must happen in their order, and start speaking them."""
        turns = [(turn, self._dub.project.list_segment(turn.text)) for turn in sentence.turns]
        return asyncio.create_task(self._speak_within(turns, next_due - sentence.start - BREATH_SECONDS))

    async def _speak_within(self, turns: list[tuple[Turn, int]], room: float) -> list[SpokenTurn]:
        """Speak the turns, each with its take's number. While they last over `room` seconds, try for shorter ones.

        A sound take also replaces a doubtful one then, however long it is. Turns with nothing to say are left out.
        """
        spoken = [await self._speak(turn, take, variant=0) for turn, take in turns]
        first = {index: speech for index, speech in enumerate(spoken) if speech}
        best = dict(first)
        for variant in range(1, self._options.max_retries + 1):
            for index in first:
                if spoken_seconds(list(best.values()), self._rate) <= room:
                    break
                other = await self._speak(*turns[index], variant)
                if other and not other.doubt:
                    shortest = _SHORTEST_TAKE * len(first[index].samples)
                    if best[index].doubt or shortest <= len(other.samples) < len(best[index].samples):
                        best[index] = other
        return list(best.values())

    async def _speak(self, turn: Turn, take: int, variant: int) -> SpokenTurn | None:
        """Speak a turn with noise that follows its words. It gives None if the engine finds nothing to say in it."""
        seed = int(digest(self._options.seed, turn.text, variant)[:8], 16)
        request = SpeechRequest(
            text=Book((Chapter("", (turn.text,)),)),  # As a block, the text is not read as markup.
            options=self._options.model_copy(update={"seed": seed}),
            voice=self._voices.get(speaker_key(turn.speaker or "")) or self._dub.voice or "default",
            lexicon=self._lexicon,
            context=self._context,
            buffered=True,
        )
        request = await self._dub.project.keeping(self._engine, request, lambda _: take)
        timeline = Timeline()
        chunks: list[Samples] = []
        with contextlib.suppress(NothingToSpeakError):
            async with synthesize_in_turn(self._engine, request) as events:
                async for event in events:
                    timeline.observe(event)
                    if isinstance(event, Sound):
                        chunks += event.chunks
        return SpokenTurn.trimmed(turn.text, chunks, timeline, self._rate) if chunks else None
