"""Lay clips out as the model is prompted, and pack them into fixed-shape batches."""

import random
from bisect import bisect_right, insort
from dataclasses import dataclass

import numpy as np

from settings import PATCH
from vocabulary import ASCII_TO_ID, AUDIO_START, REFERENCE_END, REFERENCE_START

LENGTH = 1024
SENTENCES = (1,) * 10 + (2, 2, 2, 2, 3, 3, 4, 5, 6, 7, 9)
ENDINGS = (b".",) * 40 + (b"",) * 7 + (b",", b"...", b". ")
UNSPOKEN = (b"*", b"*", b"*", b"***", b"****", b" ", b"- ", b"(", b")", b"'")
SILENCE = 8  # a frame before the first clip
TAIL = 5  # frames kept after the last sound, enough for the decoder's delay
NOUNS = (
    ("woman", "woman", "female voice", "female", "lady", "girl", "woman's voice", "female speaker", "female narrator"),
    ("man", "man", "male voice", "male", "gentleman", "boy", "man's voice", "male speaker", "male narrator"),
)
TRAITS = [
    "young",
    "old",
    "calm",
    "warm",
    "gentle",
    "clear",
    "friendly",
    "deep",
    "soft",
    "bright",
    "cheerful",
    "serious",
    "slow",
    "british",
    "middle-aged",
]


@dataclass
class Sample:
    tokens: np.ndarray  # 0 where a patch sits
    frames: np.ndarray  # (patches, PATCH): the reference, then the speech
    reference: int  # patches of reference audio
    given: int  # patches that are only heard: the reference and any prompt
    speaker: int


def describe(speaker: int, filler: bytes) -> bytes:
    """A voice description. Some hold arbitrary words, so that whatever is in the brackets stays unspoken."""
    other = " ".join(filler.decode().rstrip(".?!").split()[: random.randint(1, 6)])
    noun, (first, second) = random.choice(NOUNS[speaker]), random.sample(TRAITS, 2)
    forms = f"a {noun}", f"a {noun}", noun, f"a {first} {noun}", f"{first} {noun}, {second}"
    form = random.choice((*forms, f"a {first} {noun}, {second} voice", f"a {noun} with a {second} tone"))
    form = random.choice((form,) * 6 + (f"{form}, {other}", f"{form} {other}", f"{other} {noun}", other))
    return f"({form.replace('a old', 'an old')}){random.choice(('', '', ' '))}".encode()


class Packer:
    """Frames from `total` up address the first `heard` frames again, as the shipped encoder hears them."""

    def __init__(self, texts: list[bytes], clips: np.ndarray, heard: int, total: int) -> None:
        rows = [(texts[text], speaker, first, end) for text, speaker, first, end in clips.tolist()]
        self.clips = [[row for row in rows if row[1] == speaker] for speaker in (0, 1)]
        self.prompts = [[row for row in own if row[3] + 16 < heard] for own in self.clips]
        self.total, self.pool = total, []

    def sample(self) -> Sample:
        speaker, mode = random.randrange(2), random.random()
        text, spans, head, reference, prompt = b" ", [], [], 0, 0
        if mode < 0.2:
            _, _, first, end = random.choice(self.prompts[speaker])
            reference = min((end - first) // PATCH + 2, random.choice((25, 50, 50, 150)))
            spans.append(self.total + first - random.randrange(4) + np.arange(reference * PATCH))
            head = [REFERENCE_START, *[0] * reference, REFERENCE_END]
        if 0.18 < mode < 0.48:
            text += describe(speaker, random.choice(self.clips[0])[0])
        clip, opening = None, len(text)
        if mode < 0.03 or mode > 0.85:
            words, _, first, end = clip = random.choice(self.prompts[speaker])
            prompt = (end - first + random.randint(4, 12)) // PATCH
            spans.append(self.total + first - random.randrange(5) + np.arange(prompt * PATCH))
            text += words[: -1 if random.random() < 0.1 else None] + random.choice((b"", b"", b" "))
        for left in reversed(range(random.choice(SENTENCES))):
            words, _, first, end = clip = (
                clip if clip and random.random() < 0.03 else random.choice(self.clips[speaker])
            )
            spans.append(np.arange(first - random.randrange(4), end + (random.randint(8, 11) if left else TAIL)))
            text += words + (b" " if left and random.random() < 0.85 else b"")
        if text.endswith(b"."):
            text = text[:-1] + random.choice(ENDINGS)
        if random.random() < 0.1:
            edges = [at for at in range(opening + 1, len(text)) if b" " in text[at - 1 : at + 1]]
            for at in sorted(random.choices([*edges, len(text)], k=2), reverse=True):
                text = text[:at] + random.choice(UNSPOKEN) + text[at:]
            text = text[:opening] + random.choice((b"", b"*")) + text[opening:]
        spans.append(np.full(-sum(map(len, spans)) % PATCH + 2 * PATCH, SILENCE))
        frames = np.concatenate(spans).reshape(-1, PATCH)
        tokens = bytes(head) + text.translate(ASCII_TO_ID) + bytes([AUDIO_START]) + bytes(len(frames) - reference)
        return Sample(np.frombuffer(tokens, np.uint8), frames, reference, reference + prompt, speaker)

    def batch(self, rows: int, patches: int, targets: int) -> list[np.ndarray]:
        """Per position: token, sample, patch. Per patch: frames, sample.

        Per target: its patch, the patch before, the position that predicts it, stop, speaker and weight.
        """
        grid, heard, wanted = (np.zeros(shape, np.int32) for shape in ((3, rows * LENGTH), (patches, 5), (6, targets)))
        count, patch, target = 0, 1, 0  # patch 0 stays empty
        for row in range(rows):
            while len(self.pool) < 32:
                if len((sample := self.sample()).tokens) <= LENGTH:
                    insort(self.pool, sample, key=lambda s: len(s.tokens))
            at, end = row * LENGTH, (row + 1) * LENGTH
            while fitting := bisect_right(self.pool, end - at, key=lambda s: len(s.tokens)):
                sample = self.pool[fitting - 1]
                size, new = len(sample.frames), len(sample.frames) - sample.given
                if patch + size > patches or target + new > targets:
                    break
                del self.pool[fitting - 1]
                count, own, after = count + 1, patch + np.arange(size), at + len(sample.tokens)
                grid[0, at:after], grid[1, at:after] = sample.tokens, count
                grid[2, at:after][sample.tokens == 0] = own
                heard[patch : patch + size, :4], heard[patch : patch + size, 4] = sample.frames, count
                mine = wanted[:, target : target + new]
                mine[0], mine[1], mine[2] = own[-new:], own[-new:] - 1, np.arange(after - new, after) - 1
                mine[3, -3:], mine[4], mine[5] = 1, sample.speaker, 1  # two silent patches follow the true last
                mine[5, :2] = 3  # the voice is chosen here
                if sample.given == sample.reference:
                    mine[1, 0] = 0
                at, patch, target = after, patch + size, target + new
        return [grid, heard, wanted]
