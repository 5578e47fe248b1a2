"""A trial plans with the last run's facts, and gives the verdict that a survey would lead to."""

from dataclasses import replace

import pytest

from stackbisect.probes import suite
from stackbisect.probes.base import Target
from stackbisect.suite.assumption import Assumption, WrongAssumptionError
from stackbisect.suite.facts import imported_facts
from tests.support.planted import MPI_OPS


def answer(version="1", features=("Gloo",), **more):
    return {"frameworks": {"toy": {"version": version, "features": list(features)}}, **more}


@pytest.mark.parametrize(
    ("of_ranks", "of_survey", "version"),
    [
        ([answer("2")] * 2, None, "2"),
        ([], answer("3"), "3"),
        ([answer("2"), None], answer("3"), "3"),
        ([answer("2", features=["MPI"])] * 2, answer("3"), "3"),
        ([answer("2"), answer("4")], answer("3"), "3"),
    ],
)
def test_ranks_that_agree_bear_the_facts_out_and_otherwise_the_survey(of_ranks, of_survey, version):
    assumption = Assumption(answer(), lambda: imported_facts(of_survey))
    assumption.settle(of_ranks)
    assert assumption.facts.build("toy").version == version


@pytest.mark.parametrize("truth", [answer(features=["MPI"]), answer(lightning=["lightning"])])
@pytest.mark.parametrize("ranks", [0, 2])
def test_facts_that_no_longer_hold_are_refused(truth, ranks):
    with pytest.raises(WrongAssumptionError) as raised:
        Assumption(answer(), lambda: imported_facts(truth)).settle([truth] * ranks)
    assert raised.value.facts == imported_facts(truth)


def test_later_trials_import_no_framework_for_the_survey_and_see_what_changed(
    horovod_bench, stack, tmp_path, monkeypatch
):
    monkeypatch.setattr(suite, "_imported", {})
    cell, log = horovod_bench[0].stack, tmp_path / "importers"
    variables = {"PYTHONPATH": str(stack.site)}
    target = Target(cell.cell, cell.environment, stack.site, tmp_path, tmp_path / "log", 300)
    stack.append(MPI_OPS, f"import sys; open({str(log)!r}, 'a').write(sys.argv[1] + ' ')")

    def trial():
        log.write_text("")
        seen = suite.SuiteCheck("gradient-average").observe(replace(target, variables=variables))
        return seen, log.read_text().split().count("imports")

    assert trial()[1] == 1
    stack.append("horovod/__init__.py", "__version__ = '9.9'")
    seen, surveys = trial()
    assert (seen.verdict, seen.proof["Horovod"], surveys) == ("pass", "9.9", 0)
    stack.append(MPI_OPS, "raise ValueError('planted')")
    (misled, _), (unassuming, _) = trial(), trial()
    assert misled.summary.startswith("importing horovod")
    assert (misled.verdict, misled.signature) == ("crash", unassuming.signature)
    assert (tmp_path / "log").read_text().count("starting again") == 1
