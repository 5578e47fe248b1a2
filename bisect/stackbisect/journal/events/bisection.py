"""The events of a bisection and of the explanation of its culprit, and links to the forge."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

from stackbisect.journal.events.trials import TrialRan
from stackbisect.journal.journal import Journal, stored_as
from stackbisect.search.model import Conclusion, Find, Visit
from stackbisect.search.shrink.cause import Alone
from stackbisect.sources.changes import EditKind
from stackbisect.sources.forge import Forge
from stackbisect.sources.repository import CommitInfo

BARE_PROJECT = "repository"  # The name of a project that has no project file.


@dataclass(frozen=True)
class KernelRole:
    """A `[[kernels]]` table of the project file, kept so that a report needs only the journal."""

    names: tuple[str, ...]
    role: str
    if_unloadable: str
    shown_by: tuple[str, ...] = ()


@stored_as("bisection-planned")
@dataclass(frozen=True)
class BisectionPlanned:
    project: str
    source: str
    find: Find
    old: CommitInfo
    new: CommitInfo
    commits_between: int
    kernels: tuple[KernelRole, ...] = ()


@stored_as("steps-taken")
@dataclass(frozen=True)
class StepsTaken:
    """The search for an end that passes went through releases or commits, which is its `kind`.

    The first visit is to the end that fails. If it `found` an end, that is the last.
    """

    find: Find
    kind: str
    visits: tuple[Visit, ...]
    found: bool


@stored_as("range-listed")
@dataclass(frozen=True)
class RangeListed:
    """The commits that are searched, from the old end to the new, parents first. `unpushed` are not
    on the forge. Both are short IDs with spaces between, as a range may hold a hundred thousand.
    """

    commits: str
    has_branches: bool
    forge: Forge | None = None
    unpushed: str = ""

    @staticmethod
    def short(commit: str) -> str:
        return commit[:12]

    @staticmethod
    def shorten(commits: Iterable[str]) -> str:
        return " ".join(map(RangeListed.short, commits))


@stored_as("pull-requests-found")
@dataclass(frozen=True)
class PullRequestsFound:
    """The number of the pull request that brought in each culprit."""

    numbers: dict[str, int]


@stored_as("probe-chosen")
@dataclass(frozen=True)
class ProbeChosen:
    """The probe that the search uses; the last such event holds. `also_differ` are the other probes
    that tell the two ends apart.
    """

    probe: str
    also_differ: tuple[str, ...] = ()


@stored_as("check-carried")
@dataclass(frozen=True)
class CheckCarried:
    """The answer rests on trials in which every revision had these files as `commit` has them."""

    commit: str
    label: str
    files: tuple[str, ...]


@stored_as("shortcuts-dropped")
@dataclass(frozen=True)
class ShortcutsDropped:
    """The search goes on with plain builds, and no trial on a shortcut counts."""

    reason: str


@stored_as("bisection-concluded")
@dataclass(frozen=True)
class BisectionConcluded:
    """The search's answer. `commits` describes those that the conclusion names."""

    conclusion: Conclusion
    commits: tuple[CommitInfo, ...]


@stored_as("reproducer-written")
@dataclass(frozen=True)
class ReproducerWritten:
    """A reproducer was written to `folder`, which is relative to the run directory."""

    folder: str
    files: tuple[str, ...]


def carried_name(probe: str, label: str) -> str:
    """The name of a probe that runs one revision's check on the others."""
    return f"{probe}@{label}"


def without_carried(probe: str) -> str:
    return probe.partition("@")[0]


def trials_that_count(trials: Sequence[TrialRan], shortcuts_dropped: bool) -> list[TrialRan]:
    """Returns the trials that the answer rests on. One on a shortcut build gives way to those on
    the revision's plain build.
    """
    plain = {trial.commit for trial in trials if trial.ran and not trial.shortcut}
    return [it for it in trials if not (it.shortcut and (shortcuts_dropped or it.commit in plain))]


@dataclass(frozen=True)
class Links:
    """Makes the URLs of commits and pull requests on the project's forge."""

    forge: Forge | None = None
    unpushed: frozenset[str] = frozenset()
    pull_requests: Mapping[str, int] = field(default_factory=dict)

    def commit(self, commit: str) -> str | None:
        if self.forge is None or RangeListed.short(commit) in self.unpushed:
            return None
        return self.forge.commit_url(commit)

    def pull_request(self, commit: str, subject: str) -> tuple[str, str] | None:
        """Returns the name and the URL of the commit's pull request, if it is known."""
        if self.forge is None:
            return None
        if number := self.pull_requests.get(commit) or self.forge.pull_request_in(subject):
            return self.forge.pull_request_name(number), self.forge.pull_request_url(number)
        return None


def read_links(journal: Journal) -> Links:
    listed = next(reversed(journal.read(RangeListed)), None)
    # A journal may come from anyone, and a link's scheme could run a script.
    if not (listed and listed.forge and listed.forge.home.startswith(("https://", "http://"))):
        return Links()
    found = [PullRequestsFound({}), *journal.read(PullRequestsFound)][-1]
    return Links(listed.forge, frozenset(listed.unpushed.split()), found.numbers)


@stored_as("explanation-started")
@dataclass(frozen=True)
class ExplanationStarted:
    """The search for the culprit's lines began. All later trials and builds are that search's."""

    trials_before: int
    builds_before: int
    most_trials: int
    most_seconds: float


@dataclass(frozen=True)
class FlagChange:
    """Flags that two builds differ in, at one step.

    `subjects` are the sources that are compiled, or the files that are linked. `only` is "before"
    or "after" for a step that one build lacks altogether.
    """

    step: str
    subjects: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    only: str = ""


@dataclass(frozen=True)
class LibraryChange:
    file: str
    added: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class KernelChange:
    file: str
    kernel: str
    before: str
    after: str


@stored_as("builds-compared")
@dataclass(frozen=True)
class BuildsCompared:
    """How the culprit's build differs from its parent's. `files` are the first of those that
    differ.
    """

    culprit: str
    file_count: int
    files: tuple[str, ...]
    binaries: tuple[str, ...]
    flags: tuple[FlagChange, ...]
    libraries: tuple[LibraryChange, ...]
    kernels: tuple[KernelChange, ...]
    unchanged: bool
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Line:
    """One changed line of a commit.

    `line` counts in the culprit's file, or in its parent's for a removed line. A change to a whole
    file has none, and `text` then describes it. `was` is what a changed line replaced.
    """

    path: str
    line: int | None
    text: str
    change: EditKind
    was: str | None = None


@dataclass(frozen=True)
class Context:
    """The lines of the culprit's file just before and after a changed one."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lines:
    """`count` changed lines, of which the first are `listed`. If few, each has a `context`."""

    count: int
    file_count: int
    listed: tuple[Line, ...] = ()
    context: tuple[Context, ...] = ()

    def as_diff(self, with_context: bool = False) -> Iterator[tuple[str, str]]:
        """Yields each row's mark and text. The mark is "@" for a place, "-" or "+" for a changed
        line, " " for context, or empty."""
        contexts = chain(self.context if with_context else (), repeat(Context()))
        follows: tuple[str, bool, int | None] | None = None
        for line, context in zip(self.listed, contexts, strict=False):
            removed = line.change is EditKind.REMOVED
            if line.line is None:
                yield "@", f"{line.path}: {line.text}"
                continue
            if follows != (line.path, removed, line.line):
                yield "@", f"{line.path}:{line.line}"
            yield from ((" ", text) for text in context.before)
            if line.was is not None:
                yield "-", line.was
            yield "-" if removed else "+", line.text
            yield from ((" ", text) for text in context.after)
            follows = (line.path, removed, line.line + 1)
        if self.count > len(self.listed):
            yield "", f"and {self.count - len(self.listed)} more"


@stored_as("part-tried")
@dataclass(frozen=True)
class PartTried:
    commit: str
    description: str


@stored_as("lines-narrowed")
@dataclass(frozen=True)
class LinesNarrowed:
    """The smallest set of guilty lines so far; the last such event for a culprit holds. The fields
    are those of the search's `Narrowed`.
    """

    culprit: str
    parent: str
    parent_label: str
    whole: Lines
    cure: Lines
    minimal: bool = False
    confirmed: bool = False
    alone: Alone = Alone.UNTRIED
    causes: tuple[Lines, ...] = ()


@dataclass(frozen=True)
class VariantTried:
    """The cure was tried in a variant of the build. `fails` says whether the failure still showed,
    and is None if that is not known. It does not once the `twins` are undone too.
    """

    name: str
    title: str
    fails: bool | None
    twins: Lines


@stored_as("twins-sought")
@dataclass(frozen=True)
class TwinsSought:
    """The culprit has lines like its guilty ones. No trial showed the `unproven` to be guilty."""

    culprit: str
    variants: tuple[VariantTried, ...]
    unproven: Lines


@dataclass(frozen=True)
class VariantChecked:
    """The patched end was tried in a variant of the build. The fields are as in `FixChecked`."""

    name: str
    title: str
    passes: bool | None = None
    seen: str = ""


@stored_as("fix-checked")
@dataclass(frozen=True)
class FixChecked:
    """The patch that undoes the guilty lines was tried at an end. `passes` is None where that is
    not known, and `seen` is what the last run saw. One with no `file` withdraws the patch.
    """

    file: str
    end: str
    applies: bool
    passes: bool | None = None
    seen: str = ""
    moves_submodule: bool = False
    variants: tuple[VariantChecked, ...] = ()


@stored_as("explanation-ended")
@dataclass(frozen=True)
class ExplanationEnded:
    """The search for the culprit's lines ended. `stopped` says why it ended early, if it did."""

    seconds: float
    stopped: str = ""
