"""A client's voices and clips. Protocols call these functions, which apply the key's scopes and limits."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from voxpool.errors import OverloadedError
from voxpool.server.client import Client
from voxpool.server.speaking import prepare_adapter
from voxpool.speech.options import SpeechOptions
from voxpool.speech.voices import BUILTIN_VOICES, NewVoice, Role, SavedVoice, VoiceChoice


async def list_voices(client: Client) -> dict[str, bool]:
    """Return the name of every voice that the client can use, with whether it is built in. Saved ones come first."""
    client.service.check_loaded()
    stores = client.service.engine.voices.stores(client.key.caller)
    saved = await asyncio.to_thread(lambda: [name for store in stores for name in store.names()])
    return dict.fromkeys(saved, False) | {name: True for name in BUILTIN_VOICES if name not in saved}


async def save_voice(
    client: Client,
    name: str,
    clip: bytes | None,
    *,
    transcript: str | None = None,
    description: str | None = None,
    lora_name: str | None = None,
    replace: bool = False,
    transcribe: bool = False,
    denoise: bool = False,
) -> SavedVoice:
    """Save a voice from a clip, a description or a registered adapter. An admin's voice is shared with every key.

    It counts as a request of the key, and a description, which has to be spoken, as a stream too.
    """
    client.require_right_to_change("voices", "admin")
    client.check_text_length(name, transcript, description)
    if transcribe:
        client.require_whisper("transcribe")
    client.count_request()
    service = client.service
    key = client.key
    adapter = None if lora_name is None else await service.adapters.read_files(lora_name, key)
    new = NewVoice(
        name=name,
        audio=clip,
        transcript=transcript,
        description=description,
        adapter=adapter,
        replace=replace,
        transcribe=transcribe,
        denoise=denoise,
    )
    max_voices = None if "admin" in key.scopes else service.settings.max_voices
    with waiting_for_encoder(client), client.open_stream() if description else nullcontext():
        return await service.engine.add_voice(new, key.caller, priority=key.priority, max_voices=max_voices)


async def remove_voice(client: Client, name: str) -> None:
    """Remove one of the client's own voices, which for an admin are the shared ones."""
    client.require_right_to_change("voices", "admin")
    client.service.check_loaded()
    await client.service.engine.voices.remove(name, client.key.caller)


async def check_voices(client: Client, voice: VoiceChoice, options: SpeechOptions) -> VoiceChoice:
    """Refuse an unknown voice or adapter, or a bad clip, before any text has come, and return the voice to use.

    The adapter is loaded. A clip is returned encoded, and counts as a request of the key.
    """
    client.service.check_loaded()
    if options.verify:
        client.require_whisper("verify")
    await prepare_adapter(client, options.lora_name)
    is_named = isinstance(voice, str)
    if not is_named:
        client.count_request()
    with nullcontext() if is_named else waiting_for_encoder(client):
        return await client.service.engine.check_voices(voice, options, client.key.caller)


async def encode_clip(client: Client, clip: bytes, role: Role) -> bytes:
    """Return the latents of an audio file. It needs the scope `speak`, and counts as a request of the key."""
    client.require("speak")
    client.count_request()
    with waiting_for_encoder(client):
        return await client.service.engine.encode_latents(clip, role, client.key.caller)


@contextmanager
def waiting_for_encoder(client: Client) -> Iterator[None]:
    """Count the block as a clip that waits to be encoded, or raise an `OverloadedError` if too many do.

    Speech needs none of this, since the engine's queue bounds it.
    """
    settings = client.service.settings
    backend = client.service.engine.backend
    clips = backend.counters.clips
    number = client.key.number
    if not clips.has_room(number, settings.max_num_seqs + settings.queue_limit):
        raise OverloadedError(f"Too many requests are waiting (max_queued_requests={settings.queue_limit}).")
    clips.add(number, backend.index, 1)
    try:
        yield
    finally:
        clips.add(number, backend.index, -1)
