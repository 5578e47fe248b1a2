"""Real Horovod on the two nodes of a real Slurm."""

import pytest

from tests.executors.slurm.bench import Bench
from tests.support.horovod import (
    CPU_CELL,
    OPTIMIZER,
    SUM_FOR_AVERAGE,
    SUMMED,
    edited,
    horovod_repository,
)
from tests.support.manual import typed
from tests.support.slurm import skip_if_pmix_did_not_load

pytestmark = pytest.mark.e2e
RELEASE = ["matrix", "v0.28.1", "--source=releases", "--slurm", "--nodes=2"]


@pytest.fixture
def bench(tmp_path, cluster):
    return Bench(tmp_path, cluster)


def test_a_bisection_across_nodes_survives_a_job_cancelled_under_it(bench, cluster):
    repo = horovod_repository(bench.directory / "horovod")
    repo.commit({"docs/note.txt": "before"})
    culprit = repo.commit({OPTIMIZER: edited(repo.path / OPTIMIZER, *SUM_FOR_AVERAGE)})
    repo.commit({"docs/note.txt": "after"})

    def cancel_a_job(process):
        assert any("gradient-average failed" in line for line in process.stdout)
        (run,) = bench.directory.glob("reports/*/")
        cluster.wait_until(lambda: list(run.glob("logs/*/*/launch-*/*.events")), 1800)
        cluster.run("scancel", "--me")

    ran = typed(
        "stackbisect bisect GOOD BAD --slurm --nodes 2",
        *(f"--repo={repo.path}", f"--cell={CPU_CELL}", "--probe=gradient-average"),
        *("--jobs=2", "--no-explain"),
        fill={"GOOD": "start", "BAD": "HEAD"},
        cwd=bench.directory,
        env=bench.env,
        meanwhile=cancel_a_job,
    )
    assert (ran.code, ran.blamed) == (0, [culprit])
    assert "was cancelled; trying again" in ran.text
    seen = [trial["observation"] for trial in ran.events("trial-ran")]
    assert {it["verdict"] for it in seen} == {"pass", "wrong"}
    assert all(it["proof"]["nodes"] == "2" for it in seen)
    assert all(SUMMED in it["summary"] for it in seen if it["verdict"] == "wrong")


@pytest.mark.parametrize("cell", [CPU_CELL, "*-mpi"])
def test_the_whole_suite_passes_on_two_nodes(bench, cell):
    matrix = "cpu" if cell.endswith("mpi") else "default"
    ran = bench.run([*RELEASE, f"--matrix={matrix}", f"--cell={cell}", "--ranks=4"])
    skip_if_pmix_did_not_load(ran.text)
    seen = {trial["probe"]: trial["observation"] for trial in ran.events("trial-ran")}
    assert ran.code == 0
    for probe in ("training/average", "ddp/average", "collective/process-sets", "launcher/srun"):
        assert (seen[probe]["verdict"], seen[probe]["proof"]["nodes"]) == ("pass", "2")


def test_a_shaped_link_is_measured_and_found_to_be_the_limit(bench, cluster):
    megabits = 200
    cluster.shape(megabits)
    flags = [f"--cell={CPU_CELL}", "--probe=speed/allreduce", "--sizes=16MiB"]
    ran = bench.run([*RELEASE, *flags, f"--topology=card-gbit={megabits / 1000}"])
    (seen,) = (trial["observation"] for trial in ran.events("trial-ran"))
    assert seen["verdict"] == "pass" and "at the hardware limit" in seen["summary"]
    print(seen["summary"], seen["evidence"])
    measured = {row[1]: float(row[-1]) for row in seen["evidence"][0]["rows"]}
    assert measured == pytest.approx(dict.fromkeys(["horovod", "gloo"], megabits / 8000), rel=0.2)
    # A link that should be ten times as fast is not excused.
    ran = bench.run([*RELEASE, *flags, f"--topology=card-gbit={megabits / 100}"])
    assert ran.code == 1 and "times below the hardware limit" in str(ran.result)
