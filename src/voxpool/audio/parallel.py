"""Encoding one file on all the cores, by cutting its audio into pieces inside its pauses."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from voxpool.audio import Pcm, Samples
from voxpool.audio.encode import COMPRESSED_CODECS
from voxpool.audio.encoder_pool import EncoderPool, abandon
from voxpool.audio.files import AudioFileWriter
from voxpool.audio.packets import CodecSettings, Piece
from voxpool.audio.tags import Chapter
from voxpool.system.files import open_output

_MIN_PIECE_SECONDS = 10
_MAX_HELD_SECONDS = 60  # Audio that goes on for longer without a pause is encoded as it comes.
_SILENT_PEAK = 16  # Of 32,767, which is -66 dBFS. A join replaces about one frame with silence.
_ROOM_TONE_PEAK = 64  # This is -54 dBFS. It will do for silence in a piece that has grown long without a true one.
_LONG_PIECE_SECONDS = 30
_SILENT_FRAMES = 4  # Three before a cut, which cover every codec's delay and overlap, and one after it.


class Cut(NamedTuple):
    """Audio that is ready for an encoder. It is a whole piece if it both begins and ends one."""

    pcm: Pcm
    begins_piece: bool
    ends_piece: bool
    is_last: bool = False


class PauseCutter:
    """Cuts audio into pieces of whole frames, in pauses. The cuts do not depend on how the audio arrives."""

    def __init__(self, settings: CodecSettings) -> None:
        self._frame = settings.frame_samples
        self._min_frames = _MIN_PIECE_SECONDS * settings.rate // self._frame
        self._long_frames = _LONG_PIECE_SECONDS * settings.rate // self._frame
        self._max_held = _MAX_HELD_SECONDS * settings.rate
        self._silence_needed = 0 if settings.codec == "flac" else _SILENT_FRAMES  # No join is heard in lossless audio.
        self._held: Pcm = np.empty(0, np.int16)
        self._num_scanned = 0  # Of the samples that are held.
        self._piece_frames = 0
        self._silent_frames = 0
        self._has_begun = False  # Whether part of the current piece has been given out.

    def feed(self, pcm: Pcm) -> list[Cut]:
        """Return the pieces that these samples complete, and what is ready of an overlong one. FLAC needs no pause."""
        self._held = np.concatenate([self._held, pcm])
        unscanned = self._held[self._num_scanned :]
        frames = unscanned[: len(unscanned) // self._frame * self._frame].reshape(-1, self._frame)
        cuts = []
        for peak in np.abs(frames).max(axis=1).tolist():
            silent_peak = _SILENT_PEAK if self._piece_frames < self._long_frames else _ROOM_TONE_PEAK
            self._silent_frames = self._silent_frames + 1 if peak <= silent_peak else 0
            if self._piece_frames >= self._min_frames and self._silent_frames >= self._silence_needed:
                cuts.append(self._give_scanned(ends_piece=True))
                self._piece_frames = 0
            self._piece_frames += 1
            self._num_scanned += self._frame
        if self._has_begun or self._num_scanned > self._max_held:
            cuts.append(self._give_scanned(ends_piece=False))
        return cuts

    def finish(self) -> Cut:
        """Return all the audio that is left."""
        return Cut(self._held, begins_piece=not self._has_begun, ends_piece=True, is_last=True)

    def _give_scanned(self, *, ends_piece: bool) -> Cut:
        """Return the frames that have been scanned and hold them no longer, as the end of a piece or a part of one."""
        cut = Cut(self._held[: self._num_scanned], not self._has_begun, ends_piece)
        self._held = self._held[self._num_scanned :]
        self._num_scanned = 0
        self._has_begun = not ends_piece
        return cut


class ParallelWriter:
    """Writes a file that appears on `finish`. Its pieces are encoded side by side, and stored in order.

    `chapters` may grow until then. The file is opened with the first audio, so that waiting tracks hold no files.
    """

    def __init__(
        self,
        path: Path,
        make_writer: Callable[[IO[bytes]], AudioFileWriter],
        chapters: Sequence[Chapter],
        pool: EncoderPool,
    ) -> None:
        self._path = path
        self._make_writer = make_writer
        self._chapters = chapters
        self._pool = pool
        self._writer: AudioFileWriter | None = None
        self._cutter: PauseCutter | None = None
        self._encoding: deque[asyncio.Future[list[bytes]]] = deque()
        self._draft = contextlib.ExitStack()
        self._draft_lock = threading.Lock()  # A thread may be opening or renaming the draft when `close` is called.
        self._is_closed = False

    async def write(self, samples: Samples) -> None:
        """Take the next samples. This waits if the encoders are behind."""
        for cut in await self._pool.run(self._cut, samples):
            await self._encode(cut)
        await self._store_encoded(most_left=2 * self._pool.most_pieces)

    async def finish(self) -> None:
        """Encode the rest, and put the file in its place."""
        for cut in await self._pool.run(self._cut_rest):
            await self._encode(cut)
        await self._store_encoded(most_left=0)
        await self._pool.run(self._complete)

    def close(self) -> None:
        """Stop all work, and delete the file unless it was finished."""
        for packets in self._encoding:
            abandon(packets)
        with self._draft_lock:
            self._is_closed = True
            self._draft.__exit__(GeneratorExit, GeneratorExit(), None)

    def _open(self) -> AudioFileWriter:
        """Return the file's writer, or raise a `ValueError` once the file is closed or complete.

        The first call opens the file, and makes the cutter if the codec is a compressed one.
        """
        with self._draft_lock:
            if self._is_closed:
                raise ValueError("The track is closed.")
            if self._writer is None:
                self._writer = self._make_writer(self._draft.enter_context(open_output(self._path)))
                if self._writer.settings.codec in COMPRESSED_CODECS:
                    self._cutter = PauseCutter(self._writer.settings)
            return self._writer

    def _cut(self, samples: Samples) -> list[Cut]:
        """Return the audio that is ready for encoders. Uncompressed audio needs none, and goes into the file."""
        writer = self._open()
        if self._cutter is None:
            writer.write(samples)
            return []
        return self._cutter.feed(writer.convert(samples))

    def _cut_rest(self) -> list[Cut]:
        """Return the end of the audio for encoders, or put it into the file if it is uncompressed."""
        writer = self._open()
        if self._cutter is None:
            writer.encode(writer.convert_rest())
            return []
        return [*self._cutter.feed(writer.convert_rest()), self._cutter.finish()]

    async def _encode(self, cut: Cut) -> None:
        """Hand a whole piece to the pool once that has room, without waiting for its packets.

        Part of a long piece is encoded into the file before this returns, once all before it is stored.
        """
        assert self._writer
        if cut.begins_piece and cut.ends_piece:
            piece = Piece(self._writer.settings, cut.pcm.data, cut.is_last)
            self._encoding.append(await self._pool.submit(piece))
        else:
            await self._store_encoded(most_left=0)
            await self._pool.run(self._encode_part, self._writer, cut)

    @staticmethod
    def _encode_part(writer: AudioFileWriter, cut: Cut) -> None:
        """Encode part of a piece into the file, and end the piece if this is its last part."""
        writer.encode(cut.pcm)
        if cut.ends_piece:
            writer.end_piece(is_last=cut.is_last)

    async def _store_encoded(self, most_left: int) -> None:
        """Store the pieces that are ready, in order, and wait for more until at most so many are left."""
        packets = []
        while self._encoding and (self._encoding[0].done() or len(self._encoding) > most_left):
            packets += await self._encoding[0]
            self._encoding.popleft()
        if packets:
            assert self._writer
            await self._pool.run(self._writer.add_packets, packets)

    def _complete(self) -> None:
        """Write the file's end, and give it its name. Its buffers are freed, since a caller may keep many tracks."""
        self._open().complete(self._chapters)
        with self._draft_lock:
            self._is_closed = True
            self._draft.close()
        self._writer = None
        self._cutter = None
