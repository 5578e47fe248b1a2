"""Runs a recipe's command in a checkout with the shared compiler cache, and judges a failure."""

import os
import re
import shlex
import shutil
import signal
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stackbisect.builds.commands import may_be_a_command
from stackbisect.builds.isolation.scope import RevisionScope
from stackbisect.builds.progress import BuildProgress
from stackbisect.builds.recipe import Recipe
from stackbisect.failures.exit_status import UNTESTABLE, describe_failure
from stackbisect.model.observation import Observation, Verdict
from stackbisect.runtimes.base import Environment, Task, Toolchain
from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.storage.cache.usage import ccache_limit
from stackbisect.system.disks import raise_if_full
from stackbisect.system.process import Completed
from stackbisect.system.resources import shipped

_MACHINE_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|Cannot allocate memory|virtual memory exhausted"
    r"|out of memory allocating|Input/output error"
)
# SIGKILL, which the kernel sends when memory runs out, as each caller words it.
_KILLED = re.compile(
    r"Killed signal terminated program|internal compiler error: Killed"  # gcc, new and old
    r"|(?:terminated with|died due to) signal 9\b"  # collect2, nvcc
    r"|unable to execute command: Killed"  # clang
    r"|\*\*\* \[.*\] (?:Killed|Error 137)$"  # make
    r"|^FAILED: \[code=137\]|Subprocess killed$"  # ninja, CMake
    r"|^(?:.*: line \d+: +\d+ )?Killed(?:$|  )"  # dash, bash
    r"|failed with exit (?:code|status) -9\b|died with <Signals\.SIGKILL"  # Python
    r"|^The kernel killed a process for lack of memory",  # The docker runtime
    re.MULTILINE,
)
_KILLED_STATUSES = (-signal.SIGKILL, 128 + signal.SIGKILL)
_MOST_COMMAND_CHARACTERS = 50_000_000  # A build's commands are held in memory.
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
# A command has a session of its own, and Linux may share the CPUs among sessions first.
_NICE = ("sh", "-c", '{ echo 19 >/proc/self/autogroup; } 2>/dev/null; exec nice -n 19 "$@"', "sh")
_WRAPPERS = {"make": "make", "c++": "compiler", "nvcc": "compiler", "nvcc-ccache": "nvcc-ccache"}


@dataclass(frozen=True)
class Compiler:
    """Runs a recipe in an environment, with `jobs` parallel jobs, at low priority if `niced`.

    Each build that is killed, as for lack of memory, halves the jobs of those after it.
    """

    recipe: Recipe
    environment: Environment
    jobs: int
    reads: tuple[Path, ...] = ()
    niced: bool = False
    _killed: list[Path] = field(default_factory=list, init=False, compare=False)
    _objects_made: list[int] = field(default_factory=list, init=False, compare=False)

    def compile(
        self,
        checkout: Path,
        output: Path,
        log: Path,
        on_percent: Callable[[int], None],
        on_command: Callable[[str], None] = lambda _: None,
        scope: RevisionScope | None = None,
        tracer: Sequence[str] = (),
    ) -> Completed:
        """Runs the recipe's command in `checkout`, under the command `tracer` if there is one.

        `on_command` is given each printed line that may call a compiler.
        """
        recorded, jobs = 0, max(self.jobs >> len(self._killed), 1)
        progress = BuildProgress(*self._objects_made[-1:])

        def watch(line: str) -> None:
            nonlocal recorded
            if recorded < _MOST_COMMAND_CHARACTERS and may_be_a_command(line):
                recorded += len(line)
                on_command(line)
            if (percent := progress.percent_at(line)) is not None:
                on_percent(percent)

        argv: Sequence[str] = ["sh", "-c", self.recipe.command]
        variables = self._ccache_variables(checkout) | self.recipe.variables(str(output), jobs)
        writes = [output, cache_directory("ccache")]
        if scope:
            scope.stamp()
            variables = self._wrappers(scope.directory / "wrappers", variables) | variables
            variables |= scope.variables(variables, [checkout, output, *self.reads])
            argv, writes = scope.keeping_the_hook(argv), [*writes, scope.directory]
        task = Task(
            [*(_NICE if self.niced else ()), *tracer, *argv],
            cwd=checkout,
            timeout=self.recipe.timeout,
            env=variables,
            reads=[cache_directory("mirrors"), *self.reads],  # A checkout's objects are there.
            writes=writes,
            niced=self.niced,
        )
        completed = self.environment.run(task, log, watch)
        raise_if_full(completed, [checkout, output])
        if _was_killed(completed):
            self._killed.append(log)
        if completed.ok:
            self._objects_made.append(len(progress.objects))
        untraced = completed.command_line.replace(shlex.join([*tracer, "sh"]), "sh", 1)
        return replace(completed, command_line=untraced)

    def _ccache_variables(self, checkout: Path) -> dict[str, str]:
        contents = self.environment.contents
        variables = {
            "CCACHE_DIR": str(cache_directory("ccache")),
            "CCACHE_MAXSIZE": ccache_limit(),
            "CCACHE_BASEDIR": str(checkout),
            "CCACHE_NOHASHDIR": "1",
            # Files are checked out just before the build, which ccache would find suspicious.
            "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime",
            # Beside ccache's files, which every runtime lets a build keep.
            "STACKBISECT_NOTES": str(cache_directory("ccache") / "notes" / self._notes_name()),
        }
        if self.recipe.command and (namesakes := _headers_with_namesakes(checkout)):
            # ccache checks the headers that a source read last time, and so misses a new one that
            # hides one of them. It keys those lists by this variable, which C and C++ ignore.
            variables["OBJCPLUS_INCLUDE_PATH"] = content_key(namesakes)
        if contents.toolchain is Toolchain.CONDA_FORGE:
            # The compilers are wrapper scripts, whose own bytes say nothing of their version.
            variables["CCACHE_COMPILERCHECK"] = f"string:{_toolchain_name(self.environment)}"
            for language in ("C", "CXX"):
                variables[f"CMAKE_{language}_COMPILER_LAUNCHER"] = "ccache"
        return variables

    def _wrappers(self, directory: Path, given: Mapping[str, str]) -> dict[str, str]:
        """Writes the wrappers of make and the compilers, and returns the variables for them."""
        directory.mkdir(exist_ok=True)
        for name, script in _WRAPPERS.items():
            shutil.copyfile(shipped(f"dockerfiles/wrappers/{script}"), directory / name)
            (directory / name).chmod(0o755)
        contents = self.environment.contents
        variables = {
            "STACKBISECT_MAKE": str(directory / "make"),
            "STACKBISECT_CXX": str(directory / "c++"),
            "STACKBISECT_NVCC": str(directory / "nvcc"),
            "STACKBISECT_REAL_CXX": given.get("CXX") or contents.variables.get("CXX") or "g++",
        }
        if contents.toolchain is Toolchain.CONDA_FORGE:
            variables["CMAKE_CUDA_COMPILER_LAUNCHER"] = str(directory / "nvcc-ccache")
        return variables

    def _notes_name(self) -> str:
        return content_key(self.environment.contents.key, self.recipe.variables("OUTPUT", jobs=0))


def judge_build(completed: Completed) -> Observation | None:
    """Returns why a build failed, or None. A fault of the machine is not the revision's."""
    if completed.ok:
        return None
    line = completed.command_line
    if completed.timed_out:
        summary = f"the build took over {completed.seconds:.0f} s; raise --build-timeout"
        return Observation(Verdict.INFRA, summary, command_line=line)
    if trouble := _MACHINE_TROUBLE.search(completed.output):
        summary = f"the machine failed the build: {trouble[0]}"
        return Observation(Verdict.INFRA, summary, command_line=line)
    if _was_killed(completed):
        summary = "the machine failed the build: a process was killed, probably for lack of memory"
        return Observation(Verdict.INFRA, summary, command_line=line)
    if completed.status == UNTESTABLE:
        summary = f"the build exits with {UNTESTABLE}: untestable"
        return Observation(Verdict.NOT_RUN, summary, command_line=line)
    return describe_failure(Verdict.BUILD_FAILED, "the build", completed)


def _was_killed(completed: Completed) -> bool:
    if completed.ok or completed.timed_out:
        return False
    return completed.status in _KILLED_STATUSES or bool(_KILLED.search(completed.output))


def _headers_with_namesakes(checkout: Path) -> list[str]:
    """Returns the headers whose file name is also that of another, so that one may hide another."""
    folders = defaultdict(list)
    for folder, _, names in os.walk(checkout):
        for name in (it for it in names if it.endswith(_HEADERS)):
            folders[name].append(folder.removeprefix(str(checkout)))
    return sorted(f"{it}/{name}" for name, those in folders.items() if those[1:] for it in those)


def _toolchain_name(environment: Environment) -> str:
    contents = environment.contents
    packages = contents.lock.conda.get("toolchain", ())
    return content_key([package.sha256 for package in packages] or contents.key)
