"""A Dask cluster of real processes on loopback, and a relay that counts what a coordinator sends and receives."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread

from tests.loopback import free_port

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def dask_cluster(workers=2, **environment):
    """Yields the scheduler's address and the workers' processes. They run in a folder of their own."""
    import distributed

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = os.environ | {"USE_TORCH": "0", "TMPDIR": folder} | environment

        def start(*words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *words, *ON_LOOPBACK], cwd=folder, env=settings, **quiet
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", str(port))
        processes = [start("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(workers)]
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=60)
        yield address, processes


class _Relay(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread(target=self.copy, args=(upstream, self.request), daemon=True).start()
            self.copy(self.request, upstream)

    def copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.server.sizes.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


@contextmanager
def counting_relay(address):
    """Yields another address for the same server, and a list of the sizes of what passes, in both directions."""
    start, _, port = address.rpartition(":")
    with ThreadingTCPServer(("127.0.0.1", 0), _Relay) as relay:
        relay.upstream, relay.sizes, relay.daemon_threads = int(port), [], True
        Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{start}:{relay.server_address[1]}", relay.sizes
        finally:
            relay.shutdown()
