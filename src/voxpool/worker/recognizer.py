"""The process that listens to speech with Whisper. It needs the extra `voxpool[check]`.

Whisper writes tidy transcripts: it passes over babble, and often writes a repeated phrase once. So beside the text,
this reports how much sound each piece of it had to account for, which it reads from the decoder's attention.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from voxpool.errors import ConfigError
from voxpool.messages.hearing import HEARING_RATE, Hearing, RecognizerLaunch, Utterance
from voxpool.system.helpers import answer_requests

_GPU_MODEL = "openai/whisper-large-v3-turbo"  # Nearly as good as Whisper's best in every language, and far faster.
_CPU_MODEL = "openai/whisper-small"  # The smallest that is of use beyond English.
_FRAME_SAMPLES = 320  # The encoder gives one frame for every 20 ms.
_MOST_TOKENS_A_SECOND = 32  # Whisper can repeat itself for ever. Hindi, its wordiest language here, needs fewer.
_QUIET = 0.05  # Of the level of the loud frames.
_NO_ROOM = "the device has no room for it. Lower gpu_memory_utilization, or choose a smaller verify_model"


class Whisper:
    """A Whisper model that transcribes batches greedily."""

    def __init__(self, launch: RecognizerLaunch) -> None:
        self._device = torch.device(launch.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        on_cpu = self._device.type == "cpu"
        name = launch.model or (_CPU_MODEL if on_cpu else _GPU_MODEL)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would plan anew for each length and size of batch.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.WhisperProcessor.from_pretrained(name)
            whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{name} could not be loaded ({cause}). Choose another with verify_model") from None
        try:
            self._whisper = whisper.to(self._device, _fastest_dtype(self._device)).eval()
        except torch.OutOfMemoryError:
            raise ConfigError(_NO_ROOM) from None
        self._largest_batch: int | None = None  # It is set once a batch has run out of memory.
        self._settings = whisper.generation_config
        self._end: int = self._processor.tokenizer.eos_token_id
        self._languages: dict[str, int] = getattr(self._settings, "lang_to_id", None) or {}

        # Only text may be written. Every token after the end of the text is a marker or a timestamp.
        self._forbidden = [*(self._settings.suppress_tokens or ()), *range(self._end + 1, whisper.config.vocab_size)]

        # Whisper's authors name the heads that follow the audio. Their queries are kept as the decoder runs.
        self._heads: list[list[int]] = getattr(self._settings, "alignment_heads", None) or []
        self._queries: dict[int, list[Tensor]] = {layer: [] for layer, _ in self._heads}
        for layer, kept in self._queries.items():
            projection = self._cross_attention(layer).q_proj
            projection.register_forward_hook(lambda _, __, output, kept=kept: kept.append(output[:, -1]))

    def hear(self, utterances: list[Utterance]) -> list[Hearing]:
        """Transcribe some utterances. A worker may have left little of the device's memory, so a batch can shrink."""
        hearings: list[Hearing] = []
        while len(hearings) < len(utterances):
            batch = utterances[len(hearings) :][: self._largest_batch]
            try:
                hearings += self._hear_batch(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise ConfigError(_NO_ROOM) from None
                self._largest_batch = len(batch) // 2
        return hearings

    @torch.inference_mode()
    def _hear_batch(self, utterances: list[Utterance]) -> list[Hearing]:
        """Transcribe utterances side by side."""
        recordings = [np.frombuffer(utterance.samples, np.float32) for utterance in utterances]
        features = self._processor.feature_extractor(
            recordings, sampling_rate=HEARING_RATE, return_tensors="pt", device=str(self._device)
        ).input_features
        encoded = self._whisper.model.encoder(features.to(self._device, self._whisper.dtype)).last_hidden_state
        longest = max(map(len, recordings))
        openings = self._openings(encoded, [utterance.language for utterance in utterances])
        rows = self._decode(encoded, openings, longest / HEARING_RATE)
        attention = self._attention(encoded[:, : longest // _FRAME_SAMPLES + 1]) if self._heads else None

        hearings = []
        tokenizer = self._processor.tokenizer
        for index, row in enumerate(rows):
            tokens = row[: row.index(self._end)] if self._end in row else row
            pieces = []
            if attention is not None and tokens:
                seconds = _sound_of_each_token(attention[index, : len(tokens)], recordings[index])
                pieces = [(tokenizer.decode([token]), each) for token, each in zip(tokens, seconds, strict=True)]
            hearings.append(Hearing(tokenizer.decode(tokens).strip(), pieces))
        return hearings

    def _cross_attention(self, layer: int) -> Any:
        """Return the module with which a layer of the decoder attends to the audio."""
        return self._whisper.model.decoder.layers[layer].encoder_attn

    def _openings(self, encoded: Tensor, languages: list[str | None]) -> Tensor:
        """Return the tokens that each transcript starts with: its language, detected if need be, and the task."""
        start = self._settings.decoder_start_token_id
        no_timestamps = self._settings.no_timestamps_token_id
        if not self._languages:  # This model knows only English.
            return torch.tensor([[start, no_timestamps]] * len(languages), device=self._device)
        named = [self._languages.get(f"<|{language}|>") for language in languages]
        if None in named:
            starts = torch.full((len(languages), 1), start, device=self._device)
            logits = self._whisper(encoder_outputs=(encoded,), decoder_input_ids=starts).logits
            choices = list(self._languages.values())
            likeliest = logits[:, 0, choices].argmax(1).tolist()
            named = [token or choices[best] for token, best in zip(named, likeliest, strict=True)]
        task = self._settings.task_to_id["transcribe"]
        return torch.tensor([[start, language, task, no_timestamps] for language in named], device=self._device)

    def _decode(self, encoded: Tensor, openings: Tensor, seconds: float) -> list[list[int]]:
        """Write the likeliest token again and again, until every transcript has ended or is too long for `seconds`."""
        for kept in self._queries.values():
            kept.clear()
        most_tokens = min(self._settings.max_length - openings.shape[1], round((seconds + 1) * _MOST_TOKENS_A_SECOND))
        settings = transformers.GenerationConfig(
            max_new_tokens=most_tokens,
            suppress_tokens=self._forbidden,
            decoder_start_token_id=self._settings.decoder_start_token_id,
            eos_token_id=self._end,
            pad_token_id=self._end,
        )
        # Whisper's own `generate` may run the decoder more than once, and its queries could then not be told apart.
        written = transformers.GenerationMixin.generate(
            self._whisper,
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
            decoder_input_ids=openings,
            generation_config=settings,
        )
        rows: list[list[int]] = written[:, openings.shape[1] :].tolist()
        return rows

    def _attention(self, encoded: Tensor) -> NDArray[np.float32]:
        """Return how much each token that was just written attended to each frame: `[batch, tokens, frames]`."""
        total = torch.zeros((), device=self._device)
        for layer, head in self._heads:
            module = self._cross_attention(layer)
            columns = slice(head * module.head_dim, (head + 1) * module.head_dim)
            queries = torch.stack(self._queries[layer], 1)[..., columns]
            keys = encoded @ module.k_proj.weight[columns].T
            total = total + (queries.float() @ keys.float().mT * module.head_dim**-0.5).softmax(-1)
        return total.cpu().numpy()


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Return 16 bits for a device that computes in them, and float32 for any other."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def _sound_of_each_token(attention: NDArray[np.float32], samples: NDArray[np.float32]) -> list[float]:
    """Share the frames among the tokens, in order, and return the seconds of sound that each token gets."""
    num_frames = len(samples) // _FRAME_SAMPLES
    if not num_frames:
        return [0.0] * len(attention)
    levels = samples[: num_frames * _FRAME_SAMPLES].reshape(num_frames, -1).std(1)
    sound_before = np.concatenate([[0], np.cumsum(levels > _QUIET * np.percentile(levels, 95))])
    edges = _best_edges(attention[:, :num_frames])
    return [float(frames) * _FRAME_SAMPLES / HEARING_RATE for frames in np.diff(sound_before[edges])]


def _best_edges(attention: NDArray[np.float32]) -> list[int]:
    """Cut the frames into one run for each token, so that the runs hold the most attention. Return their edges."""
    num_tokens, num_frames = attention.shape
    before = np.pad(np.cumsum(attention, 1), ((0, 0), (1, 0)))
    best = before[0]  # For each frame, the most that the tokens so far can hold if they end there.
    gains = []  # For each later token and each frame, what it gains by starting there.
    for token in range(1, num_tokens):
        gains.append(best - before[token])
        best = before[token] + np.maximum.accumulate(gains[-1])
    edges = [num_frames]
    for gain in reversed(gains):
        edges.append(int(gain[: edges[-1] + 1].argmax()))
    return [0, *reversed(edges)]


def _prepare(launch: Any) -> Callable[[list[Utterance]], list[Hearing]]:
    """Load the model, and return the function that answers a request."""
    return Whisper(msgspec.convert(launch, RecognizerLaunch)).hear


if __name__ == "__main__":
    answer_requests(list[Utterance], _prepare)
