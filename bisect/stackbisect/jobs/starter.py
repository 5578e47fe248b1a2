"""Writes a starter's files, from the templates in `matrices/starter/`. It overwrites nothing."""

import json
from pathlib import Path

import jinja2

from stackbisect.jobs.starter_plan import Kind, Starter
from stackbisect.resources import shipped

NOXFILE = "noxfile.py"
_SECOND_NOXFILE = "stackbisect-noxfile.py"
_MATRIX = "stackbisect-matrix.toml"
_PROJECT = "stackbisect-project.toml"


def write_starter(top: Path, starter: Starter) -> dict[str, bool]:
    """For each file's name, whether it is new."""
    templates = {_PROJECT: "project.toml.j2"} if starter.kind is not Kind.HOROVOD else {}
    templates |= {_MATRIX: "matrix.toml.j2", _noxfile(top): "noxfile.py.j2"}
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("matrices/starter")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # JSON's strings and lists are TOML's and Python's too.
    jinja.filters["literal"] = lambda value: json.dumps(value, ensure_ascii=False)
    values = {"starter": starter, "matrix_file": _MATRIX, "project_file": _PROJECT}
    texts = {name: jinja.get_template(it).render(values) for name, it in templates.items()}
    return {name: _create(top / name, text) for name, text in texts.items()}


def _noxfile(top: Path) -> str:
    """A project's own noxfile gets a second one beside it."""
    file = top / NOXFILE
    if not (file.exists() or file.is_symlink()):
        return NOXFILE
    return NOXFILE if file.is_file() and _MATRIX.encode() in file.read_bytes() else _SECOND_NOXFILE


def _create(file: Path, text: str) -> bool:
    try:
        with file.open("x", encoding="utf-8", errors="replace") as stream:
            stream.write(text)
    except FileExistsError:
        return False
    return True
