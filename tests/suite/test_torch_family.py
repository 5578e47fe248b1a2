"""The suite on a current torch without Horovod: clean, with a fault for each check, and with
features that are lacking or broken. All of that is one run.
"""

import json
import subprocess
from pathlib import Path

import pytest

from stackbisect.probes.suite import suite_source
from stackbisect.suite.adapters.torch_distributed.refusals import refused
from stackbisect.suite.catalogue import select
from stackbisect.suite.main import RESULT_MARK
from tests import support
from tests.support import in_process
from tests.support.planted import SHAPE, SUMMED, TOO_LARGE, VALUES
from tests.support.venvs import user_venv

DIRECTION = "wrong: wrong direction"
SIGNATURES = {
    "torch/allreduce-sum": VALUES,
    "torch/allreduce-avg": TOO_LARGE,
    "torch/allreduce-product": f"{VALUES} in int8 alone",
    "torch/allreduce-max": f"{VALUES} in bfloat16 alone",
    **{f"torch/allreduce-{op}": "wrong: " for op in ("min", "band", "bor", "bxor", "premul-sum")},
    **{
        f"torch/{it}": VALUES
        for it in ("reduce", "reducescatter", "broadcast", "gather", "scatter")
    },
    "torch/reducescatter-single": TOO_LARGE,
    "torch/allgather": f"{VALUES} in float16 alone",
    "torch/allgather-single": f"{VALUES} in int64 alone",
    "torch/alltoall": f"{VALUES} in uint8 alone",
    **{f"torch/{it}": VALUES for it in ("alltoall-single", "send-recv", "async")},
    "torch/barrier": "wrong: the wrong order",
    "torch/objects": "wrong: the wrong objects",
    "torch/subgroups": TOO_LARGE,
    "torch/ddp-bf16": SUMMED,
    "torch/ddp-clipping": "wrong: updates too large",
    "torch/fsdp": SUMMED,
    "torch/fsdp-bf16": "wrong: ",
    "torch/fsdp-accumulation": DIRECTION,
    "torch/fsdp-clipping": "wrong: updates too large",
    "torch/dtensor": "wrong: a result too small by the number of ranks",
    "torch/tensor-parallel": DIRECTION,
    "torch/checkpoint": VALUES,
    "torch/checkpoint-reshard": VALUES,
    "torch/compile": "wrong: updates too large",
    "node/matmul": VALUES,
    "edge/torch-empty": SHAPE,
    **{
        f"edge/torch-{it}": VALUES
        for it in ("reducescatter-ops", "scalar", "transposed", "strided")
    },
}
# A fault, the check that runs under it, and what that must say. The crash ends the launch.
LACKING_OR_BROKEN = [
    ("no type", "torch/allreduce-sum", "pass", "Left out, as this stack lacks it: bfloat16."),
    ("no average", "torch/reducescatter", "pass", "Left out, as this stack lacks it: AVG."),
    ("no compiling", "torch/compile", "not-run", "torch.compile compiled nothing"),
    ("no DTensor", "torch/dtensor", "not-run", "has no torch.distributed.tensor.DTensor"),
    ("no reduce-scatter", "torch/fsdp", "not-run", "back end has no reduce_scatter_single"),
    ("a type that is refused late", "torch/allreduce-sum", "crash", "Invalid scalar type"),
]
PLANTED = [*((it, it) for it in SIGNATURES), *(it[:2] for it in LACKING_OR_BROKEN)]
ADDED_CHECKS = f"""
from dataclasses import replace

def _under(fault, check):
    def plan(context):
        (job,) = check.plan(context)
        arguments = dict(fault=fault, job=job.function, arguments=job.arguments)
        config = replace(job.config, alone="torch")
        return [replace(job, config=config, function="faults.under", arguments=arguments)]

    return replace(check, name="planted/" + fault, plan=plan, is_edge=True)

CHECKS.update(("planted/" + fault, _under(fault, CHECKS[name])) for fault, name in {PLANTED!r})
"""
WITH_FAULTS = f"""
MODULES["faults.py"] = {(Path(*support.__path__) / "torch_faults.py").read_text()!r}
MODULES["catalogue.py"] += {ADDED_CHECKS!r}
"""


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    """What the exported suite prints of the default checks, the edge cases and the faults."""
    directory = tmp_path_factory.mktemp("torch")
    start = '\nif __name__ == "__main__":\n'
    (directory / "suite.py").write_text(suite_source().replace(start, WITH_FAULTS + start))
    argv = [user_venv(directory / "venv"), "suite.py", "--probe=correctness", "--probe=edge"]
    argv.append("--probe=node")
    # Without vector instructions, compiling takes a third of the time.
    env = {"PATH": "/usr/bin:/bin", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    return subprocess.run(argv, cwd=directory, env=env, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def checks(torch_run):
    return {it["probe"]: it for it in json.loads(torch_run.rpartition(RESULT_MARK)[2])["checks"]}


def test_a_healthy_torch_passes_all_that_gloo_has(checks):
    asked = [check.name for check in select(["torch", "ddp", "p2p/gloo", "launcher/torchrun"])]
    others = {name: checks[name]["summary"] for name in asked if checks[name]["verdict"] != "pass"}
    assert others == {"torch/allreduce-premul-sum": "this torch's gloo back end has no PREMUL_SUM"}
    assert checks["torch/allreduce-sum"]["summary"].endswith("results of 8 types")
    assert {checks[it.name]["verdict"] for it in select(["correctness"])} == {"pass", "not-run"}


def test_each_check_catches_its_own_fault(checks):
    assert SIGNATURES.keys() == {
        check.name for check in select(["torch", "edge/torch-*", "node/matmul"])
    }
    found = {name: checks[f"planted/{name}"] for name in SIGNATURES}
    missed = {
        name: it["summary"]
        for name, it in found.items()
        if not it["signature"].startswith(SIGNATURES[name])
    }
    assert missed == {}


def test_the_node_family_gives_rates_to_compare_nodes_by(checks):
    rates = {it["unit"]: it["metric"] for it in (checks["node/matmul"], checks["node/allreduce"])}
    assert rates.keys() == {"flop/s", "B/s"}
    assert min(rates.values()) > 0


def test_the_edge_cases_find_gloos_real_fault_with_strided_tensors(checks):
    failing = [it.name for it in select(["edge/torch-*"]) if checks[it.name]["verdict"] != "pass"]
    assert failing == ["edge/torch-strided"]
    real, planted = (
        checks[f"{it}edge/torch-strided"]["extent"]["parts"] for it in ("", "planted/")
    )
    assert "float32[17, 3] in all_reduce SUM" in real
    assert planted.keys() - real.keys() == {"float32[17, 3] in all_gather"}


@pytest.mark.parametrize(("fault", "check", "verdict", "words"), LACKING_OR_BROKEN)
def test_what_is_lacking_is_told_from_what_is_broken(checks, fault, check, verdict, words):
    seen = checks[f"planted/{fault}"]
    assert (seen["verdict"], words in seen["summary"] + seen["caveat"]) == (verdict, True)


def test_the_checks_of_a_framework_that_is_not_installed_are_one_line(torch_run, checks, tmp_path):
    reason = "Horovod is not installed"
    absent = sum(it["summary"] == reason for it in checks.values())
    progress = torch_run.rpartition(RESULT_MARK)[0].splitlines()
    assert [it for it in progress if reason in it] == [f"* {absent} checks: not-run: {reason}"]
    (tmp_path / "pod.log").write_text(torch_run)
    report = in_process.stackbisect("report", tmp_path / "pod.log", out=tmp_path / "out")
    assert f"{absent} checks: {reason}" in report.text and "collective/join" not in report.text


NCCLS_TYPE = "Input tensor data type is not supported for NCCL process group: BFloat16"


@pytest.mark.parametrize(
    ("backend", "used", "error", "feature"),
    [
        ("nccl", "all_reduce BOR int32", "Cannot use ReduceOp.BOR with NCCL", "BOR"),
        (
            "nccl",
            "reduce AVG float32",
            "AVG requires NCCL 2.10+. The current version is 2.7",
            "AVG",
        ),
        ("nccl", "broadcast bfloat16", NCCLS_TYPE, "bfloat16"),
        ("nccl", "all_to_all bfloat16", "Unconvertible NCCL type BFloat16", "bfloat16"),
        ("nccl", "gather float32", "ProcessGroupNCCL does not support gather", "gather"),
        ("nccl", "all_reduce SUM float32 strided", "Tensors must be contiguous", "strided"),
        ("gloo", "all_to_all float32", "Backend gloo does not support alltoall", "all_to_all"),
        ("gloo", "all_reduce AVG float32", "Cannot use ReduceOp.AVG with Gloo", "AVG"),
        # No release lacks these.
        ("nccl", "broadcast float32", NCCLS_TYPE, None),
        ("nccl", "reduce_scatter SUM int8", "Backend nccl does not support reduce_scatter", None),
        ("gloo", "all_reduce MIN float32", "Unhandled ReduceOp", None),
        ("gloo", "gather float32", "Backend gloo does not support gather", None),
        ("nccl", "all_reduce SUM float32", "Tensors must be contiguous", None),
        # Nor are these the words of a refusal.
        ("nccl", "all_reduce AVG bfloat16", "CUDA error: operation not supported", None),
        ("nccl", "gather bfloat16", "ncclInvalidArgument: Invalid value for an argument.", None),
    ],
)
def test_a_refusal_has_the_back_ends_words_for_what_it_may_lack(backend, used, error, feature):
    assert refused(error, backend, used.split()) == feature
