"""Builds in the store, under a name that holds no path of the machine that compiled them."""

import json
import platform
import tarfile
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from stackbisect.archives import BadArchiveError, unpack
from stackbisect.builds.compiler import Compiler
from stackbisect.builds.cpu import Flags
from stackbisect.builds.entries import OUTPUT, Made, read_made, write_made
from stackbisect.builds.relocation import Move, NotRelocatableError, relocate
from stackbisect.cache import cache_directory, content_key, work_directory
from stackbisect.runtimes.base import Task
from stackbisect.stores.store import DamagedEntryError, Store

_LABEL_TYPE = "application/vnd.stackbisect.build.v1+json"
_ARCHIVE_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
_CACHE = "cache"


class UnfitBuildError(Exception):
    """The store's build is whole, but must not be used here."""


@dataclass(frozen=True)
class _Label:
    """`places` are the compiling machine's directories, by their roles. `whole_cpu` has all the
    flags of its CPU, if the compiler was told to use whatever it found there.

    `sent` gives each label a checksum of its own: a registry never replaces a damaged blob.
    """

    name: str
    made: Made
    places: Mapping[str, str]
    whole_cpu: Flags = ()
    sent: float = field(default_factory=time.time)


_LABEL = TypeAdapter(_Label)


@dataclass(frozen=True)
class Shipment:
    """One revision's build. `source` stands for its commit and its patches. `below` has the
    directories of the builds that it may be compiled against, by their `key`."""

    compiler: Compiler
    source: object
    below: Mapping[str, Path]

    @property
    def key(self) -> str:
        """The same on every machine, whatever its CPU and wherever its cache is."""
        contents = self.compiler.environment.contents
        recipe = self.compiler.recipe
        by_role = Move({path: f"<{role}>" for role, path in self._places().items()}, ())
        settings = {name: by_role.of(value) for name, value in recipe.settings.items()}
        libc = platform.libc_ver() if contents.lock.runtime == "host" else None
        identity = json.dumps(replace(recipe, settings=settings).identity, sort_keys=True)
        return content_key(self.source, contents.key, identity, libc)

    def offered(self, store: Store) -> list[Flags]:
        """The CPU flags of each build that the store has."""
        return [tuple(name.split(".")[1:]) for name in store.backend.names(self._name(()))]

    def send(self, store: Store, flags: Flags, entry: Path) -> None:
        made = read_made(entry)
        native = any("=native" in command for command in made.commands)
        places = self._places() | {OUTPUT: str(entry / OUTPUT)}
        label = _Label(self._name(flags), made, places, self._whole_cpu() if native else ())
        with work_directory() as work:
            with tarfile.open(work / "build.tar.gz", "w:gz", compresslevel=3) as tar:
                tar.add(entry / OUTPUT, ".")
            layers = [(work / "build.tar.gz", _ARCHIVE_TYPE)]
            store.put(label.name, (_LABEL.dump_json(label), _LABEL_TYPE), layers)

    def receive(self, store: Store, flags: Flags, entry: Path) -> None:
        """Fill `entry`, which is empty."""
        name = self._name(flags)
        if not (manifest := store.manifest(name)):
            raise UnfitBuildError("it was removed")
        try:
            label = _LABEL.validate_json(store.read(manifest.config))
            if label.name != name:
                raise DamagedEntryError(store, f"{name} holds another build")
            if label.whole_cpu and (lacking := set(label.whole_cpu) - set(self._whole_cpu())):
                raise UnfitBuildError(f"it is native to a CPU with {', '.join(sorted(lacking))}")
            with tempfile.TemporaryFile(dir=entry) as archive:
                store.copy(manifest.layers[0], archive)
                archive.seek(0)
                unpack(archive, entry / OUTPUT)
        except ValidationError as error:
            raise DamagedEntryError(store, f"{name} holds no build") from error
        except BadArchiveError as error:
            raise DamagedEntryError(store, f"{name} has an archive, but {error}") from error
        self._settle(label, entry)

    def _settle(self, label: _Label, entry: Path) -> None:
        here = self._places() | {OUTPUT: str(entry / OUTPUT)}
        there = {role: path for role, path in label.places.items() if role in here}
        outputs = [path for role, path in there.items() if role != _CACHE]
        move = Move({path: here[role] for role, path in there.items()}, outputs)
        on_path = self.compiler.environment.contents.variables.get("LD_LIBRARY_PATH", "")
        try:
            needed = relocate(entry / OUTPUT, move, [it for it in on_path.split(":") if it])
        except NotRelocatableError as error:
            raise UnfitBuildError(str(error)) from error
        made = label.made  # It has libraries if it was moved before, to the machine that sent it.
        libraries = tuple(dict.fromkeys([*map(move.of, made.libraries), *needed]))
        write_made(entry, Made(made.fixups, tuple(map(move.of, made.commands)), libraries))

    def _name(self, flags: Flags) -> str:
        return ".".join([f"compiled-{self.key}", *flags])

    def _places(self) -> dict[str, str]:
        places = {_CACHE: cache_directory("builds").parent, **self.below}
        return {role: str(path) for role, path in places.items()}

    def _whole_cpu(self) -> Flags:
        """Asked in the environment, which may be on a remote daemon's machine."""
        argv = ["grep", "-m1", "-E", "^(flags|Features)", "/proc/cpuinfo"]
        with work_directory() as work:
            printed = self.compiler.environment.run(Task(argv, work, 60)).output
        return tuple(sorted(printed.partition(":")[2].split())) or ("unknown flags",)
