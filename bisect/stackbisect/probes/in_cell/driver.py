"""Asks CUDA, in a process where a kernel did not run, what went wrong and what is missing."""

from __future__ import annotations

import ctypes

from . import libraries

# The oldest target that any current driver compiles from.
_EMPTY_KERNEL = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry idle() { ret; }\n"
_CU_JIT_INPUT_PTX = 1


def interrogate_driver() -> list[tuple[str, str]]:
    """Rows of a table. The libraries come first, since asking the driver loads more of them."""
    loaded = libraries.loaded()
    rows = [(name, _whereabouts(name, loaded)) for name in libraries.DRIVER_LIBRARIES]
    rows.append(("compatibility package", libraries.compatibility_package()))
    return [("CUDA's last error", _last_error(loaded)), *_ask_driver(), *rows]


def _whereabouts(name: str, loaded: list[str]) -> str:
    file, role = libraries.locate(name), libraries.DRIVER_LIBRARIES[name]
    if file == libraries.MISSING:
        return f"{file} ({role})"
    return f"loaded: {file}" if file in loaded else f"not loaded, but there: {file}"


def _last_error(loaded: list[str]) -> str:
    runtimes = [ctypes.CDLL(file) for file in loaded if "/libcudart" in file]
    for runtime in runtimes:
        code = runtime.cudaPeekAtLastError()
        if code:
            runtime.cudaGetErrorName.restype = ctypes.c_char_p
            return f"{runtime.cudaGetErrorName(code).decode()} ({code})"
    if not runtimes:
        return "unknown: no shared CUDA runtime is loaded"
    return "none on this thread; Horovod launches on another, whose errors are its own"


def _ask_driver() -> list[tuple[str, str]]:
    """Repeats what loading a kernel without ready code needs, and keeps the driver's answers."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def answer(code: int) -> str:
        name = ctypes.c_char_p(b"unknown")
        driver.cuGetErrorName(code, ctypes.byref(name))
        return f"{(name.value or b'unknown').decode()} ({code})" if code else "works"

    state, ptx = ctypes.c_void_p(), ctypes.create_string_buffer(_EMPTY_KERNEL)
    synchronized = driver.cuCtxSynchronize()
    compiled = driver.cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), ptx)
    linked = driver.cuLinkCreate_v2(0, None, None, ctypes.byref(state)) or driver.cuLinkAddData_v2(
        state, _CU_JIT_INPUT_PTX, ptx, ctypes.c_size_t(len(ptx)), None, 0, None, None
    )
    return [
        ("waiting for the GPU", answer(synchronized)),
        ("compiling PTX", answer(compiled)),
        ("linking at load time", answer(linked)),
    ]
