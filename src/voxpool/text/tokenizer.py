"""Text to token ids, the way that the models were trained."""

import json
import re
from pathlib import Path

import tokenizers

from voxpool.checkpoint.files import read_json
from voxpool.errors import CheckpointError
from voxpool.text.characters import require_unicode

_CHINESE_WORD = re.compile("[\u4e00-\u9fff]{2,}")
_ENCODED_CHARACTER = re.compile(r"\S|(?<=\S)\s+(?=\S)")  # A run of white space is encoded as one space.


class Tokenizer:
    """The tokenizer in a model's folder."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        path = folder / "tokenizer.json"
        # Without the added tokens, marker strings such as <|audio_start|> in a user's text stay plain text.
        description = read_json(path) | {"added_tokens": [], "truncation": None, "padding": None}
        try:
            self._bpe = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # The library raises a plain Exception.
            raise CheckpointError(f"{path} is not a tokenizer: {error}.") from None
        if isinstance(self._bpe.model, tokenizers.models.BPE):
            # Its cache is meant for words, but here a whole sentence is one word, and 10,000 of them take 50 MiB.
            self._bpe.model._resize_cache(0)
        vocabulary: dict[str, int] = self._bpe.get_vocab()
        largest = max(vocabulary.values(), default=0)
        if largest >= vocab_size:
            raise CheckpointError(f"{path} has ids up to {largest}, but the model has only {vocab_size} tokens.")

        # Training saw Chinese with a token for each character, although the vocabulary has whole words.
        self._chinese_words: dict[int, list[int]] = {}
        for piece, piece_id in vocabulary.items():
            word = piece.replace("▁", "")
            if _CHINESE_WORD.fullmatch(word) and word in vocabulary:
                self._chinese_words[piece_id] = [vocabulary.get(character, 0) for character in word]

    def encode(self, text: str) -> list[int]:
        """Return a text's token ids. A run of white space counts as one space."""
        require_unicode(text)
        pieces = self._bpe.encode(" ".join(text.split()), add_special_tokens=False).ids
        return [token for piece in pieces for token in self._chinese_words.get(piece, (piece,))]

    def ends(self, text: str) -> list[int]:
        """Return, for each token that `encode` gives, the offset in `text` at which it ends."""
        character_ends = [found.end() for found in _ENCODED_CHARACTER.finditer(text)]
        pieces = self._bpe.encode(" ".join(text.split()), add_special_tokens=False)
        ends = []
        for piece, (_, end) in zip(pieces.ids, pieces.offsets, strict=True):
            num_tokens = len(self._chinese_words.get(piece, (piece,)))
            ends += [character_ends[max(0, index)] for index in range(end - num_tokens, end)]
        return ends
