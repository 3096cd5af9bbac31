"""`voxpool voices`."""

import asyncio
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from voxpool.cli.engine import ConfigFlags, running_engine, sized_for
from voxpool.cli.flags import with_flags
from voxpool.cli.options import TRANSCRIPT_ADVICE, note, refuse_file_name
from voxpool.cli.speech_flags import AdapterFlags
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError
from voxpool.projects.adapter import AdapterSource
from voxpool.speech.voices import BUILTIN_VOICES, NewVoice, SavedVoice, VoiceStore, add_voice, voices_folder

app = typer.Typer(help="Save, list and remove voices.", no_args_is_help=True, rich_markup_mode=None)

VoicesDir = Annotated[
    Path | None,
    typer.Option(envvar="VOXPOOL_VOICES_DIR", help="Where voices are saved. Default: $VOXPOOL_HOME/voices."),
]
KeyName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The voices of this key of the server, even if it was removed.")
]

_OUTCOMES = {"saved": "Saved", "replaced": "Replaced", "unchanged": "Already saved:"}
_SOURCE_WIDTH = 160


@app.command()
@with_flags
def add(
    name: str,
    clip: Annotated[Path | None, typer.Argument(help="A recording, best of 5 to 15 seconds.")] = None,
    transcript: Annotated[str | None, typer.Option(help="What the clip says. Only VoxCPM2 can do without.")] = None,
    transcribe: Annotated[bool, typer.Option("--transcribe", help="Let Whisper write the transcript.")] = False,
    denoise: Annotated[bool, typer.Option("--denoise", help="Lower steady noise, such as hiss or a fan.")] = False,
    description: Annotated[str | None, typer.Option(help="In place of a clip: 'an old man' (VoxCPM2).")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a described voice repeatable.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Destroy another voice of this name.")] = False,
    *,
    adapter: AdapterFlags,
    config: ConfigFlags,
) -> None:
    """Save a voice from a clip, a description or an adapter. Only a description loads the model."""
    refuse_file_name(transcript, TRANSCRIPT_ADVICE)
    source = AdapterSource.chosen_by(adapter)
    new = NewVoice(
        name=name,
        audio=clip,
        transcript=transcript,
        description=description,
        seed=seed,
        replace=replace,
        transcribe=transcribe,
        denoise=denoise,
        adapter=source.files if source else None,
    )
    store = VoiceStore(voices_folder(config.voices_dir))
    saved = asyncio.run(_design(new, config) if description else add_voice(new, store, config))
    if saved.note:
        note(saved.note)
    if transcribe and not transcript:
        note(f"Heard: {saved.transcript}")
    note(f"{_OUTCOMES[saved.outcome]} the voice {saved.name} in {store.folder}.")


@app.command("list")
def list_voices(voices_dir: VoicesDir = None, key: KeyName = None) -> None:
    """Print each saved voice: its name, a tab, and what it was made from."""
    stores = _stores(voices_dir, key)
    for account, store in stores.items():
        voices = store.describe()
        owner = [account] if len(stores) > 1 else []
        for voice in voices:
            print(voice["name"], _describe_source(voice), *owner, sep="\t")
        if not voices:
            note(f"No voice is saved in {store.folder}.")
    if key is None:
        note(f"Built in: {', '.join(BUILTIN_VOICES)}.")


@app.command()
def remove(name: str, voices_dir: VoicesDir = None, key: KeyName = None) -> None:
    """Delete a saved voice, with its audio."""
    stores = _stores(voices_dir, key)
    owners = [account for account, store in stores.items() if store.stamp(name)]
    if len(owners) > 1:
        raise InvalidRequestError(
            f"Several keys were named {key} and have a voice {name}. Give --key one of {', '.join(owners)}."
        )
    stores[(owners or list(stores))[0]].remove(name)
    note(f"Removed the voice {name}.")


async def _design(new: NewVoice, config: EngineConfig) -> SavedVoice:
    """Start the model, and have it make a described voice."""
    async with running_engine(sized_for(config, 1)) as engine:
        return await engine.add_voice(new)


def _stores(voices_dir: Path | None, key: str | None) -> dict[str, VoiceStore]:
    """Return the shared voices, or else those of every key that has had this name, by its account.

    A key that has never saved a voice is refused.
    """
    folder = voices_folder(voices_dir)
    if key is None:
        return {"": VoiceStore(folder)}
    from voxpool.server.accounts.keys import voice_owners  # Importing the server is slow.

    return {account: VoiceStore(path) for account, path in voice_owners(folder, key).items()}


def _describe_source(voice: Mapping[str, Any]) -> str:
    """Say on one short line what a listed voice was made from."""
    if voice.get("error"):
        source = voice["error"]
    elif voice["description"]:
        source = f"described as: {voice['description']}"
    elif voice["transcript"]:
        source = f"{'an adapter, and ' if voice.get('adapter') else ''}a clip that says: {voice['transcript']}"
    else:
        source = "an adapter" if voice.get("adapter") else "a clip"
    printable = "".join(character if character.isprintable() else " " for character in source)
    return textwrap.shorten(printable, _SOURCE_WIDTH, placeholder="...")
