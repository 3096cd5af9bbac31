"""Inline Markdown, and the marks that plain text shares with it: the words stay, and the decoration goes.

Every rule looks at one mark and its neighbours, and none waits for the mark's partner. So the first sentence of a long
passage in bold, or of a long link, can be spoken before the passage ends.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import regex

from voxpool.text.blocks import Block, Language, Pause, Span, Wrap
from voxpool.text.characters import SOUND_TAG, may_end_here

_HISTORY_LENGTH = 410  # No rule looks further back.
_SHORT = 1024  # Text that is held back is cheap to search again up to this length.


class _Rule:
    """A pattern that begins with the character `mark`, and the text that replaces its match."""

    def __init__(self, mark: str, pattern: str, replacement: str | Callable[[regex.Match], str] = "") -> None:
        self.mark = mark
        self._pattern = pattern
        self._replacement = replacement

    @cached_property
    def pattern(self) -> regex.Pattern:
        """The compiled pattern."""
        return regex.compile(self._pattern)

    @cached_property
    def undecided(self) -> regex.Pattern:
        """A pattern that never matches fully, and matches partly if `pattern` had to look at the end of the text."""
        return regex.compile(rf"(?>{self._pattern})[\s\S](*FAIL)")

    def replace(self, found: regex.Match) -> str:
        """Return the text that stands for a match."""
        return self._replacement if isinstance(self._replacement, str) else self._replacement(found)


_LATEX = {"times": "×", "cdot": "×", "div": "÷", "pm": "±", "le": "≤", "leq": "≤", "ge": "≥", "geq": "≥", "neq": "≠"}


def _read_formula(found: regex.Match) -> str:
    """Return simple LaTeX as the signs and words that the normaliser reads."""
    text = regex.sub(r"\\frac\{(\w+)\}\{(\w+)\}", r"\1/\2", found["formula"])
    text = regex.sub(r"\\([a-z]+)", lambda command: f" {_LATEX.get(command[1], command[1])} ", text)
    text = regex.sub(r"(?<=[_^]| sqrt )\{([\w+-]+)\}", r"\1", text)
    return str(text.replace("_", " ").replace("*", "×"))


_DESTINATION = r"(?:<[^<>]{0,2000}>|(?:[^()\s]++|\([^()\s]*+\))*+)"
_TITLE = r"""(?: (?:"[^"]{0,400}"|'[^']{0,400}'))?"""
_MARKDOWN_RULES = [
    # LaTeX stands between dollar signs. Prices differ: they have words between them, or a number after the second sign.
    _Rule(
        "$",
        r"(?<![\w\\$])(?P<signs>\$\$?)(?=[^\s$])(?P<formula>(?:\\[a-z]++|(?!\p{L}{3})[^$\p{Han}]){1,120}?)"
        r"(?<![\s\\(/-])(?P=signs)(?![\w$])",
        _read_formula,
    ),
    # An image leaves its caption, and a link its words, also if it is written as [words][name].
    _Rule("!", r"!(?=\[[^\]]{0,400}\]\()"),
    _Rule("]", rf"\]\({_DESTINATION}{_TITLE}\)"),
    _Rule("]", r"\](?<=(?<![\w\]])\[(?![0-9]+\])[^\[\]]{1,400}\])\[[^\[\]]{0,80}\]"),
    # This defines such a name. Markdown would also take "[Anna]: Hello." for a definition, and lose its words.
    _Rule("[", rf"\[[^\[\]^]{{1,80}}\]: <?(?:(?:https?://|mailto:|[./#])\S++|\S+\.(?:html?|md)\b\S*+){_TITLE}"),
    _Rule("[", r"\[\^[^\s\[\]]{1,60}\]"),  # The mark of a footnote.
    _Rule("【", r"【\d{1,3}(?::\d{1,3})?†[^【】]{0,80}】"),  # OpenAI's models cite a source so.
    _Rule("[", r"(?<![^\n])\[[ xX]\] "),  # A check box.
    _Rule("\\", r"\\(?=[*_#\[\]()`~.!$|<>+\n-]| \w+ )"),  # An escape. A word in angle brackets has lost those by now.
    _Rule("#", r"(?<= )#++(?=\n)"),  # The end of a heading.
    _Rule("{", r"(?<= )\{(?:-|[#.][a-z][^{}]{0,200})\}(?=\n)"),  # A heading's attributes, as in "{#intro}".
]
_PLAIN_TEXT_RULES = [
    # Phonemes in square brackets are a pronunciation hint.
    _Rule(
        "[",
        r"\[(?=[A-Z ]{0,80}[AEIOU][A-Z][012])((?:[A-Z]{1,2}[012]? ){1,20}[A-Z]{1,2}[012]?)\]",
        lambda found: f"{{{found[1]}}}",
    ),
    # VoxCPM2 makes these sounds if they keep their brackets. Other models' users write them in other words.
    _Rule("[", SOUND_TAG, lambda found: str(found[0])),
    _Rule("[", r"\[(?i:laugh(?:s|ter)?)\](?!\()", "[laughing]"),
    _Rule("[", r"\[(?i:sigh(?:s|ing))\](?!\()", "[sigh]"),
    # These are citation marks, as in "Paris[12]". An index, as in `items[1]`, is followed by a backtick or by "=".
    _Rule("[", r"(?<=[.,;:!?\"”)]|\p{Ll}{3}|(?!第)\p{Han})(?:\[(?:[1-9][0-9]{0,2}|[A-Z*†])\]){1,30}(?![`(]| ?=)"),
    _Rule("[", r"(?<=\w)\[(?=\w)", " "),
    _Rule("[", r"\["),
    _Rule("]", r"\]"),
    # A web address leaves its site. It ends where Chinese or a table's next cell follows without a space.
    *(
        _Rule(
            mark,
            r"<?https?://(?:www\.)?([\w-]++(?:\.[\w-]++)*+)"
            r"(?:[/:?#](?:(?!\]\(|\|)[!-~\p{Latin}])*[\p{Latin}0-9_/=])?/?>?",
            lambda found: str(found[1]),
        )
        for mark in "<h"
    ),
    # A star between operands multiplies. Any other is emphasis.
    _Rule("*", r"(?<=[\d)])\*(?=[\d(])|(?<=[\d)%] |\b[a-z] )\*(?= \p{Sc}?[\d(]| [a-z](?!\w))", "×"),
    _Rule("*", r"(?<=[\w)%] )\*(?= (?!FROM)[\w(\p{Sc}])(?:(?<==[^\n]{1,60})|(?=[^=\n]{1,30}=))", "×"),
    _Rule("*", r"(?<=(?<![\w*])\d+)\*(?=[a-z](?!\w))|(?<=(?<![\w*])[a-z])\*(?=[\d(])", "×"),
    # Between two letters, a star outside an equation more often hides a letter of a rude word.
    _Rule("*", r"(?<=(?<![\w*])[a-z])\*(?=[a-z](?!\w))(?:(?<==[^\n]{1,60})|(?=[^=\n]{1,30}=))", "×"),
    _Rule("*", r"(?<=\b(?i:press|dial) )\*(?=\d*(?:[ #\n]|[.,]\s))", " star "),  # It is a telephone's key.
    _Rule("*", r"(?<=\d)\*\*(?=\d)", "^"),
    _Rule("*", r"\*"),
    _Rule("`", "`"),
    _Rule("~", "~~+"),
    # An underscore at a word's edge is emphasis. Inside a name it parts words, except in an e-mail address.
    _Rule("_", r"(?<![\p{L}\p{N}])_++|_++(?![\p{L}\p{N}])"),
    _Rule("_", r"_++(?![\w.+&-]{0,64}@)", " "),
    # A bar between a table's cells becomes a comma, unless it is at the table's edge or follows punctuation.
    _Rule("|", r"(?<=(?:^|[\n\p{Terminal_Punctuation}]) {0,8})\|[ |]*+|\|[ |]*+(?=\n)", " "),
    _Rule("|", r"\|[ |]*+", ", "),
]


def _by_mark(rules: list[_Rule]) -> dict[str, list[_Rule]]:
    """Group rules by their first character, each group in order of precedence."""
    return {mark: [rule for rule in rules if rule.mark == mark] for mark in {rule.mark for rule in rules}}


_WITH_MARKDOWN = _by_mark(_MARKDOWN_RULES + _PLAIN_TEXT_RULES)
_WITHOUT_MARKDOWN = _by_mark(_PLAIN_TEXT_RULES)
_MARK = regex.compile(r"[$\[\]【\\#<*`~_|{]|!(?=\[|\Z)|h(?<![A-Za-z]h)(?=ttp|t{0,2}\Z)")
_ONLY_EMPHASIS = regex.compile(r"[*_`~]+\s*")


class InlineMarkup:
    """Removes inline decoration from the strings among blocks, holding back only a mark whose meaning is undecided.

    Without `markdown`, it keeps to the marks that books in other formats carry too, such as "[1]" and "_emphasis_".
    """

    def __init__(self, *, markdown: bool) -> None:
        self._rules = _WITH_MARKDOWN if markdown else _WITHOUT_MARKDOWN
        self._history = ""  # The text that has been read, as it was written, with "\n" for a pause.
        self._unread = ""
        self._searched_length = 0  # How long the unread text was when it was last searched.

    def feed(self, blocks: Iterable[Block]) -> list[Block]:
        """Take more blocks, and return those that are now certain."""
        result: list[Block] = []
        for block in blocks:
            if isinstance(block, str):
                self._unread += block
            elif isinstance(block, Wrap | Span):
                result += [*self._read(following=block.text), block]
            elif isinstance(block, Language):
                result += [*self._read(following=""), block]
            else:
                result += [*self._read(following="\n" if isinstance(block, Pause) else " "), block]
        # To search a long address again for each piece would cost the square of its length.
        if self._searched_length < _SHORT or len(self._unread) > 1.25 * self._searched_length:
            result += self._read(following=None)
        return result

    def rest(self) -> list[Block]:
        """Return what is certain, and also what was held back if that ends a clause or is only marks of emphasis."""
        blocks = self._read(following=None)
        looks_complete = may_end_here(self._unread) or _ONLY_EMPHASIS.fullmatch(self._unread)
        return blocks + self.flush() if looks_complete else blocks

    def flush(self) -> list[Block]:
        """Return all that was held back, unless it may be the address of a link."""
        blocks = self._read(following=None)
        may_be_link = self._unread == "]" or self._unread.startswith("](")
        return blocks if may_be_link else blocks + self._read(following="")

    def close(self) -> list[Block]:
        """Return the last blocks."""
        return self._read(following="\n")

    def _read(self, following: str | None) -> list[Block]:
        """Consume the unread text, and return it with the rules applied.

        `following` is what comes after it. With None that is not yet known, and an undecided mark stays unread.
        """
        text = self._history + self._unread + (following or "")
        position = len(self._history)
        end = position + len(self._unread)
        parts = []
        while position < end:
            mark = _MARK.search(text, position, end)
            if not mark:
                parts.append(text[position:end])
                position = end
                break
            parts.append(text[position : mark.start()])
            position = mark.start()
            decision = self._decide(text, position, may_wait=following is None)
            if decision is None:
                break
            replacement, position = decision
            parts.append(replacement)
        read = text[:position] if following is None else text
        self._history = read[-_HISTORY_LENGTH:]
        self._unread = text[position:end]
        self._searched_length = len(self._unread)
        words = "".join(parts)
        return [words] if words else []

    def _decide(self, text: str, position: int, may_wait: bool) -> tuple[str, int] | None:
        """Return what replaces the mark at `position` and where that ends, or None if more text could change it."""
        for rule in self._rules.get(text[position], ()):
            if may_wait and rule.undecided.match(text, position, partial=True):
                return None
            found = rule.pattern.match(text, position)
            if found:
                return rule.replace(found), found.end()
        return text[position], position + 1
