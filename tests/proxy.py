"""A proxy on loopback in front of an object store, where a test can watch, fail, hold or cut any request."""

import http.client
import os
import random
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread, local
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from tests.loopback import endpoint_variables

CUT = "cut"  # hang up, and the store never sees the request
HOLD = "hold"  # say nothing, until the proxy is healed or closed
LOSE_ANSWER = "lose the answer"  # the store does what was asked, and the client is cut off halfway through the answer
SLOW_DOWN = (503, "SlowDown")
EXPIRED = (400, "ExpiredToken")
_CODES = {
    403: "AccessDenied",
    409: "ConditionalRequestConflict",
    412: "PreconditionFailed",
    500: "InternalError",
    501: "NotImplemented",
    503: "ServiceUnavailable",
}


class Proxy(ThreadingHTTPServer):
    """`rule(method, path)` gives None to pass a request on, or an HTTP status or one of the above to fail it.

    While a rule runs, `current.headers` and `current.body` are those of its request.
    """

    request_queue_size = 64  # parts arrive several at a time

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urlsplit(upstream).netloc
        self.current, self.healed = local(), Event()
        self.heal()

    def heal(self):
        self.rule = lambda method, path: None
        healed, self.healed = self.healed, Event()
        healed.set()

    def throttle(self, share=0.03, failures=(SLOW_DOWN,), seed=0):
        """Fail this share of all requests. Gives a list that grows by each failure."""
        dice, failed = random.Random(seed), []

        def rule(method, path):
            if dice.random() >= share:
                return None
            failed.append(failure := dice.choice(failures))
            return failure

        self.rule = rule
        return failed


@contextmanager
def s3_proxy(upstream, variables=endpoint_variables):
    """Within this, the store's requests go through the proxy: this process's, and those of any that it starts."""
    with Proxy(upstream) as proxy, patch.dict(os.environ, variables(f"http://127.0.0.1:{proxy.server_port}")):
        Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.heal()
            proxy.shutdown()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # clients get killed
            super().handle()

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        self.server.current.headers, self.server.current.body, healed = self.headers, body, self.server.healed
        verdict = self.server.rule(self.command, unquote(self.path)) if len(body) == size else CUT
        if verdict in (CUT, HOLD, LOSE_ANSWER):
            self.close_connection = True
            if verdict == HOLD:
                healed.wait()
            elif verdict == LOSE_ANSWER:
                status, headers, body = self.ask_upstream(body)
                if body:
                    self.answer(status, {"content-length": str(len(body))} | headers, body[: len(body) // 2])
        elif verdict:
            status, code = verdict if isinstance(verdict, tuple) else (verdict, _CODES[verdict])
            self.answer(status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        else:
            self.answer(*self.ask_upstream(body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_upstream(self, body):
        # The Host header is signed, so it stays the proxy's.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            connection.request(self.command, self.path, body or None, headers)
            reply = connection.getresponse()
            return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()
        finally:
            connection.close()

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in ({"content-length": str(len(body))} | headers).items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
