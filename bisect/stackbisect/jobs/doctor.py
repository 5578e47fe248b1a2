"""The doctor: what this machine can do, and a remedy for all that it cannot."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from stackbisect import network
from stackbisect.cache import cache_directory
from stackbisect.config.cell import Cell
from stackbisect.config.project import Project, is_url
from stackbisect.errors import InfraError, UsageError
from stackbisect.host import Host
from stackbisect.jobs.doctor_checks import Check, check_disk, check_gpus
from stackbisect.jobs.doctor_checks import Health as Health
from stackbisect.jobs.doctor_containers import check_apptainer, check_docker_and_gpus
from stackbisect.redaction import redact
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.sources.mirror import reach
from stackbisect.stores.choice import current_store
from stackbisect.wording import count


def examine(docker: DockerRuntime, cell: Cell, project: Project, host: Host) -> list[Check]:
    """`cell` and `project` are those whose base image and repository must be within reach."""
    try:
        cache = cache_directory("images").parent
    except UsageError as error:
        return [Check("cache", Health.PROBLEM, error.cause, error.remedy), *check_gpus(host)]
    groups: list[Callable[[], list[Check]]] = [
        lambda: list(check_docker_and_gpus(docker, cell, host)),
        lambda: [check_apptainer()],
        lambda: [check_disk("cache", cache, "Free some space, or move STACKBISECT_CACHE.")],
        _check_store,
    ]
    if not network.is_offline():
        groups += [
            lambda: [_check_url("PyPI", network.package_index(), "pip/")],
            lambda: [_check_url("conda-forge", network.conda_channel(), "noarch/repodata.json")],
            lambda: [_check_repository(project)],
        ]
    with ThreadPoolExecutor(len(groups)) as pool:  # Each silent host costs seconds.
        return [check for checks in pool.map(lambda group: group(), groups) for check in checks]


def _check_store() -> list[Check]:
    if not (store := current_store()):
        return []
    try:
        builds = len(store.backend.names("compiled-"))
    except InfraError as error:
        return [Check("store", Health.PROBLEM, error.cause.rstrip("."), error.remedy)]
    return [Check("store", Health.OK, f"{store.location}, with {count(builds, 'build')}")]


def _check_url(subject: str, url: str, page: str) -> Check:
    bundle = network.ca_bundle()
    remedy = network.REMEDY
    try:
        # Only the headers are read.
        with requests.get(
            f"{url}/{page}", stream=True, timeout=5, verify=str(bundle) if bundle else True
        ) as response:
            if response.ok:
                return Check(subject, Health.OK, redact(url))
            why = f"answers {response.status_code} {response.reason}"
    except requests.exceptions.SSLError:
        why = "has a certificate that is not trusted"
        remedy = "Set SSL_CERT_FILE to a bundle with your organisation's certificate authority."
    except (requests.RequestException, ValueError):
        why = "does not answer"
    return Check(subject, Health.PROBLEM, f"{redact(url)} {why}", remedy)


def _check_repository(project: Project) -> Check:
    if not shutil.which("git"):
        return Check("git", Health.PROBLEM, "not on PATH", "Install git.")
    subject, location = "source", project.repository
    if not location:
        return Check(subject, Health.OK, f"{project.name} names no repository")
    if reach(location).ok if is_url(location) else Path(location).is_dir():
        return Check(subject, Health.OK, redact(location))
    finding, remedy = f"{redact(location)} cannot be reached", "Give --repo a clone of your own."
    if project.pypi:
        return Check(
            subject, Health.NOTE, finding, f"{remedy} Until then, releases come from PyPI."
        )
    return Check(subject, Health.PROBLEM, finding, remedy)
