#!/bin/sh
# Installs LAYER.txt, whose lines are PATH#SHA256, in /opt/stack/LAYER.
# Usage: install-conda.sh LAYER
set -eu
. /opt/stackbisect/network.sh
prefix=/opt/stack/$1

{
    echo @EXPLICIT
    while read -r package; do printf '%s/%s\n' "$CONDA_CHANNEL" "$package"; done <"$here/$1.txt"
} >"$scratch/explicit.txt"

# micromamba notes each URL in its home, its cache and conda-meta. None of them stays.
HOME=$scratch "$here/micromamba" create --yes --no-rc --root-prefix "$scratch/root" \
    --ssl-verify "$certificates" --prefix "$prefix" --file "$scratch/explicit.txt"
rm -rf "$prefix/conda-meta"
