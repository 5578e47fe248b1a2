"""git's own HTTP server on loopback, behind a password."""

import base64
import http.server
import os
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil

USER, PASSWORD = "x-access-token", "open/sesame-4711"
TOKEN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                self.server.command_lines.append(" ".join(child.cmdline()))
        # As on GitHub, a header that is sent twice is refused.
        if [it.split()[-1] for it in self.headers.get_all("Authorization", ())] != [TOKEN]:
            self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        answer = subprocess.check_output(["git", "http-backend"], input=body, env=variables)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

    do_POST = do_GET


@contextmanager
def serving_git(root):
    """The server has `url`, and the `command_lines` of this process's children at each request."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.command_lines = root, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
