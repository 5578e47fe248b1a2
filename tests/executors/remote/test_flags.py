"""The flags that name a cluster, as far as they need none."""

import pytest

from stackbisect.cli.main import main


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ssh=a", "--slurm"], "name two clusters"),
        (["--dry-run"], "Add --kubernetes, --ssh or --slurm"),
        (["--nodes=2"], "need a cluster"),
        (["--ssh=a,b", "--nodes=2", "--ranks=3"], "cannot be divided among 2 nodes"),
        (["--ssh=a,b", "--nodes=2", "--launcher=mpirun"], "starts ranks on one node"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, words):
    assert main(["probe", *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--slurm", "--nodes=2 --ntasks-per-node=4"), ("--kubernetes", "completions: 2")],
)
def test_a_dry_run_prints_the_job_and_writes_no_run(capsys, tmp_path, flag, words):
    sizes = ["--nodes=2", "--ranks=8", f"--out={tmp_path / 'out'}"]
    assert main(["bisect", "v1", "v2", flag, "--dry-run", *sizes]) == 0
    assert words in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
