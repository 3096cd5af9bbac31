import asyncio
import base64
import io
import json
import logging
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import websockets

from tests.support.listening import SENTENCES, SPEECH, word_error_rate
from tests.support.live_server import wait_until
from tests.support.processes import PATIENCE

PCM = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": 8000}
REQUEST = {"model_id": "sonic-3", "voice": {"mode": "id", "id": "nova"}, "output_format": PCM, "language": "en"}


def connect(server):
    return server.websocket("/tts/websocket?cartesia_version=2025-04-16", additional_headers={"X-API-Key": server.key})


async def send(socket, context_id, transcript, more=False, **fields):
    await socket.send(
        json.dumps({**REQUEST, "context_id": context_id, "transcript": transcript, "continue": more, **fields})
    )


async def receive_until(socket, kind, count=1):
    received = []
    while sum(message["type"] == kind for message in received) < count:
        received.append(json.loads(await asyncio.wait_for(socket.recv(), PATIENCE)))
    return received


def audio_of(messages):
    data = b"".join(base64.b64decode(message["data"]) for message in messages if message["type"] == "chunk")
    return np.frombuffer(data, "<i2").astype(np.float32) / 32768


def words_of(messages):
    """Also checks that each word comes ahead of its audio, and in order."""
    words = []
    for index, message in enumerate(messages):
        if times := message.get("word_timestamps"):
            assert times["start"][0] >= len(audio_of(messages[:index])) / 8000 - 0.002
            words += zip(times["words"], times["start"], times["end"], strict=True)
    times = [time for word in words for time in word[1:]]
    assert times == sorted(times)
    assert times[-1] <= len(audio_of(messages)) / 8000 + 0.002
    return [word[0] for word in words]


async def test_contexts_are_spoken_side_by_side_with_word_times(server):
    async with connect(server) as socket:
        for piece in SENTENCES[0].split():
            await send(socket, "pieces", piece + " ", True, add_timestamps=True, seed=1)
        await send(socket, "whole", "Good morning.")
        received = await receive_until(socket, "done")  # while the first is still open
        assert {"context_id": "whole", "done": True, "status_code": 200}.items() <= received[-1].items()
        await send(socket, "pieces", "It is $5.", True)
        await send(socket, "pieces", " ", voice="only the first message's options count")
        received += await receive_until(socket, "done")
    pieces, whole = ([each for each in received if each["context_id"] == name] for name in ("pieces", "whole"))
    assert words_of(pieces) == [*SENTENCES[0].split(), "It", "is", "$5."]
    assert {each["type"] for each in whole} == {"chunk", "done"}
    assert word_error_rate([f"{SENTENCES[0]} It is $5."], [audio_of(pieces)], 8000) <= 0.1


async def test_a_flush_is_answered_after_its_audio_and_times_go_on(fake):
    async with connect(fake) as socket:
        await send(socket, "a", "Let me see", True, flush=True, add_timestamps=True)
        await send(socket, "a", "", True, flush=True)
        await send(socket, "a", "Here it is.")
        received = await receive_until(socket, "done")
    flushes = [index for index, each in enumerate(received) if each["type"] == "flush_done"]
    assert [received[index]["flush_id"] for index in flushes] == [1, 2]
    assert words_of(received[: flushes[0]]) == ["Let", "me", "see"]
    assert words_of(received) == ["Let", "me", "see", "Here", "it", "is."]


@pytest.mark.parametrize(("fields", "reason"), [({"voice": "nobody"}, "error"), ({"max_generate_length": 2}, "length")])
async def test_a_contexts_finish_reason_covers_the_text_before_a_flush(fake, fields, reason):
    async with connect(fake) as socket:
        await send(socket, "a", SENTENCES[0], flush=True, **fields)
        await send(socket, "a", SENTENCES[0], flush=True)  # The id is used again, and starts afresh.
        received = await receive_until(socket, "done", 2)
    assert [each["finish_reason"] for each in received if each["type"] == "done"] == [reason, "stop"]


async def test_unfinished_text_is_spoken_after_the_buffer_delay_and_a_silent_context_ends(impatient_fake):
    async with impatient_fake.websocket("/tts/websocket") as socket:
        await send(socket, "a", "Let me see", True, max_buffer_delay_ms=0)
        assert len(audio_of(await receive_until(socket, "done"))) > 4000  # after client_timeout


async def test_nothing_of_a_cancelled_context_follows_and_its_work_stops(server):
    async with connect(server) as socket:
        await send(socket, "old", " ".join(SENTENCES), True)
        await receive_until(socket, "chunk")
        await socket.send(json.dumps({"context_id": "old", "cancel": True}))
        await socket.send(json.dumps({"context_id": "unknown", "cancel": True}))
        await send(socket, "mark", "")
        await receive_until(socket, "done")
        await send(socket, "new", "Yes?")
        assert {each["context_id"] for each in await receive_until(socket, "done")} == {"new"}
        await asyncio.to_thread(wait_until, server.is_idle)


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"voice": {"mode": "id", "id": "nobody"}}, "voice_not_found", "nobody"),
        ({"voice": {"mode": "embedding", "embedding": [0.5]}}, "invalid_request", "voice"),
        ({"output_format": PCM | {"encoding": "pcm_mulaw", "sample_rate": 16000}}, "invalid_request", "8000"),
        ({"output_format": PCM | {"container": "ogg"}}, "invalid_request", "output_format"),
        ({"generation_config": {"speed": 9}}, "invalid_request", "generation_config"),
        ({"transcript": "word " * 900}, "invalid_request", "max_text_chars"),
    ],
)
async def test_an_error_names_its_cause_and_ends_only_its_context(small_fake, fields, code, named):
    body = {**REQUEST, "transcript": "Hi.", "context_id": "a", **fields}
    async with small_fake.websocket("/tts/websocket") as socket:
        await socket.send(json.dumps(body))
        error, done = await receive_until(socket, "done")
        await socket.send("[not json")
        assert (await receive_until(socket, "error"))[0]["context_id"] is None
    assert (error["context_id"], error["status_code"], error["done"], done["context_id"]) == ("a", 400, False, "a")
    for answer in (error, *(small_fake.http.post(path, json=body).json() for path in ("/tts/bytes", "/tts/sse"))):
        assert (answer["error_code"], answer["title"]) == (code, "Bad Request")
        assert named in answer["message"]
        assert answer["request_id"]


async def test_the_number_of_open_contexts_is_limited(fake):
    async with connect(fake) as socket:
        with fake.workers_frozen():
            for number in range(257):
                await send(socket, str(number), "", True)
            error = (await receive_until(socket, "error"))[-1]
    assert (error["context_id"], error["status_code"]) == ("256", 429)


async def test_a_key_is_needed_and_may_be_sent_as_cartesias_clients_send_it(fake, caplog):
    caplog.set_level(logging.INFO, "voxpool")
    with pytest.raises(websockets.InvalidStatus, match="401"):
        await fake.websocket("/tts/websocket", additional_headers={"X-API-Key": "wrong"})
    async with fake.websocket(f"/tts/websocket?api_key={fake.key}", additional_headers={}) as socket:
        await send(socket, "a", "")
        await receive_until(socket, "done")
    assert "/tts/websocket" in caplog.text and fake.key not in caplog.text
    refused = fake.http.get(f"/voices?api_key={fake.key}", headers={"Authorization": ""})
    assert (refused.status_code, refused.json()["error_code"]) == (401, "invalid_api_key")
    assert fake.http.get("/info", headers={"Authorization": "", "X-API-Key": fake.key}).is_success
    assert fake.metric("http_requests_total", route="/tts/websocket", status="401") >= 1


def test_a_field_that_is_missing_from_an_object_is_named(small_fake):
    answer = small_fake.http.post("/tts/bytes", json={"output_format": {"container": "wav"}})
    assert answer.json()["message"] == "transcript: Field required; output_format.sample_rate: Field required"


def test_every_encoding_and_container_holds_the_same_speech(fake):
    def speech(**format):
        body = {**REQUEST, "transcript": "Hello.", "seed": 1, "output_format": PCM | format}
        return fake.http.post("/tts/bytes", json=body).raise_for_status().content

    expected = np.frombuffer(speech(), "<i2") / 32768
    for encoding, subtype in {"s16le": "PCM_16", "f32le": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}.items():
        wav = speech(encoding=f"pcm_{encoding}", container="wav")
        samples, rate = soundfile.read(io.BytesIO(wav))
        assert (rate, soundfile.info(io.BytesIO(wav)).subtype) == (8000, subtype)
        np.testing.assert_allclose(samples, expected, atol=0.02)
        assert len(speech(encoding=f"pcm_{encoding}")) == len(wav) - 44
    mp3 = speech(container="mp3", sample_rate=44100, bit_rate=64000)
    samples, rate = soundfile.read(io.BytesIO(mp3))
    assert 8 * len(mp3) / (len(samples) / rate) == pytest.approx(64000, rel=0.05)
    assert soxr.resample(samples, rate, 8000).std() == pytest.approx(expected.std(), rel=0.2)


async def test_a_context_speaks_in_the_voice_that_it_names(fake):
    body = {"input": "Hello.", "voice": "onyx", "seed": 1, "response_format": "pcm", "sample_rate": 8000}
    expected = np.frombuffer(fake.http.post("/v1/audio/speech", json=body).content, "<i2") / 32768
    async with connect(fake) as socket:
        await send(socket, "a", "Hello.", voice={"mode": "id", "id": "onyx"}, seed=1)
        np.testing.assert_allclose(audio_of(await receive_until(socket, "done")), expected, atol=0.01)


def test_events_carry_audio_and_words_at_the_speed_asked_for(fake):
    def events(**fields):
        body = {**REQUEST, "transcript": "Good morning, all.", "add_timestamps": True, "seed": 1, **fields}
        lines = fake.http.post("/tts/sse", json=body).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]

    plain, fast = events(speed="normal"), events(generation_config={"speed": 2, "emotion": "calm"})
    assert words_of(plain) == words_of(fast) == ["Good", "morning,", "all."]
    assert [each["done"] for each in fast] == [False] * (len(fast) - 1) + [True]
    assert len(audio_of(fast)) == pytest.approx(len(audio_of(plain)) / 2, rel=0.1)


def test_voices_are_listed_page_by_page(fake):
    names, page = [], {"next_page": "", "has_more": True}
    while page["has_more"]:
        page = fake.http.get("/voices", params={"limit": 5, "starting_after": page["next_page"]}).json()
        names += [voice["id"] for voice in page["data"]]
    assert names == sorted(voice["id"] for voice in fake.http.get("/v1/audio/voices").json()["voices"])
    assert fake.http.get("/voices", params={"starting_after": names[-1]}).json()["data"] == []
    assert [fake.http.get(f"/voices/{name}").status_code for name in ("nova", "nobody")] == [200, 404]


def test_a_voice_saved_under_a_built_in_name_is_listed_as_the_callers_own(fake):
    assert not fake.http.get("/voices/fable").json()["is_owner"]
    clip = {"audio_sample": (SPEECH / "man.wav").read_bytes()}
    fake.http.post("/v1/audio/voices", data={"name": "fable"}, files=clip).raise_for_status()
    try:
        assert fake.http.get("/voices/fable").json()["is_owner"]
        assert "fable" in [voice["id"] for voice in fake.http.get("/voices?is_owner=true").json()["data"]]
    finally:
        fake.http.delete("/v1/audio/voices/fable")


async def test_a_lone_emoji_is_a_moment_of_silence_but_an_empty_text_is_an_error(fake):
    async with connect(fake) as socket:
        await send(socket, "a", "👍", add_timestamps=True)
        received = await receive_until(socket, "done")
    assert {each["type"] for each in received} == {"chunk", "done"}
    assert audio_of(received).tolist() == [0] * 800
    routes = {
        "/tts/bytes": ("transcript", REQUEST),
        "/v1/audio/speech": ("input", {"response_format": "pcm", "sample_rate": 8000}),
    }
    for path, (field, body) in routes.items():
        for options in ({}, {"split": False, "normalize": False}, {"stream": False}):
            assert fake.http.post(path, json={**body, field: "👍", **options}).content == bytes(1600)
        assert fake.http.post(path, json={**body, field: ""}).status_code == 400
    assert fake.generate("👍").status_code == 400


async def test_contexts_that_are_refused_for_their_length_hold_no_memory(fake):
    huge = "word " * (1 << 18)
    async with connect(fake) as socket:
        tracemalloc.start()
        try:
            for number in range(30):
                await send(socket, str(number), huge, True)
                assert "max_text_chars" in (await receive_until(socket, "error"))[-1]["message"]
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 5 * len(huge)
