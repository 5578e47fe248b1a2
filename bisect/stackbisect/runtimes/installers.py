"""Calls py-rattler and uv, to resolve packages and to install them."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from stackbisect import network
from stackbisect.cache import cache_directory
from stackbisect.errors import InfraError, StackbisectError, UsageError
from stackbisect.process import Command, run
from stackbisect.redaction import redact
from stackbisect.runtimes.lock import CondaPackage
from stackbisect.runtimes.specs import conda_platform

_TIMEOUT_SECONDS = 3600
_CHANGE_THE_CELL = "Change the versions in the cell, or the packages that it adds."


def solve_conda(
    layers: Mapping[str, Sequence[str]], glibc: str, log: Path
) -> dict[str, tuple[CondaPackage, ...]]:
    request = {"action": "solve", "layers": layers, "glibc": glibc, "platform": conda_platform()}
    return {
        layer: tuple(CondaPackage(**package) for package in packages)
        for layer, packages in _rattler(request, log).items()
    }


def install_conda(packages: Sequence[CondaPackage], prefix: Path, log: Path) -> None:
    listed = [asdict(package) for package in packages]
    _rattler({"action": "install", "packages": listed, "prefix": str(prefix)}, log)


def solve_pip(specs: Sequence[str], python: str, platform: str, log: Path) -> tuple[str, ...]:
    """Exact versions of `specs` and of all that they need."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted, pinned = Path(scratch, "wanted.txt"), Path(scratch, "pinned.txt")
        wanted.write_text("\n".join(specs))
        target = ["--python", sys.executable, "--python-version", python]
        target += ["--python-platform", platform]
        plain = ["--no-header", "--no-annotate", "--output-file", str(pinned)]
        _uv(["compile", str(wanted), *target, *plain], log)
        return tuple(pinned.read_text().splitlines())


def install_pip(pins: Sequence[str], python: Path, log: Path) -> None:
    _uv(["install", "--no-deps", "--python", str(python), "--", *pins], log)


def _rattler(request: Mapping[str, object], log: Path) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        request_file, answer_file = Path(scratch, "request.json"), Path(scratch, "answer.json")
        request_file.write_text(json.dumps({**request, "cache": str(cache_directory("conda"))}))
        module = "stackbisect.runtimes.rattler_child"
        argv = [sys.executable, "-P", "-m", module, str(request_file), str(answer_file)]
        env = {"STACKBISECT_CONDA_CHANNEL": network.conda_channel(), **_certificates()}
        completed = run(Command(argv, _TIMEOUT_SECONDS, env=env), log)
        if not answer_file.exists():
            raise InfraError(f"The conda installer died: {completed.last_lines()}", f"See {log}.")
        answer = json.loads(answer_file.read_text())
    if "error" in answer:
        unsolvable = answer["kind"] in ("SolverError", "InvalidMatchSpecError")
        raise _failure("conda-forge", answer["error"], unsolvable)
    return answer["result"]


def _uv(arguments: Sequence[str], log: Path) -> None:
    env = {
        "UV_CACHE_DIR": str(cache_directory("uv")),
        "UV_DEFAULT_INDEX": network.package_index(),
        "UV_HTTP_TIMEOUT": "300",
        "UV_NO_CONFIG": "1",  # The current directory may be another project's.
        "UV_PYTHON_DOWNLOADS": "never",
        **_certificates(),
    }
    argv = [find_uv_bin(), "--native-tls", "pip", *arguments]
    completed = run(Command(argv, _TIMEOUT_SECONDS, env=env), log)
    if not completed.ok:
        raise _failure("PyPI", completed.last_lines(12), "No solution found" in completed.output)


def _certificates() -> dict[str, str]:
    bundle = network.ca_bundle()
    return {"SSL_CERT_FILE": str(bundle)} if bundle else {}


def _failure(registry: str, detail: str, unsolvable: bool) -> StackbisectError:
    detail = redact("\n".join(detail.strip().splitlines()[:12]))
    if unsolvable:
        return UsageError(f"{registry} has no packages that fit:\n{detail}", _CHANGE_THE_CELL)
    return InfraError(f"Installing from {registry} failed:\n{detail}", network.REMEDY)
