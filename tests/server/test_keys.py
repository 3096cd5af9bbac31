"""Named keys: their scopes, their voices and adapters, and their removal."""

import asyncio
import base64
import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import websockets
from typer.testing import CliRunner

from tests.server.doors import DOORS, HTTP_DOORS, speak
from tests.server.test_access import handshake_status
from tests.server.test_websocket import receive_until, say, send
from tests.support.fake import FakeBackend, serving_fake, write_fake_adapter
from tests.support.listening import SPEECH
from tests.support.live_server import wait_until
from voxpool.cli import app
from voxpool.messages.counters import SharedCounters
from voxpool.server.accounts import keyring
from voxpool.server.accounts.keys import add_key, digest, remove_key, rotate_key

ROOT = Path(__file__).parents[2]
SECRET = "Zanzibar"
SHORT = {"target_text": "Good morning.", "seed": 1, "response_format": "pcm"}
KEYS = {
    "alice": {},
    "bob": {},
    "speaker": {"scopes": ["speak"], "max_streams": 1, "priority": "batch"},
    "operator": {"scopes": ["admin"]},
}


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


@contextmanager
def two_front_ends(folder, **settings):
    """Two servers that share their counters and the keys file in `folder`, as the front ends of one server do."""
    counters = SharedCounters(1, 2)
    settings = {"key": "test-key", "keys_file": folder / "keys.json", "run_id": f"run{id(counters)}", **settings}
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(keyring, "_POLL_SECONDS", 0.02)
        backends = [FakeBackend(counters, index) for index in range(2)]
        yield [stack.enter_context(serving_fake(folder, backend=backend, **settings)) for backend in backends]


def new_key(front_ends, name, **fields):
    """Add a key to running front ends, and return its headers."""
    secret = add_key(front_ends[0].folder / "keys.json", name, **fields)
    wait_until(lambda: all(each.service.keys.find(digest(secret)) for each in front_ends))
    return bearer(secret)


@pytest.fixture(scope="module")
def front_ends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    secrets = {name: add_key(folder / "keys.json", name, **fields) for name, fields in KEYS.items()}
    with two_front_ends(folder, max_voices=2, lora_dir=folder) as servers:
        servers[0].bearer = {name: bearer(secret) for name, secret in secrets.items()}
        save(servers[0], servers[0].headers, "house", "man").raise_for_status()
        save(servers[0], servers[0].bearer["alice"], SECRET, "woman").raise_for_status()
        yield servers


@pytest.fixture
def node(front_ends):
    return front_ends[0]


def save(server, headers, name, speaker, **fields):
    clip = {"audio_sample": (SPEECH / f"{speaker}.wav").read_bytes()}
    return server.http.post("/v1/audio/voices", data={"name": name, **fields}, files=clip, headers=headers)


def generate(server, key, **fields):
    return server.http.post("/generate", json=SHORT | fields, headers=server.bearer[key])


def ways_to_name(voice):
    """A text and fields, for each way that a request has to choose a voice."""
    yield "Hello.", {"voice": voice}
    yield "HOST: Hello.", {"speakers": {"HOST": voice}}
    yield f'<voice name="{voice}">Hello.</voice>', {}


async def errors(server, headers, text, fields):
    return [(await speak(server, door, text, headers, **fields)).error for door in DOORS]


async def test_no_route_and_no_socket_leads_to_another_keys_voice(node):
    alice, bob = node.bearer["alice"], node.bearer["bob"]
    [folder] = [folder.name for folder in (node.folder / "voices/keys").glob("alice*")]
    paths = [SECRET, f"keys/{folder}/{SECRET}", f"../{folder}/{SECRET}", f"{folder}/{SECRET}", f"{SECRET}.voice"]
    heard = generate(node, "alice", voice=SECRET).raise_for_status().content

    for way in ways_to_name(SECRET):
        assert await errors(node, alice, *way) == [None] * len(DOORS), "the owner gets there this way"
    for name in paths:
        absent = name.replace("anzibar", "anzibaz")
        for way, control in zip(ways_to_name(name), ways_to_name(absent), strict=True):
            refusals = [text.replace("anzibar", "anzibaz") for text in await errors(node, bob, *way)]
            assert refusals == await errors(node, bob, *control), "as if there were no such voice"
    for way in ways_to_name("nobody"):
        assert all("house" in text and SECRET not in text for text in await errors(node, bob, *way))

    for path, methods in node.http.get("/openapi.json").json()["paths"].items():
        for method in methods.keys() & {"get", "delete"} if "models" not in path else ():
            for name in paths if "{" in path else [""]:
                address = re.sub(r"{.*}", name.replace("/", "%2F"), path)
                answer = node.http.request(method, address, headers=bob, params={"q": SECRET[:3]})
                assert not answer.is_success if name else SECRET not in answer.text, (method, path)

    assert [save(node, bob, name, "man").status_code for name in paths[:4]] == [200, 400, 400, 400]
    assert generate(node, "bob", voice=SECRET).content == generate(node, "bob", voice="house").content != heard
    node.http.delete(f"/v1/audio/voices/{SECRET}", headers=bob).raise_for_status()
    assert generate(node, "alice", voice=SECRET).content == heard
    assert SECRET in node.http.get("/v1/audio/voices", headers=alice).text


async def test_a_key_reaches_only_its_own_adapters_and_the_shared_ones(node):
    alice, bob = node.bearer["alice"], node.bearer["bob"]
    for name, owner in (("hers", "alice"), ("common", None)):
        path = str(write_fake_adapter(node.folder / name))
        node.http.post("/loras", json={"name": name, "path": path, "key": owner}).raise_for_status()
    assert "no key named" in node.http.post("/loras", json={"name": "lost", "path": "hers", "key": "alise"}).text
    for headers, name in ((alice, "hers"), (alice, "common"), (bob, "common")):
        assert await errors(node, headers, "Hello.", {"lora_name": name}) == [None] * len(DOORS)
    refusals = [text.replace("hers", "none") for text in await errors(node, bob, "Hello.", {"lora_name": "hers"})]
    assert refusals == await errors(node, bob, "Hello.", {"lora_name": "none"})
    by_model = [await speak(node, "/v1/audio/speech", "Hello.", bob, model=name, seed=1) for name in ("hers", "none")]
    assert by_model[0].audio == by_model[1].audio

    assert "not registered" in save(node, bob, "tuned", "man", lora_name="hers").text
    save(node, alice, "tuned", "man", lora_name="hers").raise_for_status()
    adapted = generate(node, "alice", voice="house", lora_name="hers").content
    assert generate(node, "alice", voice="tuned").content == adapted != generate(node, "alice", voice="house").content
    for name in node.backend.adapter_versions().keys() - {"common"}:  # Among them is the one that her voice holds.
        assert generate(node, "bob", lora_name=name).status_code == 400
    node.http.delete("/v1/audio/voices/tuned", headers=alice).raise_for_status()


def test_shared_voices_are_read_only_without_admin(node):
    bob, shared = node.bearer["bob"], generate(node, "alice", voice="house").content
    refusal = node.http.delete("/v1/audio/voices/house", headers=bob)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "permission_denied")
    save(node, bob, "house", "woman").raise_for_status()
    assert generate(node, "bob", voice="house").content != shared == generate(node, "alice", voice="house").content
    node.http.delete("/v1/audio/voices/house", headers=bob).raise_for_status()
    assert generate(node, "bob", voice="house").content == shared

    save(node, node.bearer["operator"], "lobby", "man").raise_for_status()
    assert (node.folder / "voices/lobby.voice").exists() and generate(node, "bob", voice="lobby").is_success
    node.http.delete("/v1/audio/voices/lobby", headers=node.bearer["operator"]).raise_for_status()


def test_an_upload_destroys_no_voice_unless_it_says_replace(node):
    alice, heard = node.bearer["alice"], generate(node, "alice", voice=SECRET).content
    refusal = save(node, alice, SECRET, "man")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "already_exists")
    assert save(node, alice, SECRET, "woman").is_success, "the same clip again changes nothing"
    assert generate(node, "alice", voice=SECRET).content == heard
    save(node, alice, SECRET, "man", replace="true").raise_for_status()
    assert generate(node, "alice", voice=SECRET).content != heard
    save(node, alice, SECRET, "woman", replace="true").raise_for_status()


def test_uploads_at_once_do_not_pass_the_limit_on_voices(front_ends):
    headers = new_key(front_ends, "collector")
    with ThreadPoolExecutor(10) as threads:
        answers = list(threads.map(lambda index: save(front_ends[index % 2], headers, f"v{index}", "man"), range(10)))
    saved = [answer.json()["id"] for answer in answers if answer.is_success]
    assert len(saved) == 2 and all(answer.is_success or "max_voices" in answer.text for answer in answers)
    assert save(front_ends[0], headers, saved[0], "woman", replace="true").is_success


async def test_each_scope_opens_its_routes_and_no_others(node):
    clip = base64.b64encode((SPEECH / "man.wav").read_bytes()).decode()
    calls = {
        "speak": [("POST", door, {field: "Hi.", **needed}) for door, (field, needed) in HTTP_DOORS.items()],
        "voices": [("DELETE", "/v1/audio/voices/nobody", None)],
        "admin": [("GET", "/metrics", None), ("GET", "/loras", None), ("DELETE", "/loras/none", None)],
    }
    calls["speak"].append(("POST", "/encode_latents", {"wav_base64": clip}))
    calls["admin"].append(("POST", "/loras", {"name": "a", "path": "a"}))
    for key, scopes in {"speaker": {"speak"}, "bob": {"speak", "voices"}, "operator": {"voices", "admin"}}.items():
        for scope, requests in calls.items():
            for method, path, body in requests:
                status = node.http.request(method, path, json=body, headers=node.bearer[key]).status_code
                assert status != 401 and (status == 403) == (scope not in scopes), (key, path)
    assert save(node, node.bearer["speaker"], "mine", "man").status_code == 403
    assert await handshake_status(node, additional_headers=node.bearer["operator"]) == 403
    brief, whole = (node.http.get("/info", headers=node.bearer[key]).json() for key in ("bob", "operator"))
    assert (brief["workers"], brief["lora"], len(whole["workers"])) == ([], {"enabled": True}, 1)
    assert whole["model"].keys() - brief["model"].keys() == {"model_path"}


async def test_max_streams_holds_across_front_ends_and_protocols(front_ends):
    first, second = front_ends
    speaker = first.bearer["speaker"]
    with first.workers_frozen():
        holding = asyncio.create_task(speak(first, "/generate", "Hello.", speaker))
        await asyncio.to_thread(wait_until, lambda: not first.is_idle())
        assert all("max_streams" in text for text in await errors(second, speaker, "Hello.", {}))
        assert (await speak(second, "/generate", "Hello.", first.bearer["bob"])).error is None
    assert (await holding).error is None
    wait_until(lambda: generate(first, "speaker").is_success)


async def test_a_removed_key_leaves_its_successor_no_voices_no_streams_and_no_open_sockets(front_ends):
    node = front_ends[0]
    old = new_key(front_ends, "customer", max_streams=2)
    save(node, old, "private", "woman").raise_for_status()
    async with node.websocket(additional_headers=old) as silent:
        await send(silent, "input.text", text="Hel")
        with node.workers_frozen():
            running = asyncio.create_task(speak(node, "/generate", "Hello.", old))
            await asyncio.to_thread(wait_until, lambda: node.backend.counters.streams.total() == 2)
            remove_key(node.folder / "keys.json", "customer")
            new = new_key(front_ends, "customer", max_streams=1)
            assert (await speak(front_ends[1], "/generate", "Hello.", new)).error is None
            with pytest.raises(websockets.ConnectionClosedError, match=r"1008.*removed"):
                await silent.recv()
    assert (await running).error is None, "speech that was under way finishes"
    wait_until(lambda: node.backend.counters.streams.total() == 0)
    assert "private" not in node.http.get("/v1/audio/voices", headers=new).text
    assert node.http.get("/v1/models", headers=old).status_code == 401

    def voices(*arguments):
        folder = ["--key", "customer", "--voices-dir", str(node.folder / "voices")]
        return CliRunner().invoke(app, ["voices", *arguments, *folder], catch_exceptions=False).stdout

    assert "private" in voices("list")
    voices("remove", "private")
    assert not list((node.folder / "voices").rglob("private.voice"))


def test_a_rotated_key_keeps_its_voices(front_ends):
    node = front_ends[0]
    old = new_key(front_ends, "careless")
    save(node, old, "mine", "woman").raise_for_status()
    new = bearer(rotate_key(node.folder / "keys.json", "careless"))
    wait_until(lambda: "mine" in node.http.get("/v1/audio/voices", headers=new).text)
    assert node.http.get("/v1/audio/voices", headers=old).status_code == 401


def test_a_keys_file_of_version_1_keeps_its_voices_through_a_change_but_not_through_a_removal(tmp_path):
    file = shutil.copy(ROOT / "tests/data/keys/version-1.json", tmp_path / "keys.json")
    (tmp_path / "voices/keys/alice").mkdir(parents=True)
    shutil.copy(ROOT / "tests/data/voices/version-1.voice", tmp_path / "voices/keys/alice/mine.voice")

    def can_speak(secret):
        with serving_fake(tmp_path, keys_file=file) as server:
            return server.http.post("/generate", json=SHORT | {"voice": "mine"}, headers=bearer(secret)).is_success

    assert can_speak("an example")
    assert can_speak(rotate_key(file, "alice"))
    remove_key(file, "alice")
    assert not can_speak(add_key(file, "alice"))


def test_a_damaged_keys_file_changes_nothing(front_ends, caplog):
    file = front_ends[0].folder / "keys.json"
    good = file.read_bytes()
    file.write_bytes(good[:-20])
    try:
        wait_until(lambda: caplog.text.count("The last good keys stay in force") >= 2)
        for server in front_ends:
            assert server.http.get("/v1/models", headers=front_ends[0].bearer["bob"]).status_code == 200
            assert server.http.get("/v1/models", headers=bearer("wrong")).status_code == 401
    finally:
        file.write_bytes(good)


def test_a_server_whose_keys_file_is_empty_of_keys_is_closed(tmp_path):
    add_key(tmp_path / "keys.json", "last")
    remove_key(tmp_path / "keys.json", "last")
    with serving_fake(tmp_path, keys_file=tmp_path / "keys.json") as server:
        assert server.http.get("/v1/models").status_code == 401


async def test_the_log_and_the_metrics_say_who_used_what_and_never_the_text(node, caplog):
    def used():
        return [node.metric(f"key_{name}_total", key="speaker") for name in ("characters", "audio_seconds")]

    def records(request_id):
        all_fields = [getattr(record, "fields", {}) for record in caplog.records]
        return [fields for fields in all_fields if fields.get("id") == request_id]

    caplog.set_level(logging.INFO, "voxpool")
    before, text, headers = used(), "Marzipan is private.", node.bearer["speaker"]
    body = SHORT | {"target_text": text, "voice": "house", "priority": "live"}
    audio = node.http.post("/generate", json=body, headers=headers | {"X-Request-Id": "one"}).content
    wait_until(lambda: records("one"))
    node.http.post("/generate", json=body | {"voice": "Marzipan"}, headers=headers | {"X-Request-Id": "two"})
    async with node.websocket(additional_headers=headers | {"X-Request-Id": "three"}) as socket:
        await send(socket, "session.config", voice="house")
        for _ in range(2):
            await say(socket, text)
            await receive_until(socket, "session.done")
    wait_until(lambda: records("two") and len(records("three")) == 3)

    spoken = {"key": "speaker", "voice": "house", "priority": "batch", "characters": len(text), "outcome": "ok"}
    [request], [refusal], (*utterances, closing) = map(records, ("one", "two", "three"))
    for record in (request, *utterances):
        assert spoken.items() <= record.items() and 0 < record["first_audio_ms"] <= record["duration_ms"]
    assert (request["event"], request["status"]) == ("request", 200)
    assert request["audio_seconds"] == round(len(audio) / 48000, 3)
    assert (refusal["outcome"], refusal["voice"], closing["status"]) == ("refused", None, 101)
    seconds = sum(record["audio_seconds"] for record in (request, *utterances))
    assert used() == pytest.approx([before[0] + 3 * len(text), before[1] + seconds], abs=0.01)
    logged = caplog.text + json.dumps([getattr(record, "fields", {}) for record in caplog.records])
    assert "Marzipan" not in logged and headers["Authorization"][7:] not in logged


def test_the_dashboard_and_the_alerts_use_only_metrics_and_labels_that_are_exported(node):
    generate(node, "bob", response_format="mp3").raise_for_status()
    wait_until(lambda: node.metric("event_loop_lag_seconds_count") > 0)
    text = node.http.get("/metrics").text
    exported = {name: set(re.findall(r'(\w+)="', labels)) for name, labels in re.findall(r"(?m)^(\w+)(\S*) ", text)}
    dashboard = json.loads((ROOT / "deployment/monitoring/dashboard.json").read_text("utf-8"))
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += re.findall(r"(?m)^ +expr: (.*)$", (ROOT / "deployment/monitoring/alerts.yaml").read_text("utf-8"))
    assert len(queries) > 15
    for query in queries:
        names = re.findall(r"nanovllm_\w+", query)
        assert names and set(names) <= exported.keys(), query
        labels = re.findall(r'(\w+)[=!~]+"', query) + re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(labels) - {"job", "instance"} <= set().union(*map(exported.get, names)), query
