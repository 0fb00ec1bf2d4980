"""Stand-ins on loopback for Google's, Azure's and Oracle's stores. Each yields its endpoint, and has one bucket."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.loopback import AZURE_ACCOUNT, AZURE_KEY, azure_connection, free_port


@contextmanager
def gcs_emulator():
    """It ignores conditions."""
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    port = free_port()
    with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def azurite(folder):
    if not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not on PATH. Install it with: npm install --global azurite")
    from azure.storage.blob import ContainerClient

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    server = subprocess.Popen(
        ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags],
        cwd=folder,
        env=os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"},
        stdout=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        ContainerClient.from_connection_string(azure_connection(endpoint), "bucket", retry_total=0).create_container()
        yield endpoint
    finally:
        server.kill()
        server.wait()


def write_oci_config(folder):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(public_exponent=65537, key_size=1024)
    (folder / "key.pem").write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    (folder / "config").write_text(
        "[DEFAULT]\nuser=ocid1.user.oc1..a\ntenancy=ocid1.tenancy.oc1..a\nregion=us-ashburn-1\n"
        f"fingerprint={':'.join(['00'] * 16)}\nkey_file={folder / 'key.pem'}\n"
    )
    return folder / "config"


@contextmanager
def oci_mock():
    """The requests of OCI's API that we make, with pages of two objects. It checks no signature."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Oci, bind_and_activate=False) as server:
        server.objects, server.uploads, server.lock, server.request_queue_size = {}, {}, Lock(), 64
        server.server_bind()
        server.server_activate()
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _Oci(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        with self.server.lock:
            status, content, headers = self.route(unquote(url.path), dict(parse_qsl(url.query)), body)
        if not isinstance(content, bytes):
            content = json.dumps({"code": content, "message": content} if status >= 400 else content).encode()
            headers = {"content-type": "application/json"}
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def route(self, path, query, body):
        if path.rstrip("/") == "/n":
            return 200, "space", {}
        if not path.startswith("/n/space/b/bucket/"):
            return 404, "BucketNotFound", {}
        kind, _, key = path.removeprefix("/n/space/b/bucket/").partition("/")
        if kind == "u":
            return self.multipart(key, query, body)
        objects = self.server.objects
        if not key:
            keys = sorted(key for key in objects if key.startswith(query.get("prefix", "")))
            keys = [key for key in keys if key >= query.get("start", "")]
            page = [{"name": key, "size": len(objects[key][0]), "etag": objects[key][1]["etag"]} for key in keys[:2]]
            return 200, {"objects": page, "nextStartWith": keys[2] if keys[2:] else None}, {}
        if self.command == "PUT":
            return self.store(key, body, {name: value for name, value in self.headers.items() if "opc-meta" in name})
        if key not in objects:
            return 404, "ObjectNotFound", {}
        if self.command == "DELETE":
            del objects[key]
            return 204, b"", {}
        data, headers = objects[key]
        if self.command == "HEAD":
            return 200, data, headers
        first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
        return (206, data[first : last + 1], headers) if first < len(data) else (416, "InvalidRange", {})

    def multipart(self, key, query, body):
        uploads = self.server.uploads
        if not key:
            uploads[upload := uuid.uuid4().hex] = ({}, json.loads(body)["metadata"])
            return 200, {"uploadId": upload}, {}
        if query["uploadId"] not in uploads:
            return 404, "NoSuchUpload", {}
        if self.command == "PUT":
            uploads[query["uploadId"]][0][int(query["uploadPartNum"])] = body
            return 200, b"", {"etag": "part"}
        parts, metadata = uploads.pop(query["uploadId"])
        if self.command == "DELETE":
            return 204, b"", {}
        return self.store(key, b"".join(parts[part["partNum"]] for part in json.loads(body)["partsToCommit"]), metadata)

    def store(self, key, data, metadata):
        version = self.server.objects.get(key, (b"", {}))[1].get("etag")
        if self.headers["if-none-match"] and version:
            return 412, "IfNoneMatchFailed", {}
        if self.headers.get("if-match", version) != version:
            return 412, "IfMatchFailed", {}
        self.server.objects[key] = (data, metadata | {"etag": uuid.uuid4().hex})
        return 200, b"", {}
