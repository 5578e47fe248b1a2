"""The page of a qualification, in a real browser."""

import pytest

from stackbisect import __version__
from stackbisect.journal.directory import open_run
from stackbisect.journal.events.trials import RunStarted
from stackbisect.report.writer import write_report
from stackbisect.system.host import Host
from stackbisect.workflows.qualify.view import build_report
from tests.support.commands import Ran
from tests.support.releases import fails

FORGE = "https://github.com/team/app"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def no_go(releases):
    releases.commit(fails("old", "known"), tag="v2")
    releases.repo.git("remote", "add", "origin", f"{FORGE}.git")
    files = {"check.sh": fails("old", "known") + fails(MARKUP, "new")}
    releases.repo.commit(files, f"{MARKUP} (#7)")
    waiver = f"[[policy.waiver]]\nreason = '{MARKUP}'\nexpires = 2020-01-01"
    cells = ["fine", "known", "gpu\ncuda = '12.4'", "new"]
    return releases.qualify(baseline="v2", cells=cells, more=waiver, bisect=True)


def test_the_verdict_comes_first_and_each_square_leads_to_its_evidence(no_go, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((no_go.out / "index.html").as_uri())

    assert "is a no-go: 1 new failure; the culprit is" in page.inner_text("h1")
    culprit = page.locator(".blamed")
    assert MARKUP in culprit.inner_text() and culprit.bounding_box()["y"] < 800
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "run (GPU) in gpu" in page.inner_text("#gaps + table")
    assert "expired" in page.inner_text("#waivers + div")
    links = [it.get_attribute("href") for it in culprit.locator("a").all()]
    assert links == [f"{FORGE}/commit/{no_go.blamed[0]}", f"{FORGE}/pull/7"]
    for link in page.locator("a[href]:not(.blamed a)").all():
        target = link.get_attribute("href")
        assert page.locator(target).count() if target[0] == "#" else (no_go.out / target).exists()

    rows = page.locator(".grid tr[data-cell]:visible th")
    assert rows.all_inner_texts() == ["new", "gpu", "known", "fine"]
    assert page.locator(".cell h3").all_inner_texts() == ["new", "gpu", "known", "fine"]
    page.get_by_label("Blocks a go").check()
    assert rows.all_inner_texts() == ["new", "gpu"]
    page.check("#show-known-failure")
    assert rows.all_inner_texts() == ["known"]
    page.click(".grid a:has-text('known failure')")
    assert "error: old" in page.inner_text(":target")
    assert "the baseline failed 3 of 3 runs" in page.inner_text(":target")


def test_the_widest_failure_comes_first_and_a_long_list_is_folded(releases, open_report):
    releases.commit("".join(fails(f"only {it}", it) for it in "abcde") + fails("wide", "y|z"))

    ran = releases.qualify(cells="abcdeyz", more="[policy]\nrepeats = 2")

    page = open_report(ran.out, java_script_enabled=False)
    shown = page.locator(".group:visible").all_inner_texts()
    assert len(shown) == 4 and "error: wide" in shown[0]
    page.get_by_text("2 more kinds of failure").click()
    assert page.locator(".group:visible").count() == 6


def test_a_run_that_was_killed_before_its_plan_is_incomplete(tmp_path, empty_cache):
    started = RunStarted("qualify", (), __version__, Host("Linux", "x86_64", 2, ()))
    with open_run(tmp_path / "run", started) as run:
        write_report(run, build_report)

    assert Ran(0, "", run.path).result["outcome"] == "incomplete"
    assert "It was killed" in (run.path / "index.html").read_text()
