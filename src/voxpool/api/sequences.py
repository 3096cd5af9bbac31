"""The request for one sequence, made from a text and a voice."""

from dataclasses import dataclass

from voxpool.api.session import Session
from voxpool.errors import InvalidRequestError
from voxpool.request import MIN_PATCHES, SequenceRequest, runaway_limit

_MOST_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class Conditioning:
    """The voice to speak in. Latents are float32 `[frames, feat_dim]`."""

    reference: bytes = b""
    prompt: bytes = b""
    prompt_text: str = ""

    def __bool__(self) -> bool:
        return bool(self.reference or self.prompt)


def sequence_request(
    session: Session,
    text: str,
    voice: Conditioning,
    *,
    noise_key: int,
    temperature: float,
    cfg_value: float,
    max_patches: int | None,
    lead_seconds: float = 0.0,
) -> SequenceRequest:
    """Its length limit is the least of `max_patches`, the text's runaway limit and the positions that are left."""
    limit = session.pool.max_positions
    if len(voice.prompt_text) + len(text) > _MOST_CHARACTERS_A_TOKEN * limit:  # too long to be worth tokenising
        raise InvalidRequestError(f"The text is too long for one sequence: max_model_len is {limit} positions.")
    tokens = target_tokens = session.tokenizer.encode(text)
    if voice.prompt_text:
        # Without a space, the prompt's last word and the text's first would be read as one. Chinese needs none.
        joint = "" if max(voice.prompt_text[-1], text[:1]) >= "\u2e80" else " "
        tokens = session.tokenizer.encode(voice.prompt_text + joint + text)
    given = SequenceRequest(tokens, 0, 0, reference=voice.reference, prompt=voice.prompt)
    room = limit - given.num_positions(session.model.patch_bytes)
    wanted = min(runaway_limit(len(target_tokens)), max_patches or limit)
    if room < min(wanted, MIN_PATCHES):
        raise InvalidRequestError(
            f"The text and the voice take {limit - room} positions, which leaves no room for speech: "
            f"max_model_len is {limit}."
        )
    return SequenceRequest(
        tokens, min(wanted, room), noise_key, temperature, cfg_value, voice.reference, voice.prompt, lead_seconds
    )
