"""Where a retake cuts its text."""

import pytest

from voxpool.speech.remedies import cut_in_two
from voxpool.text.blocks import NO_PAUSE
from voxpool.text.segment import TextSegment


@pytest.mark.parametrize(
    "parts",
    [
        ("“我们明天再去，”", "他看着窗外对大家慢慢地说"),
        ("你真的要走吗？！", "他看着窗外对大家慢慢地说"),
        ("我们明天再去——", "他看着窗外对大家慢慢地说"),
    ],
)
def test_a_cut_leaves_marks_and_closing_quotes_with_their_clause(parts):
    for first, second in (parts, (parts[1] + parts[0], "我们明天再去")):
        text = first + second
        assert [part.spoken for part in cut_in_two(TextSegment(text, text, NO_PAUSE))] == [first, second]
