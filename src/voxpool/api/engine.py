"""The asyncio face of the engine."""

import asyncio
import dataclasses
import functools
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NoReturn, ParamSpec

from voxpool.api.adapters import AdapterRegistry
from voxpool.api.arguments import checked_conditioning, checked_number, checked_seed, checked_style
from voxpool.api.clips import ClipEncoder, Role
from voxpool.api.narration import Narration
from voxpool.api.sequences import Conditioning
from voxpool.api.session import Session, start_session
from voxpool.api.stream import AsyncSpeech, Progress, Waveform
from voxpool.api.takes import Direction, LookAhead, Takes, segment_seconds
from voxpool.api.voice_store import Voice
from voxpool.api.voices import Audio, VoiceLibrary, voices_folder
from voxpool.audio.tempo import check_speed
from voxpool.checkpoint.files import local_folder
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError, UnknownPromptError, WorkerDiedError
from voxpool.pool.devices import Devices, parse_devices
from voxpool.pool.pool import Pool
from voxpool.text.number_reader import NumberReader
from voxpool.text.script import Text, check_text, pieces_of, read_as_one_line, read_lines, take_style

P = ParamSpec("P")


def _also_by_v1_positions(generate: Callable[P, AsyncSpeech]) -> Callable[P, AsyncSpeech]:
    """nano-vllm-voxcpm's v1 classes have no `ref_audio_latents`, so `lora_name` and `seed` come one place earlier."""

    @functools.wraps(generate)
    def call(*args: Any, **kwargs: Any) -> AsyncSpeech:
        if any(isinstance(value, kind) for value, kind in zip(args[8:], (str, int), strict=False)):
            args = (*args[:8], None, *args[8:])
        return generate(*args, **kwargs)

    return call


class AsyncVoxCPM:
    """Made and used inside one running event loop. Every method waits until the workers are ready."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "demo",
        *,
        devices: Devices = None,
        voices_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        config, source = EngineConfig.checked(**settings), local_folder(model) or os.fspath(model)
        self._pool: Pool | None = None
        self._clips, self._adapters = ClipEncoder(), AdapterRegistry()
        self._prompts: dict[str, Conditioning] = {}
        self._voices = VoiceLibrary(voices_folder(voices_dir))
        self._numbers, self._look_ahead = NumberReader(), LookAhead()
        weakref.finalize(self, self._numbers.close)
        loop = asyncio.get_running_loop()
        self._starting = loop.create_task(start_session(source, config, parse_devices(devices), self._set_pool))

    def _set_pool(self, pool: Pool) -> None:
        self._pool = pool

    async def _session(self) -> Session:
        if not self._starting.done():
            await asyncio.wait([self._starting])
        if self._starting.cancelled():
            raise WorkerDiedError("The engine was stopped.")
        return self._starting.result()

    def __enter__(self) -> NoReturn:
        self._starting.cancel()
        raise TypeError(
            "Inside a running event loop, as in a notebook, from_pretrained returns an AsyncVoxCPM. "
            "Use `async with`, or construct voxpool.SyncVoxCPM(model) in its place."
        )

    def __exit__(self, *_: object) -> None:
        """Without this, `with` would not get as far as `__enter__`."""

    async def __aenter__(self) -> "AsyncVoxCPM":
        try:
            await self.wait_for_ready()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def wait_for_ready(self) -> None:
        await (await self._session()).pool.wait_for_ready()

    async def stop(self) -> None:
        """End all streams and workers. Calling it again does nothing."""
        self._starting.cancel()
        self._numbers.close()
        await asyncio.gather(self._starting, return_exceptions=True)
        if self._pool:
            await self._pool.stop()

    async def stats(self) -> dict[str, Any]:
        """Answers at once, also while the workers start."""
        return {"workers": self._pool.stats() if self._pool else []}

    async def get_model_info(self) -> dict[str, Any]:
        session = await self._session()
        model = session.model
        return {
            "sample_rate": model.sample_rate,
            "encoder_sample_rate": model.encoder_sample_rate,
            "output_sample_rate": model.sample_rate,
            "channels": 1,
            "feat_dim": model.feat_dim,
            "patch_size": model.patch_size,
            "model_path": str(session.folder),
        }

    async def encode_latents(self, wav: bytes, wav_format: str | None = None, *, role: Role = "prompt") -> bytes:
        """Float32 `[frames, feat_dim]` for an audio file's bytes. The format is recognised by content."""
        return await self._clips.encode(await self._session(), wav, role)

    async def add_prompt(self, wav: bytes, wav_format: str | None, prompt_text: str) -> str:
        """Keep a clip and its transcript in memory, and return their `prompt_id`."""
        latents, prompt_id = await self.encode_latents(wav), uuid.uuid4().hex
        self._prompts[prompt_id] = checked_conditioning((await self._session()).model, latents, prompt_text, None)
        return prompt_id

    async def remove_prompt(self, prompt_id: str) -> None:
        self._prompt(prompt_id)
        del self._prompts[prompt_id]

    def _prompt(self, prompt_id: str) -> Conditioning:
        if prompt_id not in self._prompts:
            raise UnknownPromptError(f"Prompt with id {prompt_id!r} not found.")
        return self._prompts[prompt_id]

    async def add_voice(
        self,
        name: str,
        audio: Audio | None = None,
        *,
        transcript: str | None = None,
        description: str | None = None,
        seed: int | None = None,
    ) -> dict[str, str]:
        """Save a voice, in place of any with that name: from a clip's bytes or path, or from a description."""
        session = await self._session()
        return {"name": await self._voices.add(session, name, audio, transcript, description, checked_seed(seed))}

    async def list_voices(self) -> list[dict[str, str | None]]:
        """The saved voices: `name`, `transcript` and `description`, and `error` if one's file cannot be read."""
        return await asyncio.to_thread(self._voices.store.describe)

    async def remove_voice(self, name: str) -> dict[str, str]:
        """Requests that are using the voice finish with it."""
        await asyncio.to_thread(self._voices.store.remove, name)
        self._voices.forget(name)
        return {"name": name}

    async def register_lora(self, name: str, path: str | os.PathLike[str]) -> dict[str, str]:
        await self._adapters.add(await self._session(), name, path)
        return {"name": name}

    async def unregister_lora(self, name: str) -> dict[str, str]:
        """Requests that are using the adapter finish with it."""
        self._adapters.remove(name)
        return {"name": name}

    async def list_loras(self) -> list[dict[str, str]]:
        return [{"name": name} for name in self._adapters.names()]

    @_also_by_v1_positions
    def generate(
        self,
        target_text: Text,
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
        instructions: str | None = None,
        speed: float = 1.0,
        normalize: bool = False,
        split: bool = True,
        max_retries: int = 2,
        buffered: bool = False,
    ) -> AsyncSpeech:
        """Speak `target_text`, as a stream of float32 chunks at the model's sample rate.

        The text may be of any length, or an iterable of pieces that are still being written. It is spoken in segments
        that share one voice; `split=False` makes it one sequence, as it stands. A segment that runs away is retried if
        none of it has been delivered. `buffered` delivers only whole segments, so that this is always so.
        """
        chosen_seed = checked_seed(seed)

        # Programs for nano-vllm-voxcpm guard only their reads, so the other arguments are checked by the first one.
        async def produce(progress: Progress) -> AsyncGenerator[Waveform, None]:
            check_text(target_text, split)
            limit = max_generate_length
            asked = Direction(
                seed=chosen_seed,
                temperature=checked_number("temperature", temperature, 0),
                cfg_value=checked_number("cfg_value", cfg_value),
                max_patches=None if limit is None else int(checked_number("max_generate_length", limit, 1)),
                speed=check_speed(checked_number("speed", speed)),
                split=bool(split),
                max_retries=int(checked_number("max_retries", max_retries, 0)) if split else 0,
                buffered=bool(buffered),
            )
            session = await self._session()
            given = self._given_voice(session, prompt_latents, prompt_text, prompt_id, ref_audio_latents)
            if given and voice is not None:
                raise InvalidRequestError("Give either voice, or a prompt or reference, not both.")
            adapter = None if lora_name is None else self._adapters.get(lora_name)
            style = checked_style(session.model, instructions, "instructions")
            text = target_text if isinstance(target_text, str) else pieces_of(target_text)
            if session.model.is_v2 and not style and not given.prompt and (split or voice is not None):
                style, text = await take_style(text)
            if voice is not None:
                given = await self._voices.conditioning(session, voice, styled=bool(style))
            elif style and given.prompt:  # after a prompt the model would read the style aloud
                given = Conditioning(reference=given.reference or given.prompt)

            speller = self._numbers if normalize else None
            seconds = segment_seconds(session, given, style) if split else None
            lines = read_lines(text, seconds, speller) if seconds else read_as_one_line(text, speller)
            direction = dataclasses.replace(asked, adapter=adapter, style=style)
            takes = Takes(session, direction, given, lines, self._look_ahead)
            async with aclosing(
                Narration(session.model, direction, takes, progress, bool(given.prompt)).chunks()
            ) as chunks:
                async for chunk in chunks:
                    yield chunk

        return AsyncSpeech(chosen_seed, produce)

    def _given_voice(
        self, session: Session, prompt: bytes | None, transcript: str, prompt_id: str | None, reference: bytes | None
    ) -> Conditioning:
        if prompt_id is not None:
            if prompt is not None or transcript:
                raise InvalidRequestError("Give either prompt_id, or prompt_latents with prompt_text.")
            prompt, transcript = self._prompt(prompt_id).prompt, self._prompt(prompt_id).prompt_text
        return checked_conditioning(session.model, prompt, transcript, reference)
