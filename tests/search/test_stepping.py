"""Stepping away from a failing revision. A history is a string, newest first: `x` has the failure,
`.` passes, `b` does not build, `o` fails in another way, and `s` is skipped.
"""

import random

import pytest

from stackbisect.search.model import Find, Options, Outcome, Seen, Status, Trial
from stackbisect.search.stepping import find_passing_end

RESULTS = {
    "x": (Status.FAILED, "wrong: exit 1: the sum is off"),
    "o": (Status.FAILED, "wrong: exit 1: no such function"),
    ".": (Status.PASSED, ""),
    "b": (Status.BUILD_FAILED, "no compiler"),
    "s": (Status.SKIPPED, ""),
}


def step(history, rate=1.0, seed=0, **options):
    rng, runs = random.Random(seed), []

    def run(revision):
        runs.append(revision)
        kind = history[int(revision[1:])]
        return Trial(revision, *RESULTS["." if kind == "x" and rng.random() >= rate else kind])

    names = [f"r{number}" for number in range(len(history))]
    return find_passing_end(names, run, Options(**options)), runs


def test_the_strides_double_and_a_steady_failure_needs_few_runs():
    stepped, runs = step("x" * 11 + "." * 90)
    assert [it.distance for it in stepped.visits] == [0, 1, 2, 4, 8, 16]
    assert (stepped.passing, stepped.conclusion) == ("r16", None)
    assert len(runs) <= 9


@pytest.mark.parametrize("seed", range(100))
def test_any_history_ends_at_a_revision_that_passes_or_blames_nothing(seed):
    rng = random.Random(seed)
    stretches = (rng.choice("xxbos.") * rng.randint(1, 40) for _ in range(rng.randint(0, 8)))
    history = "x" + "".join(stretches)
    stepped, runs = step(history)
    assert len(set(runs)) == len(stepped.visits) <= 16 + 6 * len(history).bit_length()
    assert step(history) == (stepped, runs)
    if stepped.passing:
        assert history[int(stepped.passing[1:])] == "."
    else:
        assert stepped.conclusion.outcome is Outcome.INCONCLUSIVE
        assert not stepped.conclusion.culprits and not stepped.conclusion.candidates
        assert f"r{len(history) - 1}" in runs


@pytest.mark.parametrize("seed", range(100))
def test_one_good_revision_is_found_between_the_failure_and_what_cannot_be_tested(seed):
    rng = random.Random(seed)
    failing = rng.randint(1, 3000)
    history = "x" * failing + "." + rng.choice("bos") * rng.randint(0, 3000)
    assert step(history)[0].passing == f"r{failing}"


@pytest.mark.parametrize("place", range(1, 17))
def test_a_short_history_is_tried_whole(place):
    assert step("x" * place + "." + "x" * (16 - place))[0].passing == f"r{place}"


def test_a_good_stretch_that_a_stride_jumped_over_is_found():
    assert 70 <= int(step("x" * 70 + "." * 20 + "x" * 400)[0].passing[1:]) < 90


@pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
def test_a_flaky_failure_seldom_makes_a_good_end(rate):
    ends = [step("x" * 20 + "." * 20, rate, seed)[0].passing for seed in range(200)]
    assert ends.count("r32") >= 160


def test_it_says_how_far_it_looked():
    stepped, _ = step("xxxoob")
    assert "tried 5 of 5 earlier revisions, as far back as r5" in stepped.conclusion.reason
    assert "The same failure shows as far back as r2" in stepped.conclusion.reason
    assert "r3, failed with a different error" in stepped.conclusion.reason
    assert {it.seen for it in stepped.visits if it.distance > 2} == {Seen.UNTESTABLE}
    assert "2 later revisions, as late as r2" in step("xxx", find=Find.FIX)[0].conclusion.reason


@pytest.mark.parametrize(
    ("history", "options", "outcome", "words"),
    [
        ("..", {}, Outcome.NOT_REPRODUCED, "r0 passed 13 of 13 runs"),
        ("s.", {}, Outcome.INCONCLUSIVE, "r0 cannot be tested: it was skipped"),
        ("x", {}, Outcome.INCONCLUSIVE, "no earlier revision"),
        ("xxxx.", {"max_runs": 4}, Outcome.INCONCLUSIVE, "--max-runs after 4 runs. The"),
        ("x.", {"max_runs": 1}, Outcome.INCONCLUSIVE, "--max-runs after 1 run."),
    ],
)
def test_it_stops_with_a_reason(history, options, outcome, words):
    stepped, _ = step(history, **options)
    assert (stepped.passing, stepped.conclusion.outcome) == (None, outcome)
    assert words in stepped.conclusion.reason


def test_a_build_that_fails_can_be_the_failure():
    assert step("bbb..")[0].passing == "r4"
