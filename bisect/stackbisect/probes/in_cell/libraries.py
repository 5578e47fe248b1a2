"""Which of the libraries that matter are loaded in this process, or could be."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

KINDS = {
    "NCCL": r"libnccl",
    "CUDA runtime": r"libcudart",
    "MPI": r"libmpi(ch)?[.-]",
    "driver libraries": r"libcuda\.|libnvidia-|libnvJitLink",
    "InfiniBand libraries": r"libibverbs",
}
DRIVER_LIBRARIES = {
    "libcuda.so.1": "the driver",
    "libnvidia-ptxjitcompiler.so.1": "compiles PTX and links relocatable code",
    "libnvidia-nvvm.so.4": "compiles for link-time optimisation",
    "libnvidia-ml.so.1": "NCCL reads the topology with it",
    "libibverbs.so.1": "NCCL reaches InfiniBand with it",
}
MISSING = "missing"
_RTLD_DI_LINKMAP = 2


def loaded() -> list[str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    files = set(re.findall(r" (/.*/lib[^/\n]*)$", maps, re.MULTILINE))
    wanted = re.compile("|".join(KINDS.values()))
    return sorted(file for file in files if wanted.match(file.rpartition("/")[2]))


def locate(name: str) -> str:
    """The file that the loader gives for `name`. This loads it."""
    try:
        library = ctypes.CDLL(name)
    except OSError:
        return MISSING
    link_map = ctypes.POINTER(ctypes.c_char_p)()  # An address, then the file's name.
    ctypes.CDLL("libdl.so.2").dlinfo(
        ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)
    )
    return str(Path(link_map[1].decode(errors="replace")).resolve())


def compatibility_package(root: Path = Path("/usr/local")) -> str:
    """NVIDIA's forward compatibility package, which replaces the host's libcuda."""
    found = sorted({file.resolve() for file in root.glob("cuda*/compat/**/libcuda.so.*")})
    return ", ".join(map(str, found)) or MISSING
