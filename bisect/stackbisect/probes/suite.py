"""The suite's checks as probes.

The suite is packed into one file, and every run of it, in a cell or in a user's pod, is a run of
that file.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stackbisect import __version__
from stackbisect.failures.host_names import steady
from stackbisect.model.errors import InfraError
from stackbisect.model.observation import Observation
from stackbisect.probes.base import Probe, Target, Traits
from stackbisect.storage.cache.files import cache_directory, content_key, write_atomically
from stackbisect.suite.launch.launchers import for_srun
from stackbisect.suite.settings import DEFAULT_RANKS, Settings
from stackbisect.system.process import Completed

WORK = "STACKBISECT_WORK"
_PACKAGE = Path(__file__).parents[1] / "suite"
_HEADER = '''\
#!/usr/bin/env python3
"""The probe suite of stackbisect {version}, for the Python (3.7+) of a stack with torch.

Run it with --help. It unpacks the modules below under STACKBISECT_WORK, or a temporary directory.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

MODULES = {{}}
'''
_FOOTER = """
if __name__ == "__main__":
    # Ranks on other nodes must see the directory, and a job starts in one that they share.
    shared = "." if "SLURM_JOB_ID" in os.environ and os.access(".", os.W_OK) else None
    parent = os.environ.get("STACKBISECT_WORK") or shared
    with tempfile.TemporaryDirectory(prefix="stackbisect-", dir=parent) as name:
        work = Path(name).resolve()
        for relative, source in MODULES.items():
            file = work / "stackbisect_suite" / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source, encoding="utf-8")
        sys.path[0] = str(work)
        sys.exit(importlib.import_module("stackbisect_suite.main").main(work, sys.argv[1:]))
"""


@cache
def suite_source() -> str:
    """Returns the whole suite as one Python file, in which each module can still be read."""
    parts = [_HEADER.format(version=__version__)]
    for file in sorted(_PACKAGE.rglob("*.py")):
        lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
        body = "".join(f"    {line!a}\n" for line in lines)
        parts.append(f"MODULES[{file.relative_to(_PACKAGE).as_posix()!r}] = (\n{body})\n")
    return "".join([*parts, _FOOTER])


def suite_file() -> Path:
    """Returns the exported suite's file, cached so that a logged command can be run again."""
    file = cache_directory("suites") / f"suite-{content_key(suite_source())}.py"
    if not (file.exists() and file.read_bytes() == suite_source().encode()):
        write_atomically(file, suite_source())
    return file


def export_for(probe: Probe, settings: Settings) -> tuple[str, list[str]] | None:
    """Returns the exported suite and its arguments, or None for a probe that is not in it."""
    if not probe.traits.in_suite:
        return None
    ranks = [] if settings.ranks else [f"--ranks={DEFAULT_RANKS}"]
    return suite_source(), [f"--probe={probe.name}", *ranks, *settings.as_flags()]


def is_exported_suite(file: Path) -> bool:
    opening = _HEADER.partition("{version}")[0].encode()
    with file.open("rb") as stream:
        return stream.read(len(opening)) == opening


_OBSERVATION = TypeAdapter(Observation)
# The suite ends its own hangs, so this is only for a suite that is itself stuck.
LAST_RESORT_SECONDS = 6 * 3600


def run_suite(
    target: Target, arguments: Sequence[str], reads: Sequence[Path] = ()
) -> tuple[Any, Completed]:
    """Runs the suite in the target, and returns its JSON result and the finished command."""
    result, file = target.scratch / "result.json", suite_file()
    topology = {**target.cell.topology, **target.settings.topology}
    ranks = target.ranks or (None if target.automatic else DEFAULT_RANKS)
    # By name: their values are in the environment already, and some may be secrets.
    given = [f"--env={name}" for name in {**target.cell.env, **target.settings.env}]
    device = target.settings.device if target.automatic else "gpu" if target.gpus else "cpu"
    settings = replace(target.settings, ranks=ranks, device=device, topology=topology, env={})
    flags = settings.as_flags()
    if not target.in_a_job and (slurm := for_srun(os.environ)):
        flags.append(f"--slurm={json.dumps(slurm)}")
    python = target.environment.contents.python
    argv = [python, str(file), f"--result={result}", "--verbose", *flags, *given, *arguments]
    variables = {**target.variables, WORK: str(target.scratch)}
    inner = replace(target, variables=variables, timeout=LAST_RESORT_SECONDS + target.timeout)
    result.unlink(missing_ok=True)
    completed = inner.run(argv, reads=[file.parent, *reads])
    try:
        return json.loads(result.read_bytes()), completed
    except (OSError, ValueError) as error:
        cause = f"The probe suite gave no result: {completed.last_lines(3)}"
        raise InfraError(cause, f"It needs Python 3.7 or later. See {target.log}.") from error
    finally:
        result.unlink(missing_ok=True)  # It has the ranks' output, with no secret masked.


# By cell and Python, what the last run found in its imports. None once that has misled a run.
_imported: dict[tuple[str, str], Any] = {}


def _run_for_verdicts(
    target: Target, arguments: Sequence[str], reads: Sequence[Path] = ()
) -> tuple[Any, Completed]:
    """Runs the suite without describing the stack, and lets it plan with the last run's facts.

    A cluster's node is left to its survey, which allows for a slow first import.
    """
    if target.in_a_job:
        return run_suite(target, arguments, reads)
    key, file = (
        (target.cell.id, target.environment.contents.python),
        target.scratch / "earlier.json",
    )
    if earlier := _imported.get(key):
        file.write_text(json.dumps(earlier))
    try:
        document, completed = run_suite(target, [*arguments, f"--earlier={file}"], reads)
    finally:
        file.unlink(missing_ok=True)
    if document["was_misled"] or _imported.get(key, True) is None:
        _imported[key] = None
    elif document["imported"]:
        _imported[key] = document["imported"]
    return document, completed


def as_observation(fields: Mapping[str, Any], command_line: str = "") -> Observation:
    """Returns an outcome of the suite as an observation.

    A crash's signature holds its error, so paths and addresses are taken out of that.
    """
    observation = _OBSERVATION.validate_python({"command_line": command_line, **fields})
    return replace(observation, signature=steady(observation.signature))


def observations_in(document: Any, command_line: str = "") -> dict[str, Observation]:
    """Returns each check's observation in a result of the suite.

    The suite writes a proof once, and its number in each check that has it.
    """

    def proof_of(check: Any) -> Any:
        return document["proofs"][check["proof"]] if "proofs" in document else check["proof"]

    return {
        check["probe"]: as_observation({**check, "proof": proof_of(check)}, command_line)
        for check in document["checks"]
    }


def with_neighbours(file: Path) -> Path:
    """Returns the path to mount so that a script can import what lies beside it.

    That is its directory, unless a container needs its own directory of that name.
    """
    return file if str(file.parent) in ("/", "/tmp", "/usr", "/etc", "/opt") else file.parent


@dataclass(frozen=True)
class SuiteCheck:
    """One check of the suite, as a probe.

    One that was not `named` came with its family, and so may not queue a Slurm job.
    """

    name: str
    named: bool = True

    @property
    def traits(self) -> Traits:
        one_gpu = self.name.startswith("kernels/")
        return Traits(uses_gpus=True, in_suite=True, one_gpu_is_enough=one_gpu)

    def observe(self, target: Target) -> Observation:
        return observe_all([self], target)[0]


@dataclass(frozen=True)
class UsersFunction:
    """A function of the user's, which the suite calls on each rank."""

    name: str
    file: Path
    function: str
    ranks: int | None = None
    traits = Traits(uses_gpus=True)

    @property
    def flags(self) -> list[str]:
        return ["--function", self.name, str(self.file), self.function]

    def observe(self, target: Target) -> Observation:
        target = replace(target, ranks=self.ranks or target.ranks)
        document, completed = _run_for_verdicts(target, self.flags, [with_neighbours(self.file)])
        return observations_in(document, completed.command_line)[self.name]


def observe_all(probes: Sequence[Probe], target: Target) -> list[Observation]:
    """Returns each probe's observation. If all are checks of the suite, they share one run."""
    checks = [probe for probe in probes if isinstance(probe, SuiteCheck)]
    if len(checks) < len(probes):
        return [probe.observe(target) for probe in probes]
    return list(run_checks(checks, target, describes=False)[1].values())


def run_checks(
    checks: Sequence[SuiteCheck], target: Target, describes: bool = True
) -> tuple[Any, dict[str, Observation]]:
    """Runs the checks together, and returns the suite's JSON result and each one's observation.

    An observation has the command that repeats its check alone. The result has the `stack` if it
    `describes`.
    """
    named = [f"--named={check.name}" for check in checks if check.named]
    asked = [f"--probe={check.name}" for check in checks]
    run = run_suite if describes else _run_for_verdicts
    document, completed = run(target, ["--named=", *named, *asked])
    start = completed.command_line.rpartition(" --named= ")[0]
    return document, {
        name: replace(observation, command_line=f"{start} --probe={name}")
        for name, observation in observations_in(document).items()
    }
