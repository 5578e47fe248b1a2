"""Copies a run directory."""

import shutil
from pathlib import Path

from stackbisect.errors import UsageError


def copy_run(source: Path, target: Path) -> None:
    """Without the runs that were set aside in it. A link stays a link, so that a downloaded run
    cannot draw this machine's files into the copy."""

    def left_out(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        odd = [it.name for it in paths if not (it.is_symlink() or it.is_dir() or it.is_file())]
        return [*odd, *["earlier"] * (Path(folder) == source)]

    shutil.copytree(
        source,
        target,
        symlinks=True,
        ignore=left_out,
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    for folder in (target, *target.rglob("*")):
        if folder.is_dir() and not folder.is_symlink():  # The source may be read-only.
            folder.chmod(folder.stat().st_mode | 0o700)


def check_apart(out: Path, runs: list[Path]) -> None:
    """`out` is about to be written from these runs."""
    for run in runs:
        if run.resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{out} holds a run that is to be read.", "Give another --out.")
        if out.resolve().is_relative_to(run.resolve()):
            raise UsageError(f"{out} is inside {run}, which is to be read.", "Give another --out.")
