"""An installed stack of real torch and Horovod, which a test may damage."""

import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from uv import find_uv_bin

from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.sources.source import open_source
from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.system import network
from tests.support.commands import stackbisect
from tests.support.horovod import CPU_CELL, built_horovod, edited, horovod_repository
from tests.support.quiet import Quiet

_FOR_ANY_LIGHTNING = (
    *("fsspec==2021.4.0", "future==1.0.0", "tqdm==4.66.5", "six==1.16.0"),
    *("tensorboard==2.4.1", "protobuf==3.20.3", "absl-py==1.4.0"),
)
_FOR_LIGHTNING = {
    "1.2.10": ["torchmetrics==0.2.0"],
    "1.4.1": ["torchmetrics==0.4.1", "pyDeprecate==0.3.1"],
}


@dataclass(frozen=True)
class Stack:
    """`site` comes first on its Python's path, and starts as a copy of Horovod's build."""

    directory: Path
    site: Path
    python: Path
    real_python: Path

    def plant(self, file, old, new):
        """`file` is Horovod's or torch's."""
        self._own(file).write_text(edited(self._own(file), old, new))

    def append(self, file, text):
        with self._own(file).open("a") as stream:
            stream.write(f"\n{text}\n")

    def add(self, *pins):
        """Real packages from PyPI, without what they depend on."""

        def install(target):
            index = ["--default-index", network.package_index(), "--system-certs", "--no-config"]
            where = ["--python", self.real_python, "--target", target, "--no-deps"]
            subprocess.run([find_uv_bin(), "pip", "install", *index, *where, *pins], check=True)

        key = content_key(pins, str(self.real_python))
        packages = fill_once(cache_directory("test-packages") / key, install)
        shutil.copytree(packages, self.site, dirs_exist_ok=True)

    def add_lightning(self, version):
        self.add(*_FOR_ANY_LIGHTNING)
        self.add(f"pytorch-lightning=={version}", *_FOR_LIGHTNING[version])

    def remove_horovod(self):
        shutil.rmtree(self.site / "horovod")

    def probe(self, *arguments, env=None):
        out = self.directory / "out"
        return stackbisect("probe", "--python", self.python, *arguments, out=out, env=env)

    def _own(self, file):
        """The environment's torch is mirrored with links, and only the file is copied."""
        if file.startswith("torch/") and not (self.site / "torch").exists():
            (real,) = self.real_python.parent.parent.glob("lib/python3.?/site-packages/torch")
            subprocess.run(["cp", "-rs", real.resolve(), self.site / "torch"], check=True)
        path = self.site / file
        if path.is_symlink():
            original = path.resolve()
            path.unlink()
            shutil.copyfile(original, path)
        return path


def installed(bench, directory):
    runner, build = bench
    contents = runner.stack.environment.contents
    site = shutil.copytree(build.directory, directory / "site")
    variables = {name: contents.variables[name] for name in ("LD_LIBRARY_PATH", "PATH")}
    settings = [f"{name}={value}" for name, value in (variables | {"PYTHONPATH": site}).items()]
    python = directory / "python"
    python.write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, contents.python])} "$@"\n')
    python.chmod(0o755)
    return Stack(directory, site, python, Path(contents.python))


def checks_of(ran):
    return {check["probe"]: check for check in ran.result["checks"]}


def with_verdict(ran, *verdicts):
    return {name for name, check in checks_of(ran).items() if check["verdict"] in verdicts}


@pytest.fixture(scope="session")
def horovod_repo(cache_for_tests, tmp_path_factory):
    return horovod_repository(tmp_path_factory.mktemp("horovod") / "repository")


@pytest.fixture(scope="session")
def horovod_bench(horovod_repo, tmp_path_factory):
    source = open_source(load_project("horovod"), Quiet(), str(horovod_repo.path))
    (cell,) = load_matrix("default").select([CPU_CELL])
    with built_horovod(source, "start", cell, tmp_path_factory.mktemp("run")) as bench:
        yield bench


@pytest.fixture
def stack(horovod_bench, tmp_path):
    return installed(horovod_bench, tmp_path)


@pytest.fixture(scope="session")
def mpirun():
    if not shutil.which("mpirun", path="/usr/bin:/bin"):
        pytest.skip("Open MPI is not installed")
