"""Writes the runnable part of a reproducer: its Dockerfiles, a script for each side, and
`reproduce.sh`, which compares them.
"""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from stackbisect.builds.isolation.scope import layout_at
from stackbisect.builds.recipe import plan_recipe
from stackbisect.config.cell import Base, BaseKind
from stackbisect.failures.tally import printed_name
from stackbisect.journal.check import shareable, without_secrets
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Device, Verdict
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.base import Contents, RuntimeOptions, Toolchain
from stackbisect.runtimes.docker.templates import Templates
from stackbisect.runtimes.host import HostRuntime
from stackbisect.runtimes.overlay import assemble, startup
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.rebuilt.runtime import RebuiltRuntime
from stackbisect.search import quantities
from stackbisect.search.model import NOT_FINITE
from stackbisect.storage.cache.files import remove_tree
from stackbisect.system.redaction import redact_file
from stackbisect.system.resources import shipped
from stackbisect.workflows.images.contents import pins_of
from stackbisect.workflows.reproducer.case import Case, Side
from stackbisect.workflows.reproducer.check import Built, Launch, outside_files, write_probe
from stackbisect.workflows.reproducer.quoting import WORK, Withheld, variable, word
from stackbisect.workflows.reproducer.sources import Packed, Sources, packing


@dataclass(frozen=True)
class SideEnvironment:
    """Where a side runs: in the Dockerfile of `directory`, or else on the reader's machine.

    Environments with the same `key` are the same. With `laid` pins, each with pip's flags for it,
    the side runs in an overlay on the reader's Python, which is `python` if they have that.
    `hiding` are flags of assemble.py.
    """

    key: str
    contents: Contents
    directory: str | None = None
    base: str | None = None
    python: str | None = None
    laid: Mapping[str, Sequence[str]] = field(default_factory=dict)
    hiding: tuple[str, ...] = ()


def write_environments(
    context: RunContext, sides: dict[str, Side], folder: Path, log: Path
) -> dict[str, SideEnvironment]:
    """Writes each side's Dockerfile. Sides that install the same things share one."""
    environments = {
        name: _host(context, side, folder, log)
        if side.lock.runtime == HostRuntime.name
        else _image(context, side, folder / f"environment-{name}", log)
        for name, side in sides.items()
    }
    first, second = environments.values()
    if not (first.directory and second.directory and first.key == second.key):
        return environments
    (folder / first.directory).rename(folder / "environment")
    remove_tree(folder / second.directory)
    return dict.fromkeys(environments, replace(first, directory="environment"))


def _host(context: RunContext, side: Side, folder: Path, log: Path) -> SideEnvironment:
    runtime = next((it for it in context.runtimes if it.name == HostRuntime.name), HostRuntime())
    lock = side.lock
    if isinstance(runtime, RebuiltRuntime):
        runtime, lock = runtime.on_base(lock, log)
    environment = runtime.cached(side.cell)
    if environment is None:
        raise UsageError(
            f"This machine no longer matches the cell {side.cell.id}.", "Repeat the run."
        )
    contents = environment.contents
    theirs = replace(
        contents,
        cuda_home=contents.cuda_home and variable("cuda_home"),
        nccl_home=contents.nccl_home and variable("nccl_home"),
    )
    if not isinstance(runtime, OverlayRuntime):
        return SideEnvironment(contents.key, theirs)
    (folder / "overlay").mkdir(exist_ok=True)
    for program in (Path(assemble.__file__), Path(startup.__file__)):
        shutil.copyfile(program, folder / "overlay" / program.name)
    laid, hiding = runtime.to_reproduce(lock), runtime.hiding_flags(lock, log)
    return SideEnvironment(contents.key, theirs, None, None, contents.python, laid, (*hiding,))


def _image(context: RunContext, side: Side, directory: Path, log: Path) -> SideEnvironment:
    # Docker's SDK is slow to import, and a run on the host has no other use for it.
    from stackbisect.runtimes.docker.context import (
        environment_context,
        planned_contents,
        replay_packages,
        write_context,
    )
    from stackbisect.runtimes.docker.inspection import BaseImage
    from stackbisect.runtimes.docker.runtime import DockerRuntime

    at_hand = (it for it in context.runtimes if isinstance(it, DockerRuntime))
    docker = next(at_hand, None) or DockerRuntime(RuntimeOptions())
    if side.lock.base_image:  # Docker's own image, or the same under Apptainer.
        cell = side.cell
        planned = docker.context(cell, log, side.lock)
    else:  # The conda runtime brings compilers and CUDA, whichever base the cell names.
        cell = (
            side.cell if side.cell.base.kind is BaseKind.PLAIN else replace(side.cell, base=Base())
        )
        base = BaseImage(docker.base_name(cell), docker.base_name(cell))
        lock = replay_packages(cell, base, side.lock)
        planned = environment_context(cell, base, lock, docker.templates)
    reference = planned.base.reference
    # The reader may have no access to that base, and NVIDIA deletes old ones.
    steps = planned.steps.replace(
        f"\nFROM {reference}\n", f"\nARG BASE_IMAGE={reference}\nFROM ${{BASE_IMAGE}}\n", 1
    )
    directory.mkdir()
    write_context(replace(planned, steps=steps), docker.templates, directory, log)
    contents = planned_contents(cell, planned)
    return SideEnvironment(planned.name.rpartition("-")[2], contents, directory.name, reference)


_JOBS = -987654321  # Stands for the number of compilers, which the reader's machine decides.
_METRIC_RUNS, _MOST_RUNS = 5, 100
_MOST_TESTS = 20
_LARGEST_TEXT = 10 << 20
_CHANCE_TO_MISS = 0.01
_SUITES_METRIC = re.compile(r"^metric: (\S+)", re.MULTILINE)  # As on_ranks.py prints it.


@dataclass(frozen=True)
class Kit:
    """What was written, for the bug report to describe.

    `withheld` are the variables that the reader must set, with their meanings. `outside` are files
    that the commands need and the folder lacks, and `redacted` the copied files that had
    credentials.
    """

    environments: Mapping[str, SideEnvironment]
    sources: tuple[Packed, ...]
    runs: int
    withheld: Mapping[str, str]
    outside: tuple[str, ...]
    redacted: tuple[str, ...]


@dataclass(frozen=True)
class _Step:
    """One project's build, in `$work/NAME/source`. With no `command`, there is nothing to run."""

    name: str
    label: str
    source: Packed
    command: str
    variables: Mapping[str, str]
    output: str
    prepend: Mapping[str, str]
    nccl_library: str | None


def write_kit(context: RunContext, case: Case, folder: Path, log: Path) -> Kit:
    """Writes the environments, sources, probe and scripts into `folder`."""
    environments = write_environments(context, case.sides, folder, log)
    runs = _runs(case)
    given = {name: {**side.cell.env, **context.spec.suite.env} for name, side in case.sides.items()}
    withheld = Withheld(given)
    with packing(folder / "sources") as sources:
        for name, side in case.sides.items():
            steps = _steps(context, side, environments[name], sources, withheld)
            checked = replace(side, cell=replace(side.cell, env=given[name]))
            script = _side_script(
                context, case, checked, environments[name], steps, folder, runs, withheld
            )
            _write(folder / f"{name}.sh", script)
    if _metric(case):
        (folder / "probe").mkdir(exist_ok=True)
        for program in (quantities.__file__, shipped("dockerfiles/reproducer/read_metric.py")):
            shutil.copyfile(program, folder / "probe" / Path(program).name)
    fetched = [it for it in sources.packed if it.repository]
    if fetched:
        _write(folder / "sources/fetch.sh", _render("fetch", sources=fetched))
    main = _render(
        "reproduce",
        case=case,
        places=environments,
        fetches=bool(fetched),
        withheld=withheld.asked,
        on_gpus=case.device is Device.GPU,
        unbuilt=case.bad.observation.verdict is Verdict.BUILD_FAILED,
    )
    _write(folder / "reproduce.sh", main)
    secret = {
        file.path: it for file in context.spec.own_files.files if (it := shareable(file)) != file
    }
    outside = (*outside_files(case.probe, context), *(it for it in secret if not secret[it]))
    redacted = (*_redact_copies(folder), *(it for it in secret if secret[it]))
    return Kit(environments, tuple(sources.packed), runs, withheld.asked, outside, redacted)


def _redact_copies(folder: Path) -> tuple[str, ...]:
    """Masks the credentials in the text files that were copied in, and returns their names."""
    changed = []
    for file in sorted({*folder.glob("*/**/*")} - {*folder.glob("overlay/*")}):
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= _LARGEST_TEXT:
            text = os.fsdecode(file.read_bytes())
            if "\0" not in text and (clean := redact_file(text)) != text:
                file.write_bytes(os.fsencode(clean))
                changed.append(file.relative_to(folder).as_posix())
    return tuple(changed)


def _runs(case: Case) -> int:
    """Returns how often to run the check, which is enough to see an intermittent failure."""
    if case.by_metric:
        return _METRIC_RUNS
    if not 0 < case.failure_rate < 1:
        return 1
    needed = math.ceil(math.log(_CHANCE_TO_MISS) / math.log(1 - case.failure_rate))
    return min(_MOST_RUNS, 2 * needed)  # The rate is itself an estimate, from few runs.


def _steps(
    context: RunContext,
    side: Side,
    environment: SideEnvironment,
    sources: Sources,
    withheld: Withheld,
) -> list[_Step]:
    pins, steps = pins_of(context, side.cell, side.commit, side.lock), list[_Step]()
    overlays = (without_secrets(context.spec.own_files), *context.spec.overlays[1:])
    changes = context.with_overlays(overlays).spec.changes
    for pin in pins:
        project, varies = pin.project, pin is pins[-1]
        nccl_homes = [step.output for step in steps if step.nccl_library]
        recipe = plan_recipe(project, side.cell, environment.contents, *nccl_homes[-1:])
        in_place = varies and (context.spec.build_command is not None or not project.build)
        output = f"{WORK}/{project.name}/{'source' if in_place else 'output'}"
        variables = {
            name: value.replace(str(_JOBS), variable("jobs"))
            for name, value in recipe.variables(output, _JOBS).items()
        }
        written = {name: it for name, it in recipe.templates.items() if "$" not in it}
        for name, value in {**written, **side.cell.env}.items():
            variables[name] = withheld.value(name, value)
        steps.append(
            _Step(
                project.name,
                pin.label,
                sources.add(pin, recipe.fixups, changes if varies else ()),
                withheld.command(
                    (context.spec.build_command or "") if in_place else recipe.command
                ),
                variables,
                output,
                {name: str(PurePosixPath(output, it)) for name, it in project.run.prepend.items()},
                project.run.nccl_library and f"{output}/{project.run.nccl_library}",
            )
        )
    return steps


def _side_script(
    context: RunContext,
    case: Case,
    side: Side,
    environment: SideEnvironment,
    steps: Sequence[_Step],
    folder: Path,
    runs: int,
    withheld: Withheld,
) -> str:
    """Renders one side's script. The probe gets what `Stack.expose` gives it, in that order."""
    libraries = [
        side.cell.cuda and environment.contents.nccl_library,
        *(it.nccl_library for it in steps),
    ]
    nccl = next(filter(None, reversed(libraries)), None)
    prepended = [entry for step in steps for entry in step.prepend.items()]
    if environment.directory is None and not (
        context.spec.project.build or context.installs.collide
    ):
        # The reader's machine may have the project installed, from a checkout of their own.
        roots = layout_at(context.source.mirror, side.commit).roots
        prepended += [("PYTHONPATH", str(PurePosixPath(steps[-1].output, it))) for it in roots]
    if nccl:
        directory, _, file = nccl.rpartition("/")
        prepended += [("LD_LIBRARY_PATH", directory), ("LD_PRELOAD", file)]
    reads_output = bool(case.patterns.expect or case.patterns.metric)
    built = Built(side.cell, steps[-1].output, nccl, case.device is Device.GPU, reads_output)
    only_builds = case.bad.observation.verdict is Verdict.BUILD_FAILED
    launch = Launch() if only_builds else write_probe(context, case.probe, built, folder / "probe")
    return _render(
        "side",
        steps=steps,
        on_host=environment.directory is None,
        contents=environment.contents,
        overlay=environment if environment.python else None,
        caches=environment.contents.toolchain is Toolchain.CONDA_FORGE,
        variables={name: withheld.value(name, it) for name, it in side.cell.env.items()},
        unset=sorted(
            {it for each in case.sides.values() for it in each.cell.env} - {*side.cell.env}
        ),
        prepended=prepended,
        probe=case.probe,
        argv=[withheld.command(it) for it in launch.argv],
        escaped=withheld.escaped,
        timeout=math.ceil(launch.timeout or 0),
        runs=runs,
        expect=_expected(case),
        broken_tests=_broken_tests(case),
        metric=_metric(case),
        by_metric=case.by_metric,
        unit=case.good.observation.unit,
    )


def _metric(case: Case) -> re.Pattern[str] | None:
    """Returns the pattern that reads each run's metric, if the case is about a metric."""
    is_read = case.by_metric or case.bad.observation.signature == NOT_FINITE
    return (case.patterns.metric or _SUITES_METRIC) if is_read else None


def _broken_tests(case: Case) -> str | None:
    """Returns a pattern for the failure of a test that only the bad side fails.

    It is needed only if the good side fails tests too.
    """
    good, bad = case.good.observation, case.bad.observation
    own = [it for it in bad.findings if not good.has(it)][:_MOST_TESTS]
    if not (good.findings and own):
        return None
    names = map(printed_name, own)
    failed = r"FAIL|ERROR|Failed|not ok"
    return rf"(?m)^(?=.*(?:{failed})).*\b(?:{'|'.join(map(re.escape, names))})\b"


def _expected(case: Case) -> re.Pattern[str] | None:
    """Returns the `--expect` pattern, unless it matched only stackbisect's own words.

    The name of a signal is one such word, which the check itself never prints.
    """
    expect, seen = case.patterns.expect, case.bad.observation
    printed = "\n".join(" ".join(row) for table in seen.evidence for row in table.rows)
    return None if expect and expect.search(seen.summary) and not expect.search(printed) else expect


def _render(name: str, **values: object) -> str:
    return Templates(None).render(f"reproducer/{name}.sh.j2", {**values, "word": word})


def _write(file: Path, script: str) -> None:
    file.write_bytes(script.encode(errors="surrogateescape"))
    file.chmod(0o755)
