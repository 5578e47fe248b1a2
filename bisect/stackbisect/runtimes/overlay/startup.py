"""Runs at the start of each Python of a trial in an overlay, so it imports next to nothing.

assemble.py writes two copies. The one that calls `enter` is loaded by a .pth file of the overlay,
whatever the flags and variables. The one that calls `divert` is a `sitecustomize` on PYTHONPATH,
for any other Python that the check starts.
"""

from __future__ import annotations

import marshal
import os
import site
import sys
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# A search inside a package names a directory here, which has the subjects' modules in place of the
# overlay's own. The name of each module that is imported from it is added to `IMPORTED` beside it.
TREE, IMPORTED = "STACKBISECT_PACKAGE_TREE", "imported"
TREE_OF = "STACKBISECT_PACKAGE"  # Whose tree it is. That of a follower leaves the subjects alone.


class Plan:
    """What an overlay is made of.

    `covered` are the prefixes of the Pythons that it stands for. `path` is its search path, and
    `mirrors` has what replaces a directory of the user's. `startup_files` are the user's .pth
    files, each after the directory to read it in. `subjects` are the packages under test, and
    `modules` what they provide, in this version or the user's.
    """

    python: str
    site: str
    covered: list[str]
    path: list[str]
    mirrors: dict[str, str]
    startup_files: list[tuple[str, str]]
    modules: list[str]
    subjects: list[str]
    bytecode: str | None

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


class _FromTheOverlay:
    """Finds the packages under test in the overlay alone, and not in a checkout on the path."""

    def __init__(self, plan: Plan) -> None:
        is_of_a_subject = os.environ.get(TREE_OF) in plan.subjects
        self._plan, self._tree = plan, os.environ.get(TREE) if is_of_a_subject else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._tree and any(f"{name}.".startswith(f"{it}.") for it in self._plan.modules):
            with open(os.path.join(os.path.dirname(self._tree), IMPORTED), "ab") as imported:
                imported.write(os.fsencode(f"{name}\n"))
        if name not in self._plan.modules:
            return None
        home = self._tree or self._plan.site
        spec = PathFinder.find_spec(name, [os.path.join(home, *name.split(".")[:-1])])
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        name = getattr(context, "name", None) or ""
        if name.lower().replace("_", "-").replace(".", "-") not in self._plan.subjects:
            return ()
        library = sys.modules[type(context).__module__]  # Or its backport.
        own = type(context)(name=name, path=[self._plan.site])
        return list(library.MetadataPathFinder().find_distributions(own))


class _Refusal:
    """Keeps a Python that is not the overlay's from importing its own copy of a subject."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> None:
        if name in self._plan.modules:
            raise ModuleNotFoundError(
                f"{sys.executable} does not have the {name} under test: name it with --python",
                name=name,
            )


def enter(plan: Plan) -> None:
    """Gives the overlay's Python the user's search path and .pth files."""
    sys.dont_write_bytecode = True  # It would go through the links, into the user's directories.
    if plan.bytecode:
        _cache_bytecode(plan.bytecode)
    finder = _FromTheOverlay(plan)
    sys.meta_path.insert(0, finder)
    start = [plan.mirrors.get(os.path.realpath(it), it) for it in sys.path if it != plan.site]
    path = list(dict.fromkeys([*filter(None, start), *plan.path]))
    for directory, file in plan.startup_files:
        sys.path[:] = path
        site.addpackage(directory, file, set(path))
    sys.path[:] = path  # The plan has all that those files add, less what is hidden.
    sys.meta_path.remove(finder)
    sys.meta_path.insert(0, finder)


def divert(plan: Plan, file: str) -> None:
    """Replaces the user's own Python with the overlay's, where a check names it by its path."""
    prefix = os.path.realpath(sys.prefix)
    if prefix in plan.covered:
        with open("/proc/self/cmdline", "rb") as words:
            os.execv(plan.python, [os.fsencode(plan.python), *words.read().split(b"\0")[1:-1]])
    if "stackbisect_startup" not in sys.modules:
        sys.meta_path.insert(0, _Refusal(plan))
    here = os.path.dirname(file)
    later = [it for it in sys.path[sys.path.index(here) :] if it != here]
    hidden = PathFinder.find_spec("sitecustomize", later)
    if hidden and hidden.loader:
        module = sys.modules["sitecustomize"] = type(sys)("sitecustomize")
        module.__file__, module.__spec__, module.__loader__ = hidden.origin, hidden, hidden.loader
        hidden.loader.exec_module(module)


def _cache_bytecode(directory: str) -> None:
    """Keeps the bytecode that Python has to compile in `directory`, by the source's content."""
    import _imp
    from importlib.util import source_hash

    compile_source: Any = SourceFileLoader.source_to_code

    def source_to_code(loader: object, data: Any, path: Any, *more: Any, **flags: Any) -> Any:
        if flags or not isinstance(data, bytes) or not isinstance(path, str):
            return compile_source(loader, data, path, *more, **flags)
        file = f"{directory}/{source_hash(data).hex()}-{len(data)}-{sys.flags.optimize}"
        try:
            with open(file, "rb") as stored:
                code = marshal.loads(stored.read())
            _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        except (OSError, EOFError, ValueError, TypeError):
            code = compile_source(loader, data, path, *more)
            _store(file, marshal.dumps(code))
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign, assignment]


def _store(file: str, content: bytes) -> None:
    partial = f"{file}.{os.urandom(6).hex()}"
    try:
        with open(partial, "wb") as stored:
            stored.write(content)
        os.replace(partial, file)
    except OSError:  # The cache may be read-only on a cluster's node.
        pass
