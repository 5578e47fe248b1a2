"""From `--probe`, `--script` and `--run` to the probes that they name."""

import argparse

from stackbisect.config.project import Project
from stackbisect.errors import UsageError
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone, Script, ShellCommand
from stackbisect.probes.table import PROBES, find_probe

PROBE_HELP = ", ".join(PROBES)


def chosen_probes(args: argparse.Namespace, project: Project) -> list[Probe]:
    """Those of the three flags, or else the project's."""
    probes = [find_probe(name) for name in args.probe or ()]
    if args.script:
        if not args.script.is_file():
            raise UsageError(f"There is no script {args.script}.", "Correct the path of --script.")
        probes.append(Script(args.script.resolve()))
    if args.run is not None:
        if not args.run.strip():
            raise UsageError("--run is empty.", "Give it a shell command.")
        probes.append(ShellCommand(args.run))
    return probes or [find_probe(name) for name in project.probes] or [BuildAlone()]
