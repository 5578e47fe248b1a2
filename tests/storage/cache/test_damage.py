"""Damage to the cache is noticed and mended, and no commit is blamed for it."""

import hashlib
import io
import json
import os
import py_compile
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from stackbisect.config.cell import Cell
from stackbisect.model.errors import InfraError
from stackbisect.probes.suite import suite_file, suite_source
from stackbisect.runtimes.conda import CondaRuntime
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.lock import CondaPackage, Lock
from stackbisect.storage.cache import entries
from stackbisect.storage.cache.entries import damage_to, fill_once, is_complete, using_cache
from stackbisect.storage.cache.files import cache_directory
from tests.storage.cache.test_eviction import other_run
from tests.storage.cache.toy import Toy
from tests.support.in_process import stackbisect
from tests.support.packages import package_index
from tests.support.quiet import Quiet
from tests.support.web import serving

pytestmark = pytest.mark.usefixtures("empty_cache")


def truncate(file):
    file.chmod(0o755)
    os.truncate(file, file.stat().st_size // 2)


def alter(file):
    """The size stays."""
    status = file.stat()
    file.chmod(0o755)
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, (status.st_atime, max(status.st_mtime, status.st_ctime) + 2))


def rot(file):
    """The time stays too."""
    status = file.stat()
    alter(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def make_unrunnable(file):
    file.chmod(0o644)


class Entry:
    def __init__(self, kind="builds"):
        self.path, self.fills = cache_directory(kind) / "used", 0

    def fill(self, path):
        self.fills += 1
        for name in ("program", "a.py", "b.py", "c.py"):
            (path / name).write_text("number = 12\n" * 20)
        (path / "program").chmod(0o755)
        (path / "link").symlink_to("missing")

    def use(self, then=lambda: None):
        """As a command does. Returns what it said."""
        said = []
        with using_cache(said.append):
            fill_once(self.path, self.fill)
            then()
        return said


@pytest.fixture(params=["small", "large"])
def entry(request, monkeypatch, empty_cache):
    if request.param == "large":
        monkeypatch.setattr(entries, "_SMALL_FILES", 1)
    entry = Entry()
    entry.use()
    return entry


@pytest.mark.parametrize("harm", [Path.unlink, truncate, alter, make_unrunnable])
def test_a_damaged_entry_is_not_complete_and_is_made_again(entry, harm):
    harm(entry.path / "program")
    with using_cache(print):
        assert not is_complete(entry.path)
    [said] = entry.use()
    assert "builds/used is damaged (program " in said
    assert (entry.use(), entry.fills) == ([], 2)


def test_a_small_entry_is_read_through_before_it_is_used():
    (entry := Entry()).use()
    rot(entry.path / "program")
    assert (len(entry.use()), entry.fills) == (1, 2)


@pytest.mark.parametrize("text", ["", '{"files": {"a', "[]", '{"files": {"a.py": 1}}'])
def test_a_broken_or_empty_listing_is_damage(entry, text):
    Path(f"{entry.path}.complete").write_text(text)
    assert (len(entry.use()), entry.fills) == (1, 2)


def test_a_copy_with_other_times_is_whole_and_is_still_watched(entry):
    for file in entry.path.iterdir():
        os.utime(file, (1, 1), follow_symlinks=False)
    (entry.path / "added").touch()
    assert (entry.use(), entry.fills) == ([], 1)
    alter(entry.path / "program")
    assert (len(entry.use()), entry.fills) == (1, 2)


def test_bytecode_is_no_damage_and_damaged_bytecode_is_removed():
    entry = Entry()
    entry.use(then=lambda: py_compile.compile(entry.path / "a.py"))
    [bytecode] = entry.path.glob("__pycache__/*")
    assert (entry.use(), bytecode.exists()) == ([], True)
    truncate(bytecode)
    assert (entry.use(), bytecode.exists(), entry.fills) == ([], False, 1)


def test_an_entry_is_not_made_again_under_a_run_that_uses_it(monkeypatch):
    monkeypatch.setattr(entries, "_CLAIM_TIMEOUT_SECONDS", 0)
    (entry := Entry()).use()
    with other_run():
        truncate(entry.path / "program")
        with pytest.raises(InfraError, match="another run is using it"):
            entry.use()
        assert (entry.path / "a.py").exists()
    assert (len(entry.use()), entry.fills) == (1, 2)


def test_damage_under_a_run_is_found_in_the_layers_of_its_stack():
    layer = Entry("layers")
    with using_cache(print):
        fill_once(layer.path, layer.fill)
        stack = cache_directory("stacks") / "stack"
        fill_once(stack, lambda it: (it / "python").symlink_to(layer.path))
        assert damage_to(stack / "python/program", Path(sys.executable)) is None
        (layer.path / "a.py").unlink()
        for _ in range(2):
            assert "layers/used is damaged: a.py is missing" in damage_to(stack / "python/program")


def test_the_exported_suite_is_written_again():
    truncate(suite_file())
    assert suite_file().read_text() == suite_source()


@pytest.fixture
def toy(tmp_path, empty_cache):
    return Toy(tmp_path)


def test_damaged_builds_and_a_damaged_mirror_change_no_answer(toy, tmp_path, empty_cache):
    stackbisect(*toy.bisect(), out=tmp_path / "first")
    builds = [it for it in cache_directory("builds").iterdir() if it.is_dir()]
    sound = [it for it in builds if (it / "output/data").read_text() == "sound"]
    wrong, unlisted = [it for it in builds if it not in sound]
    rot(sound[0] / "output/data")
    (sound[1] / "output/toy").unlink()
    truncate(wrong / "fixups.json")
    Path(f"{unlisted}.complete").write_text("")
    (unlisted / "commands.json").write_text("[")
    [mirror] = cache_directory("mirrors").glob("*.git")
    truncate(min(mirror.glob("objects/pack/*.pack")))
    ran = stackbisect(*toy.bisect(), out=tmp_path / "second")
    assert (ran.code, ran.blamed) == (0, [toy.culprit])
    assert ran.text.count("making it again") == 5
    assert json.loads((unlisted / "commands.json").read_text()) == []


@pytest.mark.parametrize("name", ["HEAD", "config", "refs/pinned/*"])
def test_a_mirror_that_git_cannot_read_is_fetched_again(toy, name):
    fetch = ["cache", "fetch", *toy.flags]
    stackbisect(*fetch)
    [file] = cache_directory("mirrors").glob(f"*.git/{name}")
    file.write_text("[garbage")
    ran = stackbisect(*fetch)
    assert (ran.code, "making it again" in ran.text) == (0, True)
    assert "damaged" not in stackbisect(*fetch).text


def test_a_build_that_is_damaged_during_a_run_is_infra_and_is_built_again(toy, tmp_path):
    once = f"[ $(git rev-parse HEAD) = {toy.commits[2]} ] && mkdir {tmp_path}/done"
    harm = f'if {once}; then echo >"$(dirname "$(command -v toy)")/data"; fi; toy'
    ran = stackbisect(*toy.bisect(harm), out=tmp_path / "out")
    assert (ran.code, ran.blamed) == (0, [toy.culprit])
    seen = [it["observation"] for it in ran.events("trial-ran") if it["commit"] == toy.commits[2]]
    assert [it["verdict"] for it in seen[:2]] == ["infra", "pass"]
    assert "is damaged: output/data" in seen[0]["summary"]


def _conda_package(channel):
    content = b"the program"
    listed = {"_path": "bin/tool", "path_type": "hardlink", "size_in_bytes": len(content)}
    listed["sha256"] = hashlib.sha256(content).hexdigest()
    index = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
    files = {
        "bin/tool": content,
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps({"paths": [listed], "paths_version": 1}).encode(),
    }
    (archive := channel / "noarch/tool-1-0.tar.bz2").parent.mkdir(parents=True)
    with tarfile.open(archive, "w:bz2") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    return CondaPackage("tool", "1", "0", "noarch/tool-1-0.tar.bz2", digest)


@pytest.mark.parametrize("harm", [Path.unlink, truncate, alter])
def test_a_damaged_download_is_fetched_again_and_a_whole_one_is_not(tmp_path, monkeypatch, harm):
    package, layer = _conda_package(tmp_path / "channel"), tmp_path / "layer"

    def install():
        shutil.rmtree(layer, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", layer], check=True)
        installers.install_conda([package], layer, tmp_path / "log")
        installers.install_pip(["sb-gauge==1.0"], layer / "bin/python", tmp_path / "log")
        return [it.read_text() for it in (layer / "bin/tool", *layer.glob("lib/*/*/sb_gauge.py"))]

    def downloads():
        return [*cache_directory("conda").glob("*/*/bin/tool"), *uv.glob("*/*/sb_gauge.py")]

    uv = cache_directory("uv")
    with serving(tmp_path / "channel") as channel, package_index(tmp_path / "index") as index:
        monkeypatch.setenv("STACKBISECT_CONDA_CHANNEL", channel.url)
        monkeypatch.setenv("UV_DEFAULT_INDEX", index["UV_DEFAULT_INDEX"])
        assert install() == ["the program", "ok = True"]
        assert len(downloads()) == 2
        for file in downloads():
            harm(file)
        assert install() == ["the program", "ok = True"]
        if harm is alter:
            whole = downloads()
            install()
            assert (downloads(), len(channel.requested)) == (whole, 2)
            stackbisect("cache", "prune", "--all")
            assert (downloads(), install()) == ([], ["the program", "ok = True"])


def test_a_layer_that_is_damaged_with_its_download_is_installed_again(tmp_path, monkeypatch):
    lock = Lock("conda", {"toolchain": (_conda_package(tmp_path / "channel"),)})

    def prepared():
        with using_cache(print):
            CondaRuntime().prepare(Cell("cell"), Quiet(), tmp_path / "log", lock)
        [tool] = cache_directory("stacks").glob("*/toolchain/bin/tool")
        return tool

    with serving(tmp_path / "channel") as channel:
        monkeypatch.setenv("STACKBISECT_CONDA_CHANNEL", channel.url)
        alter(prepared())
        assert prepared().read_text() == "the program"
