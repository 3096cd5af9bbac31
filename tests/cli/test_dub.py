"""`voxpool dub`."""

import json
import os
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from tests.support.films import write_film
from tests.support.listening import SENTENCES, word_error_rate
from tests.support.speaking import clip
from voxpool import InvalidRequestError, Segment, format_subtitles
from voxpool.pool.stream import PatchStream
from voxpool.projects.dubbing.cues import read_cues

DUB = ("dub", "film.srt", "-o", "dub.wav", "--seed", 1, "--report", "report.json")
CLEAN = "1\n00:00:01,000 --> 00:00:02,500\nThe café is shut.\n\n2\n00:01:04,250 --> 00:01:06,000\nIt was\n1984\n"
SHOWN = "0:00:01.0 The café is shut.\n0:01:04.2 It was 1984\n"
WEBVTT = (
    "WEBVTT - a title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE made by hand\nover two lines\n\nfirst\n"
    "00:01.000 --> 00:02.500 align:start position:10%\n<c.yellow>The caf&eacute;</c> is shut.\n\nNOTE again\n\n"
    "second cue\n01:04.250 --> 01:06.000\nIt was\n1984\n"
)
ASS = (
    "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
    "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
    "Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\\i1}The café{\\i0} is shut.\n"
    "Comment: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,Check this.\n"
    "Dialogue: 0,0:01:04.25,0:01:06.00,Default,,0,0,0,,It was\\N1984\n"
)


def write_cues(*cues):
    """Each cue is its start, its end and its text, which is written as it is."""
    blocks = format_subtitles([Segment("@", start, end) for start, end, _ in cues]).split("@")
    texts = [text for _, _, text in cues]
    Path("film.srt").write_text("".join(map(str.__add__, blocks, [*texts, ""])), "utf-8")


def reported():
    return json.loads(Path("report.json").read_text("utf-8"))["segments"]


def onset(samples, rate, near):
    """When the sound first passes a twentieth of its peak, from a moment before `near`."""
    first = max(0, round((near - 0.1) * rate))
    window = np.abs(samples[first : first + rate])
    return (first + np.argmax(window > window.max() / 20)) / rate


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "utf-16"),
        (CLEAN, "cp1252"),
        (CLEAN.replace("\n", "\n\n"), "utf-8"),
        (CLEAN.replace("\n\n", "\n"), "utf-8"),
        (CLEAN.replace("1\n00", "00").replace("2\n00", "00"), "utf-8"),
        ("\n\n".join(reversed(CLEAN.split("\n\n"))), "utf-8"),
        (CLEAN + "\n\ufeff" + CLEAN.split("\n\n")[0], "utf-8"),
        (CLEAN.replace(",", ".").replace(" --> ", "->").replace("00:0", "0:0").replace(".250", ".25"), "utf-8"),
        (CLEAN.replace("-->", "—>").replace("500\n", "500  X1:40 X2:600 Y1:20 Y2:50 \n"), "utf-8"),
        (CLEAN.replace("The café", '{\\an8}<font color="#ff0"><I>The café</I></font>') + "\x1a", "utf-8"),
        (f"My film\n\n{CLEAN}\n3\n\n", "utf-8"),
        (WEBVTT, "utf-8"),
        (ASS, "utf-8-sig"),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_subtitles_are_read_however_they_were_saved(run, text, encoding):
    Path("film.srt").write_bytes(text.encode(encoding))
    assert run("dub", "film.srt", "--show-text")[:2] == (0, SHOWN)


@pytest.mark.parametrize(
    "times",
    [
        "00:01:64,250 --> 00:01:66,000",
        "00:01:04,250 --> ",
        "00:01:04,250 00:01:06,000",
        "00:0l:04,250 --> 00:01:06,000",
        "00:01:04,250 --> 00:01:03,000",
        "-00:01:04,250 --> 00:01:06,000",
        "99:01:04,250 --> 99:01:06,000",
        "later",
    ],
)
def test_a_broken_time_is_an_error_with_its_line(run, times):
    Path("film.srt").write_text(CLEAN.replace("00:01:04,250 --> 00:01:06,000", times), "utf-8")
    code, _, messages = run(*DUB)
    assert code == 1 and "film.srt, line 6: " in messages and os.listdir() == ["film.srt"]


def test_a_first_cue_without_times_is_not_taken_for_a_title(run):
    Path("film.srt").write_text(CLEAN.replace("00:00:01,000 --> 00:00:02,500\n", ""), "utf-8")
    assert "film.srt, line 2: " in run(*DUB)[2]


@pytest.mark.parametrize(
    ("opening", "said"), [("We walked down to the river.", "forty"), ("Wir gingen zum Fluss hinunter.", "42")]
)
def test_a_short_cue_is_read_in_the_language_of_the_others(run, fake, opening, said):
    write_cues((0, 4, opening), (5, 7, "42."))
    assert run(*DUB, "--reference", clip("man")[0])[0] == 0
    assert any(text.strip().startswith(said) for text in fake.texts())


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        (["We walked down", "to the river.", "It rained."], ["We walked down to the river.", "It rained."]),
        (["I thought...", "...you knew.", "Ask Mr.", "Reed."], ["I thought you knew.", "Ask Mr. Reed."]),
        (["no stops here", "nor here"], ["no stops here", "nor here"]),
        (["我们沿着小路，", "走到了河边。"], ["我们沿着小路，走到了河边。"]),
        (["[door slams]", "♪ ♪", "(SIGHS) Go [both\nlaugh] on.", "(laughs) No."], ["Go on.", "No."]),
        (["(Do not drink it) Press <Enter> at 10:30."], ["(Do not drink it) Press <Enter> at 10:30."]),
        (["- Who is it?\n- Only me.", "-5 is cold."], ["Who is it?", "Only me.", "-5 is cold."]),
        (["Anna: Hello.", "Come in.", "JOHN: Thanks."], ["Anna: Hello.", "Anna: Come in.", "JOHN: Thanks."]),
        (["<v Anna>Hello.</v>\n<v.loud Mr Reed>Hi.", "Later."], ["Anna: Hello.", "Mr Reed: Hi.", "Later."]),
        (["[Anna] Hello.", "ANNA (V.O.):\nGo."], ["Anna: Hello.", "ANNA: Go."]),
        (["so<00:00:00.500><c> we</c>", "so we\nleft<00:00:02.500><c> early</c>"], ["so we", "left early"]),
        (["Go.", "Go.\nRun.", "Go.\nRun.\nHide.", "Run.\nHide.\nWait."], ["Go.", "Run.", "Hide.", "Wait."]),
        (["<u>We</u> left now.", "We <u>left</u> now.", "We left <u>now.</u>"], ["We left now."]),
        (["Go!", "Go!", "Go!"], ["Go!", "Go!", "Go!"]),
        (["<u>Let</u> go.", "Let go.", "Let <u>go.</u>", "Let go."] * 2, ["Let go.", "Let go."]),
        (["<u>Go</u> on.", "Go <u>on.</u>"] * 3 + ["<u>No.</u>"] * 2, ["Go on."] * 3 + ["No."] * 2),
        (["Let <00:01.000>go.", "Let <00:03.000>go.", "No.", "No."], ["Let go.", "Let go.", "No.", "No."]),
        (["Go.", "Go.\nNo.", "No.\nNo.", "No.\nNo.", "No.\nStop."], ["Go.", "No.", "No.", "No.", "Stop."]),
        (["天黑了", "我们走吧...", "还有3.5公里", "你去哪？"], ["天黑了", "我们走吧...", "还有3.5公里", "你去哪？"]),
        (["I was", "going to--", "Stop.", "It was—", "so late."], ["I was going to--", "Stop.", "It was— so late."]),
        (["\x1b[32mGo on.\x1b[0m"], ["Go on."]),
        (["-How long?\n-10 minutes."], ["How long?", "10 minutes."]),
        (["&lrm;-Who?\n\u202b-Me.", "&lrm;（笑）", "\u200eAnna: Go."], ["Who?", "Me.", "Anna: Go."]),
        (["JOHN: (sighs) Well.", "Anna: (laughs) No. (COUGHS) ¿Qué?"], ["JOHN: Well.", "Anna: No. ¿Qué?"]),
    ],
)
def test_cues_become_sentences_with_their_speakers(run, texts, said):
    write_cues(*((2 * index, 2 * index + 2, text) for index, text in enumerate(texts)))
    shown = run("dub", "film.srt", "--show-text", "--speaker", "anna=nova")[1]
    assert [line.partition(" ")[2] for line in shown.splitlines()] == said


def test_automatic_captions_in_srt_are_spoken_once_and_keep_a_line_that_is_said_twice(run):
    lines = ["so we", "left early", "no", "no", "by car"]
    cues = []
    for second, (above, line) in enumerate(zip(["", *lines], lines, strict=False)):
        cues += [(second, second + 0.99, f"{above}\n{line}".strip()), (second + 0.99, second + 1, line)]
    write_cues(*cues)
    assert [line.partition(" ")[2] for line in run("dub", "film.srt", "--show-text")[1].splitlines()] == lines


def test_each_sentence_starts_at_its_cue_in_its_speakers_voice(run, fake):
    write_cues((1, 2, "WARNING: Stay back."), (3.5, 5, "ANNA: We walked down"), (5, 9, "to the river."))
    assert run(*DUB, "--speaker", "Anna=nova", "--subtitles", "said.vtt")[0] == 0
    samples, rate = soundfile.read("dub.wav")
    assert len(samples) == 9 * rate and not samples[:rate].any()
    assert [onset(samples, rate, due) for due in (1, 3.5)] == pytest.approx([1, 3.5], abs=0.05)
    spoken = {text.strip(): request.reference for text, request in zip(fake.texts(), fake.requests, strict=True)}
    assert spoken["warning: stay back."] != spoken["we walked down to the river."]
    assert "00:00:03.5" in Path("said.vtt").read_text("utf-8")


def test_speech_that_opens_softly_is_clearly_heard_at_its_cue(run, fake, monkeypatch):
    deliver = PatchStream.deliver

    def deliver_softly_at_first(stream, patch, samples, outcome):
        if not stream.num_patches:
            samples[: round(0.07 * fake.model.sample_rate)] *= 0.04
        deliver(stream, patch, samples, outcome)

    monkeypatch.setattr(PatchStream, "deliver", deliver_softly_at_first)
    write_cues((1, 3, "Here we are."))
    assert run(*DUB, "--reference", clip("man")[0])[0] == 0
    samples, rate = soundfile.read("dub.wav")
    assert 0.95 < np.flatnonzero(samples)[0] / rate < 1 < onset(samples, rate, 1) < 1.05


def test_long_speech_takes_the_gap_then_a_faster_pace_and_then_runs_late(run, fake):
    def dub(room, *flags):
        write_cues((0, 1, SENTENCES[0]), (room, room + 1, "Go on."), (20, 21, "Stop."))
        code, _, messages = run(*DUB, *flags)
        first, second, third = reported()
        assert third["start"] == 20 and third["doubt"] is second["doubt"] is None
        return code, first["end"], second["start"] - room, first["doubt"], messages

    usual = dub(10)[1]
    assert usual > 2 and dub(usual + 0.1)[:4] == pytest.approx((0, usual, 0, None), abs=0.002)
    assert dub(usual / 1.1)[:4] == pytest.approx((0, usual / 1.1 - 0.05, 0, None), abs=0.002)
    code, end, late, doubt, messages = dub(usual / 1.5)
    assert (code, doubt) == (3, "late") and end == pytest.approx(usual / 1.2, abs=0.002) and late > 0.3
    assert f"In doubt at 0:00:00.0 in dub.wav: {SENTENCES[0]!r}" in messages
    assert dub(usual / 1.5, "--max-speed", 1.6)[0] == 0


def test_a_shorter_take_comes_before_a_faster_pace(run, fake, monkeypatch):
    write_cues((0, 1, SENTENCES[0]))
    run(*DUB)
    usual = reported()[0]["end"]
    write_cues((0, 1, SENTENCES[0]), (0.97 * usual, 9, "Go."))
    paces = iter([1.0, 0.85])
    hum = fake._hum

    def hum_at_the_next_pace(stream):
        fake.pace = next(paces) if len(stream.request.tokens) > 10 else 1.0
        hum(stream)

    monkeypatch.setattr(fake, "_hum", hum_at_the_next_pace)
    assert run(*DUB)[0] == 0 and reported()[0]["end"] == pytest.approx(0.85 * usual, abs=0.1)


def test_cues_that_overlap_lose_no_word(run, fake):
    write_cues((1, 4, "Who is there?"), (1, 4, "Only me."), (3.5, 6, "Come in."))
    assert run(*DUB)[0] == 0
    first, second, third = reported()
    assert first["start"] == 1 and first["end"] < second["start"] < second["end"] < third["start"] == 3.5


def test_a_work_folder_resumes_a_dub_and_retakes_one_sentence(run, fake):
    write_cues((0, 2, "Open the door."), (3, 5, "Come and see."))
    assert "2 spoken" in run(*DUB, "--work-dir", "parts", "--voice", "onyx", "--max-speed", 1.5)[2]
    before, rate = soundfile.read("dub.wav")
    messages = run(*DUB, "--work-dir", "parts", "--retake", "come and")[2]
    assert "1 spoken, 1 from" in messages and "--voice onyx" in messages and "--max-speed 1.5" in messages
    differing = np.flatnonzero(soundfile.read("dub.wav")[0] != before)
    assert differing[0] >= 3 * rate


def test_a_film_gets_the_new_sound_and_keeps_its_picture(run, fake):
    def picture(path):
        with av.open(path) as film:
            return [bytes(packet) for packet in film.demux(video=0)]

    write_film("film.mp4")
    write_cues((1, 2.5, "Open the door."))
    assert "would lose its own sound" in run("dub", "film.srt", "--video", "film.mp4", "-o", "film.mp4")[2]
    assert run("dub", "film.srt", "--video", "film.mp4", "-o", "dubbed.mp4")[0] == 0
    assert picture("dubbed.mp4") == picture("film.mp4") and sorted(os.listdir()) == [
        "dubbed.mp4",
        "film.mp4",
        "film.srt",
    ]
    with av.open("dubbed.mp4") as film:
        frames = list(film.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert frames[0].time + onset(samples, frames[0].rate, 0.5) == pytest.approx(1, abs=0.05)


def test_memory_does_not_grow_with_the_films_length(run, fake):
    def peak(num_cues):
        write_cues(*((10 * index, 10 * index + 3, "Open the door and come in.") for index in range(num_cues)))
        tracemalloc.start()
        try:
            assert run("dub", "film.srt", "-o", os.devnull, "--format", "pcm")[0] == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(200) < peak(25) + 4e6  # The further speech alone would be 30 MB.


@pytest.mark.model
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "num_cues", [pytest.param(24, marks=pytest.mark.thorough), pytest.param(100, marks=pytest.mark.slow)]
)
def test_the_demos_cues_are_understood_and_start_on_time(run, num_cues):
    sentences = SENTENCES[: num_cues // 2]
    cues = []
    for index, sentence in enumerate(sentences):
        words, start = sentence.split(), 0.5 + 7.013 * index
        half = len(words) // 2
        cues += [(start, start + 2, " ".join(words[:half])), (start + 2.1, start + 4, " ".join(words[half:]))]
    write_cues(*cues)
    assert run(*DUB)[0] == 0
    samples, rate = soundfile.read("dub.wav", dtype="float32")
    starts = [start for start, _, _ in cues[::2]]
    lags = [onset(samples, rate, start) - start for start in starts]
    clips = [samples[round((start - 0.2) * rate) :][: 7 * rate] for start in starts]
    errors = word_error_rate(sentences, clips, rate)
    print(f"Word errors {errors:.1%}; speech starts {1000 * min(lags):.0f} to {1000 * max(lags):.0f} ms after its cue")
    assert errors < 0.05 and max(map(abs, lags)) < 0.05


@pytest.mark.parametrize("end", ["0:00:00.50", "90:00:02.50"])
def test_a_substation_cue_with_an_impossible_end_is_refused(tmp_path, end):
    path = tmp_path / "film.ass"
    path.write_text(ASS.replace("0:00:02.50", end), "utf-8")
    with pytest.raises(InvalidRequestError, match=r"The café is shut.* ends before it starts, or past 24 hours"):
        read_cues(path)
