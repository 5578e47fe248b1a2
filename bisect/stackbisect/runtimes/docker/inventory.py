"""Lists and removes the images that stackbisect made, and never any other."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError

from stackbisect.cache import cache_directory
from stackbisect.runtimes.docker import names
from stackbisect.runtimes.docker.daemon import Daemon, explain


@dataclass(frozen=True)
class Image:
    """`names` are stackbisect's only. `size` counts layers that other images share.

    `environment` names the image under a revision's.
    """

    id: str
    names: tuple[str, ...]
    description: str
    environment: str | None
    size: int
    created: datetime


def build_lock() -> Path:
    """Held for a build. Two at once would each make the layers that they should share."""
    return cache_directory("images") / "build"


def own_images(daemon: Daemon) -> list[Image]:
    """A user's image inherits the labels of the one it starts from, so the name decides too."""
    images = map(_image, _listed(daemon, {"label": names.CONTENT_LABEL}))
    return [image for image in images if image.names]


def unfinished_images(daemon: Daemon) -> list[Image]:
    """What builds that failed or were interrupted have left."""
    filters = {"label": f"{names.UNFINISHED_LABEL}=true", "dangling": True}
    return [*map(_image, _listed(daemon, filters))]


def remove_image(daemon: Daemon, name: str) -> str | None:
    """Remove a name, and with the last name the layers. Says why if the daemon keeps it."""

    def remove(api: docker.APIClient) -> str | None:
        try:
            api.remove_image(name)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
            return explain(error) if error.status_code == 409 else None
        return None

    return daemon.call(f"remove {name}", remove)


def _listed(daemon: Daemon, filters: dict[str, Any]) -> list[dict[str, Any]]:
    return daemon.call("list images", lambda api: list(api.images(filters=filters)))


def _image(listed: dict[str, Any]) -> Image:
    labels = listed.get("Labels") or {}
    return Image(
        listed["Id"],
        tuple(sorted(filter(names.is_own_name, listed.get("RepoTags") or ()))),
        labels.get(names.DESCRIPTION_LABEL, ""),
        labels.get(names.ENVIRONMENT_LABEL),
        listed["Size"],
        datetime.fromtimestamp(listed["Created"], UTC),
    )
