"""The engine for programs that use asyncio."""

import asyncio
import contextlib
import os
import uuid
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from voxpool.api import projects
from voxpool.api.projects import Retakes, forgetting_given
from voxpool.api.stream import AsyncSpeech, SpeechDetails
from voxpool.config import Devices, EngineConfig
from voxpool.errors import InvalidRequestError, UnknownPromptError
from voxpool.messages.sequence import Conditioning, Priority
from voxpool.projects.adapter import AdapterSource
from voxpool.projects.batch.manifest import Entry
from voxpool.projects.project import Project
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import AudioFile, NewVoice, Role, Voice, VoiceChoice, conditioning_from_latents
from voxpool.text.book import Book
from voxpool.text.streaming import Text


class AsyncVoxCPM:
    """A model to speak with, made and used inside one running event loop. Its methods wait until it is ready."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "demo",
        *,
        devices: Devices = None,
        voices_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self._engine = Engine(EngineConfig.checked(model=model, devices=devices, voices_dir=voices_dir, **settings))
        self._prompts: dict[str, Conditioning] = {}
        self._adapters: dict[str, AdapterSource] = {}
        self._streams: weakref.WeakSet[AsyncSpeech] = weakref.WeakSet()  # Those that have been read from.
        # A notebook's cell that is run again drops its old engine, whose workers would keep the GPU's memory.
        weakref.finalize(self, _cancel_soon, asyncio.get_running_loop(), self._engine).atexit = False

    def __enter__(self) -> NoReturn:
        self._engine.cancel()
        raise TypeError(
            "Inside a running event loop, as in a notebook, from_pretrained returns an AsyncVoxCPM. "
            "Use `async with`, or construct voxpool.SyncVoxCPM(model) in its place."
        )

    def __exit__(self, *_: object) -> None:
        """Without this, `with` would not get as far as `__enter__`."""

    async def __aenter__(self) -> "AsyncVoxCPM":
        await self._engine.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def wait_for_ready(self) -> None:
        """Wait until the workers can speak, or raise the reason why they cannot."""
        await self._engine.wait_for_ready()

    async def stop(self) -> None:
        """End all streams and workers. Calling it again does nothing."""
        await self._engine.stop()
        # A stream that waits for more of its text would not notice that the workers have gone.
        await asyncio.gather(*(stream._cut_off() for stream in self._streams))

    async def stats(self) -> dict[str, Any]:
        """Return each worker's state and load. It answers at once, also while they start."""
        return {"workers": self._engine.workers()}

    async def get_model_info(self) -> dict[str, Any]:
        """Return the model's sample rates, the shape of its latents, and its folder."""
        await self._engine.wait_for_ready()
        return self._engine.model_info()

    async def encode_latents(self, wav: bytes, wav_format: str | None = None, *, role: Role = "prompt") -> bytes:
        """Return float32 `[frames, feat_dim]` for an audio file's bytes. Their content decides, not `wav_format`."""
        return await self._engine.encode_latents(wav, role)

    async def add_prompt(self, wav: bytes, wav_format: str | None, prompt_text: str) -> str:
        """Keep a clip and its transcript in memory, and return their `prompt_id`."""
        latents = await self.encode_latents(wav)
        prompt_id = uuid.uuid4().hex
        self._prompts[prompt_id] = conditioning_from_latents(latents, prompt_text, None)
        return prompt_id

    async def remove_prompt(self, prompt_id: str) -> None:
        """Forget a prompt that `add_prompt` kept. An unknown id raises an `UnknownPromptError`."""
        self._prompt(prompt_id)
        del self._prompts[prompt_id]

    async def add_voice(
        self,
        name: str,
        audio: AudioFile | None = None,
        *,
        transcript: str | None = None,
        description: str | None = None,
        seed: int | None = None,
        replace: bool = False,
        transcribe: bool = False,
        denoise: bool = False,
        lora_name: str | None = None,
    ) -> dict[str, str]:
        """Save a voice from a clip's bytes or path, from a description, or with a copy of a registered adapter.

        Another voice of that name is destroyed only with `replace`. The result has the voice's `name`, its `transcript`
        if Whisper wrote one, and a `note` if only a stretch of a long clip is used.
        """
        if lora_name is not None and lora_name not in self._adapters:
            raise InvalidRequestError(f"No adapter is registered as {lora_name!r}. Call register_lora first.")
        new = NewVoice(
            name=name,
            audio=audio,
            transcript=transcript,
            description=description,
            seed=seed,
            replace=replace,
            transcribe=transcribe,
            denoise=denoise,
            adapter=None if lora_name is None else self._adapters[lora_name].files,
        )
        saved = await self._engine.add_voice(new)
        result = {"name": saved.name, "transcript": saved.transcript if transcribe else None, "note": saved.note}
        return {key: value for key, value in result.items() if value}

    async def list_voices(self) -> list[dict[str, Any]]:
        """Return each saved voice's `name`, `transcript` and `description`, and `error` if its file cannot be read."""
        return await asyncio.to_thread(self._engine.voices.store.describe)

    async def remove_voice(self, name: str) -> dict[str, str]:
        """Delete a saved voice. Requests that are using it finish with it."""
        await self._engine.voices.remove(name)
        return {"name": name}

    async def register_lora(
        self, name: str, path: str | os.PathLike[str], alpha: float | None = None
    ) -> dict[str, str]:
        """Load a LoRA adapter under a name. One that has no lora_config.json needs the `alpha` of its training."""
        await self._engine.wait_for_ready()
        source = await asyncio.to_thread(AdapterSource.read, Path(path), alpha)
        await self._engine.backend.add_adapter(name, source.files)
        self._adapters[name] = source
        return {"name": name}

    async def unregister_lora(self, name: str) -> dict[str, str]:
        """Remove an adapter. Requests that are using it finish with it."""
        await self._engine.wait_for_ready()
        await self._engine.backend.remove_adapter(name)
        self._adapters.pop(name, None)
        return {"name": name}

    async def list_loras(self) -> list[dict[str, str]]:
        """Return the `name` of each registered adapter."""
        await self._engine.wait_for_ready()
        return [{"name": name} for name in self._engine.adapter_names()]

    @forgetting_given
    def generate(
        self,
        target_text: Text | Book,
        prompt_latents: bytes | None = None,
        prompt_text: str = "",
        prompt_id: str | None = None,
        max_generate_length: int | None = None,
        temperature: float = 1.0,
        cfg_value: float = 2.0,
        ref_audio_latents: bytes | None = None,
        lora_name: str | None = None,
        seed: int | None = None,
        *,
        voice: str | Voice | None = None,
        speakers: Mapping[str, str] | None = None,
        instructions: str | None = None,
        speed: float = 1.0,
        normalize: bool = True,
        split: bool = True,
        max_retries: int = 2,
        buffered: bool = False,
        priority: Priority = "live",
        timestamps: bool = False,
        language: str | None = None,
        lexicon: Mapping[str, str] | None = None,
        verify: bool = False,
        work_dir: str | os.PathLike[str] | None = None,
        retake: Retakes = (),
        forget: Iterable[str] = (),
    ) -> AsyncSpeech:
        """Speak `target_text`, as a stream of float32 chunks at the model's sample rate.

        The text is a string of any length, an iterable of pieces that are still being written, or a `Book`. It is
        spoken in segments that share one voice; `split=False` makes it one sequence, as it stands. A segment that goes
        wrong is spoken again if none of it has been delivered. `buffered` delivers only whole segments, so that every
        one can be, and `verify` also listens to each. `timestamps` fills the stream's `words`.

        Work starts with the first read, which is also what refuses most bad arguments.

        `language` is a code such as "de", which is otherwise detected. `lexicon` maps words to how they are said.

        `work_dir` keeps each segment and the arguments, so that a later call speaks only what has changed. `retake` has
        the words of segments to speak afresh, and `forget` the names of arguments that go back to their defaults.
        """
        given = {name: value for name, value in locals().items() if name in SpeechOptions.model_fields}
        project = Project(work_dir, projects.as_retakes(retake), forget)
        book = target_text if isinstance(target_text, Book) else None
        given["seed"] = project.recall_seed(seed)

        def build_request() -> SpeechRequest:
            latents = self._latents(prompt_latents, prompt_text, prompt_id, ref_audio_latents)
            if latents and voice is not None:
                raise InvalidRequestError("Give either voice, or a prompt or reference, not both.")
            chosen: VoiceChoice | None = project.recall_voice(latents if voice is None else voice)
            return SpeechRequest(
                text=target_text,
                options=projects.recall_options(project, self._engine, self._adapters, given),
                voice=Conditioning() if chosen is None else chosen,
                bracket_style=isinstance(target_text, str),
                buffered=bool(buffered) or book is not None,
            )

        return AsyncSpeech(self._engine, project, given["seed"], build_request, book, self._streams)

    async def batch(
        self,
        /,
        jobs: str | os.PathLike[str] | Iterable[Mapping[str, Any] | str],
        folder: str | os.PathLike[str],
        *,
        encoding: str | None = None,
        lexicon: Mapping[str, str] | None = None,
        **defaults: Any,
    ) -> list[Entry]:
        """Speak each row of a jobs file, or each of some mappings or texts, into a folder, as `voxpool batch` does.

        `defaults` are the columns of a row that lacks them, such as `voice` and `format`. It returns each row's entry
        in the manifest. A bad row stops no other, and has its reason in the entry's `error`. Rows that an earlier
        run finished are not spoken again, and the files of rows that are gone or now fail are set aside.
        """
        output = Path(os.path.expanduser(folder))
        return await projects.run_batch(self._engine, self._adapters, jobs, output, encoding, lexicon, defaults)

    async def dub(
        self,
        /,
        subtitles: str | os.PathLike[str],
        path: str | os.PathLike[str],
        *,
        voice: str | None = None,
        speakers: Mapping[str, str] | None = None,
        max_speed: float | None = None,
        video: str | os.PathLike[str] | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        retake: Retakes = (),
        forget: Iterable[str] = (),
        **options: Any,
    ) -> SpeechDetails:
        """Speak a subtitle file into one track in which each sentence starts at its time, as `voxpool dub` does.

        `max_speed` is 1.2 unless it is given. `options` are those of `generate` and `save`, and the file's `encoding`.
        The result has the `segments`, `doubts` and `words` of the track.
        """
        project = Project(work_dir, projects.as_retakes(retake), forget)
        given = {"speakers": speakers, "max_speed": max_speed, "video": video and os.path.expanduser(video), **options}
        return await projects.run_dub(
            self._engine,
            self._adapters,
            project,
            Path(os.path.expanduser(subtitles)),
            os.path.expanduser(path),
            voice,
            given,
        )

    def _prompt(self, prompt_id: str) -> Conditioning:
        """Return a prompt that `add_prompt` kept, or raise an `UnknownPromptError`."""
        if prompt_id not in self._prompts:
            raise UnknownPromptError(f"Prompt with id {prompt_id!r} not found.")
        return self._prompts[prompt_id]

    def _latents(
        self, prompt: bytes | None, transcript: str, prompt_id: str | None, reference: bytes | None
    ) -> Conditioning:
        """Return the voice that the arguments of `generate` give as latents. It is empty if they give none."""
        if prompt_id is None:
            return conditioning_from_latents(prompt, transcript, reference)
        if prompt is not None or transcript:
            raise InvalidRequestError("Give either prompt_id, or prompt_latents with prompt_text.")
        kept = self._prompt(prompt_id)
        return conditioning_from_latents(kept.prompt, kept.prompt_text, reference)


def _cancel_soon(loop: asyncio.AbstractEventLoop, engine: Engine) -> None:
    """Have an engine end its workers, from any thread. If its loop has closed, they have ended already."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(engine.cancel)
