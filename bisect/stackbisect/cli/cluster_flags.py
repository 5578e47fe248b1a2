"""The flags that say on what hardware each probe runs."""

import argparse
from collections.abc import Callable
from pathlib import Path

from stackbisect.cluster.cluster import Cluster
from stackbisect.config.slurm import load_slurm_file
from stackbisect.errors import UsageError
from stackbisect.progress import Progress


def add_flags(parser: argparse.ArgumentParser, whole_number: Callable[[str], int]) -> None:
    add = parser.add_argument_group("GPUs and clusters").add_argument
    add(
        "--gpus",
        type=whole_number,
        metavar="N",
        help="for each run (default: one a rank; for --run, all, or on Slurm one a node)",
    )
    # With no default, so that a triage takes it over from the run that turned red.
    text = "build here, and run each probe as a Slurm job"
    add("--slurm", action="store_true", default=None, help=text)
    add("--slurm-config", type=Path, metavar="FILE", help="the same, with partition, account, ...")
    add("--nodes", type=whole_number, metavar="N", help="spread the ranks over so many nodes")


def wants_slurm(args: argparse.Namespace) -> bool:
    return bool(getattr(args, "slurm", False) or getattr(args, "slurm_config", None))


def cluster_from(args: argparse.Namespace, progress: Progress) -> Cluster | None:
    """Also settles `--runtime auto`, since Docker is of no use there."""
    nodes = getattr(args, "nodes", None) or 1
    if not wants_slurm(args):
        if nodes > 1:
            raise UsageError("Only Slurm spreads ranks over nodes.", "Add --slurm.")
        return None
    if args.runtime == "docker":
        raise UsageError(
            "The docker runtime runs only where its daemon is, and not on a cluster's nodes.",
            "Use --runtime apptainer, which runs the same images, or --runtime conda.",
        )
    if nodes > 1 and args.launcher not in (None, "srun"):
        raise UsageError(f"{args.launcher} starts ranks on one node.", "Leave out --launcher.")
    for flag, number in (("--ranks", args.ranks), ("--gpus", args.gpus)):
        if number and number % nodes:
            raise UsageError(
                f"{flag} {number} cannot be divided among {nodes} nodes.",
                f"Give a multiple of {nodes}.",
            )
    if args.runtime in (None, "auto"):
        args.runtime = "conda"
    return Cluster(load_slurm_file(args.slurm_config), nodes, progress)
