import pytest

from tests.support.listening import speaker
from tests.support.speaking import DEMO_RATE, by_segment, clip, speak, watch_sequences
from voxpool import InvalidRequestError

SPEAKERS = {"HOST": "nova", "Dr. Lee": "onyx"}
SCRIPT = "HOST: Open the door.\n**Dr. Lee:** The rain has gone.\n\nCome and see.\nhost：We are home."


def heard(audio, stream):
    return [
        (one.text, speaker(part, DEMO_RATE))
        for one, part in zip(stream.segments, by_segment(audio, stream), strict=True)
    ]


@pytest.mark.thorough
def test_each_line_has_its_speakers_pitch_and_the_lines_run_together(engine, monkeypatch):
    speak(engine, "HOST: Hi.", speakers=SPEAKERS)  # The voices are made on their first use.
    unfinished = []
    streams = watch_sequences(
        monkeypatch, engine, lambda request: unfinished.append(sum(not one.finish_reason for one in streams)) or request
    )
    lines = [
        ("Open the door.", "woman"),
        ("The rain has gone.", "man"),
        ("Come and see.", "man"),
        ("We are home.", "woman"),
    ]
    assert heard(*speak(engine, SCRIPT, speakers=SPEAKERS, buffered=True)) == lines
    assert max(unfinished) >= 2


def test_a_voice_tag_names_a_speaker_or_a_voice_and_the_narrator_stays_the_same(engine, monkeypatch):
    engine.add_voice("tagged", clip("man")[0])
    speak(engine, "HOST: Hi.", speakers=SPEAKERS)
    streams = watch_sequences(monkeypatch, engine)
    pieces = [
        '<voice name="tag',
        'ged">Open the door.</voice> Come and see. <voice name="host">We are home.</voice> Good.',
    ]
    first, _, third, _ = heard(*speak(engine, iter(pieces), speakers=SPEAKERS, max_retries=0))
    engine.remove_voice("tagged")
    assert (first, third) == (("Open the door.", "man"), ("We are home.", "woman"))
    assert (streams[1].request.reference, streams[3].request.reference) == (b"", streams[1].latents)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ('Hello there. <voice name="Jenny">Hi.</voice>', {}, "The speaker 'Jenny' has no voice"),
        ("A: Hi.", {"speakers": {"A": "nobody"}}, "The speaker 'A' has no voice"),
        ("A: Hi.", {"speakers": {"A:": "nova"}}, "without its colon"),
        ("A: Hi.", {"speakers": {"A": "nova", "a": "onyx"}}, "the same label"),
        ("A: Hi.", {"speakers": ["nova"]}, "speakers: Input should be a valid dictionary"),
        ("A: Hi.", {"speakers": {"A": "nova"}, "split": False}, "need split"),
    ],
)
def test_a_bad_cast_is_refused_before_any_speech(engine, text, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        next(engine.generate(text, **options))
