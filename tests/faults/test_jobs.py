"""Books, batches and dubs that are interrupted, killed or short of disk. They run on the fake backend."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.audio.test_film import make_film
from tests.support.listening import SENTENCES
from tests.support.processes import PATIENCE, children_running, is_running, wait_until
from tests.support.sandbox import run_in_sandbox

STALLING = [sys.executable, "-m", "tests.support.stalling"]
LINES = [f"Line {number}. {sentence}" for number, sentence in enumerate(SENTENCES[:40])]
JOBS = {
    "book": "say --file book.md -o out/book.m4b --subtitles out/book.srt --work-dir out/work --loudness -19",
    "chapters": "say --file book.md -o out/ --format mp3",
    "batch": "batch rows.tsv -o out --format flac",
    "film": "dub cues.srt --video film.mp4 -o out/film.mp4",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The jobs' inputs, an empty folder for their output, and a temporary folder of their own."""
    chapters = [f"# Part {start}\n\n" + "\n\n".join(LINES[start : start + 8]) for start in range(0, len(LINES), 8)]
    (tmp_path / "book.md").write_text("\n\n".join(chapters), "utf-8")
    rows = [f"{number}\t{line}" for number, line in enumerate(LINES)]
    (tmp_path / "rows.tsv").write_text("\n".join(["id\ttext", *rows]), "utf-8")
    cues = [f"{n + 1}\n00:{n // 6:02}:{n % 6}0,000 --> 00:{n // 6:02}:{n % 6}9,000\n{LINES[n]}\n" for n in range(40)]
    (tmp_path / "cues.srt").write_text("\n".join(cues), "utf-8")
    make_film(tmp_path / "film.mp4")
    (tmp_path / "out").mkdir()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("VOXPOOL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def command(job, stall_after=0):
    return [*STALLING, str(stall_after), *JOBS[job].split(), "--seed", "1"]


def run_to_its_end(job):
    result = subprocess.run(command(job), capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr


@contextmanager
def stalled(job):
    """A job that has done about three quarters of its work, and its child processes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(job, stall_after=32), start_new_session=True, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "stalled\n", process.stderr.read()
            yield process, psutil.Process(process.pid).children()
        finally:
            process.kill()


def leftovers():
    return [*Path("out").rglob("*.draft"), *Path("out").rglob("*.lock"), *Path("tmp").iterdir()]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("job", "number"),
    [("book", signal.SIGINT), ("chapters", signal.SIGTERM), ("batch", signal.SIGHUP), ("film", signal.SIGINT)],
)
def test_a_signal_leaves_no_process_and_no_partial_file(job, number):
    with stalled(job) as (process, children):
        os.killpg(process.pid, number)
        assert process.wait(PATIENCE) == 128 + number
        errors = process.stderr.read()
    assert "Traceback" not in errors and "Error" not in errors, errors
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    assert not leftovers()
    assert not {"book.m4b", "book.srt", "film.mp4"} & contents("out").keys()


@pytest.mark.thorough
@pytest.mark.parametrize("job", JOBS)
def test_after_a_kill_the_same_command_clears_up_and_gives_the_same_files(job):
    run_to_its_end(job)
    Path("out").rename("undisturbed")
    Path("out").mkdir()
    with stalled(job) as (process, children):
        process.kill()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    for lock in Path("out").rglob("*.lock"):  # If the kill left one without its draft, that stays for a minute.
        os.utime(lock, (0, 0))
    run_to_its_end(job)
    assert not leftovers()
    assert contents("out") == contents("undisturbed")


@pytest.mark.thorough
def test_a_book_is_the_same_though_its_encoders_and_its_normaliser_are_killed():
    run_to_its_end("chapters")
    Path("out").rename("undisturbed")
    with stalled("chapters") as (process, _):
        wait_until(lambda: children_running("voxpool.audio.encoder_process", process.pid))
        for child in psutil.Process(process.pid).children():
            child.kill()
        _, errors = process.communicate("\n", timeout=PATIENCE)
    assert process.returncode == 0, errors
    assert contents("out") == contents("undisturbed")


@pytest.mark.thorough
@pytest.mark.parametrize("job", JOBS)
def test_a_full_disk_is_one_message_that_names_the_path_and_leaves_no_partial_file(job, tmp_path):
    script = ["sh", "-c", '"$@"; echo "status $?"; find out tmp -name ".voxpool*.draft" -o -name "*.lock"', "sh"]
    disk = ["--size", 300_000, "--tmpfs", tmp_path / "out"]
    output = run_in_sandbox([*script, *command(job)], *disk, writable=True, timeout=PATIENCE)
    *_, message, status = output.splitlines()
    assert status == "status 1" and "Traceback" not in output, output
    assert message.startswith("Error: Cannot write out") and "No space left on device" in message, output
