"""`stackbisect probe`, the file that it exports, and the report of what that file prints."""

import json
import subprocess
import sys

import pytest

from stackbisect.suite.main import RESULT_MARK
from stackbisect.workflows.probe.result import read_probe_result
from tests.support import in_process
from tests.support.commands import stackbisect
from tests.support.planted import MPI_OPS
from tests.support.schemas import validate
from tests.support.stacks import checks_of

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


def printed(*checks, asked=()):
    """What the exported suite prints. A check is its name, verdict, summary and obstacle."""
    keys = ("probe", "verdict", "summary", "obstacle")
    listed = [dict(zip(keys, it, strict=True), device="gpu", proof={}) for it in checks]
    document = {"schema": 1, "job": "probe", "checks": listed, "stack": {}, "asked": asked}
    progress = "".join(f"* {name}: {verdict}: {said}\n" for name, verdict, said, _ in checks)
    return f"{progress}{RESULT_MARK}{json.dumps(document)}\n"


KERNELS = ("kernels/scale", "pass", "it runs", "")
NO_MIN = ("allreduce/min", "not-run", "this Horovod has no Min", "lacking")
ONE_GPU = ("ddp/average", "not-run", "2 ranks need 2 GPUs, and there are 1 here", "")


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (printed(KERNELS, NO_MIN), "passed"),
        (printed(KERNELS, NO_MIN, asked=["kernels", "allreduce"]), "incomplete"),
        (printed(KERNELS, ONE_GPU), "incomplete"),
        (f"+ grep '{RESULT_MARK}'\n{printed(KERNELS) * 2}", "passed"),
        (printed(("kernels/scale", "wrong", "unscaled", "")) + printed(KERNELS), "failed"),
        (printed(KERNELS) + printed(KERNELS).partition(RESULT_MARK)[0], "stopped"),
    ],
    ids=["lacking", "asked for", "too few GPUs", "two nodes", "one node fails", "one is cut short"],
)
def test_a_report_passes_only_what_covered_its_checks_on_every_node(tmp_path, text, outcome):
    (tmp_path / "job.log").write_text(text)

    ran = in_process.stackbisect("report", tmp_path / "job.log", out=tmp_path / "out")

    passed = outcome == "passed"
    assert (validate(ran.result)["outcome"], ran.code == 0) == (outcome, passed)
    assert ('failures="0" errors="0"' in (ran.out / "junit.xml").read_text()[:150]) == passed
    assert all(gap in ran.text for gap in ran.result["gaps"])
    assert in_process.stackbisect("report", ran.out).code == ran.code


def test_the_exported_file_does_not_pass_without_a_check_that_was_named(stack, tmp_path):
    assert in_process.stackbisect("probe", "--export", tmp_path / "suite.py").code == 0
    argv = [stack.python, tmp_path / "suite.py", "--probe=p2p/gloo", "--probe=p2p/nccl"]
    suite = subprocess.run([*argv, "--device=cpu"], capture_output=True, text=True)
    assert (suite.returncode, "no result of p2p/nccl" in suite.stdout) == (4, True)


def test_a_python_without_torch_runs_nothing_and_does_not_pass(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    ran = stackbisect("probe", "--python", tmp_path / "bare/bin/python", out=tmp_path / "out")
    assert (ran.code, ran.result["outcome"]) == (4, "nothing-ran")
    assert ran.text.count("torch is not installed") == 1
    on_path = {"PATH": f"{tmp_path / 'bare/bin'}:/usr/bin:/bin"}
    ran = in_process.stackbisect("probe", out=tmp_path / "on-path", env=on_path)
    assert f"This checked {tmp_path / 'bare/bin/python'}. To check another" in ran.text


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
    ran = in_process.stackbisect("probe", *arguments, cwd=tmp_path)
    assert (ran.code, words in ran.text) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(("failing", "is_edge"), [("edge/join", True), ("collective/join", False)])
def test_a_failed_edge_check_is_not_taken_for_a_sick_node(tmp_path, failing, is_edge):
    log = printed((failing, "crash", "it aborts", ""), ("allreduce/empty", "pass", "right", ""))
    (tmp_path / "pod.log").write_text(log)
    ran = in_process.stackbisect("report", tmp_path / "pod.log", out=tmp_path / "out")
    assert ran.code == 1
    assert (f"calls of {failing} are legal but unusual" in ran.unwrapped) == is_edge
