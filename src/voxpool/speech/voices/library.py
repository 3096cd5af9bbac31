"""An engine's voices: from whatever a request names or brings, to what the model is conditioned on."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import weakref
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from async_lru import alru_cache

from voxpool.audio import Samples
from voxpool.checkpoint.adapter import AdapterFiles
from voxpool.errors import CheckpointError, ForbiddenError, InvalidRequestError, UnknownVoiceError
from voxpool.messages.sequence import OWNER, Caller, Conditioning
from voxpool.pool.stream import AdapterHandle
from voxpool.speech.judging import pace_of_clip
from voxpool.speech.voices import clips
from voxpool.speech.voices.adapters import private_name
from voxpool.speech.voices.conditioning import (
    Role,
    as_reference,
    check_has_transcript,
    check_latents,
    conditioning_from_latents,
    pad_to_patches,
)
from voxpool.speech.voices.design import BUILTIN_VOICES, design_builtin
from voxpool.speech.voices.store import KEYS_FOLDER, Stamp, StoredAdapter, Voice, VoiceStore, voices_folder
from voxpool.system.machine import count_cores

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

logger = logging.getLogger("voxpool")

_VOICES_IN_MEMORY = 256
_CACHE_VERSION = 1  # Raise it when `_EncodedClip` changes, or the way in which a recording is cut or cleaned.


@dataclass(frozen=True)
class ClipPair:
    """A prompt and a reference whose roles the caller chose. Each is an audio file, or latents."""

    prompt: Voice | bytes | None
    prompt_text: str | None
    reference: Voice | bytes | None


@dataclass(frozen=True)
class LoadedVoice:
    """A voice that is ready to speak."""

    conditioning: Conditioning
    shorter: Conditioning | None = None  # Less of the same voice, for a retake to try.
    is_clip: bool = False  # False for latents, whose roles the caller chose.
    transcript: str = ""  # That of the whole clip, even where the model is not given it.
    pace: float | None = None  # The clip's, if its transcript shows that.
    builtin_name: str | None = None
    stored_adapter: StoredAdapter | None = None
    adapter: AdapterHandle | None = None  # That adapter, loaded.

    @property
    def adapter_hash(self) -> str | None:
        """What identifies the voice's own adapter, if it has one."""
        return self.stored_adapter.hash if self.stored_adapter else None


class _EncodedClip(msgspec.Struct):
    """The fields of a `LoadedVoice` that take work to find. This is what a store caches."""

    conditioning: Conditioning
    shorter: Conditioning | None
    pace: float | None


VoiceChoice = str | Voice | ClipPair | Conditioning | LoadedVoice
"""A saved or built-in voice's name, a clip, or latents. With empty latents the model picks a voice."""


def check_exists(store: VoiceStore, name: str, *others: VoiceStore) -> None:
    """Refuse a name that is neither built in nor saved in one of the stores. This blocks."""
    if name not in BUILTIN_VOICES and not any(each.stamp(name) for each in (store, *others)):
        raise UnknownVoiceError(f"{store.unknown(name, *others)} Built-in ones: {', '.join(BUILTIN_VOICES)}.")


class VoiceLibrary:
    """Loads voices for one engine, and remembers the latest.

    It looks at the folder on every use, so what another process saves or removes counts at once. Callers who ask for a
    voice at the same time share the work. A caller with a name has a folder of its own, and reads the shared one too.
    """

    def __init__(self, engine: Engine) -> None:
        self.store = VoiceStore(voices_folder(engine.config.voices_dir))
        self._engine: Engine = weakref.proxy(engine)  # An engine that is dropped must end at once, with its workers.
        self._own_stores: dict[str, VoiceStore] = {}
        # Threads and workers take clips in order of arrival, so one caller's many clips wait here, and not there.
        clips_at_once = max(2, min(8, count_cores() // 2))
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(clips_at_once))

        # Each of these remembers its results by its first argument.
        remember = alru_cache(_VOICES_IN_MEMORY, key=lambda key, *_: key)
        self._saved = remember(self._load_saved)
        self._builtin = remember(self._load_builtin)
        self._uploaded = remember(self._load_upload)
        self._encoded = remember(self._encode_upload)
        self._adding_adapter = asyncio.Lock()

    def stores(self, caller: Caller) -> list[VoiceStore]:
        """Return the stores that a caller can read. It writes only to the first."""
        if caller.name is None:
            return [self.store]
        if caller.name not in self._own_stores:
            self._own_stores[caller.name] = VoiceStore(self.store.folder / KEYS_FOLDER / caller.name)
        return [self._own_stores[caller.name], self.store]

    def is_saved(self, name: str, caller: Caller) -> bool:
        """True if the caller can use a saved voice of this name."""
        return any(store.stamp(name) for store in self.stores(caller))

    async def check(self, name: str, caller: Caller = OWNER) -> None:
        """Refuse a name that the caller has no voice for, without loading the voice."""
        own, *shared = self.stores(caller)
        await asyncio.to_thread(check_exists, own, name, *shared)

    async def remove(self, name: str, caller: Caller = OWNER) -> None:
        """Delete one of the caller's own voices, and unload its adapter. Requests that are using it finish with it.

        A shared voice is refused, and so is an unknown name.
        """
        own = self.stores(caller)[0]
        stamp = own.stamp(name)
        if not stamp and self.store.stamp(name):
            raise ForbiddenError(f"The voice {name!r} is shared. Removing it needs a key with the scope admin.")
        adapter = await self.adapter_of(own, name)
        await asyncio.to_thread(own.remove, name)
        self._saved.cache_invalidate((own.folder, name, stamp))
        await self.unload_adapter(adapter)

    async def adapter_of(self, store: VoiceStore, name: str) -> StoredAdapter | None:
        """Return the adapter of a saved voice, or None if it has none or cannot be read."""
        try:
            return (await asyncio.to_thread(store.load, name, with_audio=False)).adapter
        except InvalidRequestError:
            return None

    async def unload_adapter(self, adapter: StoredAdapter | None) -> None:
        """Take a voice's adapter off the workers, if it is there. Another voice with the same one loads it again."""
        if adapter and self._engine.is_ready:
            with contextlib.suppress(InvalidRequestError):
                await self._engine.backend.remove_adapter(private_name(adapter))

    async def load(self, choice: VoiceChoice, caller: Caller = OWNER, language: str = "en") -> LoadedVoice:
        """Make a voice ready to speak. `language` is the one that a built-in voice speaks its own sentence in.

        On its first use, a built-in voice is spoken by the model and stored, and a saved voice's adapter is loaded on
        the workers.
        """
        if isinstance(choice, LoadedVoice):
            return choice
        if isinstance(choice, Voice):
            digest = await _hash_audio(choice.audio)
            return await self._uploaded((digest, replace(choice, audio=b"")), choice, caller)
        if isinstance(choice, ClipPair):
            prompt = await self._latents_of(choice.prompt, "prompt", caller)
            reference = await self._latents_of(choice.reference, "reference", caller)
            choice = conditioning_from_latents(prompt, choice.prompt_text, reference)
        if isinstance(choice, Conditioning):
            model = self._engine.model
            check_latents(model, choice)
            return LoadedVoice(choice, shorter=as_reference(model, choice) if model.is_v2 else None)
        return await self._load_named(choice, caller, language)

    async def encode_exactly(self, audio: bytes, role: Role, caller: Caller = OWNER) -> bytes:
        """Return the latents of a whole audio file, as the official code makes them."""
        if role not in ("prompt", "reference"):
            raise InvalidRequestError(f'role must be "prompt" or "reference", not {role!r}.')
        return await self._encoded((await _hash_audio(audio), role), bytes(audio), caller)

    async def _latents_of(self, clip: Voice | bytes | None, role: Role, caller: Caller) -> bytes | None:
        """Return one half of a `ClipPair` as latents."""
        return await self.encode_exactly(clip.audio, role, caller) if isinstance(clip, Voice) else clip

    async def _load_named(self, name: str, caller: Caller, language: str) -> LoadedVoice:
        """Load the caller's own voice of this name, or else the shared one, or else the built-in one."""
        for store in self.stores(caller):
            stamp = store.stamp(name)
            if stamp:
                voice = await self._saved((store.folder, name, stamp), caller)
                if voice.stored_adapter is None:
                    return voice
                return replace(voice, adapter=await self._load_adapter(store, name, voice.stored_adapter))
        if name in BUILTIN_VOICES:
            return await self._builtin((name, language))
        await self.check(name, caller)
        return await self._load_named(name, caller, language)  # It was saved just now.

    async def _load_adapter(self, store: VoiceStore, name: str, adapter: StoredAdapter) -> AdapterHandle:
        """Return a saved voice's adapter, which is loaded on the workers if it is not there yet."""
        backend = self._engine.backend
        known_as = private_name(adapter)
        if known_as in backend.adapter_versions():
            return backend.adapter(known_as)
        async with self._adding_adapter:
            if known_as not in backend.adapter_versions():
                weights = await asyncio.to_thread(store.load_adapter_weights, name)
                files = AdapterFiles(adapter.file_name, weights, adapter.alpha)
                try:
                    await backend.add_adapter(known_as, files, adapter.hash)
                except (CheckpointError, InvalidRequestError) as error:
                    cause = str(error).replace(f"LoRA {known_as!r} cannot be used: ", "")
                    raise InvalidRequestError(
                        f"The adapter of the voice {name!r} cannot be loaded ({cause.rstrip('.')}). If the voice was "
                        "saved after the engine started, start the engine again, and it will make room."
                    ) from None
        return backend.adapter(known_as)

    async def _load_saved(self, version: tuple[Path, str, Stamp], caller: Caller) -> LoadedVoice:
        """Load a saved voice. `version` is its folder, its name and its stamp."""
        folder, name, _ = version
        store = VoiceStore(folder)
        async with self._turns[caller.number]:
            return await self._load_stored(store, await asyncio.to_thread(store.load, name))

    async def _load_builtin(self, key: tuple[str, str]) -> LoadedVoice:
        """Load a built-in voice by its name and language. If none is stored, the model makes it.

        It is stored only if its take was good. A poor one is still used, with a warning.
        """
        name, language = key
        engine = self._engine
        # Each model has its own, or a good model would imitate what a poor one said first.
        store = VoiceStore(self.store.folder / ".builtin" / await asyncio.to_thread(lambda: engine.fingerprint))
        stored_name = name if language == "en" else f"{name}.{language}"
        try:
            voice = await asyncio.to_thread(store.load, stored_name)
        except InvalidRequestError:
            is_damaged = store.stamp(stored_name) is not None
            voice, is_good = await design_builtin(engine, name, language)
            if is_good:
                with contextlib.suppress(OSError):  # Where nothing can be written, it lives in memory.
                    await asyncio.to_thread(store.save, stored_name, voice, replace=is_damaged)
                    voice = await asyncio.to_thread(store.load, stored_name)  # Another server may have been first.
            else:
                logger.warning("The model made no good take for the voice %s. The next start will try again.", name)
        return replace(await self._load_stored(store, voice), builtin_name=name)

    async def _load_stored(self, store: VoiceStore, voice: Voice) -> LoadedVoice:
        """Load a voice from a store's cache, or else from its recording, and cache the result.

        Analysing a recording takes longer than several requests do, and every front end would repeat it.
        """
        if not voice.audio:
            return LoadedVoice(Conditioning(), stored_adapter=voice.adapter)
        key = await asyncio.to_thread(self._cache_key, voice)
        cached = await asyncio.to_thread(store.cached_latents, voice, key)
        if cached:
            return _loaded_clip(voice, msgspec.msgpack.decode(cached, type=_EncodedClip))
        samples = await asyncio.to_thread(clips.decode_stored, voice.audio, self._engine.model.encoder_sample_rate)
        encoded = await self._encode_clip(voice, samples, await self._plan_clip(voice, samples))
        await asyncio.to_thread(store.cache_latents, voice, key, msgspec.msgpack.encode(encoded))
        return _loaded_clip(voice, encoded)

    def _cache_key(self, voice: Voice) -> str:
        """Return a name for all that shapes a voice's latents, besides its recording. The first call blocks."""
        engine = self._engine
        shaping = (_CACHE_VERSION, engine.backend.max_positions, replace(voice, audio=b"", seed=None, adapter=None))
        return f"{engine.fingerprint}-{hashlib.sha256(msgspec.msgpack.encode(shaping)).hexdigest()[:16]}"

    async def _load_upload(self, key: object, voice: Voice, caller: Caller) -> LoadedVoice:
        """Check and encode a clip that came with a request. `key` is only for the cache, since clients resend clips."""
        rate = self._engine.model.encoder_sample_rate
        async with self._turns[caller.number]:
            samples = await asyncio.to_thread(clips.decode_upload, bytes(voice.audio), rate, self._engine.config)
            await asyncio.to_thread(clips.check_speech, samples, rate)
            plan = await self._plan_clip(voice, samples)
            if plan.note:
                logger.warning("%s", plan.note)
            return _loaded_clip(voice, await self._encode_clip(voice, samples, plan))

    async def _encode_upload(self, key: tuple[bytes, Role], audio: bytes, caller: Caller) -> bytes:
        """Encode a whole file for a role. `key` is the file's hash and that role."""
        engine = self._engine
        async with self._turns[caller.number]:
            samples = await asyncio.to_thread(
                clips.decode_upload, audio, engine.model.encoder_sample_rate, engine.config
            )
            return await engine.backend.encode_audio(pad_to_patches(engine.model, samples, key[1]))

    async def _plan_clip(self, voice: Voice, samples: Samples) -> clips.ClipPlan:
        """Choose the part of a recording to use, or refuse a voice that lacks a transcript which the model needs."""
        model = self._engine.model
        check_has_transcript(model, voice)
        rate = model.encoder_sample_rate
        return await asyncio.to_thread(clips.plan_clip, voice, samples, rate, takes_reference=model.is_v2)

    async def _encode_clip(self, voice: Voice, samples: Samples, plan: clips.ClipPlan) -> _EncodedClip:
        """Encode the parts of a recording that a plan names.

        On VoxCPM2, a clip with a transcript is both prompt and reference, which OpenBMB advises for the closest clone.
        A described voice is the model's own, and a reference is enough for that. Unlike a prompt, workers can cache it.
        """
        model = self._engine.model
        if voice.denoise:
            samples = await asyncio.to_thread(clips.denoise, samples, model.encoder_sample_rate)

        async def condition_on(cut: clips.Cut, is_both: bool) -> Conditioning:
            prompt = b""
            reference = b""
            if is_both or not model.is_v2:
                prompt = await self._encode_cut(samples, cut, "prompt")
            leaves_room = 2 * len(prompt) // model.patch_bytes <= self._engine.backend.max_positions // 2
            if model.is_v2 and leaves_room:
                reference = await self._encode_cut(samples, cut, "reference")
            return Conditioning(reference, prompt, cut.transcript if prompt and cut.transcript else "")

        conditioning = await condition_on(plan.cut, is_both=bool(plan.cut.transcript) and voice.description is None)
        shorter = None
        if plan.shorter and plan.shorter.stretch != plan.cut.stretch:
            shorter = await condition_on(plan.shorter, is_both=False)
        elif model.is_v2:
            shorter = as_reference(model, conditioning)
        return _EncodedClip(conditioning, shorter, pace_of_clip(voice.transcript or "", plan.transcribed_seconds))

    async def _encode_cut(self, samples: Samples, cut: clips.Cut, role: Role) -> bytes:
        """Return the latents of a part of a recording."""
        engine = self._engine
        rate = engine.model.encoder_sample_rate
        part = clips.end_in_silence(clips.samples_of(cut.stretch, samples, rate), rate)
        return await engine.backend.encode_audio(pad_to_patches(engine.model, part, role))


def _loaded_clip(voice: Voice, encoded: _EncodedClip) -> LoadedVoice:
    """Return a voice whose recording has been encoded, ready to speak."""
    return LoadedVoice(
        encoded.conditioning,
        encoded.shorter,
        is_clip=True,
        transcript=voice.transcript or "",
        pace=encoded.pace,
        stored_adapter=voice.adapter,
    )


async def _hash_audio(audio: bytes) -> bytes:
    """Return the hash of an audio file's bytes, which is computed in a thread."""
    if not isinstance(audio, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"The audio must be a file's bytes, not {type(audio).__name__}.")
    return await asyncio.to_thread(lambda: hashlib.sha256(audio).digest())
