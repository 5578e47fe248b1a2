"""Plans checks with the facts of an earlier run, to spare the survey its import of torch.

The ranks import the frameworks anyway, and say what they found. No job starts, and no result is
given, until they or else the survey have borne the facts out.
"""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import Any, Callable, Mapping, Sequence

from .facts import Facts, imported_facts


class WrongAssumptionError(Exception):
    """The stack is not as it was assumed to be, and the checks must be planned with `facts`."""

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts = facts


class Assumption:
    """`earlier` is what the imports of an earlier run gave, and `survey` imports them now."""

    def __init__(self, earlier: Mapping[str, Any], survey: Callable[[], Facts]) -> None:
        assumed = imported_facts(earlier)
        self._builds = dict(assumed.frameworks)
        self.facts = replace(assumed, frameworks=self._builds)
        self._survey = survey
        self.is_open = True

    def settle(self, answers: Sequence[Mapping[str, Any] | None] = ()) -> None:
        """Checks the facts against the ranks' answers. If any lacks or differs, the survey decides.

        Raises WrongAssumptionError if they were wrong. Otherwise `facts` gets the true versions.
        """
        if not self.is_open:
            return
        self.is_open = False
        seen = [imported_facts(it) if it else None for it in answers]
        found = seen[0] if seen and all(it == seen[0] for it in seen) else None
        if not (found and self._fits(found)):
            found = self._survey()
        if not self._fits(found):
            raise WrongAssumptionError(found)
        self._builds.update(found.frameworks)

    def _fits(self, found: Facts) -> bool:
        return _for_planning(found) == _for_planning(self.facts)


def _for_planning(facts: Facts) -> str:
    """Returns the facts as JSON, without the versions, which on CPUs only the proof reads."""
    builds = {name: replace(it, version="", details="") for name, it in facts.frameworks.items()}
    return json.dumps(asdict(replace(facts, frameworks=builds)), sort_keys=True)
