from voxpool.system.network import listen


def test_a_timeout_of_years_is_no_reason_not_to_listen():
    with listen("127.0.0.1", 0, 1, stall_seconds=1e9) as listener:
        assert listener.getsockname()[1] > 0
