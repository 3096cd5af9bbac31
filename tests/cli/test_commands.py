import contextlib
import inspect
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.support.fake import write_fake_adapter
from tests.support.listening import SPEECH, speaker
from tests.support.playback import play
from tests.support.processes import PATIENCE
from tests.support.speaking import clip
from voxpool import AsyncVoxCPM, InvalidRequestError, __version__
from voxpool.cli import batch
from voxpool.cli import run as running
from voxpool.config import EngineConfig
from voxpool.projects.batch.jobs import Job
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions
from voxpool.speech.voices import Voice, VoiceStore

VOXPOOL = [sys.executable, "-m", "voxpool"]
ENGLISH = "“It’s a simple plan,” said Dr. Lee, who had come a long way to see the old café. It cost £5.\n\nWe left.\n"
CHINESE = "清晨的阳光照进了小小的厨房，奶奶正在慢慢地煮一锅香甜的粥，孩子们还没有起床，院子里很安静。\n"


@pytest.mark.model
def test_a_book_in_a_saved_voice_becomes_an_mp3_with_subtitles_and_a_progress_bar(run, folder):
    pty = pytest.importorskip("pty")
    assert run("voices", "add", "narrator", clip("man")[0], "--transcript", clip("man")[1])[0] == 0
    (folder / "book.txt").write_text("# Part 1\r\n\r\nOpen the **door**.\r\n", "utf-16")
    command = "say --file book.txt --voice narrator -o book.mp3 --subtitles book.srt --subtitle-style segments --seed 1"
    screen, terminal = pty.openpty()
    with subprocess.Popen([*VOXPOOL, *command.split()], stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while data := file.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"--model openbmb/VoxCPM2" in shown and b"%" in shown and b"left" in shown
    assert sorted(os.listdir()) == ["book.mp3", "book.srt", "book.txt"]
    audio, rate = play((folder / "book.mp3").read_bytes(), "mp3")
    assert speaker(audio, rate) == "man"
    subtitles = (folder / "book.srt").read_text("utf-8").splitlines()
    assert subtitles[2::4] == ["Part 1", "Open the door."]
    assert float(subtitles[5][-6:].replace(",", ".")) == pytest.approx(len(audio) / rate, abs=0.06)


@pytest.mark.model
def test_text_is_piped_in_and_audio_out():
    command = [*VOXPOOL, "say", "-", "-o", "-", "--reference", clip("woman")[0], "--seed", "1"]
    result = subprocess.run(command, input=b"Open the door.", capture_output=True, check=True)
    assert speaker(*play(result.stdout, "wav")) == "woman"
    assert not os.listdir()


def has_written_audio(folder):
    with contextlib.suppress(FileNotFoundError):  # A draft that only tries the folder is gone again at once.
        return any(draft.stat().st_size for draft in folder.glob(".*"))
    return False


@pytest.mark.thorough
@pytest.mark.model
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interrupt_leaves_the_old_file_and_no_draft_or_process(folder, number):
    (folder / "book.wav").write_bytes(b"old")
    (folder.parent / "book.txt").write_text('Part 1<break time="20s"/>' + (SPEECH / "story.txt").read_text())
    command = [*VOXPOOL, "say", "--file", "../book.txt", "-o", "book.wav", "--subtitles", "book.vtt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not has_written_audio(folder):
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert children and not any(child.is_running() for child in children)
    assert os.listdir() == ["book.wav"] and (folder / "book.wav").read_bytes() == b"old"


@pytest.mark.parametrize(("arguments", "processes"), [("$4.50", 1), ("Hello.", 0), ("$4.50 --no-normalize", 0)])
def test_the_normaliser_starts_beside_the_model_if_the_text_needs_it(run, monkeypatch, arguments, processes):
    started = []

    async def give_up(engine):
        started.extend(psutil.Process(helper.pid) for helper in engine.normalizer._helpers if helper.pid)
        raise InvalidRequestError("Far enough.")

    monkeypatch.setattr(Engine, "wait_for_ready", give_up)
    assert "Far enough." in run("say", *arguments.split(), "-o", "a.wav")[2]
    assert len(started) == processes and not psutil.wait_procs(started, PATIENCE)[1]


def test_show_text_prints_the_normalised_segments(run):
    text = '## Plan\r\n- **Buy** “oat” milk 🥛\r\n2 * 3 = 6<break time="500ms"/>请重{xin1}登录3次\n\nIl a 25 ans.'
    lines = ["Plan.", 'Buy "oat" milk.', "two times three equals six.", '<break time="0.5s"/>']
    assert run("say", text, "--show-text") == (0, "\n".join([*lines, "请重{xin1}登录三次。", "Il a 25 ans.\n"]), "")


def test_say_takes_a_language_and_a_lexicon(run, folder):
    (folder / "words.csv").write_text("SQL,sequel\n")
    assert run("say", "SQL 2", "--language", "de", "--lexicon", "words.csv", "--show-text") == (0, "sequel 2.\n", "")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(ENGLISH, "utf-8-sig"), (ENGLISH, "utf-16"), (ENGLISH, "cp1252"), (CHINESE, "gb18030")],
    ids=["utf-8 with a bom", "utf-16", "windows-1252", "gb18030"],
)
def test_a_wrapped_file_in_another_encoding_gives_the_clean_text(run, folder, text, encoding):
    wrapped = "\n\n".join(textwrap.fill(part, 20 if text is CHINESE else 40) for part in text.split("\n\n"))
    (folder / "book.txt").write_text(wrapped, encoding, newline="\r\n")
    assert run("say", "--file", "book.txt", "--show-text") == (0, run("say", text, "--show-text")[1], "")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("say ?! -o a.mp3", "nothing to speak"),
        ("say Hi", "-o speech.mp3"),
        ("say Hi -o a.txt", ".mp3"),
        ("say Hi -o no/a.mp3", "Cannot write no/a.mp3"),
        ("say Hi -o . --format wav", "Is a directory"),
        ("say Hi -o a.mp3 --speed 9", "--speed: Input should be less than or equal to 4"),
        ("say Hi -o a.mp3 --voice nobody", "no saved voice named 'nobody'. Saved voices: none. Built-in ones: alloy"),
        ("say Hi -o a.mp3 --reference none.wav", "No such file"),
        ("say Hi -o a.json --format wav --report ./a.json", "the same file"),
        ("say Hi -o a.mp3 --transcript Hi", "needs --reference"),
        ("say Hi -o a.mp3 --subtitles a.txt", ".srt or .vtt"),
        ("say Hi -o a.mp3 --subtitles a.srt --model ./none", "not a folder"),
        ("say Hi -o a.mp3 --dtype int4", "dtype"),
        ("say Hi -o a.m4b --loudness 19", "-40 to -14"),
        ("say Hi -o /dev/null --format m4b", "cannot be streamed"),
        ("say Hi -o a.mp3 --subtitle-style words", "--subtitles"),
        ("say Hi -o a/ --subtitles a.srt", "cannot be a folder"),
        ("say Hi -o a.mp3 --speaker nova", "LABEL=VOICE"),
        ("say Hi -o a.mp3 --speaker A=nobody --work-dir w", "no saved voice named 'nobody'"),
        ("say Hi -o a.mp3 --retake Hi --work-dir w", "No segment has the words 'Hi'"),
        ("say Hi -o a.mp3 --temperature -1", "temperature"),
        ("say Hi -o a.mp3 --lora none", "not an adapter"),
        ("say Hi -o a.mp3 --lora-alpha 2", "needs --lora"),
        ("say Hi -o a.mp3 --verify-model openai/whisper-tiny", "needs --verify"),
        ("say Hi -o a.mp3 --take 1", "exactly one --retake"),
        ("say Hi -o a.mp3 --report a.txt", ".html or .json"),
        ("say Hi -o a.mp3 --language cn", "zh"),
        ("say Hi -o a.m4b --preset acx", "writes MP3"),
        ("say Hi -o a.wav --bitrate 64", "no bit rate"),
        ("say Hi -o a.mp3 --cover none.png", "Cannot read the cover"),
        ("dub none.srt -o a.wav", "Cannot read none.srt"),
        ("batch none.csv -o a", "Cannot read none.csv"),
        ("say --file none.txt -o a.mp3", "Cannot read none.txt"),
        ("voices add ../a --description man", "cannot name a voice"),
        ("voices add a", "either audio or a description"),
        ("voices remove a", "no saved voice"),
    ],
)
def test_a_mistake_is_a_short_message_and_leaves_nothing(run, command, cause):
    code, output, messages = run(*command.split())
    assert (code, output) == (1, "")
    assert cause in messages.splitlines()[-1] and len(messages.splitlines()) <= 2
    assert not os.listdir()


def test_the_output_cannot_replace_the_reference(run, folder):
    (folder / "a.wav").write_bytes(clip("man")[0].read_bytes())
    assert "the same file" in run("say", "Hi", "-o", "a.wav", "--reference", "./a.wav")[2]


def test_markdown_that_is_not_shown_is_not_spoken(run, folder):
    links = "\n".join(f"[{name}]: https://example.com/{'a-long-path/' * 8}{name}.html" for name in ("docs", "1"))
    text = f"---\ntitle: A\ntags: [a, b]\n---\n\nSee [more][docs].\n\n---\nnote: this is text\n\n{links}\n"
    (folder / "a.md").write_text(text, "utf-8-sig", newline="\r\n")
    assert run("say", "--file", "a.md", "--show-text") == (0, "See more.\nnote: this is text.\n", "")


def test_an_opening_remark_is_announced_as_instructions(run):
    assert "(Written later.) as instructions" in run("say", "(Written later.) We left.", "--show-text")[2]


def test_subtitles_are_captions_unless_another_style_is_asked_for(run, folder, fake):
    text = "When the rain had stopped at last, we walked down to the old harbour, where the small boats came in."
    cues = {}
    for style, flag in (("captions", ""), ("words", "--subtitle-style words")):
        assert run("say", text, *f"-o a.wav --seed 1 --subtitles a.srt {flag}".split())[0] == 0
        cues[style] = [block.split("\n")[1:] for block in (folder / "a.srt").read_text().strip().split("\n\n")]
    assert [word for _, word in cues["words"]] == text.split()
    lines = [line for cue in cues["captions"] for line in cue[1:]]
    assert lines == text.replace(", ", ",\n").split("\n")
    assert {cue[0][:12] for cue in cues["captions"]} < {times[:12] for times, _ in cues["words"]}


def test_a_files_name_is_not_taken_for_its_words(run, folder):
    (folder / "book.md").write_text("Hello.")
    for command, advice in (("say book.md --show-text", "--file"), ("voices add a a.wav --transcript book.md", "cat")):
        code, _, messages = run(*command.split())
        assert code == 1 and "book.md is the name of a file" in messages and advice in messages


def test_a_mistyped_files_name_is_spoken_with_a_warning(run):
    assert "there is no file notse.md" in run("say", "notse.md", "--show-text")[2]
    assert run("say", "Open notes.md", "--show-text")[2] == ""


def test_an_interrupt_during_the_imports_is_no_traceback(folder):
    (folder / "pydantic.py").write_text("raise KeyboardInterrupt")
    result = subprocess.run([*VOXPOOL, "--version"], env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


def test_an_interrupted_run_says_how_to_go_on(run, folder, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "running_engine", interrupted)
    monkeypatch.setattr(batch, "running_engine", interrupted)
    (folder / "jobs.csv").write_text("text\nHello.")
    for command in ("say Hello. -o a.wav --work-dir kept", "batch jobs.csv -o kept"):
        code, _, messages = run(*command.split())
        assert code == 130 and "kept in kept: run the same command" in messages
    assert "kept" not in run("say", "Hello.", "-o", "a.wav")[2]


def test_help_has_a_short_flag(run):
    assert run("say", "-h") == run("say", "--help")


def test_the_version_is_printed(run):
    assert run("--version") == (0, f"voxpool {__version__}\n", "")


def test_voices_are_added_listed_and_removed(run, fake):
    assert run("voices", "add", "her", clip("woman")[0], "--transcript", "Hello.")[0] == 0
    assert run("voices", "add", "him", "--description", "a man")[0] == 0
    assert run("voices", "list")[1] == "her\ta clip that says: Hello.\nhim\tdescribed as: a man\n"
    assert run("voices", "remove", "her")[0] == 0
    assert run("voices", "list")[1] == "him\tdescribed as: a man\n"


def test_a_saved_voice_is_destroyed_only_with_replace(run, folder):
    store = VoiceStore(folder.parent / "voices")
    assert [run("voices", "add", "a", clip("man")[0])[0] for _ in range(2)] == [0, 0]
    code, _, messages = run("voices", "add", "a", clip("woman")[0])
    assert code == 1 and "--replace" in messages and store.load("a").audio == clip("man")[0].read_bytes()
    assert "Replaced" in run("voices", "add", "a", clip("woman")[0], "--replace", "--denoise")[2]
    assert store.load("a") == Voice(clip("woman")[0].read_bytes(), denoise=True)


def test_a_voice_can_carry_an_adapter_whose_strength_is_known(run, folder, fake):
    write_fake_adapter(folder / "anna", with_config=False)
    assert "--lora-alpha" in run("voices", "add", "anna", "--lora", "anna")[2]
    assert run("voices", "add", "anna", "--lora", "anna", "--lora-alpha", 8)[0] == 0
    assert run("voices", "list")[1] == "anna\tan adapter\n"
    assert run("say", "Hello.", "--voice", "anna", "-o", "a.wav")[0] == 0 and fake.adapter_versions()


def test_the_voices_of_keys_that_were_removed_are_listed_and_erased(run, folder):
    for account in ("alice+1f2e3d4c", "alice"):
        VoiceStore(folder.parent / "voices" / "keys" / account).save("mine", Voice(clip("man")[0].read_bytes()))
    assert run("voices", "list")[1] == ""
    assert run("voices", "list", "--key", "alice")[1] == "mine\ta clip\talice+v1\nmine\ta clip\talice+1f2e3d4c\n"
    assert "one of alice+v1, alice+1f2e3d4c" in run("voices", "remove", "mine", "--key", "alice")[2]
    assert [run("voices", "remove", "mine", "--key", key)[0] for key in ("alice+v1", "alice", "alice")] == [0, 0, 1]
    assert not list(folder.parent.glob("**/*.voice"))


@pytest.mark.parametrize(
    "command", ["say Hi. -o a.wav", "batch jobs.csv -o out", "dub a.srt -o a.wav", "voices add a --description man"]
)
def test_every_command_obeys_the_variables_and_a_flag_wins(run, folder, fake, monkeypatch, command):
    (folder / "jobs.csv").write_text("text\nHi.", "utf-8")
    (folder / "a.srt").write_text("00:00:01,000 --> 00:00:02,000\nHi.", "utf-8")
    variables = {"VOXPOOL_INFERENCE_TIMESTEPS": "4", "VOXPOOL_FLOW": "fast", "VOXPOOL_LANGUAGE": "de"}
    peers = {"NANOVLLM_SERVERPOOL_MAX_NUM_SEQS": "7", "NANOVLLM_SERVERPOOL_INFERENCE_TIMESTEPS": "9"}
    for name, value in (variables | peers).items():
        monkeypatch.setenv(name, value)
    assert run(*command.split(), "--flow", "fastest")[0] == 0
    (config,) = fake.configs
    assert (config.inference_timesteps, config.language, config.max_num_seqs, config.flow) == (4, "de", 7, "fastest")
    monkeypatch.setenv("VOXPOOL_INFERENCE_TIMESTEPS", "many")
    assert run(*command.split())[2].startswith("Error: VOXPOOL_INFERENCE_TIMESTEPS: ")


def test_the_language_and_the_lexicon_of_the_variables_are_used(run, folder, monkeypatch):
    (folder / "words.csv").write_text("SQL,sequel\n", "utf-8")
    monkeypatch.setenv("VOXPOOL_LANGUAGE", "de")
    monkeypatch.setenv("VOXPOOL_LEXICON", "words.csv")
    assert run("say", "SQL 2", "--show-text") == (0, "sequel 2.\n", "")


def test_every_option_is_a_flag_a_column_and_an_argument(run):
    options = SpeechOptions.model_fields.keys()
    assert options <= Job.model_fields.keys() and options <= inspect.signature(AsyncVoxCPM.generate).parameters.keys()
    for command in ("say", "batch", "dub"):
        flags = set(re.findall(r"--([\w-]+)", run(command, "--help")[1].replace("-\n", "-")))
        without = {name for name in (*options, *EngineConfig.model_fields) if name.replace("_", "-") not in flags}
        named_otherwise = {"speakers", "lora_name", "lora_config"}
        assert without - named_otherwise <= {"priority", "timestamps", "max_queued_requests", "max_wait"}


def test_speaking_imports_neither_the_server_nor_torch():
    code = "import sys, voxpool.cli as c; [c._Commands()[name] for name in ('say', 'batch', 'dub', 'voices')]; "
    modules = subprocess.check_output([sys.executable, "-c", code + "print(*sys.modules)"], text=True).split()
    assert "voxpool.cli.say" in modules and not {"voxpool.server", "fastapi", "torch"} & set(modules)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_that_names_the_output(run, fake):
    code, _, messages = run("say", "Open the door.", "-o", "/dev/full", "--format", "wav")
    assert code == 1 and messages.splitlines()[-1] == "Error: Cannot write /dev/full: No space left on device."


@pytest.mark.thorough
@pytest.mark.model
def test_doctor_says_what_would_be_used_and_why(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, output, _ = run("doctor", "--devices", "auto")
    assert code == 0
    assert "Worker 0: cpu (CPU), float32, torch kernels. No GPU is used, because" in output
    assert "Model: demo (voxcpm2, 24000 Hz" in output
    code, _, messages = run("doctor", "--devices", "0")
    assert code == 1 and "--devices cpu" in messages
    monkeypatch.setenv("NANOVLLM_MODEL_PATH", "./none")
    assert "not a folder" in run("doctor")[2]
