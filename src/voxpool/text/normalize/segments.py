"""From a segment's written words to its spoken ones: aliases first, then the lexicon, then numbers and symbols."""

from dataclasses import dataclass, field

import regex

from voxpool.text.blocks import Language, Span
from voxpool.text.characters import HINT, SOUND_TAG, UNSPACED, compose
from voxpool.text.language import AUTO
from voxpool.text.normalize.detect import may_have_rules
from voxpool.text.normalize.normalizer import Normalizer, Question
from voxpool.text.normalize.registry import NEEDS_RULES
from voxpool.text.options import TextOptions
from voxpool.text.segment import Edit, TextSegment, apply_edits
from voxpool.text.split.splitter import WrittenSegment

_CONTEXT_LENGTH = 1000  # So much of the text around a segment tells its language.
_CUE_LENGTH = 80  # So much of the text before a segment may say what its numbers are.
_VERBATIM = regex.compile(f"{HINT}|{SOUND_TAG}")
_ALREADY_TIDY = regex.compile(r" ?(?:[A-Za-z0-9,.!?:;'\"%()$-]++(?: (?![ ,.!?]))?)*+")
_EMOJI = (
    r"(?:(?![©®™])[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}][\ufe0e\ufe0f\u200d]*)+"
    r"|[\ufe0f\u20e3©®™•◦▪●■□★☆\u2500-\u259f]"
)
_TIDYING = [
    (regex.compile(_EMOJI), " "),
    (regex.compile(rf"[“„”](?<!{UNSPACED}.)(?!{UNSPACED})"), '"'),
    (regex.compile("[‘’]"), "'"),
    (regex.compile(r"\s{2,}"), " "),
    (regex.compile(r" (?=[,.!?](?: |$)|[，。！？])"), ""),
]


@dataclass
class _Written:
    """A segment's text, with the places of its spans and of its changes of language."""

    text: str = ""
    spans: list[tuple[int, int, Span]] = field(default_factory=list)
    languages: list[tuple[int, str | None]] = field(default_factory=list)


class SegmentNormalizer:
    """Puts the segments of one text into spoken words, in order. `sample` is that text's start, if it is known."""

    def __init__(self, options: TextOptions, normalizer: Normalizer, sample: str = "") -> None:
        self._options = options
        self._normalizer = normalizer
        self._language = None if options.language == AUTO else options.language
        self._sample = sample[:_CONTEXT_LENGTH]
        self._before = ""

    async def normalize(self, segment: WrittenSegment) -> TextSegment:
        """Return a segment with its spoken words, and remember its text as the context of the next.

        Only one that has something to normalise goes to another process.
        """
        written = self._join(segment)
        text = written.text
        fixed = [found.span() for found in _VERBATIM.finditer(text)]
        edits = [Edit(start, end, span.alias) for start, end, span in written.spans if span.alias is not None]
        if self._options.lexicon:
            taken = {place for start, end, *_ in (*fixed, *written.spans) for place in range(start, end)}
            entries = self._options.lexicon.find(text)
            edits += [entry for entry in entries if taken.isdisjoint(range(entry.start, entry.end))]
        fixed += [(edit.start, edit.end) for edit in edits]

        say_as = [(start, end, span.say_as, span.format) for start, end, span in written.spans if span.alias is None]
        if say_as or (self._options.normalize and _needs_process(written, fixed)):
            around = self._sample if len(self._before) < len(self._sample) else self._before
            before = self._before[-_CUE_LENGTH:]
            question = Question(text, self._options.normalize, written.languages, fixed, say_as, before, around)
            edits += await self._normalizer.ask(question)
        self._before = f"{self._before}\n{text}"[-_CONTEXT_LENGTH:]

        edits = _keep_words_apart(text, sorted(edits))
        spoken = apply_edits(text, edits)
        return TextSegment(text, spoken, segment.pause, segment.speaker, tuple(edits), segment.continued)

    def _join(self, segment: WrittenSegment) -> _Written:
        """Join a segment's blocks into one text, without emoji and typographic quotes if it is to be normalised."""
        written = _Written(languages=[(0, self._language)])
        for block in segment.blocks:
            offset = len(written.text)
            if isinstance(block, Language):
                written.languages.append((offset, block.code or self._language))
            elif isinstance(block, Span):
                written.spans.append((offset, offset + len(block.text), block))
                written.text += block.text
            else:
                text = _tidy(block) if self._options.normalize else block
                written.text += text.lstrip() if written.text[-1:] in ("", " ") else text
        written.text = written.text.rstrip()
        return written


def may_need_normalizing(text: str) -> bool:
    """Tell whether a text has a digit, or anything else that some language's rules would change."""
    return any(pattern.search(text) for pattern in NEEDS_RULES)


def _needs_process(written: _Written, fixed: list[tuple[int, int]]) -> bool:
    """Tell whether the rules may change a segment outside its fixed ranges. For most sentences they cannot."""
    unfixed = apply_edits(written.text, [Edit(start, end, " ") for start, end in sorted(fixed)])
    return may_need_normalizing(unfixed) and any(may_have_rules(written.text, code) for _, code in written.languages)


def _tidy(text: str) -> str:
    """Compose accents, straighten quotes, and remove emoji, ornaments such as © and ★, and surplus spaces."""
    if _ALREADY_TIDY.fullmatch(text):
        return text
    text = compose(text)
    for pattern, replacement in _TIDYING:
        text = pattern.sub(replacement, text)
    return text


def _keep_words_apart(text: str, edits: list[Edit]) -> list[Edit]:
    """Add spaces to edits whose Latin words would run into their neighbours, as "MP3" would into "MPthree"."""
    result: list[Edit] = []
    for index, (start, end, spoken) in enumerate(edits):
        follows_edit = result and result[-1].end == start
        precedes_edit = index + 1 < len(edits) and edits[index + 1].start == end
        before = result[-1].spoken[-1:] if follows_edit else text[start - 1 : start]
        if _is_latin(spoken[:1]) and (_is_latin(before) or before in (",", ":", "?", "!")):
            spoken = f" {spoken}"
        if _is_latin(spoken[-1:]) and not precedes_edit and _is_latin(text[end : end + 1]):
            spoken = f"{spoken} "
        result.append(Edit(start, end, spoken))
    return result


def _is_latin(character: str) -> bool:
    """Tell whether a character is a Latin letter or a digit."""
    return character.isalnum() and character < "\u0370"
