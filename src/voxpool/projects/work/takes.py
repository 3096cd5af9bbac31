"""A work folder as the engine sees it: the `TakeStore` of one request."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from voxpool.audio import Samples
from voxpool.audio.encode import FULL_SCALE, to_pcm
from voxpool.messages.sequence import Conditioning, Watch
from voxpool.projects.digest import digest, voice_details
from voxpool.projects.work.folder import WorkFolder
from voxpool.projects.work.segments import one_line
from voxpool.projects.work.upgrade import Upgrade, segment_seconds_of_version_1, voice_of_version_1
from voxpool.speech.engine import Engine
from voxpool.speech.options import SpeechOptions
from voxpool.speech.takes import Take
from voxpool.speech.voices import Voice, VoiceChoice
from voxpool.text.segment import TextSegment


class _StoredTake(msgspec.Struct):
    """The content of a take's file."""

    latents: bytes
    audio: list[bytes]  # The 16-bit samples of each patch.
    stopped: bool
    watch: Watch | None = None
    attention: list[bytes] = []
    heard: str | None = None

    def to_take(self) -> Take:
        """Return it with its samples as floats."""
        samples = np.divide(np.frombuffer(b"".join(self.audio), "<i2"), FULL_SCALE, dtype=np.float32)
        chunks = list(samples.reshape(len(self.audio), -1))
        return Take(self.latents, chunks, self.stopped, self.watch, self.attention, self.heard)


def _to_patches(chunks: list[Samples]) -> list[bytes]:
    """Return the 16-bit bytes of each of a take's chunks. NumPy gets them as one, since each call gives up the GIL."""
    samples = np.frombuffer(b"".join(chunk.data for chunk in chunks), np.float32).reshape(len(chunks), -1)
    return [patch.tobytes() for patch in to_pcm(samples)]


@dataclass
class _Segment:
    """One segment's place in the folder. Its methods block."""

    work: WorkFolder
    key: str
    noise_index: int
    _restored_latents: bytes | None = None

    def restore(self) -> Take | None:
        """Return the take that is kept here, if there is a readable one, and count it as restored."""
        stored = self.work.read(self.key, _StoredTake)
        if stored is None:
            return None
        self._restored_latents = stored.latents
        self.work.restored.add(self.key)
        return stored.to_take()

    def keep(self, take: Take) -> Take:
        """Store a take, and return the one that stands: this one, or an identical segment's that was kept first."""
        if self._restored_latents is None:
            twin = self.work.read(self.key, _StoredTake)
            if twin:  # An identical segment of this run was kept first, and may be in the output already.
                return twin.to_take()
        audio = _to_patches(take.chunks)
        stored = _StoredTake(take.latents, audio, take.stopped, take.watch, take.attention, take.heard)
        self.work.write(self.key, stored)
        if take.latents != self._restored_latents:  # A restored take is stored again once it has been listened to.
            self.work.spoken.add(self.key)
        return take


class Takes:
    """Keeps a request's takes in a work folder, each under a hash of all that shapes it.

    That includes the voice's latents, whose last bits differ from one machine to the next. So the folder also keeps the
    latents that it first used for each recording, and the length of segment that went with them.
    """

    def __init__(
        self,
        work: WorkFolder,
        engine: Engine,
        options: SpeechOptions,
        adapter: str | None,
        choose_take: Callable[[TextSegment], int],
    ) -> None:
        """`adapter` is a digest of the request's adapter. `choose_take` is asked once for each segment, in order."""
        config = engine.config
        model = (engine.fingerprint, config.inference_timesteps, config.flow, config.quantization, adapter)
        sampling = (options.temperature, options.cfg_value)
        self._shared = (model, options.seed, sampling, options.max_generate_length)
        self._work = work
        self._engine = engine
        self._choose_take = choose_take
        self._upgrade = Upgrade(work, options.lexicon) if work.is_upgrading else None

    async def pin_voice(self, choice: VoiceChoice, instructions: str | None, voice: Conditioning) -> Conditioning:
        """Return the latents that the folder first used for this recording, or else keep and return `voice`.

        In a folder of version 1, it keeps and returns the latents that that version made.
        """
        if not isinstance(choice, str | Voice):
            return voice  # The caller's own latents are the same on every machine.
        recording = await asyncio.to_thread(self._identify_recording, choice)
        key = digest("voice", self._engine.fingerprint, recording, bool(instructions))
        if self._upgrade:
            voice = await voice_of_version_1(self._engine, choice, instructions) or voice
        else:
            pinned = await asyncio.to_thread(self._work.read, key, Conditioning)
            if pinned is not None:
                return pinned
        self._work.write(key, voice)
        return voice

    def pin_segment_seconds(self, seconds: float, voices: list[Conditioning], instructions: str | None) -> float:
        """Return the longest segment that the folder first used with these voices, or else keep this one."""
        lengths = sorted({(len(voice.reference), len(voice.prompt), len(voice.prompt_text)) for voice in voices})
        key = digest(self._engine.fingerprint, self._engine.backend.max_positions, lengths, instructions)
        pinned = self._work.state.segment_seconds
        if key not in pinned:
            if self._upgrade:
                seconds = min(segment_seconds_of_version_1(self._engine, voice, instructions) for voice in voices)
            pinned[key] = seconds
            self._work.save()
        return pinned[key]

    def open_segment(
        self, instructions: str | None, segment: TextSegment, model_text: str, voice: Conditioning, adapter: str | None
    ) -> _Segment:
        """Find the next segment's place. `adapter` is a digest of the adapter that its voice carries.

        This calls `choose_take`, which may list the segment. In a folder of version 1, a missing take may be refused.
        """
        text = one_line(segment.written)

        def place_of(take: int) -> _Segment:
            noise_index = int(digest(text, take), 16)
            return _Segment(self._work, self._key(instructions, adapter, model_text, noise_index, voice), noise_index)

        if self._upgrade:
            takes = range(self._work.segments.newest_take(text) + 1)
            self._upgrade.check_kept(text, any(self._work.has(place_of(take).key) for take in takes))
        return place_of(self._choose_take(segment))

    def restore_voice(self, instructions: str | None, adapter: str | None) -> Conditioning | None:
        """Return the voice that the model chose in an earlier run that named none."""
        return self._work.read(self._key(instructions, adapter), Conditioning)

    def keep_voice(self, instructions: str | None, adapter: str | None, voice: Conditioning) -> None:
        """Store the voice that the model chose."""
        self._work.write(self._key(instructions, adapter), voice)

    def _key(self, instructions: str | None, adapter: str | None, *own: object) -> str:
        """Hash what shapes every segment, together with one segment's `own` parts."""
        carried = [] if adapter is None else [adapter]
        return digest(*self._shared, instructions, *own, *carried)

    def _identify_recording(self, choice: str | Voice) -> object:
        """Return what tells this voice from any other on every machine: its recording, or its built-in name."""
        store = self._engine.voices.store
        if isinstance(choice, str) and not store.stamp(choice):
            return choice
        voice = store.load(choice) if isinstance(choice, str) else choice
        return hashlib.sha256(voice.audio).hexdigest(), voice_details(voice)
