"""Small local images in the shape of NVIDIA's and of a company's, and servers on loopback.

The stand-in nvcc and NCCL only state their versions, and the stand-in torch is an empty package.
"""

import base64
import http.server
import io
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from stackbisect.config.cell import Cell, Packages
from tests.support.dockerd import BASE_IMAGE, DockerDaemon

SMALL_CELL = Cell("small", python="3.8")
PASSWORD = "s3cr3t-0f-the-mirror"

_CUDA = f"""\
FROM {BASE_IMAGE}
COPY nvcc /usr/local/cuda/bin/
COPY nccl.h /usr/include/
RUN cd /usr/lib/*-linux-gnu && cp libz.so.1 libnccl.so.2
ENV PATH=/usr/local/cuda/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_VISIBLE_DEVICES=all
"""
_CUDA_FILES = {
    "nvcc": "#!/bin/sh\necho 'Cuda compilation tools, release 11.3, V11.3.109'\n",
    "nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 9\n#define NCCL_PATCH 9\n",
}
_COMPANY = """\
RUN apt-get update && apt-get install --yes --no-install-recommends make python3-pip
COPY torch.py /usr/lib/python3/dist-packages/
COPY METADATA /usr/lib/python3/dist-packages/torch-1.9.0.dist-info/
USER nobody
ENTRYPOINT ["false"]
"""
_COMPANY_FILES = {
    "torch.py": "__version__ = '1.9.0'\n",
    "METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 1.9.0\n",
}
# A tenth of Debian's size, for tests that carry an image about. Its nvidia-smi lists two GPUs.
_SLIM = """\
FROM {company} AS whole
USER root
RUN set -e; mkdir -p /slim/tmp /slim/etc /slim/usr/lib /slim/usr/lib64; chmod 1777 /slim/tmp; \\
    cp -P /bin /lib* /slim; cd /usr/bin; \\
    programs="sh python3 cat chmod cp env grep head id ln ls make mkdir paste rm sed sleep test \\
        touch tr true"; \\
    libraries=$(ldd $programs | grep -o '/lib[^ ]*' | sort -u); \\
    for it in $libraries; do cp --parents /usr$it /slim; done; \\
    mkdir /slim/usr/bin; cp $programs /slim/usr/bin; \\
    cp -r --parents /usr/lib/python3.* /usr/local/cuda /slim; \\
    rm -rf /slim/usr/lib/python3.*/config-* /slim/usr/lib/python3.*/*/__pycache__
FROM scratch
COPY --from=whole /slim /
COPY nvidia-smi /usr/bin/
ENV PATH=/usr/local/cuda/bin:/usr/bin OF_THE_IMAGE="as it's $PATH"
"""
_NVIDIA_SMI = """#!/bin/sh
test "$NVIDIA_VISIBLE_DEVICES" = all || exit 6
echo '535.104.05, GPU-far-0, Tesla V100-SXM2-16GB, 7.0'
echo '535.104.05, GPU-far-1, Tesla V100-SXM2-16GB, 7.0'
"""


def slim_base(daemon: DockerDaemon) -> str:
    dockerfile = _SLIM.format(company=company_base(daemon))
    return daemon.build("stackbisect-test-slim:1", dockerfile, {"nvidia-smi": _NVIDIA_SMI})


def nvidia_base(daemon: DockerDaemon) -> str:
    return daemon.build("stackbisect-test-cuda:11.3", _CUDA, _CUDA_FILES)


def company_base(daemon: DockerDaemon) -> str:
    files = _CUDA_FILES | _COMPANY_FILES
    return daemon.build("stackbisect-test-company:1", _CUDA + _COMPANY, files)


def with_pip(cell: Cell, *requirements: str) -> Cell:
    return replace(cell, packages=Packages(pip=requirements))


def index_of(name: str, version: str, requires: str = "") -> dict[str, bytes]:
    """The pages of a package index that has one wheel."""
    wheel, info = io.BytesIO(), f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", f"__version__ = {version!r}\n")
        archive.writestr(
            f"{info}/METADATA", metadata + f"Requires-Dist: {requires}\n" * bool(requires)
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    file = f"{name}-{version}-py3-none-any.whl"
    page = f'<!DOCTYPE html><a href="{file}">{file}</a>'.encode()
    return {f"/{name}/": page, f"/{name}/{file}": wheel.getvalue()}


@contextmanager
def private_mirror(pages: dict[str, bytes]) -> Iterator[str]:
    """Serves `pages` to those who have the password. Yields its URL, with the password."""
    expected = "Basic " + base64.b64encode(f"reader:{PASSWORD}".encode()).decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            allowed = self.headers["Authorization"] == expected
            body = pages.get(self.path, b"") if allowed else b""
            self.send_response(200 if body else 404 if allowed else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="mirror"')
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://reader:{PASSWORD}@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
