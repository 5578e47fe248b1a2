"""`bisect --axis NAME --bad VERSION`, over a user's Python."""

import pytest

from tests.support.in_process import stackbisect
from tests.support.overlays import only_these, python_with, wheel

PASSES, FAILS, OTHER = "", "assert False, 'the gauge is off'", "import what_is_no_more"


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Takes the source of each release from 1.0 on. One with None cannot be installed."""
    monkeypatch.chdir(tmp_path)
    for name, value in only_these(tmp_path / "index").items():
        monkeypatch.setenv(name, value)

    def run(sources, *flags):
        for number, source in enumerate(sources):
            files, needs = {"sb_gauge.py": source or ""}, ["sb-withdrawn"] * (source is None)
            wheel(tmp_path / "index", "sb-gauge", f"1.{number}", files, needs)
        flags += (
            "--python",
            python_with(tmp_path / "venv"),
            "--run",
            "python -c 'import sb_gauge'",
        )
        flags += ("--repro-rate", "1", "--confidence", "0.9", "--no-explain")
        return stackbisect("bisect", "--axis", "sb-gauge", *flags, out=tmp_path / "out")

    return run


def test_it_steps_over_what_gives_no_answer_and_resumes_without_newer_releases(search, tmp_path):
    ran = search([PASSES] * 5 + [FAILS, FAILS, OTHER, None, FAILS, PASSES], "--bad", "1.9")
    assert (ran.code, [it["version"] for it in ran.result["culprits"]]) == (0, ["1.5"])
    tried = [it["label"].split()[1] for it in ran.events("variant-named")]
    assert tried[:3] == ["1.9", "1.8", "1.7"] and not {"1.0", "1.10"} & {*tried}

    journal, runs = ran.out / "journal.jsonl", ran.result["runs"]
    lines = journal.read_text().splitlines(keepends=True)
    fifth = [at for at, line in enumerate(lines) if '"trial' in line][4]
    journal.write_text("".join(lines[: fifth + 1]))
    wheel(tmp_path / "index", "sb-gauge", "1.4.5", {"sb_gauge.py": FAILS})
    resumed = stackbisect("resume", ran.out)
    assert resumed.code == 0 and "finished trials" in resumed.text
    assert ([it["version"] for it in ran.result["culprits"]], ran.result["runs"]) == (["1.5"], runs)


def test_if_nothing_passes_it_says_how_far_it_looked_and_blames_nothing(search):
    ran = search([OTHER, FAILS, FAILS], "--bad", "1.2")
    assert (ran.code, ran.result["culprits"], ran.result["candidates"]) == (4, [], [])
    assert "as far back as sb-gauge 1.0" in ran.result["reason"]
    assert [it["seen"] for it in ran.result["steps"]] == ["fails", "untestable"]
    assert "No release was found that passes" in (ran.out / "index.html").read_text()


def test_for_a_fix_it_steps_forward(search):
    ran = search([FAILS, FAILS, PASSES, PASSES], "--bad", "1.0", "--find", "fix")
    assert "sb-gauge 1.2 fixed it" in ran.text
