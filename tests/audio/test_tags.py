import io
import json
import wave

import av
import numpy as np
import pytest
import soundfile
from tinytag import TinyTag

from tests.support.playback import play
from voxpool.audio.containers import mp4, wav
from voxpool.audio.files import AudioFileWriter
from voxpool.audio.tags import Chapter, Tags

TONE = np.sin(np.arange(24000, dtype=np.float32) / 10) / 4
TAGGED = ["mp3", "m4b", "m4a", "flac", "opus", "wav"]


def large_png():
    """It takes several of Ogg's pages."""
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 200, 200, "rgb24"
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(pixels))[0])


def whole(format, tags=None, audio=TONE):
    writer = AudioFileWriter(file := io.BytesIO(), format, 24000, tags=tags)
    writer.write(audio)
    writer.finish()
    return file.getvalue()


def read_tags(data):
    with av.open(io.BytesIO(data)) as file:
        return file.metadata | file.streams.audio[0].metadata


@pytest.mark.parametrize("format", TAGGED)
def test_every_file_says_that_it_is_synthetic_speech_and_from_which_model(format):
    tags = read_tags(whole(format, Tags(model="VoxCPM2")))
    assert "synthetic speech" in tags["comment"] and "VoxCPM2" in tags["comment"]
    label = json.loads(tags["AIGC"])
    assert (
        " ".join(label) == "Label ContentProducer ProduceID ReservedCode1 ContentPropagator PropagateID ReservedCode2"
    )
    assert (label["Label"], label["ContentProducer"]) == ("1", "voxpool")
    same, other = (json.loads(read_tags(whole(format, audio=audio))["AIGC"]) for audio in (TONE, TONE / 2))
    assert same["ProduceID"] == label["ProduceID"] != other["ProduceID"]


@pytest.mark.parametrize("format", TAGGED)
def test_two_readers_find_a_chapters_tags_and_its_audio_is_unchanged(format):
    title, cover = "第一章 =;#\\ 🎧", large_png()
    data = whole(format, Tags(f"{title}\n\0", "Zoë", "A Book", 3, 12, cover, "demo"))
    tags = read_tags(data)
    assert (tags["title"], tags["artist"], tags["album"], tags["track"][0]) == (title, "Zoë", "A Book", "3")
    other = TinyTag.get(f"a.{format}", io.BytesIO(data), image=True)
    assert (other.title, other.artist, other.album, other.comment) == (title, "Zoë", "A Book", tags["comment"])
    if format != "wav":
        assert (other.track, other.track_total, other.images.any.data) == (3, 12, cover)
        with av.open(io.BytesIO(data)) as file:
            assert bytes(next(file.demux(video=0))) == cover
    if not format.startswith("m4"):
        assert len(soundfile.read(io.BytesIO(data))[0]) == len(TONE)
    assert np.array_equal(play(data, format)[0], play(whole(format), format)[0])


@pytest.mark.parametrize("cover", [b"<svg/>", b"\xff\xd8 cut short"])
def test_a_cover_that_is_no_picture_is_left_out_with_a_warning(caplog, cover):
    with av.open(io.BytesIO(whole("m4a", Tags(cover=cover)))) as file:
        assert [stream.type for stream in file.streams] == ["audio"]
    assert "cover is left out" in caplog.text


def test_a_wav_keeps_its_plain_header_and_has_the_labels_own_chunk():
    data = whole("wav")
    with wave.open(io.BytesIO(data)) as file:
        assert file.readframes(1 << 20) == data[44 : 44 + 2 * len(TONE)]
    assert int.from_bytes(data[4:8], "little") == len(data) - 8
    assert json.loads(data[data.rindex(b"AIGC") + 8 :].rstrip(b"\0"))["Label"] == "1"


def test_a_wav_too_long_to_state_its_size_has_its_tags_before_its_samples(monkeypatch):
    expected = whole("wav")
    monkeypatch.setattr(wav, "_MAX_STATED_BYTES", 1000)
    monkeypatch.setattr(wav, "_MOVED_AT_ONCE", 7000)
    data = whole("wav")
    assert data.endswith(b"data\xff\xff\xff\xff" + expected[44 : 44 + 2 * len(TONE)])
    assert read_tags(data) == read_tags(expected)


def test_an_m4b_too_long_for_32_bits_has_the_same_audio_and_chapters(monkeypatch):
    def book():
        writer = AudioFileWriter(file := io.BytesIO(), "m4b", 24000)
        writer.write(np.tile(TONE, 12))
        writer.end_piece(is_last=True)
        writer.complete([Chapter(0, "One"), Chapter(7.5, "Two")])
        with av.open(io.BytesIO(file.getvalue())) as read:
            return file.getvalue(), (read.duration, read.chapters())

    small, expected = book()
    monkeypatch.setattr(mp4, "_MAX_32_BITS", 1000)
    large, found = book()
    assert b"co64" in large and b"co64" not in small
    assert found == expected and expected[0] == 12_000_000
    assert np.array_equal(play(large, "m4b")[0], play(small, "m4b")[0])
