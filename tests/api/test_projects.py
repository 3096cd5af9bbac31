"""Books, work folders, batches and dubs from Python."""

import asyncio
import dataclasses
import os

import av
import numpy as np
import pytest
import soundfile

import voxpool
from tests.support.commands import fake  # noqa: F401
from tests.support.fake import write_fake_adapter
from tests.support.speaking import clip
from voxpool import InvalidRequestError, Retake

pytestmark = pytest.mark.usefixtures("fake")


@pytest.fixture
def backend(request):
    return request.getfixturevalue("fake")


@pytest.fixture
def model(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.md").write_text("# Dawn\n\nAsk Siobhan.\n\n# Dusk\n\nGo home.\n", "utf-8")
    (tmp_path / "words.csv").write_text("Siobhan,Shivawn\n", "utf-8")
    with voxpool.SyncVoxCPM(voices_dir=tmp_path / "voices") as started:
        yield started


def test_a_book_is_saved_with_its_chapters_and_tags(model):
    book = dataclasses.replace(voxpool.read_book("book.md"), title="A Day", author="Anon")
    model.generate(book, seed=1).save("book.m4b")
    with av.open("book.m4b") as file:
        assert [chapter["metadata"]["title"] for chapter in file.chapters()] == ["Dawn", "Dusk"]
        assert (file.metadata["title"], file.metadata["artist"]) == ("A Day", "Anon")

    files = model.generate(book, seed=1).save("chapters/", preset="acx")
    assert [file.name for file in files] == ["01 Dawn.mp3", "02 Dusk.mp3"]
    with av.open(files[1]) as file:
        assert (file.metadata["title"], file.metadata["track"], file.streams.audio[0].rate) == ("Dusk", "2/2", 44100)


def test_a_work_folder_remembers_the_arguments_unless_they_are_given_again(model, backend):
    book = voxpool.read_book("book.md")
    lexicon = voxpool.read_lexicon("words.csv")
    first = model.generate(book, work_dir="parts", voice="nova", lexicon=lexicon, speed=1.5)
    first.save("a.wav", sample_rate=16000)
    backend.requests.clear()
    second = model.generate(book, work_dir="parts", retake=["siobhan"])
    second.save("b.wav")
    assert second.seed == first.seed and [text.strip() for text in backend.texts()] == ["ask shivawn."]
    assert soundfile.info("b.wav").frames == pytest.approx(soundfile.info("a.wav").frames, rel=0.01)

    model.generate(book, work_dir="parts", retake=Retake("siobhan", take=1)).save("c.wav")
    assert np.array_equal(soundfile.read("c.wav")[0], soundfile.read("a.wav")[0])
    model.generate(book, work_dir="parts", speed=1.0, forget=["sample_rate"]).save("d.wav")
    assert soundfile.info("d.wav").frames == pytest.approx(1.5**2 * soundfile.info("a.wav").frames, rel=0.02)
    assert len(backend.requests) == 1


def test_a_work_folder_remembers_latents_and_an_adapter(model, backend, tmp_path):
    adapter = write_fake_adapter(tmp_path / "anna", with_config=False)
    with pytest.raises(voxpool.CheckpointError, match="alpha"):
        model.register_lora("anna", adapter)
    model.register_lora("anna", adapter, alpha=8)
    latents = model.encode_latents(clip("man")[0].read_bytes(), role="reference")
    first = model.generate("Go home.", ref_audio_latents=latents, lora_name="anna", work_dir="parts").to_array()
    model.unregister_lora("anna")
    with pytest.raises(InvalidRequestError, match="has the adapter"):
        model.generate("Go home.", work_dir="parts").to_array()
    model.register_lora("renamed", adapter, alpha=8)
    assert np.array_equal(model.generate("Go home.", work_dir="parts").to_array(), first) and len(backend.requests) == 1


def test_a_call_does_not_undo_a_retake_that_was_made_after_it(model):
    model.generate("Go home.", work_dir="parts").to_array()
    waiting = model.generate("Go home.", work_dir="parts")
    model.generate("Go home.", work_dir="parts", retake="home").to_array()
    with pytest.raises(InvalidRequestError, match="Another run changed parts"):
        waiting.to_array()


def test_a_stream_names_its_doubts(model, backend):
    backend.pace = 0.3
    text = "The morning was bright and clear, so we took the long road down to the river."
    stream = model.generate(text, buffered=True)
    seconds = len(stream.to_array()) / 24000
    assert stream.doubts == [voxpool.Doubt(text, 0, pytest.approx(seconds), "short")]


def test_a_leading_bracket_is_instructions_only_in_a_string(model, backend, tmp_path):
    (tmp_path / "a.txt").write_text("(Not yet) Go.", "utf-8")
    for text in ("(Not yet) Go.", voxpool.read_book("a.txt"), ["(Not yet)", " Go."]):
        model.generate(text).to_array()
    assert [text.strip() for text in backend.texts()] == ["(not yet)go.", "not yet go.", "not yet go."]


def test_a_saved_voice_is_replaced_only_when_asked(model):
    assert model.add_voice("a", clip("man")[0]) == model.add_voice("a", clip("man")[0]) == {"name": "a"}
    with pytest.raises(voxpool.VoiceExistsError):
        model.add_voice("a", clip("woman")[0], transcript="Hello there.")
    model.add_voice("a", clip("woman")[0], transcript="Hello there.", replace=True)
    assert model.list_voices()[0]["transcript"] == "Hello there."


async def test_a_batch_takes_mappings_and_waits_for_room_in_the_queue(backend, tmp_path):
    async with voxpool.AsyncVoxCPM(voices_dir=tmp_path / "voices") as model:
        backend.is_full = True
        asyncio.get_running_loop().call_later(0.3, setattr, backend, "is_full", False)
        jobs = ["Ask Siobhan.", {"id": "b", "text": "Go.", "format": "flac"}, {"text": "Hi.", "speed": 9}]
        entries = await model.batch(jobs, tmp_path / "out", lexicon={"Siobhan": "Shivawn"}, voice="nova")
        assert [entry.file for entry in entries] == ["0001.wav", "b.flac", None] and "speed" in entries[2].error
        assert sorted(os.listdir(tmp_path / "out")) == ["0001.wav", "b.flac", "manifest.jsonl"]
        assert any("shivawn" in text for text in backend.texts())
        with pytest.raises(InvalidRequestError, match="speeed"):
            await model.batch(jobs, tmp_path / "out", speeed=2)
        with pytest.raises(InvalidRequestError, match="not one mapping"):
            await model.batch({"greeting": "Hello."}, tmp_path / "out")


def test_a_batch_takes_the_empty_cells_of_a_data_frame_for_none(model, backend):
    empty = float("nan")
    jobs = [{"id": empty, "text": "Go.", "instructions": empty, "speed": empty}, {"id": "b", "text": empty}]
    entries = model.batch(jobs, "out")
    assert [(entry.file, entry.error) for entry in entries] == [("0001.wav", None), (None, "It has no text.")]
    assert not any("nan" in text for text in backend.texts())


def test_a_dub_gives_its_segments_and_doubts(model, tmp_path):
    cues = [voxpool.Segment("ANNA: We walked all the way down to the river.", 1, 2), voxpool.Segment("Go.", 2, 9)]
    (tmp_path / "a.vtt").write_text(voxpool.format_subtitles(cues, "vtt"), "utf-8")
    result = model.dub("a.vtt", "a.wav", speakers={"Anna": "nova"}, sample_rate=16000, work_dir="parts")
    assert result.segments[0].start == 1 and [doubt.reason for doubt in result.doubts] == ["late"]
    assert model.dub("a.vtt", "a.wav", max_speed=4, work_dir="parts").doubts == []
    assert soundfile.info("a.wav").frames == 9 * 16000
    with pytest.raises(InvalidRequestError, match="speeed"):
        model.dub("a.vtt", "a.wav", speeed=2)


def test_a_tilde_is_the_home_folder_and_never_a_folder_of_that_name(model, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    (home / "jobs.csv").write_text("text\nGo.\n", "utf-8")
    (home / "a.srt").write_text(voxpool.format_subtitles([voxpool.Segment("Go.", 0, 1)]), "utf-8")
    model.generate("Go.").save("~/speech.wav")
    model.batch("~/jobs.csv", "~/rows")
    model.dub("~/a.srt", "~/dub.wav")
    assert all((home / name).is_file() for name in ("speech.wav", "rows/0001.wav", "dub.wav"))
    assert not (tmp_path / "~").exists()
    (home / "words.csv").write_text("Zq,good morning\n", "utf-8")
    assert voxpool.read_lexicon("~/words.csv") == {"Zq": "good morning"}
    (home / "book.txt").write_text("Go.", "utf-8")
    assert voxpool.read_book("~/book.txt").chapters[0].text == "Go."


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
async def test_a_pipe_that_nobody_reads_holds_up_no_other_stream(backend, tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    async with voxpool.AsyncVoxCPM(voices_dir=tmp_path / "voices") as model:
        saving = asyncio.create_task(model.generate("Open the door and come in. " * 3).save(tmp_path / "pipe.wav"))
        with await asyncio.to_thread(open, tmp_path / "pipe.wav", "rb") as pipe:
            await asyncio.to_thread(pipe.peek)
            assert len(await model.generate("Go on.").to_array()) and not saving.done()
            assert len(await asyncio.to_thread(pipe.read)) > 200_000
        await saving
