"""An HTTP proxy between two loopback ports, which records requests and spoils chosen ones."""

import http.client
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Fault(NamedTuple):
    """`reply` is a status, "drop" the connection, "stall" until the client gives up, or "cut"."""

    reply: int | str
    lands: bool = False  # whether the server gets the request all the same
    headers: tuple = ()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.requests = []
        self.spoiled = []
        self.choose = lambda request: None  # gives a Fault, or None to pass the request on
        self.lock = threading.Lock()
        self.gate = lambda request: nullcontext()

    def waves(self, work, quiet=0.08):
        """The requests of `work` in the groups that it has in flight at once: one a round trip."""
        gate, usual = _Waves(quiet), self.gate
        self.gate = gate.passing
        try:
            work()
        finally:
            self.gate = usual
        return gate.waves

    def spoil(self, matches, fault, times=1):
        goal = len(self.spoiled) + times
        self.choose = lambda each: fault if matches(each) and len(self.spoiled) < goal else None

    def handle_error(self, request, address):
        """Clients hang up on purpose here."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Waves:
    """Holds requests until the last wave is answered and no more have come for `quiet` seconds."""

    def __init__(self, quiet):
        self.waves, self._held, self._unanswered = [], [], 0
        self._quiet, self._changed, self._last = quiet, threading.Condition(), 0

    @contextmanager
    def passing(self, request):
        with self._changed:
            (wave := self._held).append(request)
            self._last = time.monotonic()
            while wave is self._held:
                if self._unanswered or time.monotonic() < self._last + self._quiet:
                    self._changed.wait(self._quiet / 4)
                else:
                    self.waves.append(wave)
                    self._held, self._unanswered = [], len(wave)
                    self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._unanswered, self._last = self._unanswered - 1, time.monotonic()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(self.path), headers)
        with self.server.lock:
            self.server.requests.append(request)
            if fault := self.server.choose(request):
                self.server.spoiled.append(request)
        if not fault or fault.lands or fault.reply == "cut":
            with self.server.gate(request):
                status, reply_headers, reply = self.forward(body, headers)
        if not fault:
            self.answer(status, reply_headers, reply)
        elif isinstance(fault.reply, int):
            self.answer(fault.reply, dict(fault.headers), b"")
        else:
            self.close_connection = True
            if fault.reply == "cut":
                self.answer(status, reply_headers, reply, len(reply) // 2)
            elif fault.reply == "stall":
                with suppress(OSError):
                    self.rfile.read(1)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def forward(self, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        try:
            connection.request(self.command, self.path, body or None, headers)
            reply = connection.getresponse()
            return reply.status, {k.lower(): v for k, v in reply.getheaders()}, reply.read()
        finally:
            connection.close()

    def answer(self, status, headers, body, most=None):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:most])
