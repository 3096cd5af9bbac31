"""ElevenLabs' routes for voices. A voice's id is its name, with `%20` for a space."""

from typing import Annotated, Literal

from fastapi import APIRouter, File, Form, Query, Request, UploadFile
from pydantic import BaseModel, Field

from voxpool.errors import UnknownVoiceError
from voxpool.server import voices
from voxpool.server.client import Client
from voxpool.server.protocols.elevenlabs.schemas import ElevenLabsError, voice_id_of, voice_name_of
from voxpool.server.protocols.schemas import refuse_slips
from voxpool.server.transport.responses import unless_left, until_disconnect
from voxpool.speech.options import Name

_FORM_FIELDS = frozenset({"name", "files", "ref_text", "lora_name", "remove_background_noise", "replace"})

routes = APIRouter(
    tags=["ElevenLabs"], responses={"4XX": {"model": ElevenLabsError}, "5XX": {"model": ElevenLabsError}}
)


class ElevenLabsVoice(BaseModel):
    """A voice as it is listed."""

    voice_id: str
    name: str
    category: Literal["premade", "cloned"] = Field(description="A built-in voice is `premade`.")
    labels: dict[str, str] = {}


class ElevenLabsVoices(BaseModel):
    """The list of voices, or one page of it."""

    voices: list[ElevenLabsVoice]
    total_count: int
    has_more: bool = False
    next_page_token: str | None = None


class AddedVoice(BaseModel):
    """The answer to saving a voice."""

    voice_id: str
    requires_verification: bool = False
    note: str | None = Field(description="Which stretch of the clip is used, if that is not all of it.")


@routes.get("/v1/voices")
async def list_all_voices(request: Request) -> ElevenLabsVoices:
    """List the saved and built-in voices, by name."""
    listed = await _listed_voices(request)
    return ElevenLabsVoices(voices=listed, total_count=len(listed))


@routes.get("/v2/voices")
async def search_voices(
    request: Request,
    search: Name = "",
    category: Name = "",
    page_size: Annotated[int, Query(ge=1)] = 100,
    next_page_token: Name = "",
) -> ElevenLabsVoices:
    """List a page of the voices whose names hold `search`."""
    found = [
        voice
        for voice in await _listed_voices(request)
        if search.casefold() in voice.name.casefold() and category in ("", voice.category)
    ]
    rest = [voice for voice in found if voice.name > next_page_token]
    page = rest[:page_size]
    has_more = len(rest) > page_size
    token = page[-1].name if has_more else None
    return ElevenLabsVoices(voices=page, total_count=len(found), has_more=has_more, next_page_token=token)


@routes.post("/v1/voices/add")
async def add_voice(
    request: Request,
    name: Annotated[str, Form(description="The voice's name.", examples=[""])],
    files: Annotated[list[UploadFile], File(description="Clips of the voice. The largest is used.")],
    ref_text: Annotated[str | None, Form(description="The words spoken in the clip.", examples=[""])] = None,
    lora_name: Annotated[str | None, Form(description="An adapter that the voice keeps.", examples=[""])] = None,
    remove_background_noise: Annotated[bool, Form(description="Take steady noise out of the clip.")] = False,
    replace: Annotated[bool, Form(description="Replace another voice that has this name.")] = False,
) -> AddedVoice:
    """Save a voice from a clip. Of several files, only the largest is used."""
    refuse_slips((field for field in await request.form() if field not in _FORM_FIELDS), _FORM_FIELDS)
    clip = await max(files, key=lambda file: file.size or 0).read()
    saving = voices.save_voice(
        Client.of(request),
        name,
        clip,
        transcript=ref_text or None,
        lora_name=lora_name or None,
        denoise=remove_background_noise,
        replace=replace,
    )
    saved = await unless_left(until_disconnect(request.receive), saving)
    return AddedVoice(voice_id=voice_id_of(saved.name), note=saved.note)


@routes.get("/v1/voices/{voice_id}")
async def look_voice_up(voice_id: Name, request: Request) -> ElevenLabsVoice:
    """Look a voice up by its name."""
    for voice in await _listed_voices(request):
        if voice.name == voice_name_of(voice_id):
            return voice
    raise UnknownVoiceError(f"No voice is named {voice_id!r}.")


@routes.delete("/v1/voices/{voice_id}")
async def remove_voice(voice_id: Name, request: Request) -> dict[str, str]:
    """Delete a saved voice."""
    await voices.remove_voice(Client.of(request), voice_name_of(voice_id))
    return {"status": "ok"}


async def _listed_voices(request: Request) -> list[ElevenLabsVoice]:
    """Return every voice that the request's key can use, in the order of their names."""
    names = await voices.list_voices(Client.of(request))
    return [
        ElevenLabsVoice(voice_id=voice_id_of(name), name=name, category="premade" if is_builtin else "cloned")
        for name, is_builtin in sorted(names.items())
    ]
