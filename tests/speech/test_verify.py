"""Listening to speech. Whisper-tiny is enough to hear the demo's gross faults."""

import os

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from tests.support.speaking import clip, core_of, speak, watch_sequences
from voxpool import ConfigError, VoxCPM
from voxpool.messages.hearing import Hearing
from voxpool.speech import segment_takes
from voxpool.speech.comparing import compare, describe_hearing
from voxpool.speech.languages import guess_language
from voxpool.text.blocks import NO_PAUSE
from voxpool.text.segment import TextSegment

TEXT = "My sister takes the early train to work every morning."


@pytest.mark.parametrize(
    ("written", "spoken", "heard"),
    [
        ("Dr. Lee paid $4.50.", "Doctor Lee paid four dollars fifty.", "dr lee paid $4.50"),
        ("Meet at 15:30, gate 12.", "Meet at fifteen thirty, gate twelve.", "Meet at 3.30 gate twelve."),
        ("Twenty-five percent of three hundred.", None, "25% of 300."),
        ("Ihr Code ist 4821, danke.", None, "Ihr Code ist viertausendachthunderteinundzwanzig, danke."),
        ("Ask the WHO.", "Ask the World Health Organization.", "Ask the WHO"),
        ("Siobhan knows SQL.", "Shivawn knows sequel.", "Chivonne knows SQL."),
        ("我们沿着那条长长的小路走到了河边。", None, "我們沿著那條長長的小路走到了和邊"),
        ("下午3点见。", "下午三点见。", "下午3点见"),
        ("Утро было ясным, ещё светлым.", None, "утро было ясным еще светлым"),
        ("Well [laughing] {HH AH0 L OW1} to you.", None, "Well, hello to you. [and 1.2 s of other sound]"),
        ("No.", None, "Know"),
    ],
)
def test_good_speech_raises_no_alarm_however_it_is_written_down(written, spoken, heard):
    assert compare(TextSegment(written, spoken or written, NO_PAUSE), heard).reason is None


@pytest.mark.parametrize(
    ("written", "heard"),
    [
        (TEXT, "My sister takes work every morning."),
        (TEXT, "My sister takes the early train the early train to work every morning."),
        (TEXT, "My sister takes the early train to work every"),
        (TEXT, f"{TEXT} [and 1.3 s of other sound]"),
        (TEXT, "Nobody knew why the dog kept barking at the old fence."),
        (TEXT, ""),
        ("The code is 4821, thank you.", "The code is 4831, thank you."),
        ("我们沿着那条长长的小路走到了河边。", "我们沿着走到了河边"),
    ],
)
def test_words_that_are_missing_extra_or_other_are_noticed(written, heard):
    assert compare(TextSegment(written, written, NO_PAUSE), heard).reason == "misheard"


@pytest.mark.parametrize(("last_seconds", "heard"), [(0.3, "Rest a few days."), (0.0, "Rest a few")])
def test_a_last_word_that_has_no_sound_was_not_heard(last_seconds, heard):
    pieces = [(" Rest", 0.3), (" a", 0.0), (" few", 0.2), (" day", last_seconds), ("s", 0.0), (".", 0.0)]
    assert describe_hearing(Hearing("Rest a few days.", pieces)) == heard


@pytest.mark.parametrize(
    "text",
    [
        "Was machst du in Berlin?",
        "Hij was in Parijs.",
        "Jeg kommer i morgen for at se dig.",
        "On a faim.",
        "Vado a casa in treno.",
        "A to ciekawe.",
    ],
)
def test_words_that_english_has_too_do_not_make_whisper_listen_for_english(text):
    assert guess_language(text) != "en"
    assert guess_language(TEXT) == "en"


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    settings = {"verify_model": "openai/whisper-tiny", "voices_dir": tmp_path_factory.mktemp("voices")}
    with VoxCPM.from_pretrained(devices=["cpu"], **settings) as model:
        yield model


@pytest.mark.model
def test_a_take_of_the_right_length_and_the_wrong_words_is_spoken_again(listening, monkeypatch, tokens):
    wrong = tokens("Nobody knew why the dog kept barking at the old fence.")
    streams = watch_sequences(monkeypatch, listening, lambda take: take if streams else replace(take, tokens=wrong))
    _, stream = speak(listening, TEXT, verify=True)
    assert (len(streams), stream.doubts) == (2, [])


@pytest.mark.model
@pytest.mark.thorough
def test_what_stays_wrong_is_named_with_what_was_heard_even_after_whisper_was_killed(listening, monkeypatch, tokens):
    speak(listening, "Open the door.", verify=True)
    pid = core_of(listening).recognizer._helper.pid
    assert pid != os.getpid()
    psutil.Process(pid).kill()
    wrong = tokens("My sister takes the early train to work.")
    watch_sequences(monkeypatch, listening, lambda take: replace(take, tokens=wrong))
    (doubt,) = speak(listening, TEXT, verify=True, max_retries=0)[1].doubts
    assert (doubt.text, doubt.reason) == (TEXT, "misheard")
    assert "train" in doubt.heard and "morning" not in doubt.heard


@pytest.mark.model
def test_sound_that_whisper_passes_over_is_still_noticed(listening, monkeypatch):
    def with_babble(streams, join=segment_takes._join):
        take = join(streams)
        take.chunks.extend(np.ascontiguousarray(chunk[::-1]) for chunk in take.chunks[22:4:-1])
        return take

    monkeypatch.setattr(segment_takes, "_join", with_babble)
    (doubt,) = speak(listening, TEXT, verify=True, max_retries=0)[1].doubts
    assert doubt.reason == "misheard"


@pytest.mark.model
def test_a_transcript_is_filled_in(listening):
    path, transcript = clip("woman")
    listening.add_voice("heard", path, transcribe=True)
    (saved,) = listening.list_voices()
    assert compare(TextSegment(transcript, transcript, NO_PAUSE), saved["transcript"]).reason is None


@pytest.mark.model
def test_a_batch_shrinks_until_it_fits_the_devices_memory():
    import torch

    from voxpool.worker.recognizer import Whisper

    def hear_batch(utterances):
        if len(utterances) > room:
            raise torch.OutOfMemoryError
        return utterances

    whisper = object.__new__(Whisper)
    whisper._largest_batch = None
    whisper._hear_batch = hear_batch
    room = 3
    assert whisper.hear(list(range(10))) == list(range(10))
    room = 0
    with pytest.raises(ConfigError, match="gpu_memory_utilization"):
        whisper.hear([0])


async def test_without_the_extra_the_error_gives_the_command(scripted, monkeypatch):
    async with scripted() as (model, backend):
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
        with pytest.raises(ConfigError, match=r"pip install 'voxpool\[check\]'"):
            await anext(model.generate(TEXT, verify=True))
        assert not backend.streams
