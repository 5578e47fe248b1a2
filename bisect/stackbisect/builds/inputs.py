"""Which of a revision's files feed its build, and which are only copied or not read at all."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stackbisect.cache import content_key
from stackbisect.config.project import Fixup, Project
from stackbisect.sources.repository import Repository


@dataclass(frozen=True)
class FileChange:
    """Modes and blobs are as git gives them, and all zeros where the file is absent."""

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
    """All are globs. `feeding` files count as inputs, whatever the other two say of them."""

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
        """Equal for revisions whose builds are fed the same files and submodules."""
        nothing = self.mirror.git("hash-object", "-t", "tree", os.devnull)
        kinds = filter(None, [self._the_rest(), _globs(self.feeding)])
        return content_key([self._diff(nothing, commit, pathspecs) for pathspecs in kinds])

    def changes_to_copy(
        self, base: str, commit: str, fixes: Sequence[str]
    ) -> list[FileChange] | None:
        """For two revisions with one key. None if the build may read a changed file after all,
        since an input or the diff of one of the carried `fixes` names it."""
        changed = [change.path for change in self._changes(base, commit, [])]
        if any(path in diff for path in changed for diff in fixes) or self._names(commit, changed):
            return None
        return self._changes(base, commit, _globs(self.copied)) if self.copied else []

    def _names(self, commit: str, paths: Sequence[str]) -> bool:
        if not paths:
            return False
        patterns = [part for path in paths for part in ("-e", path)]
        search = ("grep", "--quiet", "-I", "-F", *patterns, commit, "--", *self._the_rest())
        return self.mirror.objection(*search) != ""  # Only "no match" fails without a word.

    def _changes(self, old: str, new: str, pathspecs: Sequence[str]) -> list[FileChange]:
        fields = self._diff(old, new, pathspecs).split("\0")[:-1]
        return [
            FileChange(path, *about.removeprefix(":").split()[:4])
            for about, path in zip(fields[::2], fields[1::2], strict=True)
        ]

    def _diff(self, old: str, new: str, pathspecs: Sequence[str]) -> str:
        shape = ("-r", "-z", "--no-renames", "--ignore-submodules=none")
        return self.mirror.git("diff-tree", *shape, old, new, "--", *pathspecs)

    def _the_rest(self) -> list[str]:
        return [f":(glob,exclude){glob}" for glob in (*self.copied, *self.unused)]


def _globs(globs: Sequence[str]) -> list[str]:
    return [f":(glob){glob}" for glob in globs]
