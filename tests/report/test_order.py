"""On each page, what failed or passed comes before what was skipped."""

import pytest

from stackbisect.journal.events.probe import CheckRan, StackDescribed
from stackbisect.model.observation import Observation, Verdict
from tests.support.browser import unfold
from tests.support.journals import PASSED, matrix_events, rendered

# In the order in which they ran, which is also that of their names.
SEEN = {
    "a-skipped": Observation(Verdict.NOT_RUN, "it needs `a flag` <b>"),
    "b-passed": PASSED,
    "c-failed": Observation(Verdict.WRONG, "summed"),
}


def in_order_of_height(page, within):
    def height(name):
        return page.locator(within).get_by_text(name).first.bounding_box()["y"]

    return sorted(SEEN, key=height)


def test_the_checks_of_a_stack(tmp_path, open_report):
    checks = (CheckRan(name, None, seen) for name, seen in SEEN.items())
    page = open_report(rendered(tmp_path, "probe", StackDescribed("node", {}), *checks))

    assert in_order_of_height(page, ".trial, .reasons") == ["c-failed", "b-passed", "a-skipped"]
    assert page.locator(".reasons code").all_inner_texts() == ["a flag"]
    assert "it needs a flag <b>" in page.inner_text(".reasons")


@pytest.mark.parametrize("varying", ["cells", "checks"])
def test_the_cells_and_the_checks_of_a_matrix(varying, tmp_path, open_report):
    cells, checks = (SEEN, ["run"]) if varying == "cells" else (["one"], SEEN)
    events = matrix_events(cells, checks, lambda cell, check: SEEN.get(cell) or SEEN[check])

    page = unfold(open_report(rendered(tmp_path, "matrix", *events)))

    assert in_order_of_height(page, ".cell") == ["c-failed", "b-passed", "a-skipped"]
