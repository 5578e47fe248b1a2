"""Where trials run, on nodes that are only names."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from stackbisect.config.cell import Cell
from stackbisect.executors.base import Launch, Placed
from stackbisect.executors.homes import HomeNodes
from stackbisect.executors.retries import LostJobError
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.observation import Observation, Verdict
from stackbisect.probes.base import Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.system.host import Host, Node
from tests.support.quiet import Quiet


class Search:
    """`faults` has what goes wrong on a node: a verdict, or a list of losses to come."""

    def __init__(self, directory, timed=False):
        self.faults, self.distrusted, self.heard = {}, set(), []
        self._homes = HomeNodes(timed, 3, Quiet(), self.distrusted.update)
        self._placement = SimpleNamespace(nodes_of=Cell("any"), run=RunDirectory(directory))
        self._target = Target(*[None] * 6, on_output=self.heard.append, on_line=self.heard.append)

    def trial(self, commit, free, meanwhile=lambda: None):
        """Returns the node whose result counts. Away from home, the trial gets the `free` one."""

        def attempt(launch, home):
            (name,) = home or [free]
            meanwhile()
            target = launch.target()
            target.on_line(name)
            target.on_output(name)
            if isinstance(fault := self.faults.get(name), list) and fault:
                raise fault.pop()
            node = Node(name, Host("Linux", "x86_64", 1, ()))
            return Placed([Observation(fault or Verdict.PASS, "")], (node,))

        probes = [ShellCommand("true")]
        launch = Launch(Cell("any"), commit, None, probes, False, None, lambda: self._target)
        return self._homes.run(launch, self._placement, 1, attempt).nodes[0].name


def loss(node):
    return [LostJobError("It is lost.", nodes=[node])]


def test_repeats_run_where_the_first_trial_passed(tmp_path):
    search = Search(tmp_path)
    search.faults["bad"] = Verdict.CRASH
    ran = [search.trial(*it) for it in (("1", "bad"), ("2", "a"), ("3", "b"), ("1", "b"))]
    assert ran == ["bad", "a", "b", "a"]


@pytest.mark.parametrize("fault", [Verdict.WRONG, Verdict.NOT_RUN, Verdict.INFRA])
def test_what_does_not_pass_on_an_unproven_node_is_run_again_at_home(tmp_path, fault):
    search = Search(tmp_path)
    search.faults["bad"] = fault
    assert [search.trial("1", "a"), search.trial("2", "bad")] == ["a", "a"]
    assert search.distrusted == {"bad"} and search.heard == ["a"] * 4


def test_a_lost_home_moves_to_a_node_that_has_passed(tmp_path):
    search = Search(tmp_path)
    search.trial("1", "a")
    search.trial("2", "b")
    search.faults = {"a": loss("a"), "bad": Verdict.WRONG}
    assert [search.trial("1", "bad"), search.trial("3", "bad")] == ["b", "b"]


def test_timed_trials_keep_their_home_through_one_mishap(tmp_path):
    search = Search(tmp_path, timed=True)
    search.trial("1", "a")
    search.faults["a"] = loss("a")
    assert search.trial("2", "b") == "a"


def test_timed_trials_that_start_together_get_one_home(tmp_path):
    search, both = Search(tmp_path, timed=True), threading.Barrier(2)

    def wait_for_the_other():
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.2)

    with ThreadPoolExecutor() as pool:
        ran = pool.map(lambda it: search.trial(it, it, wait_for_the_other), "ab")
    assert len(set(ran)) == 1
