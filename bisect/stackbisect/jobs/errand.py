"""For commands that build without reporting: logs that stay only on failure, and a needed build."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stackbisect import __version__
from stackbisect.builds.builders import Build, Builder
from stackbisect.cache import cache_directory, remove_tree
from stackbisect.config.project import Project
from stackbisect.errors import ExitCode, InfraError, StackbisectError
from stackbisect.host import Host
from stackbisect.jobs.stack import Stack
from stackbisect.observation import Verdict
from stackbisect.record.directory import RunDirectory, new_run_path, open_run
from stackbisect.record.events import RunStarted


class BrokenRevisionError(StackbisectError):
    exit_code = ExitCode.CHECK_FAILED


@contextmanager
def passing_run(job: str, host: Host) -> Iterator[RunDirectory]:
    """A run directory in the cache, which is removed unless the block raises."""
    started = RunStarted(job, tuple(sys.argv[1:]), __version__, host)
    with open_run(new_run_path(cache_directory("runs"), job), started) as run:
        yield run
    remove_tree(run.path)


def require_build(stack: Stack, builder: Builder, project: Project, commit: str) -> Build:
    build, log = stack.build(builder, project, commit)
    if build.failure is None:
        return build
    error = InfraError if build.failure.verdict is Verdict.INFRA else BrokenRevisionError
    title = f"{project.name} {builder.source.label(commit)}"
    raise error(f"{title} does not build: {build.failure.summary.rstrip('.')}.", f"See {log}.")
