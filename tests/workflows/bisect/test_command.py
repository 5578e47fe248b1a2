import gzip
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import in_process
from tests.support.commands import STACKBISECT, Ran, stackbisect
from tests.support.repositories import Repo, snapshot

pytestmark = pytest.mark.usefixtures("empty_cache")
CHECK = ["--run", "test ! -e bug", "--no-explain"]


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "repository")
    repo.commit(tag="v0.23.0")
    repo.commit({"bug": ""}, tag="v0.24.0")
    repo.commit(tag="v0.24.1")
    return repo


ENDS = ["v0.23.0", "v0.24.1"]
REFUSED = [
    (["v0.23.9", "v0.24.1"], ["no revision 'v0.23.9'", "v0.23.0"]),
    (["v0.24.1", "HEAD"], ["same revision"]),
    (["v0.24.1", "v0.23.0"], ["swapped", "v0.23.0 v0.24.1"]),
    (["v0.23.0", "HEAD:bug"], ["no revision"]),
    (["v0.23.0..v0.24.0", "HEAD"], ["no revision"]),
    (["", "HEAD"], ["no revision"]),
    (["v0.23.0"], ["BAD"]),
    ([*ENDS, "--repo", "nowhere"], ["no repository at nowhere"]),
    ([*ENDS, "--repo", ".."], ["not a git repository"]),
    ([*ENDS, "--script", "missing.py"], ["no script missing.py"]),
    ([*ENDS, "--probe", "gradient-avg"], ["Did you mean 'gradient-average'"]),
    ([*ENDS, "--project", "horovd"], ["Did you mean 'horovod'"]),
    ([*ENDS, "--cell", "nothing"], ["nothing"]),
    ([*ENDS, "--run", "true", "--metric", "("], ["--metric", "regular expression"]),
    ([*ENDS, "--run", "true", "--metric", "took"], ["no group"]),
    ([*ENDS, "--run", " "], ["--run is empty"]),
    ([*ENDS, "--jobs", "0"], ["--jobs", "above 0"]),
    ([*ENDS, "--confidence", "99"], ["--confidence"]),
    ([*ENDS, "--timeout", "nan"], ["--timeout"]),
    ([*ENDS, "--path", "absent"], ["changes absent"]),
    ([*ENDS, "--patch", "bug"], ["not a patch"]),
    ([*ENDS, "--pick", "v9"], ["no revision 'v9'"]),
    ([*ENDS, "--lock", "."], ["lock.json"]),
    ([*ENDS, "--out", "notes"], ["holds other files"]),
]


@pytest.mark.parametrize(("arguments", "said"), REFUSED, ids=[" ".join(it) for it, _ in REFUSED])
def test_bad_input_is_refused_before_anything_is_built(repo, tmp_path, arguments, said):
    ran = in_process.stackbisect(
        "bisect", *arguments, "--build", f"touch {tmp_path}/built", cwd=repo.path
    )
    assert ran.code == 2
    assert all(text in ran.text for text in said)
    assert len(ran.text.splitlines()) == 2
    assert not (tmp_path / "built").exists()


def test_a_version_stands_for_its_tag(repo, tmp_path):
    ran = stackbisect("bisect", "0.23.0", "0.24.1", *CHECK, out=tmp_path / "out", cwd=repo.path)
    assert [culprit["label"] for culprit in ran.result["culprits"]] == ["v0.24.0"]


def test_a_command_that_is_not_there_is_no_verdict_on_the_code(repo):
    ran = stackbisect("bisect", *ENDS, "--run", "./misspelt.sh", cwd=repo.path)
    assert ran.code == 2
    assert "--with" in ran.text


def test_the_users_checkout_is_untouched_even_from_inside_a_hook(repo):
    (repo.path / "bug").write_text("an edit that is not committed")
    repo.git("bisect", "start")
    before = snapshot(repo.path)
    hook = {"GIT_DIR": str(repo.path / ".git"), "GIT_INDEX_FILE": str(repo.path / ".git/index")}
    destructive = "test ! -e bug; status=$?; git tag -f marked; rm -rf notes; exit $status"
    ran = stackbisect("bisect", *ENDS, "--run", destructive, cwd=repo.path, env=hook)
    assert "v0.24.0 is the culprit" in ran.text
    assert snapshot(repo.path) == before


def test_a_run_lands_under_reports_when_started_elsewhere(repo, tmp_path):
    assert stackbisect("bisect", *ENDS, *CHECK, "--repo", repo.path, cwd=tmp_path).code == 0
    (run,) = (tmp_path / "reports").iterdir()
    written = {file.name for file in run.iterdir()}
    always = {"index.html", "journal.jsonl", "lock.json", "logs", "result.json"}
    assert written == always | {"junit.xml", "summary.md", "reproducer"}


def test_an_earlier_run_in_the_same_directory_is_kept(repo, tmp_path):
    first = stackbisect("bisect", *ENDS, *CHECK, out=tmp_path / "out", cwd=repo.path).result
    second = stackbisect("bisect", *ENDS, "--run", "true", out=tmp_path / "out", cwd=repo.path)
    assert second.result["outcome"] == "not-reproduced"
    assert Ran(0, "", tmp_path / "out/earlier/1").result == first


def test_a_machine_that_fails_every_build_is_no_answer(repo, tmp_path):
    full = "echo 'cc1: No space left on device'; exit 1"
    ran = stackbisect("bisect", *ENDS, "--build", full, out=tmp_path / "out", cwd=repo.path)
    assert ran.code == 3
    assert (ran.result["finished"], ran.blamed) == (False, [])


def unpacked(file):
    data = file.read_bytes()
    return (gzip.decompress(data) if file.suffix == ".gz" else data).decode(errors="replace")


def test_credentials_reach_no_file_of_the_run(repo, tmp_path):
    leaky = "echo error: https://me:hunter2@mirror.test/simple; test ! -e bug"
    ran = stackbisect("bisect", *ENDS, "--run", leaky, out=tmp_path / "out", cwd=repo.path)
    assert ran.code == 0
    written = [unpacked(file) for file in ran.out.rglob("*") if file.is_file()]
    assert any("***@mirror.test" in text for text in written)
    assert not any("hunter2" in text for text in [ran.text, *written])


@pytest.mark.parametrize(("sent", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_an_interruption_ends_the_trial_and_leaves_a_report(repo, tmp_path, sent, jobs):
    pid_file, out = tmp_path / "pid", tmp_path / "out"
    stall = f"echo $$ > {pid_file}.$$; mv {pid_file}.$$ {pid_file}; exec sleep 600"
    command = [*STACKBISECT, "bisect", *ENDS, "--run", stall, "--jobs", str(jobs), "--out", out]
    with subprocess.Popen(command, cwd=repo.path) as process:
        while not pid_file.exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(sent)
        assert process.wait(60) == 130
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(pid_file.read_text())).wait(30)  # It may not have been reaped yet.
    assert Ran(130, "", out).result["finished"] is False
    assert "did not finish" in (out / "index.html").read_text()
