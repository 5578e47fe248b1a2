"""The cluster as a test sees it, and its fixtures.

stackbisect gets a namespace that enforces the restricted Pod Security level, and a kubeconfig that
is bound to the shipped Role alone. Pods see this machine's /usr and a venv with torch, and neither
the checkout, the builds nor a test's files.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import requests
import yaml

import stackbisect
from stackbisect.model.errors import StackbisectError
from stackbisect.runtimes.packages.installers import install_conda
from stackbisect.runtimes.packages.resolve import Wanted, resolve, usable_glibc
from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import cache_directory, content_key
from tests.support.kubernetes import settings
from tests.support.kubernetes.relay import Relay
from tests.support.venvs import site_of, user_venv

NAMESPACE = "trials"
GPUS_EACH = 2
ROLE = Path(stackbisect.__file__).parent / "executors/kubernetes/role.yaml"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
RBAC = "/apis/rbac.authorization.k8s.io/v1"

_PACKAGES = ("kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "etcd=3.4.16")
_PROGRAMS = ("containerd", "runc", "docker-registry", "ip", "openssl", "unshare", "nsenter")
_PROGRAMS += (settings.BUSYBOX, f"{settings.CNI_PLUGINS}/bridge")


class Kubernetes:
    """`variables` are those with which stackbisect finds it, and `python` is first on a pod's PATH.

    `store` is a repository that this machine can push to and the nodes can pull from. `api` is the
    way to the API server, which a test may cut.
    """

    def __init__(self, directory, nodes, cleanup):
        self.directory, self._cleanup = directory, cleanup
        self.nodes = tuple(f"node{number}" for number in range(1, nodes + 1))
        self.python = user_venv(directory / "venv")
        self.api, self._admin_api, self._registry = self._relays = [Relay() for _ in range(3)]
        for relay in self._relays:
            cleanup.callback(relay.close)
        self.store = f"{self._registry.address}/team/stacks"
        self.variables = {"KUBECONFIG": str(directory / "kubeconfig")}
        # Whole venvs, so that stackbisect finds them alike and copies none of them into a pod.
        sites = (site_of(self.python) / "shared.pth").read_text().splitlines()
        shared = [str(Path(site).parents[2]) for site in sites]
        paths = ["/usr", sys.base_prefix, str(directory / "venv"), *shared]
        outside = [path for path in paths if not path.startswith("/usr/")]
        self._volumes = {f"machine-{at}": it for at, it in enumerate(dict.fromkeys(outside))}
        self._session = cleanup.enter_context(requests.Session())
        self._session.trust_env, self._session.verify = False, str(directory / "ca.crt")
        self._session.cert = (str(directory / "admin.crt"), str(directory / "admin.key"))
        self._made = []

    def template(self, file, container=None, annotations=None, **spec):
        """Writes a pod template whose pods have Python and torch, and returns the file.

        `spec` and `container` add to it. NODE_NAME tells a probe where it runs.
        """
        volumes = [
            {"name": name, "persistentVolumeClaim": {"claimName": name}} for name in self._volumes
        ]
        mounts = [
            {"name": name, "mountPath": path, "readOnly": True}
            for name, path in self._volumes.items()
        ]
        node = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        main = {"name": "main", "image": settings.IMAGE, "volumeMounts": mounts, "env": [node]}
        spec = {"containers": [main | (container or {})], "volumes": volumes} | spec
        metadata = {"annotations": annotations or {}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        file.write_text(yaml.safe_dump(pod))
        return file

    def admin(self, method, path, body=None, **query):
        """Calls the API with every right, and returns its answer. A PATCH is a merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        url, headers = f"https://{self._admin_api.address}{path}", {"Content-Type": kind}
        answer = self._session.request(method, url, query, json=body, headers=headers, timeout=60)
        if not answer.ok:
            raise requests.HTTPError(f"{method} {path}: {answer.text}")
        return answer.json()

    def create(self, path, name, **fields):
        """Creates an object that lasts until the test ends."""
        self.admin("POST", path, {"metadata": {"name": name}, **fields})
        self._made.append(f"{path}/{name}")

    def allow_listing_nodes(self):
        """Gives stackbisect this right beyond the shipped Role, until the test ends."""
        rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}
        self.create(f"{RBAC}/clusterroles", "nodes", rules=[rule])
        self.create(f"{RBAC}/clusterrolebindings", "nodes", **_binding("ClusterRole", "nodes"))

    def jobs(self):
        return self.admin("GET", JOBS)["items"]

    def pods(self):
        return self.admin("GET", f"{CORE}/pods")["items"]

    def empty_dirs(self, name):
        """Returns where this machine has each pod's emptyDir of this name, by the pod's UID."""
        found = self.directory.glob(f"*/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/{name}")
        return {path.parents[2].name: path for path in found}

    def run(self, *argv, on):
        """Runs a program of this machine in a node's network, whose link is eth0."""
        enter = ["nsenter", f"--net=/proc/{self._pid}/root/run/netns/{on}"]
        return subprocess.check_output([*enter, *argv], env=self._env, text=True)

    def wait_until(self, condition, seconds=300):
        give_up = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < give_up and self._boot.poll() is None, self._logs()
            time.sleep(0.2)
        return found

    def reset(self):
        self.api.is_down = False
        while self._made:
            with suppress(requests.HTTPError):
                self.admin("DELETE", self._made.pop())
        self.admin("DELETE", JOBS, propagationPolicy="Background")
        self.admin("DELETE", f"{CORE}/pods", gracePeriodSeconds=1)
        self.wait_until(lambda: not self.pods())

    def start(self, programs):
        directory = self.directory
        settings.write_certificates(directory)
        settings.write_control_plane(directory)
        settings.write_image(directory / "image.tar", self.python.parent)
        for number, node in enumerate(self.nodes, 1):
            settings.write_node(directory / node, number, self._registry.address)
        path = f"{programs}:{os.environ['PATH']}:/usr/sbin"
        self._env = {"PATH": path, "NODES": str(len(self.nodes)), "GOGC": "400"}
        log = self._cleanup.enter_context((directory / "boot.log").open("w"))
        # It ends with its input, so also if the tests are killed. Ctrl-C must not cut that short.
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        argv = ["bash", Path(__file__).with_name("boot.sh")]
        self._boot = self._cleanup.enter_context(
            subprocess.Popen(argv, cwd=directory, env=self._env, start_new_session=True, **streams)
        )
        self.wait_until((directory / "pid").exists)
        self._pid = int((directory / "pid").read_text())
        for relay, port in zip(self._relays, (6443, 6443, 5000), strict=True):
            relay.start(self._pid, port)
        self.wait_until(lambda: self._answer(f"{RBAC}/clusterrolebindings/system:discovery"))
        (directory / "api-is-ready").touch()
        self._add_user()
        for node in self.nodes:
            self._add_gpus(node)
        self._add_volumes()

    def _add_user(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.admin(
            "POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}}
        )
        for name in ("default", "stackbisect"):
            self.admin("POST", f"{CORE}/serviceaccounts", {"metadata": {"name": name}})
        rbac = f"{RBAC}/namespaces/{NAMESPACE}"
        role = self.admin("POST", f"{rbac}/roles", yaml.safe_load(ROLE.read_text()))
        binding = _binding("Role", role["metadata"]["name"])
        self.admin("POST", f"{rbac}/rolebindings", {"metadata": {"name": "user"}, **binding})
        request = {"spec": {"expirationSeconds": 24 * 3600}}
        issued = self.admin("POST", f"{CORE}/serviceaccounts/stackbisect/token", request)
        user, authority = {"token": issued["status"]["token"]}, self.directory / "ca.crt"
        config = settings.kubeconfig(self.api.address, authority, user, namespace=NAMESPACE)
        Path(self.variables["KUBECONFIG"]).write_text(json.dumps(config))

    def _add_volumes(self):
        """The restricted level forbids a pod to name a host's path, but allows a claim on one."""
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"]}
        for name, path in self._volumes.items():
            volume = {"hostPath": {"path": path}, "capacity": size, **modes}
            claim = {"volumeName": name, "resources": {"requests": size}, **modes}
            for where, spec in (
                ("/api/v1/persistentvolumes", volume),
                (f"{CORE}/persistentvolumeclaims", claim),
            ):
                self.admin("POST", where, {"metadata": {"name": name}, "spec": spec})
                self.wait_until(partial(self._is_settled, f"{where}/{name}"))

    def _is_settled(self, path):
        return self.admin("GET", path)["status"]["phase"] != "Pending"

    def _add_gpus(self, node):
        path = f"/api/v1/nodes/{node}"

        def is_ready():
            conditions = (self._answer(path) or {}).get("status", {}).get("conditions", [])
            return any((it["type"], it["status"]) == ("Ready", "True") for it in conditions)

        self.wait_until(is_ready)
        gpus = {"nvidia.com/gpu": str(GPUS_EACH)}
        self.admin("PATCH", f"{path}/status", {"status": {"capacity": gpus, "allocatable": gpus}})
        self.admin("PATCH", path, {"spec": {"taints": None}})

    def _answer(self, path):
        with suppress(requests.RequestException):
            return self.admin("GET", path)
        return None

    def _logs(self):
        logs = sorted(self.directory.glob("*.log"))
        return "\n".join(f"{log.name}: {log.read_text(errors='replace')[-600:]}" for log in logs)


def _binding(kind, name):
    subject = {"kind": "ServiceAccount", "name": "stackbisect", "namespace": NAMESPACE}
    return {"roleRef": {"kind": kind, "name": name}, "subjects": [subject]}


def _installed(log):
    def install(prefix):
        wanted = Wanted({"kubernetes": _PACKAGES}, (), usable_glibc())
        install_conda(resolve(wanted, log).conda["kubernetes"], prefix, log)

    entry = cache_directory("test-tools") / f"kubernetes-{content_key(_PACKAGES)}"
    return fill_once(entry, install) / "bin"


@contextmanager
def running_kubernetes(nodes=2):
    """Yields a new cluster of up to nine nodes, or skips the test where none can start."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [it for it in _PROGRAMS if not shutil.which(it, path=path)]:
        pytest.skip(f"Kubernetes needs {missing[0]}, which is not installed")
    if os.geteuid():
        pytest.skip("the kubelet needs root")
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kubernetes-")))
        try:
            started = Kubernetes(directory, nodes, cleanup)
            started.start(_installed(directory / "install.log"))
        except (AssertionError, OSError, StackbisectError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Kubernetes did not start: {error}")
        yield started


@pytest.fixture(scope="session")
def kubernetes_daemons(cache_for_tests):
    with running_kubernetes() as started:
        yield started


@pytest.fixture
def kubernetes(kubernetes_daemons, monkeypatch):
    """The cluster, named in this process's environment. What a test leaves in it is deleted."""
    for name, value in kubernetes_daemons.variables.items():
        monkeypatch.setenv(name, value)
    yield kubernetes_daemons
    kubernetes_daemons.reset()
