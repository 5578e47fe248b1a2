"""Our directory on a node: the trees that it keeps, and a work directory for each launch.

id                    tells apart the directories of nodes, some of which may share one
trees/KEY             a tree, which appears whole, by a rename
trees/KEY.list        a signature for each of its files
trees/KEY.state       what it held when new, as checks write in it and cleaners delete from it
trees/KEY.used        touched at each use
trees/FAMILY.latest   the key of the newest tree of a family, which the next is made from
work/NAME/uses        the keys that a launch uses, which keeps them from expiring
"""

import json
import os
import platform
import re
import shlex
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

from stackbisect.executors.remote import listing
from stackbisect.executors.remote.cluster import OWN_DIRECTORY, Machine, NodeLostError
from stackbisect.executors.remote.packing import END, Packer, small_file
from stackbisect.executors.remote.transfer import RECEIVE, NodeFullError, ask, framed
from stackbisect.executors.remote.trees import Tree
from stackbisect.model.wording import some_of
from stackbisect.storage.cache.files import content_key
from stackbisect.system.process import raise_if_cancelled

Result = TypeVar("Result")

_DAYS_KEPT = 7
_REMOVAL_SECONDS = 60
_MINUTES_UNHEARD = 15
_DEFAULT = f'"${{XDG_CACHE_HOME:-$HOME/.cache}}/{OWN_DIRECTORY}"'
# A path is put into users' shell commands and search paths, where these would change its meaning.
_PLAIN_PATH = re.compile(r"/[\w./@+-]*")
_FUNCTIONS = f"""
umask 077
LC_ALL=C; export LC_ALL
{RECEIVE}
remove() {{ rm -rf "$@" 2>/dev/null || {{ chmod -R u+rwX "$@" && rm -rf "$@"; }}; }}
unpack() {{
    rm -f "$work/whole"
    # tar stops reading before the archive's padding, and the rest must not meet a closed pipe.
    {{ receive && : >"$work/whole"; }} | (cd "$1" && tar -xof - && cat >/dev/null) &&
        [ -e "$work/whole" ]
}}
state() (
    cd "$1" && {{
        find . -name __pycache__ -prune -o -type d -print | sed 's/^/- - /'
        find . -name __pycache__ -prune -o ! -type d -exec stat -c '%s %Y %n' {{}} +
    }} | sort
)
drop() {{
    rm -f "$1.list" "$1.state"; mv "$1" "$work/dropped" 2>/dev/null && remove "$work/dropped"
}}
is_as_new() {{ state "trees/$1" >"$work/state" && cmp -s "$work/state" "trees/$1.state"; }}
is_running() {{
    for heard in $(find work/*/heard -mmin -{_MINUTES_UNHEARD} 2>/dev/null); do
        grep -qs "$1" "${{heard%/*}}/uses" && return
    done
    return 1
}}
# Deletes what was added to a tree, or if that is not all, the tree. Fails unless it is then as new.
restore() {{
    is_as_new "$1" && return
    is_running "$1" && return 1
    sort "$work/state" "trees/$1.state" "trees/$1.state" 2>/dev/null | uniq -u |
        while read -r _ _ name; do case $name in ./?*) remove "trees/$1/$name";; esac; done
    is_as_new "$1" || {{ drop "trees/$1"; return 1; }}
}}
expire() {{
    for old in $(find work/* -prune -mtime +{_DAYS_KEPT} 2>/dev/null); do remove "$old"; done
    for used in $(find trees/*.used -prune "$@" 2>/dev/null); do
        tree=${{used%.used}}
        grep -qs "${{tree#trees/}}" work/*/uses && continue
        drop "$tree"; rm -f "$used"
    done
    find trees/*.latest -prune -mtime +{_DAYS_KEPT} -exec rm -f {{}} + 2>/dev/null
    :
}}
"""
_OPEN = """
mkdir -p {top} && cd {top} && mkdir -p trees "$work" && touch "$work" || exit
stat -c %s . >/dev/null || exit
[ -s id ] || {{ echo {token} >id.{token} && mv id.{token} id; }} || exit
if [ -z "$(find swept -mtime -1 2>/dev/null)" ]; then touch swept; expire -mtime +{days}; fi
pwd -P; cat id; uname -m
for path in {paths}; do ls -dLi "$path" 2>/dev/null | {{ read -r inode _; echo "$inode"; }}; done
"""
_RESERVE = """
echo {keys} >>"$work/uses" || exit
for key in {unchecked}; do [ ! -d "trees/$key" ] || restore "$key"; done
for key in {keys}; do touch "trees/$key.used" || exit; [ -d "trees/$key" ] || echo "$key"; done
"""
_LATEST = """
[ -d trees/{key} ] && exec echo {key}
read -r key 2>/dev/null <trees/{family}.latest && echo "$key" >>"$work/uses" || exit 0
[ -d "trees/$key" ] && restore "$key" && echo "$key" && cat "trees/$key.list" 2>/dev/null || :
"""
_COPY = """
part=$work/part.{token}
trap 'remove "$part"' EXIT
trap 'exit 1' HUP PIPE TERM
mkdir "$part" && receive >"$part/gone" || exit
if [ -n "{base}" ]; then
    if {linking}; then
        cp -al trees/{base} "$part/{key}" 2>/dev/null
    else  # A tree that no other launch uses is out of date, and becomes the new one.
        ! grep -ls {base} work/*/uses | grep -qvx "$work/uses" && mv trees/{base} "$part/{key}"
    fi || {{ remove "$part/{key}" && cp -RPp trees/{base} "$part/{key}"; }} || exit
    (cd "$part/{key}" && xargs -0 rm -rf <../gone) || exit
fi
mkdir -p "$part/{key}" && unpack "$part" && state "$part/{key}" >"$part/{key}.state" || exit
[ -d trees/{key} ] || mv "$part/{key}".* trees/  # First, or another run would drop the tree.
mv "$part/{key}" trees/ 2>/dev/null
[ -d trees/{key} ] && echo {key} >"$part/latest" && mv "$part/latest" trees/{family}.latest
"""

_copying: defaultdict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)
_checked: set[tuple[str, str]] = set()
_stamps: dict[tuple[str, str, Tree, str], bool] = {}


@dataclass(frozen=True)
class Parcel:
    """A tree as a node keeps it. Trees of one `family` share files that have the same signature.

    With `hard_links`, they do so on the disk too. That is only for trees in which nothing runs.
    """

    key: str
    family: str
    root: Path
    files: Mapping[str, str]
    packer: Callable[[], Packer]
    hard_links: bool = False


@dataclass(frozen=True)
class NodeStore:
    """Our directory `top` on a node, as one launch uses it. `work` is the launch's, inside it.

    It `is_new` if this launch has made it, as each does in a pod.
    """

    machine: Machine
    top: str
    identity: str
    work: str
    processor: str
    is_new: bool

    @classmethod
    def open(
        cls, machine: Machine, name: str, paths: Sequence[Path]
    ) -> tuple[Self, dict[Path, int]]:
        """Makes the directories and deletes what has expired. Also returns the inode number of
        each of the `paths` that the node has."""
        work, token = f"work/{content_key(name, machine.name)[:12]}", os.urandom(8).hex()
        script = _OPEN.format(
            top=shlex.quote(machine.directory) if machine.directory else _DEFAULT,
            token=token,
            days=_DAYS_KEPT,
            paths=shlex.join(map(str, paths)),
        )
        answer = ask(machine, "making a directory", f"work={work}\n{_FUNCTIONS}{script}")
        top, identity, processor, *found = os.fsdecode(answer).splitlines()
        if not _PLAIN_PATH.fullmatch(top):
            raise NodeLostError(
                f"Commands cannot be run from {top} on {machine.name}, as its name needs quotes.",
                "Keep the copies in a directory with a plain name.",
                [machine.name],
            )
        present = {path: int(it) for path, it in zip(paths, found, strict=False) if it.isdigit()}
        return cls(machine, top, identity, work, processor, identity == token), present

    @property
    def runs_our_binaries(self) -> bool:
        return self.processor == platform.machine()

    def script(self, text: str) -> str:
        """Returns a script that starts in our directory, and has `$work` and the functions."""
        return f"cd {self.top} || exit\nwork={self.work}\n{_FUNCTIONS}{text}"

    def ask(self, doing: str, text: str, sent: Callable[[], Iterable[bytes]] = tuple) -> bytes:
        """Runs a script, to which it sends bytes, and returns what that prints."""
        return self._with_room(lambda: ask(self.machine, doing, self.script(text), sent()))

    def remove_work(self) -> None:
        """Deletes the launch's directory, even after Ctrl-C. If that fails, it expires."""
        with suppress(NodeLostError), self.machine.shell(self.script('remove "$work"')) as channel:
            channel.wait(_REMOVAL_SECONDS)

    def alike(self, trees: Sequence[Tree], python: str) -> list[Tree]:
        """Returns the trees that the node has at the same paths, as on a shared file system.

        The node's copy of `python` tells, so there are none if it lacks that.
        """

        def question(tree: Tree) -> tuple[str, str, Tree, str]:
            return self.identity, self.machine.name, tree, tree.stamp

        if new := [it for it in trees if question(it) not in _stamps]:
            program = [python, "-ISB", "-c", Path(listing.__file__).read_text()]
            arguments = json.dumps([(str(it.root), it.members, it.skipped) for it in new])
            script = f"receive | {shlex.join(program)} 2>/dev/null || :"
            answer = self.ask(
                "comparing files", script, lambda: framed([f"{arguments}\n".encode()])
            )
            theirs = answer.decode(errors="replace").split()
            for index, tree in enumerate(new):
                ours = listing.stamp(tree.files, across_machines=True)
                _stamps[question(tree)] = theirs[index : index + 1] == [ours]
        return [it for it in trees if _stamps[question(it)]]

    def keep(self, parcels: Sequence[Parcel]) -> None:
        """Copies those that the node lacks, and keeps them all until the launch is removed."""
        keys = " ".join(it.key for it in parcels)
        with _turn(self.identity, "checking"):
            unchecked = [it.key for it in parcels if (self.identity, it.key) not in _checked]
            script = _RESERVE.format(keys=keys, unchecked=" ".join(unchecked))
            missing = []
            if self.is_new and keys and len(unchecked) == len(parcels):
                self._fill(parcels, script)
            elif keys:
                missing = self.ask("listing its copies", script).split()
            _checked.update((self.identity, it.key) for it in parcels)
        for parcel in parcels:
            if parcel.key.encode() in missing:
                with _turn(self.identity, parcel.key):
                    self._with_room(partial(self._copy, parcel))

    def _fill(self, parcels: Sequence[Parcel], first: str) -> None:
        """Runs a script and copies all in one shell. A new directory need not be asked first."""
        script = first + "".join(f"({_copy_script(it, '')}) || exit\n" for it in parcels)
        doing = f"copying {some_of([str(it.root) for it in parcels])}"
        self.ask(doing, script, lambda: chain.from_iterable(_changes(it, {}) for it in parcels))

    def _with_room(self, step: Callable[[], Result]) -> Result:
        """Takes a step. If the disk is full, it deletes the unused trees and tries once more."""
        with suppress(NodeFullError):
            return step()
        ask(self.machine, "deleting unused copies", self.script("expire"))
        return step()

    def _copy(self, parcel: Parcel) -> None:
        """Copies a tree, less what the newest of its family has already."""
        doing, names = f"copying {parcel.root}", {"key": parcel.key, "family": parcel.family}
        first, _, listed = self.ask(doing, _LATEST.format(**names)).partition(b"\n")
        base, theirs = first.decode(errors="replace"), {}
        if base == parcel.key:
            return
        with suppress(ValueError, TypeError):
            theirs = dict(json.loads(listed)) if re.fullmatch("[0-9a-f]+", base) else {}
        script = self.script(_copy_script(parcel, base if theirs else ""))
        ask(self.machine, doing, script, _changes(parcel, theirs))


def _copy_script(parcel: Parcel, base: str) -> str:
    """Returns a script that makes the tree of the `base`, if there is one, and of `_changes`."""
    names = {"key": parcel.key, "family": parcel.family, "token": os.urandom(4).hex()}
    return _COPY.format(base=base, linking="true" if parcel.hard_links else "false", **names)


def _changes(parcel: Parcel, theirs: Mapping[str, str]) -> Iterator[bytes]:
    """Returns the frames that turn a tree with the files `theirs` into the parcel's."""
    gone = [name for name, it in theirs.items() if parcel.files.get(name) != it]
    if not parcel.hard_links:  # Bytecode goes by its source's size and whole seconds.
        gone += {str(Path(it).with_name("__pycache__")) for it in gone if it.endswith(".py")}
    removals = os.fsencode("".join(f"./{name}\0" for name in gone) or "../none\0")

    def archive() -> Iterator[bytes]:
        packer = parcel.packer()
        for name, signature in parcel.files.items():
            if theirs.get(name) != signature:
                yield from packer.member(parcel.root / name, f"{parcel.key}/{name}")
        # What was rewritten holds this tree's path, so it is of no use to the next.
        changed = {name.partition("/")[2]: "" for name in packer.rewritten}
        listed = json.dumps({**parcel.files, **changed})
        yield small_file(f"{parcel.key}.list", listed.encode()) + END

    return chain(framed([removals]), framed(archive()))


@contextmanager
def _turn(directory: str, subject: str) -> Iterator[None]:
    """Has threads take turns at a subject in one of our directories, which nodes may share."""
    lock = _copying[directory, subject]
    while not lock.acquire(timeout=0.2):
        raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()
