import weakref

import pytest
import torch

from voxpool.worker.runtime.memory import largest_that_fits, memory_share, shrinking
from voxpool.worker.scheduler.plan import Capacity

pytestmark = pytest.mark.model

SERVER = Capacity(slots=512, pages=0, step_rows=192, step_tokens=2048)


@pytest.mark.parametrize(
    ("free", "workers", "is_restart", "expected"),
    [
        pytest.param(80, 1, False, 72, id="an empty card"),
        pytest.param(40, 1, False, 40, id="half is taken"),
        pytest.param(80, 2, False, 36, id="two workers"),
        pytest.param(40, 2, False, 20, id="two workers on the free half"),
        pytest.param(44, 2, True, 36, id="a restart beside a sibling"),
        pytest.param(20, 2, True, 20, id="a restart on the free half"),
    ],
)
def test_a_workers_share_of_an_80_gib_card(free, workers, is_restart, expected):
    assert memory_share(free << 30, 80 << 30, 0.9, workers, is_restart) == expected << 30


@pytest.mark.parametrize("wanted", [SERVER, Capacity(32, 0, 32, 2048), Capacity(3, 0, 3, 64), Capacity(9, 0, 1, 1)])
def test_a_step_shrinks_to_one_sequence_and_always_has_a_slot_and_a_position_for_each(wanted):
    sizes = [(each.slots, each.step_rows, each.step_tokens) for each in shrinking(wanted)]
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1][1:] == (1, min(256, wanted.step_tokens))
    assert all(1 <= rows <= min(slots, tokens) for slots, rows, tokens in sizes)


def test_a_few_streams_give_up_positions_before_any_slot():
    assert [each.slots for each in shrinking(Capacity(32, 0, 32, 2048))][:5] == [32, 32, 32, 32, 16]


@pytest.mark.thorough
@pytest.mark.parametrize(("budget", "card", "rows"), [(192, 999, 192), (60, 999, 48), (60, 60, 48), (0, 999, 1)])
def test_the_largest_step_that_fits_is_taken_and_each_larger_one_is_freed_first(budget, card, rows, caplog):
    class Built:
        def __init__(self):
            self.itself = self

    alive = weakref.WeakSet()

    def build(capacity):
        assert not alive
        alive.add(built := Built())
        if capacity.step_rows > card:
            raise torch.OutOfMemoryError
        return built, capacity.step_rows

    built, capacity, needed = largest_that_fits(SERVER, budget, build)
    assert (list(alive), capacity.step_rows, needed) == ([built], rows, rows)
    assert ("128 slots in place of 512, and its steps hold 48 sequences" in caplog.text) == (rows == 48)
    assert bool(caplog.text) == (rows == 48)
