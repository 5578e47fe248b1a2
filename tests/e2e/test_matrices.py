"""The shipped matrices, with real Horovod."""

import pytest

from stackbisect.system.host import detect_host
from tests.support.commands import stackbisect
from tests.support.manual import typed

pytestmark = pytest.mark.e2e


def matrix(out, *flags):
    return stackbisect("matrix", "v0.28.1", "--source", "releases", *flags, out=out)


def verdicts(cell):
    return {(check["probe"], check["device"]): check["verdict"] for check in cell["checks"]}


def assert_cuda_cell_passes(ran):
    (cell,) = ran.result["cells"]
    seen = verdicts(cell)
    on_gpus = seen["gradient-average", "gpu"]
    assert on_gpus in (("pass", "not-run") if detect_host().gpus else ("not-run",))
    on_any_host = [("gradient-average", "cpu"), ("kernel-coverage", None), ("nccl-loaded", None)]
    assert [seen[check] for check in on_any_host] == ["pass"] * 3
    assert ran.code == (0 if on_gpus == "pass" else 4)


def test_the_cpu_matrix_in_docker_and_a_repeat_builds_nothing(on_docker, tmp_path):
    ran = matrix(tmp_path / "first", "--matrix", "cpu", "--runtime", "docker")
    cells = ran.result["cells"]
    assert (ran.code, [cell["runtime"] for cell in cells]) == (0, ["docker", "docker"])
    assert [verdicts(cell)["gradient-average", "cpu"] for cell in cells] == ["pass", "pass"]
    images = on_docker.client.api.images(quiet=True, all=True)
    again = matrix(tmp_path / "again", "--matrix", "cpu", "--runtime", "docker")
    assert (again.code, again.result["builds"]) == (0, 0)
    assert set(on_docker.client.api.images(quiet=True, all=True)) == set(images)


def test_a_cuda_cell_in_docker(on_docker, tmp_path):
    assert_cuda_cell_passes(matrix(tmp_path / "out", "--cell", "cuda*", "--runtime", "docker"))


def test_the_release_matrix_builds_with_cuda_13_and_torch_2(tmp_path):
    ran = typed("stackbisect matrix v0.28.1 --matrix release", "--cell=cuda13.0*", cwd=tmp_path)
    assert_cuda_cell_passes(ran)
    assert "c++17" in ran.result["cells"][0]["fixups"]
