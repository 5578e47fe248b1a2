"""Real ranks on sshd hosts that share no files."""

import pytest

from stackbisect.storage.cache.files import cache_root
from tests.support.commands import stackbisect
from tests.support.repositories import Repo
from tests.support.sshd import TORCH, Host
from tests.support.stacks import checks_of, with_verdict
from tests.support.venvs import user_venv

_SCRIPT = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
if os.environ.get("HANG") == os.environ["RANK"]:
    time.sleep(600)
dist.all_reduce(total)
assert total.item() == 2
"""
_TRAINING = """
import torch, torch.distributed as dist
import settings
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(9):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)).square().mean() * settings.SCALE).backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def hosts(module_ssh_fleet):
    """Both have torch, and see the packages that a venv of the tests borrows, to save a copy."""
    reads = [cache_root()]
    return module_ssh_fleet(Host("a", TORCH, reads=reads), Host("b", TORCH, reads=reads))


@pytest.fixture
def on_both(hosts, tmp_path):
    def run(*arguments):
        path = f"{tmp_path}/venv/bin:{hosts.variables['PATH']}"
        flags = ["--ssh=a,b", "--nodes=2"]
        return stackbisect(*arguments, *flags, out=tmp_path / "out", env={"PATH": path})

    return run


def test_probe_spans_the_nodes_with_their_own_stack(on_both):
    ran = on_both("probe", "--probe=torch/allreduce-sum", "--probe=torch/barrier")
    assert (ran.code, len(with_verdict(ran, "pass"))) == (0, 2)
    assert {it["proof"]["nodes"] for it in checks_of(ran).values()} == {"2"}


@pytest.mark.e2e
def test_a_hang_on_the_other_node_comes_with_its_stack(on_both, tmp_path):
    (script := tmp_path / "ranks.py").write_text(_SCRIPT)
    ran = on_both("probe", "--script", script, "--env=HANG=1", "--timeout=45")
    assert with_verdict(ran, "hang") == {"script"}
    parting = "rank 1 on b never reached all_reduce of float[1], collective 1 of the default group"
    assert parting in checks_of(ran)["script"]["summary"]
    assert "/ranks.py:6)" in ran.text


@pytest.mark.e2e
def test_plain_torchrun_spans_the_nodes(on_both, tmp_path):
    user_venv(tmp_path / "venv")
    commit = Repo(tmp_path / "repo").commit({"ranks.py": _SCRIPT})
    (project := tmp_path / "project.toml").write_text('name = "plain"\nrepository = "repo"\n')
    check = "--run=python -m torch.distributed.run ranks.py"
    ran = on_both("matrix", commit, "--project", project, "--runtime=host", check)
    assert [it["observation"]["verdict"] for it in ran.events("trial-ran")] == ["pass"]


@pytest.mark.e2e
def test_a_training_is_recorded_on_both_nodes(on_both, tmp_path):
    user_venv(tmp_path / "venv")
    repo = Repo(tmp_path / "repo")
    good, bad = (repo.commit({"settings/__init__.py": f"SCALE = {it}"}) for it in (1, 2))
    (script := tmp_path / "train.py").write_text(_TRAINING)
    flags = ["--repo", repo.path, "--train", script, "--no-explain", "--repro-rate=1", "--steps=2"]
    ran = on_both("bisect", good, bad, *flags)
    assert ran.blamed == [bad]
    assert "on 2 ranks" in ran.unwrapped


@pytest.mark.e2e
def test_horovods_gloo_spans_the_nodes(ssh_fleet, stack):
    reads = [cache_root(), stack.directory]
    hosts = ssh_fleet(Host("a", reads=reads), Host("b", reads=reads))
    flags = ["--ssh=a,b", "--nodes=2", "--ranks=4", "--probe=allreduce/sum"]
    ran = stack.probe(*flags, env=hosts.variables)
    (check,) = checks_of(ran).values()
    assert (check["verdict"], check["proof"]["nodes"]) == ("pass", "2")
