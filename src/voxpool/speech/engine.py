"""One model from start to stop. The Python classes, the commands and the server all speak through it."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from async_lru import alru_cache
from msgspec.structs import replace

from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import fingerprint, local_folder
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError, NothingToSpeakError, WorkerDiedError
from voxpool.messages.counters import Admission
from voxpool.messages.sequence import (
    MIN_PATCHES,
    OWNER,
    Caller,
    Conditioning,
    Priority,
    SamplingParams,
    SequenceRequest,
)
from voxpool.pool.backend import Backend
from voxpool.pool.local import LocalPool
from voxpool.pool.stream import AdapterHandle
from voxpool.speech.cast import Cast
from voxpool.speech.delivery import Delivery, deliver_silence
from voxpool.speech.events import Events
from voxpool.speech.options import SpeechOptions
from voxpool.speech.planner import LookAhead, Planner
from voxpool.speech.recognizer import Recognizer
from voxpool.speech.request import SpeechRequest
from voxpool.speech.timing.heads import Alignment, find_alignment
from voxpool.speech.voices import NewVoice, Role, SavedVoice, VoiceChoice, VoiceLibrary, make_room_for_adapters
from voxpool.speech.voices.adapters import is_private
from voxpool.speech.voices.conditioning import check_follows_instructions
from voxpool.speech.voices.saving import VoiceSaver
from voxpool.text.characters import join_texts
from voxpool.text.language import checked_language
from voxpool.text.lexicon import Lexicon
from voxpool.text.normalize.normalizer import Normalizer
from voxpool.text.options import TextOptions
from voxpool.text.script import Script, read_script
from voxpool.text.tokenizer import Tokenizer

_MAX_CHARACTERS_PER_TOKEN = 32
_MIN_SECONDS_PER_CHARACTER = 0.05  # The pace of fast English.


def check_same_process(owner: int) -> None:
    """Refuse to use an engine in a process that was forked from the one that made it."""
    if os.getpid() != owner:
        raise WorkerDiedError("The engine was made before a fork, and works only in that process. Make it afterwards.")


class Engine:
    """A model with its workers, voices and adapters. It is made and used inside one running event loop.

    It starts at once. Its asynchronous methods wait until it is ready, and the attributes below are set by then.
    """

    backend: Backend
    folder: Path
    model: ModelConfig
    tokenizer: Tokenizer
    num_workers: int
    recognizer: Recognizer

    def __init__(self, config: EngineConfig, backend: Backend | None = None, lexicon: Lexicon | None = None) -> None:
        """Without a `backend` it starts workers of its own. `lexicon` lies under the lexicon of every request."""
        self.config = config
        self.voices = VoiceLibrary(self)
        self.normalizer = Normalizer()
        weakref.finalize(self, self.normalizer.close)
        self.look_ahead = LookAhead()
        # Hundreds of takes can start or end at once. With a thread for each, the allocator would keep all their
        # buffers. Restoring has its own threads, so that the take that is due waits behind none that are being kept.
        self.keeping_threads = ThreadPoolExecutor(3, "voxpool-keep")
        self.restoring_threads = ThreadPoolExecutor(2, "voxpool-restore")
        self.is_ready = False  # True once it has started.
        self._alignment = alru_cache(1, key=lambda _: None)(find_alignment)
        self._language = checked_language(config.language)
        self._lexicon = lexicon
        self._pid = os.getpid()
        source = backend or local_folder(config.model) or os.fspath(config.model)
        self._starting = asyncio.get_running_loop().create_task(self._start(source))

    async def _start(self, source: Backend | Path | str) -> None:
        """Start workers for a model's folder or hub id, unless a backend is given, and wait until they are ready.

        The workers get room for the saved voices' adapters, which changes `config`. A failed start stops the backend.
        """
        if isinstance(source, Backend):
            self.backend = source
        else:
            self.config = await asyncio.to_thread(make_room_for_adapters, self.config)
            self.backend = await LocalPool.start(source, self.config)
        try:
            self.folder, self.model = await self.backend.wait_for_model()
            self.tokenizer = await asyncio.to_thread(Tokenizer, self.folder, self.model.lm_config.vocab_size)
            await self.backend.wait_for_ready()
        except BaseException:
            await self.backend.stop()
            raise
        workers = self.backend.stats()
        self.num_workers = len(workers)
        self.recognizer = Recognizer(self.config.verify_model, workers[0]["device"])
        weakref.finalize(self, self.recognizer.close)
        self.is_ready = True

    async def __aenter__(self) -> "Engine":
        try:
            await self.wait_for_ready()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def wait_for_ready(self) -> None:
        """Wait until the engine can speak, or raise the reason why it cannot."""
        check_same_process(self._pid)
        if self._starting.get_loop() is not asyncio.get_running_loop():
            raise WorkerDiedError(
                "The engine belongs to the event loop that made it, and this is another, as after a second "
                "asyncio.run. Make it in this loop, or use voxpool.SyncVoxCPM, which any thread may call."
            )
        if not self._starting.done():
            await asyncio.wait([self._starting])
        if self._starting.cancelled():
            raise WorkerDiedError("The engine was stopped.")
        self._starting.result()
        await self.backend.wait_for_ready()

    def cancel(self) -> None:
        """Give up starting, or begin to end the workers, without waiting for them to go."""
        self._starting.cancel()
        if self.is_ready:
            self.backend.cancel()

    async def stop(self) -> None:
        """End all streams and workers. Calling it again does nothing."""
        self._starting.cancel()
        self.normalizer.close()
        await asyncio.gather(self._starting, return_exceptions=True)
        if self.is_ready:
            await self.recognizer.stop()
        if hasattr(self, "backend"):
            await self.backend.stop()

    def workers(self) -> list[dict[str, Any]]:
        """Return each worker's state and load. It answers at once, also while they start."""
        return self.backend.stats() if hasattr(self, "backend") else []

    def model_info(self) -> dict[str, Any]:
        """Return the rates and shapes of the model, as `get_model_info` and `/info` give them."""
        return {
            "sample_rate": self.model.sample_rate,
            "encoder_sample_rate": self.model.encoder_sample_rate,
            "output_sample_rate": self.model.sample_rate,
            "channels": 1,
            "feat_dim": self.model.feat_dim,
            "patch_size": self.model.patch_size,
            "model_path": str(self.folder),
        }

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the model's files. The first use reads them, and so blocks."""
        return fingerprint(self.folder)

    @contextlib.asynccontextmanager
    async def synthesize(self, request: SpeechRequest, caller: Caller = OWNER) -> AsyncIterator[Events]:
        """Admit a request, prepare its text and voices, and give its events. Leaving the block cancels what is left.

        With `allow_silence`, a text that is not blank and has nothing to speak gives a moment of silence.
        """
        await self.wait_for_ready()
        with self.backend.admit(request.priority, caller.number) as admission:
            try:
                events = await self._prepare(request, caller, admission)
            except NothingToSpeakError:
                is_empty = isinstance(request.text, str) and not request.text.strip()
                if is_empty or not request.allow_silence:
                    raise
                # Silence needs no voice, so the voice is only checked, and is neither made nor loaded.
                await self.check_voices(request.voice, request.options, caller)
                events = deliver_silence(self.model.sample_rate)
            async with contextlib.aclosing(events):
                yield events

    async def _prepare(self, request: SpeechRequest, caller: Caller, admission: Admission) -> Events:
        """Read the text, find the adapter and the voices, and plan the speech. The model starts on the first read."""
        options = request.options
        if options.instructions:
            check_follows_instructions(self.model, "instructions")
        adapter = self._named_adapter(options.lora_name)
        script = await read_script(request.text, self._text_options(request))
        _check_duration(script, request)
        if options.verify:
            self.recognizer.start()
        alignment = await self.alignment() if options.timestamps else None
        cast = Cast(self, request, caller, options.instructions or script.instructions)
        await cast.load(script.speakers)
        segments = script.segments(cast.segment_seconds(), self.normalizer)
        planner = Planner(self, request, segments, cast, admission, adapter, alignment)
        return Delivery(self.model, request, planner, cast.given.conditioning, alignment).events()

    def _named_adapter(self, name: str | None) -> AdapterHandle | None:
        """Look up the adapter that a request names. A voice's own adapter is reached only through that voice."""
        if name is None:
            return None
        if is_private(name):
            raise InvalidRequestError(f"LoRA {name!r} is not registered.")
        return self.backend.adapter(name)

    def _text_options(self, request: SpeechRequest) -> TextOptions:
        """Decide how the request's text is read, with the engine's language and lexicon as the defaults."""
        options = request.options
        lexicon = self._lexicon
        for upper in (request.lexicon, Lexicon(options.lexicon) if options.lexicon else None):
            if upper:
                lexicon = upper.over(lexicon) if lexicon else upper
        takes_bracket_style = request.bracket_style and self.model.is_v2 and not request.is_verbatim
        return TextOptions(
            normalize=options.normalize,
            split=options.split,
            language=options.language or self._language,
            lexicon=lexicon,
            labels=tuple(options.speakers),
            bracket_style=takes_bracket_style and not options.instructions,
            context=request.context,
            steady=request.takes is not None,
        )

    async def check_voices(self, voice: VoiceChoice, options: SpeechOptions, caller: Caller = OWNER) -> VoiceChoice:
        """Refuse an unknown voice or adapter, or a bad clip, before any text has come.

        It returns the voice in a form that is small enough to keep for later requests: a name as it is, without loading
        it, and a clip encoded.
        """
        await self.wait_for_ready()
        self._named_adapter(options.lora_name)
        for name in options.speakers.values():
            await self.voices.check(name, caller)
        if isinstance(voice, str):
            await self.voices.check(voice, caller)
            return voice
        loaded = await self.voices.load(voice, caller)
        return loaded if loaded.is_clip else loaded.conditioning

    async def alignment(self) -> Alignment:
        """Return the attention heads that follow the text. The first call may have the model speak to find them."""
        return await self._alignment(self)

    async def encode_latents(self, audio: bytes, role: Role, caller: Caller = OWNER) -> bytes:
        """Encode an audio file exactly as the official code does."""
        await self.wait_for_ready()
        return await self.voices.encode_exactly(audio, role, caller)

    async def add_voice(
        self, new: NewVoice, caller: Caller = OWNER, *, priority: Priority = "live", max_voices: int | None = None
    ) -> SavedVoice:
        """Save a voice among the caller's own, of which it may have `max_voices`. See `VoiceSaver.save`."""
        await self.wait_for_ready()
        store = self.voices.stores(caller)[0]
        old_adapter = await self.voices.adapter_of(store, new.name)
        saved = await VoiceSaver(new, store, self.config, self.recognizer, self, caller, priority, max_voices).save()
        if saved.outcome == "replaced":
            await self.voices.unload_adapter(old_adapter)
        return saved

    def adapter_names(self) -> list[str]:
        """Return the names of the registered adapters, without those that belong to voices."""
        return [name for name in self.backend.adapter_versions() if not is_private(name)]

    def sequence(
        self, text: str, voice: Conditioning, sampling: SamplingParams, max_patches: int, noise_key: int
    ) -> SequenceRequest:
        """Build the sequence that says `text` in `voice`, or refuse a text that leaves no room for speech.

        Its length limit is `max_patches`, or the positions that are left if those are fewer.
        """
        limit = self.backend.max_positions
        if len(voice.prompt_text) + len(text) > _MAX_CHARACTERS_PER_TOKEN * limit:
            raise InvalidRequestError(f"The text is too long for one sequence: max_model_len is {limit} positions.")
        if voice.prompt_text:
            text = voice.prompt_text + text if voice.verbatim else join_texts(voice.prompt_text, text)
        sequence = SequenceRequest(self.tokenizer.encode(text), 0, noise_key, sampling, voice.reference, voice.prompt)
        room = limit - sequence.num_positions(self.model.patch_bytes)
        if room < min(max_patches, MIN_PATCHES):
            raise InvalidRequestError(
                f"The text and the voice take {limit - room} positions, which leaves no room for speech: "
                f"max_model_len is {limit}."
            )
        return replace(sequence, max_patches=min(max_patches, room))


def _check_duration(script: Script, request: SpeechRequest) -> None:
    """Refuse a text that is sure to pass the request's limits on pauses or on speech."""
    if script.pause_seconds > request.max_pause_seconds:
        raise InvalidRequestError(
            f"The pauses last {script.pause_seconds:g} s, over the limit of {request.max_pause_seconds:g} s "
            "(max_pause_seconds)."
        )
    least_seconds = script.pause_seconds + script.num_characters * _MIN_SECONDS_PER_CHARACTER / request.options.speed
    if least_seconds > request.max_speech_seconds:
        raise InvalidRequestError(
            f"The speech would last over the limit of {request.max_speech_seconds:g} s (max_speech_seconds)."
        )
