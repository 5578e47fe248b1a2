"""Fleets that invite a wrong answer: racks, timings that change, and faults of one place."""

import math
import random

import pytest

from stackbisect.search.fleet.model import Gap, Launch, Options, Reading
from stackbisect.search.fleet.search import search
from tests.search.fleet.simulation import named, names

FAILS, LOST = "fails", "lost"


def searched(size, cost, seed=0, kind=lambda node: "", **options):
    """`cost` is given the numbers of a launch's nodes, in order, and that of its round."""
    draw = random.Random(seed)

    def launch(number, group):
        value = cost([int(it[1:]) for it in group], number)
        if value == LOST:
            return Launch(number, group, {}, lost=True)
        noise = math.exp(draw.gauss(0, 0.05))
        reading = Reading(True) if value == FAILS else Reading(cost=value * noise)
        return Launch(number, group, {"job": reading}, {it: kind(int(it[1:])) for it in group})

    def run_round(number, groups):
        return [launch(number, it) for it in groups]

    return search(names(size), Options(**options), run_round)


def racks(size, across):
    return lambda nodes, _: across if len({it // size for it in nodes}) > 1 else 1


@pytest.mark.parametrize("across", [1.5, FAILS])
@pytest.mark.parametrize(("size", "rack"), [(8, 6), (8, 4), (20, 16), (40, 32)])
def test_the_nodes_of_another_rack_are_not_named(size, rack, across):
    found = searched(size, racks(rack, across))
    (common,) = found.widespread
    assert (found.culprits, found.healthy) == ((), ())
    assert len({int(it[1:]) // rack for it in common.side}) == 1


@pytest.mark.parametrize("across", [1.5, FAILS])
def test_the_nodes_of_another_rack_are_not_named_at_scale(across):
    found = searched(16, racks(12, across), least_nodes=4)
    assert (found.culprits, {*found.widespread[0].side}) == ((), {*names(16)[12:]})


def test_neighbours_that_are_bad_with_each_other_too_are_named():
    found = searched(20, lambda nodes, _: 3 if nodes[1:] and max(nodes) >= 16 else 1)
    assert named(found) == {*names(20)[16:]}


def test_a_fleet_that_slows_down_in_mid_run_convicts_nobody():
    assert not searched(40, lambda _, number: 1.5 if number > 2 else 1).culprits


def test_timings_with_a_heavy_tail_convict_nobody():
    """With this seed a healthy node is slow in five of six repeats."""
    draw = random.Random(2)
    assert not searched(40, lambda *_: draw.paretovariate(4), seed=2).culprits


@pytest.mark.parametrize("size", [3, 5, 16])
def test_a_cold_first_round_hides_no_slow_node(size):
    def cost(nodes, number):
        return (3 if number == 1 else 1) * (2 if nodes == [1] else 1)

    assert named(searched(size, cost)) == {"n1"}


@pytest.mark.parametrize("size", [5, 16, 40])
def test_one_faster_node_does_not_make_the_rest_slow(size):
    found = searched(size, lambda nodes, _: {(1,): 0.6, (2,): 3}.get(tuple(nodes), 1))
    assert (named(found), found.widespread) == ({"n2"}, ())


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(("size", "bad"), [(3, 0), (3, 2), (5, 4), (16, 0), (16, 9), (16, 15)])
def test_a_node_that_is_bad_in_one_place_of_a_pair_is_named(size, bad, place):
    found = searched(size, lambda nodes, _: FAILS if nodes[1:] and nodes[place] == bad else 1)
    assert named(found) == {f"n{bad}"}


@pytest.mark.parametrize("size", [3, 16])
def test_a_node_that_goes_down_in_the_last_round_is_not_healthy(size):
    found = searched(size, lambda nodes, number: LOST if 1 in nodes and number > 3 else 1)
    assert (found.gaps, len(found.healthy)) == ({"n1": Gap.LOST}, size - 1)


def test_a_node_that_is_slow_only_at_scale_is_named():
    for seed in range(4):
        found = searched(16, lambda it, _: 5 if it[2:] and 3 in it else 1, seed, at_scale=True)
        assert named(found) == {"n3"}


def test_a_slow_node_in_each_half_is_named():
    found = searched(16, lambda nodes, _: 5 if {3, 12} & {*nodes} else 1, least_nodes=4)
    assert named(found) == {"n3", "n12"}


def test_a_slow_node_is_named_at_scale_though_the_halves_are_of_unlike_hardware():
    found = searched(
        16, lambda nodes, _: 3 if 3 in nodes else 1, kind=lambda it: str(it > 7), least_nodes=4
    )
    assert named(found) == {"n3"}
