"""Fixtures that read a file as a book, and give what would be spoken of it."""

import asyncio
from itertools import groupby

import pytest

from tests.support.reading import read_all
from voxpool.projects.readers import read_book
from voxpool.text.normalize.normalizer import Normalizer


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_book(tmp_path / name)

    return read


@pytest.fixture(scope="module")
def heard():
    """`heard(book)` is each chapter's title, and its spoken segments with a bar between them."""
    loop, normalizer = asyncio.new_event_loop(), Normalizer()

    def heard(book, **options):
        segments = loop.run_until_complete(read_all(book, normalizer, **{"normalize": False, **options}))
        chapters = groupby(segments, lambda segment: segment.chapter)
        return [(book.chapters[index].title, "|".join(one.spoken for one in own)) for index, own in chapters]

    yield heard
    loop.run_until_complete(normalizer.stop())
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
