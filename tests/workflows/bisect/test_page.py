"""The pages of real bisections, in a real browser."""

import json
import shutil
import subprocess

import pytest

from stackbisect.journal.directory import RunDirectory
from stackbisect.workflows.stored.render import render
from tests.support.browser import NARROW, unfold
from tests.support.commands import stackbisect
from tests.support.journals import cut_short
from tests.support.repositories import Repo

HOSTILE = "<script>document.title='taken'</script><img src=x onerror=alert(1)> {{ 7*7 }}"
UNSEEN = "\x1b[31mred\x1b[0m \x07 \u202egnp.exe"
PATH = "<i>'\"&.txt"
FINE = "a line that is fine, and too long for the screen of a phone"
HOME = "https://github.com/team/app"
CHECK = r"seq 1000 1300; grep -hs error ./*.txt && printf 'bytes \377\n' && seq 300 && exit 1; true"


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Twelve commits in a row. The eighth fails the check, and takes half as long again."""
    repo = Repo(tmp_path_factory.mktemp("repository"))
    repo.git("remote", "add", "origin", "https://someone:hunter2@github.com/team/app.git")
    before = repo.line(7, {0: {"cost": "100"}})
    files = {PATH: f"{FINE}\nerror: {HOSTILE} {UNSEEN}\n", "cost": "150"}
    culprit = repo.commit(files, message=f"{HOSTILE} {UNSEEN} (#42)", tag="v2")
    return repo, [*before, culprit, *repo.line(4, {})]


def bisect(repo, old, *flags):
    out, env = repo.path.with_name(f"{repo.path.name}-{len(flags)}"), f"{repo.path}-cache"
    ran = stackbisect(
        "bisect", old, "HEAD", *flags, out=out, cwd=repo.path, env={"STACKBISECT_CACHE": env}
    )
    assert ran.code == 0
    return ran


@pytest.fixture(scope="module")
def ran(history):
    repo, commits = history
    return bisect(repo, commits[0], "--run", CHECK)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_the_first_screen_has_the_answer_without_javascript(ran, history, open_report):
    screen = {"width": 1280, "height": 720}
    page = open_report(ran.out, java_script_enabled=False, viewport=screen)

    assert page.inner_text("h1") == "v2 is the culprit"
    assert f"Bisection from {history[1][0][:10]} to" in page.inner_text(".about")
    assert history[1][7] in page.inner_text(".culprit")
    assert page.inner_text(".confidence").startswith("99.")
    assert page.inner_text(".diff .place") == f"{PATH}:2"
    assert page.inner_text(".diff .context").strip() == FINE
    assert page.locator(".diff .added").bounding_box()["y"] < screen["height"] - 30
    for name in ("fix.patch", "report.md"):
        link = page.get_by_role("link", name=name).first.get_attribute("href")
        assert (ran.out / link).is_file()


def test_on_a_phone_the_context_is_cut_and_the_guilty_line_is_whole(ran, open_report):
    page = open_report(ran.out, viewport=NARROW)

    context, added = (page.locator(it).bounding_box() for it in (".context", ".added"))
    assert context["y"] < added["y"] and context["height"] < 25 < added["height"]


def test_messages_paths_and_logs_stay_text(ran, open_report):
    page = unfold(open_report(ran.out))

    spelt_out = rf"{HOSTILE} red \x07 \u202egnp.exe"
    assert page.inner_text(".culprit b") == f"{spelt_out} (#42)"
    assert page.inner_text(".diff .added") == f"+ error: {spelt_out}"
    assert page.locator(".log mark").first.inner_text().endswith(f"error: {spelt_out}")
    assert "bytes \N{REPLACEMENT CHARACTER}" in page.inner_text("body")
    assert page.locator("script, img").count() == 0
    assert not set("\x1b\x07\u202e") & set((ran.out / "index.html").read_bytes().decode())


def test_each_trial_has_its_log_and_a_command_that_repeats_it(ran, open_report):
    page = unfold(open_report(ran.out))

    trials = page.locator(".trial")
    assert trials.count() == trials.locator(".log").count() == ran.result["runs"]
    logs = trials.get_by_role("link", name="In full").evaluate_all("its => its.map(it => it.href)")
    assert len(set(logs)) == ran.result["runs"]
    failed = page.locator(".trial:has(mark)").first
    assert "1300\n" in failed.locator(".log").inner_text()
    assert "1100\n" not in failed.locator(".log").inner_text()
    whole = ran.out / failed.get_by_role("link", name="In full").get_attribute("href")
    assert "\n1100\n" in whole.read_text()
    command = failed.locator(".command").inner_text()
    assert command == whole.read_text().partition("\n")[0].removeprefix("$ ")
    assert subprocess.run(["sh", "-n", "-c", command]).returncode == 0


def test_repeats_share_a_line_that_opens_to_each_run(ran, open_report):
    page = open_report(ran.out, java_script_enabled=False)
    (explaining,) = ran.events("explanation-started")
    of_the_search = ran.events("trial-ran")[: explaining["trials_before"]]
    runs = sum(trial["label"] == "v2" for trial in of_the_search)

    repeats = page.locator(".repeats", has=page.locator("code", has_text="v2")).first
    assert f"v2 \N{MULTIPLICATION SIGN} {runs}" in repeats.inner_text()
    assert repeats.locator(".trial:visible").count() == 0
    repeats.locator("summary").first.click()
    assert repeats.locator(".trial:visible").count() == runs > 1


def test_the_commit_and_its_pull_request_link_to_the_forge(ran, history, open_report):
    page = open_report(ran.out)

    links = page.locator(".culprit a").evaluate_all("its => its.map(it => it.href)")
    assert links == [f"{HOME}/commit/{history[1][7]}", f"{HOME}/pull/42"]
    for name in ("index.html", "journal.jsonl"):
        assert "hunter2" not in (ran.out / name).read_text()


def test_the_picture_puts_each_tried_commit_in_its_place(ran, history, open_report):
    page, commits = open_report(ran.out), history[1]

    steps = page.locator(".step:not(.ends)").all()
    assert len(steps) > 3
    track = steps[0].locator(".track > svg").bounding_box()
    for step in steps:
        index = commits.index(step.locator("a").get_attribute("href").rpartition("/")[2])
        share = (centre(step.locator("svg svg circle")) - track["x"]) / track["width"]
        assert share == pytest.approx(index / 11, abs=0.01)
        assert step.locator("b").inner_text().startswith("✗ wrong" if index >= 7 else "✓ pass")
    assert "v2" in page.inner_text(".blamed")


def test_a_slowdown_has_the_metric_by_commit(history, open_report, tmp_path):
    repo, commits = history
    flags = ["--run", "echo took $(cat cost)", "--metric", r"took (\d+)", "--no-explain"]
    out = bisect(repo, commits[0], *flags).out
    page = open_report(out, viewport=NARROW)

    plot = page.locator(".plot .area")
    step = centre(plot.locator(".level"))
    dots = [(centre(it), it.bounding_box()["y"]) for it in plot.locator("path").all()]
    (before,), (after,) = ({y for x, y in dots if (x > step - 2) == it} for it in (False, True))
    assert after < before - 50
    assert page.inner_text(".blamed b").startswith("✗ 150")
    before_the_answer = (out / "journal.jsonl").read_text().partition("bisection-concluded")[0]
    unfinished = open_report(cut_short(out, before_the_answer.count("\n"), tmp_path))
    assert unfinished.locator(".step b").first.inner_text().startswith("100")


def test_a_journal_that_does_not_list_its_range_still_renders(ran, tmp_path, open_report):
    old = shutil.copytree(ran.out, tmp_path / "old")
    lines = (old / "journal.jsonl").read_text().splitlines(keepends=True)
    newer = ("range-listed", "pull-requests-found")
    kept = [line for line in lines if json.loads(line)["event"] not in newer]
    (old / "journal.jsonl").write_text("".join(kept))
    shutil.rmtree(old / "logs")
    render(RunDirectory(old))

    page = open_report(old)
    assert len(kept) == len(lines) - 2
    assert page.inner_text("h1") == "v2 is the culprit"
    assert page.locator(".step, a[href^=http]").count() == 0


def test_a_killed_bisection_blames_nobody_until_it_has_concluded(ran, tmp_path):
    lines = (ran.out / "journal.jsonl").read_text().splitlines()
    events = [json.loads(line)["event"] for line in lines]

    for kept in range(1, len(lines)):
        left = cut_short(ran.out, kept, tmp_path)
        result, page = json.loads((left / "result.json").read_text()), left / "index.html"
        concluded = "bisection-concluded" in events[:kept]
        assert (result["finished"], bool(result["culprits"])) == (concluded, concluded)
        assert ("It was killed" in page.read_text()) is not concluded
        explaining = "explanation-started" in events[:kept] and "explanation-ended" in events[kept:]
        assert ("has not finished" in page.read_text()) is explaining
