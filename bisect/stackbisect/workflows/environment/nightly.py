"""What a search of nightlies adds: it keeps a cell's companions in step, tells a nightly from its
companions, and reads the commits that two neighbours were built from.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stackbisect.journal.events.environment import CommitsRecorded, CompanionsTried, Crossed
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.runtimes.base import Environment, Task
from stackbisect.runtimes.packages.differences import (
    Difference,
    EnvironmentSpec,
    Kind,
    differences,
)
from stackbisect.runtimes.packages.indexes import indexes_of_nightlies
from stackbisect.runtimes.packages.installers import PipLimits
from stackbisect.runtimes.packages.lock import Lock, package_name
from stackbisect.runtimes.packages.nightlies import commit_of
from stackbisect.runtimes.packages.resolve import (
    pip_target,
    requirements,
    solve_pins,
    usable_glibc,
    with_all_they_need,
)
from stackbisect.search.model import Conclusion, Find, Outcome
from stackbisect.search.shrink.minimal import Answer, BudgetSpentError
from stackbisect.sources.forge import forge_of
from stackbisect.sources.package.history import repository_urls
from stackbisect.sources.package.recorded import commit_in, originals
from stackbisect.sources.repository import CommitInfo
from stackbisect.storage.cache.files import work_directory
from stackbisect.workflows.bisect.ends import Ends
from stackbisect.workflows.environment.axis_plan import Package
from stackbisect.workflows.environment.axis_search import as_commits
from stackbisect.workflows.environment.experiment import Experiment, Judge, Narrowing
from stackbisect.workflows.environment.result import label_of

# Writes a distribution's metadata and version files, and imports none of it. It runs on 3.7.
_READ_VERSION_FILES = r"""
import glob, json, os, re, sys
def plain(name): return re.sub(r"[-_.]+", "_", name).lower()
def text(*path): return open(os.path.join(*path), encoding="utf-8", errors="replace").read(1 << 22)
for site in sys.path:
    for record in glob.glob(os.path.join(glob.escape(site), "*.dist-info", "RECORD")):
        if plain(record.split(os.sep)[-2].partition("-")[0]) == plain(sys.argv[1]):
            names = r"(?m)^((?:\w+/)?\w*(?:version|build_info|git_info|commit)\w*\.py),"
            files = [text(site, it) for it in re.findall(names, text(record))]
            with open("found.json", "w") as found:
                json.dump([text(os.path.dirname(record), "METADATA"), files], found)
            sys.exit()
"""
_READ_SECONDS = 120
_MOST_PACKAGES = 4


def companions_in_step(pin: str, anchor: Lock, log: Path) -> list[str]:
    """Returns a requirement for each package of a cell that rules out the nightly `pin`, or what
    has moved for it, and that has nightlies of its own."""
    if not (anchor.conda and (indexes := indexes_of_nightlies([pin]))):
        return []
    name, _, version = pin.partition("==")
    name, target = package_name(name), pip_target(anchor.conda, usable_glibc())
    direct = requirements(anchor, (), log)
    needs = {it: with_all_they_need([it], direct) for it in anchor.pins if it != name}
    specs: list[str] = []
    for user in sorted((it for it in needs if name in needs[it]), key=lambda it: len(needs[it])):
        if spec := indexes.in_step(user, version):
            try:
                solve_pins([pin, *specs, anchor.pins[user]], target, PipLimits(), log)
            except UsageError:
                specs.append(spec)
    return specs


class _PinSwapper:
    """Makes the old environment with some of the new one's PyPI packages, whatever they require.

    A companion pins the very nightly that it was built with, so a resolver never parts the two.
    """

    def __init__(self, old: EnvironmentSpec, new: EnvironmentSpec) -> None:
        self.old, self.new = old, new
        self.units = [it for it in differences(old, new) if it.kind is Kind.PYPI]

    def mix(self, chosen: Collection[Difference]) -> EnvironmentSpec:
        assert self.old.lock and self.new.lock
        names = {it.name for it in chosen}
        kept = [pin for name, pin in self.old.lock.pins.items() if name not in names]
        taken = [pin for name, pin in self.new.lock.pins.items() if name in names]
        return replace(self.old, lock=self.old.lock.altered(pip=tuple(sorted([*kept, *taken]))))

    def taken(self, chosen: Collection[Difference]) -> list[Difference]:
        return list(chosen)


def cross_with_companions(
    experiment: Experiment, package: Package, ends: Ends, found: Conclusion, pair: Sequence[str]
) -> CompanionsTried:
    """Tries each of two neighbouring nightlies with the other's companions.

    Such a mixture may break merely because its parts do not fit. So a failure counts only if it is
    the one that is sought, and not if both mixtures have it.
    """
    before, after = map(experiment.runner.spec, pair)
    assert before and after
    companions = tuple(it for it in differences(before, after) if not package.changed_by(it))
    if not companions:
        return CompanionsTried(())
    mixer, find = _PinSwapper(before, after), experiment.method.options.find
    own = [it for it in mixer.units if package.changed_by(it)]
    others = tuple(it for it in mixer.units if it not in own)
    judge = Judge(experiment, ends.probe, found, (pair[0], pair[1]), find)
    narrowing = Narrowing(judge, mixer, pair[0], experiment.runner.variants[pair[0]].commit)

    def suffice(chosen: Sequence[Difference]) -> Answer:
        with suppress(BudgetSpentError):
            if chosen and narrowing.flips(chosen) is not Answer.UNKNOWN:
                return judge.like_new(narrowing.label(chosen), sure=True)
        return Answer.UNKNOWN

    experiment.context.progress.say(f"trying {pair[0]} and {pair[1]} with each other's companions")
    release, rest = suffice(own), suffice(others)
    crossed, to_blame = Crossed.UNDECIDED, others[:0]
    if rest is Answer.YES and release is not Answer.YES:
        smallest = narrowing.smallest(others)[0]
        order = [pair[0], narrowing.label(smallest)][:: -1 if find is Find.FIX else 1]
        if experiment.contrast(ends.probe, *order).culprits:
            crossed, to_blame = Crossed.COMPANIONS, smallest
    elif release is rest is Answer.NO:
        crossed = Crossed.TOGETHER
    elif (release is Answer.YES and rest is not Answer.YES) or (
        rest is Answer.NO and others == companions
    ):
        crossed = Crossed.RELEASE
    return CompanionsTried(companions, others, to_blame, crossed)


def with_blame_shared(
    conclusion: Conclusion, tried: CompanionsTried
) -> tuple[Conclusion, tuple[CommitInfo, ...]]:
    """Returns the conclusion with the companions that are to blame in place of the nightly, or with
    those that are not cleared beside it. They come as commits too."""
    if tried.crossed not in (Crossed.COMPANIONS, Crossed.UNDECIDED):
        return conclusion, ()
    moves = tried.to_blame or tried.companions
    commits = tuple(as_commits([f"{it.title} {it.old}", label_of(it)])[1] for it in moves)
    labels = tuple(it.commit for it in commits)
    if tried.to_blame:
        culprits = tuple(replace(conclusion.culprits[0], commit=it) for it in labels)
        return replace(conclusion, culprits=culprits, candidates=labels), commits
    candidates = (*conclusion.candidates, *labels)
    return replace(conclusion, outcome=Outcome.RANGE, culprits=(), candidates=candidates), commits


def suspected_packages(package: Package, tried: CompanionsTried) -> list[str]:
    """Returns the packages whose commits may hold the cause."""
    if tried.crossed in (None, Crossed.RELEASE):
        return [package.name]
    moved = [it.name for it in tried.to_blame or tried.tried if it.old and it.new]
    return [*[package.name] * (not tried.to_blame), *moved][:_MOST_PACKAGES]


def recorded_commits(
    experiment: Experiment, name: str, pair: Sequence[str]
) -> CommitsRecorded | None:
    """Returns the commits that a package was built from in two variants, if it records them."""
    commits, urls = [], []
    for label in pair:
        stack = experiment.runner.runner_of(label).stack
        metadata, files = _version_files(stack.environment, name, experiment.run.new_log("commit"))
        version = stack.lock.pins.get(name, "").partition("==")[2]
        if not (commit := commit_in(files) or commit_of(version)):
            return None
        commits.append(commit)
        urls += repository_urls(metadata)
    url, copied = next(iter(urls), None), None
    if url:
        with suppress(StackbisectError), experiment.context.progress.activity(f"asking {url}"):
            copied = originals(url, commits)
    old, new = copied or commits
    link = forge.compare_url(old, new) if url and (forge := forge_of(url)) else None
    return CommitsRecorded(name, old, new, (commits[0], commits[1]), url, link, bool(copied))


def _version_files(environment: Environment, name: str, log: Path) -> tuple[str, list[str]]:
    """Returns an installed package's metadata and its files that may name a commit."""
    with work_directory() as work, suppress(OSError, ValueError):
        argv = [environment.contents.python, "-c", _READ_VERSION_FILES, name]
        environment.run(Task(argv, work, _READ_SECONDS), log)
        metadata, files = json.loads((work / "found.json").read_bytes())
        return metadata, files
    return "", []
