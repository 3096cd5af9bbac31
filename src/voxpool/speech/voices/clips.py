"""From an audio file to the samples that make a voice: checked for speech, trimmed, and cut if it is long."""

import io
import os
from dataclasses import dataclass, replace

import numpy as np
import soundfile

from voxpool.audio import Samples
from voxpool.audio.decode import decode_audio
from voxpool.audio.filters import FilterChain
from voxpool.config import EngineConfig
from voxpool.errors import InvalidRequestError
from voxpool.speech.voices.store import MAX_AUDIO_BYTES, Voice
from voxpool.speech.voices.stretches import Recording, Stretch
from voxpool.text.characters import is_speakable, require_unicode

AudioFile = bytes | str | os.PathLike[str]
"""An audio file's bytes, or its path."""

LONGEST_CLIP_SECONDS = 15.0  # After a longer prompt, the model has too little of its 30 s left, and drops words.
SHORTER_CLIP_SECONDS = 7.0  # A retake tries this much of the clip.
_SHORTEST_CUT_SECONDS = 2.5
_LONGEST_UNCUT_PROMPT_SECONDS = 20.0  # Cutting a transcript can go wrong, so a prompt up to this length stays whole.
_LONGEST_STORED_SECONDS = 3600.0  # Only against a damaged file: the limits on uploads held when it was saved.
_ANALYSIS_RATE = 16_000
_MAX_TRANSCRIPT_LENGTH = 10_000
_SILENT_RANGE = 1e-3


@dataclass(frozen=True)
class Cut:
    """A stretch of a recording, with its words if they are known."""

    stretch: Stretch
    transcript: str | None


@dataclass(frozen=True)
class ClipPlan:
    """Which part of a recording is the voice."""

    cut: Cut
    shorter: Cut | None  # An opening of `cut`, for a retake to try.
    note: str | None  # Tells the user which part is used, if any speech is left out.
    transcribed_seconds: float  # The length of all the speech that the voice's transcript covers.


def voice_from_clip(audio: AudioFile, transcript: str | None, config: EngineConfig) -> Voice:
    """Read a clip, and refuse it unless it can be a voice. This blocks."""
    voice = Voice(_read_file(audio), _clean_transcript(transcript))
    check_speech(decode_upload(voice.audio, _ANALYSIS_RATE, config), _ANALYSIS_RATE)
    return voice


def check_speech(samples: Samples, rate: int) -> None:
    """Refuse a recording in which nobody speaks."""
    if np.ptp(samples) < _SILENT_RANGE:
        raise InvalidRequestError("The audio is silent, so it holds no voice.")
    if not Recording(samples, rate).has_speech:
        raise InvalidRequestError("The audio has no speech in it, only noise or a steady sound, so it holds no voice.")


def decode_upload(audio: bytes, rate: int, config: EngineConfig) -> Samples:
    """Decode a clip that a caller brings, within the limits on its length."""
    return decode_audio(audio, rate, min_seconds=config.min_audio_seconds, max_seconds=config.max_audio_seconds)


def decode_stored(audio: bytes, rate: int = _ANALYSIS_RATE) -> Samples:
    """Decode the recording of a saved or built-in voice."""
    return decode_audio(audio, rate, min_seconds=0, max_seconds=_LONGEST_STORED_SECONDS)


def plan_clip(voice: Voice, samples: Samples, rate: int = _ANALYSIS_RATE, *, takes_reference: bool = True) -> ClipPlan:
    """Choose the part of a voice's recording to use. `takes_reference` is false for models that need a transcript.

    A long recording is cut. With `takes_reference` the cut has no transcript, unless the voice names its own stretch.
    """
    recording = Recording(samples, rate)
    transcript = " ".join((voice.transcript or "").split()) or None
    whole = Cut(recording.trimmed(), transcript)
    cut = whole
    if voice.stretch:
        cut = Cut(Stretch(*voice.stretch), transcript)
    elif takes_reference and whole.stretch.seconds > LONGEST_CLIP_SECONDS:
        cut = Cut(recording.best_stretch(LONGEST_CLIP_SECONDS), None)
    elif transcript and whole.stretch.seconds > _LONGEST_UNCUT_PROMPT_SECONDS:
        cut = Cut(*(recording.opening(transcript, LONGEST_CLIP_SECONDS) or (whole.stretch, transcript)))

    shorter = None
    start = cut.stretch.start
    if takes_reference:
        end = recording.last_pause(start + _SHORTEST_CUT_SECONDS, min(cut.stretch.end, start + SHORTER_CLIP_SECONDS))
        shorter = Cut(Stretch(start, end or cut.stretch.end), None)
    elif transcript and not voice.stretch and cut.stretch.seconds > SHORTER_CLIP_SECONDS:
        opening = recording.opening(transcript, SHORTER_CLIP_SECONDS)
        shorter = Cut(*opening) if opening else None

    note = None
    if cut.stretch.seconds < whole.stretch.seconds - 0.5:
        note = (
            f"The clip lasts {recording.seconds:.0f} s, which is too long for the model. "
            f"Its stretch from {cut.stretch.start:.1f} to {cut.stretch.end:.1f} s is used."
        )
    return ClipPlan(cut, shorter, note, (cut if voice.stretch else whole).stretch.seconds)


def cut_for_transcribing(voice: Voice) -> tuple[Voice, Samples]:
    """Return the voice and the samples to transcribe, at 16 kHz. A long recording is bound to its best stretch."""
    samples = decode_stored(voice.audio)
    plan = plan_clip(voice, samples)
    if plan.note:
        voice = replace(voice, stretch=(round(plan.cut.stretch.start, 3), round(plan.cut.stretch.end, 3)))
    return voice, samples_of(plan.cut.stretch, samples, _ANALYSIS_RATE)


def samples_of(stretch: Stretch, samples: Samples, rate: int) -> Samples:
    """Return the samples of a stretch."""
    return samples[round(stretch.start * rate) : round(stretch.end * rate)]


def end_in_silence(samples: Samples, sample_rate: int) -> Samples:
    """Fade out a clip that was cut in the middle of a sound, and add 0.2 s of silence. Any other stays as it is.

    Otherwise the model would go on with that sound.
    """
    ending = round(0.04 * sample_rate)
    if samples[-ending:].std() <= 0.1 * samples.std():
        return samples
    gain = np.minimum(1, np.arange(len(samples), 0, -1, dtype=np.float32) / ending)
    return np.pad(samples * gain, (0, round(0.2 * sample_rate)))


def denoise(samples: Samples, rate: int) -> Samples:
    """Lower a steady background, such as hiss or a fan, with FFmpeg's afftdn."""
    size = rate // 25
    levels = np.pad(samples, (0, -len(samples) % size), "wrap").reshape(-1, size).std(1)
    background_db = 20 * np.log10(np.percentile(levels, 5) + 1e-9)
    settings = {"noise_reduction": "20", "noise_floor": f"{np.clip(background_db, -80, -20):.1f}"}
    chain = FilterChain([("afftdn", settings)], rate)
    delay = 2 * (rate // 80)  # The filter's output lags by two of its hops.
    cleaned = np.concatenate(chain.process(np.pad(samples, (0, 2 * delay))))
    return cleaned[delay : delay + len(samples)]


def denoise_file(audio: bytes, rate: int) -> bytes:
    """Return a WAV file of a whole recording, denoised."""
    return to_wav(denoise(decode_stored(audio, rate), rate), rate)


def to_wav(samples: Samples, rate: int) -> bytes:
    """Return a 16-bit WAV file of some samples."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV", subtype="PCM_16")
    return file.getvalue()


def _read_file(audio: AudioFile) -> bytes:
    """Return the bytes of an audio file that is given as bytes or as a path."""
    if isinstance(audio, str | os.PathLike):
        try:
            with open(os.path.expanduser(audio), "rb") as file:
                audio = file.read(MAX_AUDIO_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InvalidRequestError(f"Cannot read the audio file {str(audio)[:200]!r}: {cause}.") from None
    elif not isinstance(audio, bytes | bytearray | memoryview):
        raise InvalidRequestError(f"The audio must be a file's bytes or its path, not {type(audio).__name__}.")
    if len(audio) > MAX_AUDIO_BYTES:
        raise InvalidRequestError(f"The audio file is larger than the limit of {MAX_AUDIO_BYTES >> 20} MiB.")
    return bytes(audio)


def _clean_transcript(transcript: str | None) -> str | None:
    """Return a transcript on one line, or None for an empty one. One that is too long or has no words is refused."""
    if transcript is None:
        return None
    if not isinstance(transcript, str) or len(transcript) > _MAX_TRANSCRIPT_LENGTH:
        raise InvalidRequestError(f"The transcript must be a string of at most {_MAX_TRANSCRIPT_LENGTH:,} characters.")
    require_unicode(transcript, "transcript")
    transcript = " ".join(transcript.split())
    if transcript and not is_speakable(transcript):
        raise InvalidRequestError("The transcript has no words. Leave it out, or write what the clip says.")
    return transcript or None
