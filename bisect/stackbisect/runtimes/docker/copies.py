"""Sends a task's files to a daemon that cannot see them, and fetches what the task wrote."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import APIError, NotFound

from stackbisect.archives import BadArchiveError, unpack
from stackbisect.cache import cache_directory, locked, remove_tree, work_directory
from stackbisect.errors import InfraError
from stackbisect.runtimes.docker import ownership
from stackbisect.runtimes.docker.daemon import REMEDY, TRANSFER_SECONDS, Daemon
from stackbisect.runtimes.docker.names import OWNER_LABEL, VOLUME_LABEL
from stackbisect.runtimes.docker.parcels import Volume, files_under
from stackbisect.runtimes.docker.settings import CA_FILE, Settings

_WHOLE = ".stackbisect-whole"


@dataclass(frozen=True)
class Copies:
    """Of a container that was created with `settings`, and so keeps its volumes in being."""

    daemon: Daemon
    container: str
    settings: Settings

    def send(self) -> None:
        for volume in self.settings.volumes:
            with locked(cache_directory("images") / volume.origin):
                if not self._is_whole(volume):
                    self._fill(volume)
        files = {CA_FILE: self.settings.ca_bundle} if self.settings.ca_bundle else {}
        for top in (mount.path for mount in self.settings.copied):
            files |= {str(path): path for path in files_under(top)} | {str(top): top.resolve()}
        self._put(self.container, "/", files)

    def fetch(self) -> None:
        """Afterwards each directory that the task could write is as the task left it."""
        for path in (it.path for it in self.settings.copied if it.writable):
            with work_directory() as work:
                self._get(path, work / "fetched")
                for old in list(path.iterdir()):
                    remove_tree(old)  # Which leaves a file or a link.
                    old.unlink(missing_ok=True)
                for new in (work / "fetched" / path.name).iterdir():
                    shutil.move(new, path)

    def _get(self, path: Path, destination: Path) -> None:
        doing = f"fetch {path} from a container"

        def ask(api: docker.APIClient) -> Iterator[bytes]:
            yield from api.get_archive(self.container, str(path))[0]

        try:
            with self.daemon.download(doing, ask) as archive:
                unpack(archive, destination)
            if (top := destination / path.name).is_symlink() or not top.is_dir():
                raise BadArchiveError("it is no directory any more")
        except BadArchiveError as error:
            raise InfraError(f"Docker could not {doing}: {error}.", REMEDY) from error

    def _is_whole(self, volume: Volume) -> bool:
        def ask(api: docker.APIClient) -> bool:
            with suppress(NotFound):
                list(api.get_archive(self.container, str(volume.mount.path / _WHOLE))[0])
                return True
            return False

        return self.daemon.call("look into a volume", ask)

    def _fill(self, volume: Volume) -> None:
        top = volume.mount.path.resolve()
        sent = [top] if volume.mount.writable else files_under(top)
        with self._writing_to(volume) as helper, tempfile.NamedTemporaryFile() as mark:
            self._put(helper, "/", {str("/volume" / it.relative_to(top)): it for it in sent})
            self._put(helper, "/volume", {_WHOLE: Path(mark.name)})
        remove_volumes(self.daemon, f"{VOLUME_LABEL}={volume.origin}")  # Its earlier contents.

    @contextmanager
    def _writing_to(self, volume: Volume) -> Iterator[str]:
        """A container that is never started."""
        name, api = f"{self.container}-volume", self.daemon.api
        config = api.create_host_config(mounts=[docker.types.Mount("/volume", volume.name)])
        labels = {OWNER_LABEL: ownership.this_process()}
        try:
            api.create_container(
                self.settings.image, ["true"], name=name, labels=labels, host_config=config
            )
            yield name
        finally:
            ownership.remove_container(self.daemon, name)

    def _put(self, container: str, directory: str, files: dict[str, Path]) -> None:
        uid, gid = map(int, self.settings.user.split(":"))

        def owned(member: tarfile.TarInfo) -> tarfile.TarInfo:
            member.uid, member.gid, member.uname, member.gname = uid, gid, "", ""
            member.mode |= 0o500 if member.isdir() else 0o400
            return member

        with tempfile.TemporaryFile(dir=cache_directory("work")) as archive:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name, path in files.items():
                    with suppress(FileNotFoundError, PermissionError):  # As in a mount.
                        tar.add(path, name, recursive=False, filter=owned)

            def put(_: docker.APIClient) -> None:
                archive.seek(0)
                with self.daemon.private_connection(TRANSFER_SECONDS) as api:
                    api.put_archive(container, directory, archive)

            self.daemon.call("copy files to a container", put)


def own_volumes(daemon: Daemon, label: str = VOLUME_LABEL) -> list[str]:
    listed = daemon.call("list volumes", lambda api: api.volumes(filters={"label": label}))
    return [volume["Name"] for volume in listed["Volumes"] or ()]


def remove_volumes(daemon: Daemon, label: str = VOLUME_LABEL) -> None:
    """The daemon keeps those that a container has."""
    for name in own_volumes(daemon, label):
        with suppress(APIError):
            daemon.api.remove_volume(name)
