"""The executors and fleets by name. A remote one is imported only when it is used."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from stackbisect.executors.base import Executor, ExecutorOptions
from stackbisect.executors.fleet import Fleet
from stackbisect.executors.local import LocalExecutor
from stackbisect.executors.remote.cluster import Cluster
from stackbisect.executors.slurm.executor import SlurmExecutor, describe_slurm_job
from stackbisect.executors.slurm.fleet import SlurmFleet
from stackbisect.model.progress import Progress

if TYPE_CHECKING:
    from stackbisect.executors.remote.executor import RemoteExecutor


def _ssh(options: ExecutorOptions, progress: Progress) -> Cluster:
    from stackbisect.executors.ssh.cluster import SshCluster

    return SshCluster.from_options(options, progress)


def _kubernetes(options: ExecutorOptions, progress: Progress) -> Cluster:
    from stackbisect.executors.kubernetes.cluster import KubernetesCluster

    return KubernetesCluster.from_options(options, progress)


CLUSTERS: dict[str, Callable[[ExecutorOptions, Progress], Cluster]] = {
    "ssh": _ssh,
    "kubernetes": _kubernetes,
}
"""The clusters whose nodes see none of this machine's files. A row here is all that one needs."""


def _remote(name: str, options: ExecutorOptions, progress: Progress) -> "RemoteExecutor":
    from stackbisect.executors.remote.executor import RemoteExecutor

    return RemoteExecutor(CLUSTERS[name](options, progress), options, progress)


def _describe(name: str, options: ExecutorOptions, progress: Progress) -> str:
    from stackbisect.executors.remote.executor import describe_job

    return describe_job(CLUSTERS[name](options, progress), options)


EXECUTORS: dict[str, Callable[[ExecutorOptions, Progress], Executor]] = {
    "local": LocalExecutor.from_options,
    "slurm": SlurmExecutor.from_options,
    **{name: partial(_remote, name) for name in CLUSTERS},
}
"""Each entry makes its executor, or raises UsageError for options that it cannot honour."""

FLEETS: dict[str, Callable[[ExecutorOptions, Progress], Fleet]] = {
    "slurm": SlurmFleet.from_options,
    **{name: partial(_remote, name) for name in CLUSTERS},
}

DRY_RUNS: dict[str, Callable[[ExecutorOptions, Progress], str]] = {
    "slurm": describe_slurm_job,
    **{name: partial(_describe, name) for name in CLUSTERS},
}
"""Each entry returns the job that its cluster would get for one trial."""
