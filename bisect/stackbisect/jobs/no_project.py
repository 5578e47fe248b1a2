"""Leaves a project out, so that only what an environment itself holds is tested."""

from pathlib import Path

from stackbisect.cache import cache_directory, fill_once
from stackbisect.config.project import Project
from stackbisect.jobs.setup import Setup
from stackbisect.sources.repository import Repository

ABSENT = "none"
_EPOCH = "@0 +0000"


def without_build(project: Project, keep_packages: bool) -> Project:
    """It has the project's probes, and one empty revision named `ABSENT`."""
    return Project(
        name=project.name,
        repository=str(fill_once(cache_directory("empty") / "nothing", _empty_repository)),
        probes=project.probes,
        packages=project.packages if keep_packages else (),
    )


def describe_fixed(setup: Setup, commit: str) -> str:
    """What is built in every environment."""
    label = setup.source.label(commit)
    if label == ABSENT and not setup.project.build:
        return "no project"
    return f"{setup.project.name} {label}, from {setup.source.description}"


def _empty_repository(path: Path) -> None:
    repository = Repository(path)
    repository.git("init", "--quiet", "--initial-branch=main")
    dates = {"GIT_AUTHOR_DATE": _EPOCH, "GIT_COMMITTER_DATE": _EPOCH}
    tree = repository.git("write-tree")
    commit = repository.git("commit-tree", "--no-gpg-sign", "-m", ABSENT, tree, stdin=None, **dates)
    for name in ("refs/heads/main", f"refs/tags/{ABSENT}"):
        repository.git("update-ref", name, commit)
