"""Searches in which a run's answer depends on more than its commit, or the history has no one
place where it changes."""

import random
from itertools import count

import pytest

from stackbisect.search.engine import Search
from stackbisect.search.model import CONFIRMING, Find, Options, Outcome, Status, Step, Trial
from tests.search.simulation import (
    BUG,
    Bug,
    Bugs,
    drive,
    failed,
    failing,
    flaky,
    flaky_builds,
    line,
    passed,
    span,
    with_outage,
)

HISTORY = line(32)
FROM_25 = failing(span(25, 32))


def test_culprit_and_parent_take_turns_in_runs_that_come_after_the_search():
    result = drive(HISTORY, FROM_25)
    confirming = [step.commits for step in result.steps if step.purpose == CONFIRMING]
    assert len(confirming) == 8
    assert all({*confirming[at], *confirming[at + 1]} == {"24", "25"} for at in range(0, 8, 2))
    assert result.conclusion.reason.startswith("25 failed 4 of 4 runs; its parent 24 failed 0 of 4")


@pytest.mark.parametrize("signature", [BUG, "no route to host"])
@pytest.mark.parametrize("length", [1, 2, 4, 9, 1000])
def test_an_outage_at_any_moment_blames_no_innocent_commit(length, signature):
    for start in range(16):
        result = drive(HISTORY, with_outage(FROM_25, start, length, signature))
        assert result.blamed in ([], ["25"])
        assert result.blamed or length > 4 or start < 3
        assert not drive(HISTORY, with_outage(failing([]), start, length, signature)).blamed


def test_an_outage_that_does_not_end_is_waited_for_and_then_named():
    result = drive(HISTORY, with_outage(FROM_25, 4, 1000))
    assert result.conclusion.outcome is Outcome.INCONCLUSIVE
    assert "changed its result over time" in result.conclusion.reason
    pauses = [step.pause for step in result.steps if step.pause]
    assert pauses == sorted(pauses)
    assert len(pauses) > 8


def test_trials_that_fail_only_in_company_are_run_one_at_a_time():
    search, alone = Search(HISTORY, Options(jobs=4)), []
    while isinstance(step := search.decide(), Step):
        alone.append(len(step.commits) == 1)
        for place, commit in enumerate(step.commits):
            trial = failed(commit) if place else FROM_25(commit)
            search.record(Trial(commit, trial.status, trial.signature, crowded=not alone[-1]))
    assert [it.commit for it in step.culprits] == ["25"]
    assert not all(alone)
    assert "the trials after that ran alone" in step.reason


@pytest.mark.parametrize("commit", ["24", "25"])
def test_one_failed_build_does_not_hide_the_culprit(commit):
    left = [Trial(commit, Status.BUILD_FAILED, "the download broke off")]
    result = drive(HISTORY, lambda c: left.pop() if c == commit and left else FROM_25(c))
    assert not left
    assert result.blamed == ["25"]


@pytest.mark.parametrize("seed", range(10))
def test_builds_that_fail_at_random_blame_nobody(seed):
    behaviour = flaky_builds(failing([]), random.Random(seed), 0.5, "killed")
    assert not drive(HISTORY, behaviour).blamed


@pytest.mark.parametrize("find", Find)
@pytest.mark.parametrize(
    "bugs",
    [
        pytest.param([Bug("9", mended_by="20"), Bug("27", relands="9")], id="relanded"),
        pytest.param([Bug("9", "20", in_its_lines=False), Bug("27")], id="mended elsewhere"),
        pytest.param([Bug("9", "20", False, can_be_reverted=False), Bug("27")], id="built upon"),
    ],
)
def test_a_change_that_was_undone_is_not_the_answer(bugs, find):
    bugs = Bugs(HISTORY, *bugs)
    changed = bugs.bad if find is Find.REGRESSION else set(span(0, 32)) - bugs.bad
    result = drive(HISTORY, failing(changed), Options(find), bugs=bugs)
    assert result.blamed == ["27"]
    assert result.conclusion.reason.count("the same failure earlier") == 1


def test_a_fault_that_began_before_another_was_mended_is_the_answer():
    bugs = Bugs(HISTORY, Bug("9", "20", in_its_lines=False), Bug("14"))
    result = drive(HISTORY, failing(bugs.bad), bugs=bugs)
    assert result.blamed == ["14"]
    assert "with 14 reverted, it failed 0 of" in result.conclusion.reason


def test_a_second_fault_with_the_same_symptom_is_named_beside_the_first():
    bugs = Bugs(HISTORY, Bug("9"), Bug("14"))
    result = drive(HISTORY, failing(bugs.bad), bugs=bugs)
    assert result.blamed == ["9"]
    assert "not enough: 14 has the same effect" in result.conclusion.reason


def test_a_release_that_was_mended_is_not_the_answer_where_nothing_can_be_reverted():
    assert drive(line(16), failing([*span(3, 9), *span(14, 16)])).blamed == ["14"]


@pytest.mark.parametrize("period", [2, 3, 5])
def test_state_that_one_run_leaves_to_the_next_blames_nobody_and_ends(period):
    runs = count()
    result = drive(line(16), lambda c: passed(c) if next(runs) % period else failed(c))
    assert not result.blamed
    assert result.runs <= 250


@pytest.mark.parametrize("seed", range(5))
def test_a_search_that_cannot_settle_stops_and_says_why(seed):
    result = drive(line(16), flaky(span(9, 16), random.Random(seed), 0.55, 0.45))
    assert result.blamed in ([], ["9"])
    assert result.runs <= 400
    assert result.conclusion.reason
