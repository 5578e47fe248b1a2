"""`stackbisect doctor`: checks this machine, with a remedy for each finding."""

import argparse
from dataclasses import asdict

from rich.text import Text

from stackbisect.cli import options, supply_flags
from stackbisect.cli.terminal import Terminal, printable
from stackbisect.errors import ExitCode
from stackbisect.host import detect_host
from stackbisect.jobs.doctor import examine
from stackbisect.jobs.doctor_checks import Health
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.wording import count

_STYLES = {Health.OK: "green", Health.NOTE: "yellow", Health.PROBLEM: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--project", metavar="NAME|FILE", help="whose repository to try (default: horovod)")
    add("--matrix", metavar="NAME|FILE", help="a matrix file, or the name of a shipped one")
    add("--cell", metavar="ID", help="whose base image to look for (default: the first)")
    add("--base-image", metavar="IMAGE", help="replaces the cell's (or STACKBISECT_BASE_IMAGE)")
    supply_flags.add_flags(add)
    parser.set_defaults(templates=None)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    docker = DockerRuntime(options.runtime_options(args))
    cell, project = options.one_cell(args), options.project_from(args)
    with terminal.activity("checking"):
        checks = examine(docker, cell, project, detect_host())
    for check in checks:
        health = (f"{check.health:<9}", _STYLES[check.health])
        line = Text.assemble(health, f"{check.subject:<16}", printable(check.finding))
        terminal.console.print(line)
        if check.remedy:
            terminal.console.print(Text(f"{'':<25}{printable(check.remedy)}", "dim"))
    problems = sum(check.health is Health.PROBLEM for check in checks)
    found = [asdict(check) for check in checks]
    terminal.document = {"schema": 1, "job": "doctor", "problems": problems, "checks": found}
    terminal.say(f"{count(problems, 'problem')} to fix." if problems else "Ready to run.")
    return ExitCode.INFRASTRUCTURE if problems else ExitCode.OK
