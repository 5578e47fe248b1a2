"""Of many checks, only those that can tell the ends apart run at the passing end."""

import pytest

from stackbisect.model.observation import Observation, Verdict
from stackbisect.probes import suite
from stackbisect.suite.catalogue import select
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo

CHECKS = [it.name for it in select(["allreduce"])]
FIRST, SUM, FUSED = CHECKS[0], "allreduce/average", "allreduce/fused"


@pytest.fixture
def bisect(tmp_path, monkeypatch):
    """Each commit lists the checks that fail in it. Returns the run, and the old end's checks."""

    def run_checks(checks, target, describes):
        faults = (target.built / "faults").read_text().split()
        verdicts = {it.name: Verdict.WRONG if it.name in faults else Verdict.PASS for it in checks}
        return {}, {name: Observation(it, it, it) for name, it in verdicts.items()}

    def run(old, new, *more):
        repo = Repo(tmp_path / "repo")
        commits = [repo.commit({"faults": " ".join(it), "n": str(it is new)}) for it in (old, new)]
        flags = ["--repo", repo.path, "--runtime=host", "--probe=allreduce", "--no-explain"]
        flags += ["--build=! grep -q unbuildable faults", *more]
        ran = stackbisect("bisect", *commits, *flags, out=tmp_path / "out")
        trials = ran.events("trial-ran")
        return ran, [{it["probe"] for it in trials if it["commit"] == end} for end in commits]

    monkeypatch.setattr(suite, "run_checks", run_checks)
    return run


def test_a_check_that_finds_no_fault_is_skipped_at_the_passing_end(bisect):
    ran, tried = bisect([FIRST], [FIRST, SUM, FUSED])
    assert (ran.result["probe"], ran.result["also_differ"]) == (SUM, [FUSED])
    assert tried == [{FIRST, SUM, FUSED}, set(CHECKS)]
    assert "of 3 checks, 2 passed, 1 failed" in ran.text
    assert f"skipped {len(CHECKS) - 3} checks that found no fault" in ran.text


def test_in_the_search_for_a_fix_the_new_end_is_spared(bisect):
    ran, tried = bisect([FUSED], [], "--find=fix")
    assert (ran.code, ran.result["probe"], tried) == (0, FUSED, [set(CHECKS), {FUSED}])


def test_if_nothing_tells_the_ends_apart_every_check_runs_at_both(bisect):
    ran, tried = bisect([SUM, FUSED], [FUSED], "--max-runs=2")
    assert tried == [set(CHECKS)] * 2
    assert "skipped" not in ran.text


@pytest.mark.parametrize(("old", "new"), [([], ["unbuildable"]), (["unbuildable"], [FUSED])])
def test_an_end_that_does_not_build_leaves_the_search_to_the_first_check(bisect, old, new):
    ran, _ = bisect(old, new, "--max-runs=2")
    assert ran.result["probe"] == FIRST
