import json
import os

import av
import pytest
import soundfile

from tests.support.books import COVER, write_epub
from tests.support.checkpoints import write_adapter
from tests.support.listening import SENTENCES, transcribe
from tests.support.playback import loudness, play
from tests.support.speaking import clip
from voxpool import InvalidRequestError
from voxpool.audio.acx import NOTICE
from voxpool.cli import progress

HEADINGS = ["The morning train", "A walk in the garden", "Home again"]
DOCUMENTS = {
    "a.xhtml": f'<h1>{HEADINGS[0]}</h1><p>Open the door.</p><h1 id="b">{HEADINGS[1]}</h1><p>Come and see.</p>',
    "c.xhtml": f"<h1>{HEADINGS[2]}</h1><p>Good night.</p>",
}
CONTENTS = {"a.xhtml": "Morning", "a.xhtml#b": "../Noon: or so?", "c.xhtml": "Night"}


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def marks(path):
    with av.open(path) as file:
        return {one["metadata"]["title"]: float(one["start"] * one["time_base"]) for one in file.chapters()}


def test_an_epub_becomes_an_m4b_and_then_a_file_a_chapter_without_being_spoken_again(run, folder, fake, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    book = ("say", "--file", write_epub(folder / "book.epub", DOCUMENTS, CONTENTS), "--work-dir", "parts")
    code, _, messages = run(*book, "-o", "book.m4b", "--reference", clip("man")[0], "--loudness", -19, "--seed", 7)
    assert code == 0 and messages.index("Seed 7.") < messages.index("% done") < messages.index("6 spoken, 0 from")
    audio, rate = play((folder / "book.m4b").read_bytes(), "m4b")
    assert loudness(audio, rate) == pytest.approx(-19, abs=1)
    starts = marks(folder / "book.m4b")
    assert list(starts) == list(CONTENTS.values())
    for start in list(starts.values())[1:]:
        at = round(start * rate)
        assert audio[at - rate : at].std() < 0.001 and audio[at : at + rate // 4].std() > 0.01

    code, _, messages = run(*book, "-o", "chapters/", "--format", "flac")
    assert code == 0 and "Seed 7." in messages and "0 spoken, 6 from" in messages
    names = visible("chapters")
    assert names == ["01 Morning.flac", "02 .. Noon or so.flac", "03 Night.flac"]
    assert soundfile.info(f"chapters/{names[0]}").duration == pytest.approx(list(starts.values())[1], abs=0.002)


def test_the_files_of_chapters_that_are_gone_are_set_aside_and_no_other_is_touched(run, folder, fake):
    (folder / "book.md").write_text("# Dawn\n\nGo.\n\n# Noon\n\nRest.\n\n# Dusk\n\nStop.\n", "utf-8")
    say = ("say", "--file", "book.md", "-o", "out/", "--format", "wav")
    assert run(*say)[0] == 0
    for name in ("00 My own foreword.wav", "cover.png"):
        (folder / "out" / name).touch()
    (folder / "book.md").write_text("# Dawn\n\nGo.\n\n# Dusk\n\nStop.\n", "utf-8")
    code, _, messages = run(*say)
    assert code == 0 and "'02 Noon.wav', '03 Dusk.wav'" in messages and "did not write: '00 My own" in messages
    assert visible("out") == ["00 My own foreword.wav", "01 Dawn.wav", "02 Dusk.wav", "cover.png"]
    assert visible("out/.voxpool-set-aside") == ["02 Noon.wav", "03 Dusk.wav"]


def test_a_chosen_chapter_has_the_number_that_it_has_in_the_whole_book(run, folder, fake):
    (folder / "book.md").write_text("# Contents\n\nDawn\n\n# Dawn\n\nGo.\n\n# Noon\n\nRest.\n\n# Dusk\n\nStop.\n")
    assert run("say", "--file", "book.md", "--chapters", "3", "-o", "out/", "--format", "flac")[0] == 0
    assert visible("out") == ["02 Noon.flac"]
    with av.open("out/02 Noon.flac") as file:
        assert (file.metadata["track"], file.metadata["TRACKTOTAL"]) == ("2", "3")


def test_a_recording_with_a_chapters_name_is_set_aside_and_not_overwritten(run, folder, fake):
    (folder / "book.md").write_text("# Dawn\n\nGet up.\n\n# Dusk\n\nLie down.\n")
    (folder / "out").mkdir()
    (folder / "out/01 Dawn.wav").write_bytes(b"mine")
    for _ in range(2):
        assert run("say", "--file", "book.md", "-o", "out/", "--format", "wav")[0] == 0
    assert visible("out/.voxpool-set-aside") == ["01 Dawn.wav"]
    assert (folder / "out/.voxpool-set-aside/01 Dawn.wav").read_bytes() == b"mine"


def test_chapters_are_listed_and_chosen(run, folder):
    documents = {"r.xhtml": '<section epub:type="copyright-page"><p>All rights reserved.</p></section>', **DOCUMENTS}
    say = ("say", "--file", write_epub(folder / "book.epub", documents, {"r.xhtml": "Copyright", **CONTENTS}))
    listed = [line.split(None, 3) for line in run(*say, "--list-chapters")[1].splitlines()]
    numbers = {title.partition("  [")[0]: number for number, _, _, title in listed}
    assert [title for *_, title in listed if "left out" not in title] == list(CONTENTS.values())
    shown = run(*say, "--show-text", "--chapters", f"{numbers['Copyright']},{numbers['Night']}")[1]
    assert shown == "== Copyright ==\nAll rights reserved.\n== Night ==\nHome again.\nGood night.\n"
    assert run(*say, "--show-text", "--chapters", "2-99")[0] == 1


def test_flags_give_the_tags_and_the_bit_rate(run, folder, fake):
    (folder / "cover.png").write_bytes(COVER)
    flags = ("--title", "A <Day>", "--author", "Anon", "--cover", "cover.png", "--bitrate", 64)
    assert run("say", "Open the door.", "-o", "a.mp3", *flags)[0] == 0
    with av.open("a.mp3") as file:
        assert (file.metadata["title"], file.metadata["artist"]) == ("A <Day>", "Anon")
        assert file.streams.audio[0].bit_rate == 64000 and bytes(next(file.demux(video=0))) == COVER


def test_the_acx_preset_prints_its_figures_and_its_subtitles_allow_for_the_room_tone(run, folder, fake):
    code, _, messages = run("say", "Open the door.", "-o", "a.mp3", "--preset", "acx", "--subtitles", "a.srt")
    assert code == 0 and "a.mp3: " in messages and "RMS" in messages and NOTICE in messages
    assert (folder / "a.srt").read_text("utf-8").startswith("1\n00:00:01,0")


def test_a_long_book_gets_the_sequences_to_fill_a_gpu_and_a_sentence_does_not(run, folder, fake, monkeypatch):
    async def give_up():
        raise InvalidRequestError("Far enough.")

    monkeypatch.setattr(fake, "wait_for_ready", give_up)
    (folder / "book.txt").write_text("\n\n".join(SENTENCES * 10), "utf-8")
    run("say", "--file", "book.txt", "-o", "a.wav")
    run("say", "Hello.", "-o", "a.wav")
    assert [config.max_num_seqs for config in fake.configs] == [320, 32]


@pytest.mark.slow
@pytest.mark.model
def test_whisper_hears_each_heading_at_its_mark(run, folder):
    book = write_epub(folder / "book.epub", DOCUMENTS, CONTENTS)
    assert run("say", "--file", book, "-o", "book.m4b", "--voice", "nova", "--loudness", -19, "--seed", 1)[0] == 0
    audio, rate = play((folder / "book.m4b").read_bytes(), "m4b")
    for heading, start in zip(HEADINGS, marks(folder / "book.m4b").values(), strict=True):
        heard = transcribe(audio[round(start * rate) :][: 2 * rate], rate)
        assert heard.strip().lower().startswith(heading.lower())


@pytest.mark.slow
@pytest.mark.model
def test_an_adapter_of_any_rank_is_used_and_is_part_of_what_is_kept(run, folder):
    say = ("say", "Open the door.", "--work-dir", "parts", "--seed", 1, "-o")
    assert run(*say, "plain.wav")[0] == 0
    code, _, messages = run(*say, "adapted.wav", "--lora", write_adapter(folder / "a", rank=48, modules=["up_proj"]))
    assert code == 0 and "1 spoken, 0 from" in messages
    assert (folder / "plain.wav").read_bytes() != (folder / "adapted.wav").read_bytes()


def test_files_are_shown_in_turn_with_their_chapters_speakers_and_what_was_left_out(run, folder):
    (folder / "one.txt").write_text("[Illustration: a boat]\n\nHOST: Welcome.\nGo on.\n")
    (folder / "two.xhtml").write_text("<h1>Dusk</h1><p>We <i>left</i>.</p><p><b>Host:</b> Bye.</p>")
    shown = "== one ==\nhost: Welcome.\nhost: Go on.\n== Dusk ==\nDusk.\nWe left.\nhost: Bye.\n"
    command = "say --file one.txt --file two.xhtml --speaker host=nova --show-text"
    assert run(*command.split()) == (0, shown, "Left out: illustrations.\n")


def test_a_speakers_label_that_no_line_has_is_reported(run, folder):
    (folder / "scene.txt").write_text('**Host:** Welcome.\nGUEST: Thank you.\n<voice name="Anna">Hello.</voice>')
    (folder / "jobs.jsonl").write_text(json.dumps({"text": (folder / "scene.txt").read_text(), "speed": 99}))
    speakers = [f"--speaker={label}=nova" for label in ("HOST", "GEUST", "anna")]
    for command in ("say --file scene.txt --show-text", "batch jobs.jsonl -o out"):
        messages = run(*command.split(), *speakers)[2]
        assert messages.count("no line opens with") == 1 and "the label GEUST," in messages
