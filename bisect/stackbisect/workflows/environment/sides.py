"""Lists what differs between the two sides of a comparison: cells, images or saved results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.config.project import Project
from stackbisect.journal.arguments import CommandLine
from stackbisect.journal.directory import new_run_path
from stackbisect.journal.events.environment import DiagnosisConcluded, SidesListed
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.report.plot import BANDWIDTH, plottable
from stackbisect.runner.recording import recorded
from stackbisect.runner.stack import cell_with_packages, check_lock
from stackbisect.runtimes.base import Runtime, RuntimeOptions
from stackbisect.runtimes.packages.differences import (
    SECTIONS,
    Difference,
    EnvironmentSpec,
    Kind,
    between,
    differences,
    likeliest_first,
)
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.runtimes.packages.mixing import LockMixer
from stackbisect.runtimes.packages.resolve import resolve
from stackbisect.runtimes.table import choose_runtime
from stackbisect.search import quantities
from stackbisect.storage.cache.files import work_directory
from stackbisect.suite.settings import read_size, write_size
from stackbisect.system.host import detect_host
from stackbisect.workflows.environment.experiment import Mixer
from stackbisect.workflows.environment.result import (
    Diagnosis,
    read_diagnosis,
)
from stackbisect.workflows.environment.view import build_diagnosis_report
from stackbisect.workflows.probe.result import read_probe_result

Checks = Mapping[str, Observation]
Row = tuple[str, str, str]
"""A check's name, and what it has on each side."""

_DIFFERENT = 1.1
_DIFFERENT_FOR_SMALLER_MESSAGES = 2  # Their times vary more from run to run.
_ABSENT = Observation(Verdict.NOT_RUN, "")


def differing_verdicts(first: Checks, second: Checks) -> Iterator[Row]:
    """Yields failures first. Two failures with one verdict are told apart by their signatures."""
    pairs = {it: (first.get(it, _ABSENT), second.get(it, _ABSENT)) for it in {**first, **second}}
    for name in sorted(pairs, key=lambda it: not any(x.verdict.is_failure for x in pairs[it])):
        a, b = pairs[name]
        if a.verdict is not b.verdict:
            yield name, a.verdict.value, b.verdict.value
        elif a.verdict.is_failure and a.signature != b.signature:
            yield name, a.signature, b.signature


def differing_timings(first: Checks, second: Checks) -> Iterator[Row]:
    """Yields a row for each back end's bandwidth that differs, or else for the check's metric."""
    for name in filter(second.__contains__, first):
        a, b = first[name], second[name]
        ours, theirs = _curves(a), _curves(b)
        for backend in filter(theirs.__contains__, ours):
            if found := _bandwidths(ours[backend], theirs[backend]):
                yield f"{name} through {backend}", *found
        if not ((ours and theirs) or a.metric is None or b.metric is None):
            same_unit = quantities.convert(b.metric, b.unit, a.unit)
            if same_unit is None or _differ(a.metric, same_unit, _DIFFERENT):
                yield name, quantities.show(a.metric, a.unit), quantities.show(b.metric, b.unit)


def _curves(seen: Observation) -> dict[str, dict[int, float]]:
    """Returns each back end's bus bandwidth, by the size of the message."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for table in seen.evidence:
        for row in table.rows if set(BANDWIDTH) <= set(table.columns) else ():
            cells = dict(zip(table.columns, row, strict=False))
            size, backend, rate = (cells.get(column, "") for column in BANDWIDTH)
            try:
                if (figure := plottable(rate)) is not None:
                    curves[backend][read_size(size)] = figure
            except ValueError:
                continue
    return {backend: curve for backend, curve in curves.items() if curve}


def _bandwidths(a: Mapping[int, float], b: Mapping[int, float]) -> tuple[str, str] | None:
    """Returns the two bandwidths at the largest size where they differ. With no size in common,
    each one's largest is compared.
    """
    sizes = [(it, it) for it in sorted(a.keys() & b.keys(), reverse=True)] or [(max(a), max(b))]
    for number, (ours, theirs) in enumerate(sizes):
        if _differ(a[ours], b[theirs], _DIFFERENT_FOR_SMALLER_MESSAGES if number else _DIFFERENT):
            return _at(a, ours), _at(b, theirs)
    return None


def _at(curve: Mapping[int, float], size: int) -> str:
    return f"{curve[size]:g} GB/s at {write_size(size)}"


def _differ(one: float, other: float, times: float) -> bool:
    return abs(one - other) > (times - 1) * min(abs(one), abs(other))


@dataclass(frozen=True)
class Sides:
    """Two environments that can be run. `mixer` goes from A to B, or back if its first argument is
    true; the second is a log. `keep` stores what they were read from in a run directory.
    """

    listing: SidesListed
    runtime: Runtime
    mixer: Callable[[bool, Path], Mixer]
    keep: Callable[[Path], None] | None = None


def two_cells(
    cells: Sequence[Cell],
    project: Project,
    runtimes: Sequence[Runtime],
    locks: Mapping[str, Lock],
    progress: Progress,
) -> Sides:
    """Resolves two cells. One runtime makes both, so that it is not a difference itself."""
    whole = [cell_with_packages(project, cell) for cell in cells]
    able = [it for it in runtimes if not any(map(it.why_unusable, whole))]
    if not able:
        names = [choose_runtime(tuple(runtimes), cell).runtime.name for cell in whole]
        raise UsageError(
            f"No one runtime can make both cells here: they need {' and '.join(names)}.",
            "`stackbisect doctor` checks this machine.",
        )
    runtime = able[0]
    specs = []
    for cell, with_packages in zip(cells, whole, strict=True):
        check_lock(cell, lock := locks.get(cell.id))
        with work_directory() as work, progress.activity(f"resolving the packages of {cell.id}"):
            specs.append(
                EnvironmentSpec(cell, lock or runtime.plan(with_packages, work / "log", resolve))
            )
    a, b = specs
    listing = _listing(a.cell.id, b.cell.id, differences(a, b))
    return Sides(listing, runtime, lambda back, log: LockMixer(*((b, a) if back else (a, b)), log))


def two_images(names: Sequence[str], options: RuntimeOptions, progress: Progress) -> Sides:
    # The SDK is slow to import.
    from stackbisect.runtimes.docker.comparison import ImageMixer, image_differences, survey
    from stackbisect.runtimes.docker.runtime import DockerRuntime

    runtime = DockerRuntime(RuntimeOptions(templates=options.templates))
    with work_directory() as work:
        a, b = (survey(runtime, name, progress, work / "log") for name in names)
    listing = _listing(a.name, b.name, image_differences(a, b))
    return Sides(listing, runtime, lambda back, _: ImageMixer(*((b, a) if back else (a, b))))


def two_results(paths: Sequence[Path]) -> SidesListed:
    a, b = map(read_probe_result, paths)
    found = [
        difference
        for section in dict.fromkeys([*a.stack, *b.stack])
        for difference in between(
            SECTIONS.get(section, Kind.SETTING), a.stack.get(section, {}), b.stack.get(section, {})
        )
    ]
    first, second = (
        {
            f"{it.probe} ({it.device})" if it.device else it.probe: it.observation
            for it in result.checks
        }
        for result in (a, b)
    )
    verdicts = tuple(differing_verdicts(first, second))
    seen = (side[name] for name, *_ in verdicts for side in (first, second) if name in side)
    clues = " ".join(it.summary for it in seen if it.verdict.is_failure)
    suspects, timings = (
        tuple(likeliest_first(found, clues)),
        tuple(differing_timings(first, second)),
    )
    return SidesListed(str(paths[0]), str(paths[1]), suspects, (), verdicts, timings)


def record_listing(
    listing: SidesListed, command_line: CommandLine, out: Path | None, progress: Progress
) -> Diagnosis:
    """Writes the run directory of a comparison that runs nothing."""
    headline, reason = _in_short(listing)
    path = out or new_run_path(Path("reports"), "compare")
    with recorded(
        "compare", command_line, path, detect_host(), progress, build_diagnosis_report
    ) as run:
        run.journal.append(listing)
        run.journal.append(DiagnosisConcluded(None, headline, reason))
    return read_diagnosis(run)


def _in_short(listing: SidesListed) -> tuple[str, str]:
    """Returns the listing's headline, and the sentence under it."""
    clauses = []
    for noun, rows in (("verdict", listing.verdicts), ("timing", listing.timings)):
        if rows:
            name, old, new = rows[0]
            which = "differ, such as" if rows[1:] else "differs:"
            clauses.append(f"{count(len(rows), noun)} {which} {name}, {old} against {new}")
    reason = "The stacks are alike in all that is recorded of them."
    if listing.suspects:
        likeliest = listing.suspects[0].difference
        clauses.append(
            f"{count(len(listing.suspects), 'difference')}; the likeliest is {likeliest}"
        )
        reason = "The stacks' differences were listed, not tested, so their order is a guess."
    return "; ".join(clauses) or "Nothing differs", " ".join([reason, *listing.notes])


def _listing(old: str, new: str, found: Iterable[Difference]) -> SidesListed:
    return SidesListed(old, new, tuple(likeliest_first(found)))
