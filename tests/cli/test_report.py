"""`stackbisect report` on the output of nccl-tests. The samples are made here, in its format."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.errors import UsageError
from stackbisect.probes.nccl_tests import judge_nccl_tests
from tests.commands import stackbisect

ONE_CARD = "--topology=cards=1,card-gbit=100"


def printed(program, busbw, nodes=2, old=False, wrong=0):
    ranks = 8 * nodes
    factor = (ranks - 1) / ranks * (2 if program == "all_reduce" else 1)
    lines = [] if old else [f"# Collective test starting: {program}_perf"]
    lines += [
        f"#  Rank {rank:2} Group 0 Pid {rank} on node{rank // 8} device {rank % 8} [0x07] A100"
        for rank in range(ranks)
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong")
    for size, share in ((0, 0.01), (1024, 0.01), (1 << 28, 1)):
        algbw = busbw * share / factor
        figures = (
            f"{size / algbw / 1e3:.0f}  {algbw:.2f}  {algbw * factor:.2f}  {'2e-06' if old else 0}"
        )
        operation = "sum" if program == "all_reduce" else "" if old else "none"
        lines.append(
            f"  {size}  {size // 4}  float  {operation}  {'' if old else -1}  {figures}  {figures}"
        )
    lines += [f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"]
    lines += [f"# Avg bus bandwidth    : {busbw}"]
    return "\n".join(
        [*lines, *([] if old else [f"# Collective test concluded: {program}_perf"]), ""]
    )


CUT = printed("all_reduce", 12).partition("# Out of bounds")[0]


def report(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "saved.txt").write_text(text, encoding=encoding)
    return stackbisect("report", tmp_path / "saved.txt", *flags, out=tmp_path / "out")


def test_eight_gpus_behind_one_card_are_at_the_limit(tmp_path):
    ran = report(tmp_path, printed("all_reduce", 12) + printed("alltoall", 2.5), ONE_CARD)
    summaries = [check["summary"] for check in ran.result["checks"]]
    assert ran.code == 0
    assert summaries == [
        "allreduce on 2 x 8 GPUs: nccl has a bus bandwidth of 12 GB/s at 256MiB, "
        "at the hardware limit of 12.5 GB/s",
        "alltoall on 2 x 8 GPUs: nccl has a bus bandwidth of 2.5 GB/s at 256MiB, "
        "at the hardware limit of 2.93 GB/s",
    ]


@pytest.mark.parametrize(
    ("text", "flags", "code", "words"),
    [
        (printed("all_reduce", 1.25, old=True), [ONE_CARD], 1, "10.0 times below"),
        (printed("alltoall", 2, 4, old=True), [ONE_CARD, "--collective=alltoall"], 0, "of 2.02"),
        (printed("alltoall", 2, old=True), [], 2, "Add --collective"),
        (printed("alltoall", 2, old=True), ["--collective=allreduce"], 2, "not those of allreduce"),
        (printed("all_gather", 9), [], 0, "No hardware limit is known"),
        (printed("all_gather", 9, wrong=3), [], 1, "3 wrong values"),
        (printed("sendrecv", 9), [], 4, "no bound for sendrecv"),
        (
            "#  Rank  0 Pid 1 on a device 0\n" * 2 + "8 2 float sum 1 1 0 0 1 1 0 0",
            [],
            1,
            "2 worlds",
        ),
        ("8 2 float sum 1 1 0 0 1 1 0 0", [], 2, "does not list its devices"),
        (
            CUT + "node0: Test NCCL failure common.cu:1 'unhandled system error'",
            [],
            1,
            "failed: Test",
        ),
        (CUT.replace("  0\n", "  4096\n"), [], 1, "wrong values in allreduce"),
        (CUT, [], 0, "cut short"),
        (printed("all_reduce", 12), ["--topology=transport=infiniband"], 4, "NCCL_DEBUG=INFO"),
        (printed("all_reduce", 12), ["--topology=nodes=4,gpus-per-node=4"], 0, "on 2 x 8 GPUs"),
        ("hello", [], 2, "holds neither"),
        ('stackbisect-result: {"schema": 1, "job": "pro', [], 2, "cut short"),
        ('{"schema": 2, "job": "probe"}', [], 2, "a later stackbisect"),
        ("", ["--topology=cards=0"], 2, "cards is '0'"),
    ],
    ids=range(18),
)
def test_each_kind_of_output_gets_its_answer(tmp_path, text, flags, code, words):
    ran = report(tmp_path, text, *flags)
    assert (ran.code, words in ran.text) == (code, True)


def test_output_saved_by_powershell_with_mpiruns_tags_reads_the_same(tmp_path):
    tagged = "".join(f"[1,0]<stdout>:{it}\r\n" for it in printed("all_reduce", 12).splitlines())
    assert "at the hardware limit" in report(tmp_path, tagged, ONE_CARD, encoding="utf-16").text


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 1400), st.sampled_from([*"019 .e-\n", "", "N/A"])), max_size=8
    )
)
def test_damaged_output_is_judged_or_refused(edits):
    text = list(printed("all_reduce", 12))
    for place, replacement in edits:
        text[-1 - place % len(text)] = replacement
    with contextlib.suppress(UsageError):
        judged = judge_nccl_tests("".join(text), "", {"card-gbit": "100"}, None)
        assert all(observation.summary for observation in judged.values())
