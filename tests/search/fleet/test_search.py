"""The search of a fleet, on simulated nodes."""

from itertools import combinations

import pytest

from stackbisect.search.fleet.model import Gap, Launch, Options, Reading
from stackbisect.search.fleet.search import search
from tests.search.fleet.simulation import (
    Fleet,
    hangs,
    named,
    names,
    shaped,
    slow,
    with_bad_nodes,
    wrong,
)

SEEDS = range(8)


def test_a_thousand_nodes_are_sorted_out_in_six_rounds():
    """benchmarks/search/fleet.py runs enough seeds to give a percentage."""
    for seed in range(8):
        fleet = with_bad_nodes(1024, 0.01, seed)
        found = fleet.search()
        assert named(found) == {it.nodes[0] for it in fleet.faults}
        assert found.rounds <= 6
        assert len(found.healthy) == 1014
        assert len(fleet.pairs) > 1500


@pytest.mark.parametrize("size", [3, 4, 5, 7, 8])
def test_a_small_healthy_fleet_passes_with_every_pair_tried(size):
    fleet = Fleet(size)
    assert fleet.search().healthy == fleet.nodes
    assert fleet.pairs == set(map(frozenset, combinations(fleet.nodes, 2)))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 9, 33])
def test_timings_that_vary_twofold_convict_nobody(size):
    assert not any(Fleet(size, noise=0.5, seed=it).search().culprits for it in SEEDS)


@pytest.mark.parametrize("size", [3, 4, 5, 8, 9, 33])
@pytest.mark.parametrize("fault", [wrong, hangs, slow, shaped])
def test_one_bad_node_is_named_after_fresh_repeats(size, fault):
    found = Fleet(size, (fault("n1"),)).search()
    (culprit,) = found.culprits
    assert (culprit.nodes, found.unconfirmed, found.widespread) == (("n1",), (), ())
    assert culprit.repeats.shown >= 2
    assert culprit.chance <= 0.01
    assert "n1" not in found.healthy


@pytest.mark.parametrize("fault", [wrong, slow])
def test_of_two_nodes_the_one_that_is_bad_alone_is_named(fault):
    assert named(Fleet(2, (fault("n1"),)).search()) == {"n1"}


def test_two_nodes_cannot_tell_whose_fault_their_pair_is():
    failing, timed = (Fleet(2, (it("n1"),)).search() for it in (hangs, shaped))
    assert (failing.culprits, len(failing.widespread)) == ((), 1)
    assert (timed.culprits, timed.healthy, {*timed.gaps.values()}) == ((), (), {Gap.NO_PEER})


@pytest.mark.parametrize("size", [3, 4, 5, 8])
@pytest.mark.parametrize("fault", [hangs, shaped])
def test_a_bad_link_is_told_from_its_nodes(size, fault):
    found = Fleet(size, (fault("n0", "n2"),)).search()
    assert named(found) == {"n0-n2"}
    assert found.healthy == names(size)


def test_a_bad_link_of_a_large_fleet_is_found_if_it_is_tried():
    healthy = Fleet(64)
    healthy.search()
    tried = min(map(sorted, healthy.pairs))
    assert named(Fleet(64, (hangs(*tried),)).search()) == {"-".join(tried)}
    more = Fleet(64)
    more.search(pair_rounds=10)
    assert 90 < len(healthy.pairs) <= 3 * 32
    assert 300 < len(more.pairs) <= 10 * 32


def test_two_bad_links_of_one_node_are_not_the_node():
    assert named(Fleet(6, (hangs("n0", "n1"), hangs("n0", "n2"))).search()) == {"n0-n1", "n0-n2"}


def test_a_gross_slowdown_shows_through_heavy_noise():
    for seed in SEEDS:
        assert named(Fleet(4, (shaped("n1", times=30),), 0.4, seed).search()) == {"n1"}


@pytest.mark.parametrize("size", [4, 9, 32])
def test_two_bad_nodes_are_named_though_they_were_paired_together(size):
    healthy = Fleet(size)
    healthy.search()
    together = next(it.nodes for it in healthy.launches if it.nodes[1:])
    assert named(Fleet(size, tuple(map(hangs, together))).search()) == set(together)


@pytest.mark.parametrize("size", [8, 33])
def test_a_node_that_fails_now_and_then_is_never_passed_once_it_has_failed(size):
    caught = 0
    for seed in SEEDS:
        fleet = Fleet(size, (hangs("n1", rate=0.5),), seed=seed)
        found = fleet.search()
        assert named(found) <= {"n1"}
        failed = any(it.readings["bandwidth"].failed for it in fleet.launches)
        assert ("n1" in found.healthy) is not failed
        caught += bool(found.culprits)
    assert caught >= 5


@pytest.mark.parametrize(("fault", "seed"), [(hangs, 36), (shaped, 57)])
def test_a_node_that_happens_to_fail_with_one_partner_is_not_taken_for_a_link(fault, seed):
    fleet = Fleet(48, (fault("n5", rate=0.5), fault("n30", rate=0.7)), seed=seed)
    assert named(fleet.search()) <= {"n5", "n30"}


def test_more_repeats_alone_catch_a_rarer_fault():
    def passes(repeats):
        fleets = (Fleet(12, (wrong("n1", rate=0.2),), seed=it) for it in SEEDS)
        return sum("n1" in it.search(repeats=repeats).healthy for it in fleets)

    assert passes(20) == 0 < passes(1)


@pytest.mark.parametrize("size", [3, 4, 10])
@pytest.mark.parametrize("kind", ["all wrong", "all hang", "most wrong", "most slow"])
def test_a_fault_of_all_or_most_nodes_names_nobody_and_is_no_pass(size, kind):
    most = names(size // 2 + 1)
    faults = {
        "all wrong": [wrong()],
        "all hang": [hangs()],
        "most wrong": map(wrong, most),
        "most slow": map(slow, most),
    }
    found = Fleet(size, tuple(faults[kind])).search()
    assert (found.culprits, found.healthy) == ((), ())
    assert found.widespread


def test_a_check_that_fails_everywhere_does_not_hide_a_bad_node():
    found = Fleet(12, (wrong(), shaped("n3"))).search()
    assert (named(found), bool(found.widespread)) == ({"n3"}, True)


def test_a_fleet_that_is_flaky_throughout_names_nobody():
    assert not any(Fleet(6, (wrong(rate=0.2),), seed=it).search().culprits for it in SEEDS)


def test_an_outage_during_the_repeats_convicts_nobody():
    def run_round(number, groups):
        def fails(group):
            return number > 4 or (number == 4 and group == groups[0])

        return [Launch(number, it, {"job": Reading(fails(it))}) for it in groups]

    found = search(names(64), Options(), run_round)
    assert found.culprits == ()
    assert found.unconfirmed or found.widespread


def test_unlike_hardware_is_compared_only_with_its_like():
    older = dict.fromkeys(names(12)[6:], 3)
    assert Fleet(12, speeds=older).search().healthy == names(12)
    assert named(Fleet(12, (slow("n1"),), speeds=older).search()) == {"n1"}
    assert Fleet(5, speeds={"n0": 3}).search().gaps == {"n0": Gap.NO_PEER}


@pytest.mark.parametrize("size", [1, 2])
def test_a_node_that_could_not_be_tested_is_neither_healthy_nor_named(size):
    found = Fleet(9, (wrong("n1", dead=True, size=size),)).search()
    assert (found.culprits, found.gaps) == ((), {"n1": Gap.LOST})
    assert len(found.healthy) == 8


def test_a_node_that_skips_a_check_of_its_peers_is_not_healthy():
    def run_round(number, groups):
        checks = {it: ["a"] if "n1" in it else ["a", "b"] for it in groups}
        return [Launch(number, it, dict.fromkeys(checks[it], Reading())) for it in groups]

    assert search(names(4), Options(), run_round).gaps == {"n1": Gap.NOT_RUN}


@pytest.mark.parametrize("least", [1, 4])
@pytest.mark.parametrize(
    ("faults", "culprits"),
    [
        ([], set()),
        ([wrong("n5", size=6)], {"n5"}),
        ([wrong("n5", size=14)], {"n5"}),
        ([wrong("n5", size=4), wrong("n12", size=4)], {"n5", "n12"}),
        ([hangs("n2", "n9", size=4)], {"n2-n9"}),
    ],
)
def test_a_job_that_fails_only_at_scale_is_halved(faults, culprits, least):
    fleet = Fleet(16, tuple(faults))
    found = fleet.search(at_scale=True, least_nodes=least)
    assert (named(found), found.widespread) == (culprits, ())
    assert min(len(it.nodes) for it in fleet.launches) >= least
    assert max(len(it.nodes) for it in fleet.launches) == 16


def test_halving_a_thousand_nodes_takes_tens_of_launches():
    fleet = Fleet(1024, (wrong("n700", size=64),))
    assert named(fleet.search(least_nodes=64)) == {"n700"}
    assert len(fleet.launches) < 50


def test_when_the_size_is_the_cause_nobody_is_named():
    found = Fleet(16, (wrong(size=7),)).search(at_scale=True)
    (cause,) = found.widespread
    assert (found.culprits, found.healthy, cause.passes_on, cause.symptom.size) == ((), (), 6, 7)


def test_a_slow_node_is_found_by_a_job_that_needs_many():
    assert named(Fleet(16, (slow("n3"),)).search(least_nodes=4)) == {"n3"}


def test_a_failure_at_scale_that_comes_and_goes_blames_no_healthy_node():
    for seed in SEEDS:
        found = Fleet(16, (wrong("n5", size=4, rate=0.6),), seed=seed).search(least_nodes=4)
        assert named(found) <= {"n5"}
