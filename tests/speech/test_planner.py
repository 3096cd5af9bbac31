"""Which segments run when. There is no model: the test decides each take, and moves the clock."""

import asyncio
import gc
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from voxpool import OverloadedError
from voxpool.checkpoint.config import ModelConfig
from voxpool.checkpoint.files import DEMO
from voxpool.errors import NothingToSpeakError
from voxpool.speech.events import Audio, Finished, Silence
from voxpool.speech.options import SpeechOptions
from voxpool.speech.planner import Planner
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import Voice
from voxpool.text.book import Book, Chapter
from voxpool.text.duration import estimate_seconds

REFERENCE = {"ref_audio_latents": bytes(ModelConfig.read(DEMO).patch_bytes)}
SENTENCE = "Please leave the keys on the table by the door."
PARAGRAPH = " ".join([SENTENCE] * 3)


def lines(count, line=SENTENCE):
    return "\n\n".join([line] * count)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("voxpool.speech.planner.time", clock)
    return clock


async def settle(backend):
    """Wait for a first sequence. Then let everything run that can, until no further one is submitted."""
    while not backend.streams:
        await asyncio.sleep(0.01)
    count = None
    while count != len(backend.streams):
        count = len(backend.streams)
        for _ in range(200):
            await asyncio.sleep(0)


def planners():
    return {each for each in gc.get_objects() if type(each) is Planner}


async def read_all(stream):
    async for _ in stream:
        pass


async def test_look_ahead_waits_for_the_first_audio_and_keeps_to_its_window(scripted, clock):
    async with scripted(on_cpu=False) as (model, backend):
        backend.seconds = lambda stream: None
        reading = asyncio.ensure_future(read_all(model.generate(lines(60), **REFERENCE)))
        await settle(backend)
        assert len(backend.streams) == 1
        backend.speak(backend.streams[0], 1, ends=False)
        await settle(backend)
        assert [stream.request.lookahead for stream in backend.streams] == [False] + [True] * 24
        leads = [stream.request.lead_seconds for stream in backend.streams]
        assert leads == sorted(set(leads))
        backend.speak(backend.streams[0], 2)
        await settle(backend)
        assert len(backend.streams) == 26
        reading.cancel()


@pytest.mark.parametrize("num_texts", [1, 4])
async def test_batch_work_keeps_a_gpu_full_and_all_texts_together_hold_a_bounded_amount(scripted, num_texts):
    async with scripted(on_cpu=False) as (model, backend):
        backend.seconds = lambda stream: None
        options = {"priority": "batch", "buffered": True, **REFERENCE}
        streams = [model.generate(lines(400, PARAGRAPH), **options) for _ in range(num_texts)]
        readings = [asyncio.ensure_future(read_all(stream)) for stream in streams]
        await settle(backend)
        assert len(backend.streams) > 192, "An H100 runs that many in a step."
        assert sum(estimate_seconds(stream.text) for stream in backend.streams) < 3600 / 2 + 10 * num_texts
        for reading in readings:
            reading.cancel()


@pytest.mark.parametrize("num_workers", [1, 3])
async def test_a_book_is_batch_work_and_runs_far_enough_ahead_for_every_gpu(scripted, num_workers):
    async with scripted(on_cpu=False) as (model, backend):
        model._engine.num_workers = num_workers
        backend.seconds = lambda stream: None
        book = Book((Chapter.from_text("One", lines(800, PARAGRAPH)),))
        reading = asyncio.ensure_future(read_all(model.generate(book, **REFERENCE)))
        await settle(backend)
        assert 192 * num_workers < len(backend.streams) < 250 * num_workers
        assert {stream.request.priority for stream in backend.streams} == {"batch"}
        reading.cancel()


@pytest.mark.parametrize("pace", [0.8, 1.8])
async def test_the_audio_that_waits_for_a_slow_reader_fills_the_same_bound_in_any_voice(scripted, monkeypatch, pace):
    monkeypatch.setattr("voxpool.speech.planner._MOST_SECONDS_AHEAD_A_GPU", 200.0)
    async with scripted(on_cpu=False) as (model, backend):
        backend.seconds = lambda stream: pace * backend.usual_seconds(stream)
        stream = model.generate(lines(200, PARAGRAPH), priority="batch", buffered=True, **REFERENCE)
        waiting_seconds = []
        for count in (1, 40):
            while len(stream.segments) < count:
                await anext(stream)
            await settle(backend)
            patches = sum(each.num_patches for each in backend.streams[count:])
            waiting_seconds.append(patches * backend.model.patch_seconds)
        assert max(waiting_seconds) < 210 and waiting_seconds[-1] > 160
        await stream.aclose()


@pytest.mark.parametrize(("seconds_later", "ahead"), [(0, 16), (50, 4), (70, 1)])
async def test_a_cpu_runs_ahead_only_as_far_as_the_listeners_lead_allows(scripted, clock, seconds_later, ahead):
    async with scripted() as (model, backend):
        backend.seconds = lambda stream: None
        reading = asyncio.ensure_future(read_all(model.generate('<break time="60s"/>' + lines(40), **REFERENCE)))
        await settle(backend)
        clock.now = 58.5  # The listener has too little left for the first segment to be held back.
        backend.speak(backend.streams[0], 3)
        clock.now = seconds_later
        await settle(backend)
        assert len(backend.streams) == 2 + ahead
        reading.cancel()


@pytest.mark.parametrize(("pause", "held"), [(60, True), (0, False)])
async def test_a_segment_is_held_back_for_a_retake_only_while_the_listener_has_audio(scripted, clock, pause, held):
    async with scripted() as (model, backend):
        backend.seconds = lambda stream: 3 if backend.streams[1:] else None
        stream = model.generate(f'<break time="{pause}s"/>{SENTENCE}', **REFERENCE)
        reading = asyncio.ensure_future(read_all(stream))
        for seconds, ends in ((1, False), (100, True)):
            await settle(backend)
            backend.speak(backend.streams[0], seconds, ends)
        await reading
        assert (len(backend.streams), stream.finish_reason) == ((2, "stop") if held else (1, "length"))


async def test_without_a_voice_later_segments_wait_for_the_opening_and_follow_it(scripted):
    async with scripted(on_cpu=False) as (model, backend):
        backend.seconds = lambda stream: 3 if backend.streams[1:] else None
        reading = asyncio.ensure_future(read_all(model.generate(lines(3))))
        await settle(backend)
        backend.speak(backend.streams[0], 2, ends=False)
        await settle(backend)
        assert len(backend.streams) == 1
        backend.speak(backend.streams[0], 1)
        await reading
        opening = backend.streams[0].latents
        assert [stream.request.reference for stream in backend.streams] == [b"", opening, opening]


async def test_a_request_is_refused_for_lack_of_room_before_its_clip_or_its_text_is_looked_at(scripted):
    async with scripted() as (model, backend):
        backend.is_full = True
        with pytest.raises(OverloadedError):
            await anext(model.generate('One <break time="2h"/>', voice=Voice(b"not audio")))
        assert sum(backend.counters.listeners) == 0


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("text", [".", "🙂", "<b></b>", ["?", " !"], ["<b>", "</b>"], []], ids=str)
async def test_a_text_with_nothing_to_speak_is_silence_where_that_is_allowed_and_else_an_error(scripted, text, split):
    async def events(allow_silence):
        request = SpeechRequest(text=text, options=SpeechOptions(split=split), allow_silence=allow_silence)
        async with model._engine.synthesize(request) as given:
            return [type(event) async for event in given]

    async with scripted() as (model, backend):
        assert await events(allow_silence=True) == [Silence, Finished]
        with pytest.raises(NothingToSpeakError):
            await events(allow_silence=False)
        assert not backend.streams
        assert sum(backend.counters.preparing["live"]) == sum(backend.counters.listeners) == 0


async def test_a_backlog_starts_with_a_small_event_and_goes_on_in_larger_ones(scripted, monkeypatch):
    monkeypatch.setattr("voxpool.speech.planner.time", SimpleNamespace(monotonic=lambda: 0.0))
    async with scripted() as (model, backend):
        backend.seconds = lambda stream: 60 * backend.model.patch_seconds
        request = SpeechRequest(text=PARAGRAPH, options=SpeechOptions(split=False), gathered=True)
        async with model._engine.synthesize(request) as events:
            assert [len(event.chunks) async for event in events if isinstance(event, Audio)] == [12, 12, 32, 4]


async def test_silence_does_not_wait_for_its_voice_to_be_made(scripted):
    async with scripted() as (model, backend):
        async with model._engine.synthesize(SpeechRequest(text=".", voice="nova", allow_silence=True)) as events:
            assert [type(event) async for event in events] == [Silence, Finished]
        assert not backend.streams


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("Top shelf,", {}, ["Top shelf."]),
        ("Top shelf,\nplease", {"split": False, "normalize": False}, ["Top shelf,\nplease"]),
        ("**Top** shelf", {"normalize": False}, ["**Top** shelf."]),
        ("One.\n\nTwo.", {"instructions": "calm (very)"}, ["(calm very)One.", "(calm very)Two."]),
        ("(calm) One.\n\nTwo.", {}, ["(calm)One.", "(calm)Two."]),
        ("One.\n\n(He left.) Two.", {}, ["One.", "He left. Two."]),
        ("(Only this)", {}, ["Only this."]),
        (["(Do not ", "drink) it."], {}, ["Do not drink it."]),
        (["（Do not)", " (drink) it."], {"split": False}, ["Do not (drink) it."]),
        ("((Do not) drink) it.", {"instructions": "calm", "split": False}, ["(calm)Do not drink it."]),
        ("(calm)As it stands.", {"split": False}, ["(calm)As it stands."]),
    ],
)
async def test_what_the_model_is_given_and_that_it_takes_no_words_for_instructions(scripted, text, options, said):
    async with scripted() as (model, backend):
        await read_all(model.generate(text, **REFERENCE, **options))
        assert [stream.text for stream in backend.streams] == said


@pytest.mark.parametrize("options", [{}, {"split": False}, {"max_generate_length": 5, **REFERENCE}])
@pytest.mark.parametrize("is_read_whole", [True, False])
async def test_a_request_leaves_nothing_for_the_garbage_collector(scripted, options, is_read_whole):
    """Under load, requests that stay in reference cycles bring on full collections, which hold every stream up."""
    async with scripted() as (model, _):
        gc.collect()
        of_other_tests = planners()
        gc.disable()
        try:
            async with aclosing(model.generate(lines(3), **options)) as stream:
                await (read_all(stream) if is_read_whole else anext(stream))
            for _ in range(20):
                await asyncio.sleep(0)
            assert planners() <= of_other_tests
        finally:
            gc.enable()
