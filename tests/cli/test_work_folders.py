"""Resuming and mending through `say --work-dir`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.fake import write_fake_adapter
from tests.support.listening import SENTENCES, SPEECH
from tests.support.playback import loudness
from tests.support.processes import wait_until
from tests.support.speaking import clip
from voxpool.projects.work.folder import WorkFolder
from voxpool.speech.cast import Cast
from voxpool.system.files import lock_folder

DATA = Path(__file__).parents[1] / "data" / "work"
SAY = ("say", "--file", "book.md", "--work-dir", "parts", "-o", "book.wav")
TWO_CHAPTERS = '# Dawn\n\nAsk Siobhan.\n\n"No."\n\nNothing came.\n\n# Dusk\n\n"No."\n\nGo home.\n'


@pytest.fixture
def book(folder):
    (folder / "book.md").write_text(TWO_CHAPTERS, "utf-8")
    (folder / "words.csv").write_text("Siobhan,Shivawn\n", "utf-8")
    return folder / "book.md"


def audio(name="book.wav"):
    return soundfile.read(name, dtype="float32")[0]


def segments(run, *flags):
    """Run `say`, and return the audio of each segment."""
    code, _, messages = run(*SAY, "--report", "report.json", *flags)
    assert code == 0, messages
    samples, rate = soundfile.read("book.wav", dtype="int16")
    spans = json.loads(Path("report.json").read_text("utf-8"))["segments"]
    return [samples[round(span["start"] * rate) + 50 :][:4000] for span in spans]


def changed(before, after):
    def pitch(samples):
        return np.abs(np.fft.rfft(samples * np.hanning(len(samples)), 1 << 19)).argmax()

    return [index for index, pair in enumerate(zip(before, after, strict=True)) if abs(np.ptp([*map(pitch, pair)])) > 1]


@pytest.mark.thorough
def test_a_killed_run_has_printed_its_seed_and_resumes_to_the_same_audio(run, folder, engine):
    (folder / "book.md").write_text("\n\n".join(SENTENCES[:5]), "utf-8")
    # One sequence at a time, so that the run is killed with most of its segments still to come.
    command = [sys.executable, "-m", "voxpool", *SAY, "--max-num-seqs", "1", "--seed", "4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as killed:
        wait_until(lambda: len(list(folder.glob("parts/takes/[!.]*"))) >= 2 or killed.poll(), 180)
        killed.kill()
        assert b"Seed 4." in killed.stderr.read()
    code, _, messages = run(*SAY)
    assert code == 0 and " 0 spoken" not in messages and " 0 from" not in messages
    whole = engine.generate((folder / "book.md").read_text("utf-8"), work_dir=folder / "other", seed=4).to_array()
    assert audio() == pytest.approx(whole, abs=1e-3)
    assert not list(folder.glob("**/.voxpool*"))


def test_only_what_is_new_or_damaged_is_spoken(run, book, fake, folder):
    assert "6 spoken, 0 from" in run(*SAY)[2]
    whole = audio()
    assert "0 spoken, 6 from" in run(*SAY)[2] and np.array_equal(audio(), whole)

    largest = max((folder / "parts" / "takes").iterdir(), key=lambda take: take.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    book.write_text("Open the door.\n\n" + TWO_CHAPTERS, "utf-8")
    assert "2 spoken" in run(*SAY)[2]
    assert "0 spoken" in run(*SAY, "--speed", 1.5)[2]
    assert " 0 from" in run(*SAY, "--cfg-value", 3)[2]


def test_every_flag_that_shapes_the_book_is_remembered_and_named(run, book, fake, folder, monkeypatch):
    adapter = write_fake_adapter(folder / "anna", with_config=False)
    flags = "--lexicon words.csv --loudness -30 --sample-rate 16000 --speed 1.2 --voice nova --lora anna --lora-alpha 8"
    assert run(*SAY, *flags.split(), "--inference-timesteps", 4, "--no-normalize", "--subtitles", "a.srt")[0] == 0
    (folder / "a.srt").unlink()

    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("VOXPOOL_INFERENCE_TIMESTEPS", "7")
    fake.requests.clear()
    say = ("say", "--file", book, "--work-dir", folder / "parts", "-o", folder / "book.wav")
    code, _, messages = run(*say, "--retake", "Siobhan")
    assert code == 0 and "1 spoken" in messages
    assert fake.texts()[-1].strip() == "ask shivawn." and fake.configs[-1].inference_timesteps == 4
    samples, rate = soundfile.read(folder / "book.wav")
    assert rate == 16000 and loudness(samples, rate) == pytest.approx(-30, abs=1) and (folder / "a.srt").exists()
    for flag in ("words.csv", "--loudness -30", "--sample-rate 16000", "--speed 1.2", "--no-normalize", str(adapter)):
        assert flag in messages.splitlines()[0]

    (folder / "words.csv").write_text("Siobhan,Shivonne\n", "utf-8")
    assert "1 spoken" in run(*say)[2] and "shivonne" in fake.texts()[-1]
    (folder / "words.csv").unlink()
    assert "0 spoken" in run(*say, "--forget", "sample-rate")[2]
    assert soundfile.info(folder / "book.wav").samplerate == 24000
    assert "Did you mean 'loudness'" in run(*say, "--forget", "loudnes")[2]


def test_a_run_that_cannot_start_changes_nothing_that_is_remembered(run, book, fake, folder):
    run(*SAY)
    before = (folder / "parts" / "work.json").read_bytes()
    assert run(*SAY, "--model", "./none", "--retake", "home")[0] == 1
    assert (folder / "parts" / "work.json").read_bytes() == before


def test_an_output_that_does_not_fit_on_the_disk_is_named_and_loses_no_kept_segment(run, book, fake, folder):
    resource = pytest.importorskip("resource")
    (folder / "book.wav").write_bytes(b"the old book")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, usual[1]))  # Each take fits, and the book does not.
    try:
        code, _, messages = run(*SAY)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert code == 1 and messages.splitlines()[-1] == "Error: Cannot write book.wav: File too large."
    assert (folder / "book.wav").read_bytes() == b"the old book" and not list(folder.glob(".voxpool*"))
    assert "0 spoken, 6 from" in run(*SAY)[2]


def test_a_take_waits_for_its_turn_on_disk_so_removing_it_meanwhile_is_an_error(run, book, fake, folder, monkeypatch):
    write = WorkFolder.write

    def write_and_lose(work, key, content):
        if not hasattr(content, "audio"):
            write(work, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(WorkFolder, "write", write_and_lose)
        code, _, messages = run(*SAY)
    assert code == 1 and "removed from the work folder" in messages and not (folder / "book.wav").exists()
    assert run(*SAY)[0] == 0


def test_a_preview_of_one_chapter_does_not_shorten_the_book(run, book, fake):
    assert run(*SAY[:-1], "preview.wav", "--chapters", 2)[0] == 0
    assert "--chapters 2" in run(*SAY[:-1], "preview.wav")[2]
    assert "in 2 chapters" in run(*SAY)[2]


def test_each_output_keeps_its_own_settings(run, book, fake, folder):
    assert run(*SAY, "--loudness", -30, "--subtitles", "a.srt")[0] == 0
    (folder / "a.srt").unlink()
    code, _, messages = run(*SAY[:-1], "shop.mp3", "--preset", "acx")
    assert code == 0 and "does not take these" in messages and not (folder / "a.srt").exists()
    assert run(*SAY, "--retake", "home")[0] == 0 and (folder / "a.srt").exists()
    assert loudness(*soundfile.read("book.wav")) == pytest.approx(-30, abs=1)
    assert "--preset acx" in run(*SAY[:-1], "shop.mp3")[2]
    assert "--loudness" not in run(*SAY, "--forget", "loudness")[2]


def test_a_copy_of_the_whole_job_uses_its_own_files(run, book, fake, folder, monkeypatch):
    run(*SAY, "--lexicon", "words.csv", "--subtitles", "a.srt", "--chapters", 1)
    before = (folder / "a.srt").read_bytes()
    monkeypatch.chdir(shutil.copytree(folder, folder.parent / "copy"))
    Path("words.csv").write_text("Siobhan,Shivonne of the hills\n", "utf-8")
    assert "1 spoken, 3 from" in run(*SAY)[2] and "shivonne" in fake.texts()[-1]
    assert (folder / "a.srt").read_bytes() == before != Path("a.srt").read_bytes()


@pytest.mark.parametrize("how", ["copied", "moved", "moved alone"])
def test_a_job_that_has_no_output_yet_keeps_its_flags_in_another_place(run, book, fake, folder, monkeypatch, how):
    run(*SAY, "--subtitles", "a.srt", "--chapters", 1)
    for name in ("book.wav", "a.srt"):  # This is how an interrupted run leaves them.
        os.remove(name)
    other = folder.parent / "other"
    if how == "moved alone":
        other.mkdir()
        flags = ("--work-dir", shutil.move("parts", other))
    else:
        flags = ()
        monkeypatch.chdir(shutil.copytree(folder, other))
    if how == "moved":
        shutil.rmtree(folder)
    assert "0 spoken, 4 from" in run(*SAY, *flags)[2] and Path("a.srt").exists()


def test_a_work_folder_that_is_also_the_output_is_refused_before_the_model_loads(run, book, fake):
    assert "--output and --work-dir are the same" in run(*SAY, "-o", "parts/")[2] and not fake.configs


@pytest.mark.parametrize(("name", "content"), [("segments.txt", "mine"), ("work.json", '{"version": 1, "job": "x"}')])
def test_a_folder_with_someone_elses_files_is_refused(run, fake, folder, name, content):
    (folder / name).write_text(content, "utf-8")
    code, _, messages = run("say", "Hello.", "--work-dir", ".", "-o", "a.wav")
    assert code == 1 and name in messages
    assert os.listdir() == [name] and (folder / name).read_text("utf-8") == content


def test_a_second_run_in_one_work_folder_is_refused(run, book, fake, folder):
    (folder / "parts").mkdir()
    with lock_folder(folder / "parts"):
        assert "Another run is using parts" in run(*SAY)[2] and not fake.configs


def test_one_of_several_matches_is_retaken_and_an_earlier_take_can_be_chosen(run, book, fake):
    first = segments(run, "--voice", "nova", "--seed", 1)
    code, _, messages = run(*SAY, "--retake", '"No."')
    assert code == 1 and '1. "No." (Dawn, line 3)\n  2. "No." (Dusk, line 6)' in messages

    second = segments(run, "--retake", "no", "--match", 2)
    assert changed(first, second) == [5] and changed(second, segments(run)) == []
    fake.requests.clear()
    assert changed(first, segments(run, "--retake", "no", "--match", 2, "--take", 1)) == []
    assert changed(second, segments(run, "--retake", "no", "--match", 2, "--take", 2)) == [] and not fake.requests
    assert "it has takes 1 to 2" in run(*SAY, "--retake", "no", "--match", 2, "--take", 3)[2]

    book.write_text(TWO_CHAPTERS.replace("Ask Siobhan.", '"No."'), "utf-8")
    assert changed(second, segments(run)) == [1]


@pytest.mark.parametrize("voice", [("--voice", "narrator"), ("--reference", clip("man")[0])], ids=["saved", "clip"])
def test_nothing_is_spoken_again_where_a_clip_gives_other_latents(run, folder, fake, monkeypatch, voice):
    shutil.copy(SPEECH / "story.txt", "book.md")
    run("voices", "add", "narrator", clip("man")[0], "--transcript", clip("man")[1])
    assert run(*SAY, *voice)[0] == 0

    async def encode_otherwise(samples):
        return np.full(70 * fake.model.patch_bytes // 4, 0.123, np.float32).tobytes()

    shutil.rmtree(folder.parent / "voices" / ".latents", ignore_errors=True)
    monkeypatch.setattr(fake, "encode_audio", encode_otherwise)
    monkeypatch.setattr(Cast, "_longest_segment", lambda *_: 5.0)
    earlier = fake.requests[-1]
    assert "1 spoken" in run(*SAY, "--retake", Path("parts/segments.txt").read_text("utf-8").splitlines()[3])[2]
    assert fake.requests[-1].reference == earlier.reference


def test_a_replaced_voice_is_spoken_afresh(run, book, fake):
    run("voices", "add", "narrator", clip("man")[0])
    run(*SAY, "--voice", "narrator")
    run("voices", "add", "narrator", clip("woman")[0], "--replace")
    assert " 0 from" in run(*SAY)[2]


def test_a_remembered_encoding_does_not_garble_a_file_that_was_saved_again_as_utf_8(run, fake, folder):
    command = ("say", "--file", "names.txt", "-o", "names.wav", "--work-dir", "names")
    (folder / "names.txt").write_text("Ask Peña.", "cp1252")
    assert run(*command, "--encoding", "windows-1252")[0] == 0
    (folder / "names.txt").write_text("Ask Peña.", "utf-8")
    code, _, messages = run(*command)
    assert code == 1 and "names.txt is UTF-8, and windows-1252 would garble it" in messages
    assert "0 spoken" in run(*command, "--encoding", "utf-8")[2]


@pytest.fixture
def old(folder, monkeypatch):
    """What the first release wrote for `say --file book.txt`. The folder `saved` had --lexicon, and one retake."""
    shutil.copytree(DATA / "version-1", folder, dirs_exist_ok=True)
    monkeypatch.setenv("VOXPOOL_VOICES_DIR", str(folder / "voices"))
    return ("say", "--file", "book.txt", "-o", "book.wav", "--work-dir")


@pytest.mark.parametrize("flags", [("unnamed",), ("saved", "--lexicon", "words.csv")], ids=["unnamed", "saved"])
def test_a_folder_of_version_1_opens_whole(run, old, fake, folder, flags):
    (folder / "book.wav").write_bytes(b"the old book")
    code, _, messages = run(*old, *flags)
    assert code == 0 and "0 spoken, 2 from" in messages and "Seed 7." in messages and not fake.requests
    assert "--loudness" in messages and audio().std() > 0.01
    assert (folder / flags[0] / "output of version 1" / "book.wav").read_bytes() == b"the old book"
    code, _, messages = run(*old, flags[0])
    assert code == 0 and "0 spoken, 2 from" in messages and "An older" not in messages


def test_a_folder_of_version_1_keeps_its_book_after_a_trial_to_another_output(run, old, fake, folder):
    (folder / "book.wav").write_bytes(b"the old book")
    assert run("say", "--file", "book.txt", "-o", "trial.wav", "--work-dir", "unnamed")[0] == 0
    assert "--loudness" in run(*old, "unnamed")[2]
    assert (folder / "unnamed" / "output of version 1" / "book.wav").read_bytes() == b"the old book"
    assert "--loudness" not in run(*old, "unnamed")[2]


def test_a_folder_of_version_1_does_not_change_its_book_for_want_of_a_flag(run, old, fake, folder):
    (folder / "book.wav").write_bytes(b"the old book")
    for _ in range(2):
        code, _, messages = run(*old, "saved")
        assert code == 1 and "no take of 'Ask Siobhan.'" in messages and "--lexicon" in messages
    assert (folder / "book.wav").read_bytes() == b"the old book" and not fake.requests
    assert "0 spoken" in run(*old, "saved", "--lexicon", "words.csv", "--retake", "home", "--take", 1)[2]


def test_a_folder_of_version_1_takes_an_edit_to_its_lexicon(run, old, fake, folder):
    (folder / "words.csv").write_text("Siobhan,Shivonne\n", "utf-8")
    code, _, messages = run(*old, "saved", "--lexicon", "words.csv")
    assert code == 0 and "1 spoken, 1 from" in messages and "no take of 'Ask Siobhan.' as it is now" in messages


def test_a_folder_of_version_1_gets_its_roman_numerals_said_as_numbers(run, old, fake, folder):
    with (folder / "unnamed" / "segments.txt").open("a", encoding="utf-8") as listed:
        listed.write("CHAP. IV.\n")
    shutil.copy(min((folder / "saved" / "takes").iterdir()), folder / "unnamed" / "takes")  # It stands for that take.
    (folder / "book.txt").write_text("CHAP. IV.\n\n" + (folder / "book.txt").read_text("utf-8"), "utf-8")
    code, _, messages = run(*old, "unnamed")
    assert code == 0 and "1 spoken, 2 from" in messages and "no take of 'CHAP. IV.' as it is now" in messages


def test_an_unfinished_folder_of_version_1_goes_on_with_the_same_cuts_and_keys(run, old, fake, folder):
    names = (folder / "story-takes.txt").read_text("utf-8").split()
    listed = (folder / "story" / "segments.txt").read_text("utf-8")
    assert run("say", "--file", SPEECH / "story.txt", "-o", "story.wav", "--work-dir", "story")[0] == 0
    assert (folder / "story" / "segments.txt").read_text("utf-8") == listed
    assert len(names) > 20 and set(names) < set(os.listdir("story/takes"))


def test_a_folder_of_version_2_opens_and_a_later_one_is_refused(run, old, fake, folder):
    shutil.copytree(DATA / "version-2", "saved", dirs_exist_ok=True)
    code, _, messages = run(*old, "saved")
    assert code == 0 and "0 spoken, 2 from" in messages and soundfile.info("book.wav").samplerate == 16000
    (folder / "saved" / "work.json").write_text('{"version": 3}', "utf-8")
    assert "format version 3" in run(*old, "saved")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_paths_that_are_not_utf8_are_remembered(run, fake):
    name = os.fsdecode(b"caf\xe9")
    command = ("say", "Hello.", "--work-dir", "parts", "-o", f"{name}.wav")
    assert run(*command, "--subtitles", f"{name}.srt")[0] == 0
    os.remove(f"{name}.srt")
    assert "0 spoken" in run(*command)[2] and Path(f"{name}.srt").exists()
