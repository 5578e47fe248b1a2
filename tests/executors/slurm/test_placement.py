"""Which nodes a cell gets, on a real Slurm whose nodes have different drivers."""

import pytest

from stackbisect.journal.events.matrix import Check
from stackbisect.model.observation import Device
from stackbisect.workflows.environment.triage_runs import host_differences, read_matrix_run

OLD, NEW = ("535.104.05", "Tesla V100-SXM2-16GB", "7.0"), ("550.54.15", "NVIDIA A100", "8.0")


@pytest.fixture
def gpu_bench(bench, cluster, cuda_environment):
    bench.env = cluster.with_gpus(left=OLD, right=NEW)
    bench.env["CUDA_HOME"] = cuda_environment.contents.cuda_home
    return bench


def matrix_of(bench, axes):
    text = f'[axes]\ncuda = "12.4"\npython = "3.11"\ntorch = "none"\n{axes}'
    return f"--matrix={bench.file(text, 'matrix.toml')}"


def on_gpus(ran):
    trials = [trial for trial in ran.events("trial-ran") if trial["device"] == "gpu"]
    return {
        trial["cell"]: [(node["name"], node["host"]["driver"]) for node in trial["nodes"]]
        for trial in trials
    }


def test_one_run_covers_two_drivers_and_says_why_not_a_third(gpu_bench):
    matrix = matrix_of(gpu_bench, 'driver = ["550", "535", "570"]\ngpu = "V100+A100"')
    ran = gpu_bench.run(gpu_bench.matrix("--slurm", matrix))
    cells = [cell["id"] for cell in ran.result["cells"]]
    new, old, absent = (next(it for it in cells if name in it) for name in ("550", "535", "570"))
    assert on_gpus(ran) == {new: [("right", NEW[0])], old: [("left", OLD[0])]}
    assert f"{absent}: on left, the cell is for driver 570, and it has {OLD[0]}; on r" in ran.text
    # Only the runs on GPUs held one.
    assert sorted(len(run[3:]) for run in gpu_bench.runs) == [0, 0, 0, 1, 1]
    matrix_run, check = read_matrix_run(gpu_bench.out), Check("run", Device.GPU)
    hosts = [matrix_run.host_of(row, check) for row in matrix_run.result.rows if row.cell != absent]
    assert "driver" in {it.name for it in host_differences(*hosts)}


def test_a_table_of_the_file_spares_inspecting_other_nodes(gpu_bench):
    tables = (
        '[[gpus]]\ngpu = "V100"\nconstraint = "west"\n[[gpus]]\ngpu = "A100"\nconstraint = "east"'
    )
    flags = [gpu_bench.configured(tables), matrix_of(gpu_bench, 'gpu = "A100"'), "--gpus=2"]
    ran = gpu_bench.run(gpu_bench.matrix(*flags))
    assert [it["node"]["name"] for it in ran.events("node-seen") if it["with_gpus"]] == ["right"]
    assert (ran.code, gpu_bench.runs[-1][1::2]) == (0, ["right", "0,1"])


def test_a_bisection_keeps_to_one_driver_though_other_nodes_are_free(gpu_bench, cluster):
    """The other driver has a fault of its own, which would pass for a flaky commit."""
    gpu_bench.check[1] += ' && test "$(hostname)" = left'
    flags = ["--slurm", "--runtime=host", matrix_of(gpu_bench, 'gpu = "V100+A100"')]
    with gpu_bench.held(gpu_bench.bisect(*flags)) as process:
        assert gpu_bench.node == "left"
        hog = cluster.run(
            "sbatch", "--parsable", "-wleft", "--gres=gpu:2", "-o/dev/null", "--wrap=sleep 999"
        )
        cluster.run("sbatch", "-wleft", "--gres=gpu:1", "-o/dev/null", "--wrap=sleep 999", "-Jnext")
        gpu_bench.let_go()
        assert any(line.startswith("node right") for line in process.stdout)
        cluster.run("scancel", hog)
        cluster.run("scancel", "--name=next")
        ran = gpu_bench.finish(process)
    assert ran.blamed == [gpu_bench.culprit]
    assert {run[1] for run in gpu_bench.runs} == {"left"}


@pytest.mark.e2e
def test_a_culprit_is_confirmed_where_the_check_has_passed(bench):
    """The other node has like hardware, and fails every run."""
    first = f"{bench.directory}/first"
    is_first = f'[ -e {first} ] || hostname >{first}; [ "$(cat {first})" = "$(hostname)" ]'
    bench.check[1] += f' && {{ {is_first}; }} || {{ echo "error: the sum is wrong"; exit 1; }}'
    exclusive = bench.configured('options = ["--exclusive"]')
    ran = bench.run(bench.bisect(exclusive, "--runtime=host", "--jobs=2"))
    assert ran.blamed == [bench.culprit]
    assert {run[1] for run in bench.runs} == {"left", "right"}
    assert len({it["nodes"][0]["name"] for it in ran.events("trial-ran")}) == 1


@pytest.mark.e2e
def test_a_search_leaves_a_home_that_is_drained(bench, cluster):
    with bench.held(bench.bisect("--slurm", "--runtime=host")) as process:
        cluster.run("scontrol", "update", f"NodeName={bench.node}", "State=DRAIN", "Reason=test")
        bench.let_go()
        ran = bench.finish(process)
    assert ran.blamed == [bench.culprit]
    assert bench.node not in {run[1] for run in bench.runs[1:]}


def test_ranks_are_not_spread_over_unlike_nodes(gpu_bench):
    matrix = matrix_of(gpu_bench, 'gpu = "V100+A100"')
    ran = gpu_bench.run(gpu_bench.matrix("--slurm", "--nodes=2", matrix))
    assert "has no 2 nodes that suit the cell and are alike" in ran.text and not on_gpus(ran)
