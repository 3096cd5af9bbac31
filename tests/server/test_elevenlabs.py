"""ElevenLabs' protocol on the wire. Its stock clients are in test_voice_agents.py, and doors.py has it too."""

import base64
import io
import json

import av
import pytest
import websockets

from tests.support.listening import SENTENCES, SPEECH
from tests.support.live_server import wait_until

SPEAK = "/v1/text-to-speech/default"
TEXT = f"{SENTENCES[0]} It costs $7.50."


def connect(server, route="multi-stream-input", voice="default", query=""):
    address = f"/v1/text-to-speech/{voice}/{route}?output_format=pcm_8000{query}"
    return server.websocket(address, additional_headers={"xi-api-key": server.key or ""})


async def send(socket, **fields):
    await socket.send(json.dumps(fields))


async def until_final(socket, count=1):
    messages = []
    while sum(bool(message.get("isFinal")) for message in messages) < count:
        messages.append(json.loads(await socket.recv()))
    return messages


def characters(messages):
    return "".join(character for message in messages for character in (message.get("alignment") or {}).get("chars", ""))


def seconds(messages):
    return sum(len(base64.b64decode(message.get("audio") or "")) for message in messages) / 2 / 8000


@pytest.mark.parametrize("route", ["", "/stream"])
@pytest.mark.parametrize(
    ("query", "codec", "rate", "kbps"),
    [
        ("", "mp3float", 44100, 128),
        ("?output_format=mp3_22050_32", "mp3float", 22050, 32),
        ("?output_format=opus_48000_64", "opus", 48000, None),
        ("?output_format=wav_16000", "pcm_s16le", 16000, 256),
    ],
)
def test_the_format_is_the_one_that_the_query_names(fake, route, query, codec, rate, kbps):
    answer = fake.http.post(SPEAK + route + query, json={"text": TEXT}).raise_for_status()
    with av.open(io.BytesIO(answer.content)) as file:
        [stream] = file.streams
        assert (stream.codec_context.name, stream.rate) == (codec, rate)
        assert kbps is None or stream.bit_rate == 1000 * kbps


def test_voice_settings_and_the_switch_for_normalizing_have_their_effect(fake):
    def size(**fields):
        return len(fake.http.post(f"{SPEAK}?output_format=ulaw_8000", json={"text": TEXT, **fields}).content)

    settings = {"stability": 0.5, "similarity_boost": 0.8, "style": 0, "use_speaker_boost": True, "speed": 1.2}
    foreign = {"previous_text": "a", "next_text": "b", "apply_language_text_normalization": False, "model_id": "any"}
    assert size(voice_settings=settings, **foreign) == pytest.approx(size() / 1.2, rel=0.03)
    assert "seven dollars" in fake.backend.texts()[-1]
    size(text="It is 2.", apply_text_normalization="off")
    assert "two" not in fake.backend.texts()[-1]
    size(text="It is 2.", language_code="de")
    assert "two" not in fake.backend.texts()[-1]


def test_a_whole_file_has_a_time_for_each_character_of_the_text(fake):
    long_text = " ".join([TEXT, *SENTENCES[1:6]])
    answer = fake.http.post(f"{SPEAK}/with-timestamps?output_format=pcm_16000", json={"text": long_text}).json()
    alignment = answer["alignment"]
    starts, ends = alignment["character_start_times_seconds"], alignment["character_end_times_seconds"]
    length = len(base64.b64decode(answer["audio_base64"], validate=True)) / 2 / 16000
    assert "".join(alignment["characters"]) == long_text
    assert starts == sorted(starts) and all(start <= end for start, end in zip(starts, ends, strict=True))
    assert length - 1 < ends[-1] <= length + 0.001
    assert (answer["finish_reason"], answer["doubts"]) == ("stop", [])


def test_no_space_is_put_between_chinese_characters(fake):
    answer = fake.http.post(f"{SPEAK}/with-timestamps", json={"text": "你好，今天很冷。"}).json()
    assert "".join(answer["alignment"]["characters"]) == "你好，今天很冷。"


def test_a_stream_has_short_lines_and_times_no_character_after_its_audio(fake):
    answer = fake.http.post(f"{SPEAK}/stream/with-timestamps?output_format=pcm_48000", json={"text": TEXT})
    spoken, sent = "", 0.0
    for line in answer.text.splitlines():
        assert len(line) < 1 << 16
        fields = json.loads(line)
        if fields["alignment"]:
            spoken += "".join(fields["alignment"]["characters"])
            assert fields["alignment"]["character_start_times_seconds"][0] >= sent - 0.05
        sent += len(base64.b64decode(fields["audio_base64"])) / 2 / 48000
    assert spoken == TEXT + " "


def test_errors_have_elevenlabs_shape(fake):
    def refusal(path, headers=None, **fields):
        answer = fake.http.post(path, json={"text": "Hi.", **fields}, headers=headers)
        return answer.status_code, answer.json()["detail"]

    status, detail = refusal("/v1/text-to-speech/21m00Tcm4TlvDq8ikWAM")
    assert (status, detail["status"]) == (404, "voice_not_found") and "21m00" in detail["message"]
    status, detail = refusal(SPEAK, {"xi-api-key": "wrong"})
    assert (status, detail["status"]) == (401, "invalid_api_key")
    status, [problem] = refusal(SPEAK, text=None)
    assert (status, problem["loc"]) == (422, ["body", "text"])
    assert "output_format" in refusal(SPEAK, response_format="wav")[1][0]["msg"]
    for name, cause in (("flac", "output_format must be"), ("ulaw_16000", "must be one of 8000")):
        status, detail = refusal(f"{SPEAK}?output_format={name}")
        assert status == 400 and cause in detail["message"]


def test_the_key_header_chooses_whose_list_of_models_is_given(fake):
    assert fake.http.get("/v1/models").json()["data"][0]["id"] == "demo"
    assert fake.http.get("/v1/models", headers={"xi-api-key": fake.key}).json()[0]["model_id"] == "demo"


def test_a_voice_is_added_listed_kept_from_harm_and_deleted(fake):
    def add(speaker, **fields):
        clips = [("files", b"short"), ("files", (SPEECH / f"{speaker}.wav").read_bytes())]
        form = {"name": "Rachel B", "labels": "{}", "description": "Ours", "remove_background_noise": "false", **fields}
        return fake.http.post("/v1/voices/add", data=form, files=clips)

    assert add("woman").json()["voice_id"] == "Rachel%20B"
    assert add("man").status_code == 409
    assert add("man", replace="true").is_success
    assert fake.http.get("/v1/voices/Rachel%2520B").json()["category"] == "cloned"
    everyone = [voice["name"] for voice in fake.http.get("/v1/voices").json()["voices"]]
    paged, page = [], {"has_more": True, "next_page_token": ""}
    while page["has_more"]:
        page = fake.http.get("/v2/voices", params={"page_size": 4, "next_page_token": page["next_page_token"]}).json()
        paged += [voice["name"] for voice in page["voices"]]
    assert paged == everyone and {"Rachel B", "nova"} <= set(everyone)
    assert fake.http.get("/v2/voices?search=rach").json()["total_count"] == 1
    assert fake.http.delete("/v1/voices/Rachel B").json() == {"status": "ok"}
    assert [fake.http.request(method, "/v1/voices/Rachel B").status_code for method in ("GET", "DELETE")] == [404, 404]


async def test_the_single_socket_speaks_its_text_and_closes_after_an_empty_one(fake):
    async with connect(fake, "stream-input") as socket:
        await send(socket, text=" ", generation_config={"chunk_length_schedule": [50]}, voice_settings=None)
        for word in TEXT.split():
            await send(socket, text=f"{word} ", try_trigger_generation=True)
        await send(socket, text="")
        messages = [json.loads(message) async for message in socket]
    assert socket.close_code == 1000 and messages[-1]["isFinal"]
    assert characters(messages) == TEXT + " " and seconds(messages) > 3


async def test_the_single_socket_closes_with_the_cause_of_a_failure(fake):
    async with connect(fake, "stream-input", voice="nobody") as socket:
        await send(socket, text="Hello. ")
        await send(socket, text="")
        assert json.loads(await socket.recv())["status"] == "voice_not_found"
        await socket.wait_closed()
    assert socket.close_code == 1008 and "nobody" in socket.close_reason


async def test_text_after_the_time_limit_is_refused_and_not_lost_in_silence(impatient_fake):
    async with connect(impatient_fake, "stream-input") as socket:
        await send(socket, text="Hello there")
        assert characters(await until_final(socket)) == "Hello there "
        await send(socket, text="Goodbye.")
        assert "no message came for 3 s" in json.loads(await socket.recv())["message"]


@pytest.mark.parametrize("query", ["&inactivity_timeout=soon", "&output_format=mp4"])
async def test_a_fault_in_the_address_refuses_the_handshake(fake, query):
    with pytest.raises(websockets.InvalidStatus, match="400") as refusal:
        await connect(fake, query=query)
    assert query[1:].partition("=")[0] in json.loads(refusal.value.response.body)["detail"]["message"]


async def test_a_null_in_a_message_leaves_the_addresss_option_in_force(fake):
    async with connect(fake, query="&apply_text_normalization=off") as socket:
        await send(socket, text="It is 2.", apply_text_normalization=None, close_context=True)
        await until_final(socket)
    assert "two" not in fake.backend.texts()[-1]


async def test_contexts_are_spoken_at_once_and_closing_the_socket_loses_no_text(fake):
    async with connect(fake, query="&sync_alignment=true") as socket:
        await send(socket, text="")
        for name in "ab":
            await send(socket, text=" ", context_id=name)
        await send(socket, text=SENTENCES[0], context_id="a")
        await send(socket, text=SENTENCES[1], context_id="b")
        await send(socket, text="", context_id="a")
        await send(socket, close_socket=True)
        messages = [json.loads(message) async for message in socket]
    for name, text in zip("ab", SENTENCES, strict=False):
        own = [message for message in messages if message["contextId"] == name]
        assert characters(own) == text + " " and own[-1]["isFinal"]
    assert {message["contextId"] for message in messages} == {"a", "b"}


async def test_times_count_from_the_start_or_from_the_last_message_as_the_address_says(fake):
    starts = {}
    for is_synced in ("true", "false"):
        async with connect(fake, query=f"&sync_alignment={is_synced}&seed=1") as socket:
            await send(socket, text=" ".join(SENTENCES[:8]), close_context=True)
            alignments = [message["alignment"] for message in await until_final(socket) if message.get("alignment")]
        starts[is_synced], clock = [], 0
        for alignment in alignments:
            starts[is_synced] += [clock + start for start in alignment["charStartTimesMs"]]
            if is_synced == "false":
                clock += alignment["charStartTimesMs"][-1] + alignment["charDurationsMs"][-1]
        assert len(alignments) > 1
    assert starts["true"] == starts["false"] == sorted(starts["true"])


@pytest.mark.parametrize(("query", "fields"), [("&auto_mode=true", {}), ("", {"flush": True})])
async def test_a_sentence_is_spoken_while_its_context_stays_open(fake, query, fields):
    async with connect(fake, query=query) as socket:
        await send(socket, text=SENTENCES[0], context_id="a", **fields)
        messages = []
        while characters(messages) != SENTENCES[0] + " ":
            messages.append(json.loads(await socket.recv()))
        assert not any(message["isFinal"] for message in messages)


async def test_closing_a_context_twice_stops_its_speech(fake):
    fake.http.post(SPEAK, json={"text": "Hi."}).raise_for_status()
    async with connect(fake) as socket:
        with fake.workers_frozen():
            await send(socket, text=TEXT, context_id="a", close_context=True)
            await send(socket, context_id="a", close_context=True)
            assert await until_final(socket) == [{"isFinal": True, "contextId": "a"}]
            wait_until(lambda: fake.backend.counters.streams.total() == 0)
        await send(socket, text="Hello.", context_id="b", close_context=True)
        assert {message["contextId"] for message in await until_final(socket)} == {"b"}


async def test_an_id_that_is_used_again_is_spoken_after_its_first_text(fake):
    async with connect(fake, query="&sync_alignment=true") as socket:
        with fake.workers_frozen():
            await send(socket, text=" ".join(SENTENCES[:8]), close_context=True)
            await send(socket, text="Goodbye.", close_context=True)
            await (await socket.ping())
        assert characters(await until_final(socket, 2)) == " ".join([*SENTENCES[:8], "Goodbye. "])


async def test_a_context_that_is_closed_unflushed_keeps_its_audio_but_gives_its_clock_to_the_next(fake):
    async with connect(fake) as socket:
        with fake.workers_frozen():
            await send(socket, text=SENTENCES[0], context_id="old", close_context=True)
            await send(socket, text="Of course.", context_id="new", close_context=True)
            wait_until(lambda: fake.backend.counters.streams.total() == 2)
        messages = await until_final(socket, 2)
    assert characters(messages) == "Of course. "
    assert seconds([message for message in messages if message["contextId"] == "old"]) > 2
