"""A registry as the hosted ones are: behind TLS, and with tokens from a service of their own."""

import base64
import hashlib
import http.server
import json
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from stackbisect.model.errors import InfraError
from stackbisect.storage.stores.registry import RegistryBackend
from stackbisect.storage.stores.store import Store
from tests.support.registry import serving_registry

LOGIN = base64.b64encode(b"builder:open-sesame").decode()


def signed(claims, key, certificate):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"alg": "RS256", "x5c": ["".join(certificate.read_text().splitlines()[1:-1])]}
    body = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
    signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", key], input=body)
    return (body + b"." + encoded(signature)).decode()


@pytest.fixture
def hosted(tmp_path, monkeypatch):
    """Anyone may read, and those who have logged in may write."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    argv = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"]
    argv += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(argv, check=True, capture_output=True)

    class Tokens(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            kind, name, asked = query["scope"][0].split(":")
            known = self.headers["Authorization"] == f"Basic {LOGIN}"
            access = {
                "type": kind,
                "name": name,
                "actions": asked.split(",") if known else ["pull"],
            }
            claims = {"iss": "tests", "aud": query["service"][0], "access": [access]}
            token = signed(claims | {"exp": int(time.time()) + 3600}, key, certificate)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token}).encode())

    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with http.server.HTTPServer(("127.0.0.1", 0), Tokens) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        token = {"realm": f"http://127.0.0.1:{server.server_port}", "service": "stacks"}
        token |= {"issuer": "tests", "rootcertbundle": str(certificate)}
        tls = {"certificate": str(certificate), "key": str(key)}
        with serving_registry(tmp_path, auth={"token": token}, http={"tls": tls}) as repository:
            yield repository
        server.shutdown()


def test_a_builder_logs_in_to_write_and_a_node_reads_without(hosted, tmp_path):
    def put():
        return Store(RegistryBackend(hosted)).put("entry", (b"{}", "a/b"), [(file, "a/c")])

    (file := tmp_path / "file").write_text("content")
    (config := tmp_path / "config.json").write_text("{}")
    with pytest.raises(InfraError, match="answers 401"):
        put()
    config.write_text(json.dumps({"auths": {hosted.partition("/")[0]: {"auth": LOGIN}}}))
    put()
    config.write_text("{}")
    store = Store(RegistryBackend(hosted))
    assert store.backend.names("") == ["entry"]
    manifest = store.backend.read_manifest("entry")
    assert store.backend.digest("entry") == f"sha256:{hashlib.sha256(manifest).hexdigest()}"
    assert store.read(store.manifest("entry").layers[0]) == b"content"


def test_a_certificate_that_is_not_trusted_is_named(hosted, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(InfraError, match=r"certificate that is not trusted.*SSL_CERT_FILE"):
        RegistryBackend(hosted).names("")
