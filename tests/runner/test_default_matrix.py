"""Which cell a run without a matrix gets, on each kind of host. The GPU hosts are stand-ins."""

from types import SimpleNamespace

import pytest

from stackbisect.config.cell import BaseKind
from stackbisect.config.compatibility import gpu_access
from stackbisect.config.default_cell import Subject, cell_named, cells_that_run, torch_releases
from stackbisect.config.gpus import find_gpu
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import Project, load_project
from stackbisect.config.tables import gpu_table
from stackbisect.journal.directory import saved_run
from stackbisect.journal.events.trials import EnvironmentReady, RunStarted
from stackbisect.runner.default_matrix import Needs, fit_to_host, fit_to_project, giving_gpus
from stackbisect.runtimes.base import RuntimeOptions
from stackbisect.runtimes.conda import CondaRuntime
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.system.host import Host, HostGpu
from tests.support import in_process
from tests.support.commands import stackbisect
from tests.support.nvidia import A100, B200, H100, V100, Card, pretend_gpus
from tests.support.repositories import Repo
from tests.support.torch_index import torch_indexes

SHIPPED = load_matrix("default")
USUAL = SHIPPED.cells[0]
K80, T4 = Card("Tesla K80", "3.7"), Card("Tesla T4", "7.5")
HEADLINE, RECENT = ["0.23.0", "0.24.1"], ["0.27.0", "0.28.1"]


class Anywhere:
    """A runtime that can make any cell, as Docker can where it reaches a registry."""

    def why_unusable(self, cell):
        return None

    def cached(self, cell):
        return None


class ColdConda(CondaRuntime):
    cached = Anywhere.cached


@pytest.fixture
def index(tmp_path, monkeypatch):
    with torch_indexes(tmp_path / "indexes", monkeypatch) as server:
        yield server


def host_with(*cards, driver="550.90.07"):
    gpus = [
        HostGpu(f"GPU-{n}", it.name, int(float(it.capability) * 10)) for n, it in enumerate(cards)
    ]
    return Host("Linux", "x86_64", 2, (), driver, tuple(gpus))


def fitted(host, releases, project="horovod", runtime=None, **needs):
    project = load_project(project) if isinstance(project, str) else project
    needs = Needs([Subject(project, releases)], **needs)
    return fit_to_host(USUAL, needs, [runtime or ColdConda()], host)


def project_with(**keys):
    return Project.model_validate({"name": "mine", **keys})


@pytest.mark.parametrize(
    ("card", "driver", "releases", "runtime", "cell"),
    [
        (V100, "550.90.07", HEADLINE, None, "cuda12.4-torch1.10.2+cu113-py3.8-gcc11-v100"),
        (A100, "535.104.05", HEADLINE, None, "cuda12.2-torch1.10.2+cu113-py3.8-gcc11-a100"),
        (A100, "580.95.05", [None], None, "cuda12.4-torch1.10.2+cu113-py3.8-gcc11-a100"),
        (A100, "550.90.07", RECENT, None, "cuda12.4-torch2.1.2-py3.8-gcc11-a100"),
        (H100, "550.90.07", RECENT, None, "cuda12.4-torch2.1.2-py3.8-gcc11-h100"),
        (B200, "580.95.05", RECENT, None, "cuda12.8-torch2.8.0-py3.9-gcc11-b200"),
        (V100, "550.90.07", HEADLINE, Anywhere(), "cuda11.3-torch1.10.2+cu113-py3.8-gcc10-v100-nv"),
        (K80, "470.57.02", HEADLINE, Anywhere(), "cuda11.3-torch1.10.2+cu113-py3.8-gcc10-k80-nv"),
    ],
)
def test_the_cell_trains_on_the_hosts_gpus(index, card, driver, releases, runtime, cell):
    host = host_with(card, card, driver=driver)
    chosen = fitted(host, releases, runtime=runtime)
    assert chosen.trains and chosen.cell.id.startswith(cell)
    assert len(gpu_access(chosen.cell, host).uuids) == 2
    assert cell_named(chosen.cell.id) == chosen.cell


@pytest.mark.parametrize(
    ("card", "driver", "cuda", "judged", "why"),
    [
        (H100, "550.90.07", "12.4", "H100", "horovod 0.23.0 needs torch <1.11"),
        (B200, "580.95.05", "12.8", "B200", "no torch suits both B200 and the revisions"),
        (A100, "470.57.02", "12.4", "A100", "it needs Docker"),
        (K80, "470.57.02", "12.4", "V100", "it needs Docker"),
    ],
)
def test_where_no_torch_suits_the_kernels_are_still_judged(index, card, driver, cuda, judged, why):
    chosen = fitted(host_with(card, driver=driver), HEADLINE)
    assert (chosen.trains, chosen.cell.cuda, chosen.cell.torch) == (False, cuda, "1.10.2")
    assert why in str(chosen) and str(chosen).endswith(f"kernels are judged for {judged}")
    assert [gpu.name for gpu in chosen.cell.gpus] == [judged]


def test_conda_forge_stands_in_for_pytorchs_index():
    chosen = fitted(host_with(A100), HEADLINE)
    assert chosen.trains and chosen.cell.id == "cuda12.4-torch1.10.2+cu112-py3.9-gcc11-a100"
    for_an_axis = fitted(host_with(A100), HEADLINE, pypi_only=True)
    assert not for_an_axis.trains and "from PyPI alone" in for_an_axis.reason


def test_offline_nothing_is_chosen_that_the_cache_lacks(index, monkeypatch):
    monkeypatch.setenv("STACKBISECT_OFFLINE", "1")
    assert fitted(host_with(H100), RECENT).cell == USUAL
    has_one = SimpleNamespace(why_unusable=lambda _: None, cached=lambda it: it.torch == "2.4.1")
    assert fitted(host_with(H100), RECENT, runtime=has_one).cell.torch == "2.4.1"
    assert index.requested == []


@pytest.mark.parametrize(
    ("keys", "needs", "torch"),
    [
        ({}, {}, "2.1.2"),
        ({"torch-rules": [{"releases": ">=1", "torch": ">=2.6", "reason": ""}]}, {}, "2.6.0"),
        ({"packages": [{"pip": ["torch>=2.4,<2.9"]}]}, {}, "2.4.1"),
        ({}, {"torch": "2.5.1"}, "2.5.1"),
    ],
)
def test_another_project_gets_a_toolkit_of_torchs_own_cuda(index, keys, needs, torch):
    cell = fitted(host_with(A100), ["1.0"], project_with(**keys), **needs).cell
    assert (cell.cuda, cell.torch) == ("12.4", torch)


def test_an_nccl_gets_a_torch_that_can_load_it(index):
    nccl = project_with(run={"nccl-library": "lib/libnccl.so.2"})
    for release, torch in [("2.16.2", "2.0.1"), ("2.9.9", None)]:
        chosen = fitted(host_with(A100), [release], nccl, Anywhere())
        assert (chosen.cell.torch if chosen.trains else None) == torch


@pytest.mark.parametrize(
    ("driver", "releases", "cuda", "torch"),
    [
        ("550.90.07", ["2.18.3", "2.21.5"], "11.7", "2.0.1"),
        ("550.90.07", ["2.21.5", "2.26.2"], "12.4", "2.1.2"),
        ("550.90.07", [None], "12.4", "2.1.2"),
        ("525.60.13", ["2.28.3", "2.29.2"], "12.4", "2.1.2"),
        ("470.57.02", ["2.21.5", "2.26.2"], "11.4", "2.0.1"),
        ("470.57.02", ["2.28.3", "2.29.2"], "12.4", None),
        ("550.90.07", ["2.16.2", "2.29.2"], "12.4", None),
    ],
)
def test_an_nccl_gets_a_cuda_that_compiles_it(index, driver, releases, cuda, torch):
    chosen = fitted(host_with(A100, driver=driver), releases, "nccl", Anywhere())
    assert (chosen.cell.cuda, chosen.cell.torch if chosen.trains else None) == (cuda, torch)


def test_a_base_image_of_the_users_is_not_taken_for_nvidias(index):
    chosen = fitted(host_with(V100), HEADLINE, runtime=Anywhere(), own_base=True)
    assert chosen.trains and chosen.cell.base.kind is BaseKind.PLAIN


@pytest.mark.parametrize(
    ("cards", "name"),
    [([T4, A100], "A100"), ([T4, T4, A100], "T4"), ([Card("NVIDIA Z 900", "8.6")], "sm_86")],
)
def test_the_cell_is_for_the_commonest_gpu(index, cards, name):
    assert [gpu.name for gpu in fitted(host_with(*cards), RECENT).cell.gpus] == [name]


@pytest.mark.parametrize("driver", ["450.119.04", "525.60.13", "570.26", "610.43.02"])
def test_each_cell_on_offer_can_use_its_gpu_and_be_named(driver):
    offered = 0
    for sm in gpu_table().sm:
        host = Host("", "", 1, (), driver, (HostGpu("GPU-0", "unknown", sm),))
        for cell in cells_that_run(USUAL, torch_releases(USUAL), find_gpu(f"sm_{sm}"), driver):
            assert gpu_access(cell, host).uuids and cell_named(cell.id) == cell
            offered += 1
    assert offered > 50


def test_without_a_gpu_only_the_projects_rules_move_the_cells():
    assert fitted(host_with(driver=None), HEADLINE) is None
    for releases in (HEADLINE, RECENT, []):
        assert (
            fit_to_project(SHIPPED, Needs([Subject(load_project("horovod"), releases)])) == SHIPPED
        )
    newer = project_with(**{"torch-rules": [{"releases": ">=2", "torch": ">=2.5", "reason": ""}]})
    cells = fit_to_project(SHIPPED, Needs([Subject(newer, ["1.0", "2.0"])])).cells
    assert [(it.torch, it.python) for it in cells] == [("2.5.1", "3.9")] * 2


@pytest.mark.parametrize(
    "name", ["cuda13.0-torch2.13.0-py3.12-gcc11-v100", "cpu-torch0.1-py3.8-gcc11", "cuda*", ""]
)
def test_what_is_no_possible_cell_names_none(name):
    assert cell_named(name) is None


@pytest.mark.parametrize(("known", "kept"), [(("runc",), False), (("runc", "nvidia"), True)])
def test_a_docker_that_cannot_give_gpus_is_passed_over(monkeypatch, known, kept):
    monkeypatch.setenv("PATH", "")
    docker = DockerRuntime(RuntimeOptions())
    docker.daemon = SimpleNamespace(facts=SimpleNamespace(runtimes=known))
    docker.containers = SimpleNamespace(is_remote=False)
    monkeypatch.setattr(docker, "_why_no_daemon", lambda: None)
    assert (docker in giving_gpus((docker, CondaRuntime()), host_with(V100))) == kept
    assert docker in giving_gpus((docker, CondaRuntime()), host_with())


@pytest.mark.parametrize(
    ("flags", "cell"),
    [
        (["v0.28.1"], "cuda12.4-torch2.1.2-py3.8-gcc11-h100"),
        (["v0.28.1", "--cell=*h100"], "cuda12.4-torch2.1.2-py3.8-gcc11-h100"),
        (["v0.23.0"], "cuda12.4-torch1.10.2-py3.8-gcc11-h100"),
        ([], "cuda12.4-torch2.1.2-py3.8-gcc11-h100"),
        (["v2.17.1-1", "--project=nccl"], "cuda12.4-torch1.10.2-py3.8-gcc11-h100"),
        (["--cell", USUAL.id], USUAL.id),
        (["--cell=cuda12.8-torch2.8.0-py3.9-gcc11-b200"], "cuda12.8-torch2.8.0-py3.9-gcc11-b200"),
        (["--matrix=default"], USUAL.id),
    ],
)
def test_the_listing_shows_the_fitted_cell(tmp_path, monkeypatch, flags, cell):
    pretend_gpus(monkeypatch, tmp_path, [H100])
    listed = in_process.stackbisect("matrix", *flags, "--list", "--runtime=conda")
    assert listed.code == 0 and cell in listed.text
    assert ("warning: no torch" in listed.text) == cell.endswith("1.10.2-py3.8-gcc11-h100")
    assert ("newest releases, and horovod <0.24 needs" in listed.unwrapped) == (flags == [])


@pytest.fixture
def old_project(tmp_path):
    """The flags of a project that needs an old torch. Its check passes unless it has a GPU."""
    repo = Repo(tmp_path / "repo")
    ends = repo.commit(), repo.commit()
    rule = '[[torch-rules]]\nreleases = ">=0"\ntorch = "<1.11"\nreason = "it is old"\n'
    trainer = '[[packages]]\npip = ["trainer"]\n'  # So no other test gets these cached locks.
    (tmp_path / "old.toml").write_text(f'name = "old"\nrepository = "repo"\n{rule}{trainer}')
    check = '--run=test -z "$CUDA_VISIBLE_DEVICES"'
    return ["bisect", *ends, "--project", tmp_path / "old.toml", "--runtime=conda", check]


def cells_of(ran):
    return {it.cell for it in saved_run(ran.out).journal.read(EnvironmentReady)}


def test_a_command_gets_the_gpus_and_a_resumed_run_keeps_its_cell(
    index, old_project, tmp_path, monkeypatch
):
    pretend_gpus(monkeypatch, tmp_path, [V100])
    ran = stackbisect(*old_project, out=tmp_path / "out")
    cell = "cuda12.4-torch1.10.2+cu113-py3.8-gcc11-v100"
    assert cells_of(ran) == {cell} and "Both ends fail" in ran.text
    assert {it["device"] for it in ran.events("trial-ran")} == {"gpu"}

    journal = ran.out / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    assert saved_run(ran.out).journal.read(RunStarted)[0].default_cell == cell
    # The same cell under another ID, which choosing again would not give.
    journal.write_text(journal.read_text().replace(cell, kept := cell.replace("v100", "sm_70")))
    assert stackbisect("resume", ran.out).code == ran.code
    assert cells_of(ran) == {kept}
    assert cells_of(stackbisect(*old_project, "--lock", ran.out, out=tmp_path / "again")) == {kept}


def test_a_command_that_gets_no_gpu_is_not_cleared_in_silence(
    index, old_project, tmp_path, monkeypatch
):
    pretend_gpus(monkeypatch, tmp_path, [H100])
    ran = stackbisect(*old_project, out=tmp_path / "out")
    assert "no torch suits both H100" in ran.text.splitlines()[0]
    assert "the probe 'run' runs on CPUs" in ran.unwrapped
    assert "a fault on GPUs would not have shown" in ran.result["reason"]


def test_a_gpu_newer_than_the_tables_gets_a_warning_and_no_old_cuda():
    chosen = fitted(host_with(Card("NVIDIA Z100", "14.0")), RECENT, runtime=Anywhere())
    assert (chosen.cell, chosen.trains) == (USUAL, False) and "sm_140" in chosen.reason
