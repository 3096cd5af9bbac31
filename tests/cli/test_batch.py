"""`voxpool batch`."""

import asyncio
import base64
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import soundfile

from tests.support.listening import SENTENCES
from tests.support.speaking import clip
from voxpool.audio.track import Track
from voxpool.system.files import lock_folder

DATA = Path(__file__).parents[1] / "data"
BATCH = ("batch", "jobs.csv", "-o", "out")


def manifest():
    return [json.loads(line) for line in Path("out/manifest.jsonl").read_text("utf-8").splitlines()]


def write(text, name="jobs.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))


def visible(folder="out"):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def test_bad_rows_stop_no_other_and_a_rerun_speaks_only_what_changed(run, fake):
    rows = [
        {"id": "../up", "text": "Open the door.", "voice": "onyx", "seed": 1},
        {"text": "Come and see.", "format": "flac", "sample_rate": 16000, "note": "x"},
        {"id": "fast", "text": "Hi.", "speed": 9},
        {"id": "who", "text": "Hi.", "voice": "nobody"},
        {"id": "../UP", "text": "Hi."},
        {"id": "late", "text": "Hi.", "lora_name": "none"},
        {"id": "mute", "text": "?!"},
        {"id": "CON", "text": "Hi.", "ref_audio": base64.b64encode(clip("man")[0].read_bytes()).decode()},
        {"id": "half", "text": "\ud800"},
    ]
    jobs = "\n".join(map(json.dumps, rows)) + "\n\n{broken\n"
    write(jobs, "jobs.jsonl")
    code, _, messages = run("batch", "jobs.jsonl", "-o", "out", "--seed", 2)
    assert code == 1 and "3 written, 0 already done, 7 failed" in messages and "ignored: 'note'" in messages
    causes = {
        3: "speed",
        4: "There is no saved voice",
        5: "Row 1 has the same",
        6: "",
        7: "",
        9: "",
        11: "It is not JSON",
    }
    assert all(f"Row {number}: {cause}" in messages for number, cause in causes.items())
    assert sorted(os.listdir("out")) == ["%2E.%2Fup.wav", "%43ON.wav", "0002.flac", "manifest.jsonl"]
    entries = manifest()
    assert [(entry["row"], entry["seed"]) for entry in entries if not entry["error"]] == [(1, 1), (2, 2), (8, 2)]
    second = soundfile.info("out/0002.flac")
    assert second.samplerate == 16000 and second.duration == pytest.approx(entries[1]["seconds"], abs=0.002)

    write("\n".join(jobs.replace("Come", "Go").split("\n")[:2]), "jobs.jsonl")
    fake.requests.clear()
    code, _, messages = run("batch", "jobs.jsonl", "-o", "out", "--seed", 2)
    assert code == 0 and "1 written, 1 already done, 0 failed" in messages and len(fake.requests) == 1
    assert [entry["text"] for entry in manifest()] == ["Open the door.", "Go and see."]
    assert "2 written" in run("batch", "jobs.jsonl", "-o", "out", "--seed", 2, "--inference-timesteps", 4)[2]


@pytest.mark.parametrize("version", [1, 2])
def test_a_manifest_of_each_version_is_understood_without_a_model(run, monkeypatch, version):
    shutil.copytree(DATA / "batch" / f"version-{version}", "out")
    shutil.copy(DATA / "batch" / "jobs.csv", "jobs.csv")
    work = DATA / "work" / "version-1"
    flags = ("--lexicon", work / "words.csv", "--seed", 3, "--format", "opus", "--voices-dir", work / "voices")
    assert run(*BATCH, *flags) == (0, "", "out: 0 written, 2 already done, 0 failed.\n")


def test_the_file_of_a_row_that_is_gone_is_set_aside_and_no_other_is_touched(run, fake):
    write("id,text\na,One.\nb,Two.\nc,Three.\n")
    write("id,text\nz,Other.\n", "other.csv")
    run(*BATCH)
    run("batch", "other.csv", "-o", "out")
    write("mine", "out/notes.wav")
    write("mine too", "out/d.wav")
    write("id,text\na,One.\nc,?!\nd,Four.\n")
    assert "'b.wav'" in run(*BATCH)[2]
    assert visible() == ["a.wav", "d.wav", "manifest.jsonl", "notes.wav", "z.wav"]
    assert visible("out/.voxpool-set-aside") == ["b.wav", "c.wav", "d.wav"]
    assert Path("out/.voxpool-set-aside/d.wav").read_bytes() == b"mine too"
    assert [entry["file"] for entry in manifest()] == ["a.wav", None, "d.wav", "z.wav"]


def test_the_file_of_another_jobs_file_is_set_aside_and_not_overwritten(run, fake):
    write("text\nOne.\n")
    write("text\nOther words.\n", "other.csv")
    run(*BATCH)
    first = Path("out/0001.wav").read_bytes()
    assert "'0001.wav'" in run("batch", "other.csv", "-o", "out")[2]
    assert Path("out/.voxpool-set-aside/0001.wav").read_bytes() == first
    assert [entry["text"] for entry in manifest()] == ["Other words."]


@pytest.mark.parametrize(("is_in_place", "outcome"), [(True, "0 written, 1 already"), (False, "1 written, 0 already")])
def test_an_interrupted_row_is_done_if_its_new_file_is_in_place(run, fake, monkeypatch, is_in_place, outcome):
    finish = Track.finish

    async def terminate(track):
        if is_in_place:
            await finish(track)
        asyncio.get_running_loop().call_soon(sys.exit, 143)
        await asyncio.Event().wait()

    write("text\nHello.")
    assert run(*BATCH)[0] == 0
    write("text\nGood morning.")
    with monkeypatch.context() as patch:
        patch.setattr(Track, "finish", terminate)
        assert run(*BATCH)[0] == 143
    assert [entry["text"] for entry in manifest()] == ["Good morning." if is_in_place else "Hello."]
    assert outcome in run(*BATCH)[2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_names_that_are_not_utf8_serve_for_the_jobs_and_the_folder(run, fake):
    name = os.fsdecode(b"caf\xe9")
    write("text\nHello.", f"{name}.csv")
    command = ("batch", f"{name}.csv", "-o", name, "--report", "report.json")
    assert run(*command)[0] == 0
    assert "1 already done" in run(*command)[2]
    assert json.loads(Path("report.json").read_bytes())["segments"][0]["file"] == f"{name}/0001.wav"


def test_a_second_batch_in_one_folder_is_refused(run, fake, folder):
    write("text\nOne.\n")
    run(*BATCH)
    before = manifest()
    write("text\nTwo.\n")
    with lock_folder(folder / "out"):
        code, _, messages = run(*BATCH)
    assert code == 1 and "Another run is using out" in messages and manifest() == before


def test_another_programs_manifest_is_not_overwritten(run):
    write("text\nOne.\n")
    os.mkdir("out")
    write('{"audio_filepath": "a.wav"}\n', "out/manifest.jsonl")
    assert "is not voxpool's" in run(*BATCH)[2] and manifest() == [{"audio_filepath": "a.wav"}]


def test_a_row_in_doubt_is_named_and_a_rerun_tries_it_again(run, fake):
    write(f'id,text\na,Hi.\nb,"{SENTENCES[0]}"\n')
    run("batch", "jobs.csv", "-o", "warm")  # The built-in voice is made at the usual pace.
    fake.pace = 0.3
    code, _, messages = run(*BATCH, "--seed", 5, "--report", "out/report.json")
    assert code == 3 and f"In doubt at 0:00:00.0 in {Path('out/b.wav')}: {SENTENCES[0]!r}" in messages
    assert [[doubt["reason"] for doubt in entry["doubts"]] for entry in manifest()] == [[], ["short"]]
    reported = json.loads(Path("out/report.json").read_text("utf-8"))["segments"]
    assert [(each["file"], each["doubt"]) for each in reported] == [("a.wav", None), ("b.wav", "short")]

    fake.pace = 1.0
    code, _, messages = run(*BATCH, "--seed", 5)
    assert code == 0 and "1 written, 1 already done" in messages
    assert [(entry["seed"], entry["doubts"]) for entry in manifest()] == [(5, []), (6, [])]
    assert "2 already done" in run(*BATCH, "--seed", 5)[2]


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('id,text,speed\n007,"Yes, ""café""; go",1.5\n', "utf-8"),
        (
            'sep=;\r\nMy jobs;;\r\n\r\n ID ;Text;Speed;\r\n;;\r\n007;"Yes, ""café""; go";1,5;\r\n ID ;Text;Speed\r\n',
            "cp1252",
        ),
        ('speed\tinput\tid\n1.5\tYes, "café"; go\t007', "utf-16"),
        ('{"ID": "007", "input": "Yes, \\"café\\"; go", "speed": 1.5, "voice": null},\r\n', "utf-8-sig"),
    ],
    ids=["clean", "from a spreadsheet", "tabs", "json"],
)
def test_jobs_are_read_however_they_were_saved(run, fake, table, encoding):
    write(json.dumps({"id": "007", "text": 'Yes, "café"; go', "speed": 1.5}))
    run(*BATCH)
    write(table, encoding=encoding)
    assert run(*BATCH)[2].endswith("0 written, 1 already done, 0 failed.\n")


def test_jobs_in_a_doubtful_code_page_are_refused_until_it_is_named(run, fake):
    write("id;text\r\na;Dvořák.\r\n", encoding="cp1250")
    code, _, messages = run(*BATCH)
    assert code == 1 and "jobs.csv, line 2: its encoding is unclear" in messages and not os.path.exists("out")
    assert run(*BATCH, "--encoding", "windows-1250")[0] == 0
    assert [entry["text"] for entry in manifest()] == ["Dvořák."]


@pytest.mark.parametrize(
    ("table", "texts", "message"),
    [
        ("text\nOne.\nText\n", ["One.", "Text"], "2 written"),
        ("text\n(Do not drink it) The water is bad.\n", ["(Do not drink it) The water is bad."], "1 written"),
        ("id,text,instructions\na,Hello, and welcome.\nb,Go.\n", [None, "Go."], "Row 2: Its text seems to run on"),
        ('id,text\na,"Open\nb,Yes, go\nd,End\n', [None, None, "End"], "Row 2: Its quotes do not pair up"),
        ('id\ttext\na\t"Open\nb\tGo.\nc\tShut"\n', None, "jobs.csv, line 2"),
        ("id,text,speeed\na,Hi.,2\n", None, "Did you mean 'speed'"),
        ("id,text,lora\na,Hi.,anna\n", None, "Did you mean 'lora_name'"),
        ('{"text": "Hi.", "speeed": 2}\n{"text": "Go."}', [None, "Go."], "Row 1: There is no column 'speeed'"),
        ("text,language\nHi.,cn\n", [None], "zh"),
        ("speaker,text\nAnna,Hi.\n", None, "Did you mean 'voice'"),
        ('{"input": "Hi.", "voice": {"id": "nova"}, "model": "tts-1"}', ["Hi."], "1 written"),
        ("id,text,,voice\na,Hello,and welcome.,nova\n", [None], "Row 2: Its text seems to run on"),
        (",text,note\n0,#NAME?\n1,Go.,#N/A\n", [None, "Go."], "Row 2: It has the spreadsheet's error #NAME?"),
        ("a,One.\nid,text,voice\nz,Two.\n", None, "line 2: the header has rows above it"),
        ("One.\ntext\nTwo.\n", None, "line 2: the header has rows above it"),
        ("My jobs\nid,text\na,One.\n", ["One."], "1 written"),
        ("a,Hello.\n", None, "a column named text"),
    ],
)
def test_a_row_is_spoken_as_it_was_written_or_refused_by_its_line(run, fake, table, texts, message):
    write(table)
    code, _, messages = run(*BATCH)
    assert message in messages and (code == 0) == message.endswith("written")
    assert [entry["text"] for entry in manifest()] == texts if texts else not os.path.exists("out")
    assert not any(text.lstrip().startswith("(do") for text in fake.texts())


@pytest.mark.parametrize("flags", [["a.xlsx"], ["a.xlsx", "--encoding", "cp1252"], ["jobs.csv", "--lexicon", "a.xlsx"]])
def test_a_spreadsheet_is_refused_with_the_advice_to_save_it_as_csv(run, flags):
    write("text\nHello.")
    write("PK\x03\x04", "a.xlsx")
    code, _, messages = run("batch", *flags, "-o", "out")
    assert code == 1 and "Save it as CSV" in messages


def test_a_bad_flag_is_one_error_and_not_one_for_each_row(run):
    write("text\nOne.\nTwo.\n")
    for flags in (("--voice", "nobody"), ("--format", "mp9"), ("--loudness", 3)):
        code, _, messages = run(*BATCH, *flags)
        assert code == 1 and len(messages.splitlines()) == 1 and os.listdir() == ["jobs.csv"]
