"""Runs the exported suite in a target, and reads the document that it writes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stackbisect.errors import InfraError
from stackbisect.observation import Observation
from stackbisect.probes.base import Target
from stackbisect.probes.export import suite_file
from stackbisect.probes.host_names import steady
from stackbisect.probes.in_cell.launch.variables import for_srun
from stackbisect.probes.in_cell.settings import DEFAULT_RANKS
from stackbisect.process import Completed

_OBSERVATION = TypeAdapter(Observation)
# The suite ends its own hangs, so this is only for a suite that is itself stuck.
_LAST_RESORT_SECONDS = 6 * 3600


def run_suite(
    target: Target, arguments: Sequence[str], reads: Sequence[Path] = ()
) -> tuple[Any, Completed]:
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
    variables = {**target.variables, "STACKBISECT_WORK": str(target.scratch)}
    inner = replace(target, variables=variables, timeout=_LAST_RESORT_SECONDS + target.timeout)
    result.unlink(missing_ok=True)
    completed = inner.run(argv, reads=[file.parent, *reads])
    try:
        return json.loads(result.read_bytes()), completed
    except (OSError, ValueError) as error:
        cause = f"The probe suite gave no result: {completed.last_lines(3)}"
        raise InfraError(cause, f"It needs Python 3.7 or later. See {target.log}.") from error
    finally:
        result.unlink(missing_ok=True)  # It has the ranks' output, with no secret masked.


def as_observation(fields: Mapping[str, Any], command_line: str = "") -> Observation:
    """A crash's signature holds its error, which may name paths and addresses."""
    observation = _OBSERVATION.validate_python({"command_line": command_line, **fields})
    return replace(observation, signature=steady(observation.signature))


def observations_in(document: Any, command_line: str = "") -> dict[str, Observation]:
    """The suite writes a proof once, and its number in each check that has it."""

    def proof_of(check: Any) -> Any:
        return document["proofs"][check["proof"]] if "proofs" in document else check["proof"]

    return {
        check["probe"]: as_observation({**check, "proof": proof_of(check)}, command_line)
        for check in document["checks"]
    }


def with_neighbours(file: Path) -> Path:
    """A script may import what lies beside it, but a container keeps its own system directories."""
    return file if str(file.parent) in ("/", "/tmp", "/usr", "/etc", "/opt") else file.parent
