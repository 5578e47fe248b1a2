"""The mutations of tests/binaries/test_fuzzing.py, continued."""

import pytest

from tests.binaries.fuzzing import SEEDS, fuzz, seed_file

pytest_plugins = ["tests.binaries.samples"]
pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(
    ("reader", "seed"), [*(("kernels", seed) for seed in SEEDS), ("linking", "cpu.so")]
)
def test_a_reader_survives_many_mutations(samples, tmp_path, reader, seed):
    fuzz(reader, seed_file(samples, seed), tmp_path / "mutated", range(300, 5300))
