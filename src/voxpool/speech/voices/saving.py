"""Saving a voice, so that no recording is lost by accident and no limit is passed."""

from __future__ import annotations

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError, VoiceExistsError, VoiceLimitError
from voxpool.messages.hearing import HEARING_RATE
from voxpool.messages.sequence import OWNER, Caller, Priority
from voxpool.speech.options import choose_seed, clean_instructions
from voxpool.speech.recognizer import Recognizer
from voxpool.speech.voices.adapters import describe_adapter
from voxpool.speech.voices.clips import AudioFile, cut_for_transcribing, decode_stored, plan_clip, voice_from_clip
from voxpool.speech.voices.conditioning import check_follows_instructions, check_has_transcript
from voxpool.speech.voices.design import design_voice
from voxpool.speech.voices.store import Voice, VoiceStore, check_name
from voxpool.system.files import lock_folder
from voxpool.system.names import fold_name
from voxpool.text.characters import is_speakable

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

Outcome = Literal["saved", "replaced", "unchanged"]


@dataclass(frozen=True, kw_only=True)
class NewVoice:
    """A voice to save. It is made from a clip, a description, an adapter, or a clip and an adapter."""

    name: str
    audio: AudioFile | None = None
    transcript: str | None = None
    description: str | None = None
    seed: int | None = None  # For a description.
    replace: bool = False  # Destroy another voice of that name.
    transcribe: bool = False  # Let Whisper write the transcript, if none is given.
    denoise: bool = False
    adapter: AdapterFiles | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.description and (self.audio is not None or self.adapter):
            raise InvalidRequestError("A voice is made from either audio or a description: give one of them.")
        if self.audio is None and not (self.description or self.adapter):
            raise InvalidRequestError("A voice is made from either audio or a description, or from an adapter.")
        if self.audio is None and (self.transcript or self.transcribe or self.denoise):
            raise InvalidRequestError("A transcript goes with audio, and so do transcribe and denoise.")


@dataclass(frozen=True)
class SavedVoice:
    """What became of a `NewVoice`."""

    name: str
    outcome: Outcome
    transcript: str | None
    note: str | None  # For the user: which stretch of a long clip is used.


async def add_voice(new: NewVoice, store: VoiceStore, config: EngineConfig) -> SavedVoice:
    """Save a voice without loading the model. Only a description needs that, and goes through `Engine.add_voice`."""
    device = config.devices[0]
    recognizer = Recognizer(config.verify_model, None if device in ("auto", "all") else device)
    try:
        return await VoiceSaver(new, store, config, recognizer).save()
    finally:
        await recognizer.stop()


@dataclass(frozen=True)
class VoiceSaver:
    """Makes one new voice, and writes it."""

    new: NewVoice
    store: VoiceStore
    config: EngineConfig
    recognizer: Recognizer
    engine: Engine | None = None
    caller: Caller = OWNER
    priority: Priority = "live"
    max_voices: int | None = None

    async def save(self) -> SavedVoice:
        """Save the voice, unless the same one is there already.

        Another voice of that name is refused without `replace`, and a new name is refused at `max_voices`.
        """
        name = check_name(self.new.name)
        voice = await asyncio.to_thread(self._read)
        # A refusal should come before any costly work. The answer counts only when it is given again under the lock.
        outcome = await asyncio.to_thread(self._decide, name, voice)
        if outcome != "unchanged":
            complete = await self._complete(voice)
            outcome = await asyncio.to_thread(self._write, name, voice, complete)
        return await asyncio.to_thread(self._report, name, outcome)

    def _read(self) -> Voice:
        """Check what was given, and return it as a voice. Its transcript or its recording may be yet to be made."""
        new = self.new
        voice = Voice(b"")
        if new.audio is not None:
            voice = dataclasses.replace(voice_from_clip(new.audio, new.transcript, self.config), denoise=new.denoise)
        elif new.description:
            description = clean_instructions(new.description, "description")
            if not description:
                raise InvalidRequestError("The description is empty.")
            is_seeded = new.seed is not None and choose_seed(new.seed) == new.seed
            voice = Voice(b"", description=description, seed=choose_seed(new.seed) if is_seeded else None)
        return dataclasses.replace(voice, adapter=describe_adapter(new.adapter)) if new.adapter else voice

    async def _complete(self, voice: Voice) -> Voice:
        """Make what the voice still lacks: the recording of a description, or a transcript.

        With an engine, a clip is refused if it still has no transcript and the model needs one.
        """
        if voice.description:
            return await self._design(voice.description, choose_seed(voice.seed))
        if self.new.transcribe and not voice.transcript:
            voice, samples = await asyncio.to_thread(cut_for_transcribing, voice)
            hearing = await self.recognizer.hear(samples, HEARING_RATE, None)
            if not is_speakable(hearing.text):
                raise InvalidRequestError("No words were heard in the audio, so it holds no voice.")
            voice = dataclasses.replace(voice, transcript=hearing.text)
        if self.engine:
            check_has_transcript(self.engine.model, voice)
        return voice

    async def _design(self, description: str, seed: int) -> Voice:
        """Have the model make a voice from a description."""
        engine = self.engine
        if engine is None:
            raise InvalidRequestError("A voice from a description needs the model.")
        check_follows_instructions(engine.model, "description")
        with engine.backend.admit(self.priority, self.caller.number) as admission:
            admission.start()
            designed = await design_voice(engine, description, seed, self.caller.number, self.priority)
        if not designed.is_good:
            raise InvalidRequestError(
                "The model could not speak well from this description: every take was too short or too long. "
                "Try other words, or another seed."
            )
        return designed.voice

    def _write(self, name: str, given: Voice, complete: Voice) -> Outcome:
        """Decide again and write, while no other thread or process can save a voice in this folder."""
        self.store.make_folder()
        with lock_folder(self.store.folder, wait=True):
            outcome = self._decide(name, given)
            if outcome != "unchanged":
                self.store.save(name, complete, adapter_weights=self.new.adapter.weights if self.new.adapter else b"")
        return outcome

    def _decide(self, name: str, voice: Voice) -> Outcome:
        """Return what saving a voice would do now, or refuse it."""
        names = self.store.names()
        if name in names:
            if self._is_saved(name, voice):
                return "unchanged"
            if self.new.replace:
                return "replaced"
            raise VoiceExistsError(
                f"Another voice is saved as {name!r}. Choose another name, or replace it (replace, or --replace)."
            )
        for other in names:
            if fold_name(other) == fold_name(name):
                raise VoiceExistsError(
                    f"A voice is saved as {other!r}, which Windows and macOS cannot tell from {name!r}. "
                    "Use that spelling to replace it, or choose another name."
                )
        if self.max_voices is not None and len(names) >= self.max_voices:
            raise VoiceLimitError(f"This key is at its limit of {self.max_voices} voices (max_voices). Remove one.")
        return "saved"

    def _is_saved(self, name: str, voice: Voice) -> bool:
        """True if the voice of this name was made from the same things.

        With `replace`, a description without a seed and a clip to transcribe count as different, so they are made anew.
        """
        try:
            saved = self.store.load(name)
        except InvalidRequestError:
            return False
        if voice.description:
            # Without a seed, replacing a description asks for a new voice, and merely saving it again does not.
            is_same_take = not self.new.replace if voice.seed is None else saved.seed == voice.seed
            is_older_take = saved.seed is None and not self.new.replace
            return saved.description == voice.description and (is_same_take or is_older_take)
        if self.new.transcribe and not voice.transcript:
            if self.new.replace or not saved.transcript:
                return False
            voice = dataclasses.replace(voice, transcript=saved.transcript, stretch=saved.stretch)
        return saved == voice

    def _report(self, name: str, outcome: Outcome) -> SavedVoice:
        """Describe the voice as it is now saved."""
        voice = self.store.load(name)
        note = None
        if voice.audio:
            takes_reference = self.engine is None or self.engine.model.is_v2
            note = plan_clip(voice, decode_stored(voice.audio), takes_reference=takes_reference).note
        return SavedVoice(name, outcome, voice.transcript, note)
