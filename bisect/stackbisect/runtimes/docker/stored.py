"""Carries a cell's image between the daemon and the store. A failure there only costs a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stackbisect.cache import locked, work_directory
from stackbisect.errors import InfraError, StackbisectError
from stackbisect.progress import Progress
from stackbisect.runtimes.docker import names, registry, transfers
from stackbisect.runtimes.docker.bases import digests_of
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.inventory import build_lock
from stackbisect.stores.choice import current_store, is_registry
from stackbisect.stores.images import StoredImage, find_image, put_saved_image
from stackbisect.stores.store import DamagedEntryError, Store


@dataclass(frozen=True)
class ImageExchange:
    """A registry's images go through the daemon, which moves only the layers that differ."""

    daemon: Daemon
    store: Store
    progress: Progress
    log: Path

    def take(self, name: str, base: str | None) -> bool:
        """Make `name` the store's image, unless that was built on another `base` than the one
        that is here. Returns whether the store may be left as it is."""
        try:
            with locked(build_lock()):
                stored = find_image(self.store, names.tag_of(name))
                if not stored or not self._starts_from(stored, base):
                    return False
                if not _is_same(stored, self.daemon.image(name)):
                    with self.progress.activity(f"taking {name} from the store"):
                        self._load(stored, name)
        except StackbisectError as error:
            self.progress.say(f"warning: the store's image is not used: {error.cause}")
            return False
        return True

    def give(self, tagged: Sequence[str]) -> None:
        """`tagged` are names of one image."""
        try:
            with self.progress.activity(f"putting {tagged[0]} in the store"):
                if is_registry(self.store.location):
                    for name in tagged:
                        registry.push(self.daemon, name, self.store.location, self.log)
                else:
                    save_image(self.daemon, tagged, self.store)
        except InfraError as error:
            self.progress.say(self.store.note_refusal(tagged[0], error))

    def _starts_from(self, stored: StoredImage, base: str | None) -> bool:
        here = self.daemon.image(base) if base else None
        digests = [digest.rpartition("@")[2] for digest in digests_of(here)] if here else None
        return digests is None or stored.labels.get(names.BASE_DIGEST_LABEL) in digests

    def _load(self, stored: StoredImage, name: str) -> None:
        content = content_name_of(stored, name)
        if is_registry(self.store.location):
            registry.pull(self.daemon, name, self.store.location, self.log)
            return
        with work_directory() as work:
            stored.write_archive(work / "image.tar")
            loaded = transfers.load(self.daemon, work / "image.tar", self.log)
        for local in (content, name):
            self.daemon.tag(loaded, local)


def is_stored(name: str) -> bool:
    try:
        return bool((store := current_store()) and store.manifest(names.tag_of(name)))
    except InfraError:
        return False


def content_name_of(stored: StoredImage, name: str) -> str:
    """The content tag of the image that was found under `name`."""
    content = stored.labels.get(names.CONTENT_LABEL, "")
    if not names.is_own_name(content) or (names.is_content_tag(name) and content != name):
        raise DamagedEntryError(stored.store, f"{names.tag_of(name)} holds another image")
    return content


def save_image(daemon: Daemon, tagged: Sequence[str], store: Store) -> None:
    with daemon.download(f"save {tagged[0]}", lambda api: api.get_image(tagged[0])) as saved:
        put_saved_image(store, saved, [*map(names.tag_of, tagged)])


def _is_same(stored: StoredImage, inspected: dict[str, Any] | None) -> bool:
    if not inspected:
        return False
    labels = inspected["Config"].get("Labels") or {}
    return (stored.layers, stored.labels) == (tuple(inspected["RootFS"]["Layers"]), labels)
