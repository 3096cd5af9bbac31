"""The stage that times words, and sends each ahead of its audio."""

import sys
from collections import deque
from collections.abc import Callable

from voxpool.audio import Samples
from voxpool.checkpoint.config import ModelConfig
from voxpool.messages.sequence import Watch
from voxpool.speech.events import Words
from voxpool.speech.segment_takes import SegmentTakes
from voxpool.speech.stages import Piece, Stage
from voxpool.speech.timing.timer import WordTimer
from voxpool.text.segment import TextSegment
from voxpool.text.subtitles import Word


class TimingStage(Stage):
    """Holds audio back until every word that starts in it has its times, which takes about one word.

    It also turns seconds of the model's audio into seconds of the audio delivered.
    """

    _takes: SegmentTakes  # The current segment.

    def __init__(
        self,
        model: ModelConfig,
        speed: float,
        max_samples: int | None,
        offset: float,
        token_ends: Callable[[TextSegment, Watch], list[int]],
    ) -> None:
        """`offset` and `token_ends` give what `WordTimer` needs to time words by the model's attention."""
        self._model = model
        self._speed = speed
        self._max_samples = max_samples or sys.maxsize
        self._offset = offset
        self._token_ends = token_ends
        self._timer: WordTimer | None = None
        self._words: list[Word] = []  # Those that are timed and not yet sent, in seconds of the model's audio.
        self._held: deque[Samples] = deque()
        # These count the request's delivered samples.
        self._start = 0
        self._received = 0
        self._sent = 0

    async def open_segment(self, takes: SegmentTakes, start: int) -> None:
        """Begin to time a new segment."""
        self._takes = takes
        self._timer = None
        self._start = start
        self._received = start
        self._sent = start

    def process(self, piece: Piece) -> None:
        """Add the words that are settled to a piece of speech, and leave it only the audio that they cover."""
        if piece.pause is not None:
            return
        timer = self._follow(piece)
        self._held += piece.chunks
        self._received += sum(map(len, piece.chunks))
        piece.chunks = []
        # How much opening silence was trimmed is known only once some audio has come.
        if self._received == self._start and not piece.is_last:
            return

        words = self._take_words(piece)
        if words:
            piece.words = Words(words, timer.timing)
        ready_until = self._received if piece.is_last else self._sample_at(timer.horizon, piece)
        while self._held and self._sent + len(self._held[0]) <= ready_until:
            piece.chunks.append(self._held.popleft())
            self._sent += len(piece.chunks[-1])

    def _follow(self, piece: Piece) -> WordTimer:
        """Give the model's audio to the segment's timer, keep the words that this settles, and return the timer.

        The timer is made on the first call, when it is known which take stands.
        """
        takes = self._takes
        if self._timer is None:
            token_ends = self._token_ends(takes.segment, takes.watch) if takes.watch else []
            self._timer = WordTimer(takes.segment, self._model, token_ends, self._offset)
        has_all = self._timer.num_patches + len(piece.patches) == takes.num_patches
        if has_all and takes.stopped:
            self._words += self._timer.add(piece.patches, takes.attention, "stop")
        else:
            self._words += self._timer.add(piece.patches, takes.attention, "length" if piece.is_last else None)
        return self._timer

    def _take_words(self, piece: Piece) -> list[Word]:
        """Remove and return the words that wait, timed in the delivered audio. Any past the limit are dropped."""
        rate = self._model.sample_rate
        latest = self._received if piece.is_last else self._max_samples
        words = []
        for word in self._words:
            start = self._sample_at(word.start, piece)
            end = self._sample_at(word.end, piece)
            if start < self._max_samples:
                words.append(Word(word.text, min(start, latest) / rate, min(end, latest) / rate))
        self._words = []
        return words

    def _sample_at(self, seconds: float, piece: Piece) -> int:
        """Return the delivered sample at which a moment of the model's audio falls."""
        return self._start + max(0, round(seconds / self._speed * self._model.sample_rate) - piece.trimmed)
