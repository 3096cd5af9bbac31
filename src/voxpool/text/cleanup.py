"""Keep the words and drop the decoration.

Every rule is local, because text is cleaned a segment at a time and emphasis or a link may span two.
"""

import html
import unicodedata

import regex

from voxpool.errors import InvalidRequestError

HINT = r"\{[A-Za-z][A-Za-z0-9ü: ]{0,80}\}"  # a pronunciation: {xin1} or {HH AH0 L OW1}
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u3001-\u303f\u30fc\uff01-\uff60]"  # written without spaces
_LINK_DEFINITION = r"\[[^\[\]^]{1,80}\]: <?(?:https?://|mailto:|[./#])\S+(?: \"[^\"]*\")?"  # [docs]: address "title"

_SPEAKABLE = regex.compile(r"(?!\p{Extended_Pictographic})[\p{L}\p{N}]")
# Joiners (U+200C and U+200D) stay: Persian and Indic spelling needs them.
_INVISIBLE = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\ufffc\ufffd]")
_EMOJI = (
    r"(?:(?![©®™])[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}][\ufe0e\ufe0f\u200d]*)+"
    r"|[\ufe0f\u20e3©®™•◦▪●■□★☆\u2500-\u259f]"
)
_INLINE_TAGS = "a|abbr|b|code|del|em|emphasis|font|i|ins|mark|prosody|s|say-as|small|speak|span|strong|sub|sup|u|voice"
_BLOCK_TAGS = "blockquote|br|details|div|h[1-6]|hr|img|li|ol|p|pre|summary|table|td|th|tr|ul"
_ATTRIBUTES = r"(?:\s+[\w:-]+=[^<>]{0,400})?\s*/?"
_RULES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<!--.{0,400}?-->", ""),
        (rf"(?i)</?(?:{_INLINE_TAGS}){_ATTRIBUTES}>", ""),
        (rf"(?i)</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}>", " "),
        (r"!\[(?=[^\]]{0,400}\]\()", ""),  # an image leaves its caption
        (r"\]\((?:[^()\s]|\([^()\s]*\))*(?: \"[^\"]*\")?\)", ""),  # a link leaves its words
        (r"(?<=(?<![\w\]])\[(?![0-9]+\])[^\[\]]{1,400})\]\[[^\[\]]{0,80}\]", ""),  # so does a reference
        (_LINK_DEFINITION, ""),
        (r"(?<=[.,;:!?\"”])(?:\[[0-9]{1,3}\])+", ""),  # citation marks
        (r"\[\^\w+\]:?|^\[[ xX]\] ", ""),  # footnote marks and check boxes
        (r"<?https?://(?:www\.)?([\w-]+(?:\.[\w-]+)*)(?:[/:?#][!-~]*[\w/=])?/?>?", r"\1"),  # an address leaves its site
        (r"\\(?=[*_#\[\]()`~.!$|-])", ""),
        (_EMOJI, " "),
        (r"(?<=[\d)] ?)\*(?=[\d(])(?<! \*)|(?<=[\d)] |\b[a-z] )\*(?= [\d(]| [a-z]\b)", "×"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"[*`\[\]]|~~|(?<![\p{L}\p{N}])_+|_+(?![\p{L}\p{N}])| #+$", ""),
        (r"_+", " "),
        (r"^\s*\||\|\s*$", ""),
        (r"\s*\|\s*", ", "),  # a table's cells
        (rf"(?<!{UNSPACED})[“„](?!{UNSPACED})|(?<!{UNSPACED})”(?!{UNSPACED})", '"'),
        (r"[‘’]", "'"),
        (r"\s+", " "),
        (r" (?=[,.!?](?: |$)|[，。！？])", ""),
    )
]
_FRONT_MATTER = regex.compile(
    r"\ufeff?(?:---[ \t]*\R[a-z][\w-]*:.{0,8000}?\R(?:---|\.\.\.)|\+\+\+\R.{0,8000}?\R\+\+\+)[ \t]*\R", regex.DOTALL
)
_ENTITY = regex.compile(r"&#?\w{2,8};")
_ENDING = regex.compile(r"(?r)[\s,;:，；：、،—–-]*(?P<closers>[\p{Pe}\p{Pf}\p{Pi}\"']*)$")
_FINISHED = regex.compile(r"(?r)[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\p{Pi}\"'*_\s\p{So}\ufe0f]*$")
_FULL_STOPS = ((regex.compile(rf"(?r){UNSPACED}\P{{L}}*$"), "。"), (regex.compile(r"(?r)\p{Devanagari}\P{L}*$"), "।"))


def is_speakable(text: str) -> bool:
    return _SPEAKABLE.search(text) is not None


def require_unicode(text: str, what: str = "text") -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The {what} is not valid Unicode: it has a lone surrogate at position {error.start}."
        ) from None


def drop_invisible(text: str) -> str:
    """Remove control characters, soft hyphens, byte order marks and the like. White space stays."""
    return str(_INVISIBLE.sub("", text))


def drop_front_matter(text: str) -> str:
    """Remove the YAML or TOML that a Markdown file may open with. It is the one rule that needs the whole text."""
    return text[found.end() :] if (found := _FRONT_MATTER.match(text)) else text


def strip_decoration(text: str) -> str:
    """Remove inline Markdown, HTML and emoji. Arithmetic and pronunciation hints stay."""
    text = unicodedata.normalize("NFC", text.strip())
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return " ".join(drop_invisible(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)).split())


def end_sentence(text: str) -> str:
    """Give text a sentence end, in place of a comma if need be: without one the model often drops the last syllable."""
    if _FINISHED.search(text):
        return text
    ending = _ENDING.search(text)
    body, closers = text[: ending.start()], str(ending["closers"])
    if _FINISHED.search(body):
        return body + closers
    return body + closers + next((stop for script, stop in _FULL_STOPS if script.search(body)), ".")
