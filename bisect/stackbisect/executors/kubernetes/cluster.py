"""`KubernetesCluster`: checks the user's rights and template, and lends nodes as Jobs."""

import itertools
import json
import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Self

import yaml

from stackbisect.executors.base import ExecutorOptions
from stackbisect.executors.kubernetes import nodes
from stackbisect.executors.kubernetes.api import Api, RefusedError
from stackbisect.executors.kubernetes.job import KubernetesJob, delete_job
from stackbisect.executors.kubernetes.manifest import RUN_LABEL, job_manifest, run_label
from stackbisect.executors.kubernetes.objects import Json, items
from stackbisect.executors.kubernetes.status import name_of
from stackbisect.executors.kubernetes.template import Template, load_template
from stackbisect.executors.kubernetes.yaml_file import line_at
from stackbisect.executors.remote.cluster import JobRequest, NodeLostError
from stackbisect.model.errors import InfraError, StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.storage.cache.files import content_key
from stackbisect.system.process import raise_if_cancelled

ROLE = Path(__file__).with_name("role.yaml")
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_FIRST_CONTACT_SECONDS = 5


class KubernetesCluster:
    """One namespace of the user's cluster."""

    assigns_gpus = True
    runs_images = True

    def __init__(self, template: Template, progress: Progress) -> None:
        self.jobs_at_once = template.settings.jobs
        self._template, self._progress = template, progress
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._turns: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    @classmethod
    def from_options(cls, options: ExecutorOptions, progress: Progress) -> Self:
        cluster = cls(load_template(options.config), progress)
        if not options.dry_run:
            cluster.check()
        return cluster

    def check(self) -> None:
        """Raises UsageError for a missing right or a Job that is refused, before any is needed."""
        api = self._api
        if missing := [" ".join(it) for it in _rights() if not self._is_allowed(*it)]:
            raise UsageError(
                f"In the namespace {api.namespace}, you may not {', '.join(missing)}.",
                f"Choose another namespace, or have the Role in {ROLE} bound to you.",
            )
        sample = job_manifest(
            self._template, JobRequest("check", "check", 1, 0, 1), "stackbisect-check"
        )
        try:
            api.call("POST", api.jobs, sample, dryRun="All", fieldValidation="Strict")
        except RefusedError as error:
            if "exceeded quota" not in error.message:
                raise self._explain(error, sample) from error
        where = f" of {api.context}" if api.context else ""
        self._progress.say(
            f"Kubernetes: probes run as Jobs in the namespace {api.namespace}{where}"
        )

    def node_names(self) -> Sequence[str]:
        named = self._template.settings.nodes
        if named:
            return named
        if self._nodes is None:
            raise UsageError(
                "You may not list the cluster's nodes.",
                "Name them, as in `stackbisect nodes 'gpu[01-16]' --kubernetes` or with the "
                "template's annotation stackbisect/nodes, or ask for the right to list nodes.",
            )
        return self._usable

    def gpus_on(self, name: str) -> int | None:
        node = (self._nodes or {}).get(name)
        return nodes.gpus_of(node, self._template) if node and self._template.gpu_resource else None

    @contextmanager
    def job(self, request: JobRequest) -> Iterator[KubernetesJob]:
        with self._name_for(request) as name:
            manifest = job_manifest(self._template, request, name)
            settings = self._template.settings
            job = KubernetesJob(self._api, request, manifest, settings, self._progress)
            try:
                with ExitStack() as turn:
                    if not job.take_over():
                        if request.was_started:
                            raise NodeLostError(
                                f"Kubernetes job {name} has ended.", "Run it again."
                            )
                        if request.nodes > 1:
                            turn.enter_context(self._turn_at(request))
                    job.start(placed=turn.close)
                yield job
            finally:
                job.delete()

    def describe(self, request: JobRequest) -> str:
        manifest = job_manifest(self._template, request, _name_of(request))
        if self._template.namespace:
            manifest["metadata"]["namespace"] = self._template.namespace
        text = yaml.dump(json.loads(json.dumps(manifest)), Dumper=_Dumper, sort_keys=False)
        return text.rstrip()

    def cancel(self, run: str) -> None:
        own = f"{RUN_LABEL}={run_label(run)}"
        try:
            left = self._api.call("GET", self._api.jobs, patience=0, labelSelector=own)["items"]
        except StackbisectError as error:
            self._progress.say(f"Any Kubernetes job of this run is left to expire. {error.cause}")
            return
        for job in left:
            delete_job(self._api, name_of(job), self._progress)

    @cached_property
    def _api(self) -> Api:
        return Api(self._template.settings.context, self._template.namespace)

    @cached_property
    def _nodes(self) -> dict[str, Json] | None:
        """The cluster's nodes by name, or None if the user may not list them."""
        try:
            listed = self._api.call("GET", "/api/v1/nodes", resourceVersion="0")
        except RefusedError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return None
        return {name_of(node): node for node in listed["items"]}

    @cached_property
    def _usable(self) -> list[str]:
        chosen = nodes.selected(list((self._nodes or {}).values()), self._template)
        reasons = {name_of(it): nodes.why_unusable(it, self._template) for it in chosen}
        if left_out := [f"{name} ({why})" for name, why in sorted(reasons.items()) if why]:
            self._progress.say(f"Kubernetes: left out {', '.join(left_out)}")
        return sorted(name for name, why in reasons.items() if not why)

    @contextmanager
    def _name_for(self, request: JobRequest) -> Iterator[str]:
        """Reserves the launch's name. Two launches with one key never share a Job."""
        with self._lock:
            choices = (_name_of(request, number) for number in itertools.count())
            self._names.add(name := next(it for it in choices if it not in self._names))
        try:
            yield name
        finally:
            self._names.discard(name)

    @contextmanager
    def _turn_at(self, request: JobRequest) -> Iterator[None]:
        """Lets one job at a time be placed on the same nodes, or each might get half of its own."""
        with self._lock:
            turn = self._turns[frozenset(request.among), frozenset(request.avoid)]
        while not turn.acquire(timeout=0.2):
            raise_if_cancelled()
        try:
            yield
        finally:
            turn.release()

    def _is_allowed(self, verb: str, name: str) -> bool:
        resource, _, subresource = name.partition("/")
        wanted = {"namespace": self._api.namespace, "verb": verb, "resource": resource}
        wanted |= {"subresource": subresource, "group": "batch" if resource == "jobs" else ""}
        review = {"spec": {"resourceAttributes": wanted}}
        answer = self._api.call("POST", _REVIEWS, review, patience=_FIRST_CONTACT_SECONDS)
        return bool(answer["status"]["allowed"])

    def _explain(self, error: RefusedError, manifest: Json) -> UsageError | InfraError:
        """Returns the cluster's refusal of a Job, with the line of the template that it means."""
        path = self._template.path
        if not path or error.status == HTTPStatus.UNAUTHORIZED:
            return error
        message = re.sub(r"^Job in version .*? handled as a Job: (\w[\w ]*: )?", "", error.message)
        if causes := [it for it in items(error.answer, "details", "causes") if it.get("field")]:
            message = f"{causes[0]['field']}: {causes[0].get('message')}"
        named = re.search(r"\b(spec|metadata)\.[^\s\":]+", message)
        line = line_at(manifest, named[0]) if named else None
        message = message.replace("spec.template.spec.", "")
        cause = f"{path}{f':{line}' if line else ''}: Kubernetes refuses this: {message}."
        return UsageError(cause, "Correct the template. --dry-run prints the Job that it gives.")


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _name_of(request: JobRequest, number: int = 0) -> str:
    return f"stackbisect-{content_key(request.run, request.key, number)}"


def _rights() -> list[tuple[str, str]]:
    rules = yaml.safe_load(ROLE.read_bytes())["rules"]
    return [(verb, name) for it in rules for name in it["resources"] for verb in it["verbs"]]
