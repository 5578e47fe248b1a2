"""Whole runs with `--ssh`, on four real hosts."""

import os
import signal
import subprocess
import sys
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import STACKBISECT, Ran, stackbisect
from tests.support.horovod import CPU_CELL
from tests.support.overlays import install, only_these, wheel
from tests.support.repositories import Repo
from tests.support.sshd import BARE, Host
from tests.support.venvs import site_of, user_venv
from tests.support.waiting import wait_until

NAMES = ("gpu1", "gpu2", "gpu3", "gpu4")
QUICK = ("--no-explain", "--repro-rate=1")
# The first run to find `hold` takes it, and waits until it is let go.
HOLD = """\
if mv $BOARD/hold $BOARD/held 2>/dev/null; then
    hostname >$BOARD/name; mv $BOARD/name $BOARD/holder
    while [ -e $BOARD/held ]; do sleep 0.1; done
fi
"""
RANKS = f"""
import os, socket, torch, torch.distributed as dist
from averaging import average
dist.init_process_group("gloo")
hosts = [None, None]
dist.all_gather_object(hosts, socket.gethostname())
assert hosts[0] != hosts[1]
os.system({HOLD!r})
mean = average(torch.tensor([dist.get_rank() + 1.0]))
assert mean.item() == 1.5, "the mean is wrong"
"""
AVERAGE = """
import torch.distributed as dist
def average(tensor):
    dist.all_reduce(tensor)
    return tensor / {}
"""


class Site:
    """A user's machine and four hosts. They share the `board`, and what is in `installed`."""

    def __init__(self, directory, start, installed):
        self.directory, self.out, self.board = directory, directory / "out", directory / "board"
        self.board.mkdir()
        same = {"shares": [self.board], "variables": {"BOARD": str(self.board)}}
        base = [sys.base_prefix] * (sys.base_prefix != "/usr")
        self.fleet = start(*(Host(it, reads=[*base, *installed], **same) for it in NAMES))
        self.env = {"PATH": f"{directory}/venv/bin:{self.fleet.variables['PATH']}"}
        self.repo = Repo(directory / "repo")

    def run(self, *arguments):
        return stackbisect(*arguments, out=self.out, env=self.env, cwd=self.directory)

    @contextmanager
    def started(self, *arguments):
        command = [*STACKBISECT, *map(str, arguments), f"--out={self.out}"]
        with (self.directory / "said").open("w") as said:
            streams = {"stdout": said, "stderr": said, "env": os.environ | self.env}
            (self.board / "hold").touch()
            with subprocess.Popen(command, cwd=self.directory, **streams) as self.process:
                try:
                    yield self.process
                finally:
                    self.process.kill()

    def holder(self):
        """Waits until a check is held, and returns its host."""
        file = self.board / "holder"
        wait_until(lambda: file.exists() or self.process.poll() is not None, 300)
        assert file.exists(), (self.directory / "said").read_text()
        name = file.read_text().strip()
        file.unlink()
        return name

    def finish(self):
        code, text = self.process.wait(900), (self.directory / "said").read_text()
        print(text)
        assert "Traceback" not in text
        return Ran(code, text, self.out)

    def leftovers(self):
        fleet, work = self.fleet, ".cache/stackbisect-node/work/*"
        files = [it for name in NAMES for it in fleet.home(name).glob(work)]
        return files + [
            it for name in NAMES for it in fleet.processes(name) + fleet.connections(name)
        ]


@pytest.fixture
def site(ssh_fleet, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    return Site(tmp_path, ssh_fleet, [])


def history(repo, length, first_bad):
    broken = [{"broken": "yes"} if it >= first_bad else {} for it in range(length)]
    return [repo.commit({"number": str(at), **it}) for at, it in enumerate(broken)]


@pytest.mark.e2e
def test_torch_on_two_nodes_names_the_commit_despite_a_cut_and_a_dead_host(ssh_fleet, tmp_path):
    pth = site_of(user_venv(tmp_path / "venv")) / "shared.pth"
    site = Site(tmp_path, ssh_fleet, [Path(pth.read_text().strip()).parents[2]])
    good = site.repo.commit({"averaging.py": AVERAGE.format(2), "ranks.py": RANKS})
    site.repo.commit({"README": "averages"})
    bad = site.repo.commit({"averaging.py": AVERAGE.format(1)})
    site.repo.commit({"README": "still averages"})
    (hosts := tmp_path / "hostfile").write_text("gpu[1-4] slots=1\n")
    where = ["--repo", site.repo.path, f"--ssh=@{hosts}", "--nodes=2"]
    check = "--run=RANK=$NODE_RANK WORLD_SIZE=2 python ranks.py"
    with site.started("bisect", good, "HEAD", *where, check, *QUICK):
        site.fleet.cut(cut := site.holder())
        wait_until(lambda: site.fleet.connections(cut))
        (site.board / "held").unlink()
        wait_until(lambda: b"trial-ran" in (site.out / "journal.jsonl").read_bytes())
        (site.board / "hold").touch()
        site.fleet.kill(dead := site.holder())
        ran = site.finish()
    assert (ran.code, ran.blamed) == (0, [bad])
    assert "the mean is wrong" in ran.text
    trials = [[node["name"] for node in it["nodes"]] for it in ran.events("trial-ran")]
    assert cut in trials[0] and dead not in trials[-1]
    assert {len(it) for it in trials} == {2}


def test_a_secret_is_on_no_command_line_and_ctrl_c_leaves_nothing(site):
    secret = f"hf_{os.urandom(17).hex()}"
    site.env["HF_TOKEN"] = secret
    commits = history(site.repo, 3, 1)
    check = f"printenv HF_TOKEN >$BOARD/token; setsid sleep 600 & {HOLD}"
    flags = ["--repo", site.repo.path, "--ssh=gpu[1-4]", "--nodes=2", "--env=HF_TOKEN"]
    with site.started("bisect", commits[0], "HEAD", *flags, "--run", check) as process:
        site.holder()
        there = [it for name in NAMES for it in site.fleet.processes(name)]
        lines = []
        for each in (*there, *psutil.Process(process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(each.cmdline()))
        files = [it for name in NAMES for it in site.fleet.home(name).rglob("*") if it.is_file()]
        stored = [it for it in files if secret.encode() in it.read_bytes()]
        wait_until(lambda: (site.board / "token").read_text().strip() == secret)
        process.send_signal(signal.SIGINT)
        assert site.finish().code == 130
    assert any("printenv" in it for it in lines) and any("BatchMode" in it for it in lines)
    assert not [it for it in lines if secret in it] and files and not stored
    wait_until(lambda: not site.leftovers(), 20)


def test_a_host_whose_key_is_not_known_is_refused(site):
    site.fleet.known_hosts.write_text("")
    commits = history(site.repo, 2, 1)
    ran = site.run("bisect", *commits, "--repo", site.repo.path, "--ssh=gpu1", "--run=true")
    assert ran.code == 3
    assert "gpu1 cannot be reached" in ran.unwrapped and "`ssh gpu1`" in ran.unwrapped
    assert not site.fleet.known_hosts.read_text() and not any(site.fleet.home("gpu1").iterdir())


def test_trials_run_side_by_side_and_resume_finds_them_again(site):
    commits = history(site.repo, 7, 4)
    # The fifth trial waits until one has run on another host. An earlier one could wait for ever,
    # since it may have taken the host to which the bad end's repeat is bound.
    check = f"""echo $(cat number) $(hostname) >>$BOARD/runs
    if [ $(wc -l <$BOARD/runs) -gt 4 ]; then
        touch $BOARD/on-$(hostname)
        until [ $(ls $BOARD/on-* | wc -l) -gt 1 ]; do sleep 0.1; done
        {HOLD}
    fi
    [ ! -e broken ] || {{ echo "error: the sum is wrong"; exit 1; }}"""
    flags = ["--repo", site.repo.path, "--ssh=gpu[1-4]", "--jobs=2", "--run", check, *QUICK]
    flags.append("--timeout=120")
    with site.started("bisect", commits[0], "HEAD", *flags) as process:
        site.holder()
        process.kill()
    (site.board / "held").unlink()
    resumed = stackbisect("resume", site.out, env=site.env, cwd=site.directory)
    ran = Ran(resumed.code, resumed.text, site.out)
    assert ran.blamed == [commits[4]] and "picking up" in ran.text
    assert len((site.board / "runs").read_text().splitlines()) == len(ran.events("trial-ran"))
    wait_until(lambda: not site.leftovers(), 20)


def test_the_cells_of_a_matrix_run_side_by_side(site):
    commit = site.repo.commit({"file": ""})
    (site.directory / "project.toml").write_text('name = "plain"\nrepository = "repo"\n')
    axes = f'[axes]\npython = "3.{sys.version_info.minor}"\nenv.CELL = [1, 2, 3, 4]\n'
    (site.directory / "matrix.toml").write_text(axes)
    check = "touch $BOARD/$(hostname); until [ $(ls $BOARD | wc -l) = 4 ]; do sleep 0.1; done"
    files = ["--project=project.toml", "--matrix=matrix.toml", "--runtime=host"]
    ran = site.run("matrix", commit, *files, "--ssh=gpu[1-4]", "--timeout=120", "--run", check)
    assert ran.code == 0
    assert sorted(it["nodes"][0]["name"] for it in ran.events("trial-ran")) == list(NAMES)


@pytest.mark.e2e
def test_releases_over_a_venv_are_searched_on_a_host_with_no_python(ssh_fleet, tmp_path):
    fleet, index = ssh_fleet(Host("bare", BARE)), tmp_path / "index"
    releases = [wheel(index, "sb-sums", f"1.{it}") for it in range(3)]
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", tmp_path / "venv"])
    install(python := tmp_path / "venv/bin/python", releases[2])
    check = "import sb_sums\nassert sb_sums.version < '1.1', 'the sum is wrong'\n"
    (tmp_path / "check.py").write_text(check)
    flags = ["--python", python, "--ssh=bare", f"--run=python {tmp_path}/check.py", *QUICK]
    ran = stackbisect(
        *("bisect", "--axis", "sb-sums", "1.0", "1.2", *flags),
        out=tmp_path / "out",
        env=fleet.variables | only_these(index),
        cwd=tmp_path,
    )
    assert ran.code == 0 and ran.result["headline"] == "sb-sums 1.1 is the culprit"
    assert {it["nodes"][0]["name"] for it in ran.events("trial-ran")} == {"bare"}


@pytest.mark.e2e
@pytest.mark.parametrize("build", ["cp -r src/sums $SITE/", "echo $PWD/src >$SITE/sums.pth"])
def test_a_build_that_installs_into_the_venv_reaches_the_host(site, build):
    site.env["SITE"] = str(site_of(site.directory / "venv/bin/python"))
    files = {"pyproject.toml": '[project]\nname = "sums"\n', "src/sums/__init__.py": "n = 1"}
    good = site.repo.commit(files)
    bad = site.repo.commit({"src/sums/__init__.py": "n = 2"})
    site.repo.commit({"README": ""})
    check = "--run=python -c 'import sums; assert sums.n == 1'"
    flags = ["--repo", site.repo.path, "--ssh=gpu1", "--build", build, check, *QUICK]
    assert site.run("bisect", good, "HEAD", *flags).blamed == [bad]


@pytest.mark.e2e
def test_a_conda_cell_and_its_build_run_on_a_host_with_no_python(ssh_fleet, tmp_path):
    fleet, repo = ssh_fleet(Host("bare", BARE)), Repo(tmp_path / "repo")
    source = '#include <string>\nextern "C" int answer() {{ return std::stoi("{}"); }}\n'
    check = "import ctypes, ssl, torch\nanswer = ctypes.CDLL('./libanswer.so').answer()\n"
    check += "assert torch.tensor(answer).item() == 42, 'the answer is wrong'\n"
    good = repo.commit({"answer.cc": source.format(42), "check.py": check})
    bad = repo.commit({"answer.cc": source.format(41)})
    build = "--build=g++ -shared -fPIC -o libanswer.so answer.cc"
    flags = ["--repo", repo.path, f"--cell={CPU_CELL}", "--runtime=conda", "--ssh=bare", *QUICK]
    ran = stackbisect(
        *("bisect", good, bad, *flags, build, "--run=python check.py"),
        out=tmp_path / "out",
        env=fleet.variables,
        cwd=tmp_path,
    )
    assert ran.blamed == [bad] and "the answer is wrong" in ran.text
    assert fleet.run("bare", "find / -xdev -user guest -prune").split() == ["/home/guest"]
