"""A normaliser's process: it finds a segment's language, and applies that language's rules."""

from collections.abc import Callable

from voxpool.system.helpers import answer_requests
from voxpool.text.normalize.detect import choose_language
from voxpool.text.normalize.normalizer import Question
from voxpool.text.normalize.registry import find_language
from voxpool.text.normalize.rules import Draft
from voxpool.text.normalize.say_as import read_say_as
from voxpool.text.segment import Edit

_TO_HALF_WIDTH = str.maketrans("０１２３４５６７８９％．／＋－＝＜＞～＄￡", "0123456789%./+-=<>~$£")


def find_edits(question: Question) -> list[Edit]:
    """Return the edits, in no order, that put a segment's numbers and symbols into words."""
    # The rules see the text before the segment too, but change nothing there.
    offset = len(question.before) + 1
    draft = Draft(f"{question.before}\n{question.text}".translate(_TO_HALF_WIDTH))
    draft.keep(0, offset)
    for start, end in question.fixed:
        draft.keep(offset + start, offset + end)

    for start, end, code in _language_runs(question):
        language = find_language(code)
        rules = language.rules_for(code) if language and code else []
        for first, last, kind, format in question.say_as:
            if start <= first < end:
                span = range(offset + first, offset + last)
                spoken = read_say_as(draft.text[span.start : span.stop], kind, format, language)
                if spoken:
                    draft.say(span.start, span.stop, spoken)
                elif not question.normalize:
                    draft.apply(rules, span)
        if question.normalize:
            draft.apply(rules, range(offset + start, offset + end))
    return [Edit(start - offset, end - offset, spoken) for start, end, spoken in draft.edits]


def _language_runs(question: Question) -> list[tuple[int, int, str | None]]:
    """Return the start, the end and the language of each stretch of a segment. None is an unknown language."""
    text = question.text
    ends = [start for start, _ in question.languages[1:]] + [len(text)]
    runs = [(start, end, code) for (start, code), end in zip(question.languages, ends, strict=True) if start < end]
    # The stretches with the same code are judged together, and without what the markup marks as another language.
    chosen = {}
    for code in {code for _, _, code in runs}:
        own = " ".join(text[start:end] for start, end, other in runs if other == code)
        around = question.around
        for start, end, other in runs:
            if other != code:
                around = around.replace(text[start:end].strip(), "")
        chosen[code] = choose_language(own, code, around if code is None or len(runs) == 1 else "")
    return [(start, end, chosen[code]) for start, end, code in runs]


def _prepare(_: object) -> Callable[[Question], list[Edit]]:
    """Load the libraries by answering one question before the short deadlines begin, and return `find_edits`."""
    find_edits(Question("We will meet there at 9.", True, [(0, None)], [], [], "", ""))
    return find_edits


if __name__ == "__main__":
    answer_requests(Question, _prepare)
