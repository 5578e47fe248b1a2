"""Builds a revision in the cheapest way that its project allows.

There are two shortcuts. If only files that a build copies have changed, they are laid over another
revision's build. Otherwise the revision is compiled with the project's quick flags.
"""

import glob
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter, ValidationError

from stackbisect.builds.builders import Build, CachedBuilder, OnPercent
from stackbisect.builds.entries import OUTPUT, read_record, write_record
from stackbisect.config.project import Fixup, Project
from stackbisect.model.observation import Verdict
from stackbisect.sources.checkout import is_pointer
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import Source
from stackbisect.storage.cache.entries import damage_to, fill_once, is_complete
from stackbisect.storage.cache.files import cache_directory, content_key, write_atomically

QUICK = "quick flags"
LAID_OVER = "laid over another build"
_PLAIN_FILE = "100644"
_CHUNK = 1 << 24


@dataclass(frozen=True)
class FileChange:
    """A file that differs between two commits. Its mode and blob are zeros where it is absent."""

    path: str
    old_mode: str
    new_mode: str
    old_blob: str
    new_blob: str

    @property
    def is_added(self) -> bool:
        return not int(self.old_mode)

    @property
    def is_deleted(self) -> bool:
        return not int(self.new_mode)


@dataclass(frozen=True)
class Inputs:
    """Knows which of a repository's files are inputs of its build.

    All are, except those that match the globs `copied` or `unused`. Those that match `feeding` are
    inputs in any case.
    """

    mirror: Repository
    copied: tuple[str, ...]
    unused: tuple[str, ...]
    feeding: tuple[str, ...]

    @staticmethod
    def of(project: Project, mirror: Repository, fixups: Iterable[Fixup]) -> "Inputs | None":
        if not (project.build and (project.build.copied or project.build.unused)):
            return None
        feeding = {glob for fixup in fixups for glob in fixup.files}
        if project.version:  # Builds read it, and may compile it in.
            feeding.add(project.version.file)
        return Inputs(mirror, project.build.copied, project.build.unused, tuple(sorted(feeding)))

    def key(self, commit: str) -> str:
        """Returns a key that is equal for revisions with the same input files and submodules."""
        nothing = self.mirror.git("hash-object", "-t", "tree", os.devnull)
        kinds = filter(None, [self._input_pathspecs(), _globs(self.feeding)])
        return content_key([self._diff(nothing, commit, pathspecs) for pathspecs in kinds])

    def changes_to_copy(
        self, base: str, commit: str, fixes: Sequence[str]
    ) -> list[FileChange] | None:
        """Returns the copied files that differ between two revisions with the same key.

        Returns None if the build may read a changed file after all, since an input or the diff of
        one of the carried `fixes` names it.
        """
        changed = [change.path for change in self._changes(base, commit, [])]
        if any(path in diff for path in changed for diff in fixes) or self._is_any_mentioned(
            commit, changed
        ):
            return None
        return self._changes(base, commit, _globs(self.copied)) if self.copied else []

    def _is_any_mentioned(self, commit: str, paths: Sequence[str]) -> bool:
        """Returns whether an input file of the commit may name any of `paths`."""
        if not paths:
            return False
        patterns = [part for path in paths for part in ("-e", path)]
        search = ("grep", "--quiet", "-I", "-F", *patterns, commit, "--", *self._input_pathspecs())
        return self.mirror.stderr_if_failed(*search) != ""  # Only "no match" fails silently.

    def _changes(self, old: str, new: str, pathspecs: Sequence[str]) -> list[FileChange]:
        fields = self._diff(old, new, pathspecs).split("\0")[:-1]
        return [
            FileChange(path, *about.removeprefix(":").split()[:4])
            for about, path in zip(fields[::2], fields[1::2], strict=True)
        ]

    def _diff(self, old: str, new: str, pathspecs: Sequence[str]) -> str:
        shape = ("-r", "-z", "--no-renames", "--ignore-submodules=none")
        return self.mirror.git("diff-tree", *shape, old, new, "--", *pathspecs)

    def _input_pathspecs(self) -> list[str]:
        return [f":(glob,exclude){glob}" for glob in (*self.copied, *self.unused)]


def _globs(globs: Sequence[str]) -> list[str]:
    return [f":(glob){glob}" for glob in globs]


def fits(changes: Sequence[FileChange], base: Path, mirror: Repository) -> bool:
    """Returns whether the build at `base` shows that each of these files is installed as it is."""
    return all(_fits(change, base, mirror) for change in changes)


def lay_over(changes: Sequence[FileChange], base: Path, output: Path, mirror: Repository) -> None:
    """Copies the build at `base` to `output`, and applies the changes to the copy."""
    shutil.copytree(base, output, symlinks=True)
    for change in changes:
        file = output / change.path
        # Python trusts its bytecode for a source of the same size and second.
        for bytecode in file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc"):
            bytecode.unlink()
        if change.is_deleted:
            file.unlink()
        else:
            file.write_bytes(mirror.exchange("cat-file", "blob", change.new_blob))


def is_stamped(output: Path, commit: str, mirror: Repository) -> bool:
    """Returns whether a build holds its own path, commit or tag, which would be stale in a copy."""
    tags = mirror.git("tag", "--no-column", "--points-at", commit).split()
    stamps = [os.fsencode(stamp) for stamp in (str(output), commit[:7], *tags)]
    made = (file for file in output.rglob("*") if file.suffix != ".pyc")
    return any(stamp in chunk for file in made for chunk in _chunks(file) for stamp in stamps)


def _fits(change: FileChange, base: Path, mirror: Repository) -> bool:
    path, file = PurePosixPath(change.path), base / change.path
    if file.resolve() != base.resolve() / path:  # Writing would follow a link.
        return False
    if not (change.is_added or change.is_deleted):
        same_kind = change.old_mode == change.new_mode and change.old_mode.startswith("100")
        return same_kind and _is_as_committed(file, change, mirror)
    if path.name == "__init__.py":  # It decides whether its neighbours are installed.
        return False
    if change.is_deleted:
        return _is_as_committed(file, change, mirror)
    has_neighbours = any(file.parent.glob(f"*{glob.escape(path.suffix)}"))
    if change.new_mode != _PLAIN_FILE or not has_neighbours or file.exists():
        return False
    return not is_pointer(mirror.exchange("cat-file", "blob", change.new_blob))


def _is_as_committed(file: Path, change: FileChange, mirror: Repository) -> bool:
    return mirror.ask("hash-object", "--no-filters", "--", str(file)) == change.old_blob


def _chunks(file: Path) -> Iterator[bytes]:
    """Yields a file's contents in chunks that overlap, so that no stamp is cut in two."""
    if file.is_symlink():
        yield os.fsencode(file.readlink())
    elif file.is_file():
        with file.open("rb") as stream:
            tail = b""
            while chunk := stream.read(_CHUNK):
                yield tail + chunk
                tail = chunk[-4096:]


@dataclass(frozen=True)
class _Base:
    """A compiled build that others may be laid over. `entry` is its name in the cache."""

    commit: str
    entry: str
    cpu_features: tuple[str, ...]


_BASE = TypeAdapter(_Base)


class ShortcutBuilder:
    """Uses a plain build if there is one, else a copy of another, else quick flags."""

    def __init__(
        self, plain: CachedBuilder, quick: CachedBuilder | None, inputs: Inputs | None
    ) -> None:
        self.plain, self._quick, self._inputs = plain, quick, inputs
        self.machine_has_failed = False  # In a quick build, which a plain one then replaced.

    @property
    def source(self) -> Source:
        return self.plain.source

    @property
    def has_quick_flags(self) -> bool:
        return self._quick is not None

    def niced(self) -> "ShortcutBuilder":
        """Returns a builder of the same builds, which compiles at the lowest priority."""
        quick = self._quick and self._quick.niced()
        return ShortcutBuilder(self.plain.niced(), quick, self._inputs)

    def is_built(self, commit: str) -> bool:
        return any(builder and builder.is_built(commit) for builder in (self.plain, self._quick))

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        if self.plain.is_cached_or_stored(commit):
            build = self.plain.build(commit, log, on_percent)
        elif laid := self._lay_over(commit):
            return laid
        else:
            build = self._compile(commit, log, on_percent)
        self._record_as_base(commit, build)
        return build

    def _compile(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        """Compiles with quick flags, and again with the project's own if that fails.

        Only the project's own flags can show that a revision does not build. A niced build
        leaves that to the one that is made in its place, which decides for the rest of the run.
        """
        if (builder := self._quick) is None:
            return self.plain.build(commit, log, on_percent)
        quick = builder.build(commit, log, on_percent)
        if not quick.failure:
            return replace(quick, shortcut=QUICK)
        if builder.compiler.niced:
            return quick
        self.machine_has_failed |= quick.failure.verdict is Verdict.INFRA
        plain = self.plain.build(commit, log, on_percent)
        if not plain.failure and quick.failure.verdict is not Verdict.INFRA:
            self._quick = None
            note = "it does not build with quick flags, so the rest of this run does without them"
            plain = replace(plain, notes=(*plain.notes, note))
        return replace(plain, seconds=quick.seconds + plain.seconds)

    def _lay_over(self, commit: str) -> Build | None:
        started, builders = time.monotonic(), filter(None, [self.plain, self._quick])
        for builder in builders:
            if (base := self._base_for(commit, builder)) and (
                entry := self._overlaid_entry(base, commit)
            ):
                record = read_record(entry)
                return Build(
                    entry / OUTPUT,
                    compiled=False,
                    seconds=time.monotonic() - started,
                    fixups=record.fixups,
                    commands=record.commands,
                    cpu_features=base.cpu_features,
                    libraries=record.libraries,
                    shortcut=LAID_OVER,
                )
        return None

    def _overlaid_entry(self, base: _Base, commit: str) -> Path | None:
        """Returns the cache entry with the revision's files laid over `base`, or None if unsafe."""
        assert self._inputs
        builds, mirror = cache_directory("builds"), self.source.mirror
        below = builds / base.entry
        if not is_complete(below) or damage_to(below) or not mirror.find_commit(base.commit):
            return None
        changes = self._inputs.changes_to_copy(base.commit, commit, self.plain.lacking(commit))
        if changes is None or not fits(changes, below / OUTPUT, mirror):
            return None
        if not changes:
            return below

        def fill(entry: Path) -> None:
            lay_over(changes, below / OUTPUT, entry / OUTPUT, mirror)
            write_record(entry, read_record(below))

        laid = [(change.path, change.new_blob) for change in changes]
        return fill_once(builds / content_key(base.entry, laid), fill)

    def _record_as_base(self, commit: str, build: Build) -> None:
        builder = self._quick if build.shortcut else self.plain
        if build.failure or not (builder and (base_file := self._base_file(commit, builder))):
            return
        if not is_stamped(build.directory, commit, self.source.mirror):
            base = _Base(commit, build.directory.parent.name, build.cpu_features)
            write_atomically(base_file, _BASE.dump_json(base).decode())

    def _base_for(self, commit: str, builder: CachedBuilder) -> _Base | None:
        try:
            base_file = self._base_file(commit, builder)
            return _BASE.validate_json(base_file.read_bytes()) if base_file else None
        except (FileNotFoundError, ValidationError):
            return None

    def _base_file(self, commit: str, builder: CachedBuilder) -> Path | None:
        """Returns the file that names the base build of all revisions with this one's inputs."""
        if self._inputs is None:
            return None
        made_by = (builder.compiler.environment.contents.key, builder.compiler.recipe.identity)
        fed = (self._inputs.key(commit), builder.lacking(commit))
        return cache_directory("bases") / content_key(*fed, *made_by, builder.host.cpu_features)
