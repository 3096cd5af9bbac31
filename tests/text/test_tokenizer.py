"""What the tokenizer keeps. Its ids are compared with the official ones in tests/parity."""

import subprocess
import sys

from voxpool.checkpoint.files import DEMO


def test_sentences_that_were_encoded_take_no_memory():
    program = """
import pathlib, sys, psutil
from voxpool.text.tokenizer import Tokenizer
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]), 384)
for first in (0, 4000):
    for number in range(first, first + 4000):
        tokenizer.encode(f"Sentence {number} " + "goes on " * 15)
    print(psutil.Process().memory_info().rss)
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program, DEMO]).split())
    assert after - before < 4 << 20
