"""A damaged file may be refused or found at risk. It never passes, and never raises otherwise."""

import io
import os
import zipfile
from contextlib import suppress

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.binaries.coverage import group_kernels
from stackbisect.binaries.inventory import read_inventory
from stackbisect.binaries.region import BinaryError

pytest_plugins = ["tests.binaries.samples"]

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "damaged"


@pytest.fixture(scope="module", params=["faulty.so", "faulty.a", "wheel"])
def faulty(request, samples):
    if request.param != "wheel":
        return samples[request.param].read_bytes()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.write(samples["faulty.so"], "demo/ops.so")
    return packed.getvalue()


def assert_never_passes(path):
    with suppress(BinaryError):
        groups = group_kernels(read_inventory(path).kernels)
        # Two generations, as one changed byte could truly relabel the sm_52 code for either.
        assert not groups or any(g.coverage(sm).at_risk for g in groups for sm in (70, 80))


def header_offsets(data):
    """Random offsets would mostly land in machine code, which is never read."""
    marks = (b"\x7fELF", b"\x50\xed\x55\xba", b"!<arch>", b"PK\x03\x04", b"PK\x01\x02")
    starts = [at for at in range(len(data)) if data.startswith(marks, at)]
    near_marks = {at for start in starts for at in range(start, min(start + 128, len(data)))}
    return sorted(near_marks | set(range(len(data) - 2500, len(data))))


@pytest.fixture(scope="module")
def offsets(faulty):
    return st.sampled_from(header_offsets(faulty)) | st.integers(0, len(faulty) - 1)


@seeded
@given(data=st.data())
def test_changed_bytes_never_give_a_pass(faulty, offsets, scratch, data):
    damaged = bytearray(faulty)
    changes = st.dictionaries(offsets, st.integers(0, 255), min_size=1, max_size=4)
    for offset, value in data.draw(changes).items():
        damaged[offset] = value
    scratch.write_bytes(damaged)
    assert_never_passes(scratch)


@seeded
@given(data=st.data())
def test_a_truncated_file_is_refused(faulty, offsets, scratch, data):
    # The first eight bytes of an archive are a whole, empty one.
    scratch.write_bytes(faulty[: data.draw(offsets.filter(lambda size: size != 8))])
    with pytest.raises(BinaryError):
        read_inventory(scratch)


def test_an_archive_cut_between_two_members_is_refused(samples, tmp_path):
    whole = samples["faulty.a"].read_bytes()
    last_header = whole.index(samples["faulty-link.o"].read_bytes()) - 60
    (tmp_path / "cut.a").write_bytes(whole[:last_header])
    with pytest.raises(BinaryError, match="archive is cut short"):
        read_inventory(tmp_path / "cut.a")


def test_a_ruined_fat_binary_is_refused(samples, tmp_path):
    data = bytearray(samples["whole.so"].read_bytes())
    start = ELFFile(io.BytesIO(data)).get_section_by_name(".nv_fatbin")["sh_offset"]
    data[start : start + 4] = b"oops"
    (tmp_path / "ops.so").write_bytes(data)
    with pytest.raises(BinaryError, match=rf"ops\.so: the fat binary at byte {start} is damaged"):
        read_inventory(tmp_path)


@pytest.mark.parametrize("content", [b"", bytes(4096), b"\x7fEL", b"\x7fELF\x02\x01"])
def test_a_ruined_library_is_not_hidden_by_a_healthy_neighbour(samples, tmp_path, content):
    (tmp_path / "healthy.so").write_bytes(samples["whole.so"].read_bytes())
    (tmp_path / "ruined.so").write_bytes(content)
    with pytest.raises(BinaryError, match=r"ruined\.so"):
        read_inventory(tmp_path)


def test_a_named_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.so")
    with pytest.raises(BinaryError, match="not a regular file"):
        read_inventory(tmp_path / "pipe.so")
    assert not read_inventory(tmp_path).kernels
