"""Where things are in an assembled stack, and the variables that seal tasks inside it.

A stack is a directory with the layers `toolchain`, `python` and `nccl`, and what
`dockerfiles/assemble-stack.sh` adds to them. It looks the same on the host and in an image.
"""

from pathlib import Path

from stackbisect.resources import shipped
from stackbisect.runtimes.base import Contents, Toolchain
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import locked_versions


def assembly_script() -> Path:
    return shipped("dockerfiles/assemble-stack.sh")


def stack_contents(root: str, key: str, lock: Lock) -> Contents:
    versions = locked_versions(lock)
    variables = {
        "PATH": f"{root}/bin:{root}/python/bin:{root}/toolchain/bin:/usr/bin:/bin",
        # torch would load the system's libstdc++ first, which may be too old for the rest.
        "LD_LIBRARY_PATH": f"{root}/lib",
        "LANG": "C.UTF-8",
        "PYTHONNOUSERSITE": "1",
        "CC": f"{root}/bin/gcc",
        "CXX": f"{root}/bin/g++",
        # Python.h includes headers of the python layer's other packages, such as crypt.h.
        "C_INCLUDE_PATH": f"{root}/python/include",
        "CPLUS_INCLUDE_PATH": f"{root}/python/include",
        "CMAKE_TOOLCHAIN_FILE": f"{root}/sealed.cmake",
    }
    cuda_home = f"{root}/cuda" if "cuda" in versions else None
    if cuda_home:
        variables |= {
            "CUDA_HOME": cuda_home,
            "CUDACXX": f"{cuda_home}/bin/nvcc",
            "CUDAHOSTCXX": variables["CXX"],
        }
    has_nccl = "nccl" in lock.conda
    return Contents(
        key,
        lock,
        Toolchain.CONDA_FORGE,
        versions,
        variables,
        python=f"{root}/python/bin/python",
        cuda_home=cuda_home,
        nccl_home=f"{root}/nccl" if has_nccl else None,
        nccl_library=f"{root}/nccl/lib/libnccl.so.2" if has_nccl else None,
    )
