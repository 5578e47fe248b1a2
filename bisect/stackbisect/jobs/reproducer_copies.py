"""The user's own files that a check needs, and none of their other neighbours."""

import ast
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_OF_PYTEST = ("conftest.py", "__init__.py", "pytest.ini", "pyproject.toml", "setup.cfg", "tox.ini")


def copy_program(file: Path, destination: Path) -> None:
    _copy(_with_imports([file], file.parent), file.parent, destination)


def copy_tests(directory: Path, arguments: Sequence[str], destination: Path) -> None:
    """What pytest collects, starting in `directory`, and the settings that it reads on the way."""
    named = [directory / it.partition("::")[0] for it in arguments if not it.startswith("-")]
    inside = [it for it in named if _exists(it) and it.resolve().is_relative_to(directory)]
    tests = [
        file.resolve()
        for path in inside or [directory]
        for file in ([path] if path.is_file() else _collected(path))
    ]
    folders = {it for test in tests for it in test.parents if it.is_relative_to(directory)}
    settings = [file for it in folders for name in _OF_PYTEST if (file := it / name).is_file()]
    _copy(_with_imports([*tests, *settings], directory), directory, destination)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # An argument such as that of -k may be too long for a file's name.
        return False


def _collected(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            if not (path.name.startswith(".") or (path / "pyvenv.cfg").exists()):
                yield from _collected(path)
        elif path.match("test_*.py") or path.match("*_test.py"):
            yield path


def _copy(files: Iterable[Path], root: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for file in (it for it in files if it.is_relative_to(root)):
        copy = destination / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _with_imports(start: Sequence[Path], root: Path) -> list[Path]:
    """With the modules and packages, beside them or in `root`, that they import at any depth."""
    files = list(start)
    for file in files:
        for place in (it / name for name in _imported_by(file) for it in {root, file.parent}):
            found = [place.with_suffix(".py"), *place.glob("**/*.py")]
            files += [it for it in found if it.is_file() and it not in files]
    return files


def _imported_by(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A file of settings, or one for a newer Python.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)
