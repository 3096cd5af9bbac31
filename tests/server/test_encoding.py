"""The order in which a front end's threads encode."""

import asyncio
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.processes import PATIENCE
from voxpool.server import Settings
from voxpool.server.service import Service
from voxpool.server.transport.encoding import EncoderThreads, ResponseEncoder

RATE = 8000


@pytest.fixture
def one_thread():
    threads = EncoderThreads(1)
    yield threads
    threads.close()


def block(threads):
    """Keep the thread busy until the event that is returned is set."""
    busy, released = threading.Event(), threading.Event()
    threads.submit(lambda: (busy.set(), released.wait(PATIENCE)), None)
    assert busy.wait(PATIENCE)
    return released


async def test_a_new_listener_is_served_before_one_who_has_audio_in_hand(one_thread):
    service = Service(Settings())
    service.is_loaded = True
    service.engine = SimpleNamespace(model=SimpleNamespace(sample_rate=RATE))
    service.encoder_threads = one_thread
    served = []

    async def encode(name, encoder):
        assert await encoder.encode([np.zeros(RATE, np.float32)])
        served.append(name)

    ahead = ResponseEncoder(service, "flac", None)
    ahead.start_stream()
    await ahead.encode([np.zeros(600 * RATE, np.float32)])
    released = block(one_thread)
    waiting = asyncio.create_task(encode("ahead", ahead))
    await asyncio.sleep(0)
    new = ResponseEncoder(service, "flac", None)
    new.start_stream()
    arriving = asyncio.create_task(encode("new", new))
    await asyncio.sleep(0)
    released.set()
    await asyncio.gather(waiting, arriving)
    assert served == ["new", "ahead"]


def test_a_listener_who_is_running_out_goes_before_a_new_one(one_thread):
    now = time.monotonic()
    deadlines = {"far ahead": now + 900, "new": None, "ahead": now + 600, "newer": None, "running out": now + 0.5}
    served = []
    released = block(one_thread)
    jobs = [one_thread.submit(partial(served.append, name), deadline) for name, deadline in deadlines.items()]
    released.set()
    for job in jobs:
        job.result(PATIENCE)
    assert served == ["running out", "new", "newer", "ahead", "far ahead"]


def test_a_cancelled_or_failing_job_costs_no_other_its_turn(one_thread):
    ran = []
    released = block(one_thread)
    last = one_thread.submit(lambda: "last", 3)
    cancelled = one_thread.submit(lambda: ran.append("cancelled"), 1)
    failing = one_thread.submit(lambda: 1 / 0, 2)
    assert cancelled.cancel()
    released.set()
    assert last.result(PATIENCE) == "last"
    assert isinstance(failing.exception(), ZeroDivisionError) and not ran
