"""What a name in a store stands for: an OCI manifest, which lists blobs by their checksums."""

import hashlib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


class Blob(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True, populate_by_name=True)

    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = Field(ge=0)

    @property
    def sha256(self) -> str:
        return self.digest.removeprefix("sha256:")

    @classmethod
    def of(cls, file: Path, media_type: str) -> Self:
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        return cls(mediaType=media_type, digest=f"sha256:{digest}", size=file.stat().st_size)


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True)

    schema_version: int = Field(default=2, alias="schemaVersion")
    media_type: str = Field(default=OCI_MANIFEST, alias="mediaType")
    config: Blob
    layers: tuple[Blob, ...] = Field(min_length=1)

    def as_bytes(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()
