"""Runs a user's Python program on several ranks, and judges it by the rank that failed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stackbisect.observation import Observation
from stackbisect.probes.base import Target
from stackbisect.probes.exit_status import judge_exit
from stackbisect.probes.suite_run import as_observation, run_suite
from stackbisect.process import Completed


def run_on_ranks(
    target: Target, subject: str, program: Sequence[str], reads: Sequence[Path]
) -> tuple[Observation, Completed]:
    """`program` is what follows `python`. With the observation come the status and output of the
    rank that it is about."""
    timed = replace(target, settings=replace(target.settings, timeout=target.timeout))
    document, completed = run_suite(timed, ["--program", *program], reads)
    if "outcome" in document:
        observation = as_observation(document["outcome"], completed.command_line)
        observation = replace(observation, summary=f"{subject}: {observation.summary}")
    else:
        completed = replace(completed, status=document["status"], output=document["output"])
        observation = judge_exit(subject, completed, usual=target.usual)
    return replace(observation, proof=document["proof"]), completed
