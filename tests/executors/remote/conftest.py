import os
import subprocess
import sys
import venv
from contextlib import contextmanager

import pytest

from tests.support.commands import STACKBISECT, Ran, stackbisect
from tests.support.repositories import Repo
from tests.support.sshd import Host
from tests.support.waiting import wait_until

# Each run leaves a line. The first to find `hold` takes it, and waits until it is let go.
_CHECK = """\
is_held=$(mv $BOARD/hold $BOARD/held 2>/dev/null && echo yes)
echo "$(cat number) $(hostname) $CUDA_VISIBLE_DEVICES" >> $BOARD/runs
[ ! -e litter ] || { echo "error: an earlier run's litter"; exit 1; }
touch litter
if [ "$is_held" ]; then
    hostname > $BOARD/holder.partial; mv $BOARD/holder.partial $BOARD/holder
    while [ -e $BOARD/held ]; do sleep 0.1; done
fi
[ ! -e broken ] && [ ! -e $BOARD/bad-$(hostname) ] || { echo "error: the sum is wrong"; exit 1; }
"""


class Bench:
    """A small repository, and hosts that share nothing with this machine but the `board`."""

    def __init__(self, directory, hosts, board):
        self.directory, self.out, self.hosts, self.board = (
            directory,
            directory / "out",
            hosts,
            board,
        )
        venv.create(directory / "venv", symlinks=True)
        self.env = {"PATH": f"{directory}/venv/bin:{hosts.variables['PATH']}"}
        self.repo = Repo(directory / "repo")
        self.commits = [
            self.repo.commit({"number": str(it), **({"broken": "yes"} if it >= 3 else {})})
            for it in range(6)
        ]
        (directory / "project.toml").write_text('name = "plain"\nrepository = "repo"\n')
        self.check = ["--run", _CHECK]

    def bisect(self, *flags):
        ends = [self.commits[0], "HEAD", "--repo", self.repo.path]
        return ["bisect", *ends, *self.check, "--no-explain", "--repro-rate=1", *flags]

    def matrix(self, *flags):
        where = ["--project", self.directory / "project.toml", "--runtime=host"]
        return ["matrix", self.commits[0], *where, *self.check, *flags]

    @property
    def runs(self):
        """Each run's commit number and host, and any GPUs."""
        return [line.split() for line in (self.board / "runs").read_text().splitlines()]

    @property
    def logs(self):
        return "".join(log.read_text() for log in sorted(self.out.glob("logs/*.log")))

    @property
    def leftovers(self):
        """The processes and the launches' files on the hosts."""
        names, work = self.hosts.names, ".cache/stackbisect-node/work/*"
        files = [it for name in names for it in self.hosts.home(name).glob(work)]
        return files + [it for name in names for it in self.hosts.processes(name)]

    def run(self, arguments):
        out = None if arguments[0] == "resume" else self.out
        ran = stackbisect(*arguments, out=out, env=self.env, cwd=self.directory, timeout=600)
        return Ran(ran.code, ran.text, self.out)

    @contextmanager
    def held(self, arguments):
        """Gives the running command, once a check is waiting on the host `holder`."""
        (self.board / "hold").touch()
        command = [*STACKBISECT, *map(str, arguments), f"--out={self.out}"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env, holder = os.environ | self.env, self.board / "holder"
        with subprocess.Popen(command, env=env, cwd=self.directory, **streams) as process:
            try:
                wait_until(lambda: holder.exists() or process.poll() is not None)
                assert holder.exists(), process.stdout.read()
                self.holder = holder.read_text().strip()
                yield process
            finally:
                process.kill()

    def let_go(self):
        (self.board / "held").unlink()

    def finish(self, process):
        text = process.communicate(timeout=600)[0]
        print(text)
        assert "Traceback" not in text
        return Ran(process.returncode, text, self.out)


@pytest.fixture
def bench(ssh_fleet, tmp_path):
    (board := tmp_path / "board").mkdir()
    same = {"shares": [board], "reads": [sys.base_prefix] * (sys.base_prefix != "/usr")}
    hosts = [Host(name, variables={"BOARD": str(board)}, **same) for name in ("a", "b", "c")]
    return Bench(tmp_path, ssh_fleet(*hosts), board)
