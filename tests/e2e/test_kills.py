"""`kill -9` at a hundred seeded moments."""

import itertools

import pytest

from tests.faults.kills import kill_and_go_on

pytestmark = pytest.mark.e2e


def test_a_hundred_kills_change_no_answer(tmp_path):
    left, seeds = 100, itertools.count(1)
    while left:
        seed = next(seeds)
        (tmp_path / str(seed)).mkdir()
        left -= kill_and_go_on(tmp_path / str(seed), seed, left)
