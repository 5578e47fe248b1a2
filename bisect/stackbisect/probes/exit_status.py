"""Judges a command by how it ended, as `git bisect run` does, and gives a failure its signature."""

import signal

from stackbisect.observation import Observation, Table, Verdict
from stackbisect.process import Completed
from stackbisect.search.signature import error_line, normalise

UNTESTABLE = 125
NOT_STARTED = (126, 127)
_SHOWN_LINES, _LINES_AFTER_ERROR = 12, 4


def judge_exit(subject: str, completed: Completed, failure: Verdict = Verdict.WRONG) -> Observation:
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
    return describe_failure(Verdict.CRASH if crashed else failure, subject, completed)


def describe_failure(verdict: Verdict, subject: str, completed: Completed) -> Observation:
    killer = _signal_name(completed.status)
    ending = f"is killed by {killer}" if killer else f"exits with {completed.status}"
    cause = error_line(completed.output)
    return Observation(
        verdict,
        f"{subject} {ending}: {cause[:300]}" if cause else f"{subject} {ending}",
        signature=f"{verdict}: {ending}: {normalise(cause)}".removesuffix(": "),
        evidence=_output_of(completed, cause),
        command_line=completed.command_line,
    )


def could_not_start(observation: Observation) -> bool:
    return any(f": exits with {status}" in observation.signature for status in NOT_STARTED)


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
    rows = tuple((line[:200],) for line in lines[:end][-_SHOWN_LINES:])
    return (Table("From the output", ("",), rows),) if rows else ()
