"""`voxpool say`."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from voxpool.cli import source
from voxpool.cli.engine import ConfigFlags
from voxpool.cli.flags import Flags, with_flags
from voxpool.cli.outcome import note_unused_labels
from voxpool.cli.run import Run
from voxpool.cli.speech_flags import (
    AdapterFlags,
    CastingFlags,
    MendingFlags,
    OutputFlags,
    ReportFlags,
    SpeechFlags,
    SubtitleFlags,
)
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.projects.destination import Destination
from voxpool.projects.recorder import Recorder, record
from voxpool.projects.settings import BookSettings
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.request import SpeechRequest
from voxpool.text.book import Book
from voxpool.text.duration import estimate_seconds
from voxpool.text.lexicon import Lexicon
from voxpool.text.normalize.segments import may_need_normalizing
from voxpool.text.options import TextOptions

_SHORT_SEGMENT_SECONDS = 4  # For a generous guess at the number of segments.
_OPENING_CHARACTERS = 1000


@with_flags
def say(
    context: typer.Context,
    text: Annotated[str | None, typer.Argument(help="What to say, or - to read standard input.")] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A file, - for standard output, or FOLDER/ for a file a chapter."),
    ] = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="An EPUB, Word, HTML, Markdown or text file. Several are read in turn.")
    ] = None,
    show_text: Annotated[bool, typer.Option("--show-text", help="Print the segments, and speak nothing.")] = False,
    list_chapters: Annotated[
        bool, typer.Option("--list-chapters", help="Print the chapters, and speak nothing.")
    ] = False,
    *,
    casting: CastingFlags,
    speech: SpeechFlags,
    adapter: AdapterFlags,
    book: Annotated[BookSettings, Flags(variables=False)],
    audio: OutputFlags,
    subtitles: SubtitleFlags,
    mending: MendingFlags,
    reporting: ReportFlags,
    config: ConfigFlags,
) -> None:
    """Speak a sentence, a dialogue or a book into an audio file."""
    run = Run(context, output, speech, casting, adapter, subtitles, mending, reporting.report, config)
    book = run.project.recall(book)
    audio = run.project.recall_audio(audio)
    run.note_recalled()
    content = source.read_source(text, file or [], book)
    note_unused_labels([content], casting.speakers())
    if list_chapters:
        source.list_chapters(content)
    elif show_text:
        asyncio.run(source.show_text(content, _text_options(run, content)))
    elif not output:
        raise InvalidRequestError("Name the output, as in -o speech.mp3.")
    else:
        destination = Destination.choose(output, audio, has_chapters=bool(file))
        run.prepare(destination, [("--cover", book.cover), *(("--file", path) for path in file or ())])
        _speak(run, content, source.tagged_book(content, book), destination)


def _text_options(run: Run, content: str | Book) -> TextOptions:
    """Return how the engine would read the text."""
    options = run.options
    return TextOptions(
        normalize=options.normalize,
        split=options.split,
        language=run.language,
        lexicon=Lexicon(options.lexicon) if options.lexicon else None,
        labels=tuple(options.speakers),
        bracket_style=isinstance(content, str) and not options.instructions,
        steady=run.project.work is not None,
    )


def _speak(run: Run, content: str | Book, tagged: Book, destination: Destination) -> None:
    """Speak the text to its destination, with the tags of `tagged`."""
    request = SpeechRequest(
        text=content,
        options=run.options,
        voice=Conditioning() if run.voice is None else run.voice,
        bracket_style=isinstance(content, str),
        buffered=not destination.is_live,
    )

    async def write(engine: Engine, timeline: Timeline, on_segment: Callable[[str], None]) -> Recorder:
        listed = await run.project.listing(engine, request)
        async with engine.synthesize(listed) as events, Recorder(engine, destination, tagged) as recorder:
            await record(events, recorder, timeline, on_segment)
        return recorder

    if isinstance(content, Book):
        seconds = sum(chapter.seconds for chapter in content.chapters)
        opening = content.chapters[0].text
    else:
        seconds = estimate_seconds(content)
        opening = content
    normalizes = run.options.normalize and may_need_normalizing(opening[:_OPENING_CHARACTERS])
    run.speak(write, destination, seconds, round(seconds / _SHORT_SEGMENT_SECONDS), normalizes)
