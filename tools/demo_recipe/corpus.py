"""Write the training sentences with their phonemes.

Usage: python corpus.py WORDNET_DIR VOICE.onnx.json
"""

import json
import lzma
import random
import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from string import ascii_lowercase

from num2words import num2words
from piper.phonemize_espeak import EspeakPhonemizer
from wordfreq import top_n_list, word_frequency

from settings import WORK

MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
OPENERS = [
    "what is",
    "what did",
    "where are",
    "where was",
    "who has",
    "why do",
    "how many",
    "how does",
    "when will",
    "do you",
    "did they",
    "can i",
    "could we",
    "is it",
    "are you",
    "would she",
    "will he",
    "have they",
    "isn't",
    "shall we",
]
GREETINGS = [
    "hello",
    "hi",
    "hi there",
    "hello there",
    "hello world",
    "good morning",
    "good afternoon",
    "good evening",
    "good night",
    "goodbye",
    "thanks",
    "thank you",
    "thank you very much",
    "welcome",
    "welcome back",
    "sorry",
    "excuse me",
    "yes",
    "no",
    "okay",
    "well",
    "oh",
    "please",
    "of course",
    "see you soon",
    "nice to meet you",
    "you're welcome",
    "one moment",
    "all right",
    "this is a test",
]


def wordnet(folder: Path) -> tuple[list[str], list[str]]:
    """WordNet's example sentences and its definitions."""
    examples, glosses = set(), set()
    for part in ("noun", "verb", "adj", "adv"):
        for line in (folder / f"data.{part}").read_text().lower().splitlines():
            entry = line.partition(" | ")[2]
            examples.update(re.findall(r'"([^"]+)"', entry))
            glosses.update(re.sub(r"\(.*?\)", "", entry.partition('"')[0]).split(";"))

    def usable(texts: set[str]) -> list[str]:
        tidy = {" ".join(text.replace("--", ", ").split()).replace(" ,", ",").strip(":, ") for text in texts}
        return sorted(text for text in tidy if re.fullmatch(r"[a-z][a-z ,;:'-]{4,190}[.?!]?", text))

    return usable(examples), usable(glosses)


def quantity() -> str:
    """A number, date, time or sum of money, mostly spelled out."""
    n, small = random.randrange(10 ** random.randint(1, 5)), random.randint(1, 59)
    year = num2words(random.randint(1700, 2040), to="year")
    date = f"{random.choice(MONTHS)} {num2words(random.randint(1, 31), to='ordinal')}"
    forms = (
        num2words(n),
        num2words(n).replace("-", " ").replace(" and", ""),
        f"{num2words(small)} {random.choice(('million', 'billion', 'percent', 'point five'))}",
        f"{num2words(n % 1000)} dollars and {num2words(small)} cents",
        f"{date}, {year}",
        f"{random.choice(DAYS)}, {date}",
        f"{num2words(random.randint(1, 12))} " + random.choice(("o'clock", "thirty", num2words(small))),
        " ".join(num2words(random.randrange(10)) for _ in range(random.randint(3, 7))),
        str(n % 100),
        str(n % 1000),
    )
    return random.choice(forms)


def invented(count: int, known: set[str]) -> Iterator[str]:
    """Strings of common words, which cannot be guessed and so must be read."""
    words = [w for w in top_n_list("en", 24_000) if re.fullmatch(r"[a-z]+('[a-z]+)?", w)]
    words = [w for i, w in enumerate(words) if re.search("[aeiouy]", w) and (len(w) > 4 or i < 1500 or w in known)]
    flat, natural = (list(accumulate(word_frequency(w, "en") ** p for w in words)) for p in (0.55, 1.0))
    for _ in range(count):
        length = random.choice((1, 2, 3, *range(4, 17), *range(6, 14), random.randint(17, 28)))
        parts = [random.choices(words, cum_weights=random.choice((flat, natural)))[0] for _ in range(length)]
        end, kind = random.choice("........!?"), random.random()
        if kind < 0.12:
            parts[random.randrange(length)] = quantity()
        elif kind < 0.22:
            parts[0], end = random.choice(OPENERS), "?"
        elif kind < 0.27:
            parts = [random.choice(GREETINGS) + ",", *parts[1 : random.choice((1, length))]]
        elif kind < 0.32:
            at = random.randrange(length)
            parts[at:at] = parts[at : at + random.choice((1, 1, 2))] * random.choice((1, 1, 2))
        elif kind < 0.33:
            parts = [quantity() if random.random() < 0.8 else ", ".join(random.sample(ascii_lowercase, 3))]
        marks = [random.choice(",,,,,,,,;:") if random.random() < 0.05 else "" for _ in parts]
        yield " ".join(p.rstrip(",") + m if m else p for p, m in zip(parts, marks, strict=False)).rstrip(",;:") + end


def main(wordnet_folder: Path, voice_config: Path) -> None:
    random.seed(0)
    examples, glosses = wordnet(wordnet_folder)
    known = set(re.findall(r"[a-z']+", " ".join(examples)))
    common = set(top_n_list("en", 30_000))
    glosses = [g for g in glosses if common.issuperset(re.findall(r"[a-z']+", g))]
    texts = [*examples, *random.sample(glosses, 45_000), *invented(120_000, known)]
    config, espeak = json.loads(voice_config.read_text()), EspeakPhonemizer()
    lines = []
    for text in sorted(texts):
        text += "" if text[-1] in ".?!" else "."
        sentences = espeak.phonemize(config["espeak"]["voice"], text)
        ids = bytes(config["phoneme_id_map"][symbol][0] for symbol in sentences[0])
        if len(sentences) == 1 and len(ids) < 220:
            lines.append(text.encode() + b"\1" + ids)
    (WORK / "corpus.xz").write_bytes(lzma.compress(b"\0".join(lines)))
    print(len(lines), "sentences,", sum(len(text.split()) for text in texts), "words")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
