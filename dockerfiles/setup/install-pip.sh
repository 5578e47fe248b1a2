#!/bin/sh
# Installs exactly the pins in LIST into the stack's Python. Usage: install-pip.sh LIST
set -eu
. /opt/stackbisect/network.sh
/opt/stack/python/bin/python -m pip install --no-deps --requirement "$here/$1"
