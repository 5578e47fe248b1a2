"""`compare`, on real cells."""

import json
import sys

import pytest

from tests.support.in_process import stackbisect
from tests.support.packages import matrix_of, package_index, tiny_project
from tests.support.pipes import piped
from tests.support.schemas import validate

BOTH = "import os, sb_dial\nassert sb_dial.ok or 'STRICT' not in os.environ, 'too strict'\n"
LAX = ["sb-dial==1.0", "sb-spring==1.0", "sb-idle==1.0"]
STRICT = ["sb-dial==2.0", "sb-idle==2.0", "STRICT=1", "NCCL_DEBUG=<u>"]


@pytest.fixture
def compare(tmp_path):
    _, flags = tiny_project(tmp_path, BOTH)
    flags += matrix_of(tmp_path / "matrix.toml", lax=LAX, strict=STRICT)
    with package_index(tmp_path / "index") as env:
        yield lambda *given: stackbisect("compare", *given, *flags, out=tmp_path / "out", env=env)


def test_two_differences_that_flip_it_only_together_are_found_from_either_side(compare):
    ran = compare("strict", "lax", "--run", "check", "--repro-rate", "0.9")
    assert (ran.code, ran.result["minimal"]) == (0, True)
    # sb-dial 2.0 flips it too, but only by requiring the new sb-spring.
    assert {it["name"] for it in ran.result["needed"]} == {"sb-spring", "STRICT"}
    assert ran.result["verdicts"] == [{"check": "run", "old": "wrong", "new": "pass"}]
    assert ran.result["reason"].startswith("Starting from lax, ")
    page = (ran.out / "index.html").read_text()
    assert "&lt;u&gt;" in page and "<u>" not in page
    assert [it["label"] for it in ran.result["culprits"]] == ["sb-spring 2.0"]
    assert "+ ok = False" in page and (ran.out / ran.result["inside"][-1]["patch"]).exists()
    validate(ran.result, closed=True)
    assert (ran.out / "reproducer/reproduce.sh").exists()


def test_a_slowdown_is_traced_to_its_variable_on_a_machine_that_slows_down(tmp_path):
    runs = tmp_path / "runs"
    _, flags = tiny_project(tmp_path, "")
    flags += matrix_of(tmp_path / "matrix.toml", fast=[], slow=["IDLE=1", "COST=200"])
    timed = f'echo >> {runs}; echo "took $((${{COST:-100}} * (10 + $(wc -l < {runs})))) ms"'
    flags += ["--run", timed, "--metric", r"took (\d+)"]
    ran = stackbisect("compare", "fast", "slow", *flags, out=tmp_path / "out")
    assert (ran.code, [it["name"] for it in ran.result["needed"]]) == (0, ["COST"])


def test_a_check_that_is_not_run_for_lack_of_a_difference_is_no_answer(compare):
    ran = compare("lax", "lax", "--run", "check")
    assert (ran.code, "no check was run" in ran.text) == (4, True)


def test_a_list_runs_nothing(compare):
    ran = compare("lax", "strict", "--list")
    assert (ran.code, ran.result["outcome"], ran.events("environment-ready")) == (0, "listed", [])
    names = [it["name"] for it in ran.result["differences"]]
    assert names[0] == "NCCL_DEBUG"
    assert set(names) == {"NCCL_DEBUG", "STRICT", "sb-dial", "sb-spring", "sb-idle"}


@pytest.mark.parametrize(
    ("sides", "said"),
    [(["lax", "debian:12"], "Name two of a kind"), (["lax", "strikt"], "Did you mean 'strict'?")],
)
def test_sides_that_cannot_be_compared_are_refused(compare, sides, said):
    ran = compare(*sides)
    assert (ran.code, said in ran.text) == (2, True)


def test_saved_results_of_two_hosts_put_the_missing_ptx_compiler_first(tmp_path):
    flags = ["--probe", "training/average", "--python", sys.executable]
    saved = stackbisect("probe", *flags, out=tmp_path / "here").result
    jit = "libnvidia-ptxjitcompiler.so.1"
    hosts = [("a", f"/lib/{jit}", "pass", "1.23"), ("b", "missing", "wrong", "1.24")]
    for name, library, verdict, numpy in hosts:
        saved["stack"]["host"]["name"] = name
        saved["stack"]["libraries"][jit] = library
        saved["stack"]["packages"]["numpy"] = numpy
        saved["checks"][0]["verdict"] = verdict
        (tmp_path / name).write_text(json.dumps(saved))
    ran = stackbisect("compare", tmp_path / "a", tmp_path / "b", out=tmp_path / "out")
    assert (ran.code, [it["name"] for it in ran.result["differences"]]) == (
        0,
        [jit, "numpy", "name"],
    )
    assert [(it["old"], it["new"]) for it in ran.result["verdicts"]] == [("pass", "wrong")]


def check(name="speed/allreduce", verdict="pass", **more):
    return {"probe": name, "device": "gpu", "verdict": verdict, "summary": "", "proof": {}, **more}


def timed(large, small=0.01):
    rows = [["16MiB", "nccl", str(large)], ["1KiB", "nccl", str(small)]]
    return check(
        evidence=[{"title": "", "columns": ["size", "back end", "busbw (GB/s)"], "rows": rows}]
    )


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        ([timed(0.74)], [timed(0.04)], "0.74 GB/s at 16MiB against 0.04 GB/s at 16MiB"),
        ([timed(0.74)], [timed(0.74, 0.001)], "0.01 GB/s at 1KiB against 0.001 GB/s at 1KiB"),
        ([check(metric=0.5, unit="s")], [check(metric=2, unit="s")], "500 ms against 2 s"),
        ([check()], [check(verdict="hang")], "pass against hang"),
        ([check(), check("p2p/nccl")], [check()], "p2p/nccl (gpu), pass against not-run"),
        (*([check(verdict="wrong", signature=it)] for it in ("sum", "nan")), "sum against nan"),
        ([timed(0.74)], [timed(0.72, 0.013)], "Nothing differs"),
    ],
)
def test_saved_results_of_like_stacks_differ_by_their_checks_and_timings(tmp_path, a, b, said):
    for name, checks in (("a", a), ("b", b)):
        saved = {"schema": 1, "job": "probe", "checks": checks, "stack": {}}
        (tmp_path / name).write_text(json.dumps(saved))

    ran = stackbisect("compare", tmp_path / "a", tmp_path / "b", out=tmp_path / "out")

    assert said in validate(ran.result)["headline"]
    for file in ("index.html", "summary.md"):
        assert ("that differ" in (ran.out / file).read_text()) == ("against" in said)


@pytest.mark.parametrize("flags", [[], ["--list"]])
def test_saved_results_may_be_pipes_of_any_length(tmp_path, monkeypatch, flags):
    monkeypatch.setattr("stackbisect.system.pipes._LOOKED_AT", 40)
    saved = (
        json.dumps({"schema": 1, "job": "probe", "checks": [check(verdict=it)], "stack": {}})
        for it in ("pass", "hang")
    )
    pipes = map(piped, (tmp_path / "a", tmp_path / "b"), saved)
    ran = stackbisect("compare", *pipes, *flags, out=tmp_path / "out")
    assert "pass against hang" in ran.result["headline"]
