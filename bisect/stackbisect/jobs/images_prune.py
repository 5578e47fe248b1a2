"""Finds stackbisect's images and leftovers, and removes them."""

from collections.abc import Collection, Sequence

from stackbisect.cache import locked
from stackbisect.progress import Progress
from stackbisect.runtimes.docker import copies, inventory, ownership
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.inventory import Image
from stackbisect.runtimes.docker.names import is_content_tag


def find_images(daemon: Daemon, requests: Collection[str] | None) -> list[Image]:
    """All, or those with these request tags and the revisions on top of them. Newest first."""
    images = sorted(inventory.own_images(daemon), key=lambda image: image.created, reverse=True)
    if requests is None:
        return images
    named = {name for it in images if not set(it.names).isdisjoint(requests) for name in it.names}
    return [it for it in images if it.environment in named or named.intersection(it.names)]


def prune(
    daemon: Daemon,
    images: Sequence[Image],
    progress: Progress,
    dry_run: bool,
    with_volumes: bool = False,
) -> None:
    """Removes `images`, the containers of killed runs, and the layers of failed builds.

    Volumes hold the copies and the compiler cache of a remote daemon.
    """
    verb = "would remove" if dry_run else "removed"
    with locked(inventory.build_lock()):  # A build under way looks like one that failed.
        containers = ownership.orphans(daemon)
        for name in containers:
            if not dry_run:
                ownership.remove_container(daemon, name)
            progress.say(f"{verb} the container {name}")
        unfinished = [image.id[:19] for image in inventory.unfinished_images(daemon)]
        # Request tags first: the last name to go takes the layers, or stays if they are in use.
        names = [name for image in images for name in sorted(image.names, key=is_content_tag)]
        for name in [*unfinished, *names]:
            why_kept = None if dry_run else inventory.remove_image(daemon, name)
            what = f"the unfinished image {name}" if name in unfinished else name
            progress.say(f"kept {what}: {why_kept}" if why_kept else f"{verb} {what}")
        volumes = copies.own_volumes(daemon) if with_volumes else []
        if volumes and not dry_run:
            copies.remove_volumes(daemon)
            volumes = [it for it in volumes if it not in copies.own_volumes(daemon)]
        for name in volumes:
            progress.say(f"{verb} the volume {name}")
    if not (containers or unfinished or names or volumes):
        progress.say("nothing to remove")
