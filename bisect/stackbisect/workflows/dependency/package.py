"""Searches inside a package: its releases, then its commits, or else the files of two releases.

Nothing is built. A trial runs the project's own check, and imports the package from a directory.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.version import Version

from stackbisect.journal.events.bisection import FixChecked
from stackbisect.journal.events.dependency import Through
from stackbisect.model.errors import StackbisectError
from stackbisect.runner.trials import TrialRunner
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.indexes import Indexes, configured_indexes
from stackbisect.search.model import Find, History
from stackbisect.sources.origin import MirrorOrigin
from stackbisect.sources.package import export
from stackbisect.sources.package.files import InstalledRelease, ReleaseFiles
from stackbisect.sources.package.history import find_history
from stackbisect.sources.package.trees import AsInstalled, Tree, Trees, files_of
from stackbisect.sources.repository import read_history
from stackbisect.sources.source import Source
from stackbisect.storage.cache.files import remove_tree
from stackbisect.workflows.bisect.run import Finding
from stackbisect.workflows.dependency.runner import Placing
from stackbisect.workflows.dependency.search import DeadEndError, Lead, Search, opposite
from stackbisect.workflows.environment.release_range import between
from stackbisect.workflows.explain.run import FIX_FILE, explain

_EXPORT_SECONDS = 600
_IMPORTED = "imported"  # The key of a note in stored journals.


@dataclass(frozen=True)
class Side:
    """The project's `commit` in the environment of `runner`, with this `version` of the package."""

    runner: TrialRunner
    commit: str
    version: str

    def placing(self, name: str, tree_for: Callable[[str], Tree]) -> Placing:
        return Placing(self.runner, lambda _: self.commit, tree_for, name)


@dataclass(frozen=True)
class _Pair:
    """The culprit release and the one before it in the search. `end` is the release at the failing
    end of the range, for which the patch is written if it can be."""

    old: InstalledRelease
    new: InstalledRelease
    end: InstalledRelease


class PackageSearch:
    """The searches inside one package, which differs between an `old` side and a `new` one.

    `others` are the other packages that differ. Trials have those of the failing side, unless the
    package's other release does not work with them. `work` is a directory that tasks can write to.
    """

    def __init__(
        self, lead: Lead, name: str, old: Side, new: Side, others: Sequence[str], work: Path
    ) -> None:
        self._lead, self._name, self._others = lead, name, others
        self._old, self._new, self._find = old, new, lead.options.find
        self._sides = [new, old][:: -1 if self._find is Find.FIX else 1][: 2 if others else 1]
        self._files = ReleaseFiles(name, work / "releases")
        self._repository = self._files.repository
        self._trees = Trees(work / "trees", self._repository, self._files.large)

    def among_releases(self) -> bool:
        """Finds the culprit among the releases from one side's to the other's, and goes on inside
        it. Returns whether there is one."""
        for side in self._sides:
            pair = None
            with self._lead.looking_inside(self._name, Through.RELEASES) as search:
                pair = self._search_releases(search, side)
            if pair:
                self._sides = [side]
                self._inside(pair)
                return True
        return False

    def inside_release(self, end: Side) -> None:
        """Searches between the two sides' releases, which are neighbours. `end` is the failing end
        of the range."""
        try:
            pair = _Pair(*map(self._from_environment, (self._old, self._new, end)))
        except Exception:
            with self._lead.looking_inside(self._name, Through.FILES):
                raise
        else:
            self._inside(pair)

    def _search_releases(self, search: Search, side: Side) -> _Pair:
        name, ends = self._name, (self._old.version, self._new.version)
        python = Path(side.runner.stack.environment.contents.python)
        indexes = configured_indexes(python.parent.parent, name).with_nightlies(name, ends)
        if not (known := indexes.releases(name)):
            raise DeadEndError("no package index has it")
        versions = [it.version for it in between(known, name, *ends, either_way=True)]
        labelled = {f"{name} {version}": version for version in versions}
        release = partial(self._from_index, side, indexes)
        placing = side.placing(
            self._name, lambda label: self._write(release(labelled[label]).commit)
        )
        at = list(labelled).index(search.of_releases(labelled, self._find, placing))
        end = versions[0 if self._find is Find.FIX else -1]
        return _Pair(*map(release, (versions[at - 1], versions[at], end)))

    def _inside(self, pair: _Pair) -> None:
        with self._lead.looking_inside(self._name, Through.COMMITS) as search:
            self._search_commits(search, pair)
        if search.has_answer:
            return
        for side, same_versions in self._ways_to_mix():
            with self._lead.looking_inside(self._name, Through.FILES) as search:
                self._search_files(search, pair, side, same_versions)
            if search.has_answer:
                return

    def _search_commits(self, search: Search, pair: _Pair) -> None:
        if pair.new.has_large_files:
            raise DeadEndError("its compiled libraries are too large to build at each commit")
        progress, is_fix = self._lead.context.progress, self._find is Find.FIX
        tagged = find_history(pair.old, pair.new, pair.end, progress)
        self._files.borrow_from(tagged.mirror)
        failing, tag = (pair.old, tagged.old) if is_fix else (pair.new, tagged.new)
        arrange = AsInstalled(self._repository, tag, files_of(self._repository, failing.commit))
        if not arrange.tracked:
            raise DeadEndError(f"{tagged.url} has none of its files")
        old, new, find = tagged.old, tagged.new, self._find
        if Version(pair.old.version) > Version(pair.new.version):
            old, new, find = new, old, opposite(find)
        origin = MirrorOrigin(f"the git repository {tagged.url}", tagged.mirror, tagged.url)
        placing = self._sides[0].placing(
            self._name, lambda commit: self._trees.write(arrange(commit))
        )
        history = read_history(tagged.mirror, old, new)
        search.of_commits(
            Source(origin), history, find, placing, partial(self._explain, tagged.end)
        )

    def _ways_to_mix(self) -> Iterator[tuple[Side, bool]]:
        """Yields each side to try the files in, and whether the lines that state versions are kept
        out of the search."""
        yield self._sides[0], True
        if self._files.has_version_lines:
            yield self._sides[0], False
        yield from ((side, False) for side in self._sides[1:])

    def _search_files(self, search: Search, pair: _Pair, side: Side, same_versions: bool) -> None:
        files, old, new = self._files, pair.old, pair.new
        if same_versions and self._find is Find.FIX:
            new = files.with_versions_of(new, old, self._others)
        elif same_versions:
            old = files.with_versions_of(old, new, self._others)
        parent = files.tag(old)
        child = files.tag(new, parent)
        if files_of(self._repository, parent) == files_of(self._repository, child):
            raise DeadEndError(f"{old.label} and {new.label} differ only in their metadata")
        end = files.tag(pair.end) if pair.end not in (pair.old, pair.new) else None
        source = Source(MirrorOrigin(f"the installed files of {self._name}", self._repository))
        history = History(parent, child, {child: [parent]})
        placing = side.placing(self._name, self._write)
        search.of_commits(source, history, self._find, placing, partial(self._explain, end))

    def _explain(self, end: str | None, finding: Finding) -> None:
        """Finds the guilty lines, and writes the patch for the commit `end` if it fails alike."""
        ends, replay = finding.ends, finding.run.replay
        if (used := replay.recall(_IMPORTED)) is None:  # A trial that is replayed imports nothing.
            replay.note(_IMPORTED, used := tuple(sorted(self._trees.imported)))
        if end and end != ends.failing.commit and finding.conclusion.failure:
            with suppress(StackbisectError):
                (trial,) = finding.trials.run(ends.probe, [end], 1)
                if finding.trials.meaning(trial).signature == finding.conclusion.failure.signature:
                    finding = replace(finding, ends=replace(ends, failing=trial))
        explain(finding, self._lead.budget, set(used))
        patch = finding.run.path / FIX_FILE
        if patch.exists() and self._files.is_about_large_files(patch.read_bytes()):
            patch.unlink()
            finding.run.journal.append(FixChecked("", finding.ends.failing.label, applies=False))

    def _write(self, commit: str) -> Tree:
        return self._trees.write(files_of(self._repository, commit))

    def _from_environment(self, side: Side) -> InstalledRelease:
        """Reads the release as it was tried, so that a source archive is not built again."""

        def read(directory: Path) -> None:
            environment, program = side.runner.stack.environment, Path(export.__file__).read_text()
            argv = [environment.contents.python, "-c", program, self._name, str(directory)]
            log = self._lead.run.new_log("files", self._name, side.version)
            completed = environment.run(Task(argv, directory, _EXPORT_SECONDS), log)
            if not completed.ok:
                raise DeadEndError(f"they could not be read: {completed.last_lines(1)}")

        return self._release(side.version, read)

    def _from_index(self, side: Side, indexes: Indexes, version: str) -> InstalledRelease:
        def read(directory: Path) -> None:
            contents, target = side.runner.stack.environment.contents, directory / "installed"
            is_here = contents.lock.runtime in ("host", "conda") and "python" in contents.versions
            python = contents.python if is_here else sys.executable
            flags = ["--no-deps", "--target", str(target), "--python", python, *indexes.flags]
            if wanted := contents.versions.get("python"):
                flags.append(f"--python-version={wanted}")
            log = self._lead.run.new_log("install", self._name, version)
            installers.drop_damaged_wheels([pin := f"{self._name}==={version}"])
            installers.uv_pip(["install", *flags, "--", pin], log, indexes.variables)
            export.export(self._name, [str(target)], directory)
            remove_tree(target)

        return self._release(version, read)

    def _release(self, version: str, read: Callable[[Path], None]) -> InstalledRelease:
        with self._lead.context.progress.activity(f"reading the files of {self._name} {version}"):
            return self._files.release(version, read)
