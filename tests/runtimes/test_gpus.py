"""How a task is given its GPUs. Only nvidia-smi is fake."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from stackbisect.config.cell import Cell
from stackbisect.executors.hardware import Hardware
from stackbisect.executors.messages import read, write
from stackbisect.executors.slurm.jobs import (
    RESULT,
    SPEC,
    JobCommand,
    JobResult,
    JobSpec,
    agent_command,
)
from stackbisect.model.errors import InfraError
from stackbisect.probes.base import Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.runtimes.apptainer import Containers
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.conda import stack_contents
from stackbisect.runtimes.host import LocalEnvironment
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.system import host
from stackbisect.system.host import detect_host
from tests.support.nvidia import (
    A100,
    H100,
    SPLIT_A100,
    V100,
    gpu_uuid,
    mig_uuid,
    pretend_gpus,
    write_nvidia_smi,
)

pytestmark = pytest.mark.usefixtures("empty_cache")

SHOW = 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"'


def conda(directory, sealed=True):
    return LocalEnvironment(stack_contents(str(directory / "stack"), "", Lock("conda")), sealed)


def task(directory, script, gpus=()):
    return Task(["sh", "-c", script], directory, 60, gpus=gpus)


def in_a_job(directory, script):
    """Returns what a conda task prints when the Slurm agent runs it on this node."""
    command = conda(directory).wrap_command(task(directory, script, ["any"]), with_gpus=True)
    work = JobCommand(command, 0, Hardware.of(detect_host(), with_gpus=True))
    write(directory / SPEC, JobSpec(1, True, (), work))
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "left"}
    subprocess.run(agent_command("lead", directory), env=os.environ | job, check=True)
    return read(directory / RESULT, JobResult).completed.output


@pytest.mark.parametrize("sealed", [True, False])
def test_gpus_are_named_by_their_indices_on_the_whole_host(tmp_path, monkeypatch, sealed):
    pretend_gpus(monkeypatch, tmp_path, [H100] * 4, visible="1,3")
    ran = conda(tmp_path, sealed).run(task(tmp_path, SHOW, [gpu_uuid(3), gpu_uuid(1)]))
    assert ran.output.split() == ["3,1", "PCI_BUS_ID"]


@pytest.mark.parametrize("uuid", [mig_uuid(0, 1), gpu_uuid(1)])
def test_a_host_with_mig_needs_uuids(tmp_path, monkeypatch, uuid):
    pretend_gpus(monkeypatch, tmp_path, [SPLIT_A100, A100])
    assert conda(tmp_path).run(task(tmp_path, SHOW, [uuid])).output.split() == [uuid]


def test_the_only_mig_instance_is_named_by_index(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, [replace(A100, mig=("3g.20gb",))])
    ran = conda(tmp_path).run(task(tmp_path, SHOW, [mig_uuid(0, 0)]))
    assert ran.output.split() == ["0", "PCI_BUS_ID"]


@pytest.mark.parametrize(
    ("card", "torch", "verdict"),
    [(SPLIT_A100, "1.13.1", "not-run"), (SPLIT_A100, "2.0.1", "pass"), (A100, "1.13.1", "pass")],
)
def test_a_command_is_not_run_where_its_torch_would_count_no_gpu(
    tmp_path, monkeypatch, card, torch, verdict
):
    pretend_gpus(monkeypatch, tmp_path, [card])
    contents = replace(conda(tmp_path).contents, versions={"torch": torch})
    gpus = [detect_host().gpus[0].uuid]
    places = (tmp_path, tmp_path, tmp_path / "log")
    target = Target(Cell("it"), LocalEnvironment(contents, True), *places, 60, gpus=gpus)
    assert ShellCommand("true").observe(target).verdict == verdict


@pytest.mark.parametrize("card", [V100, H100])
def test_a_task_costs_one_call_of_nvidia_smi(tmp_path, monkeypatch, card):
    pretend_gpus(monkeypatch, tmp_path, [])
    write_nvidia_smi(tmp_path / "bin", [card] * 2, prelude=f"echo >>{tmp_path}/calls")
    assert conda(tmp_path).run(task(tmp_path, SHOW, [gpu_uuid(1)])).output.split()[0] == "1"
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_gpu_that_is_gone_is_the_machines_fault(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, [H100])
    with pytest.raises(InfraError, match="no longer lists"):
        conda(tmp_path).run(task(tmp_path, SHOW, [gpu_uuid(1)]))


def test_apptainer_gets_the_hosts_indices(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, tmp_path, [H100] * 4)
    program = tmp_path / "apptainer"
    program.write_text("#!/bin/sh\necho $CUDA_VISIBLE_DEVICES $APPTAINERENV_CUDA_DEVICE_ORDER\n")
    program.chmod(0o755)
    ran = Containers(str(program)).run("image", task(tmp_path, "", [gpu_uuid(2)]))
    assert ran.output.split() == ["2", "PCI_BUS_ID"]


@pytest.mark.parametrize("given", ["1", gpu_uuid(1)])
def test_a_slurm_job_gets_indices_however_slurm_names_its_gpus(tmp_path, monkeypatch, given):
    pretend_gpus(monkeypatch, tmp_path, [H100] * 2, visible=given)
    assert in_a_job(tmp_path, SHOW).split() == ["1", "PCI_BUS_ID"]


LOAD = f"{sys.executable} -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1])'"
USE_THE_DRIVER = f"""
for name in libcuda.so.1 libnvidia-ptxjitcompiler.so.1; do {LOAD} $name && echo $name; done
IFS=:; for it in $LD_LIBRARY_PATH; do test -e $it/libnccl.so.2 && echo "its NCCL"; done
nvidia-smi -L | cut -d: -f1
"""
USED = ["libcuda.so.1", "libnvidia-ptxjitcompiler.so.1", "GPU 0"]


@pytest.fixture
def gke(tmp_path, monkeypatch):
    """A mounted driver that is on no search path. Its nvidia-smi needs its library."""
    root = tmp_path / "nvidia"
    write_nvidia_smi(root / "bin", [H100], prelude=f"{LOAD} libnvidia-ml.so.1 || exit 12")
    (root / "lib64").mkdir()
    compile_it = ["gcc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "empty.so"]
    subprocess.run(compile_it, check=True)
    for name in (*USED[:2], "libnvidia-ml.so.1", "libnccl.so.2"):
        (root / "lib64" / name).symlink_to(tmp_path / "empty.so")
    for name in ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "_MOUNTED_DRIVER", root)
    return root


def test_a_mounted_driver_is_found_and_reaches_only_tasks_on_gpus(gke, tmp_path):
    uuids = [gpu.uuid for gpu in detect_host().gpus]
    assert uuids == [gpu_uuid(0)]
    assert conda(tmp_path).run(task(tmp_path, USE_THE_DRIVER, uuids)).output.splitlines() == USED
    on_cpus = conda(tmp_path).run(task(tmp_path, "echo $LD_LIBRARY_PATH"))
    assert on_cpus.output.strip() == f"{tmp_path}/stack/lib"


def test_a_node_gives_a_job_the_driver_on_its_own_paths(gke, tmp_path, monkeypatch):
    (tmp_path / "compat").mkdir()
    (tmp_path / "compat/libcuda.so.1").write_text("not the driver's")
    monkeypatch.setenv("PATH", f"{gke}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/compat:{gke}/lib64")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert in_a_job(tmp_path, USE_THE_DRIVER).splitlines() == USED
