import itertools
import time

from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Observation, Verdict
from stackbisect.workflows.bisect.progress import TrialPrinter, describe_verdict
from tests.support.quiet import Quiet

PASSED = Observation(Verdict.PASS, "all is well")
WRONG = Observation(Verdict.WRONG, "the sum is 6", "the sum is <n>")
CRASHED = Observation(Verdict.CRASH, "it died of SIGSEGV", "SIGSEGV")


def printed(*runs):
    progress = Quiet()
    printer = TrialPrinter(progress)
    for label, seen in runs:
        printer.starting([label])
        printer.show(TrialRan("cell", label, label, "run", None, seen, True, 0.0, None))
    printer.sum_up()
    return [line.strip() for line in progress.lines]


def test_a_failure_is_described_again_only_if_it_differs():
    assert printed(("v4", WRONG), ("v3", WRONG), ("v2", CRASHED), ("v1", WRONG)) == [
        "v4: the check failed: the sum is 6",
        "v3: the check failed",
        "v2: the check crashed: it died of SIGSEGV",
        "v1: the check failed (in the same way as v4)",
    ]


def test_repeats_are_summed_up_before_the_next_revision():
    assert printed(*[("v1", PASSED), ("v3", WRONG)] * 3, ("v2", PASSED))[2:] == [
        "v1: the check passed (2 of 2 runs)",
        "v3: the check failed (2 of 2 runs)",
        "v2: the check passed",
    ]


def test_a_repeat_that_ends_in_a_new_way_is_printed_at_once():
    assert printed(*[("v1", PASSED)] * 3, ("v1", CRASHED))[1:] == [
        "v1: the check crashed: it died of SIGSEGV",
        "v1: the check passed (2 of 3 runs), crashed (1)",
    ]


def test_slow_repeats_do_not_leave_a_log_silent(monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count(step=100).__next__)
    assert printed(*[("v1", PASSED)] * 3)[1:] == ["v1: the check passed (1 more run)"] * 2


def test_every_verdict_has_words_of_its_own():
    assert len({describe_verdict("run", verdict) for verdict in Verdict}) == len(Verdict)
