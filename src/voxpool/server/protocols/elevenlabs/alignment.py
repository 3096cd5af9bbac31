"""Times for characters, which is how ElevenLabs' clients get those of words, and the messages' share of the audio."""

import base64
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from voxpool.text.characters import UNSPACED
from voxpool.text.subtitles import Word

_NEEDS_NO_SPACE = regex.compile(rf"{UNSPACED}|[\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]")
_PIECE_BYTES = 1 << 15  # Clients limit the size of a message or a line, some to 64 KiB.


class Character(NamedTuple):
    """A character, and when it is heard: in milliseconds of the audio delivered."""

    text: str
    start: int
    end: int


class CharacterTimer:
    """Shares each word's time evenly among its characters, and keeps them until they are sent.

    A space follows each word at once, since clients take a word to be complete only when they see one.
    """

    def __init__(self) -> None:
        self._unsent: list[Character] = []
        self._latest = Character(" ", 0, 0)

    def add(self, words: Iterable[Word]) -> None:
        """Time the characters of the next words, with a space after each word unless its script has none."""
        for word in words:
            step = (word.end - word.start) / max(1, len(word.text))
            for index, text in enumerate(word.text):
                start = word.start + index * step
                self._append(Character(text, round(1000 * start), round(1000 * (start + step))))
            if not _NEEDS_NO_SPACE.match(self._latest.text):
                self.end_word()

    def end_word(self) -> None:
        """Add a space that takes no time, unless the last character is one."""
        if self._latest.text != " ":
            self._append(Character(" ", self._latest.end, self._latest.end))

    def take(self) -> list[Character]:
        """Remove and return the characters that are waiting."""
        unsent = self._unsent
        self._unsent = []
        return unsent

    def pair_with(self, audio: bytes) -> Iterator[tuple[str, list[Character]]]:
        """Cut audio into pieces for messages, in base64. The first piece takes the characters that are waiting.

        With no audio there is no piece, and they go on waiting.
        """
        for start in range(0, len(audio), _PIECE_BYTES):
            yield base64.b64encode(audio[start : start + _PIECE_BYTES]).decode(), self.take()

    def _append(self, character: Character) -> None:
        """Keep a character until it is taken."""
        self._unsent.append(character)
        self._latest = character


def http_alignment(characters: list[Character]) -> dict[str, object]:
    """Return the fields in which the HTTP routes time characters: in seconds from the start of the speech.

    With no characters, the fields are null.
    """
    alignment = {
        "characters": [character.text for character in characters],
        "character_start_times_seconds": [character.start / 1000 for character in characters],
        "character_end_times_seconds": [character.end / 1000 for character in characters],
    }
    return dict.fromkeys(("alignment", "normalized_alignment"), alignment if characters else None)


def socket_alignment(characters: list[Character], origin: int) -> dict[str, object]:
    """Return the fields in which the WebSockets time characters: in milliseconds after `origin`.

    With no characters, the fields are null.
    """
    alignment = {
        "chars": [character.text for character in characters],
        "charStartTimesMs": [character.start - origin for character in characters],
        "charDurationsMs": [character.end - character.start for character in characters],
    }
    return dict.fromkeys(("alignment", "normalizedAlignment"), alignment if characters else None)
