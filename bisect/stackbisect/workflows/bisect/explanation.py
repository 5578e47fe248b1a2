"""Reads the explanation of a culprit from the journal, and puts it into sentences and tables.

An explanation says which lines of the culprit cause the failure, and what they change in the build.
workflows/explain finds it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stackbisect.journal.events.bisection import (
    BuildsCompared,
    ExplanationEnded,
    ExplanationStarted,
    FixChecked,
    FlagChange,
    Line,
    Lines,
    LinesNarrowed,
    PartTried,
    TwinsSought,
    VariantChecked,
    VariantTried,
)
from stackbisect.journal.events.trials import BuildEnded, TrialRan
from stackbisect.journal.journal import Journal
from stackbisect.model.observation import Table
from stackbisect.model.wording import count
from stackbisect.search.shrink.cause import Alone
from stackbisect.sources.repository import CommitInfo

_NAMED_SUBJECTS = 3
_SHOWN_FLAGS = 10
_LONG_PATH = re.compile(r"(?<![\w.])((?:-[IL])?)(?:/[^/\s:]+){3,}(?=(?:/[^/\s:]+){2})")


@dataclass(frozen=True)
class Account:
    """The explanation of one culprit."""

    label: str
    is_fix: bool
    is_merge: bool
    narrowed: LinesNarrowed
    built: BuildsCompared | None
    sought: TwinsSought | None = None

    @property
    def groups(self) -> tuple[Lines, ...]:
        """The lines of each cause, or if no cause was isolated, the lines that must be reverted."""
        return self.narrowed.causes or (self.narrowed.cure,)

    @property
    def lines(self) -> list[Line]:
        return [line for group in self.groups for line in group.listed]

    @property
    def with_twins(self) -> list[VariantTried]:
        """The variants of the build in which more lines were shown to be guilty."""
        return [it for it in self.sought.variants if it.twins.count] if self.sought else []

    def twin_proof(self, variant: VariantTried) -> str:
        """Returns the sentence that says which trials show that a variant's twins are guilty."""
        these = "this is" if variant.twins.count == 1 else "these are"
        who, how = (
            (self.narrowed.parent_label, "applied") if self.is_fix else (self.label, "undone")
        )
        return f"With {variant.title}, {who} still fails, and passes once {these} {how} too."

    @property
    def look_alikes(self) -> str:
        """The sentences on the lines that only look like the guilty ones, or nothing."""
        if not (self.sought and self.sought.unproven.count):
            return ""
        variants, places = self.sought.variants, _some_lines(self.sought.unproven)
        unknown = (
            f"With {it.title}, the trial gave no answer." for it in variants if it.fails is None
        )
        said = f"Similar, but not shown to matter, and so left out of the patch: {places}."
        return " ".join([said, *unknown])

    @property
    def headline(self) -> str:
        """How many of the culprit's changes are to blame."""
        whole, found = self.narrowed.whole, sum(group.count for group in self.groups)
        if not whole.count:
            return f"{self.label} changes no file"
        if found == whole.count == 1:
            return f"{self.label}'s only change"
        size = f"{count(whole.count, 'change')} in {count(whole.file_count, 'file')}"
        so_far = "" if self.narrowed.minimal or not found else ", so far"
        twins = sum(it.twins.count for it in self.with_twins)
        also = f", and {count(twins, 'twin')}" if twins else ""
        return f"{found or 'None'} of {self.label}'s {size}{so_far}{also}"

    @property
    def proof(self) -> str:
        """The sentences that say which trials show that these lines are to blame."""
        return " ".join(self._sentences()) if self.narrowed.cure.count else ""

    @property
    def warning(self) -> str:
        """A warning if the culprit changes nothing that is built, which puts the blame in doubt."""
        if not (self.built and self.built.unchanged):
            return ""
        return (
            f"{self.label} leaves everything that is built unchanged. Either the check reads the "
            "source itself, or it is flaky and the blame is wrong."
        )

    def tables(self) -> list[Table]:
        """Returns short tables of what changed in the build. result.json has every flag in full."""
        if (built := self.built) is None:
            return []
        before, after = self.narrowed.parent_label, self.label
        flags = [(_step(it), _short(it.added), _short(it.removed)) for it in built.flags]
        libraries = [(it.file, _short(it.added), _short(it.removed)) for it in built.libraries]
        tables = [
            Table(
                f"Kernels in {file}",
                ("kernel", before, after),
                tuple((it.kernel, it.before, it.after) for it in built.kernels if it.file == file),
            )
            for file in dict.fromkeys(it.file for it in built.kernels)
        ]
        tables += [
            Table("Compiler and linker flags", ("step", "added", "removed"), tuple(flags)),
            Table("Linked libraries", ("file", "added", "removed"), tuple(libraries)),
        ]
        return [table for table in tables if table.rows]

    @property
    def build_summary(self) -> str:
        if self.built is None or self.built.unchanged:
            return ""
        built = self.built
        named = _some(built.binaries or built.files, _NAMED_SUBJECTS, ", ")
        among = ", among them" if built.binaries and built.binaries != built.files else ":"
        verb = "differs" if built.file_count == 1 else "differ"
        first = f"{count(built.file_count, 'built file')} {verb}{among} {named}."
        sentences = [first, *built.notes]
        if built.binaries and not (built.notes or self.tables()):
            sentences.append("Flags, libraries and kernels are the same.")
        return " ".join(sentences)

    def _sentences(self) -> Iterator[str]:
        found, parent = self.narrowed, self.narrowed.parent_label
        it = "it" if found.cure.count == 1 else "them"
        if self.is_merge:
            yield f"{self.label} is a merge, and is compared with its parent {parent}."
        if found.cure.count == found.whole.count and not found.minimal:
            yield "No part of the diff has been ruled out."
            return
        if self.is_fix:
            yield f"{parent} passes with only {it} applied."
        elif sum(cause.count for cause in found.causes) in (0, found.cure.count):
            yield f"{self.label} passes without {it}."
        else:
            yield f"{self.label} passes without {_some_lines(found.cure)}."
        if found.causes and set(found.cure.listed) - set(self.lines):
            yield "Not all of those lines cause this failure, but all must be reverted for a pass."
        if not found.confirmed:
            yield "That has not been confirmed by repeats."
        elif not found.minimal:
            yield "Fewer lines may be enough."
        yield from self._about_causes(parent, it)

    def _about_causes(self, parent: str, it: str) -> Iterator[str]:
        found = self.narrowed
        if len(found.causes) > 1:
            yield f"There are {len(found.causes)} causes: {parent} fails with any one of them."
        elif found.causes and found.causes[0].count > 1:
            yield f"{parent} fails with only these applied, and not if any one is left out."
        elif found.causes or found.alone is Alone.FAIL:
            yield f"{parent} fails with only {'this' if found.causes else it} applied."
        elif found.alone is Alone.PASS:
            yield (
                f"{parent} passes with only {it} applied, so the failure also needs other parts "
                "of the commit, which were not narrowed down."
            )
        elif found.alone is Alone.TEACH_NOTHING:
            yield f"{parent} cannot be tested with only {it} applied."


@dataclass(frozen=True)
class Explanation:
    """The explanation of all of a bisection's culprits, with the trials that it took.

    `ended` is None while it runs, and after a kill. `parts` describes each trial commit, which
    holds a part of a culprit's diff.
    """

    started: ExplanationStarted
    accounts: tuple[Account, ...]
    parts: dict[str, str]
    builds: tuple[BuildEnded, ...]
    trials: tuple[TrialRan, ...]
    fix: FixChecked | None
    ended: ExplanationEnded | None
    has_tests_aside: bool = False

    @property
    def build_count(self) -> int:
        return sum(build.compiled for build in self.builds)

    @property
    def run_count(self) -> int:
        return sum(trial.ran for trial in self.trials)

    @property
    def runs_by_commit(self) -> list[tuple[str, list[TrialRan]]]:
        """A title and the runs of each trial commit, and of each revision run beside one."""
        runs: dict[str, list[TrialRan]] = {}
        for trial in self.trials:
            runs.setdefault(trial.commit, []).append(trial)
        return [
            (self.parts.get(commit, f"{its[0].label}, for comparison"), its)
            for commit, its in runs.items()
        ]

    @property
    def stopped(self) -> str:
        """Why the search for the lines ended early. It is empty if it did not."""
        return self.ended.stopped if self.ended else "The search for the lines has not finished."

    @property
    def is_mended(self) -> bool:
        """Whether the patched end passes, in the usual build and in each variant that failed."""
        return bool(self.fix and self.fix.passes and all(it.passes for it in self.fix.variants))

    @property
    def fix_verdict(self) -> str:
        """Whether fix.patch applies and cures the failure, as words to follow the file's name."""
        if (fix := self.fix) is None:
            return ""
        if not fix.applies:
            return f"does not apply at {fix.end}. It is written for where the lines were found."
        if fix.passes:
            how = " Use `git apply --index`, then `git submodule update --init`."
            aside = ", apart from the tests that were set aside" * self.has_tests_aside
            more = "".join(map(_in_variant, fix.variants)) + how * fix.moves_submodule
            return f"applies at {fix.end}, which then passes{aside}.{more}"
        seen = f": {fix.seen.rstrip('.')}" if fix.seen else ""
        if fix.passes is None:
            return f"applies at {fix.end}, but whether that then passes is not known{seen}."
        return f"applies at {fix.end}, but that still does not pass{seen}."


def _in_variant(checked: VariantChecked) -> str:
    if checked.passes:
        return f" It also passes with {checked.title}."
    seen = f": {checked.seen.rstrip('.')}" if checked.seen else ""
    verdict = "that is not known" if checked.passes is None else "it still does not"
    return f" With {checked.title}, {verdict}{seen}."


def read_explanation(
    journal: Journal, commits: Mapping[str, CommitInfo], is_fix: bool
) -> Explanation | None:
    """Returns the explanation in a bisection's journal, or None if none was started."""
    if not (started := journal.read(ExplanationStarted)):
        return None
    built = {it.culprit: it for it in journal.read(BuildsCompared)}
    latest = {it.culprit: it for it in journal.read(LinesNarrowed)}
    sought = {it.culprit: it for it in journal.read(TwinsSought)}
    return Explanation(
        started[0],
        tuple(
            Account(
                info.label,
                is_fix,
                len(info.parents) > 1,
                latest[commit],
                built.get(commit),
                sought.get(commit),
            )
            for commit, info in commits.items()
            if commit in latest
        ),
        {it.commit: it.description for it in journal.read(PartTried)},
        tuple(journal.read(BuildEnded)[started[0].builds_before :]),
        tuple(journal.read(TrialRan)[started[0].trials_before :]),
        next((it for it in journal.read(FixChecked)[-1:] if it.file), None),
        next(iter(journal.read(ExplanationEnded)), None),
    )


def _step(change: FlagChange) -> str:
    subjects = [it.rpartition("/")[2] for it in change.subjects if not change.step.endswith(it)]
    name = f"{change.step} {_some(subjects, _NAMED_SUBJECTS, ', ')}".strip()
    return {"before": f"{name} (removed)", "after": f"{name} (new)"}.get(change.only, name)


def _short(flags: Sequence[str]) -> str:
    return _LONG_PATH.sub(r"\1...", _some(flags, _SHOWN_FLAGS))


def _some(items: Sequence[str], most: int, between: str = " ") -> str:
    shown = items[:most]
    more = f" and {len(items) - len(shown)} more" if len(shown) < len(items) else ""
    return between.join(shown) + more


def _some_lines(lines: Lines) -> str:
    places = [f"{it.path}:{it.line}" if it.line else it.path for it in lines.listed]
    return _some(places, _NAMED_SUBJECTS, ", ")
