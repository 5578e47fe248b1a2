"""The matrix command, on a small C project in a real git repository."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from stackbisect.system.resources import shipped
from tests.support import in_process
from tests.support.commands import STACKBISECT, Ran, stackbisect
from tests.support.repositories import Repo

_PROJECT = """
name = "adder"
repository = "repo"
version = { file = "VERSION", pattern = "[0-9.]+" }
build.command = '${CC:-cc} $CFLAGS adder.c -o "$STACKBISECT_OUTPUT/adder"'
"""
_SOURCE = """
#ifndef ERROR
#define ERROR 0
#endif
int main(void) { return 2 + 2 + ERROR != 4; }
"""
_PYTHON = "{}.{}".format(*sys.version_info)
_CELLS = {
    "right": "",
    "wrong": "env.CFLAGS = '-DERROR=1'",
    "unbuildable": "env.CFLAGS = '-DERROR=undeclared'",
    "elsewhere": "image = 'example.invalid/torch:1'",
    "impossible": "cuda = '12.4'\ngpu = 'K80'",
}


@dataclass(frozen=True)
class Adder:
    directory: Path
    head: str

    def arguments(self, cells, more="", runtime="host"):
        """`cells` are names from the table above."""
        tables = [f"[[include]]\nid = '{name}'\n{_CELLS[name]}" for name in cells]
        matrix = self.directory / "matrix.toml"
        matrix.write_text("\n".join([f"defaults.python = '{_PYTHON}'", *tables, more]))
        project = self.directory / "adder.toml"
        return ["matrix", "--project", project, "--matrix", matrix, "--runtime", runtime]

    def matrix(self, cells, *flags, more="", runtime="host"):
        arguments = [*self.arguments(cells, more, runtime), "--run", "./adder", *flags]
        return in_process.stackbisect(*arguments, out=self.directory / "run")


@pytest.fixture
def adder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    (tmp_path / "adder.toml").write_text(_PROJECT)
    repo = Repo(tmp_path / "repo")
    repo.commit({"adder.c": "not yet C", "VERSION": "0.9"}, tag="v0.9")
    return Adder(tmp_path, repo.commit({"adder.c": _SOURCE, "VERSION": "1.0"}))


def verdicts(ran):
    return {cell["id"]: [it["verdict"] for it in cell["checks"]] for cell in ran.result["cells"]}


def test_every_cell_gets_its_own_verdict_and_a_repeat_builds_nothing(adder, empty_cache):
    cells = ["unbuildable", "elsewhere", "wrong", "impossible", "right"]

    first = adder.matrix(cells, "--probe", "build")

    assert (first.code, first.result["outcome"]) == (1, "failed")
    assert verdicts(first) == {
        "unbuildable": ["build-failed", "build-failed"],
        "elsewhere": ["not-run", "not-run"],
        "wrong": ["pass", "wrong"],
        "right": ["pass", "pass"],
    }
    assert (first.result["revision"]["commit"], first.result["builds"]) == (adder.head, 3)
    assert "Kepler GPUs end at CUDA 11" in first.result["dropped"][0]["reason"]
    assert ["wrong", "pass", "wrong"] in [line.split() for line in first.text.splitlines()]
    assert "which needs Docker" in first.text
    assert "the build: fails exactly where env.CFLAGS = -DERROR=undeclared (1 of 3" in first.text
    assert "run (CPU): fails exactly where env.CFLAGS = -DERROR=1 (1 of 2" in first.text
    assert "undeclared" in (first.out / first.result["cells"][0]["checks"][0]["log"]).read_text()

    again = adder.matrix(cells, "--cell", "ri*", "--cell", "wrong")

    assert verdicts(again) == {"wrong": ["wrong"], "right": ["pass"]}
    assert (again.result["builds"], again.result["runs"]) == (0, 2)


def test_expected_failures_and_unexpected_passes_are_shown_and_fail_nothing(adder, empty_cache):
    expected = "[[expected-failure]]\nprobe = 'run'\nreason = 'adds <b>badly</b> [red]'"

    ran = adder.matrix(["wrong", "right"], more=expected)

    assert ran.code == 0
    assert "wrong (expected)" in ran.text and "unexpected pass" in ran.text
    assert "adds <b>badly</b> [red]" in ran.text
    assert [cell["checks"][0]["unexpected"] for cell in ran.result["cells"]] == [False, True]
    assert "adds &lt;b&gt;badly&lt;/b&gt;" in (ran.out / "index.html").read_text()


@pytest.mark.parametrize(
    ("limit", "code"), [("releases = '<1'", 0), ("releases = '>=1'", 1), ("probe = 'run'", 1)]
)
def test_a_failed_build_is_excused_only_where_it_is_expected(adder, empty_cache, limit, code):
    expected = f"[[expected-failure]]\n{limit}\nreason = 'not written yet'"

    assert adder.matrix(["right"], "v0.9", more=expected).code == code


def test_an_expected_failure_may_name_a_family_a_glob_or_a_declared_probe(adder, empty_cache):
    (adder.directory / "check.py").touch()
    declared = "[[probe]]\nname = 'ours/sum'\nscript = 'check.py'\n"
    names = "['ours/sum', 'ours', 'allreduce', 'training/*', 'ru?']"
    expected = f"[[expected-failure]]\nprobe = {names}\nreason = 'known'"

    ran = adder.matrix(["wrong"], more=declared + expected)

    assert (ran.code, "wrong (expected)" in ran.text) == (0, True)


def test_a_run_in_which_nothing_could_run_is_no_pass(adder, empty_cache):
    ran = adder.matrix(["elsewhere"])

    assert (ran.code, ran.result["outcome"]) == (4, "nothing-ran")


def test_an_environment_that_cannot_be_made_does_not_stop_the_next_cell(adder):
    first = "[axes]\npython = '3.8'\npackages.conda = 'make>9999'"
    project = adder.directory / "adder.toml"
    last = "[[include]]\nid = 'last'\npython = '3.8'\ntorch = '1.10.2'"
    project.write_text(_PROJECT + _packages_of_horovod())

    ran = adder.matrix([], more=f"{first}\n{last}", runtime="conda")

    assert (ran.code, list(verdicts(ran).values())) == (3, [["infra"], ["pass"]])
    assert "make" in ran.result["cells"][0]["checks"][0]["summary"]


def test_the_default_matrix_runs_under_conda_and_replays_its_lock(adder):
    (adder.directory / "adder.toml").write_text(_PROJECT + _packages_of_horovod())
    common = ["matrix", "--project", adder.directory / "adder.toml", "--runtime", "conda"]
    run = ["--run", "./adder && python -V | grep 'Python 3.8'"]
    no_gpus = {"CUDA_VISIBLE_DEVICES": ""}

    ran = stackbisect(*common, *run, out=adder.directory / "run", env=no_gpus)

    assert (ran.code, list(verdicts(ran).values())) == (4, [["pass", "not-run"], ["pass"]])
    on_gpu = ran.result["cells"][0]["checks"][1]
    assert on_gpu["device"] == "gpu"
    assert on_gpu["summary"].startswith("this host has no GPU; on any host, the torch 1.10.2 wheel")
    assert stackbisect(*common, "--list").text.count("conda, cached") == 2

    lock = json.loads((ran.out / "lock.json").read_text())
    del lock["cells"][ran.result["cells"][0]["id"]]
    (ran.out / "lock.json").write_text(json.dumps(lock))
    replay = stackbisect(
        *common, *run, "--lock", ran.out, "--device=cpu", out=adder.directory / "replay"
    )

    assert (replay.code, replay.result["builds"]) == (0, 0)
    assert "the lock has no cell cuda12.4" in replay.text


def _packages_of_horovod():
    """So that these cells are the environments that other tests have installed already."""
    text = shipped("matrices/projects/horovod.toml").read_text()
    return text[text.index("[[packages]]") : text.index("[build]")]


def test_an_interrupted_run_still_has_its_reports(adder, empty_cache):
    started, out = adder.directory / "started", adder.directory / "run"
    command = f"./adder || {{ touch '{started}'; sleep 600; }}"
    arguments = [*adder.arguments(["right", "wrong", "unbuildable"]), "--run", command]

    with subprocess.Popen([*STACKBISECT, *arguments, "--out", out]) as process:
        while process.poll() is None and not started.exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    ran = Ran(process.returncode, "", out)

    assert (ran.code, ran.result["outcome"]) == (130, "stopped")
    assert verdicts(ran) == {"right": ["pass"], "wrong": ["not-run"], "unbuildable": ["not-run"]}
    assert "It was interrupted." in (out / "index.html").read_text()
    assert set(json.loads((out / "lock.json").read_text())["cells"]) == {"right", "wrong"}


def test_the_list_says_what_can_run_and_opens_no_source(tmp_path, empty_cache):
    matrix = tmp_path / "matrix.toml"
    matrix.write_text("[axes]\ncuda = ['none', '11.8', '12.4']\ntorch = ['1.10.2', '2.4']")
    flags = ["--matrix", matrix, "--runtime", "conda", "--repo", tmp_path / "absent"]

    ran = stackbisect("matrix", "v0.23.0", "--list", *flags)

    heading, cpu, old_cuda, new_cuda, _, *dropped = ran.text.splitlines()
    assert (ran.code, heading) == (0, f"{matrix}: 3 cells, 3 dropped")
    assert "conda, not cached; runs on CPUs" in cpu
    assert "cannot run here (conda: conda-forge has no compiler for CUDA 11.8" in old_cuda
    assert "CPU and static checks only (the torch 1.10.2 wheel is for CUDA 10.2" in new_cuda
    assert ["horovod 0.23.0 needs torch <1.11" in line for line in dropped] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "more", "message"),
    [
        (["--cell", "imp*"], "", "impossible is dropped: CUDA 12.4 cannot compile for K80"),
        (["--probe", "biuld"], "", "Did you mean 'build'?"),
        (["v0.99"], "", "v0.99"),
        ([], "[[expected-failure]]\nprobe = 'biuld'\nreason = 'x'", "expected-failure.probe"),
    ],
)
def test_bad_input_is_refused_before_a_run_starts(adder, empty_cache, flags, more, message):
    ran = adder.matrix(["right", "impossible"], *flags, more=more)

    assert ran.code == 2
    assert message in ran.text
    assert not ran.out.exists()


def test_a_project_with_no_build_does_not_pass_for_building(adder, empty_cache):
    arguments = adder.arguments(["right"])
    (adder.directory / "adder.toml").write_text('name = "adder"\nrepository = "repo"')
    ran = stackbisect(*arguments, out=adder.directory / "run")
    assert (ran.code, "no [build] table" in ran.text) == (2, True)


def test_a_lock_is_refused_for_a_cell_that_has_changed(adder, empty_cache, tmp_path):
    lock = shutil.copy(adder.matrix(["right"]).out / "lock.json", tmp_path)
    assert adder.matrix(["right"], "--lock", lock).code == 0
    ran = adder.matrix(["right"], "--lock", lock, more="packages.pip = ['six']")
    assert (ran.code, "made for packages none; the cell now has six" in ran.text) == (2, True)


def test_the_host_does_not_stand_in_for_another_compiler(adder, empty_cache):
    ran = adder.matrix(["right"], more="gcc = 7")
    assert (verdicts(ran), "needs GCC 7" in ran.text) == ({"right": ["not-run"]}, True)


def test_a_cell_without_torch_is_dropped_for_horovod(tmp_path, empty_cache):
    (tmp_path / "m.toml").write_text("[axes]\ntorch = ['none', '1.10.2']")
    ran = stackbisect("matrix", "--list", "--matrix", tmp_path / "m.toml", "--runtime", "conda")
    assert "1 cell, 1 dropped" in ran.text
    assert "horovod needs torch" in ran.text


@pytest.mark.parametrize(("revision", "listed"), [("v0.9", True), ("v1.0", False)])
def test_the_list_expects_a_failure_only_of_its_releases(adder, empty_cache, revision, listed):
    entry = "[[expected-failure]]\nreleases = '<1'\nreason = 'known'"
    ran = stackbisect(*adder.arguments(["right"], entry), "--list", revision)
    assert (ran.code, "expected to fail" in ran.text) == (0, listed)


def test_a_wrong_nccl_revision_is_refused_before_any_cell_is_built(adder, empty_cache):
    cell = "[[include]]\ncuda = '12.4'\nnccl = { git = 'repo', revision = 'v0.8' }"
    ran = adder.matrix(["right"], more=cell)
    assert (ran.code, "v0.9" in ran.text, ran.out.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [("extras.j2", "", "Did you mean 'extra.j2'?"), ("extra.j2", "{% if %}", "extra.j2, line 1")],
)
def test_a_wrong_template_is_refused_before_anything_is_built(adder, name, text, said):
    (adder.directory / name).write_text(text)
    ran = adder.matrix(["right"], "--templates", adder.directory, runtime="docker")
    assert (ran.code, said in ran.text) == (2, True)


@pytest.mark.parametrize(
    ("cell", "cause"), [("", "horovod needs torch"), ("torch = '2.6.0'", "no revision 'v7'")]
)
def test_errors_of_the_default_project_point_to_a_project_file(adder, cell, cause):
    Repo(adder.directory / "repo").commit({"horovod/common/basics.py": "", "setup.py": ""})
    (matrix := adder.directory / "matrix.toml").write_text(f"[[include]]\npython = '3.11'\n{cell}")
    flags = ["v7", "--repo", adder.directory / "repo", "--run", "true", "--matrix", matrix]
    flags += ["--runtime", "host"]
    ran = in_process.stackbisect("matrix", *flags)
    assert (ran.code, cause in ran.text, "run `stackbisect init`" in ran.text) == (2, True, True)
    ran = in_process.stackbisect("matrix", *flags, "--project", "horovod")
    assert (ran.code, cause in ran.text, "run `stackbisect init`" in ran.text) == (2, True, False)
