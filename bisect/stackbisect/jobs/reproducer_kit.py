"""The part of a reproducer that runs: a script for each side, and one that compares them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from stackbisect.builds.recipe import plan_recipe
from stackbisect.jobs.images_pins import pins_of, public_variables
from stackbisect.jobs.reproducer_case import Case, Side
from stackbisect.jobs.reproducer_environment import Place, write_places
from stackbisect.jobs.reproducer_probe import Built, Launch, outside_files, write_probe
from stackbisect.jobs.reproducer_shell import WORK, variable, word
from stackbisect.jobs.reproducer_sources import Packed, Sources
from stackbisect.jobs.setup import Setup
from stackbisect.observation import Device, Verdict
from stackbisect.runtimes.base import Toolchain
from stackbisect.runtimes.docker.templates import Templates

_JOBS = -987654321  # Stands for the number of compilers, which the reader's machine decides.
_METRIC_RUNS, _MOST_RUNS = 5, 100
_CHANCE_TO_MISS = 0.01
_SUITES_METRIC = re.compile(r"^metric: (\S+)", re.MULTILINE)  # As on_ranks.py prints it.


@dataclass(frozen=True)
class Kit:
    """What the bug report says of it. `withheld` are variables that the reader must set."""

    places: Mapping[str, Place]
    sources: tuple[Packed, ...]
    runs: int
    withheld: tuple[str, ...]
    outside: tuple[str, ...]
    redacted: bool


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


def write_kit(setup: Setup, case: Case, folder: Path, log: Path) -> Kit:
    places = write_places(setup, case.sides, folder, log)
    sources, runs = Sources(folder / "sources"), _runs(case)
    scripts, cells = {}, []
    for name, side in case.sides.items():
        steps = _steps(setup, _public(side), places[name], sources)
        checked = replace(side, cell=replace(side.cell, env={**side.cell.env, **setup.suite.env}))
        script = _side_script(setup, case, _public(checked), places[name], steps, folder, runs)
        _write(folder / f"{name}.sh", script)
        scripts[name] = script
        cells.append(checked.cell)
    withheld = sorted({it for cell in cells for it in cell.env.keys() - public_variables(cell)})
    fetched = [it for it in sources.packed if it.repository]
    if fetched:
        _write(folder / "sources/fetch.sh", _render("fetch", sources=fetched))
    main = _render(
        "reproduce",
        case=case,
        places=places,
        fetches=bool(fetched),
        withheld=withheld,
        on_gpus=case.device is Device.GPU,
        unbuilt=case.bad.observation.verdict is Verdict.BUILD_FAILED,
    )
    _write(folder / "reproduce.sh", main)
    outside = tuple(outside_files(case.probe, setup))
    redacted = any(re.search(r"(=|/t/)\*\*\*|\*\*\*@", text) for text in scripts.values())
    return Kit(places, tuple(sources.packed), runs, tuple(withheld), outside, redacted)


def _public(side: Side) -> Side:
    return replace(side, cell=replace(side.cell, env=public_variables(side.cell)))


def _runs(case: Case) -> int:
    """Enough to see a failure that comes only now and then."""
    if case.by_metric:
        return _METRIC_RUNS
    if not 0 < case.failure_rate < 1:
        return 1
    needed = math.ceil(math.log(_CHANCE_TO_MISS) / math.log(1 - case.failure_rate))
    return min(_MOST_RUNS, 2 * needed)  # The rate is itself an estimate, from few runs.


def _steps(setup: Setup, side: Side, place: Place, sources: Sources) -> list[_Step]:
    pins, steps = pins_of(setup, side.cell, side.commit, side.lock), list[_Step]()
    for pin in pins:
        project, varies = pin.project, pin is pins[-1]
        nccl_homes = [step.output for step in steps if step.nccl_library]
        recipe = plan_recipe(project, side.cell, place.contents, *nccl_homes[-1:])
        in_place = varies and (setup.build_command is not None or not project.build)
        output = f"{WORK}/{project.name}/{'source' if in_place else 'output'}"
        variables = {
            name: value.replace(str(_JOBS), variable("jobs"))
            for name, value in recipe.variables(output, _JOBS).items()
        }
        steps.append(
            _Step(
                project.name,
                pin.label,
                sources.add(pin, recipe.fixups, setup.patches if varies else ()),
                (setup.build_command or "") if in_place else recipe.command,
                variables,
                output,
                {name: str(PurePosixPath(output, it)) for name, it in project.run.prepend.items()},
                project.run.nccl_library and f"{output}/{project.run.nccl_library}",
            )
        )
    return steps


def _side_script(
    setup: Setup,
    case: Case,
    side: Side,
    place: Place,
    steps: Sequence[_Step],
    folder: Path,
    runs: int,
) -> str:
    """The probe gets what `Stack.expose` gives it, in the same order."""
    libraries = [side.cell.cuda and place.contents.nccl_library, *(it.nccl_library for it in steps)]
    nccl = next(filter(None, reversed(libraries)), None)
    prepended = [entry for step in steps for entry in step.prepend.items()]
    if nccl:
        directory, _, file = nccl.rpartition("/")
        prepended += [("LD_LIBRARY_PATH", directory), ("LD_PRELOAD", file)]
    reads_output = bool(case.patterns.expect or case.patterns.metric)
    built = Built(side.cell, steps[-1].output, nccl, case.device is Device.GPU, reads_output)
    only_builds = case.bad.observation.verdict is Verdict.BUILD_FAILED
    launch = Launch() if only_builds else write_probe(setup, case.probe, built, folder / "probe")
    return _render(
        "side",
        steps=steps,
        on_host=place.directory is None,
        contents=place.contents,
        caches=place.contents.toolchain is Toolchain.CONDA_FORGE,
        variables=side.cell.env,
        prepended=prepended,
        probe=case.probe,
        argv=launch.argv,
        timeout=math.ceil(launch.timeout or 0),
        runs=runs,
        expect=_expected(case),
        metric=(case.patterns.metric or _SUITES_METRIC) if case.by_metric else None,
    )


def _expected(case: Case) -> re.Pattern[str] | None:
    """Not where --expect matched stackbisect's own words, such as the name of a signal."""
    expect, seen = case.patterns.expect, case.bad.observation
    printed = "\n".join(" ".join(row) for table in seen.evidence for row in table.rows)
    return None if expect and expect.search(seen.summary) and not expect.search(printed) else expect


def _render(name: str, **values: object) -> str:
    return Templates(None).render(f"reproducer/{name}.sh.j2", {**values, "word": word})


def _write(file: Path, script: str) -> None:
    file.write_bytes(script.encode(errors="surrogateescape"))
    file.chmod(0o755)
