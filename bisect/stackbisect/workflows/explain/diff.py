"""A culprit's diff, as changes that can be ranked, tried and listed.

How suspect a change looks orders the trials, and decides nothing.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import PurePosixPath

from stackbisect.journal.events.bisection import BuildsCompared, Context, Line, Lines
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.wording import count
from stackbisect.search.shrink.judges import Side
from stackbisect.search.shrink.minimal import Answer
from stackbisect.sources.changes import Change, Edit, EditKind, FileDiff, changes_with, edits_of
from stackbisect.sources.partial import PartialCommits
from stackbisect.sources.repository import Repository, is_build_file
from stackbisect.system.redaction import remember_private_keys
from stackbisect.workflows.explain.breakage import Breakage
from stackbisect.workflows.explain.coherence import Coherence
from stackbisect.workflows.explain.flags import setting_flags_of
from stackbisect.workflows.explain.names import Ties
from stackbisect.workflows.explain.trials import PartTrials

_LISTED, _CONTEXT = 500, 3
_DEFERRED = 0.05
_READABLE = 100  # The changes of an answer that is worth having as it is.
_GAIN = 0.75  # Of its size: what a smaller answer must come down to for the search to be paying.
_LONGEST_TEXT = 1000
_KINDS_OF_ENTRY = {"120000": "link", "160000": "submodule"}


def list_lines(changes: Sequence[Change], mirror: Repository | None = None) -> Lines:
    """Lists the lines of these changes, in the order of the diff. `mirror` gives their context."""
    edits = [(change.file, edit) for change in changes for edit in change.edits]
    edits.sort(key=lambda it: (it[0].path, it[1].hunk or 0, it[1].new_at, it[1].old_at))
    listed = tuple(_line(file, edit) for file, edit in islice(edits, _LISTED))
    context = _contexts(mirror, edits) if mirror and len(edits) <= _READABLE else ()
    return Lines(len(edits), len({change.file for change in changes}), listed, tuple(context))


def _contexts(mirror: Repository, edits: Sequence[tuple[FileDiff, Edit]]) -> Iterator[Context]:
    """Yields the context of each edit in turn. No line is shown twice."""
    for file, pairs in groupby(edits, lambda it: it[0]):
        own, shown = [edit for _, edit in pairs], 0
        text = mirror.read_blob(file.new.object) if file.new and own[-1].hunk else b""
        lines = text.decode(errors="replace").removesuffix("\n").split("\n") if text else []
        for edit, following in zip(own, [*(it.new_at for it in own[1:]), len(lines)], strict=True):
            if not edit.hunk:
                yield Context()
                continue
            before = lines[max(shown, edit.new_at - _CONTEXT) : edit.new_at]
            end = edit.new_at + edit.gives_a_line
            after = lines[end : (shown := min(end + _CONTEXT, following))]
            yield Context(tuple(map(_plain, before)), tuple(map(_plain, after)))


def remember_keys_in(mirror: Repository, *commits: str) -> None:
    """Has the private keys in these commits masked, since a guilty line may be one line of a
    key."""
    bare = ("-h", "-I", "-F", "--no-color", "--no-line-number", "--no-column", "--no-heading")
    found = mirror.ask("grep", *bare, "-A200", "-e", "PRIVATE KEY", *commits, "--")
    remember_private_keys(found or "")


def describe(changes: Sequence[Change]) -> str:
    """Returns a short name for these changes, such as "3 changes in src/a.c"."""
    lines = list_lines(changes)
    first = lines.listed[0]
    if lines.count == 1:
        return f"{first.path}:{first.line}" if first.line else f"{first.path} ({first.change})"
    where = first.path if lines.file_count == 1 else count(lines.file_count, "file")
    return f"{count(lines.count, 'change')} in {where}"


def _line(file: FileDiff, edit: Edit) -> Line:
    if not edit.hunk:
        return Line(file.path, None, _whole(file, edit), edit.kind)
    number = 1 + (edit.old_at if edit.kind is EditKind.REMOVED else edit.new_at)
    if edit.kind is not EditKind.CHANGED:
        return Line(file.path, number, _plain(edit.text), edit.kind)
    old, new = _plain(edit.old_text), _plain(edit.new_text)
    if old == new:  # Only the ending differs, which must then be seen.
        old, new = (
            it.replace("\r", "\\r")[:_LONGEST_TEXT] for it in (edit.old_text, edit.new_text)
        )
    return Line(file.path, number, new, edit.kind, old)


def _plain(text: str) -> str:
    return text.removesuffix("\r")[:_LONGEST_TEXT]


def _whole(file: FileDiff, edit: Edit) -> str:
    """Describes a change to a file as a whole, such as a rename."""
    old, new = (_KINDS_OF_ENTRY.get(it.mode if it else "", "file") for it in (file.old, file.new))
    return {
        EditKind.NEW_FILE: f"the {new} is new",
        EditKind.DELETED_FILE: f"the {old} is deleted",
        EditKind.RENAMED: f"the {new} is renamed from {edit.old_text}",
        EditKind.MODE: f"the mode goes from {edit.old_text[3:]} to {edit.new_text[3:]}",
        EditKind.SUBMODULE: f"the submodule moves: {edit.old_text[:12]}..{edit.new_text[:12]}",
        EditKind.CONTENTS: f"the {old} becomes a {new}"
        if old != new
        else f"the {'binary file' if new == 'file' else new} changes",
    }[edit.kind]


class NotInTheFilesError(Exception):
    """The check depends on more than the files: they behave differently in another commit."""


@dataclass(frozen=True)
class Suspicion:
    """How suspect each edit looks, and the few that the evidence points to, if there are such."""

    weights: Mapping[Edit, float]
    leads: frozenset[Edit] = frozenset()


class WeighedDiff:
    """A diff's changes, the most suspect first."""

    def __init__(self, commits: PartialCommits, suspicion: Suspicion) -> None:
        self.commits, self._weights = commits, suspicion.weights
        self._leads = changes_with(commits.files, suspicion.leads)
        self._ties = Ties(set(), {})

    def follow(self, ties: Ties) -> None:
        """Tries together the hunks that go together, and last those that need another file's."""
        self._ties, apart = ties, ties.other_files
        self._weights = {it: w * _DEFERRED if it in apart else w for it, w in self._weights.items()}

    def others(self, changes: Sequence[Change]) -> list[Change]:
        """Returns the rest of the diff. In the whole diff, leads stand apart from their files."""
        leads = [] if changes else self._leads
        rest = self.commits.edits - edits_of([*changes, *leads])
        groups = rest.difference(self._ties.other_files), rest.intersection(self._ties.other_files)
        files = [it for each in groups for it in changes_with(self.commits.files, each)]
        return [*leads, *self._ranked(files)]

    def weight(self, change: Change) -> float:
        if change in self._leads:  # As much as all the rest, so that they are the first half.
            return sum(self._weights.values()) / len(self._leads)
        return sum(self._weights[edit] for edit in change.edits)

    def split(self, change: Change) -> list[Change]:
        groups: dict[int | None, list[Edit]] = defaultdict(list)
        for edit in change.edits:
            groups[self._ties.groups.get(edit)].append(edit)
        tied = [Change(change.file, tuple(it)) for it in groups.values()]
        return self._ranked(tied if tied[1:] else change.parts)

    def _ranked(self, changes: Sequence[Change]) -> list[Change]:
        """Sorts changes, the most suspect first.

        Undoing a new file undoes its lines too, so the lines must have their turn before it. Among
        equally suspect changes the large go first, which lets halves come out even.
        """

        def rank(change: Change) -> tuple[bool, float, float]:
            edits, weight = change.edits, self.weight(change)
            is_about_the_file = len(edits) < len(change.file.edits) and not edits[0].hunk
            return is_about_the_file, -_rounded(weight / len(edits)), -_rounded(weight)

        return sorted(changes, key=rank)


class CulpritDiff(WeighedDiff):
    """A culprit's diff, whose parts are tested by building and running them.

    The culprit is the failing side, unless it is a fix. With a `coherence`, the diff is of a Python
    package: a cure that breaks its modules is not run, and a rewrite is not split for long.
    `breakage` spares the trials that would not build.
    """

    def __init__(
        self,
        commits: PartialCommits,
        suspicion: Suspicion,
        trials: PartTrials,
        failing: str,
        passing: str,
        is_fix: bool,
        coherence: Coherence | None = None,
        breakage: Breakage | None = None,
    ) -> None:
        super().__init__(commits, suspicion)
        self._trials, self.sides, self._is_fix = trials, (failing, passing), is_fix
        self.verb = "with only" if is_fix else "without"
        self._judge = trials.judge(failing, passing)
        self._answers: dict[tuple[Side, str], Answer] = {}
        self._sure: set[tuple[Side, str]] = set()
        self.corrections = 0
        self._coherence, self._breakage = coherence, breakage
        self._cure_size = len(commits.edits)
        self._in_vain: set[str] = set()  # The commits that taught nothing since the last gain.

    def cured(self, changes: Sequence[Change]) -> str:
        """Returns a commit of the failing side, with these changes as on the passing side."""
        make = self.commits.with_only if self._is_fix else self.commits.without
        return make(edits_of(changes))

    def cures(self, changes: Sequence[Change], sure: bool = False) -> Answer:
        """Returns whether the `cured` commit passes. With `sure`, repeats confirm that."""
        is_whole = edits_of(changes) == self.commits.edits
        if not changes or (is_whole and not sure):
            return Answer.YES if changes else Answer.NO
        description = f"{self.verb} {describe(changes)}"
        if self._coherence and not sure:
            return self._try_cure(changes, description, self._coherence)
        if self._coherence and self._coherence.is_broken(self.cured(changes)):
            return Answer.UNKNOWN
        answer = self._try(Side.PASSING, changes, self.cured(changes), description, sure)
        if is_whole and answer is Answer.NO:
            raise NotInTheFilesError
        if sure and answer is Answer.YES:
            self._check_that_trials_can_fail()
            return self._ask(Side.PASSING, self.cured(changes), description, sure)
        return answer

    def causes(self, changes: Sequence[Change], sure: bool = False) -> Answer:
        """Returns whether the parent fails with only these changes applied."""
        if not changes or edits_of(changes) == self.commits.edits:
            return Answer.YES if changes else Answer.NO
        if self.commits.clashes(edits_of(changes)):
            return Answer.UNKNOWN
        commit = self.commits.with_only(edits_of(changes))
        return self._try(Side.FAILING, changes, commit, f"with only {describe(changes)}", sure)

    def _try(
        self, side: Side, changes: Sequence[Change], commit: str, description: str, sure: bool
    ) -> Answer:
        """Asks about a commit, unless it is not to be `sure` and is foreseen not to build."""
        part, undone = edits_of(changes), side is Side.PASSING and not self._is_fix
        is_open = not sure and commit not in self._trials.last
        if is_open and self._breakage and self._breakage.foresees(part, undone):
            self._trials.keep_to_the_budget()
            return self._answers.setdefault((side, commit), Answer.UNKNOWN)
        answer = self._ask(side, commit, description, sure)
        ran = self._trials.last.get(commit) if answer is Answer.UNKNOWN else None
        if self._breakage and ran and ran.observation.verdict is Verdict.BUILD_FAILED:
            self._breakage.learn(part, undone, ran.observation.summary)
        return answer

    def _try_cure(
        self, changes: Sequence[Change], description: str, coherence: Coherence
    ) -> Answer:
        commit = self.cured(changes)
        if (Side.PASSING, commit) not in self._answers:
            self._trials.keep_to_the_budget(len(self._in_vain) * (self._cure_size <= _READABLE))
            if coherence.is_broken(commit):
                return Answer.UNKNOWN
        answer = self._ask(Side.PASSING, commit, description, sure=False)
        size = len(edits_of(changes))
        if answer is Answer.YES and (
            self._cure_size > _READABLE or size <= self._cure_size * _GAIN
        ):
            self._cure_size, self._in_vain = size, set()
        elif answer is Answer.UNKNOWN:
            self._in_vain.add(commit)
        return answer

    def _ask(self, side: Side, commit: str, description: str, sure: bool) -> Answer:
        key = (side, commit)
        sure = sure or key in self._sure  # Asked anew: the check may since have proved flaky.
        self._trials.admit(commit, description, confirms=sure)
        answer = self._judge.is_on(side, commit, sure)
        if self._trials.lost_a_patch(commit, *self.sides):
            answer = Answer.UNKNOWN
        self.corrections += self._answers.get(key, answer) is not answer
        self._answers[key] = answer
        if sure:
            self._sure.add(key)
        return answer

    def _check_that_trials_can_fail(self) -> None:
        """Raises NotInTheFilesError unless some trial commit is seen to fail.

        A check that reads the commit's ID or message would pass on every trial.
        """
        failed = ((Side.PASSING, Answer.NO), (Side.FAILING, Answer.YES))
        if any((side, answer) in failed for (side, _), answer in self._answers.items()):
            return
        copy = self.cured(())
        if self._ask(Side.FAILING, copy, "with the whole diff", sure=True) is not Answer.YES:
            raise NotInTheFilesError


def _rounded(weight: float) -> float:
    return float(f"{weight:.6g}")


_PROSE = re.compile(
    r"(?:^|/)(?:docs?|\.github|[^/]*\.egg-info)/|\.(?:md|rst|png|svg|jpg)$"
    r"|(?:^|/)(?:README|LICENSE|NOTICE|CHANGELOG|AUTHORS|PKG-INFO)[^/]*$"
)
_COMPILED = re.compile(r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|hip|f90|rs)$")
_FILE_NAME = re.compile(r"[\w+-]+\.[A-Za-z]\w*")
_IDENTIFIER = re.compile(r"\b(?=\w{6})[A-Za-z]\w*(?:_\w+|[a-z][A-Z]\w*)")
_BLANK_OR_COMMENT = re.compile(r"\s*(?:$|#(?:\s|$)|//|/?\*(?:\s|/|$))")
_MOST_WORDS, _MOST_LEADS = 40, 8
_FILES_OF_A_RARE_WORD = 5

# Each kind of file gets a share of the suspicion, however many lines it has, and a file may be of
# several kinds. Evidence that misleads thus costs two or three trials at most.
_ANY, _CODE, _FEEDS_A_BINARY, _NAMED, _BUILDS_WHAT_IS_NAMED = 0.05, 0.3, 0.25, 0.3, 0.9
_IMPORTED = 6
_TRIVIAL_LINE, _NAMED_LINE = 0.1, 4


def weigh_edits(
    mirror: Repository,
    failing: str,
    files: Sequence[FileDiff],
    symptom: Observation | None,
    built: BuildsCompared | None,
    used: Collection[str] = (),
) -> Suspicion:
    """Returns how suspect each edit looks, going by the symptom and by what changed in the build.

    `symptom` was seen at the commit `failing`. `used` are the files that the check imports.
    """
    said = _text_of(symptom) if symptom else ""
    kernels = [it.kernel for it in built.kernels] if built else []
    words = list(dict.fromkeys([*kernels, *_IDENTIFIER.findall(said)]))[:_MOST_WORDS]
    files_with = mirror.files_containing(failing, words)
    rare = [word for word, paths in files_with.items() if len(paths) <= _FILES_OF_A_RARE_WORD]
    names = {
        *_FILE_NAME.findall(said),
        *(_name(path) for word in rare for path in files_with[word]),
    }
    named_sources = [name for name in sorted(names) if _COMPILED.search(name)][:_MOST_WORDS]
    builds_differ = built is not None and bool(built.flags or built.kernels)
    mentioning = mirror.files_containing(failing, named_sources if builds_differ else [])
    builders = {path for paths in mentioning.values() for path in paths}
    feeds = built is not None and bool(built.binaries)
    code = [file for file in files if not _PROSE.search(file.path)]
    kinds = [
        (_ANY, files),
        (_CODE, code),
        (_IMPORTED, [it for it in files if it.path in used]),
        (_FEEDS_A_BINARY, [it for it in code if feeds and _feeds_a_build(it.path)]),
        (_NAMED, [it for it in code if _name(it.path) in names]),
        (
            _BUILDS_WHAT_IS_NAMED,
            [it for it in code if it.path in builders and is_build_file(it.path)],
        ),
    ]
    settings = (it for f in code if is_build_file(f.path) for it in f.edits if is_code(f, it))
    leads = setting_flags_of(named_sources, built.flags if built else (), settings)
    return Suspicion(_spread(kinds, rare), frozenset(leads if len(leads) <= _MOST_LEADS else ()))


def is_code(file: FileDiff, edit: Edit) -> bool:
    """Returns whether the edit is of a line, and not of a blank one, a comment or a document."""
    return bool(edit.hunk) and not (_is_trivial(edit) or _PROSE.search(file.path))


def _is_trivial(edit: Edit) -> bool:
    return all(map(_BLANK_OR_COMMENT.match, (edit.old_text, edit.new_text)))


def _spread(
    kinds: Iterable[tuple[float, Sequence[FileDiff]]], words: Collection[str]
) -> dict[Edit, float]:
    weights: dict[Edit, float] = defaultdict(float)
    for share, files in kinds:
        own = {edit: weight for file in files for edit, weight in _within(file, words).items()}
        total = sum(own.values())
        for edit, weight in own.items():
            weights[edit] += share * weight / total
    return dict(weights)


def _within(file: FileDiff, words: Collection[str]) -> dict[Edit, float]:
    """Weighs the edits of one file against each other.

    A long hunk is more suspect than a short one, but not in proportion.
    """
    sizes = Counter(edit.hunk for edit in file.edits)

    def weight(edit: Edit) -> float:
        if not edit.hunk:
            return 1
        texts = (edit.old_text, edit.new_text)
        if _is_trivial(edit):
            return _TRIVIAL_LINE / math.sqrt(sizes[edit.hunk])
        is_named = any(word in text for word in words for text in texts)
        return (_NAMED_LINE if is_named else 1) / math.sqrt(sizes[edit.hunk])

    return {edit: weight(edit) for edit in file.edits}


def _text_of(symptom: Observation) -> str:
    cells = (cell for table in symptom.evidence for row in table.rows for cell in row)
    return "\n".join([symptom.summary, *cells])


def _feeds_a_build(path: str) -> bool:
    return bool(_COMPILED.search(path) or is_build_file(path))


def _name(path: str) -> str:
    return PurePosixPath(path).name
