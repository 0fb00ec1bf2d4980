"""Keeps tests and benchmarks on this machine: settings that stop libraries calling home, and a real S3 server."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

AZURE_ACCOUNT, AZURE_KEY = "account", "dGVzdGluZy1rZXk="


def azure_connection(endpoint):
    return f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/{AZURE_ACCOUNT}"


ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing-key",
    "AWS_SECRET_ACCESS_KEY": "testing-secret-7f3a",
    "AWS_DEFAULT_REGION": "us-east-1",
    "S3_ENDPOINT_URL": "http://127.0.0.1:9",  # until a server is started
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    # Without these, the other providers' libraries would ask a metadata address for credentials.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "AZURE_STORAGE_CONNECTION_STRING": azure_connection("http://127.0.0.1:9"),
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "OCIFS_IAM_TYPE": "api_key",
    "OCI_ENDPOINT_URL": "http://127.0.0.1:9",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MINIO_UPDATE": "off",
    "MASTER_ADDR": "127.0.0.1",
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def endpoint_variables(endpoint):
    return {"S3_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL": endpoint}


@contextmanager
def s3_server(folder, bucket="bucket"):
    """Run MinIO if it is on PATH, else moto's server, with one empty bucket. Yields the endpoint."""
    import boto3
    from botocore.config import Config

    os.environ.update(ENVIRONMENT)
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_ROOT_USER": ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
    }
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        client = boto3.client("s3", endpoint_url=endpoint, config=Config(retries={"total_max_attempts": 1}))
        deadline = time.monotonic() + 60
        while True:
            try:
                client.create_bucket(Bucket=bucket)
                break
            except Exception:
                if time.monotonic() > deadline or server.poll() is not None:
                    raise
                time.sleep(0.1)
        os.environ.update(endpoint_variables(endpoint))
        yield endpoint
    finally:
        server.kill()
        server.wait()
