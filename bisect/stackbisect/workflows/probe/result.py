"""Reads what the probes found on an installed stack, from a journal or from saved output, and
builds its `Result` and result.json.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stackbisect.journal.events.matrix import Check
from stackbisect.journal.events.probe import CheckRan, ChecksPlanned, StackDescribed
from stackbisect.journal.journal import Journal
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.model.wording import count
from stackbisect.probes.suite import observations_in
from stackbisect.report.checks import check_sections
from stackbisect.report.result import (
    RESULT,
    Case,
    Document,
    Result,
    evidence_text,
    known_facts,
    why_stopped,
)
from stackbisect.suite.catalogue import NOT_INSTALLED, gaps
from stackbisect.suite.main import PROGRESS_MARK, RESULT_MARK
from stackbisect.system.pipes import open_input
from stackbisect.system.text import decode
from stackbisect.workflows.matrix.result import Entry, Outcome, coverage_facts, errors_of_the_run

_LARGEST_FILE = 200 << 20
_STACK = TypeAdapter(dict[str, dict[str, str]])
_JSON_OBJECT = re.compile(r'\s*\{\s*(?:"|$)')
_PROGRESS = re.compile(rf"{re.escape(PROGRESS_MARK)}(\S+): (?:{'|'.join(Verdict)}): ")
_NEVER_REACHED = Observation(Verdict.NOT_RUN, "the run stopped before this check")
_REMEDY = "Give it a result of `stackbisect probe`, or all that the exported suite printed."


@dataclass(frozen=True)
class ProbeResult:
    """The checks that ran on one stack. `asked` are the --probe patterns, which must each run."""

    subject: str
    checks: Sequence[CheckRan]
    stack: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    stopped: str | None = None
    asked: tuple[str, ...] = ()

    @property
    def outcome(self) -> Outcome:
        verdicts = {check.observation.verdict for check in self.checks}
        return Outcome.of(verdicts, any(it.is_failure for it in verdicts), self.stopped, self.gaps)

    @property
    def gaps(self) -> list[str]:
        """Sentences on what was asked for and gave no result. A stopped run has none."""
        seen = {check.probe: check.observation for check in self.checks}
        absent = {
            name: (it.obstacle.value, it.summary)
            for name, it in seen.items()
            if it.verdict is Verdict.NOT_RUN
        }
        ran = [name for name in seen if name not in absent]
        return [] if self.stopped else list(gaps(self.asked, ran, absent))

    @property
    def tally(self) -> str:
        verdicts = Counter(check.observation.verdict for check in self.checks).most_common()
        words = (f"{number} {verdict.replace('-', ' ')}" for verdict, number in verdicts)
        return ", ".join(words) or "no checks"

    @property
    def headline(self) -> str:
        verdicts = [check.observation.verdict for check in self.checks]
        number = len(verdicts) - verdicts.count(Verdict.NOT_RUN)
        ran = "the only check that ran" if number == 1 else f"the {number} checks that ran"
        failed = "" if number == 1 else f"{sum(it.is_failure for it in verdicts)} of "
        return {
            Outcome.PASSED: f"{self.subject} passes {ran}",
            Outcome.FAILED: f"{self.subject} fails {failed}{ran}",
            Outcome.INFRASTRUCTURE: f"The infrastructure failed while checking {self.subject}",
            Outcome.NOTHING_RAN: f"No check could run on {self.subject}",
            Outcome.INCOMPLETE: f"Some requested checks could not run on {self.subject}",
            Outcome.STOPPED: "The probes did not finish",
        }[self.outcome]

    @property
    def not_run(self) -> dict[str, list[str]]:
        """The checks that did not run, by reason."""
        names: dict[str, list[str]] = defaultdict(list)
        for check in self.checks:
            if check.observation.verdict is Verdict.NOT_RUN:
                names[check.observation.summary].append(check.probe)
        return {
            reason: [count(len(probes), "check") if reason in NOT_INSTALLED else ", ".join(probes)]
            for reason, probes in names.items()
        }

    @property
    def failures_first(self) -> list[CheckRan]:
        def rank(check: CheckRan) -> tuple[bool, bool]:
            verdict = check.observation.verdict
            return verdict is Verdict.NOT_RUN, verdict is Verdict.PASS

        return sorted(self.checks, key=rank)


def journalled_result(journal: Journal) -> ProbeResult:
    """Returns the checks in a journal. Those that were planned and never reached are "not run"."""
    descriptions, checks = journal.read(StackDescribed), journal.read(CheckRan)
    described = [StackDescribed("the stack", {}), *descriptions][-1]
    ran = {check.probe for check in checks}
    missing = [it for plan in journal.read(ChecksPlanned) for it in plan.probes if it not in ran]
    checks += [CheckRan(probe, None, _NEVER_REACHED) for probe in dict.fromkeys(missing)]
    stopped = why_stopped(journal, finished=bool(descriptions) and not missing)
    asked = tuple(it for plan in journal.read(ChecksPlanned) for it in plan.asked)
    return ProbeResult(described.subject, checks, described.stack, stopped, asked)


def build_result(found: ProbeResult) -> Result:
    """Returns the result of the probes, with a case for each check."""
    outcome = found.outcome
    cases = [_case(found.subject, check) for check in found.checks]
    return Result(
        "probe",
        outcome,
        f"{found.subject}: {outcome.words}",
        _document(found),
        (*cases, *errors_of_the_run(outcome, found.stopped, found.gaps)),
        known_facts(*coverage_facts(found.stopped, found.gaps, cases)),
        tuple(check_sections(cases)),
    )


def _case(subject: str, check: CheckRan) -> Case:
    seen = check.observation
    entry = Entry(Check(check.probe, check.device), seen, check.log, expected=None)
    return entry.as_case(subject, evidence_text(asdict(seen)) if seen.verdict.is_failure else "")


def _document(found: ProbeResult) -> Document:
    checks = [
        {"probe": it.probe, "device": it.device, **asdict(it.observation), "log": it.log}
        for it in found.checks
    ]
    return {
        "schema": 1,
        "job": "probe",
        "outcome": found.outcome,
        "stopped": found.stopped,
        "asked": found.asked,
        "gaps": found.gaps,
        "subject": found.subject,
        "checks": checks,
        "stack": found.stack,
    }


def read_probe_result(path: Path) -> ProbeResult:
    """Reads the checks from a run directory, its result.json, or the exported suite's output."""
    result = parse_probe_result(path, read_saved(path))
    if result is None:
        raise UsageError(f"{path} holds no result of the probes.", _REMEDY)
    return result


def read_saved(path: Path) -> str:
    """Returns the text of a file, or of a run directory's result.json."""
    file = path / RESULT if path.is_dir() else path
    try:
        with open_input(file) as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.", "Check the path.") from error
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{file} is over {_LARGEST_FILE >> 20} MiB.", "Keep only its end.")
    return decode(content)


def claims_to_be_a_result(text: str) -> bool:
    return bool(_JSON_OBJECT.match(text)) or RESULT_MARK in text


def parse_probe_result(path: Path, text: str) -> ProbeResult | None:
    """Reads a result, or returns None if the text does not claim to be one.

    Of several printed results the worst counts, so that one node's pass hides no other's failure.
    """
    if _JSON_OBJECT.match(text):
        return _parse_one(path, text)
    _, *printed = text.split(RESULT_MARK)
    # A log may also quote the mark, as in the command that looks for it.
    printed = [it for it in printed[:-1] if it.lstrip().startswith("{")] + printed[-1:]
    results = [result for each in printed if (result := _parse_one(path, each))]
    if not results:
        return None
    worst = min(reversed(results), key=lambda it: it.outcome.standing)
    shown = Counter(_PROGRESS.findall(text))
    shown.subtract(check.probe for result in results for check in result.checks)
    if worst.outcome is Outcome.PASSED and +shown:
        return replace(worst, stopped="Another run of the suite in this output has no result.")
    return worst


def _parse_one(path: Path, text: str) -> ProbeResult | None:
    try:
        document = json.JSONDecoder().raw_decode(text.lstrip())[0]
        if document.get("job") != "probe":
            return None
        if document["schema"] != 1:
            raise UsageError(f"{path} is from a later stackbisect.", "Upgrade this one.")
        return from_document(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"The result in {path} is cut short or damaged.", _REMEDY) from error


def from_document(document: Any) -> ProbeResult:
    """Returns the checks in the JSON document that the suite prints."""
    observations, stack = observations_in(document), _STACK.validate_python(document["stack"])
    checks = [
        CheckRan(it["probe"], it["device"] and Device(it["device"]), observations[it["probe"]])
        for it in document["checks"]
    ]
    subject = document.get("subject") or stack.get("host", {}).get("name", "the stack")
    asked = tuple(map(str, document.get("asked", ())))
    return ProbeResult(str(subject), checks, stack, document.get("stopped"), asked)
