"""Pinning tags at a registry that pages its list and sends no digests, as Debian's never does."""

import hashlib
import http.server
import json
import threading

import pytest

from stackbisect.runtimes.docker.series import pin_tags
from stackbisect.storage.stores.registry import RegistryBackend
from tests.support.quiet import Quiet

IMAGES = {"1": b"a", "2": b"a", "3": None, "4": b"b", "5": b"c", "6": b"d", "7": b"c"}

CONFIG = b'{"created": "2024-11-12T08:00:00.123456789Z"}'
BLOB = {"mediaType": "", "size": 0, "digest": f"sha256:{hashlib.sha256(CONFIG).hexdigest()}"}
DATED = {"dated": json.dumps({"config": BLOB}).encode(), BLOB["digest"]: CONFIG}


class Registry(http.server.BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # TLS is tried first.
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body, rest = (IMAGES | DATED).get(self.path.rpartition("/")[2]), []
        if "/tags/list" in self.path:
            rest = [it for it in IMAGES if it > self.path.partition("last=")[2]]
            body = json.dumps({"tags": rest[:2]}).encode()
        self.send_response(200 if body else 404)
        if rest[2:]:
            self.send_header("Link", f'</v2/team/train/tags/list?n=2&last={rest[1]}>; rel="next"')
        self.end_headers()
        return body or b""

    def log_message(self, *_):
        pass


@pytest.fixture
def repository():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/team/train"
        server.shutdown()


@pytest.mark.parametrize("old", ["1", None])
def test_each_image_on_any_page_is_pinned_once_under_its_first_tag(repository, old):
    pinned = pin_tags(repository, old, "7", Quiet())
    assert pinned == {it: f"sha256:{hashlib.sha256(IMAGES[it]).hexdigest()}" for it in "145"}


def test_an_images_time_is_read_from_its_configuration(repository):
    times = map(RegistryBackend(repository).created, ["dated", "1", "3"])
    assert [int(it) for it in times] == [1_731_398_400, 0, 0]
