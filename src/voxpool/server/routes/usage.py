"""The route that reads the usage file."""

import asyncio
from datetime import date
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict

from voxpool.server.accounts.usage_file import read_usage
from voxpool.server.client import Client
from voxpool.server.protocols.openai.schemas import OpenAIErrorBody

routes = APIRouter(tags=["Status"], responses={"4XX": {"model": OpenAIErrorBody}, "5XX": {"model": OpenAIErrorBody}})


class Days(BaseModel):
    """The days to add up. Any other parameter is refused, since a misspelt one would bill all time."""

    model_config = ConfigDict(extra="forbid")

    since: date | None = None
    until: date | None = None


class Usage(BaseModel):
    """What one key was sent."""

    model_config = ConfigDict(from_attributes=True)

    key: str
    requests: int = 0
    characters: int = 0
    audio_seconds: float = 0.0


@routes.get("/v1/usage")
async def usage(request: Request, days: Annotated[Days, Query()]) -> list[Usage]:
    """The key's own use, or everyone's for an admin. `since` and `until` are days in UTC, and both are included."""
    client = Client.of(request)
    client.service.check_loaded()
    recorder = client.service.usage
    if recorder is None:
        raise HTTPException(404, "This server records no usage. Start it with --keys-file or --usage-db.")
    if days.since and days.until and days.since > days.until:
        raise HTTPException(400, "since is later than until, so no day lies between them.")
    account = None if "admin" in client.key.scopes else client.key.account
    await recorder.write(with_open=False)
    totals = await asyncio.to_thread(read_usage, recorder.path, days.since, days.until, account)
    if account and not totals:
        return [Usage(key=client.key.name)]
    return [Usage.model_validate(total) for total in totals]
