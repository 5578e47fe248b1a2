"""A series of images in a registry: its tags pinned to digests, and the pulls of those tried.

Such images are large. Each is pulled by its digest, which moves none of the user's tags, and only
those that the daemon did not have before are ever removed.
"""

import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from docker.auth import resolve_repository_name

from stackbisect.model.errors import InfraError, UsageError, suggest
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.runtimes.docker import transfers
from stackbisect.runtimes.docker.inventory import own_images, remove_image
from stackbisect.runtimes.docker.labels import BASE_DIGEST_LABEL, checked_reference
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.docker.tags import tags_between
from stackbisect.storage.stores.registry import RegistryBackend
from stackbisect.system import network
from stackbisect.system.parallel import in_parallel

_REQUESTS_AT_ONCE = 8
_FURTHEST = 512  # Tags from the only end. Each costs a request.
_ROOM = 2  # Times an image's size: a pull holds its layers both packed and unpacked.
_FULL = re.compile(r"no space left on device|disk quota exceeded", re.I)
# What a registry says of one image. Any other failure of a pull may strike every image alike.
_UNPULLABLE = re.compile(
    r"manifest unknown|not found|unknown blob|blob unknown|no match(ing manifest| for platform)"
    r"|unsupported (media|manifest)|schema ?1|verification failed|cannot be used on this platform"
    r"|denied|forbidden",
    re.I,
)


def split_ends(old: str | None, new: str | None) -> tuple[str, str | None, str | None]:
    """Returns the one repository of the ends, and their tags. The second may be a bare tag."""
    first = (old or new or "").removeprefix("docker://")
    if old and new and not re.search("[:/]", new):
        new = f"{first.rpartition(':')[0]}:{new}"
    repositories, tags = set(), list[str | None]()
    for end in (it and it.removeprefix("docker://") for it in (old, new)):
        repository, _, tag = (end or "").rpartition(":")
        if end is not None:
            if not repository or "/" in tag or "@" in checked_reference(end):
                raise UsageError(
                    f"{end!r} is not an image with a tag.",
                    "Write each end as REPOSITORY:TAG, such as nvcr.io/nvidia/pytorch:24.01-py3.",
                )
            repositories.add(_in_full(repository))
        tags.append(tag or None)
    if len(repositories) > 1:
        raise UsageError(
            f"The ends are in two repositories, {' and '.join(sorted(repositories))}.",
            "Name two tags of one. `stackbisect compare` takes any two images.",
        )
    return first.rpartition(":")[0], tags[0], tags[1]


def _in_full(repository: str) -> str:
    host, path = resolve_repository_name(repository)
    return f"{host}/{'library/' * (host == 'docker.io' and '/' not in path)}{path}"


def pin_tags(
    repository: str, old: str | None, new: str | None, progress: Progress
) -> dict[str, str]:
    """Returns the digest of each tag from `old` to `new`. An image that has several of those tags
    goes by the first."""
    network.require_online(f"the tags of {repository}")
    registry, ends = RegistryBackend(_in_full(repository)), [*filter(None, [old, new])]
    with progress.activity(f"listing the tags of {repository}"):
        if not (listed := registry.names("")):
            raise UsageError(
                f"The registry has no tags of {repository}.", "Check the name, and `docker login`."
            )
        for end in ends:
            if end not in listed:
                raise UsageError(f"{repository} has no tag {end!r}.", suggest(end, listed[::-1]))
        tags = tags_between(listed, old, new, registry.created)
        tags = tags if old and new else tags[: _FURTHEST + 1] if old else tags[-_FURTHEST - 1 :]
        digests = dict(
            zip(tags, in_parallel(registry.digest, tags, _REQUESTS_AT_ONCE), strict=True)
        )
    for end in ends:
        if not digests[end]:
            raise UsageError(f"{repository}:{end} is listed, but has no image.", "Name another.")
    return _distinct(repository, digests, new, progress)


def _distinct(
    repository: str, digests: Mapping[str, str | None], new: str | None, progress: Progress
) -> dict[str, str]:
    first: dict[str, str] = {}
    for tag, digest in digests.items():
        if digest:
            first.setdefault(digest, tag)
        if new and digest == digests[new]:
            if tag != new and len(first) > 1:
                progress.say(f"{new} is the same image as {tag}, which takes its place")
            break
    if len(first) < 2:
        *others, last = digests
        is_one = others and digests[others[0]] == digests[last]
        raise UsageError(
            f"{repository}:{others[0]} and {last} are the same image."
            if is_one
            else f"{repository} has no other tag like {new or next(iter(digests))} on that side.",
            "Name two tags of different images, the older one first.",
        )
    if left_out := len(digests) - len(first):
        progress.say(f"leaving out {count(left_out, 'tag')} that would add no image to the range")
    return {tag: digest for digest, tag in first.items()}


class Pulls:
    """Pulls the images of a series, given by their `references` in order, and makes room for them.

    `pulled` are those that an earlier attempt pulled. `on_pull` is told of each that is this run's
    to remove, and `on_removal` of each that is gone.
    """

    def __init__(
        self,
        runtime: DockerRuntime,
        references: Sequence[str],
        pulled: Iterable[str],
        on_pull: Callable[[str], None],
        on_removal: Callable[[str], None],
    ) -> None:
        self._daemon, self._references = runtime.daemon, references
        self._is_remote = runtime.is_remote()
        self._ours = {it for it in pulled if it in references}
        self._on_pull, self._on_removal = on_pull, on_removal
        self._largest = 0
        self._turn = threading.Lock()

    def obtain(self, reference: str, log: Path, keep: Collection[str] = ()) -> None:
        """Pulls an image unless it is here. Raises UsageError if the registry cannot give this one.

        To make room it removes earlier pulls, the furthest first, except those to `keep`.
        """
        with self._turn:
            if not self._daemon.image(reference):
                at = self._references.index
                spare = sorted(self._ours - {*keep}, key=lambda it: abs(at(it) - at(reference)))
                while spare and self._is_short_of_room():
                    self._remove(spare.pop())
                self._pull(reference, log, spare)
            self._largest = max(self._largest, self._daemon.require_image(reference)["Size"])

    def remove_all(self, keep: Collection[str] = ()) -> int:
        """Removes the images that this run pulled, and returns how many went."""
        return sum(map(self._remove, sorted(self._ours - {*keep})))

    def _pull(self, reference: str, log: Path, spare: list[str]) -> None:
        before = self._daemon.call("list images", lambda api: api.images(quiet=True, all=True))
        while True:
            try:
                transfers.pull(self._daemon, reference, log)
                break
            except InfraError as error:
                if _FULL.search(error.cause) and spare:
                    self._remove(spare.pop())
                    continue
                problem = error.cause.partition(f"{reference}: ")[2]
                if _FULL.search(problem) or not _UNPULLABLE.search(problem):
                    raise
                raise UsageError(f"Docker cannot pull it: {problem}", error.remedy) from error
        # The user may have the very image under another name, or under none.
        if self._daemon.require_image(reference)["Id"] not in before:
            self._ours.add(reference)
            self._on_pull(reference)

    def _is_short_of_room(self) -> bool:
        """Returns False where the daemon's disk cannot be seen. A pull then has to find out."""
        with suppress(OSError):
            if not self._is_remote:
                return shutil.disk_usage(self._daemon.facts.data_root).free < _ROOM * self._largest
        return False

    def _remove(self, reference: str) -> bool:
        """Removes a pulled image with those that were made from it, unless it has got a tag."""
        self._ours.discard(reference)
        inspected = self._daemon.image(reference)
        if not inspected or {*(inspected.get("RepoTags") or ())} - {reference}:
            return False
        label = f"{BASE_DIGEST_LABEL}={reference.partition('@')[2]}"
        made = self._daemon.call(
            "list images", lambda api: api.images(quiet=True, filters={"label": label})
        )
        for name in (name for it in own_images(self._daemon) if it.id in made for name in it.names):
            remove_image(self._daemon, name)
        self._on_removal(reference)
        return remove_image(self._daemon, reference) is None
