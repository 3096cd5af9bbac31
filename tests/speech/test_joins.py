import numpy as np
import pytest

from voxpool.speech.stages import Piece
from voxpool.speech.stages.join import JoinStage
from voxpool.text.blocks import Pause

RATE = 24000


def segment(before, after, level=0.5):
    sound = level * np.cos(2 * np.pi * 100 * np.arange(RATE // 2) / RATE)
    return np.pad(sound, (round(before * RATE), round(after * RATE))).astype(np.float32)


def join(first, seconds, second):
    stage = JoinStage(RATE, continues_prompt=False)
    pieces = [Piece(np.array_split(first, 9), []), Piece([], [], Pause(seconds)), Piece(np.array_split(second, 9), [])]
    for piece in pieces:
        stage.process(piece)
    return np.concatenate([chunk for piece in pieces for chunk in piece.chunks])


@pytest.mark.parametrize("level", [0.5, 0.002])
@pytest.mark.parametrize("seconds", [0.3, 2.0])
@pytest.mark.parametrize(("after", "before"), [(0.05, 0.05), (0.2, 0.4)])
def test_a_pause_has_its_length_whatever_silence_the_segments_bring(seconds, after, before, level):
    out = join(segment(0.1, after, level), seconds, segment(before, 0, level))
    gap = np.diff(np.flatnonzero(np.abs(out) > level / 50)).max() / RATE
    assert gap == pytest.approx(seconds, abs=0.002)
    assert len(out) / RATE == pytest.approx(0.1 + 0.5 + seconds + 0.5, abs=0.002)


def test_segments_that_end_and_start_at_full_level_join_without_a_click():
    sound = segment(0, 0)
    assert np.abs(np.diff(join(sound, 0.3, sound))).max() <= 1.2 * np.abs(np.diff(sound)).max()
