"""Copies what a task needs to a node, and brings back what it wrote there.

    shipment = shipment_of(task, contents)       # Once for a launch.
    staged = stage(machine, shipment, key)       # On each node, in any thread.
    ...                                          # Run `staged.command(command)` there.
    staged.fetch()
    staged.remove()

Files lie at other paths on a node, and at different ones on each: `there` and `here` translate. A
node needs only a shell and its usual utilities, and nothing is written outside our directory.
"""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stackbisect.builds.relocation import PathMap
from stackbisect.executors.remote.cluster import Machine, NodeLostError
from stackbisect.executors.remote.listing import list_files, stamp
from stackbisect.executors.remote.packing import END, LARGEST_TEXT, Packer
from stackbisect.executors.remote.shipment import Shipment, own_files
from stackbisect.executors.remote.store import NodeStore, Parcel
from stackbisect.executors.remote.transfer import answering, framed
from stackbisect.executors.remote.trees import Forest, Tree, link_target
from stackbisect.model.wording import some_of
from stackbisect.storage.cache.files import cache_root, content_key, remove_tree
from stackbisect.system.archives import BadArchiveError, unpack
from stackbisect.system.process import Command

# All of a checkout's files get one time, the node's present. So make sees no reason to build them
# again, and every reason to build again what it made elsewhere from another revision.
_CHECKOUT = """
mkdir -p {parent} && cp -RP trees/{key} {checkout} && unpack "$work/task" || exit
: >"$work/now" && find {checkout} ! -type l -exec touch -r "$work/now" {{}} + || exit
"""
_START = """
remove "$work/task"; mkdir "$work/task" || exit
{files}
for key in {keys}; do [ -d "trees/$key" ] || {{ echo "a copy has vanished" >&2; exit 1; }}; done
touch "$work/task/.staged" "$work/now" || exit
until [ "$work/now" -nt "$work/task/.staged" ]; do touch "$work/now" || exit; done
"""
_TRY_PYTHON = """said=$({python} -IB -c "" 2>&1) || echo "${{said:-status $?}}"\n"""
# Not every tar takes a list of files, so they are gathered in a directory first.
_FETCH = r"""
remove "$work/written"; mkdir "$work/written" && cd "$work/task" || exit
newer=-newer; find .staged -cnewer .staged 2>/dev/null && newer=-cnewer
find {directories} \( -name .git -o -name __pycache__ \) -prune -o \( -type f -o -type l \) \
    $newer .staged -exec sh -c 'tar -cf - "$@" | (cd ../written && tar -xf -)' sh {{}} + || exit
cd ../written && tar -cf - .
"""


@dataclass(frozen=True)
class Staged:
    """A task's files on one node.

    `directory` is the launch's own there, for the caller's files too, except under the names
    `task`, `uses`, `now`, `state`, `whole`, `dropped` and `written`. `paths` has its path for each
    of ours.
    """

    _store: NodeStore
    _shipment: Shipment
    paths: Mapping[str, str]
    _roots: Mapping[str, str]

    @property
    def directory(self) -> str:
        return f"{self._store.top}/{self._store.work}"

    @property
    def python(self) -> str | None:
        """The environment's Python on the node, or None if no environment was copied."""
        return self._shipment.python and self.there(self._shipment.python)

    def there(self, text: str | Path) -> str:
        """Returns a path or any other text, with the paths of copied files as the node has them."""
        return PathMap(self.paths, ()).of(str(text))

    def here(self, text: str) -> str:
        """Returns a text from the node, with the paths of copied files as this machine has them."""
        return self._back.of(text)

    def search_path(self, value: str) -> list[str]:
        """Returns the node's directory for each entry of a PATH or the like that was copied."""
        inner = PathMap({**self._roots, **self.paths}, ())
        copied = [Path(it) for it in self.paths if Path(it) != cache_root()]
        holding = {it.parent for it in copied}
        return [
            inner.of(it)
            for it in value.split(":")
            if any(map(Path(it).is_relative_to, copied))
            or (Path(it) in holding and inner.of(it) != it)
        ]

    def command(self, command: Command) -> Command:
        """Returns the command as the node must run it, with what its copy of the environment needs.

        It changes only the variables that the command has. To those that it inherits, such as PATH,
        the caller adds `search_path`.
        """
        inner = PathMap({**self._roots, **self.paths}, ())
        env = {name: inner.of(it) for name, it in self._shipment.forest.variables.items()}
        env |= {name: self.there(value) for name, value in command.env.items()}
        for name in {"PATH", "PYTHONPATH"} & command.env.keys():
            entries = [
                entry
                for it in command.env[name].split(":")
                for entry in (*self.search_path(it), self.there(it))
            ]
            env[name] = ":".join(dict.fromkeys(entries))
        cwd = command.cwd and Path(self.there(command.cwd))
        return replace(command, argv=[*map(self.there, command.argv)], cwd=cwd, env=env)

    def fetch(self) -> None:
        """Brings back the files that the task has written in its directories, and no others.

        Where several nodes wrote one file, the last to be fetched wins.
        """
        machine, returning = self._store.machine, self._shipment.returning
        if not returning:
            return
        directories = " ".join(f"./{index}" for index in range(len(returning)))
        script = self._store.script(_FETCH.format(directories=directories))
        with tempfile.TemporaryDirectory(dir=returning[-1].parent, prefix=".fetched-") as temporary:
            fetched = Path(temporary, "files")
            try:
                with answering(machine, "fetching the results", script) as archive:
                    unpack(archive, fetched)
            except BadArchiveError as error:
                raise NodeLostError(
                    f"The results from {machine.name} were refused: {error}.",
                    "Check that node.",
                    [machine.name],
                ) from error
            for index, directory in enumerate(returning):
                source = fetched / str(index) / directory.name
                if source.resolve() == fetched.resolve() / str(index) / directory.name:
                    self._merge(source, directory)

    def remove(self) -> None:
        """Deletes the launch's files from the node. If it cannot be reached, they expire."""
        self._store.remove_work()

    @property
    def _back(self) -> PathMap:
        aliases = self._shipment.forest.aliases
        paths = sorted(self.paths.items(), key=lambda it: Path(it[0]) not in aliases)
        return PathMap({new: old for old, new in paths}, ())

    def _merge(self, source: Path, directory: Path) -> None:
        """Moves fetched files into place. None goes through a link, and no link leads outside."""
        top, back = directory.resolve(), self._back
        for name in list_files(str(source), (), ()):
            file, path = source / name, top / name
            if ".git" in Path(name).parts or path.parent.resolve() != path.parent:
                continue
            if file.is_symlink():
                target = link_target(directory / name, back.of(str(file.readlink())))
                if not any(map(target.is_relative_to, self._shipment.returning)):
                    continue
                file.unlink()
                file.symlink_to(target)
            elif file.is_dir():
                with suppress(FileExistsError, NotADirectoryError):
                    path.mkdir()
                continue
            elif file.stat().st_size <= LARGEST_TEXT:
                data = file.read_bytes()
                if b"\0" not in data and (moved := back.applied(data)) != data:
                    file.chmod(file.stat().st_mode | 0o200)
                    file.write_bytes(moved)
            if path.parent.is_dir():
                remove_tree(path)
                path.unlink(missing_ok=True)
                shutil.move(file, path)


def stage(machine: Machine, shipment: Shipment, key: str) -> Staged:
    """Copies to the node what it lacks of the shipment, for the launch with this key.

    Raises NodeLostError if this node cannot take the files.
    """
    store, inodes = NodeStore.open(machine, key, [it.path for it in shipment.named])
    try:
        return _stage(store, shipment, inodes)
    except BaseException:
        store.remove_work()
        raise


def _stage(store: NodeStore, shipment: Shipment, inodes: Mapping[Path, int]) -> Staged:
    name, checkout = store.machine.name, shipment.checkout
    if shipment.python and not store.runs_our_binaries:
        raise NodeLostError(
            f"{name} cannot run what is installed and built here, as it is {store.processor}.",
            "Start the command on a machine of that kind.",
            [name],
        )
    lacking = [it for it in shipment.named if not it.is_served_by(inodes.get(it.path))]
    if missing := [str(it.path) for it in lacking if not it.tree]:
        raise NodeLostError(
            f"{name} does not have {some_of(missing)}, which is too large to be copied there.",
            "Put it on the nodes at the same path.",
            [name],
        )
    parcels, paths, roots = _parcels(store, shipment)
    task, named = f"{store.top}/{store.work}/task", [it.tree for it in lacking if it.tree]
    paths |= {str(it.path): str(it.path) for it in shipment.named}
    paths |= {str(place): f"{task}/named{place}" for it in named for place in it.places}
    roots = {str(it.root): f"{task}/named{it.root}" for it in named} | roots
    for index, directory in enumerate(shipment.returning):
        paths[str(directory)] = f"{task}/{index}/{directory.name}"
    staged, files = Staged(store, shipment, paths, roots), 'unpack "$work/task" || exit'
    if checkout:
        family = content_key("checkout", sorted(it for it in checkout.plain if "/" not in it)[:3])
        key, packer = stamp(checkout.plain), partial(Packer, {}, {})
        parcels.append(Parcel(key, family, checkout.root, checkout.plain, packer, hard_links=True))
        place = shlex.quote(paths[str(checkout.root)])
        files = _CHECKOUT.format(parent=f"{task}/0", key=key, checkout=place)
    store.keep(parcels)
    script = _START.format(files=files, keys=" ".join(it.key for it in parcels))
    if staged.python:  # If it did not start, a revision could be blamed.
        script += _TRY_PYTHON.format(python=shlex.quote(staged.python))
    archive = partial(_launch_archive, shipment, named, paths, roots)
    if said := store.ask("copying the task's files", script, lambda: framed(archive())):
        why = " ".join(said.decode(errors="replace").strip().splitlines()[-2:])
        raise NodeLostError(
            f"The copy of {shipment.python} does not start on {name}: {why}.",
            "The system's libraries are not copied. Use --runtime conda, or install them there.",
            [name],
        )
    return staged


def reopen(
    machine: Machine, key: str, paths: Mapping[str, str], returning: Sequence[Path]
) -> Staged:
    """Returns the files that an earlier run staged with this key and these `paths`. They are
    fetched into the `returning` directories, which are named as that run's were."""
    shipment = Shipment(Forest(), None, returning)
    return Staged(NodeStore.open(machine, key, ())[0], shipment, paths, {})


def _parcels(
    store: NodeStore, shipment: Shipment
) -> tuple[list[Parcel], dict[str, str], dict[str, str]]:
    """Returns the trees that the node must keep, the node's path for each of their places, and that
    for each of their roots."""
    forest = shipment.forest
    needed = {root: forest.needed_by(tree) for root, tree in forest.trees.items()}
    alike = []
    if shipment.python:
        alike = store.alike([*forest.trees.values()], os.path.realpath(shipment.python))
    staying = {root for root, trees in needed.items() if all(it in alike for it in trees)}
    keys = {
        root: content_key(
            str(root), store.top, [(str(it.root), it.stamp, it.root in staying) for it in trees]
        )
        for root, trees in needed.items()
        if root not in staying
    }

    def located(trees: Sequence[Tree]) -> tuple[dict[str, str], dict[str, str]]:
        # Whatever else is written to the cache must stay inside our directory too.
        paths, roots = {str(cache_root()): f"{store.top}/cache"}, {}
        # What is skipped, such as data, may be on the node at the same path.
        skipped = (str(it.root / name) for it in trees for name in it.skipped if "/" not in name)
        paths = {it: it for it in skipped} | paths
        for tree in trees:
            root = f"{store.top}/trees/{keys[tree.root]}" if tree.root in keys else str(tree.root)
            roots[str(tree.root)] = root
            paths |= {str(it): str(root / it.relative_to(tree.root)) for it in tree.places}
        for alias, real in forest.aliases.items():
            for table in (paths, roots):
                table |= _under_alias(table, alias, real)
        return paths, roots

    parcels = []
    for root, key in keys.items():
        family = content_key([str(it.root) for it in needed[root]], str(root))
        packer = partial(Packer, *located(needed[root]))
        parcels.append(Parcel(key, family, root, forest.trees[root].files, packer))
    return parcels, *located([*forest.trees.values()])


def _under_alias(paths: Mapping[str, str], alias: Path, real: Path) -> dict[str, str]:
    """Returns the node's paths for those that are reached through another name of `real`."""
    found = {}
    for old, new in sorted(paths.items()):
        if Path(old).is_relative_to(real):
            found[str(alias / Path(old).relative_to(real))] = new
        elif real.is_relative_to(old):
            found[str(alias)] = str(new / real.relative_to(old))
    return found


def _launch_archive(
    shipment: Shipment, named: Sequence[Tree], paths: Mapping[str, str], roots: Mapping[str, str]
) -> Iterator[bytes]:
    """Yields the archive of the files of which a launch has its own copy."""
    packer, checkout = Packer(paths, roots), shipment.checkout
    for index, directory in enumerate(shipment.returning):
        files = own_files(directory) if directory in shipment.writes else []
        if checkout and not index:
            files = [directory / name for name in checkout.others]
        for file in files:
            name = Path(str(index), directory.name, file.relative_to(directory))
            yield from packer.member(file, str(name), follow=file == directory)
    listed = [it for tree in named for it in (*tree.places, *map(tree.root.joinpath, tree.files))]
    followed = {place for tree in named for place in tree.places}
    for file in dict.fromkeys(listed):
        yield from packer.member(file, f"named{file}", follow=file in followed)
    yield END
