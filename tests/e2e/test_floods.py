"""A probe prints gigabytes."""

import pytest

from tests.faults.unruly import assert_bounded

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("flood", ["yes a line of output", "cat /dev/zero", "cat /dev/urandom"])
def test_memory_and_logs_stay_bounded(tmp_path, empty_cache, flood):
    assert_bounded(tmp_path, flood, 2 << 30)
