"""What a further take changes, beyond its noise: first a shorter stretch of the clip, and then the text cut in two."""

from dataclasses import replace

import regex

from voxpool.messages.sequence import Conditioning
from voxpool.text.duration import estimate_seconds
from voxpool.text.segment import TextSegment

_FIRST_TAKE_WITH_SHORTER_CLIP = 2
_FIRST_TAKE_IN_TWO = 3
_SHORTEST_PART_SECONDS = 1.2

_CLOSING = r"[\p{Pe}\p{Pf}\"']*"
_SENTENCE_END = regex.compile(
    rf"(?<=\p{{Ll}}{{3}}|\p{{Lo}}\p{{M}}*)\p{{Sentence_Terminal}}+{_CLOSING}\s+|[。！？]+{_CLOSING}"
)
_CLAUSE_END = regex.compile(rf"\p{{Terminal_Punctuation}}(?<!\.){_CLOSING}\s+|[，、；：—]+{_CLOSING}")
_SPACE = regex.compile(r"\s+")
_UNCUT = regex.compile(r"\{[^{}]*\}|\[[^\[\]]*\]")  # A pronunciation or a sound tag.


def plan_retake(
    number: int, is_last: bool, segment: TextSegment, voice: Conditioning, shorter: Conditioning | None
) -> tuple[list[TextSegment], Conditioning]:
    """Return the parts and the voice of the take with this number, counted from 0.

    The second take only has other noise, which mends most faults. From the third on, the voice is `shorter` if there is
    one. From the fourth on, or in a third that is the last, a text that has a voice is also cut in two.
    """
    if number < _FIRST_TAKE_WITH_SHORTER_CLIP:
        return [segment], voice
    # With no voice, the model would choose another speaker for each part.
    is_cut = bool(voice) and (is_last or number >= _FIRST_TAKE_IN_TWO)
    return cut_in_two(segment) if is_cut else [segment], shorter or voice


def cut_in_two(segment: TextSegment) -> list[TextSegment]:
    """Cut a segment at the strongest break near its middle. One that is too short for that stays whole.

    Only `spoken` is cut, so the parts are of use to the model alone, and not for subtitles.
    """
    text = segment.spoken
    uncut = [found.span() for found in _UNCUT.finditer(text)]

    def shorter_part(place: int) -> float:
        return min(estimate_seconds(text[:place]), estimate_seconds(text[place:]))

    for pattern in (_SENTENCE_END, _CLAUSE_END, _SPACE):
        places = [found.end() for found in pattern.finditer(text)]
        places = [place for place in places if not any(start < place < end for start, end in uncut)]
        place = max(places, key=shorter_part, default=0)
        if shorter_part(place) >= _SHORTEST_PART_SECONDS:
            first = replace(segment, spoken=text[:place].rstrip(), continued=pattern is not _SENTENCE_END)
            return [first, replace(segment, spoken=text[place:])]
    return [segment]
