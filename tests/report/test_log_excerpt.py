import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.report.log_excerpt import read_excerpt

HARMLESS = [
    b"$ sh -c 'echo error: a command may say anything'",
    b"g++ -Werror=return-type -c error.cc -o error_handler.o",
    b"-- Performing Test HAS_FLAG - Failed",
    b"TORCH_NCCL_ASYNC_ERROR_HANDLING=1 NCCL_IB_FATAL=0",
    b"0 errors",
]


@pytest.fixture(scope="module")
def excerpt(tmp_path_factory):
    log = tmp_path_factory.mktemp("logs") / "log"

    def of(lines, failed=True):
        log.write_bytes(b"\n".join(lines))
        return read_excerpt(log, failed)

    return of


@pytest.mark.parametrize(
    "error",
    [
        "ops.cc:3:1: error: no such name",
        "ops.cc:3:1: \x1b[01;31m\x1b[Kerror: \x1b[m\x1b[Kno such name",
        "CMake Error at CMakeLists.txt:12 (cuda_add_library):",
        "make[2]: *** [ops.o] Error 1",
        "[1,0]<stderr>:Traceback (most recent call last):",
        "AssertionError",
        "FAILED test_sum.py::test_sum",
        "node:1:1 [0] NCCL WARN Cuda failure",
        "ld: ops.o: undefined reference to `scale'",
    ],
)
def test_a_long_log_is_cut_around_its_first_error(excerpt, error):
    found = excerpt([*HARMLESS * 1000, error.encode(), *HARMLESS * 1000, b"error: later", b"end"])

    assert [line.number for line in found.lines if line.is_error] == [5001]
    assert found.lines[0].text == "4,992 lines left out"
    assert (found.lines[-1].number, found.lines[-1].text) == (10_003, "end")
    assert len(found.lines) < 50


def test_an_error_deep_in_one_long_line_is_shown_and_credentials_are_not(excerpt):
    url = b" https://someone:" + b"hunter2" * 30 + b"@example.org/ "

    (line,) = excerpt([b"x" * 100_000 + url + b"error: refused" + b"y" * 100_000]).lines

    assert "error: refused" in line.text and "hunter2" not in line.text
    assert len(line.text) < 500


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([b"", b"\xff", b"fine", b"error: no", b"$ error: no"]), max_size=150),
    st.booleans(),
)
def test_every_line_is_shown_under_its_number_or_counted_as_left_out(excerpt, lines, failed):
    expected = 1
    for line in excerpt([*lines, b"end"], failed).lines:
        if line.number is None:
            expected += int(line.text.split()[0])
        else:
            assert line.number == expected
            assert line.text == [*lines, b"end"][expected - 1].decode(errors="replace")
            expected += 1
    assert expected == len(lines) + 2
