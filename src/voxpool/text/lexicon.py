"""A caller's own pronunciations."""

from collections.abc import Iterator, Mapping

import regex

from voxpool.errors import InvalidRequestError
from voxpool.text.blocks import plain_text
from voxpool.text.characters import compose, drop_invisible, require_unicode
from voxpool.text.parse.inline import InlineMarkup
from voxpool.text.segment import Edit

MAX_ENTRY_LENGTH = 200
MAX_ENTRIES = 100_000
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# A token is a word, a number or any other character. Where no space marks a word's end, each letter is one.
_TOKEN = regex.compile(rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}\p{{N}}]|(?<=\d)[.,](?=\d))+|\S")
_LEADS_ON = regex.compile(r"[\p{Sentence_Terminal}…,;:，；、：—–-](?=.)")
_MARKDOWN = regex.compile(r"[*_`\[]")
_PLAIN_QUOTES = str.maketrans("‘’“”„", '\'\'"""')


class Lexicon:
    """Written words or phrases, and what to say for each.

    An entry in small letters matches in any case. One with a capital matches as it is written, and in all capitals.
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        if not isinstance(entries, Mapping):
            raise InvalidRequestError(f"The lexicon must map words to how they are said, not {type(entries).__name__}.")
        if len(entries) > MAX_ENTRIES:
            raise InvalidRequestError(f"The lexicon has {len(entries)} entries; the limit is {MAX_ENTRIES}.")
        self._layers: list[Lexicon] = [self]  # In order of precedence.
        self.entries = dict(checked_entry(*entry) for entry in entries.items())
        # "Al" must not change "AL", nor "Us" "US", so an entry of two letters is not also tried in capitals.
        in_capitals = {written.upper(): spoken for written, spoken in self.entries.items() if len(written) > 2}
        self._spoken = _as_cleaned(self.entries) | in_capitals | self.entries
        self._lengths: dict[str, set[int]] = {}  # For each token, the lengths of the entries that start with it.
        for written in self._spoken:
            self._lengths.setdefault(_TOKEN.match(written)[0].lower(), set()).add(len(written))
        self._openings = {key[: stop.end()].lower() for key in self.entries for stop in _LEADS_ON.finditer(key)}

    def over(self, base: "Lexicon") -> "Lexicon":
        """Return a lexicon in which these entries take precedence over those of `base`. Neither is copied."""
        both = Lexicon({})
        both._layers = self._layers + base._layers
        return both

    def find(self, text: str) -> Iterator[Edit]:
        """Give an edit for each entry in a text, from left to right. They cover whole words and never overlap.

        Where several entries start together, the longest wins.
        """
        text = text.translate(_PLAIN_QUOTES)
        tokens = list(_TOKEN.finditer(text))
        token_ends = {token.end() for token in tokens}
        position = 0
        for token in tokens:
            start = token.start()
            if start < position:
                continue
            ends = {start + length for layer in self._layers for length in layer._lengths.get(token[0].lower(), ())}
            for end in sorted(ends & token_ends, reverse=True):
                spoken = self._look_up(text[start:end])
                if spoken:
                    yield Edit(start, end, spoken)
                    position = end
                    break

    def may_go_on(self, text: str) -> bool:
        """Tell whether the punctuation that ends a text may be inside an entry, as in "Yahoo! News"."""
        if not any(layer._openings for layer in self._layers):
            return False
        tail = text[-MAX_ENTRY_LENGTH:].translate(_PLAIN_QUOTES).lower()
        endings = [tail[token.start() :] for token in _TOKEN.finditer(tail)]
        return any(not layer._openings.isdisjoint(endings) for layer in self._layers)

    def _look_up(self, written: str) -> str | None:
        """Return what is said for a word or a phrase, if it has an entry."""
        found = (layer._spoken.get(key) for layer in self._layers for key in (written, written.lower()))
        return next(filter(None, found), None)


def _as_cleaned(entries: Mapping[str, str]) -> dict[str, str]:
    """Return entries such as "user_id" and "M*A*S*H" as they look in a text that has lost its Markdown.

    Other entries are left out, and so is one that would keep under three letters or digits.
    """
    cleaned = {}
    for written, spoken in entries.items():
        if _MARKDOWN.search(written):
            inline = InlineMarkup(markdown=False)
            words = " ".join(plain_text(inline.feed([written]) + inline.close()).split())
            if sum(map(str.isalnum, words)) > 2:  # An entry for "A*" must not change every "A".
                cleaned[words] = spoken
    return cleaned


def checked_entry(written: object, spoken: object) -> tuple[str, str]:
    """Return both sides of an entry in the form that texts are brought to, or refuse the entry."""
    if not isinstance(written, str) or not isinstance(spoken, str):
        raise InvalidRequestError("The lexicon's words, and what is said for them, must be strings.")
    if max(len(written), len(spoken)) > MAX_ENTRY_LENGTH:
        raise InvalidRequestError(
            f"The lexicon's entry for {written[:40]!r} is over {MAX_ENTRY_LENGTH} characters long."
        )
    require_unicode(written + spoken, "lexicon")
    key, value = (" ".join(compose(drop_invisible(side)).split()) for side in (written, spoken))
    if not key or not value:
        raise InvalidRequestError(f"The lexicon's entry {written!r}: {spoken!r} has an empty side.")
    return key.translate(_PLAIN_QUOTES), value
