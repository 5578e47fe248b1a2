"""Gets images into and out of the daemon: builds, pulls, pushes and loads, each with a deadline and
a log, and on top of those the sharing of images through a registry or the store.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker

from stackbisect.model.errors import InfraError, StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.runtimes.docker.daemon import (
    FAILURES,
    TRANSFER_SECONDS,
    Daemon,
    DeadlineError,
    explain,
    follow,
    retrying,
)
from stackbisect.runtimes.docker.inspection import digests_of
from stackbisect.runtimes.docker.inventory import build_lock, remove_image
from stackbisect.runtimes.docker.labels import (
    BASE_DIGEST_LABEL,
    CONTENT_LABEL,
    content_name,
    in_repository,
    is_content_tag,
    is_own_name,
    tag_of,
)
from stackbisect.runtimes.packages.indexes import indexes_of_nightlies
from stackbisect.storage.cache.files import locked, work_directory
from stackbisect.storage.stores.images import StoredImage, find_image, put_saved_image
from stackbisect.storage.stores.store import DamagedEntryError, Store
from stackbisect.storage.stores.table import current_store, is_registry
from stackbisect.system import network
from stackbisect.system.process import Output
from stackbisect.system.redaction import redact

Operation = Callable[[docker.APIClient], Iterable[dict[str, Any]]]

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
    seconds: float = TRANSFER_SECONDS,
) -> None:
    """Builds the directory `context` as the image `name`. `report` is given the percentage done."""

    def operation(api: docker.APIClient) -> Iterable[dict[str, Any]]:
        return api.build(
            str(context),
            tag=name,
            buildargs=build_arguments(_pins_in(context)),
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
    if problem := _run_operation(daemon, operation, Output(line, log, on_line), seconds):
        remedy = f"See {log}. If a download failed: {network.REMEDY}"
        raise InfraError(f"Building the image {name} failed:\n{problem}", remedy)


def _pins_in(context: Path) -> list[str]:
    lists = (context / name for name in ("torch.txt", "pip.txt"))
    return [pin for file in lists if file.is_file() for pin in file.read_text().splitlines()]


def build_arguments(pins: Sequence[str] = ()) -> dict[str, str]:
    """Returns the build arguments that carry the proxies, the mirrors' URLs, and those of the
    indexes of any nightlies among the `pins`.

    Docker keeps only its proxy arguments out of an image's history and its layer cache. The URLs
    may hold credentials, so they travel in FTP_PROXY, which nothing else here needs.
    `dockerfiles/setup/network.sh` takes them out again.
    """
    mirrors = (network.conda_channel(), network.package_index(), network.torch_index() or "none")
    extra = indexes.urls[:-1] if (indexes := indexes_of_nightlies(pins)) else ()
    urls = [url.replace(" ", "%20") for url in (*mirrors, *extra)]
    return {**network.proxy_variables(), "FTP_PROXY": " ".join(["mirrors", *urls])}


def pull(daemon: Daemon, name: str, log: Path) -> None:
    network.require_online(f"the image {name}")
    _transfer(daemon, "pull", name, log, lambda api: api.pull(name, stream=True, decode=True))


def push(daemon: Daemon, name: str, log: Path) -> None:
    if network.is_offline():
        raise UsageError(f"{name} cannot be pushed with --offline.", "Leave out --offline.")
    _transfer(daemon, "push", name, log, lambda api: api.push(name, stream=True, decode=True))


def load(daemon: Daemon, archive: Path, log: Path) -> str:
    """Loads an image archive, and returns the ID of its image, which has no name."""

    def operation(api: docker.APIClient) -> Iterable[dict[str, Any]]:
        with archive.open("rb") as file:
            yield from api.load_image(file) or ()  # type: ignore[no-untyped-call]

    output = Output(f"docker load --input={archive}", log, None)
    problem = _run_operation(daemon, operation, output, TRANSFER_SECONDS)
    if not problem and (loaded := re.search(r"sha256:[0-9a-f]{64}", output.text)):
        return loaded[0]
    raise InfraError(f"Docker could not load an image: {problem}", f"See {log}.")


def why_not_pullable(daemon: Daemon, name: str) -> str | None:
    """Returns why an image cannot be pulled, or None. Downloads nothing.

    The daemon asks the registry, with its own proxy and certificates.
    """
    try:
        with daemon.private_connection(_REGISTRY_SECONDS) as api:
            api.inspect_distribution(name)  # type: ignore[no-untyped-call]
    except docker.errors.DockerException as error:
        return " ".join(explain(error).split())
    except FAILURES:
        return "its registry does not answer"
    return None


def _transfer(daemon: Daemon, verb: str, name: str, log: Path, operation: Operation) -> None:
    output = Output(f"docker {verb} {name}", log, None)
    if problem := _run_operation(daemon, operation, output, TRANSFER_SECONDS):
        raise InfraError(f"Docker could not {verb} {name}: {problem}", _REGISTRY_REMEDY)


def _run_operation(
    daemon: Daemon, operation: Operation, output: Output, seconds: float
) -> str | None:
    """Runs an operation with retries, and returns what went wrong, or None.

    A retry finds the finished layers in place.
    """
    deadline = time.monotonic() + seconds
    try:
        with output:
            error = retrying()(_attempt, daemon, operation, output, deadline)
    except DeadlineError:
        return f"no result after {seconds:.0f} s."
    except FAILURES as failure:
        return f"{explain(failure)}."
    if error is None:
        return None
    last_step = _STEP.split(output.text)[-1] if _STEP.search(output.text) else error
    return redact("\n".join(last_step.strip().splitlines()[-12:]))


def _attempt(daemon: Daemon, operation: Operation, output: Output, deadline: float) -> str | None:
    with daemon.private_connection() as api:
        for message in follow(lambda: operation(api), deadline):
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


def push_to_repository(daemon: Daemon, name: str, repository: str, log: Path) -> str:
    """Pushes an image to `repository` under its own tag, and returns its name there."""
    remote = in_repository(name, repository)
    daemon.tag(name, remote)
    try:
        push(daemon, remote, log)
    finally:
        remove_image(daemon, remote)
    return remote


def pull_from_repository(daemon: Daemon, name: str, repository: str, log: Path) -> str:
    """Pulls the image of that tag from `repository`, and returns its content tag."""
    remote = in_repository(name, repository)
    pull(daemon, remote, log)
    try:
        content = content_name(daemon.require_image(remote))
        if content is None:
            raise UsageError(
                f"{remote} was not made by stackbisect.",
                "Replace it with `stackbisect images push`.",
            )
        for local in (content, name):
            daemon.tag(remote, local)
    finally:
        remove_image(daemon, remote)
    return content


@dataclass(frozen=True)
class StoreImages:
    """Shares images through the store. A failure is a warning, since it only costs a build.

    If the store is a registry, images go through the daemon, which moves only layers that differ.
    """

    daemon: Daemon
    store: Store
    progress: Progress
    log: Path

    def download(self, name: str, base: str | None) -> bool:
        """Loads the store's image as `name`, and returns whether the store had a usable one.

        One that was built on another `base` than the daemon has is not usable.
        """
        try:
            with locked(build_lock()):
                stored = find_image(self.store, tag_of(name))
                if not stored or not self._starts_from(stored, base):
                    return False
                if not _is_same(stored, self.daemon.image(name)):
                    with self.progress.activity(f"taking {name} from the store"):
                        self._load(stored, name)
        except StackbisectError as error:
            self.progress.say(f"warning: the store's image is not used: {error.cause}")
            return False
        return True

    def upload(self, tagged: Sequence[str]) -> None:
        """Puts an image in the store, under each of its names in `tagged`."""
        try:
            with self.progress.activity(f"putting {tagged[0]} in the store"):
                if is_registry(self.store.location):
                    for name in tagged:
                        push_to_repository(self.daemon, name, self.store.location, self.log)
                else:
                    save_image(self.daemon, tagged, self.store)
        except InfraError as error:
            self.progress.say(self.store.note_refusal(tagged[0], error))

    def _starts_from(self, stored: StoredImage, base: str | None) -> bool:
        here = self.daemon.image(base) if base else None
        digests = [digest.rpartition("@")[2] for digest in digests_of(here)] if here else None
        return digests is None or stored.labels.get(BASE_DIGEST_LABEL) in digests

    def _load(self, stored: StoredImage, name: str) -> None:
        content = content_name_of(stored, name)
        if is_registry(self.store.location):
            pull_from_repository(self.daemon, name, self.store.location, self.log)
            return
        with work_directory() as work:
            stored.write_archive(work / "image.tar")
            loaded = load(self.daemon, work / "image.tar", self.log)
        for local in (content, name):
            self.daemon.tag(loaded, local)


def pinned_in_store(daemon: Daemon, name: str, store: Store) -> str:
    """Returns the name by digest that the daemon's image has in the store, which is a registry.

    Raises InfraError unless the store has that very image, since builds are made in it.
    """
    text = store.backend.read_manifest(tag_of(name))
    digest = f"sha256:{hashlib.sha256(text or b'').hexdigest()}"
    stored = find_image(store, digest) if text else None
    if not (stored and _is_same(stored, daemon.image(name))):
        raise InfraError(
            f"{store.location} does not have the image {name} as it was built here.",
            "Check that `docker push` to that repository works.",
        )
    return f"{store.location}@{digest}"


def is_stored(name: str) -> bool:
    try:
        return bool((store := current_store()) and store.manifest(tag_of(name)))
    except InfraError:
        return False


def content_name_of(stored: StoredImage, name: str) -> str:
    """Returns the content tag of the stored image that was found under `name`."""
    content = stored.labels.get(CONTENT_LABEL, "")
    if not is_own_name(content) or (is_content_tag(name) and content != name):
        raise DamagedEntryError(stored.store, f"{tag_of(name)} holds another image")
    return content


def save_image(daemon: Daemon, tagged: Sequence[str], store: Store) -> None:
    with daemon.download(f"save {tagged[0]}", lambda api: api.get_image(tagged[0])) as saved:
        put_saved_image(store, saved, [*map(tag_of, tagged)])


def _is_same(stored: StoredImage, inspected: dict[str, Any] | None) -> bool:
    if not inspected:
        return False
    labels = inspected["Config"].get("Labels") or {}
    return (stored.layers, stored.labels) == (tuple(inspected["RootFS"]["Layers"]), labels)
