"""Resolved packages in the store: machines share builds only if they choose the same ones."""

from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from stackbisect.errors import InfraError
from stackbisect.stores.store import Store

_LOCK_TYPE = "application/vnd.stackbisect.lock.v1+json"
_EMPTY = (b"{}", "application/vnd.oci.empty.v1+json")


def read_lock(store: Store, key: str) -> bytes:
    """Nothing, if there is none or it cannot be had."""
    with suppress(InfraError):
        if manifest := store.manifest(f"lock-{key}"):
            return store.read(manifest.layers[0])
    return b""


def write_lock(store: Store, key: str, text: bytes) -> None:
    with NamedTemporaryFile() as file:
        file.write(text)
        file.flush()
        try:
            store.put(f"lock-{key}", _EMPTY, [(Path(file.name), _LOCK_TYPE)])
        except InfraError as error:
            store.note_refusal("a lock", error)
