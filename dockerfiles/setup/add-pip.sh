#!/bin/sh
# Adds the requirements in LIST to the base image's own Python, never replacing its torch, and
# notes what that changed. Usage: add-pip.sh LIST
set -eu
. /opt/stackbisect/network.sh
python=$(command -v python || command -v python3) || {
    echo "The base image has no Python to add packages to."
    exit 1
}
installed() { "$python" -m pip list --format=freeze | LC_ALL=C sort; }

installed >"$scratch/before"
grep '^torch==' "$scratch/before" >"$scratch/constraints" || true
PIP_BREAK_SYSTEM_PACKAGES=1 "$python" -m pip install \
    --constraint "$scratch/constraints" --requirement "$here/$1"
installed | LC_ALL=C comm -13 "$scratch/before" - >>"$here/added-pip.txt"
