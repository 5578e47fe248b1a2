"""Qualifications of real Horovod releases."""

import pytest

from tests.support.commands import stackbisect
from tests.support.manual import typed

pytestmark = pytest.mark.e2e


def qualify(out, candidate, *flags, baseline="v0.23.0"):
    arguments = [candidate, "--baseline", baseline, "--source", "releases", "--runtime", "conda"]
    return stackbisect("qualify", *arguments, *flags, out=out, env={"CUDA_VISIBLE_DEVICES": ""})


def checks(ran):
    return [check for cell in ran.result["cells"] for check in cell["checks"]]


def test_the_release_that_summed_gradients_is_a_no_go_with_its_culprit_named(tmp_path):
    ran = qualify(tmp_path / "out", "v0.24.1", "--no-explain")

    assert (ran.code, ran.result["outcome"]) == (1, "no-go")
    (group,) = ran.result["groups"]
    assert [check["probe"] for check in group["checks"]] == ["kernel-coverage"]
    assert [culprit["label"] for culprit in group["bisection"]["culprits"]] == ["v0.24.0"]
    assert "the culprit is v0.24.0" in ran.text


def test_a_sound_release_is_incomplete_on_the_gpu_matrix_without_a_gpu(tmp_path):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    ran = typed("stackbisect qualify v0.28.1 --baseline v0.28.0", cwd=tmp_path, env=no_gpu)

    assert (ran.code, ran.result["outcome"]) == (4, "incomplete")
    blocking = [check for check in checks(ran) if check["blocks"]]
    assert {(check["device"], check["status"]) for check in blocking} == {("gpu", "not-run")}
    assert "this host has no GPU" in ran.text


def test_the_mended_release_is_a_go_on_the_cpu_matrix_and_can_be_the_next_baseline(tmp_path):
    ran = qualify(tmp_path / "out", "v0.24.2", "--matrix", "cpu")

    assert (ran.code, ran.result["outcome"]) == (0, "go")
    assert len({cell["lock_sha256"] for cell in ran.result["covers"]}) == 2
    lacking = {check["probe"] for check in checks(ran) if check["status"] == "not-applicable"}
    assert {"allreduce/min", "p2p/nccl", "kernel-coverage"} <= lacking

    # Going back brings a crash that 0.24 fixed.
    back = qualify(tmp_path / "back", "v0.23.0", "--matrix", "cpu", baseline=ran.out)

    assert (back.code, back.result["builds"]) == (1, 0)
    assert {check["probe"] for check in checks(back) if check["blocks"]} == {"collective/barrier"}
    assert back.result["counts"]["passed"] > 40
