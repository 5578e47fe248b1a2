"""Runs trials on revisions of a dependency, each in the project that uses it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stackbisect.builds.builders import Build, InPlaceBuilder
from stackbisect.builds.isolation.scope import cache_variables, first_on_pythonpath
from stackbisect.config.compatibility import GpuAccess
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.probes.base import Probe
from stackbisect.runner.trials import Reading, TrialRunner
from stackbisect.runtimes.base import Amending, Task
from stackbisect.runtimes.overlay import startup
from stackbisect.sources.package.trees import Tree
from stackbisect.storage.cache.files import content_key
from stackbisect.system.process import Excerpting
from stackbisect.system.redaction import shortened

_KEPT_CHECKOUTS = 4
_LONGEST_EXCUSE = 400


@dataclass(frozen=True)
class Placing:
    """How a revision of a dependency is put into the project, whose trials `runner` runs.

    `commit_for` gives the project's commit. For a `package`, `tree_for` writes the revision to
    where Python is to import it from, or raises UsageError if it cannot be had.
    """

    runner: TrialRunner
    commit_for: Callable[[str], str]
    tree_for: Callable[[str], Tree] | None = None
    package: str = ""


class DependencyRunner:
    """Hands the trials of a dependency's revisions to the project's runner, one at a time. They are
    journalled in `run`, each under its revision and that revision's `label`."""

    def __init__(self, placing: Placing, run: RunDirectory, label: Callable[[str], str]) -> None:
        self._runner, self._commit_for = placing.runner, placing.commit_for
        self._tree_for, self._run, self._label = placing.tree_for, run, label
        self._package = placing.package
        self._checkouts: list[str] = []

    @property
    def rebuilds(self) -> bool:
        return self._runner.rebuilds

    @property
    def gpus(self) -> GpuAccess:
        return self._runner.gpus

    def build(self, revision: str, tries: int = 1, /) -> Build:
        with self._as_project(revision) as commit:
            return self._runner.build(commit, tries)

    def built(self, revision: str, /) -> Build | None:
        return None if self._tree_for else self._runner.built(self._commit_for(revision))

    def forget(self, revision: str, /) -> None:
        self._runner.forget(self._commit_for(revision))

    def distrust(self, revision: str, /) -> None:
        self._runner.distrust(self._commit_for(revision))

    def trial(
        self,
        revision: str,
        probe: Probe,
        device: Device,
        reading: Reading,
        build_tries: int,
        along: Sequence[Probe],
        excerpting: Excerpting | None,
        /,
    ) -> TrialRan:
        stack = self._runner.stack
        own = stack.environment
        try:
            tree = self._tree_for(revision) if self._tree_for else None
        except UsageError as error:
            return self._untestable(revision, probe, error)
        stack.environment = _ImportingFrom(own, self._package, tree, revision) if tree else own
        try:
            with self._as_project(revision) as commit:
                ran = self._runner.trial(
                    commit, probe, device, reading, build_tries, (), excerpting
                )
        finally:
            stack.environment = own
        if tree and (log := tree.directory / startup.IMPORTED).exists():
            tree.note_imports(log.read_text(errors="replace").split())
            log.unlink()
        self._run.replay.restore_builds(stack.cell.id, commit)
        self._free_old_checkouts(commit)
        return ran

    @contextmanager
    def _as_project(self, revision: str) -> Iterator[str]:
        commit = self._commit_for(revision)
        with self._runner.recording_in(self._run, {commit: (revision, self._label(revision))}):
            yield commit

    def _untestable(self, revision: str, probe: Probe, error: UsageError) -> TrialRan:
        excuse = shortened(" ".join(error.cause.split()).rstrip("."), _LONGEST_EXCUSE)
        seen = Observation(Verdict.NOT_RUN, f"it cannot be installed: {excuse}")
        where = (self._runner.stack.cell.id, revision, self._label(revision), probe.name)
        self._run.journal.append(ran := TrialRan(*where, None, seen, False, 0, None))
        return ran

    def _free_old_checkouts(self, commit: str) -> None:
        """Deletes the oldest checkouts, as a hundred builds in place would fill the disk."""
        builder = self._runner.builder
        self._checkouts = [*(it for it in self._checkouts if it != commit), commit]
        if isinstance(builder, InPlaceBuilder) and len(self._checkouts) > _KEPT_CHECKOUTS:
            self._runner.forget(oldest := self._checkouts.pop(0))
            builder.discard(oldest)


@dataclass(frozen=True)
class _ImportingFrom(Amending):
    """Wraps an environment so that its tasks import a package from the `tree` of a `revision`."""

    package: str
    tree: Tree
    revision: str

    def _amended(self, task: Task) -> Task:
        """Gives the task the tree, and the revision's own compile caches.

        torch's extensions alone stay with the tree, since ninja sees which of their sources change.
        """
        given, home, site = (
            {**self.contents.variables, **task.env},
            self.tree.directory,
            self.tree.site,
        )
        env = cache_variables(home / "caches" / content_key(self.revision), given, [])
        for lock in home.glob("extensions/**/lock"):  # Of a rank that was ended while it compiled.
            lock.unlink()
        env |= {
            "TORCH_EXTENSIONS_DIR": str(home / "extensions"),
            "PYTHONPATH": ":".join(filter(None, [str(site), given.get("PYTHONPATH")])),
            startup.TREE: str(site),
            startup.TREE_OF: self.package,
            # Bytecode beside the modules is how the tree learns what was imported.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": "",
        }
        argv = list(task.argv)
        if argv[-3:-1] == ["sh", "-c"]:
            argv[-1] = first_on_pythonpath(argv[-1], site)
        return replace(task, argv=argv, env={**task.env, **env}, writes=[*task.writes, home])
