"""Notes, the marks that point to them, and the numbers of pages and lines. A narrator reads none of them."""

from collections.abc import Mapping

import regex
from selectolax.lexbor import LexborNode

# These are words of an element's `epub:type`, `role` or `class`.
_NOTES = frozenset(
    "footnote footnotes doc-footnote duokan-footnote-content endnote doc-endnote rearnote".split(),
)
_MARKS = frozenset(
    """pagebreak doc-pagebreak pagenum pageno page-number pagenumber x-ebookmaker-pageno noteref doc-noteref fnanchor
    footnote-ref footnote-reference backlink doc-backlink headerlink mw-editsection
    linenum linenumber line-number lineno lnum""".split()
)
_RAISED = frozenset("sup super superscript".split())
_RAISED_STYLE = regex.compile(r"vertical-align\s*:\s*super")
_WORD_S_NOTE = regex.compile(r"(?:foot|end)note-\d+")  # The id of a note in a page that was made from a Word file.

_LONGEST_MARK = 24  # In characters. Some books wrap a whole page in the element of its page break.
_SIGN = regex.compile(r"[\[(（〔【]\s*[注註]?\w{1,3}\s*[\])）〕】]|[*†‡§↩↑①-⑳]+\ufe0e?")
_SEVERAL_NUMBERS = regex.compile(r"\d{1,3}(?: ?[,–-] ?\d{1,3})+")
_ENDS_WORD = regex.compile(r"(?r)[\p{L}\p{Terminal_Punctuation}\p{Pe}\p{Pf}\"'…]$")
_ENDS_CLAUSE = regex.compile(r"(?r)[\p{Terminal_Punctuation}\p{Pf}\"]$")

_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_TO_PLAIN = str.maketrans(_DIGITS, "0123456789")
_RAISED_NUMBER = regex.compile(f"(?<![{_DIGITS}⁻])[{_DIGITS}]+")
_SHORT_WORDS = "am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|or|so|to|up|us|we"
# A raised number is a power after one of these: a number that is no year, a unit, a variable, or a sum in brackets.
_BASE = regex.compile(
    rf"(?r)(?:\d(?<!\b(?:1[0-9]|20)\d\d)|\d ?in|(?<![\p{{L}}'’])(?!(?i:{_SHORT_WORDS})$|I$)[A-Za-zµα-ω]{{1,2}}"
    r"|\b(?:sin|cos|tan|log|sec)|\([\w .]{0,20}[-−+×*/][^()]{0,20}\))$"
)


def is_note(attributes: Mapping[str, str], kinds: list[str]) -> bool:
    """Tell whether an element is the body of a note."""
    return not _NOTES.isdisjoint(kinds) or bool(_WORD_S_NOTE.fullmatch(attributes.get("id", "")))


def is_raised(tag: str, attributes: Mapping[str, str], kinds: list[str]) -> bool:
    """Tell whether an element's text is set above the line."""
    if tag == "span":
        return not _RAISED.isdisjoint(kinds) or bool(_RAISED_STYLE.search(attributes.get("style", "")))
    return tag == "sup"


def is_mark(node: LexborNode, tag: str, attributes: Mapping[str, str], kinds: list[str], before: str) -> bool:
    """Tell whether an element is a note's mark, or the number of a page or a line. `before` is the text before it."""
    is_declared = not _MARKS.isdisjoint(kinds) or (tag in ("a", "span", "sup") and is_note(attributes, kinds))
    is_link = tag == "a" and "#" in attributes.get("href", "")
    raised = is_raised(tag, attributes, kinds)
    if not (is_declared or is_link or raised):
        return False
    text = node.text().strip()
    if not 0 < len(text) <= _LONGEST_MARK:
        return False
    if is_declared or _SIGN.fullmatch(text):
        return True
    if is_link:
        is_set_on_word = text.isdigit() and _ENDS_WORD.search(before) is not None
        return len(text) <= 4 and (is_set_on_word or node.css_first("sup") is not None)
    # A plain raised number may be a power. `drop_raised_marks` decides that, as it does for plain text.
    is_letter_after_clause = len(text) == 1 and text.isalpha() and _ENDS_CLAUSE.search(before) is not None
    has_link = len(text) <= 4 and node.css_first("a[href*='#']") is not None
    return has_link or is_letter_after_clause or _SEVERAL_NUMBERS.fullmatch(text) is not None


def drop_raised_marks(text: str) -> str:
    """Remove each raised number that points to a note. Powers stay, and a fraction's numerator becomes plain."""

    def read(found: regex.Match) -> str:
        """Return what stands for one raised number."""
        before = text[max(0, found.start() - 50) : found.start()]
        after = text[found.end() : found.end() + 1]
        if after in ("/", "⁄"):
            return f" {found[0].translate(_TO_PLAIN)}"
        opens_word = not before[-1:].strip() and after.isalpha()  # As in ¹⁴C.
        return str(found[0]) if opens_word or _BASE.search(before) else ""

    return text if text.isascii() else str(_RAISED_NUMBER.sub(read, text))
