import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool.errors import InvalidRequestError, UnknownVoiceError
from voxpool.speech.voices import check_exists
from voxpool.speech.voices import store as store_module
from voxpool.speech.voices.store import Voice, VoiceStore

VOICE = Voice(b"some audio", "Hello.", None)

# For each line of input, a forked writer replaces the voice, and is killed after that many calls into the
# modules that work on files.
WRITERS = """
import itertools, os, pathlib, sys
from voxpool.speech.voices.store import Voice, VoiceStore
store = VoiceStore(pathlib.Path(sys.argv[1]))
def is_on_files(function):
    module = function.__module__ or type(function.__self__).__module__
    return module in ("posix", "nt", "fcntl", "io", "_io") and function.__name__ != "fspath"
def kill_in_turn(frame, event, function):
    if event == "c_return" and is_on_files(function) and not next(left):
        os.kill(os.getpid(), 9)
for line in sys.stdin:
    store.save("narrator", Voice(b"old" * 10_000, "old"))
    if not os.fork():
        left = itertools.count(int(line), -1)
        sys.setprofile(kill_in_turn)
        store.save("narrator", Voice(b"new" * 10_000, "new"))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_killing_a_writer_leaves_the_old_voice_or_the_new(tmp_path):
    store, seen, drafts = VoiceStore(tmp_path / "voices"), set(), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WRITERS, store.folder], **pipes) as writers:
        for calls in range(300):
            print(calls, file=writers.stdin, flush=True)
            status = int(writers.stdout.readline())
            voice = store.load("narrator")
            assert voice.audio == voice.transcript.encode() * 10_000
            assert store.names() == ["narrator"]
            if status != -9:
                break
            seen.add(voice.transcript)
            # Set aside, since each draft or lock in the folder adds calls to the next save.
            drafts += [draft.rename(tmp_path / draft.name) for draft in store.folder.glob(".voxpool-*")]
    assert (status, voice.transcript) == (0, "new")
    assert drafts and seen == {"old", "new"}, "some were killed half-way, and some after the voice was replaced"

    for draft in drafts:
        os.utime(draft.rename(store.folder / draft.name), (0, 0))
    store.save("narrator", VOICE)
    assert not list(store.folder.glob(".voxpool-*"))


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../a", "a/b", "a\\b", "/a", "C:a", ".a", "a.", "a\n", "a\0", "a" * 61, 7]
)
def test_a_name_is_never_a_path(tmp_path, name):
    store = VoiceStore(tmp_path / "voices")
    with pytest.raises(InvalidRequestError, match="cannot name a voice"):
        store.save(name, VOICE)
    with pytest.raises(UnknownVoiceError):
        store.remove(name)
    assert not list(tmp_path.iterdir())


def test_names_in_any_script_work_however_their_accents_are_typed(tmp_path):
    store = VoiceStore(tmp_path)
    for name in ("Jose\u0301 v1.2", "𠀀" * 60, "旁白"):
        store.save(name, VOICE)
    assert store.names() == ["José v1.2", "旁白", "𠀀" * 60]
    assert store.load("José v1.2") == VOICE


def test_the_first_of_two_racing_servers_wins_when_neither_replaces(tmp_path):
    for voice in (VOICE, Voice(b"second")):
        VoiceStore(tmp_path).save("alloy", voice, replace=False)
    assert VoiceStore(tmp_path).load("alloy") == VOICE


def test_a_newer_or_damaged_voice_is_named_and_hides_no_other(tmp_path):
    store = VoiceStore(tmp_path)
    store.save("good", VOICE)
    (tmp_path / "cut.voice").write_bytes((tmp_path / "good.voice").read_bytes()[:50])
    with zipfile.ZipFile(tmp_path / "newer.voice", "w") as archive:
        archive.writestr("voice.json", '{"version": 3, "transcript": ["another", "shape"]}')
    cut, good, newer = store.describe()
    assert "cut.voice cannot be read" in cut["error"]
    assert "version 3" in newer["error"]
    assert good == {"name": "good", "transcript": "Hello.", "description": None}
    store.remove("cut")
    assert store.names() == ["good", "newer"]


def test_damaged_cached_latents_are_not_used(tmp_path):
    store = VoiceStore(tmp_path)
    store.cache_latents(VOICE, "model", b"latents")
    assert store.cached_latents(VOICE, "model") == b"latents"
    (file,) = (tmp_path / ".latents").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert store.cached_latents(VOICE, "model") is None


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(max_size=5), st.builds(Voice, st.binary(), st.none() | st.text(), st.none() | st.text()))
def test_any_voice_comes_back_as_saved_or_its_name_is_refused(tmp_path_factory, name, voice):
    store = VoiceStore(tmp_path_factory.mktemp("voices"))
    try:
        store.save(name, voice)
    except InvalidRequestError:
        assert not list(store.folder.iterdir())
    else:
        assert [store.load(saved) for saved in store.names()] == [voice]


def test_any_damage_gives_the_same_voice_or_a_refusal(tmp_path):
    store = VoiceStore(tmp_path)
    with mock.patch("time.localtime", return_value=(2026, 1, 1, 0, 0, 0)):  # A ZIP file holds the time of its making.
        store.save("narrator", VOICE)
    whole = (tmp_path / "narrator.voice").read_bytes()

    @settings(max_examples=500, derandomize=True, deadline=None)
    @given(st.integers(0, len(whole)), st.integers(0, 4), st.binary(max_size=4))
    def check(start, length, damage):
        (tmp_path / "narrator.voice").write_bytes(whole[:start] + damage + whole[start + length :])
        try:
            assert store.load("narrator") == VOICE
        except InvalidRequestError as error:
            assert "narrator.voice" in str(error)

    check()


def test_finding_a_voice_or_missing_one_does_not_go_through_the_folder(tmp_path, monkeypatch):
    for index in range(3000):
        (tmp_path / f"voice{index}.voice").touch()
    looked_at, name_rule = [], store_module._NAME
    counting = SimpleNamespace(fullmatch=lambda name: looked_at.append(name) or name_rule.fullmatch(name))
    monkeypatch.setattr(store_module, "_NAME", counting)
    check_exists(VoiceStore(tmp_path), "voice7")
    with pytest.raises(UnknownVoiceError, match=r"Saved voices: (voice\d+, ){10}\.\.\."):
        check_exists(VoiceStore(tmp_path), "nobody")
    assert len(looked_at) < 20
