from tests.faults.unruly import assert_bounded


def test_an_unruly_probe_is_judged_in_bounded_memory_and_leaves_nothing(tmp_path, empty_cache):
    assert_bounded(tmp_path, "cat /dev/zero", 300_000_000)
