"""A build that keeps failing is not repeated by the rest of the run."""

import pytest

from stackbisect.cli import run_spec
from stackbisect.cli.main import parse_command
from stackbisect.journal.arguments import CommandLine
from stackbisect.runner.scratch import scratch_run
from stackbisect.runner.trials import open_runner
from stackbisect.runtimes.host import host_cell
from tests.support.quiet import Quiet
from tests.support.repositories import Repo


@pytest.fixture
def builds(tmp_path, empty_cache):
    """Builds HEAD in a new runner of one run. Returns its failure, and all the builds so far."""
    commit = Repo(tmp_path / "repo").commit()
    command = f"echo >> {tmp_path}/builds; test -e {tmp_path}/mended || ! echo error: no header"
    (tmp_path / "toy.toml").write_text(
        f'name = "toy"\nrepository = "repo"\nbuild.command = "{command}"'
    )
    words = ("matrix", f"--project={tmp_path}/toy.toml", "--runtime=host")
    context = run_spec.context_from(parse_command(CommandLine(words))[1], Quiet())
    context.source.resolve(commit)

    def build(tries=1, again=False):
        cell = host_cell(context.host)
        with scratch_run("test", context.host) as run, open_runner(context, cell, run) as runner:
            if again:
                runner.build(commit)
                runner.forget(commit)
            failure = runner.build(commit, tries).failure
        return failure and failure.summary, (tmp_path / "builds").read_text().count("\n")

    return build


def test_three_failures_are_believed_until_a_search_doubts_them(builds, tmp_path):
    failure, made = builds(tries=3)
    assert "no header" in failure and made == 3
    assert builds(tries=3) == (failure, 3)
    (tmp_path / "mended").touch()
    assert builds(again=True) == (None, 4)


def test_one_failure_is_not_believed(builds, tmp_path):
    assert builds()[0]
    (tmp_path / "mended").touch()
    assert builds() == (None, 2)
