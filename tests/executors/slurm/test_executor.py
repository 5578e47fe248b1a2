"""Trials as jobs of a real Slurm: what they ask for, and what happens when they are cut short."""

import json
import pickle
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.storage.cache.holds import held_for_jobs
from tests.support import in_process
from tests.support.commands import Ran, stackbisect
from tests.support.waiting import has_ended


def verdicts(ran):
    return [trial["observation"]["verdict"] for trial in ran.events("trial-ran")]


def test_a_bisections_trials_are_jobs_that_run_at_once(bench, cluster):
    with bench.held(bench.bisect("--slurm", "--jobs=2")) as process:
        bench.let_go()
        cluster.wait_until(lambda: len(bench.runs) >= 2)
        at_the_ends = 2 + (bench.runs[1][1] != bench.node)  # A failure is run again at home.
        cluster.wait_until(lambda: len(bench.runs) >= at_the_ends)
        (bench.directory / "hold").touch()
        cluster.wait_until((bench.directory / "held").exists)
        # While one is still held, another has run or waits for that node.
        cluster.wait_until(lambda: bench.runs[at_the_ends + 1 :] or cluster.jobs("PENDING"))
        bench.let_go()
        ran = bench.finish(process)
    assert (ran.code, ran.blamed) == (0, [bench.culprit])
    recorded = [[it["commit"], it["nodes"][0]["name"], it["job"]] for it in ran.events("trial-ran")]
    assert all(it in bench.runs for it in recorded)
    assert {it[0] for it in bench.runs if it not in recorded} <= set(bench.commits[3:])
    assert "the sum is wrong" in "".join(log.read_text() for log in bench.out.glob("logs/*.log"))
    assert not (cache_directory("jobs") / content_key(str(bench.out))).exists()


def test_a_metric_is_read_from_before_a_jobs_long_output(bench):
    bench.check = ["--run", "echo took $((1 + 2)) s; yes a line | head -c 2700000 # took 9 s"]
    ran = bench.run(bench.bisect("--slurm", "--metric", r"took (\d+)", "--max-runs=2"))
    assert [it["observation"]["metric"] for it in ran.events("trial-ran")] == [3, 3]


def test_a_job_asks_for_what_the_file_says(bench, cluster):
    config = bench.configured(
        'partition = "short"\naccount = "vision"\nconstraint = "east"\ngres = "gpu:2"\n'
        'time = "7:00"\ncpus-per-task = 2\noptions = ["--comment=a b; $(c)"]\n'
    )
    bench.env = cluster.with_gpus(right=("550.54.15", "NVIDIA A100", "8.0"))
    ran = bench.run(bench.matrix(config, "--gpus=2"))
    assert [it["device"] for it in ran.events("trial-ran")] == ["gpu"]
    ((_, node, job, gpus),) = bench.runs
    assert (ran.code, node, gpus) == (0, "right", "0,1")
    shown = cluster.run("squeue", "-h", "-tall", f"-j{job}", "-o", "%P|%a|%f|%l|%c|%k")
    assert shown == "short|vision|east|7:00|4|a b; $(c)"


def _cancel(cluster, bench):
    cluster.run("scancel", bench.job)


def _preempt(cluster, bench):
    cluster.run("srun", "--partition=urgent", "--exclusive", f"--nodelist={bench.node}", "true")


def _lose_the_node(cluster, bench):
    cluster.run("scontrol", "update", f"NodeName={bench.node}", "State=DOWN", "Reason=test")


def _suspend(cluster, bench):
    cluster.run("scontrol", "suspend", bench.job)
    cluster.wait_until(lambda: ") T " in Path(f"/proc/{bench.pid}/stat").read_text())
    cluster.run("scontrol", "resume", bench.job)
    bench.let_go()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (_cancel, "was cancelled"),
        (_preempt, "was pre-empted"),
        (_lose_the_node, "lost a node"),
        (_suspend, "was suspended"),
    ],
)
def test_a_job_that_slurm_disturbs_is_run_again_in_a_clean_checkout(bench, cluster, harm, words):
    with bench.held(bench.matrix("--slurm")) as process:
        harm(cluster, bench)
        ran = bench.finish(process)
    assert (ran.code, verdicts(ran), len(bench.runs)) == (0, ["pass"], 2)
    assert f"infra: Slurm job {bench.job} {words}" in ran.text


def test_with_no_retry_left_it_is_infra_and_never_a_crash(bench, cluster):
    with bench.held(bench.matrix(bench.configured("retries = 0"))) as process:
        _cancel(cluster, bench)
        ran = bench.finish(process)
    assert (ran.code, verdicts(ran)) == (3, ["infra"])


@pytest.mark.e2e
def test_a_killed_agents_command_is_ended_and_run_again(bench, cluster):
    with bench.held(bench.matrix("--slurm")) as process:
        above = psutil.Process(int(bench.pid)).parents()
        next(it for it in above if "stackbisect.executors.slurm.agent" in it.cmdline()).kill()
        cluster.wait_until(lambda: has_ended(int(bench.pid)))
        ran = bench.finish(process)
    assert (ran.code, verdicts(ran), len(bench.runs)) == (0, ["pass"], 2)


def test_an_error_on_the_node_is_retried_and_then_reported_with_its_cause(bench):
    bench.check = ["--run", "kill -KILL $PPID"]  # Its parent is the agent's subreaper.
    ran = bench.run(bench.matrix(bench.configured("retries = 1")))
    (trial,) = ran.events("trial-ran")
    assert (ran.code, verdicts(ran), ran.text.count("; trying again")) == (3, ["infra"], 1)
    assert re.search(r"On (left|right): .* was killed", trial["observation"]["summary"])


def test_a_commands_own_death_and_hang_stay_its_own(bench):
    bench.check = ["--run", "kill -TERM $$"]
    assert verdicts(bench.run(bench.matrix("--slurm"))) == ["crash"]
    bench.check = ["--run", "sleep 100"]
    assert verdicts(bench.run(bench.matrix("--slurm", "--timeout=0.5"))) == ["hang"]


def test_a_queue_that_takes_no_jobs_is_waited_for(bench, cluster):
    cluster.run("scontrol", "update", "PartitionName=short", "State=DRAIN")
    with bench.started(bench.matrix(bench.configured('partition = "short"'))) as process:
        waited = any("the queue takes no more jobs" in line for line in process.stdout)
        cluster.run("scontrol", "update", "PartitionName=short", "State=UP")
        assert waited and bench.finish(process).code == 0


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ('queue-seconds = 1\noptions = ["--hold"]', "did not start in"),
        ('partition = "short"\ntime = "30:00"', "over the partition's limit"),
    ],
)
def test_a_job_that_never_starts_is_given_up(bench, cluster, file, words):
    ran = bench.run(bench.matrix(bench.configured(file)))
    assert ran.code == 3 and words in ran.text and not cluster.jobs()


@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_cancels_the_jobs(bench, cluster, jobs):
    matrix = bench.file('[axes]\nenv.N = ["1", "2"]\npython = "3.11"', "matrix.toml")
    flags = [bench.configured(f"jobs = {jobs}"), f"--matrix={matrix}"]
    with bench.held(bench.matrix(*flags)) as process:
        process.send_signal(signal.SIGINT)
        ran = bench.finish(process)
    assert ran.code == 130 and not cluster.jobs()
    assert bench.job in cluster.jobs("CANCELLED,COMPLETING")


def allocate(bench, cluster):
    bench.env["SLURM_JOB_ID"] = cluster.run(
        "sbatch", "--parsable", "-o/dev/null", "--wrap=sleep 999"
    )
    cluster.wait_until(lambda: cluster.jobs("RUNNING"))


def test_ctrl_c_ends_a_step_and_leaves_the_allocation(bench, cluster):
    allocate(bench, cluster)
    with bench.held(bench.matrix("--slurm")) as process:
        process.send_signal(signal.SIGINT)
        assert bench.finish(process).code == 130
    cluster.wait_until(lambda: not Path(f"/proc/{bench.pid}").exists())
    assert cluster.jobs() == [bench.job]


@pytest.mark.parametrize("as_a_step", [False, pytest.param(True, marks=pytest.mark.e2e)])
def test_resume_picks_up_a_job_that_is_still_running(bench, cluster, as_a_step):
    if as_a_step:
        allocate(bench, cluster)
    # On one node, since a failure on another would be run again at home.
    with bench.held(bench.bisect(bench.configured('constraint = "west"'))) as process:
        process.kill()
    # Another run must not take the checkout that the job is in.
    assert stackbisect(*bench.matrix("--run=true"), out=bench.directory / "other").code == 0
    assert cluster.jobs() == [bench.job]
    assert any(name.startswith("mirrors/") for name in held_for_jobs())
    with bench.started(["resume", bench.out]) as process:
        assert any("picking up 1 Slurm job" in line for line in process.stdout)
        bench.let_go()
        ran = bench.finish(process)
    assert (ran.code, ran.blamed) == (0, [bench.culprit])
    assert [it["job"] for it in ran.events("trial-ran")] == [run[2] for run in bench.runs]


def test_resume_cancels_a_job_that_an_older_release_pickled_and_runs_it_again(bench, cluster):
    with bench.held(bench.matrix("--slurm")) as process:
        process.kill()
    (job,) = (cache_directory("jobs") / content_key(str(bench.out)) / "jobs").iterdir()
    for name, older in (("spec.json", "order"), ("key.json", "ticket")):
        (job / older).write_bytes(pickle.dumps(json.loads((job / name).read_bytes())))
        (job / name).unlink()
    with bench.started(["resume", bench.out]) as process:
        ran = bench.finish(process)
    assert (ran.code, verdicts(ran)) == (0, ["pass"]) and "picking up" not in ran.text
    assert bench.job in cluster.jobs("CANCELLED,COMPLETING") and not job.exists()
    assert [it["job"] for it in ran.events("trial-ran")] == [run[2] for run in bench.runs[1:]]


def test_another_command_in_the_same_directory_cancels_what_was_left(bench, cluster):
    with bench.held(bench.bisect("--slurm")) as process:
        process.kill()
    ran = bench.run(bench.matrix("--slurm"))
    assert ran.code == 0 and bench.job in cluster.jobs("CANCELLED,COMPLETING")


def test_inside_an_allocation_trials_are_its_steps(bench, cluster):
    command = [*bench.command(bench.bisect("--slurm", "--jobs=2")), f"--out={bench.out}"]
    text = cluster.run("salloc", "--nodes=2", *command)
    ran = Ran(0, text, bench.out)
    assert ran.blamed == [bench.culprit]
    assert {run[1] for run in bench.runs} == {"left", "right"}
    assert len({run[2] for run in bench.runs}) == 1
    with pytest.raises(subprocess.CalledProcessError, match="status 2"):
        cluster.run("salloc", *bench.command(bench.matrix("--slurm", "--nodes=2")))


def test_a_command_starts_its_own_ranks_on_the_jobs_nodes(bench):
    bench.check = ["--run", 'test "$(srun hostname | sort | xargs)" = "left right"']
    ran = bench.run(bench.matrix("--slurm", "--nodes=2"))
    assert ran.code == 0
    assert [node["name"] for node in ran.events("trial-ran")[0]["nodes"]] == ["left", "right"]


def test_a_commands_step_that_is_cancelled_is_run_again_but_not_one_that_fails(bench, cluster):
    bench.check[1] = f"srun --ntasks=1 --nodes=1 {bench.check[1]}"
    with bench.held(bench.matrix("--slurm")) as process:
        cluster.run("scancel", f"{bench.job}.0")
        ran = bench.finish(process)
    assert verdicts(ran) == ["pass"] and f"had its step {bench.job}.0 cancelled" in ran.text
    bench.check[1] = """srun -K sh -c '[ "$SLURM_PROCID" = 0 ] || exit 3; sleep 60'"""
    assert bench.run(bench.matrix("--slurm", "--nodes=2")).code == 1


@pytest.mark.e2e
def test_a_triage_goes_to_the_cluster_that_the_red_run_used(bench):
    where = ["--project", bench.directory / "project.toml", "--runtime=host", *bench.check]
    for name, commit in (("green", bench.commits[2]), ("red", bench.culprit)):
        stackbisect("matrix", commit, *where, "--slurm", out=bench.directory / name, env=bench.env)
    ran = bench.run(["triage", "green", "red", "--no-explain", "--repro-rate=1"])
    assert (ran.code, ran.blamed) == (0, [bench.culprit])
    assert {run[1] for run in bench.runs} <= {"left", "right"}


def test_a_failure_is_the_same_on_whichever_node(bench):
    bench.check = ["--run", 'echo "$(hostname): RuntimeError: bad sum"; exit 1']
    seen = []
    for feature in ("west", "east"):
        ran = bench.run(bench.matrix(bench.configured(f'constraint = "{feature}"')))
        seen += [trial["observation"] for trial in ran.events("trial-ran")]
    assert "left: Runtime" in seen[0]["summary"] and "right: Runtime" in seen[1]["summary"]
    assert seen[0]["signature"] == seen[1]["signature"]


def test_secrets_reach_the_job_and_no_file_of_the_run(bench):
    bench.env["HUB_TOKEN"] = secret = "correct-horse-battery"
    bench.check = ["--run", 'echo "$HUB_TOKEN"; test "${#HUB_TOKEN}$SLURM_PROCID" = 21']
    assert bench.run(bench.matrix("--slurm", "--env=HUB_TOKEN")).code == 0
    assert not [it for it in bench.out.rglob("*") if it.is_file() and secret in it.read_text()]


def test_a_value_that_is_not_utf_8_reaches_the_job_unchanged(bench):
    bench.env["LATIN"] = "caf\udce9"
    bench.check = ["--run", r"""test "$LATIN" = "$(printf 'caf\351')" """]
    assert verdicts(bench.run(bench.matrix("--slurm", "--env=LATIN"))) == ["pass"]


@pytest.mark.parametrize(
    ("flags", "file", "words"),
    [
        (["--nodes=2"], None, "or --slurm"),
        (["--slurm", "--runtime=docker"], None, "--runtime apptainer"),
        (["--slurm", "--nodes=2", "--gpus=3"], None, "Give a multiple of 2"),
        (["--slurm", "--nodes=2", "--launcher=mpirun"], None, "Leave out --launcher"),
        ([], 'partiton = "all"', "Did you mean 'partition'?"),
        ([], 'partition = "none"', "nvalid partition"),
        ([], '[cpu]\nconstraint = "north"', "Invalid feature"),
        ([], 'time = "an hour"', "a time limit"),
        ([], 'gres = "gpu:h100"', "--gres=gpu:h100:1"),
        ([], 'mem = "999G"', "--mem=999G"),
        ([], '[gpus]\ngpu = "A100"', "[[gpus]]"),
        (["--slurm", "--nodes=3"], None, "--nodes=3"),
        ([], 'options = ["--wrap=true"]', "--wrap is set for each job"),
        ([], 'options = ["--no-such"]', "unrecognized option"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(bench, flags, file, words):
    arguments = bench.matrix(*flags, *[bench.configured(file)] if file else [])
    ran = in_process.stackbisect(*arguments, out=bench.out, env=bench.env)
    assert ran.code == 2 and words in ran.text and not bench.out.exists()
