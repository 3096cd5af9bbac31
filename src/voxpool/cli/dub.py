"""`voxpool dub`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from voxpool.cli.engine import ConfigFlags
from voxpool.cli.flags import Flags, with_flags
from voxpool.cli.run import Run
from voxpool.cli.speech_flags import AdapterFlags, CastingFlags, MendingFlags, ReportFlags, SpeechFlags, SubtitleFlags
from voxpool.errors import InvalidRequestError
from voxpool.projects.dubbing.cues import read_cues
from voxpool.projects.dubbing.run import Dub, choose_destination
from voxpool.projects.dubbing.sentences import read_sentences
from voxpool.projects.recorder import Recorder
from voxpool.projects.report import format_time
from voxpool.projects.settings import DubSettings, OutputSettings
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.text.duration import estimate_seconds


@with_flags
def dub(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="An SRT, WebVTT or ASS file, or - to read standard input.")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="An audio file, or with --video a film.")] = None,
    show_text: Annotated[bool, typer.Option("--show-text", help="Print the sentences, and speak nothing.")] = False,
    *,
    settings: Annotated[DubSettings, Flags(variables=False)],
    casting: CastingFlags,
    speech: SpeechFlags,
    adapter: AdapterFlags,
    audio: Annotated[OutputSettings, Flags(variables=False, skip=("preset",))],
    subtitles: SubtitleFlags,
    mending: MendingFlags,
    reporting: ReportFlags,
    config: ConfigFlags,
) -> None:
    """Speak subtitles into one track, in which each sentence starts at its cue's time."""
    run = Run(context, output, speech, casting, adapter, subtitles, mending, reporting.report, config)
    settings = run.project.recall(settings)
    audio = run.project.recall_audio(audio)
    run.note_recalled()
    sentences = read_sentences(read_cues(file, settings.encoding), run.options.speakers)
    turns = [(sentence.start, turn) for sentence in sentences for turn in sentence.turns]
    if show_text:
        for start, turn in turns:
            print(format_time(start), f"{turn.speaker}: {turn.text}" if turn.speaker else turn.text)
        return
    if not output:
        raise InvalidRequestError("Name the output, as in -o dub.wav.")
    destination = choose_destination(output, audio, settings)
    run.prepare(destination, [("the subtitle file", file), ("--video", settings.video)])

    async def write(engine: Engine, timeline: Timeline, on_segment: Callable[[str], None]) -> Recorder:
        job = Dub(sentences, run.options, run.voice, settings, run.project)
        return await job.write(engine, destination, timeline, on_segment)

    seconds = sum(estimate_seconds(turn.text + " ") for _, turn in turns)
    run.speak(write, destination, seconds, len(turns), normalizes=False)
