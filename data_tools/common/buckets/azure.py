"""Azure Blob Storage. Its containers are our buckets."""

import os
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.storage.blob import ContainerClient

from data_tools.common.buckets.address import Address, azure_account, azure_connection
from data_tools.common.buckets.bucket import (
    WRITE_ID,
    Bucket,
    Conflict,
    Denied,
    NoBucket,
    Outage,
    Status,
    Write,
    error_for,
)
from data_tools.common.errors import InputError

_BY_CODE: dict[str, type[Exception]] = {
    "ContainerNotFound": NoBucket,
    "BlobAlreadyExists": Conflict,
    "Md5Mismatch": Outage,
}


class Azure(Bucket):
    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        options: dict[str, Any] = {
            "retry_total": 0,
            "connection_timeout": timeout,
            "read_timeout": timeout,
            # Parts are cut by us, and the library must not cut them again.
            "max_single_get_size": 2**31,
            "max_single_put_size": 2**31,
        }
        account = address.account.partition(".")[0]
        if azure_connection() and azure_connection().get("accountname", account) == account:
            connection = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
            self._container = ContainerClient.from_connection_string(connection, self.name, **options)
        elif account:
            self._container = ContainerClient(f"https://{address.account}", self.name, _credential(account), **options)
        else:
            raise InputError(
                f"azure://{self.name} names no storage account. Set AZURE_STORAGE_ACCOUNT_NAME, "
                f"or write azure://ACCOUNT.blob.core.windows.net/{self.name}."
            )

    @staticmethod
    def explain(error: Exception) -> Exception:
        if isinstance(error, ClientAuthenticationError | ValueError):  # the latter for a malformed key
            return Denied(error)
        if isinstance(error, HttpResponseError) and (error.status_code or 0) >= 300:
            code = getattr(error, "error_code", "")
            return _BY_CODE[code](error.reason) if code in _BY_CODE else error_for(error.status_code, error)
        return Outage(error)

    def status(self, key: str) -> Status:
        blob = self._container.get_blob_client(key).get_blob_properties()
        return Status(blob.etag, blob.size, blob.metadata.get(WRITE_ID))

    def get(self, key: str, start: int, length: int) -> tuple[bytes, str]:
        download = self._container.download_blob(key, start, length, decompress=False)
        return download.readall(), download.properties.etag

    def page(self, prefix: str, token: str | None) -> tuple[dict[str, Status], str | None]:
        pages: Any = self._container.list_blobs(prefix or None, include=["metadata"]).by_page(token)
        # An account with a hierarchical namespace lists each folder as an empty blob.
        blobs = [blob for blob in next(pages) if (blob.metadata or {}).get("hdi_isfolder") != "true"]
        quoted = '"{}"'.format  # only in a listing does a tag lack its quotes
        objects = {blob.name: Status(quoted(blob.etag.strip('"')), blob.size) for blob in blobs}
        return objects, pages.continuation_token

    def delete(self, key: str) -> None:
        self._container.delete_blob(key)

    def put(self, write: Write, data: bytes) -> None:
        self._container.upload_blob(write.key, data, overwrite=True, validate_content=True, **_options(write))

    def begin(self, write: Write) -> str:
        return write.id

    def put_part(self, write: Write, upload: str, number: int, start: int, data: bytes) -> Any:
        block = f"{upload}-{number:05}"  # all writers of a blob stage their blocks in one list
        self._container.get_blob_client(write.key).stage_block(block, data, validate_content=True)
        return block

    def finish(self, write: Write, upload: str, parts: list[Any]) -> None:
        self._container.get_blob_client(write.key).commit_block_list(parts, **_options(write))

    def abort(self, write: Write, upload: str) -> None:
        """There is no such request: Azure drops staged blocks after a week."""


def _options(write: Write) -> dict[str, Any]:
    options: dict[str, Any] = {"metadata": {WRITE_ID: write.id}}
    if write.is_conditional and write.version:
        options |= {"etag": write.version, "match_condition": MatchConditions.IfNotModified}
    elif write.is_conditional:
        options["match_condition"] = MatchConditions.IfMissing
    return options


def _credential(account: str) -> Any:
    """The account's credential from the environment, or None, which is enough for a public container."""
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    get = os.environ.get
    if get("AZURE_STORAGE_ANON", "").lower() in ("true", "1"):
        return None
    secret = get("AZURE_STORAGE_ACCOUNT_KEY") or get("AZURE_STORAGE_SAS_TOKEN") or get("AZURE_ACCOUNT_ACCESS_KEY")
    if secret and azure_account() in ("", account):
        return secret
    principal = [get(f"AZURE_STORAGE_{name}", "") for name in ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")]
    if all(principal):
        return ClientSecretCredential(*principal)
    credential = DefaultAzureCredential()
    try:
        credential.get_token("https://storage.azure.com/.default")
    except ClientAuthenticationError:
        return None
    return credential
