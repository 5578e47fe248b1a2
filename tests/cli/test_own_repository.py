"""A repository of the user's own needs no flags, with or without the files of `init`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from stackbisect.cli import own_repository, run_spec
from stackbisect.cli.main import parse_command
from stackbisect.cli.own_repository import add_what_is_found
from stackbisect.cli.terminal import Terminal
from stackbisect.journal.arguments import CommandLine
from stackbisect.probes.commands import python_started_by
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo, snapshot
from tests.support.starters import broken_project, with_the_commands_on_path

PACKAGE = '[project]\nname = "adding"\nversion = "1"\n'
TEST = "from adding import SUM\n\ndef test_sum():\n    assert SUM == 3\n"
HOROVOD = {"horovod/common/basics.py": "", "setup.py": ""}


@pytest.fixture(autouse=True)
def this_python(monkeypatch, empty_cache):
    monkeypatch.setenv("PATH", with_the_commands_on_path())


def settled(*arguments):
    """The flags of a command, with those that it adds."""
    _, args = parse_command(CommandLine(tuple(map(str, arguments))))
    add_what_is_found(args, Terminal())
    return args


@pytest.fixture
def adding(tmp_path):
    repo = Repo(tmp_path / "a project")
    files = {"pyproject.toml": PACKAGE, "src/adding/__init__.py": "SUM = 3", "test_sum.py": TEST}
    repo.commit(files, tag="v1")
    repo.culprit = repo.commit({"src/adding/__init__.py": "SUM = 4"})
    return repo


def test_pytest_finds_a_package_that_is_not_installed(adding, tmp_path):
    before = snapshot(adding.path)
    flags = ["--repo", adding.path, "--run", "pytest -p no:hypothesispytest", "--no-explain"]
    ran = stackbisect("bisect", "v1", "HEAD", *flags, "--repro-rate=1", out=tmp_path / "out")
    assert ran.blamed == [adding.culprit] and snapshot(adding.path) == before


@pytest.mark.e2e
def test_a_script_runs_as_one_process_on_the_repository_here(adding, tmp_path, monkeypatch):
    monkeypatch.chdir(adding.path / "src")
    (script := tmp_path / "repro.py").write_text(f"{TEST}test_sum()")
    flags = ["--script", script, "--no-explain", "--repro-rate=1"]
    ran = stackbisect("bisect", "1", "HEAD", *flags, out=tmp_path / "out")
    assert ran.blamed == [adding.culprit] and "horovod" not in ran.text
    script.write_text("import torch.distributed")
    args = settled("bisect", "v1", "HEAD", "--script", script)
    assert not run_spec.chosen_probes(args, run_spec.project_or_repository(args))[0].may_run_alone


def test_a_package_is_built_only_if_a_trial_lacks_what_installing_writes(adding, monkeypatch):
    monkeypatch.chdir(adding.path / "src/adding")

    def is_built(*installed):
        monkeypatch.setattr(own_repository, "_host_packages", lambda: {"pip", *installed})
        args = settled("bisect", "v1", "HEAD", "--run", "python -c 'import adding'")
        return bool(run_spec.project_or_repository(args).build)

    assert not is_built()
    adding.commit({"src/other/__init__.py": "metadata.version(__name__)"})
    assert is_built() and not is_built("adding")
    generated = "[tool.setuptools_scm]\nwrite_to = 'src/adding/_version.py'"
    adding.commit({"pyproject.toml": PACKAGE + generated})
    assert is_built("adding")
    Path("_version.py").touch()  # As an editable install leaves it.
    assert not is_built("adding")


def test_files_in_a_checkout_that_git_refuses_are_not_used(adding, monkeypatch):
    (adding.path / "stackbisect-project.toml").touch()
    monkeypatch.chdir(adding.path / "src")
    assert settled("doctor").project
    for name in ("GLOBAL", "SYSTEM"):
        monkeypatch.setenv(f"GIT_CONFIG_{name}", os.devnull)
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert not settled("doctor").project


@pytest.mark.parametrize("command", ["bisect v1 HEAD", "matrix", "qualify HEAD --baseline v1"])
def test_another_repository_gets_nothing_of_horovod(command, adding):
    shutil.move(adding.path, named := adding.path.with_name("horovod"))
    ran = stackbisect(*command.split(), "--repo", named)
    assert ran.code == 2 and "No check is given" in ran.text


def test_its_matrix_and_its_shell_are_this_machine(adding, tmp_path):
    ran = stackbisect("matrix", "--repo", adding.path, "--run", "true", out=tmp_path / "out")
    assert [it["id"] for it in ran.result["cells"]] == ["host"] and "horovod" not in ran.text
    assert stackbisect("shell", "v1", "--repo", adding.path, "--", "true").code == 0


def test_a_fork_of_horovod_is_known_by_its_files(tmp_path):
    fork = Repo(tmp_path / "allreduce")
    fork.commit(HOROVOD)
    fork.git("clone", "--quiet", "--bare", ".", tmp_path / "bare.git")
    for location in (fork.path, fork.path / "horovod", f"file://{tmp_path}/bare.git"):
        assert run_spec.project_from(settled("matrix", "--repo", location)).name == "horovod"


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("bisect v1 HEAD --run true", "project matrix"),
        ("explain HEAD", "project matrix"),
        ("qualify HEAD --baseline v1 --runtime host", "project matrix"),
        ("shell HEAD -- true", "project matrix"),
        ("images list", "project matrix"),
        ("cache fetch", "project matrix"),
        ("doctor", "project matrix"),
        ("compare cpu-py3.11 cpu-py3.12", "project matrix"),
        ("probe", "matrix"),
        ("bisect v1 HEAD --runtime host", "project"),
        ("matrix --matrix cpu", "project"),
        ("matrix --project ../stackbisect-project.toml", "matrix"),
        ("matrix --project nccl", ""),
        ("bisect --axis gcc 11 13", "project matrix"),
        ("bisect --axis numpy 1.0 2.0", ""),
        ("bisect --axis image it:1 it:2", ""),
        ("compare old:1 new:2", ""),
        ("triage green red", ""),
    ],
)
def test_the_files_of_init_are_found_from_a_subdirectory(command, found, tmp_path, monkeypatch):
    (Repo(tmp_path).path / "src").mkdir()
    for name in ("project", "matrix"):
        (tmp_path / f"stackbisect-{name}.toml").touch()
    monkeypatch.chdir(tmp_path / "src")
    words = settled(*command.split()).command_line.arguments
    added = [it for it in words if it not in command.split()]
    assert added == [f"--{it}=../stackbisect-{it}.toml" for it in found.split()]
    parse_command(CommandLine(words))


def test_a_run_keeps_the_files_that_it_found_and_no_others(tmp_path, monkeypatch):
    repo, culprit, _ = broken_project(tmp_path / "mine", "make")
    monkeypatch.chdir(tmp_path)
    command = ["bisect", "v1", "HEAD", "--repo=mine", "--run=make test", "--no-explain"]
    before = stackbisect(*command, "--max-runs=2", out=tmp_path / "before")
    stackbisect("init", repo.path)
    after = stackbisect(*command, "--runtime=host", out=tmp_path / "after")
    assert "project: mine/stackbisect-project.toml (found in the repository)" in after.text
    assert after.blamed == [culprit]
    for ran, project in ((before, "repository"), (after, "mine")):
        journal = ran.out / "journal.jsonl"
        journal.write_text(journal.read_text().partition("\n")[0] + "\n")
        stackbisect("resume", ran.out)
        assert [it["project"] for it in ran.events("bisection-planned")] == [project]


def test_ctest_runs_with_the_project_file(tmp_path, monkeypatch):
    repo, culprit, _ = broken_project(tmp_path / "my project", "cmake")
    monkeypatch.chdir(repo.path)
    check = stackbisect("init").text.partition("check: ")[2].partition("\n")[0]
    flags = ["--run", check, "--runtime=host", "--no-explain"]
    ran = stackbisect("bisect", "v1", "HEAD~1", *flags, out=tmp_path / "out")
    assert check.startswith("ctest") and ran.blamed == [culprit]


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("pytest tests/test_build.py -x", "pytest"),
        ("cd tests && A=1 timeout 5 python3.11 -m pytest", "python3.11"),
        (".venv/bin/python repro.py", ".venv/bin/python"),
        ("uv run pytest", None),
        ("python setup.py build_ext -i && pytest", None),
        ("pip install . && pytest", None),
    ],
)
def test_a_command_that_builds_for_itself_is_left_alone(command, program):
    assert python_started_by(command) == program


EXTENSION = """#include <Python.h>
static PyModuleDef it = {PyModuleDef_HEAD_INIT, "_sum", 0, -1};
PyMODINIT_FUNC PyInit__sum(void) {
    PyObject *module = PyModule_Create(&it);
    PyModule_AddIntConstant(module, "SUM", 3);
    return module;
}
"""


@pytest.mark.e2e
def test_a_compiled_module_is_built_and_the_environment_is_left_alone(tmp_path):
    repo, site = Repo(tmp_path / "mine"), next(Path(sys.prefix).glob("lib/*/site-packages"))
    setup = "from setuptools import *\nsetup(name='adding', packages=['adding'], "
    setup += "ext_modules=[Extension('adding._sum', ['sum.c'])])"
    files = {"setup.py": setup, "sum.c": EXTENSION, "tests/test_sum.py": TEST}
    repo.commit(files | {"adding/__init__.py": "from ._sum import SUM"}, tag="v1")
    culprit, before = repo.commit({"sum.c": EXTENSION.replace("3", "4")}), {*site.iterdir()}
    flags = ["--repo", repo.path, "--run", "pytest", "--no-explain"]
    assert stackbisect("bisect", "v1", "HEAD", *flags, out=tmp_path / "out").blamed == [culprit]
    assert {*site.iterdir()} == before


def test_cells_are_planned_only_where_the_dependencies_are_missing(adding):
    def cells_for(dependencies, *flags):
        adding.commit({"pyproject.toml": f"{PACKAGE}dependencies = {dependencies}"})
        args = settled("bisect", "v1", "HEAD", "--repo", adding.path, "--run", "pytest", *flags)
        project = run_spec.project_or_repository(args)
        return args.matrix and (project.name, project.packages[0].pip[0])

    assert cells_for(["an-absent-one"]) == ("a-project", "an-absent-one")
    assert cells_for(["an-absent-one"], "--runtime=host") is None
    assert cells_for(["an-absent-one", "numpy", "rich"]) is None
    assert cells_for(["numpy"], "--runtime=conda") == ("a-project", "numpy")
