"""Saving voices: no recording is lost, no limit is passed, and an adapter stays with its voice."""

import asyncio
import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.fake import write_fake_adapter
from tests.support.listening import SPEECH
from tests.support.speaking import clip, core_of, speak, wav
from voxpool import InvalidRequestError, UnknownVoiceError, VoxCPM
from voxpool.checkpoint.adapter import read_adapter
from voxpool.config import EngineConfig, LoRAConfig
from voxpool.errors import VoiceExistsError, VoiceLimitError
from voxpool.messages.sequence import Caller
from voxpool.speech.options import SpeechOptions
from voxpool.speech.request import SpeechRequest
from voxpool.speech.voices import NewVoice, Voice, VoiceStore, add_voice, make_room_for_adapters
from voxpool.speech.voices.adapters import private_name
from voxpool.system.files import DiskFullError

TEXT = "Open the door."
WOMAN, WOMAN_SAYS = clip("woman")
MAN, MAN_SAYS = clip("man")
STORED = Path(__file__).parents[2] / "data" / "voices"


async def say(engine, caller, voice, **options):
    request = SpeechRequest(text=TEXT, voice=voice, options=SpeechOptions(**options))
    async with engine.synthesize(request, caller) as events:
        return [event async for event in events]


@pytest.mark.parametrize(
    "other",
    [{"audio": MAN}, {"audio": WOMAN}, {"audio": WOMAN, "transcript": "Other words."}, {"description": "a man"}],
    ids=["another clip", "no transcript", "another transcript", "a description"],
)
async def test_another_voice_of_that_name_is_destroyed_only_on_request(scripted, tmp_path, other):
    file = tmp_path / "voices" / "anna.voice"
    async with scripted() as (model, _):
        await model.add_voice("anna", WOMAN, transcript=WOMAN_SAYS)
        before = file.read_bytes(), file.stat().st_mtime_ns
        await model.add_voice("anna", WOMAN.read_bytes(), transcript=WOMAN_SAYS)
        with pytest.raises(VoiceExistsError, match="replace"):
            await model.add_voice("anna", **other)
        with pytest.raises(VoiceExistsError, match="cannot tell"):
            await model.add_voice("Anna", **other, replace=True)
        assert (file.read_bytes(), file.stat().st_mtime_ns) == before
        await model.add_voice("anna", **other, replace=True)
        assert file.read_bytes() != before[0]


async def test_saving_a_description_again_keeps_the_voice_that_it_gave(scripted):
    async with scripted() as (model, backend):
        await model.add_voice("him", description="a man")
        await model.add_voice("him", description="a man")
        assert len(backend.streams) == 1
        await model.add_voice("him", description="a man", replace=True)
        assert len(backend.streams) == 2


async def test_a_voice_that_was_described_with_a_seed_of_over_64_bits_can_speak(scripted):
    async with scripted() as (model, backend):
        await model.add_voice("him", description="a man", seed=2**64)
        await model.generate(TEXT, voice="him").to_array()
        assert backend.streams[-1].request.reference


async def test_of_ten_uploads_at_once_only_as_many_are_saved_as_the_limit_allows(scripted):
    caller = Caller(1, "acme")
    async with scripted() as (first, _), scripted() as (second, _):  # These stand for two front ends.
        engines = [core_of(first), core_of(second)] * 5
        uploads = [
            engine.add_voice(NewVoice(name=f"voice {index}", audio=WOMAN), caller, max_voices=2)
            for index, engine in enumerate(engines)
        ]
        results = await asyncio.gather(*uploads, return_exceptions=True)
        assert sum(isinstance(result, VoiceLimitError) for result in results) == 8
        names = engines[0].voices.stores(caller)[0].names()
        assert len(names) == 2
        await engines[0].add_voice(NewVoice(name=names[0], audio=MAN, replace=True), caller, max_voices=2)


async def test_of_two_recordings_saved_at_once_under_one_name_one_is_refused(scripted, tmp_path):
    async with scripted() as (model, _):
        results = await asyncio.gather(
            *(model.add_voice("anna", each) for each in (WOMAN, MAN)), return_exceptions=True
        )
    (kept,) = [each for each, result in zip((WOMAN, MAN), results, strict=True) if not isinstance(result, Exception)]
    assert VoiceStore(tmp_path / "voices").load("anna").audio == kept.read_bytes()


async def test_a_full_disk_is_named_and_leaves_the_old_voice(scripted, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with scripted() as (model, _):
        await model.add_voice("anna", WOMAN)
        monkeypatch.setattr("os.fsync", no_space)
        with pytest.raises(DiskFullError, match=r"anna\.voice"):
            await model.add_voice("anna", MAN, replace=True)
    assert VoiceStore(tmp_path / "voices").load("anna").audio == WOMAN.read_bytes()
    assert not list(tmp_path.rglob("*.draft"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either audio or a description"),
        ({"audio": WOMAN, "description": "a man"}, "either audio or a description"),
        ({"description": "a man", "transcript": "Hi."}, "goes with audio"),
        ({"description": " () "}, "empty"),
        ({"audio": SPEECH / "none.wav"}, "none.wav.*No such file"),
        ({"audio": SPEECH / "man.txt"}, "WAV, MP3"),
        ({"audio": wav(np.zeros(16000))}, "silent"),
        ({"audio": WOMAN, "transcript": "..."}, "no words"),
    ],
)
async def test_a_refused_voice_leaves_the_old_one(scripted, tmp_path, options, cause):
    store = VoiceStore(tmp_path / "voices")
    store.save("narrator", Voice(b"old"))
    async with scripted() as (model, _):
        with pytest.raises(InvalidRequestError, match=cause):
            await model.add_voice("narrator", **options, replace=True)
    assert store.load("narrator") == Voice(b"old")


async def test_a_voices_adapter_speaks_for_its_owner_alone_and_goes_with_the_voice(scripted, tmp_path):
    owner, other = Caller(1, "acme"), Caller(2, "rival")
    files = read_adapter(write_fake_adapter(tmp_path / "anna"))
    async with scripted() as (model, backend):
        engine = core_of(model)
        await engine.add_voice(NewVoice(name="anna", adapter=files), owner)
        await engine.add_voice(NewVoice(name="anna reading", audio=WOMAN, adapter=files), owner)
        await say(engine, owner, "anna")
        await say(engine, owner, "anna reading")
        alone, with_clip = backend.streams
        assert alone.used_adapter is with_clip.used_adapter is not None
        assert (bool(alone.request.reference), bool(with_clip.request.reference)) == (False, True)

        assert await model.list_loras() == []
        hidden_name = private_name(engine.voices.stores(owner)[0].load("anna").adapter)
        with pytest.raises(UnknownVoiceError):
            await say(engine, other, "anna")
        with pytest.raises(InvalidRequestError, match="not registered"):
            await say(engine, other, "nova", lora_name=hidden_name)

        await engine.voices.remove("anna", owner)
        await say(engine, owner, "anna reading")
        assert backend.streams[-1].used_adapter
        await engine.voices.remove("anna reading", owner)
        assert not backend.adapter_versions()


async def test_an_adapter_speaks_in_its_own_voice_in_place_of_the_default(scripted, tmp_path):
    async with scripted() as (model, backend):
        await model.register_lora("anna", write_fake_adapter(tmp_path / "anna"))
        await model.generate(TEXT, voice="default", lora_name="anna").to_array()
        (stream,) = backend.streams
        assert stream.used_adapter and not stream.request.reference


async def test_the_room_that_is_asked_for_grows_to_fit_the_saved_voices(tmp_path):
    config = EngineConfig(voices_dir=tmp_path, lora_config=LoRAConfig(max_lora_rank=1, target_modules_lm=["up_proj"]))
    assert make_room_for_adapters(config) == config
    files = read_adapter(write_fake_adapter(tmp_path / "anna"))
    await add_voice(NewVoice(name="anna", adapter=files), VoiceStore(tmp_path / "keys" / "acme"), config)
    room = make_room_for_adapters(config).lora_config
    assert (room.max_lora_rank, room.target_modules_lm) == (2, ["q_proj", "up_proj"])


def test_a_voice_with_an_adapter_outlasts_its_files_and_a_restart(engine, tmp_path, monkeypatch):
    from tests.support.checkpoints import write_adapter

    files = read_adapter(write_adapter(tmp_path / "trained"))
    shutil.rmtree(tmp_path / "trained")
    store = VoiceStore(tmp_path)
    asyncio.run(add_voice(NewVoice(name="anna", adapter=files), store, EngineConfig()))
    monkeypatch.setattr(core_of(engine).voices, "store", store)
    with pytest.raises(InvalidRequestError, match=r"voice 'anna'.*start the engine again"):
        speak(engine, TEXT, voice="anna")

    with VoxCPM.from_pretrained(devices=["cpu"], voices_dir=tmp_path) as restarted:
        plain, adapted = (speak(restarted, TEXT, voice=voice, max_generate_length=4)[0] for voice in (None, "anna"))
    assert np.abs(plain - adapted).max() > 1e-3


def test_stored_voices_of_each_version_open_whole():
    store = VoiceStore(STORED)
    first, second = store.load("version-1"), store.load("version-2")
    assert (first.transcript, first.description, first.adapter) == (MAN_SAYS, None, None)
    assert first.audio.startswith(b"OggS") and len(first.audio) == 25457
    assert store.load("version-1-described") == Voice(first.audio[:6000], "The morning was bright.", "a man")
    assert (second.audio, second.transcript, second.stretch, second.denoise) == (first.audio, "Hi.", (0.5, 2.0), True)
    assert (second.adapter.alpha, second.adapter.rank, second.adapter.modules) == (4, 2, ("q_proj",))
    assert b"q_proj.lora_A" in store.load_adapter_weights("version-2")
