"""Tells what a revision holds: a shipped project's source, or a Python package of some kind."""

import re
import tomllib
from dataclasses import dataclass
from functools import cached_property

from stackbisect.sources.repository import Repository
from stackbisect.system.resources import shipped

_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
# Many projects have a pyproject.toml or a setup.cfg only for their tools' settings.
_DECLARES_A_PACKAGE = re.compile(r"(?m)^\s*\[?(project|build-system|tool\.poetry|metadata)[\].]")
_COMPILES = re.compile(
    r"ext[_-]modules|cffi_modules|rust_extensions|setuptools[_-]rust|mesonpy|maturin"
    r"|scikit[_-]build|skbuild"
)
_MADE_BY_INSTALLING = re.compile(
    r"setuptools[_-]scm|use_scm_version|hatch-vcs|versioningit|pytest11"
)
_VERSION_FILE = re.compile(r"""(?:write_to|version[_-]file)["']?\s*[=:]\s*["']([^"']+\.py)""")
_READS_METADATA = r"(metadata\.version|[^._a-z]version|get_distribution)\((__name__|__package__{})"


def shipped_sources() -> dict[str, list[str]]:
    """Returns, for each shipped project that can be recognised, the paths that its source has."""
    return tomllib.loads(shipped("matrices/starter/forks.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class RevisionContents:
    """The files of one commit, which are read without a checkout."""

    repository: Repository
    commit: str

    @property
    def fork_of(self) -> str | None:
        """The shipped project whose source this is, whatever the repository is called."""
        found = (name for name, paths in shipped_sources().items() if all(map(self._has, paths)))
        return next(found, None)

    @property
    def is_python_package(self) -> bool:
        return bool(_DECLARES_A_PACKAGE.search(self._packaging)) or self._has("setup.py")

    @property
    def declares_dependencies(self) -> bool:
        return bool(re.search(r"install_requires|dependencies|requires.dist", self._packaging))

    @property
    def compiles(self) -> bool:
        """Whether the package has compiled modules."""
        return bool(_COMPILES.search(self._packaging))

    @property
    def generated_version_file(self) -> str | None:
        """The path of the version file that the package's build writes, if it is not committed."""
        found = _VERSION_FILE.search(self._packaging)
        return found[1] if found and not self._has(found[1]) else None

    def needs_installing(self, names: list[str]) -> bool:
        """Returns whether the package, which goes by `names`, uses what only an installer writes:
        a version file, or its own metadata."""
        own = "".join(f"|.{name.replace('_', '[-_.]')}.\\)" for name in names)
        search = ("grep", "-qiE", _READS_METADATA.format(own), self.commit, "--", ":/*__.py")
        is_generated = bool(_MADE_BY_INSTALLING.search(self._packaging))
        return is_generated or self.repository.ask(*search, ":/*version.py") is not None

    @cached_property
    def _packaging(self) -> str:
        texts = (
            self.repository.ask("cat-file", "blob", f"{self.commit}:{it}") for it in _PACKAGING
        )
        return re.sub(r"(?m)^\s*#.*", "", "\n".join(filter(None, texts)))

    def _has(self, path: str) -> bool:
        return bool(self.repository.ask("ls-tree", "--full-tree", self.commit, "--", path))
