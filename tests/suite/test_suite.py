"""The correctness checks on real Horovod and torch, clean and with a fault for each."""

import pytest

from tests.support.horovod import OPTIMIZER, SUM_FOR_AVERAGE
from tests.support.manual import typed
from tests.support.planted import MPI_OPS, assert_a_clean_stack_passes, assert_each_fault_is_named
from tests.support.stacks import checks_of, with_verdict

on_ranks = pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.e2e)])


@on_ranks
def test_a_clean_stack_passes(stack, mpirun, ranks):
    ran = assert_a_clean_stack_passes(stack, ranks, "gloo")
    proof = checks_of(ran)["allreduce/sum"]["proof"]
    assert (proof["world size"], proof["device"]) == (str(ranks), "cpu")
    assert (proof["Horovod built with"], proof["NCCL transport"]) == ("Gloo", "not used")
    assert proof["torch build"].startswith("PyTorch built with")
    assert "/torch/lib/libcudart" in proof["CUDA runtime"]
    # Horovod's checks share one; then process sets, torch's checks, and mpirun.
    assert next((ran.out / "logs").glob("*.log")).read_text().count("launching: ") == 4
    leaked = checks_of(ran)["launcher/mpirun"]["evidence"][1]
    assert "OMPI_COMM_WORLD_RANK" in str(leaked["rows"]) and "HOME" not in str(leaked["rows"])


@on_ranks
def test_each_check_names_its_planted_fault(stack, mpirun, ranks):
    checks = checks_of(assert_each_fault_is_named(stack, ranks, "gloo"))
    summed = f"updates are {ranks}.0x too large on {ranks} ranks: summed, not averaged"
    assert checks["training/average"]["summary"] == summed
    assert "the fault is below Horovod" in checks["training/average"]["caveat"]
    assert "a receive for tag 1 got 208, not 201" in checks["p2p/gloo"]["summary"]
    assert "libnvidia-ptxjitcompiler.so.1" in str(checks["kernels/scale"]["evidence"][0])
    extent = checks["allreduce/sum"]["extent"]
    assert {name.partition("[")[0] for name in extent["parts"]} == {"wrong results", "int64"}
    assert 0 < extent["sizes"]["the largest relative error"] < 1
    assert checks["training/average"]["extent"]["sizes"]["the error of an update"] > 0


def test_updates_that_stop_are_named_and_placed_in_horovod(stack):
    stack.plant(OPTIMIZER, *SUM_FOR_AVERAGE)
    step = "        return super(self.__class__, self).step(closure)\n"
    once = "        self._steps = getattr(self, '_steps', 0) + 1\n        if self._steps == 1:\n"
    stack.plant(OPTIMIZER, step, f"{once}    {step}")
    check = checks_of(stack.probe("--probe=gradient-average", "--probe=ddp/average"))
    seen = check["gradient-average"]
    assert seen["signature"] == "wrong: summed, not averaged, and updates stop after the first"
    assert seen["evidence"][0]["rows"][1] == ["observed", "0.4", "0.4", "0.4", "0.4"]
    assert "the fault is in Horovod" in seen["caveat"]


def test_a_feature_that_horovod_lacks_is_not_run_on_three_ranks(stack):
    stack.append("horovod/torch/__init__.py", "del reducescatter, barrier, Product")
    ran = stack.probe("--ranks=3", "--probe=collective/[abr]*", "--probe=allreduce/product")
    lacking = {"collective/reducescatter", "collective/barrier", "allreduce/product"}
    assert (ran.code, with_verdict(ran, "not-run")) == (4, lacking)
    (gap,) = ran.result["gaps"]  # The glob has an answer without its two.
    assert gap.startswith("There is no result of allreduce/product: ")
    assert "this Horovod has no barrier" in ran.text
    assert len(with_verdict(ran, "pass")) == 3


def test_an_import_error_is_that_of_horovods_checks_alone(stack):
    stack.plant(MPI_OPS, "import torch\n", "import torch, no_such_module\n")
    checks = checks_of(stack.probe("--probe=*/average"))
    assert [check["verdict"] for check in checks.values()] == ["crash", "pass", "crash"]
    assert "No module named 'no_such_module'" in checks["training/average"]["summary"]


def test_a_torch_without_numpy_or_horovod_passes(stack):
    stack.remove_horovod()
    (stack.site / "numpy.py").write_text("raise ModuleNotFoundError(name='numpy')")
    ran = typed("stackbisect probe", cwd=stack.directory, first=stack.directory)
    assert (ran.code, ran.result["gaps"]) == (0, [])
    assert {"ddp/broadcast-optimizer", "torch/alltoall-single"} <= with_verdict(ran, "pass")
    assert ran.text.count("Horovod is not installed") == 1 and "collective/join" not in ran.text
    checks = checks_of(ran)  # This torch is 1.10.
    assert checks["torch/allreduce-sum"]["caveat"].endswith("lacks it: bfloat16.")
    reasons = {
        "torch/reducescatter": "gloo back end has no reduce_scatter",
        "torch/allgather-single": "gloo back end has no all_gather_single",
        "torch/objects": "numpy, which is not installed",
        "torch/fsdp": "has no torch.distributed.fsdp.fully_shard",
        "torch/compile": "has no torch.compile",
    }
    assert reasons.keys() <= with_verdict(ran, "not-run")
    assert all(checks[name]["summary"].endswith(it) for name, it in reasons.items())


def test_a_part_of_torch_that_fails_to_import_is_not_taken_for_lacking(stack):
    stack.append("torch/distributed/__init__.py", "")
    (stack.site / "torch/distributed/fsdp.py").write_text("import torch.distributed.gone")
    (check,) = checks_of(stack.probe("--probe=torch/fsdp", "--ranks=1")).values()
    assert (check["verdict"], "torch.distributed.gone" in check["summary"]) == ("crash", True)


def test_checks_for_gpus_do_not_pass_on_cpus(stack):
    ran = stack.probe("--device=gpu", "--probe=kernels", env={"CUDA_VISIBLE_DEVICES": ""})
    assert ran.code != 0 and not with_verdict(ran, "pass")
