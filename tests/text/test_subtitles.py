import io

import av
import pytest

from voxpool.text.subtitles import Segment, format_subtitles

SEGMENTS = [Segment("Hello there.", 0, 1.25), Segment("Is <b> a\n\ntag --> or & not?", 3599.9996, 3725.5)]


def test_srt_numbers_its_cues_and_carries_into_hours():
    assert format_subtitles(SEGMENTS).replace("\u2060", "") == (
        "1\n00:00:00,000 --> 00:00:01,250\nHello there.\n\n"
        "2\n01:00:00,000 --> 01:02:05,500\nIs <b> a tag --> or & not?\n"
    )


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_a_player_shows_the_text_as_written_at_its_time(format):
    with av.open(io.BytesIO(format_subtitles(SEGMENTS, format).encode())) as container:
        cues = [
            (float(packet.pts * packet.time_base), packet.decode()[0].dialogue.decode().replace("\u2060", ""))
            for packet in container.demux()
            if packet.size
        ]
    assert cues == [(0, "Hello there."), (3600, "Is <b> a tag --> or & not?")]
