"""What each key is counted as having used, and the limits on that."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import AsyncExitStack, closing
from datetime import datetime, timezone
from pathlib import Path

import pytest
import websockets
from typer.testing import CliRunner

from benchmarks import usage as usage_benchmark
from tests.server.doors import DOORS, SOCKET_DOORS, speak
from tests.server.test_keys import bearer, new_key, save, two_front_ends
from tests.server.test_pressure import post_raw
from tests.server.test_websocket import receive_until, send
from tests.support.fake import FakeBackend, serving_fake
from tests.support.listening import SENTENCES
from tests.support.live_server import clip_base64, wait_until
from voxpool.cli import app
from voxpool.errors import ConfigError
from voxpool.messages.counters import SharedCounters
from voxpool.server.accounts import limits, usage_file
from voxpool.server.accounts.keys import add_key, change_key, remove_key
from voxpool.text.duration import estimate_seconds

STORED = Path(__file__).parents[1] / "data/usage/version-1.db"
TEXT = "Marzipan is **sweet**. It is late."
# Records are dated by the real clock. So they all count in the first of these months, and none in the second.
THIS_MONTH = datetime(2000, 1, 15, tzinfo=timezone.utc)
LATER_MONTH = datetime(9000, 1, 15, tzinfo=timezone.utc)


@pytest.fixture(scope="module", autouse=True)
def fixed_calendar():
    """No month ends during a test, unless the test ends it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "utc_now", lambda: THIS_MONTH)
        yield


@pytest.fixture(scope="module")
def front_ends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    add_key(folder / "keys.json", "first")
    with two_front_ends(folder, max_idle_sockets=3) as servers:
        yield servers


def rows(server, key):
    with closing(sqlite3.connect(server.folder / "usage.db")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT * FROM requests WHERE key = ? ORDER BY started", [key]).fetchall()


def ended_rows(server, key, count):
    wait_until(lambda: sum(row["outcome"] != "open" for row in rows(server, key)) >= count)
    return rows(server, key)


def usage(path, *flags):
    return CliRunner().invoke(app, ["usage", "--usage-db", str(path), *flags], catch_exceptions=False).stdout


async def test_every_door_records_what_its_client_got_and_never_the_text(front_ends):
    first, second = front_ends
    headers = new_key(front_ends, "alice") | {"X-Request-Id": "repeated"}
    heard = [await speak(front_ends[index % 2], door, TEXT, headers) for index, door in enumerate(DOORS)]
    heard.append(await speak(first, "/generate", TEXT, headers, stream=False))
    assert (await speak(first, "/generate", TEXT, headers, voice="nobody")).error
    records = ended_rows(first, "alice", len(heard))
    assert [(row["characters"], row["outcome"]) for row in records] == [(len(TEXT), "ok")] * len(heard)
    assert [row["audio_seconds"] for row in records] == pytest.approx([each.seconds for each in heard], abs=0.001)
    assert {row["request_id"] for row in records} == {"repeated"}
    assert not any(b"arzipan" in file.read_bytes() for file in first.folder.glob("usage.db*"))

    seconds = pytest.approx(sum(each.seconds for each in heard), abs=0.01)
    own = {"key": "alice", "requests": len(heard), "characters": len(heard) * len(TEXT), "audio_seconds": seconds}
    assert second.http.get("/v1/usage", headers=headers).json() == [own]
    assert own in second.http.get("/v1/usage").json()
    assert own in json.loads(usage(first.folder / "usage.db", "--json"))
    nothing = [{"key": "bob", "requests": 0, "characters": 0, "audio_seconds": 0}]
    assert first.http.get("/v1/usage", headers=new_key(front_ends, "bob")).json() == nothing
    assert first.http.get("/v1/usage?until=2020-01-01").json() == []


@pytest.mark.parametrize("fields", [{}, {"stream": False}], ids=["streamed", "whole"])
def test_a_long_text_that_is_cancelled_counts_only_as_far_as_it_was_sent(front_ends, fields):
    server, name = front_ends[0], f"leaver{len(fields)}"
    text = " ".join(SENTENCES * 3)[:9000]
    headers = new_key(front_ends, name, characters_per_month=len(text) + 10)
    body = {"target_text": text, "response_format": "pcm", "sample_rate": 96000, **fields}
    with post_raw(server, body, headers=headers) as connection:
        connection.recv(1)
        # A stream that stands still is in the file too, so that a kill would not lose it.
        assert wait_until(lambda: rows(server, name))[0]["outcome"] == "open"
    [record] = ended_rows(server, name, 1)
    assert record["outcome"] == "cancelled"
    assert 0 < record["characters"] < 1000 and record["characters"] < 20 * (record["audio_seconds"] + 1)
    rest = {"target_text": text[: len(text) - record["characters"]], "max_generate_length": 2}
    assert server.http.post("/generate", json=rest, headers=headers).is_success, "the rest was given back"
    assert ended_rows(server, name, 2)[1]["characters"] < 300


@pytest.mark.parametrize(
    "text", ["The morning train leaves the old station.", "早上的火车从老车站慢慢开出去了。"], ids=["en", "zh"]
)
def test_half_a_sentence_counts_as_half_its_characters_in_any_script(front_ends, text):
    server = front_ends[0]
    name = f"halved{len(text)}"
    headers = new_key(front_ends, name)
    half = round(estimate_seconds(text) / server.backend.model.patch_seconds / 2)
    server.http.post("/generate", json={"target_text": text, "max_generate_length": half}, headers=headers)
    [record] = ended_rows(server, name, 1)
    assert record["characters"] == pytest.approx(len(text) / 2, abs=2)


async def test_speech_goes_on_while_the_file_is_locked_and_no_record_is_lost(front_ends):
    server = front_ends[0]
    headers = new_key(front_ends, "patient", characters_per_month=1000, requests_per_minute=10)
    with closing(sqlite3.connect(server.folder / "usage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        assert [(await speak(server, door, TEXT, headers)).error for door in DOORS] == [None] * len(DOORS)
        assert rows(server, "patient") == []
    assert len(ended_rows(server, "patient", len(DOORS))) == len(DOORS)


async def test_records_wait_while_the_file_cannot_be_written(front_ends, caplog):
    server = front_ends[0]
    headers = new_key(front_ends, "unlucky")
    with closing(sqlite3.connect(server.folder / "usage.db", isolation_level=None)) as database:
        database.execute("CREATE TRIGGER full BEFORE INSERT ON requests BEGIN SELECT RAISE(FAIL, 'no room'); END")
        await speak(server, "/generate", TEXT, headers)
        wait_until(lambda: "Cannot write usage" in caplog.text)
        database.execute("DROP TRIGGER full")
    assert [row["characters"] for row in ended_rows(server, "unlucky", 1)] == [len(TEXT)]


async def test_recording_outlasts_an_error_that_is_not_the_databases(front_ends, caplog, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError("no memory")

    headers = new_key(front_ends, "squeezed")
    with monkeypatch.context() as patch:
        patch.setattr("voxpool.server.accounts.usage.write_records", run_out_of_memory)
        await speak(front_ends[0], "/generate", TEXT, headers)
        wait_until(lambda: "no memory" in caplog.text)
    assert [row["characters"] for row in ended_rows(front_ends[0], "squeezed", 1)] == [len(TEXT)]


async def test_requests_a_minute_hold_over_all_front_ends_and_doors(front_ends):
    headers = new_key(front_ends, "hasty", requests_per_minute=5)
    crowd = [speak(server, door, "Hello.", headers) for server in front_ends for door in DOORS]
    assert sum(heard.error is None for heard in await asyncio.gather(*crowd)) == 5
    for door in DOORS:
        refused = await speak(front_ends[0], door, "Hello.", headers)
        assert "requests_per_minute" in refused.error and 0 < refused.retry_after <= 60 and not refused.audio
    answer = front_ends[1].http.post("/v1/audio/speech", json={"input": "Hi."}, headers=headers)
    assert (answer.status_code, answer.json()["error"]["type"]) == (429, "rate_limit_error")
    clip = {"wav_base64": clip_base64("man")}
    assert front_ends[1].http.post("/encode_latents", json=clip, headers=headers).status_code == 429
    assert save(front_ends[1], headers, "mine", "man").status_code == 429
    assert (await speak(front_ends[0], "/generate", "Hello.")).error is None


async def test_a_request_stops_counting_after_its_minute_and_a_refusal_never_counts(front_ends, monkeypatch):
    monkeypatch.setattr(limits, "_MINUTE", 0.2)
    server, headers = front_ends[0], new_key(front_ends, "steady", requests_per_minute=1)
    for _ in range(3):
        wait_until(lambda: server.http.post("/generate", json={"target_text": "Hi."}, headers=headers).is_success)


async def test_characters_a_month_hold_over_all_front_ends_and_doors(front_ends):
    headers = new_key(front_ends, "wordy", characters_per_month=3 * len(TEXT) + 5)
    crowd = [speak(server, door, TEXT, headers) for server in front_ends for door in DOORS]
    assert sum(heard.error is None for heard in await asyncio.gather(*crowd)) == 3
    for door in DOORS:
        refused = await speak(front_ends[1], door, TEXT, headers)
        assert "has 5 of its" in refused.error and refused.retry_after == 17 * 86400 + 1 and not refused.audio
    answer = front_ends[0].http.post("/v1/audio/speech", json={"input": TEXT}, headers=headers)
    assert (answer.status_code, answer.json()["error"]["code"]) == (429, "quota_exceeded")
    assert (await speak(front_ends[0], "/generate", "Five.", headers)).error is None


async def test_text_in_pieces_stops_at_the_months_limit(front_ends):
    server, headers = front_ends[0], new_key(front_ends, "trickler", characters_per_month=30)
    async with server.websocket(additional_headers=headers) as socket:
        await send(socket, "input.text", text="The train is late.")
        await send(socket, "input.flush")
        await receive_until(socket, "audio.done")
        await send(socket, "input.text", text=" We will wait for it.")
        [error] = await receive_until(socket, "error")
    assert error["code"] == "quota_exceeded"
    assert [row["characters"] for row in ended_rows(server, "trickler", 1)] == [len("The train is late.")]


@pytest.mark.parametrize("door", SOCKET_DOORS)
async def test_a_key_keeps_only_so_many_idle_sockets(front_ends, door):
    headers = new_key(front_ends, f"idler{len(door)}")
    async with AsyncExitStack() as sockets:
        for index in range(3):
            await sockets.enter_async_context(front_ends[index % 2].websocket(door, additional_headers=headers))
        with pytest.raises(websockets.InvalidStatus, match="429") as refusal:
            await front_ends[1].websocket(door, additional_headers=headers)
        assert b"max_idle_sockets" in refusal.value.response.body
    wait_until(lambda: front_ends[0].backend.counters.sockets.total() == 0)


def left(server, headers):
    """The characters that the key has left, as a refusal states them."""
    answer = server.http.post("/generate", json={"target_text": "a" * 1000}, headers=headers)
    return int(answer.json()["detail"].split()[3])


def use(server, headers):
    server.http.post("/generate", json={"target_text": "Ten chars."}, headers=headers).raise_for_status()


def test_a_months_use_outlasts_a_restart_but_not_the_month_and_passes_to_no_later_key(tmp_path, monkeypatch):
    file = tmp_path / "keys.json"
    headers = bearer(add_key(file, "alice"))
    with serving_fake(tmp_path, keys_file=file) as server:
        use(server, headers)
    change_key(file, "alice", characters_per_month=100)
    monkeypatch.setattr(limits, "_TICK_SECONDS", 0.01)
    with serving_fake(tmp_path, keys_file=file) as server, monkeypatch.context() as calendar:
        use(server, headers)
        assert left(server, headers) == 80
        calendar.setattr(limits, "utc_now", lambda: LATER_MONTH)
        wait_until(lambda: left(server, headers) == 100)
    remove_key(file, "alice")
    headers = bearer(add_key(file, "alice", characters_per_month=100))
    with serving_fake(tmp_path, keys_file=file) as server:
        use(server, headers)
        assert left(server, headers) == 90
        wait_until(lambda: server.http.get("/v1/usage", headers=headers).json()[0]["characters"] == 10)
    latest, earlier = json.loads(usage(tmp_path / "usage.db", "--json"))
    assert (latest["key"], latest["characters"]) == ("alice", 10)
    assert (earlier["key"][:6], earlier["characters"]) == ("alice+", 20)


async def test_a_month_begins_on_time_and_gets_nothing_back_from_the_last(front_ends, monkeypatch):
    async def reserve(text, expected):
        await send(socket, "input.text", text=text)
        wait_until(lambda: left(server, headers) == expected)

    server, headers = front_ends[0], new_key(front_ends, "reveller", characters_per_month=100)
    async with server.websocket(additional_headers=headers) as socket:
        with server.workers_frozen():
            await reserve("Good morning to all ", 80)
            monkeypatch.setattr(limits, "utc_now", lambda: LATER_MONTH)
            assert left(server, headers) == 100
            use(front_ends[1], headers)
            async with server.websocket(additional_headers=headers) as other:
                await send(other, "input.text", text="Twelve more ")
                await reserve("of us", 73)
                await send(socket, "input.cancel")
                await receive_until(socket, "session.done")
                assert left(server, headers) == 78


def test_a_refusal_at_the_turn_of_the_month_does_not_ask_to_wait_for_the_next(monkeypatch):
    monkeypatch.setattr(limits, "utc_now", lambda: datetime(2027, 1, 1, 0, 0, 0, 500_000, timezone.utc))
    assert limits._seconds_to_next_month() == 1


def test_a_front_end_that_replaces_another_counts_what_that_one_sent_once(tmp_path):
    headers = bearer(add_key(tmp_path / "keys.json", "alice", characters_per_month=100))
    counters = SharedCounters(1, 1)
    for expected in (90, 80):
        backend = FakeBackend(counters)
        with serving_fake(tmp_path, keys_file=tmp_path / "keys.json", backend=backend, run_id="run") as server:
            use(server, headers)
            assert left(server, headers) == expected
        counters.clear_router(0)


def test_replicas_that_share_a_folder_add_their_usage_up(tmp_path, monkeypatch):
    headers = bearer(add_key(tmp_path / "keys.json", "alice", characters_per_month=100))
    for host, expected in (("one", 90), ("two", 80)):
        monkeypatch.setattr(usage_file.socket, "gethostname", lambda host=host: host)
        with serving_fake(tmp_path, keys_file=tmp_path / "keys.json", usage_db=tmp_path / "usage") as server:
            use(server, headers)
            assert left(server, headers) == expected
    assert sorted(file.name for file in (tmp_path / "usage").iterdir()) == ["one.db", "two.db"]
    assert json.loads(usage(tmp_path / "usage", "--json"))[0]["characters"] == 20


def test_the_month_still_turns_after_the_usage_file_was_out_of_reach(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(limits, "_REREAD_SECONDS", 0)
    headers = bearer(add_key(tmp_path / "keys.json", "alice", characters_per_month=100))
    with serving_fake(tmp_path, keys_file=tmp_path / "keys.json") as server:
        use(server, headers)
        server.service.usage.path = tmp_path / ("x" * 300)  # Even `stat` fails there, as on a volume that is gone.
        wait_until(lambda: "Monthly limits go by what was last read" in caplog.text)
        monkeypatch.setattr(limits, "utc_now", lambda: LATER_MONTH)
        wait_until(lambda: left(server, headers) == 100)


def test_a_stored_version_1_file_opens_and_its_names_stay_text_in_a_spreadsheet(tmp_path):
    file = shutil.copy(STORED, tmp_path / "usage.db")
    assert usage(file, "--csv").splitlines() == [
        "key,requests,characters,audio_seconds",
        "'007,1,5,0.500",
        "'MAR-1,1,7,0.750",
        "alice,2,300,21.500",
    ]
    for flags, characters in ((["--since", "2026-11-01"], 200), (["--until", "2026-10-31"], 100)):
        assert json.loads(usage(file, "--json", *flags))[-1]["characters"] == characters
    assert usage(file).splitlines()[-1].split() == ["alice", "2", "300", "21.5"]


def test_days_in_the_wrong_order_are_refused_and_not_reported_as_no_usage(front_ends):
    result = CliRunner().invoke(app, ["usage", "--since", "2026-11-01", "--until", "2026-10-01"])
    assert result.exit_code == 2 and "is later than" in result.output
    answer = front_ends[0].http.get("/v1/usage?since=2026-11-01&until=2026-10-01")
    assert answer.status_code == 400 and "is later than" in answer.text


def test_a_misspelt_parameter_is_refused_and_not_answered_with_all_time(front_ends):
    answer = front_ends[0].http.get("/v1/usage?from=2026-11-01")
    assert answer.status_code == 400 and answer.json()["error"]["param"] == "from"


def test_a_day_that_cannot_be_read_is_refused_by_its_parameters_name(front_ends):
    error = front_ends[0].http.get("/v1/usage?since=2026-11-01&until=2026-11-31").json()["error"]
    assert error["param"] == "until" and error["message"].startswith("until: ")


@pytest.mark.parametrize(
    ("script", "cause"), [("PRAGMA user_version = 2", "version 2"), ("CREATE TABLE mine (a)", "another program's")]
)
def test_a_database_that_is_not_a_usage_file_is_refused_and_left_alone(tmp_path, script, cause):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.executescript(script)
    before = (tmp_path / "other.db").read_bytes()
    for attempt in (usage, usage_file.open_for_writing):
        with pytest.raises(ConfigError, match=cause):
            attempt(tmp_path / "other.db")
    assert (tmp_path / "other.db").read_bytes() == before
    with pytest.raises(ConfigError, match="no usage file"):
        usage(tmp_path / "missing.db")


@pytest.mark.model
@pytest.mark.thorough
def test_usage_is_what_clients_got_through_cancels_a_killed_worker_and_a_killed_front_end(tmp_path):
    result = usage_benchmark.run(48, tmp_path)
    assert result["wrong"] == []
    assert result["finished and exact"] >= 10 and result["cancelled"] >= 2
