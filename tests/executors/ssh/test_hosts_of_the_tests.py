"""The other tests prove nothing unless their hosts are as far from this machine as real ones."""

import os
import subprocess
from pathlib import Path

from stackbisect.storage.cache.files import cache_root
from tests.support.sshd import BARE, TORCH, Host


def test_hosts_have_their_own_names_files_and_network(ssh_fleet, tmp_path):
    fleet = ssh_fleet(Host("plain"), Host("bare", BARE), Host("venv", TORCH))

    def ssh(name, script):
        argv = ["ssh", name, script]
        env = os.environ | fleet.variables
        return subprocess.run(argv, env=env, capture_output=True, text=True).stdout.split()

    ours = f"ls -d {tmp_path} {cache_root()} {Path.cwd()}; ip route | grep -v ^10.98.0.0"
    for name in fleet.names:
        assert ssh(name, f"{ours}; hostname") == [name]
    assert ssh("bare", "id -un; which python python3; unshare -U true || echo no") == [
        "guest",
        "no",
    ]
    find_torch = "import importlib.util as it; print(it.find_spec('torch').origin)"
    assert ssh("venv", f'python -c "{find_torch}"') == ["/opt/packages/torch/__init__.py"]
    fleet.shape("plain", "venv", 10)
    assert "rate 10Mbit" in fleet.run("plain", "tc class show dev eth0")
    fleet.shape("plain", "venv", None)
    assert not fleet.run("plain", "tc class show dev eth0")
    fleet.kill("plain")
    fleet.start("plain")
    assert ssh("plain", "hostname") == ["plain"]
