"""The voices of one request: its own, and one for each speaker of a dialogue."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from voxpool.errors import InvalidRequestError, UnknownVoiceError
from voxpool.messages.sequence import Caller, Conditioning
from voxpool.speech.languages import differ_in_language, guess_language
from voxpool.speech.options import MAX_SPEAKERS
from voxpool.speech.request import SpeechRequest
from voxpool.speech.segment_takes import SegmentTakes
from voxpool.speech.voices import LoadedVoice, VoiceChoice
from voxpool.speech.voices.conditioning import as_reference, keeps_prompt
from voxpool.text.characters import join_texts
from voxpool.text.duration import estimate_seconds
from voxpool.text.parse.labels import speaker_key
from voxpool.text.segment import TextSegment
from voxpool.text.split.splitter import MAX_SECONDS

if TYPE_CHECKING:
    from voxpool.speech.engine import Engine

_ENOUGH_OPENING_SECONDS = 2.5  # This much of a voice is enough for every later segment to follow.
_PROMPT_AND_SPEECH_SECONDS = 28.0  # The models tend to stop near 30.
_DRIFT_SECONDS = 20.0  # The voice drifts in a longer segment.
_MARGIN = 1.25  # A segment can last this many times its estimate.
_SHORTEST_SEGMENT_SECONDS = 4.0
_TOKENS_A_SECOND = 16  # The most tokens that a second of speech takes, which is when each is one letter.


class Cast:
    """Finds the voice of each segment. A speaker is one of the request's labels, or else the name of a voice.

    If the request gives no clip, the model chooses a voice for the opening, and that becomes the voice of the rest.
    """

    def __init__(self, engine: Engine, request: SpeechRequest, caller: Caller, instructions: str | None) -> None:
        self.instructions = instructions
        self.given = LoadedVoice(Conditioning())  # The request's own voice, as it was asked for.
        self._engine = engine
        self._request = request
        self._caller = caller
        self._labels = {speaker_key(label): name for label, name in request.options.speakers.items()}
        self._speakers: dict[str, LoadedVoice] = {}
        self._opening = Conditioning()  # What the model has said so far in the voice that it chose.

    async def load(self, speakers: Iterable[str]) -> None:
        """Load the request's own voice, and those of the speakers that are known in advance.

        A request that gives no clip gets the voice that the model chose in an earlier run, if its takes are stored.
        """
        if self._request.voice != self.given.conditioning:
            self.given = await self._load(self._request.voice)
        if self.given.adapter and self._request.options.lora_name:
            raise InvalidRequestError("This voice has an adapter of its own. Leave lora_name out.")
        takes = self._request.takes
        if takes and not self.given.conditioning:
            self._opening = takes.restore_voice(self.instructions, self.given.adapter_hash) or Conditioning()
        await self._add_speakers([*self._request.options.speakers, *speakers])

    @property
    def follows_opening(self) -> bool:
        """True while the request's own voice is still to be taken from its opening segments."""
        if self.given.conditioning:
            return False
        return self._seconds(self._opening.reference + self._opening.prompt) < _ENOUGH_OPENING_SECONDS

    def segment_seconds(self) -> float:
        """Return the longest segment that the model can be trusted with in any of these voices.

        If the takes are stored, it is what the first run in these voices got.
        """
        voices = [voice.conditioning for voice in (self.given, *self._speakers.values())]
        seconds = min(map(self._longest_segment, voices))
        takes = self._request.takes
        return takes.pin_segment_seconds(seconds, voices, self.instructions) if takes else seconds

    async def voice_for(self, segment: TextSegment) -> LoadedVoice:
        """Return the voice that says a segment, and load it first if its speaker is new.

        On VoxCPM2, a clip whose transcript is in another language than the segment is given as a reference alone.
        """
        if segment.speaker:
            await self._add_speakers([segment.speaker])
            key = speaker_key(segment.speaker)
            self._speakers[key] = await self._suit_builtin(self._speakers[key], segment)
            voice = self._speakers[key]
        else:
            self.given = await self._suit_builtin(self.given, segment)
            voice = replace(self.given, conditioning=self._opening) if self._opening else self.given
        # Going on from a prompt in another language would carry its accent over.
        may_change_role = voice.is_clip and voice.conditioning.prompt and self._engine.model.is_v2
        if may_change_role and differ_in_language(voice.conditioning.prompt_text, segment.spoken):
            return replace(voice, conditioning=as_reference(self._engine.model, voice.conditioning))
        return voice

    def add_opening(self, takes: SegmentTakes) -> None:
        """Make a finished segment part of the request's own voice. A mere heading is too little, so more may follow.

        Of a take that went wrong, VoxCPM2 gets only the start, and older models nothing. Once the voice is long enough,
        it is stored with the request's takes.
        """
        model = self._engine.model
        is_good = bool(takes.stopped and takes.verdict and takes.verdict.reason is None)
        if model.is_v2:
            # Of a take that went wrong, only as much is used as its words should have lasted.
            words_bytes = round(takes.seconds / model.patch_seconds) * model.patch_bytes
            latents = takes.latents if is_good else takes.latents[:words_bytes]
            self._opening = Conditioning(reference=self._opening.reference + latents)
        elif is_good:  # A prompt must say its transcript and no more.
            transcript = join_texts(self._opening.prompt_text, takes.segment.sentence)
            self._opening = Conditioning(prompt=self._opening.prompt + takes.latents, prompt_text=transcript)
        if self._request.takes and not self.follows_opening:
            self._request.takes.keep_voice(self.instructions, self.given.adapter_hash, self._opening)

    async def _add_speakers(self, speakers: Iterable[str]) -> None:
        """Load the voices of those speakers that are new."""
        new = {speaker_key(speaker): speaker for speaker in speakers if speaker_key(speaker) not in self._speakers}
        if len(self._speakers) + len(new) > MAX_SPEAKERS:
            raise InvalidRequestError(f"A text can have at most {MAX_SPEAKERS} speakers.")
        if new:
            voices = await asyncio.gather(*map(self._load_speaker, new.values()))
            self._speakers.update(zip(new, voices, strict=True))

    async def _load_speaker(self, speaker: str) -> LoadedVoice:
        """Load the voice that a label stands for, or else the voice with the speaker's own name."""
        try:
            return await self._load(self._labels.get(speaker_key(speaker), speaker))
        except UnknownVoiceError as error:
            raise UnknownVoiceError(f"The speaker {speaker!r:.80} has no voice. {error}") from None

    async def _load(self, choice: VoiceChoice, language: str = "en") -> LoadedVoice:
        """Load a voice, in the form that suits this request. `language` chooses among built-in voices.

        With `lora_name`, the built-in "default" is no voice at all. If the takes are stored, a recording keeps the
        latents that it first had there.
        """
        engine = self._engine
        options = self._request.options
        # Some protocols name a voice in every request. An adapter should not have to imitate the base model's default.
        if options.lora_name and choice == "default" and not engine.voices.is_saved("default", self._caller):
            return LoadedVoice(Conditioning())
        voice = await engine.voices.load(choice, self._caller, language)
        conditioning = voice.conditioning
        if not keeps_prompt(engine.model, conditioning, self.instructions, options.split):
            conditioning = as_reference(engine.model, conditioning)
        if self._request.takes and language == "en":
            conditioning = await self._request.takes.pin_voice(choice, self.instructions, conditioning)
        return replace(voice, conditioning=conditioning)

    async def _suit_builtin(self, voice: LoadedVoice, segment: TextSegment) -> LoadedVoice:
        """Return a built-in voice in the language of its first segment, and any other voice as it is.

        Before VoxCPM2, every voice is a prompt, so Chinese text needs one that speaks Chinese. The result no longer
        counts as built in, so later segments leave it alone.
        """
        if voice.builtin_name is None or self._engine.model.is_v2:
            return voice
        if guess_language(segment.spoken) == "zh":
            voice = await self._load(voice.builtin_name, "zh")
        return replace(voice, builtin_name=None)

    def _longest_segment(self, voice: Conditioning) -> float:
        """Return the estimated seconds of the longest segment that fits after a voice, but no fewer than four."""
        model = self._engine.model
        prompt_seconds = self._seconds(voice.prompt)
        seconds = min(_DRIFT_SECONDS, _PROMPT_AND_SPEECH_SECONDS - prompt_seconds)
        voice_positions = len(voice.reference + voice.prompt) // model.patch_bytes + len(voice.prompt_text)
        positions: float = self._engine.backend.max_positions - voice_positions - len(self.instructions or "")
        if not voice:  # The opening will come before each later segment, as its reference or its prompt.
            positions /= 2
            if not model.is_v2:
                seconds = _PROMPT_AND_SPEECH_SECONDS / 2
        slowness = 1.0
        if voice.prompt_text:
            slowness = min(2.0, max(1.0, prompt_seconds / max(1.0, estimate_seconds(voice.prompt_text))))
        positions_a_second = _TOKENS_A_SECOND + 1.5 / model.patch_seconds
        longest = min(MAX_SECONDS, seconds / (_MARGIN * slowness), positions / positions_a_second)
        return max(_SHORTEST_SEGMENT_SECONDS, longest)

    def _seconds(self, latents: bytes) -> float:
        """Return the duration of some latents."""
        model = self._engine.model
        return len(latents) // model.patch_bytes * model.patch_seconds
