"""Staging, on real hosts that see none of this machine's files."""

import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from stackbisect.executors.remote import store, trees
from stackbisect.executors.remote.cluster import JobRequest, NodeLostError
from stackbisect.executors.remote.packing import Packer
from stackbisect.executors.remote.shipment import shipment_of
from stackbisect.executors.remote.staging import stage
from stackbisect.executors.remote.transfer import ask
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.host import host_contents
from stackbisect.system.process import Command
from tests.support.repositories import Repo
from tests.support.sshd import BARE, Host
from tests.support.venvs import site_of

KEPT = ".cache/stackbisect-node"
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def fleet(module_ssh_fleet, tmp_path_factory):
    home = tmp_path_factory.mktemp("nfs")
    nfs = [Host(it, home=home, reads=[Path(sys.base_prefix)]) for it in ("nfs1", "nfs2")]
    return module_ssh_fleet(Host("gnu"), Host("bare", BARE), *nfs)


@pytest.fixture
def machines(fleet, connect):
    for name in fleet.names:
        fleet.run(name, f"rm -rf {fleet.hosts[name].home_there}/{KEPT}")
    with connect(fleet, ",".join(fleet.names)).job(JobRequest("run", "key", 4, 0, 600)) as job:
        yield {it.name: it for it in job.machines}


@pytest.fixture
def task(tmp_path):
    for name in ("check out", "scratch", "build"):
        (tmp_path / name).mkdir()
    return Task([], tmp_path / "check out", 60, {}, [tmp_path / "build"], [tmp_path / "scratch"])


@pytest.fixture
def sent(monkeypatch):
    """The names of the files that are packed."""
    names, member = [], Packer.member

    def recording(self, path, name, follow=False):
        names.extend([path.name] * path.is_file())
        return member(self, path, name, follow)

    monkeypatch.setattr(Packer, "member", recording)
    return names


def run(machine, staged, task, script):
    command = staged.command(Command(["sh", "-ec", script], 60, task.cwd, task.env))
    settings = [f"{name}={value}" for name, value in command.env.items()]
    line = f"cd {shlex.quote(str(command.cwd))} && {shlex.join(['env', *settings, *command.argv])}"
    return ask(machine, "the test", line).decode().strip()


def kept(fleet, name):
    return sorted(it for it in (fleet.home(name) / KEPT / "trees").glob("*") if it.is_dir())


def names_in(directory):
    return sorted(it.name for it in directory.iterdir())


def make_venv(python, directory):
    subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
    return directory / "bin/python"


@pytest.mark.parametrize(
    "base", ["/usr/bin/python3", pytest.param(sys.executable, marks=pytest.mark.e2e)]
)
def test_a_venv_runs_on_a_host_with_no_python(fleet, machines, task, tmp_path, base, sent):
    python = make_venv(base, tmp_path / "real venv")
    (tmp_path / "venv").symlink_to("real venv")
    (project := tmp_path / "project").mkdir()
    (project / "edited.py").write_text("VERSION = 1\n")
    next(python.parents[1].glob("lib/*/site-packages")).joinpath("it.pth").write_text(str(project))
    python = tmp_path / "venv/bin/python"
    (tool := python.with_name("tool")).write_text(
        f"#!{python}\nimport edited\nprint(edited.VERSION)"
    )
    tool.chmod(0o755)
    task = replace(task, env={"PATH": f"{python.parent}:/usr/bin"})
    contents, bare = host_contents(str(python), "3", ()), machines["bare"]
    for version in ("1", "22"):
        (project / "edited.py").write_text(f"VERSION = {version}\n")
        sent.clear()
        staged = stage(bare, shipment_of(task, contents), version)
        assert run(bare, staged, task, "tool") == version
    assert "os.py" not in sent
    assert fleet.run("bare", "find / -xdev -user guest -prune").split() == ["/home/guest"]
    assert names_in(fleet.home("bare") / ".cache") == ["stackbisect-node"]


def test_a_tree_that_the_node_has_alike_is_not_copied(fleet, machines, task, tmp_path, sent):
    venv.create(tmp_path / "venv", symlinks=True)
    (site_of(python := tmp_path / "venv/bin/python") / "mine.py").write_text("print('mine')")
    staged = stage(machines["nfs1"], shipment_of(task, host_contents(str(python), "3", ())), "key")
    assert run(machines["nfs1"], staged, task, f"{python} -m mine") == "mine"
    assert "mine.py" in sent and "os.py" not in sent


@pytest.mark.parametrize("name", ["gnu", "bare"])
def test_a_binary_finds_its_libraries_and_results_come_back(machines, task, name, tmp_path):
    build, scratch, machine = task.reads[0], task.writes[0], machines[name]
    (task.cwd / "main.c").write_text("int answer(); int main() { return answer() != 42; }")
    (build / "answer.c").write_text("int answer() { return 42; }")
    compile_ = f"cc -shared -o {build}/libanswer.so {build}/answer.c && "
    compile_ += f"cc main.c -L{build} -lanswer -Wl,-rpath,{build}"
    subprocess.run(compile_, shell=True, check=True, cwd=task.cwd)
    (task.cwd / "paths").write_text(f"{build}/answer.c")
    (task.cwd / "link").symlink_to("../build/answer.c")
    (scratch / "given").write_text("old")
    staged = stage(machine, shipment_of(task, None), "key")
    (scratch / "given").write_text("from another node")
    script = f"""./a.out; cmp "$(cat paths)" link; echo xml >'-odd name.xml'
    mkdir {scratch}/deep; echo {build} >{scratch}/deep/result"""
    run(machine, staged, task, script)
    staged.fetch()
    assert (scratch / "deep/result").read_text() == f"{build}\n"
    assert (task.cwd / "-odd name.xml").read_text() == "xml\n"
    assert (scratch / "given").read_text() == "from another node"
    staged.remove()
    assert ask(machine, "the test", f"[ -e {staged.directory} ] || echo gone") == b"gone\n"


@pytest.mark.parametrize("name", ["gnu", "bare"])
def test_only_changed_files_are_copied_again(machines, task, name, sent, tmp_path):
    revisions = [
        {"same": "1", "edited": "1", "gone/file": "1", "kind": "file"},
        {"same": "1", "edited": "2", "kind/now": "folder"},
    ]
    (task.reads[0] / "library").write_text("built")
    for number in (0, 1, 0):
        task = replace(task, cwd=tmp_path / f"revision{number}")
        for file, text in revisions[number].items():
            (task.cwd / "src" / file).parent.mkdir(parents=True, exist_ok=True)
            (task.cwd / "src" / file).write_text(text)
        staged = stage(machines[name], shipment_of(task, None), "key")
        found = run(machines[name], staged, task, "cd src; grep -r . *; echo spoilt >same")
        assert dict(it.split(":") for it in found.split()) == revisions[number]
        staged.remove()
    assert sorted(sent) == ["edited", "edited", "file", "kind", "library", "now", "same"]


def test_hosts_with_one_home_get_one_copy_even_from_two_runs(
    fleet, machines, task, sent, monkeypatch
):
    (task.reads[0] / "library").write_text("built")
    pair = [machines["nfs1"], machines["nfs2"]]

    def stage_both(key):
        shipment = shipment_of(task, None)
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda it: stage(it, shipment, key), pair))

    assert len({it.directory for it in stage_both("first")}) == 2
    assert sent == ["library"]
    # Two runs share no lock, and both are in mid-copy at once.
    (task.reads[0] / "library").write_text("built again")
    monkeypatch.setattr(
        store, "_copying", type("Apart", (), {"__getitem__": lambda *_: threading.Lock()})()
    )
    both, member = threading.Barrier(2), Packer.member

    def together(self, path, name, follow=False):
        both.wait(60)
        return member(self, path, name, follow)

    monkeypatch.setattr(Packer, "member", together)
    for machine, staged in zip(pair, stage_both("second"), strict=True):
        assert run(machine, staged, task, f"ls -A {task.reads[0]}") == "library"


def test_a_new_directory_gets_all_of_its_trees_through_one_shell(machines, task, monkeypatch):
    (task.reads[0] / "library").write_text("built ")
    (task.cwd / "source").write_text("written")
    scripts = []
    monkeypatch.setattr(store, "ask", lambda *it: scripts.append(it[2]) or ask(*it))
    staged = stage(machines["bare"], shipment_of(task, None), "key")
    assert len(scripts) == 3  # To make the directory, to fill it, and for the task's own files.
    both = f"cat {task.reads[0]}/library source"
    assert run(machines["bare"], staged, task, both) == "built written"


def test_an_interrupted_copy_is_never_used(fleet, machines, task, monkeypatch):
    for name in "ab":
        (task.reads[0] / name).write_bytes(bytes(5 << 20))
    member = Packer.member

    def cutting(self, path, name, follow=False):
        if path.name == "b":
            fleet.cut("gnu")
        return member(self, path, name, follow)

    with monkeypatch.context() as patch, pytest.raises(NodeLostError, match="gnu was lost"):
        patch.setattr(Packer, "member", cutting)
        stage(machines["gnu"], shipment_of(task, None), "key")
    assert not kept(fleet, "gnu")
    staged = stage(machines["gnu"], shipment_of(task, None), "key")
    assert run(machines["gnu"], staged, task, f"cat {task.reads[0]}/* | wc -c") == str(10 << 20)


@pytest.mark.parametrize("name", ["gnu", "bare"])
def test_a_copy_that_was_changed_on_the_node_serves_no_later_run(
    machines, task, name, sent, monkeypatch
):
    build, machine = task.reads[0], machines[name]
    (build / "library").write_text("built")
    staged = stage(machine, shipment_of(task, None), "key")
    changes = {"mkdir -p 'a b/c'; touch 'a b/c/d' e": 1, "echo edited >library": 2, "rm library": 3}
    for change, copies in changes.items():
        run(machine, staged, task, f"cd {build}; {change}")
        monkeypatch.setattr(store, "_checked", set())  # As in a later run.
        staged = stage(machine, shipment_of(task, None), "key")
        assert run(machine, staged, task, f"cd {build}; ls; cat library") == "library\nbuilt"
        assert sent == ["library"] * copies


def test_a_file_that_is_rebuilt_with_its_size_and_time_is_copied_again(machines, task):
    module, gnu = task.reads[0] / "module.py", machines["gnu"]
    for version in "12":
        module.write_text(f"print({version})")
        os.utime(module, (1e9, 1e9))
        staged = stage(gnu, shipment_of(task, None), "key")
        assert run(gnu, staged, task, f"cd {module.parent}; python3 -Sm module") == version
        staged.remove()


def test_committed_data_keeps_its_bytes_and_a_script_gets_the_nodes_paths(machines, task):
    path, repo = str(task.reads[0]), Repo(task.cwd.with_name("repo"))
    repo.commit({"input.txt": path, "run.sh": f"ls {path}", "configured.txt": ""})
    (repo.path / "configured.txt").write_text(path)
    task = replace(task, cwd=repo.path)
    staged = stage(machines["gnu"], shipment_of(task, None), "key")
    script = "sh run.sh; ls $(cat configured.txt); cat input.txt"
    assert run(machines["gnu"], staged, task, script) == path


def test_the_users_own_files_in_the_given_directory_are_left_alone(
    fleet, machines, task, monkeypatch
):
    fleet.run("gnu", "mkdir -p /mine/work/thesis; touch -d 2020-01-01 /mine/work/thesis")
    monkeypatch.setenv("STACKBISECT_SSH_DIRECTORY", "/mine")
    stage(machines["gnu"], shipment_of(task, None), "key")
    assert names_in(fleet.files("gnu") / "mine") == ["stackbisect-node", "work"]
    assert names_in(fleet.files("gnu") / "mine/work") == ["thesis"]


def test_credentials_beside_a_script_go_only_if_they_are_named(machines, task, sent):
    for name in ("check.py", ".env", ".env.example", ".netrc", "keys/id_rsa"):
        (task.reads[0] / name).parent.mkdir(exist_ok=True)
        (task.reads[0] / name).write_text("text")
    task = replace(task, argv=["cat", f"{task.reads[0]}/.netrc"])
    staged = stage(machines["gnu"], shipment_of(task, None), "key")
    assert run(machines["gnu"], staged, task, shlex.join(task.argv)) == "text"
    assert sorted(sent) == [".env.example", ".netrc", "check.py"]


def test_a_full_disk_loses_unused_copies_and_then_is_named(fleet, machines, task, monkeypatch):
    fleet.run("gnu", "mkdir -p /small; mount -t tmpfs -o size=3m small /small")
    monkeypatch.setenv("STACKBISECT_SSH_DIRECTORY", "/small")

    def stage_build(key):
        (build := task.cwd.with_name(key)).mkdir()
        (build / "library").write_bytes(bytes(2 << 20))
        return stage(machines["gnu"], shipment_of(replace(task, reads=[build]), None), key)

    stage_build("first").remove()
    in_use = stage_build("second")
    with pytest.raises(NodeLostError, match="The disk of gnu is full"):
        stage_build("third")
    assert run(machines["gnu"], in_use, task, f"ls {task.cwd.parent}/second") == "library"


def test_old_copies_and_abandoned_launches_expire(fleet, machines, task, tmp_path):
    abandoned = stage(machines["bare"], shipment_of(task, None), "abandoned")
    before, long_ago = kept(fleet, "bare"), time.time() - 9 * 86400
    top = fleet.home("bare") / KEPT
    for path in (top / "swept", *top.glob("*/*")):
        os.utime(path, (long_ago, long_ago))
    stage(machines["bare"], shipment_of(replace(task, cwd=task.writes[0], reads=[]), None), "new")
    assert before and not kept(fleet, "bare")
    assert not (top / "work" / Path(abandoned.directory).name).exists()


def test_of_a_home_or_a_data_set_only_the_code_goes(
    fleet, machines, task, tmp_path, monkeypatch, sent
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setattr(trees, "MOST_BYTES", 100)
    names = "train.py helper.py lib/__init__.py diary.txt .ssh/id tools/check.sh tools/input.txt"
    for name in (*names.split(), "data/big", "log"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("x" * 200 if name == "data/big" else "echo ran")
    script = f"sh {home}/tools/check.sh {home}/.ssh/id 2>>{home}/log"
    task = replace(task, argv=["sh", "-c", script], reads=[home])
    staged = stage(machines["gnu"], shipment_of(task, None), "key")
    assert sorted(sent) == ["__init__.py", "check.sh", "helper.py", "train.py"]
    assert run(machines["gnu"], staged, task, f"sh {home}/tools/check.sh") == "ran"
    shipment = shipment_of(replace(task, argv=["train", f"--data={home}/data"]), None)
    with pytest.raises(NodeLostError, match=f"gnu does not have {home}/data, which is too large"):
        stage(machines["gnu"], shipment, "key")
    fleet.run("gnu", f"mkdir -p {home}/data")
    assert stage(machines["gnu"], shipment, "key").there(home / "data") == str(home / "data")


def test_a_large_project_goes_without_its_data_and_a_stale_copy_is_not_used(
    fleet, machines, task, tmp_path, monkeypatch, sent
):
    monkeypatch.setattr(trees, "MOST_BYTES", 1600)
    names = ("src/model.py", "configs/small.yaml", "weights.pt", ".git/HEAD", "run/journal.jsonl")
    for name in names:
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x" * 2000 if name == "weights.pt" else "new")
    fleet.run("gnu", f"mkdir -p {tmp_path}/project/src; echo old >{tmp_path}/project/src/model.py")
    script = f"cd {tmp_path}/project; cat src/model.py"
    staged = stage(machines["gnu"], shipment_of(replace(task, argv=[script]), None), "key")
    assert run(machines["gnu"], staged, task, script) == "new"
    assert sorted(sent) == ["model.py", "small.yaml"]


def test_a_python_that_does_not_start_on_the_node_is_named(machines, task, tmp_path):
    (python := tmp_path / "venv/bin/python").parent.mkdir(parents=True)
    (tmp_path / "venv/pyvenv.cfg").touch()
    facts = dict.fromkeys(["prefix", "base", "user_site"], str(tmp_path / "venv")) | {"path": []}
    python.write_text(f"#!/bin/bash\necho '{json.dumps(facts)}'")  # That host has no bash.
    python.chmod(0o755)
    with pytest.raises(NodeLostError, match=r"does not start on bare: .*not found"):
        stage(machines["bare"], shipment_of(task, host_contents(str(python), "3", ())), "key")


def test_what_comes_back_stays_inside_the_tasks_directories(fleet, machines, task, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (task.writes[0] / "data").symlink_to(outside)
    staged = stage(machines["gnu"], shipment_of(task, None), "key")
    script = f"""mkdir .git; touch .git/config; cd {task.writes[0]}
    rm data; mkdir data; touch data/file ok
    ln -s {outside} out; ln -s ../outside up; ln -s ok in"""
    run(machines["gnu"], staged, task, script)
    staged.fetch()
    assert names_in(task.writes[0]) == ["data", "in", "ok"]
    assert not names_in(outside) and not names_in(task.cwd)
    with tarfile.open(fleet.files("gnu") / "opt/bad.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../outside/file"), io.BytesIO())
    (tar := fleet.files("gnu") / "opt/bin/tar").write_text("#!/bin/sh\ncat /opt/bad.tar\n")
    tar.chmod(0o755)
    try:
        with pytest.raises(NodeLostError, match="lies outside its folder"):
            staged.fetch()
    finally:
        tar.unlink()
    assert not names_in(outside)
