#!/bin/sh
# Presents the base image's NCCL, wherever it is, as /opt/stack/nccl with include/ and lib/.
set -eu
sh /opt/stackbisect/observe.sh >/tmp/observed
header=$(sed -n 's/^nccl_header=//p' /tmp/observed)
library=$(sed -n 's/^nccl_library=//p' /tmp/observed)
rm /tmp/observed

mkdir -p /opt/stack/nccl/include /opt/stack/nccl/lib
ln -s "${header%/*}"/nccl* /opt/stack/nccl/include/
ln -s "${library%/*}"/libnccl* /opt/stack/nccl/lib/
ln -sf "$library" /opt/stack/nccl/lib/libnccl.so
