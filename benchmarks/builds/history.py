"""A seeded history of 128 commits over Horovod 0.28.1, one of which sums and does not average."""

import random
import shutil
import subprocess
from pathlib import Path

from stackbisect.sources.repository import GIT_VARIABLES
from stackbisect.sources.source import Source

KINDS = {"docs": 25, "python": 58, "source": 32, "header": 8, "cmake": 5}
# Those that a CPU build with Gloo compiles.
_SOURCES = (
    "horovod/common/[!n]*.cc",
    "horovod/common/gloo/*.cc",
    "horovod/common/ops/[co][op][le]*.cc",
    "horovod/common/ops/gloo*.cc",
    "horovod/common/optim/*.cc",
    "horovod/common/utils/*.cc",
    "horovod/torch/*.cc",
)
_HEADER, _GUARD = "horovod/common/common.h", "#define HOROVOD_COMMON_H\n"
_OPERATIONS = "horovod/common/ops/gloo_operations.cc"
_DIVISION = "postscale_factor /= process_set.controller->GetSize();"
_SWITCHED_DIVISION = f"\n#ifndef SCALED_BY_CALLER\n{_DIVISION}\n#endif\n"
_PROJECT = "project(horovod CXX)\n"
FAULTS = {
    "python": ("horovod/torch/optimizer.py", "op=Average,", "op=Sum,"),
    "source": (_OPERATIONS, _DIVISION, ""),
    "cmake": ("CMakeLists.txt", _PROJECT, f"{_PROJECT}add_definitions(-DSCALED_BY_CALLER)\n"),
}


class History:
    """Every change is to code, so that no compiler cache can see through it."""

    def __init__(self, releases: Source, path: Path, seed: int, fault: str) -> None:
        self.path, self._random, self._number = path, random.Random(seed), 0
        releases.check_out(releases.resolve("v0.28.1"), path)
        shutil.rmtree(path / ".git")
        shutil.rmtree(path / "horovod.egg-info")  # A build rewrites it, and git has none.
        self._replace(_OPERATIONS, _DIVISION, _SWITCHED_DIVISION)  # For CMake to switch off.
        self.git("init", "--quiet")
        self.first = self._commit("Horovod 0.28.1")
        kinds = [kind for kind, number in KINDS.items() for _ in range(number)]
        self._random.shuffle(kinds)
        guilty = self._random.choice([at for at, kind in enumerate(kinds) if kind == fault])
        for at, kind in enumerate(kinds):
            if at == guilty:
                self._replace(*FAULTS[kind])
                self.culprit = self._commit(kind)
            else:
                self.change(kind)
        self.last = self.git("rev-parse", "HEAD")

    @property
    def arguments(self) -> list[str]:
        """What tells `stackbisect bisect` to search this history."""
        return [self.first, self.last, f"--repo={self.path}"]

    @property
    def sources(self) -> list[Path]:
        return sorted(file for pattern in _SOURCES for file in self.path.glob(pattern))

    def change(self, kind: str, file: Path | None = None) -> str:
        self._number += 1
        name, choose = f"change_{self._number}", self._random.choice
        function = f"int {name}() {{ return {self._number}; }}\n"
        match kind:
            case "docs":
                (self.path / "docs").mkdir(exist_ok=True)
                _append(self.path / f"docs/page_{choose(range(8))}.rst", name)
            case "python":
                modules = sorted(self.path.glob("horovod/*/**/*.py"))
                _append(choose(modules), f"def {name}():\n    return {self._number}")
            case "source":
                _append(file or choose(self.sources), function)
            case "header":
                self._replace(_HEADER, _GUARD, f"{_GUARD}inline {function}")
            case "cmake":
                flag = f"target_compile_definitions(pytorch PRIVATE {name.upper()}=1)"
                _append(self.path / "CMakeLists.txt", flag)
        return self._commit(kind)

    def git(self, *arguments: str) -> str:
        argv = ["git", "-c", "commit.gpgsign=false", *arguments]
        env = {**GIT_VARIABLES, "PATH": str(Path(shutil.which("git") or "").parent)}
        return subprocess.check_output(argv, cwd=self.path, env=env, text=True).strip()

    def _replace(self, name: str, old: str, new: str) -> None:
        text = (self.path / name).read_text()
        assert old in text, name
        (self.path / name).write_text(text.replace(old, new))

    def _commit(self, message: str) -> str:
        self.git("add", "--all", "--force")
        self.git("commit", "--quiet", "-m", message)
        return self.git("rev-parse", "HEAD")


def _append(file: Path, text: str) -> None:
    file.write_text(f"{file.read_text() if file.exists() else ''}\n{text}\n")
