"""Shares tests out by the costly services that they use: among workers, and between the tiers."""

import pytest

_SHARED_BY_A_WORKER = ("docker_daemon", "horovod_bench", "kubernetes_daemons", "slurm_daemons")
_SERVICES = {*_SHARED_BY_A_WORKER, "apptainer", "browser", "cuda_environment", "horovod_repo"}
_SERVICES |= {"mpirun", "own_daemon", "registry", "torch_run"}


def pytest_addoption(parser):
    parser.addoption("--no-services", action="store_true", help="leave out tests that need one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--no-services"):
        config.hook.pytest_deselected(items=[it for it in items if _needs_a_service(it)])
        items[:] = [it for it in items if not _needs_a_service(it)]
    for item in items:
        service = next((name for name in _SHARED_BY_A_WORKER if name in item.fixturenames), None)
        item.add_marker(pytest.mark.xdist_group(service or item.module.__name__))


def _needs_a_service(item):
    return not _SERVICES.isdisjoint(item.fixturenames)
