#!/bin/sh
# Makes the conda-forge layers in ROOT (toolchain, python, nccl) look like an ordinary system:
# plain compiler names, a CUDA home, and a short library path. Usage: assemble-stack.sh ROOT
set -eu
root=$1
toolchain=$root/toolchain
mkdir -p "$root/bin" "$root/lib"

# wrapper FILE PROGRAM [LAST ARGUMENT]. nvcc called through a link would lose its headers.
wrapper() {
    quoted=$(printf %s "$2" | sed "s/'/'\\\\''/g")
    printf '#!/bin/sh\nexec '"'%s'"' "$@" %s\n' "$quoted" "${3:-}" >"$1"
    chmod +x "$1"
}

for tool in "$toolchain"/bin/*-conda-linux-gnu-*; do
    name=${tool##*-conda-linux-gnu-}
    case $name in
    # Debug information slows the compiler, and no probe reads it.
    cc | c++ | gcc | g++) wrapper "$root/bin/$name" "$tool" '${STACKBISECT_DEBUG_FLAG:--g0}' ;;
    *) ln -sf "$tool" "$root/bin/$name" ;;
    esac
done

# Only these: the toolchain's whole lib would replace the libraries of the system's own programs.
for library in "$toolchain"/lib/libstdc++.so.6 "$toolchain"/lib/libgcc_s.so.1 \
    "$toolchain"/lib/libcudart.so.* "$toolchain"/lib/libmpi*.so* "$root"/nccl/lib/libnccl.so.2; do
    if [ -e "$library" ]; then ln -sf "$library" "$root/lib/"; fi
done

echo 'set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local /opt)' >"$root/sealed.cmake"

if [ -e "$toolchain/bin/nvcc" ]; then
    mkdir -p "$root/cuda/bin"
    wrapper "$root/cuda/bin/nvcc" "$toolchain/bin/nvcc"
    for target in "$toolchain"/targets/*-linux; do
        ln -sfn "$target/include" "$root/cuda/include"
        ln -sfn "$target/lib" "$root/cuda/lib64"
    done
else
    # A CPU build must not find a toolkit that happens to be on the host.
    cat >>"$root/sealed.cmake" <<'END'
set(CMAKE_CUDA_COMPILER NOTFOUND)
set(CMAKE_DISABLE_FIND_PACKAGE_CUDA ON)
set(CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit ON)
END
fi
