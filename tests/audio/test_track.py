import asyncio
import hashlib
import io
import os
import struct
import subprocess
import sys
import threading
import tracemalloc

import av
import numpy as np
import psutil
import pytest
import soundfile
import soxr
from tinytag import TinyTag

from tests.support.listening import SPEECH
from tests.support.playback import loudness, play
from tests.support.processes import children_running
from voxpool.audio import encoder_pool, parallel
from voxpool.audio.acx import RoomTone
from voxpool.audio.files import AudioFileWriter
from voxpool.audio.track import Track, TrackOptions
from voxpool.errors import InvalidRequestError
from voxpool.system.files import WriteError

MAN, RATE = soundfile.read(SPEECH / "man.wav", dtype="float32")
PAUSE = np.zeros(round(0.6 * RATE), np.float32)
posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's pipes and limits")


async def record(path, parts, tags=None, rate=RATE, **options):
    """A string among the parts starts a chapter."""
    with Track(path, TrackOptions(path.suffix[1:], **options), rate, tags) as track:
        for part in parts:
            if isinstance(part, str):
                track.start_chapter(part)
            else:
                await track.write([part])
        await track.finish()
    return track


def write(*arguments, **options):
    return asyncio.run(record(*arguments, **options))


def encoders():
    return children_running("voxpool.audio.encoder_process")


@pytest.fixture
def short_pieces(monkeypatch):
    """Returns the pieces that are encoded apart."""
    pieces, submit = [], encoder_pool.EncoderPool.submit
    monkeypatch.setattr(parallel, "_MIN_PIECE_SECONDS", 1)
    monkeypatch.setattr(
        encoder_pool.EncoderPool, "submit", lambda pool, piece: pieces.append(piece) or submit(pool, piece)
    )
    return pieces


def serial(parts, format, sample_rate=None):
    writer = AudioFileWriter(file := io.BytesIO(), format, RATE, sample_rate)
    writer.write(np.concatenate(parts))
    writer.finish()
    return file.getvalue()


def levels(audio, frame):
    return np.sqrt(np.square(audio[: len(audio) // frame * frame]).reshape(-1, frame).mean(axis=1))


@pytest.mark.parametrize(
    ("format", "rate"),
    [("m4b", 48000), ("m4b", 22050), ("aac", 24000), ("mp3", 44100), ("mp3", 16000), ("opus", 48000), ("opus", 16000)],
)
def test_a_file_made_in_pieces_sounds_as_one_made_whole_and_has_no_click(tmp_path, short_pieces, format, rate):
    parts = [MAN[: 2 * RATE], PAUSE, MAN[RATE : 3 * RATE], PAUSE, MAN[2 * RATE : 4 * RATE], PAUSE, MAN[:RATE]]
    write(path := tmp_path / f"a.{format}", parts, sample_rate=rate)
    heard, heard_rate = play(path.read_bytes(), format)
    expected, _ = play(serial(parts, format, rate), format)
    assert len(short_pieces) >= 4
    assert len(heard) == len(expected)

    # In every 50 ms, it is about as near the source as the serial file is. A shift of a sample or a click would not be.
    source = soxr.resample(np.concatenate(parts), RATE, heard_rate)
    delay = 1024 if format == "aac" else 0
    ours, theirs = (
        levels(audio[delay : delay + len(source)] - source, heard_rate // 20) for audio in (heard, expected)
    )
    assert np.linalg.norm(ours) < 1.25 * np.linalg.norm(theirs) < 0.5 * np.linalg.norm(levels(source, heard_rate // 20))
    joins = np.cumsum([piece.pcm.nbytes // 2 for piece in short_pieces[:-1]]) * heard_rate // rate + delay
    for join in joins:
        assert np.abs(heard[join - heard_rate // 25 : join + heard_rate // 100]).max() < 1e-3

    if format in ("mp3", "opus"):
        by_libsndfile, its_rate = soundfile.read(path, dtype="float32")
        assert len(by_libsndfile) == pytest.approx(len(source) * its_rate / heard_rate, abs=1)
        assert by_libsndfile.std() == pytest.approx(heard.std(), rel=0.02)
    if format == "m4b":
        assert TinyTag.get(path).duration == pytest.approx(len(source) / rate, abs=1 / rate)
        with av.open(path) as file:
            assert file.streams.audio[0].duration == len(source)


@pytest.mark.parametrize("rate", [48000, 11025])
def test_flac_made_in_pieces_is_the_same_file_and_can_be_sought_in(tmp_path, short_pieces, rate):
    parts = [MAN] * 4 if rate == 48000 else [MAN]  # more than 128 frames, whose numbers take two bytes
    write(path := tmp_path / "a.flac", parts, sample_rate=rate)
    assert len(short_pieces) > 4
    assert path.read_bytes() == serial(parts, "flac", rate)
    samples, _ = soundfile.read(path, dtype="int16")  # libFLAC checks each frame's CRCs
    assert hashlib.md5(samples).digest() == path.read_bytes()[26:42]
    assert np.array_equal(soundfile.read(path, dtype="int16", start=-5000)[0], samples[-5000:])


def test_audio_without_a_pause_is_not_cut_nor_held(tmp_path, short_pieces, monkeypatch):
    monkeypatch.setattr(parallel, "_MAX_HELD_SECONDS", 5)
    noise = np.random.default_rng(0).normal(0, 0.01, 11 * RATE).astype(np.float32)
    write(tmp_path / "a.mp3", [noise, noise])
    assert not short_pieces
    assert (tmp_path / "a.mp3").read_bytes() == serial([noise, noise], "mp3")

    write(tmp_path / "a.mp3", parts := [MAN[:RATE], PAUSE, noise, noise[:RATE], PAUSE, MAN[:RATE]])
    assert len(short_pieces) == 2
    assert len(play((tmp_path / "a.mp3").read_bytes(), "mp3")[0]) == sum(map(len, parts))


def test_a_long_piece_is_cut_in_room_tone_and_the_join_is_no_louder_than_that(tmp_path, short_pieces, monkeypatch):
    monkeypatch.setattr(parallel, "_LONG_PIECE_SECONDS", 4)
    audio = RoomTone().add(np.concatenate([MAN[: 2 * RATE], PAUSE] * 3))
    write(tmp_path / "a.m4b", [audio])
    first, _ = short_pieces
    join = first.pcm.nbytes // 2
    assert join > 4 * RATE
    around = play((tmp_path / "a.m4b").read_bytes(), "m4b")[0][join - 2048 : join + 1024]
    assert np.abs(around).max() < 2 * np.abs(audio[join - 2048 : join + 1024]).max() < 0.004


def test_processes_write_the_same_file_as_threads_and_end_with_the_track(tmp_path, short_pieces, monkeypatch):
    parts = [MAN[: 2 * RATE], PAUSE] * 3
    write(tmp_path / "threads.m4b", parts)
    monkeypatch.setattr(encoder_pool, "_SECONDS_IN_THREADS", 0)

    async def in_processes():
        with encoder_pool.shared_pool():
            await record(tmp_path / "processes.m4b", np.array_split(np.concatenate(parts), 77))
            started = encoders()
            assert len(started) == 1  # Four pieces are too few for a second one.
        return started

    assert not psutil.wait_procs(asyncio.run(in_processes()), timeout=30)[1]
    assert (tmp_path / "processes.m4b").read_bytes() == (tmp_path / "threads.m4b").read_bytes()


def test_all_tracks_together_hold_only_a_few_more_pieces_than_there_are_encoders(tmp_path, short_pieces, monkeypatch):
    monkeypatch.setattr(encoder_pool, "_SECONDS_IN_THREADS", 0)
    monkeypatch.setattr(encoder_pool, "count_cores", lambda: 2)
    answers, unanswered, ask = [], [], encoder_pool.Helper.ask

    def ask_and_count(helper, piece):
        answers.append(ask(helper, piece))
        unanswered.append(sum(not answer.done() for answer in answers))
        return answers[-1]

    async def record_three():
        audio = np.concatenate([MAN[:RATE], PAUSE] * 10)
        with encoder_pool.shared_pool():
            await asyncio.gather(*(record(tmp_path / f"{n}.m4b", [audio]) for n in range(3)))
            assert len(encoders()) == 2

    monkeypatch.setattr(encoder_pool.Helper, "ask", ask_and_count)
    asyncio.run(record_three())
    assert len(answers) >= 30
    assert max(unanswered) == 2 + encoder_pool._SPARE_PIECES
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1


def record_and_kill_encoders(path, most):
    async def record_and_kill():
        writing = asyncio.create_task(record(path, [MAN]))
        killed = set()
        while len(killed) < most and not writing.done():
            for encoder in encoders() - killed:
                encoder.kill()
                killed.add(encoder)
            await asyncio.sleep(0.001)
        await writing
        assert killed

    asyncio.run(record_and_kill())


def test_a_killed_encoder_is_replaced_and_one_that_keeps_dying_is_an_error_that_keeps_the_file(tmp_path, monkeypatch):
    undisturbed = tmp_path / "undisturbed.m4b"
    asyncio.run(record(undisturbed, [MAN]))
    monkeypatch.setattr(encoder_pool, "_SECONDS_IN_THREADS", 0)
    record_and_kill_encoders(tmp_path / "a.m4b", most=1)
    with pytest.raises(WriteError, match=r"a\.m4b: An encoder failed, because its process ended"):
        record_and_kill_encoders(tmp_path / "a.m4b", most=100)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [undisturbed.read_bytes()] * 2


@posix_only
@pytest.mark.parametrize(("name", "lufs"), [("a.wav", None), ("a.flac", None), ("a.m4b", -19)])
def test_a_disk_with_no_room_is_an_error_that_names_the_path(tmp_path, name, lufs):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"Cannot write .*{name}: File too large"):
            write(tmp_path / name, [MAN] * 6, loudness=lufs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


@posix_only
def test_a_pipe_whose_reader_waits_holds_up_no_other_track(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.wav")

    async def both():
        piping = asyncio.create_task(record(pipe, [MAN, MAN]))
        await record(tmp_path / "before.wav", [MAN])  # while the pipe has no reader
        with await asyncio.to_thread(pipe.open, "rb") as reader:
            await record(tmp_path / "meanwhile.wav", [MAN])  # while it is full
            assert not piping.done()
            data = await asyncio.to_thread(reader.read)
        await piping
        return data

    assert len(play(asyncio.run(both()), "wav")[0]) == 2 * len(MAN)
    for thread in threading.enumerate():
        if thread.name == "voxpool-pipe":
            thread.join(30)
            assert not thread.is_alive()


def test_a_program_can_end_while_its_standard_output_is_not_read():
    program = """
import asyncio, pathlib, numpy
from voxpool.audio.track import Track, TrackOptions
async def main():
    with Track(pathlib.Path("-"), TrackOptions("wav"), 48000) as track:
        await asyncio.wait([asyncio.create_task(track.write([numpy.zeros(1 << 20, "f")]))], timeout=0.3)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 0


@pytest.mark.parametrize(("name", "lufs", "scale"), [("a.m4b", -19, 0.05), ("a.mp3", -14, 1), ("a.wav", -30, 1)])
def test_loudness_is_met_without_clipping_or_a_change_of_length(tmp_path, name, lufs, scale):
    write(tmp_path / name, [scale * MAN, np.zeros(RATE, np.float32), MAN[:0], scale * MAN / 2], loudness=lufs)
    audio, rate = play((tmp_path / name).read_bytes(), name[2:])
    assert loudness(audio, rate) == pytest.approx(lufs, abs=0.5)
    assert np.abs(audio).max() < 0.95
    assert len(audio) == pytest.approx(2 * len(MAN) + RATE, abs=1024 * name.endswith("m4b"))
    assert os.listdir(tmp_path) == [name]


def test_each_chapter_is_levelled_by_itself_and_marked_at_its_first_sample(tmp_path):
    sentence = MAN[np.abs(MAN > 0.05).argmax() :]
    parts = ["Quiet", sentence / 20, PAUSE, sentence / 20, PAUSE, "Loud", sentence, PAUSE, "Between", sentence / 4]
    write(tmp_path / "a.m4b", parts, loudness=-19)
    audio, rate = play((tmp_path / "a.m4b").read_bytes(), "m4b")
    with av.open(tmp_path / "a.m4b") as file:
        marks = {one["metadata"]["title"]: round(one["start"] * one["time_base"] * rate) for one in file.chapters()}
    step = len(sentence) + len(PAUSE)
    assert marks == pytest.approx({"Quiet": 0, "Loud": 2 * step, "Between": 3 * step}, abs=rate / 1000)
    for chapter in np.split(audio, [marks["Loud"], marks["Between"]]):
        assert loudness(chapter, rate) == pytest.approx(-19, abs=0.5)
        assert np.abs(chapter[: rate // 100]).max() > 0.02


def test_a_chapter_is_encoded_while_the_next_is_spoken(tmp_path, short_pieces):
    async def speak():
        with Track(tmp_path / "a.mp3", TrackOptions("mp3", loudness=-19), RATE) as track:
            await track.write([MAN, PAUSE, MAN, PAUSE])
            track.start_chapter("Two")
            await track.write([MAN] * 3)
            while not short_pieces:
                await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(speak(), 60))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("samples", [np.zeros(RATE, np.float32), MAN[RATE : RATE + 100] / 4], ids=["silent", "brief"])
def test_what_has_no_loudness_is_left_as_it_is(tmp_path, samples):
    write(tmp_path / "a.wav", [samples], loudness=-19)
    assert soundfile.read(tmp_path / "a.wav")[0] == pytest.approx(samples, abs=1e-4)


def test_a_long_track_holds_no_more_than_a_few_blocks(tmp_path):
    write(tmp_path / "a.wav", [MAN], loudness=-19)
    tracemalloc.start()
    write(tmp_path / "a.wav", [MAN] * 400, loudness=-19)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * MAN.nbytes / 4


def test_a_long_books_index_is_in_memory_once_while_it_is_written(tmp_path):
    with (tmp_path / "a.m4b").open("wb") as file:
        writer = AudioFileWriter(file, "m4b", RATE)
        for _ in range(100):
            writer.convert(np.zeros(1000 * 1024, np.float32))
            writer.add_packets([b"x"] * 1000)
        tracemalloc.start()
        writer.complete()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    index_bytes = 4 * 100 * 1000
    assert peak < 1.5 * index_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_an_encoder_needs_no_more_memory_for_a_long_piece():
    program = """
import pathlib, re, numpy
from voxpool.audio.packets import CodecSettings, Piece, encode_piece
pcm = numpy.ones(60 * 48000, numpy.int16)
for seconds in (10, 60):
    encode_piece(Piece(CodecSettings("aac", 48000, 80, 5), pcm[: seconds * 48000].data, True))
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    short_kib, long_kib = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert long_kib - short_kib < 5 << 10  # The long piece's own samples take 5.5 MiB.


@pytest.mark.parametrize("count", [255, 260])
def test_no_reader_of_an_m4b_sees_a_list_of_chapters_that_is_cut_short(tmp_path, count):
    marks = [(index / 100, f"第{index}章 =;#\\") for index in range(count)]
    write(tmp_path / "a.m4b", [part for _, title in marks for part in (title, MAN[: RATE // 100])])
    with av.open(tmp_path / "a.m4b") as file:
        assert [(float(one["start"] * one["time_base"]), one["metadata"]["title"]) for one in file.chapters()] == marks
    _, has_nero_list, rest = (tmp_path / "a.m4b").read_bytes().rpartition(b"chpl")
    assert bool(has_nero_list) == (count == 255)
    if has_nero_list:
        assert struct.unpack_from(">8xBQ", rest) == (255, 0)
        assert rest.endswith(struct.pack(">QB", 25_400_000, 14) + marks[-1][1].encode())


@pytest.mark.parametrize(
    "parts", [[MAN / 30, PAUSE, MAN / 30, PAUSE, PAUSE], [MAN[: 2 * RATE]]], ids=["a quiet chapter", "a title"]
)
def test_the_acx_preset_meets_its_figures_and_reports_those_of_the_decoded_file(tmp_path, parts):
    figures = write(path := tmp_path / "a.mp3", parts, preset="acx").acx
    audio, rate = play(path.read_bytes(), "mp3")
    with av.open(path) as file:
        assert (rate, {packet.size for packet in file.demux() if packet.size}) == (44100, {626, 627})  # 192 kbps
    rms, peak = 20 * np.log10([np.sqrt(np.square(audio).mean()), np.abs(audio).max()])
    assert -23 < rms < -18 and peak < -3
    frames = 20 * np.log10(levels(audio, rate // 20))
    assert frames.min() > -90, "no digital silence"
    assert max(frames[:20].max(), frames[-20:].max()) < -60
    assert (figures.rms_db, figures.peak_db) == pytest.approx((rms, peak), abs=0.1)
    assert not figures.problems
    assert f"RMS {figures.rms_db:.1f} dB" in str(figures)


@posix_only
def test_the_acx_preset_measures_a_file_whose_name_is_not_utf_8(tmp_path):
    assert write(tmp_path / os.fsdecode(b"caf\xe9.mp3"), [MAN[:RATE]], preset="acx").acx


def test_the_acx_preset_names_the_figures_that_a_file_misses(tmp_path, caplog):
    hiss = np.random.default_rng(0).normal(0, 0.003, len(MAN)).astype(np.float32)
    problems = write(tmp_path / "a.mp3", [MAN + hiss] * 15 + [PAUSE] * 10, preset="acx").acx.problems
    assert [problem.split(" must")[0] for problem in problems] == ["The noise floor", "The room tone at the end"]
    assert "a.mp3 misses one of ACX's figures. The noise floor" in caplog.text


@pytest.mark.parametrize(("name", "kbps", "rate"), [("a.mp3", 64, 24000), ("a.mp3", 320, 32000), ("a.m4b", 32, 24000)])
def test_a_bit_rate_is_met_at_the_nearest_sample_rate_that_has_it(tmp_path, name, kbps, rate):
    write(tmp_path / name, [soxr.resample(MAN, RATE, 24000)], rate=24000, bitrate_kbps=kbps)
    with av.open(tmp_path / name) as file:
        assert file.streams.audio[0].rate == rate
        assert file.streams.audio[0].bit_rate / 1000 == pytest.approx(kbps, rel=0.15)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "wav", "bitrate_kbps": 64}, "no bit rate"),
        ({"format": "mp3", "bitrate_kbps": 100}, "96, 112"),
        ({"format": "mp3", "bitrate_kbps": 192, "sample_rate": 24000}, "144, 160 kbps"),
        ({"format": "m4b", "bitrate_kbps": 0}, "from 8 to 288"),
        ({"format": "m4b", "preset": "acx"}, "writes MP3"),
        ({"format": "mp3", "preset": "acx", "loudness": -19}, "loudness"),
        ({"format": "mp3", "preset": "acx", "sample_rate": 48000}, "44100"),
        ({"format": "mp3", "preset": "acx", "bitrate_kbps": 128}, "192"),
        ({"format": "mp3", "preset": "audible"}, "only one is acx"),
    ],
)
def test_options_that_cannot_be_met_are_refused_with_the_choices(options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        TrackOptions(**options)


async def test_a_finished_file_is_not_replaced_by_a_second_finish(tmp_path):
    with Track(tmp_path / "a.wav", TrackOptions("wav"), RATE) as track:
        await track.write([MAN])
        await track.finish()
        with pytest.raises(ValueError, match="closed"):
            await track.finish()
    assert soundfile.info(tmp_path / "a.wav").frames == len(MAN)
