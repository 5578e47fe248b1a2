#!/bin/sh
# Installs the packages in apt.txt, and notes the exact versions of all that this changed.
set -eu
. /opt/stackbisect/network.sh
command -v apt-get >/dev/null || {
    echo "The base image has no apt-get, so it cannot get: $(xargs <"$here/apt.txt")"
    exit 1
}
installed() { dpkg-query --show --showformat='${Package}=${Version}\n' | LC_ALL=C sort; }

# apt reads only the lower-case names, and downloads as a user of its own.
export http_proxy="${http_proxy:-${HTTP_PROXY:-}}" https_proxy="${https_proxy:-${HTTPS_PROXY:-}}"
export no_proxy="${no_proxy:-${NO_PROXY:-}}" DEBIAN_FRONTEND=noninteractive
chmod a+rx "$scratch"
apt="apt-get --quiet --option Acquire::Retries=3 --option Acquire::https::CaInfo=$certificates"

installed >"$scratch/before"
$apt update
xargs $apt install --yes --no-install-recommends <"$here/apt.txt"
installed | LC_ALL=C comm -13 "$scratch/before" - >"$here/added-apt.txt"
apt-get clean
rm -rf /var/lib/apt/lists/*
