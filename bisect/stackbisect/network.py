"""Downloads, and the user's proxy, index and certificate settings."""

import configparser
import hashlib
import os
from pathlib import Path

import requests
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from stackbisect.errors import InfraError
from stackbisect.redaction import redact

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_CONNECT_SECONDS, _READ_SECONDS = 5, 120
REMEDY = (
    "Check the network. Behind a proxy or a mirror, set HTTPS_PROXY, PIP_INDEX_URL, "
    "STACKBISECT_CONDA_CHANNEL and SSL_CERT_FILE as needed."
)
OFFLINE_VARIABLE = "STACKBISECT_OFFLINE"


class OfflineError(InfraError):
    def __init__(self, what: str) -> None:
        super().__init__(
            redact(f"The cache lacks {what}, and --offline fetches nothing."),
            "On a machine with a network and this cache, run `stackbisect cache fetch` with this "
            "run's revisions and its flags for the project, the cells and the runtime.",
        )


class _DamagedDownloadError(requests.RequestException):
    pass


def is_offline() -> bool:
    return os.environ.get(OFFLINE_VARIABLE, "").lower() not in ("", "0", "false", "no")


def require_online(what: str) -> None:
    """Comes before every use of the network. `what` completes "The cache lacks ..."."""
    if is_offline():
        raise OfflineError(what)


def proxy_variables() -> dict[str, str]:
    names = [*_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES)]
    return {name: os.environ[name] for name in names if name in os.environ}


def ca_bundle() -> Path | None:
    named = [*map(os.environ.get, _CA_VARIABLES), _pip_setting("cert")]
    return next((Path(path) for path in named if path and Path(path).is_file()), None)


def package_index() -> str:
    """The URL of the PyPI index or its mirror. It may hold credentials."""
    named = [*map(os.environ.get, _INDEX_VARIABLES), _pip_setting("index-url")]
    return next(filter(None, named), "https://pypi.org/simple").rstrip("/")


def conda_channel() -> str:
    """The URL of conda-forge or its mirror. It may hold credentials."""
    named = os.environ.get("STACKBISECT_CONDA_CHANNEL")
    return (named or "https://conda.anaconda.org/conda-forge").rstrip("/")


def fetch(url: str, *, accept: str = "*/*", sha256: str | None = None) -> requests.Response:
    """Download into memory, again if the connection breaks or the hash differs."""
    require_online(url)
    try:
        return _get(url, accept, sha256)
    except requests.RequestException as error:
        raise InfraError(redact(f"{url} could not be fetched: {_why(error)}."), REMEDY) from error


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code >= 500 or error.response.status_code in (408, 429)
    lasting = (requests.exceptions.SSLError, requests.ConnectTimeout, ValueError)
    return isinstance(error, requests.RequestException) and not isinstance(error, lasting)


again_if_transient = retry(
    retry=retry_if_exception(_is_transient),
    stop=stop_after_attempt(3),
    wait=wait_exponential(multiplier=0.5),
    reraise=True,
)


@again_if_transient
def _get(url: str, accept: str, sha256: str | None) -> requests.Response:
    bundle = ca_bundle()
    response = requests.get(
        url,
        headers={"Accept": accept},
        timeout=(_CONNECT_SECONDS, _READ_SECONDS),
        verify=str(bundle) if bundle else True,
    )
    response.raise_for_status()
    if sha256 and hashlib.sha256(response.content).hexdigest() != sha256:
        raise _DamagedDownloadError("its SHA-256 hash is not the published one")
    return response


def _why(error: requests.RequestException) -> str:
    if isinstance(error, requests.exceptions.SSLError):
        return "its certificate is not trusted"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the host does not answer"
    return str(error)


def _pip_setting(name: str) -> str | None:
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = ["/etc/pip.conf", Path.home() / ".pip/pip.conf", user / "pip/pip.conf"]
    settings = configparser.RawConfigParser()
    try:
        settings.read([*map(str, files), os.environ.get("PIP_CONFIG_FILE", "")])
    except configparser.Error:
        return None
    return settings.get("global", name, fallback=None)
