#!/bin/sh
# On an nvidia/cuda base: makes the distribution's GCC of that version the plain `gcc` and `g++`,
# and lists the libraries that conda-forge's packages need. Usage: assemble-nvidia.sh VERSION
set -eu
root=/opt/stack
mkdir -p "$root/bin" "$root/lib"
for pair in cc:gcc gcc:gcc c++:g++ g++:g++; do
    compiler=$(command -v "${pair#*:}-$1")
    ln -s "$compiler" "$root/bin/${pair%:*}"
done
for library in "$root"/toolchain/lib/libstdc++.so.6 "$root"/toolchain/lib/libgcc_s.so.1 \
    "$root"/nccl/lib/libnccl.so.2; do
    if [ -e "$library" ]; then ln -s "$library" "$root/lib/"; fi
done
