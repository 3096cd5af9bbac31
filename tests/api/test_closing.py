"""A stop button: closing a stream while another task or thread reads it."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from tests.support.commands import fake  # noqa: F401
from tests.support.processes import PATIENCE
from voxpool import AsyncVoxCPM, InvalidRequestError, SyncVoxCPM, WorkerDiedError

pytestmark = pytest.mark.usefixtures("fake")


async def stalling_text(text="Here is the first sentence. And "):
    """A text whose writer never goes on, so that only a close can end its reader."""
    yield text
    await asyncio.Event().wait()


async def has_audio(speech):
    while not (speech.segments and speech.segments[0].end):
        await asyncio.sleep(0.001)


@pytest.fixture
async def model(tmp_path):
    async with AsyncVoxCPM(voices_dir=tmp_path / "voices") as started:
        yield started


async def test_the_reading_task_ends_with_the_audio_so_far_and_can_go_on(model):
    speech = model.generate(stalling_text())

    async def read_two():
        return await speech.to_array(), await model.generate("Next.").to_array()

    reading = asyncio.create_task(read_two())
    await has_audio(speech)
    await asyncio.gather(speech.aclose(), speech.aclose())
    first, second = await asyncio.wait_for(reading, PATIENCE)
    assert len(first) and len(second) and speech.finish_reason is None


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 does not count a task's cancellations.")
async def test_a_reader_that_is_also_cancelled_stays_cancelled(model):
    speech = model.generate(stalling_text())
    reading = asyncio.create_task(speech.to_array())
    await has_audio(speech)
    reading.cancel()
    await speech.aclose()
    await asyncio.wait([reading])
    assert reading.cancelled()


async def test_a_text_may_close_its_own_speech(model):
    async def text():
        yield "Here is the first sentence. And "
        await has_audio(speech)
        await speech.aclose()

    speech = model.generate(text())
    assert len(await asyncio.wait_for(speech.to_array(), PATIENCE)) and speech.finish_reason is None


@pytest.mark.parametrize("is_reading", [True, False])
async def test_stopping_the_engine_fails_a_stream_that_waits_for_text_and_none_that_has_ended(model, is_reading):
    whole = model.generate("Go home.")
    await whole.to_array()
    speech = model.generate(stalling_text())
    await anext(speech)
    rest = asyncio.create_task(speech.to_array()) if is_reading else speech.to_array()
    await asyncio.sleep(0)
    await model.stop()
    with pytest.raises(WorkerDiedError, match="stopped"):
        await asyncio.wait_for(rest, PATIENCE)
    assert not len(await whole.to_array())


async def test_a_text_has_been_left_when_its_speech_is_closed_and_so_can_be_closed_too(model, monkeypatch):
    monkeypatch.setattr("voxpool.text.streaming._CLOSING_SECONDS", PATIENCE)
    is_left = asyncio.Event()

    async def answer():
        try:
            yield "Here is the first sentence. And "
            await asyncio.Event().wait()
        finally:
            for _ in range(50):  # As an HTTP client does, it takes a while to close.
                await asyncio.sleep(0)
            is_left.set()

    async with aclosing(answer()) as text, aclosing(model.generate(text)) as speech:
        await anext(speech)
    assert is_left.is_set()


async def test_a_text_that_exits_fails_its_speech(model):
    def text():
        yield "Goodbye. "
        sys.exit()

    with pytest.raises(RuntimeError, match="SystemExit"):
        await asyncio.wait_for(model.generate(text()).to_array(), PATIENCE)


async def test_a_save_that_is_cut_short_leaves_the_old_file(model, tmp_path):
    path = tmp_path / "speech.wav"
    path.write_bytes(b"old")
    speech = model.generate(stalling_text())
    saving = asyncio.create_task(speech.save(path))
    await has_audio(speech)
    await speech.aclose()
    with pytest.raises(InvalidRequestError, match="closed"):
        await asyncio.wait_for(saving, PATIENCE)
    assert path.read_bytes() == b"old"


def test_another_thread_ends_a_read_and_frees_the_work_folder(tmp_path):
    is_read = threading.Event()

    async def text():
        is_read.set()
        async for piece in stalling_text("And "):
            yield piece

    with ThreadPoolExecutor(1) as threads, SyncVoxCPM(voices_dir=tmp_path / "voices") as blocking:
        speech = blocking.generate(text(), work_dir=tmp_path / "parts")
        reading = threads.submit(list, speech)
        assert is_read.wait(PATIENCE)
        speech.close()
        assert len(blocking.generate("Next.", work_dir=tmp_path / "parts").to_array())
        assert reading.result(PATIENCE) == []


def test_code_on_the_engines_own_thread_may_close_a_stream_and_is_refused_a_call_that_would_wait_for_ever(tmp_path):
    """A garbage collection, which may run on any thread, closes the streams of abandoned generators in this way."""

    async def text():
        with pytest.raises(WorkerDiedError, match="own thread"):
            blocking.list_voices()
        speech.close()
        async for piece in stalling_text("And "):
            yield piece

    with SyncVoxCPM(voices_dir=tmp_path / "voices") as blocking:
        speech = blocking.generate(text())
        assert list(speech) == [] and len(blocking.generate("Next.").to_array())
