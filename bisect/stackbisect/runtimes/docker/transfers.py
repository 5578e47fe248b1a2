"""Builds, pulls and pushes: the daemon's long jobs, each with a deadline and a log."""

import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import docker

from stackbisect import network
from stackbisect.errors import InfraError, UsageError
from stackbisect.output import Output
from stackbisect.redaction import redact
from stackbisect.runtimes.docker.daemon import FAILURES, TRANSFER_SECONDS, Daemon, explain, retrying
from stackbisect.runtimes.docker.streams import DeadlineError, follow

Job = Callable[[docker.APIClient], Iterable[dict[str, Any]]]

DEADLINE_SECONDS = TRANSFER_SECONDS
_REGISTRY_SECONDS = 6
_REGISTRY_REMEDY = "Check the name, the daemon's proxy settings and `docker login`."
_STEP = re.compile(r"Step (\d+)/(\d+) :")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def build(
    daemon: Daemon,
    context: Path,
    name: str,
    log: Path,
    report: Callable[[int], None],
    seconds: float = DEADLINE_SECONDS,
) -> None:
    def job(api: docker.APIClient) -> Iterable[dict[str, Any]]:
        return api.build(
            str(context),
            tag=name,
            buildargs=build_arguments(),
            # The host's network needs no bridge, but remapped users may not join it.
            network_mode=None if "userns" in daemon.facts.security else "host",
            rm=True,
            forcerm=True,
            decode=True,
        )

    def on_line(line: str) -> None:
        if step := _STEP.match(line):
            report(100 * (int(step[1]) - 1) // int(step[2]))

    line = f"docker build --network=host --tag={name} ."
    if problem := _carry_out(daemon, job, Output(line, log, on_line), seconds):
        remedy = f"See {log}. If a download failed: {network.REMEDY}"
        raise InfraError(f"Building the image {name} failed:\n{problem}", remedy)


def build_arguments() -> dict[str, str]:
    """Docker keeps only its proxy arguments out of an image's history and its layer cache.

    The mirrors' URLs may hold credentials, so they travel in one that nothing else here needs.
    `dockerfiles/setup/network.sh` takes them out again.
    """
    urls = [url.replace(" ", "%20") for url in (network.conda_channel(), network.package_index())]
    return {**network.proxy_variables(), "FTP_PROXY": " ".join(["mirrors", *urls])}


def pull(daemon: Daemon, name: str, log: Path) -> None:
    network.require_online(f"the image {name}")
    _transfer(daemon, "pull", name, log, lambda api: api.pull(name, stream=True, decode=True))


def push(daemon: Daemon, name: str, log: Path) -> None:
    if network.is_offline():
        raise UsageError(f"{name} cannot be pushed with --offline.", "Leave out --offline.")
    _transfer(daemon, "push", name, log, lambda api: api.push(name, stream=True, decode=True))


def load(daemon: Daemon, archive: Path, log: Path) -> str:
    """Returns the ID of the archive's image, which has no name."""

    def job(api: docker.APIClient) -> Iterable[dict[str, Any]]:
        with archive.open("rb") as file:
            yield from api.load_image(file) or ()  # type: ignore[no-untyped-call]

    output = Output(f"docker load --input={archive}", log, None)
    problem = _carry_out(daemon, job, output, DEADLINE_SECONDS)
    if not problem and (loaded := re.search(r"sha256:[0-9a-f]{64}", output.text)):
        return loaded[0]
    raise InfraError(f"Docker could not load an image: {problem}", f"See {log}.")


def why_not_pullable(daemon: Daemon, name: str) -> str | None:
    """Has the daemon ask the registry, with its own proxy and certificates; downloads nothing."""
    try:
        with daemon.private_connection(_REGISTRY_SECONDS) as api:
            api.inspect_distribution(name)  # type: ignore[no-untyped-call]
    except docker.errors.DockerException as error:
        return " ".join(explain(error).split())
    except FAILURES:
        return "its registry does not answer"
    return None


def _transfer(daemon: Daemon, verb: str, name: str, log: Path, job: Job) -> None:
    output = Output(f"docker {verb} {name}", log, None)
    if problem := _carry_out(daemon, job, output, DEADLINE_SECONDS):
        raise InfraError(f"Docker could not {verb} {name}: {problem}", _REGISTRY_REMEDY)


def _carry_out(daemon: Daemon, job: Job, output: Output, seconds: float) -> str | None:
    """What went wrong, if anything. A repeated job finds its finished layers in place."""
    deadline = time.monotonic() + seconds
    try:
        with output:
            error = retrying()(_attempt, daemon, job, output, deadline)
    except DeadlineError:
        return f"no result after {seconds:.0f} s."
    except FAILURES as failure:
        return f"{explain(failure)}."
    if error is None:
        return None
    last_step = _STEP.split(output.text)[-1] if _STEP.search(output.text) else error
    return redact("\n".join(last_step.strip().splitlines()[-12:]))


def _attempt(daemon: Daemon, job: Job, output: Output, deadline: float) -> str | None:
    with daemon.private_connection() as api:
        for message in follow(lambda: job(api), deadline):
            output.feed(_text(message).encode())
            if "error" in message:
                return str(message["error"])
    return None


def _text(message: dict[str, Any]) -> str:
    if "stream" in message:
        return _COLOUR.sub("", message["stream"])
    if message.get("progress"):
        return ""
    words = [message[key] for key in ("id", "status", "error") if key in message]
    return ": ".join(words) + "\n" if words else ""
