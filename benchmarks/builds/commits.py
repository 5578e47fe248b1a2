"""Bisects 128 commits of real Horovod, beside `git bisect run` with `pip install .`.

python -m benchmarks.builds.commits [--faults python source cmake] [--peers pip ccache] [--steps]
"""

import argparse
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.builds.bench import PIP_INSTALL, Bench, print_table
from benchmarks.builds.history import FAULTS, History
from stackbisect import __version__
from stackbisect.journal.directory import open_run
from stackbisect.journal.events.trials import RunStarted
from stackbisect.probes.suite import SuiteCheck, suite_file
from stackbisect.runner.context import RunContext
from stackbisect.runner.spec import RunSpec
from stackbisect.runner.trials import open_runner
from stackbisect.runtimes.conda import CondaRuntime
from stackbisect.sources.source import open_source

PROBE, OTHER_PROBE = "gradient-average", "training/average"
PEERS = {"pip": "`git bisect run` with pip", "ccache": "the same, with ccache"}
_SOURCES_TRIED = 7


def git_bisect(bench: Bench, history: History, peer: str) -> tuple[float, list[float]]:
    """Its seconds in all, and those of each build. pip builds in the tree, and make reuses that."""
    directory = history.path.with_name(f"{history.path.name}-{peer}")
    history.git("clone", "--quiet", ".", str(clone := directory / "horovod"))
    bench.fix_for_peer(clone)  # No commit changes those files, so every checkout keeps the edits.
    site, times = (shlex.quote(str(directory / name)) for name in ("site", "times"))
    # Every commit builds, so a failure stops the bisection: skipping would spoil the figure.
    step = f"""
        date +%s.%N >> {times}; {PIP_INSTALL} {site} . || exit 255; date +%s.%N >> {times}
        cd / && PYTHONPATH={site} python {shlex.quote(str(suite_file()))} --probe {PROBE}"""
    env, started = bench.peer_variables(directory, ccache=peer == "ccache"), time.monotonic()
    for words in (["start", history.last, history.first], ["run", "sh", "-c", step]):
        subprocess.run(["git", "bisect", *words], cwd=clone, env=env, check=True, stdout=sys.stderr)
    seconds = time.monotonic() - started
    assert history.git("-C", str(clone), "rev-parse", "refs/bisect/bad") == history.culprit
    print(f"{peer}: {seconds:.0f} s", file=sys.stderr)
    marks = list(map(float, (directory / "times").read_text().split()))
    return seconds, [end - start for start, end in zip(marks[::2], marks[1::2], strict=True)]


def single_steps(
    bench: Bench, history: History, seed: int
) -> dict[str, list[tuple[float, float, bool]]]:
    """Commits on top of the history, one after another: the seconds to build and to probe each, and
    whether it was compiled."""
    files = random.Random(seed).sample(history.sources, _SOURCES_TRIED)
    changes = [
        *((kind, None) for kind in ("docs", "python") * 3),
        *(("source", it) for it in files),
    ]
    commits = [(kind, history.change(kind, file)) for kind, file in changes]
    source = open_source(bench.project, bench.progress, str(history.path))
    context = RunContext(
        RunSpec(bench.project), source, (CondaRuntime(),), bench.host, bench.progress
    )
    steps: dict[str, list[tuple[float, float, bool]]] = {}
    with (
        open_run(bench.scratch / "steps", RunStarted("steps", (), __version__, bench.host)) as run,
        open_runner(context, bench.cell, run) as runner,
    ):
        runner.shortcuts = runner.stack.shortcuts(runner.builder, quick_flags=True)
        for kind, commit in commits:
            source.resolve(commit)
            started = time.monotonic()
            build = runner.build(commit)
            built = time.monotonic()
            assert runner.trial(commit, SuiteCheck(PROBE)).observation.verdict == "wrong"
            steps.setdefault(kind, []).append(
                (built - started, time.monotonic() - built, build.compiled)
            )
    return steps


def compare(bench: Bench, history: History, peers: list[str]) -> list[float]:
    """Returns stackbisect's seconds, then those of each peer."""
    theirs = [git_bisect(bench, history, peer) for peer in peers]
    bench.empty_build_caches()
    run = bench.bisect(f"{history.path.name}-run", *history.arguments, f"--probe={PROBE}")
    assert run.blamed == [history.culprit]
    print(f"\nculprit in {history.path.name}: {run.seconds:.0f} s, {run.cpu_seconds:.0f} s of CPU")
    for peer, (_, builds) in zip(peers, theirs, strict=True):
        print(f"builds of {peer}:", ", ".join(f"{it:.0f}" for it in builds))
    run.profile()
    return [run.seconds, *(seconds for seconds, _ in theirs)]


def measure_steps(bench: Bench, history: History, seed: int) -> None:
    """Prints what a second bisection and single steps take, once the caches are warm."""
    second = bench.bisect("second", *history.arguments, f"--probe={OTHER_PROBE}")
    assert second.blamed == [history.culprit]
    print(f"\nsecond bisection: {second.seconds:.0f} s, {len(second.compiled)} revisions compiled")
    steps = single_steps(bench, history, seed)
    light, heavy = steps["docs"] + steps["python"], sorted(it[0] for it in steps["source"])
    print(f"Python or docs: compiled in {sum(it[2] for it in light)} of {len(light)} steps;")
    print(
        f"at most {max(it[0] for it in light):.1f} s, "
        f"{max(it[0] + it[1] for it in light):.1f} s with the probe"
    )
    print(f"one C++ file: median {statistics.median(heavy):.1f} s, most {heavy[-1]:.1f} s")


def print_times(times: dict[str, list[float]], peers: list[str]) -> None:
    """Prints each search's seconds and its ratio to each peer's, and the median of each column."""
    rows = {
        fault: [ours, *(it for other in theirs for it in (other, ours / other))]
        for fault, (ours, *theirs) in times.items()
    }
    rows["median"] = [statistics.median(column) for column in zip(*rows.values(), strict=True)]
    forms = ["{:.0f} s", *["{:.0f} s", "{:.2f}"] * len(peers)]
    print_table(
        ["culprit in", "stackbisect", *(it for peer in peers for it in (PEERS[peer], "ratio"))],
        [(name, *map(str.format, forms, row)) for name, row in rows.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["pip"])
    parser.add_argument("--steps", action="store_true", help="time single steps too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench, times = Bench(Path(scratch), cuda=False), {}
        for fault in args.faults:
            seed = list(FAULTS).index(fault)
            history = History(bench.releases, bench.scratch / fault, seed, fault)
            times[fault] = compare(bench, history, args.peers)
        print_times(times, args.peers)
        if args.steps:
            measure_steps(bench, history, seed)


if __name__ == "__main__":
    main()
