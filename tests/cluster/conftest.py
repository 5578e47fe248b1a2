import pytest

from tests.cluster.bench import Bench


@pytest.fixture
def bench(tmp_path, cluster):
    return Bench(tmp_path, cluster)
