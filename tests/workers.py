"""Keeps tests that share a costly service on one worker, when they run in parallel."""

import pytest

_SERVICES = ("docker_daemon", "horovod_bench", "slurm_daemons")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        service = next((name for name in _SERVICES if name in item.fixturenames), None)
        item.add_marker(pytest.mark.xdist_group(service or item.module.__name__))
