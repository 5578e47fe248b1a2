"""A job's JSON files, and the agent that reads and writes them. These need no Slurm."""

import json
import math
import os
import pickle
import subprocess
from pathlib import Path

import pytest

from stackbisect.executors.hardware import Hardware
from stackbisect.executors.messages import read, write
from stackbisect.executors.slurm.jobs import (
    RESULT,
    SPEC,
    JobCommand,
    JobError,
    JobResult,
    JobSpec,
    agent_command,
)
from stackbisect.executors.slurm.spool import JobKey, JobSpool
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.system.host import Host, HostGpu, Node, detect_host
from stackbisect.system.process import Command, Completed
from tests.support.quiet import Quiet

LATIN = os.fsdecode(b"caf\xe9")
NODE = Node("left", Host("Linux", "x86_64", 4, ("avx",), "550", (HostGpu("GPU-0", "A100", 80),)))


def spec_of(command, paths=()):
    hardware = Hardware.of(detect_host(), with_gpus=False)
    return JobSpec(1, False, paths, JobCommand(command, 0, hardware))


def run_agent(directory, spec):
    """Runs the agent as Slurm would on one node, with none of Slurm's programs on its PATH."""
    write(directory / SPEC, spec)
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "left", "PATH": str(directory)}
    subprocess.run(agent_command("lead", directory), env=os.environ | job, check=True)
    return read(directory / RESULT, JobResult)


@pytest.mark.parametrize(
    "message",
    [
        JobSpec(2, True),
        spec_of(Command([LATIN, "é😀"], math.inf, Path(LATIN), {LATIN: LATIN}), (Path(LATIN),)),
        JobKey("trial", Path("/", LATIN)),
        JobResult("7", (NODE,), Completed(-9, f"\0{LATIN}\n", True, 1.5, LATIN)),
        JobResult("7", error=JobError(LATIN, "Mend it.", ExitCode.INFRASTRUCTURE)),
    ],
)
def test_a_message_is_standard_json_and_comes_back_unchanged(tmp_path, message):
    write(file := tmp_path / "message.json", message)
    json.loads(file.read_bytes(), parse_constant=pytest.fail)
    assert read(file, type(message)) == message


@pytest.mark.parametrize(
    "content", [b"", b'{"job": "7", "nod', b"[]", b'{"nodes": 1}', pickle.dumps(JobResult("7"))]
)
def test_a_file_that_holds_anything_else_is_no_result(tmp_path, content):
    assert read(tmp_path / RESULT, JobResult) is None
    (tmp_path / RESULT).write_bytes(content)
    assert read(tmp_path / RESULT, JobResult) is None


@pytest.mark.parametrize("code", [ExitCode.CHECK_FAILED, ExitCode.USAGE])
def test_an_error_is_raised_again_with_its_cause_remedy_and_exit_code(code):
    error = JobError("It broke.", "Mend it.", code).as_exception()
    assert (error.cause, error.remedy, error.exit_code) == ("It broke.", "Mend it.", code)


def test_only_the_owner_can_read_a_jobs_secrets(tmp_path):
    spec = spec_of(Command(["true"], 1, env={"HUB_TOKEN": "correct-horse-battery"}))
    with JobSpool(tmp_path, Quiet()).job(spec, JobKey("trial", tmp_path)) as job:
        assert [it.name for it in job.iterdir() if b"correct-horse" in it.read_bytes()] == [SPEC]
        assert not any(it.stat().st_mode & 0o077 for it in (job / SPEC, job.parent))
    assert not job.exists()


def test_the_agent_passes_on_bytes_outside_utf_8_and_needs_no_deadline(tmp_path):
    (cwd := tmp_path / LATIN).mkdir()
    argv = ["/bin/sh", "-c", 'printf %s "$0 $WORD" > seen', LATIN]
    result = run_agent(tmp_path, spec_of(Command(argv, math.inf, cwd, {"WORD": LATIN}), (cwd,)))
    assert result.completed.ok and (cwd / "seen").read_bytes() == b"caf\xe9 caf\xe9"


def test_a_path_that_the_node_lacks_is_a_usage_error(tmp_path):
    result = run_agent(tmp_path, spec_of(Command(["/bin/true"], 60), (tmp_path / "absent",)))
    error = result.error.as_exception()
    assert result.completed is None and isinstance(error, UsageError)
    assert error.cause == f"The node left does not see {tmp_path}/absent."


def test_an_error_raised_on_the_node_comes_back_in_the_result(tmp_path):
    kills_its_subreaper = Command(["/bin/sh", "-c", "kill -KILL $PPID"], 60)
    result = run_agent(tmp_path, spec_of(kills_its_subreaper))
    assert result.completed is None and result.error.exit_code is ExitCode.INFRASTRUCTURE
    assert result.error.cause.startswith("On left: ") and "memory" in result.error.remedy
