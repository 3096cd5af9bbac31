"""One run of a book or a dub: the settings that it is given, over those that its work folder remembers."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel

from voxpool.config import EngineConfig, suggest_spelling
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.projects.settings import (
    AdapterSettings,
    BookSettings,
    DubSettings,
    Model,
    OutputSettings,
    SubtitleSettings,
    checked,
)
from voxpool.projects.work.folder import WorkFolder
from voxpool.projects.work.remembered import Remembered
from voxpool.projects.work.segments import ChosenTake, Retake
from voxpool.projects.work.takes import Takes
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions, choose_seed
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import Voice, VoiceChoice, VoiceStore
from voxpool.system.files import make_folder, write_file
from voxpool.text.book import Book
from voxpool.text.lexicon_file import read_lexicon
from voxpool.text.parse.labels import speaker_key
from voxpool.text.segment import TextSegment

logger = logging.getLogger("voxpool.projects")

# The engine's other settings suit a machine, and do not shape the speech.
_ENGINE_SETTINGS = set(
    "model revision inference_timesteps flow quantization max_model_len language verify_model".split()
)
_SPEECH_SETTINGS = SpeechOptions.model_fields.keys() - {"priority", "timestamps", "lora_name"}
_OTHER_MODELS: list[type[BaseModel]] = [OutputSettings, BookSettings, DubSettings, SubtitleSettings, AdapterSettings]
_REMEMBERED = _ENGINE_SETTINGS.union(
    _SPEECH_SETTINGS, {"voice", "reference"}, *(model.model_fields for model in _OTHER_MODELS)
)
_CLIP = "voices/clip.voice"
_LATENTS = "voices/latents"


class Project:
    """Decides a run's settings, and keeps its takes. Without a work folder it changes no setting and keeps nothing.

    Nothing is written before `running`.
    """

    def __init__(
        self,
        work_dir: str | os.PathLike[str] | None = None,
        retakes: Iterable[Retake] = (),
        forget: Iterable[str] = (),
    ) -> None:
        """`forget` names remembered settings that go back to their defaults."""
        self.work = None if work_dir is None else WorkFolder(Path(work_dir).expanduser())
        self.recalled: dict[str, Any] = {}  # The remembered settings that this run uses.
        self.retakes: list[ChosenTake] = []
        self.adapter: str | None = None  # A digest of the run's adapter.
        self._remembered = self.work.state.remembered if self.work else Remembered()
        self._forgotten: list[str] = []
        self._output: Path | None = None
        self._is_output_new = False  # To the work folder.
        self._new_voice: Voice | Conditioning | None = None
        self.forget(forget)
        for retake in retakes:
            if self.work is None:
                raise InvalidRequestError("A retake needs the work folder (--work-dir) of an earlier run.")
            self.retakes.append(self.work.segments.retake(retake))

    def forget(self, names: Iterable[str]) -> None:
        """Drop remembered settings, named as flags or as arguments. A name that no work folder keeps is refused."""
        settings = [_setting_name(name) for name in ([names] if isinstance(names, str) else names)]
        self._forgotten += settings
        self._remembered.forget(*settings)

    def remembers(self, name: str) -> bool:
        """True if this setting has a stored value: the last run's, or one that this run has recalled or set since."""
        return name in self._remembered.settings

    def recall(self, given: Model, names: Collection[str] | None = None, yielding: Collection[str] = ()) -> Model:
        """Remember the fields that were given, and fill in the others from the last run.

        `names` limits this to some fields. Those in `yielding` were given only as defaults, so the last run's win.
        """
        if self.work is None:
            return given
        fields = {name: getattr(given, name) for name in given.model_fields_set}
        for name in type(given).model_fields if names is None else sorted(names):
            if self.remembers(name) and (name not in fields or name in yielding):
                fields[name] = self._remembered.settings[name]
                self.recalled[name] = fields[name]
            elif name in fields:
                self._remembered.set(name, fields[name])
        return checked(type(given), **fields)

    def recall_engine(self, config: EngineConfig, from_variables: Collection[str]) -> EngineConfig:
        """Recall the model and how it runs. A variable is a default, so it does not change a book that has begun."""
        if "model" in config.model_fields_set.difference(from_variables):
            self._remembered.forget_unless("model", _model_setting(config))
        config = self.recall(config, _ENGINE_SETTINGS, from_variables)
        self._remembered.set("model", _model_setting(config))
        return config

    def remember_engine(self, config: EngineConfig) -> None:
        """Remember how an engine that is already running was started, and warn if the last run's engine differed."""
        is_first_run = not self.remembers("model")
        for name in sorted(_ENGINE_SETTINGS - {"language", "verify_model"}):
            default = EngineConfig.model_fields[name].default
            earlier = self._remembered.settings.pop(name, default)
            value = _model_setting(config) if name == "model" else getattr(config, name)
            if value != default or name == "model":
                self._remembered.set(name, value)
            if value != earlier and not is_first_run:
                logger.warning("The work folder's speech was made with %s=%r, and not %r.", name, earlier, value)

    def use_output(self, output: str) -> None:
        """Name the run's output, which has remembered settings of its own. Call it before they are recalled."""
        self._output = Path(output)
        self._is_output_new = not self._remembered.knows_output(output)
        self._remembered.switch_output(output, is_retake=bool(self.retakes))
        self._remembered.forget(*self._forgotten)

    def recall_audio(self, given: OutputSettings) -> OutputSettings:
        """Recall how the audio is written. A preset and a loudness exclude each other, so the given one wins."""
        if given.preset:
            self._remembered.forget("format", "loudness", "sample_rate", "bitrate")
        if given.loudness is not None:
            self._remembered.forget("preset")
        return self.recall(given)

    def recall_adapter(self, given: AdapterSettings) -> AdapterSettings:
        """Recall the adapter. Another adapter does not inherit the last one's alpha."""
        if given.lora:
            self._remembered.forget_unless("lora", os.path.abspath(given.lora))
        return self.recall(given)

    def recall_seed(self, given: int | None) -> int:
        """Return the seed that was given, or else the last run's, or else a fresh one. `recall_speech` remembers it."""
        return choose_seed(self._remembered.settings.get("seed") if given is None else given)

    def recall_speech(self, given: SpeechOptions, lexicon_file: Path | None = None) -> SpeechOptions:
        """Recall the speech's options, and choose its seed. New speakers join those of the last run.

        The lexicon is read afresh from `lexicon_file`, or if no lexicon is given, from the last run's file.
        """
        earlier = self._remembered.settings
        fields = {name: getattr(given, name) for name in given.model_fields_set}
        if "lexicon" in fields or lexicon_file:
            self._remembered.forget("lexicon")
        elif os.path.isfile(earlier.get("lexicon_file", "")):  # If it has gone, its entries are remembered.
            lexicon_file = Path(earlier["lexicon_file"])
            self.recalled["lexicon"] = str(lexicon_file)
        if lexicon_file:
            fields["lexicon"] = dict(read_lexicon(lexicon_file))
            self._remembered.set("lexicon_file", lexicon_file)
        if given.speakers:
            labels = set(map(speaker_key, given.speakers))
            speakers = earlier.get("speakers", {})
            kept = {label: voice for label, voice in speakers.items() if speaker_key(label) not in labels}
            fields["speakers"] = kept | given.speakers
        fields["seed"] = self.recall_seed(given.seed)
        return self.recall(SpeechOptions.checked(**fields), _SPEECH_SETTINGS)

    def recall_voice(self, given: VoiceChoice | None) -> VoiceChoice | None:
        """Remember and return the voice that was given, or else return the last run's, or None if it had none."""
        if self.work is None:
            return given
        if given is not None and given != Conditioning():
            self._remember_voice(given)
            return given
        earlier = self._remembered.settings
        if "voice" in earlier:
            self.recalled["voice"] = earlier["voice"]
            return str(earlier["voice"])
        if "reference" in earlier:
            copy = self.work.path / earlier["reference"]
            self.recalled["reference"] = str(copy)
            if earlier["reference"] == _CLIP:
                return VoiceStore(copy.parent).load("clip")
            return msgspec.msgpack.decode(copy.read_bytes(), type=Conditioning)
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Lock the work folder for this run, and save its settings and its voice there. A folder in use is refused.

        If the folder is being upgraded, this warns of settings that may be lost, and keeps a copy of the old output.
        """
        if self.work is None:
            yield
            return
        # The run that upgraded the folder may have written another output, and left the book as it was.
        replaces_unknown_output = self._is_output_new and self._output is not None and self._output.exists()
        may_lack_settings = self.work.is_upgrading or (self.work.state.was_version_1 and replaces_unknown_output)
        with self.work.running():
            self._save_voice(self.work.path)
            if may_lack_settings:
                logger.warning(
                    "An older voxpool made %s, and recorded only its seed and voices. If the book had a --speed, "
                    "--loudness or --sample-rate that this run lacks, give that once more, and it is remembered.",
                    self.work.path,
                )
                if self._output:
                    self.work.keep_older_output(self._output)
            elif self.recalled:
                logger.info("From %s: %s.", self.work.path, ", ".join(self.recalled))
            yield

    async def listing(self, engine: Engine, request: SpeechRequest) -> SpeechRequest:
        """Return a request for the run's whole text, changed so that the work folder lists and keeps its segments."""

        def list_segment(segment: TextSegment) -> int:
            chapter = request.text.chapter_title(segment.chapter) if isinstance(request.text, Book) else ""
            return self.list_segment(segment.written, chapter)

        return await self.keeping(engine, request, list_segment)

    def list_segment(self, text: str, chapter: str = "") -> int:
        """List the run's next segment, and return the number of the take that is wanted of it, from 0."""
        return self.work.segments.add(text, chapter) if self.work else 0

    async def keeping(
        self, engine: Engine, request: SpeechRequest, choose_take: Callable[[TextSegment], int]
    ) -> SpeechRequest:
        """Return the request, changed to be buffered and to keep and find its takes in the work folder, if any."""
        if self.work is None:
            return request
        await engine.wait_for_ready()
        takes = await asyncio.to_thread(Takes, self.work, engine, request.options, self.adapter, choose_take)
        return replace(request, takes=takes, buffered=True)

    def _remember_voice(self, voice: VoiceChoice) -> None:
        """Remember a voice by its name, or else by the copy that `running` will make."""
        self._remembered.forget("voice", "reference")
        if isinstance(voice, str):
            self._remembered.set("voice", voice)
        elif isinstance(voice, Voice | Conditioning):
            self._remembered.set("reference", _CLIP if isinstance(voice, Voice) else _LATENTS)
            self._new_voice = voice

    def _save_voice(self, folder: Path) -> None:
        """Copy a voice that has no name into the work folder."""
        if isinstance(self._new_voice, Voice):
            VoiceStore(folder / "voices").save("clip", self._new_voice)
        elif self._new_voice is not None:
            make_folder(folder / "voices")
            write_file(folder / _LATENTS, msgspec.msgpack.encode(self._new_voice))


def _model_setting(config: EngineConfig) -> str:
    """Return the model as it is remembered: a folder by its whole path."""
    model = os.fspath(config.model)
    return os.path.abspath(model) if model != "demo" and os.path.isdir(model) else model


def _setting_name(flag: str) -> str:
    """Return the name of the setting that a flag or an argument stands for, if a work folder can remember it."""
    name = flag.lstrip("-").replace("-", "_")
    name = {"speaker": "speakers", "lora_name": "lora"}.get(name, name)
    if name not in _REMEMBERED:
        raise InvalidRequestError(f"A work folder remembers no {flag!r}.{suggest_spelling(name, _REMEMBERED)}")
    return name
