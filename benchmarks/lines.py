"""Counts the trials that it takes to find the guilty hunks of generated commits, beside ddmin.

    python benchmarks/lines.py [COMMITS FOR EACH ROW]

Each commit is real, and changes 200 separate lines in 1 to 40 files of uneven size. Nothing hints
at the guilty ones. A trial is a distinct tree; the check is a function of the hunks in it.
"""

import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from stackbisect.search.shrink.cause import Narrowing
from stackbisect.search.shrink.minimal import Answer
from stackbisect.sources.changes import edits_of
from stackbisect.sources.partial import PartialCommits
from stackbisect.sources.repository import Repository
from stackbisect.workflows.explain.diff import WeighedDiff, weigh_edits

_HUNKS = 200
# The guilty hunks, whether all or any of them fail, and pairs of others that build only together.
_ROWS = {
    "one guilty hunk": (1, all, 0),
    "two that fail only together": (2, all, 0),
    "two that each fail": (2, any, 0),
    "one, and 3 pairs that build only together": (1, all, 3),
    "two together, and 1 such pair": (2, all, 1),
}


class Check:
    """Whether a set of hunks fails. It counts the sets that it has seen."""

    def __init__(self, hunks, draw, guilty, combine, pairs):
        chosen = draw.sample(hunks, guilty + 2 * pairs)
        self.guilty, self._combine = frozenset(chosen[:guilty]), combine
        self._pairs = list(zip(chosen[guilty::2], chosen[guilty + 1 :: 2], strict=True))
        self._ends = {frozenset(), frozenset(hunks)}
        self.tried = set()

    def fails(self, applied):
        self.tried |= {frozenset(applied)} - self._ends
        if any((first in applied) != (second in applied) for first, second in self._pairs):
            return Answer.UNKNOWN
        return Answer.YES if self._combine(it in applied for it in self.guilty) else Answer.NO


class Checked(WeighedDiff):
    corrections = 0

    def __init__(self, commits, suspicion, check):
        super().__init__(commits, suspicion)
        self._check = check

    def cures(self, changes, sure=False):
        answer = self._check.fails(self.commits.edits - edits_of(changes))
        return {Answer.YES: Answer.NO, Answer.NO: Answer.YES}.get(answer, answer)

    def causes(self, changes, sure=False):
        return self._check.fails(edits_of(changes))


def ddmin(hunks, check):
    """Zeller and Hildebrandt's: try each part, then each complement, then finer parts."""
    parts = 2
    while len(hunks) > 1:
        cuts = [len(hunks) * number // parts for number in range(parts + 1)]
        spans = [(cuts[number], cuts[number + 1]) for number in range(parts)]
        subsets = [(hunks[start:end], 2) for start, end in spans]
        complements = [(hunks[:start] + hunks[end:], max(parts - 1, 2)) for start, end in spans]
        failing = (it for it in subsets + complements if check.fails(set(it[0])) is Answer.YES)
        if found := next(failing, None):
            hunks, parts = found
        elif parts >= len(hunks):
            break
        else:
            parts *= 2
        parts = min(parts, len(hunks))
    return frozenset(hunks)


def generate(directory, draw):
    files = range(draw.randint(1, 40))
    owners = draw.choices(files, [draw.paretovariate(1.2) for _ in files], k=_HUNKS)
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    repository = Repository(directory)
    for value in (0, 1):
        for file in set(owners):
            hunks = [number for number, owner in enumerate(owners) if owner == file]
            text = "".join(f"int kept{it};\nint changed{it} = {value};\n" for it in hunks)
            (directory / f"file{file:02}.c").write_text(text)
        repository.git("add", "--all")
        repository.git("commit", "--no-gpg-sign", "-m", "generated")
    commits = PartialCommits(repository, "HEAD^", "HEAD")
    assert len(commits.edits) == _HUNKS
    return commits, weigh_edits(repository, "HEAD", commits.files, None, None)


def main(repeats):
    rows = {name: ([], []) for name in _ROWS}
    for seed in range(repeats):
        draw = random.Random(seed)
        with tempfile.TemporaryDirectory() as directory:
            commits, suspicion = generate(Path(directory), draw)
        hunks = [edit for file in commits.files for edit in file.edits]
        for name, (ours, theirs) in rows.items():
            check = Check(hunks, draw, *_ROWS[name])
            narrowing = Narrowing(Checked(commits, suspicion, check))
            narrowing.find_cure()
            narrowing.find_causes()
            found = edits_of(change for cause in narrowing.result.causes for change in cause)
            ours.append((len(check.tried), found == check.guilty))
            check.tried = set()
            found = ddmin(hunks, check)
            theirs.append((len(check.tried), found == check.guilty))
    print("| commit | search | median trials | most | exactly the guilty hunks |")
    print("|---|---|---|---|---|")
    for name, results in rows.items():
        for search, outcomes in zip(("stackbisect", "ddmin"), results, strict=True):
            trials, right = zip(*outcomes, strict=True)
            figures = f"{statistics.median(trials):g} | {max(trials)} | {sum(right)} of {repeats}"
            print(f"| {name} | {search} | {figures} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
