"""`voxpool doctor`."""

import os
import platform
from importlib.util import find_spec

from voxpool import __version__
from voxpool.api.voice_store import VoiceStore
from voxpool.api.voices import voices_folder
from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import local_folder, vae_file, weight_files
from voxpool.cli import options
from voxpool.config import EngineConfig
from voxpool.hardware import choose_backend
from voxpool.pool.devices import expand_all, parse_devices, probe_machine

_NEEDED_FOR = {"av": "speed, Opus, AAC, and M4A or WebM clips", "wetext": "spelling out numbers"}


def doctor(
    model: options.Model = "demo",
    devices: options.Devices = None,
    dtype: options.DType = "auto",
    quantization: options.Quantization = None,
    kernels: options.Kernels = "auto",
    voices_dir: options.VoicesDir = None,
) -> None:
    """Say which devices, dtype and kernels these settings would use, and why. It loads and downloads no model."""
    config = EngineConfig.checked(dtype=dtype, quantization=quantization, kernels=kernels)
    wanted, machine = parse_devices(devices), probe_machine()
    print(f"voxpool {__version__}, Python {platform.python_version()}, torch {machine.torch_version}")
    for index, card in enumerate(machine.cards):
        capability = ".".join(map(str, card.capability))
        print(f"GPU {index}: {card.name}, {card.memory_bytes / 2**30:.0f} GiB, compute capability {capability}")
    if not machine.cards:
        print(f"GPUs: none, because {machine.no_cards_because}")
    for package, purpose in _NEEDED_FOR.items():
        if not find_spec(package):
            print(f"Missing: {package}, which is needed for {purpose}")

    store = VoiceStore(voices_folder(voices_dir))
    nearest = next(folder for folder in (store.folder, *store.folder.parents) if os.path.exists(folder))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    print(f"Voices: {len(store.names())} in {store.folder}{'' if writable else ', which cannot be written to'}")

    if folder := local_folder(model):
        shape = ModelConfig.read(folder)
        size = sum(file.stat().st_size for file in (*weight_files(folder), vae_file(folder)))
        print(f"Model: {model} ({shape.architecture}, {shape.sample_rate} Hz, {size / 2**20:,.0f} MiB of weights)")
    else:
        print(f"Model: {model}, from the Hugging Face hub")
    for index, device in enumerate(expand_all(machine) if wanted == ["all"] else wanted):
        print(f"Worker {index}: {choose_backend(machine, device, config)}")
    if quantization:
        print(f"Quantization: {quantization}, as asked")
