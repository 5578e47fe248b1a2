"""A page stays small enough to forward, and holds nothing from outside its run."""

import re

import pytest

from benchmarks.report import write_run
from stackbisect.model.observation import Observation, Table, Verdict
from stackbisect.workflows.stored.render import render
from tests.support.browser import unfold
from tests.support.journals import matrix_events, rendered


@pytest.mark.parametrize("job", ["matrix", pytest.param("qualify", marks=pytest.mark.e2e)])
def test_500_cells_of_20_failures_with_long_logs_stay_under_10_mb(job, tmp_path):
    render(write_run(tmp_path, job, failing=1, locks=False))

    page = (tmp_path / "index.html").read_text()
    assert len(page.encode()) < 10_000_000
    assert len(set(re.findall(r'href="(logs/[^"]+)"', page))) == 10_000
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r' id="([^"]+)"', page))
    assert "RuntimeError: the sum is wrong</mark>" in page
    assert "To keep this page small" in page


def test_a_flood_of_one_failure_leaves_room_for_another(tmp_path):
    def observe(cell, probe):
        kind = "rare" if cell == "cell-99" else "common"
        table = Table(f"the {kind} table", ("",), (("<" * 300,),) * 20)
        return Observation(Verdict.WRONG, "<" * 5000, kind, (table,))

    cells = [f"cell-{number}" for number in range(100)]
    rendered(tmp_path, "matrix", *matrix_events(cells, ["sum"], observe))

    page = (tmp_path / "index.html").read_text()
    assert 0 < page.count("the common table") < 99
    assert "the rare table" in page


@pytest.mark.parametrize("log", ["../outside", "logs/link", "javascript:alert(1)", "//host/log"])
def test_a_journal_cannot_name_a_log_outside_its_run(log, tmp_path, open_report):
    (tmp_path / "outside").write_text("error: not for the page")
    (tmp_path / "run/logs").mkdir(parents=True)
    (tmp_path / "run/logs/link").symlink_to(tmp_path / "outside")
    seen = Observation(Verdict.CRASH, "x" * 500)
    events = matrix_events(["a" * 200], ["b" * 200], lambda *_: seen, lambda *_: log)

    page = unfold(open_report(rendered(tmp_path / "run", "matrix", *events)))

    assert "not for the page" not in page.content()
    address = page.get_by_role("link", name="log", exact=True).evaluate("it => it.href")
    assert address.startswith(tmp_path.as_uri())
