"""From what the user calls the candidate or the baseline to a commit of the mirror."""

import hashlib
import io
import zipfile
from dataclasses import replace
from pathlib import Path

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from stackbisect.archives import BadArchiveError, check_wheel
from stackbisect.errors import UsageError
from stackbisect.jobs.setup import Setup
from stackbisect.qualification.events import Kind, Subject
from stackbisect.sources.repository import Repository
from stackbisect.sources.snapshots import commit_wheel
from stackbisect.sources.source import Source
from stackbisect.sources.working_tree import commit_working_tree, top_of_working_tree


def working_tree_named(name: str) -> Path | None:
    """Only what no branch can be called: `docs` may be both a branch and a directory."""
    is_path = name.startswith(("/", "~")) or name.split("/")[0] in (".", "..") or name.endswith("/")
    if not is_path or name.endswith(".whl"):
        return None
    return top_of_working_tree(Path(name).expanduser())


def find_subject(name: str, setup: Setup, out: Path | None) -> Subject:
    """`out` is the run's own directory, which is no part of a working tree."""
    source = setup.source
    if name.endswith(".whl"):
        return _wheel(Path(name).expanduser(), setup)
    if top := working_tree_named(name):
        commit = commit_working_tree(source.mirror, top, out.resolve() if out else None)
        label = source.label(commit)
        if commit == Repository(top).find_commit("HEAD"):
            return Subject(Kind.REVISION, commit, label, str(top))
        return Subject(Kind.WORKING_TREE, commit, f"working tree {label}", str(top))
    try:
        commit = source.resolve(name)
    except UsageError as error:
        if not Path(name).is_dir():
            raise
        hint = f"For the working tree of that name, write ./{name}; a stored run has a journal."
        raise UsageError(error.cause, f"{error.remedy} {hint}") from error
    return Subject(Kind.REVISION, commit, source.label(commit))


def with_labels(setup: Setup, *subjects: Subject) -> Setup:
    own = {it.commit: it.label for it in subjects if it.kind in (Kind.WHEEL, Kind.WORKING_TREE)}
    return replace(setup, source=replace(setup.source, labels=own))


def release_of(subject: Subject, source: Source) -> str | None:
    if subject.kind is Kind.WHEEL:
        return str(parse_wheel_filename(subject.label)[1])
    return None if subject.kind is Kind.RUN else source.version(subject.commit)


def _wheel(path: Path, setup: Setup) -> Subject:
    try:
        package = parse_wheel_filename(path.name)[0]
        content = path.read_bytes()
    except InvalidWheelFilename as error:
        cause = f"{path.name} is not the name of a wheel."
        raise UsageError(cause, "Keep the name that it was built with.") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise UsageError(f"{path} is not a whole zip archive.", "Build or download it again.")
    try:
        check_wheel(io.BytesIO(content))
    except BadArchiveError as error:
        raise UsageError(f"{path} is refused: {error}.", "Build or download it again.") from error
    if setup.project.pypi and package != canonicalize_name(setup.project.pypi):
        cause = f"{path.name} is a wheel of {package}, and the project is {setup.project.name}."
        raise UsageError(cause, "Name its project with --project.")
    commit = commit_wheel(setup.source.mirror, path.name, content)
    return Subject(Kind.WHEEL, commit, path.name, str(path), hashlib.sha256(content).hexdigest())
