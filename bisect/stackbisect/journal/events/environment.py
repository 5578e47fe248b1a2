"""The events of the workflows that vary the environment: an axis, triage and compare."""

from dataclasses import dataclass, field
from enum import StrEnum

from stackbisect.journal.journal import stored_as
from stackbisect.runtimes.packages.differences import Difference, Suspect
from stackbisect.search.model import Outcome


@stored_as("variant-named")
@dataclass(frozen=True)
class VariantNamed:
    """A variant got its cell ID. The trials whose `cell` is this one are those of `label`."""

    label: str
    cell: str


@stored_as("variant-made")
@dataclass(frozen=True)
class VariantMade:
    """A variant was installed. `changes` are against the run's first variant, and a `shared_build`
    was made without them.
    """

    label: str
    changes: tuple[Difference, ...]
    shared_build: bool


@stored_as("axis-planned")
@dataclass(frozen=True)
class AxisPlanned:
    """The releases that are searched. `versions` has each one's by its label, from the old end to
    the new. If they are the tags of images, `digests` has what each was pinned to.

    A search that had to find an end is planned again once it has one.
    """

    package: str
    cell: str
    commit: str
    revision: str
    versions: dict[str, str]
    digests: dict[str, str] = field(default_factory=dict)


@stored_as("image-pulled")
@dataclass(frozen=True)
class ImagePulled:
    """The run pulled an image that the daemon did not have, and so may remove it again."""

    reference: str


class Crossed(StrEnum):
    """What brings the change, when a nightly and its companions are tried apart."""

    RELEASE = "release"
    COMPANIONS = "companions"
    TOGETHER = "together"
    UNDECIDED = "undecided"


@stored_as("companions-tried")
@dataclass(frozen=True)
class CompanionsTried:
    """What else moves between a culprit release and the one before it. `tried` could be moved
    without it; `to_blame` are those of them that suffice. Those of a nightly are `crossed`."""

    companions: tuple[Difference, ...]
    tried: tuple[Difference, ...] = ()
    to_blame: tuple[Difference, ...] = ()
    crossed: Crossed | None = None


@stored_as("commits-recorded")
@dataclass(frozen=True)
class CommitsRecorded:
    """The commits that two neighbouring nightlies of `package` were built from.

    `recorded` are the two that their files name. If those are snapshots on a branch of nightlies,
    `old` and `new` are the commits that they copy. Unless `checked`, the repository was not read.
    """

    package: str
    old: str
    new: str
    recorded: tuple[str, str]
    repository: str | None
    compare_url: str | None
    checked: bool


class Blame(StrEnum):
    CODE = "code"
    ENVIRONMENT = "environment"
    BOTH = "both"
    HOST = "host"
    FLAKY = "flaky"
    UNKNOWN = "unknown"


@stored_as("sides-listed")
@dataclass(frozen=True)
class SidesListed:
    """What differs between two sides, likeliest cause first. `facts` are rows for the report.
    `verdicts` and `timings` have a check's on each side, where they differ. No trial had the
    differences that are `unvaried`, and `notes` say what else the answer does not cover.
    """

    old: str
    new: str
    suspects: tuple[Suspect, ...]
    facts: tuple[tuple[str, str], ...] = ()
    verdicts: tuple[tuple[str, str, str], ...] = ()
    timings: tuple[tuple[str, str, str], ...] = ()
    unvaried: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Corner:
    """The result of old or new code in the old or the new environment."""

    code: str
    environment: str
    result: str


@stored_as("corners-tried")
@dataclass(frozen=True)
class CornersTried:
    corners: tuple[Corner, ...]


@stored_as("narrowed")
@dataclass(frozen=True)
class Narrowed:
    """The variant `passing` becomes `failing` by the `needed` differences, which bring `dragged`.
    With no `confidence`, repeats did not confirm that. If `minimal`, none can be left out."""

    passing: str
    failing: str
    needed: tuple[Difference, ...]
    dragged: tuple[Difference, ...]
    minimal: bool
    confidence: float | None


@dataclass(frozen=True)
class Blamed:
    """A commit, or a release of `package`."""

    label: str
    confidence: float
    commit: str | None = None
    package: str | None = None
    version: str | None = None


@stored_as("search-ended")
@dataclass(frozen=True)
class SearchEnded:
    """A bisection with a run directory of its own, inside this one."""

    directory: str
    outcome: Outcome
    headline: str
    culprits: tuple[Blamed, ...]
    builds: int
    runs: int


@stored_as("inquiry-concluded")
@dataclass(frozen=True)
class DiagnosisConcluded:
    """The answer of a triage or a comparison. `outcome` is None where nothing was run, and only a
    triage has a `blame`.
    """

    outcome: Outcome | None
    headline: str
    reason: str
    blame: Blame | None = None
