import pytest

from voxpool.runtime.startup import memory_share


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
