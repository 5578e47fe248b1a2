"""Where the ranks of a hung job part: on real Gloo ranks with host names of their own, and on
NCCL's records as torch writes them.
"""

import json
import os
import pickle
import random
import subprocess

import pytest

from stackbisect.probes.suite import suite_source
from stackbisect.suite.events import Rank
from stackbisect.suite.hangs import flight_recorder
from stackbisect.suite.hangs.parting import Call, Group, Position, find_parting
from stackbisect.suite.launch.blame import describe_hang, guilty_rank, timed_out
from stackbisect.suite.main import RESULT_MARK
from tests.support import in_process
from tests.support.job_logs import watchdog_lines
from tests.support.venvs import user_venv

# torchrun starts each rank with this in place of Python.
ON_OWN_HOST = """#!/bin/sh
exec unshare {as_root} --uts sh -c 'hostname "node$RANK" && exec "$0" "$@"' {python} "$@"
"""
SCRIPT = """
import datetime, time, torch, torch.distributed as dist

def load_batch():
    time.sleep(3600)

dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
pair = dist.new_group([1, 2])
impatient = dist.new_group(timeout=datetime.timedelta(seconds=3600))
dist.all_reduce(x)
dist.barrier()
"""
# A collective that the script gives little time ends the run soon, however busy the machine.
GIVE_UP = """
impatient.set_timeout(datetime.timedelta(seconds=3))
dist.all_reduce(x, group=impatient)
"""


def on_own_hosts(directory):
    """Returns a Python with torch, and the variables that give each rank a host name."""
    python, starter = user_venv(directory / "venv"), directory / "on own host"
    as_root = "--map-root-user" if os.getuid() else ""
    starter.write_text(ON_OWN_HOST.format(python=python, as_root=as_root))
    starter.chmod(0o755)
    return python, {"PYTHON_EXEC": str(starter), "GLOO_SOCKET_IFNAME": "lo"}


def run_exported(directory, *arguments):
    (directory / "suite.py").write_text(suite_source())
    python, env = on_own_hosts(directory)
    argv, env = [python, "suite.py", *arguments], {**os.environ, **env}
    ran = subprocess.run(argv, cwd=directory, env=env, capture_output=True, text=True)
    return json.loads(ran.stdout.rpartition(RESULT_MARK)[2])


def script_of(directory, body):
    (directory / "job.py").write_text(SCRIPT + body)
    return directory / "job.py"


def test_the_rank_that_holds_up_a_subgroup_is_named_and_not_those_who_time_out(tmp_path):
    body = "if rank == 2: load_batch()\nif rank == 1: dist.all_reduce(x, group=pair)" + GIVE_UP
    python, env = on_own_hosts(tmp_path)
    flags = ["--python", python, "--ranks=3", "--script", script_of(tmp_path, body)]
    (check,) = in_process.stackbisect("probe", *flags, out=tmp_path / "out", env=env).result[
        "checks"
    ]
    assert (check["verdict"], check["signature"]) == ("hang", "hang")
    assert check["summary"].startswith(
        "job.py: a collective timed out: rank 2 on node2 never reached all_reduce of float[4], "
        "collective 1 of group 2 (ranks 0-2), where rank 0 waits; rank 2 is at load_batch ("
    )
    table, first_stack, *_ = check["evidence"]
    waits = ["rank 1 on node1", "group 1 (ranks 1, 2)", "1", "1: all_reduce of float[4]"]
    assert waits in table["rows"]
    assert first_stack["title"].startswith("The stack of rank 2 on node2")


@pytest.mark.e2e
def test_a_training_script_whose_rank_calls_another_collective(tmp_path):
    body = "dist.broadcast(x, 0) if rank == 1 else dist.all_reduce(x)\n"
    flags = ["--ranks=3", "--timeout=45", "--steps=2", "--program", script_of(tmp_path, body)]
    check = run_exported(tmp_path, *flags)["outcome"]
    assert (
        "rank 1 on node1 called broadcast of float[4], but ranks 0, 2 called all_reduce of "
        "float[4], as collective 3 of the default group; rank 1 is at <module> ("
        in check["summary"]
    )


@pytest.mark.e2e
def test_a_check_of_the_exported_suite_names_its_step_and_its_collective(tmp_path):
    (tmp_path / "own.py").write_text(
        "import time, torch\ndef wait(world):\n    group = world.group()\n    world.step('sums')\n"
        "    time.sleep(3600 * world.rank)\n    group.allreduce(torch.ones(2)).wait()\n"
    )
    checks = run_exported(tmp_path, "--function", "own", "own.py", "wait", "--timeout=10")["checks"]
    assert (
        "rank 1 on node1 never reached all_reduce of float[2], collective 1 of the default group, "
        "where rank 0 waits; rank 1 is in sums, at wait" in checks[-1]["summary"]
    )


def entry(number, name="all_reduce", state="scheduled", size=(8,), group="0", **more):
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "state": state,
        "retired": state == "completed",
        "input_sizes": [list(size)],
        "input_dtypes": ["Half"],
        "is_p2p": False,
        **more,
    }


def rank_of(number, directory, **events):
    started = {"rank": number, "host": f"gpu{number // 2}"}
    return Rank(directory / f"{number}.events", {"started": started, **events})


def recorded(number, directory, entries, dump=json.dumps, moves=False):
    raw = dump({"entries": entries})
    read = flight_recorder.read_dump(raw if isinstance(raw, bytes) else raw.encode())
    groups = flight_recorder.summarise(read, {"0": [0, 1, 2, 3], "1": [2, 3]}, last_failed=False)
    report = {"groups": [{**it, "moves": moves} for it in groups], "has_recorder": True}
    return rank_of(number, directory, collectives=json.loads(json.dumps(report)))


DONE = entry(6, state="completed")
SEND = entry(6, "send 2->3", is_p2p=True)
WAITS = [DONE, entry(7, state="started"), entry(8)]
CASES = {
    "never arrived": (
        {3: [DONE]},
        "rank 3 on gpu1 never reached all_reduce of half[8], collective 7 of the default group, "
        "where ranks 0-2 wait",
    ),
    "another collective": ({1: [DONE, entry(7, "broadcast")]}, "rank 1 on gpu0 called broadcast"),
    "another size": (
        {2: [DONE, entry(7, size=(3, 3))]},
        "rank 2 on gpu1 called all_reduce of half[3, 3], but",
    ),
    "another shape of one size": ({2: [DONE, entry(7, size=(2, 4))]}, "every rank reached"),
    "two against two": (
        {it: [DONE, entry(7, "barrier")] for it in (2, 3)},
        "ranks 0, 1 on gpu0 called all_reduce of half[8], but ranks 2, 3 on gpu1 called barrier",
    ),
    "all arrived": ({}, "no rank can be told to be behind"),
    "held up in a subgroup": ({2: [DONE, entry(1, group="1")], 3: [DONE]}, "rank 3 on gpu1 never"),
    "held up in a send": ({2: [DONE, SEND], 3: [DONE]}, "rank 3 on gpu1 never"),
    "groups in another order": (
        {3: [DONE, entry(1, group="1")]},
        "wait for each other in different groups: ranks 0-2 on gpu0 and gpu1 wait in all_reduce",
    ),
    "a batch whose parts never end": (
        {3: [entry(6, "broadcast"), entry(6, "coalesced", "completed")]},
        "rank 3 on gpu1 never",
    ),
}


@pytest.mark.parametrize("dump", [json.dumps, pickle.dumps])
@pytest.mark.parametrize("case", CASES)
def test_nccls_records_say_where_the_ranks_part(tmp_path, case, dump):
    odd, expected = CASES[case]
    ranks = [recorded(it, tmp_path, odd.get(it, WAITS), dump) for it in range(4)]
    outcome = describe_hang(ranks, 4, "hung")
    assert expected in outcome.summary
    assert outcome.signature == "hang"


def test_ranks_may_give_an_all_to_all_different_sizes(tmp_path):
    ranks = [recorded(it, tmp_path, [entry(1, "all_to_all", size=(it,))]) for it in range(4)]
    assert "every rank reached all_to_all" in describe_hang(ranks, 4, "").summary


def test_no_rank_is_blamed_for_a_collective_while_the_job_still_moves(tmp_path):
    ranks = [recorded(it, tmp_path, WAITS if it else [DONE], moves=True) for it in range(4)]
    summary = describe_hang(ranks, 4, "").summary
    assert "may only be slow" in summary
    assert "never reached" not in summary


@pytest.mark.parametrize(
    ("times", "now", "is_usual"),
    [
        ([0, 4, 8, 12], 15, True),
        ([0, 4, 8, 12], 60, False),
        ([0, 300, 301, 302, 303], 500, False),
        ([0], 0, False),
    ],
)
def test_a_pause_that_the_job_has_often_made_is_told_as_such(tmp_path, times, now, is_usual):
    entries = [{"time_created_ns": it * 10**9} for it in times]
    ranks = [recorded(it, tmp_path, WAITS if it else [DONE]) for it in range(4)]
    for it in ranks:
        it.latest["collectives"]["is_usual_pause"] = flight_recorder.is_usual_pause(entries, now)
    assert ("may only be slow" in describe_hang(ranks, 4, "").summary) == is_usual


def test_a_recorder_that_has_wrapped_does_not_prove_a_rank_absent():
    assert flight_recorder.is_complete([])
    assert flight_recorder.is_complete([{"record_id": it} for it in (0, 1, 2)])
    assert not flight_recorder.is_complete([{"record_id": it} for it in (1, 2, 3)])


def test_a_rank_that_awaits_a_send_is_not_blamed_while_its_sender_is_busy(tmp_path):
    begun = entry(1, profiling_name="gloo:all_reduce")
    ranks = [recorded(0, tmp_path, [begun]), recorded(1, tmp_path, [])]
    frames = ('"job.py", line 5 in load_batch', '"/torch/distributed/c10d.py", line 9 in recv')
    for rank, frame in zip(ranks, frames, strict=True):
        rank.file.with_suffix(".stack").write_text(f"  File {frame}\n")
    assert "rank 0 is behind, at load_batch" in describe_hang(ranks, 2, "").summary


def test_a_pickled_dump_runs_no_code(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError):
        flight_recorder.read_dump(pickle.dumps({"entries": [Makes()]}))
    assert not (tmp_path / "made").exists()


def test_ranks_that_nccls_watchdog_aborted_are_read_from_their_output(tmp_path):
    def aborted(rank):
        output = "\n".join(watchdog_lines(rank, 7))
        return rank_of(rank, tmp_path, ended={"status": -6, "output": output, "time": rank})

    ranks = [*map(aborted, range(3)), recorded(3, tmp_path, [DONE])]
    assert timed_out(guilty_rank(ranks[:3]))
    assert "rank 3 on gpu1 never reached allreduce" in describe_hang(ranks, 4, "").summary
    raised = {"kind": "ValueError", "message": "bad batch", "status": 1, "time": 9}
    assert guilty_rank([*ranks[:3], rank_of(3, tmp_path, raised=raised)]).number == 3


@pytest.mark.parametrize("seed", range(20))
def test_only_the_rank_that_stopped_is_blamed_however_its_wait_spreads(seed):
    """Runs a random program of collectives on random groups, in which one rank stops."""
    chance, size = random.Random(seed), 8
    subgroups = (tuple(sorted(chance.sample(range(size), 3))) for _ in range(4))
    groups = [Group(f"group {at}", it) for at, it in enumerate([*subgroups, tuple(range(size))])]
    program = [*chance.choices(groups, k=30), groups[-1]]
    guilty, stop = chance.randrange(size), chance.randrange(30)
    stuck, positions = set(), {}
    for at, group in enumerate(program):
        stuck |= {guilty} if at == stop else set()
        number, ends = program[: at + 1].count(group), stuck.isdisjoint(group.members)
        for rank in set(group.members) - stuck:
            pending = {} if ends else {number: Call("all_reduce")}
            positions[rank, group] = Position(rank, group, number, pending)
        stuck |= set() if ends else set(group.members)
    assert find_parting(positions.values(), range(size)).ranks == [guilty]
