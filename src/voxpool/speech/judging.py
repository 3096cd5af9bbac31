"""Judging a take by its length, against its text and its voice's own pace. This costs next to nothing."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from voxpool.speech.events import DoubtReason
from voxpool.text.duration import speaking_time


@dataclass(frozen=True)
class _Bounds:
    """A take is in doubt outside these multiples of its expected length."""

    shortest: float
    longest: float
    slack_below: float = 0.0  # A short text varies more, so these seconds are allowed below `shortest`.


# People's paces differ by about half either way. Once a voice's own pace is known, less is allowed.
_ANY_VOICE = _Bounds(0.6, 1.85)
_KNOWN_VOICE = _Bounds(0.7, 1.45, slack_below=0.35)
_INSTRUCTED = _Bounds(0.4, 2.4)  # Instructions may ask for any pace.
_SLACK_ABOVE = 1.0  # The seconds of silence that the model may leave around a text.

_SHORTEST_JUDGED_SECONDS = 1.7  # A shorter text is never too short: it may be said in a moment.
_IMPOSSIBLE_SHARE = 1 / 3  # Nobody says a text in this share of its usual time.
_SHORTEST_TIMED_SECONDS = 2.0  # A shorter text says little about a voice's pace.
_FEWEST_PACES = 3  # With fewer, one bad take could pass for the voice's pace.
# A clip whose pace is outside these does not say its transcript.
_FASTEST_PACE = 0.6
_SLOWEST_PACE = 2.0

_RUNAWAY_TIMES = 2.1
_INSTRUCTED_RUNAWAY_TIMES = 2.7
_RUNAWAY_SLACK = 0.7
_EARLIEST_RUNAWAY_SECONDS = 3.0


@dataclass(frozen=True)
class Verdict:
    """What was found of one take."""

    reason: DoubtReason | None  # None means that nothing is wrong.
    distance: float = 0.0  # How far the take is from right. It decides among takes that are all in doubt.

    def is_better_than(self, other: "Verdict") -> bool:
        """True if this take should be delivered in place of the other: it alone is good, or it is nearer to right."""
        return (self.reason is not None, self.distance) < (other.reason is not None, other.distance)


class Expectation:
    """How long a text should take. A pace is a multiple of the usual time, so a slow voice has one above 1."""

    def __init__(
        self,
        text: str,
        prompt_pace: float | None = None,
        is_instructed: bool = False,
        reference_pace: float | None = None,
    ) -> None:
        """The paces are those of the prompt that the speech goes on from, and of the clip that it only imitates."""
        self._reference_pace = reference_pace
        self._usual = speaking_time(text)
        self._prompt_pace = prompt_pace
        self._is_instructed = is_instructed

    @property
    def runaway_seconds(self) -> float:
        """The length at which a take that has not stopped by itself is cut off."""
        times = _INSTRUCTED_RUNAWAY_TIMES if self._is_instructed else _RUNAWAY_TIMES
        # A prompt's pace moves the limit only where a voice is clearly slow.
        pace = max(1.0, 0.8 * (self._prompt_pace or 1.0))
        return max(_EARLIEST_RUNAWAY_SECONDS, times * pace * self._usual.most + _RUNAWAY_SLACK)

    @property
    def shows_pace(self) -> bool:
        """True if the text is long and plain enough for its length to tell the voice's pace."""
        return self._usual.least >= _SHORTEST_TIMED_SECONDS and self._usual.most <= 1.2 * self._usual.least

    def pace(self, seconds: float) -> float:
        """Return the pace of a take that lasts `seconds`."""
        return seconds / max((self._usual.least + self._usual.most) / 2, 0.1)

    def is_impossible(self, seconds: float) -> bool:
        """True if no voice could have said the text in `seconds`."""
        return self._usual.least >= _SHORTEST_JUDGED_SECONDS and seconds < _IMPOSSIBLE_SHARE * self._usual.least

    def judge(self, seconds: float, stopped: bool, earlier_paces: Sequence[float] = ()) -> Verdict:
        """Judge a take of `seconds`. `earlier_paces` are those of good takes of other texts in the same voice."""
        bounds = _KNOWN_VOICE
        if len(earlier_paces) >= _FEWEST_PACES:
            paces = [statistics.median(earlier_paces)]
        elif self._prompt_pace:
            # A clip is one sample, with pauses of its own, and the model may follow its pace only halfway.
            paces = [self._prompt_pace, math.sqrt(self._prompt_pace)]
        elif self._reference_pace and not self._is_instructed:
            paces = [self._reference_pace, 1.0]  # The model may not follow a reference's pace at all.
        else:
            paces = [1.0]
            bounds = _INSTRUCTED if self._is_instructed else _ANY_VOICE
        distance = abs(math.log(max(self.pace(seconds), 0.01) / paces[0]))
        if not stopped:
            return Verdict("runaway", distance)
        least, most = self._usual
        if least >= _SHORTEST_JUDGED_SECONDS and seconds < bounds.shortest * min(paces) * least - bounds.slack_below:
            return Verdict("short", distance)
        if seconds > max(bounds.longest * max(paces) * most + _SLACK_ABOVE, _EARLIEST_RUNAWAY_SECONDS):
            return Verdict("long", distance)
        return Verdict(None, distance)


@lru_cache(maxsize=256)  # Every request in a voice asks for the same.
def pace_of_clip(transcript: str, seconds: float) -> float | None:
    """Return the pace of a recording that says `transcript`, or None if that cannot be told."""
    expectation = Expectation(transcript)
    pace = expectation.pace(seconds)
    return pace if expectation.shows_pace and _FASTEST_PACE <= pace <= _SLOWEST_PACE else None
