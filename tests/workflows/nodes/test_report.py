"""The reports of `nodes`, from the journals of simulated fleets."""

import json
from xml.etree import ElementTree

import pytest

from stackbisect.journal.directory import open_run
from stackbisect.journal.events.nodes import GroupRan, NodesConcluded, NodesPlanned
from stackbisect.journal.events.trials import RunStarted
from stackbisect.model.observation import Observation, Verdict
from stackbisect.report.writer import write_report
from stackbisect.system.host import Host
from stackbisect.workflows.nodes.view import build_report
from tests.search.fleet.simulation import Fleet, hangs, shaped, with_bad_nodes, wrong
from tests.support.schemas import validate


def reported(path, fleet, finished=True, **options):
    conclusion = fleet.search(**options)
    with open_run(path, RunStarted("nodes", (), "1", Host("Linux", "x86_64", 2, ()))) as run:
        run.journal.append(NodesPlanned(fleet.nodes, ("compute", "bandwidth"), 0.2, "slurm"))
        for launch in fleet.launches:
            checks = {
                name: Observation(Verdict.WRONG, "<b>2 + 2</b> is 5")
                if it.failed
                else Observation(Verdict.PASS, "it is right", metric=it.cost, unit="s")
                for name, it in launch.readings.items()
            }
            costs = {name: it.cost for name, it in launch.readings.items() if it.cost}
            lost = "It does not answer." * launch.lost
            ran = GroupRan(launch.round, launch.nodes, checks, costs, launch.kinds, lost)
            run.journal.append(ran, synced=False)
        if finished:
            run.journal.append(NodesConcluded(conclusion))
        code = write_report(run, build_report).exit_code
    return code, validate(json.loads((path / "result.json").read_text()), closed=True)


@pytest.mark.parametrize(
    ("faults", "options", "outcome", "code"),
    [
        ([], {}, "passed", 0),
        ([wrong("n1")], {}, "faulty", 1),
        ([wrong()], {}, "failed", 1),
        ([wrong(size=5)], {"at_scale": True}, "failed", 1),
        ([wrong("n1", dead=True)], {}, "incomplete", 4),
        ([wrong("n1", "n2", dead=True)], {}, "incomplete", 4),
        ([wrong(dead=True)], {}, "infrastructure-error", 3),
        ([wrong("n1")], {"finished": False}, "stopped", 4),
    ],
)
def test_each_outcome_has_its_exit_code(tmp_path, faults, options, outcome, code):
    exit_code, result = reported(tmp_path, Fleet(6, tuple(faults)), **options)
    assert (result["outcome"], exit_code) == (outcome, code)
    assert bool(result["culprits"]) is (outcome == "faulty")
    totals = ElementTree.parse(tmp_path / "junit.xml").getroot().attrib
    assert bool(int(totals["failures"]) + int(totals["errors"])) is bool(code)


def test_a_rack_that_is_far_from_the_rest_is_told_and_not_excluded(tmp_path):
    far = [shaped(one, other) for one in ("n0", "n1", "n2", "n3") for other in ("n4", "n5")]
    _, result = reported(tmp_path, Fleet(6, tuple(far)))
    (common,) = result["widespread"]
    assert (result["outcome"], result["exclude"]["nodes"]) == ("failed", [])
    assert common["side"] == ["n4", "n5"]
    assert common["summary"].startswith("n[4-5] pass with each other")


def test_a_node_and_a_link_are_named_with_what_keeps_a_job_off_them(tmp_path, open_report):
    _, result = reported(tmp_path, Fleet(8, (wrong("n3"), shaped("n4", "n6"))))
    node, link = result["culprits"]
    assert (node["node"], node["verdict"], link["link"], link["verdict"]) == (
        "n3",
        "wrong",
        ["n4", "n6"],
        "slow",
    )
    assert result["exclude"]["slurm"] == "--exclude=n[3-4]"
    assert result["exclude"]["kubectl"] == "--field-selector=metadata.name!=n3,metadata.name!=n4"
    page = open_report(tmp_path)
    assert page.locator(".chips .s0").all_inner_texts() == ["✗ n3"]
    assert page.locator(".pairs .s0").count() == 2
    assert "<b>2 + 2</b> is 5" in page.locator("#finding-0").inner_text()


def test_the_maps_of_a_thousand_nodes_fit_on_one_screen(tmp_path, open_report):
    fleet = with_bad_nodes(1024, 0.01, seed=0)
    fleet.faults += (hangs("n7", dead=True),)
    _, result = reported(tmp_path, fleet)
    assert (len(result["culprits"]), result["possible_pairs"]) == (10, 523776)
    assert len(result["pairs"]) == len(fleet.pairs)
    page = open_report(tmp_path, viewport={"width": 1280, "height": 900})
    assert [page.locator(f".map .s{it}").count() for it in (0, 2, 3)] == [10, 1013, 1]
    maps = page.locator(".maps").bounding_box()
    assert maps["y"] + maps["height"] < 900
    assert (tmp_path / "index.html").stat().st_size < 300_000
