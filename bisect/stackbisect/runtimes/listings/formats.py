"""Tells a listing's format by its content, and reads it."""

import json
import re
from pathlib import Path

from packaging.markers import default_environment

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings import collect_env, conda, locks, pip
from stackbisect.runtimes.listings.environments import is_environment, read_environment
from stackbisect.runtimes.listings.listing import Listing, Markers
from stackbisect.runtimes.listings.saved import SavedFiles, Text
from stackbisect.runtimes.overlay.installed import find_python

_PIP_ROW = re.compile(rf"{pip.NAME} +\d\S*(?: +(?:/|[A-Z]:\\).*)?$")
_A_PACKAGE = re.compile(
    rf"(?:- )?{pip.NAME}(?:\[.*\])?(?: +\d| *[=<>~]=?\d| *== *\d| @ )|\[\[packages?\]\]|\S+\.conda"
    r'|\[? *\{? *"name"'
)
# micromamba puts its list into an object.
JSON_LIST = re.compile(r'\s*(?:\{\s*(?:"log_history": *\[\],\s*)?"packages": *)?\[\s*\{')
_FORMATS = (
    "A listing is a freeze or requirements file, the output of pip list or collect_env, a uv.lock, "
    "poetry.lock or pylock.toml, or an export of conda's."
)


def read_listing(name: str, files: SavedFiles, markers: Markers | None = None) -> Listing:
    """Reads a file or an environment. Of packages with markers, it has those that apply to a Python
    with these, or else to this one."""
    if not files.has_kept(name) and is_environment(Path(name)):
        return read_environment(name, find_python(str(Path(name).absolute())))
    text = files.read(name)
    if _count(collect_env.IS_COLLECT_ENV, whole := text.whole()):
        return collect_env.read_collect_env(whole)
    here = {key: str(value) for key, value in default_environment().items()}
    listing = _read(_block_of_packages(text), files, {**here, **(markers or {})})
    if not (listing.pip or listing.conda):
        raise UsageError(f"{name} lists no packages that apply here.", _FORMATS)
    return listing


def _read(text: Text, files: SavedFiles, markers: Markers) -> Listing:
    if JSON_LIST.match(str(text)):
        return _read_json(text)
    if _count(locks.IS_LOCK, text):
        return locks.read_lock(text, markers)
    if _count(conda.IS_YAML, text):
        return conda.read_yaml(text, files, markers)
    if _count(conda.IS_EXPLICIT, text):
        return conda.read_explicit(text)
    if _is_mostly(conda.EXPORTED, text):
        return conda.read_export(text)
    if _count(pip.TABLE_HEAD, text) or _is_mostly(_PIP_ROW, text):
        return pip.read_table(text)
    if _count(conda.TABLE_HEAD, text) or _is_mostly(conda.ROW, text):
        return conda.read_table(text)
    try:
        return pip.read_requirements(text, files, markers)
    except UsageError as error:
        if _count(_A_PACKAGE, text) or error.cause.endswith("to include."):
            raise
        raise UsageError(error.cause, f"`compare` cannot tell what this is. {_FORMATS}") from None


def _read_json(text: Text) -> Listing:
    try:
        records = json.loads(str(text))
    except (json.JSONDecodeError, RecursionError) as error:
        number, cause = (
            getattr(error, "lineno", 1),
            getattr(error, "msg", "it is nested too deeply"),
        )
        raise text.error(number, f"it is not JSON: {cause}", "Save it again.") from None
    records = records["packages"] if isinstance(records, dict) else records
    if not (records and isinstance(records, list)) or not all(
        isinstance(it, dict) for it in records
    ):
        raise UsageError(f"{text.name} is a list of other things than packages.", _FORMATS)
    read = conda.read_json if "build_string" in records[0] else pip.read_json
    return read(text.name, records)


def _block_of_packages(text: Text) -> Text:
    """Returns the one block of a paste that lists packages. The others hold code or a traceback."""
    counted = sorted(((_count(_A_PACKAGE, it), it) for it in text.blocks()), key=lambda it: -it[0])
    (most, best), *others = counted
    if others and others[0][0] >= max(2, most / 2):
        first, second = sorted(next(it.numbered())[0] for it in (best, others[0][1]))
        cause = f"a second list of packages begins, after that of line {first}"
        raise text.error(second, cause, "Save each in a file of its own.")
    return best


def _count(pattern: re.Pattern[str], text: Text) -> int:
    return sum(bool(pattern.match(line)) for _, line in text.numbered())


def _is_mostly(pattern: re.Pattern[str], text: Text) -> bool:
    lines = [line for _, line in text.numbered() if not line.startswith(("#", "--"))]
    return 2 * sum(bool(pattern.match(it)) for it in lines) > len(lines)
