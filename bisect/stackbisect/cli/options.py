"""Declares the flags that several commands share, and the kinds of value that flags take."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from stackbisect.cli import check_flags, supply_flags
from stackbisect.config.shards import Shard
from stackbisect.model.errors import UsageError
from stackbisect.probes.table import HEADINGS
from stackbisect.probes.training import DEFAULT_STEPS
from stackbisect.runtimes.table import AUTO, RUNTIMES
from stackbisect.sources.source import SourceKind
from stackbisect.suite import settings
from stackbisect.suite.launch.launchers import LAUNCHERS

DEFAULT_PROJECT = "horovod"
DEFAULT_MATRIX = "default"
MOST_SHARDS = 10_000
CLUSTER_FLAGS = {
    "slurm": ("slurm", "slurm_config"),
    "ssh": ("ssh",),
    "kubernetes": ("kubernetes", "kubernetes_config"),
}
PROBE_HELP = f"a check, a family or a glob: {', '.join(HEADINGS)}; repeatable"
TIMEOUT_HELP = (
    "a hang is a command or script that takes longer (default: 600), or a check that makes no "
    "progress for so long (default: 60; on GPUs, 300)"
)


def add_project_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to build")
    add = group.add_argument
    add(
        "--project",
        metavar="NAME|FILE",
        help=f"default: the file of init, or {DEFAULT_PROJECT}; or nccl",
    )
    add("--repo", metavar="PATH|URL", help="the git repository, in place of the project's")
    add(
        "--source",
        choices=[kind.value for kind in SourceKind],
        default=SourceKind.AUTO.value,
        help="auto: git, or the releases on PyPI when git cannot be reached",
    )
    add("--hold", metavar="REVISION", help="with --project nccl: a Horovod to run above it")
    add("--hold-repo", metavar="PATH|URL", help="the git repository of that Horovod")
    add("--build-timeout", type=seconds, metavar="SECONDS", help="for one build (default: 7200)")


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for where to build. Each command adds its own `--cell`, for one cell or
    many."""
    group = parser.add_argument_group("where to build and run")
    add = group.add_argument
    add("--matrix", metavar="NAME|FILE", help="a matrix file, or the name of a shipped one")
    add("--runtime", choices=[AUTO, *RUNTIMES], help="auto: Docker if it works, else conda")
    add("--base-image", metavar="IMAGE", help="replaces each cell's (or STACKBISECT_BASE_IMAGE)")
    add("--templates", type=Path, metavar="DIR", help="your own Dockerfile templates")
    add("--lock", type=Path, metavar="RUN", help="use the exact packages of an earlier run")
    supply_flags.add_flags(add)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    check_flags.add_flag(add_probe_flags(parser, usual_ranks="2, or one for each of --nodes"))
    add_executor_flags(parser)


def add_probe_flags(parser: argparse.ArgumentParser, usual_ranks: str) -> Callable[..., object]:
    group = parser.add_argument_group("each run")
    add = group.add_argument
    add("--ranks", type=whole_number, metavar="N", help=f"how many (default: {usual_ranks})")
    add("--timeout", type=seconds, metavar="SECONDS", help=TIMEOUT_HELP)
    settings.add_flags(add, LAUNCHERS)
    add_out_flag(add)
    return add


def add_executor_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("GPUs and clusters").add_argument
    add(
        "--gpus",
        type=whole_number,
        metavar="N",
        help="for each run (default: one a rank; for --run, all, or on a cluster one a node)",
    )
    add_cluster_flags(add)
    add("--nodes", type=whole_number, metavar="N", help="spread the ranks over so many nodes")


def add_cluster_flags(add: Callable[..., object]) -> None:
    """Adds the flags that name a cluster. They have no default, so that a triage takes them over
    from the run that turned red."""
    add("--slurm", action="store_true", default=None, help="run each probe as a Slurm job")
    add("--slurm-config", type=Path, metavar="FILE", help="the same, with partition, account, ...")
    add("--ssh", metavar="HOST,...|@FILE", help="run each probe on these hosts, as in gpu[01-04]")
    add("--kubernetes", action="store_true", default=None, help="run each probe as a Job")
    text = "the same, with a pod template, an image, ..."
    add("--kubernetes-config", type=Path, metavar="FILE", help=text)
    text = "print the job that the cluster would get, and run nothing"
    add("--dry-run", dest="shows_job", action="store_true", help=text)


def cluster_named(args: argparse.Namespace) -> str | None:
    """Returns the kind of cluster that the flags name, or None for this machine."""
    given = {name for name, value in vars(args).items() if value is not None}
    named = [kind for kind, flags in CLUSTER_FLAGS.items() if given.intersection(flags)]
    if len(named) > 1:
        raise UsageError(f"--{named[0]} and --{named[1]} name two clusters.", "Give one of them.")
    return next(iter(named), None)


def add_training_flags(add_check: Callable[..., object], add: Callable[..., object]) -> None:
    add_check(
        "--train",
        metavar="'FILE [ARGS]'",
        help="a training script, whose gradients and updates are compared with the good side's; "
        "without --ranks it runs as one process",
    )
    text = f"the optimizer steps that --train compares (default: {DEFAULT_STEPS})"
    add("--steps", type=whole_number, metavar="N", help=text)


def add_out_flag(add: Callable[..., object]) -> None:
    where = "default: reports/<run id>; from inside the repository, in the cache"
    add("--out", type=Path, metavar="DIR", help=f"the run directory ({where})")


def add_shard_flag(add: Callable[..., object]) -> None:
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="only the Ith of N parts of the cells; `report --merge` joins the runs",
    )


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not I/N, such as 2/4, with I from 1 to N and N up to {MOST_SHARDS:,}"
        )
    return Shard(int(found[1]), int(found[2]))


def _number(wanted: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and fits(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


seconds = _number("a number of seconds above 0", lambda value: value > 0)
probability = _number("a number from 0.5 up to, but not, 1", lambda value: 0.5 <= value < 1)
percentage = _number("a percentage above 0, such as 20", lambda value: value > 0)
share = _number("a number above 0 and at most 1", lambda value: 0 < value <= 1)


def whole_number(text: str) -> int:
    return int(_number("a whole number above 0", lambda it: it >= 1 and it.is_integer())(text))


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
