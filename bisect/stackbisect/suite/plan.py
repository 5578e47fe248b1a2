"""The types that a check is planned with: its jobs, how their ranks are launched, and results."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from .assumption import Assumption
from .facts import TORCH, Facts
from .outcome import Outcome
from .settings import Settings


@dataclass(frozen=True)
class Invocation:
    """A launcher's command line. The ranks' Python script and its arguments follow `argv`.

    Ranks that are `relayed` start with the suite's first variables, and not with the launcher's.
    """

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    relayed: bool = False


@dataclass(frozen=True)
class Launcher:
    """A program that starts ranks.

    `command` takes the number of ranks. `why_absent` is empty if the launcher can be used.
    `framework` names the framework that finds its world from this launcher's variables.
    Each of `places` names the variables for rank, size and local rank.
    """

    command: Callable[[int, Facts], Invocation]
    why_absent: Callable[[Facts], str]
    framework: Callable[[Facts], str]
    places: Sequence[tuple[str, str, str]]

    def place(self, env: Mapping[str, str]) -> tuple[int, int, int]:
        """Returns the rank, size and local rank, with -1 for what the launcher does not set."""
        names = next((names for names in self.places if names[0] in env), self.places[0])
        rank, size, local = (int(env[it]) if env.get(it, "").isdigit() else -1 for it in names)
        return rank, size, local


@dataclass(frozen=True)
class LaunchConfig:
    """How ranks are launched. Jobs with equal configurations share one launch.

    `framework` names the adapter that each rank starts, and `backend` is that of torch's default
    group. `alone` is a label that keeps a job apart from all that have another.
    """

    launcher: str
    ranks: int
    framework: str = TORCH
    backend: str = "gloo"
    variables: tuple[tuple[str, str], ...] = ()
    alone: str = ""


@dataclass(frozen=True)
class Job:
    """One call of `function(world, **arguments)` on every rank.

    `function` is a dotted path from the suite's root, since only ranks may import torch. With
    `judges_exit`, the ranks must also exit cleanly. They may always go `least_timeout` seconds
    without progress.
    """

    config: LaunchConfig
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    needs_nccl: bool = True
    judges_exit: bool = False
    label: str = ""
    least_timeout: float = 0.0


@dataclass(frozen=True)
class Result:
    """What a job gave: each rank's report, or else the failure that left none."""

    job: Job
    reports: Sequence[Any] = ()
    failure: Outcome | None = None
    proof: Mapping[str, str] = field(default_factory=dict)
    hosts: int = 1


@dataclass(frozen=True)
class Context:
    """What checks are planned and judged with. `named` are those asked for by their whole names.

    With an `assumption`, the frameworks' facts are an earlier run's until it is settled.
    """

    facts: Facts
    launchers: Mapping[str, Launcher]
    settings: Settings
    device: str
    ranks: int
    work: Path
    named: Sequence[str] = ()
    echo: bool = False
    assumption: Assumption | None = None


Configure = Callable[[Context], LaunchConfig]
Judge = Callable[[Sequence[Result], Context], Outcome]


@dataclass(frozen=True)
class Control:
    """The check that does the same work without a framework, and that framework's title."""

    check: str
    without: str


@dataclass(frozen=True)
class Check:
    """A named check. `plan` gives its jobs, or raises NotRunError or BrokenStackError.

    `judge` gets the results of the jobs, once none has failed and some have run. A check that
    `is_edge` makes legal but unusual calls, which a healthy stack may fail.
    """

    name: str
    plan: Callable[[Context], Sequence[Job]]
    judge: Judge
    control: Control | None = None
    is_edge: bool = False


def one_job(
    name: str, configure: Configure, function: str, judge: Judge, **arguments: Any
) -> Check:
    """Returns a check that calls one function on every rank, and judges what it returns."""
    return Check(name, lambda context: [Job(configure(context), function, arguments)], judge)


def on_the_edge(check: Check, launch: str = "edge") -> Check:
    """Returns the check as one of the `edge` family, which shares no launch with the others."""

    def plan(context: Context) -> Sequence[Job]:
        return [replace(it, config=replace(it.config, alone=launch)) for it in check.plan(context)]

    return replace(check, plan=plan, is_edge=True)
