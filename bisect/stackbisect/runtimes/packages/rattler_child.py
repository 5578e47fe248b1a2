"""Solves and installs conda packages. Run as a program: `python -m ... REQUEST.json ANSWER.json`.

py-rattler can crash the interpreter as it exits, and cannot be interrupted, so it gets a process
of its own. The channel comes through the environment, because its URL may hold credentials.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import rattler


async def solve(request: dict[str, Any], channel: str) -> object:
    gateway = _gateway(request)
    system = {"__unix": "0", "__linux": "4.18", "__glibc": request["glibc"]}
    answer = {}
    for layer, specs in request["layers"].items():
        preferred = request["preferred"].get(layer, [])
        builds = [
            *(it["build"] for it in preferred),
            *(it.rpartition(" ")[2] for it in specs if it.count(" ") == 2),
        ]
        # Such builds ask for a driver, which only the machine that runs them must have.
        driver = {"__cuda": "99"} if any(it.startswith("cuda") for it in builds) else {}
        hashes = {package["sha256"] for package in preferred}
        known = await _records(request, channel, gateway, [it["name"] for it in preferred])
        records = await rattler.solve(
            [channel],
            specs,
            gateway=gateway,
            platforms=[request["platform"], "noarch"],
            virtual_packages=_virtual({**system, **driver}),
            locked_packages=[it for it in known if it.sha256 and it.sha256.hex() in hashes],
        )
        by_name = {record.name.normalized: record for record in records}
        dependencies_first = rattler.PackageRecord.sort_topologically([*records])
        answer[layer] = [_locked(by_name[record.name.normalized]) for record in dependencies_first]
    return answer


async def versions(request: dict[str, Any], channel: str) -> object:
    records = await _records(request, channel, _gateway(request), [request["name"]])
    found = {str(record.version) for record in records}
    return sorted(found, key=rattler.Version)


async def install(request: dict[str, Any], channel: str) -> object:
    await rattler.install(
        [_record(package, channel) for package in request["packages"]],
        target_prefix=request["prefix"],
        cache_dir=Path(request["cache"]) / "packages",
        show_progress=False,
    )
    return None


def _virtual(versions: dict[str, str]) -> list[rattler.GenericVirtualPackage]:
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in versions.items()
    ]


def _gateway(request: dict[str, Any]) -> rattler.Gateway:
    return rattler.Gateway(cache_dir=Path(request["cache"]) / "repodata")


async def _records(
    request: dict[str, Any], channel: str, gateway: rattler.Gateway, names: list[str]
) -> list[rattler.RepoDataRecord]:
    if not names:
        return []
    found = await gateway.query([channel], [request["platform"], "noarch"], names, recursive=False)
    return [record for subdir in found for record in subdir]


def _locked(record: Any) -> dict[str, str]:
    return {
        "name": record.name.normalized,
        "version": str(record.version),
        "build": str(record.build),
        "path": f"{record.subdir}/{record.file_name}",
        "sha256": record.sha256.hex(),
    }


def _record(package: dict[str, str], channel: str) -> rattler.RepoDataRecord:
    subdir, file_name = package["path"].split("/")
    record = rattler.PackageRecord(
        name=package["name"],
        version=package["version"],
        build=rattler.BuildString(package["build"]),
        build_number=0,
        subdir=subdir,
        sha256=bytes.fromhex(package["sha256"]),
    )
    return rattler.RepoDataRecord(record, file_name, f"{channel}/{package['path']}", channel)


def main(request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    action = {"solve": solve, "versions": versions, "install": install}[request["action"]]
    try:
        answer = {"result": asyncio.run(action(request, os.environ["STACKBISECT_CONDA_CHANNEL"]))}
    except Exception as error:
        answer = {"error": str(error), "kind": type(error).__name__}
    Path(answer_file).write_text(json.dumps(answer))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
