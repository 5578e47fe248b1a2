"""Installed as a user would, and run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from stackbisect import __version__
from stackbisect.system import network
from tests.support.manual import typed
from tests.support.repositories import Repo
from tests.support.starters import broken_project

ROOT = Path(__file__).parent.parent
LOCK = ROOT / "constraints.txt"
E2E = pytest.mark.e2e
SHIPPED = ("dockerfiles", "matrices", "schemas", "reports/templates")


def uv_settings():
    return {
        "UV_DEFAULT_INDEX": network.package_index(),
        "UV_SYSTEM_CERTS": "1",
        "UV_PYTHON": sys.executable,
    }


def uv(*arguments, env=None):
    env = os.environ | uv_settings() | (env or {})
    subprocess.run([find_uv_bin(), *arguments], env=env, check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, committed: what .gitignore drops by mistake is missing here too."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("bisect", *SHIPPED):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml", LOCK.name):
        shutil.copy(ROOT / name, directory)
    repo = Repo(directory)
    repo.commit(tag="a-release")
    repo.git("clean", "-fdxq")
    return directory


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """uv builds it from the source archive, so that archive lacks nothing that the wheel has."""
    directory = tmp_path_factory.mktemp("dist")
    uv("build", source, "--out-dir", directory)
    return next(directory.glob("*.whl"))


def test_the_wheel_carries_the_licence_and_every_file_of_the_product(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names, about = archive.namelist(), f"stackbisect-{__version__}.dist-info"
        assert b"License-Expression: Apache-2.0" in archive.read(f"{about}/METADATA")
        assert b"Apache License" in archive.read(f"{about}/licenses/LICENSE")
    places = {"bisect/stackbisect": "stackbisect"}
    places |= {it: f"stackbisect/shipped/{it}" for it in SHIPPED}
    wanted = {
        f"{place}/{file.relative_to(ROOT / directory)}"
        for directory, place in places.items()
        for file in (ROOT / directory).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    }
    assert {it for it in names if not it.startswith(about)} == wanted


@pytest.fixture
def tools(tmp_path):
    """The arguments of `typed` with which uv and pipx install into this test's `bin`."""
    homes = {"UV_TOOL_DIR": "uv", "PIPX_HOME": "pipx", "PIPX_MAN_DIR": "man"}
    homes |= {"UV_TOOL_BIN_DIR": "bin", "PIPX_BIN_DIR": "bin"}
    env = uv_settings() | {name: str(tmp_path / it) for name, it in homes.items()}
    return {"env": env | {"PYTHONPATH": ""}, "first": tmp_path / "bin"}


@pytest.fixture
def installed(request, source, tools, tmp_path):
    """The command, in a fresh venv. What it was installed from is gone."""
    way, checkout = request.param, shutil.copytree(source, tmp_path / "checkout")
    here, url = tools | {"cwd": checkout}, {"URL": f"{checkout.as_uri()}@a-release"}
    if way.startswith("pipx"):
        uv("tool", "install", "pipx", env=tools["env"])
    match way:
        case "uv, wheel":
            wheel = request.getfixturevalue("wheel")
            uv("tool", "install", wheel, "--constraints", LOCK, env=tools["env"])
        case "uv, git URL":
            typed("uv tool install git+URL", fill=url, **tools)
        case "uv, checkout":
            typed("uv tool install . --constraints constraints.txt", **here)
        case "pipx, wheel":
            typed("uv build --wheel", **here)
            typed("pipx install dist/stackbisect-*.whl", **here)
        case "pipx, git URL":
            typed("pipx install git+URL", fill=url, **tools)
        case "pipx, checkout":
            typed("pipx install .", **here)
    shutil.rmtree(checkout)
    assert (tmp_path / "bin/stackbisect").exists()
    return tmp_path / "bin/stackbisect"


def installed_by(*ways):
    """All but the first are for the e2e tier."""
    first, *others = ways
    return pytest.mark.parametrize(
        "installed", [first, *(pytest.param(it, marks=E2E) for it in others)], indirect=True
    )


@installed_by("uv, wheel", "uv, git URL", "uv, checkout", "pipx, wheel", "pipx, git URL")
def test_an_installed_command_bisects_with_its_templates(installed, tmp_path):
    repo, culprit, _ = broken_project(tmp_path / "project", "make")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["STACKBISECT_CACHE"] = str(tmp_path / "cache")

    def run_installed(*arguments):
        subprocess.run([installed, *arguments], cwd=repo.path, env=env, check=True)

    run_installed("init")
    run_installed("bisect", "v1", "HEAD", "--runtime=host", "--run=make test", "--no-explain")

    (run,) = tmp_path.glob("cache/runs/*/")
    result = json.loads((run / "result.json").read_text())
    assert [it["commit"] for it in result["culprits"]] == [culprit]
    assert culprit[:7] in (run / "index.html").read_text()
    assert (run / "reproducer/reproduce.sh").is_file()


@E2E
@pytest.mark.parametrize("installed", ["pipx, wheel", "uv, git URL"], indirect=True)
def test_an_installed_command_finds_the_line_of_horovod(installed, tools, tmp_path):
    """It shares its builds with the headline's test in e2e/test_releases.py."""
    (empty := tmp_path / "elsewhere").mkdir()
    ran = typed("stackbisect bisect v0.23.0 v0.24.1", "--explain-time=3000", cwd=empty, **tools)
    assert (ran.code, [it["label"] for it in ran.result["culprits"]]) == (0, ["v0.24.0"])
    assert [it["line"] for it in ran.result["lines"]] == [25, 17]
    assert ran.out.parent == empty / "reports" and (ran.out / "fix.patch").is_file()


@E2E
@pytest.mark.parametrize("installed", ["pipx, checkout"], indirect=True)
def test_the_tutorials_installation_is_made_and_removed(installed, tools):
    assert typed("pipx install nox", **tools).code == 0
    assert subprocess.run([installed.with_name("nox"), "--version"]).returncode == 0
    assert __version__ in subprocess.check_output([installed, "--version"], text=True)
    assert typed("pipx uninstall stackbisect", **tools).code == 0
    assert not os.path.lexists(installed)


@E2E
def test_the_tests_run_with_the_nox_of_pip_and_that_of_uv(tools, tmp_path):
    """PYTEST_ADDOPTS cuts them down to one."""
    venv.create(tmp_path / "venv", with_pip=True)
    env = tools["env"] | {"PYTEST_ADDOPTS": "tests/test_noxfile.py -k each_command_is_a_session"}
    here = {"cwd": ROOT, "env": env, "first": tmp_path / "venv/bin"}
    assert typed("pip install nox", **here).code == 0 and (tmp_path / "venv/bin/nox").exists()
    for ran in (typed("nox -s tests", **here), typed("uvx nox -s tests", **here)):
        assert ran.code == 0 and " 1 passed" in ran.text


def test_the_lock_pins_all_that_is_asked_for_and_names_no_place():
    pins = [Requirement(it) for it in LOCK.read_text().splitlines() if not it.startswith("#")]
    assert all(not pin.url and [it.operator for it in pin.specifier] == ["=="] for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [project["project"]["dependencies"], *project["dependency-groups"].values()]
    for wanted in (Requirement(text) for group in groups for text in group):
        name = canonicalize_name(wanted.name)
        locked = [it.version for pin in pins if pin.name == name for it in pin.specifier]
        assert locked and all(it in wanted.specifier for it in locked), f"{name}: nox -s lock"
