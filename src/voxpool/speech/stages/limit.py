"""The stage that holds a request to its `max_generate_length`."""

from voxpool.speech.stages import Piece, Stage


class LimitStage(Stage):
    """Cuts the audio off after `max_samples`, which count speech and pauses alike."""

    def __init__(self, max_samples: int) -> None:
        self.max_samples = max_samples
        self.room = max_samples  # The samples that may still pass.
        self.has_cut = False  # True once any audio has been left out.

    def process(self, piece: Piece) -> None:
        """Count the piece against `room`. Drop what is past the limit, and note that in `has_cut`."""
        kept = []
        for chunk in piece.chunks:
            if len(chunk) > self.room:
                self.has_cut = True
                chunk = chunk[: self.room]
            if self.room:
                kept.append(chunk)
                self.room -= len(chunk)
        piece.chunks = kept
