"""From what a request names or brings, to what the model is given."""

import asyncio
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from tests.support.speaking import clip, core_of, speak, speakers, watch_sequences, wav
from voxpool import BUILTIN_VOICES, InvalidRequestError, UnknownVoiceError
from voxpool.checkpoint.files import DEMO
from voxpool.speech.voices import Voice, VoiceLibrary, VoiceStore, clips
from voxpool.speech.voices.design import median_pitch

TEXT = "Open the door."
WOMAN, WOMAN_SAYS = clip("woman")
MAN, MAN_SAYS = clip("man")
STORED = Path(__file__).parents[2] / "data" / "voices"


def restart(model, folder=None):
    """Make an engine forget every voice that it has loaded."""
    engine = core_of(model)
    folder = folder or engine.voices.store.folder
    engine.voices = VoiceLibrary(engine)
    engine.voices.store = VoiceStore(folder)


async def given(model, backend, text=TEXT, **options):
    """Speak, and return the last sequence that the model was given."""
    await model.generate(text, **options).to_array()
    return backend.streams[-1].request


@pytest.fixture
def demo(engine, monkeypatch, tmp_path):
    """The shared engine, with an empty folder of voices."""
    monkeypatch.setattr(core_of(engine), "voices", None)
    core_of(engine).voices = VoiceLibrary(core_of(engine))
    restart(engine, tmp_path)
    return engine


def test_a_voice_that_another_server_replaces_or_removes_changes_at_once(demo, tmp_path):
    other = VoiceStore(tmp_path)
    demo.add_voice("narrator", WOMAN)
    assert speakers(*speak(demo, TEXT, voice="narrator")) == {"woman"}
    other.save("narrator", Voice(MAN.read_bytes()))
    assert speakers(*speak(demo, TEXT, voice="narrator")) == {"man"}
    other.remove("narrator")
    with pytest.raises(UnknownVoiceError):
        speak(demo, TEXT, voice="narrator")


def test_a_stored_version_1_voice_still_speaks(demo, tmp_path):
    shutil.copy(STORED / "version-1.voice", tmp_path)
    assert demo.list_voices() == [{"name": "version-1", "transcript": MAN_SAYS, "description": None}]
    assert speakers(*speak(demo, TEXT, voice="version-1")) == {"man"}


@pytest.mark.thorough
def test_a_described_voice_is_spoken_once_and_then_frozen(demo, monkeypatch):
    sequences = watch_sequences(monkeypatch, demo)
    demo.add_voice("him", description="a man", seed=0)
    restart(demo)
    assert speakers(*speak(demo, TEXT, voice="him")) == {"man"}
    assert [bool(each.request.reference) for each in sequences] == [False, True]
    assert demo.list_voices()[0]["description"] == "a man"


def test_a_clip_past_the_limit_is_refused_while_other_streams_go_on(demo):
    streams = [demo.generate("Go on now.", seed=seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(next, streams))
        playing = threads.map(list, streams)
        long = wav(np.resize(soundfile.read(WOMAN)[0], 240 * 16000))
        for call in (lambda: demo.add_voice("long", long), lambda: demo.encode_latents(long, role="reference")):
            with pytest.raises(InvalidRequestError, match="limit of 120 s"):
                call()
        assert all(playing)
    assert {stream.finish_reason for stream in streams} == {"stop"}


async def test_a_built_in_voice_is_made_once_and_gives_way_to_a_saved_one(scripted, tmp_path):
    async def reference():
        return (await given(model, backend, voice="onyx")).reference

    async with scripted() as (model, backend):
        (frozen,) = set(await asyncio.gather(reference(), reference(), reference()))
        restart(model)
        assert await reference() == frozen
        assert [stream.text[:7] for stream in backend.streams if not stream.request.reference] == ["(a man)"]
        assert len(BUILTIN_VOICES) == 14 and await model.list_voices() == []

        await model.add_voice("onyx", WOMAN)
        assert await reference() != frozen
        await model.remove_voice("onyx")
        assert await reference() == frozen

        (tmp_path / "a file").touch()
        restart(model, tmp_path / "a file" / "voices")  # Even root cannot write there.
        assert await reference() == frozen
        with pytest.raises(OSError, match="Cannot write"):
            await model.add_voice("woman", WOMAN)


@pytest.mark.parametrize(("num_poor", "is_stored"), [(1, True), (3, False)])
async def test_only_a_good_take_is_stored_as_a_built_in_voice(scripted, tmp_path, num_poor, is_stored):
    async with scripted() as (model, backend):
        backend.seconds = lambda stream: math.inf if stream.id < num_poor else backend.usual_seconds(stream)
        await given(model, backend, voice="nova")
        stored = [VoiceStore(file.parent).load("nova") for file in tmp_path.rglob("nova.voice")]
        assert len(stored) == is_stored
        assert all(len(voice.audio) < 6 * 2 * backend.model.sample_rate for voice in stored)


@pytest.mark.parametrize(("name", "pitch"), [("nova", 200), ("onyx", 100)])
@pytest.mark.parametrize(("text", "opening"), [(TEXT, "The morning"), ("请把门打开。", "早晨")])
async def test_before_voxcpm2_a_built_in_voice_suits_its_name_and_the_language(
    scripted, tmp_path, name, pitch, text, opening
):
    async with scripted(architecture="voxcpm") as (model, backend):
        backend.pitch = lambda stream: pitch if stream.id % 3 == 2 else 300 - pitch
        await given(model, backend, text, voice=name)
        prompted = backend.streams[-1]
        assert prompted.prompt_text.startswith(opening) and prompted.request.prompt
        for file in tmp_path.rglob("*.voice"):
            audio = VoiceStore(file.parent).load(file.stem).audio
            (tmp_path / "voice.wav").write_bytes(audio)
            assert median_pitch(*soundfile.read(tmp_path / "voice.wav", dtype="float32")) == pytest.approx(pitch, 0.05)


@pytest.mark.parametrize(("name", "is_woman"), [("woman", True), ("man", False)])
def test_the_pitch_of_real_speech_tells_a_woman_from_a_man(name, is_woman):
    assert (median_pitch(*soundfile.read(clip(name)[0], dtype="float32")) > 160) == is_woman


@pytest.mark.parametrize(
    ("text", "continues"),
    [
        ("We walked to the river in the morning.", True),
        ("Wir sind mit dem Hund zu dem Fluss gegangen.", False),
        ("我们走到了河边。", False),
    ],
)
async def test_a_clip_is_continued_only_in_its_own_language(scripted, text, continues):
    async with scripted() as (model, backend):
        await model.add_voice("narrator", WOMAN, transcript=WOMAN_SAYS)
        sequence = await given(model, backend, text, voice="narrator")
        assert sequence.reference and bool(sequence.prompt) == continues


async def test_a_clip_with_its_transcript_is_both_prompt_and_reference_where_there_is_room(scripted):
    async with scripted() as (model, backend):
        await model.add_voice("narrator", WOMAN, transcript=WOMAN_SAYS)
        roomy = await given(model, backend, voice="narrator")
        restart(model)
        backend.max_positions = 200
        tight = await given(model, backend, voice="narrator")
        assert len(roomy.reference) == len(roomy.prompt) > 0
        assert (tight.reference, tight.prompt) == (b"", roomy.prompt)


async def test_latents_are_cached_for_each_model_and_go_with_their_voice(scripted, tmp_path):
    def cached():
        return set((tmp_path / "voices" / ".latents").iterdir())

    async with scripted() as (model, backend):
        await model.add_voice("narrator", WOMAN)
        first = await given(model, backend, voice="narrator")
        restart(model)
        backend.encode_audio = None
        with mock.patch.object(clips, "decode_stored", side_effect=AssertionError("The recording was read again.")):
            assert (await given(model, backend, voice="narrator")).reference == first.reference
    of_one_model = cached()

    other = shutil.copytree(DEMO, tmp_path / "other model")
    (other / "audiovae.pth").write_bytes(b"other weights")
    async with scripted(other) as (model, backend):
        await given(model, backend, voice="narrator")
        assert len(cached()) == 2 * len(of_one_model)
        await model.remove_voice("narrator")
    assert not cached()


async def test_two_voices_with_one_recording_do_not_share_their_cached_latents(scripted):
    async with scripted() as (model, backend):
        await model.add_voice("bare", WOMAN)
        await model.add_voice("transcribed", WOMAN, transcript=WOMAN_SAYS)
        fresh = [await core_of(model).voices.load(name) for name in ("bare", "transcribed")]
        restart(model)
        backend.encode_audio = None
        assert [await core_of(model).voices.load(name) for name in ("bare", "transcribed")] == fresh
        assert [bool(voice.conditioning.prompt) for voice in fresh] == [False, True]


async def test_a_cached_voice_of_version_1_is_read(scripted):
    async with scripted() as (model, _):
        await model.add_voice("narrator", WOMAN)
        restart(model)
        voices = core_of(model).voices
        voice = voices.store.load("narrator")
        voices.store.cache_latents(voice, voices._cache_key(voice), (STORED.parent / "cached-voice-1").read_bytes())
        loaded = await voices.load("narrator")
    assert (loaded.conditioning.prompt_text, loaded.shorter.reference, loaded.pace) == ("Hello.", b"shorter", 1.25)


async def test_the_limits_on_uploads_do_not_apply_to_saved_or_built_in_voices(scripted, tmp_path):
    VoiceStore(tmp_path / "voices").save("narrator", Voice(WOMAN.read_bytes()))
    async with scripted(settings={"min_audio_seconds": 30, "max_audio_seconds": 1}) as (model, backend):
        for voice in ("nova", "narrator"):
            assert (await given(model, backend, voice=voice)).reference
        with pytest.raises(InvalidRequestError, match="limit of 1 s"):
            await model.add_voice("upload", WOMAN)
