"""The official `voxcpm` package's class, on this engine: `from voxpool.official import VoxCPM`."""

import contextlib
import os
import uuid
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxpool.api import Speech, SyncVoxCPM
from voxpool.audio import Samples
from voxpool.checkpoint.adapter import fitting_config, read_adapter, tensor_shapes
from voxpool.checkpoint.files import download, local_folder
from voxpool.config import EngineConfig, LoRAConfig
from voxpool.errors import InvalidRequestError
from voxpool.messages.sequence import Conditioning
from voxpool.speech.voices import Role
from voxpool.speech.voices.clips import denoise_file

File = str | os.PathLike[str]

_MAX_NUM_SEQS = 8  # Enough for a few threads. A server's 512 would only take longer to start, and more memory.
_MAX_PATCHES = 4096  # The official default of `max_len`, which bounds one sequence.


@dataclass(frozen=True)
class TTSModel:
    """Stands for the official model object, of which programs read only the sample rate."""

    sample_rate: int


class VoxCPM:
    """Gives the official code's audio: one sequence for a text, with no pauses or punctuation added."""

    def __init__(
        self,
        voxcpm_model_path: File,
        zipenhancer_model_path: str | None = None,
        enable_denoiser: bool = True,
        optimize: bool = True,
        device: str | None = None,
        lora_config: Any = None,
        lora_weights_path: File | None = None,
        **settings: Any,
    ) -> None:
        """Start the engine, and wait until it is ready. `settings` are those of `voxpool.VoxCPM.from_pretrained`.

        Denoising needs no model, so `zipenhancer_model_path` and `enable_denoiser` are ignored.
        """
        if lora_config is not None:
            given = {name: getattr(lora_config, name) for name in LoRAConfig.model_fields if hasattr(lora_config, name)}
            rank = getattr(lora_config, "r", LoRAConfig().max_lora_rank)
            settings["lora_config"] = LoRAConfig.model_validate({"max_lora_rank": rank} | given)
        elif lora_weights_path is not None:
            settings["lora_config"] = _room_for(lora_weights_path)
        settings = {"devices": device, "enforce_eager": not optimize, "max_num_seqs": _MAX_NUM_SEQS} | settings
        self._steps = settings.get("inference_timesteps", EngineConfig().inference_timesteps)
        self._alpha: float | None = getattr(lora_config, "alpha", None)
        self._takes_adapters = "lora_config" in settings
        self._adapter: str | None = None
        self._adapter_is_on = True
        self.engine = SyncVoxCPM(voxcpm_model_path, **settings)
        self.tts_model = TTSModel(self.engine.get_model_info()["sample_rate"])
        if lora_weights_path is not None:
            self.load_lora(lora_weights_path)

    @classmethod
    def from_pretrained(
        cls,
        hf_model_id: File = "openbmb/VoxCPM2",
        load_denoiser: bool = True,
        zipenhancer_model_id: str | None = None,
        cache_dir: File | None = None,
        local_files_only: bool = False,
        optimize: bool = True,
        device: str | None = None,
        lora_config: Any = None,
        lora_weights_path: File | None = None,
        revision: str | None = None,
        **settings: Any,
    ) -> "VoxCPM":
        """Start the model in a folder, or download it from the hub first. The denoiser's two arguments are ignored."""
        folder = local_folder(hf_model_id) or download(os.fspath(hf_model_id), revision, cache_dir, local_files_only)
        return cls(folder, None, False, optimize, device, lora_config, lora_weights_path, **settings)

    def generate(self, *args: Any, **options: Any) -> Samples:
        """Return the whole waveform. It takes `generate_streaming`'s arguments, and retries a runaway."""
        return np.concatenate(list(self._generate(False, *args, **options)))

    def generate_streaming(self, *args: Any, **options: Any) -> Generator[Samples, None, None]:
        """Give the waveform in chunks. It takes the official arguments, and voxpool's own, such as `seed`.

        Speech that runs away is not retried, and bad arguments are refused only at the first chunk.
        """
        return self._generate(True, *args, **options)

    @property
    def lora_enabled(self) -> bool:
        """True if the model was started with `lora_config` or `lora_weights_path`, and so can load an adapter."""
        return self._takes_adapters

    def load_lora(self, lora_weights_path: File) -> tuple[list[str], list[str]]:
        """Load an adapter in place of any other. Return the names of the tensors that were loaded, and of the skipped.

        It is loaded whole or refused, so none is skipped. A .ckpt file's own name stands for those of its tensors.
        Its strength is that of the lora_config.json beside it, or else that of the `lora_config` given at the start.
        """
        path = Path(lora_weights_path)
        has_own_alpha = ((path if path.is_dir() else path.parent) / "lora_config.json").exists()
        alpha = None if has_own_alpha else self._alpha
        files = read_adapter(path, alpha)
        name = uuid.uuid4().hex
        self.engine.register_lora(name, path, alpha=alpha)
        self.unload_lora()
        self._adapter = name
        return sorted(tensor_shapes(files) or [files.file_name]), []

    def unload_lora(self) -> None:
        """Remove the adapter, if one is loaded."""
        if self._adapter is not None:
            self.engine.unregister_lora(self._adapter)
            self._adapter = None

    def set_lora_enabled(self, enabled: bool) -> None:
        """Switch the adapter on or off. This holds for one that is loaded later, too."""
        self._adapter_is_on = enabled

    def _generate(
        self,
        streaming: bool,
        /,
        text: str,
        prompt_wav_path: File | None = None,
        prompt_text: str | None = None,
        reference_wav_path: File | None = None,
        cfg_value: float = 2.0,
        inference_timesteps: int | None = None,
        min_len: int = 2,
        max_len: int | None = None,
        normalize: bool = False,
        denoise: bool = False,
        retry_badcase: bool = True,
        retry_badcase_max_times: int = 3,
        retry_badcase_ratio_threshold: float = 6.0,
        **options: Any,
    ) -> Generator[Samples, None, None]:
        """Speak with the official arguments. Unless it is streamed, speech that runs away is spoken again.

        The last try is given even if it ran away too. `max_len` defaults to the official 4,096 patches, and with
        `split=True` to no limit.
        """
        if inference_timesteps not in (None, self._steps):
            raise InvalidRequestError(
                f"The engine was started with {self._steps} flow steps. "
                f"Pass inference_timesteps={inference_timesteps} to from_pretrained too."
            )
        if (min_len, retry_badcase_ratio_threshold) != (2, 6.0):
            raise InvalidRequestError("min_len and retry_badcase_ratio_threshold are fixed. Leave them out.")
        if (prompt_wav_path is None) != (prompt_text is None):
            raise InvalidRequestError("prompt_wav_path and prompt_text go together: give both or neither.")
        if "voice" in options and (prompt_wav_path is not None or reference_wav_path is not None):
            raise InvalidRequestError("Give either voice, or a prompt or reference, not both.")
        if max_len is None and not options.get("split"):
            max_len = _MAX_PATCHES
        reference = self._encode(reference_wav_path, "reference", denoise)
        prompt = self._encode(prompt_wav_path, "prompt", denoise)
        options = {
            "voice": Conditioning(reference, prompt, prompt_text or "", verbatim=True),
            "lora_name": self._adapter if self._adapter_is_on else None,
            "split": False,
        } | options

        def speak(take: int) -> Speech:
            seed = options.get("seed")
            arguments = options | {"seed": seed if seed is None or seed < 0 else seed + take}
            return self.engine.generate(
                text, max_generate_length=max_len, cfg_value=cfg_value, normalize=normalize, **arguments
            )

        if streaming:
            with contextlib.closing(speak(0)) as speech:
                yield from speech
            return
        retries_whole_text = retry_badcase and not options["split"]  # The engine retakes each segment by itself.
        for take in range(max(1, retry_badcase_max_times) if retries_whole_text else 1):
            speech = speak(take)
            chunks = list(speech)
            if speech.finish_reason != "length" or (max_len is not None and len(chunks) >= max_len):
                break
        yield from chunks

    def _encode(self, path: File | None, role: Role, denoise: bool) -> bytes:
        """Return the latents of a whole audio file, or nothing if there is no file."""
        if path is None:
            return b""
        audio = Path(path).read_bytes()
        if denoise:
            audio = denoise_file(audio, self.engine.get_model_info()["encoder_sample_rate"])
        return self.engine.encode_latents(audio, role=role)


def _room_for(adapter: File) -> LoRAConfig:
    """Return settings with room for an adapter, and for any of the usual size that may be loaded in its place."""
    room = fitting_config(read_adapter(adapter))
    usual = LoRAConfig()
    room.max_lora_rank = max(room.max_lora_rank, usual.max_lora_rank)
    room.target_modules_lm = room.target_modules_dit = sorted({*room.target_modules_lm, *usual.target_modules_lm})
    return room
