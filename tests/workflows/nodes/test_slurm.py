from tests.support.commands import stackbisect


def test_the_node_on_which_a_command_fails_is_named_for_sbatch(slurm, tmp_path):
    (tmp_path / "check.sh").write_text('[ "$(hostname)" = left ] || { echo "error: ECC"; exit 1; }')
    flags = ["--slurm", "--run", "sh check.sh", "--confidence=0.9"]
    ran = stackbisect("nodes", *flags, out=tmp_path / "out", cwd=tmp_path, env=slurm)
    assert (ran.code, [it["node"] for it in ran.result["culprits"]]) == (1, ["right"])
    assert "For sbatch or srun: --exclude=right" in ran.text
