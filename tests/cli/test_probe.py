"""`stackbisect probe`, the file that it exports, and the report of what that file prints."""

import subprocess
import sys

import pytest

from stackbisect.report.probe_result import read_probe_result
from tests.commands import stackbisect
from tests.planted import MPI_OPS
from tests.stacks import checks_of

MARKUP = "<img src=x onerror=document.title='ran'>"


def test_the_exported_file_runs_from_a_pipe_and_its_output_is_reported(stack, tmp_path, page):
    assert stackbisect("probe", "--export", tmp_path / "suite.py").code == 0
    stack.append(MPI_OPS, f"def join():\n    raise RuntimeError({MARKUP!r})")
    pod = {"HOROVOD_RANK": "7", "NCCL_BUFFSIZE": "1024", "NCCL_TOKEN": "hunter2"}
    argv = [stack.python, "-", "--probe=gradient-average", "--probe=collective/join"]
    with (tmp_path / "suite.py").open() as source:
        suite = subprocess.run(argv, stdin=source, env=pod, capture_output=True, text=True)
    assert (suite.returncode, "hunter2" in suite.stdout) == (1, False)
    stamped = "".join(f"2026-01-01T00:00:00Z {line}\n" for line in suite.stdout.splitlines())
    (tmp_path / "pod.log").write_text(stamped)
    ran = stackbisect("report", tmp_path / "pod.log", out=tmp_path / "out")
    assert (ran.code, [it["verdict"] for it in checks_of(ran).values()]) == (1, ["pass", "crash"])
    described = ran.result["stack"]
    assert (described["variables"]["NCCL_BUFFSIZE"], described["packages"]["torch"]) == (
        "1024",
        "1.10.2",
    )
    assert "HOROVOD_RANK" not in described["variables"]
    assert read_probe_result(ran.out) == read_probe_result(tmp_path / "pod.log")
    page.goto((ran.out / "index.html").as_uri())
    assert MARKUP in page.locator("details.check summary").first.inner_text()
    assert page.title() != "ran"


def test_a_python_without_torch_runs_nothing_and_does_not_pass(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    ran = stackbisect("probe", "--python", tmp_path / "bare/bin/python", out=tmp_path / "out")
    assert (ran.code, ran.result["outcome"]) == (4, "nothing-ran")
    assert ran.text.count("torch is not installed") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--probe=trainig"], "Did you mean 'training'"),
        (["--probe=speed/allreduce/ucx/1M"], "is no figure"),
        (["--probe=speed/allreduce/gloo/big"], "'big' is not a size"),
        (["--probe=kernel-coverage"], "stackbisect inspect"),
        (["--python=/bin/true"], "is not Python 3.7 or later"),
        (["--python=nowhere"], "There is no program nowhere"),
        (["--sweep=NCCL_BUFFSIZE"], "is not a sweep"),
        (["--env=UNSET_*"], "no variable matches"),
        (["--topology=nics=2"], "'nics' is none of"),
        (["--export=mine.py"], "holds something else"),
        (["--export=new.py", "--ranks=4"], "Give --ranks to the file"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(tmp_path, arguments, words):
    (tmp_path / "mine.py").write_text("mine")
    ran = stackbisect("probe", *arguments, cwd=tmp_path)
    assert (ran.code, words in ran.text) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
