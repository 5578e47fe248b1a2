"""Whole commands on the real cluster, whose pods see none of this machine's files."""

import os
import signal
import subprocess
import venv
from contextlib import contextmanager

import pytest
import yaml

from tests.runtimes.docker.stand_ins import company_base
from tests.runtimes.docker.tiny_project import make_tiny_project
from tests.support.commands import STACKBISECT, Ran, stackbisect
from tests.support.kubernetes.cluster import CORE
from tests.support.repositories import Repo
from tests.support.venvs import site_of

# A trial waits here until the test opens the gate, so the test can disturb it in mid-run.
GATE = "touch ~/waiting; until [ -e ~/open ]; do sleep 0.1; done"
TRAIN = f"""\
import os, torch, torch.distributed as dist
from scale import SCALE

dist.init_process_group("gloo", rank=int(os.environ["NODE_RANK"]), world_size=2)
nodes = [None, None]
dist.all_gather_object(nodes, os.environ["NODE_NAME"])
assert sorted(nodes) == ["node1", "node2"]
os.system({GATE!r})
gradient = torch.ones(1) * SCALE
dist.all_reduce(gradient)
assert gradient.item() == 1, "the gradients are summed"
"""
SECRET = "hf_aB3dE5fG7hI9jK1lM3nO5pQ7"


class Bench:
    """A repository whose third commit is bad, and commands whose trials wait at the gate.

    They build with `python`, whose torch is not that of the pods' image.
    """

    def __init__(self, kubernetes, directory):
        self._kubernetes, self._directory, self.out = kubernetes, directory, directory / "out"
        self.template = kubernetes.template(directory / "pod.yaml")
        repo = Repo(directory / "a repository")
        changes = {0: {"scale.py": "SCALE = 0.5", "train.py": TRAIN}, 2: {"scale.py": "SCALE = 1"}}
        commits = repo.line(4, changes)
        self.culprit = commits[2]
        self.bisect = ["bisect", commits[0], commits[-1], "--repo", repo.path, "--runtime=host"]
        self.bisect += ["--repro-rate=1", "--confidence=0.8", "--no-explain", "--out", self.out]
        self.bisect += ["--kubernetes-config", self.template]
        venv.create(directory / "venv", symlinks=True)
        self.python = directory / "venv/bin/python"
        (site_of(self.python) / "torch.py").write_text("__version__ = '1.0+ours'")

    @contextmanager
    def started(self, *arguments):
        argv, path = [*STACKBISECT, *map(str, arguments)], os.environ["PATH"]
        env = os.environ | {"PATH": f"{self.python.parent}:{path}", "HF_TOKEN": SECRET}
        with (
            (self._directory / "log").open("w") as log,
            subprocess.Popen(argv, env=env, stdout=log, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.kill()
                print((self._directory / "log").read_text())

    def waiting(self, process, count=1):
        """Returns the pods at the gate, by their UID, once there are so many."""

        def found():
            assert process.poll() is None
            return len(homes := self._at_the_gate()) >= count and homes

        return self._kubernetes.wait_until(found)

    def finish(self, process, leaving=()):
        """Opens the gate of every pod but those in `leaving`, until the command ends."""

        def has_ended():
            for uid, home in self._at_the_gate().items():
                if uid not in leaving:
                    (home / "open").touch()
            return process.poll() is not None

        self._kubernetes.wait_until(has_ended, 900)
        assert not self._kubernetes.jobs()
        return Ran(process.returncode, (self._directory / "log").read_text(), self.out)

    def _at_the_gate(self):
        homes = self._kubernetes.empty_dirs("stackbisect-home").items()
        return {uid: it for uid, it in homes if (it / "waiting").exists() > (it / "open").exists()}


@pytest.fixture
def bench(kubernetes, tmp_path):
    return Bench(kubernetes, tmp_path)


@pytest.mark.e2e
def test_torch_on_two_nodes_names_the_commit_though_a_pod_is_deleted(kubernetes, bench):
    bench.python = kubernetes.python
    with bench.started(*bench.bisect, "--nodes=2", "--run", "python train.py") as process:
        first = bench.waiting(process, 2)  # This is a trial of one of the ends.
        victim = next(it for it in kubernetes.pods() if it["metadata"]["uid"] in first)
        kubernetes.admin("DELETE", f"{CORE}/pods/{victim['metadata']['name']}")
        ran = bench.finish(process, leaving=first)
    assert (ran.code, ran.blamed) == (0, [bench.culprit])
    assert "which was deleted; trying again" in ran.unwrapped
    trials = ran.events("trial-ran")
    assert {it["observation"]["verdict"] for it in trials} == {"pass", "wrong"}
    assert all([it["name"] for it in trial["nodes"]] == ["node1", "node2"] for trial in trials)


def test_a_cut_connection_and_kill_9_cost_no_trial(kubernetes, bench):
    is_ours = "python -c 'import torch; print(torch.__version__)' | grep ours"
    check = f"{GATE}; test ${{#HF_TOKEN}} = {len(SECRET)} && {is_ours} && grep -q 0.5 scale.py"
    with bench.started(*bench.bisect, "--env=HF_TOKEN", "--run", check) as process:
        ((uid, home),) = bench.waiting(process).items()
        (pod,) = (it for it in kubernetes.pods() if it["metadata"]["uid"] == uid)
        assert SECRET not in str([pod, kubernetes.jobs()])
        kubernetes.api.cut()
        (home / "open").touch()
        (uid,) = bench.waiting(process)
        (pod,) = (it for it in kubernetes.pods() if it["metadata"]["uid"] == uid)
    with bench.started("resume", bench.out) as process:
        ran = bench.finish(process)
    assert (ran.code, ran.blamed) == (0, [bench.culprit]) and "infra" not in ran.text
    assert pod["metadata"]["labels"]["job-name"] in [it["job"] for it in ran.events("trial-ran")]


def test_ctrl_c_leaves_nothing(kubernetes, bench):
    with bench.started(*bench.bisect, "--nodes=2", "--run", GATE) as process:
        held = bench.waiting(process, 2)
        process.send_signal(signal.SIGINT)
        assert bench.finish(process, leaving=held).code == 130
    kubernetes.wait_until(lambda: not kubernetes.pods())


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("template", "said"),
    [
        ({"container": {"image": "localhost/absent", "imagePullPolicy": "Never"}}, "cannot pull"),
        ({"nodeSelector": {"pool": "absent"}}, "didn't match Pod's node affinity/selector"),
    ],
    ids=["pull", "unschedulable"],
)
def test_a_job_that_cannot_start_blames_no_commit(kubernetes, bench, template, said):
    kubernetes.template(bench.template, annotations={"stackbisect/stuck-seconds": 1}, **template)
    with bench.started(*bench.bisect, "--run=true") as process:
        ran = bench.finish(process)
    assert ran.code == 3 and said in ran.unwrapped
    assert not ran.blamed


def test_probe_checks_the_stack_of_the_image_across_nodes(bench):
    flags = ["--kubernetes-config", bench.template, "--nodes=2", "--device=cpu"]
    ran = stackbisect("probe", *flags, "--probe=torch/allreduce-sum", out=bench.out)
    assert ran.code == 0 and "node1, node2: passed" in (bench.out / "summary.md").read_text()


def test_a_dry_run_needs_no_cluster(tmp_path):
    flags = ["--kubernetes", "--nodes=2", "--ranks=16", "--dry-run"]
    ran = stackbisect("bisect", "a", "b", *flags, env={"KUBECONFIG": str(tmp_path / "absent")})
    job = yaml.safe_load(ran.text)["spec"]
    (container,) = job["template"]["spec"]["containers"]
    assert (job["completions"], container["resources"]["limits"]) == (2, {"nvidia.com/gpu": 8})


@pytest.mark.e2e
def test_the_nodes_pull_the_cells_image_by_its_digest(
    kubernetes, bench, on_docker, tmp_path, monkeypatch
):
    monkeypatch.delenv("STACKBISECT_BASE_IMAGE")
    flags = make_tiny_project(tmp_path).flags(f'id = "own"\nimage = "{company_base(on_docker)}"')
    flags += ["--runtime=docker", "--store", kubernetes.store, "--out", bench.out]
    kubernetes.template(bench.template, {"volumeMounts": []}, volumes=[])
    flags += ["--kubernetes-config", bench.template, "--repro-rate=1", "--no-explain"]
    check = f"{GATE}; python3 -c 'import torch' && greet | grep 'hello from v1'"
    with bench.started("bisect", "v1", "v2", *flags, "--run", check) as process:
        (uid,) = bench.waiting(process)
        (pod,) = (it for it in kubernetes.pods() if it["metadata"]["uid"] == uid)
        assert pod["spec"]["containers"][0]["image"].startswith(f"{kubernetes.store}@sha256:")
        ran = bench.finish(process)
    assert ran.code == 0 and len(ran.blamed) == 1
