"""The API server, reached through the official client as the user's kubeconfig says.

Objects stay JSON. The client's classes would drop the fields of a newer cluster, and take seconds
to import.
"""

import json
import logging
import os
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

import urllib3
import websocket
import yaml
from kubernetes import client, config
from kubernetes.client.rest import should_bypass_proxies

from stackbisect.executors.kubernetes.objects import Json, field
from stackbisect.executors.remote.cluster import NodeLostError
from stackbisect.model.errors import InfraError, UsageError, suggest
from stackbisect.system.process import pause

OUTAGE_SECONDS = 120
_TIMEOUT_SECONDS = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_EXEC_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]


class RefusedError(InfraError):
    """The API server answered, and said no. `answer` is its Status object."""

    def __init__(self, status: int, answer: Json) -> None:
        self.status, self.answer = status, answer
        self.message = str(answer.get("message") or f"HTTP {status}").rstrip(".")
        remedy = "Ask the cluster's administrator."
        if status == HTTPStatus.UNAUTHORIZED:
            remedy = "Log in again, until `kubectl get jobs` works."
        super().__init__(f"Kubernetes refused a request: {self.message}.", remedy)


class Api:
    """One namespace of one cluster. Threads may share it."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        self._files = _kubeconfig_files()
        own: str | None
        if self._files or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            self.context, own = _choose_context(self._files, context)
        else:
            self.context = ""
            own = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else None
        self.namespace = namespace or own or "default"
        self.core = f"/api/v1/namespaces/{self.namespace}"
        self.jobs = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"
        self._client = self._log_in()

    def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        patience: float = OUTAGE_SECONDS,
        **query: str,
    ) -> Json:
        """Returns the server's answer, and tries for `patience` seconds while it gives none.

        Raises RefusedError, or NodeLostError if the server stays out of reach.
        """
        give_up, delay = time.monotonic() + patience, 0.5
        while True:
            try:
                return self._call_once(method, f"{path}?{urlencode(query)}", body)
            except NodeLostError:
                if time.monotonic() + delay > give_up:
                    raise
            pause(delay)
            delay = min(delay * 2, 8)

    def find(self, path: str, patience: float = OUTAGE_SECONDS) -> Json | None:
        """Returns the object, or None if there is none."""
        try:
            return self.call("GET", path, patience=patience)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def exec(self, pod: str, container: str, argv: Sequence[str]) -> websocket.WebSocket:
        """Starts a command in a container. Raises NodeLostError if that fails.

        The client's own `stream` has no time limit, and cannot be used from several threads.
        """
        streams = [(it, "true") for it in ("stdin", "stdout", "stderr")]
        query = urlencode([("container", container), *streams, *(("command", it) for it in argv)])
        settings = self._client.configuration
        url = f"ws{settings.host.removeprefix('http')}{self.core}/pods/{pod}/exec?{query}"
        try:
            connection: websocket.WebSocket = websocket.create_connection(
                url,
                _TIMEOUT_SECONDS,
                header=self._credentials(),
                subprotocols=_EXEC_PROTOCOLS,
                sslopt=_tls_options(settings),
                **_proxy_options(settings),
            )
        except websocket.WebSocketBadStatusException as error:
            reason = RefusedError(error.status_code, _status(error.resp_body or b"")).message
        except (OSError, websocket.WebSocketException) as error:
            reason = str(error).rstrip(".")
        else:
            return connection
        cause = f"No shell could be started in the pod {pod}: {reason}."
        raise NodeLostError(cause, "Check that `kubectl exec` works.")

    def _call_once(self, method: str, path: str, body: Json | None) -> Json:
        status, content = self._send(method, path, body)
        if status == HTTPStatus.UNAUTHORIZED:  # A token or certificate may have been renewed.
            self._client = self._log_in()
            status, content = self._send(method, path, body)
        answer = _status(content)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            raise self._unreachable(RefusedError(status, answer).message)
        if status >= HTTPStatus.MULTIPLE_CHOICES or "kind" not in answer:
            raise RefusedError(status, answer)
        return answer

    def _send(self, method: str, path: str, body: Json | None) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json", "User-Agent": "stackbisect"}
        url = self._client.configuration.host + path
        try:
            answer = self._client.call_api(
                method, url, headers | self._credentials(), body, _request_timeout=_TIMEOUT_SECONDS
            )
            return answer.status, answer.read()
        except client.ApiException as error:
            raise self._unreachable(str(error.reason).splitlines()[-1]) from error
        except (OSError, urllib3.exceptions.HTTPError) as error:
            innermost = error.__cause__ or next(iter(error.args[1:]), error)
            raise self._unreachable(str(innermost)) from error

    def _unreachable(self, reason: str) -> NodeLostError:
        host = self._client.configuration.host
        cause = f"The Kubernetes API at {host} does not answer: {reason.rstrip('.')}."
        return NodeLostError(cause, "Check that `kubectl get jobs` works.")

    def _credentials(self) -> dict[str, str]:
        with _logged_errors():  # A token that could not be renewed is refused, and then named.
            token = self._client.configuration.get_api_key_with_prefix("BearerToken")
        return {"Authorization": token.strip()} if token else {}

    def _log_in(self) -> Any:
        settings = client.Configuration(retries=False)
        with _logged_errors() as errors:
            try:
                if self.context:
                    config.load_kube_config(":".join(self._files), self.context, settings)
                else:
                    config.load_incluster_config(settings)
                connected = client.ApiClient(settings)
            except Exception as error:  # It reads the user's file without checking its shape.
                errors.append(logging.makeLogRecord({"msg": str(error)}))
        if errors:
            reason = errors[0].getMessage().strip().rstrip(".")
            whose = f"context {self.context}" if self.context else "pod's service account"
            cause = f"The Kubernetes {whose} cannot be used: {reason}."
            raise UsageError(cause, "Check that `kubectl get jobs` works.")
        return connected


def _kubeconfig_files() -> list[str]:
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(it).expanduser() for it in listed.split(":") if it]
    return [str(it) for it in paths if it.is_file() and it.stat().st_size]


def _choose_context(files: Sequence[str], name: str | None) -> tuple[str, str | None]:
    """Returns the context and its namespace.

    As for kubectl, the first file to set a value wins. The client would take the last one's
    current context, and so perhaps another cluster.
    """
    if not files:
        where = os.environ.get("KUBECONFIG") or "~/.kube/config"
        cause = f"There is no kubeconfig at {where}."
        raise UsageError(cause, "Set KUBECONFIG, so that `kubectl get jobs` works.")
    contexts: Json = {}
    for file in files:
        try:
            content = yaml.safe_load(Path(file).read_bytes())
            name = name or content.get("current-context")
            contexts = {it["name"]: it for it in content.get("contexts") or []} | contexts
        except (OSError, yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is no valid kubeconfig"
            cause = f"{file} cannot be read: {reason}."
            raise UsageError(cause, "Check it with `kubectl config view`.") from None
    if not name:
        remedy = "Choose one with `kubectl config use-context`."
        raise UsageError("The kubeconfig has no current context.", remedy)
    if name not in contexts:
        raise UsageError(f"The kubeconfig has no context {name}.", suggest(str(name), contexts))
    return name, field(contexts[name], "context", "namespace")


@contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """Collects what the client logs when a credential plugin fails. It raises nothing then."""
    handler = BufferingHandler(capacity=100)
    handler.setLevel(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)


def _status(content: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(answer := json.loads(content), dict):
            return answer
    return {"message": " ".join(content[:200].decode(errors="replace").split())}


def _tls_options(settings: Any) -> Json:
    options = {
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    unverified = {} if settings.verify_ssl else {"cert_reqs": ssl.CERT_NONE}
    return {name: value for name, value in options.items() if value} | unverified


def _proxy_options(settings: Any) -> Json:
    if not settings.proxy:
        return {}
    proxy = urlsplit(settings.proxy)
    login = (unquote(proxy.username), unquote(proxy.password or "")) if proxy.username else None
    is_direct = should_bypass_proxies(settings.host, settings.no_proxy or "")
    return {
        "proxy_type": proxy.scheme
        if proxy.scheme.startswith("socks") and not is_direct
        else "http",
        "http_proxy_host": proxy.hostname,
        "http_proxy_port": proxy.port or 80,
        "http_proxy_auth": login,
        # An empty list would make it read the variables again, by other rules.
        "http_no_proxy": ["*" if is_direct else "invalid"],
    }
