"""A hint saves trials where it is right, costs two at most where it is wrong, and blames nobody."""

import random
from dataclasses import replace

import pytest

from stackbisect.search.model import Options
from tests.search.simulation import drive, failing, line, span


def revisions_tried(length, culprit, hinted=(), jobs=1):
    history = replace(line(length), hinted=frozenset(map(str, hinted)))
    result = drive(history, failing(span(culprit, length + 1)), Options(jobs=jobs), 300)
    assert [it.commit for it in result.conclusion.culprits] == [str(culprit)]
    narrowing = (it for it in result.steps if it.purpose == "narrowing the range")
    return len({commit for step in narrowing for commit in step.commits})


@pytest.mark.parametrize("culprit", [1, 2, 40, 64, 100, 127, 128])
def test_a_right_hint_finds_one_commit_of_128_in_two_trials(culprit):
    assert revisions_tried(128, culprit) == 7
    assert revisions_tried(128, culprit, [culprit]) <= 2


def test_hints_are_halved_among_themselves():
    hinted = range(10, 128, 16)
    assert max(revisions_tried(128, it, hinted) for it in hinted) <= 5


@pytest.mark.parametrize("seed", range(60))
def test_any_hints_cost_two_more_trials_at_most(seed):
    rng = random.Random(seed)
    length = rng.randint(4, 300)
    start = rng.randint(1, length)
    crowded = range(start, min(start + 20, length) + 1)
    hinted = rng.choice([crowded, rng.sample(range(1, length + 1), rng.randint(1, 4))])
    culprit = rng.randint(1, length)
    assert revisions_tried(length, culprit, hinted) <= revisions_tried(length, culprit) + 2


def test_one_of_several_jobs_follows_the_hint():
    assert revisions_tried(128, 37, [37], jobs=2) < revisions_tried(128, 37, jobs=2)
