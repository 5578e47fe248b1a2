"""What a CI service shows of a qualification."""

from junitparser import JUnitXml

from tests import in_process
from tests.releases import fails


def test_a_no_go_says_what_failed_and_which_lines_did_it(releases):
    releases.repo.commit({"check.sh": fails("3 is not 4")}, "Add in a hurry")
    flags = releases.flags(cells=["a", "b"])

    ran = in_process.stackbisect(
        "qualify", "HEAD", "--baseline", "v1", *flags, out=releases.directory / "run"
    )

    cases = [case for suite in JUnitXml.fromfile(str(ran.out / "junit.xml")) for case in suite]
    failed = next(case for case in cases if case.name == "run (CPU)")
    assert failed.result[0].message.endswith("error: 3 is not 4 (the baseline passes)")
    assert failed.time > 0
    summary = (ran.out / "summary.md").read_text()
    assert "**Checks:** 2 new failures, 2 passed\n" in summary
    assert f"**Candidate:** {ran.blamed[0]}\n" in summary
    assert "Add in a hurry (confidence 99." in summary
    assert "@@ check.sh:1\n- exit 0\n+ case $CELL" in summary
    assert "covers" not in summary
    assert "    check.sh:1\n      - exit 0\n" in ran.text
    assert '<span class="removed">- exit 0' in (ran.out / "index.html").read_text()
