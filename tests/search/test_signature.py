import pytest

from stackbisect.search.signature import error_line, normalise

SAME = [
    ("segfault at 0x7f3a9c001230", "segfault at 0x55d0c0ffee00"),
    ("worker (pid 4121) died", "worker (pid 87) died"),
    ("==311==ERROR: AddressSanitizer: leak", "==90210==ERROR: AddressSanitizer: leak"),
    ("2024-03-01T10:15:02.113Z FATAL no route", "2025-11-30T23:59:59.001Z FATAL no route"),
    ("E0301 10:15:02.113 412 ops.cc:88] bad", "E1130 23:59:59.001 9 ops.cc:91] bad"),
    ("cannot open /tmp/tmpa8_x2kq1/out.bin", "cannot open /tmp/tmpzzqwerty/out.bin"),
    ("cannot open /tmp/build.Xk29fa", "cannot open /tmp/build.pQ77aa"),
    ("/cache/3fa9c21/src/a.cc:17:5: error: no x", "/cache/b71d0e4/src/a.cc:203:9: error: no x"),
    ('File "run.py", line 12, in main', 'File "run.py", line 140, in main'),
    ("[1,0]<stderr>:ValueError: shape", "[1,3]<stderr>:ValueError: shape"),
    ("[rank0]: RuntimeError: rank 0 is late", "[rank7]: RuntimeError: rank 7 is late"),
    ("node1:311:340 [0] NCCL WARN no ring", "node2:98:101 [3] NCCL WARN no ring"),
    ("refused by 10.0.0.4:41233", "refused by 10.0.0.9:5012"),
    ("FAIL: error 0.0312 is above 1e-05", "FAIL: error -7.5e-3 is above 1e-05"),
    ("too slow: 212 ms", "too slow: 1087.5ms"),
    ("FAIL: only 48213 requests", "FAIL: only 1,051,377 requests"),
    ("FAIL: got 7, 312 lost", "FAIL: got 41, 988 lost"),
    ("Mismatched elements: 22 / 64", "Mismatched elements: 7 / 64"),
    ("error: 31 of 100 differ", "error: 8 of 100 differ"),
    ("error in v1.2-11-g17f902b", "error in v1.3-2-gabcdef0-dirty"),
    ("FAIL: got 0.25.", "FAIL: got 0.5."),
    ("\x1b[31merror\x1b[0m:   no  input", "error: no input"),
]

DIFFERENT = [
    ("KeyError: 'lr'", "KeyError: 'momentum'"),
    ("TypeError: bad shape", "ValueError: bad shape"),
    ("FAILED test_case_1", "FAILED test_case_2"),
    ("status=404", "status=500"),
    ("CUDA error 209", "CUDA error 700"),
    ("failed with code 1045", "failed with code 2002"),
    ("no kernel for sm_70", "no kernel for sm_80"),
    ("float16 overflow", "float32 overflow"),
    ("cannot open /tmp/tmpa8_x2kq1/in.bin", "cannot open /tmp/tmpa8_x2kq1/out.bin"),
    ("src/a.cc:17: error: no x", "src/b.cc:17: error: no x"),
    ("needs version 1.2.3", "needs version 1.4.0"),
    ("weight is 0.5", "weight is nan"),
]

CHAINED = """\
Traceback (most recent call last):
  File "a.py", line 2, in <module>
    options["lr"]
KeyError: 'lr'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "a.py", line 4, in <module>
    raise ValueError("no learning rate")
ValueError: no learning rate
"""

LAUNCHED = """\
[1]<stderr>:Traceback (most recent call last):
[1]<stderr>:IndexError: list index out of range
[0]<stderr>:RuntimeError: Connection closed by peer [127.0.0.1]:4121
RuntimeError: Horovod detected that one or more processes exited with non-zero status
"""

COMPILED = """\
  error: subprocess-exited-with-error
  ops.cc:3:1: warning: unused variable 'error'
  ops.cc:17:5: error: 'scale' was not declared in this scope
  ops.cc:18:5: error: expected ';'
  make[2]: *** [ops.o] Error 1
  subprocess.CalledProcessError: Command 'cmake' returned non-zero exit status 2.
"""

PYTEST = """\
>       assert total == 4
E       assert 3 == 4
FAILED test_sum.py::test_total - assert 3 == 4
===== 1 failed in 0.02s =====
"""


@pytest.mark.parametrize(("one", "other"), SAME)
def test_details_that_vary_between_runs_are_dropped(one, other):
    assert normalise(one) == normalise(other)


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_different_failures_stay_different(one, other):
    assert normalise(one) != normalise(other)


@pytest.mark.parametrize(
    ("output", "line"),
    [
        (CHAINED, "ValueError: no learning rate"),
        (LAUNCHED, "IndexError: list index out of range"),
        (COMPILED, "ops.cc:17:5: error: 'scale' was not declared in this scope"),
        (PYTEST, "assert 3 == 4"),
        ("    assert a == b\n           ^^^^^^\nAssertionError\n", "AssertionError: assert a == b"),
        (
            "CMake Error at CMakeLists.txt:9 (message):\n  No MPI\n",
            "CMake Error at CMakeLists.txt:9 (message): No MPI",
        ),
        (
            "run.sh: line 3: 412 Segmentation fault ./a",
            "run.sh: line 3: 412 Segmentation fault ./a",
        ),
        ("testing error paths\nFAIL: sum is off\n", "FAIL: sum is off"),
        ("make: *** [all] Error 2\n", "make: *** [all] Error 2"),
        (
            '  File "a.py", line 1\n    f()\nqueue.Empty: jobs\n',
            "queue.Empty: jobs",
        ),
        ("step 1 loss 0.31\n12 passed, 0 failed\nwarning: cannot find locale\n", ""),
        ("", ""),
    ],
)
def test_the_line_that_names_the_cause_is_chosen(output, line):
    assert error_line(output) == line


def test_the_pid_in_a_shells_report_of_a_crash_is_dropped():
    report = "run.sh: line 3: {} Segmentation fault (core dumped) ./a"
    assert normalise(report.format(412)) == normalise(report.format(70321))


def test_the_linkers_error_comes_before_an_echoed_command_that_mentions_one():
    failure = "/usr/bin/ld: k.a(k.o): relocation R_X86_64_PC32 can not be used"
    assert error_line(f"g++ -c common/error.cc\n{failure}\ncollect2: ld returned 1 exit") == failure
