import random

from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.config.cell import Cell, Gpu, NcclSource
from stackbisect.config.shards import divide, hardware_of

_values = st.tuples(
    st.sampled_from([None, "12.4", "12.8"]),
    st.sampled_from(["2.6.0", "2.8.0"]),
    st.sampled_from([(), (Gpu("V100", 70),), (Gpu("A100", 80), Gpu("H100", 90))]),
    st.sampled_from([None, "550"]),
)
matrices = st.lists(_values, max_size=40).map(
    lambda rows: [
        Cell(f"cell{number}", "3.11", torch, cuda, gpus=gpus, driver=driver)
        for number, (cuda, torch, gpus, driver) in enumerate(rows)
    ]
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def ids(shards):
    return [[cell.id for cell in shard] for shard in shards]


@seeded
@given(matrices, st.integers(1, 45))
def test_each_cell_is_in_one_shard_whatever_the_order_of_the_file(cells, count):
    shards = divide(cells, count)

    assert len(shards) == count
    assert sorted(it for shard in ids(shards) for it in shard) == sorted(it.id for it in cells)
    assert sum(map(bool, shards)) == min(count, len(cells))
    assert ids(divide(random.Random(count).sample(cells, len(cells)), count)) == ids(shards)
    if count >= len({hardware_of(cell) for cell in cells}):
        assert all(len({hardware_of(cell) for cell in shard}) <= 1 for shard in shards)


def test_a_cut_moves_to_keep_an_environment_in_one_shard():
    torches = ["2.6.0", "2.8.0"] * 5 + ["2.8.0"] * 2
    cells = [Cell(f"c{n}", "3.11", torch, env={"N": str(n)}) for n, torch in enumerate(torches)]

    assert [{it.torch for it in shard} for shard in divide(cells, 2)] == [{"2.6.0"}, {"2.8.0"}]


def test_one_large_environment_is_still_shared_out():
    cells = [Cell(f"c{n}", "3.11", "2.6.0" if n else "2.8.0") for n in range(100)]

    assert [len(shard) for shard in divide(cells, 4)] == [25] * 4


def test_where_a_checkout_lies_does_not_change_the_shards():
    def cells(one, other):
        sources = (NcclSource(one), NcclSource(other))
        return [Cell(name, cuda="12.4", nccl=it) for name, it in zip("ab", sources, strict=True)]

    assert ids(divide(cells("/a", "/b"), 2)) == ids(divide(cells("/z", "/b"), 2))
