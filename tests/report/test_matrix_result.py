"""Which failures an expectation excuses, and what a run's verdicts add up to."""

import pytest

from stackbisect.observation import Device, Observation, Verdict
from stackbisect.record.events import TrialRan
from stackbisect.record.journal import Journal
from stackbisect.report.matrix_events import Check, Expectation, MatrixPlanned, PlannedCell
from stackbisect.report.matrix_result import read_result

CPU, GPU = Check("train", Device.CPU), Check("train", Device.GPU)
FAILURES = (Verdict.WRONG, Verdict.HANG, Verdict.CRASH)
ANY_FAILURE = Expectation("known", (CPU, GPU), FAILURES)
A_HANG = Expectation("known", (CPU, GPU), (Verdict.HANG,))
ON_GPU = Expectation("known", (GPU,), FAILURES)


@pytest.mark.parametrize(
    ("verdicts", "expectations", "words", "outcome"),
    [
        (["pass", "not-run"], (), ["pass", "not run"], "passed"),
        (["pass"], (), ["pass", "not run"], "stopped"),
        (["infra", "at-risk"], (), ["infra", "at-risk"], "failed"),
        (["infra", "pass"], (), ["infra", "pass"], "infrastructure-error"),
        (["not-run", "not-run"], (ANY_FAILURE,), ["not run", "not run"], "nothing-ran"),
        (["pass", "wrong"], (ANY_FAILURE,), ["pass", "wrong (expected)"], "passed"),
        (["pass", "pass"], (ON_GPU,), ["pass", "unexpected pass"], "passed"),
        (["pass", "not-run"], (ON_GPU,), ["pass", "not run"], "passed"),
        (["wrong", "wrong"], (ON_GPU,), ["wrong", "wrong (expected)"], "failed"),
        (["pass", "crash"], (A_HANG,), ["pass", "crash"], "failed"),
        (["infra", "hang"], (ANY_FAILURE,), ["infra", "hang (expected)"], "infrastructure-error"),
    ],
)
def test_the_grid_and_the_outcome_follow_from_the_journal(
    tmp_path, verdicts, expectations, words, outcome
):
    journal = Journal(tmp_path / "journal.jsonl")
    cell = PlannedCell("cell", (CPU, GPU), expectations)
    journal.append(MatrixPlanned("m.toml", "adder", "git", "0" * 40, "v1", (cell,), (), ()))
    for check, verdict in zip(cell.checks, verdicts, strict=False):
        seen = Observation(Verdict(verdict), "")
        journal.append(TrialRan("cell", "0" * 40, "v1", "train", check.device, seen, True, 1, None))

    result = read_result(journal)

    assert ([entry.word for entry in result.entries], result.outcome) == (words, outcome)
