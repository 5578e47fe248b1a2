import json
from functools import cache

import pytest

from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.config.tables import torch_table
from stackbisect.workflows import init as starter
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo, snapshot
from tests.support.starters import broken_project, nox, with_the_commands_on_path

FILES = ["noxfile.py", "stackbisect-matrix.toml", "stackbisect-project.toml"]


@pytest.fixture
def initialised(tmp_path):
    def initialise(files, name="mine"):
        repo = Repo(tmp_path / name)
        repo.commit(files)
        assert stackbisect("init", repo.path).code == 0
        return repo.path

    return initialise


def test_the_noxfile_bisects_with_the_users_commands(tmp_path, empty_cache):
    repo, culprit, flags = broken_project(tmp_path / "it's my (project)", "own commands")
    env = {"PATH": with_the_commands_on_path()}
    assert stackbisect("init", repo.path, *flags, env=env).code == 0
    out = tmp_path / "out"

    more = ["--runtime=host", "--no-explain", "--out", out]
    assert nox(repo, "-s", "bisect", "--", "v1", "HEAD", *more) == 0

    result = json.loads((out / "result.json").read_text())
    assert [it["commit"] for it in result["culprits"]] == [culprit]


def test_nothing_is_overwritten(initialised, tmp_path):
    top = initialised({"noxfile.py": "# mine\n", "stackbisect-matrix.toml": "# mine\n"})
    (top / "stackbisect-project.toml").unlink()
    (top / "stackbisect-project.toml").symlink_to(tmp_path / "elsewhere")
    before = {file: file.read_text() for file in top.iterdir() if file.is_file()}

    again = stackbisect("init", top, "--run", "another")

    assert again.text.count("kept ") == 3 and "nox -f stackbisect-noxfile.py" in again.text
    assert {file: file.read_text() for file in top.iterdir() if file.is_file()} == before
    assert [before[top / name] for name in FILES[:2]] == ["# mine\n"] * 2
    assert not (tmp_path / "elsewhere").exists()


def test_a_second_run_from_a_subdirectory_adds_nothing(initialised):
    top = initialised({"src/a": ""})
    assert stackbisect("init", top / "src").text.count("kept ") == 3
    assert sorted(it.name for it in top.rglob("*.*") if ".git" not in it.parts) == FILES


def test_a_package_gets_its_dependencies_its_torch_and_that_torchs_cuda(initialised):
    pyproject = """
        build-system.requires = ["setuptools>=61", "torch"]
        project.requires-python = ">=3.9,<3.11"
        project.dependencies = ["Torch>=2,<2.6", "horovod", "numpy; os_name=='posix'", "a @ file:a"]
    """
    top = initialised({"pyproject.toml": pyproject, "ops/add.cu": "", "tests/test_add.py": ""})
    (packages,) = load_project(str(top / FILES[2])).packages
    assert packages.pip == ('numpy; os_name == "posix"', "pytest", "setuptools>=61", "wheel")
    assert [cell.id for cell in load_matrix(str(top / FILES[1])).cells] == [
        "cuda12.4-torch2.5.1-py3.10-gcc11",
        "cpu-torch2.5.1-py3.10-gcc11",
    ]


SETUP_CFG = """[metadata]
name = mine
[options]
python_requires = <3.11
install_requires =
    torch<2.6
    six; os_name == "posix"
[options.extras_require]
testing =
    hypothesis; python_version > "3"
docs = sphinx
"""


def test_the_build_backend_is_asked_in_a_copy(tmp_path):
    repo = Repo(tmp_path / "mine")
    repo.commit({"setup.py": "import setuptools; setuptools.setup()", "tests/test_it.py": ""})
    (repo.path / "setup.cfg").write_text(SETUP_CFG)
    before = snapshot(repo.path)
    assert stackbisect("init", repo.path).code == 0
    (packages,) = load_project(str(repo.path / FILES[2])).packages
    named = {it for it in packages.pip if not it.startswith(("setuptools", "wheel"))}
    assert named == {'hypothesis; python_version > "3"', "pytest", 'six; os_name == "posix"'}
    assert load_matrix(str(repo.path / FILES[1])).cells[0].id == "cpu-torch2.5.1-py3.10-gcc11"
    assert sorted(it.name for it, _ in snapshot(repo.path).items() - before.items()) == FILES


def test_a_backend_that_fails_leaves_a_warning_and_the_requirements_file(tmp_path):
    repo = Repo(tmp_path / "mine")
    backend = 'build-system = { requires = [], build-backend = "own", backend-path = ["."] }'
    own = "def get_requires_for_build_wheel(_): raise OSError('no CUDA_HOME')"
    repo.commit({"pyproject.toml": backend, "own.py": own, "requirements.txt": "six"})
    ran = stackbisect("init", repo.path)
    assert "add them to stackbisect-project.toml: OSError: no CUDA_HOME" in ran.text
    assert "six" in load_project(str(repo.path / FILES[2])).packages[0].pip


def test_every_known_torch_gives_cells_that_can_exist(initialised, monkeypatch):
    monkeypatch.setattr(starter, "HostRuntime", cache(starter.HostRuntime))  # For speed.
    top = initialised({"add.cu": ""})
    for series in torch_table().series.values():
        (top / "requirements.txt").write_text(f"torch=={series.releases[0]}  # pinned\n-e .\n")
        (top / FILES[1]).unlink()
        stackbisect("init", top)
        cells = load_matrix(str(top / FILES[1])).cells
        assert [cell.torch for cell in cells] == [series.releases[0]] * 2


def test_a_fork_of_horovod_gets_the_shipped_recipe_and_cells(initialised):
    top = initialised({"horovod/common/basics.py": "", "setup.py": ""})
    assert not (top / FILES[2]).exists()
    assert load_matrix(str(top / FILES[1])).cells == load_matrix("default").cells
    assert '["--project=horovod", f"--repo={HERE}"]' in (top / FILES[0]).read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["."], "is not in a git checkout"),
        (["missing"], "is not in a git checkout"),
        (["mine", "--run", " "], "--run is empty"),
        (["mine"], "pyproject.toml is not valid TOML"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    Repo(tmp_path / "mine").commit({"pyproject.toml": "[project"})
    monkeypatch.chdir(tmp_path)
    ran = stackbisect("init", *arguments, env={"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)})
    assert ran.code == 2 and cause in ran.text
    assert not [*tmp_path.rglob("stackbisect-*")]
