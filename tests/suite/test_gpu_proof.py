"""What is concluded on GPUs, from stand-ins for the hardware and its driver."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from stackbisect.suite import survey
from stackbisect.suite.catalogue import CHECKS
from stackbisect.suite.facts import Build, Facts
from stackbisect.suite.launch.launchers import LAUNCHERS
from stackbisect.suite.outcome import BrokenStackError, PrerequisiteError
from stackbisect.suite.plan import Context, Result
from stackbisect.suite.proof import TRANSPORT, fallback, read_transport
from stackbisect.suite.run import require_gpus
from stackbisect.suite.settings import Settings
from tests.support.nvidia import A100, write_nvidia_smi
from tests.support.planted import MPI_OPS
from tests.support.stacks import checks_of

DONE = "a:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE\n"
OVER = "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via {}\n"
INFINIBAND = "NCCL INFO Using network IB\n" + OVER.format("NET/IB/0/GDRDMA") + DONE
SOCKETS = "NCCL INFO Using network Socket\n" + OVER.format("NET/Socket/0") + DONE
DRIVER_WITHOUT_A_COMPILER = """
int cuCtxSynchronize(void) { return 0; }
int cuModuleLoadData(void *module, const char *image) { return 221; }
int cuLinkCreate_v2(unsigned count, void *options, void *values, void *state) { return 221; }
int cuGetErrorName(int code, const char **name) {
    *name = "CUDA_ERROR_JIT_COMPILER_NOT_FOUND";
    return 0;
}
"""


def on_gpus(built=("Gloo", "NCCL"), **topology):
    frameworks = {
        "torch": Build("2", ("gloo", "nccl"), has_nccl=True),
        "horovod": Build("1", built, has_nccl="NCCL" in built),
    }
    facts = Facts(frameworks, gpus=["A100"] * 2)
    return Context(facts, LAUNCHERS, Settings(topology=topology), "gpu", 2, Path())


def test_the_transport_is_read_from_nccls_log():
    assert read_transport(INFINIBAND) == "NET/IB, network IB"
    assert (
        read_transport(OVER.format("P2P/IPC") + OVER.format("direct shared memory") + DONE)
        == "P2P, SHM"
    )


@pytest.mark.parametrize(
    ("check", "context", "log", "signature"),
    [
        ("allreduce/sum", on_gpus(), SOCKETS, None),
        ("allreduce/sum", on_gpus(transport="infiniband"), INFINIBAND, None),
        ("ddp/average", on_gpus(transport="infiniband"), SOCKETS, "sockets in place of InfiniBand"),
        ("ddp/average", on_gpus(), "", "fell back from NCCL"),
        ("kernels/scale", on_gpus(built=["Gloo"]), INFINIBAND, "fell back from NCCL"),
        ("p2p/gloo", on_gpus(), "", None),
        ("torch/fsdp", on_gpus(), "", "fell back from NCCL"),
    ],
)
def test_a_run_that_fell_back_does_not_pass(check, context, log, signature):
    (job,) = CHECKS[check].plan(context)
    outcome = fallback(Result(job, proof={TRANSPORT: read_transport(log)}), context)
    assert (outcome and outcome.signature) == (signature and f"wrong: {signature}")


@pytest.mark.parametrize(
    ("received", "verdict", "words"),
    [
        ([208, 201, 203], "pass", "known difference: nccl ignores tags and matches by order"),
        ([201, 203, 208], "wrong", "nccl matches messages by tag, and is meant to by order"),
    ],
)
def test_nccls_matching_by_order_is_known_and_a_change_is_a_failure(received, verdict, words):
    check, report = CHECKS["p2p/nccl"], {"tagged": received, "same tag": [0, 1, 2]}
    outcome = check.judge([Result(*check.plan(on_gpus()), [report] * 2)], on_gpus())
    assert (outcome.verdict, words in outcome.summary) == (verdict, True)


def test_the_kernel_check_needs_one_gpu_and_one_rank():
    assert [job.config.ranks for job in CHECKS["kernels/scale"].plan(on_gpus())] == [1]


def test_a_sum_left_unscaled_is_reported_with_the_drivers_error(stack):
    libraries = stack.directory / "driver"
    libraries.mkdir()
    compile_it = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", libraries / "libcuda.so.1"]
    subprocess.run(
        [*compile_it, "-Wl,-soname,libcuda.so.1"],
        input=DRIVER_WITHOUT_A_COMPILER.encode(),
        check=True,
    )
    stack.plant(
        MPI_OPS, "prescale_factor, postscale_factor, process_set.process_set_id)", "1, 1, 0)"
    )
    stack.append(MPI_OPS, f"import ctypes; ctypes.CDLL({str(libraries / 'libcuda.so.1')!r})")
    ran = stack.probe("--probe=kernels/scale", "--ranks=1", "--device=cpu")
    seen = checks_of(ran)["kernels/scale"]
    assert "compiling PTX: CUDA_ERROR_JIT_COMPILER_NOT_FOUND (221)" in seen["summary"]
    assert ["libcuda.so.1", f"loaded: {libraries}/libcuda.so.1"] in seen["evidence"][0]["rows"]
    assert seen["proof"]["driver libraries"] == f"{libraries}/libcuda.so.1"


@pytest.mark.parametrize(
    ("nvidia_smi", "words"),
    [
        ("echo '450.119.04, Tesla K80'", "cannot use this host's GPUs with driver 450.119.04"),
        ("echo 'Driver/library version mismatch'; exit 18", "nvidia-smi fails: Driver/library"),
    ],
)
def test_a_host_whose_gpus_cannot_be_used_does_not_pass_on_cpus(stack, nvidia_smi, words):
    programs = stack.directory / "bin"
    programs.mkdir()
    (programs / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (programs / "nvidia-smi").chmod(0o755)
    stack.python.write_text(stack.python.read_text().replace(" PATH=", f" PATH={programs}:"))
    ran = stack.probe("--probe=training/average", "--env=CUDA_VISIBLE_DEVICES=GPU-none")
    assert (ran.code, words in ran.text) == (1, True)


def test_a_mounted_driver_that_the_loader_misses_is_found_and_named(tmp_path, monkeypatch):
    """As on GKE, in an image that has neither directory on its paths."""
    needs_its_library = f'[ "$LD_LIBRARY_PATH" = {tmp_path}/lib64 ] || exit 12'
    write_nvidia_smi(tmp_path / "bin", [A100] * 2, prelude=needs_its_library)
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libcuda.so.1").touch()
    monkeypatch.setattr(survey, "_MOUNTED_DRIVER", tmp_path)
    monkeypatch.setattr(survey, "locate", lambda name: survey.MISSING)
    monkeypatch.setenv("PATH", str(tmp_path / "programs"))
    (tmp_path / "programs").mkdir()
    (tmp_path / "programs/env").symlink_to("/usr/bin/env")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    facts = survey.survey_host(Facts(), {})
    assert (facts.host_gpus, facts.driver_error) == ([A100.name] * 2, "")
    (job,) = CHECKS["kernels/scale"].plan(on_gpus())
    with pytest.raises(BrokenStackError) as raised:
        require_gpus(job.config, replace(on_gpus(), facts=facts))
    assert raised.value.outcome.summary.endswith(f"add {tmp_path}/lib64 to LD_LIBRARY_PATH")


@pytest.mark.parametrize(
    ("torch", "visible", "error"),
    [
        ("1.13.1+cu117", "MIG-a", PrerequisiteError),
        ("1.13.1+cu117", "0", BrokenStackError),
        ("2.0.0", "MIG-a", BrokenStackError),
    ],
)
def test_a_torch_that_cannot_read_uuids_is_not_blamed(monkeypatch, torch, visible, error):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    facts = Facts({"torch": Build(torch, ("nccl",))}, torch_cuda="11.7", host_gpus=["A100"])
    (job,) = CHECKS["kernels/scale"].plan(on_gpus())
    with pytest.raises(error):
        require_gpus(job.config, replace(on_gpus(), facts=facts))


def test_a_sweep_may_turn_infiniband_off():
    settings = Settings(topology={"transport": "infiniband"}, sweeps={"NCCL_IB_DISABLE": ("1",)})
    context = replace(on_gpus(), settings=settings)
    jobs = [job for job in CHECKS["speed/allreduce"].plan(context) if "nccl" in job.label]
    refused = [
        fallback(Result(job, proof={TRANSPORT: read_transport(SOCKETS)}), context) for job in jobs
    ]
    assert list(map(bool, refused)) == [True, False]
