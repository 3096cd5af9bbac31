"""A key that comes in the first message of ElevenLabs' WebSockets, and what a socket may do until then."""

import asyncio
import json
from contextlib import suppress

import httpx
import pytest
import websockets

from tests.server.test_elevenlabs import characters, send, until_final
from tests.server.test_limits import frame_head
from tests.support.fake import serving_fake
from tests.support.live_server import wait_until
from voxpool.server.accounts import keyring
from voxpool.server.accounts.keys import add_key, remove_key
from voxpool.server.transport import connections

KEYS = {"alice": {}, "leaver": {}, "idler": {}, "operator": {"scopes": ["admin"]}}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("late_keys")
    secrets = {name: add_key(folder / "keys.json", name, **fields) for name, fields in KEYS.items()}
    settings = {"key": "test-key", "keys_file": folder / "keys.json", "max_idle_sockets": 1, "client_timeout": 600}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keyring, "_POLL_SECONDS", 0.02)
        with serving_fake(folder, **settings) as server:
            server.secrets = secrets
            yield server


def connect(server, route="stream-input", **options):
    return server.websocket(f"/v1/text-to-speech/default/{route}", **{"additional_headers": {}, **options})


async def refusal_of(socket):
    """The one message that the socket gets before it is closed."""
    error = json.loads(await socket.recv())
    with pytest.raises(websockets.ConnectionClosedError, match="1008"):
        await socket.recv()
    return error


@pytest.mark.parametrize("route", ["stream-input", "multi-stream-input"])
@pytest.mark.parametrize(("field", "prefix"), [("xi_api_key", ""), ("xi-api-key", ""), ("authorization", "Bearer ")])
async def test_the_first_message_brings_the_key_and_is_spoken_too(fake, route, field, prefix):
    async with connect(fake, route) as socket:
        assert socket.response.headers["X-Synthetic-Speech"] == "true"
        await send(socket, text="Hello ", **{field: prefix + fake.key})
        await send(socket, text="there.", ignored="a" * 200_000)  # Only the first message has to be small.
        await send(socket, text="", close_context=True)
        assert characters(await until_final(socket)) == "Hello there. "


@pytest.mark.parametrize("fields", [{}, {"xi_api_key": "wrong"}, {"xi_api_key": ["test-key"]}, {"authorization": "é"}])
async def test_without_a_valid_key_in_the_first_message_nothing_is_spoken(fake, fields):
    num_spoken = len(fake.backend.requests)
    async with connect(fake) as socket:
        await send(socket, text="Hello.", flush=True, **fields)
        assert (await refusal_of(socket))["status"] == "invalid_api_key"
    assert len(fake.backend.requests) == num_spoken


async def test_only_these_sockets_may_open_without_a_key_and_none_with_a_wrong_one(fake):
    empty, wrong = {"xi-api-key": ""}, {"xi-api-key": "wrong"}
    for opening in (connect(fake, additional_headers=wrong), fake.websocket(additional_headers=empty)):
        with pytest.raises(websockets.InvalidStatus, match="401"):
            await opening
    with pytest.raises(websockets.InvalidStatus, match="403"):
        await connect(fake, origin="https://stranger.example")
    assert httpx.get(f"{fake.url}/v1/text-to-speech/a/stream-input", trust_env=False, verify=False).status_code == 401


async def test_a_late_key_has_its_own_usage_scopes_and_limits_and_can_be_removed(host):
    async with connect(host) as socket:
        await send(socket, text="Hello.", xi_api_key=host.secrets["alice"], timestamps=False)
        await send(socket, text="")
        await until_final(socket)
    assert [(each["key"], each["characters"]) for each in host.http.get("/v1/usage").json()] == [("alice", 6)]
    async with connect(host) as socket:
        await send(socket, text="Hello.", xi_api_key=host.secrets["operator"])
        assert (await refusal_of(socket))["status"] == "permission_denied"
    async with host.websocket(additional_headers={"X-API-Key": host.secrets["idler"]}), connect(host) as socket:
        await send(socket, text=" ", xi_api_key=host.secrets["idler"])
        assert "max_idle_sockets" in (await refusal_of(socket))["message"]
    wait_until(lambda: host.backend.counters.sockets.total() == 0)
    async with connect(host) as socket:
        await send(socket, text=" ", xi_api_key=host.secrets["leaver"])
        wait_until(host.backend.counters.sockets.total)
        remove_key(host.folder / "keys.json", "leaver")
        await socket.wait_closed()
    assert (socket.close_code, socket.close_reason) == (1008, "The key has been removed.")


async def test_an_unfinished_first_message_is_held_to_the_size_of_a_head(fake):
    async with connect(fake) as socket:
        socket.transport.write(frame_head(1 << 20) + b" " * (connections.MAX_HEAD_BYTES + 1 - len(frame_head(0))))
        await socket.wait_closed()
    assert socket.close_code == 1008 and "65536 bytes" in socket.close_reason


@pytest.mark.thorough
async def test_a_socket_that_brings_no_key_in_time_is_closed_and_one_that_did_stays(tmp_path):
    with serving_fake(tmp_path, key="k", client_timeout=3) as server:
        async with connect(server, "multi-stream-input") as known:
            await send(known, xi_api_key="k")
            async with connect(server) as silent:
                await silent.wait_closed()
            await (await known.ping())
    assert silent.close_code == 1008 and "3 s (client_timeout)" in silent.close_reason


async def test_a_socket_with_no_key_yet_gives_way_when_files_run_short(host, monkeypatch):
    async with connect(host) as known, connect(host) as stranger:
        await send(known, text=" ", xi_api_key=host.secrets["alice"])
        wait_until(host.backend.counters.sockets.total)
        monkeypatch.setattr(connections, "file_limit", lambda: 2)
        while stranger.close_code is None:  # Each new connection drops the one that has been idle longest.
            with suppress(httpx.TransportError):
                httpx.get(f"{host.url}/health", trust_env=False, verify=False)
            await asyncio.sleep(0.01)
        await (await known.ping())
