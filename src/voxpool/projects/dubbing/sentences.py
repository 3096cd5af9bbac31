"""From cues to sentences: what is said, by whom, and when it is due."""

import html
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import regex

from voxpool.errors import NothingToSpeakError
from voxpool.projects.dubbing.cues import Cue
from voxpool.text.characters import COLOUR_CODE, drop_invisible, is_speakable, join_texts
from voxpool.text.parse.labels import speaker_key

logger = logging.getLogger("voxpool.projects")

_MAX_GAP_SECONDS = 1.0  # Between two cues of one sentence.
_MAX_SENTENCE_SECONDS = 20.0  # A longer sentence starts afresh at a cue, or it would drift from the picture.
_MAX_SCROLL_GAP_SECONDS = 0.05  # Between a caption and the one that takes over its lines.
_MAX_SCROLLED_LINES = 4
_MAX_CHARACTERS_PER_STOP = 1000  # Subtitles with fewer full stops do not mark the ends of their sentences.
_EXAMPLES_SHOWN = 5

_RUBY_TEXT = regex.compile(r"(?i)<rt>[^<]{0,200}(?:</rt>)?")
_LINE_BREAK = regex.compile(r"(?i:<br\s*/?>)|\\[Nn]")
_STYLING = regex.compile(
    r"(?i)<\s*/?\s*(?:[ibusc]|em|strong|font|span|lang|ruby)(?:\.[^\s<>]{0,200}|\s+\w+\s*=[^<>]{0,200})?\s*>"
    r"|<lang\s[^<>]{0,40}>|</v>|<[\d:.]{5,15}>|\{\\[^{}]{0,200}\}|\{/?[ibu]\}|\{[yc]:[^{}]{0,20}\}|[♪♫♬♩]"
)
_VOICE_TAG = regex.compile(r"(?i)<v(?:\.[^\s<>]{0,200})?(?:\s+([^<>]{0,200}))?>")
_WORD_TIME = regex.compile(r"<[\d:.]{5,15}>")
_TURN_MARK = regex.compile(r"[-‐–—](?![-\d])\s*|>>+\s*")
_DASH_BEFORE_NUMBER = regex.compile(r"^[-‐–—](?=\d)")
_LABEL = regex.compile(
    r"([^:：()\[\]]{1,60}?)\s*(?:[(\[][^()\[\]]{0,60}[)\]])?\s*[:：]\s*|[(\[]([^()\[\]]{1,60})[)\]]:?\s*"
)
_NAME_IN_CAPITALS = regex.compile(r"\p{Lu}[\p{Lu}.'’-]+(?: [\p{Lu}.'’-]+){0,2}(?: ?#?\d)?")
_HEADINGS = regex.compile(
    r"(?:WARNING|CAUTION|DANGER|NOTE|NOTICE|TIP|IMPORTANT|ATTENTION|ERROR|EXAMPLE|QUESTION|ANSWER|REMEMBER|BREAKING"
    r"|STEP|RULE|PART|CHAPTER|EPISODE|LESSON|DAY|PS|P\.S\.)\b"
)
_IN_SQUARE_BRACKETS = regex.compile(r"[\[【［][^\[\]【】［］]{0,200}[\]】］]")
# Round brackets hold speech too, so they count only in capitals, or with a few bare words at the start of a line.
_SOUND_IN_ROUND_BRACKETS = regex.compile(
    r"(?m)\((?=[^()]*\p{Lu}{2})[\p{Lu}\s,'’-]{2,60}\)(?=\s*(?:$|[\p{Lu}\"“¿¡]))"
    r"|(?<=^[-–—>\s]{0,4})(?:\(\p{L}+(?:\s\p{Ll}+){0,2}\)|（\p{L}{1,6}）)"
)
_ENDS_SENTENCE = regex.compile(r"(?:[\p{STerm}…—]|--)[^\p{L}\p{N}]{0,8}$")
_FULL_STOP = regex.compile(r"(?<!\.)\.(?![.\w])|(?![.?!？！؟])\p{STerm}")
_ENDS_IN_TITLE = regex.compile(r"\b(?:Mrs?|Ms|Dr|Prof|St|Capt|Lt|Sgt)\.$")
_TRAILING_DOTS = regex.compile(r"(?:\.\.\.|…)$")
_LEADING_DOTS = regex.compile(r"^(?:\.\.\.|…)\s*")


@dataclass(frozen=True)
class Turn:
    """Words of one speaker, which are spoken as one request."""

    text: str
    speaker: str | None  # The label or the name that the subtitles give.
    is_marked: bool = False  # A dash, a label or a tag shows that it starts here.


@dataclass(frozen=True)
class Sentence:
    """Speech that is due at one time: a cue, or several that are one sentence. It can have several speakers' turns."""

    start: float
    end: float
    turns: tuple[Turn, ...]


def read_sentences(cues: list[Cue], labels: Collection[str]) -> list[Sentence]:
    """Turn cues, in the order of their times, into sentences. `labels` are those that the user gave a voice.

    Styling, repeated cues and descriptions of sounds are dropped. It warns of those sounds and of speakers without a
    voice, and refuses subtitles that have nothing to speak.
    """
    reader = _TurnReader(labels)
    spoken: list[Sentence] = []
    for cue in _without_repeats(cues):
        turns = reader.read(cue.text)
        if turns and spoken and spoken[-1].start == cue.start:
            spoken[-1] = Sentence(cue.start, max(cue.end, spoken[-1].end), spoken[-1].turns + turns)
        elif turns:
            spoken.append(Sentence(cue.start, cue.end, turns))
    if not spoken:
        raise NothingToSpeakError("The subtitles have nothing to speak: a cue needs words outside its brackets.")
    reader.report()
    return list(_join_sentences(spoken)) if _has_full_stops(spoken) else spoken


def _without_repeats(cues: list[Cue]) -> Iterator[Cue]:
    """Drop a cue that is there twice, and the lines that automatic captions repeat as they scroll up."""
    pairs = list(zip([Cue(-1.0, -1.0, ""), *cues], cues, strict=False))
    num_scrolling = sum(1 for previous, cue in pairs if cue.text != previous.text and _count_scrolled(previous, cue))
    is_rolling = num_scrolling > len(cues) / 2 or any(_WORD_TIME.search(cue.text) for cue in cues)
    shown: set[str] = set()  # The texts of the cues since the last one that was spoken, and of that one.
    for previous, cue in pairs:
        if cue == previous:
            continue
        num_scrolled = _count_scrolled(previous, cue) if is_rolling else 0
        lines = cue.text.split("\n")[num_scrolled:] or _lines_said_again(previous, cue, shown)
        if lines:
            shown.clear()
            yield replace(cue, text="\n".join(lines))
        shown.add(cue.text)


def _lines_said_again(previous: Cue, cue: Cue, shown: set[str]) -> list[str]:
    """Return the lines that a cue with no new words truly repeats, as a chorus or a second "No." does."""
    lines = cue.text.split("\n")
    if cue.end - cue.start <= _MAX_SCROLL_GAP_SECONDS:  # Automatic captions flash each line as it scrolls.
        return []
    if cue.text in shown and _STYLING.search(cue.text):  # The highlight has come back to a word.
        return lines
    return lines[-1:] if cue.text == previous.text and len(set(lines)) == 1 else []


def _count_scrolled(previous: Cue, cue: Cue) -> int:
    """Return how many of a cue's first lines are the last ones of the cue that it replaces, but for their styling."""
    if cue.start > previous.end + _MAX_SCROLL_GAP_SECONDS:
        return 0
    before = _STYLING.sub("", previous.text).split("\n")
    # A line whose words have times is being said now, so it must not match.
    lines = [line if _WORD_TIME.search(line) else _STYLING.sub("", line) for line in cue.text.split("\n")]
    return next((count for count in range(_MAX_SCROLLED_LINES, 0, -1) if lines[:count] == before[-count:]), 0)


class _TurnReader:
    """Reads each cue's text into turns. A label holds until the next label, and a <v> tag until its cue ends."""

    def __init__(self, labels: Collection[str]) -> None:
        self._labels = {speaker_key(label): label for label in labels}
        self._labelled: str | None = None
        self._speakers: dict[str, str] = {}  # All that the subtitles name, by their keys.
        self._sounds: list[str] = []

    def read(self, text: str) -> tuple[Turn, ...]:
        """Return a cue's turns, without styling and descriptions of sounds."""
        text = _STYLING.sub("", _LINE_BREAK.sub("\n", _RUBY_TEXT.sub("", text))).replace("\\h", " ")
        untagged, *tagged = _VOICE_TAG.split(text)
        turns = self._read_lines(untagged, None)
        for name, words in zip(tagged[::2], tagged[1::2], strict=True):
            turns += self._read_lines(words, self._note_speaker(html.unescape(name)) if name else None)
        return tuple(turn for turn in turns if is_speakable(turn.text))

    def report(self) -> None:
        """Say what will not be spoken, and which speakers and labels lack each other."""
        if self._sounds:
            examples = ", ".join(list(dict.fromkeys(self._sounds))[:_EXAMPLES_SHOWN])
            logger.warning("Descriptions of sounds are not spoken: %d, such as %s.", len(self._sounds), examples)
        voiceless = [name for key, name in self._speakers.items() if key not in self._labels]
        if voiceless:
            logger.warning("These speakers have no voice of their own, and get the main one: %s.", ", ".join(voiceless))
        for key, label in self._labels.items():
            if key not in self._speakers:
                logger.warning("No cue has the speaker %s, who is given a voice.", label)

    def _read_lines(self, text: str, tagged_speaker: str | None) -> list[Turn]:
        """Return the turns of some lines, which a <v> tag may have given a speaker."""
        text = drop_invisible(COLOUR_CODE.sub("", html.unescape(text)))
        text = _IN_SQUARE_BRACKETS.sub(self._drop_sound, text)
        text = _SOUND_IN_ROUND_BRACKETS.sub(self._drop_sound, text)
        lines = [" ".join(line.split()) for line in text.split("\n")]
        if any(map(_TURN_MARK.match, lines)):  # In a dialogue, a dash before a number is no minus sign.
            lines = [_DASH_BEFORE_NUMBER.sub("- ", line) for line in lines]
        turns: list[Turn] = []
        for line in lines:
            words = self._without_marks(line)
            if turns and words == line:
                turns[-1] = replace(turns[-1], text=join_texts(turns[-1].text, words).strip())
            else:
                turns.append(Turn(words, tagged_speaker or self._labelled, is_marked=words != line))
        return turns

    def _without_marks(self, line: str) -> str:
        """Return a line without its opening dash, or its label and a sound after that. Remember the label."""
        mark = _TURN_MARK.match(line)
        line = line[mark.end() :] if mark else line
        label = _LABEL.match(line)
        if not label:
            return line
        name = (label[1] or label[2]).strip()
        words = line[label.end() :]
        # A name that has no voice counts only as subtitles for the deaf write it: in capitals, before ordinary text.
        is_in_capitals = label[1] and _NAME_IN_CAPITALS.fullmatch(name) and not _HEADINGS.match(name)
        is_conventional = is_in_capitals and not words[:1].isdigit() and not words[:1].islower()
        if speaker_key(name) not in self._labels and not is_conventional:
            return line
        self._labelled = self._note_speaker(name)
        return str(_SOUND_IN_ROUND_BRACKETS.sub(self._drop_sound, words)).strip()

    def _drop_sound(self, brackets: "regex.Match[str]") -> str:
        """Return brackets that hold a speaker's label as they are. For others, note the sound and return nothing."""
        if speaker_key(brackets[0][1:-1].strip()) in self._labels:
            return str(brackets[0])
        self._sounds.append(" ".join(brackets[0].split()))
        return ""

    def _note_speaker(self, name: str) -> str:
        """Record that the subtitles name this speaker, and return the name."""
        self._speakers.setdefault(speaker_key(name.strip()), name.strip())
        return name.strip()


def _has_full_stops(cues: list[Sentence]) -> bool:
    """Tell whether statements end in full stops. Chinese, Japanese and Korean subtitles often have only "?" and "!"."""
    text = "\n".join(turn.text for cue in cues for turn in cue.turns)
    return len(text) <= _MAX_CHARACTERS_PER_STOP * len(_FULL_STOP.findall(text))


def _join_sentences(cues: list[Sentence]) -> Iterator[Sentence]:
    """Join each run of cues that is one sentence. Cues that never come to a sentence's end stay apart."""
    run: list[Sentence] = []
    for cue, following in zip(cues, [*cues[1:], None], strict=True):
        run.append(cue)
        if following and _goes_on(cue, following):
            continue
        if _ENDS_SENTENCE.search(cue.turns[-1].text):
            yield from _join_run(run)
        else:
            yield from run
        run = []


def _goes_on(cue: Sentence, following: Sentence) -> bool:
    """True if the following cue carries on this one's last sentence."""
    last = cue.turns[-1]
    first = following.turns[0]
    if first.is_marked or first.speaker != last.speaker or following.start - cue.end > _MAX_GAP_SECONDS:
        return False
    if last.text.endswith(("...", "…", "--", "—")):
        return bool(_LEADING_DOTS.match(first.text)) or first.text[0].islower()
    if last.text.endswith(".") and (first.text[0].islower() or _ENDS_IN_TITLE.search(last.text)):
        return not last.text.islower()  # Text that is all in small letters says nothing by them.
    return not _ENDS_SENTENCE.search(last.text)


def _join_run(run: list[Sentence]) -> Iterator[Sentence]:
    """Join the cues of one sentence, into pieces of at most `_MAX_SENTENCE_SECONDS`."""
    joined = run[0]
    for cue in run[1:]:
        if cue.end - joined.start > _MAX_SENTENCE_SECONDS:
            yield joined
            joined = cue
            continue
        *before, last = joined.turns
        first, *after = cue.turns
        text = join_texts(_TRAILING_DOTS.sub("", last.text).rstrip(), _LEADING_DOTS.sub("", first.text))
        joined = Sentence(joined.start, max(joined.end, cue.end), (*before, replace(last, text=text), *after))
    yield joined
