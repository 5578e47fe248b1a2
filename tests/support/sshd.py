"""Real sshd hosts, private to the tests. Each has its own name, network stack, processes and files.

They are joined by a bridge that has no link to this machine's network. A host sees the system's
programs, read-only, and nothing else of this machine unless it `shares` it. The `ssh` that
`variables` put first on PATH is the system's, started on that bridge with the fleet's config.

    fleet = ssh_fleet(Host("a"), Host("b", BARE), Host("c", TORCH, shares=[directory]))
    subprocess.run(["ssh", "a", "hostname"], env=os.environ | fleet.variables)
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.support.venvs import site_of, user_venv
from tests.support.waiting import has_ended, wait_until

PLAIN = "plain"
"""The system's programs, with its python3 and no torch. One logs in as root."""
BARE = "bare"
"""BusyBox and no Python. One logs in as `guest`, who may not make user namespaces."""
TORCH = "torch"
"""Like PLAIN, with a venv in /opt/venv that has torch and is first on PATH."""

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("ssh", "sshd", "ssh-keygen", "busybox", "ip", "tc", "unshare", "nsenter", "chroot")
_GUEST = 1000
_LIBRARIES = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
_SSHD_CONFIG = """\
HostKey /etc/ssh/key
AuthorizedKeysFile /etc/ssh/authorized
Port 22
Port 2222
PidFile /run/sshd.pid
StrictModes no
UsePAM no
KbdInteractiveAuthentication no
MaxStartups 100
SetEnv {variables}
"""


@dataclass(frozen=True)
class Host:
    """`shares` are this machine's directories that it has at the same paths, and `reads` the same
    but read-only. `home` is a directory to mount as its home, as over NFS. `variables` are those of
    each login, and `shell` is the login shell."""

    name: str
    kind: str = PLAIN
    shares: Sequence[Path] = ()
    reads: Sequence[Path] = ()
    home: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    shell: str = "/bin/sh"

    @property
    def user(self):
        return "guest" if self.kind == BARE else "root"

    @property
    def home_there(self):
        return "/home/guest" if self.kind == BARE else "/home/admin"


class SshFleet:
    """`config` and `known_hosts` are the user's files, which a test may change. `addresses` has
    each host's, which the others also know by its name."""

    def __init__(self, directory, hosts, cleanup):
        self.directory, self._cleanup = directory, cleanup
        self.hosts = {it.name: it for it in hosts}
        self.addresses = {name: f"10.98.0.{at}" for at, name in enumerate(self.hosts, start=2)}
        self.config, self.known_hosts = directory / "config", directory / "known_hosts"
        self.variables = {"PATH": f"{directory}/bin:{os.environ['PATH']}"}
        self._log = cleanup.enter_context((directory / "log").open("w"))
        self._first = {}  # The first process of each running host.
        self._booted, self._boots = {}, 0

    @property
    def names(self):
        return list(self.hosts)

    def files(self, name):
        """Returns a host's `/` as this machine sees it, without its mounts. A program put in
        `opt/bin` is first on the host's PATH."""
        return self.directory / "hosts" / name

    def home(self, name):
        host = self.hosts[name]
        return host.home or self.files(name) / host.home_there[1:]

    def run(self, name, script):
        """Runs a shell script on a host as root, without ssh, and returns what it prints."""
        enter = ["nsenter", f"--target={self._first[name].pid}", "--all", "--root", "--wd"]
        return self._call(*enter, "/bin/sh", "-c", script)

    def processes(self, name):
        """Returns the processes on a host that logins have started, apart from sshd's own."""
        return [it for it, program in self._logins(name) if not program.startswith("sshd")]

    def connections(self, name):
        """Returns the processes that serve the connections to a host."""
        return [it for it, program in self._logins(name) if program.startswith("sshd")]

    def cut(self, name):
        """Breaks every ssh connection to a host. What they have detached goes on."""
        for process in self.connections(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def unplug(self, name, plugged=False):
        """Drops all of a host's packets, without a word to its peers."""
        self._on_network(name, "ip", "link", "set", "eth0", "up" if plugged else "down")

    def kill(self, name):
        """Ends all of a host's processes at once. Its files stay, and `start` boots it again."""
        first = self._first.pop(name)
        with suppress(psutil.NoSuchProcess):
            first.send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(first.pid))

    def shape(self, one, other, megabits):
        """Limits the link between two hosts in both directions. None lifts their limits."""
        for name, peer in ((one, other), (other, one)):
            number = self.names.index(peer) + 1
            with suppress(subprocess.CalledProcessError):
                verb = "add" if megabits else "delete"
                self._on_network(name, *f"tc qdisc {verb} dev eth0 root handle 1: htb".split())
            if megabits:
                rate = f"classid 1:{number} htb rate {megabits}mbit quantum 60000"
                match = f"u32 match ip dst {self.addresses[peer]}/32 flowid 1:{number}"
                for words in (f"class replace dev eth0 parent 1: {rate}",
                              f"filter add dev eth0 parent 1: protocol ip {match}"):  # fmt: skip
                    self._on_network(name, "tc", *words.split())

    def start(self, *names):
        """Boots hosts, and waits until they accept logins."""
        for name in names:
            self._boot(self.hosts[name])
        for name in names:
            ready = self.files(name) / "run/sshd.pid"
            wait_until(lambda: ready.exists() or has_ended(self._first[name].pid))  # noqa: B023
            assert ready.exists(), (self.directory / "log").read_text()[-1500:]
            wait_until(lambda: len(self._first[name].children()) == 2)  # noqa: B023
            self._booted[name] = self._first[name].children()

    def set_up(self):
        self._hub = self._hold("unshare", "--net", "cat")
        own = Path("/proc/self/ns/net").readlink()
        wait_until(
            lambda: self._hub.poll() or Path(f"/proc/{self._hub.pid}/ns/net").readlink() != own
        )
        self._in_hub = ["nsenter", f"--target={self._hub.pid}", "--net"]
        bridge = "link add hub type bridge\naddress add 10.98.0.1/24 dev hub\nlink set hub up\n"
        self._call(*self._in_hub, "ip", "-batch", "-", input=f"link set lo up\n{bridge}")
        self._configure_client()
        for host in self.hosts.values():
            self._install(host)
        self.start(*self.hosts)

    def _configure_client(self):
        directory = self.directory
        self._make_key(directory / "key")
        lines = [
            f"Host {name}\n  HostName {self.addresses[name]}\n  User {host.user}\n"
            for name, host in self.hosts.items()
        ]
        files = {"IdentityFile": directory / "key", "UserKnownHostsFile": self.known_hosts}
        lines += ["Host *\n", *(f'  {name} "{path}"\n' for name, path in files.items())]
        lines += ["  IdentitiesOnly yes\n  IdentityAgent none\n  GlobalKnownHostsFile /dev/null\n"]
        lines += ["  KexAlgorithms curve25519-sha256\n  Ciphers aes128-gcm@openssh.com\n"]
        self.config.write_text("".join(lines))
        (directory / "bin").mkdir()
        nsenter = [shutil.which("nsenter"), *self._in_hub[1:]]
        program = shlex.join([*nsenter, shutil.which("ssh"), "-F", str(self.config)])
        (directory / "bin/ssh").write_text(f'#!/bin/sh\nexec {program} "$@"\n')
        (directory / "bin/ssh").chmod(0o755)

    def _install(self, host):
        root = self.files(host.name)
        folders = ["etc/ssh", "run/sshd", "opt/bin", "usr/bin", "usr/sbin", "proc", "sys", "dev"]
        for folder in (*folders, "tmp", "var/tmp", host.home_there[1:]):
            (root / folder).mkdir(parents=True)
        for folder in ("tmp", "var/tmp"):
            (root / folder).chmod(0o1777)
        for folder in ("bin", "sbin", "lib", "lib64"):
            (root / folder).symlink_to(f"usr/{folder}")
        number = _GUEST if host.kind == BARE else 0
        os.chown(self.home(host.name), number, number)
        self._make_key(root / "etc/ssh/key")
        with self.known_hosts.open("a") as known:
            address, key = self.addresses[host.name], (root / "etc/ssh/key.pub").read_text()
            known.write(f"{address},[{address}]:2222 {key}")
        path = "/opt/bin:/opt/venv/bin:/usr/bin:/usr/sbin"
        variables = [f'"{name}={it}"' for name, it in {"PATH": path, **host.variables}.items()]
        names = "".join(f"{address} {name}\n" for name, address in self.addresses.items())
        texts = {
            "passwd": f"{host.user}:*:{number}:{number}::{host.home_there}:{host.shell}\n"
            "sshd:*:65533:65534::/run/sshd:/bin/false\n",
            "group": f"{host.user}:*:{number}:\n",
            "hosts": f"127.0.0.1 localhost\n{names}",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "ssh/authorized": (self.directory / "key.pub").read_text(),
            "ssh/config": _SSHD_CONFIG.format(variables=" ".join(variables)),
        }
        for name, text in texts.items():
            (root / "etc" / name).write_text(text)
        if host.kind == BARE:
            shutil.copy(shutil.which("busybox"), root / "usr/bin")
            shutil.copy(shutil.which("sshd", path=_PATH), root / "usr/sbin")
            for applet in set(self._call("busybox", "--list").split()) - {"busybox"}:
                (root / "usr/bin" / applet).symlink_to("busybox")
        else:
            shutil.copy("/etc/ld.so.cache", root / "etc")

    def _mounts(self, host):
        """Returns the directories that the host has of this machine: source, target and mode."""
        system = ["/usr", "/etc/alternatives"]
        if host.kind == BARE:
            system = [_LIBRARIES, "/usr/lib64", "/usr/lib/openssh"]
        mounts = [(it, it, "ro") for it in (*system, *host.reads) if os.path.exists(it)]  # noqa: PTH110
        if host.kind == TORCH:
            venv = self.files(host.name) / "opt/venv"
            shutil.rmtree(venv, ignore_errors=True)
            pth = site_of(user_venv(venv)) / "shared.pth"
            mounts += [(pth.read_text().strip(), "/opt/packages", "ro")]
            mounts += [(sys.base_prefix, sys.base_prefix, "ro")] * (sys.base_prefix != "/usr")
            pth.write_text("/opt/packages\n")
        mounts += [(host.home, host.home_there, "rw")] if host.home else []
        return [*mounts, *((it, it, "rw") for it in host.shares)]

    def _boot(self, host):
        root = self.files(host.name)
        (root / "run/sshd.pid").unlink(missing_ok=True)
        lines = ["set -e", f"hostname {host.name}", f"cd {shlex.quote(str(root))}"]
        for source, target, mode in self._mounts(host):
            (root / str(target)[1:]).mkdir(parents=True, exist_ok=True)
            lines.append(shlex.join(["mount", "--bind", "-o", mode, str(source), f".{target}"]))
        lines += [
            "mount -t proc proc proc; mount -t sysfs -o ro sys sys; mount -t tmpfs dev dev",
            "cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev",
            "ln -s /proc/self/fd dev/fd; mkdir -m 1777 dev/shm",
            "ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr",
            "read plugged",
            f"ip address add {self.addresses[host.name]}/24 dev eth0",
            "ip link set lo up; ip link set eth0 up",
            # The host ends with its input, so even tests that are killed leave nothing.
            'exec env -i "$(command -v chroot)" . /bin/sh -c \''
            "/usr/sbin/sshd -D -e -f /etc/ssh/config & /bin/cat >/dev/null; exit'",
        ]
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
        holder = self._hold("unshare", *spaces, "sh", "-c", "\n".join(lines))
        first = wait_until(lambda: holder.poll() or psutil.Process(holder.pid).children())
        assert holder.returncode is None, (self.directory / "log").read_text()[-1500:]
        self._first[host.name], self._boots = first[0], self._boots + 1
        # A host that boots again keeps its hardware address, which its peers remember.
        hardware = f"02:00:00:00:00:{self.names.index(host.name) + 2:02x}"
        peer = f"peer name eth0 address {hardware} netns {first[0].pid}"
        plug = f"link add v{self._boots} up master hub type veth {peer}\n"
        self._call(*self._in_hub, "ip", "-batch", "-", input=plug)
        holder.stdin.write(b"\n")
        holder.stdin.flush()

    def _logins(self, name):
        """Returns each live process with its program's name, but for those of the boot."""
        found = []
        for process in self._first[name].children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process not in self._booted[name] and not has_ended(process.pid):
                    found.append((process, process.name()))
        return found

    def _on_network(self, name, *argv):
        self._call("nsenter", f"--target={self._first[name].pid}", "--net", *argv)

    def _make_key(self, file):
        self._call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(file))

    def _call(self, *argv, input=""):
        streams = {"input": input, "stderr": self._log, "text": True}
        return subprocess.check_output(argv, env={"PATH": _PATH}, **streams).strip()

    def _hold(self, *argv):
        """Starts a process that ends when its input does."""
        streams = {"stdin": subprocess.PIPE, "stdout": self._log, "stderr": self._log}
        process = subprocess.Popen(argv, env={"PATH": _PATH}, start_new_session=True, **streams)
        return self._cleanup.enter_context(process)


def _fleets(tmp_path_factory):
    if missing := [it for it in _PROGRAMS if not shutil.which(it, path=_PATH)]:
        pytest.skip(f"the ssh hosts need {missing[0]}, which is not installed")
    if os.geteuid():
        pytest.skip("the ssh hosts need root")
    with ExitStack() as cleanup:

        def start(*hosts):
            directory = tmp_path_factory.mktemp("ssh")
            cleanup.callback(shutil.rmtree, directory / "hosts", ignore_errors=True)
            fleet = SshFleet(directory, hosts, cleanup)
            fleet.set_up()
            return fleet

        yield start


@pytest.fixture
def ssh_fleet(tmp_path_factory):
    """A function that starts a fleet of the hosts that it is given, for one test."""
    yield from _fleets(tmp_path_factory)


@pytest.fixture(scope="module")
def module_ssh_fleet(tmp_path_factory):
    """The same, for the tests of one module."""
    yield from _fleets(tmp_path_factory)
