"""What the elements of SSML and HTML mean for speech. The text parser and the readers of files all drive this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import regex

from voxpool.text.blocks import LINE, PARAGRAPH, SENTENCE, Block, Language, Pause, Span, Speaker
from voxpool.text.language import language_code
from voxpool.text.parse.phonemes import pronunciation_hint
from voxpool.text.parse.vocabulary import INLINE

_PAUSES = {
    **dict.fromkeys("article blockquote h1 h2 h3 h4 h5 h6 hr ol p pre section table title ul".split(), PARAGRAPH),
    **dict.fromkeys("address aside body br caption center dd details div dt figcaption figure".split(), LINE),
    **dict.fromkeys("footer header li main summary tr".split(), LINE),
}
_SAID_WHOLE = frozenset("phoneme ruby say-as spell sup".split())
_MAX_SPAN_LENGTH = 400  # Past this, the closing tag is taken to be missing.
_MAX_DEPTH = 64
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_EXPONENT = regex.compile(r"[-−]?[0-9]+")
_SUPERSCRIPTS = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}")


class _Scope(NamedTuple):
    """An open element, with the language and the speaker that hold inside it."""

    name: str
    language: str | None
    speaker: str | None


@dataclass
class _Gathering:
    """An open element that is said as a whole, and its content so far."""

    name: str
    attributes: Mapping[str, str]
    text: str = ""
    reading: str | None = None  # The content of a ruby's <rt>, once that has opened.


class Elements:
    """Turns tags and text into blocks. Call `start`, `text` and `end` in order, and `drain` at any time."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._scopes = [_Scope("", None, None)]
        self._gathering: _Gathering | None = None
        self._last_character = ""  # The last one since a pause that was not white space.

    @property
    def in_ssml(self) -> bool:
        """Whether a <speak> element is open."""
        return any(scope.name == "speak" for scope in self._scopes)

    @property
    def language(self) -> str | None:
        """The language that the open elements name, if they name one."""
        return self._scopes[-1].language

    def drain(self) -> list[Block]:
        """Return the blocks that have been made since the last call."""
        blocks = self._blocks
        self._blocks = []
        return blocks

    def add(self, block: Block) -> None:
        """Put a block after all that has come. That ends an element that is being gathered."""
        self.finish()
        self._blocks.append(block)
        if isinstance(block, Pause):
            self._last_character = ""

    def text(self, text: str) -> None:
        """Take some text from between two tags. A gathered element that grows too long becomes plain text."""
        self._last_character = text.rstrip()[-1:] or self._last_character
        element = self._gathering
        if element is None:
            self._blocks.append(text)
        elif len(element.text) + len(element.reading or "") + len(text) > _MAX_SPAN_LENGTH:
            self._gathering = None
            self._blocks.append(element.text + (element.reading or "") + text)
        elif element.reading is None:
            element.text += text
        else:
            element.reading += text

    def phonemes(self, ipa: str) -> None:
        """Take a word that is written only as its sounds, in IPA with bars between them."""
        written = ipa.replace("|", "")
        self.add(Span(written, alias=pronunciation_hint(ipa, "ipa") or written))

    def start(self, name: str, attributes: Mapping[str, str]) -> None:
        """Take an opening tag. A table's cell gets a comma before it, unless it opens a row or follows punctuation."""
        if name in ("rb", "rt") and self._gathering and self._gathering.reading is not None:
            self.end("rt")  # HTML lets this closing tag be left out.
        if name in ("td", "th") and self._last_character and not _PUNCTUATION.match(self._last_character):
            self.text(",")
        self._separate(name)
        self._open_scope(name, attributes)
        if self._gathering is None:
            is_spelled = name == "expr" and attributes.get("type") == "spell"  # LiveKit writes <spell> so.
            if name in _SAID_WHOLE or is_spelled or (name == "sub" and "alias" in attributes):
                self._gathering = _Gathering(name, attributes)
        elif name == "rt":
            self._gathering.reading = ""

    def end(self, name: str) -> None:
        """Take a closing tag. It also closes the elements inside it that are still open."""
        element = self._gathering
        if element and name in (element.name, "rt"):
            self.finish()
            if name == "rt":  # A ruby may hold several words, each with its reading.
                self._gathering = _Gathering(element.name, element.attributes)
        depths = [depth for depth, scope in enumerate(self._scopes) if scope.name == name]
        if depths:
            self._change_scopes(self._scopes[: depths[-1]])
        self._separate(name)

    def finish(self) -> None:
        """End the element that is being gathered, if there is one, and queue its block for `drain`."""
        element = self._gathering
        if element is None:
            return
        self._gathering = None
        if element.text[:1].isspace():
            self._blocks.append(" ")
        self._blocks.append(self._read_whole(element))
        if element.text[-1:].isspace():
            self._blocks.append(" ")

    def _read_whole(self, element: _Gathering) -> Block:
        """Return the block for an element that is said as a whole."""
        text = " ".join(element.text.split())
        attributes = element.attributes
        if element.name == "sub":
            alias = " ".join(attributes["alias"].split())[:_MAX_SPAN_LENGTH]
            return Span(text or alias, alias=alias)
        if element.name == "say-as":
            return Span(text, say_as=attributes.get("interpret-as", "").lower(), format=attributes.get("format", ""))
        if element.name in ("spell", "expr"):
            return Span(text, say_as="characters")
        if element.name == "phoneme":
            sounds = attributes.get("ph", "")[:_MAX_SPAN_LENGTH]
            hint = pronunciation_hint(sounds, attributes.get("alphabet", "ipa"), text, self._scopes[-1].language)
            return Span(text or sounds, alias=hint) if hint else text
        if element.name == "sup" and _EXPONENT.fullmatch(text):  # As plain digits, 10² would become 102.
            return text.translate(_SUPERSCRIPTS)
        if element.reading and _KANA.search(element.reading):  # A reading in pinyin is no better than the characters.
            reading = "".join(element.reading.split())
            return Span(text or reading, alias=reading)  # It has no text if all the words came before all the readings.
        return text

    def _separate(self, name: str) -> None:
        """Give the pause or the space that stands at either end of an element."""
        if name in _PAUSES:
            self.add(_PAUSES[name])
        elif name == "s" and self.in_ssml:  # In HTML, <s> strikes words out.
            self.add(SENTENCE)
        elif name not in INLINE:
            self.text(" ")

    def _open_scope(self, name: str, attributes: Mapping[str, str]) -> None:
        """Enter an element's language and speaker. Past `_MAX_DEPTH` open elements, they are ignored."""
        outer = self._scopes[-1]
        language = language_code(attributes.get("xml:lang") or attributes.get("lang") or "")
        speaker = attributes.get("name", "").strip() if name == "voice" else None
        scope = _Scope(name, language or outer.language, speaker or outer.speaker)
        changes_something = name == "speak" or scope.language != outer.language or scope.speaker != outer.speaker
        # An element that changes nothing is tracked only if its closing tag could be taken for an outer element's.
        has_namesake = any(name == other.name for other in self._scopes)
        if (changes_something or has_namesake) and len(self._scopes) < _MAX_DEPTH:
            self._change_scopes([*self._scopes, scope])

    def _change_scopes(self, scopes: list[_Scope]) -> None:
        """Make these the open elements, and give a block for each thing that this changes."""
        old = self._scopes[-1]
        new = scopes[-1]
        self._scopes = scopes
        if new.speaker != old.speaker:
            self.add(Speaker(new.speaker))
        if new.language != old.language:
            self._blocks.append(Language(new.language))
