"""gs:// and az:// against a stub on loopback, which keeps objects and checks conditions.

It shows that a URL reaches the right client, and that each conditional write carries its service's
condition. It says nothing of the real services.
"""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from anyshard._storage.locations import open_store


class Stub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path in self.server.objects else 404)

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        version = self.server.objects.get(self.path, (0, b""))[0]
        conditions = {
            "x-goog-if-generation-match": str(version),
            **({"if-match": f'"{version}"'} if version else {"if-none-match": "*"}),
        }
        if any(self.headers[name] == value for name, value in conditions.items()):
            self.server.objects[self.path] = version + 1, data
            self.answer(200)
        else:
            self.answer(412)

    def answer(self, status):
        version, data = self.server.objects.get(self.path, (0, b""))
        self.send_response_only(status)
        self.send_header("ETag", f'"{version}"')
        self.send_header("x-goog-generation", version)
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture
def stub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.objects, endpoint = {}, f"http://127.0.0.1:{server.server_port}"
        account = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": ""}
        settings = {
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
                account | {"private_key": "", "private_key_id": ""}
            ),
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_BEARER_TOKEN": "dummy-token",
            "GOOGLE_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"dummy-key").decode(),
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_ALLOW_HTTP": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_conditional_writes(stub, scheme):
    store = open_store(f"{scheme}://bucket/run")
    assert store.create("root", b"one")
    assert not store.create("root", b"other")
    assert not store.swap("root", b"other", b"two")
    assert store.swap("root", b"one", b"two")
    assert store.read("root", 9) == b"two"
    assert {unquote(path): kept for path, kept in stub.objects.items()} == {
        "/bucket/run/root": (2, b"two")
    }
