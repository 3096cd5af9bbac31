"""What `say` and `dub` both do around their speech: recall the work folder's flags, check, and tell the outcome."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import typer

from voxpool.audio.acx import NOTICE
from voxpool.cli.engine import running_engine, sized_for
from voxpool.cli.flags import flag_name
from voxpool.cli.options import TRANSCRIPT_ADVICE, note, printing_warnings, refuse_file_name, resumable
from voxpool.cli.outcome import IN_DOUBT, note_doubt, retake_commands
from voxpool.cli.progress import show_progress
from voxpool.cli.speech_flags import Casting, Mending
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError
from voxpool.projects.adapter import AdapterSource
from voxpool.projects.destination import Destination, check_distinct
from voxpool.projects.project import Project
from voxpool.projects.recorder import Recorder
from voxpool.projects.report import MAX_EXCERPTS, check_report, is_page, locate_segments, write_report
from voxpool.projects.settings import AdapterSettings, SubtitleSettings
from voxpool.projects.subtitles import check_subtitles, needs_word_times, write_subtitles
from voxpool.projects.timeline import Timeline
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions
from voxpool.speech.voices import VoiceChoice, VoiceStore, check_exists, voice_from_clip, voices_folder
from voxpool.system.console import quote_command
from voxpool.text.duration import estimate_seconds

# Writes the speech with an engine. It fills in the timeline, and calls back with the text of each finished segment.
Writer = Callable[[Engine, Timeline, Callable[[str], None]], Awaitable[Recorder]]


class Run:
    """One run of `say` or `dub`. Whatever can be refused is refused before the model loads."""

    def __init__(
        self,
        context: typer.Context,
        output: str | None,
        speech: SpeechOptions,
        casting: Casting,
        adapter: AdapterSettings,
        subtitles: SubtitleSettings,
        mending: Mending,
        report: Path | None,
        config: EngineConfig,
    ) -> None:
        context.with_resource(printing_warnings())
        self.project = Project(mending.work_dir, mending.retakes(), mending.forget)
        if output:
            self.project.use_output(output)
        from_variables = {name for name in config.model_fields_set if context.params[name] is None}
        self._config = self.project.recall_engine(config, from_variables)
        self._adapter_settings = self.project.recall_adapter(adapter)
        self._subtitles = self.project.recall(subtitles)
        self._casting = casting
        self._report = report
        self._adapter: AdapterSource | None = None

        lexicon = casting.lexicon
        if context.params["lexicon"] is None and self.project.remembers("lexicon"):
            lexicon = None  # A variable is a default, so it does not change a book that has begun.
        if casting.speaker:
            speech = speech.model_copy(update={"speakers": casting.speakers()})
        self.options = self.project.recall_speech(speech, lexicon)
        if context.params["verify_model"] and not self.options.verify:
            raise InvalidRequestError("--verify-model needs --verify.")
        self.language = self.options.language or self._config.language
        self.voice = self.project.recall_voice(self._given_voice())

    def note_recalled(self) -> None:
        """Say which flags came from the work folder."""
        words = [word for name, value in self.project.recalled.items() for word in _as_flag(name, value)]
        if self.project.work and words:
            note(f"From {self.project.work.path}: {quote_command(words)}")

    def prepare(self, destination: Destination, inputs: list[tuple[str, Path | None]]) -> None:
        """Refuse bad outputs and voices and a busy work folder, read the adapter, and complete `options`.

        `inputs` are the files that no output may overwrite, each with its flag.
        """
        inputs = [*inputs, ("--reference", self._casting.reference), ("--lexicon", self._casting.lexicon)]
        if self.project.work:
            self.project.work.check_free()
            inputs.append(("--work-dir", self.project.work.path))
            inputs.append(("the work folder's state", self.project.work.path / "work.json"))
        check_subtitles(self._subtitles, destination)
        if self._report:
            check_report(self._report)
        outputs = {"--output": destination.path, "--subtitles": self._subtitles.subtitles, "--report": self._report}
        check_distinct(outputs, inputs)
        voices = VoiceStore(voices_folder(self._config.voices_dir))
        for voice in (self.voice, *self.options.speakers.values()):
            if isinstance(voice, str):
                check_exists(voices, voice)
        self._adapter = AdapterSource.chosen_by(self._adapter_settings)
        self.project.adapter = self._adapter.digest if self._adapter else None
        changes = {"lora_name": self.project.adapter, "timestamps": needs_word_times(self._subtitles)}
        self.options = self.options.model_copy(update=changes)

    def speak(
        self, write: Writer, destination: Destination, seconds: float, num_segments: int, normalizes: bool
    ) -> None:
        """Start the engine, have `write` record the speech, write its subtitles and report, and tell the outcome.

        `seconds` and `num_segments` are estimates. If a segment is in doubt, this exits with `IN_DOUBT`.
        """
        config = sized_for(self._config, num_segments, self._adapter)
        timeline = Timeline(MAX_EXCERPTS if is_page(self._report) else 0)

        async def start_and_write() -> Recorder:
            verify = self.options.verify
            async with running_engine(config, self._adapter, verify=verify, normalizes=normalizes) as engine:
                with self.project.running(), show_progress(seconds) as advance:
                    return await write(engine, timeline, lambda text: advance(estimate_seconds(text + " ")))

        for chosen in self.project.retakes:
            note(f"Take {chosen.take + 1} of {chosen.newest + 1}: {chosen.text}")
        note(f"Seed {self.options.seed}.")
        advice = "run the same command without --retake" if self.project.retakes else "run the same command"
        with resumable(self.project.work.path if self.project.work else None, advice):
            recorder = asyncio.run(start_and_write())
        write_subtitles(self._subtitles, timeline, destination)
        self._note_output(recorder, destination)
        self._report_segments(timeline, recorder)

    def _given_voice(self) -> VoiceChoice | None:
        """Return the voice that --voice names, or read the one that --reference gives. Refuse flags that conflict."""
        casting = self._casting
        refuse_file_name(casting.transcript, TRANSCRIPT_ADVICE)
        if casting.voice is not None and casting.reference:
            raise InvalidRequestError("Give either --voice or --reference, not both.")
        if casting.transcript and not casting.reference:
            raise InvalidRequestError("--transcript needs --reference.")
        if casting.reference:
            return voice_from_clip(casting.reference, casting.transcript, self._config)
        return casting.voice

    def _note_output(self, recorder: Recorder, destination: Destination) -> None:
        """Say what was spoken and written, and how the files measure against a preset."""
        work = self.project.work
        if work:
            note(f"Segments: {len(work.spoken)} spoken, {len(work.restored - work.spoken)} from {work.path}.")
        for file in recorder.files:
            if file.track.acx:
                note(f"{file.path}: {file.track.acx}")
        if destination.options.preset:
            note(NOTICE)
        if not destination.is_live:
            chapters = f" in {recorder.num_chapters} chapters" if recorder.num_chapters > 1 else ""
            note(f"Wrote {destination.path}: {recorder.seconds:.1f} s of speech{chapters}, seed {self.options.seed}.")

    def _report_segments(self, timeline: Timeline, recorder: Recorder) -> None:
        """Write the report, name each segment that is in doubt, and exit with `IN_DOUBT` if there is one."""
        segments = locate_segments(timeline, recorder)
        if self._report:
            write_report(self._report, segments, retake_commands(segments) if self.project.work else None)
        for segment in segments:
            note_doubt(segment)
        if timeline.doubts:
            remedy = "--retake" if self.project.work else "another --seed, or --work-dir and then --retake"
            note(f"{len(timeline.doubts)} of {len(segments)} segments are in doubt. Listen, and try {remedy}.")
            raise typer.Exit(IN_DOUBT)


def _as_flag(name: str, value: object) -> list[str]:
    """Return a remembered setting as its flag's words. A lexicon is only counted, and the demo model gives none."""
    if name == "speakers" and isinstance(value, dict):
        return [word for label, voice in value.items() for word in ("--speaker", f"{label}={voice}")]
    if isinstance(value, bool):
        return [flag_name(name if value else f"no_{name}")]
    if isinstance(value, dict):
        return [flag_name(name), f"({len(value)} kept entries)"]
    if (name, value) == ("model", "demo"):
        return []
    return [flag_name(name), f"{value:g}" if isinstance(value, float) else str(value)]
