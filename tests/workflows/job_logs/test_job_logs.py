"""`compare` of two jobs' logs: what differs, who failed first, and logs as people save them."""

import bz2
import gzip
import lzma
import os
import random
import subprocess
import threading
import tracemalloc
from dataclasses import replace

import pytest
import zstandard

from stackbisect.suite.main import RESULT_MARK
from stackbisect.workflows.job_logs import nccl_info, stream
from stackbisect.workflows.job_logs.job import read_job
from stackbisect.workflows.job_logs.result import Comparison
from stackbisect.workflows.job_logs.run import compare_jobs
from tests.support import in_process
from tests.support.job_logs import (
    LAUNCHERS,
    TORCHES,
    VERSIONS,
    Job,
    Node,
    dump_signal_line,
    log_of,
    watchdog_lines,
)
from tests.support.manual import typed
from tests.support.schemas import validate
from tests.support.venvs import user_venv

GOOD = Job(hosts=("gpu-a", "gpu-b", "gpu-c"))
BAD = Job(hosts=("node6", "node7", "node8"), seed=1)
ON_SOCKETS = replace(BAD, odd={"node7": {"nics": ()}})
FELL_BACK = "fell back from InfiniBand to sockets on node7: NCCL found no RDMA device"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ALL = range(BAD.size)


@pytest.fixture
def compared(tmp_path):
    def compare(bad, good=None):
        for name, text in (("good.log", good or log_of(GOOD)), ("bad.log", bad)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return compare_jobs(read_job(tmp_path / "good.log"), read_job(tmp_path / "bad.log"))

    return compare


def meanings(found):
    return [it.meaning for it in found.changes]


def raises(rank, error, marked=True):
    start = f"[rank{rank}]: " * marked
    lines = ("Traceback (most recent call last):", '  File "train.py", line 9, in <module>', error)
    return [(rank, start + it) for it in lines]


def times_out(ranks, number=7, **options):
    return [(rank, it) for rank in ranks for it in watchdog_lines(rank, number, **options)]


def loses(ranks, peer):
    error = "torch.distributed.DistBackendError: NCCL error: remote process exited"
    warning = f"socketProgress: Connection closed by remote peer {peer}<41234>"
    return [it for rank in ranks for it in (BAD.warn(rank, warning), *raises(rank, error))]


def torchrun_reports(rank, status):
    local, pid = rank % BAD.per_node, BAD.pid(rank)
    lines = (
        f"E0304 05:06:07.809 99 api.py:869] failed (exitcode: {status}) local_rank: {local} "
        f"(pid: {pid}) of binary: python",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Root Cause (first observed failure):",
        "[0]:",
        "  time      : 2025-03-04_05:06:07",
        f"  host      : {BAD.host(rank)}.cluster.local",
        f"  rank      : {rank} (local_rank: {local})",
        f"  exitcode  : {status} (pid: {pid})",
    )
    return [(None, it) for it in lines]


def retries_exceeded(rank, peer):
    said = f"Got completion from peer {BAD.address(peer)}<5000> with status=12 opcode=0 len=0"
    return BAD.warn(rank, f"NET/IB : {said} vendor err 129 (Recv)")


def but(*ranks):
    return [it for it in ALL if it not in ranks]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("version", VERSIONS)
def test_other_hosts_and_prefixes_are_no_difference_and_a_fallback_is(compared, version, launcher):
    good, same, bad = (replace(it, node=Node(version)) for it in (GOOD, BAD, ON_SOCKETS))
    found = compared(log_of(same, launcher=launcher), log_of(good))
    assert (found.changes, found.unknown, found.new.failure) == ((), (), None)
    assert (found.new.hosts, found.new.ranks) == (3, 6)
    assert meanings(compared(log_of(bad, launcher=launcher), log_of(good))) == [FELL_BACK]


@pytest.mark.parametrize(
    ("odd", "meaning"),
    [
        ({"gdr": False}, "GPUDirect RDMA is off on node7, so data goes through the host's memory"),
        ({"p2p": False}, "GPUs fell back from P2P to shared memory on node7"),
        ({"nics": ("mlx5_0",)}, "only 1 of 2 RDMA devices are used on node7: not mlx5_1"),
        (
            {"nccl": "2.27.3"},
            "the ranks run different versions of NCCL: 2.27.3 on node7, not 2.22.3",
        ),
        ({"driver": 12020}, "the driver's CUDA version went from 12.4 to 12.2 on node7"),
        ({"link": "PHB"}, "NVLink no longer joins all GPUs on node7: some are linked by PHB"),
        ({"variables": ()}, "NCCL_IB_TIMEOUT=22 is no longer set, or not read on node7"),
        (
            {"interface": "docker0"},
            "ranks find each other over docker0 in place of eth0 on node7, and other nodes cannot "
            "reach docker0",
        ),
    ],
)
def test_each_difference_is_told_once_with_its_host(compared, odd, meaning):
    (change,) = compared(log_of(replace(BAD, odd={"node7": odd}))).changes
    assert (change.meaning, change.hosts) == (meaning, ("node7",))


def test_the_most_telling_comes_first_with_its_cause(compared):
    node = Node("2.27.3", nics=(), interface="ens5", variables=(("NCCL_IB_DISABLE", "1"),))
    assert meanings(compared(log_of(replace(BAD, node=node))))[:3] == [
        "fell back from InfiniBand to sockets on all 3 hosts: NCCL_IB_DISABLE is set",
        "NCCL went from 2.22.3 to 2.27.3",
        "NCCL now reads NCCL_IB_DISABLE=1",
    ]
    on_efa = log_of(replace(GOOD, node=Node(plugin="Libfabric", nics=())))
    assert meanings(compared(log_of(replace(BAD, node=Node(nics=()))), on_efa))[:2] == [
        "fell back from Libfabric to sockets on all 3 hosts: the network plugin was not found",
        "the network plugin Libfabric was not loaded",
    ]


def test_two_programs_in_one_log_are_not_ranks_of_different_versions(compared):
    text = log_of(BAD) + log_of(replace(BAD, node=Node("2.27.3"), seed=2))
    assert meanings(compared(text))[0].startswith("the log shows several versions of NCCL")


def test_the_network_matters_little_on_one_node(compared):
    bad = Job(("b",), Node(nics=(), driver=12020))
    driver, network = meanings(compared(log_of(bad), log_of(Job(("a",)))))
    assert "driver" in driver
    assert network.endswith("though a job on one node hardly uses it")


@pytest.mark.parametrize("seed", range(30))
def test_what_a_log_lacks_is_no_difference(compared, seed):
    chance = random.Random(seed)

    def part(job):
        text = log_of(replace(job, node=Node(VERSIONS[seed % len(VERSIONS)])))
        at = chance.randrange(200, len(text) - 400)
        return chance.choice([text[:at], text[at:], text])

    found = compared(part(BAD), part(GOOD))
    assert (meanings(found), found.new.failure) == ([], None)


def test_it_says_what_a_short_log_does_not_show(compared):
    found = compared("".join(f"{it}\n" for it in BAD.lines_of(0)[:3]))
    assert "bad.log does not show them: network, " in " ".join(found.unknown)


@pytest.mark.parametrize("seed", range(26))
def test_lines_that_run_into_each_other_give_the_same_answer(compared, seed):
    chance, launcher = random.Random(seed), [*LAUNCHERS][seed % len(LAUNCHERS)]
    lines = log_of(replace(ON_SOCKETS, per_node=4), launcher=launcher).splitlines()
    torn = (
        chance.choices(
            [f"{it}\n", it, it[: chance.randrange(len(it))], f"loss 0.5{it}\n"], [30, 2, 1, 1]
        )
        for it in lines
    )
    found = compared("".join(it for (it,) in torn), log_of(replace(GOOD, per_node=4)))
    assert meanings(found) == [FELL_BACK]


SAVED = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstandard.compress,
    "utf-16": lambda it: it.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without its mark": lambda it: it.decode().encode("utf-16-le"),
    "quoted in a thread": lambda it: b"\xef\xbb\xbf```\n> " + it.replace(b"\n", b"  \n> "),
    "binary noise": lambda it: random.Random(0).randbytes(3000) + b"\n" + it,
    "one JSON string": lambda it: b'ok => {"stdout": "' + it.replace(b"\n", b"\\n") + b'"}',
    "progress bars": lambda it: it.replace(b"\n", b"\n 5%|#  | 1/20 [00:01, 2it/s]\r"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_is_read_however_it_was_saved(compared, form):
    found = compared(SAVED[form](log_of(ON_SOCKETS, raises(3, OOM)).encode()))
    assert (meanings(found), found.new.failure.ranks) == ([FELL_BACK], (3,))


def test_the_size_of_a_block_changes_nothing(compared, monkeypatch):
    text = log_of(ON_SOCKETS, [*loses(but(3), "node7"), *torchrun_reports(3, -9)])
    whole = compared(text)
    monkeypatch.setattr(stream, "_BLOCK", 700)
    monkeypatch.setattr(nccl_info, "_BYTES_TO_SETTLE", 3000)
    assert compared(text) == whole


HARMLESS = [
    BAD.warn(0, "NET/IB : mlx5_0:1 Got non-fatal async event: GID table change(18)"),
    BAD.warn(1, "Failed to open libibverbs.so[.1]"),
    (3, "[PG 0 Rank 3] NCCL Work update: last enqueued NCCL work: 2, last completed NCCL work: 2."),
    (0, "WARNING retrying after ConnectionError: reset"),
    *raises(1, "OSError: a bad sample was passed over", marked=False),
    *((0, f"step {it}: relative error: 0.1") for it in range(300)),
]
SEGFAULT = "mpirun noticed that process rank 3 with PID 0 on node node7 exited on signal 11 (Segm"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 5 ON node6 CANCELLED AT 2025-03-04T05:06 DUE TO TIME LIMIT ***"
)
CANCELLED = "slurmstepd: error: *** JOB 5 ON node6 CANCELLED AT 2025-03-04T05:06:07 ***"
OF_VICTIMS = (
    "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    "RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 60000 ms",
    "RuntimeError: Timed out initializing process group in store based barrier on rank: 0",
    "TimeoutError: The client socket has timed out after 900s while trying to connect to (a, 1).",
    "torch.distributed.checkpoint.api.CheckpointException: ranks:dict_keys([3])",
    "watchdog thread terminated with exception: CUDA error: Invalid access of peer GPU memory",
    "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running collective",
    "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 4 params",
)
# What follows the start, the ranks and host to be named, and some words of the answer.
FAILURES = {
    "an exception": ([*raises(3, OOM), *times_out(but(3))], (3,), "node7", "CUDA out of memory"),
    "an exception printed last": ([*times_out(but(3)), *raises(3, OOM)], (3,), "node7", "memory"),
    "two exceptions": ([*raises(3, OOM), *raises(0, "KeyError: 1")], (3,), "node7", "memory"),
    "an exception on one host": ([*raises(3, OOM), *raises(2, OOM)], (2, 3), "node7", "all alike"),
    "one exception everywhere": (
        [it for r in ALL for it in raises(r, OOM)],
        (),
        None,
        "no one rank",
    ),
    "an error while handling a lost peer": (
        [*loses([0], "node7"), *raises(0, "KeyError: 1"), *raises(3, OOM)],
        (3,),
        "node7",
        "memory",
    ),
    "killed": (
        [*loses([0, 4], "node7"), *torchrun_reports(0, 1), *torchrun_reports(3, -9)],
        (3,),
        "node7",
        "SIGKILL",
    ),
    "a quiet exit": (
        [*torchrun_reports(3, 2), *loses([0], "node7"), *torchrun_reports(0, 1)],
        (3,),
        "node7",
        "exited with 2",
    ),
    "a segfault": ([*loses([0], "node7"), (None, SEGFAULT)], (3,), "node7", "SIGSEGV"),
    "a fault in NCCL": (
        [*loses([0], "node7"), BAD.warn(3, "Cuda failure 'unspecified launch failure'")],
        (3,),
        "node7",
        "Cuda failure",
    ),
    "a failed node": (
        [*times_out([0]), (None, "srun: error: Node failure on node7")],
        (),
        "node7",
        "Slurm",
    ),
    "a host that vanished": (loses([0, 1, 4], "node7.cluster.local"), (), "node7", "lost node7"),
    "a host with a bad link": (
        [retries_exceeded(0, 2), retries_exceeded(2, 0), retries_exceeded(4, 2)],
        (),
        "node7",
        "lost node7",
    ),
    "two hosts lose each other": (
        [retries_exceeded(0, 2), retries_exceeded(2, 0)],
        (),
        None,
        "cannot tell",
    ),
    "one host cannot reach another": ([retries_exceeded(0, 2)], (), None, "cannot tell"),
    "a host that the log lacks": (loses([0], "node9"), (), None, "lost node9"),
    "a rank that never came": (
        [*times_out(but(3)), (3, dump_signal_line(3, 6))],
        (3,),
        "node7",
        "never reached allreduce of 8 elements, collective 7",
    ),
    "a silent rank": ([*times_out(but(3)), *torchrun_reports(2, -6)], (3,), "node7", "no sign"),
    "a log that stops among the timeouts": (times_out(but(3)), (), None, "may lack lines"),
    "ranks ended before their timeouts": (
        [*times_out([0]), *torchrun_reports(0, -6)],
        (),
        None,
        "cannot tell",
    ),
    "another collective": (
        [*times_out(but(3)), *times_out([3], name="BROADCAST")],
        (3,),
        "node7",
        "called broadcast",
    ),
    "another size": (
        [*times_out([3], elements=9), *times_out(but(3))],
        (3,),
        "node7",
        "9 elements",
    ),
    "all time out alike": (
        [*times_out(ALL), *torchrun_reports(3, -9)],
        (),
        None,
        "every rank reached",
    ),
    "a wait in a subgroup": (
        [
            *times_out(but(2, 3)),
            *times_out([2], 40, group=("5", 0)),
            (2, dump_signal_line(2, 6)),
            (3, dump_signal_line(3, 6)),
        ],
        (3,),
        "node7",
        "never reached",
    ),
    "subgroups that share a number": (
        [
            *times_out([0], torch="2.4", group=("1", 0)),
            *times_out([2], name="BROADCAST", torch="2.4", group=("1", 0)),
        ],
        (),
        None,
        "is not known",
    ),
    **{it[:60]: ([*raises(0, it), *raises(3, OOM)], (3,), "node7", "memory") for it in OF_VICTIMS},
    **{
        it: ([*raises(3, it), *loses([0], "node7")], (3,), "node7", it)
        for it in ("Exception: no data", "StopIteration", "torch._dynamo.exc.Unsupported: a call")
    },
    "a fault in NCCL that only torch tells of": (
        [*loses([0], "node8"), *raises(3, "RuntimeError: NCCL error: unhandled cuda error")],
        (3,),
        "node7",
        "unhandled cuda error",
    ),
    "an error before the report of a kill": (
        [*raises(0, "ValueError: a short read"), *torchrun_reports(3, -9)],
        (),
        None,
        "does not show which came first",
    ),
    "a few ranks alike": ([*raises(3, OOM), *raises(4, OOM)], (3,), "node7", "rank 4 on node8 too"),
    "a timeout in another group of all ranks": (
        [*times_out(but(3), 900, group=("2", None)), (3, dump_signal_line(3, 6))],
        (),
        None,
        "collective 900 of group 2",
    ),
    "a fault long before the failure": (
        [BAD.warn(0, "Cuda failure 1 'invalid argument'"), *HARMLESS[-300:], *raises(3, OOM)],
        (3,),
        "node7",
        "memory",
    ),
    "hosts that chose different networks": (
        [BAD.warn(0, "socketFinalizeAccept: wrong type 4 != 3"), *loses([2, 4], "node6")],
        (),
        None,
        "cannot tell",
    ),
    "scancel": ([(None, CANCELLED), *loses([0, 4], "node7")], (), None, "was cancelled"),
    "an error in a job that is being ended": (
        [(None, TIME_LIMIT), *raises(3, "RuntimeError: DataLoader worker exited unexpectedly")],
        (),
        None,
        "time limit",
    ),
    "the time limit": (
        [(None, TIME_LIMIT), (None, "srun: error: node7: task 3: Killed"), *loses([0], "node7")],
        (),
        None,
        "time limit",
    ),
}


OF_TWO_HOSTS = (
    "two exceptions",
    "hosts that chose different networks",
    "a few ranks alike",
    "an error before the report of a kill",
)


@pytest.mark.parametrize("launcher", ["none", "torchrun", "srun", "ray", "kubectl", "docker"])
@pytest.mark.parametrize("case", FAILURES)
def test_the_first_rank_to_go_wrong_is_named_or_nobody_is(compared, case, launcher):
    ending, ranks, host, words = FAILURES[case]
    failure = compared(log_of(BAD, [*HARMLESS, *ending], launcher)).new.failure
    assert (failure.ranks, failure.host) == (ranks, host), failure.summary
    assert words in failure.summary


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", [it for it in FAILURES if it not in OF_TWO_HOSTS])
def test_lines_that_run_together_never_blame_another_host(compared, case, seed):
    chance, (ending, _, host, _) = random.Random(f"{case} {seed}"), FAILURES[case]
    lines = log_of(BAD, ending, chance.choice([*LAUNCHERS])).splitlines()
    failure = compared("".join(it + "\n" * (chance.random() > 0.15) for it in lines)).new.failure
    assert not failure or failure.host in (None, host), failure.summary


@pytest.mark.parametrize("torch", TORCHES)
def test_the_watchdog_of_each_torch_is_read(compared, torch):
    ending = [*times_out(but(3), torch=torch), *times_out([3], name="BROADCAST", torch=torch)]
    assert compared(log_of(BAD, ending)).new.failure.ranks == (3,)


@pytest.mark.parametrize(
    ("launcher", "ranks", "host"),
    [
        *((it, (3,), "node7") for it in ("mpirun", "mpirun 5", "srun", "horovodrun", "ray")),
        *((it, (), "node7") for it in ("pdsh", "kubectl", "skypilot")),
        *((it, (), None) for it in ("none", "torchrun")),
    ],
)
def test_a_traceback_without_a_rank_is_placed_by_the_launchers_prefix(
    compared, launcher, ranks, host
):
    ending = [*raises(3, OOM, marked=False), *times_out([0], torch="1.13")]
    failure = compared(log_of(BAD, ending, launcher)).new.failure
    assert (failure.ranks, failure.host, OOM in failure.summary) == (ranks, host, True)


def test_a_traceback_without_a_rank_is_of_the_one_that_exited_unless_that_is_a_victim(compared):
    error = raises(3, OOM, marked=False)
    assert compared(log_of(BAD, [*error, *torchrun_reports(3, 1)])).new.failure.ranks == (3,)
    ending = [*error, *loses([0], "node7"), *torchrun_reports(0, 1)]
    assert compared(log_of(BAD, ending)).new.failure.ranks == ()


def test_warnings_and_caught_errors_are_no_failure(compared):
    closing = BAD.warn(0, "socketProgress: Connection closed by remote peer node7<4>")
    found = compared(log_of(BAD, [*HARMLESS, closing]))
    assert found.new.failure is None
    assert [it.name for it in found.changes] == ["warning", "warning"]


@pytest.mark.parametrize(
    "ending",
    [
        [(0, "Exception ignored in: <function Pool.__del__>"), *raises(0, "KeyError: 1", False)],
        [(0, "Exception in thread Stats:"), *raises(0, "BrokenPipeError: Broken pipe", False)],
        [(0, "--- Logging error ---"), *raises(0, "ValueError: a closed file", False)],
        [(1, "[rank1]:[W304 05:06:07.1 a.cpp:1] No flag on TCPStore, with error: Broken pipe")],
    ],
)
def test_the_noise_of_a_job_that_ends_well_is_no_failure(compared, ending):
    assert compared(log_of(BAD, ending)).new.failure is None


def test_a_prefix_does_not_make_an_error_a_warning(compared):
    job = replace(BAD, hosts=("retry-0", "retry-1"))
    assert compared(log_of(job, raises(3, OOM), "kubectl")).new.failure.ranks == (3,)


@pytest.mark.parametrize("launcher", ["srun", "mpirun", "kubectl", "pdsh", "torchrun", "ray"])
@pytest.mark.parametrize("heard", [0, 1, 2])
def test_a_rank_that_fails_before_nccl_starts_is_not_taken_for_another(compared, launcher, heard):
    lines = [*((heard, it) for it in BAD.lines_of(heard)), *raises(3, "KeyError: 1", False)]
    failure = compared("".join(f"{LAUNCHERS[launcher](BAD, r, 0, it)}\n" for r, it in lines))
    assert failure.new.failure.summary.startswith(("a rank that", "a rank on node7"))


def test_a_traceback_that_every_rank_printed_is_not_of_the_one_that_is_reported(compared):
    errors = [it for rank in ALL for it in raises(rank, "KeyError: 1", marked=False)]
    assert compared(log_of(BAD, [*errors, *torchrun_reports(0, 1)])).new.failure.ranks == ()


@pytest.mark.parametrize(
    ("launcher", "said"),
    [
        ("pdsh", "[ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = -9"),
        ("kubectl", "spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"),
    ],
)
def test_a_kill_that_deepspeed_or_spawn_reports_names_the_host(compared, launcher, said):
    failure = compared(log_of(BAD, [(3, said)], launcher)).new.failure
    assert (failure.host, "SIGKILL" in failure.summary) == ("node7", True)


@pytest.mark.parametrize(("seconds", "ranks"), [(2, ()), (60, (3,)), (8 * 3600, ())])
def test_clocks_of_two_hosts_decide_only_beyond_their_skew_and_within_a_zone(
    compared, seconds, ranks
):
    def at(time, lines):
        clock = f"{time // 3600:02}:{time // 60 % 60:02}:{time % 60:02}"
        return [(rank, f"2025-03-04T{clock} {it}") for rank, it in lines]

    ending = [*at(seconds, raises(0, "KeyError: 1")), *at(0, raises(3, OOM))]
    assert compared(log_of(BAD, ending)).new.failure.ranks == ranks


@pytest.mark.parametrize("launcher", ["none", "docker"])
def test_pods_with_one_name_and_equal_pids_are_not_taken_for_each_other(compared, launcher):
    pods = Job(("trainer",) * 3, Node("2.18.5", nics=()))
    found = compared(
        log_of(pods, [pods.warn(3, "Cuda failure 'out of memory'")], launcher)
        + "srun: error: a: task 1: Exited\n"
    )
    assert found.new.failure.ranks == ()
    assert not [it for it in (*found.unknown, *meanings(found)) if "only" in it or "hardly" in it]


RESTARTS = {
    "in place": replace(BAD, seed=2),
    "with the same pids": BAD,
    "on other hosts": Job(("node1", "node2", "node3"), seed=2),
}


@pytest.mark.parametrize("again", RESTARTS.values(), ids=RESTARTS)
def test_each_start_of_a_job_is_judged_by_itself(compared, again):
    def failure(first, second):
        found = compared(log_of(BAD, first) + log_of(again, second))
        assert "bad.log holds 2 starts" in " ".join(found.unknown)
        return found.new.failure.summary

    assert failure(raises(3, OOM), []).startswith("in start 1 of 2, rank 3 on node7 failed first")
    later = f"in start 2 of 2, rank 0 on {again.host(0)} failed first"
    assert failure(raises(3, OOM), raises(0, "KeyError: 1")).startswith(later)
    assert failure([*times_out([1]), (None, TIME_LIMIT)], raises(0, OOM)).startswith(later)
    apart = failure(times_out([0, 1, 2, 3]), times_out([4], 9, name="BROADCAST"))
    assert "never reached" not in apart
    assert "called" not in apart


def test_what_only_the_first_job_has_on_some_hosts_is_a_difference(compared):
    (change,) = compared(log_of(GOOD), log_of(ON_SOCKETS)).changes
    assert (
        change.meaning
        == "the network was Socket on node7 in the first job, and is IB on every host"
    )
    (change,) = compared(log_of(replace(GOOD, node=Node(nics=()))), log_of(ON_SOCKETS)).changes
    assert change.meaning.startswith("fell back from InfiniBand to sockets on all 3 hosts")


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (Node(interface="ibP257s464513"), Node(interface="ibP257s452603")),
        (Node(nics=("mlx5_0+mlx5_1",)), Node()),
        (Node(interface="ens5"), Node(nics=("mlx5_2", "mlx5_3"))),
    ],
)
def test_other_names_for_the_same_setup_are_not_told_as_a_cause(compared, good, bad):
    found = compared(log_of(replace(BAD, node=bad)), log_of(replace(GOOD, node=good)))
    assert Comparison(found).headline.startswith("Nothing "), meanings(found)


@pytest.mark.parametrize("names", [("AWS Libfabric", "Libfabric"), ("TCPX_v7", "TCPX_v8")])
def test_a_plugin_with_a_new_name_is_the_same_network(compared, names):
    good, bad = (log_of(replace(BAD, node=Node(plugin=it))) for it in names)
    assert meanings(compared(bad, good))[0].startswith("another release of the plugin")


def test_a_job_on_one_node_did_not_fall_back_in_a_way_that_matters(compared):
    found = compared(log_of(Job(("b",), Node(nics=()))))
    assert meanings(found)[0] == "the number of nodes went from 3 to 1"


def test_a_first_log_without_nccls_lines_does_not_hide_who_failed(tmp_path, empty_cache):
    good, _ = write_logs(tmp_path, log_of(BAD, raises(3, OOM)))
    good.write_text("step 1\nstep 2\n")
    ran = typed("stackbisect compare good.log bad.log", cwd=tmp_path)
    assert ran.result["headline"].startswith("rank 3 on node7 failed first")
    assert "set up alike" not in ran.result["reason"]
    assert "good.log has no NCCL INFO lines" in ran.unwrapped


def test_logs_in_the_other_order_are_said_to_be(compared):
    found = Comparison(compared(log_of(GOOD), log_of(BAD, raises(3, OOM))))
    assert "Only the first log shows a failure" in found.reason


def test_a_fault_that_the_rank_outlived_or_the_good_job_had_is_not_the_cause(compared):
    fault = "Call to ibv_reg_mr failed with error Bad address"
    early = f"{BAD.warn(0, fault)[1]}\n{log_of(BAD, raises(3, OOM))}"
    assert compared(early).new.failure.ranks == (3,)
    late = log_of(BAD, [BAD.warn(0, fault), *raises(3, OOM)])
    assert compared(late, log_of(GOOD, [GOOD.warn(4, fault)])).new.failure.ranks == (3,)


def test_logs_that_were_joined_end_to_end_have_no_order(compared):
    errors = {0: "KeyError: 1", 3: OOM}
    each = ([*BAD.lines_of(it), *(line for _, line in raises(it, errors[it]))] for it in errors)
    failure = compared("".join(f"{line}\n" for lines in each for line in lines)).new.failure
    assert not failure.names_someone
    assert "does not show which came first" in failure.summary


def test_ranks_in_subgroups_are_not_taken_for_the_jobs(compared):
    halves = log_of(Job(("node6",))) + log_of(Job(("node7",)))
    fault = Job(("node7",)).warn(1, "Cuda failure 'out of memory'")[1]
    failure = compared(f"{halves}{fault}\nsrun: error: node7: task 1: Exited\n").new.failure
    assert failure.summary.startswith("process 1001 on node7 failed first")


def test_one_nodes_log_does_not_place_or_renumber_the_ranks_of_others(compared):
    own = "".join(f"{line}\n" for rank, line in BAD.lines() if rank < 2)
    error = "".join(f"{line}\n" for _, line in raises(3, OOM))
    for log in (own, log_of(Job(("node6",), per_node=1))):
        assert compared(log + error).new.failure.ranks == (3,)
    assert compared(own + error).new.failure.host is None


def test_a_log_whose_host_names_were_taken_out_is_still_compared(compared):
    lines = (it[it.index(" [") :] for it in ON_SOCKETS.lines_of(2))
    assert meanings(compared("\n".join(lines))) == [FELL_BACK.replace(" on node7", "")]


REAL_JOB = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
said = f"comm 0x1 rank {rank} nranks 3 cudaDev {rank} busId 1 - Init COMPLETE"
print(f"node7:{os.getpid()}:1 [{rank}] NCCL INFO {said}", flush=True)
dist.barrier()
if rank == 1:
    exec(sys.argv[1])
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("fault", "flags", "words"),
    [("{}['x']", ["--tee=3"], "KeyError"), ("os.kill(os.getpid(), 9)", [], "SIGKILL")],
)
def test_the_real_torchruns_log_names_the_rank(compared, tmp_path, fault, flags, words):
    (tmp_path / "job.py").write_text(REAL_JOB)
    torchrun = [user_venv(tmp_path / "venv"), "-m", "torch.distributed.run", "--standalone"]
    argv = [*torchrun, "--nproc-per-node=3", f"--log-dir={tmp_path}", *flags, "job.py", fault]
    ran = subprocess.run(argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    failure = compared(ran.stdout).new.failure
    assert (failure.ranks, failure.host, words in failure.summary) == ((1,), "node7", True), failure


@pytest.mark.parametrize("shape", ["one line", "communicators", "warnings"])
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(stream, "_BLOCK", 1 << 14)
    start = f"{BAD.header(0)} NCCL INFO "
    piece = {
        "one line": lambda it: f"\\u2588 {it:099}",
        "communicators": lambda it: (
            f"{start}comm 0x{it:x} rank 0 nranks 2 cudaDev 0 - Init COMPLETE\n"
        ),
        "warnings": lambda it: f"{BAD.warn(0, f'retry {it:x} of {it}')[1]}\n",
    }[shape]

    def peak(pieces):
        (tmp_path / "log").write_text("".join(map(piece, range(pieces))) + log_of(ON_SOCKETS))
        tracemalloc.start()
        try:
            assert read_job(tmp_path / "log").facts["network"]["node7"] == {"Socket"}
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < peak(1000) + 100_000


def write_logs(directory, bad):
    (directory / "good.log").write_text(log_of(GOOD))
    (directory / "bad.log").write_bytes(bad if isinstance(bad, bytes) else bad.encode())
    return directory / "good.log", directory / "bad.log"


def test_the_command_writes_a_run_with_secrets_masked_and_text_as_text(tmp_path):
    token, password = f"hf_{'Ab3' * 12}", "s3cr3t-Pa55w0rd"
    node = Node(variables=(("NCCL_PLUGIN_TOKEN", password),))
    ending = raises(3, f"ValueError: <script>alert(1)</script> refused {token}")
    text = log_of(replace(ON_SOCKETS, node=node), ending, "srun")
    ran = in_process.stackbisect("compare", *write_logs(tmp_path, text), out=tmp_path / "out")
    assert ran.code == 0
    assert "listed: rank 3 on node7 failed first: ValueError" in ran.text
    assert FELL_BACK in ran.unwrapped
    result = validate(ran.result, closed=True)
    failure = result["logs"]["new"]["failure"]
    assert (failure["ranks"], failure["host"]) == ([3], "node7")
    assert failure["quotes"][0]["line"] == text.count("\n")
    assert (result["differences"][0]["why"], result["differences"][0]["hosts"]) == (
        FELL_BACK,
        ["node7"],
    )
    files = {it.name: it.read_text() for it in ran.out.iterdir() if it.is_file()}
    assert not [
        name for name, it in {**files, "": ran.text}.items() if token in it or password in it
    ]
    assert all(FELL_BACK in files[it] for it in ("summary.md", "index.html"))
    assert "<script>alert" not in files["index.html"]
    again = in_process.stackbisect("report", ran.out, out=tmp_path / "again")
    assert again.result == result


def test_a_directory_with_a_file_for_each_rank_and_a_pipe_are_logs(tmp_path):
    for rank in ALL:
        folder = tmp_path / "bad job" / str(rank)
        folder.mkdir(parents=True)
        (folder / "stdout.log").write_text("\n".join([*ON_SOCKETS.lines_of(rank), ""]))
        said = raises(3, OOM) if rank == 3 else times_out([rank])
        (folder / "stderr.log").write_text("".join(f"{line}\n" for _, line in said))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[log_of(GOOD)], daemon=True).start()
    ran = in_process.stackbisect("compare", pipe, tmp_path / "bad job", out=tmp_path / "out")
    assert ran.result["headline"].startswith("rank 3 on node7 failed first")
    assert ran.result["differences"][0]["why"] == FELL_BACK


ZIPPED = gzip.compress(log_of(ON_SOCKETS).encode(), mtime=0)


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        ("", 2, "bad.log has no line of NCCL's and no failed rank, in 0 lines. Run the job with"),
        ("step 1\nstep 2\n", 2, "in 2 lines"),
        (ZIPPED[:10] + b"\xff" * 50, 2, "bad.log is damaged at line 1 or soon after"),
        (ZIPPED[:-20], 0, "bad.log is cut short, and was read up to line"),
        (f"{log_of(BAD)}{RESULT_MARK}{{}}\n", 2, "is a saved result"),
    ],
    ids=["empty", "no NCCL", "damaged", "cut short", "the suite's output"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, code, words):
    ran = in_process.stackbisect("compare", *write_logs(tmp_path, content), out=tmp_path / "out")
    assert (ran.code, words in ran.unwrapped) == (code, True)


@pytest.mark.parametrize(
    ("name", "text", "is_log"),
    [
        ("run.txt", log_of(BAD), True),
        ("freeze.log", "torch==2.13.0\n", False),
        ("issue.md", f"Versions of relevant libraries:\n{log_of(BAD)}", False),
        ("job.out", f"Versions of relevant libraries:\n{log_of(BAD)}", True),
        ("result.json", '{\n "schema": 1, "summary": "NCCL WARN Cuda failure"}', False),
    ],
    ids=lambda it: str(it)[:12],
)
def test_a_log_is_told_from_a_listing_and_a_result(tmp_path, name, text, is_log):
    (tmp_path / name).write_text(text)
    assert stream.is_job_log(tmp_path / name) == is_log
