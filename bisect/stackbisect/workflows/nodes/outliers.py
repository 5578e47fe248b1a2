"""Ranks the outliers among saved results, with the others as their baseline.

Each result is one measurement, which cannot be repeated, so none is named as a culprit.
"""

from collections.abc import Sequence
from pathlib import Path

from stackbisect.journal.arguments import CommandLine
from stackbisect.journal.directory import new_run_path
from stackbisect.journal.events.nodes import GroupRan, NodeDescribed, NodesConcluded, NodesPlanned
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.runner.recording import recorded
from stackbisect.search.fleet.model import Options
from stackbisect.search.fleet.outliers import rank_outliers
from stackbisect.system.host import detect_host
from stackbisect.workflows.nodes.costs import cost_of
from stackbisect.workflows.nodes.result import FleetResult, journalled_result
from stackbisect.workflows.nodes.view import build_report
from stackbisect.workflows.probe.result import ProbeResult, read_probe_result


def compare_many(
    paths: Sequence[Path], command_line: CommandLine, out: Path | None, progress: Progress
) -> tuple[FleetResult, Path]:
    """Records the ranking as a run, and returns it and the run directory."""
    if len({it.resolve() for it in paths}) < len(paths):
        raise UsageError("One result is named twice.", "Name each once.")
    results = list(map(read_probe_result, paths))
    subjects = [it.subject.rpartition(", on ")[2] for it in results]
    names = subjects if len({*subjects}) == len(paths) else list(map(str, paths))
    launches = list(map(_as_launch, names, results))
    probes = dict.fromkeys(check for it in launches for check in it.checks)
    options = Options()
    path = out or new_run_path(Path("reports"), "compare")
    with recorded("nodes", command_line, path, detect_host(), progress, build_report) as run:
        run.journal.append(NodesPlanned(tuple(names), (*probes,), options.tolerance, saved=True))
        for name, result, launch in zip(names, results, launches, strict=True):
            run.journal.append(NodeDescribed(name, result.stack), synced=False)
            run.journal.append(launch, synced=False)
        ranked = rank_outliers([it.as_launch() for it in launches], options)
        run.journal.append(NodesConcluded(ranked))
    return journalled_result(run.journal), run.path


def _as_launch(name: str, result: ProbeResult) -> GroupRan:
    checks = {it.probe: it.observation for it in result.checks}
    costs = {check: cost_of(check, seen) for check, seen in checks.items()}
    host = result.stack.get("host", {})
    sizes = {it.proof["world size"] for it in checks.values() if "world size" in it.proof}
    gpus = host.get("GPUs", "none")
    kind = f"{host.get('CPU', 'CPUs') if gpus == 'none' else gpus}, {max(sizes, default='?')} ranks"
    known = {check: cost for check, cost in costs.items() if cost is not None}
    return GroupRan(1, (name,), checks, known, {name: kind})
