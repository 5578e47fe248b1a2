"""What the build benchmarks share: a cell that is ready, cold build caches, and the two sides."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stackbisect.builds.recipe import apply_changes, plan_recipe
from stackbisect.cli.terminal import Terminal
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.runner.stack import cell_with_packages
from stackbisect.runtimes.conda import CondaRuntime
from stackbisect.sources.source import SourceKind, open_source
from stackbisect.storage.cache.files import cache_directory, remove_tree
from stackbisect.system.host import compile_jobs, detect_host

PIP_INSTALL = "python -m pip install --no-build-isolation --no-deps --no-index --upgrade --target"


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    result: dict[str, Any]
    builds: list[dict[str, Any]]
    trials: list[dict[str, Any]]

    @property
    def blamed(self) -> list[str]:
        return [culprit["commit"] for culprit in self.result["culprits"]]

    @property
    def compiled(self) -> set[str]:
        return {build["commit"] for build in self.builds if build["compiled"]}

    def profile(self) -> None:
        parts: dict[str, list[float]] = {}
        for build in self.builds:
            parts.setdefault(build["shortcut"] or "plain builds", []).append(build["seconds"])
        parts["probes"] = [trial["seconds"] for trial in self.trials if trial["ran"]]
        rows = [(name, len(each), f"{sum(each):.0f} s") for name, each in parts.items()]
        rest = self.seconds - sum(map(sum, parts.values()))
        print_table(
            ["stackbisect's time", "times", "in all"], [*rows, ("the rest", "", f"{rest:.0f} s")]
        )


class Bench:
    """It empties build caches, so it has a cache of its own."""

    def __init__(self, scratch: Path, cuda: bool) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["STACKBISECT_CACHE"] = str(home / "stackbisect-benchmarks")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        self.scratch, self.host, self.progress = scratch, detect_host(), Terminal()
        self.project = load_project("horovod")
        self.cell = next(it for it in load_matrix("default").cells if bool(it.cuda) == cuda)
        self.releases = open_source(self.project, self.progress, kind=SourceKind.RELEASES)
        cell = cell_with_packages(self.project, self.cell)
        self._contents = CondaRuntime().prepare(cell, self.progress, scratch / "log").contents
        self.recipe = plan_recipe(self.project, cell, self._contents)
        self.empty_build_caches()
        print(f"{self.host.cores} cores of {self.host.cpu_model}, {self.cell.id}", flush=True)

    def empty_build_caches(self) -> None:
        for kind in ("builds", "bases", "ccache"):
            remove_tree(cache_directory(kind))

    def bisect(self, name: str, *arguments: str) -> Run:
        out, started, cpu = self.scratch / name, time.monotonic(), _busy_seconds()
        where = ["--runtime=conda", f"--cell={self.cell.id}", f"--out={out}"]
        argv = [sys.executable, "-m", "stackbisect", "bisect", *arguments, *where, "--no-explain"]
        subprocess.run(argv, check=True, stdout=sys.stderr)
        seconds, cpu = time.monotonic() - started, _busy_seconds() - cpu
        events = list(map(json.loads, (out / "journal.jsonl").read_text().splitlines()))
        builds, trials = (
            [it for it in events if it["event"] == kind] for kind in ("build-ended", "trial-ran")
        )
        return Run(seconds, cpu, json.loads((out / "result.json").read_text()), builds, trials)

    def fix_for_peer(self, source: Path) -> None:
        """The fix-ups without which it does not build, and none that saves time."""
        needed = ("cpu-only", "parallel-kernels")
        apply_changes(source, [it for it in self.recipe.fixups if it.name in needed])

    def peer_variables(self, directory: Path, ccache: bool) -> dict[str, str]:
        """The cell's compilers and Horovod's settings, with the debug information that its CMake
        files ask for. Those find ccache by themselves."""
        cached = {"CCACHE_DIR": str(directory / "ccache")} if ccache else {"CCACHE_DISABLE": "1"}
        site = str(directory / "site")
        return {
            **self._contents.variables,
            **self.recipe.variables(site, compile_jobs(self.host)),
            **cached,
            "PATH": f"{site}/bin:{self._contents.variables['PATH']}",
            "HOME": str(directory),
            "STACKBISECT_DEBUG_FLAG": "-g",
        }


def _busy_seconds() -> float:
    """The CPU time of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
