"""`stackbisect bisect --axis image`, which searches the tags of a registry's repository."""

import argparse
from pathlib import Path

from stackbisect.cli import answer, run_spec, search_flags
from stackbisect.cli.terminal import Terminal
from stackbisect.journal.directory import check_usable
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.runtimes.docker.series import split_ends
from stackbisect.runtimes.table import AUTO
from stackbisect.search.model import Find
from stackbisect.sources.check.files import Commands
from stackbisect.sources.check.uncommitted import used_in
from stackbisect.workflows.environment.experiment import Method
from stackbisect.workflows.environment.image_axis import ImageRequest, bisect_images
from stackbisect.workflows.environment.result import build_axis_result
from stackbisect.workflows.environment.variants import ABSENT


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    repository, old, new = split_ends(args.old, args.new)
    _check_flags(args)
    args.runtime = "docker"
    if not (args.at or args.project or args.repo):
        args.at = ABSENT
    if args.run and args.at == ABSENT:
        used = used_in(Path.cwd(), Commands((args.run,), None))
        args.with_files = [*used, *(args.with_files or ())]
    project = search_flags.project_at(args, run_spec.project_from(args), keep_packages=False)
    probes, patterns = search_flags.probes_from(args, project), search_flags.patterns_from(args)
    run_spec.require_something_to_check(probes, project)
    if args.out:
        check_usable(args.out)
    context = run_spec.context_from(args, terminal, project)
    options = search_flags.options_from(args, Find(args.find), args.jobs)
    request = ImageRequest(
        repository,
        old,
        new,
        run_spec.runtime_options(args),
        context.source.resolve(args.at),
        probes,
        Method(options, patterns, args.rebuild),
        args.out,
        None if args.no_explain else lambda sides: answer.print_sides(sides, terminal),
    )
    found = bisect_images(context, request)
    answer.print_summary(found, terminal, last=True)
    return build_axis_result(found).exit_code


def _check_flags(args: argparse.Namespace) -> None:
    flags = [f"--{it}" for it in ("matrix", "cell", "lock", "python") if vars(args)[it]]
    if flags := flags + ["--runtime"] * (args.runtime not in (None, AUTO, "docker")):
        raise UsageError(
            "Images are run as they are, by Docker.", f"Leave out {' and '.join(flags)}."
        )
