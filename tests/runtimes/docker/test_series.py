"""Pinning tags at a registry that pages its list and sends no digests, as Debian's never does."""

import hashlib
import http.server
import json
import threading

import pytest

from stackbisect.runtimes.docker.series import pin_tags
from tests.support.quiet import Quiet

IMAGES = {"1": b"a", "2": b"a", "3": None, "4": b"b", "5": b"c", "6": b"d", "7": b"c"}


class Registry(http.server.BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # TLS is tried first.
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body, rest = IMAGES.get(self.path.rpartition("/")[2]), []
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


@pytest.mark.parametrize("old", ["1", None])
def test_each_image_on_any_page_is_pinned_once_under_its_first_tag(old):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            pinned = pin_tags(f"127.0.0.1:{server.server_port}/team/train", old, "7", Quiet())
        finally:
            server.shutdown()
    assert pinned == {it: f"sha256:{hashlib.sha256(IMAGES[it]).hexdigest()}" for it in "145"}
