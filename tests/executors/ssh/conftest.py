from contextlib import ExitStack

import pytest

from stackbisect.executors.ssh.cluster import SshCluster
from stackbisect.executors.ssh.hosts import read_hosts
from tests.support.quiet import Quiet


@pytest.fixture
def connect(monkeypatch):
    """A function that gives the cluster of some of a fleet's hosts."""
    with ExitStack() as cleanup:

        def cluster_of(fleet, hosts, progress=None):
            monkeypatch.setenv("PATH", fleet.variables["PATH"])
            cluster = SshCluster(read_hosts(hosts), progress or Quiet())
            cleanup.callback(cluster.close)
            return cluster

        yield cluster_of
