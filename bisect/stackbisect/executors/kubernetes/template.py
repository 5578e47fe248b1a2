"""The user's pod template: a Pod, a Job or the like in YAML, with settings as its annotations."""

import re
from dataclasses import dataclass, fields
from dataclasses import field as default
from pathlib import Path
from typing import Any

from stackbisect.executors.kubernetes.objects import Json, field, items
from stackbisect.executors.kubernetes.saved import forget_origin, is_the_users
from stackbisect.executors.kubernetes.yaml_file import Table, read_documents
from stackbisect.model.errors import UsageError, suggest
from stackbisect.suite.credentials import Secrecy, is_path, secrecy_of
from stackbisect.system.redaction import holds_credential

PREFIX = "stackbisect/"

_KINDS = ("Pod", "PodTemplate", "Job", "Deployment", "StatefulSet")
_GPU_RESOURCE = re.compile(r"[\w.-]+/gpu(\.[\w.-]+)?|nvidia\.com/mig-.+")
_QUANTITY = r"\+?[0-9.]+([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]+)?"
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_CONTAINER = {
    "env": [{"name": str, "value": str}],
    "image": str,
    "name": str,
    "resources": {"limits": {}, "requests": {}, "claims": [{}]},
    "securityContext": {"capabilities": {}},
    "volumeMounts": [{"mountPath": str}],
}
_REQUIREMENTS = [{"key": str, "operator": str, "values": [str]}]
_TERMS = [{"matchExpressions": _REQUIREMENTS, "matchFields": _REQUIREMENTS}]
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# What stackbisect itself reads or changes. The cluster judges the rest.
_POD_SPEC = {
    "affinity": {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": _TERMS}},
        "podAntiAffinity": {REQUIRED: [{}]},
    },
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "nodeName": str,
    "nodeSelector": {},
    "securityContext": {},
    "tolerations": [{}],
    "volumes": [{}],
}
_METADATA = {"labels": {}, "annotations": {}, "namespace": str}
_SELECTOR: Json = {"matchLabels": {}}
_OTHER_METADATA = (
    *("name", "generateName", "uid", "resourceVersion", "generation", "creationTimestamp"),
    *("ownerReferences", "finalizers", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)


@dataclass(frozen=True)
class Settings:
    """Each is the annotation `stackbisect/NAME`. docs/clusters.md says what they mean."""

    context: str | None = None
    nodes: tuple[str, ...] = ()
    jobs: int = 8
    queue_seconds: int = 24 * 3600
    stuck_seconds: int = 180
    idle_seconds: int = 300


@dataclass(frozen=True)
class Template:
    """`spec` is the pod's, and has the container of the probes first. `job` and `pod` are the
    labels and annotations of each, and `job_spec` is what a Job of the user's has beside its pod.
    """

    path: Path | None = None
    spec: Json = default(default_factory=lambda: {"containers": [{}]})
    job: Json = default(default_factory=dict)
    pod: Json = default(default_factory=dict)
    job_spec: Json = default(default_factory=dict)
    namespace: str | None = None
    settings: Settings = Settings()

    @property
    def image(self) -> str | None:
        image: str | None = self.spec["containers"][0].get("image")
        return image

    @property
    def gpu_resource(self) -> str | None:
        """The name under which to ask for GPUs, or None if they come through a resource claim."""
        container = self.spec["containers"][0]
        if named := _gpu_resources(container):
            return named[0]
        return None if items(container, "resources", "claims") else "nvidia.com/gpu"


def load_template(path: Path | None) -> Template:
    """Reads the file, if there is one. Raises UsageError, which names the line."""
    return _Reader(path).read() if path else Template()


def _gpu_resources(container: Json) -> list[str]:
    names = [it for key in ("limits", "requests") for it in items(container, "resources", key)]
    return list(filter(_GPU_RESOURCE.fullmatch, names))


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Template:
        top = self._document()
        holder = top["spec"] if field(top, "spec", "template") else top
        pod = holder.get("template", top)
        if not isinstance(pod, Table):
            raise self._error(holder, "template", "template must be a mapping.", "Correct it.")
        is_bare = pod is top and not {"spec", "metadata", "kind"} & top.keys()
        if not is_bare:
            self._check_shape(top, {"metadata": _METADATA, "spec": {"selector": _SELECTOR}})
            self._check_shape(pod, {"metadata": _METADATA, "spec": {}})
            self._check_keys(top, "apiVersion", "kind", "metadata", "spec", "template", "status")
            self._check_keys(pod, "apiVersion", "kind", "metadata", "spec", "status")
        spec = top if is_bare else pod.get("spec", Table())
        self._check_shape(spec, _POD_SPEC)
        forget_origin(top, pod, spec)
        outer, inner = top.get("metadata", Table()), pod.get("metadata", Table())
        settings = self._settings(outer) | self._settings(inner)
        if "nodeName" in spec:  # It would pass by the scheduler, which counts the GPUs.
            settings["nodes"] = (spec.pop("nodeName"),)
        self._put_main_container_first(spec, field(inner, "annotations", _DEFAULT_CONTAINER))
        for container in spec["containers"] + items(spec, "initContainers"):
            self._refuse_secrets(container)
            for key in ("limits", "requests"):
                self._check_amounts(field(container, "resources", key) or Table())
        job_spec = holder if top.get("kind") == "Job" and holder is not top else {}
        return Template(
            self._path,
            spec,
            _marks(outer),
            _marks(inner),
            job_spec,
            outer.get("namespace") or inner.get("namespace"),
            Settings(**settings),
        )

    def _document(self) -> Table:
        documents = read_documents(self._path)
        if [field(it, "kind") for it in documents] == ["List"]:  # From `kubectl get` with no name.
            listed = documents[0].get("items")
            documents = listed if isinstance(listed, list) else []
        wanted = "Give a Pod or a Job in YAML, or only a pod's spec."
        if not documents or not all(isinstance(it, Table) for it in documents):
            raise UsageError(f"{self._path} holds no pod.", wanted)
        top: Table = documents[0]
        if documents[1:]:
            remedy = "Keep only the pod here, and create the rest with kubectl."
            raise self._error(documents[1], "", "a second object starts here.", remedy)
        if (kind := top.get("kind", "Pod")) not in _KINDS:
            raise self._error(top, "kind", f"the kind {kind} is no pod template.", wanted)
        return top

    def _check_keys(self, table: Table, *known: str) -> None:
        for key in table:
            if key not in known:
                raise self._error(table, key, f"unknown field {key!r}.", suggest(key, known))

    def _check_shape(self, table: Table, shape: Json) -> None:
        for key in filter(shape.__contains__, table):
            value, wanted = table[key], shape[key]
            if isinstance(wanted, list):
                if not isinstance(value, list):
                    remedy = "Start each item with a dash."
                    raise self._error(table, key, f"{key} must be a list.", remedy)
                wanted, subject = wanted[0], f"each item of {key}"
            else:
                value, subject = [value], key
            for it in value:
                if not isinstance(it, str if wanted is str else Table):
                    what = "text" if wanted is str else "a mapping"
                    raise self._error(table, key, f"{subject} must be {what}.", "Correct it.")
                if isinstance(it, Table):
                    self._check_shape(it, wanted)

    def _settings(self, metadata: Table) -> dict[str, Any]:
        self._check_keys(metadata, *_METADATA, *_OTHER_METADATA)
        annotations, settings = metadata.get("annotations", Table()), dict[str, Any]()
        known = {PREFIX + it.name.replace("_", "-"): it.name for it in fields(Settings)}
        for key in (it for it in annotations if it.startswith(PREFIX)):
            if not (name := known.get(key)):
                raise self._error(annotations, key, f"unknown setting {key}.", suggest(key, known))
            value = annotations[key]
            text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
            if name == "context":
                settings[name] = text
            elif name == "nodes":
                settings[name] = tuple(dict.fromkeys(text.replace(",", " ").split()))
            elif re.fullmatch(r"[1-9][0-9]{0,7}", text):
                settings[name] = int(text)
            else:
                remedy = "Give a whole number above 0."
                raise self._error(annotations, key, f"{key} cannot be {text!r}.", remedy)
        return settings

    def _put_main_container_first(self, spec: Table, name: str | None) -> None:
        """The probes run in kubectl's default container, or else in the first with GPUs, or else
        in the first."""
        containers = spec["containers"] = spec.get("containers") or [Table(spec.line)]
        names = [str(it.get("name")) for it in containers]
        if name and name not in names:
            cause = f"{_DEFAULT_CONTAINER} names {name}, which is none of these."
            raise self._error(spec, "containers", cause, suggest(str(name), names))
        with_gpus = (at for at, it in enumerate(containers) if _gpu_resources(it))
        main = containers.pop(names.index(name) if name else next(with_gpus, 0))
        containers.insert(0, main)

    def _check_amounts(self, amounts: Table) -> None:
        """The cluster would refuse a bad quantity without saying where it is."""
        for key, amount in amounts.items():
            is_count = _GPU_RESOURCE.fullmatch(key)
            if not re.fullmatch(r"[0-9]{1,4}" if is_count else _QUANTITY, str(amount)):
                remedy = "Give a whole number." if is_count else "Write it as in 500m, 4 or 8Gi."
                raise self._error(amounts, key, f"{key} cannot be {amount!r}.", remedy)

    def _refuse_secrets(self, container: Json) -> None:
        for variable in items(container, "env"):
            name, value = variable.get("name", ""), variable.get("value", "")
            is_named_so = secrecy_of(name) is Secrecy.SECRET and len(value) > 5
            is_literal = "$(" not in value and not is_path(value)
            if is_literal and (is_named_so or holds_credential(value)):
                raise self._error(
                    variable,
                    "value",
                    f"{name} holds a secret, which all who may list pods could read.",
                    f"Take it from a Secret with valueFrom.secretKeyRef, or pass --env {name}.",
                )

    def _error(self, table: Table, key: str, cause: str, remedy: str) -> UsageError:
        return UsageError(f"{self._path}:{table.line_of(key)}: {cause}", remedy)


def _marks(metadata: Json) -> Json:
    """Returns the labels and annotations that are the user's own."""
    return {
        kind: {
            key: value
            for key, value in metadata.get(kind, {}).items()
            if is_the_users(key) and not key.startswith(PREFIX)
        }
        for kind in ("labels", "annotations")
    }
