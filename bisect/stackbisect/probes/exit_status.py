"""Judges a command by how it ended, as `git bisect run` does, and gives a failure its signature."""

import signal

from stackbisect.cache import content_key
from stackbisect.observation import Observation, Table, Verdict
from stackbisect.probes.failure_text import NOTHING_USUAL, Usual, find_cause
from stackbisect.process import Completed
from stackbisect.redaction import shortened

UNTESTABLE = 125
NOT_STARTED = (126, 127)
_SHOWN_LINES, _LINES_AFTER_ERROR = 12, 4
_NAMED_TESTS = 3


def judge_exit(
    subject: str,
    completed: Completed,
    failure: Verdict = Verdict.WRONG,
    usual: Usual = NOTHING_USUAL,
) -> Observation:
    """`failure` is the verdict for an exit status that is neither a signal nor special."""
    line = completed.command_line
    if completed.timed_out:
        summary = f"{subject} is still running after {completed.seconds:.0f} s"
        return Observation(Verdict.HANG, summary, "hang", _output_of(completed), command_line=line)
    if completed.ok:
        return Observation(Verdict.PASS, f"{subject} exits with 0", command_line=line)
    if completed.status == UNTESTABLE:
        summary = f"{subject} exits with {UNTESTABLE}: untestable"
        return Observation(Verdict.NOT_RUN, summary, command_line=line)
    crashed = _signal_name(completed.status) or completed.status in NOT_STARTED
    return describe_failure(Verdict.CRASH if crashed else failure, subject, completed, usual)


def describe_failure(
    verdict: Verdict, subject: str, completed: Completed, usual: Usual = NOTHING_USUAL
) -> Observation:
    killer = _signal_name(completed.status)
    ending = f"is killed by {killer}" if killer else f"exits with {completed.status}"
    # Before a signal or from a parallel build, the last line is whatever happened to be printed.
    cause = find_cause(completed.output, usual, last_words_count=verdict is Verdict.WRONG)
    tests = _name_tests(cause.tests)
    return Observation(
        verdict,
        ": ".join(filter(None, [f"{subject} {ending}", tests, shortened(cause.line, 300)])),
        signature=": ".join(filter(None, [verdict, ending, tests, cause.key])),
        evidence=_output_of(completed, cause.line),
        command_line=completed.command_line,
    )


def could_not_start(observation: Observation) -> bool:
    return any(f": exits with {status}" in observation.signature for status in NOT_STARTED)


def _name_tests(tests: tuple[str, ...]) -> str:
    others = tests[_NAMED_TESTS:]
    more = f" and {len(others)} more ({content_key(others)[:6]})" if others else ""
    return ", ".join(tests[:_NAMED_TESTS]) + more


def _signal_name(status: int) -> str | None:
    """A shell reports its child's signal as 128 plus the number."""
    try:
        return signal.Signals(-status if status < 0 else status - 128).name
    except ValueError:
        return None


def _output_of(completed: Completed, cause: str = "") -> tuple[Table, ...]:
    """The lines up to just after the error, or else the last ones."""
    lines = completed.output.strip().splitlines()
    at_error = [number for number, line in enumerate(lines) if cause and cause[:60] in line]
    end = at_error[0] + _LINES_AFTER_ERROR + 1 if at_error else len(lines)
    rows = tuple((shortened(line, 200),) for line in lines[:end][-_SHOWN_LINES:])
    return (Table("From the output", ("",), rows),) if rows else ()
