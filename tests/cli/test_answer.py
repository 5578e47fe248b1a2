"""What a bisection prints: brief progress, and then an answer that fits a screen."""

import base64
import json
import random
import shlex

import pytest

from stackbisect.cli.main import main
from tests.support.repositories import Repo

pytestmark = pytest.mark.usefixtures("empty_cache")

SENTENCE = (
    "error: some kernels (batched_memcpy_k, batched_scaled_memcpy_k and scale_buffer_k) have no "
    "ready-to-run code for this GPU: only relocatable code, and no ready code at all"
)
CHECK = f"! grep -qs BUG src/* || {{ echo {shlex.quote(SENTENCE)}; exit 1; }}"
HARMLESS = {"src/a": "one\n", "src/b": "two\n"}


@pytest.fixture
def bisect(tmp_path, capsys, monkeypatch):
    """Bisects six commits, of which the third writes `files`. Returns stdout and stderr."""
    repo = Repo(tmp_path / "repository")
    monkeypatch.chdir(repo.path)

    def bisect(files, *flags, before=None):
        commits = repo.line(7, {3: files} | ({0: before} if before else {}))
        main(["bisect", commits[0], commits[-1], *flags, "--out", str(tmp_path / "out")])
        return capsys.readouterr()

    return bisect


def answer_in(text):
    """Returns the answer's lines, having checked that they come last and fit a screen."""
    assert text.count("\nfound: ") == 1
    lines = text[text.index("\nfound: ") + 1 :].splitlines()
    assert len(lines) <= 25
    assert all(
        len(it) <= 100 for it in lines if not it.startswith(("log of ", "patch: ", "report: "))
    )
    assert lines[-1].startswith("report: ")
    assert any(it.startswith("  confidence 99") for it in lines)
    return lines


@pytest.mark.parametrize("flags", [[], ["--no-explain"]], ids=["explained", "--no-explain"])
def test_a_failure_is_printed_once_and_the_answer_comes_last(bisect, flags):
    text, errors = bisect(HARMLESS | {"src/c": "BUG\n"}, "--build", "true", "--run", CHECK, *flags)

    assert (" ".join(text.split()).count(SENTENCE), errors) == (1, "")
    assert SENTENCE in " ".join(answer_in(text))
    assert text.count(SENTENCE[:30]) == 2  # Progress has its beginning.
    assert ("    + BUG" in answer_in(text)) == (not flags)
    assert "the check failed (4 of 4 runs)" in text
    progress = [it for it in text.splitlines() if it.startswith("  ") and ": the check " in it]
    single_runs = [it for it in progress if not it.endswith(")")]
    assert len(single_runs) == len(set(single_runs))
    assert all(len(it) < 80 for it in progress if SENTENCE[:30] not in it)


@pytest.mark.parametrize(("length", "is_shown"), [(40, True), (300, False)])
def test_a_long_diff_is_cut_and_the_doubts_about_it_are_not(bisect, length, is_shown):
    long_lines = "".join(f"line {number} {'wide ' * 40}\n" for number in range(length))
    files = {"src/a": f"{long_lines}BUG\n", "src/b": long_lines}
    text, _ = bisect(files, "--run", CHECK, "--explain-trials", "1")

    answer = " ".join(answer_in(text))
    assert ("+ line 0" in answer) == ("and more, in the report" in answer) == is_shown
    assert "No part of the diff has been ruled out." in answer
    assert "The budget of 1 trial (--explain-trials) is spent." in answer


def test_a_change_at_the_end_of_a_long_line_is_in_sight(bisect):
    call = f"reduce({'argument, ' * 20}mode={{}})\n"
    before, after = ({"src/a": call.format(it)} for it in ("mean", "BUG"))
    text, _ = bisect(after, "--run", CHECK, before=before)

    removed, added = (it for it in answer_in(text) if it.startswith(("    - ", "    + ")))
    assert removed.endswith("mode=mean)") and added.endswith("mode=BUG)")


def test_a_guilty_line_of_a_private_key_is_masked(bisect, tmp_path):
    old, new, other = (
        base64.b64encode(random.Random(it).randbytes(48)).decode() for it in range(3)
    )
    key = "-----BEGIN RSA PRIVATE KEY-----\n{}\n{}\n-----END RSA PRIVATE KEY-----\n"
    before, after = ({"src/a": key.format(other, it)} for it in (old, new))
    check = f"! grep -qsF {shlex.quote(new[:6])} src/a"
    text, _ = bisect(after, "--run", check, before=before)

    assert "  src/a:3" in answer_in(text)
    shared = ["index.html", "result.json", "summary.md", "junit.xml", "journal.jsonl"]
    files = [(tmp_path / "out" / it).read_text() for it in (*shared, "reproducer/report.md")]
    assert not [at for at, it in enumerate([text, *files]) if old[8:40] in it or new[8:40] in it]


def test_the_repeats_of_a_metric_are_summed_up(bisect):
    check = "if grep -qs BUG src/*; then echo took 15 ms; else echo took 10 ms; fi"
    text, _ = bisect(HARMLESS | {"src/c": "BUG\n"}, "--run", check, "--metric", r"took (\d+)")

    assert any(it.startswith("metric: 10 ms to 15 ms") for it in answer_in(text))
    assert "the metric is 15 ms (median of " in text
    assert text.count("the metric is") < 40


def test_with_json_the_answer_ends_standard_error(bisect):
    printed, text = bisect({"src/c": "BUG\n"}, "--run", CHECK, "--no-explain", "--json")

    assert json.loads(printed)["outcome"] == "found"
    answer_in(text)
