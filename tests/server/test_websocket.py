import asyncio
import json
import re

import numpy as np
import pytest
import websockets

from tests.support.listening import SENTENCES, speaker, word_error_rate
from tests.support.live_server import clip_base64, wait_until
from tests.support.playback import play
from tests.support.processes import PATIENCE


async def send(socket, kind, **fields):
    await socket.send(json.dumps({"type": kind, **fields}))


async def say(socket, text):
    await send(socket, "input.text", text=text)
    await send(socket, "input.done")


async def receive_until(socket, kind):
    """Events as dicts and audio as bytes, up to and including the first event of this kind."""
    received = []
    while not received or isinstance(received[-1], bytes) or received[-1]["type"] != kind:
        message = await asyncio.wait_for(socket.recv(), PATIENCE)
        received.append(message if isinstance(message, bytes) else json.loads(message))
    return received


def sentences_of(received, utterance_index):
    """Check the order of one utterance's messages, and return each sentence's text and samples."""
    sentences = []
    for message in received[:-1]:
        if isinstance(message, bytes):
            sentences[-1][1].extend(message)
            continue
        if message["type"] == "audio.start":
            sentences.append((message, bytearray()))
        else:
            assert (message["type"], message["total_bytes"]) == ("audio.done", len(sentences[-1][1]))
        assert (message["utterance_index"], message["sentence_index"]) == (utterance_index, len(sentences) - 1)
    assert received[-2]["type"] == "audio.done"
    assert (received[-1]["utterance_index"], received[-1]["total_sentences"]) == (utterance_index, len(sentences))
    return [(start["sentence_text"], play(bytes(data), start["format"], 24000)[0]) for start, data in sentences]


async def test_speech_starts_before_the_text_ends_and_one_voice_says_all_of_it(server):
    text = " ".join(SENTENCES[:3])
    tokens = re.findall(r"\s*\S{1,4}", text)
    async with server.websocket() as socket:
        await send(socket, "session.config", seed=2)
        for token in tokens[:-4]:
            await send(socket, "input.text", text=token)
        received = [*await receive_until(socket, "audio.start"), await socket.recv()]
        assert (received[0]["format"], received[0]["sample_rate"], type(received[1])) == ("pcm", 24000, bytes)
        await say(socket, "".join(tokens[-4:]))
        received += await receive_until(socket, "session.done")
    texts, clips = zip(*sentences_of(received, 0), strict=True)
    assert len(clips) > 1
    assert re.findall(r"\w+", " ".join(texts)) == re.findall(r"\w+", text)
    assert len({speaker(clip, 24000) for clip in clips}) == 1
    assert word_error_rate([text], [np.concatenate(clips)], 24000) < 0.1


@pytest.mark.thorough
async def test_a_sentence_is_a_whole_file_while_the_next_is_still_being_written(server):
    async with server.websocket() as socket:
        await send(socket, "session.config", response_format="mp3", seed=1)
        await send(socket, "input.text", text="The train is late. We will")
        received = await receive_until(socket, "audio.done")
        await say(socket, ' wait.<break time="1s"/>')
        received += await receive_until(socket, "session.done")
    texts, clips = zip(*sentences_of(received, 0), strict=True)
    assert texts == ("The train is late.", "We will wait.", "")
    assert word_error_rate(texts[:2], clips[:2], 24000) == 0
    assert len(clips[2]) > 24000 / 2 and np.abs(clips[2]).max() < 0.01


async def test_utterances_queue_up_and_each_keeps_the_config_that_it_began_with(server):
    async with server.websocket() as socket:
        for who, format in (("man", "opus"), ("woman", "wav")):
            await send(socket, "session.config", ref_audio=clip_base64(who), response_format=format, seed=1)
            await say(socket, "The train is late.")
        await send(socket, "input.done")
        for index, (who, rate) in enumerate((("man", 48000), ("woman", 24000))):
            [(_, clip)] = sentences_of(await receive_until(socket, "session.done"), index)
            assert speaker(clip, rate) == who
        [empty] = await receive_until(socket, "session.done")
        assert (empty["utterance_index"], empty["total_sentences"]) == (2, 0)
        await send(socket, "session.close")
        await socket.wait_closed()
        assert socket.close_code == 1000


async def test_cancel_stops_the_audio_and_the_session_goes_on(server):
    async with server.websocket() as socket:
        await say(socket, " ".join(SENTENCES[:30]))
        await say(socket, "This one is waiting.")
        await receive_until(socket, "audio.start")
        with server.workers_frozen():  # the answer cannot wait for the speech to end
            await socket.send("not json")  # its error marks the place, so that audio already on its way is not counted
            await send(socket, "input.cancel")
            await receive_until(socket, "error")
            *late, done = await receive_until(socket, "session.done")
        assert (done["cancelled"], done["utterance_index"]) == (True, 1)
        assert sum(len(message) for message in late if isinstance(message, bytes)) / 48000 < 2
        wait_until(server.is_idle)

        await send(socket, "input.cancel")  # with nothing to stop, it is still answered
        assert [event["cancelled"] for event in await receive_until(socket, "session.done")] == [True]
        await say(socket, "Good morning.")
        assert [text for text, _ in sentences_of(await receive_until(socket, "session.done"), 2)] == ["Good morning."]


async def test_bad_messages_get_errors_and_the_session_goes_on(small_fake):
    refused = {
        "not json": "JSON object",
        b"\xff\x00": "JSON object",
        '{"type": "input.sing"}': "input.text",
        '{"type": "input.text", "text": 5}': "text: ",
        '{"type": "input.text", "text": "\\ud800"}': "Unicode",
        '{"type": "session.config", "speed": NaN}': "speed",
        '{"type": "session.config", "voice": "nobody"}': "voice",
        '{"type": "session.config", "response_format": "mulaw", "sample_rate": 16000}': "sample_rate",
    }
    async with small_fake.websocket() as socket:
        for message, cause in refused.items():
            await socket.send(message)
            [error] = await receive_until(socket, "error")
            assert cause in error["message"]
        for index, (text, cause) in enumerate(
            [('Hi <break time="soon"/>', "<break"), ("word " * 801, "4000 characters")]
        ):
            await say(socket, text)
            error, done = await receive_until(socket, "session.done")
            assert (error["utterance_index"], done["finish_reason"]) == (index, "error")
            assert cause in error["message"]
        await say(socket, "Good morning.")
        assert len(sentences_of(await receive_until(socket, "session.done"), 2)) == 1


async def test_a_message_past_the_size_limit_closes_the_socket(small_fake):
    async with small_fake.websocket() as socket:
        with pytest.raises(websockets.ConnectionClosed) as closed:
            await send(socket, "input.text", text="a" * (1 << 20))
            await socket.recv()
    assert closed.value.rcvd is None or closed.value.rcvd.code == 1009  # the reset may overtake the close frame


async def test_utterances_cannot_pile_up_without_end(small_fake):
    async with small_fake.websocket() as socket:
        with small_fake.workers_frozen():
            await say(socket, "Hello.")
            for _ in range(64):
                await send(socket, "input.done")
            assert "utterances are waiting" in (await receive_until(socket, "error"))[-1]["message"]
        await socket.wait_closed()
        assert socket.close_code == 1008


@pytest.mark.thorough
async def test_a_flush_speaks_what_has_come_and_words_come_with_their_times(server):
    async with server.websocket() as socket:
        await send(socket, "session.config", timestamps=True, seed=1)
        await send(socket, "input.flush")  # with nothing to flush
        await send(socket, "input.text", text="Let me see")
        await send(socket, "input.flush")
        first = await receive_until(socket, "audio.done")
        await say(socket, " what it costs.")
        rest = await receive_until(socket, "session.done")
        await say(socket, "👍")
        silence = await receive_until(socket, "session.done")

    def words(received):
        events = [each for each in received if isinstance(each, dict) and each["type"] == "audio.words"]
        assert {(each["utterance_index"], each["word_timing"]) for each in events} == {(0, "aligned")}
        return [word for event in events for word in event["words"]]

    assert [word["text"] for word in words(first + rest)] == "Let me see what it costs.".split()
    assert first[0]["type"] == "audio.start"
    assert words(first)[-1]["end"] <= first[-1]["total_bytes"] / 48000 < words(rest)[0]["start"]
    assert (silence[1], silence[-1]["finish_reason"]) == (bytes(4800), "stop")
