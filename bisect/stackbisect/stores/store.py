"""A store: nothing comes out of it unchecked, and a name appears only once its blobs are whole."""

import hashlib
import io
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Protocol

from pydantic import ValidationError

from stackbisect.errors import InfraError
from stackbisect.process import raise_if_cancelled
from stackbisect.stores.manifest import Blob, Manifest


class DamagedEntryError(InfraError):
    def __init__(self, store: "Store", why: str) -> None:
        super().__init__(
            f"An entry of the store {store.location} is damaged: {why}.",
            "The next machine that makes it replaces it.",
        )


class Backend(Protocol):
    """Each method raises InfraError if the place cannot be reached, read or written."""

    @property
    def location(self) -> str: ...

    def names(self, prefix: str) -> list[str]: ...

    def read_manifest(self, name: str) -> bytes | None: ...

    def write_manifest(self, name: str, manifest: Manifest) -> None:
        """Readers get the old one or the new one, whole."""

    def read_blob(self, blob: Blob) -> Iterable[bytes]:
        """Nothing, if it is not there."""

    def write_blob(self, blob: Blob, file: Path) -> None: ...


class Store:
    """`refused` holds the reasons why things could not be put in, which a run only warns of."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.location = backend.location
        self.refused: list[str] = []

    def manifest(self, name: str) -> Manifest | None:
        if (text := self.backend.read_manifest(name)) is None:
            return None
        try:
            return Manifest.model_validate_json(text)
        except ValidationError as error:
            raise DamagedEntryError(self, f"{name} has no readable manifest") from error

    def copy(self, blob: Blob, destination: IO[bytes]) -> None:
        digest, size = hashlib.sha256(), 0
        for chunk in self.backend.read_blob(blob):
            raise_if_cancelled()
            if (size := size + len(chunk)) > blob.size:
                break
            digest.update(chunk)
            destination.write(chunk)
        if size != blob.size or digest.hexdigest() != blob.sha256:
            state = "does not match its checksum" if size else "is missing"
            raise DamagedEntryError(self, f"the blob {blob.sha256[:12]} {state}")

    def read(self, blob: Blob) -> bytes:
        self.copy(blob, content := io.BytesIO())
        return content.getvalue()

    def put(
        self, name: str, config: tuple[bytes, str], layers: Sequence[tuple[Path, str]]
    ) -> Manifest:
        """`config` and each layer come with their media types."""
        with tempfile.NamedTemporaryFile() as config_file:
            config_file.write(config[0])
            config_file.flush()
            files = [(Path(config_file.name), config[1]), *layers]
            blobs = [Blob.of(file, media_type) for file, media_type in files]
            for blob, (file, _) in zip(blobs, files, strict=True):
                raise_if_cancelled()
                self.backend.write_blob(blob, file)
        manifest = Manifest(config=blobs[0], layers=tuple(blobs[1:]))
        self.backend.write_manifest(name, manifest)
        return manifest

    def note_refusal(self, what: str, error: InfraError) -> str:
        """The warning to give."""
        self.refused.append(f"{what} was not put in the store: {error.cause}")
        return f"warning: {self.refused[-1]}"
