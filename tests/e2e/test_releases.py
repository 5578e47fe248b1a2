"""The real regression, in Horovod's own releases, compiled with CUDA and NCCL."""

import shutil
from dataclasses import replace

import pytest

from tests.docs.pages import ROOT
from tests.support.commands import stackbisect
from tests.support.horovod import CPU_CELL
from tests.support.libcuda import pretend_driver
from tests.support.manual import typed
from tests.support.nvidia import V100

pytestmark = pytest.mark.e2e

RELEASES = ["--source", "releases"]


def labels(ran):
    return [culprit["label"] for culprit in ran.result["culprits"]]


def assert_blames_the_device_link(ran):
    assert (ran.code, labels(ran)) == (0, ["v0.24.0"])
    symptom = ran.result["symptom"]
    assert symptom["verdict"] == "at-risk"
    assert all(word in symptom["summary"] for word in ("scale_buffer_k", "V100", "relocatable"))
    assert ran.unwrapped.count(symptom["summary"]) == 1
    answer = ran.text[ran.text.index("\nfound: ") + 1 :].splitlines()
    assert len(answer) <= 25 and answer[-1].startswith("report: ")
    assert "no kernel was run" in " ".join(answer)
    meaning = ran.result["meaning"]
    assert (meaning["kernels"], meaning["load_tried"]) == (["scale_buffer_k"], False)
    assert "summed, not averaged" in meaning["inferred"]
    assert " ".join(answer[1:]).startswith(f"Inferred: {meaning['inferred']} Observed: ")
    assert "v0.24.0 is the culprit" in (ran.out / "index.html").read_text()


def assert_finds_the_line(ran):
    line, twin = ran.result["lines"]
    assert (twin["path"], twin["line"], twin["variant"]) == (line["path"], 17, "other-abi")
    assert (line["path"], line["line"]) == ("horovod/common/ops/cuda/CMakeLists.txt", 25)
    assert "CUDA_SEPARABLE_COMPILATION ON" in line["text"]
    explanation = ran.result["explanation"]
    (culprit,) = explanation["culprits"]
    assert (culprit["changed"]["files"], culprit["minimal"]) == (78, True)
    assert explanation["trials"] <= 28
    assert (explanation["fix"]["end"], explanation["fix"]["passes"]) == ("v0.24.1", True)
    assert [it["passes"] for it in explanation["fix"]["variants"]] == [True]
    assert all(f"-{it['text']}\n" in (ran.out / "fix.patch").read_text() for it in (line, twin))
    flags = {it["step"]: it["added"] for it in culprit["build"]["flags"]}
    assert "-rdc=true" in flags["compiling CUDA"]
    assert not any("gencode" in flag for flag in flags["linking device code"])
    kernels = {it["kernel"]: (it["before"], it["after"]) for it in culprit["build"]["kernels"]}
    assert kernels["scale_buffer_k"] == (
        "ready: sm_70, PTX 70",
        "ready: none; relocatable: sm_70, PTX 70",
    )


def test_the_headline_command_finds_the_line_of_0_24_0_and_a_repeat_builds_nothing(tmp_path):
    # The budget is lifted so that a loaded machine cannot fail the test.
    first = typed("nox -s bisect -- v0.23.0 v0.24.1", "--explain-time=3000", cwd=ROOT)
    first = replace(first, out=shutil.move(first.out, tmp_path / "first"))  # Out of the checkout.
    assert_blames_the_device_link(first)
    assert_finds_the_line(first)
    flags = [*RELEASES, "--runtime=conda", "--no-explain"]
    again = stackbisect("bisect", "v0.23.0", "v0.24.1", *flags, out=tmp_path / "again")
    assert (labels(again), again.result["builds"]) == (["v0.24.0"], 0)


def test_a_driver_without_its_jit_compiler_refuses_the_kernels_of_0_24_0(
    cuda_environment, monkeypatch, tmp_path
):
    """The GPU and its driver are stand-ins. This cell's torch cannot use a GPU."""
    pretend_driver(monkeypatch, cuda_environment, tmp_path, V100, JIT=0)
    flags = [*RELEASES, "--runtime=conda", "--matrix=default", "--probe=kernel-*", "--no-explain"]
    ran = stackbisect("bisect", "v0.23.0", "v0.24.1", *flags, out=tmp_path / "out")
    assert (ran.code, labels(ran)) == (0, ["v0.24.0"])
    assert "the driver loads all 16 kernels" in ran.text
    assert ran.result["symptom"]["signature"] == "sm_70: CUDA_ERROR_JIT_COMPILER_NOT_FOUND"
    assert "Observed: At v0.24.0, the driver does not load the averaging kernel" in ran.unwrapped


def test_the_fix_is_0_24_2(tmp_path):
    ran = typed("stackbisect bisect v0.24.1 v0.28.1 --find fix", "--no-explain", cwd=tmp_path)
    assert (ran.code, labels(ran)) == (0, ["v0.24.2"])


def test_the_renaming_of_the_launcher_in_0_20_is_not_taken_for_a_fix(tmp_path):
    flags = ["--find=fix", "--probe=gradient-average", "--cell", CPU_CELL, "--runtime=conda"]
    ran = stackbisect("bisect", "v0.19.5", "v0.20.0", *flags, *RELEASES, out=tmp_path / "out")
    assert labels(ran) == []
    assert {it["observation"]["verdict"] for it in ran.events("trial-ran")} == {"pass"}


def test_the_last_release_trains_with_a_torch_that_needs_cxx20(tmp_path):
    (matrix := tmp_path / "new.toml").write_text(
        '[axes]\ncuda = "none"\npython = "3.11"\ntorch = "2.14.1"\n'
    )
    flags = ["--matrix", matrix, "--probe=gradient-average", "--runtime=conda", *RELEASES]
    ran = stackbisect("matrix", "v0.28.1", *flags, out=tmp_path / "out")
    assert (ran.code, "c++20" in ran.result["cells"][0]["fixups"]) == (0, True)


def test_the_headline_command_in_docker(on_docker, tmp_path):
    flags = [*RELEASES, "--runtime", "docker", "--no-explain"]
    ran = stackbisect("bisect", "v0.23.0", "v0.24.1", *flags, out=tmp_path / "out")
    assert_blames_the_device_link(ran)
    assert ran.result["runtime"] == "docker"
