"""What a cluster adds to a trial whose test costs nothing: `python -m benchmarks.remote`.

It bisects a small repository on the tests' own sshd hosts and Kubernetes, which need root. A trial
lasts from asking for its nodes until they are given back. The first, which copies the environment,
is shown apart. The peers run the same test with plain `ssh`, and as a bare Job.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median

import pytest
import yaml

from tests.support.commands import stackbisect
from tests.support.kubernetes.cluster import JOBS, running_kubernetes
from tests.support.repositories import Repo
from tests.support.sshd import Host, SshFleet

TEST = "test ! -e bug"
Peer = Callable[[int], float]
Cluster = tuple[str, dict[str, str], Peer]


@contextmanager
def over_ssh(scratch: Path) -> Iterator[Cluster]:
    """Yields the flag, the variables, and what times the test on so many nodes without us."""
    with ExitStack() as cleanup:
        (directory := scratch / "ssh").mkdir()
        hosts = SshFleet(directory, [Host("a"), Host("b")], cleanup)
        hosts.set_up()

        def plain(nodes: int) -> float:
            env, started = os.environ | hosts.variables, time.perf_counter()
            logins = [subprocess.Popen(["ssh", it, TEST], env=env) for it in hosts.names[:nodes]]
            if any(login.wait() for login in logins):
                sys.exit("Plain ssh failed.")
            return time.perf_counter() - started

        yield "--ssh=a,b", hosts.variables, plain


@contextmanager
def in_pods(scratch: Path) -> Iterator[Cluster]:
    with running_kubernetes() as cluster:
        flag = f"--kubernetes-config={cluster.template(scratch / 'pod.yaml')}"

        def bare_job(nodes: int) -> float:
            """Makes the calls of `kubectl create`, `wait` and `delete`, for a pod like ours."""
            with redirect_stdout(StringIO()):
                ours = stackbisect("probe", flag, f"--nodes={nodes}", "--dry-run").text
            job = yaml.safe_load(ours)
            (container,) = job["spec"]["template"]["spec"]["containers"]
            container.update(command=["sh", "-c", TEST], args=[])
            job["metadata"]["name"] = name = f"bare-{os.urandom(4).hex()}"
            started = time.perf_counter()
            cluster.admin("POST", JOBS, job)
            cluster.wait_until(
                lambda: cluster.admin("GET", f"{JOBS}/{name}")["status"].get("succeeded") == nodes
            )
            cluster.admin("DELETE", f"{JOBS}/{name}", propagationPolicy="Background")
            return time.perf_counter() - started

        yield flag, {"PATH": os.environ["PATH"], **cluster.variables}, bare_job


def trials(scratch: Path, commits: int, flags: list[str], variables: dict[str, str]) -> list[float]:
    """Returns the seconds that each trial of a bisection took."""
    work = Path(tempfile.mkdtemp(dir=scratch))
    line = (repo := Repo(work / "repo")).line(commits, {commits // 2: {"bug": ""}})
    env = {"PATH": f"{scratch}/venv/bin:{variables['PATH']}", "STACKBISECT_CACHE": f"{work}/cache"}
    arguments = [line[0], "HEAD", "--repo", repo.path, "--run", TEST, "--no-explain", *flags]
    with redirect_stdout(StringIO()):
        ran = stackbisect("bisect", *arguments, out=work / "out", env=variables | env)
    if ran.code or ran.blamed != [line[commits // 2]]:
        sys.exit(f"{ran.text}\nThat bisection did not name the culprit.")
    return [trial["seconds"] for trial in ran.events("trial-ran")]


def main() -> None:
    clusters = {"ssh": over_ssh, "kubernetes": in_pods}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", nargs="+", choices=clusters, default=list(clusters))
    parser.add_argument("--nodes", nargs="+", type=int, choices=(1, 2), default=[1, 2])
    parser.add_argument("--commits", type=int, default=16)
    args = parser.parse_args()
    print("| cluster | nodes | first trial | later trials: median, slowest | peer |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        venv.create(Path(name, "venv"), symlinks=True)
        for kind in args.clusters:
            try:
                with clusters[kind](Path(name)) as (flag, variables, peer):
                    for nodes in args.nodes:
                        flags = [flag, f"--nodes={nodes}"]
                        first, *later = trials(Path(name), args.commits, flags, variables)
                        plain = median(peer(nodes) for _ in range(3))
                        ours = f"{first:.1f} s | {median(later):.1f} s, {max(later):.1f} s"
                        print(f"| {kind} | {nodes} | {ours} | {plain:.1f} s |", flush=True)
            except pytest.skip.Exception as reason:
                print(f"| {kind} | | not run: {reason} | | |")


if __name__ == "__main__":
    main()
