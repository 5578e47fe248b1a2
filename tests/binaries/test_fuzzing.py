"""Any file is read or refused in a line: no hang, no huge allocation and no other exception."""

import pytest

from tests.binaries.fuzzing import SEEDS, fuzz, seed_file

pytest_plugins = ["tests.binaries.samples"]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_kernel_reader_survives_mutations(samples, tmp_path, seed):
    fuzz("kernels", seed_file(samples, seed), tmp_path / "mutated", range(300))


def test_the_reader_of_linked_libraries_survives_mutations(samples, tmp_path):
    fuzz("linking", seed_file(samples, "cpu.so"), tmp_path / "mutated", range(100))
