import re
import uuid

import pytest

from data_tools.common.buckets import transfers
from data_tools.common.storage import Store
from tests import emulators
from tests.loopback import azure_connection
from tests.proxy import s3_proxy

S3_SMALLEST_PART = 5 * 2**20
_VARIABLES = {
    "gs": lambda endpoint: {"STORAGE_EMULATOR_HOST": endpoint},
    "azure": lambda endpoint: {"AZURE_STORAGE_CONNECTION_STRING": azure_connection(endpoint)},
    "oci": lambda endpoint: {"OCI_ENDPOINT_URL": endpoint},
}


@pytest.fixture(autouse=True)
def clock(instant_retries):
    return instant_retries


@pytest.fixture(scope="session")
def gs_endpoint():
    with emulators.gcs_emulator() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure_endpoint(tmp_path_factory):
    with emulators.azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def oci_endpoint(tmp_path_factory):
    with emulators.oci_mock() as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCI_CONFIG_FILE", str(emulators.write_oci_config(tmp_path_factory.mktemp("oci"))))
        yield endpoint


@pytest.fixture(params=["disk", "s3", "gs", "azure", "oci"])
def kind(request):
    return request.param


@pytest.fixture
def front(request, kind):
    """The proxy in front of this kind of store."""
    if kind in ("disk", "s3"):
        yield request.getfixturevalue("proxy") if kind == "s3" else None
        return
    with s3_proxy(request.getfixturevalue(f"{kind}_endpoint"), _VARIABLES[kind]) as proxy:
        if kind == "gs":
            proxy.rule = lambda method, path: _check_generation(path, proxy.current.body) if method == "POST" else None
        yield proxy


@pytest.fixture
def store(kind, front, tmp_path, monkeypatch):
    """An empty folder, with the smallest parts that its store takes."""
    monkeypatch.setattr(transfers, "PART_BYTES", S3_SMALLEST_PART if kind == "s3" else 1024)
    return Store(str(tmp_path / "store") if kind == "disk" else f"{kind}://bucket/{uuid.uuid4().hex[:8]}")


def _check_generation(path, body):
    """What Google's store does and its emulator does not."""
    if wanted := re.search(r"ifGenerationMatch=(\d+)", path):
        name = re.search(rb'"name": "(.*?)"', body)[1].decode()
        return None if wanted[1] == (Store(f"gs://bucket/{name}").version() or "0") else 412
    return None
