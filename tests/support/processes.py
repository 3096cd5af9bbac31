"""Watching worker processes and their statistics."""

import asyncio
import contextlib
import time

import numpy as np
import psutil

# Tests wait for events, never for an amount of time. This limit only turns a wait that would never end into a failure.
PATIENCE = 120


def wait_until(condition, seconds=PATIENCE, interval=0.02):
    """Return the first result of `condition` that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(interval)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children_running(module, parent_pid=None):
    """The live children of a process, by default this one, that run a module. Any may end while they are listed."""
    found = set()
    for child in psutil.Process(parent_pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in child.cmdline():
                found.add(child)
    return found


def workers_of_this_process():
    return children_running("voxpool.worker")


async def workers_when(server, condition, seconds=PATIENCE):
    """The statistics of an async server's workers, once they meet `condition`."""
    deadline = time.monotonic() + seconds
    while not condition(workers := (await server.stats())["workers"]):
        assert time.monotonic() < deadline, workers
        await asyncio.sleep(0.01)
    return workers


def all_ready(workers):
    return all(worker["state"] == "ready" for worker in workers)


def all_idle(workers):
    return all_ready(workers) and not any(w["running"] or w["waiting"] or w["pages_used"] for w in workers)


async def collect(stream):
    return np.concatenate([chunk async for chunk in stream])
