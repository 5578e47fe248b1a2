"""What a command takes from the user's repository where no flag names a project or a matrix.

What is found is added to the command line as flags. The journal thus holds it, and `resume` and
`triage` need not look again.
"""

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shutil import which

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from stackbisect.builds.isolation.import_hook import VERSION_FILES
from stackbisect.builds.isolation.scope import layout_at
from stackbisect.cli.options import DEFAULT_PROJECT
from stackbisect.cli.terminal import Terminal
from stackbisect.config.cell import Cell
from stackbisect.config.project import BuildSection, Project, RunSection, is_url
from stackbisect.journal.events.bisection import BARE_PROJECT
from stackbisect.model.errors import StackbisectError
from stackbisect.model.wording import some_of
from stackbisect.probes.commands import python_started_by
from stackbisect.runtimes.host import HostRuntime
from stackbisect.sources.contents import RevisionContents
from stackbisect.sources.origin import spellings
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import Source, SourceKind, open_source
from stackbisect.storage.cache.files import work_directory
from stackbisect.system import network
from stackbisect.workflows.init import MATRIX_FILE, PROJECT_FILE, cached_starter, plan_starter
from stackbisect.workflows.qualify.subjects import working_tree_named

_IN_ONE_CELL = ("bisect", "explain", "shell")
_BARE = Project(name=BARE_PROJECT, repository=".")
# The machine's own packages come first, as an extension must be built against its torch.
_INSTALL = "{0} --no-build-isolation . || {0} ."
_TARGET = '--no-deps --target "$STACKBISECT_OUTPUT"'


def add_what_is_found(args: argparse.Namespace, terminal: Terminal) -> None:
    """Adds the flags for the files of `init`, or for what the repository needs without them."""
    command, flag = args.command_line.arguments[0], vars(args).get
    if command == "triage" or not _may_build(args):
        return
    terminal.console.stderr |= command == "shell"  # Standard output is its command's.
    if flags := _files_of_init(args):
        _add(args, flags)
        names = (f"{name}: {flags[name]}" for name in ("project", "matrix") if name in flags)
        terminal.say("\n".join(f"{it} (found in the repository)" for it in names))
    elif "repo" in vars(args) and not (flag("project") or flag("matrix") or flag("axis")):
        has_commands = command in ("bisect", "explain", "qualify") and flag("run")
        if (has_commands or is_meant(args, terminal)) and not flag("cell"):
            _choose_environment(args, terminal)


def is_meant(args: argparse.Namespace, terminal: Terminal | None = None) -> bool:
    """Returns whether the command is about a repository that is not the default project's.

    That is the one of `--repo`, or for a script the one here, if it has one of the revisions.
    """
    flag = vars(args).get
    if flag("source") == SourceKind.RELEASES:
        return False
    if not _location(args):
        here, names = Repository(Path()), [] if flag("axis") else _revisions(args)
        has_script = flag("script") or flag("train") is not None
        if not (has_script and any(_find(here, it) for it in names)):
            return False
    contents = _contents(args, terminal)
    return bool(contents) and all(it.fork_of != DEFAULT_PROJECT for it in contents)


def bare_project(args: argparse.Namespace) -> Project:
    """Returns the project of a repository that has no project file.

    It has no recipe, unless the check imports a Python package that cannot run from its sources.
    """
    flag = vars(args).get
    if flag("build") or flag("axis") or flag("runtime") != HostRuntime.name:
        return _BARE
    if not (_runs_this_python(args) and (package := _python_package(args))):
        return _BARE
    names = layout_at(package.repository, package.commit).declared
    lacks_metadata = package.needs_installing(names) and not _is_installed(names)
    if not (package.compiles or lacks_metadata or _lacks_version_file(package)):
        return _BARE
    installer = "python -m pip install"
    if "pip" not in _host_packages():
        installer = f"{shlex.quote(find_uv_bin())} --system-certs pip install --python python"
    if not which("python"):
        installer = re.sub(r"(?<!\S)python\b", "python3", installer)
    build = BuildSection(command=_INSTALL.format(f"{installer} {_TARGET}"))
    run = RunSection(prepend={"PATH": "bin", "PYTHONPATH": "."})
    return _BARE.model_copy(update={"build": build, "run": run})


def _lacks_version_file(package: RevisionContents) -> bool:
    """Returns whether the package has a generated version file, and trials cannot borrow the one
    that an editable install leaves in the user's tree."""
    if not (file := package.generated_version_file):
        return False
    top = package.repository.ask("rev-parse", "--show-toplevel")
    return not (top and Path(file).name in VERSION_FILES and Path(top, file).is_file())


def _may_build(args: argparse.Namespace) -> bool:
    """Returns False for a command that is about environments which the user already has."""
    flag = vars(args).get
    if flag("at") or flag("axis"):  # These are slow to import.
        from stackbisect.workflows.environment.axis_plan import IMAGES, python_package
        from stackbisect.workflows.environment.variants import ABSENT

        if args.at == ABSENT or flag("axis") == IMAGES:
            return False
        if flag("axis") and python_package(args.axis):
            in_a_cell = args.cell or args.matrix or args.runtime not in (None, HostRuntime.name)
            if not in_a_cell:
                return False
    if flag("python") is not None:
        return False
    if args.command_line.arguments[0] == "compare" and not (args.at or args.repo):
        return not (os.path.exists(args.a) or ":" in args.a)  # noqa: PTH110
    return True


def _files_of_init(args: argparse.Namespace) -> dict[str, str]:
    flag, folder = vars(args).get, Path(os.path.expanduser(_location(args) or "."))  # noqa: PTH111
    if not (os.path.isdir(folder) and (found := _top_of(folder))):  # noqa: PTH112
        return {}
    project, matrix = found / PROJECT_FILE, found / MATRIX_FILE
    if not (project.is_file() or matrix.is_file()):
        return {}
    # The files are code. Git refuses a checkout that someone else owns, such as one made in /tmp.
    if Repository(found).ask("rev-parse", "--show-toplevel") != str(found):
        return {}
    own = os.path.relpath(project) if project.is_file() else None
    fork = None if own else RevisionContents(Repository(found), "HEAD").fork_of
    if (given := flag("project")) and given != fork and os.path.realpath(given) != str(project):
        return {}
    flags = {}
    if "project" in vars(args) and not given and (name := own or fork):
        flags["project"] = name
        if fork and vars(args).get("repo", "") is None and args.source != SourceKind.RELEASES:
            flags["repo"] = os.path.relpath(found)
    as_it_is = flag("runtime") == HostRuntime.name and not flag("cell")
    is_needless = as_it_is and args.command_line.arguments[0] in _IN_ONE_CELL
    if matrix.is_file() and not (args.matrix or is_needless):
        flags["matrix"] = os.path.relpath(matrix)
    return flags


def _top_of(folder: Path) -> Path | None:
    """Returns the top of the checkout that holds the folder. Asking git would slow each start."""
    above = (folder.resolve(), *folder.resolve().parents)
    return next((it for it in above if os.path.lexists(it / ".git")), None)


def _choose_environment(args: argparse.Namespace, terminal: Terminal) -> None:
    """Runs on this machine as it is, unless that will not do for a Python package.

    Such a package gets the cells that `init` would write.
    """
    command, flag = args.command_line.arguments[0], vars(args).get
    is_host = args.runtime in (None, HostRuntime.name) and command != "images"
    package = None if flag("build") or args.runtime == HostRuntime.name else _python_package(args)
    if package and not package.fork_of and not flag("lock"):
        names = layout_at(package.repository, package.commit).declared
        may_lack = _runs_this_python(args) and not network.is_offline()
        if not is_host:
            _plan_cells(args, package, terminal, "there is no matrix")
        elif may_lack and python_started_by(flag("run") or "") == "pytest" and not which("pytest"):
            _plan_cells(args, package, terminal, "there is no pytest on PATH")
        elif may_lack and package.declares_dependencies and not _is_installed(names):
            _plan_cells(args, package, terminal, None)
    if is_host and not (args.matrix or args.runtime) and command in ("matrix", "shell", "cache"):
        _add(args, {"runtime": HostRuntime.name})


def _plan_cells(
    args: argparse.Namespace, package: RevisionContents, terminal: Terminal, why: str | None
) -> None:
    """Adds the flags of such cells. With no reason `why`, only if most dependencies are missing."""
    source = _source(args, terminal)
    name = Path(source.origin.local or args.repo).name.removesuffix(".git")
    with work_directory() as work:
        source.check_out(source.resolve(package.commit), top := work / (name or BARE_PROJECT))
        starter = plan_starter(top, None, vars(args).get("run") or "python", terminal)
    if why is None:
        missing = sorted(set(starter.imports) - _host_packages())
        if 2 * len(missing) <= len(starter.imports):  # The check may well do without a few.
            return
        why = f"this Python lacks {some_of(missing)}"
    folder = cached_starter(starter)
    flags = {"project": str(folder / PROJECT_FILE), "matrix": str(folder / MATRIX_FILE)}
    _add(args, flags | ({} if args.repo else {"repo": _location(args) or "."}))
    terminal.say(
        f"{why}, so the project's dependencies are installed in a cell (`stackbisect init` writes "
        "its files for you to edit, and --runtime host installs nothing)"
    )


def _add(args: argparse.Namespace, flags: Mapping[str, str]) -> None:
    words = args.command_line.arguments
    end = words.index("--") if "--" in words else len(words)
    added = (f"--{name}={value}" for name, value in flags.items())
    vars(args).update(flags)
    args.command_line = replace(args.command_line, arguments=(*words[:end], *added, *words[end:]))


def _location(args: argparse.Namespace) -> str | None:
    """Returns the path or URL that the command names as its repository."""
    flag = vars(args).get
    named = flag("repo") or (flag("candidate") and working_tree_named(args.candidate))
    return str(named).removeprefix("file://") if named else None


def _revisions(args: argparse.Namespace) -> list[str]:
    """Returns the revisions that the command names, the newest first."""
    ends = () if vars(args).get("axis") else ("new", "bad", "old")
    names = (*ends, "commit", "candidate", "revision", "at")
    return [it for it in map(vars(args).get, names) if it]


def _find(repository: Repository, name: str) -> str | None:
    return next(filter(None, map(repository.find_commit, spellings(name))), None)


def _source(args: argparse.Namespace, terminal: Terminal | None) -> Source:
    return open_source(_BARE, terminal or Terminal(), _location(args), SourceKind.GIT)


def _contents(args: argparse.Namespace, terminal: Terminal | None = None) -> list[RevisionContents]:
    """Returns what the named revisions hold, and then HEAD. Nothing, if they cannot be read."""
    if "contents" not in vars(args):
        location, args.contents = _location(args) or ".", []
        repository, head = Repository(Path(os.path.expanduser(location))), "HEAD"  # noqa: PTH111
        if is_url(location):
            try:
                source = _source(args, terminal)
                repository, head = source.mirror, source.resolve(None)
            except StackbisectError:  # The run says why, when it opens the source.
                return []
        if os.path.isdir(repository.path):  # noqa: PTH112
            commits = filter(None, (_find(repository, it) for it in (*_revisions(args), head)))
            args.contents = [RevisionContents(repository, it) for it in dict.fromkeys(commits)]
    contents: list[RevisionContents] = args.contents
    return contents


def _python_package(args: argparse.Namespace) -> RevisionContents | None:
    return next((it for it in _contents(args)[:1] if it.is_python_package), None)


def _runs_this_python(args: argparse.Namespace) -> bool:
    """Returns whether the check runs in the Python on PATH, and builds nothing itself."""
    flag = vars(args).get
    program = python_started_by(flag("run") or "")
    return bool(flag("script") or flag("train") or (program and "/" not in program))


def _host_packages() -> set[str]:
    host = HostRuntime().cached(Cell("host"))
    pins = host.contents.lock.pip if host else ()
    return {canonicalize_name(it.partition("==")[0]) for it in pins}


def _is_installed(names: list[str]) -> bool:
    return not _host_packages().isdisjoint(map(canonicalize_name, names))
