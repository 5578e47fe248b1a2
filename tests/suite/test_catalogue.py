"""Which checks a name, a family or a glob selects."""

from pathlib import Path

import pytest

from stackbisect.config.matrix import load_probes
from stackbisect.config.project import load_project
from stackbisect.model.errors import UsageError
from stackbisect.probes.table import find_probes
from stackbisect.suite.catalogue import CHECKS, select
from stackbisect.suite.facts import Build, Facts
from stackbisect.suite.launch.launchers import LAUNCHERS
from stackbisect.suite.plan import Context
from stackbisect.suite.settings import Settings


def names(*patterns):
    return {check.name for check in select(patterns)}


def test_each_check_is_a_default_one_an_edge_case_or_a_timing():
    parts = [names(it) for it in ("correctness", "edge", "speed", "node")]
    assert sorted(name for part in parts for name in part) == sorted(CHECKS)
    assert {"edge/join", "allreduce/empty"} <= names("edge") == names("edge/*")
    assert "collective/join" in names("correctness")


def test_horovod_is_spared_the_checks_that_none_of_its_revisions_can_change():
    chosen = {probe.name for probe in find_probes(load_project("horovod").probes)}
    assert chosen & CHECKS.keys() == names("correctness") - names("torch")


def test_an_edge_check_answers_to_its_own_name_and_family():
    assert names("allreduce/empty") == {"allreduce/empty"} < names("allreduce")


def test_an_edge_check_shares_no_launch_with_a_default_one():
    facts = Facts({"torch": Build("2", ["gloo"]), "horovod": Build("1", ["Gloo"])})
    context = Context(facts, LAUNCHERS, Settings(), "cpu", 8, Path())

    def launches(*patterns):
        return {job.config for check in select(patterns) for job in check.plan(context)}

    assert not launches("edge") & launches("collective", "ddp", "torch")
    assert not launches("edge/join") & launches("edge/*-empty")


def declaring(name, directory):
    (directory / "mine.py").touch()
    (directory / "probes.toml").write_text(f'[[probe]]\nname = "{name}"\nscript = "mine.py"\n')
    return load_probes(str(directory / "probes.toml"))


@pytest.mark.parametrize("family", ["edge", "torch"])
def test_a_matrix_may_add_to_an_open_family(tmp_path, family):
    probes = find_probes([family], declaring(f"{family}/mine", tmp_path))
    assert {probe.name for probe in probes} == {f"{family}/mine", *names(family)}


@pytest.mark.parametrize("name", ["edge", "edge/join", "training/mine"])
def test_a_matrix_may_not_take_a_name_of_the_suite(tmp_path, name):
    with pytest.raises(UsageError, match="that name is stackbisect's"):
        find_probes([name], declaring(name, tmp_path))
