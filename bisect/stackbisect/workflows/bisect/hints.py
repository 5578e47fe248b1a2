"""Guesses from a failure which files are to blame, so that their commits are tried first.

A hint changes only the order of the trials, and `search/choice.py` bounds what a wrong one costs.
"""

import ast
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Verdict
from stackbisect.model.wording import count, some_of
from stackbisect.probes.commands import Script
from stackbisect.probes.kernel_coverage import kernels_at_fault
from stackbisect.probes.suite import SuiteCheck
from stackbisect.probes.training import Training
from stackbisect.runner.context import RunContext
from stackbisect.search.model import History
from stackbisect.sources.check.files import is_test
from stackbisect.sources.repository import Repository, is_build_file
from stackbisect.workflows.bisect.ends import Ends

# A frame of Python's, or a place as compilers, pytest, C's assert and torch's checks write it.
_PLACE = re.compile(r'File "([^"\n]{1,300})", line \d|(?<![\w./+-])([\w./+-]{1,300}\.\w+)"?:\d')
_NO_ERROR = re.compile(r"(?i)warning|\bnote:|included from")
_LAST_BYTES = 200_000
_MOST_FILES, _MOST_TESTS, _MOST_REEXPORTS = 50, 5, 3
_FEWEST_COMMITS = 4


def with_hints(history: History, ends: Ends, context: RunContext, run: RunDirectory) -> History:
    """Marks the commits that change a file to which the failure points, unless --path was given."""
    if history.suspects or not ends.differ or len(history.parents) < _FEWEST_COMMITS:
        return history
    mirror = context.source.mirror
    for files in _guesses(_Tree(mirror, ends.failing.commit), ends, run):
        paths = sorted(it for it in files if not is_test(it))[:_MOST_FILES]
        walk = ("--full-history", history.new, f"^{history.old}", "--")
        listed = paths and mirror.ask("--literal-pathspecs", "rev-list", *walk, *paths)
        if hinted := frozenset((listed or "").split()).intersection(history.parents):
            commits = count(len(hinted), "commit")
            context.progress.say(f"the failure points to {some_of(paths)}: trying {commits} first")
            return replace(history, hinted=hinted)
    return history


def _guesses(tree: "_Tree", ends: Ends, run: RunDirectory) -> Iterator[set[str]]:
    """Yields sets of files, the most telling evidence first."""
    seen = ends.failing.observation
    yield tree.behind_kernels(kernels_at_fault(seen))
    if isinstance(ends.probe, SuiteCheck) and seen.verdict is Verdict.WRONG:
        return  # Nothing was raised, so the errors in its log are noise of the ranks' exit.
    named = tree.find_all(_places(ends.failing, run)) - tree.find_all(_places(ends.passing, run))
    yield named
    tests = named | tree.find_all(it.partition("::")[0] for it in seen.findings)
    sources = [tree.read(it) for it in sorted(tests)[:_MOST_TESTS] if it.endswith(".py")]
    if isinstance(ends.probe, Script | Training) and ends.probe.file.is_file():
        sources.append(ends.probe.file.read_bytes())
    yield {file for source in sources for file in tree.imported_by(source)}


def _places(trial: TrialRan, run: RunDirectory) -> set[str]:
    """Returns the paths in the tracebacks and errors at the end of the trial's log."""
    if not (trial.log and (log := run.path / trial.log).is_file()):
        return set()
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LAST_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    errors = (line for line in lines if not _NO_ERROR.search(line))
    return {found[1] or found[2] for line in errors for found in _PLACE.finditer(line)}


class _Tree:
    """The files of one revision. They are listed only once there is a name to look up."""

    def __init__(self, mirror: Repository, commit: str) -> None:
        self._mirror, self._commit = mirror, commit
        self._by_name: dict[str, list[PurePosixPath]] = defaultdict(list)

    def read(self, path: str) -> bytes:
        return os.fsencode(self._mirror.ask("cat-file", "blob", f"{self._commit}:{path}") or "")

    def find_all(self, names: Iterable[str]) -> set[str]:
        return set(filter(None, map(self._find, names)))

    def behind_kernels(self, kernels: list[str]) -> set[str]:
        """Returns the CUDA sources that have these kernels, and the build files that name them."""
        sources = self._grep(kernels, "*.cu", "*.cuh")
        naming = self._grep([PurePosixPath(it).name for it in sources])
        return {*sources, *filter(is_build_file, naming)}

    def imported_by(self, source: bytes) -> set[str]:
        """Returns the files that define what a Python file imports, and what it takes from that."""
        nodes, modules = _nodes(source), dict[str, str]()
        files: set[str | None] = set()
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                files.update(self._defining(node.module, it.name) for it in node.names)
            elif isinstance(node, ast.Import):
                modules |= {it.asname or it.name: it.name for it in node.names}
        for node in nodes:
            if isinstance(node, ast.Attribute) and (module := modules.get(ast.unparse(node.value))):
                files.add(self._defining(module, node.attr))
        return set(filter(None, files))

    def _defining(self, module: str, name: str, depth: int = 0) -> str | None:
        """Returns the file behind a module's name, through the packages that only pass it on."""
        if submodule := self._file_of(f"{module}.{name}"):
            return submodule
        file = self._file_of(module)
        if not (file and file.endswith("/__init__.py") and depth < _MOST_REEXPORTS):
            return file
        for node in (it for it in _nodes(self.read(file)) if isinstance(it, ast.ImportFrom)):
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    package = module.rsplit(".", node.level - 1)[0] if node.level else ""
                    origin = ".".join(filter(None, [package, node.module]))
                    return self._defining(origin, alias.name, depth + 1) or file
        return file

    def _file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return self._find(f"{stem}/__init__.py") or self._find(f"{stem}.py")

    def _find(self, name: str) -> str | None:
        """Returns the one file that ends most like the name, which may be an installed copy's."""
        if not self._by_name:
            for listed in self._mirror.records("ls-tree", "-r", "--name-only", self._commit):
                self._by_name[PurePosixPath(listed).name].append(PurePosixPath(listed))
        given = PurePosixPath(name)
        shared = {it: _shared_parts(it, given) for it in self._by_name.get(given.name, ())}
        # A name alone would match the `utils.py` of any other package.
        fitting = [it for it in shared if shared[it] >= min(2, len(it.parts), len(given.parts))]
        best = [it for it in fitting if shared[it] == max(shared[other] for other in fitting)]
        return str(best[0]) if len(best) == 1 else None

    def _grep(self, words: list[str], *globs: str) -> list[str]:
        found = self._mirror.files_containing(self._commit, words[:_MOST_FILES], *globs)
        return sorted({path for paths in found.values() for path in paths})


def _shared_parts(one: PurePosixPath, other: PurePosixPath) -> int:
    same = [a == b for a, b in zip(one.parts[::-1], other.parts[::-1], strict=False)]
    return [*same, False].index(False)


def _nodes(source: bytes) -> list[ast.AST]:
    """Returns the nodes of a Python file, or none if this Python cannot parse it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return []
