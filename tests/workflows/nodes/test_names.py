import random
import shutil
import subprocess

import pytest

from stackbisect.executors.ssh.hosts import expand, read_hosts
from stackbisect.search.fleet.model import Finding, Symptom, Tally
from stackbisect.workflows.nodes.names import compressed, to_exclude


@pytest.mark.parametrize(
    ("names", "written"),
    [
        ("gpu03 gpu17", "gpu[03,17]"),
        ("gpu09 gpu10 gpu11 gpu100 login", "gpu100,gpu[09-11],login"),
        ("n9 n10 n8", "n[8-10]"),
        ("n1 n01 n0", "n01,n[0-1]"),
        ("r1-n2 r1-n3 r2-n2", "r1-n[2-3],r2-n2"),
        ("host:2222 host:2223", "host:2222,host:2223"),
    ],
)
def test_names_are_written_as_ranges(names, written):
    assert compressed(names.split()) == written


def test_any_names_are_read_back_as_they_were():
    draw = random.Random(0)
    for _ in range(200):
        names = {
            f"{draw.choice('ab')}{draw.randrange(120):0{draw.randint(1, 3)}}" for _ in range(40)
        }
        assert {it.name for it in read_hosts(compressed(names))} == names


def test_slurm_reads_the_ranges(slurm):
    names = [*expand("gpu[008-012]"), "gpu7", "gpu1000", "login"]
    argv = [shutil.which("scontrol"), "show", "hostnames", compressed(names)]
    assert sorted(subprocess.check_output(argv, env=slurm, text=True).split()) == sorted(names)


def test_as_few_nodes_are_excluded_as_break_each_bad_link():
    bad = [("e",), ("a", "c"), ("b", "c"), ("d", "e")]
    culprits = [Finding(it, Symptom("run", 2), Tally(), Tally()) for it in bad]
    assert to_exclude(culprits, "abcde") == ["c", "e"]
