"""Has every CUDA kernel under a directory ready-to-run code for these GPUs? Asks cuobjdump.

`cuobjdump FILE` shows the code that a driver can load. `cuobjdump -all FILE` adds relocatable
code, which runs only after a device link. Exits with 1 if a kernel has no ready code for a GPU.
"""

from __future__ import annotations

import argparse
import mmap
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict, namedtuple
from pathlib import Path

Code = namedtuple("Code", "sm suffix ptx")


def kernels_in(file: Path, *options: str) -> dict[str, set[Code]]:
    argv = ["cuobjdump", "-symbols", "-ptx", *options, str(file)]
    dump = subprocess.run(argv, capture_output=True).stdout.decode(errors="replace")
    kernels = defaultdict(set)
    for entry in re.split(r"^Fatbin ", dump, flags=re.MULTILINE)[1:]:
        target = re.search(r"^arch = sm_(\d+)([a-z]?)", entry, re.MULTILINE)
        version = re.search(r"^\.version (\d+)\.(\d+)", entry, re.MULTILINE)
        for symbol in re.findall(r"(?:STO_ENTRY|\.entry) +([\w$.]+)", entry) if target else ():
            ptx = tuple(map(int, version.groups())) if version else ()
            kernels[symbol].add(Code(int(target[1]), target[2], ptx))
    return kernels


def runs_on(code: Code, sm: int, ptx_before: tuple[int, ...]) -> bool:
    if code.ptx >= ptx_before:
        return False
    if code.suffix == "a":
        return sm == code.sm
    return sm >= code.sm and (sm // 10 == code.sm // 10 or bool(code.ptx and not code.suffix))


def listed(codes: set[Code]) -> str:
    names = sorted({f"{'PTX ' if it.ptx else 'sm_'}{it.sm}{it.suffix}" for it in codes})
    return ", ".join(names) or "none"


def has(file: Path, section: bytes) -> bool:
    with file.open("rb") as opened:
        if not opened.read(8).startswith((b"\x7fELF", b"!<arch>")):
            return False
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(section + b"\0") >= 0


def judge(file: Path, gpus: list[int], ptx_before: tuple[int, ...]) -> tuple[int, int]:
    """Prints what the file has. Returns how many kernels that is, and how many are at risk."""
    # Where nothing is ready, cuobjdump falls back on the relocatable code.
    ready = kernels_in(file) if has(file, b".nv_fatbin") else {}
    every = kernels_in(file, "-all") if has(file, b"__nv_relfatbin") else ready
    tied = {name for name, codes in ready.items() if all(it.suffix for it in codes)}
    alike = defaultdict(list)
    for name in sorted(every):
        codes = ready.get(name, set())
        lacking = [sm for sm in gpus if not any(runs_on(it, sm, ptx_before) for it in codes)]
        if name in tied and len(tied) < len(every):
            lacking = []  # Made for particular GPUs, beside ordinary kernels.
        alike[listed(codes), listed(every[name] - codes), tuple(lacking)].append(name)
    for (codes, relocatable, lacking), names in alike.items():
        print(f"{file.name}: {len(names)} kernels, such as {names[0]}")
        print(f"  ready to run: {codes}; relocatable only: {relocatable}")
        for sm in lacking:
            print(f"  no ready-to-run code for sm_{sm}")
    return len(every), sum(len(names) for key, names in alike.items() if key[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sm", type=int, action="append", required=True, help="70 for a V100")
    parser.add_argument("--ptx-before", default="99", help="the first PTX that the driver lacks")
    args = parser.parse_args()
    if not shutil.which("cuobjdump"):
        print("There is no cuobjdump on PATH.")
        return 125
    limit = tuple(map(int, args.ptx_before.split(".")))
    with tempfile.TemporaryDirectory() as unpacked:
        for number, wheel in enumerate(args.directory.rglob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(f"{unpacked}/{number}")
        paths = [*args.directory.rglob("*"), *Path(unpacked).rglob("*")]
        files = sorted({path.resolve() for path in paths if path.is_file()})
        counts = [judge(file, args.sm, limit) for file in files]
    kernels, at_risk = (sum(count[column] for count in counts) for column in (0, 1))
    print(f"{at_risk} of {kernels} kernels lack ready-to-run code. No kernel was run.")
    return 1 if at_risk else 0 if kernels else 125


if __name__ == "__main__":
    sys.exit(main())
