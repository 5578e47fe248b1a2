"""One Job, from its creation to its deletion: waiting for its pods, and watching over them."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

from stackbisect.executors.kubernetes import status
from stackbisect.executors.kubernetes.api import OUTAGE_SECONDS, Api, RefusedError
from stackbisect.executors.kubernetes.channel import ExecChannel
from stackbisect.executors.kubernetes.manifest import DIRECTORY, HEARTBEAT, SPEC_ANNOTATION
from stackbisect.executors.kubernetes.objects import Json, field
from stackbisect.executors.kubernetes.status import Loss, Obstacle, Outlook
from stackbisect.executors.kubernetes.template import Settings
from stackbisect.executors.remote.cluster import JobRequest, NodeLostError, NoOtherNodesError
from stackbisect.model.errors import InfraError, StackbisectError
from stackbisect.model.progress import Progress
from stackbisect.system.process import pause

_LONGEST_POLL_SECONDS = 5
_QUIET_SECONDS = 3  # A start that is quicker needs no events, and no word to the user.
_ANSWER_SECONDS = 45
_HEARTBEATS_AT_ONCE = 16
_MOST_PODS_EXPLAINED = 4
_DELETE_ATTEMPTS = 4


@dataclass(frozen=True)
class Pod:
    """A running pod, as a `Machine` with the name of its node."""

    name: str
    address: str
    pod_name: str
    job: "KubernetesJob"
    directory: str = DIRECTORY

    @contextmanager
    def shell(self, script: str) -> Iterator[ExecChannel]:
        with self.job.shell(self.pod_name, self.name, script) as channel:
            yield channel


class KubernetesJob:
    """`start` fills `machines`. Whatever it raises, `delete` must follow."""

    def __init__(
        self, api: Api, request: JobRequest, manifest: Json, settings: Settings, progress: Progress
    ) -> None:
        self.name: str = manifest["metadata"]["name"]
        self.machines: Sequence[Pod] = ()
        self._api, self._request, self._manifest = api, request, manifest
        self._settings, self._progress = settings, progress
        self._path = f"{api.jobs}/{self.name}"
        self._container = manifest["spec"]["template"]["spec"]["containers"][0]["name"]
        self._job: Json = {}
        self._started: Sequence[Json] = ()
        self._loss: Loss | None = None
        self._channels: set[ExecChannel] = set()
        self._deleted = threading.Event()
        self._said: set[Outlook] = set()

    def take_over(self) -> bool:
        """Adopts the Job of this name if it is sound, and returns whether there was one."""
        if not (found := self._api.find(self._path)):
            return False
        self._job, key = found, ("metadata", "annotations", SPEC_ANNOTATION)
        is_same = field(found, *key) == field(self._manifest, *key)
        losses = [
            status.job_loss(found),
            *(status.pod_loss(it, self._container) for it in self._pods()),
        ]
        if is_same and not any(losses):
            return True
        self._remove()
        return False

    def start(self, placed: Callable[[], None]) -> None:
        """Creates the Job unless it was taken over, and waits until every pod runs.

        It calls `placed` once other jobs need not hold back for this one.
        """
        threading.Thread(target=self._look_after, daemon=True).start()
        give_up = time.monotonic() + self._settings.queue_seconds
        while True:
            self._job = self._job or self._create()
            if pods := self._wait_for_pods(give_up, placed):
                break
            self._progress.say(
                f"Kubernetes job {self.name} gives back its nodes, and waits for all"
            )
            self._remove()
            pause(random.uniform(0.02, 0.1) * self._settings.stuck_seconds)
        pods.sort(key=status.index_of)
        self._started = pods
        self.machines = [
            Pod(status.node_of(it), it["status"]["podIP"], status.name_of(it), self) for it in pods
        ]

    def why_lost(self) -> str:
        """Asks the API and then each pod, since a dead node takes a minute to be noticed."""
        loss = self._find_loss(OUTAGE_SECONDS)
        if not loss and (silent := self._silent(self._silent(self._started))):
            node = status.node_of(silent[0])
            loss = self._find_loss(OUTAGE_SECONDS) or Loss(f"cannot reach its pod on {node}", node)
        return loss.reason if loss else ""

    @contextmanager
    def shell(self, pod: str, node: str, script: str) -> Iterator[ExecChannel]:
        if self._loss:
            raise self._lost(self._loss)
        channel = ExecChannel(self._api.exec(pod, self._container, ["sh", "-c", script]), pod, node)
        self._channels.add(channel)
        try:
            yield channel
        finally:
            self._channels.discard(channel)
            channel.close()

    def delete(self) -> None:
        """Deletes the Job and its pods, also after an interruption. It never raises."""
        self._deleted.set()
        delete_job(self._api, self.name, self._progress)

    def _create(self) -> Json:
        try:
            return self._api.call("POST", self._api.jobs, self._manifest)
        except RefusedError as error:
            # An earlier try may have arrived, and only its answer been lost.
            if error.status == HTTPStatus.CONFLICT and (found := self._api.find(self._path)):
                return found
            if error.status == HTTPStatus.CONFLICT or "exceeded quota" in error.message:
                raise NodeLostError(error.cause, "Try again when fewer Jobs exist.") from error
            raise

    def _remove(self) -> None:
        delete_job(self._api, self.name, self._progress)
        self._job = {}

    def _wait_for_pods(self, give_up: float, placed: Callable[[], None]) -> list[Json]:
        """Returns the pods once all run, or none if the job should give back the nodes it holds."""
        began = since = time.monotonic()
        last = Outlook.STARTING
        # Of two jobs that hold each other's nodes, one must give way before the other.
        most_seconds_holding = random.uniform(0.2, 0.5) * self._settings.stuck_seconds
        while True:
            job, pods = self._starting(is_new=time.monotonic() - began < _QUIET_SECONDS)
            is_whole = len(pods) == job["spec"]["completions"]
            if is_whole and all(status.is_running(pod, self._container) for pod in pods):
                return pods
            if field(job, "spec", "suspend") or (is_whole and all(map(status.node_of, pods))):
                placed()
            now = time.monotonic()
            if now - began > _QUIET_SECONDS:
                waiting = [it for it in pods if not status.is_running(it, self._container)]
                found = status.obstacle(job, pods, self._events(job, *waiting))
                since, last = (since if found.outlook is last else now), found.outlook
                if now - since >= self._patience(last):
                    raise self._failure(found, pods)
                if now > give_up:
                    raise self._too_late(found)
                if last is Outlook.PARTLY_PLACED and now - since > most_seconds_holding:
                    return []
                if found.reason and last not in self._said:
                    self._said.add(last)
                    self._progress.say(f"waiting: Kubernetes job {self.name} {found.reason}")
            pause(min(_LONGEST_POLL_SECONDS, 0.15 + (now - began) / 20))

    def _starting(self, is_new: bool) -> tuple[Json, list[Json]]:
        """Returns the Job and its pods that are not deleted. Raises if it can no longer start.

        A Job that `is_new` is not read again, since only its pods are waited for.
        """
        job, pods = self._job if is_new else self._current(OUTAGE_SECONDS), self._pods()
        for pod in pods:
            if found := status.cannot_start(pod, self._container):
                raise self._failure(found, pods)
        # A queue may take back pods that it has admitted, and admit the job again later.
        ended = status.job_loss(job)
        kept = [it for it in pods if ended or not status.is_deleted(it)]
        if loss := next(filter(None, (status.pod_loss(it, self._container) for it in kept)), ended):
            raise self._lost(loss)
        assert job
        return job, kept

    def _patience(self, outlook: Outlook) -> float:
        """Returns for how many seconds an obstacle may last."""
        if outlook is Outlook.UNSCHEDULABLE and (self._request.among or self._request.avoid):
            return self._settings.stuck_seconds / 6  # Other nodes may do.
        if outlook in (Outlook.STUCK, Outlook.UNSCHEDULABLE):
            return self._settings.stuck_seconds
        return 0 if outlook is Outlook.REFUSED else math.inf

    def _failure(self, found: Obstacle, pods: Sequence[Json]) -> InfraError:
        cause, request = f"Kubernetes job {self.name} {found.reason}.", self._request
        if found.outlook is Outlook.STUCK:
            return NodeLostError(cause, found.remedy, [found.node] if found.node else [])
        if found.outlook is Outlook.UNSCHEDULABLE and request.among:  # They have gone, or changed.
            placed = set(map(status.node_of, pods))
            return NodeLostError(cause, found.remedy, sorted(set(request.among) - placed))
        if found.outlook is Outlook.UNSCHEDULABLE and request.avoid:
            return NoOtherNodesError(cause, found.remedy)
        return InfraError(cause, found.remedy)

    def _too_late(self, found: Obstacle) -> InfraError:
        cause = f"Kubernetes job {self.name} did not start in {self._settings.queue_seconds} s"
        remedy = f"{found.remedy} To wait longer, raise stackbisect/queue-seconds.".strip()
        return InfraError(f"{cause}: it {found.reason}." if found.reason else f"{cause}.", remedy)

    def _lost(self, loss: Loss) -> NodeLostError:
        remedy = f"See `kubectl get events --namespace {self._api.namespace}`."
        cause = f"Kubernetes job {self.name} {loss.reason}."
        return NodeLostError(cause, remedy, [loss.node] if loss.node else [])

    def _look_after(self) -> None:
        """Keeps the pods from expiring, and cuts the shells of a job that is lost, which would
        otherwise wait for a dead node."""
        interval, last_beat = self._settings.idle_seconds / 5, time.monotonic()
        while not self._deleted.wait(min(interval, 2 * _LONGEST_POLL_SECONDS)):
            # Its owner meets the same trouble, or is being interrupted.
            with suppress(StackbisectError, KeyboardInterrupt, RuntimeError):
                if self._started and (loss := self._find_loss(0)):
                    for channel in self._channels.copy():
                        channel.cut(f"its job {loss.reason}")
                elif self._job and time.monotonic() - last_beat >= interval:
                    last_beat, pods = time.monotonic(), self._started or self._pods(0)
                    self._silent([it for it in pods if status.is_running(it, self._container)])

    def _silent(self, pods: Sequence[Json]) -> list[Json]:
        """Gives each pod a heartbeat, and returns those that did not take it."""

        def is_silent(pod: Json) -> bool:
            shell = self.shell(status.name_of(pod), status.node_of(pod), HEARTBEAT)
            with suppress(NodeLostError), shell as channel:
                return channel.wait(_ANSWER_SECONDS)[0] != 0
            return True

        with ThreadPoolExecutor(_HEARTBEATS_AT_ONCE) as pool:
            answers = list(pool.map(is_silent, pods))
        return [pod for pod, silent in zip(pods, answers, strict=True) if silent]

    def _find_loss(self, patience: float) -> Loss | None:
        """Returns how the job was disturbed since it started. The first answer stands."""
        if self._loss:
            return self._loss
        pods = {it["metadata"]["uid"]: it for it in self._pods(patience)}
        job, losses = self._current(patience), []
        if job and field(job, "spec", "suspend"):
            losses.append(Loss(status.suspension(job, self._events(job))))
        for started in self._started if job else ():
            if not (pod := pods.get(started["metadata"]["uid"])):
                losses.append(status.vanished(started, self._events(started)))
            elif loss := status.pod_loss(pod, self._container):
                losses.append(loss)
        # Once one pod is lost, the Job deletes the others, which then say no more than that.
        losses.sort(key=lambda it: it.reason.endswith("was deleted"))
        ended = status.job_loss(job)
        is_overdue = ended and "DeadlineExceeded" in ended.reason
        self._loss = self._loss or (losses[0] if losses and not is_overdue else ended)
        return self._loss

    def _current(self, patience: float) -> Json | None:
        found = self._api.find(self._path, patience)
        return found if field(found, "metadata", "uid") == self._uid else None

    @property
    def _uid(self) -> str:
        return str(field(self._job, "metadata", "uid"))

    def _pods(self, patience: float = OUTAGE_SECONDS) -> list[Json]:
        own = f"batch.kubernetes.io/controller-uid={self._uid}"
        listed = self._api.call(
            "GET", f"{self._api.core}/pods", patience=patience, labelSelector=own
        )
        return list(listed["items"])

    def _events(self, *objects: Json) -> list[Json]:
        path = f"{self._api.core}/events"
        uids = [it["metadata"]["uid"] for it in objects[: 1 + _MOST_PODS_EXPLAINED]]
        lists = [
            self._api.call("GET", path, fieldSelector=f"involvedObject.uid={it}") for it in uids
        ]
        return [event for listed in lists for event in listed["items"]]


def delete_job(api: Api, name: str, progress: Progress) -> None:
    """Deletes a Job and its pods, or says that it could not. It goes on after an interruption."""
    for attempt in range(_DELETE_ATTEMPTS):
        time.sleep(attempt / 2)
        try:
            api.call("DELETE", f"{api.jobs}/{name}", patience=0, propagationPolicy="Background")
            return
        except StackbisectError as error:
            if isinstance(error, RefusedError) and error.status == HTTPStatus.NOT_FOUND:
                return
            cause = error.cause
    progress.say(f"Kubernetes job {name} was not deleted, and is left to expire. {cause}")
