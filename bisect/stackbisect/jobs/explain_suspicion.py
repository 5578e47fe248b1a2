"""How suspect each edit of a diff is. This orders the trials, and decides nothing."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

from stackbisect.observation import Observation
from stackbisect.record.explanation import BuildsCompared
from stackbisect.sources.changes import Edit, FileDiff
from stackbisect.sources.repository import Repository

_PROSE = re.compile(
    r"(?:^|/)(?:docs?|\.github|[^/]*\.egg-info)/|\.(?:md|rst|png|svg|jpg)$"
    r"|(?:^|/)(?:README|LICENSE|NOTICE|CHANGELOG|AUTHORS|PKG-INFO)[^/]*$"
)
_BUILD_FILE = re.compile(
    r"(?:^|/)(?:CMakeLists\.txt|(?:GNU)?[Mm]akefile[^/]*|setup\.(?:py|cfg)|pyproject\.toml"
    r"|meson\.build|configure[^/]*|BUILD(?:\.bazel)?)$|\.(?:cmake|mk|bzl|lds)$|(?:^|/)cmake/"
)
_COMPILED = re.compile(r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|hip|f90|rs)$")
_FILE_NAME = re.compile(r"[\w+-]+\.[A-Za-z]\w*")
_IDENTIFIER = re.compile(r"\b(?=\w{6})[A-Za-z]\w*(?:_\w+|[a-z][A-Z]\w*)")
_SAYS_NOTHING = re.compile(r"\s*(?:$|#(?:\s|$)|//|/?\*(?:\s|/|$))")
_MOST_WORDS = 40
_FILES_OF_A_RARE_WORD = 5

# Each kind of file gets a share of the suspicion, however many lines it has, and a file may be of
# several kinds. Evidence that misleads thus costs two or three trials at most.
_ANY, _CODE, _FEEDS_A_BINARY, _NAMED, _BUILDS_WHAT_IS_NAMED = 0.05, 0.3, 0.25, 0.3, 0.9
_TRIVIAL_LINE, _NAMED_LINE = 0.1, 4


def weigh_edits(
    mirror: Repository,
    failing: str,
    files: Sequence[FileDiff],
    symptom: Observation | None,
    built: BuildsCompared | None,
) -> dict[Edit, float]:
    """`symptom` was seen at the commit `failing`."""
    said = _text_of(symptom) if symptom else ""
    kernels = [it.kernel for it in built.kernels] if built else []
    words = list(dict.fromkeys([*kernels, *_IDENTIFIER.findall(said)]))[:_MOST_WORDS]
    holders = _holders(mirror, failing, words)
    rare = [word for word, paths in holders.items() if len(paths) <= _FILES_OF_A_RARE_WORD]
    names = {*_FILE_NAME.findall(said), *(_name(path) for word in rare for path in holders[word])}
    named_sources = [name for name in sorted(names) if _COMPILED.search(name)][:_MOST_WORDS]
    builds_differ = built is not None and bool(built.flags or built.kernels)
    mentioning = _holders(mirror, failing, named_sources if builds_differ else [])
    builders = {path for paths in mentioning.values() for path in paths}
    feeds = built is not None and bool(built.binaries)
    code = [file for file in files if not _PROSE.search(file.path)]
    kinds = [
        (_ANY, files),
        (_CODE, code),
        (_FEEDS_A_BINARY, [it for it in code if feeds and _feeds_a_build(it.path)]),
        (_NAMED, [it for it in code if _name(it.path) in names]),
        (
            _BUILDS_WHAT_IS_NAMED,
            [it for it in code if it.path in builders and _BUILD_FILE.search(it.path)],
        ),
    ]
    return _spread(kinds, rare)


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
    """A long hunk is more suspect than a short one, but not in proportion."""
    sizes = Counter(edit.hunk for edit in file.edits)

    def weight(edit: Edit) -> float:
        if not edit.hunk:
            return 1
        texts = (edit.old_text, edit.new_text)
        if all(map(_SAYS_NOTHING.match, texts)):
            return _TRIVIAL_LINE / math.sqrt(sizes[edit.hunk])
        is_named = any(word in text for word in words for text in texts)
        return (_NAMED_LINE if is_named else 1) / math.sqrt(sizes[edit.hunk])

    return {edit: weight(edit) for edit in file.edits}


def _holders(mirror: Repository, commit: str, words: Sequence[str]) -> dict[str, set[str]]:
    """The commit's files in which each word stands."""
    if not words:
        return {}
    shape = ("-I", "-z", "-o", "-w", "-F", "--no-line-number", "--no-column", "--no-color")
    patterns = [part for word in words for part in ("-e", word)]
    holders = defaultdict(set)
    for line in (mirror.ask("grep", *shape, *patterns, commit, "--") or "").split("\n"):
        path, found, word = line.removeprefix(f"{commit}:").partition("\0")
        if found:
            holders[word].add(path)
    return holders


def _text_of(symptom: Observation) -> str:
    cells = (cell for table in symptom.evidence for row in table.rows for cell in row)
    return "\n".join([symptom.summary, *cells])


def _feeds_a_build(path: str) -> bool:
    return bool(_COMPILED.search(path) or _BUILD_FILE.search(path))


def _name(path: str) -> str:
    return PurePosixPath(path).name
