"""A search along an axis as its journal tells it: a bisection whose commits are releases."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from stackbisect.cache import write_atomically
from stackbisect.record.directory import RunDirectory
from stackbisect.record.environment import AxisPlanned, CompanionsTried, VariantMade
from stackbisect.report.bisection import Bisection, read_bisection
from stackbisect.report.file_names import RESULT
from stackbisect.report.html import write_page
from stackbisect.report.links import Links
from stackbisect.report.search_picture import SearchPicture
from stackbisect.report.variants import variant_builds, variant_trials
from stackbisect.runtimes.differences import Difference
from stackbisect.search.model import Conclusion, Outcome

_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class AxisSearch(Bisection):
    axis: AxisPlanned | None
    made: dict[str, VariantMade]
    companions: CompanionsTried

    @property
    def headline(self) -> str:
        headline = super().headline.replace("revision", "release")
        if self.companions.to_blame:
            return f"{headline}, through {listed(self.companions.to_blame)}"
        return headline

    @property
    def advice(self) -> str:
        if self.conclusion and self.conclusion.culprits:
            return self._about_companions()
        ends_agree = self.outcome in (Outcome.NO_REGRESSION, Outcome.NOT_REPRODUCED)
        if ends_agree and any(made.shared_build for made in self.made.values()):
            return "The releases shared one build. If they may change the build, add --rebuild."
        return super().advice

    @property
    def facts(self) -> list[tuple[str, str]]:
        fixed = [("Fixed", self.axis.revision)] if self.axis else []
        return [
            *fixed,
            ("Moves with it", "; ".join(map(str, self.companions.companions)) or "nothing"),
        ]

    def dragged(self, label: str) -> list[Difference]:
        """What else differs from the old end."""
        changes = self.made[label].changes if label in self.made else ()
        return [it for it in changes if self.axis and it.name != self.axis.package]

    def _about_companions(self) -> str:
        found = self.companions
        if not found.companions:
            return "Nothing else differs between the two."
        moves = f"Moving with it: {listed(found.companions)}."
        if found.to_blame:
            return f"{moves} The earlier release does the same with {listed(found.to_blame)} alone."
        if not found.tried:
            return f"{moves} That could not be told apart from it."
        if rest := [it for it in found.companions if it not in found.tried]:
            return f"{moves} That changes nothing by itself, but {listed(rest)} could not be tried."
        return f"{moves} That changes nothing by itself."


def listed(differences: Sequence[Difference]) -> str:
    more = f" and {len(differences) - _LISTED} more" if len(differences) > _LISTED else ""
    return ", ".join(map(str, differences[:_LISTED])) + more


def read_axis(run: RunDirectory) -> AxisSearch:
    journal = run.journal
    plain = replace(
        read_bisection(run), trials=variant_trials(journal), builds=variant_builds(journal)
    )
    return AxisSearch(
        **vars(plain),
        axis=next(iter(journal.read(AxisPlanned)), None),
        made={made.label: made for made in journal.read(VariantMade)},
        companions=next(iter(journal.read(CompanionsTried)), CompanionsTried(())),
    )


def write_axis_files(run: RunDirectory) -> None:
    search = read_axis(run)
    write_atomically(run.path / RESULT, json.dumps(_result(search), indent=2) + "\n")
    picture = SearchPicture(search, [*search.axis.versions] if search.axis else [], is_line=True)
    write_page(run, "axis.html.j2", len(search.trials), run=search, picture=picture, links=Links())


def _result(run: AxisSearch) -> dict[str, object]:
    conclusion = run.conclusion or Conclusion(Outcome.INCONCLUSIVE, run.stopped)
    axis = run.axis or AxisPlanned("", "", "", "", {})
    culprits = [
        {"commit": None, "label": it.commit, "confidence": it.confidence}
        | {"package": axis.package, "version": axis.versions[it.commit]}
        for it in conclusion.culprits
    ]
    change = asdict(conclusion.change) if conclusion.change else {}
    return {
        "schema": 1,
        "job": "axis",
        "outcome": run.outcome,
        "culprits": culprits,
        "candidates": conclusion.candidates,
        "lines": [],
        "builds": run.build_count,
        "runs": run.run_count,
        "finished": run.conclusion is not None,
        "headline": run.headline,
        "reason": f"{run.reason} {run.advice}".strip(),
        "axis": axis.package,
        "revision": {"commit": axis.commit, "label": axis.revision},
        "releases": list(axis.versions.values()),
        "companions": [*map(asdict, run.companions.companions)],
        "companions_to_blame": [*map(asdict, run.companions.to_blame)],
        "dragged": {label: [*map(asdict, run.dragged(label))] for label in run.made},
        "cell": axis.cell,
        "reproducer": run.reproducer and run.reproducer.folder,
        "find": run.plan and run.plan.find,
        "source": run.plan and run.plan.source,
        "runtime": run.environment and run.environment.lock.runtime,
        "probe": run.chosen and run.chosen.probe,
        "also_differ": run.chosen.also_differ if run.chosen else [],
        "symptom": run.symptom and {"label": run.symptom.label, **asdict(run.symptom.observation)},
        "adjacent_failures": [*map(asdict, conclusion.adjacent_failures)],
        "change": {name: it if math.isfinite(it) else None for name, it in change.items()} or None,
    }
