"""A text from the call to its last chunk. Most tests decide each take themselves, and the last ones use the demo."""

import asyncio
import gc
import math
import re
import threading
import tracemalloc

import numpy as np
import pytest

from tests.support.listening import SENTENCES
from tests.support.speaking import clip, core_of, watch_sequences
from voxpool import InvalidRequestError, OverloadedError, UnknownVoiceError
from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import DEMO
from voxpool.messages.sequence import noise_key

MODEL = ModelConfig.read(DEMO)
RATE = MODEL.sample_rate
REFERENCE = {"ref_audio_latents": bytes(MODEL.patch_bytes)}
LINES = [f"This is line {letter}." for letter in "abcdefghijklmnopqrstuvwxyz" * 2]


async def speak(model, text, **options):
    stream = model.generate(text, **{"seed": 1, **REFERENCE} | options)
    return await stream.to_array(), stream


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def run_away(backend, *takes):
    """Make the takes with these (segment, number) go on until they are cut off."""
    keys = {noise_key(1, *take) for take in takes}
    backend.seconds = lambda stream: math.inf if stream.request.noise_key in keys else backend.usual_seconds(stream)


async def test_chunks_fall_inside_the_segment_that_was_added_last(scripted):
    async with scripted() as (model, _):
        stream = model.generate("\n".join(LINES[:6]), speed=1.5, **REFERENCE)
        delivered = 0
        async for chunk in stream:
            assert chunk.dtype == np.float32 and len(chunk)
            delivered += len(chunk)
            segment = stream.segments[-1]
            assert delivered <= round(segment.start * RATE) or delivered == round(segment.end * RATE)
    assert [segment.text for segment in stream.segments] == LINES[:6]
    assert stream.segments[-1].end == delivered / RATE


async def test_closing_a_stream_leaves_nothing_that_could_start_another_segment(scripted):
    async with scripted(on_cpu=False) as (model, backend):
        backend.seconds = lambda stream: None if stream.id else 1
        tasks = asyncio.all_tasks()
        stream = model.generate("\n".join(LINES), buffered=True, **REFERENCE)
        await anext(stream)
        await until(lambda: len(backend.streams) == 25)
        await stream.aclose()
        await until(lambda: asyncio.all_tasks() <= tasks)
        assert [await each.read() for each in backend.streams[1:]] == [[]] * 24, "each has been cancelled"


async def test_dropping_a_stream_cancels_its_segments_and_its_reading_of_pieces(scripted):
    async def endless():
        try:
            yield "\n".join(LINES)
            await asyncio.Future()
        finally:
            closed.set()

    closed = asyncio.Event()
    async with scripted() as (model, backend):
        backend.seconds = lambda stream: None if stream.id else 1
        stream = model.generate(endless(), buffered=True, **REFERENCE)
        await anext(stream)
        await until(lambda: len(backend.streams) > 5)
        gc.disable()
        try:
            del stream
            await closed.wait()
        finally:
            gc.enable()
        assert not any([await each.read() for each in backend.streams[1:]])


async def test_a_segment_that_runs_away_unheard_is_retaken_with_new_noise(scripted):
    async with scripted() as (model, backend):
        run_away(backend, (0, 0), (2, 0), (2, 1))
        _, stream = await speak(model, "\n".join(LINES[:4]), buffered=True)
    takes = [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (2, 2), (3, 0)]
    assert sorted(each.request.noise_key for each in backend.streams) == sorted(noise_key(1, *take) for take in takes)
    assert (stream.finish_reason, stream.doubts) == ("stop", [])
    assert all(segment.end - segment.start < 2 for segment in stream.segments)


@pytest.mark.parametrize(
    ("runaways", "options", "submitted"),
    [([(1, 0)], {"max_retries": 0}, 2), ([(1, 0), (1, 1), (1, 2)], {}, 4), ([(0, 0)], {"split": False}, 1)],
)
async def test_a_runaway_that_cannot_be_retaken_is_reported(scripted, runaways, options, submitted):
    async with scripted() as (model, backend):
        run_away(backend, *runaways)
        _, stream = await speak(model, "One.\nTwo.", buffered=True, **options)
    assert (len(backend.streams), stream.finish_reason) == (submitted, "length")
    assert [doubt.reason for doubt in stream.doubts] == ["runaway"]


@pytest.mark.parametrize("patches", [3, 100])
async def test_max_generate_length_caps_the_whole_request(scripted, patches):
    async with scripted() as (model, backend):
        audio, stream = await speak(model, "\n".join(LINES), max_generate_length=patches)
    assert patches * MODEL.patch_samples - 0.45 * RATE <= len(audio) <= patches * MODEL.patch_samples
    assert (stream.finish_reason, stream.doubts) == ("length", [])
    assert len(backend.streams) <= len(stream.segments) + 3


async def test_an_opening_that_is_too_short_for_a_voice_grows_with_the_next_segment(scripted):
    async with scripted() as (model, backend):
        await speak(model, "\n".join(LINES[:3]), ref_audio_latents=None, buffered=True)
    first, second, third = backend.streams
    assert (first.request.reference, second.request.reference) == (b"", first.latents)
    assert third.request.reference == first.latents + second.latents


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(re.sub("[.,?!]", "", " ".join(SENTENCES * 4))[:12000], id="12000 characters without punctuation"),
        pytest.param("\n".join(["- One more item"] * 200), id="200 lines"),
    ],
)
async def test_awkward_text_is_all_spoken_in_bounded_memory(scripted, text):
    async with scripted() as (model, backend):
        stream = model.generate(text, buffered=True, max_retries=0, **REFERENCE)
        delivered = 0
        tracemalloc.start()
        try:
            async for chunk in stream:
                delivered += chunk.nbytes
                backend.streams.clear()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert " ".join(segment.text for segment in stream.segments).split() == text.replace("- ", "").split()
    assert peak < delivered / 2


async def test_pieces_are_spoken_before_the_rest_is_written(scripted):
    async def writer():
        for count, piece in enumerate(["When we came back, ", "it was warm.", " Good"], 1):
            yield piece
            if count < 3:
                await until(lambda count=count: len(stream.segments) == count)

    async with scripted() as (model, _):
        stream = model.generate(writer(), **REFERENCE)
        await stream.to_array()
    assert [segment.text for segment in stream.segments] == ["When we came back,", "it was warm.", "Good"]


async def test_a_plain_iterator_that_blocks_holds_up_nothing_else(scripted):
    def writer():
        yield "First of all, "
        release.wait()
        yield "wait."

    release = threading.Event()
    async with scripted() as (model, _):
        waiting = asyncio.ensure_future(speak(model, writer()))
        await speak(model, "Meanwhile.")
        release.set()
        assert [segment.text for segment in (await waiting)[1].segments] == ["First of all,", "wait."]


async def test_a_failure_of_the_writer_comes_after_what_it_wrote(scripted):
    async def writer():
        yield "One. Two. Thr"
        raise ConnectionError

    async with scripted() as (model, _):
        stream = model.generate(writer(), **REFERENCE)
        with pytest.raises(ConnectionError):
            await stream.to_array()
    assert [segment.text for segment in stream.segments] == ["One.", "Two."]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        *[(text, {}, "nothing to speak") for text in ("", " \n ", "?!", "🙂", [], ["?", "!"], '<break time="1s"/>')],
        ("<b></b>", {}, "nothing to speak"),
        ("a\ud800", {}, "surrogate"),
        (["a\ud800"], {}, "surrogate"),
        (b"bytes", {}, "not bytes"),
        ([7], {}, "not int"),
        ('One.\nTwo. <break time="2h"/>', {}, "Cannot read <break"),
        ('One <break time="1s"/> two.', {"split": False}, "needs split"),
        ("Hi.", {"speed": 5}, "speed"),
        ("Hi.", {"speed": float("nan")}, "speed"),
        ("Hi.", {"max_generate_length": 10**400}, "max_generate_length"),
        ("Hi.", {"instructions": "a" * 2001}, "at most 2000"),
        ("Hi.", {"voice": "nova"}, "not both"),
    ],
)
async def test_bad_input_is_refused_before_any_speech(scripted, text, options, cause):
    async with scripted() as (model, backend):
        with pytest.raises(InvalidRequestError, match=cause):
            await anext(model.generate(text, **REFERENCE, **options))
        assert not backend.streams


async def test_an_unknown_voice_is_refused_with_the_known_ones(scripted):
    async with scripted() as (model, _):
        await model.add_voice("hum", clip("man")[0])
        for name in ("nobody", "", "../hum", "hum.voice", "a\0", "\ud800"):
            with pytest.raises(UnknownVoiceError, match="Saved voices: hum"):
                await anext(model.generate("Hi.", voice=name))


async def test_before_voxcpm2_a_voice_is_a_prompt_and_what_needs_a_reference_says_so(scripted, tokens):
    path, transcript = clip("man")
    async with scripted(architecture="voxcpm") as (model, backend):
        await speak(model, "One.\nTwo.", ref_audio_latents=None)
        first, second = backend.streams
        assert (second.request.prompt, second.request.tokens) == (first.latents, tokens("One. Two."))
        await model.add_voice("man", path, transcript=transcript)
        await speak(model, "Hi.", ref_audio_latents=None, voice="man")
        assert backend.streams[-1].request.tokens == tokens(f"{transcript} Hi.")
        assert not any(each.request.reference for each in backend.streams)

        for call, cause in [
            (lambda: model.add_voice("other", path), "needs a voice's transcript"),
            (lambda: model.add_voice("other", description="a man"), "Only VoxCPM2"),
            (lambda: speak(model, "Hi.", ref_audio_latents=None, instructions="calm"), "Only VoxCPM2"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                await call()
        assert [voice["name"] for voice in await model.list_voices()] == ["man"]


@pytest.mark.parametrize(
    ("transcript", "text", "said"),
    [
        ("안녕하세요.", "반갑습니다.", "안녕하세요. 반갑습니다."),
        ("안녕", "Hi.", "안녕 Hi."),
        ("Nice 👍", "Hi.", "Nice 👍 Hi."),
        ("你好。", "再见。", "你好。再见。"),
        ("こんにちは", "またね。", "こんにちはまたね。"),
    ],
)
async def test_a_prompt_and_its_text_are_joined_as_their_script_joins_words(scripted, tokens, transcript, text, said):
    async with scripted() as (model, backend):
        await speak(model, text, prompt_latents=bytes(MODEL.patch_bytes), prompt_text=transcript)
        assert backend.streams[0].request.tokens == tokens(said)


@pytest.mark.thorough
def test_running_ahead_changes_nothing_that_is_heard(engine):
    def one_at_a_time():
        for line in LINES[:3]:
            yield line + "\n"
            has_started.acquire()

    has_started = threading.Semaphore(0)
    options = {"seed": 1, "max_retries": 0, **REFERENCE}
    together = engine.generate("\n".join(LINES[:3]), buffered=True, **options).to_array()
    stream = engine.generate(one_at_a_time(), **options)
    chunks = []
    num_segments = 0
    for chunk in stream:
        chunks.append(chunk)
        if len(stream.segments) > num_segments:
            num_segments += 1
            has_started.release()
    np.testing.assert_allclose(np.concatenate(chunks), together, atol=1e-3)


def test_a_text_that_was_admitted_gets_to_its_end_even_if_the_queue_fills(engine, monkeypatch):
    def refuse(*_):
        raise OverloadedError("The queue is full.")

    streams = watch_sequences(monkeypatch, engine)
    stream = engine.generate("One.\nTwo.\nThree.", seed=1, max_retries=0)
    next(stream)
    monkeypatch.setattr(core_of(engine).backend, "admit", refuse)
    with pytest.raises(OverloadedError):
        next(engine.generate("Late."))
    assert list(stream)
    assert (len(stream.segments), len(streams)) == (3, 3)
