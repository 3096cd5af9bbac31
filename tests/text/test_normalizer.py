import asyncio
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import is_running, wait_until
from tests.support.reading import read_all
from voxpool.errors import VoxpoolError
from voxpool.text.normalize import normalizer as normalizer_module
from voxpool.text.normalize.normalizer import Normalizer


@pytest.fixture
async def pool(monkeypatch):
    """A normaliser of its own: a way to ask it, and its live processes."""
    monkeypatch.setattr(normalizer_module, "count_cores", lambda: 2)
    before = set(psutil.Process().children())
    normalizer = Normalizer()

    async def say(text, language=None):
        return " ".join(segment.spoken for segment in await read_all(text, normalizer, language=language))

    yield normalizer, say, lambda: list(set(psutil.Process().children()) - before)
    await normalizer.stop()


@pytest.mark.thorough
async def test_it_starts_when_needed_is_replaced_when_killed_or_frozen_and_ends_on_stop(pool):
    normalizer, say, processes = pool
    for text, language in [("Lee says {ni3}.", None), ("Мне уже 25 лет.", None), ("Noch 7.", "de")]:
        assert await say(text, language) == text
    assert not processes()
    assert await say("7") == "seven"
    processes()[0].kill()
    assert await say("8") == "eight"

    [frozen] = processes()
    frozen.suspend()
    assert await asyncio.gather(say("9"), say("10")) == ["nine", "ten"]
    assert not frozen.is_running()

    await normalizer.stop()
    assert not processes()
    with pytest.raises(VoxpoolError, match="normalisation failed"):
        await say("11")


async def test_it_grows_under_load_queues_a_bounded_number_and_gives_each_caller_its_own_answer(pool):
    normalizer, say, processes = pool
    assert await say("1") == "one"
    assert len(processes()) == 1
    names = "zero one two three four five six seven eight nine".split()
    asked = [asyncio.create_task(say(f"PIN {number}.")) for number in range(1000, 1400)]
    await asyncio.sleep(0)
    assert sum(helper.backlog for helper in normalizer._helpers) == 64
    for task in asked[::2]:
        task.cancel()
    right = [f"PIN {' '.join(names[int(digit)] for digit in str(number))}." for number in range(1001, 1400, 2)]
    assert await asyncio.gather(*asked[1::2]) == right
    assert len(processes()) == 2


def test_its_process_alone_loads_the_libraries_needs_no_large_file_and_ends_with_its_parent_even_frozen(tmp_path):
    program = """if True:
        import sys, psutil
        sys.modules.update(wetext=None, py3langid=None)  # To import either of them here is now an error.
        if hasattr(psutil, "RLIMIT_FSIZE"):  # The child inherits it, and so has no room in the temporary folder.
            psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        from voxpool.cli import main
        main()"""
    # The rest of the text fills the pipe, which keeps the command alive.
    (tmp_path / "long.txt").write_text("We have 7 of them.\n\n" + f"{'And so it went on and on, ' * 5}\n\n" * 1000)
    command = [sys.executable, "-u", "-c", program, "say", "--show-text", "--file", tmp_path / "long.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip() == b"We have seven of them."
        children = psutil.Process(parent.pid).children(recursive=True)
        children[-1].suspend()
        parent.kill()
    wait_until(lambda: not any(is_running(child.pid) for child in children))
