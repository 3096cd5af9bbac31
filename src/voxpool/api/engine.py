"""The asyncio face of the engine."""

import asyncio
import numbers
import os
import secrets
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from voxpool.api.adapters import AdapterRegistry
from voxpool.api.clips import ClipEncoder, Role
from voxpool.api.sequences import Conditioning, checked_conditioning, checked_number, sequence_request
from voxpool.api.session import Session, start_session
from voxpool.api.stream import AsyncSpeech, Progress, Waveform
from voxpool.checkpoint.files import local_folder
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError, WorkerDiedError
from voxpool.pool.devices import Devices, parse_devices
from voxpool.pool.pool import Pool
from voxpool.request import noise_key


class AsyncVoxCPM:
    """Made and used inside one running event loop. Every method waits until the workers are ready."""

    def __init__(self, model: str | os.PathLike[str] = "demo", *, devices: Devices = None, **settings: Any) -> None:
        config, source = EngineConfig.checked(**settings), local_folder(model) or os.fspath(model)
        self._pool: Pool | None = None
        self._clips, self._adapters = ClipEncoder(), AdapterRegistry()
        self._prompts: dict[str, Conditioning] = {}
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

    async def register_lora(self, name: str, path: str | os.PathLike[str]) -> dict[str, str]:
        await self._adapters.add(await self._session(), name, path)
        return {"name": name}

    async def unregister_lora(self, name: str) -> dict[str, str]:
        """Requests that are using the adapter finish with it."""
        self._adapters.remove(name)
        return {"name": name}

    async def list_loras(self) -> list[dict[str, str]]:
        return [{"name": name} for name in self._adapters.names()]

    def generate(
        self,
        target_text: str,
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
        split: bool = True,
    ) -> AsyncSpeech:
        """Speak `target_text`, as a stream of float32 chunks at the model's sample rate."""
        shifted: tuple[Any, Any] = ref_audio_latents, lora_name
        if isinstance(shifted[0], str) or isinstance(shifted[1], int):
            # nano-vllm-voxcpm's v1 classes have no `ref_audio_latents`, so the next two come one position earlier.
            ref_audio_latents, lora_name, seed = None, shifted[0], seed if shifted[1] is None else shifted[1]
        if not isinstance(seed, numbers.Integral | None):
            raise InvalidRequestError(f"seed must be a whole number, not {seed!r}.")
        used_seed = secrets.randbits(31) if seed is None or seed < 0 else int(seed)

        async def produce(progress: Progress) -> AsyncGenerator[Waveform, None]:
            session = await self._session()
            if not isinstance(target_text, str) or not any(character.isalnum() for character in target_text):
                raise InvalidRequestError("target_text has nothing to speak: it needs a letter or a digit.")
            prompt, transcript = prompt_latents, prompt_text
            if prompt_id is not None:
                if prompt is not None or transcript:
                    raise InvalidRequestError("Give either prompt_id, or prompt_latents with prompt_text.")
                prompt, transcript = self._prompt(prompt_id).prompt, self._prompt(prompt_id).prompt_text
            limit = (
                None if max_generate_length is None else checked_number("max_generate_length", max_generate_length, 1)
            )
            request = sequence_request(
                session,
                target_text,
                checked_conditioning(session.model, prompt, transcript, ref_audio_latents),
                noise_key=noise_key(used_seed),
                temperature=checked_number("temperature", temperature, 0),
                cfg_value=checked_number("cfg_value", cfg_value),
                max_patches=None if limit is None else int(limit),
            )
            adapter = None if lora_name is None else self._adapters.get(lora_name)
            session.pool.check_capacity()
            patches = progress.current = session.pool.submit(request, adapter)
            try:
                async for chunk in patches:
                    yield chunk
                progress.finish_reason = patches.finish_reason
            finally:
                patches.cancel()

        return AsyncSpeech(used_seed, produce)


class UnknownPromptError(InvalidRequestError, KeyError):
    """Also a `KeyError`, which is what nano-vllm-voxcpm's `remove_prompt` raises."""

    __str__ = InvalidRequestError.__str__
