"""`compare` with more than two saved results."""

import json

import pytest

from tests.support.in_process import stackbisect
from tests.support.schemas import validate


@pytest.fixture
def saved(tmp_path):
    def save(name, busbw=100, verdict="pass", gpus="8 x H100", driver="550.1"):
        common = {"device": "gpu", "proof": {"world size": "8"}}
        checks = [
            {"probe": "torch/allreduce-sum", "verdict": verdict, "summary": "the sum", **common},
            {"probe": "speed/allreduce/nccl/1GiB/busbw", "verdict": "pass", "summary": "timed"}
            | {"metric": busbw, **common},
        ]
        stack = {"host": {"name": name, "GPUs": gpus, "driver": driver}}
        document = {"schema": 1, "job": "probe", "checks": checks, "stack": stack}
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
        return tmp_path / f"{name}.json"

    return save


def test_outliers_are_ranked_and_none_is_called_a_culprit(saved, tmp_path):
    files = [saved(f"ok{it}", 100 + it) for it in range(4)]
    files += [saved("slow", 70), saved("slower", 30, driver="535.2"), saved("bad", verdict="wrong")]
    files += [saved(f"older{it}", 20, gpus="8 x V100") for it in range(2)]
    ran = stackbisect("compare", *files, out=tmp_path / "out")
    result = validate(ran.result, closed=True)
    assert (ran.code, result["outcome"], result["culprits"]) == (0, "listed", [])
    assert [it["node"] for it in result["suspects"]] == ["bad", "slower", "slow"]
    (difference,) = result["suspects"][1]["differences"]
    assert (difference["name"], difference["value"]) == ("driver", "535.2")
    assert "3 outliers among 9 results: bad, slower, slow" in ran.text
    assert stackbisect("report", tmp_path / "out").code == 0


def test_what_most_results_have_makes_none_an_outlier(saved, tmp_path):
    files = [saved("a", verdict="wrong"), saved("b", verdict="wrong"), saved("c")]
    ran = stackbisect("compare", *files, out=tmp_path / "out")
    assert ran.result["suspects"] == []
    assert "Most of the fleet fails torch/allreduce-sum" in ran.text


def test_one_faster_result_does_not_make_the_rest_slow(saved, tmp_path):
    files = [*(saved(f"ok{it}") for it in range(4)), saved("fast", 140), saved("slow", 50)]
    result = stackbisect("compare", *files, out=tmp_path / "out").result
    assert ([it["node"] for it in result["suspects"]], result["widespread"]) == (["slow"], [])


def test_a_result_that_is_named_twice_is_refused(saved):
    ran = stackbisect("compare", saved("a"), saved("b"), saved("a"))
    assert (ran.code, "named twice" in ran.text) == (2, True)
