"""What Slurm starts on a job's first node: it looks at the nodes, runs the work, and answers.

A result counts only if nothing happened to the job meanwhile. A command that Slurm killed would
otherwise pass for a crash, and one that it suspended for a hang.
"""

import os
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from stackbisect import process
from stackbisect.cluster import orders
from stackbisect.cluster.orders import Answer, Hardware, Order, Work
from stackbisect.cluster.relay import Relay
from stackbisect.cluster.steps import Steps, why_a_step_was_lost
from stackbisect.host import Node, detect_host
from stackbisect.probes.in_cell.launch.variables import RELAY, for_srun, launcher_variables
from stackbisect.process import Command, Completed
from stackbisect.redaction import remember_secrets

_LOOK_SECONDS = 120
_SECONDS_FOR_A_SIGNAL = 0.3
_OF_THE_NODE = ("CUDA_VISIBLE_DEVICES", "TMPDIR")


def lead(directory: Path, order: Order, names: list[str]) -> None:
    job = os.environ["SLURM_JOB_ID"]
    steps = Steps(for_srun(os.environ), names or _nodes_of_the_job(order))
    continued: list[int] = []
    signal.signal(signal.SIGCONT, lambda number, _: continued.append(number))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    answer = _look_around(directory, order, steps, job)
    kinds = {Hardware.of(node.host, order.with_gpus) for node in answer.nodes}
    if order.work and kinds == {order.work.hardware} and not (answer.spoiled or answer.unseen):
        completed, spoiled = _run(directory, order.work, steps)
        if not completed.ok:
            time.sleep(_SECONDS_FOR_A_SIGNAL)  # The command may have got Slurm's before the agent.
        if order.nodes > 1:
            spoiled = spoiled or _look_around(directory, order, steps, job).spoiled
        spoiled = spoiled or ("was suspended or signalled" if continued else steps.why_ending())
        answer = replace(answer, completed=None if spoiled else completed, spoiled=spoiled)
    orders.write(directory / orders.ANSWER, answer)


def look(directory: Path, order: Order) -> None:
    answer = _this_node(order, os.environ["SLURM_JOB_ID"])
    orders.write(directory / f"node-{answer.nodes[0].name}", answer)


def become_rank(order: Order, argv: list[str]) -> None:
    """Enters the environment with the variables that srun gave this task."""
    assert order.work
    command = _on_this_node(order.work.command)
    place = {name: os.environ[name] for name in launcher_variables(os.environ)}
    if "PMIX_SERVER_TMPDIR" in place:
        place["APPTAINER_BIND"] = place["PMIX_SERVER_TMPDIR"]
    words = [*command.argv[: order.work.wrapping], *argv]
    os.execvpe(words[0], words, command.environment | place)


def _nodes_of_the_job(order: Order) -> list[str]:
    if order.nodes == 1:
        return [os.environ["SLURMD_NODENAME"]]
    return process.run(Command(["scontrol", "show", "hostnames"], _LOOK_SECONDS)).output.split()


def _this_node(order: Order, job: str) -> Answer:
    node = Node(os.environ["SLURMD_NODENAME"], detect_host())
    missing = next((path for path in order.paths if not path.exists()), None)
    return Answer(job, (node,), unseen=f"{node.name} does not see {missing}" if missing else "")


def _look_around(directory: Path, order: Order, steps: Steps, job: str) -> Answer:
    if order.nodes == 1:
        return _this_node(order, job)
    files = {name: directory / f"node-{name}" for name in steps.nodes}
    for file in files.values():
        file.unlink(missing_ok=True)
    argv = [*steps.srun(order.nodes), *orders.agent_command("look", directory)]
    looked = process.run(Command(argv, _LOOK_SECONDS, env=steps.variables, sealed=True))
    answers = {name: orders.read(file, Answer) for name, file in files.items()}
    if silent := [name for name, answer in answers.items() if answer is None]:
        return Answer(job, spoiled=f"got no answer from {silent[0]}: {looked.last_lines(1)}")
    given = list(filter(None, answers.values()))
    unseen = next((it.unseen for it in given if it.unseen), "")
    return Answer(job, tuple(it.nodes[0] for it in given), unseen=unseen)


def _run(directory: Path, work: Work, steps: Steps) -> tuple[Completed, str]:
    for name in launcher_variables(os.environ):
        del os.environ[name]
    command = _on_this_node(work.command)
    remember_secrets([command.environment, command.argv])
    with nullcontext() if work.own_srun else Relay(directory, steps) as relay:
        told = {RELAY: f"{relay.name} {len(steps.nodes)}"} if relay else steps.job
        completed = process.run(
            replace(command, env={**command.env, **told}), directory / orders.OUTPUT
        )
    spoiled = relay.failure if relay else why_a_step_was_lost(completed)
    return replace(completed, command_line=work.command.shell_line), spoiled


def _on_this_node(command: Command) -> Command:
    """With the job's GPUs, unless the command hides them, and with the node's own TMPDIR."""
    here = {name: os.environ[name] for name in _OF_THE_NODE if name in os.environ}
    given = {name: value for name, value in command.env.items() if name != "TMPDIR"}
    return replace(command, env=here | given)


def main(role: str, directory: Path, arguments: list[str]) -> None:
    if (order := orders.read(directory / orders.ORDER, Order)) is None:
        sys.exit(f"{directory} holds no order.")
    if role == "lead":
        lead(directory, order, arguments)
    elif role == "look":
        look(directory, order)
    else:
        become_rank(order, arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    except KeyboardInterrupt:
        sys.exit("the agent was told to end")
