"""A real Slurm of one node, private to the tests."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

_CONFIGURATION = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node Default=YES State=UP
"""


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    """The variables with which its commands find it."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if not all(shutil.which(it, path=path) for it in ("munged", "slurmctld", "slurmd", "srun")):
        pytest.skip("Slurm is not installed")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    directory = tmp_path_factory.mktemp("slurm")
    facts = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    text = _CONFIGURATION.format(directory=directory, ports=_free_ports(), **facts)
    (directory / "slurm.conf").write_text(text)
    (directory / "munge.key").write_bytes(os.urandom(128))
    variables = {"SLURM_CONF": str(directory / "slurm.conf")}
    env = os.environ | variables | {"PATH": path}
    files = [f"--{it}-file={directory}/munge.{it}" for it in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files]
    with ExitStack() as daemons, (directory / "log").open("w") as log:
        for argv in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            daemon = daemons.enter_context(subprocess.Popen(argv, env=env, stdout=log, stderr=log))
            daemons.callback(daemon.kill)
            _wait_until((directory / "munge.socket").exists, directory)
        state = ["sinfo", "--noheader", "--format=%t"]
        _wait_until(
            lambda: subprocess.run(state, env=env, capture_output=True).stdout == b"idle\n",
            directory,
        )
        yield variables


def _free_ports():
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]


def _wait_until(holds, directory):
    deadline = time.monotonic() + 90
    while not holds():
        if time.monotonic() > deadline:
            pytest.skip(f"Slurm did not start: {(directory / 'log').read_text()[-500:]}")
        time.sleep(0.2)
