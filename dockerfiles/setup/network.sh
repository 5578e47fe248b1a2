# Sourced by the installers: the mirrors and certificates of the machine that asked for the build.
here=/opt/stackbisect
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Docker keeps only its proxy arguments out of an image's history, so stackbisect sends URLs that
# may hold credentials as FTP_PROXY="mirrors CHANNEL INDEX TORCH_INDEX [EXTRA_INDEX...]".
case ${FTP_PROXY:-} in
"mirrors "*)
    read -r _ CONDA_CHANNEL index TORCH_INDEX extra <<END
$FTP_PROXY
END
    # With no mirror on the host, the base image's own settings stand.
    [ "$index" = https://pypi.org/simple ] || export PIP_INDEX_URL="$index"
    [ -z "$extra" ] || export PIP_EXTRA_INDEX_URL="$extra"
    unset FTP_PROXY
    ;;
esac
: "${CONDA_CHANNEL:=https://conda.anaconda.org/conda-forge}"
: "${TORCH_INDEX:=https://download.pytorch.org/whl}"
for index in "${PIP_INDEX_URL:-}" "$TORCH_INDEX" ${PIP_EXTRA_INDEX_URL:-}; do
    case $index in
    http://*)
        index_host=${index#http://}
        index_host=${index_host%%/*}
        export PIP_TRUSTED_HOST="${PIP_TRUSTED_HOST:+$PIP_TRUSTED_HOST }${index_host##*@}"
        ;;
    esac
done

certificates=$scratch/ca.pem
cat "$here/ca.pem" >"$certificates"
for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
    if [ -f "$bundle" ]; then cat "$bundle" >>"$certificates"; fi
done
export SSL_CERT_FILE="$certificates" PIP_CERT="$certificates" REQUESTS_CA_BUNDLE="$certificates"
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_INPUT=1 PIP_PROGRESS_BAR=off
export PIP_DEFAULT_TIMEOUT=300 PIP_ROOT_USER_ACTION=ignore PIP_NO_WARN_SCRIPT_LOCATION=0
