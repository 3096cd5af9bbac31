"""From a voice's name to what the model is conditioned on."""

import asyncio
import contextlib
import hashlib
import io
import logging
import os
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import soundfile

from voxpool.api.arguments import checked_style
from voxpool.api.clips import Role, clip_samples, whole_patches
from voxpool.api.sequences import Conditioning, sequence_request
from voxpool.api.session import Session
from voxpool.api.voice_store import MAX_AUDIO_BYTES, Stamp, Voice, VoiceStore, check_name
from voxpool.audio.decode import decode_audio
from voxpool.audio.joins import end_in_silence
from voxpool.checkpoint.files import vae_file, weight_files
from voxpool.config import EngineConfig, home
from voxpool.errors import ConfigError, InvalidRequestError, UnknownVoiceError
from voxpool.request import noise_key
from voxpool.text.cleanup import is_speakable, require_unicode
from voxpool.text.language import detect_language

logger = logging.getLogger("voxpool")

Audio = bytes | str | os.PathLike[str]

# OpenAI's names. The description keeps VoxCPM2's voice near what a client expects of the name.
_BUILTIN = {
    **dict.fromkeys(("default", "alloy", "coral", "marin", "nova", "sage", "shimmer"), "a woman"),
    **dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), "a man"),
}
BUILTIN_VOICES = tuple(sorted(_BUILTIN))

_ENGLISH_SENTENCE = "The morning was bright and clear, so we took the long road down to the river."
_CHINESE_SENTENCE = "早晨的天气十分晴朗，我们沿着那条长长的小路，一直走到了河边。"
_SENTENCE_SECONDS, _SENTENCE_ATTEMPTS = 12.0, 3
_LONGEST_PROMPT_SECONDS = 24.0  # a longer one leaves the model too little to go on with
_LONGEST_REFERENCE_SECONDS = 30.0
_VOICES_IN_MEMORY = 256


def voices_folder(chosen: str | os.PathLike[str] | None) -> Path:
    return Path(os.path.expanduser(chosen)).absolute() if chosen else home() / "voices"


def unknown_voice(store: VoiceStore, name: str) -> UnknownVoiceError:
    return UnknownVoiceError(f"{store.unknown(name)} Built-in ones: {', '.join(BUILTIN_VOICES)}.")


def check_source(audio: Audio | None, transcript: str | None, description: str | None) -> None:
    if (audio is None) == (not description):
        raise InvalidRequestError("A voice is made from either audio or a description: give one of them.")
    if transcript and description:
        raise InvalidRequestError("A transcript goes with audio, not with a description.")


def voice_from_clip(audio: Audio, transcript: str | None, config: EngineConfig) -> Voice:
    """Blocks while it reads and checks the clip."""
    if isinstance(audio, str | os.PathLike):
        try:
            with open(os.path.expanduser(audio), "rb") as file:
                audio = file.read(MAX_AUDIO_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InvalidRequestError(f"Cannot read the audio file {str(audio)[:200]!r}: {cause}.") from None
    elif not isinstance(audio, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"The audio must be a file's bytes or its path, not {type(audio).__name__}.")
    if len(audio) > MAX_AUDIO_BYTES:
        raise InvalidRequestError(f"The audio file is larger than the limit of {MAX_AUDIO_BYTES >> 20} MiB.")
    if transcript is not None:
        if not isinstance(transcript, str) or len(transcript) > 10_000:
            raise InvalidRequestError("The transcript must be a string of at most 10,000 characters.")
        require_unicode(transcript, "transcript")
        transcript = " ".join(transcript.split())
        if transcript and not is_speakable(transcript):
            raise InvalidRequestError("The transcript has no words. Leave it out, or write what the clip says.")
    limits = {"min_seconds": config.min_audio_seconds, "max_seconds": config.max_audio_seconds}
    if np.ptp(decode_audio(bytes(audio), 16_000, **limits)) < 1e-3:
        raise InvalidRequestError("The audio is silent, so it holds no voice.")
    return Voice(bytes(audio), transcript or None)


class VoiceLibrary:
    """Looks at the folder on every use, so that what another process saves or removes counts at once."""

    def __init__(self, folder: Path) -> None:
        self.store = VoiceStore(folder)
        self._loaded: OrderedDict[tuple[str, Stamp | None, bool], asyncio.Task[Conditioning]] = OrderedDict()
        self._fingerprint = ""

    async def add(
        self,
        session: Session,
        name: str,
        audio: Audio | None,
        transcript: str | None,
        description: str | None,
        seed: int,
    ) -> str:
        name = check_name(name)
        check_source(audio, transcript, description)
        if audio is not None:
            voice = await asyncio.to_thread(voice_from_clip, audio, transcript, session.config)
            _role(session, voice, styled=False)
        else:
            style = checked_style(session.model, description, "description")
            if not style:
                raise InvalidRequestError("The description is empty.")
            session.pool.check_capacity()
            voice = await _freeze(session, style, seed)
        await asyncio.to_thread(self.store.save, name, voice)
        self.forget(name)
        return name

    def forget(self, name: str) -> None:
        for key in [key for key in self._loaded if key[0] == name and key[1]]:
            del self._loaded[key]

    async def conditioning(self, session: Session, voice: str | Voice, styled: bool) -> Conditioning:
        """Callers who ask for a voice at the same time share the work, and none of them can cancel it."""
        if isinstance(voice, Voice):
            return await self._condition(session, voice, styled, None)
        if not isinstance(voice, str):
            raise InvalidRequestError(f"voice must be a name, not {type(voice).__name__}.")
        stamp = self.store.stamp(voice)
        if stamp is None and voice not in _BUILTIN:
            raise await asyncio.to_thread(unknown_voice, self.store, voice)
        key = (voice, stamp, styled and stamp is not None)  # a built-in voice is used in one way only
        task = self._loaded.pop(key, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.create_task(self._load(session, voice, styled) if stamp else self._builtin(session, voice))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # its callers may have left
        self._loaded[key] = task
        if len(self._loaded) > _VOICES_IN_MEMORY:
            del self._loaded[next(old for old in self._loaded if old[1])]
        return await asyncio.shield(task)

    async def _load(self, session: Session, name: str, styled: bool) -> Conditioning:
        return await self._condition(session, await asyncio.to_thread(self.store.load, name), styled, self.store)

    async def _builtin(self, session: Session, name: str) -> Conditioning:
        # Each model has its own, or a good model would imitate what a poor one said first.
        store = VoiceStore(self.store.folder / ".builtin" / await self._model_fingerprint(session))
        try:
            voice = await asyncio.to_thread(store.load, name)
        except InvalidRequestError:
            damaged = store.stamp(name) is not None
            voice = await _freeze(session, _BUILTIN[name] if session.model.is_v2 else "", zlib.crc32(name.encode()))
            with contextlib.suppress(ConfigError):  # where nothing can be written, it lives in memory
                await asyncio.to_thread(store.save, name, voice, replace=damaged)
                voice = await asyncio.to_thread(store.load, name)  # another server may have been first
        return await self._condition(session, voice, False, store)

    async def _condition(self, session: Session, voice: Voice, styled: bool, store: VoiceStore | None) -> Conditioning:
        model = session.model
        if _role(session, voice, styled) == "prompt":
            prompt = await self._latents(session, voice, "prompt", store)
            if not model.is_v2 or len(prompt) / model.patch_bytes * model.patch_seconds <= _LONGEST_PROMPT_SECONDS:
                return Conditioning(prompt=prompt, prompt_text=voice.transcript or "")
        return Conditioning(reference=await self._latents(session, voice, "reference", store))

    async def _latents(self, session: Session, voice: Voice, role: Role, store: VoiceStore | None) -> bytes:
        if store:
            key = f"{await self._model_fingerprint(session)}-{role}"
            if cached := await asyncio.to_thread(store.cached_latents, voice, key):
                return cached
        latents = await session.pool.encode_audio(await asyncio.to_thread(_samples, session, voice, role))
        if store:
            await asyncio.to_thread(store.cache_latents, voice, key, latents)
        return latents

    async def _model_fingerprint(self, session: Session) -> str:
        self._fingerprint = self._fingerprint or await asyncio.to_thread(_fingerprint, session.folder)
        return self._fingerprint


def _role(session: Session, voice: Voice, styled: bool) -> Role:
    """Going on from a recording follows its voice most closely, but the model would then read a style aloud.

    A described voice is the model's own, and a reference is enough for that; unlike a prompt, workers can cache it.
    """
    if session.model.is_v2:
        return "prompt" if voice.transcript and voice.description is None and not styled else "reference"
    if not voice.transcript:
        raise InvalidRequestError("This model needs a voice's transcript: only VoxCPM2 can use a clip without one.")
    return "prompt"


def _samples(session: Session, voice: Voice, role: Role) -> bytes:
    rate, samples = session.model.encoder_sample_rate, clip_samples(session, voice.audio)
    if role == "reference":
        samples = samples[: round(_LONGEST_REFERENCE_SECONDS * rate)]
    return whole_patches(session, end_in_silence(samples, rate), role)


async def _freeze(session: Session, description: str, seed: int) -> Voice:
    """Speak one sentence, and keep that recording as the voice."""
    sentence = _CHINESE_SENTENCE if detect_language(description) == "zh" else _ENGLISH_SENTENCE
    shortest = session.model.sample_rate  # a second
    for attempt in range(_SENTENCE_ATTEMPTS):
        request = sequence_request(
            session,
            f"({description}){sentence}" if description else sentence,
            Conditioning(),
            noise_key=noise_key(seed, attempt=attempt),
            temperature=1.0,
            cfg_value=2.0,
            max_patches=round(_SENTENCE_SECONDS / session.model.patch_seconds),
        )
        stream = session.pool.submit(request)
        try:
            samples = np.concatenate([chunk async for chunk in stream])
        finally:
            stream.cancel()
        if stream.finish_reason == "stop" and len(samples) >= shortest:
            break
    else:
        logger.warning("The model stopped too early or late in %s tries at a new voice. It may be poor.", attempt + 1)
        samples = np.pad(samples, (0, max(0, shortest - len(samples))))
    file = io.BytesIO()
    soundfile.write(file, samples, session.model.sample_rate, format="WAV", subtype="PCM_16")
    return Voice(file.getvalue(), sentence, description)


def _fingerprint(folder: Path) -> str:
    """A hash of a model's files that survives copying them. Of a large file it reads 16 MiB, spread evenly."""
    digest, block = hashlib.sha256(), 1 << 16
    for path in (folder / "config.json", vae_file(folder), *weight_files(folder)):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(block, size // 256)):
                file.seek(offset)
                digest.update(file.read(block))
    return digest.hexdigest()[:16]
