import os
import signal
from pathlib import Path

import pytest

from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.runner.stack import cell_with_packages
from stackbisect.runtimes.conda import CondaRuntime
from tests.support.in_process import forgetting
from tests.support.quiet import Quiet

pytest_plugins = [
    "tests.support.apptainer",
    "tests.support.browser",
    "tests.support.dockerd",
    "tests.support.kubernetes.cluster",
    "tests.support.registry",
    "tests.runtimes.docker.slim_cell",
    "tests.support.skips",
    "tests.support.slurm",
    "tests.support.sshd",
    "tests.support.stacks",
    "tests.support.workers",
]


def pytest_configure():
    # A background job starts with Ctrl-C ignored, and would pass that on to its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("GITHUB_STEP_SUMMARY", None)  # Or each test's run would be added to it.
    # The tests get the same packages with a network as behind a mirror of PyPI alone.
    os.environ["STACKBISECT_TORCH_INDEX"] = "none"


@pytest.fixture(scope="session", autouse=True)
def cache_for_tests():
    """Apart from the user's own cache, and kept, so that only the first run installs and builds."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        if "STACKBISECT_CACHE" not in os.environ:
            patch.setenv("STACKBISECT_CACHE", str(home / "stackbisect-tests"))
        yield


@pytest.fixture(autouse=True)
def forgetting_secrets():
    """One test's variables would go on being masked in later tests."""
    with forgetting():
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STACKBISECT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def cuda_environment(cache_for_tests, tmp_path_factory):
    """The default cell under conda: real nvcc, cuobjdump, NCCL and torch."""
    cell = cell_with_packages(load_project("horovod"), load_matrix("default").cells[0])
    log = tmp_path_factory.mktemp("environment") / "log"
    return CondaRuntime().prepare(cell, Quiet(), log)
