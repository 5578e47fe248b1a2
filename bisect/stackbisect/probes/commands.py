"""The user's own checks: a shell command, a Python script on several ranks, the build alone, or a
probe that the matrix file declares.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.config.matrix_file import DeclaredProbe
from stackbisect.failures.exit_status import gives_own_verdict, judge_check
from stackbisect.model.observation import Observation, Obstacle, Verdict
from stackbisect.probes.base import Probe, Target, Traits
from stackbisect.probes.cases import collecting
from stackbisect.probes.suite import UsersFunction, as_observation, run_suite, with_neighbours
from stackbisect.system.process import Completed

_HOW_NCCL_TESTS_END = re.compile(r"Out of bounds values|Test (?:NCCL|CUDA|MPI) failure")
_MOST_ENDINGS = 10_000
_UUIDS_ARE_NOT_COUNTED = "with MIG, GPUs are named by UUID, and torch 1.13 counts none of those"
_STARTS_PYTHON = re.compile(
    r"(?:^|[;&|(\n])\s*(?:\w+=\S*\s+|env\s+|timeout\s+\S+\s+)*"
    r"((?:\S*/)?(?:python[\d.]*|py\.?test|coverage|torchrun|accelerate|deepspeed))(?!\S)"
)
_BUILDS_FOR_ITSELF = re.compile(r"(?<!\S)(?:install|build|build_ext|develop|make|cmake)(?!\S)")


def python_started_by(command: str) -> str | None:
    """Returns the Python program that a shell command starts, unless the command builds too."""
    found = None if _BUILDS_FOR_ITSELF.search(command) else _STARTS_PYTHON.search(command)
    return found[1] if found else None


def run_on_ranks(
    target: Target,
    subject: str,
    program: Sequence[str],
    reads: Sequence[Path],
    flags: Sequence[str] = (),
) -> tuple[Observation, Completed]:
    """Runs a Python program on each rank. `program` is what follows `python`.

    Returns the observation, and the status and output of the rank that it is about.
    """
    timed = replace(target, settings=replace(target.settings, timeout=target.timeout))
    with collecting(timed, " ".join(program)) as collection:
        document, completed = run_suite(collection.target, [*flags, "--program", *program], reads)
        if "outcome" in document:
            seen = as_observation(document["outcome"], completed.command_line)
            results = collection.results(completed, timed_out=True)
            cases = results.cases if results else None
            seen = replace(seen, summary=f"{subject}: {seen.summary}", cases=cases)
        else:
            completed = replace(completed, status=document["status"], output=document["output"])
            seen = judge_check(
                subject, completed, target.baseline_output, collection.results(completed)
            )
    return replace(seen, proof=document["proof"]), completed


def _hides_gpus_from_torch(target: Target) -> bool:
    """Returns whether the environment's torch would count none of the target's GPUs."""
    torch = target.environment.contents.versions.get("torch", "")
    if not (target.gpus and torch.startswith("1.13.")) or target.in_a_job:
        return False
    named = target.run(["sh", "-c", 'echo "visible: $CUDA_VISIBLE_DEVICES"']).output
    return bool(re.search(r"visible: (GPU|MIG)-", named))


@dataclass(frozen=True)
class ShellCommand:
    command: str
    name: str = "run"
    traits = Traits(uses_gpus=True, needs_checkout=True, one_gpu_is_enough=True)

    def observe(self, target: Target) -> Observation:
        if _hides_gpus_from_torch(target):
            return Observation(Verdict.NOT_RUN, _UUIDS_ARE_NOT_COUNTED)
        endings: list[str] = []

        def watch(line: str) -> None:
            if len(endings) < _MOST_ENDINGS and _HOW_NCCL_TESTS_END.search(line):
                endings.append(line)
            if target.on_line:
                target.on_line(line)

        with collecting(replace(target, on_line=watch), self.command) as collection:
            completed = collection.target.run(["sh", "-c", self.command])
            results = collection.results(completed)
        seen = judge_check("the command", completed, target.baseline_output, results, self.command)
        if not (endings or "minBytes" in completed.output) or gives_own_verdict(self.command):
            return seen
        from stackbisect.probes.nccl_tests import amend_by_nccl_tests  # Few commands need it.

        return amend_by_nccl_tests(seen, completed.output, endings)


@dataclass(frozen=True)
class Script:
    """A Python script on each rank.

    One that `may_run_alone` is a single process where no framework is installed to start ranks. Its
    text cannot show that it has no use for them, as a library that it imports may.
    """

    file: Path
    name: str = "script"
    ranks: int | None = None
    may_run_alone: bool = False
    traits = Traits(uses_gpus=True)

    @property
    def flags(self) -> list[str]:
        """The suite's flags, which `--program` follows."""
        return ["--alone"] * self.may_run_alone

    def observe(self, target: Target) -> Observation:
        target = replace(target, ranks=self.ranks or target.ranks)
        reads = [with_neighbours(self.file)]
        return run_on_ranks(target, self.file.name, [str(self.file)], reads, self.flags)[0]


class BuildAlone:
    """Passes if the build succeeds. A failed build is recorded before any probe is asked."""

    name = "build"
    traits = Traits(static=True)

    def observe(self, target: Target) -> Observation:
        return Observation(Verdict.PASS, "the build succeeds")


_USAGE_ERROR = 4


@dataclass(frozen=True)
class PytestSelection:
    """Runs pytest on each rank, starting in `directory`, or if that is None in the checkout."""

    name: str
    arguments: tuple[str, ...]
    directory: Path | None
    ranks: int | None = None

    @property
    def traits(self) -> Traits:
        return Traits(uses_gpus=True, needs_checkout=self.directory is None)

    def observe(self, target: Target) -> Observation:
        if self.directory is None and target.checkout is None:
            return Observation(Verdict.NOT_RUN, "its tests are in a checkout, and there is none")
        target = replace(target, ranks=self.ranks or target.ranks)
        start = ["--chdir", str(self.directory)] if self.directory else []
        program = [
            *start,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            "-rfE",
            *self.arguments,
            "--verbosity=0",
        ]
        reads = [with_neighbours(self.directory / "tests")] if self.directory else []
        observation, completed = run_on_ranks(target, "pytest", program, reads)
        if reason := _why_no_test_ran(observation, completed.status, completed.output):
            observation = replace(observation, verdict=Verdict.NOT_RUN, obstacle=Obstacle.NO_CHECK)
            return replace(observation, summary=reason, signature="")
        return observation


def as_probe(declared: DeclaredProbe) -> Probe:
    if declared.script:
        return Script(declared.script, declared.name, declared.ranks)
    if declared.function:
        return UsersFunction(declared.name, *declared.function, declared.ranks)
    directory = None if declared.in_checkout else declared.directory
    return PytestSelection(declared.name, declared.pytest, directory, declared.ranks)


def _why_no_test_ran(observation: Observation, status: int, output: str) -> str | None:
    if observation.cases and (observation.cases.failed or observation.cases.unloaded):
        return None
    if "No module named pytest" in output:
        return "pytest is not installed: add it to the cell's packages"
    if status == _USAGE_ERROR and (refusal := re.search(r"(?m)^ERROR: (.*)", output)):
        return f"pytest refuses the selection: {refusal[1]}"
    if observation.obstacle is Obstacle.NO_CHECK or (
        observation.verdict is Verdict.PASS and not observation.cases
    ):
        return "pytest selected no test, or skipped them all"
    return None
