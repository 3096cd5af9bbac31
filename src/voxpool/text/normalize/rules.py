"""What a language's module is made of.

Rules claim stretches of the written text, and say how each is spoken. The first to claim a character keeps it. No rule
sees another's output, so every spoken word belongs to known written ones.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import regex

from voxpool.text.segment import Edit

Match: TypeAlias = regex.Match
# The words for the whole match; or those for its named groups, which leaves the rest to later rules; or None, to pass.
Reading = str | Mapping[str, str | None] | None
Reader = Callable[[Match], Reading]
_CONTEXT_LENGTH = 70


class Rules:
    """Patterns with the functions that read their matches, in order of precedence."""

    def __init__(self) -> None:
        self._rules: list[tuple[str, Reader]] = []

    @cached_property
    def compiled(self) -> list[tuple[regex.Pattern, Reader]]:
        """The rules. They are compiled at first use, since the calling process never needs most of them."""
        return [(regex.compile(pattern), reader) for pattern, reader in self._rules]

    def rule(self, pattern: str) -> Callable[[Reader], Reader]:
        """Return a decorator that adds its function as the reader of a pattern."""

        def add(reader: Reader) -> Reader:
            """Add the reader, and leave it as it is for further decorators."""
            self._rules.append((pattern, reader))
            return reader

        return add

    def constant(self, pattern: str, spoken: str) -> None:
        """Add a rule that always says the same words."""
        self._rules.append((pattern, lambda _: spoken))

    def keep(self, pattern: str) -> None:
        """Add a rule that leaves something unclear as it is, for the model."""
        self._rules.append((pattern, lambda found: str(found[0])))


@dataclass(frozen=True)
class LanguageRules:
    """All that the normaliser knows of one language. The four `say_` functions serve SSML's <say-as>."""

    code: str
    number_rules: list[Rules]
    say_digit: Callable[[str], str]
    say_cardinal: Callable[[str], str]
    say_ordinal: Callable[[str], str | None]
    say_date: Callable[[str, str, str], str | None]  # It takes the day, the month and the year, which may be empty.
    address_signs: Mapping[str, str]  # The names of the signs in an address that is spelled.
    word_rules: Rules = field(default_factory=Rules)  # These may apply to a text that has no digit.
    regional_rules: Mapping[str, Rules] = field(default_factory=dict)  # These are keyed by a region, such as "gb".

    def rules_for(self, code: str) -> list[Rules]:
        """Return the rules for a code such as "en-gb", in order of precedence."""
        regional = self.regional_rules.get(code.rpartition("-")[2])
        general = [self.word_rules, *self.number_rules]
        return [regional, *general] if regional else general


class Draft:
    """A text, which of its characters have been claimed, and the edits that were made of those."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.edits: list[Edit] = []
        self._claimed = bytearray(len(text))

    def keep(self, start: int, end: int) -> None:
        """Claim a range, and leave it as it is."""
        self._claimed[start:end] = b"\1" * (end - start)

    def say(self, start: int, end: int, spoken: str) -> None:
        """Claim a range, and have it said as `spoken`. That is an edit only if it differs from what is written."""
        self.keep(start, end)
        if spoken != self.text[start:end]:
            self.edits.append(Edit(start, end, spoken))

    def apply(self, rule_sets: Iterable[Rules], within: range) -> None:
        """Apply rules to the matches that end within a range. A reading that touches claimed text is dropped."""
        for rules in rule_sets:
            for pattern, reader in rules.compiled:
                for found in pattern.finditer(self.text):
                    if found.end() - 1 in within and 0 in self._claimed[found.start() : found.end()]:
                        self._claim(found, reader(found))

    def _claim(self, found: Match, reading: Reading) -> None:
        """Make a reading's edits, unless it lacks words for a group or would touch what is already claimed."""
        groups = {0: reading}.items() if reading is None or isinstance(reading, str) else reading.items()
        claims = [(*found.span(group), spoken) for group, spoken in groups if found[group]]
        if all(spoken is not None and 1 not in self._claimed[start:end] for start, end, spoken in claims):
            for start, end, spoken in claims:
                self.say(start, end, spoken or "")


class Cue:
    """A test of the words around a match. It is true if `before` ends at its start, or `after` starts at its end."""

    def __init__(self, *, before: str = "(*FAIL)", after: str = "(*FAIL)") -> None:
        self._before = rf"(?ir)(?:{before})\Z"
        self._after = rf"(?i){after}"

    @cached_property
    def _patterns(self) -> tuple[regex.Pattern, regex.Pattern]:
        """The two patterns, compiled at first use."""
        return regex.compile(self._before), regex.compile(self._after)

    def __call__(self, found: Match) -> bool:
        before, after = self._patterns
        start, end = found.span()
        if before.search(found.string[max(0, start - _CONTEXT_LENGTH) : start]):
            return True
        return after.match(found.string[end : end + _CONTEXT_LENGTH]) is not None


def looks_like_fraction(top: int, bottom: int) -> bool:
    """Tell whether two numbers with a slash are likelier a fraction than a date or a score, as 3/4 is and 3/15 not."""
    return top < bottom and (bottom <= 10 or bottom == 16 or bottom > 31 or top > 12)


def any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches the longest of `words`."""
    return f"(?:{'|'.join(map(regex.escape, sorted(words, key=len, reverse=True)))})"
