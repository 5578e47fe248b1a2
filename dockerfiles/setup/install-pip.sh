#!/bin/sh
# Installs exactly the pins in LIST into the stack's Python. Usage: install-pip.sh LIST
set -eu
. /opt/stackbisect/network.sh
list=$here/$1
install_pins() { /opt/stack/python/bin/python -m pip install --no-deps --requirement "$list" "$@"; }

# A build of torch such as +cpu or +cu113 is on PyTorch's index, unless the user's own has it.
build=$(sed -nE 's/^torch==[0-9.]+\+(cpu|cu[0-9]+)$/\1/p' "$list")
# So is a nightly, with what goes with it. torch.txt comes first, and is still there for pip.txt.
nightly=$(sed -nE 's/^torch==[0-9.]+dev[0-9]+\+([a-z0-9.]+)$/\1/p' "$here"/*.txt)
if [ -z "$build$nightly" ] || [ "$TORCH_INDEX" = none ]; then
    install_pins
elif [ -n "$nightly" ]; then
    install_pins || install_pins --extra-index-url "$TORCH_INDEX/nightly/$nightly"
else
    install_pins || install_pins --find-links "$TORCH_INDEX/$build/torch/"
fi
