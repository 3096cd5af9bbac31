"""`voxpool voices`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from voxpool.api.voice_store import VoiceStore, check_name
from voxpool.api.voices import BUILTIN_VOICES, check_source, voice_from_clip, voices_folder
from voxpool.cli import options
from voxpool.config import EngineConfig

app = typer.Typer(help="Save, list and remove voices.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def add(
    name: str,
    clip: Annotated[Path | None, typer.Argument(help="A recording, best of 5 to 20 seconds.")] = None,
    transcript: Annotated[str | None, typer.Option(help="What the clip says. Only VoxCPM2 can do without.")] = None,
    description: Annotated[str | None, typer.Option(help="In place of a clip: 'an old man' (VoxCPM2).")] = None,
    seed: options.Seed = None,
    model: options.Model = "demo",
    devices: options.Devices = None,
    dtype: options.DType = "auto",
    quantization: options.Quantization = None,
    kernels: options.Kernels = "auto",
    voices_dir: options.VoicesDir = None,
) -> None:
    """Save a voice from a clip or a description, in place of any with that name. Only a description loads the model."""
    store, name = VoiceStore(voices_folder(voices_dir)), check_name(name)
    check_source(clip, transcript, description)
    options.refuse_file_name(transcript, options.TRANSCRIPT_ADVICE)
    verb = "Replaced" if store.stamp(name) else "Saved"
    if clip:
        store.save(name, voice_from_clip(clip, transcript, EngineConfig.checked()))
    else:
        settings = {"dtype": dtype, "quantization": quantization, "kernels": kernels, "voices_dir": voices_dir}
        with options.start_engine(model, devices=devices, **settings) as engine:
            engine.add_voice(name, description=description, seed=seed)
    options.note(f"{verb} the voice {name} in {store.folder}.")


@app.command("list")
def list_voices(voices_dir: options.VoicesDir = None) -> None:
    """Print each saved voice: its name, a tab, and what it was made from."""
    store = VoiceStore(voices_folder(voices_dir))
    voices = store.describe()
    for voice in voices:
        source = f"described as: {voice['description']}" if voice["description"] else "a clip"
        if voice["transcript"] and not voice["description"]:
            source = f"a clip that says: {voice['transcript']}"
        printable = "".join(character if character.isprintable() else " " for character in voice.get("error") or source)
        print(f"{voice['name']}\t{textwrap.shorten(printable, 160, placeholder='...')}")
    if not voices:
        options.note(f"No voice is saved in {store.folder}.")
    options.note(f"Built in: {', '.join(BUILTIN_VOICES)}.")


@app.command()
def remove(name: str, voices_dir: options.VoicesDir = None) -> None:
    """Delete a saved voice, with its audio."""
    VoiceStore(voices_folder(voices_dir)).remove(name)
    options.note(f"Removed the voice {name}.")
